//! Normalises and rotates heads and appends them to the cache. Eight units share a head.
//!
//! The rows of the query and key projections are reordered at load so that rotated pairs are adjacent.
//! Values take the same path with unit gains at position 0, which keeps all units in step.

use super::{
    Shape,
    cache::{self, KEY, VALUE},
};
use crate::kernels::{
    Quad, UNITS, kernel, meta,
    primitives::{cos_sin, group_sum, pack_run, release, unpack_run, wait},
};
use cubecl::prelude::*;
use fulmar_core::PAGE;

/// What a head is: its index in the layer's gains.
pub const QUERY_HEAD: usize = 0;
pub const KEY_HEAD: usize = 1 + KEY;
pub const VALUE_HEAD: usize = 1 + VALUE;

/// This unit's run number `index` of a head. Past the head's end it repeats the last run.
#[cube]
pub fn own_run(#[comptime] index: usize, #[comptime] shape: Shape) -> usize {
    min(8 * index + UNIT_POS as usize % 8, comptime!(shape.runs() - 1))
}

#[cube]
pub fn has_run(#[comptime] index: usize, #[comptime] shape: Shape) -> bool {
    8 * index + UNIT_POS as usize % 8 < comptime!(shape.runs())
}

/// For each of this unit's pairs: the two gains, the cosine and the sine. Angles are fixed-point
/// fractions of a turn, so they are as exact at any position.
#[cube]
pub fn rotation(table: &[Quad], role: usize, position: u32, out: &mut Array<f32>, #[comptime] shape: Shape) {
    #[unroll]
    for index in 0..comptime!(2 * shape.lane_runs()) {
        let at = 2 * own_run(comptime!(index / 2), shape) + comptime!(index % 2);
        let gains = table[role * comptime!(shape.size / 4) + at];
        let turns = table[comptime!(shape.turns_at()) + at];
        #[unroll]
        for pair in 0..2usize {
            let (first, second) = comptime!((2 * pair, 2 * pair + 1));
            let (cos, sin) =
                cos_sin(position * turns.extract(second) + position.mul_hi(turns.extract(first)), shape.isa);
            let to = comptime!(8 * index + 4 * pair);
            out[to] = f32::reinterpret(gains.extract(first));
            out[to + 1] = f32::reinterpret(gains.extract(second));
            out[to + 2] = cos;
            out[to + 3] = sin;
        }
    }
}

#[cube]
fn turn(head: &mut Array<f32>, rotation: &Array<f32>, factor: f32, #[comptime] shape: Shape) {
    #[unroll]
    for pair in 0..comptime!(4 * shape.lane_runs()) {
        let x = head[2 * pair] * factor * rotation[4 * pair];
        let y = head[2 * pair + 1] * factor * rotation[4 * pair + 1];
        let (cos, sin) = (rotation[4 * pair + 2], rotation[4 * pair + 3]);
        head[2 * pair] = fma(x, cos, -(y * sin));
        head[2 * pair + 1] = fma(x, sin, y * cos);
    }
}

/// This unit's runs of one projected head, normalised and rotated: bf16 for a query, else in the cache's
/// stored form.
#[cube]
pub fn prepare(
    heads: &[Quad],
    row: usize,
    head: usize,
    role: usize,
    rotation: &Array<f32>,
    #[comptime] shape: Shape,
) -> Array<Quad> {
    let runs = comptime!(shape.lane_runs());
    let mut values = Array::<f32>::new(comptime!(8 * runs));
    let mut squares = 0.0f32.runtime();
    #[unroll]
    for index in 0..runs {
        let run = unpack_run(heads[head_start(row, head, shape) + own_run(index, shape)]);
        let mut sum = squares;
        #[unroll]
        for element in 0..8usize {
            values[8 * index + element] = run[element];
            sum = fma(run[element], run[element], sum);
        }
        squares = select(has_run(index, shape), sum, squares);
    }
    let mut factor = 1.0f32.runtime();
    if comptime!(shape.epsilons.is_some()) {
        let (query, key, value) = comptime!(shape.epsilons.unwrap());
        let (query, key, other) = comptime!((query.get(), key.get(), value.unwrap_or(key).get()));
        let epsilon = select(
            role == QUERY_HEAD,
            query.runtime(),
            select(role == KEY_HEAD, key.runtime(), other.runtime()),
        );
        let mean = fma(group_sum(squares, 8usize), comptime!(1.0 / shape.size as f32).runtime(), epsilon);
        factor = select(role == VALUE_HEAD && comptime!(value.is_none()), 1.0f32, mean.inverse_sqrt());
    }
    turn(&mut values, rotation, factor, shape);
    let mut out = cache::narrow(&values, shape);
    if role == QUERY_HEAD {
        #[unroll]
        for index in 0..runs {
            out[index] = pack_run(&values, comptime!(8 * index), shape.isa);
        }
    }
    out
}

