//! GGUF's quantised types. One table says where each type keeps its bits, for reading and writing alike.

use crate::weights::{Rows, eight_codes, mxfp4_scale};
use fulmar_core::{Layout, Matrix, Quant, Row, Scale, Source};
use half::f16;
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
/// lowest `bits` bits, the next `run` values in the bits above those, and so on.
#[derive(Debug)]
struct Plane {
    at: usize,
    bits: usize,
    run: usize,
    /// The place of these bits in the value.
    shift: u32,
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

const fn plane(at: usize, bits: usize, run: usize, shift: u32) -> Plane {
    Plane { at, bits, run, shift }
}

macro_rules! block_types {
    ($($name:ident = $id:literal, $scale:literal, [$($plane:tt),*], $steps:expr;)*) => {
        [$(BlockType {
            id: $id,
            name: stringify!($name),
            quant: Quant::$name,
            scale: $scale,
            codes: &[$(plane $plane),*],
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
    Q3_K = 11, 108, [(32, 2, 32, 0), (0, 1, 32, 2)], Steps::Biased(&[plane(96, 4, 8, 0), plane(104, 2, 4, 4)]);
    Q4_K = 12, 0, [(16, 4, 32, 0)], Steps::SixBit;
    Q5_K = 13, 0, [(48, 4, 32, 0), (16, 1, 32, 4)], Steps::SixBit;
    Q6_K = 14, 208, [(0, 4, 64, 0), (128, 2, 32, 4)], Steps::Bytes(192);
    IQ4_NL = 20, 0, [(2, 4, 16, 0)], Steps::None;
    IQ4_XS = 23, 0, [(8, 4, 16, 0)], Steps::Biased(&[plane(4, 4, 1, 0), plane(2, 2, 1, 4)]);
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

    /// Q8_0 stores signed bytes, which differ from codes in their top bit.
    fn code_flip(&self) -> u8 {
        if self.quant == Quant::Q8_0 { 0x80 } else { 0 }
    }

    fn unpack(&self, data: &[u8], out: &mut Row) {
        let (size, groups) = (self.bytes(), self.groups());
        out.codes.fill(self.code_flip());
        self.codes.iter().for_each(|plane| plane.unpack(data, size, &mut out.codes, self.quant.span()));
        let half = |bytes: &[u8]| f16::from_le_bytes([bytes[0], bytes[1]]).to_f32();
        for (scale, block) in out.scales.iter_mut().zip(data.chunks_exact(size)) {
            let stored = &block[self.scale..];
            *scale = if self.quant.scale == Scale::Exponent { mxfp4_scale(stored[0]) } else { half(stored) };
        }
        for (offset, block) in out.offsets.iter_mut().zip(data.chunks_exact(size)) {
            *offset = self.offset_sign() * half(&block[self.scale + 2..]);
        }

        let scales: &mut [u8] = bytemuck::cast_slice_mut(&mut out.scale_steps);
        let offsets: &mut [u8] = bytemuck::cast_slice_mut(&mut out.offset_steps);
        for (first, block) in (0..scales.len()).step_by(groups).zip(data.chunks_exact(size)) {
            let scales = &mut scales[first..][..groups];
            match self.steps {
                Steps::None => {}
                Steps::Biased(planes) => {
                    scales.fill(0);
                    planes.iter().for_each(|plane| plane.unpack(block, size, scales, groups));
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
        let (span, groups) = (self.quant.span(), self.groups());
        let scales: &[u8] = bytemuck::cast_slice(&row.scale_steps);
        let offsets: &[u8] = bytemuck::cast_slice(&row.offset_steps);
        data.fill(0);
        for (index, block) in data.chunks_exact_mut(self.bytes()).enumerate() {
            let (codes, flip) = (&row.codes[index * span..][..span], self.code_flip());
            self.codes.iter().for_each(|plane| plane.pack(codes, |code| code ^ flip, block));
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
                    planes.iter().for_each(|plane| plane.pack(scales, |step| step.wrapping_add(32), block));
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

impl Plane {
    /// XORs this plane of each `size`-byte block into that block's `count` values.
    fn unpack(&self, data: &[u8], size: usize, values: &mut [u8], count: usize) {
        // With its shape known at compile time, each loop becomes a few vector instructions.
        let unpack = match (self.bits, self.run) {
            (1, 1) => Self::unpack_as::<1, 1>,
            (1, 32) => Self::unpack_as::<1, 32>,
            (2, 1) => Self::unpack_as::<2, 1>,
            (2, 4) => Self::unpack_as::<2, 4>,
            (2, 32) => Self::unpack_as::<2, 32>,
            (4, 1) => Self::unpack_as::<4, 1>,
            (4, 8) => Self::unpack_as::<4, 8>,
            (4, 16) => Self::unpack_as::<4, 16>,
            (4, 32) => Self::unpack_as::<4, 32>,
            (4, 64) => Self::unpack_as::<4, 64>,
            (8, 32) => Self::unpack_as::<8, 32>,
            shape => unreachable!("no type has a plane of {shape:?}"),
        };
        unpack(self, data, size, values, count);
    }

    fn unpack_as<const BITS: usize, const RUN: usize>(
        &self,
        data: &[u8],
        size: usize,
        values: &mut [u8],
        count: usize,
    ) {
        let shift = self.shift;
        for (block, values) in data.chunks_exact(size).zip(values.chunks_exact_mut(count)) {
            let runs = block[self.at..].as_chunks::<RUN>().0;
            for (run, values) in runs.iter().zip(values.chunks_exact_mut(RUN * 8 / BITS)) {
                if (BITS, RUN) == (1, 1) {
                    let word = u64::from_le_bytes(eight_codes(&[run[0]])) << shift;
                    let before = u64::from_le_bytes(values.try_into().expect("a byte has eight bits"));
                    values.copy_from_slice(&(before ^ word).to_le_bytes());
                    continue;
                }
                for (field, values) in values.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
                    for (value, byte) in values.iter_mut().zip(run) {
                        *value ^= (byte >> (field * BITS) & u8::MAX >> (8 - BITS)) << shift;
                    }
                }
            }
        }
    }

    /// ORs this plane of one block's `stored` values into the block.
    fn pack(&self, values: &[u8], stored: impl Fn(u8) -> u8, block: &mut [u8]) {
        let Self { at, bits, run, shift } = *self;
        if (bits, shift) == (8, 0) {
            return block[at..].iter_mut().zip(values).for_each(|(byte, &value)| *byte = stored(value));
        }
        for (bytes, values) in block[at..].chunks_mut(run).zip(values.chunks(run * 8 / bits)) {
            for (field, values) in values.chunks(run).enumerate() {
                for (byte, &value) in bytes.iter_mut().zip(values) {
                    *byte |= (stored(value) >> shift & u8::MAX >> (8 - bits)) << (field * bits);
                }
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
