//! Weight matrices in the two forms that kernels read: rows of floats, and tiles of small integers.

mod dots;
mod floats;
mod integers;
mod packing;
mod panels;
mod repack;

use crate::{
    input::{Encoding, Input},
    pool::Pool,
    simd::{Simd, prefetch},
};
use floats::Floats;
use fulmar_core::{DeviceError, Matrix, Phase};
use packing::{Format, Integers};
use std::{hint::black_box, ops::Range};

/// Floats of scratch that [`Weights::multiply`] needs.
pub const SCRATCH: usize = panels::PANEL * crate::input::DEPTH;

/// Every patch's width divides this.
pub const ALIGN: usize = panels::PANEL;

/// Fetches what a kernel that is bound by memory will read some time after the line at `at`.
#[inline(always)]
pub fn fetch_ahead<S: Simd>(at: *const u8) {
    prefetch(at.wrapping_add(if S::STREAMS == 1 { 8192 } else { 1024 }));
}

pub struct Weights {
    pub rows: usize,
    cols: usize,
    form: Form,
}

enum Form {
    Floats(Floats),
    Integers(Box<Integers>),
}

/// A rectangle of a product's results.
pub struct Patch<'a> {
    pub rows: Range<usize>,
    /// The first output feature, a multiple of `width`.
    pub feature: usize,
    /// A multiple of what [`Weights::patch`] gives.
    pub width: usize,
    /// `[rows][width]`. Features past the matrix's last get anything.
    pub out: &'a mut [f32],
}

impl Weights {
    /// The memory that a matrix takes once loaded.
    pub fn bytes(matrix: &Matrix) -> u64 {
        Format::of(matrix.layout).map_or(matrix.bytes(), |format| format.bytes(matrix) as u64)
    }

    /// With `defer`, packing waits for [`Self::prepare`].
    pub fn load<S: Simd>(s: S, matrix: &Matrix, pool: &Pool, defer: bool) -> Result<Self, DeviceError> {
        let form = match Format::of(matrix.layout) {
            Some(format) => Form::Integers(Box::new(Integers::load(s, matrix, format, pool, defer)?)),
            None => Form::Floats(Floats::load(matrix, pool)?),
        };
        Ok(Self { rows: matrix.rows, cols: matrix.cols, form })
    }

    /// Announces a product with this many rows.
    pub fn prepare<S: Simd>(&self, s: S, pool: &Pool, rows: usize) {
        if let Form::Integers(integers) = &self.form {
            integers.prepare(s, pool, rows > self.patch(Phase::Decode).0);
        }
    }

    pub fn encoding<S: Simd>(&self) -> Encoding {
        match &self.form {
            Form::Floats(floats) => floats.encoding::<S>(),
            Form::Integers(integers) => integers.encoding,
        }
    }

    /// The rows and features of the patch that suits this matrix's kernel.
    pub fn patch(&self, phase: Phase) -> (usize, usize) {
        match (&self.form, phase) {
            (Form::Floats(_), Phase::Prefill) => (258, panels::PANEL),
            _ => (128, packing::STRIP),
        }
    }

    pub fn multiply<S: Simd>(&self, s: S, phase: Phase, input: &Input, patch: Patch, scratch: &mut [f32]) {
        assert!(input.encoding == self.encoding::<S>() && input.cols == self.cols);
        assert!(patch.rows.end <= input.rows && patch.rows.len() * patch.width <= patch.out.len());
        assert!(patch.feature < self.rows && patch.width.is_multiple_of(self.patch(phase).1));
        match &self.form {
            Form::Floats(floats) => floats.multiply(s, phase, input, patch, scratch),
            Form::Integers(integers) => integers.multiply(s, input, patch),
        }
    }
}

/// Reading a mapped file at load keeps the wait under the progress bar, and out of the first token.
fn page_in(bytes: &[u8], pool: &Pool) {
    const PIECE: usize = 1 << 18;
    // Linux maps this much around a fault. Elsewhere reading ahead does the slow part.
    const AROUND: usize = 1 << 16;
    pool.run(bytes.len().div_ceil(PIECE), &|task, _| {
        black_box(bytes[task * PIECE..].iter().take(PIECE).step_by(AROUND).fold(0, |all, byte| all ^ byte));
    });
}

