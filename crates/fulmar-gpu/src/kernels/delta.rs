//! Gated delta nets, in three passes: convolve, sweep and finish.
//!
//! The columns of a head's matrix do not interact, so a workgroup keeps a *strip* of 16 in registers
//! through all of a segment's rows. Only 8 units exchange anything per row, and rounding does not depend
//! on where a segment starts.
//!
//! A layer's slot holds its strips, and then *records*: the projected rows of the last `taps - 1` settled
//! tokens and of any tentative ones.

use super::{
    CHUNK, Float4, Isa, Quad, Real, TILE, UNITS, kernel,
    meta::{self, segment},
    primitives::{exp2, filled, group_sum, high, low, pack_run, release, sigmoid, slot, unpack_run, wait},
};
use cubecl::prelude::*;
use fulmar_core::{DeltaRule, TENTATIVE};
use std::f32::consts::LOG2_E;

const STRIP: usize = 16;
/// Units in a workgroup of the sweep.
const SWEEPERS: usize = 8 * STRIP;

/// One layer. Its table has the convolution as `[tap][channel]`, then each head's rate and decay bias,
/// then the norm's weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Delta {
    pub isa: Isa,
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    pub taps: usize,
    pub tiled: bool,
    pub epsilon: Real,
}

impl Delta {
    fn keys(&self) -> usize {
        self.key_heads * self.key_size
    }

    pub fn values(&self) -> usize {
        self.value_heads * self.value_size
    }

    fn channels(&self) -> usize {
        2 * self.keys() + self.values()
    }

    /// Where the strengths start in a projected row, and the decays.
    fn scalars_at(&self, which: usize) -> usize {
        self.channels() + self.values() + which * self.value_heads.next_multiple_of(TILE)
    }

    /// Words in a projected row.
    fn row_words(&self) -> usize {
        self.scalars_at(2).next_multiple_of(CHUNK) / 2
    }

    /// Floats in a *prepared* row: queries and keys with their elements alternating, values, and then each
    /// head's strength and the factor on its matrix.
    pub fn prepared_len(&self) -> usize {
        (self.channels() + 2 * self.value_heads).next_multiple_of(4)
    }

    fn records_at(&self) -> usize {
        self.values() * self.key_size
    }

    pub fn slot_words(&self) -> usize {
        self.records_at() + (self.taps - 1 + TENTATIVE) * self.row_words()
    }

    /// Rows that the sweep brings into shared memory at a time.
    fn block(&self) -> usize {
        if self.key_size > 128 { STRIP / 2 } else { STRIP }
    }
}

/// One word of the row `index + 1 - taps` of those that a segment applies, if that is in its slot; else zero.
/// Only earlier steps wrote the slot, so this need not wait.
#[cube]
fn recorded(
    meta: &[u32],
    at: usize,
    slots: &[u32],
    index: usize,
    word: usize,
    #[comptime] delta: Delta,
) -> u32 {
    let (from, stored) = (meta[at + segment::FROM], records(meta, at, delta));
    let present = from != segment::FRESH && index < stored;
    let record = from as usize * comptime!(delta.slot_words()) + index * comptime!(delta.row_words());
    select(present, slots[select(present, record, 0usize) + comptime!(delta.records_at()) + word], 0u32)
}

/// Its twin for the step's own rows.
#[cube]
fn fresh(
    meta: &[u32],
    at: usize,
    projected: &[u32],
    index: usize,
    word: usize,
    #[comptime] delta: Delta,
) -> u32 {
    let stored = records(meta, at, delta);
    let row = meta[at + segment::FIRST_ROW] as usize + max(index, stored) - stored;
    select(index >= stored, projected[row * comptime!(delta.row_words()) + word], 0u32)
}

/// The records that a segment reads.
#[cube]
fn records(meta: &[u32], at: usize, #[comptime] delta: Delta) -> usize {
    meta[at + segment::ACCEPTED] as usize + comptime!(delta.taps - 1)
}

/// Prepares every row that is applied. A unit takes two channels, or one head's strength and decay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Convolve(pub Delta);

impl Convolve {
    pub fn groups(&self) -> usize {
        (self.0.channels() / 2 + self.0.value_heads).div_ceil(UNITS)
    }
}

kernel!(Convolve => convolve_kernel::ConvolveKernel(meta, table, projected, slots, prepared), |_| UNITS);

