//! Sends rows to experts, without a read-back.
//!
//! A row goes `ways` ways. Each is a *pair*, numbered `row * ways + rank`, and has a row of its own in
//! the experts' buffers.

use super::{
    Float4, Isa, Real, TILE, kernel,
    primitives::{exp2, filled, group_sum, group_top, release, sigmoid, wait},
    stream::inverse_size,
};
use cubecl::prelude::*;

/// The words that say where one row goes.
pub mod record {
    const WAYS: usize = fulmar_core::Router::MOST_ACTIVE + 1;
    /// By rank, and then the shared expert.
    pub const EXPERTS: usize = 0;
    pub const WEIGHTS: usize = WAYS;
    /// What the staged row must still be multiplied by.
    pub const FACTOR: usize = 2 * WAYS;
    pub const WORDS: usize = FACTOR + 2;
}

/// Turns scores into records. A workgroup is one warp, and takes one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    pub isa: Isa,
    /// Units that share out a row's scores.
    pub lanes: usize,
    pub experts: usize,
    pub active: usize,
    pub renormalise: bool,
    pub scaled: bool,
    /// The shared expert's score starts the tile after the others'.
    pub shared: bool,
    /// Scores in a row.
    pub stride: usize,
    /// The width and epsilon of a norm whose division is still to be done.
    pub norm: Option<(usize, Real)>,
}

impl Route {
    fn each(&self) -> usize {
        self.experts.div_ceil(self.lanes)
    }
}

kernel!(Route => route_kernel::RouteKernel(scales, scores, squares, routes), |_| 32);

#[cube(launch_unchecked)]
fn route_kernel(
    scales: &[f32],
    scores: &[f32],
    squares: &[Float4],
    routes: &mut [u32],
    #[comptime] config: Route,
) {
    release(config.isa);
    wait(config.isa);
    let row = CUBE_POS_X as usize;
    let factor = factor(squares, row, config);
    write_ways(scales, scores, routes, row, config);
    if UNIT_POS == 0 {
        routes[row * record::WORDS + record::FACTOR] = u32::reinterpret(factor);
    }
}

/// A record's [`FACTOR`](record::FACTOR). Like the next two, it takes the workgroup's first warp.
#[cube]
pub fn factor(squares: &[Float4], row: usize, #[comptime] config: Route) -> f32 {
    if comptime!(config.norm.is_some()) {
        inverse_size(squares, row, comptime!(config.norm.unwrap()), config.isa)
    } else {
        1.0f32.runtime()
    }
}

/// The expert that a row goes to in one of its ways.
#[cube]
pub fn expert_at(scores: &[f32], row: usize, rank: usize, #[comptime] config: Route) -> u32 {
    let mut expert = comptime!(config.experts as u32).runtime();
    if rank < config.active {
        let mut keys = read_keys(scores, row, config);
        for _ in 0..rank + 1 {
            expert = take_best(&mut keys, config).0;
        }
    }
    expert
}

/// Writes a record's experts and weights.
#[cube]
pub fn write_ways(scales: &[f32], scores: &[f32], routes: &mut [u32], row: usize, #[comptime] config: Route) {
    let (isa, lanes, unit, out) = (config.isa, config.lanes, UNIT_POS as usize, row * record::WORDS);
    let shared_at = comptime!(if config.shared { config.experts.next_multiple_of(TILE) } else { 0 });
    let shared_score = scores[row * config.stride + shared_at];
    let mut keys = read_keys(scores, row, config);
    // Unit `r` keeps the winner of rank `r`.
    let mut expert = 0u32.runtime();
    let mut weight = 0.0f32.runtime();
    let mut largest = 0.0f32.runtime();
    let mut total = 0.0f32.runtime();
    for rank in 0..config.active {
        let (winner, score) = take_best(&mut keys, config);
        largest = select(rank == 0, score, largest);
        let share = relative(score, largest, isa);
        total += share;
        expert = select(rank == unit, winner, expert);
        weight = select(rank == unit, share, weight);
    }
    if comptime!(!config.renormalise) {
        let mut rest = 0.0f32.runtime();
        #[unroll]
        for index in 0..comptime!(config.each()) {
            rest += select(keys[index] == 0, 0.0f32, relative(score_of(keys[index]), largest, isa));
        }
        total += group_sum(rest, lanes);
    }
    weight /= total;
    if config.scaled {
        weight *= scales[expert as usize];
    }
    if unit < comptime!(config.active + usize::from(config.shared)) {
        let routed = unit < config.active;
        routes[out + record::EXPERTS + unit] =
            select(routed, expert, comptime!(config.experts as u32).runtime());
        routes[out + record::WEIGHTS + unit] =
            u32::reinterpret(select(routed, weight, sigmoid(shared_score, isa)));
    }
}

#[cube]
fn relative(score: f32, largest: f32, #[comptime] isa: Isa) -> f32 {
    exp2((score - largest) * comptime!(std::f32::consts::LOG2_E), isa)
}

/// This unit's experts, as positive integers that sort as their scores do. Even NaN gets a place, so the
/// winners are always distinct experts that exist. Zero stands for none.
#[cube]
fn read_keys(scores: &[f32], row: usize, #[comptime] config: Route) -> Array<u32> {
    let mut keys = filled::<u32>(0u32, comptime!(config.each()));
    #[unroll]
    for index in 0..comptime!(config.each()) {
        let expert = index * config.lanes + UNIT_POS as usize % config.lanes;
        let bits = u32::reinterpret(scores[row * config.stride + min(expert, comptime!(config.experts - 1))]);
        let size = bits & 0x7fff_ffffu32;
        let key = select(bits == size, 0x8000_0000u32 + size, 0x8000_0000u32 - size);
        keys[index] = select(expert < config.experts, key, 0u32);
    }
    keys
}

#[cube]
fn score_of(key: u32) -> f32 {
    f32::reinterpret(select(
        key < 0x8000_0000u32,
        (0x8000_0000u32 - key) | 0x8000_0000u32,
        key & 0x7fff_ffffu32,
    ))
}

/// Removes the first of the highest, and returns it with its score.
#[cube]
fn take_best(keys: &mut Array<u32>, #[comptime] config: Route) -> (u32, f32) {
    let (isa, lanes, each) = comptime!((config.isa, config.lanes, config.each()));
    let mut best = keys[0];
    #[unroll]
    for index in 1..each {
        best = max(best, keys[index]);
    }
    let top = group_top(best, lanes, isa);
    // Experts are counted down from this, so that the first has the highest number.
    let first = comptime!(config.experts as u32) - UNIT_POS % comptime!(lanes as u32);
    let mut own = 0u32.runtime();
    #[unroll]
    for index in 0..each {
        own = max(own, select(keys[index] == top, first - comptime!((index * lanes) as u32), 0u32));
    }
    let winner = group_top(own, lanes, isa);
    #[unroll]
    for index in 0..each {
        keys[index] = select(first - comptime!((index * lanes) as u32) == winner, 0u32, keys[index]);
    }
    (comptime!(config.experts as u32) - winner, score_of(top))
}
