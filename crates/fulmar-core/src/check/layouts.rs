//! Matrix products: every weight layout, and sizes around tile edges.

use super::{
    Case, Verdict,
    model::{BF16, Model, VOCABULARY, WIDTH, heads},
    script::{Script, compare},
};
use crate::{
    Activation::{Gelu, Silu},
    CacheFormat, Code, Float, Layout,
    Phase::{Decode, Prefill},
    Plan, Quant,
};

pub fn cases() -> Vec<Case> {
    let case = |(name, plan): (String, Plan)| compare(name, plan, CacheFormat::Bf16, both_phases);
    let mut cases: Vec<_> = layouts().map(single).chain(mixed()).chain(shapes()).map(case).collect();
    for (name, layout) in [("bf16", BF16), ("q4_k", Layout::Quant(Quant::Q4_K))] {
        let plan = single((name, layout)).1;
        cases.push(compare(format!("shape/rows-{name}"), plan, CacheFormat::Bf16, row_counts));
    }
    // Wide enough that a device streams the gate, and does not hold all of it.
    let gate = Model::new(1024).feed_forward(256, Silu, [Layout::Quant(Quant::Q4_K); 3]).finish();
    cases.push(compare("shape/rows-wide-gate", gate, CacheFormat::Bf16, row_counts));
    cases
}

pub fn both_phases(script: &mut Script) -> Verdict {
    script.feed(Prefill, &[(0, 37)])?;
    script.feed(Decode, &[(0, 1)])?;
    script.feed(Decode, &[(0, 3), (1, 2)])
}

pub fn row_counts(script: &mut Script) -> Verdict {
    for rows in [1, 15, 16, 17, 127, 128, 129, 257] {
        script.feed(Prefill, &[(0, rows)])?;
    }
    [2, 4, 7, 8, 9, 16, 17, 32, 33].into_iter().try_for_each(|rows| script.feed(Decode, &[(1, rows)]))
}

fn layouts() -> impl Iterator<Item = (&'static str, Layout)> {
    let floats = [("f32", Float::F32), ("f16", Float::F16), ("bf16", Float::Bf16)];
    let quants = [
        ("q8_0", Quant::Q8_0),
        ("q4_0", Quant::Q4_0),
        ("q4_1", Quant::Q4_1),
        ("q5_0", Quant::Q5_0),
        ("q5_1", Quant::Q5_1),
        ("q2_k", Quant::Q2_K),
        ("q3_k", Quant::Q3_K),
        ("q4_k", Quant::Q4_K),
        ("q5_k", Quant::Q5_K),
        ("q6_k", Quant::Q6_K),
        ("iq4_nl", Quant::IQ4_NL),
        ("iq4_xs", Quant::IQ4_XS),
        ("mxfp4", Quant::MXFP4),
        ("gf4", Quant::GF4),
        ("affine2", Quant::affine(2, 32, Float::F16)),
        ("affine3", Quant::affine(3, 64, Float::Bf16)),
        ("affine4", Quant::affine(4, 64, Float::Bf16)),
        ("affine5", Quant::affine(5, 128, Float::F16)),
        ("affine6", Quant::affine(6, 32, Float::F32)),
        ("affine8", Quant::affine(8, 64, Float::Bf16)),
        ("affine8-f16", Quant::affine(8, 64, Float::F16)),
        ("e4m3-blocks", Quant::fp8(Code::E4m3, 128)),
        ("e4m3-rows", Quant::fp8(Code::E4m3, Quant::WHOLE_ROW)),
        ("e5m2", Quant::fp8(Code::E5m2, Quant::WHOLE_ROW)),
    ];
    let floats = floats.into_iter().map(|(name, float)| (name, Layout::Float(float)));
    floats.chain(quants.map(|(name, quant)| (name, Layout::Quant(quant))))
}

/// One layout as embedding, gate, up, down and head. Where it may, a row ends in a short group.
fn single((name, layout): (&str, Layout)) -> (String, Plan) {
    let nested = matches!(layout, Layout::Quant(Quant { nesting: Some(_), .. }));
    let (width, hidden) = if nested { (256, 768) } else { (160, 296) };
    let model = Model::new(width).feed_forward(hidden, Silu, [layout; 3]);
    (format!("layout/{name}"), model.plan(VOCABULARY, layout, None))
}

fn mixed() -> [(String, Plan); 3] {
    let [q4_k, q6_k, q8_0, q5_0] = [Quant::Q4_K, Quant::Q6_K, Quant::Q8_0, Quant::Q5_0].map(Layout::Quant);
    let biased = |width| {
        let mut model = Model::new(width);
        model.biases = true;
        model
    };
    let project = biased(256).attention(heads(4, 2, 64), [q4_k, BF16, q6_k, q4_k]);
    let gate = biased(256).feed_forward(256, Gelu, [q8_0, q4_k, q6_k]);
    let float_gate = Model::new(WIDTH).feed_forward(96, Silu, [Layout::Float(Float::F16), q5_0, BF16]);
    [
        ("layout/mixed-project".into(), project.plan(VOCABULARY, q4_k, Some(q6_k))),
        ("layout/mixed-gate".into(), gate.plan(VOCABULARY, BF16, Some(q8_0))),
        ("layout/mixed-float-gate".into(), float_gate.plan(VOCABULARY, q8_0, Some(BF16))),
    ]
}

fn shapes() -> Vec<(String, Plan)> {
    let q8_0 = Layout::Quant(Quant::Q8_0);
    let mut plans = Vec::new();
    for (width, hidden, vocabulary, layout) in [
        (24, 40, 15, BF16),
        (32, 16, 17, BF16),
        (120, 136, 127, BF16),
        (128, 256, 256, BF16),
        (264, 248, 257, BF16),
        (520, 2056, 33, BF16),
        (32, 24, 31, q8_0),
        (544, 2080, 129, q8_0),
    ] {
        let mut model = Model::new(width);
        model.biases = width % 16 != 0;
        let model = model.feed_forward(hidden, if width == 128 { Gelu } else { Silu }, [layout; 3]);
        plans.push((format!("shape/{width}x{hidden}"), model.plan(vocabulary, layout, Some(layout))));
    }
    // Inputs, values and the gated product all pass 65,504, the largest half.
    for (name, layout) in [("bf16", BF16), ("f16", Layout::Float(Float::F16)), ("q8_0", q8_0)] {
        let mut model = Model::new(WIDTH);
        let heads = model.normalised(heads(4, 2, 64));
        model.gain = 2e5;
        let mut model = model.attention(heads, [layout; 4]);
        model.gain = 400.0;
        plans
            .push((format!("shape/large-values-{name}"), model.feed_forward(96, Silu, [layout; 3]).finish()));
    }
    plans
}
