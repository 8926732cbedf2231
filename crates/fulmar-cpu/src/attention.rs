//! Flash attention: a block of queries sweeps the keys a page at a time, keeping a running softmax.
//!
//! Pages lie at fixed positions and a page that a query cannot see changes nothing for it, so a result
//! does not depend on which other queries share the block.

pub mod dense;
pub mod paged;

use crate::{
    cache::{F16, Format, Fp8, HeadPage, MAX_SIZE, Q8},
    input::pack_pairs,
    simd::{LANES, Simd},
    tile::{self, Product, Start, Word},
};
use fulmar_core::PAGE;
use std::ops::Range;

/// Queries in a block. With their scores and a page they fit in the first-level cache.
pub const BLOCK: usize = 48;

/// Changes the scores of the numbered query for the page that starts at the numbered key.
pub type Bias<'a> = &'a dyn Fn(usize, usize, &mut [f32]);

/// Up to [`BLOCK`] queries that read one head's keys and values.
pub struct Flash<'a> {
    pub layout: HeadPage,
    pub scale: f32,
    pub cap: Option<f32>,
    /// Each query, and the keys that it sees.
    pub queries: &'a [(&'a [f32], Range<usize>)],
    /// The head's part of the numbered page of the sequence.
    pub page: &'a dyn Fn(usize) -> &'a [f32],
    pub bias: Option<Bias<'a>>,
}

/// Floats in one query's *partial* result over some keys: `Σ e^(score - largest) * value`, then a vector
/// whose lanes add up to `Σ e^(score - largest)`, then `largest`, which is never below `f32::MIN`.
pub const fn partial_len(size: usize) -> usize {
    size + 2 * LANES
}

/// Floats of scratch that [`Flash::run`] needs.
pub const fn scratch_len(size: usize) -> usize {
    BLOCK * (size + 2 * PAGE)
}

