//! Attention over the paged cache.
//!
//! Scores are in units of `ln 2`: the scale and `log2 e` are folded into the queries. A partial result
//! is a maximum score, a total weight relative to it, and a weighted sum of values not yet divided.
//!
//! Keys are visited in tiles at fixed positions, and a hidden key adds exactly zero, so a row's result
//! does not depend on the rows beside it.

pub mod band;
pub mod cache;
pub mod cooperative;
pub mod flash;
mod fragments;
mod lanes;
pub mod plain;
pub mod rotate;
mod softmax;
pub mod split;
mod tile;

use super::{CHUNK, Isa, Real};
use fulmar_core::{CacheFormat, Sight};

/// The maximum of a partial result that has seen no key. It is finite so that differences are too.
pub const EMPTY: f32 = -1e30;

/// One attention layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub isa: Isa,
    pub query: usize,
    pub key_value: usize,
    pub size: usize,
    /// Of the query and key norms, and of any norm on the values, which has no weights.
    pub epsilons: Option<(Real, Real, Option<Real>)>,
    pub window: Option<usize>,
    pub sight: Sight,
    pub cap: Option<Real>,
    pub sinks: bool,
    /// Scores get a bias from the step's buffer.
    pub masked: bool,
    /// A projected row starts with a gate for each query.
    pub gated: bool,
    /// It reads another layer's cache, and a projected row has no keys or values.
    pub borrows: bool,
    /// Results are staged in [regrouped](super::primitives::regrouped_slot) order.
    pub regroups: bool,
    pub cache: CacheFormat,
    pub pool: usize,
    pub pools: usize,
}

impl Shape {
    pub fn group(&self) -> usize {
        self.query / self.key_value
    }

    pub fn runs(&self) -> usize {
        self.size / 8
    }

    /// Query, key and value heads together.
    pub fn heads(&self) -> usize {
        self.query + if self.borrows { 0 } else { 2 * self.key_value }
    }

    /// Quads of gates in a projected row.
    pub fn gate_quads(&self) -> usize {
        if self.gated { self.query * self.runs() } else { 0 }
    }

    /// Quads in a padded row of projected heads.
    pub fn input_quads(&self) -> usize {
        (self.gate_quads() + self.heads() * self.runs()).next_multiple_of(CHUNK / 8)
    }

    /// Words in a staged row of attended heads.
    pub fn output_words(&self) -> usize {
        (self.query * self.size).next_multiple_of(CHUNK) / 2
    }

    /// The layer's table of quads holds gains for queries, keys and values, then two words of turns
    /// per position for each pair of elements, which start here.
    pub fn turns_at(&self) -> usize {
        3 * self.size / 4
    }

    /// After the turns comes one quad per query head, which starts with its sink.
    pub fn sinks_at(&self) -> usize {
        self.size
    }
}
