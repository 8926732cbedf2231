//! Multiplies a few rows by packed weights, with the surrounding operations fused in.
//!
//! A workgroup owns a few tiles of features. Its warps take the chunks in turn, and their partial
//! sums are added in order of warp, so a row's result does not depend on `rows`, `tiles` or `depth`.

use super::{
    Float4, Isa, Kernel, Quad, Real, TILE, kernel,
    multiply::{
        Records, land, lane_row, lane_rows, lift, multiply, over_warps, pitch, settle_sums, share_sums,
        tile_sums,
    },
    pairs::packed,
    primitives::{filled, pack, pair_slot, release, sigmoid, wait},
    steering::pinned,
    stream::{inverse_size, stage_pair},
    weights::{code_tables, fetch, holds, prefetch},
};
use crate::section::Sections;
use cubecl::prelude::*;
use fulmar_core::Activation;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Project {
    pub isa: Isa,
    pub sections: Sections,
    pub output: Output,
    /// The width and epsilon of the norm whose weights the input has been multiplied by. Its division
    /// is done here.
    pub norm: Option<(usize, Real)>,
    pub bias: bool,
    /// The header word that counts the rows.
    pub count: usize,
    /// Rows per workgroup; a multiple of 8 with matrix units.
    pub rows: usize,
    pub tiling: Tiling,
    /// There is one row, which is copied to shared memory.
    pub lone: bool,
    /// As in [`Kernel::resident`].
    pub resident: Option<usize>,
    /// Chunks that a warp unpacks while the previous kernel still runs, if it holds all of its chunks at once.
    pub unpacked: usize,
    /// The next weights are fetched before the product, which takes a copy of the last. Depth cannot do that where
    /// using one load waits for all that have been issued, as on NVIDIA's Vulkan.
    pub doubled: bool,
    /// As in [`Records`].
    pub gathers: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// Warps that share out the chunks. This alone affects rounding.
    pub warps: usize,
    /// Tiles per warp. It divides every section's.
    pub tiles: usize,
    /// Chunks that each warp keeps in flight.
    pub depth: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Output {
    /// Rows of bf16.
    Plain,
    /// `f32` at this offset in rows of this stride.
    Logits { offset: usize, stride: usize },
    /// The matrix is a gate and then an up projection. Stages their product.
    Gated(Activation),
    /// Adds to the stream, and stages it for the next norm, whose weights follow any bias.
    Residual,
}

impl Project {
    /// Sets of warps: a gate has one for each of its two matrices.
    pub fn sets_for(output: Output) -> usize {
        1 + usize::from(matches!(output, Output::Gated(_)))
    }

    pub fn sets(&self) -> usize {
        Self::sets_for(self.output)
    }

    /// Chunks of a section that each warp keeps in flight: fewer if its records are unusually large.
    fn depth(&self, section: usize) -> usize {
        let depth = self.tiling.depth;
        (depth * self.sections.usual_held() / self.sections.get(section).held()).clamp(1, depth)
    }

    fn rounds(&self, section: usize) -> usize {
        self.sections.chunks().div_ceil(self.tiling.warps * self.depth(section))
    }

    /// Where a warp's record starts among the words that it holds.
    fn record(&self, section: usize, stage: usize, tile: usize) -> usize {
        (stage * self.tiling.tiles + tile) * self.sections.get(section).held()
    }

    fn held(&self) -> usize {
        (0..self.sections.len()).map(|index| self.record(index, self.depth(index), 0)).max().unwrap_or(0)
    }

    fn unpacked(&self, section: usize) -> usize {
        let worthwhile = self.rounds(section) == 1 && self.sections.get(section).quant().is_some();
        if worthwhile { self.unpacked } else { 0 }
    }

    fn records(&self, index: usize, stage: usize) -> Records {
        let Self { isa, rows, gathers, tiling: Tiling { tiles, .. }, .. } = *self;
        let sections = if stage < self.unpacked(index) { self.sections.as_bf16() } else { self.sections };
        let stride = sections.get(index).held();
        Records {
            isa,
            sections,
            section: [index; 2],
            first: stage * tiles * stride,
            stride,
            tiles,
            rows,
            gathers,
        }
    }

    fn most_rows(&self) -> usize {
        if self.lone { 1 } else { self.rows }
    }

    /// Tiles in a row of output that take any work. A gate's padding takes none.
    pub fn busy_tiles(sections: Sections, output: Output) -> usize {
        if Self::sets_for(output) == 2 { sections.tiles() / 2 - sections.padding() } else { sections.tiles() }
    }

    /// Workgroups for each `rows` rows.
    pub fn groups(&self) -> usize {
        Self::busy_tiles(self.sections, self.output).div_ceil(self.tiling.tiles)
    }
}

kernel!(Project => project_kernel::ProjectKernel(meta, quads, words, vectors, input, squares, out, stream, sums),
    |this| 32 * this.sets() * this.tiling.warps, this.resident);

#[cube(launch_unchecked)]
fn project_kernel(
    meta: &[u32],
    quads: &[Quad],
    words: &[u32],
    vectors: &[f32],
    input: &[Quad],
    squares: &[Float4],
    out: &mut [u32],
    stream: &mut [f32],
    next_squares: &mut [f32],
    #[comptime] config: Project,
) {
    let isa = config.isa;
    let Tiling { warps, tiles, depth } = comptime!(config.tiling);
    let sections = config.sections;
    let set_tiles = comptime!(sections.tiles() / config.sets());
    let unit = UNIT_POS as usize;
    let (lane, warp) = (unit % 32, unit / 32 % warps);
    let group_tile = CUBE_POS_Y as usize * tiles;
    let tile = group_tile + unit / comptime!(32 * warps) * set_tiles;
    let first_row = if config.lone { 0usize.runtime() } else { CUBE_POS_X as usize * config.rows };

    release(isa);
    let mut held = Array::<u32>::new(comptime!(config.held()));
    #[unroll]
    for index in 0..comptime!(sections.len()) {
        if holds(tile, sections, index) {
            #[unroll]
            for stage in 0..comptime!(config.depth(index)) {
                fetch_stage(quads, words, tile, warp + stage * warps, lane, &mut held, stage, index, config);
            }
            if comptime!(config.depth(index) < depth) {
                if lane == 0 && warp == 0 {
                    prefetch(
                        words,
                        tile,
                        0usize,
                        comptime!(tiles * sections.chunks()),
                        comptime!(sections.get(index)),
                        isa,
                    );
                }
            }
        }
    }
    let tables = code_tables(sections);
    let mut ready = Array::<u32>::new(comptime!((config.unpacked * tiles * 32).max(1)));
    #[unroll]
    for index in 0..comptime!(sections.len()) {
        if holds(tile, sections, index) {
            #[unroll]
            for item in 0..comptime!(config.unpacked(index) * tiles * 8) {
                let (record, side, run) =
                    comptime!((config.record(index, 0, item / 8), item / 4 % 2, item % 4));
                let weights = pinned(packed(&held, &tables, record, side, run, sections, index, isa));
                #[unroll]
                for word in 0..4usize {
                    ready[4 * item + word] = weights.extract(word);
                }
            }
        }
    }
    let live = if config.lone { 1usize.runtime() } else { meta[config.count] as usize - first_row };
    wait(isa);
    let present = min(live, config.rows);
    let (units, lifted) = comptime!((config.units(), if config.lone { 16 * sections.chunks() } else { 0 }));
    let row = lift(input, 0usize, lifted, units);
    // Loaded ahead of a barrier, to overlap with other work.
    let mut own = filled::<f32>(0.0f32, 4usize);
    if config.lone {
        addends(
            vectors,
            &*stream,
            0usize,
            group_tile * TILE + unit % comptime!(tiles * 8) * 2,
            &mut own,
            config,
        );
    }
    let mut factors = Shared::<[f32]>::new_slice(config.rows);
    if comptime!(config.norm.is_some()) {
        let lanes = comptime!(isa.lanes());
        let groups = comptime!(32 * config.sets() * warps / lanes);
        #[unroll]
        for pass in 0..comptime!(config.most_rows().div_ceil(groups)) {
            let row = pass * groups + unit / lanes;
            if pass * groups + unit / 32 * comptime!(32 / lanes) < present {
                let norm = comptime!(config.norm.unwrap());
                let factor = inverse_size(squares, first_row + min(row, present - 1), norm, isa);
                if unit % lanes == 0 && row < present {
                    factors[row] = factor;
                }
            }
        }
    }

    let near = land(&row, lifted, units);

    let mut sources = Array::<usize>::new(comptime!(lane_rows(isa, config.rows)));
    #[unroll]
    for x in 0..comptime!(lane_rows(isa, config.rows)) {
        sources[x] = first_row + lane_row(x, live, isa);
    }
    let per_tile = comptime!(tile_sums(isa, config.rows));
    let mut sums = filled::<f32>(0.0f32, comptime!(tiles * per_tile));
    #[unroll]
    for index in 0..comptime!(sections.len()) {
        if holds(tile, sections, index) {
            let (depth, rounds) = comptime!((config.depth(index), config.rounds(index)));
            #[unroll(rounds == 1)]
            for round in 0..rounds {
                #[unroll]
                for stage in 0..depth {
                    let chunk = warp + (round * depth + stage) * warps;
                    let mut current = Array::<u32>::new(comptime!(config.held()));
                    #[unroll]
                    for word in 0..comptime!(config.held()) {
                        current[word] = held[word];
                    }
                    #[unroll]
                    for turn in 0..2usize {
                        if comptime!((turn == 0) == config.doubled) {
                            if comptime!(rounds > 1) && round + 1 < rounds {
                                fetch_stage(
                                    quads,
                                    words,
                                    tile,
                                    chunk + depth * warps,
                                    lane,
                                    &mut held,
                                    stage,
                                    index,
                                    config,
                                );
                            }
                        } else if in_range(chunk, index, config) {
                            let rows = if config.lone { near.as_slice() } else { input };
                            let weights =
                                if comptime!(stage < config.unpacked(index)) { &ready } else { &current };
                            multiply(
                                weights,
                                &tables,
                                rows,
                                &sources,
                                chunk,
                                &mut sums,
                                comptime!(config.records(index, stage)),
                            );
                        }
                    }
                }
            }
            settle_sums(&mut sums, 0usize, comptime!(tiles * per_tile), comptime!(sections.get(index)), isa);
        }
    }

    let (features, idle) = comptime!((set_tiles * TILE, (set_tiles - config.groups() * tiles) * TILE / 2));
    if comptime!(idle > 0) {
        if CUBE_POS_Y == 0 {
            for item in range_stepped(unit, present * idle, units) {
                out[pair_slot((first_row + item / idle + 1) * comptime!(features / 2) - 1 - item % idle)] =
                    0u32;
            }
        }
    }

    let per_warp = comptime!(tiles * config.rows * pitch(isa));
    let mut partial = Shared::<[f32]>::new_slice(comptime!(config.sets() * warps * per_warp));
    share_sums(&sums, &mut partial, tiles, config.rows, isa);

    // Each unit finishes a pair of features, so 8 units cover one row of a tile.
    let items = comptime!(config.most_rows() * tiles * 8);
    #[unroll]
    for pass in 0..comptime!(items.div_ceil(units)) {
        let item = pass * units + unit;
        let limit = present * comptime!(tiles * 8);
        let row = min(item, limit - 1) / comptime!(tiles * 8);
        let feature = group_tile * TILE + item % comptime!(tiles * 8) * 2;
        let at = (first_row + row) * features + feature;
        let busy = item / 32 * 32 < limit;

        if comptime!(!config.lone) {
            if busy {
                addends(vectors, &*stream, first_row + row, feature, &mut own, config);
            }
        }
        if comptime!(pass == 0) {
            sync_cube();
        }
        if busy {
            let factor = if comptime!(config.norm.is_some()) { factors[row] } else { 1.0f32.runtime() };
            let mut totals = Array::<f32>::new(comptime!(2 * config.sets()));
            #[unroll]
            for index in 0..comptime!(2 * config.sets()) {
                let first = (item / 8 % tiles * config.rows + row) * comptime!(pitch(isa))
                    + item % 8 * 2
                    + comptime!(index / 2 * warps * per_warp + index % 2);
                let sum = over_warps(&partial, first, warps, per_warp);
                totals[index] = fma(sum, factor, own[index]);
            }
            let wanted = item < limit;
            if comptime!(config.output == Output::Residual) {
                let pair = (totals[0], totals[1]);
                stage_pair(out, next_squares, pair, (own[2], own[3]), at, wanted, isa);
                if wanted {
                    stream[at] = totals[0];
                    stream[at + 1] = totals[1];
                }
            } else if wanted {
                store(out, &totals, first_row + row, feature, at, config);
            }
        }
    }
}

#[cube]
fn in_range(chunk: usize, #[comptime] index: usize, #[comptime] config: Project) -> bool {
    let chunks = comptime!(config.sections.chunks());
    if comptime!(chunks % (config.tiling.warps * config.depth(index)) == 0) {
        true.runtime()
    } else {
        chunk < chunks
    }
}

#[cube]
fn fetch_stage(
    quads: &[Quad],
    words: &[u32],
    tile: usize,
    chunk: usize,
    lane: usize,
    held: &mut Array<u32>,
    #[comptime] stage: usize,
    #[comptime] index: usize,
    #[comptime] config: Project,
) {
    if in_range(chunk, index, config) {
        #[unroll]
        for next in 0..config.tiling.tiles {
            let at = comptime!(config.record(index, stage, next));
            fetch(
                quads,
                words,
                tile + next,
                chunk,
                lane,
                held,
                at,
                comptime!(config.sections.get(index)),
                config.isa,
            );
        }
    }
}

/// What a pair of features needs besides its sums: two addends for each set, and after those of a residual
/// projection the next norm's weights.
#[cube]
fn addends(
    vectors: &[f32],
    stream: &[f32],
    row: usize,
    feature: usize,
    out: &mut Array<f32>,
    #[comptime] config: Project,
) {
    let features = comptime!(config.sections.tiles() / config.sets() * TILE);
    #[unroll]
    for index in 0..comptime!(2 * config.sets()) {
        out[index] = 0.0f32;
        if config.bias {
            out[index] = vectors[feature + comptime!(index / 2 * features + index % 2)];
        }
        if comptime!(config.output == Output::Residual) {
            out[index] += stream[row * features + feature + index];
            out[2 + index] = vectors[feature + comptime!(usize::from(config.bias) * features + index)];
        }
    }
}

#[cube]
fn store(
    out: &mut [u32],
    totals: &Array<f32>,
    row: usize,
    feature: usize,
    at: usize,
    #[comptime] config: Project,
) {
    let isa = config.isa;
    match comptime!(config.output) {
        Output::Logits { offset, stride } => {
            out[row * stride + offset + feature] = u32::reinterpret(totals[0]);
            out[row * stride + offset + feature + 1] = u32::reinterpret(totals[1]);
        }
        Output::Gated(activation) => {
            let first = activate(totals[0], activation, isa) * totals[2];
            let second = activate(totals[1], activation, isa) * totals[3];
            out[pair_slot(at / 2)] = pack(first, second, isa);
        }
        _ => {
            out[at / 2] = pack(totals[0], totals[1], isa);
        }
    }
}

#[cube]
pub fn activate(x: f32, #[comptime] activation: Activation, #[comptime] isa: Isa) -> f32 {
    if comptime!(activation == Activation::Silu) {
        x * sigmoid(x, isa)
    } else {
        // (1 + tanh u) / 2 is sigmoid(2u).
        let twice = comptime!(2.0 * std::f32::consts::FRAC_2_PI.sqrt());
        x * sigmoid(x * twice * fma(x * x, 0.044715f32, 1.0f32), isa)
    }
}
