//! Prefill's recurrence on matrix units, 16 rows at a time. PTX only.
//!
//! With the head's matrix `S` from before a *block* of rows, and `g` the decay since then, the rows' changes are
//! `D = T (V - g K S)` and their answers `g Q S + P D`. The triangles `T` and `P` depend on neither `S` nor `V`, so
//! [`Solve`] finds all blocks' at once. Blocks lie at fixed positions, so cutting a prompt between pages changes nothing.
//!
//! [`Solve`] rewrites a prepared row: each key head starts with its unit key and then its query in bf16, a value
//! head's strength and factor become the decays from the block's start and to its end, and the triangles' rows follow.

use super::{
    Delta, STRIP, SWEEPERS, records,
    sweep::{key_head, state_at},
};
use crate::kernels::{
    Float4, Quad, kernel,
    meta::{self, segment},
    primitives::{
        add_product, filled, four, group_sum, mma, mma_runs, pack, pack_run, prefetch_line, release,
        set_four, transposed, wait,
    },
    steering::fence_registers,
};
use cubecl::prelude::*;
use fulmar_core::DeltaRule;

const BLOCK: usize = 16;
/// Blocks by which [`Leap`] prefetches.
const LEAD: usize = 4;

impl Delta {
    /// Whether prefill takes this form. A warp holds a strip and two blocks of keys.
    pub fn is_chunked(&self) -> bool {
        self.isa.ptx && self.key_size.is_multiple_of(32) && self.key_size <= 128
    }
}

/// A segment's rows, numbered from the start of its first block.
#[derive(CubeType)]
struct Rows {
    first: usize,
    skew: usize,
    end: usize,
}

#[cube]
impl Rows {
    fn read(meta: &[u32], at: usize) -> Rows {
        let skew = meta[at + segment::SETTLED] as usize % BLOCK;
        Rows {
            first: meta[at + segment::FIRST_ROW] as usize,
            skew,
            end: skew + meta[at + segment::ROWS] as usize,
        }
    }

    fn blocks(&self) -> usize {
        (self.end + comptime!(BLOCK - 1)) / BLOCK
    }

    fn has(&self, row: usize) -> bool {
        row >= self.skew && row < self.end
    }

    /// The step's row that is nearest to one.
    fn nearest(&self, row: usize) -> usize {
        self.first + min(max(row, self.skew), self.end - 1) - self.skew
    }

    fn prepared(&self, row: usize, #[comptime] delta: Delta) -> usize {
        self.nearest(row) * comptime!(delta.prepared_len())
    }
}

/// A warp takes one block of one key head, and all of its value heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Solve(pub Delta);

impl Solve {
    pub fn grid(&self, rows: usize, segments: usize) -> [usize; 3] {
        [self.0.key_heads, rows / BLOCK + 2 * segments, 1]
    }
}

kernel!(Solve => solve_kernel::SolveKernel(meta, quads, prepared), |_| 32);

