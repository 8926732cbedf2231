//! The general end of a branch, for whatever a residual projection cannot do itself.

use super::{
    Float4, Isa, Quad, Real, kernel, meta,
    primitives::{filled, pack_run, release, slot, sum_over, unpack_run, wait},
    route::record,
};
use cubecl::prelude::*;

/// A norm without its weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Normal {
    pub epsilon: Real,
    pub centred: bool,
}

/// Adds a branch to the stream or holds it, and then stages the stream, fully normalised, for the next
/// projection. A workgroup takes one row.
///
/// Its table has the branch's scale and the stream's in a row of their own, and then a row of weights
/// for each norm that it applies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Join {
    pub isa: Isa,
    pub width: usize,
    pub padded: usize,
    /// A multiple of 64.
    pub units: usize,
    /// The branch is the weighted sum of this many experts' results,
    pub ways: usize,
    /// plus, with this, a row of bf16. After experts, that has the next weight.
    pub projected: bool,
    /// Instead, that row goes through this norm and counts as the held branch.
    pub beside: Option<Normal>,
    pub norm: Option<Normal>,
    pub effect: Effect,
    pub sum_norm: Option<Normal>,
    pub stages: bool,
    pub next: Option<Normal>,
    /// It also stages the stream aside, through that norm with two more rows of weights.
    pub asides: bool,
    /// Takes the picked rows of the stream instead of all.
    pub picked: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Effect {
    /// The stream is only read.
    #[default]
    None,
    Hold,
    Add,
    AddHeld,
    /// The branch becomes the stream.
    Replace,
}

impl Join {
    fn runs(&self) -> usize {
        self.padded / 8
    }

    fn steps(&self) -> usize {
        self.runs().div_ceil(self.units)
    }

    /// The row in the table of the weights of one of its norms, if it has that.
    fn weights(&self, which: usize) -> Option<usize> {
        let aside = self.next.filter(|_| self.asides);
        let norms = [self.beside, self.norm, self.sum_norm, self.next, aside, aside];
        norms[which].map(|_| 1 + norms[..which].iter().flatten().count())
    }
}

kernel!(Join => join_kernel::JoinKernel(meta, table, projected, results, routes, held, stream, staged, first, second), |this| this.units);

#[cube(launch_unchecked)]
fn join_kernel(
    meta: &[u32],
    table: &[Float4],
    projected: &[Quad],
    results: &[Quad],
    routes: &[u32],
    held: &mut [Float4],
    stream: &mut [Float4],
    staged: &mut [Quad],
    first: &mut [Quad],
    second: &mut [Quad],
    #[comptime] config: Join,
) {
    release(config.isa);
    let len = comptime!(8 * config.steps());
    let scales = table[0];
    let mut gains = Sequence::<Array<f32>>::new();
    #[unroll]
    for which in 0..6usize {
        gains.push(weights(table, which, config));
    }
    let mut row = CUBE_POS_X as usize;
    if config.picked {
        row = meta[meta[meta::PICKS_AT] as usize + row * meta::pick::WORDS + meta::pick::ROW] as usize;
    }
    wait(config.isa);
    let mut exchange = Shared::<[u32]>::new_slice(comptime!(config.units / 8));
    let mut x = load(&*stream, row, config);
    if comptime!(config.effect != Effect::None) {
        let mut branch = filled::<f32>(0.0f32, len);
        let weights_at = row * record::WORDS + record::WEIGHTS;
        if comptime!(config.ways > 0) {
            #[unroll]
            for way in 0..config.ways {
                let weight = f32::reinterpret(routes[weights_at + way]);
                add(&mut branch, results, row * config.ways + way, weight, config);
            }
        }
        if comptime!(config.projected && config.beside.is_none()) {
            let mut weight = 1.0f32.runtime();
            if comptime!(config.ways > 0) {
                weight = f32::reinterpret(routes[weights_at + config.ways]);
            }
            add(&mut branch, projected, row, weight, config);
        }
        let holds = comptime!(config.effect == Effect::AddHeld && config.beside.is_none());
        let mut more = if holds { load(&*held, row, config) } else { filled::<f32>(0.0f32, len) };
        if comptime!(config.beside.is_some()) {
            add(&mut more, projected, row, 1.0f32, config);
            normalise(&mut more, gains.index(0usize), &mut exchange, config.beside, config);
        }
        normalise(&mut branch, gains.index(1usize), &mut exchange, config.norm, config);
        if comptime!(config.effect == Effect::Hold) {
            store(held, row, &branch, config);
        } else {
            if comptime!(config.effect == Effect::AddHeld) {
                #[unroll]
                for index in 0..len {
                    branch[index] += more[index];
                }
            }
            normalise(&mut branch, gains.index(2usize), &mut exchange, config.sum_norm, config);
            #[unroll]
            for index in 0..len {
                if comptime!(config.effect == Effect::Replace) {
                    x[index] = 0.0f32;
                }
                x[index] = fma(branch[index], scales.extract(0usize), x[index]) * scales.extract(1usize);
            }
            store(stream, row, &x, config);
        }
    }
    if config.stages {
        let factor = standardise(&mut x, &mut exchange, config.next, config);
        stage(staged, &x, factor, gains.index(3usize), config);
        if config.asides {
            stage(first, &x, factor, gains.index(4usize), config);
            stage(second, &x, factor, gains.index(5usize), config);
        }
    }
}

