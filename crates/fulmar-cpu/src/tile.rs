//! The register-tiled product behind float prefill and both halves of attention.
//!
//! `out[row][column] += Σ inputs[row][k] * operand[k][column]`. Columns run across lanes and inputs are
//! broadcast, so each result is summed in the same order whatever the count of rows.

use crate::simd::{LANES, LINE, Simd, prefetch};

/// Rows that share each load of the operand.
pub const ROWS: usize = 6;

/// How an operand's 32-bit word holds consecutive `k` of one column.
pub trait Word {
    const VALUES: usize;

    /// Whether words are multiplied as they are, by inputs that are pairs of bf16 too. Otherwise inputs
    /// are floats.
    #[inline(always)]
    fn paired<S: Simd>() -> bool {
        false
    }

    /// Value `index` of each word.
    fn widen<S: Simd>(s: S, words: S::Vector, index: usize) -> S::Vector;
}

/// Inputs for each word of the operand.
#[inline(always)]
fn parts<S: Simd, W: Word>() -> usize {
    if W::paired::<S>() { 1 } else { W::VALUES }
}

pub struct F32;
pub struct Bf16;

impl Word for F32 {
    const VALUES: usize = 1;

    #[inline(always)]
    fn widen<S: Simd>(_: S, words: S::Vector, _: usize) -> S::Vector {
        words
    }
}

impl Word for Bf16 {
    const VALUES: usize = 2;

    #[inline(always)]
    fn paired<S: Simd>() -> bool {
        S::BF16
    }

    #[inline(always)]
    fn widen<S: Simd>(s: S, words: S::Vector, index: usize) -> S::Vector {
        s.and(s.shift_left(words, 16 - 16 * index), s.splat_bits(0xffff_0000))
    }
}

/// What a product is added to.
#[derive(Clone, Copy)]
pub enum Start<'a> {
    Zero,
    Output,
    /// The output times a factor per row.
    Scaled(&'a [f32]),
}

/// Strides count 32-bit words.
pub struct Product<'a> {
    pub rows: usize,
    pub inputs: &'a [f32],
    pub input_stride: usize,
    /// Whether to fetch the inputs a band of rows ahead.
    pub fetch_inputs: bool,
    /// `[steps][columns]` words.
    pub operand: &'a [f32],
    pub steps: usize,
    /// A multiple of 16.
    pub columns: usize,
    /// Memory to bring into cache meanwhile.
    pub fetch: &'a [u8],
    pub start: Start<'a>,
    pub out: &'a mut [f32],
    pub out_stride: usize,
}

impl Product<'_> {
    #[inline(never)]
    pub fn run<S: Simd, W: Word>(mut self, s: S) {
        let depth = self.steps * parts::<S, W>();
        assert!(self.rows > 0 && self.columns.is_multiple_of(LANES));
        assert!((self.rows - 1) * self.input_stride + depth <= self.inputs.len());
        assert!(self.steps * self.columns <= self.operand.len());
        assert!((self.rows - 1) * self.out_stride + self.columns <= self.out.len());
        // Fetching in a burst would stall the arithmetic, so it is spread over the first few bands.
        let reads = self.rows.div_ceil(ROWS).min(8) * depth * self.columns / LANES;
        let (mut row, pace) = (0, self.fetch.len().div_ceil(reads.max(1)).min(LINE));
        while row < self.rows {
            if self.fetch_inputs {
                let next = self.inputs.get((row + ROWS) * self.input_stride..).unwrap_or_default();
                next.iter().take(ROWS * self.input_stride).step_by(LANES).for_each(|line| prefetch(line));
            }
            row += match self.rows - row {
                1 => self.band::<S, W, 1, 4>(s, row, pace),
                2 if S::ROOMY => self.band::<S, W, 2, 4>(s, row, pace),
                3 if S::ROOMY => self.band::<S, W, 3, 4>(s, row, pace),
                4 | 5 | 8 if S::ROOMY => self.band::<S, W, 4, 4>(s, row, pace),
                _ if S::ROOMY => self.band::<S, W, ROWS, 4>(s, row, pace),
                2 => self.band::<S, W, 2, 2>(s, row, pace),
                3 => self.band::<S, W, 3, 1>(s, row, pace),
                4 | 5 | 8 => self.band::<S, W, 4, 1>(s, row, pace),
                _ => self.band::<S, W, ROWS, 1>(s, row, pace),
            };
        }
    }

    /// `R` rows, `N` vectors at a time, fetching `pace` bytes for each vector read. Returns `R`.
    #[inline(always)]
    fn band<S: Simd, W: Word, const R: usize, const N: usize>(
        &mut self,
        s: S,
        row: usize,
        pace: usize,
    ) -> usize {
        let whole = self.columns / (N * LANES) * (N * LANES);
        for column in (0..whole).step_by(N * LANES) {
            self.tile::<S, W, R, N>(s, row, column, pace);
        }
        for column in (whole..self.columns).step_by(LANES) {
            self.tile::<S, W, R, 1>(s, row, column, pace);
        }
        R
    }

    #[inline(always)]
    fn tile<S: Simd, W: Word, const R: usize, const N: usize>(
        &mut self,
        s: S,
        row: usize,
        column: usize,
        pace: usize,
    ) {
        let Self { input_stride, out_stride, steps, columns, fetch, start, .. } = *self;
        self.fetch = fetch.get(parts::<S, W>() * steps * N * pace..).unwrap_or_default();
        let inputs = self.inputs[row * input_stride..].as_ptr();
        let operand = self.operand[column..].as_ptr();
        let out = self.out[row * out_stride + column..].as_mut_ptr();
        s.enter(
            #[inline(always)]
            // SAFETY: `run` checked the extent of all three matrices, and the tile lies within them.
            move || unsafe {
                let (mut sums, mut ahead) = ([[s.zero(); N]; R], fetch.as_ptr());
                for r in 0..R {
                    for n in 0..N {
                        let old = out.add(r * out_stride + n * LANES);
                        sums[r][n] = match start {
                            Start::Zero => s.zero(),
                            Start::Output => s.read(old),
                            Start::Scaled(factors) => s.mul(s.read(old), s.splat(factors[row + r])),
                        };
                    }
                }
                // A sweep for each value in a word, written out so that `widen` gets a constant.
                // Widening all of a word at once would crowd the sums out of the registers.
                macro_rules! sweeps {
                    ($($part:literal)*) => {$(if $part < parts::<S, W>() {
                        for step in 0..steps {
                            let mut values = [s.zero(); N];
                            for n in 0..N {
                                if !fetch.is_empty() {
                                    prefetch(ahead);
                                    ahead = ahead.wrapping_add(pace);
                                }
                                let words = s.read(operand.add(step * columns + n * LANES));
                                values[n] = if W::paired::<S>() { words } else { W::widen(s, words, $part) };
                            }
                            for r in 0..R {
                                let input = s.splat(*inputs.add(r * input_stride + step * parts::<S, W>() + $part));
                                for n in 0..N {
                                    sums[r][n] = s.accumulate(W::paired::<S>(), sums[r][n], values[n], input);
                                }
                            }
                        }
                    })*};
                }
                sweeps!(0 1 2 3);
                for r in 0..R {
                    for n in 0..N {
                        s.write(out.add(r * out_stride + n * LANES), sums[r][n]);
                    }
                }
            },
        );
    }
}
