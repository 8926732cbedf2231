//! Attention over the paged cache.

use super::{
    Case, Verdict,
    model::{BF16, Model, WIDTH, heads},
    script::{Script, compare},
};
use crate::{
    CacheFormat, Heads,
    Phase::{Decode, Prefill},
    Plan, Rope,
};

pub fn cases() -> Vec<Case> {
    let case = |name: &str, plan, play: fn(&mut Script) -> Verdict| {
        compare(format!("attention/{name}"), plan, CacheFormat::Bf16, play)
    };
    let layer = |heads| Model::new(WIDTH).attention(heads, [BF16; 4]).finish();
    let plain = || heads(4, 2, 64);
    let mut cases = vec![
        case("plain", Model::plain().finish(), short),
        case("edges", Model::plain().finish(), edges),
        case("long", Model::plain().finish(), long),
        case("rolling", layer(partial(plain())), rolling),
        case("far-positions", Model::plain().finish(), far),
        case("cap", layer(Heads { cap: Some(2.0), ..plain() }), short),
        case("window-5", layer(Heads { window: Some(5), ..plain() }), short),
        case("window-100", layer(Heads { window: Some(100), ..plain() }), edges),
        case("window-300", layer(Heads { window: Some(300), ..plain() }), long),
        case("options", with_options(), short),
        case("two-pools", two_pools(), edges),
        case("mixed-heads", mixed_heads(), short),
    ];
    for (query, key_value, size) in
        [(3, 3, 16), (5, 1, 80), (2, 1, 96), (16, 2, 128), (2, 1, 256), (2, 2, 512)]
    {
        cases.push(case(
            &format!("heads-{query}:{key_value}x{size}"),
            layer(heads(query, key_value, size)),
            short,
        ));
    }
    for (name, cache) in [("q8", CacheFormat::Q8), ("fp8", CacheFormat::Fp8)] {
        let name = format!("attention/cache-{name}");
        cases.push(compare(format!("{name}-80"), layer(heads(5, 1, 80)), cache, short));
        cases.push(compare(format!("{name}-rolling"), Model::plain().finish(), cache, rolling));
        cases.push(compare(name, Model::plain().finish(), cache, edges));
    }
    cases
}

/// Rotates only three eighths of each head, and scales them.
fn partial(heads: Heads) -> Heads {
    Heads { rope: Rope { magnitude: 1.2, ..Rope::new(500.0, heads.size * 3 / 8) }, ..heads }
}

/// Biases, query and key norms, partial rotation and sinks.
fn with_options() -> Plan {
    let mut model = Model::new(WIDTH);
    model.biases = true;
    let sinks = Some(model.random.vector(4, 2.0, 6.0));
    let heads = model.normalised(Heads { sinks, ..partial(heads(4, 2, 64)) });
    model.attention(heads, [BF16; 4]).finish()
}

/// Two full layers that share a pool, around a windowed one.
fn two_pools() -> Plan {
    let gentle = Heads { scale: 0.125, ..heads(4, 2, 64) };
    let layers = [gentle.clone(), Heads { window: Some(20), ..gentle.clone() }, gentle];
    layers.into_iter().fold(Model::new(WIDTH), |model, heads| model.attention(heads, [BF16; 4])).finish()
}

/// As in Gemma 4, where a device may need a different kernel for each layer.
fn mixed_heads() -> Plan {
    let gentle = |size: usize| Heads { scale: (size as f32).sqrt().recip(), ..heads(2, 1, size) };
    let layers = [gentle(64), Heads { window: Some(20), ..gentle(512) }, gentle(512)];
    layers.into_iter().fold(Model::new(WIDTH), |model, heads| model.attention(heads, [BF16; 4])).finish()
}

pub fn short(script: &mut Script) -> Verdict {
    script.feed(Prefill, &[(0, 70), (1, 3)])?;
    script.feed(Decode, &[(0, 1)])?;
    script.feed(Prefill, &[(1, 9)])?;
    script.feed(Decode, &[(1, 4), (2, 1), (0, 2)])
}

/// Lengths just below, on and above 64 and 256, reached in both phases.
fn edges(script: &mut Script) -> Verdict {
    script.feed(Prefill, &[(0, 62), (1, 254), (2, 63), (3, 255)])?;
    for _ in 0..3 {
        script.feed(Decode, &[(0, 1), (1, 1)])?;
        script.feed(Prefill, &[(2, 1), (3, 1)])?;
    }
    script.feed(Prefill, &[(0, 60), (2, 185)])?;
    script.feed(Decode, &[(0, 7), (2, 16)])
}

fn long(script: &mut Script) -> Verdict {
    script.feed(Prefill, &[(0, 1020)])?;
    script.feed(Decode, &[(0, 8), (1, 1)])?;
    script.feed(Prefill, &[(0, 90)])?;
    (0..3).try_for_each(|_| script.feed(Decode, &[(0, 1)]))
}

pub fn rolling(script: &mut Script) -> Verdict {
    script.feed(Prefill, &[(0, 140)])?;
    script.fork(0, 1);
    script.feed(Decode, &[(0, 2), (1, 3)])?;
    script.roll(0);
    script.feed(Decode, &[(0, 4), (1, 1)])?;
    script.roll(1);
    script.feed(Prefill, &[(1, 20)])
}

/// An angle computed in `f32` would be off by a good part of a radian here.
fn far(script: &mut Script) -> Verdict {
    script.skip(0, 10_000_000);
    script.skip(1, 131_000);
    short(script)
}
