//! DFlash checkpoints and multi-token heads.

use crate::{copy, edited, fixture, load, patch, quantize::quantised, refused, weights};
use fulmar_core::{BlockDrafter, ChainDrafter, Description, Drafter, Float, Layout, Mlp, Quant};
use fulmar_models::{Draft, Error, Format, Options};
use serde_json::{Value, json};
use std::{fs, path::Path};

fn draft(spec: impl AsRef<Path>, target: &Description, quantize: Option<Format>) -> Result<Draft, Error> {
    let options = Options { quantize, ..Options::default() };
    let spec = spec.as_ref().to_str().unwrap();
    fulmar_models::load_draft(spec, target, &options, None, &|_| panic!("nothing is downloaded"))
}

fn block(draft: Result<Draft, Error>) -> BlockDrafter {
    let Draft::Drafter(Drafter::Block(drafter)) = draft.unwrap() else { panic!("it should be a drafter") };
    *drafter
}

fn head(model: impl AsRef<Path>) -> Option<ChainDrafter> {
    let Drafter::Chain(head) = load(model).unwrap().drafter? else { panic!("it should be a head") };
    Some(*head)
}

fn target() -> Description {
    load(fixture("drafters/random/target")).unwrap().description
}

/// A random drafter, with changes to the top level of its config and to its own section.
fn changed(name: &str, general: Value, own: Value) -> Result<Draft, Error> {
    let folder = edited(&format!("drafters/random/{name}"), general);
    let file = folder.path().join("config.json");
    let config: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    let mut section = config["dflash_config"].as_object().unwrap().clone();
    section.extend(own.as_object().unwrap().clone());
    patch(&file, json!({ "dflash_config": section }));
    draft(&folder, &target(), None)
}

#[test]
fn settings_reach_the_description() {
    let kinds = |drafter: &BlockDrafter| {
        Vec::from_iter(drafter.layers.iter().map(|layer| (layer.causal, layer.attention.heads.window)))
    };
    let first = block(draft(fixture("drafters/random/dflash"), &target(), Some(Format::Q8_0)));
    assert_eq!((first.rows, first.mask, &first.taps[..]), (16, 66, &[0, 2][..]));
    assert_eq!((first.embedding_scale, first.logit_scale, first.logit_cap), (2.0, 1.5, Some(4.0)));
    assert_eq!(kinds(&first), [(false, None), (true, Some(24))]);
    assert!(first.selector.is_none() && first.fuse.layout == Layout::Quant(Quant::Q8_0));

    let second = block(changed("dflash2", json!({ "output_multiplier": 3 }), json!({})));
    assert_eq!((second.rows, &second.taps[..], second.logit_scale), (8, &[2, 0, 1][..], 3.0));
    assert_eq!(kinds(&second), [(false, Some(24)); 2]);
    assert_eq!(second.layers[1].convolutions.as_ref().unwrap()[0].taps, 3);
    assert_eq!(second.selector.unwrap().candidates, 8);

    let own = json!({ "block_size": 32, "final_logit_softcapping": 0 });
    let long = block(changed("dflash", json!({ "block_size": 4, "is_causal": true }), own));
    assert_eq!((long.rows, long.logit_cap, long.layers[0].causal), (16, None, true));
    assert_eq!(block(changed("dflash", json!({ "sliding_window": 5 }), json!({}))).rows, 5);
    assert!(matches!(draft(fixture("formats/gguf-llama.gguf"), &target(), None), Ok(Draft::Model(_))));
}

#[test]
fn what_does_not_fit_or_is_not_implemented_is_refused_by_name() {
    for general in [
        json!({ "hidden_size": 128 }),
        json!({ "vocab_size": 68 }),
        json!({ "num_target_layers": 5 }),
        json!({ "draft_vocab_size": 32 }),
        json!({ "architectures": ["DSparkDraftModel"] }),
        json!({ "partial_rotary_factor": 0.5 }),
        json!({ "sliding_window": 1 }),
    ] {
        let key = general.as_object().unwrap().keys().next().unwrap();
        refused(changed("dflash2", general.clone(), json!({})), &[key]);
    }
    for own in [
        json!({ "mask_token_id": 67 }),
        json!({ "mask_token_id": null }),
        json!({ "target_layer_ids": [0, 1, 4] }),
        json!({ "target_layer_ids": [] }),
        json!({ "target_layer_ids": null }),
        json!({ "block_size": 1 }),
        json!({ "output_multiplier": -1 }),
        json!({ "conv_group_size": 48 }),
        json!({ "selector_top_k": 65 }),
        json!({ "attention_sink_bias": true }),
    ] {
        let key = own.as_object().unwrap().keys().next().unwrap();
        refused(changed("dflash2", json!({}), own.clone()), &[key]);
    }
    refused(changed("dflash", json!({}), json!({ "selector_rank": 32 })), &["selector_rank"]);
    refused(changed("dflash", json!({ "num_hidden_layers": 1 }), json!({})), &["extra tensor `layers.1."]);
    refused(changed("dflash", json!({}), json!({ "target_layer_ids": [1] })), &["`fc.weight`", "[64, 64]"]);
    let folder = copy("drafters/random/dflash");
    refused(load(&folder), &["DFlash drafter", "--draft"]);
    fs::write(folder.path().join("mask_embedding.pt"), "").unwrap();
    refused(draft(&folder, &target(), None), &["mask_embedding.pt"]);
}

