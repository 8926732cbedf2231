//! Flash attention for prefill. A workgroup takes one head of a band of 128 rows through the cache a
//! page at a time, loading the next page while it multiplies the last. PTX only.

use super::{
    Shape,
    band::{Band, emit, first_visible, gates, normaliser},
    cache::{self, KEY, VALUE},
    rotate::head_start,
    softmax::{Softmax, operand},
    tile::{self, PIECE},
};
use crate::kernels::{
    Quad, UNITS, kernel,
    primitives::{address, copy, filled, release, swizzled, wait},
};
use cubecl::prelude::*;
use fulmar_core::{CacheFormat, PAGE};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Flash {
    pub shape: Shape,
    /// Multiply with Hopper's `wgmma`.
    pub hopper: bool,
    /// For large heads, or little shared memory: two workgroups share a band, and each half of one sums half
    /// of the values' elements. Keys load while values are multiplied, and values while keys are.
    pub halved: bool,
}

impl Flash {
    pub const ROWS: usize = UNITS / 2;

    pub fn pieces(&self) -> usize {
        self.shape.size.div_ceil(64)
    }

    /// The variant whose sums fit in registers, and its tiles in `room` bytes.
    pub fn fitting(shape: Shape, hopper: bool, room: usize) -> Option<Self> {
        let variants = [(false, shape.size <= 256), (true, shape.size.is_multiple_of(128))];
        let mut variants = variants.into_iter().filter(|variant| variant.1).map(|(halved, _)| Self {
            shape,
            hopper,
            halved,
        });
        variants.find(|variant| variant.shared_bytes() <= room)
    }

    pub fn parts(&self) -> usize {
        1 + usize::from(self.halved)
    }

    fn stages(&self) -> usize {
        2 / self.parts()
    }

    /// The stages, each a page of keys and of values; then as many tiles of queries.
    pub fn shared_bytes(&self) -> usize {
        16 * 3 * self.stages() * self.pieces() * PIECE
    }
}

kernel!(Flash => flash_kernel::FlashKernel(meta, table, heads, projected, quads, words, out), |_| UNITS);