#[cube(launch_unchecked)]
fn solve_kernel(meta: &[u32], quads: &mut [Quad], prepared: &mut [f32], #[comptime] config: Solve) {
    let delta = comptime!(config.0);
    let (isa, runs, group) = comptime!((delta.isa, delta.key_size / 32, delta.value_heads / delta.key_heads));
    release(isa);
    let (mut at, mut block) = (meta[meta::SEGMENTS_AT] as usize, CUBE_POS_Y as usize);
    while at < meta[meta::APPLIED_AT] as usize {
        let blocks = Rows::read(meta, at).blocks();
        if block < blocks {
            break;
        }
        block -= blocks;
        at += segment::WORDS;
    }
    wait(isa);
    if at == meta[meta::APPLIED_AT] as usize {
        terminate!();
    }
    let (rows, first, own_head) = (Rows::read(meta, at), BLOCK * block, CUBE_POS_X as usize);
    let (lane, g, t) = (UNIT_POS as usize, UNIT_POS as usize / 4, UNIT_POS as usize % 4);

    // By side, then keys or queries, then run.
    let mut vectors = Array::<Quad>::new(comptime!(4 * runs));
    #[unroll]
    for side in 0..2usize {
        let start = rows.prepared(first + 8 * side + g, delta) / 4 + own_head * comptime!(16 * runs);
        let mut values = Array::<f32>::new(comptime!(16 * runs));
        let mut squares = filled::<f32>(0.0f32, 2usize);
        #[unroll]
        for pair in 0..comptime!(4 * runs) {
            let loaded = Float4::reinterpret(quads[start + 4 * t + comptime!(pair / 4 * 16 + pair % 4)]);
            #[unroll]
            for index in 0..4usize {
                let (kind, x) = (comptime!(1 - index % 2), loaded.extract(index));
                values[comptime!(8 * runs * kind + 2 * pair + index / 2)] = x;
                squares[kind] = fma(x, x, squares[kind]);
            }
        }
        #[unroll]
        for kind in 0..2usize {
            let size = group_sum(squares[kind], 4usize) + comptime!(DeltaRule::EPSILON);
            let scale = (size * comptime!([1.0, delta.key_size as f32][kind])).inverse_sqrt();
            #[unroll]
            for index in comptime!(8 * runs * kind)..comptime!(8 * runs * (kind + 1)) {
                values[index] *= scale;
            }
        }
        #[unroll]
        for index in 0..comptime!(2 * runs) {
            vectors[2 * runs * side + index] = pack_run(&values, comptime!(8 * index), isa);
        }
    }
    // The keys times the keys, and then the queries times the keys.
    let mut products = Shared::<[f32]>::new_aligned_slice(comptime!(2 * BLOCK * BLOCK), 16usize);
    #[unroll]
    for tile in 0..4usize {
        let (kind, side) = comptime!((tile / 2, tile % 2));
        let mut sums = Float4::new(0.0f32);
        #[unroll]
        for run in 0..runs {
            let own = comptime!(kind * runs + run);
            sums = mma_runs(vectors[own], vectors[2 * runs + own], vectors[2 * runs * side + run], sums);
        }
        #[unroll]
        for index in 0..4usize {
            products[(comptime!(BLOCK * kind + index / 2 * 8) + g) * BLOCK
                + comptime!(8 * side + index % 2)
                + 2 * t] = sums.extract(index);
        }
    }
    sync_cube();
    #[unroll]
    for index in 0..comptime!(4 * runs) {
        let row = first + comptime!(index / (2 * runs) * 8) + g;
        if rows.has(row) {
            let start = rows.prepared(row, delta) / 4 + own_head * comptime!(16 * runs);
            quads[start + comptime!(index % (2 * runs) * 4) + t] = vectors[index];
        }
    }

    // Strengths and then factors; and the two triangles, of which a lane makes one column.
    let mut scalars = Shared::<[f32]>::new_aligned_slice(comptime!(2 * BLOCK), 16usize);
    let mut triangles = Shared::<[f32]>::new_aligned_slice(comptime!(2 * BLOCK * BLOCK), 16usize);
    let (kind, column) = (lane / BLOCK, lane % BLOCK);
    for member in 0..group {
        let head = if delta.tiled { member * delta.key_heads + own_head } else { own_head * group + member };
        let own = rows.prepared(first + column, delta) + comptime!(delta.channels()) + 2 * head + kind;
        scalars[lane] = select(rows.has(first + column), prepared[own], f32::cast_from(kind));
        sync_cube();
        // Decays factor out of the substitution, and are multiplied up since any may be zero.
        let mut solved = Array::<f32>::new(BLOCK);
        let mut since = 1.0f32.runtime();
        let mut until = 1.0f32.runtime();
        #[unroll]
        for row in 0..BLOCK {
            let mut rest = select(column == row, 1.0f32, 0.0f32);
            #[unroll]
            for earlier in 0..row {
                rest = fma(-products[comptime!(row * BLOCK + earlier)], solved[earlier], rest);
            }
            solved[row] = scalars[row] * rest;
            since *= select(column < row, scalars[BLOCK + row], 1.0f32);
            until *= select(column < row, 1.0f32, scalars[BLOCK + row]);
            let value = select(kind == 0, solved[row], products[comptime!((BLOCK + row) * BLOCK) + column]);
            triangles[(kind * BLOCK + row) * BLOCK + column] = select(column <= row, value * since, 0.0f32);
        }
        sync_cube();
        if rows.has(first + column) {
            prepared[own] = select(kind == 0, until, since);
        }
        #[unroll]
        for side in 0..2usize {
            let mut words = Quad::new(0u32);
            #[unroll]
            for index in 0..4usize {
                let from =
                    (comptime!(index / 2 * BLOCK + 8 * side) + g) * BLOCK + comptime!(index % 2 * 8) + 2 * t;
                words.insert(index, pack(triangles[from], triangles[from + 1], isa));
            }
            let row = first + 8 * side + g;
            if rows.has(row) {
                quads[(rows.prepared(row, delta) + comptime!(delta.triangles_at())) / 4 + 4 * head + t] =
                    words;
            }
        }
    }
}

/// A warp takes one strip through one segment. Workgroups past the last strip save the segment's records.
///
/// Everything is transposed, so that sums in `mma`'s layout are its next first operand. Lane `4g + t` holds columns
/// `g` and `g + 8` of the strip, for run `t` of every 32 elements of a key, or for rows `2t` and `2t + 1` of every 8.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Leap(pub Delta);

