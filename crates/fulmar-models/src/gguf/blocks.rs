//! GGUF's quantised types. One table says where each type keeps its bits, for reading and writing alike.

use crate::weights::{Rows, eight_codes, mxfp4_scale};
use fulmar_core::{Layout, Matrix, Quant, Row, Scale, Source, host::vectorised};
use half::{f16, slice::HalfFloatSliceExt};
use std::ops::Range;

/// A block holds [`Quant::span`] weights. Positions are bytes from its start.
#[derive(Debug)]
pub(crate) struct BlockType {
    pub id: u32,
    pub name: &'static str,
    pub quant: Quant,
    /// Where the scale is. The offset, if there is one, follows it.
    scale: usize,
    codes: &'static [Plane],
    steps: Steps,
}

/// Some of the bits of each of a block's values.
///
/// The plane is a series of runs of `run` bytes. A run holds `run` consecutive values in its bytes'
/// lowest `bits` bits, the next `run` values in the bits above those, and so on. They lie `shift` bits up in
/// the value. Eight bits are a signed byte, which differs from a code in its top bit.
#[derive(Debug)]
struct Plane {
    at: usize,
    /// These two take blocks, their size and the values. They are compiled for the plane's shape, so that
    /// each loop becomes a few vector instructions.
    unpack: fn(&Self, &[u8], usize, &mut [u8]),
    pack: fn(&Self, &mut [u8], usize, &[u8]),
}

/// How a nested type stores its groups' steps.
#[derive(Debug)]
enum Steps {
    None,
    /// Scale steps plus 32.
    Biased(&'static [Plane]),
    /// Scale steps as signed bytes, from here on.
    Bytes(usize),
    /// The block starts with a byte per group: the scale step, and the offset step above it.
    Nibbles,
    /// Twelve bytes from position 4. The first eight hold the scale steps, then the offset steps, of
    /// groups 0 to 3. Their top two bits extend the nibbles that the last four hold for groups 4 to 7.
    SixBit,
}

/// Planes of `count` values a block, lowest bits first.
macro_rules! planes {
    ($count:expr, [$(($at:literal, $bits:literal, $run:literal, $shift:literal)),*]) => {
        &[$(Plane {
            at: $at,
            unpack: Plane::unpack_as::<$bits, $run, $shift, { $count }>,
            pack: Plane::pack_as::<$bits, $run, $shift, { $count }>,
        }),*]
    };
}

macro_rules! block_types {
    ($($name:ident = $id:literal, $scale:literal, $planes:tt, $steps:expr;)*) => {
        [$(BlockType {
            id: $id,
            name: stringify!($name),
            quant: Quant::$name,
            scale: $scale,
            codes: planes!(Quant::$name.span(), $planes),
            steps: $steps,
        }),*]
    };
}

pub(crate) static BLOCK_TYPES: [BlockType; 13] = block_types! {
    // Name = id, scale, planes of codes as (at, bits, run, shift), steps.
    Q4_0 = 2, 0, [(2, 4, 16, 0)], Steps::None;
    Q4_1 = 3, 0, [(4, 4, 16, 0)], Steps::None;
    Q5_0 = 6, 0, [(6, 4, 16, 0), (2, 1, 1, 4)], Steps::None;
    Q5_1 = 7, 0, [(8, 4, 16, 0), (4, 1, 1, 4)], Steps::None;
    Q8_0 = 8, 0, [(2, 8, 32, 0)], Steps::None;
    Q2_K = 10, 80, [(16, 2, 32, 0)], Steps::Nibbles;
    Q3_K = 11, 108, [(32, 2, 32, 0), (0, 1, 32, 2)], Steps::Biased(planes!(16, [(96, 4, 8, 0), (104, 2, 4, 4)]));
    Q4_K = 12, 0, [(16, 4, 32, 0)], Steps::SixBit;
    Q5_K = 13, 0, [(48, 4, 32, 0), (16, 1, 32, 4)], Steps::SixBit;
    Q6_K = 14, 208, [(0, 4, 64, 0), (128, 2, 32, 4)], Steps::Bytes(192);
    IQ4_NL = 20, 0, [(2, 4, 16, 0)], Steps::None;
    IQ4_XS = 23, 0, [(8, 4, 16, 0)], Steps::Biased(planes!(8, [(4, 4, 1, 0), (2, 2, 1, 4)]));
    MXFP4 = 39, 0, [(1, 4, 16, 0)], Steps::None;
};

impl PartialEq for BlockType {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl BlockType {
    pub fn bytes(&self) -> usize {
        Layout::Quant(self.quant).row_bytes(self.quant.span())
    }