#[cube(launch_unchecked)]
fn flash_kernel(
    meta: &[u32],
    table: &[Quad],
    heads: &[Quad],
    projected: &[u32],
    quads: &[Quad],
    words: &[u32],
    out: &mut [u32],
    #[comptime] config: Flash,
) {
    let shape = config.shape;
    release(shape.isa);
    let band = Band::read(meta, CUBE_POS_Y as usize, shape);
    let head = CUBE_POS_X as usize;
    let unit = UNIT_POS as usize;
    let (halved, stages, parts) = comptime!((config.halved, config.stages(), config.parts()));
    // Four warps multiply together: 64 rows from `lead`, and one part of the values.
    // The broadcast tells the assembler that a warp agrees on it, so descriptors need no ordinary registers.
    let team = plane_broadcast(UNIT_POS / 128, 0u32) as usize;
    let (lead, part) = (64 * if halved { CUBE_POS_Z as usize } else { team }, team % parts);
    if halved && lead >= band.rows {
        terminate!();
    }
    let (row, t) = (lead + unit % 128 / 32 * 16 + unit % 32 / 4, unit % 4);
    let (steps, pieces) = comptime!((shape.size / 16, config.pieces()));
    let mut tiles = Shared::<[Quad]>::new_aligned_slice(comptime!(config.shared_bytes() / 16), 1024usize);
    let base = address(&tiles);
    let shared = head / comptime!(shape.group());
    let (lowest, highest) = (band.position_of(lead), band.position_of(lead + 63));
    let mut first = band.first / PAGE * PAGE;
    let mut last = band.last;
    if halved {
        first = first_visible(lowest, shape) / PAGE * PAGE;
        last = highest;
    }
    wait(shape.isa);
    let mut block = cache::block_of(meta, band.table, first, shared, shape);
    stage(quads, words, &mut tiles, base, &band, block, first, KEY, config);
    if comptime!(!halved) {
        stage(quads, words, &mut tiles, base, &band, block, first, VALUE, config);
    }
    let mut next_block = cache::block_of(meta, band.table, band.nearest(first + PAGE), shared, shape);

    #[unroll]
    for index in 0..comptime!(2 * stages * pieces) {
        let (piece, quarter) = comptime!((index / (2 * stages), index % (2 * stages)));
        let (query, run) = (comptime!(32 * quarter) + unit / 8, comptime!(8 * piece) + unit % 8);
        if run < comptime!(shape.runs()) {
            let own = min(64 * CUBE_POS_Z as usize + query, band.rows - 1);
            let to = comptime!(((2 * stages + quarter / 2) * pieces + piece) * PIECE)
                + swizzled(query % 64, unit % 8);
            copy(heads, head_start(band.first_row + own, head, shape) + run, base + (16 * to) as u32);
        }
    }
    let queries = base + (16 * (comptime!(2 * stages) + team % stages) * comptime!(pieces * PIECE)) as u32;

    let mut softmax = Softmax::new(head, lead + unit % 128 / 32 * 16, 1usize);
    let mut sums = filled::<f32>(0.0f32, comptime!(32 * pieces / parts));
    while first <= last {
        tile::arrive(config.hopper);
        if halved {
            stage(quads, words, &mut tiles, base, &band, block, first, VALUE, config);
        } else if first + PAGE <= last {
            stage(quads, words, &mut tiles, base, &band, next_block, first + PAGE, KEY, config);
            stage(quads, words, &mut tiles, base, &band, next_block, first + PAGE, VALUE, config);
        }
        block = next_block;
        next_block = cache::block_of(meta, band.table, band.nearest(first + 2 * PAGE), shared, shape);
        // When halved, this always holds.
        if lead < band.rows && first <= highest && first + PAGE > first_visible(lowest, shape) {
            let keys = base + (16 * tile_start(first, KEY, config)) as u32;
            let mut scores = tile::scores(queries, keys, steps, config.hopper);
            let edge = first + PAGE - 1 > lowest || first < first_visible(highest, shape);
            let factors = softmax.absorb(meta, &band, &mut scores, first, edge, 8usize, 2usize, shape);
            let mut weights = Array::<Quad>::new(4usize);
            #[unroll]
            for step in 0..4usize {
                weights[step] = operand(&scores, step, 2usize, shape);
            }
            if plane_any(min(factors[0], factors[1]) < 1.0f32) {
                #[unroll]
                for index in 0..comptime!(32 * pieces / parts) {
                    sums[index] *= factors[comptime!(index / 2 % 2)];
                }
            }
            if halved {
                tile::arrive(config.hopper);
                if first + PAGE <= last {
                    stage(quads, words, &mut tiles, base, &band, block, first + PAGE, KEY, config);
                }
            }
            let values = tile_start(first, VALUE, config) + part * comptime!(pieces / parts * PIECE);
            tile::mix(
                &weights,
                base + (16 * values) as u32,
                &mut sums,
                comptime!(steps / parts),
                config.hopper,
            );
        }
        first += PAGE;
    }

    let runs = comptime!(shape.runs() / parts);
    #[unroll]
    for half in 0..2usize {
        let factor = normaliser(table, head, softmax.largest[half], softmax.total(half), shape);
        if row + 8 * half < band.rows {
            let (row, first_pair) = (band.first_row + row + 8 * half, 4 * part * runs + t);
            // All are loaded before the first store, which a compiler would not move them past.
            let mut own = Array::<u32>::new(runs);
            #[unroll]
            for run in 0..runs {
                own[run] = gates(projected, row, head, first_pair + 4 * run, shape);
            }
            #[unroll]
            for run in 0..runs {
                let (x, y) = (sums[4 * run + 2 * half] * factor, sums[4 * run + 2 * half + 1] * factor);
                emit(out, own[run], row, head, first_pair + 4 * run, x, y, shape);
            }
        }
    }
}

/// The first quad of the keys or values of the page that starts at `first`.
#[cube]
fn tile_start(first: usize, #[comptime] kind: usize, #[comptime] config: Flash) -> usize {
    (first / PAGE % comptime!(config.stages()) * 2 + kind) * comptime!(config.pieces() * PIECE)
}

/// Starts copying a page's keys or values to shared memory.
#[cube]
fn stage(
    quads: &[Quad],
    words: &[u32],
    tiles: &mut Shared<[Quad]>,
    base: u32,
    band: &Band,
    block: usize,
    first: usize,
    #[comptime] kind: usize,
    #[comptime] config: Flash,
) {
    let shape = config.shape;
    let unit = UNIT_POS as usize;
    #[unroll]
    for index in 0..comptime!(2 * config.pieces()) {
        let piece = comptime!(index / 2);
        let (key, run) = (comptime!(index % 2 * 32) + unit / 8, 8 * piece + unit % 8);
        if comptime!(shape.runs() % 8 == 0) || run < comptime!(shape.runs()) {
            let entry = cache::entry(kind, band.nearest(first + key));
            let to = tile_start(first, kind, config) + piece * PIECE + swizzled(key, unit % 8);
            if comptime!(shape.cache == CacheFormat::Bf16) {
                copy(quads, cache::quad_index(block, entry, run, shape), base + (16 * to) as u32);
            } else {
                tiles[to] = cache::as_bf16(cache::load(quads, words, block, entry, run, shape), shape);
            }
        }
    }
}
