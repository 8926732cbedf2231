//! Log-probabilities from logits.

use crate::host::vectorised;
use std::f32::consts::{LN_2, LOG2_E};

const LANES: usize = 32;
/// Logits that are passed over together, or whose terms are added up as `f32`.
const RUN: usize = 8 * LANES;

/// The model's own natural-log probabilities, before bias, penalties and temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    /// Of the token that was chosen.
    pub chosen: f32,
    /// The likeliest tokens, in decreasing order.
    pub top: Vec<(u32, f32)>,
}

/// The logarithm of the softmax's denominator: a logit minus this is a log-probability.
pub fn log_total(logits: &[f32]) -> f64 {
    likeliest(logits, 1).first().map_or(f64::NEG_INFINITY, |&(_, largest)| log_total_from(logits, largest))
}

impl Logprobs {
    /// `chosen` is one of the logits.
    pub(crate) fn new(logits: &[f32], chosen: u32, count: usize) -> Self {
        let mut top = likeliest(logits, count.max(1));
        let total = log_total_from(logits, top[0].1);
        let logprob = |logit: f32| (f64::from(logit) - total) as f32;
        top.truncate(count);
        top.iter_mut().for_each(|(_, logit)| *logit = logprob(*logit));
        Self { chosen: logprob(logits[chosen as usize]), top }
    }
}

/// The `count` largest logits, with the lowest ids first among equals.
fn likeliest(logits: &[f32], count: usize) -> Vec<(u32, f32)> {
    let (mut top, mut floor) = (Vec::<(u32, f32)>::new(), f32::NEG_INFINITY);
    vectorised(
        #[inline(always)]
        || {
            for (first, run) in (0..).step_by(RUN).zip(logits.chunks(RUN)) {
                let mut above = 0;
                for &logit in run {
                    above += u32::from(logit > floor);
                }
                for (id, &logit) in (first..).zip(if above > 0 || top.len() < count { run } else { &[] }) {
                    if logit > floor || top.len() < count {
                        top.insert(top.partition_point(|kept| kept.1 >= logit), (id, logit));
                        top.truncate(count);
                        floor = top[top.len() - 1].1;
                    }
                }
            }
        },
    );
    top
}

fn log_total_from(logits: &[f32], largest: f32) -> f64 {
    let ((runs, rest), mut totals) = (logits.as_chunks::<RUN>(), [0.0; LANES]);
    vectorised(
        #[inline(always)]
        || {
            for run in runs {
                let (mut terms, mut sums) = ([0.0; RUN], [0.0; LANES]);
                for i in 0..RUN {
                    terms[i] = exp(run[i] - largest);
                }
                for terms in terms.as_chunks::<LANES>().0 {
                    for lane in 0..LANES {
                        sums[lane] += terms[lane];
                    }
                }
                for lane in 0..LANES {
                    totals[lane] += f64::from(sums[lane]);
                }
            }
        },
    );
    let terms = rest.iter().map(|logit| f64::from(exp(logit - largest)));
    f64::from(largest) + terms.chain(totals).sum::<f64>().ln()
}

/// `e^x` for `x` up to 0, to about six digits. Unlike the library's, it vectorises.
#[inline(always)]
fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer, plus the exponent's bias, in the low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32 + 127.0;
    let power = if x < -80.0 { -80.0 } else { x } * LOG2_E;
    let whole = power + ROUNDER;
    let rest = (power - (whole - ROUNDER)) * LN_2;
    let mut series = 1.0 / 720.0;
    for factorial in [120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series * rest + 1.0 / factorial;
    }
    series * f32::from_bits(whole.to_bits() << 23)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    #[test]
    fn agrees_with_sorting_and_f64() {
        for (len, spread) in [(1, 1.0), (7, 3.0), (RUN, 200.0), (RUN + 1, 20.0), (151_937, 12.0)] {
            // Coarse logits tie.
            let values = Random::new(len as u64).vector(len, -spread, spread);
            let logits: Vec<f32> = values.iter().map(|value| (value * 64.0).round() / 64.0 + 0.0).collect();
            let total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
            assert!((log_total(&logits) - total).abs() < 5e-7, "{len}");
            let mut sorted: Vec<u32> = (0..len as u32).collect();
            sorted.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
            for count in [0, 1, 20, RUN + 3] {
                let ids: Vec<u32> = Logprobs::new(&logits, 0, count).top.iter().map(|top| top.0).collect();
                assert_eq!(ids, sorted[..count.min(len)]);
            }
        }
    }
}
