//! Chooses and launches prefill's large matrix products.

use crate::{
    context::{Work, launch},
    kernels::{
        CHUNK, TILE, UNITS,
        bulk::{Dequantise, Gate},
        gemm::{Cooperative, Gemm, Rescale},
        task::{Kind, Task},
        warpgroup::{Regroup, Warpgroup},
    },
    launch::{self, Buffer, Command, ProductShape, Products, Target},
    matrices::Packed,
    scratch::{Scratch, slab_tiles},
    section::Sections,
};
use fulmar_core::{Activation, Float, Layout};

/// What multiplies a matrix in prefill. It does not depend on the count of rows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Engine {
    /// `plain` if it can read the weights where they are.
    Cublas {
        plain: bool,
    },
    Cooperative(Cooperative),
    Warpgroup,
}

impl Engine {
    /// None if the decoding kernels must do.
    pub fn new(target: &Target, sections: Sections, routed: bool) -> Option<Self> {
        let plain = sections.len() == 1 && sections.get(0).layout == Layout::Float(Float::Bf16);
        let quantised = sections.iter().any(|section| section.quant().is_some()) && sections.held() <= 32;
        match target.products {
            Products::Cublas if target.hopper && (quantised || plain && routed) => Some(Self::Warpgroup),
            Products::Cublas if !routed => Some(Self::Cublas { plain }),
            Products::Cooperative(matrix) => Some(Self::Cooperative(matrix)),
            _ => None,
        }
    }

    /// The most pairs in a bundle, when each expert has `mean` on average.
    pub fn bundle(self, mean: usize) -> usize {
        match mean {
            ..=10 if self == Self::Warpgroup => 16,
            80.. if self == Self::Warpgroup => 128,
            _ => 64,
        }
    }
}

pub struct Product<'a> {
    pub engine: Engine,
    pub weights: &'a Packed,
    /// In the type that the engine wants.
    pub bias: Option<&'a Buffer>,
    pub kind: Kind,
    /// With this, the matrix is gates and then up projections, and their product is staged.
    pub activation: Option<Activation>,
    /// Staged, and its rows.
    pub input: (&'a Buffer, usize),
    pub out: &'a Buffer,
    /// Whether the input is in regrouped order, and a gate's product should be. Only for [`Engine::Warpgroup`].
    pub regrouped: [bool; 2],
}

