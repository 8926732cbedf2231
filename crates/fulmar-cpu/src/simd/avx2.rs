//! AVX2 with FMA and F16C, and with AVX-VNNI where the processor has it.

use super::{LANES, MAX_STREAMS, Simd, instructions};
use std::{
    arch::{asm, x86_64::*},
    mem::transmute as cast,
};

#[derive(Clone, Copy)]
pub struct Avx2<const VNNI: bool>(());

type V = [__m256; 2];

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        found.then_some(Self(()))
    }
}

/// Evaluates an expression for each half of the named vectors.
macro_rules! halves {
    ($($name:ident),* => $body:expr) => {
        [{ $(let $name = $name[0];)* cast($body) }, { $(let $name = $name[1];)* cast($body) }]
    };
}

/// Combines all lanes with the 256-bit and the 128-bit form of an instruction.
macro_rules! reduce {
    ($vector:expr, $wide:ident, $narrow:ident) => {{
        let x = $wide($vector[0], $vector[1]);
        let x = $narrow(_mm256_castps256_ps128(x), _mm256_extractf128_ps::<1>(x));
        let x = $narrow(x, _mm_movehl_ps(x, x));
        _mm_cvtss_f32($narrow(x, _mm_movehdup_ps(x)))
    }};
}

/// Hides a sum from the compiler, which would otherwise regroup a chain of integer additions into a tree
/// that needs more registers than there are.
#[inline]
#[target_feature(enable = "avx2")]
fn settled(mut sums: __m256i) -> __m256i {
    // SAFETY: it has no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) sums, options(nomem, nostack, preserves_flags)) };
    sums
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type Vector = V;

    const UNSIGNED_WEIGHTS: bool = true;
    const NARROW_DOT: bool = !VNNI;
    const STREAMS: usize = if VNNI { 1 } else { MAX_STREAMS };

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn plain<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn with_vnni<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found these features.
        unsafe { if VNNI { with_vnni(body) } else { plain(body) } }
    }

    instructions! {
        fn splat_bits(bits: u32) -> V { [cast(_mm256_set1_epi32(bits as i32)); 2] }
        fn add(a: V, b: V) -> V { halves!(a, b => _mm256_add_ps(a, b)) }
        fn sub(a: V, b: V) -> V { halves!(a, b => _mm256_sub_ps(a, b)) }
        fn mul(a: V, b: V) -> V { halves!(a, b => _mm256_mul_ps(a, b)) }
        fn div(a: V, b: V) -> V { halves!(a, b => _mm256_div_ps(a, b)) }
        fn mul_add(a: V, b: V, c: V) -> V { halves!(a, b, c => _mm256_fmadd_ps(a, b, c)) }
        fn max(a: V, b: V) -> V { halves!(a, b => _mm256_max_ps(a, b)) }
        fn min(a: V, b: V) -> V { halves!(a, b => _mm256_min_ps(a, b)) }
        fn sum(a: V) -> f32 { reduce!(a, _mm256_add_ps, _mm_add_ps) }
        fn largest(a: V) -> f32 { reduce!(a, _mm256_max_ps, _mm_max_ps) }
        fn and(a: V, b: V) -> V { halves!(a, b => _mm256_and_ps(a, b)) }
        fn or(a: V, b: V) -> V { halves!(a, b => _mm256_or_ps(a, b)) }
        fn shift_left(a: V, bits: usize) -> V {
            halves!(a => _mm256_sllv_epi32(cast(a), _mm256_set1_epi32(bits as i32)))
        }
        fn shift_right(a: V, bits: usize) -> V {
            halves!(a => _mm256_srav_epi32(cast(a), _mm256_set1_epi32(bits as i32)))
        }
        fn int_to_float(a: V) -> V { halves!(a => _mm256_cvtepi32_ps(cast(a))) }
        fn interleave(a: V, b: V) -> [V; 2] {
            halves!(a, b => {
                let (low, high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
                [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
            })
        }
        fn transpose(rows: [V; LANES]) -> [V; LANES] {
            // In blocks of 8 rows by 4 lanes, which fit in registers and cross their halves once.
            let (quarters, mut out): ([[__m128; 4]; LANES], _) = (cast(rows), rows);
            for half in 0..2 {
                for quarter in 0..4 {
                    let mut x = [_mm256_setzero_ps(); 4];
                    for i in 0..4 {
                        x[i] = _mm256_set_m128(quarters[8 * half + i + 4][quarter], quarters[8 * half + i][quarter]);
                    }
                    let low = [_mm256_unpacklo_ps(x[0], x[1]), _mm256_unpacklo_ps(x[2], x[3])];
                    let high = [_mm256_unpackhi_ps(x[0], x[1]), _mm256_unpackhi_ps(x[2], x[3])];
                    for (lane, [a, b]) in [(4 * quarter, low), (4 * quarter + 2, high)] {
                        out[lane][half] = _mm256_shuffle_ps::<0x44>(a, b);
                        out[lane + 1][half] = _mm256_shuffle_ps::<0xee>(a, b);
                    }
                }
            }
            out
        }
        fn look_up(table: [u8; 16], indices: V) -> V {
            halves!(indices => _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(table)), cast(indices)))
        }
        fn low_bytes(a: V) -> [u8; LANES] {
            let bytes: V = halves!(a => _mm256_and_si256(cast(a), _mm256_set1_epi32(255)));
            let [a, b, c, d]: [__m128i; 4] = cast(bytes);
            cast(_mm_packus_epi16(_mm_packus_epi32(a, b), _mm_packus_epi32(c, d)))
        }
        fn widen_i8(bytes: [u8; LANES]) -> V {
            let bytes: [i64; 2] = cast(bytes);
            halves!(bytes => _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bytes)))
        }
        fn widen_bf16(values: [u16; LANES]) -> V {
            let values: [__m128i; 2] = cast(values);
            halves!(values => _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(values)))
        }
        fn widen_f16(values: [u16; LANES]) -> V {
            let values: [__m128i; 2] = cast(values);
            halves!(values => _mm256_cvtph_ps(values))
        }
        fn narrow_f16(a: V) -> [u16; LANES] {
            let halves: [__m128i; 2] = halves!(a => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a));
            cast(halves)
        }
        fn dot_bytes<const NARROW>(sums: V, weights: V, inputs: V) -> V {
            halves!(sums, weights, inputs => {
                let (sums, weights, inputs) = (cast(sums), cast(weights), cast(inputs));
                if VNNI {
                    _mm256_dpbusd_avx_epi32(sums, weights, inputs)
                } else if NARROW {
                    settled(_mm256_add_epi16(sums, _mm256_maddubs_epi16(weights, inputs)))
                } else {
                    let pairs = _mm256_maddubs_epi16(weights, inputs);
                    settled(_mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))))
                }
            })
        }
        fn begin_dot<const NARROW>(start: V) -> V { if NARROW { [_mm256_setzero_ps(); 2] } else { start } }
        fn end_dot<const NARROW>(sums: V, start: V) -> V {
            if !NARROW {
                return sums;
            }
            halves!(sums, start => _mm256_add_epi32(_mm256_madd_epi16(cast(sums), _mm256_set1_epi16(1)), cast(start)))
        }
    }
}