    /// `cols` is a whole number of blocks, and each of `stored`'s rows has that many.
    pub fn matrix(&'static self, rows: usize, cols: usize, stored: Rows) -> Matrix {
        Matrix::new(rows, cols, Layout::Quant(self.quant), Blocks { kind: self, stored })
    }

    fn groups(&self) -> usize {
        self.quant.span() / self.quant.group
    }

    /// Nested types subtract what they store, where the others add it.
    fn offset_sign(&self) -> f32 {
        if self.quant.nesting.is_some() { -1.0 } else { 1.0 }
    }

    fn unpack(&self, data: &[u8], out: &mut Row) {
        let (size, groups) = (self.bytes(), self.groups());
        self.codes.iter().for_each(|plane| (plane.unpack)(plane, data, size, &mut out.codes));
        if self.quant.scale == Scale::Exponent {
            for (scale, block) in out.scales.iter_mut().zip(data.chunks_exact(size)) {
                *scale = mxfp4_scale(block[self.scale]);
            }
        } else {
            halves(data, size, self.scale, &mut out.scales);
            halves(data, size, self.scale + 2, &mut out.offsets);
            out.offsets.iter_mut().for_each(|offset| *offset *= self.offset_sign());
        }

        let scales: &mut [u8] = bytemuck::cast_slice_mut(&mut out.scale_steps);
        let offsets: &mut [u8] = bytemuck::cast_slice_mut(&mut out.offset_steps);
        for (first, block) in (0..scales.len()).step_by(groups).zip(data.chunks_exact(size)) {
            let scales = &mut scales[first..][..groups];
            match self.steps {
                Steps::None => {}
                Steps::Biased(planes) => {
                    planes.iter().for_each(|plane| (plane.unpack)(plane, block, size, scales));
                    scales.iter_mut().for_each(|step| *step = step.wrapping_sub(32));
                }
                Steps::Bytes(at) => scales.copy_from_slice(&block[at..][..groups]),
                Steps::Nibbles => {
                    for ((scale, offset), byte) in scales.iter_mut().zip(&mut offsets[first..]).zip(block) {
                        (*scale, *offset) = (byte & 15, byte >> 4);
                    }
                }
                Steps::SixBit => {
                    for (steps, at, nibble) in [(scales, 4, 0), (&mut offsets[first..], 8, 4)] {
                        for i in 0..4 {
                            steps[i] = block[at + i] & 63;
                            steps[i + 4] = block[12 + i] >> nibble & 15 | block[at + i] >> 6 << 4;
                        }
                    }
                }
            }
        }
    }

