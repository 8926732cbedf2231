//! All three passes in one launch, with the same results, when every segment applies one settled row.

use super::{
    Delta, STRIP, SWEEPERS,
    convolve::{Item, put},
    finish::{gain, gated, gates_at, own_run, stage},
    records::place,
    sweep::{apply, key_head, load_state, save_state, unit_scales},
};
use crate::kernels::{
    Float4, Quad, UNITS,
    cluster::Mailbox,
    kernel,
    meta::{self, segment},
    primitives::{high, low, release, wait},
};
use cubecl::prelude::*;

/// A cluster of `parts` workgroups takes one value head of one row, and the first of them stages it. Each convolves
/// all that the head needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Step {
    delta: Delta,
    pub parts: usize,
}

impl Step {
    /// If a head's matrix fits in the registers of at most `parts` workgroups.
    pub fn fitting(delta: Delta, parts: usize) -> Option<Self> {
        let step = Self { delta, parts: parts.min((8 * delta.value_size).div_ceil(UNITS)) };
        (step.items() <= UNITS && step.held() <= 64).then_some(step)
    }

    /// Elements of the matrix in each unit.
    fn held(&self) -> usize {
        2 * self.delta.steps() * self.rounds()
    }

    fn items(&self) -> usize {
        self.delta.key_size + self.delta.value_size / 2 + 1
    }

    /// Strips that each unit has a part of.
    fn rounds(&self) -> usize {
        (8 * self.delta.value_size).div_ceil(UNITS * self.parts)
    }
}

kernel!(Step => step_kernel::StepKernel(meta, table, projected, slots, staged), |this| UNITS, Some(if this.held() <= 16 { 4 } else { 2 }), this.parts);

#[cube(launch_unchecked)]
fn step_kernel(
    meta: &[u32],
    table: &[f32],
    projected: &[u32],
    slots: &mut [u32],
    staged: &mut [Quad],
    #[comptime] config: Step,
) {
    let Step { delta, parts } = comptime!(config);
    let Delta { isa, key_size, value_size, .. } = comptime!(delta);
    release(isa);
    let mailbox = Mailbox::open(value_size, parts);
    let (unit, head, row) = (UNIT_POS as usize, CUBE_POS_X as usize / parts, CUBE_POS_Y as usize);
    let (leads, rounds) = (CUBE_POS_X as usize % parts == 0, comptime!(config.rounds()));
    let at = meta[meta::SEGMENTS_AT] as usize + row * segment::WORDS;
    let (from, to) = (meta[at + segment::FROM], meta[at + segment::TO]);
    let (strips, pairs) = comptime!((value_size / STRIP, key_size / 2));
    let first_column = CUBE_POS_X as usize % parts * comptime!(rounds * UNITS / 8) + unit / 8;
    let mut states = Sequence::<Array<f32>>::new();
    #[unroll]
    for round in 0..rounds {
        let strip = min(first_column / STRIP + comptime!(round * UNITS / SWEEPERS), comptime!(strips - 1));
        states.push(load_state(&*slots, from, head * strips + strip, delta));
    }
    // The head's items are in the order of a layer that has no other head.
    let number = select(
        unit < key_size,
        unit / pairs * comptime!(delta.keys() / 2) + key_head(head, delta) * pairs + unit % pairs,
        select(
            unit < comptime!(config.items() - 1),
            comptime!(delta.keys()) + head * comptime!(value_size / 2) + unit - key_size,
            comptime!(delta.channels() / 2) + head,
        ),
    );
    let mut item = Item::start(meta, at, table, &*slots, 0usize, number, delta);
    let gate = min(unit, comptime!(value_size / 2 - 1));
    let gains = (gain(table, 2 * gate, delta), gain(table, 2 * gate + 1, delta));
    let mut records = Array::<usize>::new(delta.taps);
    #[unroll]
    for tap in 1..delta.taps {
        records[tap] = place(meta, at, to, tap.runtime(), number, delta);
    }
    mailbox.ready(parts);
    wait(isa);

    let gates = projected[gates_at(row, head, delta) + gate];
    let mut prepared = Shared::<[f32]>::new_aligned_slice(comptime!(2 * config.items()), 16usize);
    if unit < comptime!(config.items()) {
        put(prepared.as_mut_slice(), 0usize, unit, item.finish(projected, delta), key_size);
    }
    // The gated gains, and then the answers.
    let mut results = Shared::<[f32]>::new_aligned_slice(comptime!(2 * value_size), 16usize);
    if unit == gate {
        results[2 * gate] = gated(gains.0, low(gates), delta);
        results[2 * gate + 1] = gated(gains.1, high(gates), delta);
    }
    sync_cube();
    let mut vectors = Array::<Float4>::new(comptime!(delta.steps()));
    #[unroll]
    for step in 0..comptime!(delta.steps()) {
        let mut four = Float4::new(0.0f32);
        #[unroll]
        for element in 0..4usize {
            four.insert(element, prepared[4 * (unit % 8) + comptime!(32 * step + element)]);
        }
        vectors[step] = four;
    }
    let scales = unit_scales(&vectors, delta);
    #[unroll]
    for step in 0..comptime!(delta.steps()) {
        vectors[step] *= scales;
    }
    let scalars = (prepared[comptime!(2 * config.items() - 2)], prepared[comptime!(2 * config.items() - 1)]);
    let mut answer = 0.0f32.runtime();
    #[unroll]
    for round in 0..rounds {
        let column = min(first_column + comptime!(round * UNITS / 8), comptime!(value_size - 1));
        let own = apply(
            states.index_mut(round),
            &vectors,
            prepared[comptime!(2 * key_size) + column],
            scalars,
            delta,
        );
        answer = select(unit % 8 == round, own, answer);
    }
    let column = first_column + unit % 8 * comptime!(UNITS / 8);
    if unit % 8 < rounds && column < value_size {
        mailbox.post(&mut results, value_size + column, answer, parts);
    }
    #[unroll]
    for round in 0..rounds {
        let strip = first_column / STRIP + comptime!(round * UNITS / SWEEPERS);
        if strip < strips {
            save_state(states.index(round), slots, to, head * strips + strip, delta);
        }
    }
    // In place, this changes no record that another workgroup still reads.
    if leads && item.convolves {
        #[unroll]
        for tap in 1..delta.taps {
            slots[records[tap]] = item.inputs[tap];
        }
    }
    // The last head also stages any padding.
    let stages =
        leads && unit < comptime!((8 * (delta.padded_heads() + 1 - delta.value_heads)).next_multiple_of(32));
    mailbox.collect(stages, parts);
    if stages {
        let mut gains = Array::<f32>::new(comptime!(8 * delta.lane_runs()));
        let mut answers = Array::<f32>::new(comptime!(8 * delta.lane_runs()));
        #[unroll]
        for index in 0..comptime!(8 * delta.lane_runs()) {
            let element = 8 * own_run(comptime!(index / 8), delta) + comptime!(index % 8);
            gains[index] = results[element];
            answers[index] = results[value_size + element];
        }
        let is_own = unit < 8 || head == comptime!(delta.value_heads - 1);
        stage(
            &mut gains,
            &answers,
            staged,
            row,
            select(is_own, head + unit / 8, comptime!(delta.padded_heads())),
            delta,
        );
    }
}
