//! Loads and decodes packed weights, laid out as [`crate::section`] describes.

use super::{
    Isa, Quad, TILE,
    primitives::{high, low, mask_or, prefetch_words, stream_quad, stream_word, widen_half},
};
use crate::section::{Section, Sections, byte_of, place, planes, step_field};
use cubecl::prelude::*;
use fulmar_core::{Code, Float, Layout, Quant, Scale};

/// Words of shared memory in [`code_tables`].
pub const TABLES: usize = 48;
/// What [`field`] adds.
const FIELD_BASE: f32 = 32768.0;

/// Copies one lane's share of a tile and chunk to `held[at..]`. `tile` counts from the buffer's first.
#[cube]
pub fn fetch(
    quads: &[Quad],
    words: &[u32],
    tile: usize,
    chunk: usize,
    lane: usize,
    held: &mut Array<u32>,
    #[comptime] at: usize,
    #[comptime] section: Section,
    #[comptime] isa: Isa,
) {
    let tile = tile - section.first_tile;
    let record = comptime!(section.record_words());
    let float = comptime!(section.quant().is_none());
    // Quads per run of floats.
    let wide = comptime!(record / 32);
    let first = if float {
        comptime!(section.start / 4)
            + (((tile * TILE + lane / 4) * section.chunks + chunk) * 16 + lane % 4) * wide
    } else {
        comptime!(section.start / 4) + (tile * section.chunks + chunk) * comptime!(8 * record) + lane
    };
    #[unroll]
    for index in 0..comptime!(record / 4) {
        let step = comptime!(match float {
            true => (index / (4 * wide) * 128 * section.chunks + index / wide % 4 * 4) * wide + index % wide,
            false => 32 * index,
        });
        let loaded = stream_quad(quads, first + step, isa);
        #[unroll]
        for word in 0..4usize {
            held[at + 4 * index + word] = loaded.extract(word);
        }
    }
    #[unroll]
    for word in comptime!(record / 4 * 4)..record {
        held[at + word] = stream_word(words, (first - lane) * 4 + lane + 32 * word, isa);
    }
    let outer = comptime!(section.outer_words());
    #[unroll]
    for word in 0..outer {
        let span = tile * comptime!(section.spans()) + (chunk * 4 + lane % 4) / comptime!(section.span());
        let index = comptime!(section.outer_start()) + (span * 8 + lane / 4) * outer + word;
        held[at + record + word] = stream_word(words, index, isa);
    }
}

/// [`fetch`] for this unit's lane, from whichever section holds the tile.
#[cube]
pub fn fetch_any(
    quads: &[Quad],
    words: &[u32],
    tile: usize,
    chunk: usize,
    held: &mut Array<u32>,
    #[comptime] at: usize,
    #[comptime] sections: Sections,
    #[comptime] isa: Isa,
) {
    #[unroll]
    for index in 0..comptime!(sections.len()) {
        if holds(tile, sections, index) {
            fetch(
                quads,
                words,
                tile,
                chunk,
                UNIT_POS as usize % 32,
                held,
                at,
                comptime!(sections.get(index)),
                isa,
            );
        }
    }
}

/// [Prefetches](prefetch_words) `count` chunks from chunk `chunk` of a tile on, which may run into later tiles.
/// Floats must come in whole tiles. Outer factors come with a tile's first chunk.
#[cube]
pub fn prefetch(
    words: &[u32],
    tile: usize,
    chunk: usize,
    count: usize,
    #[comptime] section: Section,
    #[comptime] isa: Isa,
) {
    let (tile, each, outer) =
        (tile - section.first_tile, comptime!(32 * section.record_words()), comptime!(section.tile_outer()));
    prefetch_words(words, section.start + (tile * section.chunks + chunk) * each, count * each, isa);
    if comptime!(outer > 0) {
        if chunk == 0 {
            let tiles = (count + comptime!(section.chunks - 1)) / section.chunks;
            prefetch_words(words, comptime!(section.outer_start()) + tile * outer, tiles * outer, isa);
        }
    }
}

/// Whether a tile lies in section `index`.
#[cube]
pub fn holds(tile: usize, #[comptime] sections: Sections, #[comptime] index: usize) -> bool {
    let section = comptime!(sections.get(index));
    if comptime!(sections.len() == 1) { true.runtime() } else { tile - section.first_tile < section.tiles }
}

