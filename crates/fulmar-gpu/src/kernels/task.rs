//! What one of prefill's large matrix products computes, whichever kernel does it.

use super::{Isa, sort::Sort};
use crate::section::Sections;
use cubecl::prelude::*;
use fulmar_core::Activation;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Task {
    pub isa: Isa,
    pub sections: Sections,
    pub kind: Kind,
    /// With this, the matrix is gates and then up projections, and their product is staged.
    pub activation: Option<Activation>,
    pub bias: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Writes bf16.
    Plain,
    /// Adds to the stream.
    Residual,
    /// Takes this sort's bundles, and writes bf16 for each pair. `ways` consecutive pairs share a row of input.
    Routed { sort: Sort, ways: usize },
}

impl Task {
    pub fn sort(&self) -> Option<Sort> {
        if let Kind::Routed { sort, .. } = self.kind { Some(sort) } else { None }
    }

    pub fn ways(&self) -> usize {
        if let Kind::Routed { ways, .. } = self.kind { ways } else { 1 }
    }

    pub fn sets(&self) -> usize {
        1 + usize::from(self.activation.is_some())
    }

    /// Tiles in a row of output.
    pub fn tiles(&self) -> usize {
        self.sections.tiles() / self.sets() / self.sort().map_or(1, |sort| sort.experts)
    }

    /// The workgroups for `count` rows of input, if each takes `rows` rows and `tiles` tiles of weights.
    pub fn grid(&self, count: usize, rows: usize, tiles: usize) -> [usize; 3] {
        let groups = (self.tiles() * self.sets()).div_ceil(tiles);
        match self.sort() {
            Some(sort) => [groups, sort.bundles(count * self.ways()), 1],
            None => [count.div_ceil(rows), groups, 1],
        }
    }
}

/// A workgroup's part of a task. Buffers have room for whole workgroups of rows, so unless they are routed, rows
/// past the last are computed and never used.
#[derive(CubeType)]
pub struct Share {
    /// Its number among those with the same rows.
    pub group: usize,
    expert: usize,
    first: usize,
    /// Of rows. Some bundles have none.
    pub count: usize,
}

#[cube]
impl Share {
    pub fn read(bundles: &[u32], #[comptime] rows: usize, #[comptime] task: Task) -> Share {
        let (x, y) = (CUBE_POS_X as usize, CUBE_POS_Y as usize);
        if comptime!(task.sort().is_some()) {
            let (expert, count, first) = (bundles[4 * y], bundles[4 * y + 1], bundles[4 * y + 2]);
            Share { group: x, expert: expert as usize, first: first as usize, count: count as usize }
        } else {
            Share { group: y, expert: 0usize.runtime(), first: x * rows, count: rows.runtime() }
        }
    }

    /// The row of output for one of the workgroup's rows. Those past a bundle's last repeat it.
    pub fn target(&self, order: &[u32], row: usize, #[comptime] task: Task) -> usize {
        if comptime!(task.sort().is_some()) {
            order[self.first + min(row, self.count - 1)] as usize
        } else {
            self.first + row
        }
    }

    /// The tile of weights in set `set` for a tile of output.
    pub fn weights(&self, tile: usize, set: usize, #[comptime] task: Task) -> usize {
        set * comptime!(task.sections.tiles() / 2) + self.expert * comptime!(task.tiles()) + tile
    }
}