impl Product<'_> {
    pub fn work(&self, target: &Target, scratch: &Scratch, work: &mut Vec<Work>) {
        let Self {
            weights: Packed { sections, buffer, ranges },
            kind,
            activation,
            input: (input, count),
            out,
            ..
        } = *self;
        let Scratch { wide, converted, squares, order, bundles, unused, .. } = scratch;
        let task = Task { isa: target.isa, sections: *sections, kind, activation, bias: self.bias.is_some() };
        let bias = self.bias.unwrap_or(unused);
        match (self.engine, activation) {
            (Engine::Warpgroup, _) => {
                let (kernel, mut input) =
                    (Warpgroup { regroups: self.regrouped[1], ..warpgroup(target, task, count) }, input);
                if !self.regrouped[0] {
                    let grid = [(count * sections.chunks() * CHUNK / 8).div_ceil(Regroup::QUADS), 1, 1];
                    work.push(launch(Regroup { isa: target.isa }, grid, &[input, converted]));
                    input = converted;
                }
                let buffers = [buffer, buffer, bias, order, bundles, input, out, out];
                work.push(launch(kernel, kernel.grid(count), &buffers));
            }
            (Engine::Cooperative(matrix), _) => {
                let (rescale, kernel) =
                    (Rescale { runs: sections.chunks() * CHUNK / 8 }, gemm(target, task, matrix, count));
                let buffers = [buffer, buffer, ranges, bias, order, bundles, converted, squares, out];
                work.push(launch(rescale, [count, 1, 1], &[input, converted, squares]));
                work.push(launch(kernel, task.grid(count, kernel.rows, Gemm::TILES), &buffers));
            }
            (Engine::Cublas { plain }, None) => self.with_cublas(target, plain, scratch, out, work),
            (Engine::Cublas { plain }, Some(activation)) => {
                self.with_cublas(target, plain, scratch, wide, work);
                let kernel = Gate { isa: target.isa, activation, runs: 2 * task.tiles() };
                work.push(launch(kernel, [kernel.runs.div_ceil(UNITS), count, 1], &[wide, out]));
            }
        }
    }

    fn with_cublas(
        &self,
        target: &Target,
        plain: bool,
        scratch: &Scratch,
        out: &Buffer,
        work: &mut Vec<Work>,
    ) {
        let (Packed { sections, buffer, .. }, residual) = (self.weights, self.kind == Kind::Residual);
        let (slab, weights) =
            if plain { (sections.tiles(), buffer) } else { (slab_tiles(*sections), &scratch.converted) };
        for first_tile in (0..sections.tiles()).step_by(slab) {
            let tiles = slab.min(sections.tiles() - first_tile);
            if !plain {
                let kernel = Dequantise { isa: target.isa, sections: *sections, first_tile };
                let grid = [(32 * sections.chunks()).div_ceil(UNITS), tiles, 1];
                work.push(launch(kernel, grid, &[buffer, buffer, weights]));
            }
            let (columns, stride) = (sections.chunks() * CHUNK, sections.tiles() * TILE);
            let offset = first_tile * TILE * if residual { 4 } else { 2 };
            work.push(Command::Cublas(launch::Product {
                shape: ProductShape { features: tiles * TILE, columns, stride, residual, tuned_rows: 2048 },
                rows: self.input.1,
                input: self.input.0.clone(),
                weights: (weights.clone(), 0),
                bias: self.bias.map(|bias| (bias.clone(), offset)),
                output: (out.clone(), offset),
            }));
        }
    }
}

fn gemm(target: &Target, task: Task, matrix: Cooperative, count: usize) -> Gemm {
    let with_rows = |rows| Gemm { task, matrix, rows };
    // Tall workgroups decode each weight for more rows, if there are enough of them to fill the device.
    let (tall, groups) = (with_rows(256), task.grid(count, 256, Gemm::TILES).iter().product::<usize>());
    let fits = matrix.is_roomy() && matrix.shared_bytes(256) <= target.shared_bytes;
    match task.sort() {
        Some(sort) => with_rows(sort.rows),
        None if fits && count > 128 && 2 * groups > target.processors => tall,
        None => with_rows(if count <= 64 { 64 } else { 128 }),
    }
}

fn warpgroup(target: &Target, task: Task, count: usize) -> Warpgroup {
    let shaped = |[rows, teams]: [usize; 2]| {
        // A team that has a multiprocessor to itself must hide the latency of memory alone.
        let most = if teams == 1 { (64 / task.sections.held()).clamp(1, 4) } else { 1 };
        let depth = (1..=most).rfind(|&depth| task.sections.chunks().is_multiple_of(depth)).unwrap_or(1);
        Warpgroup { regroups: false, task, rows, teams, depth, stages: if rows < 64 { 8 } else { 4 } }
    };
    if let Some(sort) = task.sort() {
        return shaped([sort.rows, if sort.rows == 16 { 2 } else { 4 }]);
    }
    // Cycles for a chunk on the busiest multiprocessor, which unpacks or multiplies, and copies input.
    let cost = |kernel: &Warpgroup| {
        let groups = kernel.grid(count).iter().product::<usize>().div_ceil(target.processors);
        groups * (kernel.teams * (4 * kernel.rows).max(250) + 4 * kernel.rows)
    };
    [[16, 1], [64, 1], [128, 2], [128, 4]].into_iter().map(shaped).min_by_key(cost).expect("there are some")
}