/// The 16 values of each section's code table, in shared memory. Every unit must call it.
#[cube]
pub fn code_tables(#[comptime] sections: Sections) -> Shared<[f32]> {
    let mut tables = Shared::<[f32]>::new_slice(TABLES);
    #[unroll]
    for index in 0..comptime!(sections.len()) {
        let section = comptime!(sections.get(index));
        if comptime!(table_of(section).is_some()) {
            if UNIT_POS == 0 {
                #[unroll]
                for code in 0..16usize {
                    tables[16 * index + code] =
                        comptime!(f32::from(table_of(section).unwrap()[code])).runtime();
                }
            }
            sync_cube();
        }
    }
    tables
}

fn table_of(section: Section) -> Option<&'static [i8; 16]> {
    if let Code::Table(table) = section.quant()?.code { Some(table) } else { None }
}

/// The weights of run `run` on one side of the record in `held[at..]`, from section `index`.
#[cube]
pub fn values(
    held: &Array<u32>,
    tables: &Shared<[f32]>,
    #[comptime] at: usize,
    #[comptime] side: usize,
    #[comptime] run: usize,
    #[comptime] sections: Sections,
    #[comptime] index: usize,
    #[comptime] isa: Isa,
) -> Array<f32> {
    let section = comptime!(sections.get(index));
    let codes = comptime!(at + side * section.side_words());
    let mut out = Array::<f32>::new(8usize);
    if comptime!(section.quant().is_none()) {
        #[unroll]
        for element in 0..8usize {
            let word = comptime!(codes + (8 * run + element) * section.side_words() / 32);
            let kind = comptime!(match section.layout {
                Layout::Float(float) => Scale::Float(float),
                Layout::Quant(_) => unreachable!(),
            });
            out[element] = widen(held[word], comptime!(element * kind.bytes() % 4), kind, isa);
        }
    } else {
        let code = comptime!(section.quant().unwrap().code);
        let (scale, offset) = factors(held, at, side, run, section, isa);
        let (base, gain) = comptime!(raw_form(code));
        let nibbles = comptime!(!isa.ptx && matches!(code, Code::Int { bits: 4, .. }));
        #[unroll]
        for element in 0..8usize {
            let (four, byte) = comptime!((2 * run + element / 4, byte_of(element)));
            let index_in_word = comptime!(byte / 4 + element / 4);
            let base =
                comptime!(if nibbles { base - FIELD_BASE + nibble_form(index_in_word).1 } else { base });
            let raw = if nibbles {
                nibble(held[codes + run], index_in_word)
            } else if comptime!(matches!(code, Code::Table(_))) {
                tables[16 * index + (held[codes + run] >> comptime!(4 * index_in_word as u32) & 15) as usize]
            } else if comptime!(code == Code::Gf4) {
                field(held[codes + run], comptime!(element / 2 * 3 + element % 2 * 16), 3usize, isa)
            } else {
                byte_value(
                    code_bytes(held, codes, four, comptime!(code.bits()), isa),
                    comptime!(element % 4),
                    code,
                    isa,
                )
            };
            out[element] = fma(raw, scale * gain, fma(scale, comptime!(-base).runtime(), offset));
        }
    }
    out
}

/// `(base, gain)` such that a code's value is `(raw - base) * gain`; one of the two is neutral.
pub fn raw_form(code: Code) -> (f32, f32) {
    match code {
        Code::Int { zero, .. } => (FIELD_BASE + f32::from(zero), 1.0),
        Code::Gf4 => (FIELD_BASE + 4.0, 1.0),
        Code::E4m3 => (0.0, 256.0),
        Code::Table(_) | Code::E5m2 => (0.0, 1.0),
    }
}

/// The [raw form](raw_form) of element `element` of the four 8-bit codes in `word`.
#[cube]
pub fn byte_value(
    word: u32,
    #[comptime] element: usize,
    #[comptime] code: Code,
    #[comptime] isa: Isa,
) -> f32 {
    let which = comptime!(element % 2);
    if comptime!(matches!(code, Code::Int { .. })) {
        field(word, comptime!(byte_of(element)), 8usize, isa)
    } else {
        let pair = word << comptime!(8 - 8 * (element / 2) as u32);
        if comptime!(code == Code::E5m2) {
            widen_half(pair & 0xff00_ff00u32, which, isa)
        } else {
            widen_half(mask_or(pair >> 1, 0x3f80_3f80u32, pair & 0x8000_8000u32, isa), which, isa)
        }
    }
}

/// The bit that a word's nibble is moved to, and the power of two whose mantissa counts units there.
fn nibble_form(index: usize) -> (usize, f32) {
    let bit = [12, 16, 8, 12, 16, 8, 12, 16][index];
    (bit, (1 << (23 - bit)) as f32)
}

