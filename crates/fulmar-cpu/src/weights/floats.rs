//! Row-major floats of 8 to 32 bits. A matrix that lies in a mapped file is used where it is.

use super::{Patch, page_in, read_rows};
use crate::{
    input::{DEPTH, Encoding, Input},
    memory::{Disjoint, Memory},
    pool::Pool,
    simd::{LANES, LINE, Simd},
};
use fulmar_core::{Code, DeviceError, Float, Layout, Matrix, Phase, Source};
use std::sync::Arc;

/// Element types, as constants that kernels are specialised on.
const F32: u8 = 0;
const F16: u8 = 1;
pub const BF16: u8 = 2;
const E4M3: u8 = 3;
const E5M2: u8 = 4;

pub struct Floats {
    element: u8,
    pub rows: usize,
    pub cols: usize,
    storage: Storage,
    /// For 8-bit floats, `[row][column >> scale_shift]`.
    scales: Vec<f32>,
    scale_shift: u32,
}

enum Storage {
    InPlace(Arc<dyn Source>),
    Copied(Memory),
}

const fn element_bytes(element: u8) -> usize {
    match element {
        F32 => 4,
        F16 | BF16 => 2,
        _ => 1,
    }
}

impl Floats {
    pub fn load(matrix: &Matrix, pool: &Pool) -> Result<Self, DeviceError> {
        let Matrix { rows, cols, layout, ref source } = *matrix;
        let (element, quant) = match layout {
            Layout::Float(Float::F32) => (F32, None),
            Layout::Float(Float::F16) => (F16, None),
            Layout::Float(Float::Bf16) => (BF16, None),
            Layout::Quant(quant) => (if quant.code == Code::E4m3 { E4M3 } else { E5M2 }, Some(quant)),
        };
        if quant.is_some_and(|quant| quant.offset) {
            return Err(DeviceError::Unusable("the CPU has no kernel for 8-bit floats with offsets".into()));
        }
        let scale_shift = quant.map_or(0, |quant| quant.group.trailing_zeros());
        let per_row = quant.map_or(0, |_| cols.div_ceil(1 << scale_shift));
        let (stride, mut scales) = (cols * element_bytes(element), vec![0.0; rows * per_row]);
        let storage = if let Some(bytes) = source.contiguous().filter(|_| quant.is_none()) {
            page_in(bytes, pool);
            Storage::InPlace(source.clone())
        } else {
            let mut memory = Memory::new(rows * stride)?;
            let (codes, scales) = (Disjoint::new(&mut memory), Disjoint::new(&mut scales));
            // The kernels widen e4m3 through a half, which leaves it 2^8 too small.
            let gain = if element == E4M3 { 256.0 } else { 1.0 };
            read_rows(matrix, pool, 32, |rows| {
                let mut buffer = matrix.row_buffer();
                for row in rows {
                    source.read(row, &mut buffer);
                    // SAFETY: each row belongs to one task.
                    let (codes, scales) =
                        unsafe { (codes.part(row * stride, stride), scales.part(row * per_row, per_row)) };
                    codes.copy_from_slice(&buffer.codes);
                    let Some(quant) = quant else { continue };
                    for (index, scale) in scales.iter_mut().enumerate() {
                        *scale = gain * buffer.factors(quant, (index << scale_shift) / quant.group).0;
                    }
                }
            });
            Storage::Copied(memory)
        };
        Ok(Self { element, rows, cols, storage, scales, scale_shift })
    }

    pub fn encoding<S: Simd>(&self) -> Encoding {
        if S::BF16 && self.element == BF16 { Encoding::Bf16 } else { Encoding::F32 }
    }

    pub fn multiply<S: Simd>(&self, s: S, phase: Phase, input: &Input, patch: Patch, scratch: &mut [f32]) {
        match self.element {
            F32 => Kernel::<S, F32>::new(s, self).multiply(phase, input, patch, scratch),
            F16 => Kernel::<S, F16>::new(s, self).multiply(phase, input, patch, scratch),
            BF16 => Kernel::<S, BF16>::new(s, self).multiply(phase, input, patch, scratch),
            E4M3 => Kernel::<S, E4M3>::new(s, self).multiply(phase, input, patch, scratch),
            _ => Kernel::<S, E5M2>::new(s, self).multiply(phase, input, patch, scratch),
        }
    }
}

