//! Routed experts on the host: their weights, their kernels' shapes, and their launches.

use crate::{
    context::{Work, launch},
    kernels::{
        CHUNK, Kernel, TILE, UNITS,
        combine::{Combine, Converge},
        experts::{Expert, Source},
        project::Tiling,
        route::Route,
        sort::Sort,
        task::Kind,
    },
    launch::{Buffer, Result, Target},
    layers::padded,
    matrices::{Packed, Stack},
    products::{Engine, Product},
    scratch::Scratch,
    section::Sections,
    tiling::{LIGHT, lifts},
};
use fulmar_core::{Activation, Experts, Linear, Phase, SharedExpert};

/// With no more rows than this, so few share an expert that sorting them does not pay.
const FEW_ROWS: usize = 4;

pub struct Mixture<M = Packed, V = Buffer> {
    pub route: Route,
    pub scales: V,
    /// Both count a shared expert that is stacked with the others.
    pub experts: usize,
    pub ways: usize,
    pub activation: Activation,
    /// The gates and up projections, and then the down projections, each with any biases.
    pub products: [(M, Option<V>); 2],
    /// The table for [`Combine`], unless a general join follows.
    pub ending: Option<V>,
    /// Its input was staged aside.
    pub aside: bool,
}

/// The shared expert, if it is shaped like the others and so can run as one of them.
pub fn stackable(experts: &Experts) -> Option<&SharedExpert> {
    experts.shared.as_ref().filter(|one| {
        let pairs = [(&one.gate, &experts.gate), (&one.up, &experts.up), (&one.down, &experts.down)];
        one.down.weights.cols == experts.hidden()
            && pairs.iter().all(|(one, all)| one.weights.layout == all.weights.layout)
    })
}

impl Mixture<Stack, Vec<u32>> {
    pub fn new(experts: &Experts, route: Route) -> Result<Self> {
        let shared = stackable(experts).map(|one| [one.gate.clone(), one.up.clone(), one.down.clone()]);
        let ways = route.active + usize::from(shared.is_some());
        let all: Vec<[Linear; 3]> =
            (0..experts.count()).map(|index| experts.expert(index)).chain(shared).collect();
        let stack = |projections: &[usize]| {
            let parts: Vec<_> =
                projections.iter().flat_map(|&which| all.iter().map(move |one| one[which].clone())).collect();
            let weights = Stack::new(parts.iter().map(|part| part.weights.clone()).collect(), CHUNK)?;
            Result::Ok((weights, crate::outline::biases(&parts, CHUNK)))
        };
        Ok(Self {
            route,
            scales: padded(experts.router.routing.scales.iter().flat_map(|scales| scales.iter().copied())),
            experts: all.len(),
            ways,
            activation: experts.activation,
            products: [stack(&[0, 1])?, stack(&[2])?],
            ending: None,
            aside: false,
        })
    }
}

