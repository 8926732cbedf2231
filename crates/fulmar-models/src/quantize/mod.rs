//! Quantising at load. Rows are rounded as a back end reads them, so the work is as parallel as the
//! back end's loading and no second copy of the weights exists.

mod floats;
mod format;
mod integers;
mod swap;

pub use format::Format;
use fulmar_core::{Code, Layout, Matrix, Quant, Row, Source, host::vectorised};
use std::ops::Range;
pub(crate) use swap::Swap;

pub(crate) fn rounded(original: &Matrix, quant: Quant) -> Matrix {
    let source = Quantised { original: original.clone(), quant };
    Matrix::new(original.rows, original.cols, Layout::Quant(quant), source)
}

struct Quantised {
    original: Matrix,
    quant: Quant,
}

impl Source for Quantised {
    fn read(&self, row: usize, out: &mut Row) {
        let weights = self.original.row(row);
        let quant = self.quant;
        let finite = vectorised(
            #[inline(always)]
            || {
                match quant.code {
                    Code::Int { .. } => integers::encode(quant, &weights, out),
                    Code::Gf4 => floats::encode_gf4(&weights, out),
                    Code::E4m3 => floats::encode_e4m3(&weights, out),
                    Code::E5m2 | Code::Table(_) => unreachable!("no format asks for it"),
                }
                largest(&weights).is_finite()
            },
        );
        // Rounding must not hide a broken weight: non-finite logits are reported, wrong ones are not.
        if !finite {
            out.scales.fill(f32::NAN);
        }
    }

    fn release(&self, rows: Range<usize>) {
        self.original.source.release(rows);
    }
}

/// Added to a smaller number, this rounds it to a whole one, which the low bits then hold. Unlike
/// `round` and `as`, that vectorises on every target.
const NO_FRACTION: f32 = 1.5 * (1 << 23) as f32;

/// The largest magnitude. Positive floats order as their bits do, and integer maxima vectorise.
#[inline(always)]
fn largest(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits() as i32)) as u32)
}

/// The value of largest magnitude, with its sign; the first among equals.
#[inline(always)]
fn extreme(values: &[f32]) -> f32 {
    let largest = largest(values);
    // The least of these has the first one's sign in its lowest bit.
    let key = |(value, at): (&f32, u32)| {
        if value.abs() == largest { 2 * at + (value.to_bits() >> 31) } else { u32::MAX }
    };
    f32::from_bits(largest.to_bits() | values.iter().zip(0..).map(key).fold(u32::MAX, u32::min) << 31)
}

/// `1 / scale`, or 0 when that is not finite.
#[inline(always)]
fn inverse(scale: f32) -> f32 {
    let inverse = scale.recip();
    if inverse.abs() < f32::INFINITY { inverse } else { 0.0 }
}

/// The whole number in `low..=high` that is nearest to `value`, with ties to even.
#[inline(always)]
fn nearest(value: f32, low: f32, high: f32) -> f32 {
    let value = if value > low { value } else { low };
    (if value < high { value } else { high }) + NO_FRACTION - NO_FRACTION
}

/// A whole number from 0 to 255.
#[inline(always)]
fn byte(whole: f32) -> u8 {
    (whole + NO_FRACTION).to_bits() as u8
}
