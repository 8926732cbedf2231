//! Kernels that start the residual stream and stage it for a projection.

use super::{
    CHUNK, Float4, Isa, Quad, Real, TILE, UNITS, kernel, meta,
    primitives::{early_quad, group_sum, pack, pair_slot, release, wait},
    sample::FAILED,
    weights::{code_tables, fetch, values},
};
use crate::section::Sections;
use cubecl::prelude::*;

/// Looks up the rows whose tokens lie in one shard of the embedding. A unit writes 32 features.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Embed {
    pub isa: Isa,
    pub sections: Sections,
    pub first_token: usize,
    /// Padding beyond this may decode to an offset, so it is zeroed.
    pub width: usize,
}

kernel!(Embed => embed_kernel::EmbedKernel(meta, quads, words, picked, stream), |_| UNITS);

#[cube(launch_unchecked)]
fn embed_kernel(
    meta: &[u32],
    quads: &[Quad],
    words: &[u32],
    picked: &[u32],
    stream: &mut [Float4],
    #[comptime] config: Embed,
) {
    let (isa, sections) = comptime!((config.isa, config.sections));
    release(isa);
    let tables = code_tables(sections);
    wait(isa);
    let item = CUBE_POS_X as usize * UNITS + UNIT_POS as usize;
    let per_row = comptime!(sections.chunks() * CHUNK / 32);
    if item / per_row < meta[meta::ROWS] as usize {
        let token = resolve(
            meta[meta[meta::ROWS_AT] as usize + item / per_row * meta::row::WORDS + meta::row::TOKEN],
            picked,
        );
        let feature = token as usize - config.first_token;
        if feature < comptime!(sections.tiles() * TILE) {
            let mut held = Array::<u32>::new(comptime!(sections.held()));
            let lane = feature % 8 * 4 + item % 4;
            fetch(
                quads,
                words,
                feature / TILE,
                item % per_row / 4,
                lane,
                &mut held,
                0usize,
                comptime!(sections.get(0)),
                isa,
            );
            #[unroll]
            for side in 0..2usize {
                if feature / 8 % 2 == side {
                    #[unroll]
                    for run in 0..4usize {
                        let weights = values(&held, &tables, 0usize, side, run, sections, 0usize, isa);
                        #[unroll]
                        for part in 0..2usize {
                            let mut four = Float4::new(0.0f32);
                            #[unroll]
                            for element in 0..4usize {
                                let column = item % per_row * 32 + comptime!(8 * run + 4 * part + element);
                                four.insert(
                                    element,
                                    select(column < config.width, weights[4 * part + element], 0.0f32),
                                );
                            }
                            stream[item * 8 + 2 * run + part] = four;
                        }
                    }
                }
            }
        }
    }
}

/// The token that a row's token word stands for. A failed pick stands for token 0.
#[cube]
pub fn resolve(word: u32, picked: &[u32]) -> u32 {
    let mut token = word;
    if word >= meta::row::PICKED {
        token = picked[(word - meta::row::PICKED) as usize];
    }
    select(token == FAILED, 0u32, token)
}

/// Stages the stream's rows, or only the picked ones, as a residual projection would have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stage {
    pub isa: Isa,
    /// The padded width.
    pub width: usize,
    pub picked: bool,
}

kernel!(Stage => stage_kernel::StageKernel(meta, gains, stream, staged, squares), |_| UNITS);

#[cube(launch_unchecked)]
fn stage_kernel(
    meta: &[u32],
    gains: &[f32],
    stream: &[f32],
    staged: &mut [u32],
    squares: &mut [f32],
    #[comptime] config: Stage,
) {
    release(config.isa);
    let at = 2 * (CUBE_POS_X as usize * UNITS + UNIT_POS as usize);
    let (row, feature) = (at / config.width, at % config.width);
    let live = row < meta[comptime!(if config.picked { meta::PICKS } else { meta::ROWS })] as usize;
    wait(config.isa);
    if live {
        let source = if config.picked {
            meta[meta[meta::PICKS_AT] as usize + row * meta::pick::WORDS + meta::pick::ROW] as usize
        } else {
            row
        };
        let from = source * config.width + feature;
        let pair = (stream[from], stream[from + 1]);
        stage_pair(staged, squares, pair, (gains[feature], gains[feature + 1]), at, live, config.isa);
    }
}

/// Stages elements `at` and `at + 1` of the stream times their norm weights, and records the sum of
/// squares of their tile. The 8 units that hold a tile call it together.
#[cube]
pub fn stage_pair(
    staged: &mut [u32],
    squares: &mut [f32],
    pair: (f32, f32),
    gains: (f32, f32),
    at: usize,
    wanted: bool,
    #[comptime] isa: Isa,
) {
    let sum = group_sum(fma(pair.0, pair.0, pair.1 * pair.1), 8usize);
    if wanted {
        staged[pair_slot(at / 2)] = pack(pair.0 * gains.0, pair.1 * gains.1, isa);
        if at % TILE == 0 {
            squares[at / TILE] = sum;
        }
    }
}

/// One over a row's root mean square, from what [`stage_pair`] recorded. `norm` is the width and epsilon. Groups
/// of [`Isa::lanes`] units cooperate.
#[cube]
pub fn inverse_size(
    squares: &[Float4],
    row: usize,
    #[comptime] norm: (usize, Real),
    #[comptime] isa: Isa,
) -> f32 {
    let ((width, epsilon), lanes) = comptime!((norm, isa.lanes()));
    let count = comptime!(width.next_multiple_of(CHUNK) / TILE / 4);
    let mut sum = 0.0f32.runtime();
    #[unroll]
    for step in 0..comptime!(count.div_ceil(lanes)) {
        let index = lanes * step + UNIT_POS as usize % lanes;
        let four = squares[row * count + min(index, comptime!(count - 1))];
        let part =
            (four.extract(0usize) + four.extract(1usize)) + (four.extract(2usize) + four.extract(3usize));
        sum += select(index < count, part, 0.0f32);
    }
    fma(group_sum(sum, lanes), comptime!(1.0 / width as f32).runtime(), comptime!(epsilon.get()).runtime())
        .inverse_sqrt()
}

/// Reads a buffer once, to measure bandwidth. A workgroup reads [`Sweep::BYTES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sweep {
    pub isa: Isa,
}

impl Sweep {
    pub const BYTES: usize = 16 * 8 * UNITS;
}

kernel!(Sweep => sweep_kernel::SweepKernel(data, out), |_| UNITS);

#[cube(launch_unchecked)]
fn sweep_kernel(data: &[Quad], out: &mut [Quad], #[comptime] config: Sweep) {
    release(config.isa);
    let mut all = Quad::new(0u32);
    #[unroll]
    for step in 0..8usize {
        all ^= early_quad(data, (CUBE_POS_X as usize * 8 + step) * UNITS + UNIT_POS as usize, config.isa);
    }
    wait(config.isa);
    // The compiler cannot know that this never holds, so it keeps the loads.
    if all.extract(0usize) + all.extract(1usize) + all.extract(2usize) + all.extract(3usize) == 1 {
        out[0] = all;
    }
}
