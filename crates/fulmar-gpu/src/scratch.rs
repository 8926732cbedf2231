//! The buffers that a step's activations pass through, and how many rows they hold.

use crate::{
    attend::Attention,
    context::Arena,
    kernels::{
        CHUNK, TILE,
        join::Effect,
        project::Output,
        route::record,
        sample::{CELL, SLICE},
    },
    launch::{Buffer, Products, Result, Target},
    layers::{Input, Layer, Outline, Projection},
    matrices::Stack,
    products::Engine,
    section::Sections,
};
use fulmar_core::{Phase, TENTATIVE};

pub const DECODE_ROWS: usize = 64;

/// The most bytes of weights that are dequantised for one cuBLAS product.
const DEQUANTISED: usize = 104 << 20;

/// Each buffer, or its size in bytes.
pub struct Scratch<B = Buffer> {
    pub prefill_rows: usize,
    /// The residual stream, in `f32`.
    pub stream: B,
    /// The stream, staged.
    pub normed: B,
    /// The stream's sums of squares by tile; in prefill, each staged row's scale.
    pub squares: B,
    /// Projected heads; from cuBLAS also the gate and up projections; and last, adjusted logits.
    pub wide: B,
    /// The staged input of a residual projection.
    pub branch: B,
    /// A held branch, and the layer inputs, in `f32`.
    pub held: B,
    pub inputs: B,
    /// The stream, staged for a router and for its experts before a dense branch.
    pub asides: [B; 2],
    /// A drafter's features, staged, and what its selector needs.
    pub features: B,
    pub shortlists: B,
    /// A router's scores, and what [`route`](crate::kernels::route) makes of them.
    pub scores: B,
    pub routes: B,
    pub order: B,
    pub bundles: B,
    /// A delta net's prepared rows.
    pub prepared: B,
    /// What each expert gives a row, or a delta net's heads before their norm.
    pub results: B,
    pub partials: B,
    /// Weights as bf16 for cuBLAS, or inputs in the form that another engine wants.
    pub converted: B,
    pub logits: B,
    pub cells: B,
    /// Must start as zeros: workgroups of attention that have finished.
    pub arrivals: B,
    /// The tokens that the last step chose.
    pub picked: B,
    /// Fills the place of buffers that a variant of a kernel does not use.
    pub unused: B,
}

/// Tiles that are dequantised at a time.
pub fn slab_tiles(sections: Sections) -> usize {
    let slabs = (sections.tiles() * TILE * sections.chunks() * CHUNK * 2).div_ceil(DEQUANTISED);
    sections.tiles().div_ceil(slabs).next_multiple_of(CHUNK / TILE)
}

/// What only some models need for each row: the most experts that it goes to, and bytes.
#[derive(Default)]
struct Extra {
    ways: usize,
    held: usize,
    aside: usize,
    inputs: usize,
    features: usize,
    scores: usize,
    hidden: usize,
    prepared: usize,
    results: usize,
}

impl Extra {
    fn new(outline: &Outline) -> Self {
        let (mut extra, width) = (Self::default(), outline.padded_width());
        let raise = |most: &mut usize, value: usize| *most = value.max(*most);
        for layer in &outline.layers {
            match layer {
                Layer::Join { kernel, .. } if kernel.effect == Effect::Hold => extra.held = 4 * width,
                Layer::Join { kernel, .. } if kernel.asides => extra.aside = 2 * width,
                Layer::LookUp { width, .. } => extra.inputs = 4 * width.next_multiple_of(CHUNK),
                Layer::Carry { kernel, .. } => extra.features = 2 * kernel.features[1],
                Layer::Blend { kernel, .. } => raise(&mut extra.scores, 4 * kernel.stride),
                Layer::Experts(mixture) => {
                    raise(&mut extra.ways, mixture.ways);
                    raise(&mut extra.scores, 4 * mixture.route.stride);
                    raise(
                        &mut extra.hidden,
                        2 * mixture.ways * mixture.products[1].0.sections.chunks() * CHUNK,
                    );
                    raise(&mut extra.results, 2 * mixture.ways * width);
                }
                Layer::Recur { delta, .. } => {
                    raise(&mut extra.prepared, 4 * delta.prepared_len());
                    raise(&mut extra.results, 4 * delta.values());
                }
                _ => {}
            }
        }
        extra
    }
}

