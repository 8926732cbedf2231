//! Matrices joined into one buffer, and their upload.

use crate::{
    context::{Arena, SLAB},
    kernels::{CHUNK, TILE},
    launch::{Buffer, Result},
    pack,
    section::{Section, Sections},
};
use fulmar_core::Matrix;
use rayon::prelude::*;

/// Matrices with the same columns, one below the other.
pub struct Stack {
    /// Each with the tiles it fills, padding included.
    parts: Vec<(Matrix, usize)>,
    pub sections: Sections,
}

/// A [`Stack`] on the device.
#[derive(Clone)]
pub struct Packed {
    pub sections: Sections,
    pub buffer: Buffer,
    /// Per tile, a bound on its weights' magnitude.
    pub ranges: Buffer,
}

impl Stack {
    /// Pads the whole to a multiple of [`CHUNK`] features, and each part to a multiple of `align`.
    pub fn new(matrices: Vec<Matrix>, align: usize) -> Result<Self> {
        let mut parts: Vec<_> =
            matrices.into_iter().map(|matrix| (matrix.rows.next_multiple_of(align) / TILE, matrix)).collect();
        let tiles: usize = parts.iter().map(|part| part.0).sum();
        parts.last_mut().ok_or("a projection has no matrix")?.0 +=
            tiles.next_multiple_of(CHUNK / TILE) - tiles;

        let mut sections = Vec::<Section>::new();
        for (tiles, Matrix { layout, rows, cols, .. }) in parts.iter().cloned() {
            let (padding, chunks) = (tiles - rows.div_ceil(TILE), cols.div_ceil(CHUNK));
            if !pack::supports(layout) {
                return Err(format!("GPU kernels cannot read weights laid out as {layout:?}"));
            }
            match sections.last_mut() {
                Some(last) if last.layout == layout => {
                    (last.tiles, last.padding) = (last.tiles + tiles, padding)
                }
                last => {
                    let (first_tile, start) =
                        last.map_or((0, 0), |last| (last.first_tile + last.tiles, last.start + last.words()));
                    sections.push(Section { layout, first_tile, tiles, padding, chunks, start });
                }
            }
        }
        if sections.len() > 3 {
            return Err("GPU kernels take at most three layouts in one projection".into());
        }
        let sections = Sections(std::array::from_fn(|index| sections.get(index).copied()));
        Ok(Self { parts: parts.into_iter().map(|(tiles, matrix)| (matrix, tiles)).collect(), sections })
    }

    /// A vocabulary's matrix, cut into stacks that fit in a buffer.
    pub fn shards(matrix: &Matrix, buffer_bytes: u64) -> Result<Vec<Self>> {
        let whole = Self::new(vec![matrix.clone()], TILE)?;
        if whole.bytes() <= buffer_bytes {
            return Ok(vec![whole]);
        }
        let per_chunk = whole.bytes().div_ceil((whole.sections.tiles() * TILE / CHUNK) as u64) + 256;
        let rows = (buffer_bytes / per_chunk).max(1) as usize * CHUNK;
        let shard =
            |first| Self::new(vec![matrix.select((first..matrix.rows.min(first + rows)).collect())], TILE);
        (0..matrix.rows).step_by(rows).map(shard).collect()
    }

    pub fn bytes(&self) -> u64 {
        4 * self.sections.words() as u64
    }

    /// Packs a slab at a time while it sends the last, and tells `advance` the bytes of each.
    pub fn upload(
        &self,
        arena: &mut Arena,
        slabs: &mut [Slab; 2],
        advance: &mut dyn FnMut(u64),
    ) -> Result<Packed> {
        let buffer = arena.allocate(self.bytes() as usize, true)?;
        let tiles: Vec<_> = (self.parts.iter())
            .flat_map(|(matrix, tiles)| (0..*tiles).map(move |tile| (matrix, tile * TILE)))
            .collect();
        let (mut ranges, [packing, sending]) = (Vec::new(), slabs);
        let mut send = |slab: &Slab| {
            let mut pieces = slab.pieces.iter().filter(|(_, words)| !words.is_empty());
            pieces.try_for_each(|(at, words)| {
                arena.queue.write(&buffer, 4 * *at as u64, bytemuck::cast_slice(words))
            })
        };
        let mut pending = false;
        for section in self.sections.iter() {
            let batch = (SLAB / 4 / section.tile_records()).max(1);
            for (index, tiles) in tiles[section.first_tile..][..section.tiles].chunks(batch).enumerate() {
                let pack = || packing.pack(&section, index * batch, tiles, &mut ranges);
                rayon::join(pack, || if pending { send(sending) } else { Ok(()) }).1?;
                advance(4 * (tiles.len() * (section.tile_records() + section.tile_outer())) as u64);
                std::mem::swap(packing, sending);
                pending = true;
            }
        }
        send(sending)?;
        Ok(Packed { sections: self.sections, buffer, ranges: arena.constant(&ranges)? })
    }
}

/// Packed tiles on their way to the device: records and outer factors, each with the word where they go. Its
/// memory is used again, since fresh pages cost as much as packing.
#[derive(Default)]
pub struct Slab {
    pieces: [(usize, Vec<u32>); 2],
}

impl Slab {
    /// Each of `tiles` is a matrix and its first feature. They start at tile `at` of the section.
    fn pack(&mut self, section: &Section, at: usize, tiles: &[(&Matrix, usize)], ranges: &mut Vec<f32>) {
        let (per_tile, per_outer) = (section.tile_records(), section.tile_outer());
        let [(records_at, records), (outer_at, outer)] = &mut self.pieces;
        (*records_at, *outer_at) = (section.start + at * per_tile, section.outer_start() + at * per_outer);
        records.resize(tiles.len() * per_tile, 0);
        outer.resize(tiles.len() * per_outer.max(1), 0);
        let pieces = records.par_chunks_mut(per_tile).zip(outer.par_chunks_mut(per_outer.max(1))).zip(tiles);
        ranges.par_extend(pieces.map_init(
            || tiles[0].0.row_buffer(),
            |row, ((records, outer), &(matrix, first))| {
                pack::tile(matrix, first, section, row, records, outer)
            },
        ));
        outer.truncate(tiles.len() * per_outer);
        for run in tiles.chunk_by(|a, b| std::ptr::eq(a.0, b.0)) {
            let (matrix, first) = run[0];
            matrix.source.release(first.min(matrix.rows)..(first + run.len() * TILE).min(matrix.rows));
        }
    }
}
