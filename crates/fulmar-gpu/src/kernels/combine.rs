//! Ends a mixture as a residual projection would: adds the experts' weighted results to the stream, and stages it
//! for the next norm.
//!
//! The table has the branch's scale and the stream's in a row of their own, and then the norm's weights.

use super::{
    Isa, Kernel, Quad, TILE, UNITS,
    experts::{Expert, fetch_first, sweep, totals},
    kernel,
    multiply::{land, lift},
    primitives::{filled, high, low, pack, published, release, wait},
    route::record,
    stream::stage_pair,
    weights::code_tables,
};
use cubecl::prelude::*;

/// Takes results that the down projections have written. A unit takes a pair of features.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Combine {
    pub isa: Isa,
    pub padded: usize,
    pub ways: usize,
    pub stages: bool,
}

kernel!(Combine => combine_kernel::CombineKernel(table, routes, results, stream, staged, squares), |_| UNITS);

#[cube(launch_unchecked)]
fn combine_kernel(
    table: &[f32],
    routes: &[u32],
    results: &[u32],
    stream: &mut [f32],
    staged: &mut [u32],
    squares: &mut [f32],
    #[comptime] config: Combine,
) {
    release(config.isa);
    let (row, feature) = (CUBE_POS_Y as usize, 2 * (CUBE_POS_X as usize * UNITS + UNIT_POS as usize));
    let constants = constants(table, min(feature, comptime!(config.padded - 2)), config);
    wait(config.isa);
    if feature < config.padded {
        let mut pairs = Array::<u32>::new(config.ways);
        let mut weights = Array::<f32>::new(config.ways);
        #[unroll]
        for way in 0..config.ways {
            pairs[way] = results[((row * config.ways + way) * config.padded + feature) / 2];
            weights[way] = f32::reinterpret(routes[row * record::WORDS + record::WEIGHTS + way]);
        }
        let at = row * config.padded + feature;
        let before = (stream[at], stream[at + 1]);
        settle(&pairs, &weights, &constants, before, at, true, stream, staged, squares, config);
    }
}

/// The down projections and [`Combine`] in one launch, with the same result. A workgroup takes one tile of one
/// row, and has a team for each way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Converge(pub Expert, pub Combine);

kernel!(Converge => converge_kernel::ConvergeKernel(quads, words, bias, table, routes, input, stream, staged, squares),
    |this| this.0.units());

#[cube(launch_unchecked)]
fn converge_kernel(
    quads: &[Quad],
    words: &[u32],
    bias: &[f32],
    table: &[f32],
    routes: &[u32],
    input: &[Quad],
    stream: &mut [f32],
    staged: &mut [u32],
    squares: &mut [f32],
    #[comptime] config: Converge,
) {
    let Converge(down, combine) = comptime!(config);
    let (isa, ways, tiles) = comptime!((down.isa, down.ways, down.expert_tiles()));
    release(isa);
    let (unit, row) = (UNIT_POS as usize, CUBE_POS_Y as usize);
    let (way, record) = (unit / comptime!(32 * down.tiling.warps), row * record::WORDS);
    let tile = published(routes, record + record::EXPERTS + way, isa) as usize * tiles + CUBE_POS_X as usize;
    let mut held = Array::<u32>::new(comptime!(down.held()));
    fetch_first(quads, words, tile, &mut held, down);
    let tables = code_tables(down.sections);
    let feature = CUBE_POS_X as usize * TILE + unit % 8 * 2;
    let constants = constants(table, feature, combine);
    wait(isa);

    let (lifted, units) = comptime!((ways * down.lifted(), down.units()));
    let rows = lift(input, row * lifted, lifted, units);
    let at = row * combine.padded + feature;
    let before = (stream[at], stream[at + 1]);
    let listed = min(unit, comptime!(ways - 1));
    let (expert, weight) =
        (routes[record + record::EXPERTS + listed], routes[record + record::WEIGHTS + listed]);
    let mut partial = Shared::<[f32]>::new_slice(comptime!(down.partial_len()));
    let near = land(&rows, lifted, units);
    sweep(
        quads,
        words,
        tile,
        &mut held,
        &tables,
        near.as_slice(),
        &filled::<usize>(way, 1usize),
        &mut partial,
        down,
    );
    let mut routed = Shared::<[u32]>::new_slice(record::WORDS);
    if unit < ways {
        routed[record::EXPERTS + unit] = expert;
        routed[record::WEIGHTS + unit] = weight;
    }
    sync_cube();
    // All of a warp shuffles. Its other units repeat the first eight's work.
    if unit < 32 {
        let mut pairs = Array::<u32>::new(ways);
        let mut weights = Array::<f32>::new(ways);
        #[unroll]
        for way in 0..ways {
            let own = routed[record::EXPERTS + way] as usize * combine.padded + feature;
            let results = totals(&partial, bias, way, 0usize, own, 1.0f32, down);
            pairs[way] = pack(results[0], results[1], isa);
            weights[way] = f32::reinterpret(routed[record::WEIGHTS + way]);
        }
        settle(&pairs, &weights, &constants, before, at, unit < 8, stream, staged, squares, combine);
    }
}

/// The two scales, and the norm's weights for a pair of features.
#[cube]
fn constants(table: &[f32], feature: usize, #[comptime] config: Combine) -> Array<f32> {
    let mut out = Array::<f32>::new(4usize);
    #[unroll]
    for index in 0..2usize {
        out[index] = table[index];
        out[2 + index] = table[config.padded + feature + index];
    }
    out
}

/// Finishes elements `at` and `at + 1` of the stream, from each way's pair of bf16.
#[cube]
fn settle(
    pairs: &Array<u32>,
    weights: &Array<f32>,
    constants: &Array<f32>,
    before: (f32, f32),
    at: usize,
    wanted: bool,
    stream: &mut [f32],
    staged: &mut [u32],
    squares: &mut [f32],
    #[comptime] config: Combine,
) {
    let mut sums = filled::<f32>(0.0f32, 2usize);
    #[unroll]
    for way in 0..config.ways {
        sums[0] = fma(low(pairs[way]), weights[way], sums[0]);
        sums[1] = fma(high(pairs[way]), weights[way], sums[1]);
    }
    let x = fma(sums[0], constants[0], before.0) * constants[1];
    let y = fma(sums[1], constants[0], before.1) * constants[1];
    if wanted {
        stream[at] = x;
        stream[at + 1] = y;
    }
    if config.stages {
        stage_pair(staged, squares, (x, y), (constants[2], constants[3]), at, wanted, config.isa);
    }
}
