//! How weights lie in device memory. `pack` writes this and `kernels::weights` reads it.
//!
//! A matrix is cut into tiles of 16 features and chunks of 128 columns. In each, lane `4g + t` of a
//! warp owns columns `32t..32t + 32` of two features: `g` on *side* 0 and `g + 8` on side 1.
//!
//! Floats stay row-major with their runs in staged order, so that cuBLAS can read them too.
//!
//! A quantised tile and chunk holds one *record* per lane: each side's codes, then one word of steps
//! if scales are nested. The lanes' whole quads are interleaved, then their remaining words. Codes are
//! split into planes of 1, 2, 4 or 8 bits, and each *four* of columns takes the same bits of a word's bytes.
//! Columns `2i` and `2i + 1` lie 16 bits apart, so one mask yields a pair. A gf4 word is one run, with half its scale on top of each 16 bits.
//!
//! After the records come the *outer* factors: for each tile, span of columns and `g`, both sides'
//! scales and then their offsets, padded to whole words.

use crate::kernels::{CHUNK, TILE};
use fulmar_core::{Code, Float, Layout, Quant};

/// Consecutive tiles with one layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Section {
    pub layout: Layout,
    pub first_tile: usize,
    pub tiles: usize,
    /// Tiles at the end of its last matrix that hold no weights.
    pub padding: usize,
    pub chunks: usize,
    /// Offset in the buffer, in words.
    pub start: usize,
}

/// The sections of one buffer, in order. Queries, keys and values may each have their own layout.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Sections(pub [Option<Section>; 3]);

impl Sections {
    pub fn iter(&self) -> impl Iterator<Item = Section> + '_ {
        self.0.iter().flatten().copied()
    }

    pub fn len(&self) -> usize {
        self.iter().count()
    }

    pub fn get(&self, index: usize) -> Section {
        self.0[index].expect("the index is below the length")
    }

    pub fn tiles(&self) -> usize {
        self.iter().map(|section| section.tiles).sum()
    }

    pub fn chunks(&self) -> usize {
        self.get(0).chunks
    }

    pub fn padding(&self) -> usize {
        self.get(self.len() - 1).padding
    }

    pub fn words(&self) -> usize {
        self.iter().map(|section| section.words()).sum()
    }

    /// The same shape, once unpacked.
    pub fn as_bf16(&self) -> Self {
        Self(self.0.map(|own| own.map(|own| Section { layout: Layout::Float(Float::Bf16), ..own })))
    }

    /// The most words that a lane holds for one tile and chunk.
    pub fn held(&self) -> usize {
        self.iter().map(|section| section.held()).max().unwrap_or(0)
    }

    /// The same, leaving out sections as small as a delta net's two rows of scalars, which are often floats.
    pub fn usual_held(&self) -> usize {
        let large = self.iter().filter(|section| 16 * section.tiles >= self.tiles());
        large.map(|section| section.held()).max().unwrap_or(0)
    }
}

impl Section {
    pub fn quant(&self) -> Option<Quant> {
        match self.layout {
            Layout::Float(_) => None,
            Layout::Quant(quant) => Some(quant),
        }
    }

    /// Words of codes, or of floats, on one side of a record.
    pub fn side_words(&self) -> usize {
        match self.layout {
            Layout::Float(float) => 8 * float.bytes(),
            Layout::Quant(Quant { code: Code::Gf4, .. }) => 4,
            Layout::Quant(quant) => quant.code.bits(),
        }
    }

    pub fn record_words(&self) -> usize {
        2 * self.side_words() + usize::from(self.quant().is_some_and(|quant| quant.nesting.is_some()))
    }

    /// Words of outer factors that a lane reads with each record.
    pub fn outer_words(&self) -> usize {
        match self.quant() {
            None | Some(Quant { code: Code::Gf4, .. }) => 0,
            Some(quant) => (2 * quant.scale.bytes() * (1 + usize::from(quant.offset))).div_ceil(4),
        }
    }

    pub fn held(&self) -> usize {
        self.record_words() + self.outer_words()
    }

    /// Columns that share outer factors, in units of 32.
    pub fn span(&self) -> usize {
        self.quant().map_or(1, |quant| (quant.span().min(self.chunks * CHUNK) / 32).max(1))
    }

    pub fn spans(&self) -> usize {
        (4 * self.chunks).div_ceil(self.span())
    }

    pub fn tile_records(&self) -> usize {
        self.chunks * 32 * self.record_words()
    }

    pub fn tile_outer(&self) -> usize {
        self.spans() * TILE / 2 * self.outer_words()
    }

    pub fn outer_start(&self) -> usize {
        self.start + self.tiles * self.tile_records()
    }

    /// The section's size, padded so that the next starts on a 256-byte boundary.
    pub fn words(&self) -> usize {
        (self.tiles * (self.tile_records() + self.tile_outer())).next_multiple_of(64)
    }
}

/// Where run `run` of a row is staged: the host's twin of `kernels::primitives::slot`.
#[inline]
pub fn slot(run: usize) -> usize {
    run / 16 * 16 + run % 4 * 4 + run / 4 % 4
}

/// The widths of the planes that codes of `bits` bits are split into, lowest first.
pub const fn planes(bits: usize) -> &'static [usize] {
    match bits {
        2 => &[2],
        3 => &[2, 1],
        4 => &[4],
        5 => &[4, 1],
        6 => &[4, 2],
        _ => &[8],
    }
}

/// The word, and the bit in each of its bytes, at which a plane of `width` bits holds four `four` of 8.
pub fn place(four: usize, width: usize) -> (usize, usize) {
    (four * width / 8, four * width % 8)
}

/// The first bit of the byte that holds element `element` of a four.
pub fn byte_of(element: usize) -> usize {
    element % 4 / 2 * 8 + element % 2 * 16
}

/// The bit and width, in a record's word of steps, of one side's step for the group of column `column`
/// of 32. An offset's step follows its scale's. Signed steps are stored plus 128.
pub fn step_field(quant: Quant, side: usize, column: usize) -> (usize, usize) {
    let per_group = 1 + usize::from(quant.offset);
    let width = (16 * quant.group / (32 * per_group)).min(8);
    (16 * side + column / quant.group * per_group * width, width)
}
