//! The small instruction trait that every loop is written over, and arithmetic built from it.
//!
//! A vector always has 16 lanes of 32 bits, so data layouts are the same everywhere: it is one
//! register with AVX-512, two with AVX2 and four with NEON.
//!
//! Code gets the target's instructions only when it is inlined into [`Simd::enter`]. So functions and
//! closures that touch vectors are `#[inline(always)]`, and use plain loops instead of adapters.

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;

use std::f32::consts::LOG2_E;

pub const LANES: usize = 16;
/// Bytes in a vector, and in a cache line.
pub const LINE: usize = 64;
pub const MAX_STREAMS: usize = 4;

/// Proof that the processor has an instruction set.
pub trait Simd: Copy + Send + Sync + 'static {
    /// Each operation reads the lanes as floats or as integers, as its name says.
    type Vector: Copy;

    /// Whether 32 whole vectors fit in registers.
    const ROOMY: bool = false;
    /// Whether [`Self::dot_bf16`] and [`Self::pack_bf16`] exist.
    const BF16: bool = false;
    /// Whether [`Self::dot_bytes`] reads weights as unsigned.
    const UNSIGNED_WEIGHTS: bool = false;
    /// Whether [`Self::dot_bytes`] passes through 16-bit sums, which are faster the longer they last.
    const NARROW_DOT: bool = false;
    /// Runs of memory that decoding reads side by side, up to [`MAX_STREAMS`]. Some processors are fastest
    /// with one, fetched ahead by software; others with several, left to the hardware.
    const STREAMS: usize = 1;
    /// The same for float weights, which are read where they lie in their file: 1, 2 or 4.
    const FLOAT_STREAMS: usize = Self::STREAMS;

    /// Runs `body`, which must be an `#[inline(always)]` closure, with these instructions enabled.
    fn enter<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat_bits(self, bits: u32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// NaN where `b` is.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// NaN where `b` is.
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sum(self, a: Self::Vector) -> f32;
    fn largest(self, a: Self::Vector) -> f32;

    fn and(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn or(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn shift_left(self, a: Self::Vector, bits: usize) -> Self::Vector;
    /// Copies the sign bit.
    fn shift_right(self, a: Self::Vector, bits: usize) -> Self::Vector;
    fn int_to_float(self, a: Self::Vector) -> Self::Vector;
    /// `a0 b0 a1 b1 ... a15 b15`.
    fn interleave(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];
    /// Replaces each byte, which is below 16, by that entry of the table.
    fn look_up(self, table: [u8; 16], indices: Self::Vector) -> Self::Vector;

    fn low_bytes(self, a: Self::Vector) -> [u8; LANES];
    /// Sign-extends to integers.
    fn widen_i8(self, bytes: [u8; LANES]) -> Self::Vector;
    fn widen_bf16(self, values: [u16; LANES]) -> Self::Vector;
    fn widen_f16(self, values: [u16; LANES]) -> Self::Vector;
    /// Rounds to nearest, with ties to even.
    fn narrow_f16(self, a: Self::Vector) -> [u16; LANES];

    /// Adds to each lane of `sums` the products of its four bytes of `weights` and of `inputs`, which
    /// are signed. A chain of calls starts from [`Self::begin_dot`] and ends in [`Self::end_dot`].
    ///
    /// With [`Self::NARROW_DOT`], the products of each pair of bytes must add up to an `i16`; with
    /// `NARROW` too, so must that pair's products over the whole chain.
    fn dot_bytes<const NARROW: bool>(
        self,
        sums: Self::Vector,
        weights: Self::Vector,
        inputs: Self::Vector,
    ) -> Self::Vector;

    #[inline(always)]
    fn begin_dot<const NARROW: bool>(self, start: Self::Vector) -> Self::Vector {
        start
    }

    /// The chain's products plus the `start` it began with, as integers.
    #[inline(always)]
    fn end_dot<const NARROW: bool>(self, sums: Self::Vector, _start: Self::Vector) -> Self::Vector {
        sums
    }

    /// Adds to each lane of `sums` the products of its two bf16 values of `a` and of `b`.
    fn dot_bf16(self, _sums: Self::Vector, _a: Self::Vector, _b: Self::Vector) -> Self::Vector {
        unreachable!("callers check `BF16`")
    }

    /// Rounds 32 floats to bf16, in order.
    fn pack_bf16(self, _low: Self::Vector, _high: Self::Vector) -> Self::Vector {
        unreachable!("callers check `BF16`")
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        self.splat_bits(value.to_bits())
    }

    #[inline(always)]
    fn zero(self) -> Self::Vector {
        self.splat_bits(0)
    }

    /// # Safety
    /// `at` points to 64 readable bytes, with any alignment.
    #[inline(always)]
    unsafe fn read<T>(self, at: *const T) -> Self::Vector {
        const { assert!(size_of::<Self::Vector>() == LINE) };
        // SAFETY: the caller vouches for the memory, and any bits are a vector.
        unsafe { at.cast::<Self::Vector>().read_unaligned() }
    }

    /// # Safety
    /// `at` points to 64 writable bytes, with any alignment.
    #[inline(always)]
    unsafe fn write(self, at: *mut f32, vector: Self::Vector) {
        // SAFETY: the caller vouches for the memory.
        unsafe { at.cast::<Self::Vector>().write_unaligned(vector) }
    }

    /// The first 16 values.
    #[inline(always)]
    fn load(self, values: &[f32]) -> Self::Vector {
        // SAFETY: the slice has 16 floats.
        unsafe { self.read(values[..LANES].as_ptr()) }
    }

    /// Overwrites the first 16 values.
    #[inline(always)]
    fn store(self, out: &mut [f32], vector: Self::Vector) {
        // SAFETY: the slice has 16 floats.
        unsafe { self.write(out[..LANES].as_mut_ptr(), vector) }
    }

    /// One step of a product whose lanes hold two bf16 values if `paired`, else one float.
    #[inline(always)]
    fn accumulate(self, paired: bool, sums: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        if paired { self.dot_bf16(sums, a, b) } else { self.mul_add(a, b, sums) }
    }

    /// `e^x` to about six digits; exactly 1 at 0, exactly 0 below -88, and at most `2^127`.
    #[inline(always)]
    fn exp(self, x: Self::Vector) -> Self::Vector {
        // Adding this leaves the nearest integer, plus the exponent's bias, in the low bits.
        let rounder = self.splat(ROUNDER + 127.0);
        let power =
            self.min(self.splat(127.0), self.max(self.splat(-127.0), self.mul(x, self.splat(LOG2_E))));
        let whole = self.add(power, rounder);
        let fraction = self.sub(power, self.sub(whole, rounder));
        // The Taylor series of 2^fraction.
        let mut series = self.splat(1.540_353e-4);
        for term in [1.333_355_8e-3, 9.618_129e-3, 5.550_411e-2, 0.240_226_5, std::f32::consts::LN_2, 1.0] {
            series = self.mul_add(series, fraction, self.splat(term));
        }
        self.mul(series, self.shift_left(whole, 23))
    }

    /// `x / (1 + e^-z)`.
    #[inline(always)]
    fn times_sigmoid(self, x: Self::Vector, z: Self::Vector) -> Self::Vector {
        self.div(x, self.add(self.splat(1.0), self.exp(self.sub(self.zero(), z))))
    }

    /// Swaps rows and lanes, by four perfect shuffles.
    #[inline(always)]
    fn transpose(self, rows: [Self::Vector; LANES]) -> [Self::Vector; LANES] {
        #[inline(always)]
        fn shuffle<S: Simd>(s: S, rows: [S::Vector; LANES]) -> [S::Vector; LANES] {
            let mut out = rows;
            for i in 0..LANES / 2 {
                [out[2 * i], out[2 * i + 1]] = s.interleave(rows[i], rows[i + LANES / 2]);
            }
            out
        }
        shuffle(self, shuffle(self, shuffle(self, shuffle(self, rows))))
    }

    /// The sum of each vector's lanes, added in an order that is the same for all four.
    #[inline(always)]
    fn sum_each(self, [a, b, c, d]: [Self::Vector; 4]) -> [f32; 4] {
        #[inline(always)]
        fn fold<S: Simd>(s: S, a: S::Vector, b: S::Vector) -> S::Vector {
            let [low, high] = s.interleave(a, b);
            s.add(low, high)
        }
        let mut x = [0.0; LANES];
        self.store(&mut x, fold(self, fold(self, a, c), fold(self, b, d)));
        let mut sums = [0.0; 4];
        for i in 0..4 {
            sums[i] = (x[i] + x[i + 8]) + (x[i + 4] + x[i + 12]);
        }
        sums
    }
}

/// Adding this to a small float rounds it to an integer, which is then in the sum's low bits.
pub const ROUNDER: f32 = 12_582_912.0;

/// The largest magnitude, or NaN if there is one.
#[inline(always)]
pub fn magnitude(values: &[f32]) -> f32 {
    let mut largest = 0;
    for value in values {
        largest = largest.max(value.abs().to_bits());
    }
    f32::from_bits(largest)
}

/// Starts fetching a line into the first-level cache. Any address will do.
#[inline(always)]
pub fn prefetch<T>(at: *const T) {
    // SAFETY: a prefetch never faults, and has no effect but on timing.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(at.cast());
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) at, options(nostack, readonly, preserves_flags));
    }
    let _ = at;
}

/// Defines trait methods whose bodies are intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! instructions {
    ($(fn $name:ident$(<const $flag:ident>)?($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        // The intrinsics' signatures name the types that vectors are reinterpreted as.
        #[allow(clippy::missing_transmute_annotations, clippy::useless_transmute)]
        fn $name$(<const $flag: bool>)?(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` proves that the instructions exist, and any bits are a vector.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use instructions;
