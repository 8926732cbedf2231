//! The paged cache of keys and values, laid out as operands of the [tile](crate::tile) product.

use crate::{
    input::{round, stretch},
    memory::Memory,
    simd::{LANES, Simd, magnitude},
    tile::Word,
};
use fulmar_core::{CacheFormat, DeviceError, PAGE};

/// The largest head.
pub const MAX_SIZE: usize = 512;

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    F16,
    Bf16,
    Q8,
    Fp8,
}

impl Format {
    /// f16 has three more bits than bf16, which are free unless the kernels multiply in bf16.
    pub fn of<S: Simd>(format: CacheFormat) -> Self {
        match format {
            CacheFormat::Auto if !S::BF16 => Self::F16,
            CacheFormat::Auto | CacheFormat::Bf16 => Self::Bf16,
            CacheFormat::Q8 => Self::Q8,
            CacheFormat::Fp8 => Self::Fp8,
        }
    }
}

/// The layout of one head's part of a page, in 32-bit words.
///
/// First come the keys, `[word][slot]`, a word holding consecutive elements of one key. Then come the
/// values, `[word][element]`, a word holding one element of consecutive slots. An 8-bit format ends with
/// a scale for each key and a scale for each value.
#[derive(Clone, Copy)]
pub struct HeadPage {
    pub format: Format,
    pub size: usize,
}

/// Halves. Within a vector of words, the first halves of all come before the second, as instructions
/// that widen them expect.
pub struct F16;
/// Signed bytes.
pub struct Q8;
/// Floats with a sign, four exponent bits and three mantissa bits: `2^(e - 15) * 1.m`. Without
/// subnormals and a zero they widen in a few integer operations, and the smallest is still only 2^-16
/// of a head's largest.
pub struct Fp8;

const F16_LARGEST: f32 = 65504.0;
const FP8_LARGEST: f32 = 1.875;
/// The bits of the `f32` whose code is 0.
const FP8_SMALLEST: u32 = 112 << 23;

impl Word for F16 {
    const VALUES: usize = 2;

    #[inline(always)]
    fn widen<S: Simd>(s: S, words: S::Vector, index: usize) -> S::Vector {
        let mut stored = [0.0; LANES];
        s.store(&mut stored, words);
        s.widen_f16(bytemuck::cast::<_, [[u16; LANES]; 2]>(stored)[index])
    }
}

impl Word for Q8 {
    const VALUES: usize = 4;

    #[inline(always)]
    fn widen<S: Simd>(s: S, words: S::Vector, index: usize) -> S::Vector {
        s.int_to_float(s.shift_right(s.shift_left(words, 24 - 8 * index), 24))
    }
}

impl Word for Fp8 {
    const VALUES: usize = 4;

    #[inline(always)]
    fn widen<S: Simd>(s: S, words: S::Vector, index: usize) -> S::Vector {
        let placed = s.shift_right(s.shift_left(words, 24 - 8 * index), 4);
        s.or(s.and(placed, s.splat_bits(0x87f0_0000)), s.splat_bits(FP8_SMALLEST))
    }
}

