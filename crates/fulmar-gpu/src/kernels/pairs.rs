//! Decodes weights to pairs of bf16, for matrix units. PTX only.
//!
//! Without an exponent, bf16 counts in equal steps from zero. So a masked code is already a number, if a tiny one,
//! and one multiply-add finishes a pair. The scale cannot make up for all of that, which leaves [`regain`].

use super::{
    Isa, Quad,
    primitives::{fma_pairs, high, mask_or, pack, pack_run, quad, unpack_run},
    weights::{code_bytes, factors, shifted, values},
};
use crate::section::{Section, Sections, place, planes};
use cubecl::prelude::*;
use fulmar_core::{Code, Float, Layout, Quant, Scale};

/// The power of two that tiny weights fall short by. Scales up to 2^26 then stay finite.
const SHORTFALL: i32 = 32;
/// The smallest bf16 is 2 to minus this.
const SMALLEST: i32 = 133;
const NEGATIVE_ZEROS: u32 = 0x8000_8000;

/// How a code's bits become a bf16.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Tiny {
    Integer,
    /// A sign on top of `bits - 1` bits, which move up to bit `to`. The result is 2^`power` times too small.
    Float {
        to: usize,
        power: i32,
    },
}

fn tiny(section: Section) -> Option<Tiny> {
    let Quant { code, offset, scale, .. } = section.quant()?;
    match code {
        // Rounding such an offset to bf16 would move its group by up to half a step.
        Code::Int { bits: 8, .. } if offset && scale != Scale::Float(Float::Bf16) => None,
        Code::Int { .. } => Some(Tiny::Integer),
        Code::E4m3 => Some(Tiny::Float { to: 4, power: 120 }),
        Code::E5m2 => Some(Tiny::Float { to: 5, power: 112 }),
        code if code == Quant::MXFP4.code => Some(Tiny::Float { to: 6, power: 127 }),
        _ => None,
    }
}

/// What sums of products with [`packed`] weights must be multiplied by.
pub fn regain(section: Section, isa: Isa) -> f32 {
    if isa.ptx && tiny(section).is_some() { 2f32.powi(SHORTFALL) } else { 1.0 }
}

/// [`values`] over [`regain`], rounded to bf16.
#[cube]
pub fn packed(
    held: &Array<u32>,
    tables: &Shared<[f32]>,
    #[comptime] at: usize,
    #[comptime] side: usize,
    #[comptime] run: usize,
    #[comptime] sections: Sections,
    #[comptime] index: usize,
    #[comptime] isa: Isa,
) -> Quad {
    let section = comptime!(sections.get(index));
    let codes = comptime!(at + side * section.side_words());
    if comptime!(section.layout == Layout::Float(Float::Bf16)) {
        let first = comptime!(codes + 4 * run);
        quad(held[first], held[first + 1], held[first + 2], held[first + 3])
    } else if comptime!(section.quant() == Some(Quant::GF4)) {
        // Its scale has so few bits that 128 plus a code can be scaled and centred at once.
        let scale = factors(held, at, side, run, section, isa).0;
        let (scales, offsets) = (twice(scale, isa), twice(scale * -132.0f32, isa));
        let mut out = Quad::new(0u32);
        #[unroll]
        for step in 0..4usize {
            let pair =
                mask_or(held[codes + run] >> comptime!(3 * step as u32), 0x0007_0007u32, 0x4300_4300u32, isa);
            out.insert(step, fma_pairs(pair, scales, offsets));
        }
        out
    } else if comptime!(tiny(section).is_some()) {
        let (scales, offsets) = tiny_factors(held, at, side, run, section, isa);
        let mut out = Quad::new(0u32);
        #[unroll]
        for step in 0..4usize {
            out.insert(
                step,
                tiny_pair(held, scales, offsets, codes, comptime!(4 * run + step), section, isa),
            );
        }
        out
    } else {
        pack_run(&values(held, tables, at, side, run, sections, index, isa), 0usize, isa)
    }
}