impl Mixture {
    /// Everything after the router's projection. In `bulk`, inputs are fully normalised and nothing is staged.
    pub fn work(
        &self,
        target: &Target,
        (phase, rows, bulk): (Phase, usize, bool),
        (meta, scratch): (&Buffer, &Scratch),
        work: &mut Vec<Work>,
    ) {
        let Scratch {
            stream, normed, squares, branch, scores, routes, order, bundles, results, unused, ..
        } = scratch;
        let (&Self { experts, ways, .. }, isa, pairs) = (self, target.isa, rows * self.ways);
        let route = Route { norm: self.route.norm.filter(|_| !bulk), ..self.route };
        let [first, down] = self.products.each_ref().map(|(weights, _)| weights);
        let engines = [first, down].map(|weights| Engine::new(target, weights.sections, true));
        let engine = engines[0].filter(|_| bulk && engines[0] == engines[1]);
        let sorted = phase == Phase::Prefill || rows > FEW_ROWS;
        let size = match (engine, isa.ptx, phase) {
            (Some(engine), ..) => engine.bundle(pairs / experts),
            (_, true, Phase::Prefill) if pairs > 40 * experts => 64,
            (_, true, Phase::Prefill) => 32,
            (_, true, Phase::Decode) | (_, false, Phase::Prefill) => 8,
            (_, false, Phase::Decode) if sorted => 4,
            (_, false, Phase::Decode) => 1,
        };
        let sort = Sort { isa, experts, ways, rows: size };
        if sorted {
            work.push(launch(route, [rows, 1, 1], &[&self.scales, scores, squares, routes]));
            work.push(launch(sort, [experts, 1, 1], &[meta, routes, order, bundles]));
        }
        let padded = down.sections.tiles() / experts * TILE;
        let ending = self.ending.as_ref().map(|table| (Combine { isa, padded, ways, stages: !bulk }, table));
        let input = if self.aside { &scratch.asides[1] } else { normed };
        let stages = [
            (Some(self.activation), Source::Scores(route), (input, rows), branch),
            (None, Source::Records, (branch, pairs), results),
        ];
        for ((weights, bias), (activation, source, input, out)) in self.products.iter().zip(stages) {
            if let Some(engine) = engine {
                let (bias, kind) = (bias.as_ref(), Kind::Routed { sort, ways: pairs / input.1 });
                let regrouped = [activation.is_none(), activation.is_some()]
                    .map(|inner| inner && engine == Engine::Warpgroup);
                Product { engine, weights, bias, kind, activation, input, out, regrouped }
                    .work(target, scratch, work);
                continue;
            }
            let Packed { sections, buffer, .. } = weights;
            let (teams, tiling) = shape(target, *sections, experts, activation.is_some(), (phase, sorted));
            let kernel = Expert {
                isa,
                sections: *sections,
                activation,
                bias: bias.is_some(),
                experts,
                ways,
                source: if sorted { Source::Bundles } else { source },
                lone: !sorted && lifts(target, *sections),
                rows: size,
                teams,
                tiling,
            };
            debug_assert!(kernel.shared_bytes() <= target.shared_bytes);
            let (bias, input) = (bias.as_ref().unwrap_or(unused), input.0);
            if let Some(((combine, table), kernel)) = ending.zip(converging(target, kernel, rows)) {
                let buffers = [buffer, buffer, bias, table, routes, input, stream, normed, squares];
                return work.push(launch(Converge(kernel, combine), [padded / TILE, rows, 1], &buffers));
            }
            work.push(launch(
                kernel,
                kernel.grid(if sorted { sort.bundles(pairs) } else { pairs }),
                &[buffer, buffer, bias, &self.scales, scores, squares, routes, order, bundles, input, out],
            ));
        }
        if let Some((kernel, table)) = ending {
            let grid = [(padded / 2).div_ceil(UNITS), rows, 1];
            work.push(launch(kernel, grid, &[table, routes, results, stream, normed, squares]));
        }
    }
}

/// The down projections as they run within [`Converge`], if each of its large workgroups has a multiprocessor.
fn converging(target: &Target, down: Expert, rows: usize) -> Option<Expert> {
    let kernel = Expert { teams: down.ways, tiling: Tiling { tiles: 1, ..down.tiling }, ..down };
    let fits = kernel.lone && kernel.units() <= target.units && kernel.shared_bytes() <= target.shared_bytes;
    (down.source == Source::Records && fits && rows * down.expert_tiles() <= target.processors)
        .then_some(kernel)
}

/// The teams in a workgroup, and the shape of each. Their warps do not depend on the count of rows.
fn shape(
    target: &Target,
    sections: Sections,
    experts: usize,
    gated: bool,
    (phase, sorted): (Phase, bool),
) -> (usize, Tiling) {
    let (sets, chunks, light) = (1 + usize::from(gated), sections.chunks(), sections.held() <= LIGHT);
    if target.isa.ptx && phase == Phase::Prefill {
        // Arithmetic is the limit, so each warp takes whole rows and as many tiles as its registers hold.
        let tiles = if light { 4 / sets } else { 2 / sets };
        let teams = if (sections.tiles() / sets / experts).is_multiple_of(4 * tiles) { 4 } else { 2 };
        return (teams, Tiling { warps: 1, tiles, depth: 1 });
    }
    // Memory is the limit, so as many of the weights as possible are in flight at once.
    let warps = chunks.div_ceil(chunks.div_ceil(8).max(2));
    // For a few rows, the gates leave registers for the down projections to start early.
    let deep = target.isa.ptx && light && (sorted || !gated);
    let depth = if deep { chunks.div_ceil(warps).min(2) } else { 1 };
    let tiles = if sorted || !target.isa.ptx { 2 / sets } else { 1 };
    (1, Tiling { warps, tiles, depth })
}