/// A float's bits without the lowest `dropped`, rounded to nearest with ties to even.
#[inline(always)]
fn shorten(value: f32, dropped: u32) -> u32 {
    // Every NaN becomes one that rounding cannot carry out of.
    let bits = if value.is_nan() { 0x7fc0_0000 } else { value.to_bits() };
    (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped
}

impl HeadPage {
    fn has_scales(self) -> bool {
        matches!(self.format, Format::Q8 | Format::Fp8)
    }

    pub fn words(self) -> usize {
        2 * (self.operand_words() + if self.has_scales() { PAGE } else { 0 })
    }

    /// Words of keys, and of values.
    pub fn operand_words(self) -> usize {
        PAGE * self.size / if self.has_scales() { 4 } else { 2 }
    }

    /// Where 16-bit value `index` of a word lies, counted in such values.
    #[inline(always)]
    fn half(self, word: usize, index: usize) -> usize {
        match self.format {
            Format::F16 => word + (word / LANES + index) * LANES,
            _ => 2 * word + index,
        }
    }

    /// # Safety
    /// `page` points to [`Self::words`] words, and nothing else is using this slot's key.
    #[inline(always)]
    pub unsafe fn write_key<S: Simd>(self, s: S, page: *mut f32, slot: usize, key: &[f32]) {
        let mut words = [0; MAX_SIZE / 2];
        let scale = self.encode(s, key, &mut words);
        // SAFETY: all of it lies in this slot of the page.
        unsafe {
            for (index, &word) in words[..self.operand_words() / PAGE].iter().enumerate() {
                if self.format == Format::F16 {
                    for (part, half) in bytemuck::cast::<_, [u16; 2]>(word).into_iter().enumerate() {
                        page.cast::<u16>().add(self.half(index * PAGE + slot, part)).write(half);
                    }
                } else {
                    page.add(index * PAGE + slot).cast::<u32>().write(word);
                }
            }
            if let Some(scale) = scale {
                page.add(2 * self.operand_words() + slot).write(scale);
            }
        }
    }

    /// `last` says that the sequence ends here. A 16-bit value that shares its words with this one is
    /// then cleared, since zero times whatever it held might not be zero.
    ///
    /// # Safety
    /// As for [`Self::write_key`], and with `last` for the next slot too.
    #[inline(always)]
    pub unsafe fn write_value<S: Simd>(self, s: S, page: *mut f32, slot: usize, value: &[f32], last: bool) {
        let mut words = [0; MAX_SIZE / 2];
        // SAFETY: all of it lies in this slot of the page, or with `last` in the next.
        unsafe {
            let values = page.add(self.operand_words());
            if let Some(scale) = self.encode(s, value, &mut words) {
                let out = values.add(slot / 4 * self.size).cast::<u8>().add(slot % 4);
                for (index, &byte) in bytemuck::cast_slice(&words)[..self.size].iter().enumerate() {
                    out.add(4 * index).write(byte);
                }
                return page.add(2 * self.operand_words() + PAGE + slot).write(scale);
            }
            let out = values.add(slot / 2 * self.size).cast::<u16>();
            for (index, &half) in bytemuck::cast_slice(&words)[..self.size].iter().enumerate() {
                out.add(self.half(index, slot % 2)).write(half);
                if last && slot.is_multiple_of(2) {
                    out.add(self.half(index, 1)).write(0);
                }
            }
        }
    }

    pub fn read_key(self, page: &[f32], slot: usize, key: &mut [f32]) {
        let byte = |index: usize| page[index / 4 * PAGE + slot].to_le_bytes()[index % 4];
        let half = |index: usize| bytemuck::cast_slice(page)[self.half(index / 2 * PAGE + slot, index % 2)];
        let scale = || page[2 * self.operand_words() + slot];
        for (index, element) in key.iter_mut().enumerate() {
            *element = match self.format {
                Format::F16 => half::f16::from_bits(half(index)).to_f32(),
                Format::Bf16 => half::bf16::from_bits(half(index)).to_f32(),
                Format::Q8 => f32::from(byte(index) as i8) * scale(),
                Format::Fp8 => {
                    let code = u32::from(byte(index));
                    f32::from_bits(code >> 7 << 31 | (code & 127) << 20 | FP8_SMALLEST) * scale()
                }
            };
        }
    }

    /// Rounds a head to consecutive elements, and returns their scale if the format has one.
    #[inline(always)]
    fn encode<S: Simd>(self, s: S, head: &[f32], words: &mut [u32]) -> Option<f32> {
        assert_eq!(head.len(), self.size);
        let halves = bytemuck::cast_slice_mut::<_, u16>(words);
        if self.format == Format::F16 {
            for (out, values) in halves.as_chunks_mut().0.iter_mut().zip(head.chunks_exact(LANES)) {
                let values = s.load(values);
                let clamped = s.min(s.splat(F16_LARGEST), s.max(s.splat(-F16_LARGEST), values));
                // Zero times an infinity is NaN, so that clamping hides no broken weight.
                *out = s.narrow_f16(s.mul_add(values, s.zero(), clamped));
            }
            return None;
        }
        if self.format == Format::Bf16 {
            for (out, &value) in halves.iter_mut().zip(head) {
                *out = shorten(value, 16) as u16;
            }
            return None;
        }
        let limit = if self.format == Format::Q8 { 127.0 } else { FP8_LARGEST };
        let largest = magnitude(head);
        let factor = stretch(largest, limit);
        for (out, &value) in bytemuck::cast_slice_mut::<_, u8>(words).iter_mut().zip(head) {
            *out = if self.format == Format::Q8 {
                round(value * factor) as u8
            } else {
                let code = shorten(value.abs() * factor, 20).saturating_sub(FP8_SMALLEST >> 20);
                (value.to_bits() >> 31 << 7 | code.min(127)) as u8
            };
        }
        Some(largest / limit)
    }
}

/// Pages are mapped together in slabs of about this size, so that even small ones get huge pages.
const SLAB_BYTES: usize = 32 << 20;

/// One pool's pages. A page holds `[layer][head]` of [`HeadPage`]s.
#[derive(Default)]
pub struct Pages {
    /// Words in a page.
    pub words: usize,
    slabs: Vec<Memory>,
    /// Where each page starts: its slab, and its word there.
    places: Vec<(usize, usize)>,
}

impl Pages {
    /// Bytes held once there are at least `count` pages.
    pub fn bytes(&self, count: usize) -> u64 {
        4 * self.words as u64 * self.places.len().max(count) as u64
    }

    pub fn grow(&mut self, count: usize, poison: bool) -> Result<(), DeviceError> {
        let per_slab = SLAB_BYTES.div_ceil(4 * self.words.max(1));
        for page in self.places.len()..count {
            if page % per_slab == 0 {
                self.slabs.push(Memory::new(per_slab * 4 * self.words)?);
            }
            self.places.push((page / per_slab, page % per_slab * self.words));
            if poison {
                self.page_mut(page as u32).fill(f32::from_bits(u32::MAX));
            }
        }
        Ok(())
    }

    pub fn page(&self, number: u32) -> &[f32] {
        // SAFETY: the page lies in a slab that we own.
        unsafe { std::slice::from_raw_parts(self.page_pointer(number), self.words) }
    }

    pub fn page_mut(&mut self, number: u32) -> &mut [f32] {
        // SAFETY: as above, and we have it exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.page_pointer(number), self.words) }
    }

    /// The start of a page. Tasks may write separate slots through it while nothing reads the page.
    pub fn page_pointer(&self, number: u32) -> *mut f32 {
        let (slab, word) = self.places[number as usize];
        self.slabs[slab].pointer().cast::<f32>().wrapping_add(word)
    }

    pub fn copy(&mut self, from: u32, to: u32) {
        // SAFETY: both are whole pages, and we have them exclusively.
        unsafe { self.page_pointer(from).copy_to(self.page_pointer(to), self.words) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Isa, isa::with_simd};

    #[test]
    fn an_f16_key_keeps_eleven_bits_and_saturates_but_stays_broken() {
        let layout = HeadPage { format: Format::F16, size: 32 };
        let mut key = [1.0 + 1.0 / 1024.0; 32];
        key[..3].copy_from_slice(&[f32::INFINITY, 1e6, -1e6]);
        for isa in Isa::available() {
            let (mut page, mut read) = (vec![0.0; layout.words()], [0.0; 32]);
            // SAFETY: the page is whole, and ours.
            with_simd!(isa, |s| unsafe { layout.write_key(s, page.as_mut_ptr(), 17, &key) });
            layout.read_key(&page, 17, &mut read);
            assert!(read[0].is_nan(), "{isa}");
            assert_eq!((&read[1..3], &read[3..]), (&[F16_LARGEST, -F16_LARGEST][..], &key[3..]), "{isa}");
        }
    }
}
