//! AVX-512 with VNNI, and with bf16 products where the processor has them.

use super::{LANES, Simd, instructions};
use std::{arch::x86_64::*, mem::transmute as cast};

#[derive(Clone, Copy)]
pub struct Avx512<const BF16: bool>(());

impl<const BF16: bool> Avx512<BF16> {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni")
            && (!BF16 || is_x86_feature_detected!("avx512bf16"));
        found.then_some(Self(()))
    }
}

impl<const BF16: bool> Simd for Avx512<BF16> {
    type Vector = __m512;

    const FLOAT_STREAMS: usize = if BF16 { 2 } else { 1 };
    const ROOMY: bool = true;
    const BF16: bool = BF16;
    const UNSIGNED_WEIGHTS: bool = true;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn plain<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16")]
        fn with_bf16<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found these features.
        unsafe { if BF16 { with_bf16(body) } else { plain(body) } }
    }

    instructions! {
        fn splat_bits(bits: u32) -> __m512 { cast(_mm512_set1_epi32(bits as i32)) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn sum(a: __m512) -> f32 { _mm512_reduce_add_ps(a) }
        fn largest(a: __m512) -> f32 { _mm512_reduce_max_ps(a) }
        fn and(a: __m512, b: __m512) -> __m512 { _mm512_and_ps(a, b) }
        fn or(a: __m512, b: __m512) -> __m512 { _mm512_or_ps(a, b) }
        fn shift_left(a: __m512, bits: usize) -> __m512 {
            cast(_mm512_sllv_epi32(cast(a), _mm512_set1_epi32(bits as i32)))
        }
        fn shift_right(a: __m512, bits: usize) -> __m512 {
            cast(_mm512_srav_epi32(cast(a), _mm512_set1_epi32(bits as i32)))
        }
        fn int_to_float(a: __m512) -> __m512 { _mm512_cvtepi32_ps(cast(a)) }
        fn interleave(a: __m512, b: __m512) -> [__m512; 2] {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [_mm512_permutex2var_ps(a, low, b), _mm512_permutex2var_ps(a, high, b)]
        }
        fn look_up(table: [u8; 16], indices: __m512) -> __m512 {
            cast(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(cast(table)), cast(indices)))
        }
        fn low_bytes(a: __m512) -> [u8; LANES] { cast(_mm512_cvtepi32_epi8(cast(a))) }
        fn widen_i8(bytes: [u8; LANES]) -> __m512 { cast(_mm512_cvtepi8_epi32(cast(bytes))) }
        fn widen_bf16(values: [u16; LANES]) -> __m512 {
            cast(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(cast(values))))
        }
        fn widen_f16(values: [u16; LANES]) -> __m512 { _mm512_cvtph_ps(cast(values)) }
        fn narrow_f16(a: __m512) -> [u16; LANES] { cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a)) }
        fn dot_bytes<const NARROW>(sums: __m512, weights: __m512, inputs: __m512) -> __m512 {
            cast(_mm512_dpbusd_epi32(cast(sums), cast(weights), cast(inputs)))
        }
        fn dot_bf16(sums: __m512, a: __m512, b: __m512) -> __m512 {
            assert!(BF16);
            _mm512_dpbf16_ps(sums, cast(a), cast(b))
        }
        fn pack_bf16(low: __m512, high: __m512) -> __m512 {
            assert!(BF16);
            cast(_mm512_cvtne2ps_pbh(high, low))
        }
    }
}
