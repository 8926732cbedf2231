//! Rearranges rows of weights into the layout of [`crate::section`].

use crate::{
    kernels::TILE,
    section::{Section, place, planes, slot, step_field},
};
use fulmar_core::{Code, Float, Layout, Matrix, Quant, Row};

/// Packs features `first..first + 16` of a matrix with zeros past its end.
/// Returns a bound on the magnitude of their weights.
pub fn tile(
    matrix: &Matrix,
    first: usize,
    section: &Section,
    row: &mut Row,
    records: &mut [u32],
    outer: &mut [u32],
) -> f32 {
    records.fill(0);
    outer.fill(0);
    let mut bound = 0f32;
    for feature in 0..TILE.min(matrix.rows.saturating_sub(first)) {
        matrix.source.read(first + feature, row);
        bound = bound.max(match section.layout {
            Layout::Float(float) => {
                let words = section.tile_records() / TILE;
                floats(&row.codes, float, &mut records[feature * words..][..words])
            }
            Layout::Quant(quant) => {
                codes(row, quant, section, feature, records);
                factors(row, quant, section, feature, bytemuck::cast_slice_mut(outer));
                magnitude(row, quant)
            }
        });
    }
    bound
}

fn floats(from: &[u8], float: Float, to: &mut [u32]) -> f32 {
    let mut largest = 0;
    if float == Float::F32 {
        for (index, bytes) in from.as_chunks::<4>().0.iter().enumerate() {
            let word = u32::from_le_bytes(*bytes);
            to[slot(index / 8) * 8 + index % 8] = word;
            largest = largest.max(word & 0x7fff_ffff);
        }
        return f32::from_bits(largest);
    }
    let (runs, rest) = from.as_chunks::<16>();
    let mut last = [0; 16];
    last[..rest.len()].copy_from_slice(rest);
    let to: &mut [[u32; 4]] = bytemuck::cast_slice_mut(to);
    let mut place = |index: usize, run: &[u8; 16]| {
        let words: [u32; 4] = bytemuck::cast(*run);
        to[slot(index)] = words;
        let larger = |word: u32| (word & 0x7fff).max(word >> 16 & 0x7fff);
        largest =
            largest.max(larger(words[0]).max(larger(words[1]))).max(larger(words[2]).max(larger(words[3])));
    };
    runs.iter().enumerate().for_each(|(index, run)| place(index, run));
    if !rest.is_empty() {
        place(runs.len(), &last);
    }
    fulmar_core::Scale::Float(float).from_bits(largest)
}

/// A run of gf4's codes: even ones from bit 0 up, odd ones from bit 16.
#[inline(always)]
fn gather(run: u64) -> u32 {
    let lanes = |bytes: u64| {
        let fields = bytes & 0x0007_0007_0007_0007;
        let pairs = (fields | fields >> 13) & 0x0000_003f_0000_003f;
        (pairs | pairs >> 26) as u32 & 0xffff
    };
    lanes(run) | lanes(run >> 8) << 16
}

