//! Rounding to integer codes, with a search for the scales and offsets that lose least.
//!
//! Each group tries several grids, rounds its weights to each, and refits the grid to those codes by
//! weighted least squares. Nested layouts then round the winners' scales and offsets to steps, and
//! try the steps nearby too, since new codes can absorb much of that error.

use super::{byte, extreme, inverse, largest, nearest};
use fulmar_core::{Code, Nesting, Quant, Row, host::vectorised};

/// Grids that a search tries. They run side by side in vector lanes, so a search is one pass.
const TRIES: usize = 16;
type Tries = [f32; TRIES];

/// Unlike `array::from_fn`, it is always inlined, and so gets the caller's vector instructions.
#[inline(always)]
fn each_try(value: impl Fn(usize) -> f32) -> Tries {
    let mut values = [0.0; TRIES];
    for (i, out) in values.iter_mut().enumerate() {
        *out = value(i);
    }
    values
}

#[inline(always)]
pub(super) fn encode(quant: Quant, weights: &[f32], out: &mut Row) {
    let Code::Int { bits, zero } = quant.code else { unreachable!("the caller chose integer codes") };
    let (low, high) = (-f32::from(zero), f32::from((1u16 << bits) - 1) - f32::from(zero));
    let group = |weights| Group { weights, low, high };
    let stored = |value| quant.scale.from_bits(quant.scale.to_bits(value));
    let search = |weights| {
        vectorised(
            #[inline(always)]
            || match (bits, quant.offset) {
                // Eight bits lose too little for a search to repay its time.
                (8, _) => Grid { scale: largest(weights) / high, offset: 0.0 },
                (_, false) => group(weights).search_symmetric(),
                (_, true) => group(weights).search_affine(),
            },
        )
    };
    if let Some(nesting) = quant.nesting {
        for (block, weights) in weights.chunks(Nesting::BLOCK).enumerate() {
            let ideal: Vec<Grid> = weights.chunks(quant.group).map(search).collect();
            let steps = Steps::new(&ideal, nesting, quant.offset, stored);
            out.scales[block] = steps.unit.scale;
            if quant.offset {
                out.offsets[block] = steps.unit.offset;
            }
            for ((weights, &grid), index) in
                weights.chunks(quant.group).zip(&ideal).zip(block * ideal.len()..)
            {
                let (scale, offset) = steps.choose(&group(weights), grid);
                out.scale_steps[index] = scale as i8;
                if quant.offset {
                    out.offset_steps[index] = offset as i8;
                }
            }
        }
    } else {
        assert!(!quant.offset, "no format has offsets without nesting");
        for (scale, weights) in out.scales.iter_mut().zip(weights.chunks(quant.group)) {
            *scale = stored(search(weights).scale);
        }
    }
    for (index, weights) in weights.chunks(quant.group).enumerate() {
        let (scale, offset) = out.factors(quant, index);
        let inverse = inverse(scale);
        for (code, weight) in out.codes[index * quant.group..].iter_mut().zip(weights) {
            *code = byte(nearest((weight - offset) * inverse, low, high) - low);
        }
    }
}

/// The values that a group can take: `code * scale + offset`.
#[derive(Clone, Copy)]
struct Grid {
    scale: f32,
    offset: f32,
}

/// One for each try.
struct Grids {
    scales: Tries,
    offsets: Tries,
}

/// The grids that one block of a nested layout can give to its groups: whole multiples of `unit`.
struct Steps {
    unit: Grid,
    low: f32,
    high: f32,
}

impl Steps {
    fn new(ideal: &[Grid], nesting: Nesting, offsets: bool, stored: impl Fn(f32) -> f32) -> Self {
        let count = f32::from(1u16 << nesting.bits);
        let (low, high) = if offsets { (0.0, count - 1.0) } else { (-count / 2.0, count / 2.0 - 1.0) };
        let unit = |part: fn(&Grid) -> f32| {
            stored(extreme(&Vec::from_iter(ideal.iter().map(part))) / extreme(&[low, high]))
        };
        Self { unit: Grid { scale: unit(|grid| grid.scale), offset: unit(|grid| grid.offset) }, low, high }
    }

    /// The scale step and offset step, around the ideal ones, that lose least.
    #[inline(always)]
    fn choose(&self, group: &Group, ideal: Grid) -> (f32, f32) {
        let around = |value: f32, unit: f32, index: usize, count: usize| {
            nearest(value * inverse(unit) + index as f32 - (count - 1) as f32 / 2.0, self.low, self.high)
        };
        let (scales, offsets) = if self.unit.offset == 0.0 {
            (each_try(|i| around(ideal.scale, self.unit.scale, i, TRIES)), [0.0; TRIES])
        } else {
            (
                each_try(|i| around(ideal.scale, self.unit.scale, i / 4, 4)),
                each_try(|i| around(ideal.offset, self.unit.offset, i % 4, 4)),
            )
        };
        let grids = Grids {
            scales: each_try(|i| scales[i] * self.unit.scale),
            offsets: each_try(|i| offsets[i] * self.unit.offset),
        };
        let best = group.round::<true>(&grids).best(&grids);
        (scales[best], offsets[best])
    }
}