#[cube(launch_unchecked)]
fn convolve_kernel(
    meta: &[u32],
    table: &[f32],
    projected: &[u32],
    slots: &[u32],
    prepared: &mut [f32],
    #[comptime] config: Convolve,
) {
    let delta = comptime!(config.0);
    let (isa, channels, keys) = comptime!((delta.isa, delta.channels(), delta.keys()));
    release(isa);
    let (item, row) = (CUBE_POS_X as usize * UNITS + UNIT_POS as usize, CUBE_POS_Y as usize);
    let list = meta[meta::APPLIED_AT] as usize;
    let live = row < meta[list] as usize;
    let at = meta[list + 1 + select(live, row, 0usize)] as usize;
    let index = select(live, row - meta[at + segment::FIRST_APPLIED] as usize, 0usize);
    let (out, convolves) = (row * comptime!(delta.prepared_len()), item < comptime!(channels / 2));
    let head =
        min(select(convolves, 0usize, item - comptime!(channels / 2)), comptime!(delta.value_heads - 1));

    // A head's unit loads its strength and decay in place of the first two inputs, and its rate and bias in
    // place of the first taps. So no branch keeps the loads apart.
    let loads = comptime!(delta.taps.max(2));
    let mut taps = Array::<f32>::new(comptime!(2 * loads));
    let mut pairs = Array::<u32>::new(loads);
    let mut places = Sequence::<(usize, usize)>::new();
    #[unroll]
    for load in 0..loads {
        let tap = comptime!(load.min(delta.taps - 1));
        let constants = select(
            convolves,
            2 * item + comptime!(tap * channels),
            2 * head + comptime!(delta.taps * channels),
        );
        taps[2 * load] = table[constants];
        taps[2 * load + 1] = table[constants + 1];
        let from = index + select(convolves, tap.runtime(), comptime!(delta.taps - 1).runtime());
        let word = select(convolves, item, comptime!(delta.scalars_at(load % 2) / 2) + head / 2);
        pairs[load] = recorded(meta, at, slots, from, word, delta);
        places.push((from, word));
    }
    wait(isa);
    #[unroll]
    for load in 0..loads {
        let place = places.index(load);
        pairs[load] |= fresh(meta, at, projected, place.0, place.1, delta);
    }
    if live && convolves {
        let mut x = 0.0f32.runtime();
        let mut y = 0.0f32.runtime();
        #[unroll]
        for tap in 0..delta.taps {
            x = fma(low(pairs[tap]), taps[2 * tap], x);
            y = fma(high(pairs[tap]), taps[2 * tap + 1], y);
        }
        let (channel, paired) = (2 * item, 2 * item < comptime!(2 * keys));
        let to = out + select(paired, channel % keys * 2 + channel / keys, channel);
        prepared[to] = x * sigmoid(x, isa);
        prepared[to + select(paired, 2usize, 1usize)] = y * sigmoid(y, isa);
    } else if live && item < comptime!(channels / 2 + delta.value_heads) {
        let strength = select(head % 2 == 0, low(pairs[0]), high(pairs[0]));
        let x = select(head % 2 == 0, low(pairs[1]), high(pairs[1])) + taps[1];
        // The logarithm would lose a small term beside 1, so its series takes over there.
        let small = exp2(x.abs() * comptime!(-LOG2_E), isa);
        let rest = select(small < 0.01f32, small * fma(small, -0.5f32, 1.0f32), (small + 1.0f32).ln());
        prepared[out + channels + 2 * head] = sigmoid(strength, isa);
        prepared[out + channels + 2 * head + 1] =
            exp2((max(x, 0.0f32) + rest) * taps[0] * comptime!(-LOG2_E), isa);
    }
}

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
    let (isa, block) = comptime!((delta.isa, delta.block()));
    // A unit has two elements of its column for each of its `steps` vectors of queries and keys.
    let steps = comptime!(delta.key_size / 16);
    release(isa);
    let (strip, unit) = (CUBE_POS_X as usize, UNIT_POS as usize);
    let (column, lane) = (unit / 8, unit % 8);
    let at = meta[meta::SEGMENTS_AT] as usize + CUBE_POS_Y as usize * segment::WORDS;
    let (accepted, tentative) =
        (meta[at + segment::ACCEPTED] as usize, meta[at + segment::TENTATIVE] as usize);
    let len = accepted + meta[at + segment::ROWS] as usize;
    let (first_row, first_applied) =
        (meta[at + segment::FIRST_ROW] as usize, meta[at + segment::FIRST_APPLIED] as usize);
    let (from, to) =
        (meta[at + segment::FROM], meta[at + segment::TO] as usize * comptime!(delta.slot_words()));
    let head = strip / comptime!(delta.value_size / STRIP);
    let key_head = if delta.tiled {
        head % delta.key_heads
    } else {
        head / comptime!(delta.value_heads / delta.key_heads)
    };
    let own = strip * comptime!(STRIP * delta.key_size) + unit;
    let mut state = filled::<f32>(0.0f32, comptime!(2 * steps));
    if from != segment::FRESH && strip < comptime!(config.strips()) {
        #[unroll]
        for index in 0..comptime!(2 * steps) {
            state[index] = f32::reinterpret(
                slots[from as usize * comptime!(delta.slot_words()) + own + index * SWEEPERS],
            );
        }
    }
    wait(isa);
    if strip >= comptime!(config.strips()) {
        // Each record comes from a later place than its own, so one slot can be both read and written.
        let (word, words) =
            ((strip - comptime!(config.strips())) * SWEEPERS + unit, comptime!(delta.row_words()));
        if word < words {
            for index in 0..tentative + comptime!(delta.taps - 1) {
                let source = len - tentative + index;
                slots[to + comptime!(delta.records_at()) + index * words + word] =
                    recorded(meta, at, &*slots, source, word, delta)
                        | fresh(meta, at, projected, source, word, delta);
            }
        }
        terminate!();
    }

    let mut vectors = Shared::<[Float4]>::new_slice(comptime!(block * 8 * steps));
    // Per row: the strip's values, the strength, and the factor on the matrix.
    let mut scalars = Shared::<[f32]>::new_slice(comptime!(block * (STRIP + 2)));
    // While loading, each 8 units take a row instead of a column.
    let line = column % block;
    let mut loaded = Array::<Float4>::new(steps);
    let mut few = Array::<f32>::new(3usize);
    let heads = (key_head, head);
    load_row(fours, prepared, first_applied + min(line, len - 1), heads, &mut loaded, &mut few, delta);
    for start in range_stepped(0usize, len, block) {
        let mut squares = Float4::new(0.0f32);
        #[unroll]
        for step in 0..steps {
            squares = fma(loaded[step], loaded[step], squares);
        }
        let epsilon = comptime!(DeltaRule::EPSILON);
        let queries = group_sum(squares.extract(0usize) + squares.extract(2usize), 8usize) + epsilon;
        let keys = group_sum(squares.extract(1usize) + squares.extract(3usize), 8usize) + epsilon;
        let mut scales = Float4::new((queries * comptime!(delta.key_size as f32)).inverse_sqrt());
        scales.insert(1usize, keys.inverse_sqrt());
        scales.insert(3usize, keys.inverse_sqrt());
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
                    answers[index] = apply(&mut state, &vectors, &scalars, place + index, delta);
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
                let answer = apply(&mut state, &vectors, &scalars, place, delta);
                if lane == 0 && start + place >= accepted {
                    out[(first + place) * comptime!(delta.values()) + feature] = answer;
                }
                place += 1;
            }
            if start + place == settled {
                #[unroll]
                for element in 0..comptime!(2 * steps) {
                    slots[to + own + element * SWEEPERS] = u32::reinterpret(state[element]);
                }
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
        (comptime!(delta.key_size / 16), row * comptime!(delta.prepared_len()), UNIT_POS as usize % 8);
    #[unroll]
    for step in 0..steps {
        loaded[step] = fours[base / 4 + heads.0 * comptime!(8 * steps) + 8 * step + lane];
    }
    let values_at = base + comptime!(2 * delta.keys()) + CUBE_POS_X as usize * STRIP + lane;
    few[0] = prepared[values_at];
    few[1] = prepared[values_at + 8];
    few[2] = prepared[base + comptime!(delta.channels()) + 2 * heads.1 + lane % 2];
}