#[cube]
fn twice(value: f32, #[comptime] isa: Isa) -> u32 {
    pack(value, value, isa)
}

/// A pair of scales and a pair of offsets for tiny codes.
#[cube]
fn tiny_factors(
    held: &Array<u32>,
    #[comptime] at: usize,
    #[comptime] side: usize,
    #[comptime] run: usize,
    #[comptime] section: Section,
    #[comptime] isa: Isa,
) -> (u32, u32) {
    let quant = comptime!(section.quant().unwrap());
    let (centre, zero) = comptime!(match quant.code {
        Code::Int { bits, zero } => (1u32 << (bits - 1), u32::from(zero)),
        _ => (0, 0),
    });
    let power = comptime!(if let Some(Tiny::Float { power, .. }) = tiny(section) { power } else { SMALLEST });
    let (scale, offset) = factors(held, at, side, run, section, isa);
    let scales = twice(scale * comptime!(2f32.powi(power - SHORTFALL)), isa);
    let offsets = if quant.offset {
        // The offset takes up the scale's rounding, so that the middle code stays where it was.
        let middle = fma(scale, comptime!(centre as f32 - zero as f32).runtime(), offset);
        let own = f32::reinterpret(comptime!((0x8000 | centre) << 16).runtime());
        twice(fma(high(scales), own, middle * comptime!(2f32.powi(-SHORTFALL))), isa)
    } else if comptime!(zero == 0) {
        NEGATIVE_ZEROS.runtime()
    } else {
        fma_pairs(scales, comptime!(NEGATIVE_ZEROS | (zero * 0x1_0001)), NEGATIVE_ZEROS)
    };
    (scales, offsets)
}

/// Pair `pair` of the 16 that start at `held[codes]`.
#[cube]
fn tiny_pair(
    held: &Array<u32>,
    scales: u32,
    offsets: u32,
    #[comptime] codes: usize,
    #[comptime] pair: usize,
    #[comptime] section: Section,
    #[comptime] isa: Isa,
) -> u32 {
    let (bits, byte) = comptime!((section.quant().unwrap().code.bits(), pair % 2 * 8));
    let (word, bit) = comptime!(place(pair / 2, bits));
    if comptime!(tiny(section) != Some(Tiny::Integer)) {
        let to = comptime!(if let Some(Tiny::Float { to, .. }) = tiny(section) { to } else { 0 });
        let signs = shifted(held[codes + word], comptime!(byte + bit + bits - 1), 15usize) & NEGATIVE_ZEROS;
        let mask = comptime!((((1u32 << (bits - 1)) - 1) << to) * 0x1_0001);
        fma_pairs(
            mask_or(shifted(held[codes + word], comptime!(byte + bit), to), mask, signs, isa),
            scales,
            offsets,
        )
    } else if comptime!(planes(bits).len() > 1) {
        let bytes = code_bytes(held, codes, comptime!(pair / 2), bits, isa);
        fma_pairs(shifted(bytes, byte, 0usize) & 0x00ff_00ffu32, scales, offsets)
    } else {
        // A code stays where it is in its byte, and a smaller scale makes up for that.
        let own =
            shifted(held[codes + word], byte, 0usize) & comptime!((((1u32 << bits) - 1) << bit) * 0x1_0001);
        let smaller = comptime!(((127 - bit as u32) << 7) * 0x1_0001);
        fma_pairs(
            own,
            if comptime!(bit > 0) { fma_pairs(scales, smaller, NEGATIVE_ZEROS) } else { scales },
            offsets,
        )
    }
}

/// What rounding `exact` to the bf16 run `rounded` lost.
#[cube]
pub fn remainder(exact: &Array<f32>, rounded: Quad, #[comptime] isa: Isa) -> Quad {
    let mut rest = unpack_run(rounded);
    #[unroll]
    for element in 0..8usize {
        rest[element] = exact[element] - rest[element];
    }
    pack_run(&rest, 0usize, isa)
}
