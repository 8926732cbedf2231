//! Attention for a few rows, with the keys split across workgroups.
//!
//! Spans of keys are dealt to the splits in turn. A workgroup takes one split for a few query heads
//! that share their keys, and for all rows of a band, so it reads each key and value once.

use super::{
    EMPTY, Shape,
    band::{Band, emit, gates, normaliser},
    cache, fragments, lanes,
    rotate::{KEY_HEAD, QUERY_HEAD, VALUE_HEAD, has_run, head_start, own_run, prepare, rotation},
};
use crate::kernels::{
    Quad, UNITS, kernel,
    primitives::{arrives_last, exp2, filled, release, wait},
};
use cubecl::prelude::*;

/// Keys that go to one split before the next gets any.
pub const SPAN: usize = 256;
/// Before this position a row has one split, since merging would cost more than it saves. So a band must
/// not straddle it.
pub const SHORT: usize = 384;

/// The splits that rows before `end` can fill.
pub fn spans(end: usize) -> usize {
    if end <= SHORT { 1 } else { end.div_ceil(SPAN) }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Split {
    pub shape: Shape,
    /// Query heads per workgroup; it divides the group.
    pub share: usize,
    /// The most rows in a band.
    pub rows: usize,
    /// In prefill, where other layers may take longer bands: the parts that each of those is cut into.
    pub cuts: usize,
    pub splits: usize,
    /// Bands have one row, and the kernel does the work of [`Append`](super::rotate::Append) itself.
    pub fused: bool,
    /// Units that share a key when there are no matrix units.
    pub lanes: usize,
    /// There are more workgroups than multiprocessors, so two should share each.
    pub crowded: bool,
}

impl Split {
    /// Query `i` is head `i % share` of row `i / share`.
    pub fn queries(&self) -> usize {
        self.share * self.rows
    }

    /// Partial results per query inside a workgroup.
    pub fn slots(&self) -> usize {
        if self.shape.isa.ptx {
            8
        } else {
            (UNITS / self.lanes).min(4096 / self.shape.size.next_power_of_two())
        }
    }

    /// Queries whose partial results pass through shared memory at once.
    pub fn batch(&self) -> usize {
        if self.shape.isa.ptx {
            self.queries()
        } else {
            (4096 / (self.slots() * self.shape.size)).min(self.queries())
        }
    }

    /// Floats in a partial result: the weighted sum, the maximum, the total.
    pub fn partial(&self) -> usize {
        self.shape.size + 2
    }

    /// Floats between the slots of one query and the next's in shared memory, padded against bank conflicts.
    pub fn pitch(&self) -> usize {
        self.slots() * self.partial() + 2
    }

    /// Whether the last workgroup to finish merges the splits. Otherwise [`Merge`] must follow.
    pub fn merges(&self) -> bool {
        self.shape.isa.ptx
    }

    pub fn threads(&self) -> usize {
        self.slots() * if self.shape.isa.ptx { 32 } else { self.lanes }
    }
}

kernel!(Split => split_kernel::SplitKernel(meta, table, heads, projected, quads, words, partials, arrivals, out), |this| this.threads(), this.crowded.then_some(2));

#[cube(launch_unchecked)]
fn split_kernel(
    meta: &[u32],
    table: &[Quad],
    heads: &[Quad],
    projected: &[u32],
    quads: &mut [Quad],
    words: &mut [u32],
    partials: &mut [f32],
    arrivals: &mut [u32],
    out: &mut [u32],
    #[comptime] config: Split,
) {
    let shape = config.shape;
    release(shape.isa);
    let listed = Band::read(meta, CUBE_POS_Z as usize / config.cuts, shape);
    let band = if comptime!(config.cuts > 1) {
        listed.part(CUBE_POS_Z as usize % config.cuts, config.rows, shape)
    } else {
        listed
    };
    if comptime!(config.cuts > 1) {
        if band.rows == 0 {
            terminate!();
        }
    }
    if (CUBE_POS_Y as usize) < active(&band, config) {
        let mut parts = Shared::<[f32]>::new_slice(comptime!(config.batch() * config.pitch()));
        if shape.isa.ptx {
            fragments::attend(meta, table, heads, quads, words, &band, &mut parts, config);
            finish(table, projected, partials, out, &band, parts.as_slice(), 0usize, config);
        } else {
            let state = lanes::attend(meta, table, heads, quads, words, &band, config);
            for first in range_stepped(0usize, band.rows * config.share, comptime!(config.batch()).runtime())
            {
                sync_cube();
                lanes::share(&state, &mut parts, first, config);
                finish(table, projected, partials, out, &band, parts.as_slice(), first, config);
            }
        }
        if comptime!(config.merges() && config.splits > 1) {
            if active(&band, config) > 1 {
                let mut arrived = Shared::<[u32]>::new_slice(1usize);
                let counter = (CUBE_POS_Z * CUBE_COUNT_X + CUBE_POS_X) as usize;
                sync_cube();
                if UNIT_POS == 0 {
                    arrived[0] = u32::cast_from(arrives_last(&*arrivals, counter, active(&band, config)));
                }
                sync_cube();
                if arrived[0] == 1 {
                    merge_band(table, projected, &*partials, out, &band, config);
                }
            }
        }
    }
}

/// The splits that hold keys of this band. Workgroup `y` starts at the band's `y`-th span.
#[cube]
fn active(band: &Band, #[comptime] config: Split) -> usize {
    select(band.last < SHORT, 1usize, min(band.last / SPAN - band.first / SPAN + 1, config.splits))
}

/// The first key of this workgroup's first step of `stride` keys.
#[cube]
pub fn first_step(band: &Band, #[comptime] stride: usize) -> usize {
    max((band.first / SPAN + CUBE_POS_Y as usize) * SPAN, band.first / stride * stride)
}

#[cube]
pub fn next_step(band: &Band, step: usize, #[comptime] stride: usize, #[comptime] config: Split) -> usize {
    let skips = (step + stride) % SPAN == 0 && band.last >= SHORT;
    step + stride + select(skips, comptime!((config.splits - 1) * SPAN).runtime(), 0usize)
}

#[cube]
pub fn key_value_head(#[comptime] config: Split) -> usize {
    CUBE_POS_X as usize * config.share / comptime!(config.shape.group())
}

/// Waits for the projection, and returns the runs of the queries. When fused, the new key's and value's
/// stored runs follow them, and the workgroup whose split they fall in also writes them to the cache.
#[cube]
pub fn begin(
    meta: &[u32],
    table: &[Quad],
    heads: &[Quad],
    quads: &mut [Quad],
    words: &mut [u32],
    band: &Band,
    #[comptime] config: Split,
) -> Shared<[Quad]> {
    let shape = config.shape;
    let (queries, runs) = comptime!((config.queries(), shape.runs()));
    let unit = UNIT_POS as usize;
    let first_head = CUBE_POS_X as usize * config.share;
    let mut ready = Shared::<[Quad]>::new_slice(comptime!((queries + 2) * runs));
    if config.fused {
        let item = min(unit / 8, comptime!(queries + 1));
        let role = select(item < queries, QUERY_HEAD, KEY_HEAD + item - queries);
        let shared = key_value_head(config);
        let head = select(
            item < queries,
            first_head + item,
            shape.query + (role - KEY_HEAD) * shape.key_value + shared,
        );
        let busy = unit / 32 * 4 < comptime!(queries + 2);
        let block = cache::block_of(meta, band.table, band.position, shared, shape);
        let mut angles = Array::<f32>::new(comptime!(16 * shape.lane_runs()));
        if busy {
            rotation(
                table,
                role,
                select(role == VALUE_HEAD, 0u32, band.position as u32 + band.dropped),
                &mut angles,
                shape,
            );
        }
        wait(shape.isa);
        if busy {
            let prepared = prepare(heads, band.first_row, head, role, &angles, shape);
            let owner = (band.last / SPAN - band.first / SPAN) % active(band, config) == CUBE_POS_Y as usize;
            #[unroll]
            for index in 0..comptime!(shape.lane_runs()) {
                if item == unit / 8 && has_run(index, shape) {
                    let run = own_run(index, shape);
                    ready[item * runs + run] = prepared[index];
                    if owner && role != QUERY_HEAD {
                        cache::store(
                            quads,
                            words,
                            block,
                            cache::entry(role - KEY_HEAD, band.position),
                            run,
                            prepared[index],
                            shape,
                        );
                    }
                }
            }
        }
    } else {
        wait(shape.isa);
        for item in
            range_stepped(unit, comptime!(queries * runs).runtime(), comptime!(config.threads()).runtime())
        {
            let row = band.first_row + min(item / runs / config.share, band.rows - 1);
            ready[item] =
                heads[head_start(row, first_head + item / runs % config.share, shape) + item % runs];
        }
    }
    sync_cube();
    ready
}

/// Combines the `count` partial results from `parts[first]` on, in order, into one pair's sums, the maximum
/// and the total. Only `written` of them count, starting at number `from` and wrapping around.
#[cube]
fn combine(
    parts: &[f32],
    first: usize,
    pair: usize,
    from: usize,
    written: usize,
    #[comptime] count: usize,
    #[comptime] config: Split,
) -> Array<f32> {
    let (size, stride) = comptime!((config.shape.size, config.partial()));
    let mut largest = EMPTY.runtime();
    for part in 0..count {
        largest = max(largest, parts[first + (from + min(part, written - 1)) % count * stride + size]);
    }
    let mut out = filled::<f32>(0.0f32, 4usize);
    for part in 0..count {
        let counts = (part + count - from) % count < written;
        let at = first + select(counts, part, from) * stride;
        let weight = select(counts, exp2(parts[at + size] - largest, config.shape.isa), 0.0f32);
        out[0] = fma(parts[at + 2 * pair], weight, out[0]);
        out[1] = fma(parts[at + 2 * pair + 1], weight, out[1]);
        out[3] = fma(parts[at + size + 1], weight, out[3]);
    }
    out[2] = largest;
    out
}

#[cube]
fn emit_pair(
    table: &[Quad],
    out: &mut [u32],
    gates: u32,
    row: usize,
    head: usize,
    pair: usize,
    sums: &Array<f32>,
    #[comptime] shape: Shape,
) {
    let factor = normaliser(table, head, sums[2], sums[3], shape);
    emit(out, gates, row, head, pair, sums[0] * factor, sums[1] * factor, shape);
}

/// Combines the slots of a batch of queries, in `parts` by query and slot. The result is final if
/// this is the band's only split.
#[cube]
fn finish(
    table: &[Quad],
    projected: &[u32],
    partials: &mut [f32],
    out: &mut [u32],
    band: &Band,
    parts: &[f32],
    first: usize,
    #[comptime] config: Split,
) {
    let shape = config.shape;
    let (pairs, slots, size) = comptime!((shape.size / 2, config.slots(), config.partial()));
    let count = min(max(band.rows * config.share, first) - first, comptime!(config.batch()));
    sync_cube();
    for item in range_stepped(UNIT_POS as usize, count * pairs, comptime!(config.threads()).runtime()) {
        let (query, pair) = (first + item / pairs, item % pairs);
        let row = band.first_row + query / config.share;
        let head = CUBE_POS_X as usize * config.share + query % config.share;
        let gates = gates(projected, row, head, pair, shape);
        let sums =
            combine(parts, item / pairs * comptime!(config.pitch()), pair, 0usize, slots, slots, config);
        if active(band, config) == 1 {
            emit_pair(table, out, gates, row, head, pair, &sums, shape);
        } else {
            let split = (band.first / SPAN + CUBE_POS_Y as usize) % config.splits;
            let at = ((row * shape.query + head) * config.splits + split) * size;
            partials[at + 2 * pair] = sums[0];
            partials[at + 2 * pair + 1] = sums[1];
            if pair == 0 {
                partials[at + shape.size] = sums[2];
                partials[at + shape.size + 1] = sums[3];
            }
        }
    }
}

#[cube]
fn merge_band(
    table: &[Quad],
    projected: &[u32],
    partials: &[f32],
    out: &mut [u32],
    band: &Band,
    #[comptime] config: Split,
) {
    let shape = config.shape;
    let (pairs, splits) = comptime!((shape.size / 2, config.splits));
    let first_split = band.first / SPAN % splits;
    for item in range_stepped(
        UNIT_POS as usize,
        band.rows * config.share * pairs,
        comptime!(config.threads()).runtime(),
    ) {
        let row = band.first_row + item / pairs / config.share;
        let head = CUBE_POS_X as usize * config.share + item / pairs % config.share;
        let first = (row * shape.query + head) * comptime!(splits * config.partial());
        let gates = gates(projected, row, head, item % pairs, shape);
        let sums = combine(partials, first, item % pairs, first_split, active(band, config), splits, config);
        emit_pair(table, out, gates, row, head, item % pairs, &sums, shape);
    }
}

/// Merges the splits, on devices where one workgroup cannot safely read what another just wrote.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Merge(pub Split);

kernel!(Merge => merge_kernel::MergeKernel(meta, table, projected, partials, out), |this| this.0.threads());

#[cube(launch_unchecked)]
fn merge_kernel(
    meta: &[u32],
    table: &[Quad],
    projected: &[u32],
    partials: &[f32],
    out: &mut [u32],
    #[comptime] config: Merge,
) {
    let config = comptime!(config.0);
    wait(config.shape.isa);
    let band = Band::read(meta, CUBE_POS_Z as usize, config.shape);
    if active(&band, config) > 1 {
        merge_band(table, projected, partials, out, &band, config);
    }
}
