//! Gated delta nets, in three passes: convolve, sweep and finish. Plain decoding has all three in one launch.
//!
//! The columns of a head's matrix do not interact, so 8 units keep one in registers through all of a segment's
//! rows, and exchange nothing with others. Prefill on matrix units sweeps whole blocks instead, in [`chunked`].
//!
//! A layer's slot holds its *strips* of 16 columns, and then a ring of *records*: the projected rows of the last
//! `taps - 1` settled tokens and of any tentative ones.

pub mod chunked;
pub mod convolve;
pub mod finish;
mod records;
pub mod step;
pub mod sweep;

use super::{CHUNK, Isa, Real, TILE};
use fulmar_core::TENTATIVE;

const STRIP: usize = 16;
/// Units that hold a strip.
const SWEEPERS: usize = 8 * STRIP;

/// One layer. Its table has the convolution as `[tap][channel]`, then each head's rate and decay bias,
/// then the norm's weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Delta {
    pub isa: Isa,
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    pub taps: usize,
    pub tiled: bool,
    pub epsilon: Real,
}

impl Delta {
    fn keys(&self) -> usize {
        self.key_heads * self.key_size
    }

    pub fn values(&self) -> usize {
        self.value_heads * self.value_size
    }

    fn channels(&self) -> usize {
        2 * self.keys() + self.values()
    }

    /// Where the strengths start in a projected row, and the decays.
    fn scalars_at(&self, which: usize) -> usize {
        self.channels() + self.values() + which * self.value_heads.next_multiple_of(TILE)
    }

    /// Words in a projected row.
    fn row_words(&self) -> usize {
        self.scalars_at(2).next_multiple_of(CHUNK) / 2
    }

    /// Floats in a *prepared* row: queries and keys with their elements alternating, values, and then each
    /// head's strength and the factor on its matrix. [`chunked`] has more.
    pub fn prepared_len(&self) -> usize {
        self.triangles_at() + if self.is_chunked() { 16 * self.value_heads } else { 0 }
    }

    fn triangles_at(&self) -> usize {
        (self.channels() + 2 * self.value_heads).next_multiple_of(32)
    }

    fn records_at(&self) -> usize {
        self.values() * self.key_size
    }

    fn ring(&self) -> usize {
        self.taps - 1 + TENTATIVE
    }

    pub fn slot_words(&self) -> usize {
        self.records_at() + self.ring() * self.row_words()
    }

    /// Vectors of queries and keys that each of a column's units takes. It has two elements of the column for each.
    fn steps(&self) -> usize {
        self.key_size / 16
    }

    /// Rows that the sweep brings into shared memory at a time.
    fn block(&self) -> usize {
        if self.key_size > 128 { STRIP / 2 } else { STRIP }
    }
}
