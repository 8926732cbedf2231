//! The innermost product, which projections and experts share: one run of a tile's weights times a few rows.

use super::{
    Float4, Isa, Quad, TILE,
    pairs::{packed, regain, remainder},
    primitives::{dot_run, group_sum, mma_runs},
    weights::values,
};
use crate::section::{Section, Sections};
use cubecl::prelude::*;
use fulmar_core::{Float, Layout};

/// Which weights: a run of the record that starts at word `record` of those held, in section `section`.
/// `tile` numbers their sums, and each lane has `inputs` rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Term {
    pub isa: Isa,
    pub sections: Sections,
    pub section: usize,
    pub record: usize,
    pub run: usize,
    pub tile: usize,
    pub inputs: usize,
}

/// With matrix units it takes `xs`, and each input has four sums in `mma`'s layout. Otherwise it takes
/// `widened`, and each has a sum for either side that covers only this lane's columns.
#[cube]
pub fn add_term(
    held: &Array<u32>,
    tables: &Shared<[f32]>,
    xs: &Array<Quad>,
    widened: &Sequence<Array<f32>>,
    sums: &mut Array<f32>,
    #[comptime] term: Term,
) {
    let Term { isa, sections, section, record, run, tile, inputs } = comptime!(term);
    if isa.ptx {
        let upper = packed(held, tables, record, 0usize, run, sections, section, isa);
        let lower = packed(held, tables, record, 1usize, run, sections, section, isa);
        accumulate(upper, lower, xs, sums, comptime!(4 * tile * inputs), inputs);
        if comptime!(matches!(sections.get(section).layout, Layout::Float(Float::F16 | Float::F32))) {
            let upper =
                remainder(&values(held, tables, record, 0usize, run, sections, section, isa), upper, isa);
            let lower =
                remainder(&values(held, tables, record, 1usize, run, sections, section, isa), lower, isa);
            accumulate(upper, lower, xs, sums, comptime!(4 * tile * inputs), inputs);
        }
    } else {
        #[unroll]
        for side in 0..2usize {
            let weights = values(held, tables, record, side, run, sections, section, isa);
            #[unroll]
            for x in 0..inputs {
                let sum = comptime!(2 * (tile * inputs + x) + side);
                sums[sum] = dot_run(&weights, widened.index(x), sums[sum]);
            }
        }
    }
}

/// Finishes `count` sums from `first` on, whose terms came from a section.
#[cube]
pub fn settle_sums(
    sums: &mut Array<f32>,
    #[comptime] first: usize,
    #[comptime] count: usize,
    #[comptime] section: Section,
    #[comptime] isa: Isa,
) {
    #[unroll]
    for index in first..comptime!(first + count) {
        sums[index] *= comptime!(regain(section, isa));
    }
}

/// Starts copying `count` quads from `first` on, as a workgroup of `units`. [`land`] finishes it.
///
/// Compilers would put off each of a product's loads of input until it is needed, and then wait for it. From shared
/// memory that costs little.
#[cube]
pub fn lift(input: &[Quad], first: usize, #[comptime] count: usize, #[comptime] units: usize) -> Array<Quad> {
    let mut quads = Array::<Quad>::new(comptime!(count.div_ceil(units).max(1)));
    #[unroll]
    for pass in 0..comptime!(count.div_ceil(units)) {
        quads[pass] = input[first + min(pass * units + UNIT_POS as usize, comptime!(count - 1))];
    }
    quads
}

#[cube]
pub fn land(quads: &Array<Quad>, #[comptime] count: usize, #[comptime] units: usize) -> Shared<[Quad]> {
    let mut near = Shared::<[Quad]>::new_slice(comptime!(count.max(1)));
    #[unroll]
    for pass in 0..comptime!(count.div_ceil(units)) {
        let at = pass * units + UNIT_POS as usize;
        if at < count {
            near[at] = quads[pass];
        }
    }
    if comptime!(count > 0) {
        sync_cube();
    }
    near
}

/// How many of `rows` rows of input a lane reads.
pub fn lane_rows(isa: Isa, rows: usize) -> usize {
    if isa.ptx { rows / 8 } else { rows }
}

/// Sums that a lane keeps for one tile of `rows` rows.
pub fn tile_sums(isa: Isa, rows: usize) -> usize {
    lane_rows(isa, rows) * if isa.ptx { 4 } else { 2 }
}

/// Floats between the rows of a tile's sums in shared memory. `mma`'s layout needs padding against bank conflicts.
pub fn pitch(isa: Isa) -> usize {
    TILE + if isa.ptx { 4 } else { 0 }
}

/// Leaves a warp's sums for `tiles` tiles of `rows` rows in `partial`, which is indexed by warp, tile, row and
/// feature.
#[cube]
pub fn share_sums(
    sums: &Array<f32>,
    partial: &mut Shared<[f32]>,
    #[comptime] tiles: usize,
    #[comptime] rows: usize,
    #[comptime] isa: Isa,
) {
    let (lane, pitch) = (UNIT_POS as usize % 32, comptime!(pitch(isa)));
    let per_tile = comptime!(tile_sums(isa, rows));
    #[unroll]
    for index in 0..comptime!(tiles * per_tile) {
        let base = (UNIT_POS as usize / 32 * tiles + comptime!(index / per_tile)) * rows * pitch + lane / 4;
        let within = comptime!(index % per_tile);
        if isa.ptx {
            let row = comptime!(within / 4 * 8 + within % 2) + lane % 4 * 2;
            partial[base + row * pitch + comptime!(within / 2 % 2 * 8)] = sums[index];
        } else {
            let sum = group_sum(sums[index], 4usize);
            if lane % 4 == 0 {
                partial[base + comptime!(within / 2 * pitch + within % 2 * 8)] = sum;
            }
        }
    }
}

/// Adds up `partial[first]` and its counterparts from later warps, which lie `stride` apart.
#[cube]
pub fn over_warps(
    partial: &Shared<[f32]>,
    first: usize,
    #[comptime] warps: usize,
    #[comptime] stride: usize,
) -> f32 {
    let mut sum = 0.0f32.runtime();
    #[unroll]
    for warp in 0..warps {
        sum += partial[first + comptime!(warp * stride)];
    }
    sum
}

#[cube]
fn accumulate(
    upper: Quad,
    lower: Quad,
    xs: &Array<Quad>,
    sums: &mut Array<f32>,
    #[comptime] first: usize,
    #[comptime] inputs: usize,
) {
    #[unroll]
    for x in 0..inputs {
        let mut before = Float4::new(0.0f32);
        #[unroll]
        for index in 0..4usize {
            before.insert(index, sums[first + 4 * x + index]);
        }
        let after = mma_runs(upper, lower, xs[x], before);
        #[unroll]
        for index in 0..4usize {
            sums[first + 4 * x + index] = after.extract(index);
        }
    }
}
