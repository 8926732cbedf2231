//! Multiplies the bundles of [`super::sort`] by their experts' weights.
//!
//! A workgroup takes one bundle and a few tiles. It has `teams` teams with tiles of their own, and a team's
//! warps take the chunks in turn. Only the count of those warps affects rounding.

use super::{
    Float4, Isa, Kernel, Quad, TILE, kernel,
    multiply::{
        Records, land, lane_row, lane_rows, lift, multiply, over_warps, pitch, settle_sums, share_sums,
        tile_sums,
    },
    primitives::{filled, pack, pack_run, pair_slot, publish, published, release, sigmoid, unpack_run, wait},
    project::{Tiling, activate},
    route::{Route, expert_at, factor, record, write_ways},
    sort::pair_at,
    touch::limited,
    weights::{TABLES, code_tables, fetch},
};
use crate::section::Sections;
use cubecl::prelude::*;
use fulmar_core::Activation;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Expert {
    pub isa: Isa,
    pub sections: Sections,
    /// With this, the matrix is all gates and then all up projections. The input is the staged stream, and
    /// the product is staged. Otherwise the input is that product, and the output is rows of bf16.
    pub activation: Option<Activation>,
    pub bias: bool,
    pub experts: usize,
    pub ways: usize,
    pub source: Source,
    /// A bundle is one pair, whose row of input is copied to shared memory.
    pub lone: bool,
    /// The most pairs in a bundle; a multiple of 8 with matrix units.
    pub rows: usize,
    pub teams: usize,
    /// A warp takes `tiles` tiles of each projection.
    pub tiling: Tiling,
}

/// How a workgroup learns its expert. Without a list of bundles, each pair is one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    Bundles,
    Records,
    /// The first product routes by itself, which saves a launch. It writes the records for later kernels.
    Scores(Route),
}

impl Expert {
    fn routing(&self) -> Option<Route> {
        if let Source::Scores(route) = self.source { Some(route) } else { None }
    }

    fn sets(&self) -> usize {
        1 + usize::from(self.activation.is_some())
    }

    /// Tiles of one projection of one expert.
    pub fn expert_tiles(&self) -> usize {
        self.sections.tiles() / self.sets() / self.experts
    }

    /// For this many bundles.
    pub fn grid(&self, bundles: usize) -> [usize; 3] {
        [self.groups() + usize::from(self.routing().is_some()), bundles, 1]
    }

    /// Workgroups that multiply each bundle.
    fn groups(&self) -> usize {
        self.expert_tiles() / (self.teams * self.tiling.tiles)
    }

    /// Tiles that a warp holds.
    fn slabs(&self) -> usize {
        self.sets() * self.tiling.tiles
    }

    /// How far a warp's tile lies from its first, and its section.
    fn slab(&self, index: usize) -> (usize, usize) {
        let set = index / self.tiling.tiles;
        (set * self.sections.tiles() / 2 + index % self.tiling.tiles, set * (self.sections.len() - 1))
    }

    fn records(&self, stage: usize) -> Records {
        let (Self { isa, sections, rows, .. }, tiles, stride) = (*self, self.slabs(), self.sections.held());
        let (section, first) = ([0, self.slab(tiles - 1).1], stage * tiles * stride);
        Records { isa, sections, section, first, stride, tiles, rows, gathers: false }
    }

    /// Quads of input that are copied to shared memory.
    pub fn lifted(&self) -> usize {
        if self.lone { 16 * self.sections.chunks() } else { 0 }
    }

    /// Words of weights that a lane holds.
    pub fn held(&self) -> usize {
        self.tiling.depth * self.slabs() * self.sections.held()
    }

    pub fn partial_len(&self) -> usize {
        self.teams * self.tiling.warps * self.slabs() * self.rows * pitch(self.isa)
    }

    pub fn shared_bytes(&self) -> usize {
        4 * (self.partial_len() + record::WORDS + TABLES) + 16 * self.teams * self.lifted()
    }
}

kernel!(Expert => expert_kernel::ExpertKernel(quads, words, bias, scales, scores, squares, routes, order, bundles, input, out),
    |this| 32 * this.teams * this.tiling.warps);

