//! The loop of [`Split`] without matrix units. A few neighbouring units form a slot, which has keys and
//! a running softmax of its own; each of its units holds some runs of every head.

use super::{
    EMPTY,
    band::{Band, adjusted},
    cache::{self, KEY, VALUE},
    split::{Split, begin, first_step, key_value_head, next_step},
};
use crate::kernels::{
    Quad,
    primitives::{dot_run, exp2, filled, group_sum, unpack_run},
};
use cubecl::prelude::*;

impl Split {
    fn unit_runs(&self) -> usize {
        self.shape.runs().div_ceil(self.lanes)
    }

    /// Floats that a unit holds per query: its share of the weighted sum, the maximum, the total.
    fn unit_state(&self) -> usize {
        8 * self.unit_runs() + 2
    }

    /// Keys that a slot loads at a time. It sets the order of sums, so it must not depend on the rows.
    fn reach(&self) -> usize {
        (4 / self.unit_runs().next_power_of_two()).max(1)
    }
}

/// This unit's state for each query.
#[cube]
pub fn attend(
    meta: &[u32],
    table: &[Quad],
    heads: &[Quad],
    quads: &mut [Quad],
    words: &mut [u32],
    band: &Band,
    #[comptime] config: Split,
) -> Array<f32> {
    let shape = config.shape;
    let (queries, runs, own, reach) =
        comptime!((config.queries(), shape.runs(), config.unit_runs(), config.reach()));
    let (stride, size) = comptime!((config.slots() * reach, config.unit_state()));
    let (slot, lane) = (UNIT_POS as usize / config.lanes, UNIT_POS as usize % config.lanes);

    let mut step = first_step(band, stride);
    let mut held = Array::<Quad>::new(comptime!(2 * reach * own));
    // Without dependent launch the cache is complete, so its latency can overlap the rotation.
    fetch(meta, &*quads, &*words, band, step + slot * reach, &mut held, config);
    let ready = begin(meta, table, heads, quads, words, band, config);

    let mut state = filled::<f32>(0.0f32, comptime!(queries * size));
    #[unroll]
    for query in 0..queries {
        state[query * size + 8 * own] = EMPTY;
    }
    while step <= band.last {
        let first = step + slot * reach;
        if config.fused {
            #[unroll]
            for index in 0..comptime!(2 * reach * own) {
                if first + comptime!(index / own % reach) >= band.last || band.first == band.last {
                    let run = min(comptime!(index % own * config.lanes) + lane, comptime!(runs - 1));
                    held[index] = ready[comptime!((queries + index / own / reach) * runs) + run];
                }
            }
        }
        let mut scores = filled::<f32>(0.0f32, comptime!(queries * reach));
        #[unroll]
        for index in 0..own {
            let run = index * config.lanes + lane;
            if run < runs {
                let mut keys = Sequence::<Array<f32>>::new();
                #[unroll]
                for key in 0..reach {
                    keys.push(cache::widen(held[key * own + index], shape));
                }
                #[unroll]
                for query in 0..queries {
                    let elements = unpack_run(ready[query * runs + run]);
                    #[unroll]
                    for key in 0..reach {
                        let at = comptime!(query * reach + key);
                        scores[at] = dot_run(&elements, keys.index(key), scores[at]);
                    }
                }
            }
        }
        #[unroll]
        for query in 0..queries {
            let (at, stats) = comptime!((query * size, query * size + 8 * own));
            let (head, row) = (
                CUBE_POS_X as usize * config.share + comptime!(query % config.share),
                comptime!(query / config.share).runtime(),
            );
            let position = band.position_of(row);
            let mut largest = state[stats];
            #[unroll]
            for key in 0..reach {
                let score = adjusted(
                    meta,
                    band,
                    group_sum(scores[query * reach + key], config.lanes),
                    head,
                    row,
                    first + key,
                    shape,
                );
                scores[query * reach + key] = select(band.sees(position, first + key, shape), score, EMPTY);
                largest = max(largest, scores[query * reach + key]);
            }
            let factor = select(largest == state[stats], 1.0f32, exp2(state[stats] - largest, shape.isa));
            state[stats] = largest;
            state[stats + 1] *= factor;
            #[unroll]
            for element in 0..comptime!(8 * own) {
                state[at + element] *= factor;
            }
            #[unroll]
            for key in 0..reach {
                let score = scores[query * reach + key];
                scores[query * reach + key] =
                    select(score <= EMPTY, 0.0f32, exp2(score - largest, shape.isa));
                state[stats + 1] = fma(scores[query * reach + key], 1.0f32, state[stats + 1]);
            }
        }
        #[unroll]
        for index in 0..comptime!(reach * own) {
            let value = cache::widen(held[reach * own + index], shape);
            #[unroll]
            for query in 0..queries {
                #[unroll]
                for element in 0..8usize {
                    let at = comptime!(query * size + index % own * 8 + element);
                    state[at] =
                        fma(scores[comptime!(query * reach + index / own)], value[element], state[at]);
                }
            }
        }
        step = next_step(band, step, stride, config);
        if step <= band.last {
            fetch(meta, &*quads, &*words, band, step + slot * reach, &mut held, config);
        }
    }
    state
}

/// Loads this unit's runs of a slot's keys from `first`, and then of their values.
#[cube]
fn fetch(
    meta: &[u32],
    quads: &[Quad],
    words: &[u32],
    band: &Band,
    first: usize,
    held: &mut Array<Quad>,
    #[comptime] config: Split,
) {
    let shape = config.shape;
    let (own, reach) = comptime!((config.unit_runs(), config.reach()));
    let block = cache::block_of(meta, band.table, band.nearest(first), key_value_head(config), shape);
    #[unroll]
    for index in 0..comptime!(2 * reach * own) {
        let kind = comptime!(if index < reach * own { KEY } else { VALUE });
        let entry = cache::entry(kind, band.nearest(first + comptime!(index / own % reach)));
        let run = min(
            comptime!(index % own * config.lanes) + UNIT_POS as usize % config.lanes,
            comptime!(shape.runs() - 1),
        );
        held[index] = cache::load(quads, words, block, entry, run, shape);
    }
}

/// Writes the partial results of the batch of queries that starts at `first`.
#[cube]
pub fn share(state: &Array<f32>, parts: &mut Shared<[f32]>, first: usize, #[comptime] config: Split) {
    let (slot, lane) = (UNIT_POS as usize / config.lanes, UNIT_POS as usize % config.lanes);
    let own = comptime!(config.unit_runs());
    #[unroll]
    for query in 0..comptime!(config.queries()) {
        let (from, batch) = comptime!((query * config.unit_state(), config.batch()));
        let to = comptime!(query % batch * config.pitch()) + slot * comptime!(config.partial());
        if first == comptime!(query / batch * batch) {
            #[unroll]
            for index in 0..own {
                let run = index * config.lanes + lane;
                if run < comptime!(config.shape.runs()) {
                    #[unroll]
                    for element in 0..8usize {
                        parts[to + 8 * run + element] = state[from + 8 * index + element];
                    }
                }
            }
            if lane == 0 {
                parts[to + config.shape.size] = state[from + 8 * own];
                parts[to + config.shape.size + 1] = state[from + 8 * own + 1];
            }
        }
    }
}
