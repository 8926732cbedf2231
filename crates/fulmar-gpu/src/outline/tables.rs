//! An attention layer in its kernels' terms: reordered projections, a shape and a table.

use crate::{
    kernels::{Real, attention::Shape},
    launch::{Result, Target},
};
use fulmar_core::{Attend, CacheFormat, GroupNorm, Heads, Linear, Norm};
use std::f64::consts::{LOG2_E, TAU};

/// The element of a head that lies at `place` once rotated pairs are adjacent.
pub fn paired(heads: &Heads, place: usize) -> usize {
    let pairs = heads.rope.frequencies.len();
    if place < 2 * pairs { place / 2 + place % 2 * pairs } else { place }
}

/// Reorders the query and key features of the projections before an attention layer.
pub fn pair_up(parts: &[Linear], attend: &Attend) -> Result<Vec<Linear>> {
    let (heads, [queries, keys, ..], mut first) = (&attend.heads, attend.parts(), 0);
    let reorder = |part: &Linear| {
        let (rows, rotated) = (part.weights.rows, (queries + keys).saturating_sub(first));
        first += rows;
        if !rows.is_multiple_of(heads.size) {
            return Err("a projection before attention must hold whole heads".into());
        }
        let source = |row: usize| {
            if row < rotated { row - row % heads.size + paired(heads, row % heads.size) } else { row }
        };
        let order: Vec<usize> = (0..rows).map(source).collect();
        let bias = part.bias.as_ref().map(|bias| order.iter().map(|&row| bias[row]).collect());
        Ok(Linear { weights: part.weights.select(order), bias })
    };
    parts.iter().map(reorder).collect()
}

/// The table that [`Shape::turns_at`] describes.
pub fn attention_table(heads: &Heads) -> Vec<u32> {
    let rotated = 2 * heads.rope.frequencies.len();
    let gains = |norm: Option<&Norm>, scale: f32| -> Vec<u32> {
        let gain = |place| {
            let magnitude = if place < rotated { heads.rope.magnitude } else { 1.0 };
            norm.map_or(1.0, |norm| norm.weight[paired(heads, place)]) * magnitude * scale
        };
        (0..heads.size).map(gain).map(f32::to_bits).collect()
    };
    let (query, key) = heads.norms.as_ref().map(|(query, key)| (query, key)).unzip();
    let mut table =
        [gains(query, heads.scale * LOG2_E as f32), gains(key, 1.0), vec![1f32.to_bits(); heads.size]]
            .concat();
    for &frequency in heads.rope.frequencies.iter() {
        let turns = ((f64::from(frequency) / TAU).rem_euclid(1.0) * 2f64.powi(64)) as u64;
        table.extend([turns as u32, (turns >> 32) as u32]);
    }
    table.resize(4 * heads.size, 0);
    table.extend(
        heads
            .sinks
            .iter()
            .flat_map(|sinks| sinks.iter())
            .flat_map(|sink| [(sink * LOG2_E as f32).to_bits(); 4]),
    );
    table
}

/// The epsilon of a norm on the values that attention's kernels can apply along with those on queries and keys.
pub fn value_epsilon(Attend { heads, adjust, .. }: &Attend) -> Option<Real> {
    let GroupNorm { group, norm } = adjust.norms[2].as_ref()?;
    let bare = *group == heads.size && !norm.centred && norm.weight.iter().all(|&weight| weight == 1.0);
    (bare && heads.norms.is_some() && adjust.clip.is_none()).then(|| Real::new(norm.epsilon))
}

pub fn attention_shape(attend: &Attend, pools: usize, cache: CacheFormat, target: &Target) -> Shape {
    let Attend { heads, pool, gated, source, sight, .. } = attend;
    Shape {
        isa: target.isa,
        query: heads.query,
        key_value: heads.key_value,
        size: heads.size,
        epsilons: heads
            .norms
            .as_ref()
            .map(|(query, key)| (Real::new(query.epsilon), Real::new(key.epsilon), value_epsilon(attend))),
        window: heads.window.map(|window| window.min(1 << 30)),
        sight: *sight,
        cap: heads.cap.map(Real::new),
        sinks: heads.sinks.is_some(),
        masked: false,
        gated: *gated,
        borrows: source.is_some(),
        regroups: false,
        cache,
        pool: *pool,
        pools,
    }
}
