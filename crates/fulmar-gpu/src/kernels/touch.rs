//! Small passes that touch up a projection's results, for the models that need them.

use super::{
    Isa, Real, UNITS,
    join::Normal,
    kernel,
    primitives::{block_sum, high, low, pack, pair_slot, release, sigmoid, wait},
    project::activate,
};
use cubecl::prelude::*;
use fulmar_core::Activation;

/// Normalises and clamps groups of elements in rows of bf16. A workgroup takes one group of one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Groups {
    pub isa: Isa,
    /// Elements in a row, before the first group, and in each group.
    pub stride: usize,
    pub start: usize,
    pub size: usize,
    pub count: usize,
    pub norm: Option<Normal>,
    pub clip: Option<Real>,
    /// Instead of changing the rows, scales the same elements of rows of `f32` by this and adds to them.
    pub onto: Option<Real>,
}

kernel!(Groups => groups_kernel::GroupsKernel(gains, rows, sums), |_| UNITS);

#[cube(launch_unchecked)]
fn groups_kernel(gains: &[f32], rows: &mut [u32], sums: &mut [f32], #[comptime] config: Groups) {
    release(config.isa);
    wait(config.isa);
    let (pairs, group) = (comptime!(config.size / 2), CUBE_POS_X as usize);
    let first = (CUBE_POS_Y as usize * config.stride + config.start) / 2 + group * pairs;
    let mut mean = 0.0f32.runtime();
    let mut factor = 1.0f32.runtime();
    if comptime!(config.norm.is_some()) {
        let mut exchange = Shared::<[u32]>::new_slice(comptime!(UNITS / 8));
        if comptime!(config.norm.unwrap().centred) {
            for pair in range_stepped(UNIT_POS as usize, pairs, UNITS) {
                mean += low(rows[first + pair]) + high(rows[first + pair]);
            }
            mean = block_sum(&mut exchange, mean) / comptime!(config.size as f32);
        }
        let mut squares = 0.0f32.runtime();
        for pair in range_stepped(UNIT_POS as usize, pairs, UNITS) {
            let (x, y) = (low(rows[first + pair]) - mean, high(rows[first + pair]) - mean);
            squares += fma(x, x, y * y);
        }
        let variance = block_sum(&mut exchange, squares) / comptime!(config.size as f32);
        factor = (variance + comptime!(config.norm.unwrap().epsilon.get())).inverse_sqrt();
    }
    for pair in range_stepped(UNIT_POS as usize, pairs, UNITS) {
        let at = first + pair;
        let mut x = low(rows[at]);
        let mut y = high(rows[at]);
        if comptime!(config.norm.is_some()) {
            x = (x - mean) * factor * gains[2 * (group * pairs + pair)];
            y = (y - mean) * factor * gains[2 * (group * pairs + pair) + 1];
        }
        if comptime!(config.clip.is_some()) {
            x = limited(x, comptime!(config.clip.unwrap().get()));
            y = limited(y, comptime!(config.clip.unwrap().get()));
        }
        if comptime!(config.onto.is_some()) {
            let scale = comptime!(config.onto.unwrap().get()).runtime();
            sums[2 * at] = fma(sums[2 * at], scale, x);
            sums[2 * at + 1] = fma(sums[2 * at + 1], scale, y);
        } else {
            rows[at] = pack(x, y, config.isa);
        }
    }
}

/// `x` clamped to a magnitude. NaN stays NaN.
#[cube]
pub fn limited(x: f32, #[comptime] limit: f32) -> f32 {
    select(x > limit, limit.runtime(), select(x < comptime!(-limit), comptime!(-limit).runtime(), x))
}

/// Stages the activation of rows of bf16 times some of the layer inputs. Its first buffer says at which
/// element of a row those start. A unit takes one pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Inject {
    pub isa: Isa,
    pub activation: Activation,
    pub size: usize,
    pub padded: usize,
    /// Elements in a row of layer inputs.
    pub stride: usize,
}

kernel!(Inject => inject_kernel::InjectKernel(start, projected, inputs, staged), |_| UNITS);

#[cube(launch_unchecked)]
fn inject_kernel(
    start: &[u32],
    projected: &[u32],
    inputs: &[f32],
    staged: &mut [u32],
    #[comptime] config: Inject,
) {
    release(config.isa);
    let (column, row) = (2 * (CUBE_POS_X as usize * UNITS + UNIT_POS as usize), CUBE_POS_Y as usize);
    let (at, from) = (row * config.padded + column, row * config.stride + start[0] as usize + column);
    wait(config.isa);
    if column < config.padded {
        let mut pair = 0u32.runtime();
        if column < config.size {
            let first = activate(low(projected[at / 2]), config.activation, config.isa) * inputs[from];
            let second = activate(high(projected[at / 2]), config.activation, config.isa) * inputs[from + 1];
            pair = pack(first, second, config.isa);
        }
        staged[pair_slot(at / 2)] = pair;
    }
}

/// Turns finite logits into `cap * tanh(logit / cap)`. A unit takes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cap {
    pub isa: Isa,
    pub cap: Real,
    pub vocabulary: usize,
    pub stride: usize,
}

kernel!(Cap => cap_kernel::CapKernel(logits), |_| UNITS);

#[cube(launch_unchecked)]
fn cap_kernel(logits: &mut [u32], #[comptime] config: Cap) {
    release(config.isa);
    wait(config.isa);
    let token = CUBE_POS_X as usize * UNITS + UNIT_POS as usize;
    if token < config.vocabulary {
        let at = CUBE_POS_Y as usize * config.stride + token;
        if logits[at] & 0x7fff_ffffu32 < 0x7f80_0000u32 {
            let cap = comptime!(config.cap.get());
            let half = sigmoid(f32::reinterpret(logits[at]) * comptime!(2.0 / cap), config.isa);
            logits[at] = u32::reinterpret((half - 0.5f32) * comptime!(2.0 * cap));
        }
    }
}