impl Scratch<usize> {
    pub fn new(outline: &Outline, context: usize, target: &Target) -> Self {
        let matrices = || outline.projections().map(|projection| projection.weights.sections);
        let width = outline.padded_width();
        let extra = Extra::new(outline);
        let routed = outline.layers.iter().filter_map(|layer| match layer {
            Layer::Experts(mixture) => Some(Engine::new(target, mixture.products[0].0.sections, true)),
            _ => None,
        });
        let mut engines = matrices().map(|sections| Engine::new(target, sections, false)).chain(routed);
        let converts =
            engines.any(|engine| matches!(engine, Some(Engine::Cooperative(_) | Engine::Warpgroup)));
        let is_written = |own: &&Projection<Stack, _>| {
            let engine = Engine::new(target, own.weights.sections, false);
            !matches!(own.output, Output::Gated(_)) || matches!(engine, Some(Engine::Cublas { .. }))
        };
        let written = outline.projections().filter(is_written);
        let wide = written.map(|own| 2 * own.weights.sections.tiles() * TILE).max().unwrap_or(0);
        let of_branch = outline.projections().filter(|projection| projection.input == Input::Branch);
        let branch =
            of_branch.map(|own| 2 * own.weights.sections.chunks() * CHUNK).fold(extra.hidden, usize::max);
        let converted = if converts { branch.max(2 * width).max(extra.features) } else { 0 };

        // Longer chunks are faster, but should stay small beside the weights. Where the system may stop
        // a long submission, or other programs need the GPU to draw, they are shorter still.
        let budget = (outline.bytes() / 25).max(96 << 20).min(target.buffer_bytes) as usize;
        let longest = if target.products == Products::Cublas {
            4096
        } else if target.processors > 32 {
            2048
        } else {
            512
        };
        let fits = (budget
            / (6 * width
                + wide
                + branch
                + converted
                + extra.held
                + 2 * extra.aside
                + extra.inputs
                + extra.features
                + extra.prepared
                + extra.results))
            .min(longest)
            .max(CHUNK);
        // Several short prompts may share a step.
        let rows = (1 << fits.ilog2()).min((8 * context).next_power_of_two().max(CHUNK));

        let partials = outline
            .attends()
            .map(|shape| Attention::new(target, shape, Phase::Decode).partial_bytes())
            .max()
            .unwrap_or(0);
        let heads = outline.attends().map(|shape| shape.query).max().unwrap_or(0);
        let slabs = matrices().filter(|&sections| {
            Engine::new(target, sections, false) == Some(Engine::Cublas { plain: false })
        });
        let logits = 4 * DECODE_ROWS * outline.vocabulary.next_multiple_of(SLICE);
        Self {
            prefill_rows: rows,
            stream: 4 * rows * width,
            normed: 2 * rows * width,
            squares: 4 * rows * extra.ways.max(width / TILE),
            wide: (rows * wide).max(logits),
            branch: rows * branch,
            held: rows * extra.held,
            asides: [rows * extra.aside; 2],
            inputs: rows * extra.inputs,
            features: rows * extra.features,
            shortlists: outline.selector().map_or(0, |(_, kernel)| 4 * DECODE_ROWS * kernel.row_words()),
            scores: rows * extra.scores,
            routes: 4 * rows * record::WORDS * extra.ways.min(1),
            order: 4 * rows * extra.ways,
            bundles: 16 * rows * extra.ways,
            prepared: rows.max(DECODE_ROWS * (1 + TENTATIVE)) * extra.prepared,
            results: rows * extra.results,
            partials: DECODE_ROWS * partials,
            converted: slabs
                .map(|sections| slab_tiles(sections) * TILE * sections.chunks() * CHUNK * 2)
                .fold(rows * converted, usize::max),
            logits,
            cells: 4 * logits / CELL,
            arrivals: 4 * DECODE_ROWS * heads,
            picked: 4 * DECODE_ROWS,
            unused: 0,
        }
    }

    pub fn bytes(&self) -> u64 {
        let dense = self.stream + self.normed + self.squares + self.wide + self.branch + self.converted;
        let experts = self.scores + self.routes + self.order + self.bundles + self.results;
        let others =
            self.held + 2 * self.asides[0] + self.inputs + self.prepared + self.partials + self.arrivals;
        (dense + experts + others + self.features + self.shortlists + self.logits + self.cells) as u64
    }

    pub fn allocate(&self, arena: &mut Arena) -> Result<Scratch> {
        Ok(Scratch {
            prefill_rows: self.prefill_rows,
            stream: arena.scratch(self.stream)?,
            normed: arena.scratch(self.normed)?,
            squares: arena.scratch(self.squares)?,
            wide: arena.scratch(self.wide)?,
            branch: arena.scratch(self.branch)?,
            held: arena.scratch(self.held)?,
            asides: [arena.scratch(self.asides[0])?, arena.scratch(self.asides[1])?],
            inputs: arena.scratch(self.inputs)?,
            features: arena.scratch(self.features)?,
            shortlists: arena.scratch(self.shortlists)?,
            scores: arena.scratch(self.scores)?,
            routes: arena.scratch(self.routes)?,
            order: arena.scratch(self.order)?,
            bundles: arena.scratch(self.bundles)?,
            prepared: arena.scratch(self.prepared)?,
            results: arena.scratch(self.results)?,
            partials: arena.scratch(self.partials)?,
            converted: arena.scratch(self.converted)?,
            logits: arena.scratch(self.logits)?,
            cells: arena.scratch(self.cells)?,
            arrivals: arena.zeroed(self.arrivals)?,
            picked: arena.zeroed(self.picked)?,
            unused: arena.scratch(self.unused)?,
        })
    }
}