#[cube]
pub fn head_start(row: usize, head: usize, #[comptime] shape: Shape) -> usize {
    row * comptime!(shape.input_quads()) + head * comptime!(shape.runs()) + comptime!(shape.gate_quads())
}

/// Prepares every head of every row: queries in place, keys and values into the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Append(pub Shape);

kernel!(Append => append_kernel::AppendKernel(meta, table, heads, quads, words), |_| UNITS);

#[cube(launch_unchecked)]
fn append_kernel(
    meta: &[u32],
    table: &[Quad],
    heads: &mut [Quad],
    quads: &mut [Quad],
    words: &mut [u32],
    #[comptime] config: Append,
) {
    let shape = comptime!(config.0);
    release(shape.isa);
    let item = (CUBE_POS_X as usize * UNITS + UNIT_POS as usize) / 8;
    let (row, head) = (CUBE_POS_Y as usize, min(item, comptime!(shape.heads() - 1)));
    let at = meta[meta::ROWS_AT] as usize + row * meta::row::WORDS;
    let position = meta[at + meta::row::POSITION];
    let role = select(head < shape.query, QUERY_HEAD, KEY_HEAD + (head - shape.query) / shape.key_value);
    let mut angles = Array::<f32>::new(comptime!(16 * shape.lane_runs()));
    rotation(
        table,
        role,
        select(role == VALUE_HEAD, 0u32, position + meta[at + meta::row::DROPPED]),
        &mut angles,
        shape,
    );
    wait(shape.isa);
    let runs = prepare(&*heads, row, head, role, &angles, shape);
    let table = meta[at + meta::row::TABLE] as usize;
    let block =
        cache::block_of(meta, table, position as usize, (head - shape.query) % shape.key_value, shape);
    #[unroll]
    for index in 0..comptime!(shape.lane_runs()) {
        if item == head && has_run(index, shape) {
            if role == QUERY_HEAD {
                heads[head_start(row, head, shape) + own_run(index, shape)] = runs[index];
            } else {
                let entry = cache::entry(role - KEY_HEAD, position as usize);
                cache::store(quads, words, block, entry, own_run(index, shape), runs[index], shape);
            }
        }
    }
}

/// Copies a page, turning its keys. Its first buffer holds the two page numbers and the turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CopyPage(pub Shape);

impl CopyPage {
    pub fn grid(&self) -> [usize; 3] {
        [2 * PAGE * 8 / UNITS, self.0.key_value, 1]
    }
}

kernel!(CopyPage => copy_page_kernel::CopyPageKernel(order, table, quads, words), |_| UNITS);

#[cube(launch_unchecked)]
fn copy_page_kernel(
    order: &[u32],
    table: &[Quad],
    quads: &mut [Quad],
    words: &mut [u32],
    #[comptime] config: CopyPage,
) {
    let shape = comptime!(config.0);
    wait(shape.isa);
    let entry = (CUBE_POS_X as usize * UNITS + UNIT_POS as usize) / 8;
    let from = order[0] as usize * shape.key_value + CUBE_POS_Y as usize;
    let to = order[1] as usize * shape.key_value + CUBE_POS_Y as usize;
    let runs = comptime!(shape.lane_runs());
    let mut angles = Array::<f32>::new(comptime!(16 * runs));
    rotation(table, VALUE_HEAD, select(entry < PAGE, order[2], 0u32), &mut angles, shape);
    let mut values = Array::<f32>::new(comptime!(8 * runs));
    #[unroll]
    for index in 0..runs {
        let run =
            cache::widen(cache::load(&*quads, &*words, from, entry, own_run(index, shape), shape), shape);
        #[unroll]
        for element in 0..8usize {
            values[8 * index + element] = run[element];
        }
    }
    turn(&mut values, &angles, 1.0f32, shape);
    let stored = cache::narrow(&values, shape);
    #[unroll]
    for index in 0..runs {
        if has_run(index, shape) {
            cache::store(quads, words, to, entry, own_run(index, shape), stored[index], shape);
        }
    }
}
