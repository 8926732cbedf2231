//! Mixtures of experts.

use super::{
    Case, Verdict,
    layouts::{both_phases, row_counts},
    model::{BF16, Model, VOCABULARY, WIDTH},
    script::{Script, compare},
};
use crate::{
    Activation::{Clamped, Gelu, Silu},
    CacheFormat, Device, Float, Join, Layout, LoadOptions, Op, Phase, Pick, Plan, Quant, Segment,
    SharedExpert, Step, Token,
    reference::Reference,
};

/// The embedding rows from which [`decisive`] picks.
const CANDIDATES: usize = 6 * VOCABULARY;

pub fn cases() -> Vec<Case> {
    let case = |name: &str, model: fn() -> Model, play: fn(&mut Script) -> Verdict| {
        Case::new(format!("experts/{name}"), move |device| {
            let plan = decisive(model().plan(CANDIDATES, BF16, Some(BF16)));
            compare("", plan, CacheFormat::Bf16, play).run(device)
        })
    };
    vec![
        case("plain", plain, both_phases),
        case("rows-bf16", plain, row_counts),
        case("rows-q4_k", quantised, row_counts),
        case("ties", ties, both_phases),
        case("many", many, both_phases),
        case("odd-sizes", odd, both_phases),
        case("shared-wider", || shared(96), both_phases),
        case("shared-alike", || shared(64), both_phases),
        case("clamped-mxfp4", clamped, both_phases),
        case("beside-dense", || beside_dense(Model::new(WIDTH)), both_phases),
        case("beside-after-join", || beside_dense(normalised()), both_phases),
        case("layer-norm", centred, both_phases),
    ]
}

/// Experts between two dense branches, as they stand between attention layers.
fn plain() -> Model {
    let mut model = Model::new(WIDTH).feed_forward(96, Silu, [BF16; 3]);
    let experts = model.mixture(8, 2, 64, [BF16; 3]);
    model.experts(experts, Join::default()).feed_forward(96, Silu, [BF16; 3])
}

fn quantised() -> Model {
    let mut model = Model::new(256);
    let mut experts = model.mixture(8, 2, 256, [Quant::Q4_K, Quant::Q4_K, Quant::Q6_K].map(Layout::Quant));
    experts.router.scores = model.linear(8, 256, Layout::Float(Float::F32));
    model.experts(experts, Join::default())
}

/// Scores come in equal threes, so the last winner always has an equal that loses.
fn ties() -> Model {
    let mut model = Model::new(WIDTH);
    let mut experts = model.mixture(8, 2, 64, [BF16; 3]);
    let scores = &mut experts.router.scores.weights;
    *scores = scores.select(vec![0, 1, 0, 1, 0, 1, 1, 0]);
    model.experts(experts, Join::default())
}

fn many() -> Model {
    let mut model = Model::new(WIDTH);
    let mut experts = model.mixture(512, 10, 32, [BF16; 3]);
    experts.router.routing.renormalise = false;
    model.experts(experts, Join { scale: 8.0, ..Join::default() })
}

fn odd() -> Model {
    let mut model = Model::new(120);
    model.biases = true;
    let experts = model.mixture(5, 3, 40, [BF16; 3]);
    model.experts(experts, Join::default())
}

fn shared(hidden: usize) -> Model {
    let mut model = Model::new(WIDTH);
    let mut experts = model.mixture(8, 2, 64, [BF16; 3]);
    let [gate, up, score] = [hidden, hidden, 1].map(|rows| model.linear(rows, WIDTH, BF16));
    experts.shared = Some(SharedExpert { gate, up, down: model.linear(WIDTH, hidden, BF16), score });
    experts.router.routing.renormalise = false;
    model.experts(experts, Join::default())
}

/// The gain takes many gates past the limit.
fn clamped() -> Model {
    let mut model = Model::new(WIDTH);
    (model.biases, model.gain) = (true, 6.0);
    let mut experts = model.mixture(8, 2, 160, [Layout::Quant(Quant::MXFP4); 3]);
    experts.activation = Clamped;
    experts.router.scores.weights = model.random.matrix(8, WIDTH, BF16, 0.02);
    experts.down.bias = Some(model.random.vector(8 * WIDTH, -8.0, 8.0));
    model.experts(experts, Join::default())
}

/// A branch that is normalised before it joins the stream.
fn normalised() -> Model {
    let mut model = Model::new(WIDTH).feed_forward(96, Gelu, [BF16; 3]);
    let norm = Some(model.norm());
    model.ending(Op::Join(Join { norm, ..Join::default() }))
}

/// Gemma 4's shape.
fn beside_dense(before: Model) -> Model {
    let mut model = before.feed_forward(96, Gelu, [BF16; 3]);
    let mut experts = model.mixture(8, 2, 64, [BF16; 3]);
    experts.activation = Gelu;
    experts.router.norm = Some(model.norm());
    experts.router.routing.scales = Some(model.random.vector(8, 0.3, 2.0));
    let [first, norm, sum_norm] = [(); 3].map(|()| Some(model.norm()));
    model.ending(Op::Hold(first)).experts(experts, Join { norm, held: true, sum_norm, ..Join::default() })
}

fn centred() -> Model {
    let mut model = Model::new(WIDTH);
    model.centred = true;
    let experts = model.mixture(8, 2, 64, [BF16; 3]);
    model.experts(experts, Join::default())
}

/// Keeps the tokens whose winners are clearest, so that rounding cannot change them. The plan has one
/// mixture and nothing that mixes rows.
fn decisive(plan: Plan) -> Plan {
    let index = plan.ops.iter().position(|op| matches!(op, Op::Experts(_))).expect("there is a mixture");
    let Op::Experts(experts) = &plan.ops[index] else { unreachable!() };
    let (router, active) = (&experts.router, experts.router.routing.active);
    let scoring = Plan {
        ops: plan.ops[..index].to_vec(),
        norm: router.norm.clone().unwrap_or(experts.norm.clone()),
        head: router.scores.weights.clone(),
        ..plan.clone()
    };
    let segment = Segment {
        tokens: (0..CANDIDATES as u32).map(Token::Known).collect(),
        picks: (0..CANDIDATES).map(|row| Pick { row, logits: true, ..Pick::default() }).collect(),
        ..Segment::default()
    };
    let step = Step::new(Phase::Prefill, vec![segment]);
    let picked = Reference
        .load(&scoring, &LoadOptions::new(CANDIDATES), &|_, _| ())
        .and_then(|mut run| run.submit(&step).and_then(|()| run.collect()))
        .expect("the reference runs any plan");
    let margin = |mut scores: Vec<f32>| {
        let bias = router.scores.bias.iter().flat_map(|bias| bias.iter());
        scores.iter_mut().zip(bias).for_each(|(score, bias)| *score += bias);
        scores.sort_by(|a, b| b.total_cmp(a));
        let last = scores[active - 1];
        scores[active..].iter().find(|&&score| score < last).map_or(0.0, |next| last - next)
    };
    let mut tokens: Vec<_> =
        picked.into_iter().filter_map(|row| row.logits).map(margin).enumerate().collect();
    tokens.sort_by(|a, b| b.1.total_cmp(&a.1));
    let kept: Vec<usize> = tokens[..VOCABULARY].iter().map(|token| token.0).collect();
    Plan { embedding: plan.embedding.select(kept.clone()), head: plan.head.select(kept), ..plan }
}