    /// Writes a row of this type's layout as blocks.
    pub fn pack(&self, row: &Row, data: &mut [u8]) {
        let (size, groups) = (self.bytes(), self.groups());
        let scales: &[u8] = bytemuck::cast_slice(&row.scale_steps);
        let offsets: &[u8] = bytemuck::cast_slice(&row.offset_steps);
        data.fill(0);
        self.codes.iter().for_each(|plane| (plane.pack)(plane, data, size, &row.codes));
        for (index, block) in data.chunks_exact_mut(size).enumerate() {
            if self.quant.scale == Scale::Exponent {
                block[self.scale] = (Scale::Exponent.to_bits(row.scales[index]) as u8).saturating_add(1);
            } else {
                let offset = row.offsets.get(index).map(|offset| self.offset_sign() * offset);
                let halves = block[self.scale..].as_chunks_mut().0.iter_mut();
                for (half, value) in halves.zip([row.scales[index]].into_iter().chain(offset)) {
                    *half = f16::from_f32(value).to_le_bytes();
                }
            }

            let own = |steps| <[u8]>::get(steps, index * groups..(index + 1) * groups).unwrap_or_default();
            let (scales, offsets) = (own(scales), own(offsets));
            match self.steps {
                Steps::None => {}
                Steps::Biased(planes) => {
                    let biased = &mut [0; 16][..groups];
                    biased.iter_mut().zip(scales).for_each(|(biased, step)| *biased = step.wrapping_add(32));
                    planes.iter().for_each(|plane| (plane.pack)(plane, block, size, biased));
                }
                Steps::Bytes(at) => block[at..][..groups].copy_from_slice(scales),
                Steps::Nibbles => (0..groups).for_each(|i| block[i] = scales[i] | offsets[i] << 4),
                Steps::SixBit => {
                    for (steps, at, nibble) in [(scales, 4, 0), (offsets, 8, 4)] {
                        for i in 0..4 {
                            block[at + i] = steps[i] | steps[i + 4] >> 4 << 6;
                            block[12 + i] |= (steps[i + 4] & 15) << nibble;
                        }
                    }
                }
            }
        }
    }
}

/// Widens the half at `at` in each block of `size` bytes.
fn halves(data: &[u8], size: usize, at: usize, out: &mut [f32]) {
    const RUN: usize = 64;
    for (run, out) in out.chunks_mut(RUN).enumerate() {
        let mut halves = [f16::ZERO; RUN];
        for (index, half) in (run * RUN..).zip(&mut halves[..out.len()]) {
            *half = f16::from_le_bytes(*data[index * size + at..].first_chunk().expect("it is in the block"));
        }
        halves[..out.len()].convert_to_f32_slice(out);
    }
}

impl Plane {
    /// The lowest plane overwrites the values, and the others add their bits.
    fn unpack_as<const BITS: usize, const RUN: usize, const SHIFT: usize, const COUNT: usize>(
        &self,
        data: &[u8],
        size: usize,
        values: &mut [u8],
    ) {
        let (at, flip) = (self.at, if BITS == 8 { 0x80 } else { 0 });
        vectorised(
            #[inline(always)]
            move || {
                for (index, values) in values.as_chunks_mut::<COUNT>().0.iter_mut().enumerate() {
                    let runs = data[index * size + at..][..COUNT * BITS / 8].as_chunks::<RUN>().0;
                    if (BITS, RUN) == (1, 1) {
                        for (run, values) in runs.iter().zip(values.as_chunks_mut().0) {
                            let word = u64::from_le_bytes(eight_codes(run)) << SHIFT;
                            *values = (u64::from_le_bytes(*values) | word).to_le_bytes();
                        }
                        continue;
                    }
                    for (part, values) in values.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
                        let (run, field) = (runs[part / (8 / BITS)], part % (8 / BITS));
                        let mut sums = if SHIFT == 0 { [flip; RUN] } else { *values };
                        for i in 0..RUN {
                            sums[i] ^= (run[i] >> (field * BITS) & u8::MAX >> (8 - BITS)) << SHIFT;
                        }
                        *values = sums;
                    }
                }
            },
        );
    }

    fn pack_as<const BITS: usize, const RUN: usize, const SHIFT: usize, const COUNT: usize>(
        &self,
        data: &mut [u8],
        size: usize,
        values: &[u8],
    ) {
        for (index, values) in values.as_chunks::<COUNT>().0.iter().enumerate() {
            let runs = data[index * size + self.at..][..COUNT * BITS / 8].as_chunks_mut::<RUN>().0;
            for (run, fields) in runs.iter_mut().zip(values.as_chunks::<RUN>().0.chunks_exact(8 / BITS)) {
                let mut bytes = [if BITS == 8 { 0x80 } else { 0 }; RUN];
                for (field, values) in fields.iter().enumerate() {
                    for i in 0..RUN {
                        bytes[i] ^= (values[i] >> SHIFT & u8::MAX >> (8 - BITS)) << (field * BITS);
                    }
                }
                *run = bytes;
            }
        }
    }
}

struct Blocks {
    kind: &'static BlockType,
    stored: Rows,
}

impl Source for Blocks {
    fn read(&self, row: usize, out: &mut Row) {
        self.kind.unpack(&self.stored[row], out);
    }

    fn stored(&self) -> Option<&[u8]> {
        Some(self.stored.all())
    }

    fn release(&self, rows: Range<usize>) {
        self.stored.release(&rows);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{gguf::header, tensors::Tensors};
    use std::path::Path;

    #[test]
    fn random_blocks_decode_as_the_gguf_package_does_and_pack_again() {
        let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/formats/blocks.gguf");
        let mut tensors = Tensors::new(&file);
        header::read(&file, &mut tensors).unwrap();
        for kind in &BLOCK_TYPES {
            let matrix = tensors.matrix(kind.name, &[2, 512]).unwrap();
            let decoded = tensors.matrix(&format!("{}.decoded", kind.name), &[2, 512]).unwrap();
            let stored = Rows::new(tensors.get(kind.name).unwrap().bytes.clone(), 2);
            let (mut row, mut packed) = (matrix.row_buffer(), stored[0].to_vec());
            for index in 0..2 {
                assert_eq!(matrix.row(index), decoded.row(index), "{}", kind.name);
                matrix.source.read(index, &mut row);
                kind.pack(&row, &mut packed);
                assert_eq!(packed, stored[index], "{}", kind.name);
            }
        }
    }
}