/// Takes this unit's part of a column through row `place` of a block, and returns the column's answer.
#[cube]
fn apply(
    state: &mut Array<f32>,
    vectors: &Shared<[Float4]>,
    scalars: &Shared<[f32]>,
    place: usize,
    #[comptime] delta: Delta,
) -> f32 {
    let (steps, column, lane) =
        (comptime!(delta.key_size / 16), UNIT_POS as usize / 8, UNIT_POS as usize % 8);
    let own = place * comptime!(STRIP + 2);
    let (strength, keep) = (scalars[own + STRIP], scalars[own + STRIP + 1]);
    let mut row = Array::<Float4>::new(steps);
    let mut sums = filled::<f32>(0.0f32, 4usize);
    #[unroll]
    for index in 0..comptime!(2 * steps) {
        if comptime!(index % 2 == 0) {
            row[comptime!(index / 2)] = vectors[(place * steps + comptime!(index / 2)) * 8 + lane];
        }
        let key = row[comptime!(index / 2)].extract(comptime!(index % 2 * 2 + 1));
        sums[comptime!(index % 2)] = fma(state[index], key, sums[comptime!(index % 2)]);
    }
    let change = strength * fma(group_sum(sums[0] + sums[1], 8usize), -keep, scalars[own + column]);
    #[unroll]
    for index in 0..comptime!(2 * steps) {
        let four = row[comptime!(index / 2)];
        state[index] = fma(four.extract(comptime!(index % 2 * 2 + 1)), change, state[index] * keep);
        let sum = comptime!(2 + index % 2);
        sums[sum] = fma(state[index], four.extract(comptime!(index % 2 * 2)), sums[sum]);
    }
    group_sum(sums[2] + sums[3], 8usize)
}

