//! Prefill with row-major floats. A small panel at a time is transposed into scratch for the
//! [tile](crate::tile) product, which costs a few percent and saves repacking at load. A few rows
//! of bf16 skip the panel, and get the same sums.

use super::{
    Patch,
    floats::{BF16, Kernel},
};
use crate::{
    input::{DEPTH, Input},
    simd::{LANES, LINE, Simd, prefetch},
    tile::{self, Product, Start, Word},
};
use std::ops::Range;

/// Features in a panel.
pub const PANEL: usize = 64;
/// Transposing takes about as long as multiplying this many rows, and does that share of the fetching.
const TRANSPOSING: usize = 10;
/// Bytes by which fetching leads reading, in each feature, when there is no panel.
const AHEAD: usize = 512;

impl<S: Simd, const ELEMENT: u8> Kernel<'_, S, ELEMENT> {
    /// Words of input for each word of bf16 weights.
    const PARTS: usize = if Self::PAIRED { 1 } else { 2 };

    pub fn panel_product(self, input: &Input, patch: Patch, panel: &mut [f32]) {
        let whole = patch.feature + PANEL <= self.matrix.rows && self.stride.is_multiple_of(LINE);
        match patch.rows.len() {
            _ if ELEMENT != BF16 || !whole => self.through_panel(input, patch, panel),
            1 => self.direct::<1>(input, patch),
            2 => self.direct::<2>(input, patch),
            3 => self.direct::<3>(input, patch),
            4 => self.direct::<4>(input, patch),
            5 => self.direct::<5>(input, patch),
            6 => self.direct::<6>(input, patch),
            7 => self.direct::<7>(input, patch),
            8 => self.direct::<8>(input, patch),
            _ => self.through_panel(input, patch, panel),
        }
    }

    /// `R` rows by a whole patch of bf16. So few are bound by memory, which an even pace of
    /// fetching keeps busier than a panel's bursts do.
    fn direct<const R: usize>(self, input: &Input, patch: Patch) {
        let (s, stride) = (self.s, self.stride);
        let (weights, lead) = (&self.bytes[patch.feature * stride..][..PANEL * stride], AHEAD.min(stride));
        s.enter(
            #[inline(always)]
            move || {
                // The rows whose sums fit in registers together.
                let group = if S::ROOMY { R } else { 4 };
                for (column, band) in (0..).step_by(LANES).zip(weights.chunks_exact(LANES * stride)) {
                    let (mut sums, mut ahead) = ([s.zero(); R], band[lead..].as_ptr());
                    for chunk in 0..stride / LINE {
                        let first = chunk * Self::PARTS * LANES;
                        let row = first / DEPTH * input.rows + patch.rows.start;
                        let inputs = &input.words[row * DEPTH + first % DEPTH..];
                        let (inputs, mut rows) =
                            (&inputs[..(R - 1) * DEPTH + Self::PARTS * LANES], [s.zero(); LANES]);
                        if chunk * LINE + lead == stride {
                            ahead = band.as_ptr_range().end;
                        }
                        for f in 0..LANES {
                            prefetch(ahead.wrapping_add(f * stride));
                            // SAFETY: the band has 16 features, each with this whole chunk.
                            rows[f] = unsafe { s.read(band.as_ptr().add(f * stride + chunk * LINE)) };
                        }
                        ahead = ahead.wrapping_add(LINE);
                        let words = s.transpose(rows);
                        let (low, high) = sums.split_at_mut(group.min(R));
                        Self::add_words(s, low, &words, inputs);
                        if R > group {
                            Self::add_words(s, high, &words, &inputs[group * DEPTH..]);
                        }
                    }
                    for r in 0..R {
                        s.store(&mut patch.out[r * patch.width + column..], sums[r]);
                    }
                }
            },
        );
    }

    /// Adds each row's products with a transposed line of bf16, in the order that a panel would.
    #[inline(always)]
    fn add_words(s: S, sums: &mut [S::Vector], words: &[S::Vector; LANES], inputs: &[f32]) {
        for word in 0..LANES {
            for part in 0..Self::PARTS {
                let weights =
                    if Self::PAIRED { words[word] } else { tile::Bf16::widen(s, words[word], part) };
                for r in 0..sums.len() {
                    let input = s.splat(inputs[r * DEPTH + word * Self::PARTS + part]);
                    sums[r] = s.accumulate(Self::PAIRED, sums[r], weights, input);
                }
            }
        }
    }

    fn through_panel(self, input: &Input, patch: Patch, panel: &mut [f32]) {
        let chunks = self.matrix.cols.div_ceil(Self::CHUNK_COLUMNS);
        let (rows, blocks) = (patch.rows.len(), chunks.div_ceil(Self::BLOCK));
        for block in 0..blocks {
            let first = block * Self::BLOCK;
            let count = Self::BLOCK.min(chunks - first);
            // Meanwhile fetch as much of the next patch, in the order that it lies in memory.
            let next = (patch.feature + PANEL) * self.stride + PANEL * first * Self::CHUNK_BYTES;
            let mut fetch =
                self.bytes.get(next..next + PANEL * count * Self::CHUNK_BYTES).unwrap_or_default();
            let lines = LANES * Self::CHUNK_BYTES * TRANSPOSING / (TRANSPOSING + rows) / LINE;
            for column in (0..PANEL).step_by(LANES) {
                let own = fetch.split_off(..count * lines * LINE).unwrap_or_default();
                self.fill_panel(patch.feature + column, first..first + count, own, &mut panel[column..]);
            }
            let product = Product {
                rows,
                inputs: &input.words[(block * input.rows + patch.rows.start) * DEPTH..],
                input_stride: DEPTH,
                // Long rows come from beyond the second-level cache. AVX-512 gained nothing by this.
                fetch_inputs: !S::ROOMY && rows > 2 * tile::ROWS,
                operand: panel,
                steps: count * LANES,
                columns: PANEL,
                fetch,
                start: if block == 0 { Start::Zero } else { Start::Output },
                out: patch.out,
                out_stride: patch.width,
            };
            if Self::PAIRED {
                product.run::<S, tile::Bf16>(self.s)
            } else {
                product.run::<S, tile::F32>(self.s)
            }
        }
    }

    /// Transposes some chunks of 16 features into their columns of `[word][feature]`.
    fn fill_panel(self, feature: usize, chunks: Range<usize>, fetch: &[u8], panel: &mut [f32]) {
        let (s, first, lines) = (self.s, chunks.start, fetch.len() / LINE / chunks.len());
        s.enter(
            #[inline(always)]
            move || {
                let mut chunk = first;
                while chunk < chunks.end {
                    // Two chunks of bf16 are transposed for the price of one, if they are widened afterwards.
                    let double = Self::WIDENS_BF16 && (chunk + 2) * LANES <= self.matrix.cols;
                    let count = 1 + usize::from(double);
                    for line in 0..count * lines {
                        prefetch(fetch.as_ptr().wrapping_add(((chunk - first) * lines + line) * LINE));
                    }
                    // A patch of long rows outgrows the nearer caches, so the next block is fetched again.
                    let next = (chunk + Self::BLOCK) * Self::CHUNK_BYTES;
                    let next = if next < self.stride { next } else { next + (PANEL - 1) * self.stride };
                    for f in 0..LANES {
                        prefetch(self.bytes.as_ptr().wrapping_add((feature + f) * self.stride + next));
                    }
                    let out = &mut panel[(chunk - first) * LANES * PANEL..];
                    if double {
                        let (mut rows, out) =
                            ([s.zero(); LANES], &mut out[..(2 * LANES - 1) * PANEL + LANES]);
                        for f in 0..LANES {
                            // SAFETY: both chunks are whole.
                            rows[f] =
                                unsafe { s.read(self.bytes.as_ptr().add(self.offset(feature + f, chunk))) };
                        }
                        let words = s.transpose(rows);
                        for word in 0..LANES {
                            for index in 0..2 {
                                let values = tile::Bf16::widen(s, words[word], index);
                                s.store(&mut out[(2 * word + index) * PANEL..], values);
                            }
                        }
                    } else {
                        let (words, out) =
                            (self.transposed(feature, chunk), &mut out[..(LANES - 1) * PANEL + LANES]);
                        for word in 0..LANES {
                            s.store(&mut out[word * PANEL..], words[word]);
                        }
                    }
                    chunk += count;
                }
            },
        );
    }

    /// A chunk of 16 features, with one in each lane.
    #[inline(always)]
    fn transposed(self, feature: usize, chunk: usize) -> [S::Vector; LANES] {
        let mut rows = [self.s.zero(); LANES];
        if (chunk + 1) * Self::CHUNK_COLUMNS <= self.matrix.cols {
            for f in 0..LANES {
                // SAFETY: the chunk is whole.
                rows[f] = unsafe { self.chunk::<true>(feature + f, chunk) };
            }
        } else {
            rows = self.short_chunks(feature, chunk);
        }
        self.s.transpose(rows)
    }

    #[cold]
    #[inline(never)]
    fn short_chunks(self, feature: usize, chunk: usize) -> [S::Vector; LANES] {
        // SAFETY: a chunk that is not whole needs no promise.
        std::array::from_fn(|f| unsafe { self.chunk::<false>(feature + f, chunk) })
    }
}