/// Runs `each` on runs of `batch` rows in parallel, and releases the source's rows soon after.
fn read_rows(matrix: &Matrix, pool: &Pool, batch: usize, each: impl Fn(Range<usize>) + Sync) {
    // Releasing interrupts every thread, so it is done in large pieces.
    let piece = ((32 << 20) / matrix.layout.row_bytes(matrix.cols)).max(1).next_multiple_of(batch);
    for start in (0..matrix.rows).step_by(piece) {
        let end = matrix.rows.min(start + piece);
        pool.run((end - start).div_ceil(batch), &|task, _| {
            each(start + task * batch..end.min(start + (task + 1) * batch));
        });
        matrix.source.release(start..end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Isa, input::Activations, isa::with_simd, memory::Buffer};
    use fulmar_core::{Code, Float, Layout, Quant, Row, Source, random::Random};
    use std::sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    };

    const COLS: usize = 256;
    /// Enough for a tile of rows, and one left over.
    const ROWS: usize = 5;

    struct Uniform(u8);

    impl Source for Uniform {
        fn read(&self, _: usize, out: &mut Row) {
            out.codes.fill(self.0);
            out.scales.fill(1.0);
            out.scale_steps.fill(1);
        }
    }

    /// Counts the rows that are read from what passes for a file.
    struct Stored(Matrix, Arc<AtomicUsize>);

    impl Source for Stored {
        fn read(&self, row: usize, out: &mut Row) {
            self.1.fetch_add(1, Relaxed);
            self.0.source.read(row, out);
        }

        fn stored(&self) -> Option<&[u8]> {
            Some(&[])
        }
    }

    /// These rows of the first patch, whose width comes second.
    fn product<S: Simd>(s: S, matrix: &Matrix, values: &[f32], rows: Range<usize>) -> (Vec<f32>, usize) {
        multiply(s, &Weights::load(s, matrix, &Pool::new(1), false).unwrap(), values, rows)
    }

    fn multiply<S: Simd>(s: S, weights: &Weights, values: &[f32], rows: Range<usize>) -> (Vec<f32>, usize) {
        let (pool, mut buffer) = (Pool::new(1), Buffer::default());
        weights.prepare(s, &pool, rows.len());
        let input =
            Activations::new(values, COLS, None).encode(s, &pool, weights.encoding::<S>(), &mut buffer);
        let width = weights.patch(Phase::Prefill).1;
        let mut out = vec![0.0; rows.len() * width];
        let patch = Patch { rows, feature: 0, width, out: &mut out };
        weights.multiply(s, Phase::Prefill, &input, patch, &mut [0.0; SCRATCH]);
        (out, width)
    }

    #[test]
    fn a_few_rows_get_the_same_bits_as_many() {
        let mut random = Random::new(1);
        let (matrix, values) = (
            random.matrix(ALIGN, COLS, Layout::Float(Float::Bf16), 1.0),
            random.vector(20 * COLS, -1.0, 1.0),
        );
        for isa in Isa::available() {
            let of = |rows: Range<usize>| {
                with_simd!(isa, |s| product(s, &matrix, &values, rows.clone()).0).unwrap()
            };
            let all = of(0..20);
            for count in 1..=9 {
                assert_eq!(of(3..3 + count), all[3 * ALIGN..][..count * ALIGN], "{isa}, {count} rows");
            }
        }
    }

    #[test]
    fn deferred_weights_give_the_same_bits_and_are_packed_by_their_second_product() {
        let mut random = Random::new(1);
        let values = random.vector(ROWS * COLS, -1.0, 1.0);
        for quant in [Quant::Q8_0, Quant::Q2_K, Quant::Q4_K, Quant::Q6_K, Quant::MXFP4, Quant::GF4] {
            let plain = random.matrix(ALIGN, COLS, Layout::Quant(quant), 1.0);
            for isa in Isa::available() {
                let reads = Arc::new(AtomicUsize::new(0));
                let matrix = Matrix::new(ALIGN, COLS, plain.layout, Stored(plain.clone(), reads.clone()));
                with_simd!(isa, |s| {
                    let expected = product(s, &plain, &values, 0..ROWS);
                    let weights = Weights::load(s, &matrix, &Pool::new(1), true).unwrap();
                    for read in [packing::STRIP, ALIGN, 0] {
                        assert_eq!(multiply(s, &weights, &values, 0..ROWS), expected, "{isa} {quant:?}");
                        assert_eq!(reads.swap(0, Relaxed), read);
                    }
                });
            }
        }
    }

    /// Random data rarely brings a 16-bit sum near its limit.
    #[test]
    fn the_largest_codes_times_the_largest_inputs_do_not_saturate() {
        use Quant as Q;
        let affine = |bits| Q::affine(bits, 64, Float::F16);
        let pairs = [[1.0, 1.0], [-1.0, -1.0], [1.0, 0.0], [-0.25, 1.0], [-0.75, -0.25]];
        let values: Vec<f32> = pairs.iter().flat_map(|pair| pair.repeat(COLS / 2)).collect();
        for quant in [Q::Q8_0, Q::Q6_K, Q::Q5_0, Q::Q5_K, Q::Q4_K, Q::IQ4_NL, Q::MXFP4, affine(6), affine(8)]
        {
            let top = match quant.code {
                Code::Table(values) => (0..16).max_by_key(|&code| values[usize::from(code)]).unwrap(),
                code => ((1 << code.bits()) - 1) as u8,
            };
            let matrix = Matrix::new(1, COLS, Layout::Quant(quant), Uniform(top));
            for isa in Isa::available() {
                let (results, width) = with_simd!(isa, |s| product(s, &matrix, &values, 0..ROWS)).unwrap();
                for (result, [a, b]) in results.into_iter().step_by(width).zip(pairs) {
                    let expected = quant.code.value(top) * (a + b) * (COLS / 2) as f32;
                    assert!(
                        (result / expected - 1.0).abs() < 0.01,
                        "{isa} {quant:?}: {result}, not {expected}"
                    );
                }
            }
        }
    }
}
