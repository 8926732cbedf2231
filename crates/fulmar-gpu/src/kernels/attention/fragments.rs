//! The loop of [`Split`] on matrix units. Each warp reads 16 keys and values at a time straight into
//! `mma` operands, with no stop in shared memory. PTX only.

use super::{
    band::Band,
    cache::{self, KEY, VALUE},
    softmax::{Softmax, operand},
    split::{Split, begin, first_step, key_value_head, next_step},
};
use crate::kernels::{
    Quad,
    primitives::{filled, four, interleave, mma, mma_runs, set_four, wait},
};
use cubecl::prelude::*;

/// Keys per step of a workgroup's 8 warps.
const STRIDE: usize = 128;
/// Quads of keys or values that a lane takes at a time.
const BATCH: usize = 16;

/// Leaves each warp's partial results in `parts`.
#[cube]
pub fn attend(
    meta: &[u32],
    table: &[Quad],
    heads: &[Quad],
    quads: &mut [Quad],
    words: &mut [u32],
    band: &Band,
    parts: &mut Shared<[f32]>,
    #[comptime] config: Split,
) {
    let shape = config.shape;
    let (queries, runs) = comptime!((config.queries(), shape.runs()));
    let halves = comptime!(queries.div_ceil(8));
    let (key_steps, value_steps) = comptime!((runs.div_ceil(4), runs.div_ceil(8)));
    let warp = UNIT_POS as usize / 32;
    let (g, t) = (UNIT_POS as usize % 32 / 4, UNIT_POS as usize % 4);

    // Earlier keys are not the previous kernel's work, so a fused kernel loads them before it waits.
    if !config.fused {
        wait(shape.isa);
    }
    let mut step = first_step(band, STRIDE);
    let mut keys = Array::<Quad>::new(comptime!(2 * key_steps));
    let mut values = Array::<Quad>::new(comptime!(4 * value_steps));
    // Registers cannot hold a step of the largest heads, so those are fetched in batches as they are needed.
    let (ahead, all_keys, all_values) =
        comptime!((shape.size <= 256, (0, 2 * key_steps), (0, 4 * value_steps)));
    let mut block = block_for(meta, band, step + 16 * warp, config);
    if ahead {
        fetch(&*quads, &*words, band, block, step + 16 * warp, &mut keys, KEY, all_keys, config);
        fetch(&*quads, &*words, band, block, step + 16 * warp, &mut values, VALUE, all_values, config);
    }
    let ready = begin(meta, table, heads, quads, words, band, config);

    let mut softmax = Softmax::new(CUBE_POS_X as usize * config.share, 0usize, config.share);
    let mut sums = filled::<f32>(0.0f32, comptime!(32 * value_steps));
    while step + 16 * warp <= band.last {
        let first = step + 16 * warp;
        step = next_step(band, step, STRIDE, config);
        let next = step + 16 * warp;
        let next_block = block_for(meta, band, next, config);
        let fresh = first + 15 >= band.last || band.first == band.last;
        let mut scores = filled::<f32>(0.0f32, 8usize);
        #[unroll]
        for index in 0..key_steps {
            if comptime!(2 * index % BATCH == 0) {
                let batch = comptime!((2 * index, all_keys.1.min(2 * index + BATCH)));
                if comptime!(!ahead) {
                    fetch(&*quads, &*words, band, block, first, &mut keys, KEY, batch, config);
                }
                if config.fused && fresh {
                    patch(&ready, band, first, &mut keys, KEY, batch, config);
                }
            }
            let run = 4 * index + t;
            let mut sides = filled::<Quad>(Quad::new(0u32), 2usize);
            #[unroll]
            for half in 0..halves {
                if 8 * half + g < queries && run < runs {
                    sides[half] = ready[(8 * half + g) * runs + run];
                }
            }
            #[unroll]
            for tile in 0..2usize {
                let key = cache::as_bf16(keys[2 * index + tile], shape);
                let product = mma_runs(sides[0], sides[1], key, four(&scores, tile));
                set_four(&mut scores, tile, product, halves);
            }
        }
        if ahead && next <= band.last {
            fetch(&*quads, &*words, band, next_block, next, &mut keys, KEY, all_keys, config);
        }

        let factors = softmax.absorb(meta, band, &mut scores, first, true, 2usize, halves, shape);
        let weights = operand(&scores, 0usize, halves, shape);
        // Column `g` of product `8c + e` is element `e` of run `8c + g`.
        #[unroll]
        for index in 0..value_steps {
            if comptime!(4 * index % BATCH == 0) {
                let batch = comptime!((4 * index, all_values.1.min(4 * index + BATCH)));
                if comptime!(!ahead) {
                    fetch(&*quads, &*words, band, block, first, &mut values, VALUE, batch, config);
                }
                if config.fused && fresh {
                    patch(&ready, band, first, &mut values, VALUE, batch, config);
                }
            }
            let mut rows = Array::<Quad>::new(4usize);
            #[unroll]
            for key in 0..4usize {
                rows[key] = cache::as_bf16(values[4 * index + key], shape);
            }
            #[unroll]
            for element in 0..8usize {
                let (word, which, tile) = comptime!((element / 2, element % 2, 8 * index + element));
                #[unroll]
                for sum in 0..comptime!(2 * halves) {
                    sums[4 * tile + sum] *= factors[comptime!(sum / 2)];
                }
                let early = interleave(rows[0].extract(word), rows[1].extract(word), which);
                let late = interleave(rows[2].extract(word), rows[3].extract(word), which);
                let product = mma(weights, early, late, four(&sums, tile));
                set_four(&mut sums, tile, product, halves);
            }
        }
        if ahead && next <= band.last {
            fetch(&*quads, &*words, band, next_block, next, &mut values, VALUE, all_values, config);
        }
        block = next_block;
    }

    #[unroll]
    for half in 0..halves {
        let total = softmax.total(half);
        if 8 * half + g < queries {
            let at = (8 * half + g) * comptime!(config.pitch()) + warp * comptime!(config.partial());
            #[unroll]
            for index in 0..comptime!(16 * value_steps) {
                let (tile, column) = comptime!((index / 2, index % 2));
                let run = comptime!(tile / 8 * 8 + column) + 2 * t;
                if run < runs {
                    parts[at + 8 * run + comptime!(tile % 8)] = sums[4 * tile + 2 * half + column];
                }
            }
            if t == 0 {
                parts[at + shape.size] = softmax.largest[half];
                parts[at + shape.size + 1] = total;
            }
        }
    }
}

