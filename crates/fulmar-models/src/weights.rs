//! What a model family asks of a file format, and what the formats share.

use crate::error::Result;
use fulmar_core::{Bytes, Matrix, Vector};
use std::ops::{Index, Range};

/// A model's tensors under their Hugging Face names, with the shapes that the caller expects.
pub(crate) trait Weights {
    fn contains(&self, name: &str) -> bool;

    /// The last of `shape` counts the columns, and the others together the rows.
    fn matrix(&self, name: &str, shape: &[usize]) -> Result<Matrix>;

    fn vector(&self, name: &str, shape: &[usize]) -> Result<Vector>;

    /// Accepts that a weight, if it is there, goes unused along with the rest of its module.
    fn pass_over(&self, _weight: &str) {}

    fn conventions(&self) -> Conventions;
}

/// How a format's tensors differ from transformers'.
#[derive(Clone, Copy, Default)]
pub(crate) struct Conventions {
    /// Query and key rows are ordered for a rotation that pairs adjacent elements.
    pub adjacent_pairs: bool,
    /// A bias applies just by being present, because the format has no setting for it.
    pub implicit_biases: bool,
    /// Norms that multiply by `1 + w` are stored as that sum.
    pub whole_norms: bool,
}

/// The rows and columns of the matrix that a tensor of this shape is read as.
pub(crate) fn flatten(shape: &[usize]) -> (usize, usize) {
    let (&cols, outer) = shape.split_last().expect("a matrix has columns");
    (outer.iter().product(), cols)
}

/// Stored bytes, indexed by row.
pub(crate) struct Rows {
    bytes: Bytes,
    stride: usize,
}

impl Rows {
    pub fn new(bytes: Bytes, rows: usize) -> Self {
        Self { stride: bytes.len() / rows, bytes }
    }

    pub fn all(&self) -> &[u8] {
        &self.bytes
    }

    pub fn release(&self, rows: &Range<usize>) {
        self.bytes.release(rows.start * self.stride..rows.end * self.stride);
    }
}

impl Index<usize> for Rows {
    type Output = [u8];

    fn index(&self, row: usize) -> &[u8] {
        &self.bytes[row * self.stride..][..self.stride]
    }
}

/// Half the power of two that an MXFP4 exponent byte stands for, as [`fulmar_core::Quant::MXFP4`] wants
/// it. The two smallest, which would be subnormal, become zero.
pub(crate) fn mxfp4_scale(byte: u8) -> f32 {
    f32::from_bits(u32::from(byte.saturating_sub(1)) << 23)
}

/// Splits eight codes of `BITS` bits, packed lowest bit first, by three rounds of halving.
#[inline(always)]
pub(crate) fn eight_codes<const BITS: usize>(packed: &[u8; BITS]) -> [u8; 8] {
    let mut word = [0; 8];
    word[..BITS].copy_from_slice(packed);
    let mut word = u64::from_le_bytes(word);
    for (count, lanes) in [(4, 1), (2, 0x1_0000_0001), (1, 0x0001_0001_0001_0001)] {
        let mask = ((1 << (count * BITS)) - 1) * lanes;
        word = word & mask | (word >> (count * BITS) & mask) << (count * 8);
    }
    word.to_le_bytes()
}
