//! The `Attend` operation: rotation, the cache write, and attention over the cache.

use super::{BLOCK, Flash, merge, partial_len, scratch_len};
use crate::{
    cache::{HeadPage, Pages},
    input::TASK_VALUES,
    memory::{Buffer, Disjoint},
    pool::Pool,
    rows::normalise,
    simd::Simd,
};
use fulmar_core::{Attend, Heads, PAGE, PageCopy, Phase, Rope, Segment, Step};
use std::ops::Range;

/// Decoding has few queries, so it shares out the keys in runs of this many, at fixed positions.
const SPLIT: usize = 4 * PAGE;

pub struct Layer {
    pub op: Attend,
    pub layout: HeadPage,
    /// Where this layer, or the one whose cache it reads, starts in each page of its pool, in words.
    pub offset: usize,
}

/// One layer's view of a step.
pub struct Pass<'a, S> {
    pub s: S,
    pub pool: &'a Pool,
    pub layer: &'a Layer,
    pub step: &'a Step,
    /// Each row's segment and cache position.
    pub places: &'a [(&'a Segment, usize)],
    pub pages: &'a Pages,
}

/// Some queries of one segment and one key-value head, and some of their keys.
struct Task {
    /// The segment's first row in the step.
    row: usize,
    head: usize,
    /// Query `i` is head `i % group` of the group, in the segment's row `i / group`.
    queries: Range<usize>,
    keys: Range<usize>,
    /// Where its partial results go when decoding, counted in queries.
    slot: usize,
}

/// Writes the cosine of each of a position's angles, then the sine of each, times `magnitude`.
pub fn angles(rope: &Rope, position: usize, magnitude: f32, out: &mut [f32]) {
    let (cosines, sines) = out.split_at_mut(rope.frequencies.len());
    for ((cosine, sine), &frequency) in cosines.iter_mut().zip(sines).zip(&*rope.frequencies) {
        let (sin, cos) = (position as f64 * f64::from(frequency)).sin_cos();
        (*cosine, *sine) = (cos as f32 * magnitude, sin as f32 * magnitude);
    }
}

#[inline(always)]
fn rotate(head: &mut [f32], angles: &[f32]) {
    let half = angles.len() / 2;
    let ((xs, ys), (cosines, sines)) = (head[..2 * half].split_at_mut(half), angles.split_at(half));
    for i in 0..half {
        (xs[i], ys[i]) = (xs[i] * cosines[i] - ys[i] * sines[i], xs[i] * sines[i] + ys[i] * cosines[i]);
    }
}

impl Layer {
    /// Floats in a row of the branch that it reads.
    pub fn input_len(&self) -> usize {
        self.op.parts().iter().sum()
    }

    fn head(&self, head: usize) -> Range<usize> {
        self.offset + head * self.layout.words()..self.offset + (head + 1) * self.layout.words()
    }

    /// Turns this layer's keys in a page that has just been copied.
    pub fn turn<S: Simd>(&self, s: S, copy: &PageCopy, pages: &mut Pages) {
        let mut turn = vec![0.0; 2 * self.op.heads.rope.frequencies.len()];
        angles(&self.op.heads.rope, copy.turn, 1.0, &mut turn);
        let mut key = vec![0.0; self.op.heads.size];
        for head in 0..self.op.heads.key_value {
            let page = &mut pages.page_mut(copy.to)[self.head(head)];
            for slot in 0..PAGE {
                self.layout.read_key(page, slot, &mut key);
                rotate(&mut key, &turn);
                // SAFETY: we have the head's whole page.
                unsafe { self.layout.write_key(s, page.as_mut_ptr(), slot, &key) };
            }
        }
    }
}

