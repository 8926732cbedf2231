//! The innermost product, which projections and experts share: one chunk of a few tiles times a few rows.

use super::{
    Float4, Isa, Quad, TILE,
    pairs::{packed, regain, remainder},
    primitives::{dot_run, group_sum, mma_runs, unpack_run},
    steering::fence_registers,
    weights::values,
};
use crate::section::{Section, Sections};
use cubecl::prelude::*;
use fulmar_core::{Float, Layout};

/// The records of one chunk among the words that a lane holds: `tiles` of them from word `first` on, `stride` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Records {
    pub isa: Isa,
    pub sections: Sections,
    /// Of the first half of the tiles, and of the rest.
    pub section: [usize; 2],
    pub first: usize,
    pub stride: usize,
    pub tiles: usize,
    /// Of input.
    pub rows: usize,
    /// All of the input is loaded before any is used. The assembler would sooner save registers.
    pub gathers: bool,
}

/// Which of `count` rows this lane reads as its input `x`. Rows past the last repeat it, which costs no traffic.
#[cube]
pub fn lane_row(#[comptime] x: usize, count: usize, #[comptime] isa: Isa) -> usize {
    min(if isa.ptx { 8 * x + UNIT_POS as usize % 32 / 4 } else { x.runtime() }, count - 1)
}

/// Adds one chunk's products with the rows `sources` of the input.
#[cube]
pub fn multiply(
    held: &Array<u32>,
    tables: &Shared<[f32]>,
    input: &[Quad],
    sources: &Array<usize>,
    chunk: usize,
    sums: &mut Array<f32>,
    #[comptime] records: Records,
) {
    let (inputs, group) =
        comptime!((lane_rows(records.isa, records.rows), if records.gathers { 4 } else { 1 }));
    let mut all = Array::<Quad>::new(comptime!(4 * inputs));
    #[unroll]
    for run in 0..4usize {
        if comptime!(run % group == 0) {
            #[unroll]
            for at in comptime!(run * inputs)..comptime!((run + group) * inputs) {
                let row = sources[comptime!(at % inputs)] * comptime!(records.sections.chunks());
                all[at] = input[(row + chunk) * 16 + comptime!(at / inputs * 4) + UNIT_POS as usize % 4];
            }
            if records.gathers {
                fence_registers();
            }
        }
        let mut xs = Array::<Quad>::new(inputs);
        let mut widened = Sequence::<Array<f32>>::new();
        #[unroll]
        for x in 0..inputs {
            xs[x] = all[run * inputs + x];
            if !records.isa.ptx {
                widened.push(unpack_run(xs[x]));
            }
        }
        #[unroll]
        for tile in 0..records.tiles {
            add_term(held, tables, &xs, &widened, sums, tile, run, records);
        }
    }
}

/// With matrix units it takes `xs`, and each input has four sums in `mma`'s layout. Otherwise it takes
/// `widened`, and each has a sum for either side that covers only this lane's columns.
#[cube]
fn add_term(
    held: &Array<u32>,
    tables: &Shared<[f32]>,
    xs: &Array<Quad>,
    widened: &Sequence<Array<f32>>,
    sums: &mut Array<f32>,
    #[comptime] tile: usize,
    #[comptime] run: usize,
    #[comptime] records: Records,
) {
    let Records { isa, sections, section, first, stride, tiles, rows, .. } = comptime!(records);
    let (section, record, inputs) =
        comptime!((section[2 * tile / tiles], first + tile * stride, lane_rows(isa, rows)));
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