/// Reads rows in *chunks*: as many columns as make one vector.
#[derive(Clone, Copy)]
pub struct Kernel<'a, S, const ELEMENT: u8> {
    pub s: S,
    pub matrix: &'a Floats,
    pub bytes: &'a [u8],
    /// Bytes and scales per row.
    pub stride: usize,
    scale_stride: usize,
}

impl<'a, S: Simd, const ELEMENT: u8> Kernel<'a, S, ELEMENT> {
    pub const PAIRED: bool = S::BF16 && ELEMENT == BF16;
    pub const WIDENS_BF16: bool = !S::BF16 && ELEMENT == BF16;
    pub const CHUNK_COLUMNS: usize = if Self::PAIRED { 2 * LANES } else { LANES };
    pub const CHUNK_BYTES: usize = Self::CHUNK_COLUMNS * element_bytes(ELEMENT);
    /// Chunks in a block of the input.
    pub const BLOCK: usize = DEPTH / LANES;

    fn new(s: S, matrix: &'a Floats) -> Self {
        let bytes = match &matrix.storage {
            Storage::InPlace(source) => source.contiguous().unwrap_or_default(),
            Storage::Copied(memory) => memory,
        };
        let stride = matrix.cols * element_bytes(ELEMENT);
        assert_eq!(bytes.len(), matrix.rows * stride);
        Self { s, matrix, bytes, stride, scale_stride: matrix.cols.div_ceil(1 << matrix.scale_shift) }
    }

    fn multiply(self, phase: Phase, input: &Input, patch: Patch, scratch: &mut [f32]) {
        match phase {
            Phase::Prefill => self.panel_product(input, patch, scratch),
            Phase::Decode => self.dot_products(input, patch),
        }
    }

    /// Where a chunk starts. Features past the last repeat it.
    #[inline(always)]
    pub fn offset(self, feature: usize, chunk: usize) -> usize {
        feature.min(self.matrix.rows - 1) * self.stride + chunk * Self::CHUNK_BYTES
    }

    /// A chunk that starts inside the row.
    ///
    /// # Safety
    /// With `WHOLE`, the chunk also ends inside the row. Otherwise the rest is zero.
    #[inline(always)]
    pub unsafe fn chunk<const WHOLE: bool>(self, feature: usize, chunk: usize) -> S::Vector {
        let (s, feature) = (self.s, feature.min(self.matrix.rows - 1));
        let start = self.offset(feature, chunk);
        let mut padded = [0; LINE];
        if !WHOLE {
            let rest = &self.bytes[start..(feature + 1) * self.stride];
            let len = rest.len().min(Self::CHUNK_BYTES);
            padded[..len].copy_from_slice(&rest[..len]);
        }
        // SAFETY: a whole chunk is readable at `at`, and each column of 8-bit floats has a scale.
        unsafe {
            let at = if WHOLE { self.bytes.as_ptr().add(start) } else { padded.as_ptr() };
            match ELEMENT {
                F16 => s.widen_f16(at.cast::<[u16; LANES]>().read_unaligned()),
                BF16 if Self::WIDENS_BF16 => s.widen_bf16(at.cast::<[u16; LANES]>().read_unaligned()),
                F32 | BF16 => s.read(at),
                _ => {
                    let mut halves = [0; LANES];
                    for lane in 0..LANES {
                        let code = i16::from(*at.add(lane) as i8) as u16;
                        halves[lane] = if ELEMENT == E4M3 { code << 7 & 0xbf80 } else { code << 8 };
                    }
                    let index = feature * self.scale_stride + ((chunk * LANES) >> self.matrix.scale_shift);
                    s.mul(s.widen_f16(halves), s.splat(*self.matrix.scales.get_unchecked(index)))
                }
            }
        }
    }
}