#[test]
fn a_head_is_the_same_from_a_checkpoint_and_from_gguf() {
    let contents = |head: ChainDrafter| {
        let (attention, mlp) = (head.block.attention().unwrap(), head.block.dense().unwrap());
        let norms = [&head.embedding_norm, &head.hidden_norm, &head.norm, &attention.norm, &mlp.norm];
        let matrices = [&head.fuse, &attention.query.weights, &mlp.down.weights];
        (norms.map(|norm| norm.weight.clone()), matrices.map(weights))
    };
    let forms = ["qwen3.5", "with-head.gguf"].map(|form| head(fixture(&format!("drafters/heads/{form}"))));
    let [checkpoint, gguf] = forms.map(|head| contents(head.unwrap()));
    assert_eq!(checkpoint, gguf);
    assert!(matches!(head(fixture("drafters/heads/qwen3.5-moe")).unwrap().block.mlp, Mlp::Experts(_)));
}

#[test]
fn a_model_runs_without_a_head_that_cannot() {
    assert!(head(fixture("families/qwen3.5/checkpoint")).is_none());
    for setting in [json!({ "mtp_num_hidden_layers": 2 }), json!({ "mtp_use_dedicated_embeddings": true })] {
        assert!(head(edited("drafters/heads/qwen3.5", setting)).is_none());
    }
}

#[test]
fn synthetic_drafters_have_the_published_shapes() {
    let target = load("synthetic:qwen3-8b").unwrap().description;
    let first = block(draft("synthetic:dflash", &target, None));
    assert_eq!((first.rows, &first.taps[..], first.layers.len()), (16, &[1, 9, 17, 25, 33][..], 5));
    let layer = &first.layers[4];
    assert_eq!((layer.attention.heads.query, layer.mlp.up.weights.rows, layer.causal), (32, 12_288, false));

    let second = block(draft("synthetic:dflash2", &target, Some(Format::Q8_0)));
    let (layer, selector) = (&second.layers[0], second.selector.unwrap());
    let projection = &layer.convolutions.as_ref().unwrap()[1].projection;
    assert_eq!((second.rows, layer.attention.heads.window, layer.causal), (8, Some(2048), false));
    assert_eq!((projection.rows, selector.successors.cols, selector.candidates), (1024, 256, 16));
    assert_eq!([second.fuse.layout, layer.mlp.down.weights.layout], [Layout::Quant(Quant::Q8_0); 2]);
    assert_eq!([projection.layout, selector.projection.layout], [Layout::Float(Float::Bf16); 2]);

    let gemma = load("synthetic:gemma-4-26b-a4b").unwrap().description;
    assert_eq!(block(draft("synthetic:dflash", &gemma, None)).embedding_scale, 2816f32.sqrt());
    let tiny = load("synthetic:tiny").unwrap().description;
    assert_eq!(block(draft("synthetic:dflash2", &tiny, None)).taps, [1]);
    assert!(matches!(draft("synthetic:tiny", &target, None), Ok(Draft::Model(_))));
    refused(load("synthetic:dflash"), &["DFlash drafter", "--draft"]);
}

#[test]
fn synthetic_hybrids_have_a_head_that_is_quantised_with_them() {
    let drafter = quantised("synthetic:qwen3.5-35b-a3b", Format::Q8_0).drafter;
    let Some(Drafter::Chain(head)) = drafter else { panic!("it should have a head") };
    let Mlp::Experts(experts) = &head.block.mlp else { panic!("it should route") };
    assert!(head.block.attention().unwrap().gate.is_some());
    assert_eq!([head.fuse.layout, experts.up.weights.layout], [Layout::Quant(Quant::Q8_0); 2]);
    assert!(load("synthetic:qwen3-8b").unwrap().drafter.is_none());
}
