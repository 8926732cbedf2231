//! The short convolution, and each head's strength and decay.

use super::{
    Delta,
    records::{fresh, recorded},
};
use crate::kernels::{
    UNITS, kernel,
    meta::{self, segment},
    primitives::{exp2, high, low, release, sigmoid, wait},
};
use cubecl::prelude::*;
use std::f32::consts::LOG2_E;

/// One unit's work on one row. Items are numbered by pair of channels, and then by value head.
///
/// A head's item has its strength and decay in place of the first two inputs, and its rate and bias in place of
/// the first taps. So no branch keeps the loads apart.
#[derive(CubeType)]
pub struct Item {
    pub convolves: bool,
    head: usize,
    taps: Array<f32>,
    pub inputs: Array<u32>,
    /// What [`fresh`] says of each input.
    places: Sequence<(usize, u32)>,
}

#[cube]
impl Item {
    /// Loads what earlier steps left, for the segment's applied row `index`.
    pub fn start(
        meta: &[u32],
        at: usize,
        table: &[f32],
        slots: &[u32],
        index: usize,
        item: usize,
        #[comptime] delta: Delta,
    ) -> Item {
        let channels = comptime!(delta.channels());
        let convolves = item < comptime!(channels / 2);
        let head =
            min(select(convolves, 0usize, item - comptime!(channels / 2)), comptime!(delta.value_heads - 1));
        let loads = comptime!(delta.taps.max(2));
        let mut taps = Array::<f32>::new(comptime!(2 * loads));
        let mut inputs = Array::<u32>::new(loads);
        let mut places = Sequence::<(usize, u32)>::new();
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
            inputs[load] = recorded(meta, at, slots, from, word, delta);
            places.push(fresh(meta, at, from, word, delta));
        }
        Item { convolves, head, taps, inputs, places }
    }

    /// Loads the rest. Returns the two channels, or the head's strength and the factor on its matrix.
    pub fn finish(&mut self, projected: &[u32], #[comptime] delta: Delta) -> (f32, f32) {
        let isa = delta.isa;
        #[unroll]
        for load in 0..comptime!(delta.taps.max(2)) {
            let place = self.places.index(load);
            self.inputs[load] |= projected[place.0] & place.1;
        }
        let mut x = 0.0f32.runtime();
        let mut y = 0.0f32.runtime();
        if self.convolves {
            #[unroll]
            for tap in 0..delta.taps {
                x = fma(low(self.inputs[tap]), self.taps[2 * tap], x);
                y = fma(high(self.inputs[tap]), self.taps[2 * tap + 1], y);
            }
            x *= sigmoid(x, isa);
            y *= sigmoid(y, isa);
        } else {
            let even = self.head % 2 == 0;
            let decay = select(even, low(self.inputs[1]), high(self.inputs[1])) + self.taps[1];
            // The logarithm would lose a small term beside 1, so its series takes over there.
            let small = exp2(decay.abs() * comptime!(-LOG2_E), isa);
            let rest = select(small < 0.01f32, small * fma(small, -0.5f32, 1.0f32), (small + 1.0f32).ln());
            x = sigmoid(select(even, low(self.inputs[0]), high(self.inputs[0])), isa);
            y = exp2((max(decay, 0.0f32) + rest) * self.taps[0] * comptime!(-LOG2_E), isa);
        }
        (x, y)
    }
}

/// Writes an item's results to a prepared row that starts at `first`, and has `keys` channels of keys.
#[cube]
pub fn put(prepared: &mut [f32], first: usize, item: usize, results: (f32, f32), #[comptime] keys: usize) {
    let (channel, paired) = (2 * item, item < keys);
    let to = first + select(paired, channel % keys * 2 + channel / keys, channel);
    prepared[to] = results.0;
    prepared[to + select(paired, 2usize, 1usize)] = results.1;
}

/// Prepares every row that is applied. A unit takes one item.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Convolve(pub Delta);

impl Convolve {
    fn items(&self) -> usize {
        self.0.channels() / 2 + self.0.value_heads
    }

    pub fn groups(&self) -> usize {
        self.items().div_ceil(UNITS)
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
    release(delta.isa);
    let (number, row) = (CUBE_POS_X as usize * UNITS + UNIT_POS as usize, CUBE_POS_Y as usize);
    let list = meta[meta::APPLIED_AT] as usize;
    let live = row < meta[list] as usize;
    let at = meta[list + 1 + select(live, row, 0usize)] as usize;
    let index = select(live, row - meta[at + segment::FIRST_APPLIED] as usize, 0usize);
    let mut item = Item::start(meta, at, table, slots, index, number, delta);
    wait(delta.isa);
    let results = item.finish(projected, delta);
    if live && number < comptime!(config.items()) {
        put(prepared, row * comptime!(delta.prepared_len()), number, results, comptime!(delta.keys()));
    }
}