impl Leap {
    const UNITS: usize = 64;

    fn sweepers(&self) -> usize {
        (32 * self.0.values() / STRIP).div_ceil(Self::UNITS)
    }

    pub fn groups(&self) -> usize {
        self.sweepers() + self.0.row_words().div_ceil(Self::UNITS)
    }
}

kernel!(Leap => leap_kernel::LeapKernel(meta, projected, quads, prepared, slots, out), |_| Leap::UNITS);

#[cube(launch_unchecked)]
fn leap_kernel(
    meta: &[u32],
    projected: &[u32],
    quads: &[Quad],
    prepared: &[f32],
    slots: &mut [u32],
    out: &mut [f32],
    #[comptime] config: Leap,
) {
    let delta = comptime!(config.0);
    let (isa, runs) = comptime!((delta.isa, delta.key_size / 32));
    release(isa);
    let at = meta[meta::SEGMENTS_AT] as usize + CUBE_POS_Y as usize * segment::WORDS;
    let (item, sweepers) =
        (CUBE_POS_X as usize * Leap::UNITS + UNIT_POS as usize, comptime!(config.sweepers() * Leap::UNITS));
    let (strip, g, t) = (item / 32, item % 32 / 4, item % 4);
    wait(isa);
    if strip >= comptime!(delta.values() / STRIP) {
        if item >= sweepers {
            records::save(meta, at, projected, slots, item - sweepers, delta);
        }
        terminate!();
    }
    let (rows, from, head) =
        (Rows::read(meta, at), meta[at + segment::FROM], strip / comptime!(delta.value_size / STRIP));
    let mut state = filled::<f32>(0.0f32, comptime!(16 * runs));
    if from != segment::FRESH {
        #[unroll]
        for index in 0..comptime!(16 * runs) {
            state[index] = f32::reinterpret(slots[element_at(from, strip, index, delta)]);
        }
    }
    let (keys_at, feature) = (key_head(head, delta) * comptime!(16 * runs), strip * STRIP + g);
    let mut vectors = Array::<Quad>::new(comptime!(4 * runs));
    load_vectors(quads, &rows, 0usize, keys_at, &mut vectors, delta);
    let mut next = Block::load(quads, prepared, &rows, 0usize, head, feature, delta);
    for first in range_stepped(0usize, rows.end, BLOCK) {
        // The matrix times the keys, and then times the queries.
        let mut sums = filled::<f32>(0.0f32, 16usize);
        #[unroll]
        for step in 0..comptime!(2 * runs) {
            let own = pack_run(&state, comptime!(8 * step), isa);
            #[unroll]
            for tile in 0..4usize {
                let other = vectors[comptime!((tile % 2 * 2 + tile / 2) * runs + step / 2)];
                add_product(own, other, comptime!(step % 2), &mut sums, tile);
            }
        }
        let mut keys = Array::<u32>::new(comptime!(8 * runs));
        #[unroll]
        for index in 0..comptime!(8 * runs) {
            keys[index] = transposed(
                vectors[comptime!(index % 2 * 2 * runs + index / 8)].extract(comptime!(index / 2 % 4)),
            );
        }
        let mut rest = Array::<f32>::new(8usize);
        let mut until = Array::<f32>::new(4usize);
        let mut since = Array::<f32>::new(4usize);
        #[unroll]
        for index in 0..8usize {
            let row = comptime!(index / 4 * 2 + index % 2);
            until[row] = next.decays[2 * row];
            since[row] = next.decays[2 * row + 1];
            rest[index] = fma(sums[index], -until[row], next.values[index]);
            sums[8 + index] *= until[row];
        }
        // Rows outside the segment change nothing.
        let triangles = (
            next.triangles[0] * Quad::new(u32::cast_from(rows.has(first + g))),
            next.triangles[1] * Quad::new(u32::cast_from(rows.has(first + 8 + g))),
        );
        load_vectors(quads, &rows, first + BLOCK, keys_at, &mut vectors, delta);
        next.fill(quads, prepared, &rows, first + BLOCK, head, feature, delta);
        #[unroll]
        for side in 0..2usize {
            let later = rows.prepared(first + comptime!(LEAD * BLOCK + 8 * side) + g, delta);
            let small = select(
                t == 0,
                comptime!(2 * delta.keys()) + feature,
                select(
                    t == 1,
                    comptime!(delta.channels()) + 2 * head,
                    comptime!(delta.triangles_at()) + 16 * head,
                ),
            );
            prefetch_line(prepared, later + 4 * keys_at + t % runs * 32);
            prefetch_line(prepared, later + small);
        }
        fence_registers();

        let mut changes = filled::<f32>(0.0f32, 8usize);
        add_product(pack_run(&rest, 0usize, isa), triangles.0, 0usize, &mut changes, 0usize);
        add_product(pack_run(&rest, 0usize, isa), triangles.1, 0usize, &mut changes, 1usize);
        add_product(pack_run(&changes, 0usize, isa), triangles.0, 1usize, &mut sums, 2usize);
        add_product(pack_run(&changes, 0usize, isa), triangles.1, 1usize, &mut sums, 3usize);
        #[unroll]
        for index in 0..8usize {
            changes[index] *= since[comptime!(index / 4 * 2 + index % 2)];
        }
        let (own, keep) = (pack_run(&changes, 0usize, isa), plane_shuffle(until[3], 3u32));
        #[unroll]
        for tile in 0..comptime!(4 * runs) {
            let product =
                mma(own, keys[2 * tile], keys[2 * tile + 1], four(&state, tile) * Float4::new(keep));
            set_four(&mut state, tile, product, 2usize);
        }
        #[unroll]
        for index in 0..8usize {
            let row = first + comptime!(index / 4 * 8 + index % 2) + 2 * t;
            if rows.has(row) {
                out[rows.nearest(row) * comptime!(delta.values()) + feature + comptime!(index / 2 % 2 * 8)] =
                    sums[8 + index];
            }
        }
    }
    let to = meta[at + segment::TO];
    #[unroll]
    for index in 0..comptime!(16 * runs) {
        slots[element_at(to, strip, index, delta)] = u32::reinterpret(state[index]);
    }
}