/// Normalises and gates each head, and stages the row. Eight units share a head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Finish(pub Delta);

impl Finish {
    /// Runs in a staged row.
    fn runs(&self) -> usize {
        self.0.values().next_multiple_of(CHUNK) / 8
    }

    /// The padding counts as more heads.
    pub fn groups(&self) -> usize {
        (8 * (8 * self.runs()).div_ceil(self.0.value_size)).div_ceil(UNITS)
    }
}

kernel!(Finish => finish_kernel::FinishKernel(table, projected, heads, staged), |_| UNITS);

#[cube(launch_unchecked)]
fn finish_kernel(
    table: &[f32],
    projected: &[Quad],
    heads: &[Float4],
    staged: &mut [Quad],
    #[comptime] config: Finish,
) {
    let delta = comptime!(config.0);
    let (isa, runs) = comptime!((delta.isa, delta.value_size / 8));
    let steps = comptime!(runs.div_ceil(8));
    release(isa);
    let (item, row) = (CUBE_POS_X as usize * UNITS + UNIT_POS as usize, CUBE_POS_Y as usize);
    let (head, lane) = (item / 8, item % 8);
    let first = min(head, comptime!(delta.value_heads - 1)) * runs;
    let mut values = Array::<f32>::new(comptime!(8 * steps));
    #[unroll]
    for index in 0..comptime!(8 * steps) {
        let run = min(comptime!(index / 8 * 8) + lane, comptime!(runs - 1));
        values[index] =
            table[comptime!(delta.taps * delta.channels() + 2 * delta.value_heads + index % 8) + 8 * run];
    }
    wait(isa);
    let mut squares = 0.0f32.runtime();
    #[unroll]
    for step in 0..steps {
        let run = first + min(8 * step + lane, comptime!(runs - 1));
        let gates = unpack_run(
            projected[row * comptime!(delta.row_words() / 4) + comptime!(delta.channels() / 8) + run],
        );
        let mut sum = squares;
        #[unroll]
        for part in 0..2usize {
            let four = heads[row * comptime!(delta.values() / 4) + 2 * run + part];
            #[unroll]
            for element in 0..4usize {
                let (x, gate) = (four.extract(element), gates[4 * part + element]);
                sum = fma(x, x, sum);
                values[8 * step + 4 * part + element] *= x * gate * sigmoid(gate, isa);
            }
        }
        squares = select(8 * step + lane < runs, sum, squares);
    }
    let mean = group_sum(squares, 8usize) / comptime!(delta.value_size as f32);
    let factor =
        select(head < delta.value_heads, (mean + comptime!(delta.epsilon.get())).inverse_sqrt(), 0.0f32);
    #[unroll]
    for step in 0..steps {
        #[unroll]
        for element in 0..8usize {
            values[8 * step + element] *= factor;
        }
        let run = head * runs + 8 * step + lane;
        if 8 * step + lane < runs && run < comptime!(config.runs()) {
            staged[row * comptime!(config.runs()) + slot(run)] = pack_run(&values, comptime!(8 * step), isa);
        }
    }
}
