//! The recurrence, a row at a time.

use super::{Delta, STRIP, SWEEPERS, records};
use crate::kernels::{
    Float4, kernel,
    meta::{self, segment},
    primitives::{filled, group_sum, release, wait},
};
use cubecl::prelude::*;
use fulmar_core::DeltaRule;

/// A workgroup takes one strip through one segment. Those past the last strip save the segment's records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Recur(pub Delta);

impl Recur {
    fn strips(&self) -> usize {
        self.0.values() / STRIP
    }

    pub fn groups(&self) -> usize {
        self.strips() + self.0.row_words().div_ceil(SWEEPERS)
    }
}

kernel!(Recur => recur_kernel::RecurKernel(meta, projected, fours, prepared, slots, out), |_| SWEEPERS);

#[cube(launch_unchecked)]
fn recur_kernel(
    meta: &[u32],
    projected: &[u32],
    fours: &[Float4],
    prepared: &[f32],
    slots: &mut [u32],
    out: &mut [f32],
    #[comptime] config: Recur,
) {
    let delta = comptime!(config.0);
    let (isa, block, steps) = comptime!((delta.isa, delta.block(), delta.steps()));
    release(isa);
    let (strip, unit) = (CUBE_POS_X as usize, UNIT_POS as usize);
    let (column, lane) = (unit / 8, unit % 8);
    let at = meta[meta::SEGMENTS_AT] as usize + CUBE_POS_Y as usize * segment::WORDS;
    let (accepted, tentative) =
        (meta[at + segment::ACCEPTED] as usize, meta[at + segment::TENTATIVE] as usize);
    let len = accepted + meta[at + segment::ROWS] as usize;
    let (first_row, first_applied) =
        (meta[at + segment::FIRST_ROW] as usize, meta[at + segment::FIRST_APPLIED] as usize);
    let (head, to) = (strip / comptime!(delta.value_size / STRIP), meta[at + segment::TO]);
    let from = select(strip < comptime!(config.strips()), meta[at + segment::FROM], segment::FRESH);
    let mut state = load_state(&*slots, from, strip, delta);
    wait(isa);
    if strip >= comptime!(config.strips()) {
        records::save(
            meta,
            at,
            projected,
            slots,
            (strip - comptime!(config.strips())) * SWEEPERS + unit,
            delta,
        );
        terminate!();
    }

    let mut vectors = Shared::<[Float4]>::new_slice(comptime!(block * 8 * steps));
    // Per row: the strip's values, the strength, and the factor on the matrix.
    let mut scalars = Shared::<[f32]>::new_slice(comptime!(block * (STRIP + 2)));
    // While loading, each 8 units take a row instead of a column.
    let line = column % block;
    let mut loaded = Array::<Float4>::new(steps);
    let mut few = Array::<f32>::new(3usize);
    let heads = (key_head(head, delta), head);
    load_row(fours, prepared, first_applied + min(line, len - 1), heads, &mut loaded, &mut few, delta);
    for start in range_stepped(0usize, len, block) {
        let scales = unit_scales(&loaded, delta);
        sync_cube();
        if column < block {
            #[unroll]
            for step in 0..steps {
                vectors[(line * steps + step) * 8 + lane] = loaded[step] * scales;
            }
            scalars[line * comptime!(STRIP + 2) + lane] = few[0];
            scalars[line * comptime!(STRIP + 2) + lane + 8] = few[1];
            if lane < 2 {
                scalars[line * comptime!(STRIP + 2) + STRIP + lane] = few[2];
            }
        }
        if start + block < len {
            let next = first_applied + min(start + block + line, len - 1);
            load_row(fours, prepared, next, heads, &mut loaded, &mut few, delta);
        }
        sync_cube();

        // The state is saved between two stretches, so that nothing keeps the rows of one apart.
        let (count, settled) = (min(len - start, block), len - tentative);
        let mut place = 0usize.runtime();
        while place < count {
            let end = select(start + place < settled, min(count, settled - start), count);
            let (first, feature) = (first_row + start - accepted, strip * STRIP + column);
            while place + 4 <= end {
                let mut answers = Array::<f32>::new(4usize);
                #[unroll]
                for index in 0..4usize {
                    answers[index] = apply_line(&mut state, &vectors, &scalars, place + index, delta);
                }
                let mut answer = answers[0];
                #[unroll]
                for index in 1..4usize {
                    answer = select(lane == index, answers[index], answer);
                }
                if lane < 4 && start + place + lane >= accepted {
                    out[(first + place + lane) * comptime!(delta.values()) + feature] = answer;
                }
                place += 4;
            }
            while place < end {
                let answer = apply_line(&mut state, &vectors, &scalars, place, delta);
                if lane == 0 && start + place >= accepted {
                    out[(first + place) * comptime!(delta.values()) + feature] = answer;
                }
                place += 1;
            }
            if start + place == settled {
                save_state(&state, slots, to, strip, delta);
            }
        }
    }
}