impl<S: Simd> Pass<'_, S> {
    /// Normalises and rotates queries and keys in place, and caches keys and values. `angles` has a row
    /// from [`angles`] for each row.
    pub fn append(&self, projected: &mut [f32], angles: &[f32]) {
        let Self { s, layer, .. } = *self;
        let Heads { query, key_value, size, ref norms, ref rope, .. } = layer.op.heads;
        let (len, turned, projected) =
            (layer.input_len(), 2 * rope.frequencies.len(), Disjoint::new(projected));
        assert!(layer.head(key_value - 1).end <= self.pages.words);
        // Head by head, so that consecutive rows write to lines that are still in cache.
        let rows = self.places.len();
        self.pool.for_each(key_value * rows, (TASK_VALUES * key_value).div_ceil(4 * len), |index, _| {
            let (head, row, group) = (index / rows, index % rows, query / key_value);
            let ((segment, position), angles) = (self.places[row], &angles[row * turned..][..turned]);
            let page = self.pages.page_pointer(segment.pages[layer.op.pool][position / PAGE]);
            s.enter(
                #[inline(always)]
                // SAFETY: each task has its own heads of a row, and its own slot in the cache, which
                // nothing reads until all are done.
                || unsafe {
                    for query in
                        projected.part(row * len + head * group * size, group * size).chunks_exact_mut(size)
                    {
                        if let Some((norm, _)) = norms {
                            normalise(s, query, norm);
                        }
                        rotate(query, angles);
                    }
                    if layer.op.source.is_some() {
                        return;
                    }
                    let key = projected.part(row * len + (query + head) * size, size);
                    let value = projected.part(row * len + (query + key_value + head) * size, size);
                    if let Some((_, norm)) = norms {
                        normalise(s, key, norm);
                    }
                    rotate(key, angles);
                    let page = page.add(layer.head(head).start);
                    layer.layout.write_key(s, page, position % PAGE, key);
                    layer.layout.write_value(s, page, position % PAGE, value, position + 1 == segment.end());
                },
            );
        });
    }

    /// Writes each row's attended heads to `out`.
    pub fn attend(&self, projected: &[f32], partials: &mut Buffer, out: &mut [f32]) {
        let (size, out) = (self.layer.op.heads.size, Disjoint::new(out));
        let (tasks, len) = (self.tasks(), partial_len(size));
        if self.step.phase == Phase::Prefill {
            return self.pool.run(tasks.len(), &|index, scratch| {
                let [partials, scratch] =
                    scratch.split([tasks[index].queries.len() * len, scratch_len(size)]);
                self.sweep(&tasks[index], projected, partials, scratch);
                self.finish(&tasks[index], partials, &out);
            });
        }
        let extent = |task: &Task| (task.slot * len, task.queries.len() * len);
        let partials = partials.take(tasks.iter().map(|task| extent(task).1).sum());
        let shared = Disjoint::new(partials);
        self.pool.run(tasks.len(), &|index, scratch| {
            let (start, len) = extent(&tasks[index]);
            // SAFETY: tasks have separate slots.
            self.sweep(
                &tasks[index],
                projected,
                unsafe { shared.part(start, len) },
                scratch.take(scratch_len(size)),
            );
        });
        let blocks: Vec<_> = tasks.chunk_by(|_, next| next.keys.start > 0).collect();
        let batch = (4 * TASK_VALUES * blocks.len()).div_ceil(partials.len());
        self.pool.for_each(blocks.len(), batch, |index, _| {
            let (first, splits) = (&blocks[index][0], blocks[index].len());
            self.finish(first, &partials[extent(first).0..][..splits * extent(first).1], &out);
        });
    }

    /// The splits of a block of queries are consecutive, and only the first has keys that start at 0.
    fn tasks(&self) -> Vec<Task> {
        let (heads, mut tasks, mut row, mut slot) = (&self.layer.op.heads, Vec::new(), 0, 0);
        for segment in &self.step.segments {
            let count = segment.tokens.len() * heads.group();
            let (first, last) = match self.step.phase {
                Phase::Prefill => (0, 0),
                Phase::Decode => (heads.first_visible(segment.start) / SPLIT, (segment.end() - 1) / SPLIT),
            };
            for head in 0..heads.key_value {
                for query in (0..count).step_by(BLOCK) {
                    for split in first..=last {
                        let start = if split == first { 0 } else { split * SPLIT };
                        let keys = start..if split == last { segment.end() } else { (split + 1) * SPLIT };
                        tasks.push(Task { row, head, queries: query..count.min(query + BLOCK), keys, slot });
                        slot += BLOCK.min(count - query);
                    }
                }
            }
            row += segment.tokens.len();
        }
        tasks
    }

    /// The row in the step, and the query head, of one of a task's queries.
    #[inline(always)]
    fn locate(&self, task: &Task, query: usize) -> (usize, usize) {
        let group = self.layer.op.heads.group();
        (task.row + query / group, task.head * group + query % group)
    }

    fn sweep(&self, task: &Task, projected: &[f32], partials: &mut [f32], scratch: &mut [f32]) {
        let Layer { op: Attend { ref heads, pool, .. }, layout, .. } = *self.layer;
        let mut queries = [const { ([].as_slice(), 0..0) }; BLOCK];
        for (out, query) in queries.iter_mut().zip(task.queries.clone()) {
            let (row, head) = self.locate(task, query);
            let (segment, position) = self.places[row];
            let visible = self.layer.op.visible(position, segment.end());
            let keys = visible.start.max(task.keys.start)..visible.end.min(task.keys.end);
            *out = (&projected[row * self.layer.input_len() + head * heads.size..][..heads.size], keys);
        }
        let table = &self.places[task.row].0.pages[pool];
        let page = &|index: usize| &self.pages.page(table[index])[self.layer.head(task.head)];
        let queries = &queries[..task.queries.len()];
        Flash { layout, scale: heads.scale, cap: heads.cap, queries, page, bias: None }
            .run(self.s, partials, scratch);
    }

    /// Merges `[split][query]` partial results.
    fn finish(&self, task: &Task, partials: &[f32], out: &Disjoint<f32>) {
        let (s, heads, count) = (self.s, &self.layer.op.heads, task.queries.len());
        s.enter(
            #[inline(always)]
            || {
                for (index, query) in task.queries.clone().enumerate() {
                    let (row, head) = self.locate(task, query);
                    let own = partials.chunks_exact(partial_len(heads.size)).skip(index).step_by(count);
                    // SAFETY: each query is finished once.
                    let out = unsafe { out.part((row * heads.query + head) * heads.size, heads.size) };
                    merge(s, own, heads.sinks.as_ref().map(|sinks| sinks[head]), out);
                }
            },
        );
    }
}
