//! The elementwise kernels around prefill's large matrix products.

use super::{
    Float4, Isa, Quad, Real, TILE, UNITS,
    experts::gated_run,
    kernel,
    primitives::{block_sum, pack_run, release, slot, stage_run, wait},
    weights::{code_tables, fetch, holds, values},
};
use crate::section::Sections;
use cubecl::prelude::*;
use fulmar_core::Activation;

/// Stages the normalised stream. A workgroup takes one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Normalise {
    pub isa: Isa,
    pub width: usize,
    pub padded: usize,
    pub epsilon: Real,
    pub regroups: bool,
}

kernel!(Normalise => normalise_kernel::NormaliseKernel(gains, stream, staged, words), |_| UNITS);

#[cube(launch_unchecked)]
fn normalise_kernel(
    gains: &[Float4],
    stream: &[Float4],
    staged: &mut [Quad],
    words: &mut [u32],
    #[comptime] config: Normalise,
) {
    release(config.isa);
    wait(config.isa);
    let runs = comptime!(config.padded / 8);
    let steps = comptime!(runs.div_ceil(UNITS));
    let first = CUBE_POS_X as usize * runs;
    let mut held = Array::<f32>::new(comptime!(8 * steps));
    let mut squares = 0.0f32.runtime();
    #[unroll]
    for part in 0..comptime!(2 * steps) {
        let run = comptime!(part / 2 * UNITS) + UNIT_POS as usize;
        if run < runs {
            let at = 2 * run + comptime!(part % 2);
            let (four, gain) = (stream[2 * first + at], gains[at]);
            #[unroll]
            for element in 0..4usize {
                squares = fma(four.extract(element), four.extract(element), squares);
                held[4 * part + element] = four.extract(element) * gain.extract(element);
            }
        }
    }
    let mut exchange = Shared::<[u32]>::new_slice(comptime!(UNITS / 8));
    let mean = block_sum(&mut exchange, squares) / comptime!(config.width as f32);
    let factor = (mean + comptime!(config.epsilon.get())).inverse_sqrt();
    #[unroll]
    for step in 0..steps {
        let run = step * UNITS + UNIT_POS as usize;
        if run < runs {
            #[unroll]
            for element in 0..8usize {
                held[8 * step + element] *= factor;
            }
            stage_run(
                staged,
                words,
                first + run,
                pack_run(&held, comptime!(8 * step), config.isa),
                config.regroups,
            );
        }
    }
}

/// Stages `activation(gate) * up`, from rows that hold the gate and then the up projection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Gate {
    pub isa: Isa,
    pub activation: Activation,
    /// Runs in each half of a row.
    pub runs: usize,
}

kernel!(Gate => gate_kernel::GateKernel(projected, staged), |_| UNITS);

#[cube(launch_unchecked)]
fn gate_kernel(projected: &[Quad], staged: &mut [Quad], #[comptime] config: Gate) {
    release(config.isa);
    wait(config.isa);
    let run = CUBE_POS_X as usize * UNITS + UNIT_POS as usize;
    let first = CUBE_POS_Y as usize * config.runs;
    if run < config.runs {
        let (gates, ups) = (projected[2 * first + run], projected[2 * first + config.runs + run]);
        staged[first + slot(run)] = gated_run(gates, ups, config.activation, config.isa);
    }
}

/// Writes tiles from `first_tile` on as a bf16 matrix, for cuBLAS. A warp takes one tile and chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dequantise {
    pub isa: Isa,
    pub sections: Sections,
    pub first_tile: usize,
}

kernel!(Dequantise => dequantise_kernel::DequantiseKernel(quads, words, out), |_| UNITS);

#[cube(launch_unchecked)]
fn dequantise_kernel(quads: &[Quad], words: &[u32], out: &mut [Quad], #[comptime] config: Dequantise) {
    let (isa, sections) = comptime!((config.isa, config.sections));
    release(isa);
    let tables = code_tables(sections);
    let chunks = comptime!(sections.chunks());
    let (lane, chunk) = (UNIT_POS as usize % 32, (CUBE_POS_X as usize * UNITS + UNIT_POS as usize) / 32);
    let tile = config.first_tile + CUBE_POS_Y as usize;
    #[unroll]
    for index in 0..comptime!(sections.len()) {
        if chunk < chunks && holds(tile, sections, index) {
            let mut held = Array::<u32>::new(comptime!(sections.held()));
            fetch(quads, words, tile, chunk, lane, &mut held, 0usize, comptime!(sections.get(index)), isa);
            wait(isa);
            #[unroll]
            for run in 0..8usize {
                let weights = values(
                    &held,
                    &tables,
                    0usize,
                    comptime!(run / 4),
                    comptime!(run % 4),
                    sections,
                    index,
                    isa,
                );
                let feature = CUBE_POS_Y as usize * TILE + comptime!(run / 4 * 8) + lane / 4;
                out[(feature * chunks + chunk) * 16 + comptime!(run % 4 * 4) + lane % 4] =
                    pack_run(&weights, 0usize, isa);
            }
        }
    }
}