/// Weights that share a grid, and the range of the codes' values.
struct Group<'a> {
    weights: &'a [f32],
    low: f32,
    high: f32,
}

/// Sums over a group's weights, each times its importance. Arrays hold one sum per grid tried.
#[derive(Default)]
struct Sums {
    one: f32,
    weight: f32,
    code: Tries,
    code_squared: Tries,
    code_by_weight: Tries,
}

impl Group<'_> {
    /// Puts the largest weight at or near the lowest code, which is the one furthest from zero.
    #[inline(always)]
    fn search_symmetric(&self) -> Grid {
        let (extreme, spacing) = (extreme(self.weights), 0.125 - self.low / 128.0);
        let (scales, offsets) = (each_try(|i| extreme / (self.low - 1.0 + i as f32 * spacing)), [0.0; TRIES]);
        let sums = self.round::<false>(&Grids { scales, offsets });
        sums.best_of(&Grids { scales: each_try(|i| sums.fit_scale(i).scale), offsets })
    }

    /// Lets each end of the weights' range overhang the codes, or fall short, by part of a step.
    #[inline(always)]
    fn search_affine(&self) -> Grid {
        const OVERHANGS: [f32; 4] = [-0.3, 0.0, 0.3, 0.6];
        let lowest = self.weights.iter().fold(0.0, |lowest, &x| if x < lowest { x } else { lowest });
        let highest = self.weights.iter().fold(lowest, |highest, &x| if x > highest { x } else { highest });
        let scales = each_try(|i| (highest - lowest) / (self.high + OVERHANGS[i / 4] + OVERHANGS[i % 4]));
        let sums = self
            .round::<true>(&Grids { scales, offsets: each_try(|i| lowest + OVERHANGS[i / 4] * scales[i]) });
        sums.best_of(&Grids {
            scales: each_try(|i| sums.fit_both(i).scale),
            offsets: each_try(|i| sums.fit_both(i).offset),
        })
    }

    /// Without `OFFSETS`, the sums that only offsets need stay zero.
    #[inline(always)]
    fn round<const OFFSETS: bool>(&self, grids: &Grids) -> Sums {
        let inverses = each_try(|i| inverse(grids.scales[i]));
        // Errors in large weights harm a model more than equal errors in small ones.
        let emphasis = 2.5 * inverse(largest(self.weights));
        let mut sums = Sums::default();
        for &weight in self.weights {
            let importance = 1.0 + weight.abs() * emphasis;
            if OFFSETS {
                sums.one += importance;
                sums.weight += importance * weight;
            }
            for (i, (offset, inverse)) in grids.offsets.iter().zip(inverses).enumerate() {
                let code = nearest((weight - offset) * inverse, self.low, self.high);
                let counted = importance * code;
                if OFFSETS {
                    sums.code[i] += counted;
                }
                sums.code_squared[i] += counted * code;
                sums.code_by_weight[i] += counted * weight;
            }
        }
        sums
    }
}

impl Sums {
    /// The best grid without an offset for the codes of try `i`.
    #[inline(always)]
    fn fit_scale(&self, i: usize) -> Grid {
        Grid { scale: self.code_by_weight[i] * inverse(self.code_squared[i]), offset: 0.0 }
    }

    /// The best grid for the codes of try `i` whose offset is not positive, as a block's share a sign.
    #[inline(always)]
    fn fit_both(&self, i: usize) -> Grid {
        let spread = self.one * self.code_squared[i] - self.code[i] * self.code[i];
        let scale = (self.one * self.code_by_weight[i] - self.code[i] * self.weight) * inverse(spread);
        let offset = (self.weight - scale * self.code[i]) / self.one;
        if offset <= 0.0 && scale >= 0.0 { Grid { scale, offset } } else { self.fit_scale(i) }
    }

    /// The try whose codes, on its grid here, have the least weighted squared error.
    #[inline(always)]
    fn best(&self, grids: &Grids) -> usize {
        // A term that is the same for every try is left out.
        let errors = each_try(|i| {
            let (scale, offset) = (grids.scales[i], grids.offsets[i]);
            scale * (scale * self.code_squared[i] + 2.0 * (offset * self.code[i] - self.code_by_weight[i]))
                + offset * (offset * self.one - 2.0 * self.weight)
        });
        // Unlike floats, integers in the same order have minima that vectorise.
        let key = |error: f32| {
            let bits = if error.is_nan() { i32::MAX } else { (error + 0.0).to_bits() as i32 };
            bits ^ (bits >> 31 & i32::MAX)
        };
        let least = errors.iter().fold(i32::MAX, |least, &error| least.min(key(error)));
        let place = |(&error, i): (&f32, u32)| if key(error) == least { i } else { u32::MAX };
        errors.iter().zip(0..).map(place).fold(u32::MAX, u32::min) as usize
    }

    #[inline(always)]
    fn best_of(&self, grids: &Grids) -> Grid {
        let best = self.best(grids);
        Grid { scale: grids.scales[best], offset: grids.offsets[best] }
    }
}
