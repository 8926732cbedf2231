//! Decoding with row-major floats: dot products along the rows.
//!
//! A few features are read side by side. Where memory serves one [stream](Simd::FLOAT_STREAMS) best, they
//! are neighbours, and the matrix is fetched in order, one band of features ahead. Elsewhere they are as
//! far apart as the patch allows, so that each stream is long.

use super::{Patch, floats::Kernel};
use crate::{
    input::{DEPTH, Input},
    simd::{LANES, LINE, Simd, prefetch},
};
use std::ops::Range;

/// Features that are read side by side.
const FEATURES: usize = 4;
/// Blocks of the input in a *segment*. Each segment's products are summed apart, so that 16 rows of one
/// can stay in the first-level cache while a whole patch's features pass.
const SEGMENT: usize = 3;
/// An input of up to this many bytes stays in that cache whole, so features can go by in order.
const SMALL_INPUT: usize = 16 << 10;
/// Bytes by which fetching leads reading, in each stream.
const AHEAD: usize = 2048;

/// One sweep along a segment of a few features and rows.
struct Pass {
    /// Counted from the patch's first.
    row: usize,
    /// The first feature, and the distance to the next.
    feature: usize,
    gap: usize,
    chunks: Range<usize>,
    /// The next byte to fetch, and how many to fetch for each product of two vectors. With a gap, each
    /// stream is fetched as fast as it is read instead.
    ahead: *const u8,
    pace: f32,
}

