//! The running softmax of a warp whose scores are in `mma`'s layout: lane `4g + t` holds, of each 8 keys,
//! keys `2t` and `2t + 1` for query `g` and then for query `g + 8`. PTX only.

use super::{
    EMPTY, Shape,
    band::{Band, adjusted},
};
use crate::kernels::{
    Quad,
    primitives::{exp2, filled, group_max, group_sum, pack, quad},
};
use cubecl::prelude::*;

/// How far a score may pass the one that weights are relative to. Sums then seldom need rescaling.
const SLACK: f32 = 6.0;

#[derive(CubeType)]
pub struct Softmax {
    /// For each of this lane's queries: its head and row, a score near its largest, and this lane's share of its
    /// total weight.
    heads: Array<usize>,
    rows: Array<usize>,
    pub largest: Array<f32>,
    totals: Array<f32>,
}

#[cube]
impl Softmax {
    /// Query `i` of the warp is head `first_head + i % share` of the band's row `first_row + i / share`.
    pub fn new(first_head: usize, first_row: usize, #[comptime] share: usize) -> Softmax {
        let mut heads = Array::<usize>::new(2usize);
        let mut rows = Array::<usize>::new(2usize);
        #[unroll]
        for half in 0..2usize {
            let query = 8 * half + UNIT_POS as usize % 32 / 4;
            heads[half] = first_head + query % share;
            rows[half] = first_row + query / share;
        }
        Softmax { heads, rows, largest: filled::<f32>(EMPTY, 2usize), totals: filled::<f32>(0.0f32, 2usize) }
    }

    /// Turns the scores of `8 * tiles` keys from `first` into weights, and returns the factors by which
    /// earlier sums shrink. `edge` says that some key may be hidden. With one of `halves`, only the first
    /// 8 queries count.
    pub fn absorb(
        &mut self,
        meta: &[u32],
        band: &Band,
        scores: &mut Array<f32>,
        first: usize,
        edge: bool,
        #[comptime] tiles: usize,
        #[comptime] halves: usize,
        #[comptime] shape: Shape,
    ) -> Array<f32> {
        #[unroll]
        for index in 0..comptime!(if shape.cap.is_some() || shape.masked { 4 * tiles } else { 0 }) {
            let half = comptime!(index / 2 % 2);
            scores[index] = adjusted(
                meta,
                band,
                scores[index],
                self.heads[half],
                self.rows[half],
                key_at(first, index),
                shape,
            );
        }
        if edge {
            #[unroll]
            for index in 0..comptime!(4 * tiles) {
                let seen = band.sees(
                    band.position_of(self.rows[comptime!(index / 2 % 2)]),
                    key_at(first, index),
                    shape,
                );
                scores[index] = select(seen, scores[index], comptime!(f32::MIN).runtime());
            }
        }
        let mut factors = filled::<f32>(1.0f32, 2usize);
        #[unroll]
        for half in 0..halves {
            let mut largest = self.largest[half];
            #[unroll]
            for index in 0..comptime!(2 * tiles) {
                largest = max(largest, scores[comptime!(index / 2 * 4 + 2 * half + index % 2)]);
            }
            largest = group_max(largest, 4usize);
            largest = select(largest > self.largest[half] + SLACK, largest, self.largest[half]);
            factors[half] = exp2(self.largest[half] - largest, shape.isa);
            self.largest[half] = largest;
            let mut total = self.totals[half] * factors[half];
            #[unroll]
            for index in 0..comptime!(2 * tiles) {
                let at = comptime!(index / 2 * 4 + 2 * half + index % 2);
                scores[at] = exp2(scores[at] - largest, shape.isa);
                total += scores[at];
            }
            self.totals[half] = total;
        }
        factors
    }

    pub fn total(&self, #[comptime] half: usize) -> f32 {
        group_sum(self.totals[half], 4usize)
    }
}

#[cube]
fn key_at(first: usize, #[comptime] index: usize) -> usize {
    first + UNIT_POS as usize % 4 * 2 + comptime!(index / 4 * 8 + index % 2)
}

/// The weights of keys `16 * step..` as `mma`'s first operand.
#[cube]
pub fn operand(
    weights: &Array<f32>,
    #[comptime] step: usize,
    #[comptime] halves: usize,
    #[comptime] shape: Shape,
) -> Quad {
    let mut out = quad(0u32, 0u32, 0u32, 0u32);
    #[unroll]
    for index in 0..4usize {
        if comptime!(index % 2 < halves) {
            out.insert(
                index,
                pack(weights[8 * step + 2 * index], weights[8 * step + 2 * index + 1], shape.isa),
            );
        }
    }
    out
}