#[cube]
fn stage(staged: &mut [Quad], x: &Array<f32>, factor: f32, gains: &Array<f32>, #[comptime] config: Join) {
    #[unroll]
    for step in 0..comptime!(config.steps()) {
        let mut values = Array::<f32>::new(8usize);
        #[unroll]
        for element in 0..8usize {
            let at = comptime!(8 * step + element);
            values[element] =
                if comptime!(config.next.is_some()) { x[at] * factor * gains[at] } else { x[at] };
        }
        let run = step * config.units + UNIT_POS as usize;
        if run < comptime!(config.runs()) {
            staged[CUBE_POS_X as usize * comptime!(config.runs()) + slot(run)] =
                pack_run(&values, 0usize, config.isa);
        }
    }
}

#[cube]
fn weights(table: &[Float4], #[comptime] which: usize, #[comptime] config: Join) -> Array<f32> {
    if comptime!(config.weights(which).is_some()) {
        load(table, comptime!(config.weights(which).unwrap()).runtime(), config)
    } else {
        Array::<f32>::new(1usize)
    }
}

/// This unit's runs of a row; zeros past its end.
#[cube]
fn load(rows: &[Float4], row: usize, #[comptime] config: Join) -> Array<f32> {
    let mut out = filled::<f32>(0.0f32, comptime!(8 * config.steps()));
    #[unroll]
    for part in 0..comptime!(2 * config.steps()) {
        let run = comptime!(part / 2 * config.units) + UNIT_POS as usize;
        if run < comptime!(config.runs()) {
            let four = rows[2 * (row * comptime!(config.runs()) + run) + comptime!(part % 2)];
            #[unroll]
            for element in 0..4usize {
                out[4 * part + element] = four.extract(element);
            }
        }
    }
    out
}

#[cube]
fn store(rows: &mut [Float4], row: usize, values: &Array<f32>, #[comptime] config: Join) {
    #[unroll]
    for part in 0..comptime!(2 * config.steps()) {
        let run = comptime!(part / 2 * config.units) + UNIT_POS as usize;
        let mut four = Float4::new(0.0f32);
        #[unroll]
        for element in 0..4usize {
            four.insert(element, values[4 * part + element]);
        }
        if run < comptime!(config.runs()) {
            rows[2 * (row * comptime!(config.runs()) + run) + comptime!(part % 2)] = four;
        }
    }
}

/// Adds a multiple of a row of bf16. Units past its end read its last run and add none of it, so that
/// no branch keeps the loads of several rows apart.
#[cube]
fn add(sum: &mut Array<f32>, rows: &[Quad], row: usize, weight: f32, #[comptime] config: Join) {
    let runs = comptime!(config.runs());
    #[unroll]
    for step in 0..comptime!(config.steps()) {
        let run = step * config.units + UNIT_POS as usize;
        let values = unpack_run(rows[row * runs + min(run, comptime!(runs - 1))]);
        let weight = select(run < runs, weight, 0.0f32);
        #[unroll]
        for element in 0..8usize {
            sum[8 * step + element] = fma(values[element], weight, sum[8 * step + element]);
        }
    }
}

#[cube]
fn normalise(
    values: &mut Array<f32>,
    gains: &Array<f32>,
    exchange: &mut Shared<[u32]>,
    #[comptime] norm: Option<Normal>,
    #[comptime] config: Join,
) {
    if comptime!(norm.is_some()) {
        let factor = standardise(values, exchange, norm, config);
        #[unroll]
        for index in 0..comptime!(8 * config.steps()) {
            values[index] = values[index] * factor * gains[index];
        }
    }
}

/// Centres a row if the norm does, and returns what it must then be multiplied by.
#[cube]
fn standardise(
    values: &mut Array<f32>,
    exchange: &mut Shared<[u32]>,
    #[comptime] norm: Option<Normal>,
    #[comptime] config: Join,
) -> f32 {
    let mut factor = 1.0f32.runtime();
    if comptime!(norm.is_some()) {
        let len = comptime!(8 * config.steps());
        if comptime!(norm.unwrap().centred) {
            let mut sum = 0.0f32.runtime();
            #[unroll]
            for index in 0..len {
                sum += values[index];
            }
            let mean = sum_over(exchange, sum, config.units) / comptime!(config.width as f32);
            #[unroll]
            for index in 0..len {
                let column = comptime!(index / 8 * 8 * config.units + index % 8) + 8 * UNIT_POS as usize;
                values[index] = select(column < config.width, values[index] - mean, 0.0f32);
            }
        }
        let mut squares = 0.0f32.runtime();
        #[unroll]
        for index in 0..len {
            squares = fma(values[index], values[index], squares);
        }
        let mean = sum_over(exchange, squares, config.units) / comptime!(config.width as f32);
        factor = (mean + comptime!(norm.unwrap().epsilon.get())).inverse_sqrt();
    }
    factor
}
