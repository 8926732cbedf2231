//! The rows that a workgroup attends, which keys they see, and where their results go.

use super::Shape;
use crate::kernels::{
    Quad,
    meta::{self, band},
    primitives::{exp2, high, low, pack, pair_slot, regrouped_slot, sigmoid},
};
use cubecl::prelude::*;
use fulmar_core::Sight;
use std::f32::consts::LOG2_E;

#[derive(CubeType)]
pub struct Band {
    pub first_row: usize,
    pub rows: usize,
    pub position: usize,
    pub dropped: u32,
    pub table: usize,
    /// The first and last keys that any row sees.
    pub first: usize,
    pub last: usize,
    mask: usize,
}

#[cube]
impl Band {
    pub fn read(meta: &[u32], index: usize, #[comptime] shape: Shape) -> Band {
        let at = meta::HEADER + index * band::WORDS;
        let rows = meta[at + band::ROWS] as usize;
        let position = meta[at + band::POSITION] as usize;
        Band {
            first_row: meta[at + band::FIRST_ROW] as usize,
            rows,
            position,
            dropped: meta[at + band::DROPPED],
            table: meta[at + band::TABLE] as usize,
            first: first_visible(position, shape),
            last: meta[at + comptime!(if shape.sight == Sight::Segment { band::END } else { band::LAST })]
                as usize,
            mask: meta[at + band::MASK] as usize,
        }
    }

    /// Part `index` of those of `rows` rows. It may have none.
    pub fn part(&self, index: usize, #[comptime] rows: usize, #[comptime] shape: Shape) -> Band {
        let skipped = min(index * rows, self.rows);
        let (rows, position) = (min(self.rows - skipped, rows), self.position + skipped);
        Band {
            first_row: self.first_row + skipped,
            rows,
            position,
            dropped: self.dropped,
            table: self.table,
            first: first_visible(position, shape),
            last: if comptime!(shape.sight == Sight::Segment) { self.last } else { position + rows - 1 },
            mask: self.mask,
        }
    }

    /// The nearest key that is safe to read. Kernels read it in place of a hidden one, so that they
    /// never multiply an unwritten value by a zero weight.
    pub fn nearest(&self, key: usize) -> usize {
        min(max(key, self.first), self.last)
    }

    /// The position of the band's row `row`, or of its last.
    pub fn position_of(&self, row: usize) -> usize {
        min(self.position + row, self.last)
    }

    pub fn sees(&self, position: usize, key: usize, #[comptime] shape: Shape) -> bool {
        let last = if comptime!(shape.sight == Sight::Segment) { self.last } else { position };
        key <= last && key >= first_visible(position, shape)
    }
}

#[cube]
pub fn first_visible(position: usize, #[comptime] shape: Shape) -> usize {
    let least = comptime!(usize::from(shape.sight == Sight::AfterFirst));
    if comptime!(shape.window.is_some()) {
        let reach = comptime!(shape.window.unwrap() - 1);
        max(position, comptime!(reach + least).runtime()) - reach
    } else {
        least.runtime()
    }
}

/// The score of a band's row for a key, after any cap and mask.
#[cube]
pub fn adjusted(
    meta: &[u32],
    band: &Band,
    score: f32,
    head: usize,
    row: usize,
    key: usize,
    #[comptime] shape: Shape,
) -> f32 {
    if comptime!(shape.cap.is_some()) {
        let cap = comptime!(shape.cap.unwrap().get() * LOG2_E);
        fma(
            sigmoid(score * comptime!(2.0 / cap), shape.isa),
            comptime!(2.0 * cap).runtime(),
            comptime!(-cap).runtime(),
        )
    } else if shape.masked {
        let first = band.mask
            + head * meta[meta::MASK_HEAD] as usize
            + min(row, band.rows - 1) * meta[meta::MASK_ROW] as usize;
        score + f32::reinterpret(meta[first + band.nearest(key)])
    } else {
        score
    }
}

/// What turns a head's weighted sum into its result.
#[cube]
pub fn normaliser(table: &[Quad], head: usize, largest: f32, total: f32, #[comptime] shape: Shape) -> f32 {
    let mut all = total;
    if shape.sinks {
        let sink = f32::reinterpret(table[comptime!(shape.sinks_at()) + head].extract(0usize));
        all += exp2(min(sink - largest, 120.0f32), shape.isa);
    }
    select(all == 0.0f32, 0.0f32, 1.0f32 / all)
}

#[cube]
fn staged_at(pair: usize, #[comptime] shape: Shape) -> usize {
    if shape.regroups { regrouped_slot(pair) } else { pair_slot(pair) }
}

/// The projected gates for a pair of a head's result, if there are any.
#[cube]
pub fn gates(projected: &[u32], row: usize, head: usize, pair: usize, #[comptime] shape: Shape) -> u32 {
    if shape.gated {
        projected[row * comptime!(4 * shape.input_quads()) + head * comptime!(shape.size / 2) + pair]
    } else {
        0u32.runtime()
    }
}

/// Stages pair `pair` of a head's result, through its [`gates`]. The last head also zeroes the row's padding.
#[cube]
pub fn emit(
    out: &mut [u32],
    gates: u32,
    row: usize,
    head: usize,
    pair: usize,
    first: f32,
    second: f32,
    #[comptime] shape: Shape,
) {
    let pairs = comptime!(shape.size / 2);
    let at = row * comptime!(shape.output_words()) + head * pairs + pair;
    out[staged_at(at, shape)] = if shape.gated {
        pack(first * sigmoid(low(gates), shape.isa), second * sigmoid(high(gates), shape.isa), shape.isa)
    } else {
        pack(first, second, shape.isa)
    };
    let padding = comptime!(shape.output_words() - shape.query * pairs);
    #[unroll]
    for beyond in 0..comptime!(padding.div_ceil(pairs)) {
        if head == comptime!(shape.query - 1) && beyond * pairs + pair < padding {
            let at = at + comptime!((beyond + 1) * pairs);
            out[staged_at(at, shape)] = 0u32;
        }
    }
}