fn codes(row: &Row, quant: Quant, section: &Section, feature: usize, records: &mut [u32]) {
    let (record, side_words, side) = (section.record_words(), section.side_words(), feature / 8);
    // Where each word of the feature's first record lies; those of the next three lanes follow at a stride.
    let place = |word: usize| match word < record / 4 * 4 {
        true => (word / 4 * 128 + feature % 8 * 16 + word % 4, 4),
        false => (word * 32 + feature % 8 * 4, 1),
    };
    let at = |(first, stride), group: usize| group / 4 * 32 * record + first + group % 4 * stride;
    let places: [_; 8] = std::array::from_fn(|word| place(side * side_words + word));
    let split = match (quant.code, quant.code.bits()) {
        (Code::Gf4, _) => {
            |runs: &Runs| std::array::from_fn(|index| runs.get(index).map_or(0, |&run| gather(run)))
        }
        (_, 2) => split::<2>,
        (_, 3) => split::<3>,
        (_, 4) => split::<4>,
        (_, 5) => split::<5>,
        (_, 6) => split::<6>,
        _ => split::<8>,
    };
    let (whole, rest) = row.codes.as_chunks::<32>();
    let mut last = [0; 32];
    last[..rest.len()].copy_from_slice(rest);
    for (group, codes) in whole.iter().chain((!rest.is_empty()).then_some(&last)).enumerate() {
        let words = split(&bytemuck::cast(*codes));
        for word in 0..side_words {
            records[at(places[word], group)] = words[word];
        }
    }
    if quant.code == Code::Gf4 {
        for (run, &scale) in row.scales.iter().enumerate() {
            let scale = quant.scale.to_bits(scale);
            records[at(places[run % 4], run / 4)] |= (scale & 15) << 12 | (scale >> 4) << 28;
        }
    }
    let parts = if quant.nesting.is_some() { 32 / quant.group } else { 0 };
    for part in 0..parts {
        let ((bit, width), place) = (step_field(quant, side, part * quant.group), place(record - 1));
        for group in 0..whole.len() {
            let index = group * parts + part;
            let steps = match quant.offset {
                true => row.scale_steps[index] as u32 | (row.offset_steps[index] as u32) << width,
                false => (i32::from(row.scale_steps[index]) + 128) as u32,
            };
            records[at(place, group)] |= steps << bit;
        }
    }
}

/// A lane's 32 codes, a byte each.
type Runs = [u64; 4];

/// One side of a record.
fn split<const BITS: usize>(runs: &Runs) -> [u32; 8] {
    let mut words = [0; 8];
    for (four, codes) in bytemuck::cast::<_, [u32; 8]>(*runs).into_iter().enumerate() {
        let (bytes, mut below) = (codes & 0xff00_00ff | codes >> 8 & 0xff00 | codes << 8 & 0x00ff_0000, 0);
        for &width in const { planes(BITS) } {
            let (word, bit) = place(four, width);
            words[below + word] |= (bytes >> below & (((1 << width) - 1) * 0x0101_0101)) << bit;
            below += width;
        }
    }
    words
}

fn factors(row: &Row, quant: Quant, section: &Section, feature: usize, outer: &mut [u8]) {
    let (entry, size) = (4 * section.outer_words(), quant.scale.bytes());
    for (kind, values) in [&row.scales, &row.offsets].into_iter().enumerate().filter(|_| entry > 0) {
        for (span, &value) in values.iter().enumerate() {
            let at = (span * 8 + feature % 8) * entry + (2 * kind + feature / 8) * size;
            outer[at..at + size].copy_from_slice(&quant.scale.to_bits(value).to_le_bytes()[..size]);
        }
    }
}

fn magnitude(row: &Row, quant: Quant) -> f32 {
    let largest = |values: &[f32]| values.iter().fold(0f32, |largest, value| largest.max(value.abs()));
    let code = match quant.code {
        Code::E5m2 => 57344.0,
        Code::E4m3 => 448.0,
        Code::Gf4 => 1.0,
        Code::Table(_) => 128.0,
        Code::Int { bits, .. } => (1 << bits) as f32,
    };
    let step = quant.nesting.map_or(1, |nesting| 1 << nesting.bits) as f32;
    (largest(&row.scales) * code + largest(&row.offsets)) * step
}

/// Whether kernels can read a layout.
pub fn supports(layout: Layout) -> bool {
    let Layout::Quant(quant) = layout else { return true };
    match (quant.code, quant.nesting) {
        (Code::Gf4, _) => quant == Quant::GF4,
        (_, None) => quant.group.is_multiple_of(32),
        (_, Some(nesting)) => {
            matches!(quant.group, 16 | 32) && usize::from(nesting.bits) <= step_field(quant, 0, 0).1
        }
    }
}