impl<S: Simd, const ELEMENT: u8> Kernel<'_, S, ELEMENT> {
    /// Chunks in a segment. Widened bf16 is as quick to read as paired, so it too needs that many bytes to
    /// repay the summing.
    const SEGMENT: usize = SEGMENT * Self::BLOCK * if S::ROOMY && Self::WIDENS_BF16 { 2 } else { 1 };

    pub fn dot_products(self, input: &Input, mut patch: Patch) {
        let (rows, chunks) = (patch.rows.len(), self.matrix.cols.div_ceil(Self::CHUNK_COLUMNS));
        let end = self.matrix.rows.min(patch.feature + patch.width);
        let small = rows * chunks * LINE <= SMALL_INPUT;
        let band = if small { FEATURES } else { patch.width };
        let (gap, step, end, pace) = if small && S::FLOAT_STREAMS > 1 {
            let gap = patch.width / S::FLOAT_STREAMS;
            (gap, 1, end.min(patch.feature + gap), 0.0)
        } else {
            (1, band, end, Self::CHUNK_BYTES as f32 / rows as f32)
        };
        let pairs = gap > 1 && S::FLOAT_STREAMS == 2;
        patch.out[..rows * patch.width].fill(0.0);
        for first in (patch.feature..end).step_by(step) {
            let mut ahead = self.bytes.as_ptr().wrapping_add((first + band) * self.stride + AHEAD);
            if small {
                // Features read in each step. The same share of the next patch is touched.
                let count = if pairs { 2 } else { FEATURES };
                self.touch_pages(patch.feature + patch.width + (first - patch.feature) / step * count, count);
            }
            for start in (0..chunks).step_by(Self::SEGMENT) {
                let chunks = start..chunks.min(start + Self::SEGMENT);
                if gap > 1 {
                    // At its end, a stream goes on in the next patch.
                    let at = (first - patch.feature) * self.stride + start * Self::CHUNK_BYTES + AHEAD;
                    let skipped = if at < gap * self.stride { 0 } else { patch.width - gap };
                    ahead = self.bytes.as_ptr().wrapping_add((patch.feature + skipped) * self.stride + at);
                }
                for feature in (first..end.min(first + band)).step_by(FEATURES) {
                    let mut pass = Pass { row: 0, feature, gap, chunks: chunks.clone(), ahead, pace };
                    while pass.row < rows {
                        match rows - pass.row {
                            1 if pairs => self.dots::<1, 2, 1>(input, &mut pass, &mut patch),
                            2 if pairs => self.dots::<2, 2, 1>(input, &mut pass, &mut patch),
                            _ if pairs => self.dots::<3, 2, 1>(input, &mut pass, &mut patch),
                            1 => self.dots::<1, FEATURES, 1>(input, &mut pass, &mut patch),
                            2 if S::ROOMY => self.dots::<2, FEATURES, 1>(input, &mut pass, &mut patch),
                            3 if S::ROOMY => self.dots::<3, FEATURES, 1>(input, &mut pass, &mut patch),
                            _ if S::ROOMY => self.dots::<4, FEATURES, 1>(input, &mut pass, &mut patch),
                            _ => self.dots::<2, 2, 2>(input, &mut pass, &mut patch),
                        }
                    }
                    ahead = pass.ahead;
                }
            }
        }
    }

    /// Fetches a line from each page of some features. A mapped file has small pages, whose addresses
    /// take longer to translate than ordinary fetching leads by.
    fn touch_pages(self, feature: usize, count: usize) {
        const PAGE: usize = 4096;
        let start = (feature * self.stride).next_multiple_of(PAGE);
        for at in (start..(feature + count) * self.stride).step_by(PAGE) {
            prefetch(self.bytes.as_ptr().wrapping_add(at));
        }
    }

    /// Adds the products of the pass's next `R` rows to the patch, in `PARTS` sweeps of `F` features.
    #[inline(always)]
    fn dots<const R: usize, const F: usize, const PARTS: usize>(
        self,
        input: &Input,
        pass: &mut Pass,
        patch: &mut Patch,
    ) {
        let (s, row, mut ahead) = (self.s, pass.row, pass.ahead);
        let (Range { start, end }, pace) = (pass.chunks.clone(), (pass.pace * (F * R) as f32 + 0.5) as usize);
        let whole = self.matrix.cols / Self::CHUNK_COLUMNS;
        let (first, gap) = (pass.feature, if S::FLOAT_STREAMS > 1 { pass.gap } else { 1 });
        let inputs =
            input.words[(start / Self::BLOCK * input.rows + patch.rows.start + row) * DEPTH..].as_ptr();
        let next_block = (input.rows - 1) * DEPTH;
        pass.row += R;
        pass.ahead = ahead.wrapping_add(pace * (end - start) * PARTS);
        s.enter(
            #[inline(always)]
            move || {
                for part in 0..PARTS {
                    let feature = first + part * F * gap;
                    let (mut sums, mut inputs, mut left) = ([[s.zero(); F]; R], inputs, Self::BLOCK);
                    for chunk in start..end.min(whole) {
                        for line in 0..(F * Self::CHUNK_BYTES).div_ceil(LINE) {
                            if line * LINE < pace {
                                prefetch(ahead.wrapping_add(line * LINE));
                            }
                        }
                        ahead = ahead.wrapping_add(pace);
                        for f in 0..if gap > 1 { F } else { 0 } {
                            let stream = (part * F + f) * gap * self.stride;
                            prefetch(ahead.wrapping_add(stream + (chunk - start) * Self::CHUNK_BYTES));
                        }
                        // SAFETY: the chunk is whole, and the input has as many columns as the matrix.
                        unsafe { self.add_chunk::<R, F, true>(&mut sums, inputs, (feature, gap), chunk) };
                        (inputs, left) = (inputs.wrapping_add(LANES), left - 1);
                        if left == 0 {
                            (inputs, left) = (inputs.wrapping_add(next_block), Self::BLOCK);
                        }
                    }
                    if whole < end {
                        // SAFETY: the input's last block is padded.
                        unsafe { self.add_chunk::<R, F, false>(&mut sums, inputs, (feature, gap), whole) };
                    }
                    for r in 0..R {
                        let totals = s.sum_each([sums[r][0], sums[r][1], sums[r][F - 2], sums[r][F - 1]]);
                        let out = &mut patch.out[(row + r) * patch.width + feature - patch.feature..];
                        for f in 0..F {
                            out[f * gap] += totals[f];
                        }
                    }
                }
            },
        );
    }

    /// # Safety
    /// As for [`Self::chunk`], and `inputs` points at that chunk of the first of `R` rows.
    #[inline(always)]
    unsafe fn add_chunk<const R: usize, const F: usize, const WHOLE: bool>(
        self,
        sums: &mut [[S::Vector; F]; R],
        inputs: *const f32,
        (feature, gap): (usize, usize),
        chunk: usize,
    ) {
        for f in 0..F {
            // SAFETY: the caller's promise.
            unsafe {
                let weights = self.chunk::<WHOLE>(feature + f * gap, chunk);
                for r in 0..R {
                    let input = self.s.read(inputs.add(r * DEPTH));
                    sums[r][f] = self.s.accumulate(Self::PAIRED, sums[r][f], weights, input);
                }
            }
        }
    }
}