#[cube(launch_unchecked)]
fn expert_kernel(
    quads: &[Quad],
    words: &[u32],
    bias: &[f32],
    scales: &[f32],
    scores: &[f32],
    squares: &[Float4],
    routes: &mut [u32],
    order: &[u32],
    bundles: &[u32],
    input: &[Quad],
    out: &mut [u32],
    #[comptime] config: Expert,
) {
    let (isa, gates, sorted) =
        comptime!((config.isa, config.activation.is_some(), config.source == Source::Bundles));
    let (Tiling { warps, tiles, .. }, routing) = comptime!((config.tiling, config.routing()));
    let (unit, bundle) = (UNIT_POS as usize, CUBE_POS_Y as usize);
    let (own_row, rank) = (bundle / config.ways, bundle % config.ways);
    let tables = code_tables(config.sections);
    let (lifted, units) = comptime!((config.lifted(), config.units()));
    // The first product lets the second start only once the routes are written, so the second can fetch
    // its weights before it waits.
    if gates {
        wait(isa);
    }
    // Writing a record takes as long as a product, so each row has a workgroup for that alone.
    if comptime!(routing.is_some()) {
        if CUBE_POS_X as usize == comptime!(config.groups()) {
            if rank == 0 && unit < 32 {
                write_ways(scales, scores, routes, own_row, comptime!(routing.unwrap()));
                publish(isa);
            }
            terminate!();
        }
        // Tiles of padding give zeros.
        if comptime!(config.sections.padding() > 0) {
            if CUBE_POS_X as usize >= comptime!(config.expert_tiles() - config.sections.padding()) {
                let tile = bundle * comptime!(config.expert_tiles()) + CUBE_POS_X as usize;
                if unit < 8 {
                    out[pair_slot(8 * tile + unit)] = 0u32;
                }
                terminate!();
            }
        }
    }
    let early = lift(input, own_row * lifted, comptime!(if gates { lifted } else { 0 }), units);
    // When routing, the expert and then the row's factor.
    let mut found = Shared::<[u32]>::new_slice(2usize);
    if comptime!(routing.is_some()) {
        if unit < 32 {
            let route = comptime!(routing.unwrap());
            let expert = expert_at(scores, own_row, rank, route);
            if unit == 0 {
                found[0] = expert;
            }
        }
    }
    // Landing has a barrier of its own.
    if comptime!(routing.is_some() && !config.lone) {
        sync_cube();
    }
    let near_early = land(&early, comptime!(if gates { lifted } else { 0 }), units);
    release(isa);

    let mut count = 1usize.runtime();
    let mut first = bundle;
    let expert = if sorted {
        count = published(bundles, 4 * bundle + 1, isa) as usize;
        first = published(bundles, 4 * bundle + 2, isa) as usize;
        published(bundles, 4 * bundle, isa) as usize
    } else if comptime!(routing.is_some()) {
        found[0] as usize
    } else {
        published(&*routes, own_row * record::WORDS + record::EXPERTS + rank, isa) as usize
    };
    let group_tile =
        expert * comptime!(config.expert_tiles()) + CUBE_POS_X as usize * comptime!(config.teams * tiles);
    let tile = group_tile + unit / comptime!(32 * warps) * tiles;
    let mut held = Array::<u32>::new(comptime!(config.held()));
    if count > 0 {
        fetch_first(quads, words, tile, &mut held, config);
    }
    if comptime!(routing.is_some()) {
        if unit < 32 {
            let factor = factor(squares, own_row, comptime!(routing.unwrap()));
            if unit == 0 {
                found[1] = u32::reinterpret(factor);
            }
        }
    }
    if !gates {
        wait(isa);
    }

    let late = comptime!(if gates { 0 } else { lifted });
    let near_late = land(&lift(input, bundle * lifted, late, units), late, units);

    let mut partial = Shared::<[f32]>::new_slice(comptime!(config.partial_len()));
    if config.lone {
        let near = if gates { near_early.as_slice() } else { near_late.as_slice() };
        sweep(
            quads,
            words,
            tile,
            &mut held,
            &tables,
            near,
            &filled::<usize>(0usize, 1usize),
            &mut partial,
            config,
        );
    } else if count > 0 {
        let mut sources = Array::<usize>::new(comptime!(lane_rows(config.isa, config.rows)));
        #[unroll]
        for x in 0..comptime!(lane_rows(config.isa, config.rows)) {
            let row = lane_row(x, count, isa);
            sources[x] = pair_at(order, first + row, sorted) / comptime!(if gates { config.ways } else { 1 });
        }
        sweep(quads, words, tile, &mut held, &tables, input, &sources, &mut partial, config);
    }
    sync_cube();

    // Each unit finishes a pair of features.
    let per_row = comptime!(config.teams * tiles * 8);
    for item in range_stepped(unit, count * per_row, comptime!(32 * config.teams * warps)) {
        let (row, own) = (item / per_row, item % per_row / 8);
        let pair = pair_at(order, first + row, sorted);
        let mut factor = 1.0f32.runtime();
        if comptime!(routing.is_some()) {
            factor = f32::reinterpret(found[1]);
        } else if gates {
            factor = f32::reinterpret(routes[pair / config.ways * record::WORDS + record::FACTOR]);
        }
        let feature = group_tile * TILE + item % per_row * 2;
        let totals = totals(&partial, bias, own, row, feature, factor, config);
        let features = comptime!(config.expert_tiles() * TILE);
        let at = pair * features + feature % features;
        if gates {
            let activation = comptime!(config.activation.unwrap());
            let (x, y) =
                (gated(totals[0], totals[2], activation, isa), gated(totals[1], totals[3], activation, isa));
            out[pair_slot(at / 2)] = pack(x, y, isa);
        } else {
            out[at / 2] = pack(totals[0], totals[1], isa);
        }
    }
}