/// Where a slot has this lane's sum `index` of a strip.
#[cube]
fn element_at(slot: u32, strip: usize, #[comptime] index: usize, #[comptime] delta: Delta) -> usize {
    let (column, t) = (UNIT_POS as usize % 32 / 4 + comptime!(index / 2 % 2 * 8), UNIT_POS as usize % 4);
    let (step, lane) = (comptime!(index / 16 * 2) + t / 2, t % 2 * 4 + comptime!(index / 4 % 4));
    state_at(slot, strip, 8 * column + lane, delta) + (2 * step + comptime!(index % 2)) * SWEEPERS
}

/// Loads keys and queries as [`Solve`] held them.
#[cube]
fn load_vectors(
    quads: &[Quad],
    rows: &Rows,
    first: usize,
    keys_at: usize,
    vectors: &mut Array<Quad>,
    #[comptime] delta: Delta,
) {
    let (each, lane) = (comptime!(delta.key_size / 16), UNIT_POS as usize % 32);
    #[unroll]
    for index in 0..comptime!(2 * each) {
        let start = rows.prepared(first + comptime!(index / each * 8) + lane / 4, delta) / 4 + keys_at;
        vectors[index] = quads[start + comptime!(index % each * 4) + lane % 4];
    }
}

/// The rest of what a lane needs of a block.
#[derive(CubeType)]
struct Block {
    values: Array<f32>,
    decays: Array<f32>,
    triangles: Array<Quad>,
}

#[cube]
impl Block {
    fn load(
        quads: &[Quad],
        prepared: &[f32],
        rows: &Rows,
        first: usize,
        head: usize,
        feature: usize,
        #[comptime] delta: Delta,
    ) -> Block {
        let mut block = Block {
            values: Array::<f32>::new(8usize),
            decays: Array::<f32>::new(8usize),
            triangles: Array::<Quad>::new(2usize),
        };
        block.fill(quads, prepared, rows, first, head, feature, delta);
        block
    }

    fn fill(
        &mut self,
        quads: &[Quad],
        prepared: &[f32],
        rows: &Rows,
        first: usize,
        head: usize,
        feature: usize,
        #[comptime] delta: Delta,
    ) {
        let (g, t) = (UNIT_POS as usize % 32 / 4, UNIT_POS as usize % 4);
        #[unroll]
        for index in 0..8usize {
            let (start, side) = (
                rows.prepared(first + comptime!(index / 4 * 8 + index % 2) + 2 * t, delta),
                comptime!(index / 2 % 2),
            );
            self.values[index] = prepared[start + comptime!(2 * delta.keys() + 8 * side) + feature];
            self.decays[comptime!(index / 4 * 4 + index % 2 * 2 + side)] =
                prepared[start + comptime!(delta.channels() + side) + 2 * head];
        }
        #[unroll]
        for side in 0..2usize {
            let start = rows.prepared(first + 8 * side + g, delta) + comptime!(delta.triangles_at());
            self.triangles[side] = quads[start / 4 + 4 * head + t];
        }
    }
}
