//! Plain Rust, for processors with none of the other instruction sets. The compiler vectorises what
//! it can.

use super::{LANES, Simd};
use bytemuck::cast;
use std::array::from_fn;

#[derive(Clone, Copy)]
pub struct Portable;

type V = [f32; LANES];

/// Defines methods lane by lane, on lanes of the given type.
macro_rules! lanewise {
    ($($name:ident($($vector:ident),* $(; $count:ident)?): $lane:ty => $body:expr;)*) => {$(
        #[inline]
        fn $name(self, $($vector: V),* $(, $count: usize)?) -> V {
            from_fn(|lane| {
                $(let $vector: $lane = cast($vector[lane]);)*
                cast($body)
            })
        }
    )*};
}

impl Simd for Portable {
    type Vector = V;

    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    lanewise! {
        add(a, b): f32 => a + b;
        sub(a, b): f32 => a - b;
        mul(a, b): f32 => a * b;
        div(a, b): f32 => a / b;
        mul_add(a, b, c): f32 => a * b + c;
        max(a, b): f32 => if a > b { a } else { b };
        min(a, b): f32 => if a < b { a } else { b };
        and(a, b): u32 => a & b;
        or(a, b): u32 => a | b;
        shift_left(a; bits): i32 => a << bits;
        shift_right(a; bits): i32 => a >> bits;
        int_to_float(a): i32 => a as f32;
    }

    #[inline]
    fn splat_bits(self, bits: u32) -> V {
        [f32::from_bits(bits); LANES]
    }

    fn sum(self, a: V) -> f32 {
        a.iter().sum()
    }

    fn largest(self, a: V) -> f32 {
        a.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(never)]
    fn interleave(self, a: V, b: V) -> [V; 2] {
        cast::<[[f32; 2]; LANES], _>(from_fn(|lane| [a[lane], b[lane]]))
    }

    #[inline(never)]
    fn look_up(self, table: [u8; 16], indices: V) -> V {
        cast(cast::<V, [u8; 4 * LANES]>(indices).map(|index| table[usize::from(index & 15)]))
    }

    fn low_bytes(self, a: V) -> [u8; LANES] {
        a.map(|lane| lane.to_bits() as u8)
    }

    fn widen_i8(self, bytes: [u8; LANES]) -> V {
        cast(bytes.map(|byte| i32::from(byte as i8)))
    }

    #[inline]
    fn widen_bf16(self, values: [u16; LANES]) -> V {
        cast(values.map(|bits| u32::from(bits) << 16))
    }

    #[inline(never)]
    fn widen_f16(self, values: [u16; LANES]) -> V {
        values.map(|bits| half::f16::from_bits(bits).to_f32())
    }

    #[inline(never)]
    fn narrow_f16(self, a: V) -> [u16; LANES] {
        a.map(|value| half::f16::from_f32(value).to_bits())
    }

    #[inline(never)]
    fn dot_bytes<const NARROW: bool>(self, sums: V, weights: V, inputs: V) -> V {
        let [sums, weights, inputs]: [[i32; LANES]; 3] = cast([sums, weights, inputs]);
        let byte = |word: i32, index: i32| word << (24 - 8 * index) >> 24;
        let product = |lane: usize, index| byte(weights[lane], index) * byte(inputs[lane], index);
        from_fn(|lane| cast(sums[lane] + (0..4).map(|index| product(lane, index)).sum::<i32>()))
    }
}