/// Starts loading a warp's weights.
#[cube]
pub fn fetch_first(
    quads: &[Quad],
    words: &[u32],
    tile: usize,
    held: &mut Array<u32>,
    #[comptime] config: Expert,
) {
    let Tiling { warps, depth, .. } = comptime!(config.tiling);
    #[unroll]
    for stage in 0..depth {
        fetch_stage(quads, words, tile, UNIT_POS as usize / 32 % warps + stage * warps, held, stage, config);
    }
}

/// Multiplies a warp's chunks by the rows `sources` of the input, and leaves its sums in `partial`.
#[cube]
pub fn sweep(
    quads: &[Quad],
    words: &[u32],
    tile: usize,
    held: &mut Array<u32>,
    tables: &Shared<[f32]>,
    input: &[Quad],
    sources: &Array<usize>,
    partial: &mut Shared<[f32]>,
    #[comptime] config: Expert,
) {
    let (Tiling { warps, depth, .. }, chunks) = comptime!((config.tiling, config.sections.chunks()));
    let mut sums = filled::<f32>(0.0f32, comptime!(config.slabs() * tile_sums(config.isa, config.rows)));
    let rounds = comptime!(chunks.div_ceil(warps * depth));
    #[unroll(rounds == 1)]
    for round in 0..rounds {
        #[unroll]
        for stage in 0..depth {
            let chunk = UNIT_POS as usize / 32 % warps + (round * depth + stage) * warps;
            if comptime!(chunks % (warps * depth) == 0).runtime() || chunk < chunks {
                multiply(&*held, tables, input, sources, chunk, &mut sums, comptime!(config.records(stage)));
            }
            if comptime!(rounds > 1) {
                fetch_stage(quads, words, tile, chunk + depth * warps, held, stage, config);
            }
        }
    }
    #[unroll]
    for slab in 0..comptime!(config.slabs()) {
        let (each, section) =
            comptime!((tile_sums(config.isa, config.rows), config.sections.get(config.slab(slab).1)));
        settle_sums(&mut sums, comptime!(slab * each), each, section, config.isa);
    }
    share_sums(&sums, partial, comptime!(config.slabs()), config.rows, config.isa);
}

/// For each projection, the results at `feature` of all experts' and at the next. They lie in the workgroup's
/// tile number `own`.
#[cube]
pub fn totals(
    partial: &Shared<[f32]>,
    bias: &[f32],
    own: usize,
    row: usize,
    feature: usize,
    factor: f32,
    #[comptime] config: Expert,
) -> Array<f32> {
    let (Tiling { warps, tiles, .. }, slabs, pitch) =
        comptime!((config.tiling, config.slabs(), pitch(config.isa)));
    let per_tile = comptime!(config.rows * pitch);
    let from =
        (own / tiles * comptime!(warps * slabs) + own % tiles) * per_tile + row * pitch + feature % TILE;
    let mut out = Array::<f32>::new(comptime!(2 * config.sets()));
    #[unroll]
    for index in 0..comptime!(2 * config.sets()) {
        let first = from + comptime!(index / 2 * tiles * per_tile + index % 2);
        let mut addend = 0.0f32.runtime();
        if config.bias {
            addend = bias[feature + comptime!(index / 2 * config.sections.tiles() * TILE / 2 + index % 2)];
        }
        out[index] = fma(over_warps(partial, first, warps, comptime!(slabs * per_tile)), factor, addend);
    }
    out
}

#[cube]
fn fetch_stage(
    quads: &[Quad],
    words: &[u32],
    tile: usize,
    chunk: usize,
    held: &mut Array<u32>,
    #[comptime] stage: usize,
    #[comptime] config: Expert,
) {
    if chunk < comptime!(config.sections.chunks()) {
        #[unroll]
        for slab in 0..comptime!(config.slabs()) {
            let (offset, index) = comptime!(config.slab(slab));
            let at = comptime!((stage * config.slabs() + slab) * config.sections.held());
            let section = comptime!(config.sections.get(index));
            fetch(quads, words, tile + offset, chunk, UNIT_POS as usize % 32, held, at, section, config.isa);
        }
    }
}

/// The activation of a gate, times its other factor.
#[cube]
pub fn gated(x: f32, up: f32, #[comptime] activation: Activation, #[comptime] isa: Isa) -> f32 {
    if comptime!(activation == Activation::Clamped) {
        let limit = comptime!(Activation::LIMIT);
        let x = select(x > limit, limit.runtime(), x);
        x * sigmoid(x * comptime!(Activation::SLOPE), isa) * (limited(up, limit) + 1.0f32)
    } else {
        activate(x, activation, isa) * up
    }
}

/// [`gated`] for a run of each, in bf16.
#[cube]
pub fn gated_run(gates: Quad, ups: Quad, #[comptime] activation: Activation, #[comptime] isa: Isa) -> Quad {
    let mut values = unpack_run(gates);
    let ups = unpack_run(ups);
    #[unroll]
    for element in 0..8usize {
        values[element] = gated(values[element], ups[element], activation, isa);
    }
    pack_run(&values, 0usize, isa)
}