/// Loads this unit's share of a prepared row for a key head and a value head: queries and keys, and then two of
/// the strip's values and the strength or the factor.
#[cube]
fn load_row(
    fours: &[Float4],
    prepared: &[f32],
    row: usize,
    heads: (usize, usize),
    loaded: &mut Array<Float4>,
    few: &mut Array<f32>,
    #[comptime] delta: Delta,
) {
    let (steps, base, lane) =
        (comptime!(delta.steps()), row * comptime!(delta.prepared_len()), UNIT_POS as usize % 8);
    #[unroll]
    for step in 0..steps {
        loaded[step] = fours[base / 4 + heads.0 * comptime!(8 * steps) + 8 * step + lane];
    }
    let values_at = base + comptime!(2 * delta.keys()) + CUBE_POS_X as usize * STRIP + lane;
    few[0] = prepared[values_at];
    few[1] = prepared[values_at + 8];
    few[2] = prepared[base + comptime!(delta.channels()) + 2 * heads.1 + lane % 2];
}

/// [`apply`] for row `line` of a block.
#[cube]
fn apply_line(
    state: &mut Array<f32>,
    vectors: &Shared<[Float4]>,
    scalars: &Shared<[f32]>,
    line: usize,
    #[comptime] delta: Delta,
) -> f32 {
    let (steps, unit, own) = (comptime!(delta.steps()), UNIT_POS as usize, line * comptime!(STRIP + 2));
    let mut row = Array::<Float4>::new(steps);
    #[unroll]
    for step in 0..steps {
        row[step] = vectors[(line * steps + step) * 8 + unit % 8];
    }
    apply(state, &row, scalars[own + unit / 8], (scalars[own + STRIP], scalars[own + STRIP + 1]), delta)
}

#[cube]
pub fn key_head(head: usize, #[comptime] delta: Delta) -> usize {
    if delta.tiled { head % delta.key_heads } else { head / comptime!(delta.value_heads / delta.key_heads) }
}

/// Where the first element of a unit's part of a strip lies. The others follow [`SWEEPERS`] apart.
#[cube]
pub fn state_at(slot: u32, strip: usize, unit: usize, #[comptime] delta: Delta) -> usize {
    slot as usize * comptime!(delta.slot_words())
        + strip * comptime!(STRIP * delta.key_size)
        + unit % SWEEPERS
}

#[cube]
pub fn load_state(slots: &[u32], from: u32, strip: usize, #[comptime] delta: Delta) -> Array<f32> {
    let mut state = filled::<f32>(0.0f32, comptime!(2 * delta.steps()));
    if from != segment::FRESH {
        let first = state_at(from, strip, UNIT_POS as usize, delta);
        #[unroll]
        for index in 0..comptime!(2 * delta.steps()) {
            state[index] = f32::reinterpret(slots[first + index * SWEEPERS]);
        }
    }
    state
}

#[cube]
pub fn save_state(state: &Array<f32>, slots: &mut [u32], to: u32, strip: usize, #[comptime] delta: Delta) {
    let first = state_at(to, strip, UNIT_POS as usize, delta);
    #[unroll]
    for index in 0..comptime!(2 * delta.steps()) {
        slots[first + index * SWEEPERS] = u32::reinterpret(state[index]);
    }
}

/// What gives the key that 8 units share a length of 1, and the query its scale.
#[cube]
pub fn unit_scales(row: &Array<Float4>, #[comptime] delta: Delta) -> Float4 {
    let mut squares = Float4::new(0.0f32);
    #[unroll]
    for step in 0..comptime!(delta.steps()) {
        squares = fma(row[step], row[step], squares);
    }
    let epsilon = comptime!(DeltaRule::EPSILON);
    let queries = group_sum(squares.extract(0usize) + squares.extract(2usize), 8usize) + epsilon;
    let keys = group_sum(squares.extract(1usize) + squares.extract(3usize), 8usize) + epsilon;
    let mut scales = Float4::new((queries * comptime!(delta.key_size as f32)).inverse_sqrt());
    scales.insert(1usize, keys.inverse_sqrt());
    scales.insert(3usize, keys.inverse_sqrt());
    scales
}

/// Takes this unit's part of a column through a row, and returns the column's answer. `head` is the strength and
/// the factor on the matrix.
#[cube]
pub fn apply(
    state: &mut Array<f32>,
    row: &Array<Float4>,
    value: f32,
    head: (f32, f32),
    #[comptime] delta: Delta,
) -> f32 {
    let (strength, keep) = head;
    let mut sums = filled::<f32>(0.0f32, 4usize);
    #[unroll]
    for index in 0..comptime!(2 * delta.steps()) {
        let key = row[comptime!(index / 2)].extract(comptime!(index % 2 * 2 + 1));
        sums[comptime!(index % 2)] = fma(state[index], key, sums[comptime!(index % 2)]);
    }
    let change = strength * fma(group_sum(sums[0] + sums[1], 8usize), -keep, value);
    #[unroll]
    for index in 0..comptime!(2 * delta.steps()) {
        let four = row[comptime!(index / 2)];
        state[index] = fma(four.extract(comptime!(index % 2 * 2 + 1)), change, state[index] * keep);
        let sum = comptime!(2 + index % 2);
        sums[sum] = fma(state[index], four.extract(comptime!(index % 2 * 2)), sums[sum]);
    }
    group_sum(sums[2] + sums[3], 8usize)
}
