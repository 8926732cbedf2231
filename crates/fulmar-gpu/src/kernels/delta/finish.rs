//! Normalises and gates each head's answers, and stages them. Eight units share a head.

use super::Delta;
use crate::kernels::{
    CHUNK, Float4, Quad, UNITS, kernel,
    primitives::{group_sum, pack_run, release, sigmoid, slot, unpack_run, wait},
};
use cubecl::prelude::*;

impl Delta {
    /// Runs in a staged row.
    fn runs(&self) -> usize {
        self.values().next_multiple_of(CHUNK) / 8
    }

    /// The padding counts as more heads.
    pub(super) fn padded_heads(&self) -> usize {
        (8 * self.runs()).div_ceil(self.value_size)
    }

    pub(super) fn lane_runs(&self) -> usize {
        self.value_size.div_ceil(64)
    }
}

/// This unit's run number `step` of a head. Past the head's end it repeats the last run.
#[cube]
pub fn own_run(#[comptime] step: usize, #[comptime] delta: Delta) -> usize {
    min(8 * step + UNIT_POS as usize % 8, comptime!(delta.value_size / 8 - 1))
}

/// The norm's weight for an element of a head.
#[cube]
pub fn gain(table: &[f32], element: usize, #[comptime] delta: Delta) -> f32 {
    table[comptime!(delta.taps * delta.channels() + 2 * delta.value_heads) + element]
}

/// The word of a projected row at which a head's gates start.
#[cube]
pub fn gates_at(row: usize, head: usize, #[comptime] delta: Delta) -> usize {
    row * comptime!(delta.row_words())
        + head * comptime!(delta.value_size / 2)
        + comptime!(delta.channels() / 2)
}

#[cube]
pub fn gated(gain: f32, gate: f32, #[comptime] delta: Delta) -> f32 {
    gain * (gate * sigmoid(gate, delta.isa))
}

/// Stages a head of a row, if that exists, from this unit's runs of its [`gated`] gains and its answers.
#[cube]
pub fn stage(
    gains: &mut Array<f32>,
    answers: &Array<f32>,
    staged: &mut [Quad],
    row: usize,
    head: usize,
    #[comptime] delta: Delta,
) {
    let (runs, lane) = (comptime!(delta.value_size / 8), UNIT_POS as usize % 8);
    let mut squares = 0.0f32.runtime();
    #[unroll]
    for step in 0..comptime!(delta.lane_runs()) {
        let mut sum = squares;
        #[unroll]
        for element in 0..8usize {
            let x = answers[8 * step + element];
            sum = fma(x, x, sum);
            gains[8 * step + element] *= x;
        }
        squares = select(8 * step + lane < runs, sum, squares);
    }
    let mean = group_sum(squares, 8usize) / comptime!(delta.value_size as f32);
    let factor =
        select(head < delta.value_heads, (mean + comptime!(delta.epsilon.get())).inverse_sqrt(), 0.0f32);
    #[unroll]
    for step in 0..comptime!(delta.lane_runs()) {
        #[unroll]
        for element in 0..8usize {
            gains[8 * step + element] *= factor;
        }
        let run = head * runs + 8 * step + lane;
        if 8 * step + lane < runs && run < comptime!(delta.runs()) {
            staged[row * comptime!(delta.runs()) + slot(run)] =
                pack_run(&*gains, comptime!(8 * step), delta.isa);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Finish(pub Delta);

impl Finish {
    pub fn groups(&self) -> usize {
        (8 * self.0.padded_heads()).div_ceil(UNITS)
    }
}

kernel!(Finish => finish_kernel::FinishKernel(table, projected, answers, staged), |_| UNITS);

#[cube(launch_unchecked)]
fn finish_kernel(
    table: &[f32],
    projected: &[Quad],
    answers: &[Float4],
    staged: &mut [Quad],
    #[comptime] config: Finish,
) {
    let delta = comptime!(config.0);
    release(delta.isa);
    let (head, row) = ((CUBE_POS_X as usize * UNITS + UNIT_POS as usize) / 8, CUBE_POS_Y as usize);
    let source = min(head, comptime!(delta.value_heads - 1));
    let mut gains = Array::<f32>::new(comptime!(8 * delta.lane_runs()));
    #[unroll]
    for index in 0..comptime!(8 * delta.lane_runs()) {
        gains[index] = gain(table, 8 * own_run(comptime!(index / 8), delta) + comptime!(index % 8), delta);
    }
    wait(delta.isa);
    let mut own = Array::<f32>::new(comptime!(8 * delta.lane_runs()));
    #[unroll]
    for part in 0..comptime!(2 * delta.lane_runs()) {
        let first = (row * delta.value_heads + source) * comptime!(delta.value_size / 4);
        let four = answers[first + 2 * own_run(comptime!(part / 2), delta) + comptime!(part % 2)];
        #[unroll]
        for element in 0..4usize {
            own[4 * part + element] = four.extract(element);
        }
    }
    #[unroll]
    for step in 0..comptime!(delta.lane_runs()) {
        let gates = unpack_run(projected[gates_at(row, source, delta) / 4 + own_run(step, delta)]);
        #[unroll]
        for element in 0..8usize {
            gains[8 * step + element] = gated(gains[8 * step + element], gates[element], delta);
        }
    }
    stage(&mut gains, &own, staged, row, head, delta);
}
