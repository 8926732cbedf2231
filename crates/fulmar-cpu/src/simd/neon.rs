//! NEON with the dot-product extension.

use super::{LANES, Simd, instructions};
use std::{
    arch::{aarch64::*, asm, is_aarch64_feature_detected},
    mem::transmute as cast,
};

#[derive(Clone, Copy)]
pub struct Neon(());

type V = [float32x4_t; 4];

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

/// Evaluates an expression for each quarter of the named vectors.
macro_rules! quarters {
    ($($name:ident),* => $body:expr) => {[
        { $(let $name = $name[0];)* cast($body) },
        { $(let $name = $name[1];)* cast($body) },
        { $(let $name = $name[2];)* cast($body) },
        { $(let $name = $name[3];)* cast($body) },
    ]};
}

/// The intrinsic for this instruction is not stable.
#[inline]
#[target_feature(enable = "dotprod")]
fn signed_dot(mut sums: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
    // SAFETY: it only computes on registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl Simd for Neon {
    type Vector = V;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found this feature.
        unsafe { enabled(body) }
    }

    instructions! {
        fn splat_bits(bits: u32) -> V { [cast(vdupq_n_u32(bits)); 4] }
        fn add(a: V, b: V) -> V { quarters!(a, b => vaddq_f32(a, b)) }
        fn sub(a: V, b: V) -> V { quarters!(a, b => vsubq_f32(a, b)) }
        fn mul(a: V, b: V) -> V { quarters!(a, b => vmulq_f32(a, b)) }
        fn div(a: V, b: V) -> V { quarters!(a, b => vdivq_f32(a, b)) }
        fn mul_add(a: V, b: V, c: V) -> V { quarters!(a, b, c => vfmaq_f32(c, a, b)) }
        fn max(a: V, b: V) -> V { quarters!(a, b => vmaxq_f32(a, b)) }
        fn min(a: V, b: V) -> V { quarters!(a, b => vminq_f32(a, b)) }
        fn sum(a: V) -> f32 { vaddvq_f32(vaddq_f32(vaddq_f32(a[0], a[1]), vaddq_f32(a[2], a[3]))) }
        fn largest(a: V) -> f32 { vmaxvq_f32(vmaxq_f32(vmaxq_f32(a[0], a[1]), vmaxq_f32(a[2], a[3]))) }
        fn and(a: V, b: V) -> V { quarters!(a, b => vandq_u32(cast(a), cast(b))) }
        fn or(a: V, b: V) -> V { quarters!(a, b => vorrq_u32(cast(a), cast(b))) }
        fn shift_left(a: V, bits: usize) -> V { quarters!(a => vshlq_s32(cast(a), vdupq_n_s32(bits as i32))) }
        fn shift_right(a: V, bits: usize) -> V { quarters!(a => vshlq_s32(cast(a), vdupq_n_s32(-(bits as i32)))) }
        fn int_to_float(a: V) -> V { quarters!(a => vcvtq_f32_s32(cast(a))) }
        fn interleave(a: V, b: V) -> [V; 2] {
            let pairs: [float32x4x2_t; 4] = quarters!(a, b => vzipq_f32(a, b));
            cast(pairs)
        }
        fn look_up(table: [u8; 16], indices: V) -> V { quarters!(indices => vqtbl1q_u8(cast(table), cast(indices))) }
        fn low_bytes(a: V) -> [u8; LANES] {
            cast(vuzp1q_u8(vuzp1q_u8(cast(a[0]), cast(a[1])), vuzp1q_u8(cast(a[2]), cast(a[3]))))
        }
        fn widen_i8(bytes: [u8; LANES]) -> V {
            let values: [int16x4_t; 4] = cast([vmovl_s8(vget_low_s8(cast(bytes))), vmovl_high_s8(cast(bytes))]);
            quarters!(values => vmovl_s16(values))
        }
        fn widen_bf16(values: [u16; LANES]) -> V {
            let values: [uint16x4_t; 4] = cast(values);
            quarters!(values => vshll_n_u16::<16>(values))
        }
        fn widen_f16(values: [u16; LANES]) -> V {
            let values: [float16x4_t; 4] = cast(values);
            quarters!(values => vcvt_f32_f16(values))
        }
        fn narrow_f16(a: V) -> [u16; LANES] {
            let halves: [uint16x4_t; 4] = quarters!(a => vcvt_f16_f32(a));
            cast(halves)
        }
        fn dot_bytes<const NARROW>(sums: V, weights: V, inputs: V) -> V {
            quarters!(sums, weights, inputs => signed_dot(sums, weights, inputs))
        }
    }
}