impl Flash<'_> {
    /// Writes a partial result for each query.
    pub fn run<S: Simd>(&self, s: S, partials: &mut [f32], scratch: &mut [f32]) {
        match self.layout.format {
            Format::F16 => self.sweep::<S, F16>(s, partials, scratch),
            Format::Bf16 => self.sweep::<S, tile::Bf16>(s, partials, scratch),
            Format::Q8 => self.sweep::<S, Q8>(s, partials, scratch),
            Format::Fp8 => self.sweep::<S, Fp8>(s, partials, scratch),
        }
    }

    fn sweep<S: Simd, W: Word>(&self, s: S, partials: &mut [f32], scratch: &mut [f32]) {
        let (size, rows, operand) = (self.layout.size, self.queries.len(), self.layout.operand_words());
        let (queries, scratch) = scratch.split_at_mut(BLOCK * size);
        let (scores, weights) = scratch.split_at_mut(BLOCK * PAGE);
        self.begin::<S, W>(s, queries, partials);
        let visible = || self.queries.iter().map(|query| &query.1).filter(|keys| !keys.is_empty());
        let (Some(start), Some(end)) =
            (visible().map(|keys| keys.start).min(), visible().map(|keys| keys.end).max())
        else {
            return;
        };
        let mut shrink = [1.0; BLOCK];
        for index in start / PAGE..end.div_ceil(PAGE) {
            let (page, first) = ((self.page)(index), index * PAGE);
            let next = if first + PAGE < end { (self.page)(index + 1) } else { &[] };
            let (next_keys, next_values) = bytemuck::cast_slice(next).split_at(2 * next.len());
            Product {
                rows,
                inputs: queries,
                input_stride: size,
                fetch_inputs: false,
                operand: page,
                steps: size / W::VALUES,
                columns: PAGE,
                fetch: next_keys,
                start: Start::Zero,
                out: scores,
                out_stride: PAGE,
            }
            .run::<S, W>(s);
            let scales = page[2 * operand..].split_at_checked(PAGE);
            self.adjust(s, first, scales.map(|scales| scales.0), scores);
            self.softmax::<S, W>(
                s,
                first,
                scales.map(|scales| scales.1),
                [scores, weights, partials, &mut shrink],
            );
            Product {
                rows,
                inputs: weights,
                input_stride: PAGE,
                fetch_inputs: false,
                operand: &page[operand..],
                steps: PAGE.min(end - first).div_ceil(W::VALUES),
                columns: size,
                fetch: next_values,
                start: Start::Scaled(&shrink),
                out: partials,
                out_stride: partial_len(size),
            }
            .run::<S, W>(s);
        }
    }

    /// Scales and encodes the queries, and empties their partial results.
    fn begin<S: Simd, W: Word>(&self, s: S, queries: &mut [f32], partials: &mut [f32]) {
        let size = self.layout.size;
        s.enter(
            #[inline(always)]
            || {
                let mut scaled = [0.0; MAX_SIZE];
                for (row, (query, _)) in self.queries.iter().enumerate() {
                    for (scaled, element) in scaled.iter_mut().zip(*query) {
                        *scaled = element * self.scale;
                    }
                    let out = &mut queries[row * size..][..size];
                    if W::paired::<S>() {
                        pack_pairs(s, &scaled[..size.next_multiple_of(2 * LANES)], out);
                    } else {
                        out.copy_from_slice(&scaled[..size]);
                    }
                    let partial = &mut partials[row * partial_len(size)..][..partial_len(size)];
                    partial.fill(0.0);
                    partial[size + LANES] = f32::MIN;
                }
            },
        );
    }

    /// The part of the page that starts at key `first` that a query sees.
    #[inline(always)]
    fn seen(keys: &Range<usize>, first: usize) -> Range<usize> {
        keys.start.saturating_sub(first).min(PAGE)..keys.end.saturating_sub(first).min(PAGE)
    }

    /// Applies the keys' scales, the cap, the bias and the mask to a page's scores.
    fn adjust<S: Simd>(&self, s: S, first: usize, key_scales: Option<&[f32]>, scores: &mut [f32]) {
        s.enter(
            #[inline(always)]
            || {
                for (row, (scores, (_, keys))) in
                    scores.as_chunks_mut::<PAGE>().0.iter_mut().zip(self.queries).enumerate()
                {
                    if let Some(scales) = key_scales {
                        for at in (0..PAGE).step_by(LANES) {
                            let scaled = s.mul(s.load(&scores[at..]), s.load(&scales[at..]));
                            s.store(&mut scores[at..], scaled);
                        }
                    }
                    if let Some(cap) = self.cap {
                        for scores in scores.chunks_exact_mut(LANES) {
                            // tanh z is twice the sigmoid of 2z, less 1.
                            let z = s.mul(s.load(scores), s.splat(2.0 / cap));
                            s.store(scores, s.sub(s.times_sigmoid(s.splat(2.0 * cap), z), s.splat(cap)));
                        }
                    }
                    if let Some(bias) = self.bias {
                        bias(row, first, scores);
                    }
                    outside(Self::seen(keys, first), f32::NEG_INFINITY, scores);
                }
            },
        );
    }

    /// Turns a page's scores into encoded weights, and sets the factor by which each query's earlier
    /// sums must shrink.
    fn softmax<S: Simd, W: Word>(
        &self,
        s: S,
        first: usize,
        value_scales: Option<&[f32]>,
        [scores, weights, partials, shrink]: [&mut [f32]; 4],
    ) {
        const VECTORS: usize = PAGE / LANES;
        let (size, rows) = (self.layout.size, self.queries.len());
        let totals = |row: usize| row * partial_len(size) + size;
        s.enter(
            #[inline(always)]
            || {
                let scores = &scores.as_chunks::<PAGE>().0[..rows];
                for (row, scores) in scores.iter().enumerate() {
                    let mut top = s.load(scores);
                    for vector in 1..VECTORS {
                        top = s.max(top, s.load(&scores[vector * LANES..]));
                    }
                    let (top, largest) = (s.largest(top), &mut partials[totals(row) + LANES]);
                    let old = *largest;
                    *largest = if top > old { top } else { old };
                    shrink[row] = old - *largest;
                }
                for shrink in shrink.chunks_exact_mut(LANES).take(rows.div_ceil(LANES)) {
                    s.store(shrink, s.exp(s.load(shrink)));
                }
                for (row, (scores, weights)) in
                    scores.iter().zip(weights.as_chunks_mut::<PAGE>().0).enumerate()
                {
                    let totals = &mut partials[totals(row)..][..=LANES];
                    let mut total = s.mul(s.load(totals), s.splat(shrink[row]));
                    let mut powers = [0.0; PAGE];
                    for vector in 0..VECTORS {
                        let at = vector * LANES;
                        let mut power = s.exp(s.sub(s.load(&scores[at..]), s.splat(totals[LANES])));
                        total = s.add(total, power);
                        if let Some(scales) = value_scales {
                            power = s.mul(power, s.load(&scales[at..]));
                        }
                        s.store(&mut powers[at..], power);
                    }
                    s.store(totals, total);
                    if W::paired::<S>() {
                        pack_pairs(s, &powers, weights)
                    } else {
                        *weights = powers
                    }
                    if value_scales.is_some() {
                        // The scale of a slot that was never written may be NaN.
                        outside(Self::seen(&self.queries[row].1, first), 0.0, weights);
                    }
                }
            },
        );
    }
}

/// Overwrites what is not in `kept`.
#[inline(always)]
fn outside(kept: Range<usize>, value: f32, page: &mut [f32; PAGE]) {
    if kept.len() < PAGE {
        for (slot, out) in (0..).zip(page) {
            *out = if slot >= kept.start as u32 && slot < kept.end as u32 { *out } else { value };
        }
    }
}

/// Merges one query's partial results, in order. With no key and no sink the result is zero.
#[inline(always)]
pub fn merge<'a, S: Simd>(
    s: S,
    partials: impl Iterator<Item = &'a [f32]> + Clone,
    sink: Option<f32>,
    out: &mut [f32],
) {
    let size = out.len();
    let largest =
        partials.clone().map(|partial| partial[size + LANES]).fold(sink.unwrap_or(f32::MIN), f32::max);
    let mut total = sink.map_or(0.0, |sink| (sink - largest).exp());
    out.fill(0.0);
    for partial in partials {
        let weight = s.exp(s.splat(partial[size + LANES] - largest));
        total += s.sum(s.mul(weight, s.load(&partial[size..])));
        for (out, values) in out.chunks_exact_mut(LANES).zip(partial.chunks_exact(LANES)) {
            s.store(out, s.mul_add(weight, s.load(values), s.load(out)));
        }
    }
    let factor = if total == 0.0 { 0.0 } else { total.recip() };
    for out in out {
        *out *= factor;
    }
}
