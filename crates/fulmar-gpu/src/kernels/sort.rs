//! Gathers the pairs of [`super::route`] into *bundles*: some pairs with one expert, which a workgroup multiplies
//! together.

use super::{
    Isa, Quad, UNITS, kernel, meta,
    primitives::{block_sum, quad, release, wait},
    route::record,
};
use cubecl::prelude::*;

/// Lists the pairs in order of expert, and cuts them into bundles: an expert, a count, and where in that
/// list they start. A workgroup takes one expert.
///
/// It places its bundles knowing only how many pairs come before, so some bundles stay empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sort {
    pub isa: Isa,
    pub experts: usize,
    pub ways: usize,
    /// The most pairs in a bundle.
    pub rows: usize,
}

impl Sort {
    pub fn bundles(&self, pairs: usize) -> usize {
        pairs.min(pairs / self.rows + self.experts)
    }
}

kernel!(Sort => sort_kernel::SortKernel(meta, routes, order, bundles), |_| UNITS);

#[cube(launch_unchecked)]
fn sort_kernel(
    meta: &[u32],
    routes: &[u32],
    order: &mut [u32],
    bundles: &mut [Quad],
    #[comptime] config: Sort,
) {
    release(config.isa);
    let (expert, unit, rows) = (CUBE_POS_X, UNIT_POS as usize, meta[meta::ROWS] as usize);
    wait(config.isa);
    let mut lower = 0u32.runtime();
    let mut equal = 0u32.runtime();
    for row in range_stepped(unit, rows, UNITS) {
        #[unroll]
        for way in 0..config.ways {
            let chosen = routes[row * record::WORDS + record::EXPERTS + way];
            lower += u32::cast_from(chosen < expert);
            equal += u32::cast_from(chosen == expert);
        }
    }
    // Counts this small are exact as floats.
    let mut counts = Shared::<[u32]>::new_slice(UNITS);
    let mut exchange = Shared::<[u32]>::new_slice(comptime!(UNITS / 8));
    counts[unit] = equal;
    let start = u32::cast_from(block_sum(&mut exchange, f32::cast_from(lower))) as usize;
    let count = u32::cast_from(block_sum(&mut exchange, f32::cast_from(equal))) as usize;
    if equal > 0 {
        let mut place = start;
        for other in 0..unit {
            place += counts[other] as usize;
        }
        for row in range_stepped(unit, rows, UNITS) {
            let mut rank = config.ways.runtime();
            #[unroll]
            for way in 0..config.ways {
                rank = select(
                    routes[row * record::WORDS + record::EXPERTS + way] == expert,
                    way.runtime(),
                    rank,
                );
            }
            if rank < config.ways {
                order[place] = (row * config.ways + rank) as u32;
                place += 1;
            }
        }
    }
    let pairs = rows * config.ways;
    let first = first_bundle(start, expert as usize, pairs, config);
    for index in
        range_stepped(unit, first_bundle(start + count, expert as usize + 1, pairs, config) - first, UNITS)
    {
        let done = min(index * config.rows, count);
        bundles[first + index] =
            quad(expert, min(count - done, config.rows) as u32, (start + done) as u32, 0u32);
    }
}

/// Either numbering leaves each expert enough bundles. This takes the one that [`Sort::bundles`] counts.
#[cube]
fn first_bundle(start: usize, expert: usize, pairs: usize, #[comptime] config: Sort) -> usize {
    select(pairs < pairs / config.rows + config.experts, start, start / config.rows + expert)
}

/// The pair at a place in the list. Where there is no list, places are pairs.
#[cube]
pub fn pair_at(order: &[u32], place: usize, #[comptime] listed: bool) -> usize {
    if listed { order[place] as usize } else { place }
}
