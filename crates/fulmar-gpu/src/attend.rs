//! Chooses and launches the attention kernels for a batch of bands.

use crate::{
    context::{Work, launch},
    kernels::{
        UNITS,
        attention::{
            Shape,
            cooperative::Tiled,
            flash::Flash,
            split::{Merge, SPAN, Split},
        },
    },
    launch::{Buffer, Products, Target},
    tiling,
};
use fulmar_core::{
    Phase, TENTATIVE,
    probe::{Knob, Load, Site},
};

/// The most workgroups that share one band's keys.
pub const MOST_SPLITS: usize = 32;

/// The kernel for one layer in one phase.
#[derive(Clone, Copy)]
pub enum Attention {
    Flash(Flash),
    Tiled(Tiled),
    /// With the device's count of multiprocessors.
    Split(Split, usize),
}

pub struct Operands<'a> {
    pub meta: &'a Buffer,
    pub table: &'a Buffer,
    pub heads: &'a Buffer,
    pub cache: &'a Buffer,
    pub partials: &'a Buffer,
    pub arrivals: &'a Buffer,
    pub out: &'a Buffer,
}

impl Attention {
    pub fn new(target: &Target, shape: Shape, phase: Phase) -> Self {
        if phase == Phase::Prefill {
            if let Some(flash) =
                Flash::fitting(shape, target.hopper, target.shared_bytes).filter(|_| shape.isa.ptx)
            {
                return Self::Flash(flash);
            }
            // Larger heads do not fit in registers.
            if let Products::Cooperative(matrix) = target.products
                && shape.size <= 256
            {
                let most = (UNITS / matrix.plane).min(8) * matrix.size;
                let mut choices = [128, 64, 32].into_iter().filter(|&rows| rows <= most).map(|rows| Tiled {
                    shape,
                    matrix,
                    rows,
                    local: target.plane == matrix.plane && UNITS / rows * matrix.size == matrix.plane,
                });
                if let Some(tiled) = choices.find(|tiled| tiled.shared_bytes() <= target.shared_bytes) {
                    return Self::Tiled(tiled);
                }
            }
        }
        let mut values = untuned(target, shape).to_vec();
        if phase == Phase::Prefill {
            values[1] = 1;
        } else if !target.choices.is_empty() {
            values = site(target, shape).chosen(&target.choices);
        }
        let (queries, [share, splits, lanes]) = (queries(shape), [0, 1, 2].map(|knob| values[knob]));
        Self::Split(
            Split {
                shape,
                share,
                rows: queries / share,
                cuts: 1,
                splits,
                fused: false,
                lanes,
                crowded: false,
            },
            target.processors,
        )
    }

    /// The most rows that a band may have, for a model's layers. In prefill [`Split`] can cut longer bands, so a layer
    /// whose heads are too large for the other kernels does not hold those to its few rows.
    pub fn band_rows(target: &Target, shapes: impl Iterator<Item = Shape>, phase: Phase) -> usize {
        let all = shapes.map(|shape| Self::new(target, shape, phase));
        let (cutting, others): (Vec<_>, Vec<_>) =
            all.partition(|own| phase == Phase::Prefill && matches!(own, Self::Split(..)));
        others.iter().map(Self::rows).min().or(cutting.iter().map(Self::rows).max()).unwrap_or(1)
    }

    /// The most rows that a workgroup takes.
    pub fn rows(&self) -> usize {
        match self {
            Self::Flash(_) => Flash::ROWS,
            Self::Tiled(tiled) => tiled.rows,
            Self::Split(split, _) => split.rows,
        }
    }

    /// For bands of at most `rows` rows. With `fused` they have one, which is not in the cache yet.
    pub fn narrowed(self, rows: usize, fused: bool) -> Self {
        if let Self::Split(split, processors) = self {
            Self::Split(
                Split { rows: rows.min(split.rows), cuts: rows.div_ceil(split.rows), fused, ..split },
                processors,
            )
        } else {
            self
        }
    }