/// A nibble plus that power of two. The eight of a word share two shifts.
#[cube]
fn nibble(word: u32, #[comptime] index: usize) -> f32 {
    let (bit, base) = comptime!(nibble_form(index));
    // Zero, but not a constant: NVIDIA's one instruction for masking and merging takes only one of those.
    let zero = u32::cast_from(UNIT_POS == CUBE_COUNT_Z + 2048);
    f32::reinterpret(
        shifted(word, comptime!(4 * index), bit) & comptime!(15u32 << bit)
            | (zero + comptime!(base.to_bits())),
    )
}

/// A four of codes, a byte each.
#[cube]
pub fn code_bytes(
    held: &Array<u32>,
    #[comptime] codes: usize,
    #[comptime] four: usize,
    #[comptime] bits: usize,
    #[comptime] isa: Isa,
) -> u32 {
    let (first, (word, bit)) = comptime!((planes(bits)[0], place(four, planes(bits)[0])));
    let low = shifted(held[codes + word], bit, 0usize) & comptime!(((1u32 << first) - 1) * 0x0101_0101);
    if comptime!(first < bits) {
        let (word, bit) = comptime!(place(four, bits - first));
        let mask = comptime!(((1u32 << bits) - (1 << first)) * 0x0101_0101);
        mask_or(shifted(held[codes + first + word], bit, first), mask, low, isa)
    } else {
        low
    }
}

/// Moves bit `from` of a word to bit `to`.
#[cube]
pub fn shifted(word: u32, #[comptime] from: usize, #[comptime] to: usize) -> u32 {
    if comptime!(from >= to) {
        word >> comptime!((from - to) as u32)
    } else {
        word << comptime!((to - from) as u32)
    }
}

/// [`FIELD_BASE`] plus an unsigned field of at most 8 bits, without an integer conversion.
#[cube]
fn field(word: u32, #[comptime] bit: usize, #[comptime] width: usize, #[comptime] isa: Isa) -> f32 {
    let mask = comptime!(((1u32 << width) - 1) << 8);
    f32::reinterpret(mask_or(shifted(word, bit, 8usize), mask, comptime!(FIELD_BASE.to_bits()), isa))
}

/// The number of type `kind` that starts at byte `byte` of a word.
#[cube]
fn widen(word: u32, #[comptime] byte: usize, #[comptime] kind: Scale, #[comptime] isa: Isa) -> f32 {
    let bit = comptime!(8 * byte);
    if comptime!(kind == Scale::Float(Float::F32)) {
        f32::reinterpret(word)
    } else if comptime!(kind == Scale::Float(Float::F16)) {
        widen_half(word, comptime!(byte / 2), isa)
    } else if comptime!(kind == Scale::Float(Float::Bf16)) {
        if comptime!(byte == 0) { low(word) } else { high(word) }
    } else if comptime!(kind == Scale::E5m2) {
        widen_half(shifted(word, bit, 8usize) & 0xff00, 0usize, isa)
    } else {
        f32::reinterpret(shifted(word, bit, 23usize) & 0x7f80_0000u32)
    }
}

/// The scale and offset of one run. For gf4 they apply to the code minus 4.
#[cube]
pub fn factors(
    held: &Array<u32>,
    #[comptime] at: usize,
    #[comptime] side: usize,
    #[comptime] run: usize,
    #[comptime] section: Section,
    #[comptime] isa: Isa,
) -> (f32, f32) {
    let quant = comptime!(section.quant().unwrap());
    // Negative zero is the identity of addition, so compilers drop it.
    let mut out = Vector::<f32, Const<2>>::new(-0.0f32);
    if comptime!(quant == Quant::GF4) {
        let word = held[at + 4 * side + run];
        let bits = mask_or(word << 12, 0x0f00_0000u32, word & 0xf000_0000u32, isa);
        out.insert(0usize, widen_half(bits, 1usize, isa) * -0.25f32);
    } else {
        let outer = comptime!(at + section.record_words());
        #[unroll]
        for kind in 0..comptime!(1 + usize::from(quant.offset)) {
            let byte = comptime!((2 * kind + side) * quant.scale.bytes());
            let factor = widen(held[outer + byte / 4], comptime!(byte % 4), quant.scale, isa);
            if comptime!(quant.nesting.is_some()) {
                let (bit, width) = comptime!(step_field(quant, side, 8 * run));
                let step = field(held[outer - 1], comptime!(bit + kind * width), width, isa);
                let base = comptime!(-FIELD_BASE - if quant.offset { 0.0 } else { 128.0 });
                out.insert(kind, fma(step, factor, factor * base));
            } else {
                out.insert(kind, factor);
            }
        }
    }
    (out.extract(0usize), out.extract(1usize))
}