#[cube]
fn block_for(meta: &[u32], band: &Band, first: usize, #[comptime] config: Split) -> usize {
    cache::block_of(meta, band.table, band.nearest(first), key_value_head(config), config.shape)
}

/// The key, of the 16 from `first`, and the run that this lane holds at `index`.
#[cube]
fn held_at(
    first: usize,
    #[comptime] index: usize,
    #[comptime] kind: usize,
    #[comptime] config: Split,
) -> (usize, usize) {
    let (g, t) = (UNIT_POS as usize % 32 / 4, UNIT_POS as usize % 4);
    let key = if comptime!(kind == KEY) {
        g + comptime!(index % 2 * 8)
    } else {
        2 * t + comptime!(index % 4 / 2 * 8 + index % 2)
    };
    let run =
        if comptime!(kind == KEY) { comptime!(index / 2 * 4) + t } else { comptime!(index / 4 * 8) + g };
    let runs = comptime!(config.shape.runs());
    (first + key, if comptime!(runs % 8 == 0) { run } else { min(run, comptime!(runs - 1)) })
}

#[cube]
fn fetch(
    quads: &[Quad],
    words: &[u32],
    band: &Band,
    block: usize,
    first: usize,
    held: &mut Array<Quad>,
    #[comptime] kind: usize,
    #[comptime] quads_held: (usize, usize),
    #[comptime] config: Split,
) {
    #[unroll]
    for index in comptime!(quads_held.0)..comptime!(quads_held.1) {
        let (key, run) = held_at(first, index, kind, config);
        held[index] =
            cache::load(quads, words, block, cache::entry(kind, band.nearest(key)), run, config.shape);
    }
}

/// Replaces what was read in place of the new key or value, which was not in the cache yet.
#[cube]
fn patch(
    ready: &Shared<[Quad]>,
    band: &Band,
    first: usize,
    held: &mut Array<Quad>,
    #[comptime] kind: usize,
    #[comptime] quads_held: (usize, usize),
    #[comptime] config: Split,
) {
    #[unroll]
    for index in comptime!(quads_held.0)..comptime!(quads_held.1) {
        let (key, run) = held_at(first, index, kind, config);
        if band.nearest(key) == band.last {
            held[index] = ready[comptime!((config.queries() + kind) * config.shape.runs()) + run];
        }
    }
}