    /// Bytes of partial results per row.
    pub fn partial_bytes(&self) -> usize {
        match self {
            Self::Split(split, _) if split.splits > 1 => {
                4 * split.shape.query * split.splits * split.partial()
            }
            _ => 0,
        }
    }

    /// No band's keys may cover more than `spans` spans, unless that is [`MOST_SPLITS`].
    pub fn work(&self, bands: usize, spans: usize, operands: &Operands, work: &mut Vec<Work>) {
        let Operands { meta, table, heads, cache, partials, arrivals, out } = *operands;
        let buffers = [meta, table, heads, heads, cache, cache, out];
        match *self {
            Self::Flash(flash) => {
                work.push(launch(flash, [flash.shape.query, bands, flash.parts()], &buffers))
            }
            Self::Tiled(tiled) => work.push(launch(tiled, [tiled.shape.query, bands, 1], &buffers)),
            Self::Split(split, processors) => {
                // A drafter's rows see their whole segment.
                let in_window = split
                    .shape
                    .window
                    .map_or(spans, |window| (window + split.rows.max(TENTATIVE + 1)).div_ceil(SPAN) + 1);
                let splits = split.splits.min(spans).min(in_window);
                // While the device is nearly empty, workgroups with fewer large heads finish sooner.
                let Shape { query, size, .. } = split.shape;
                let fewer = shares(split.shape).filter(|&share| share * size <= 512).max().unwrap_or(1);
                let idle = size > 128 && 8 * query / fewer * splits * bands <= processors;
                let split = Split { share: if idle { fewer.min(split.share) } else { split.share }, ..split };
                let blocks = split.shape.query / split.share;
                let small = split.shape.isa.ptx && split.queries() <= 8 && split.shape.size <= 128;
                work.push(launch(
                    Split { crowded: small && blocks * splits * bands > processors, ..split },
                    [blocks, splits, bands * split.cuts],
                    &[meta, table, heads, heads, cache, cache, partials, arrivals, out],
                ));
                if splits > 1 && !split.merges() {
                    work.push(launch(Merge(split), [blocks, 1, bands], &[meta, table, heads, partials, out]));
                }
            }
        }
    }
}

/// The most queries in a workgroup of [`Split`].
fn queries(shape: Shape) -> usize {
    let most = if shape.isa.ptx { 16 } else { 8 };
    (most * 128 / shape.size.next_power_of_two()).clamp(2, most)
}

fn shares(shape: Shape) -> impl Iterator<Item = usize> {
    (1..=queries(shape)).filter(move |&share| shape.group().is_multiple_of(share))
}

/// The share, splits and lanes for decoding.
fn untuned(target: &Target, shape: Shape) -> [usize; 3] {
    let share = shares(shape).max().unwrap_or(1);
    let splits = (target.processors / (shape.query / share)).clamp(1, MOST_SPLITS);
    [share, splits, shape.runs().next_power_of_two().clamp(8, target.plane.min(32))]
}

/// Decoding's attention. No knob depends on the rows, since splits and lanes set the order of sums.
pub fn site(target: &Target, shape: Shape) -> Site {
    let [share, splits, lanes] = untuned(target, shape);
    let fewer_lanes = [8, 16].into_iter().filter(|&fewer| fewer < lanes && !shape.isa.ptx);
    let knobs = vec![
        Knob::new("share", shares(shape), share),
        Knob::new("splits", [1, 2, 4, 8, 12, 16, 24, MOST_SPLITS], splits),
        Knob::new("lanes", fewer_lanes, lanes),
    ];
    let long = Load { depth: MOST_SPLITS * SPAN - 1, ..Load::streams(1) };
    let loads = vec![long, Load::streams(1), Load::streams(tiling::classes(target)[2])];
    Site { name: name(shape), loads, knobs, allows: Box::new(|_| true) }
}

/// Such as `attention 32:8 heads of 128, bf16`.
pub fn name(Shape { query, key_value, size, cache, window, .. }: Shape) -> String {
    let window = window.map_or(String::new(), |window| format!(", window {window}"));
    format!("attention {query}:{key_value} heads of {size}, {cache:?}{window}").to_lowercase()
}
