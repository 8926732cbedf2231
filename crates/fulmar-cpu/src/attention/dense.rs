//! The public attention function, on tensors that the caller holds.

use super::{BLOCK, Flash, merge, partial_len, scratch_len};
use crate::{
    cache::{Format, HeadPage},
    memory::{Buffer, Disjoint},
    pool::Pool,
    simd::{LANES, Simd},
    tile::{self, Product, Start},
};
use fulmar_core::{
    PAGE,
    attention::{Inputs, Mask, Shape, Variant},
};

/// `inputs` must be valid.
pub fn attention<S: Simd>(s: S, pool: &Pool, inputs: &Inputs) -> Vec<f32> {
    let mut out = vec![0.0; inputs.queries.len()];
    match inputs.variant {
        Variant::Fused => fused(s, pool, inputs, &mut out),
        Variant::Plain => plain(s, pool, inputs, &mut out),
    }
    out
}

/// Packs keys and values as a bf16 cache, and runs the kernel that models use.
fn fused<S: Simd>(s: S, pool: &Pool, inputs: &Inputs, out: &mut [f32]) {
    let Shape { batch, query_heads, key_value_heads, queries, keys, size } = inputs.shape;
    let layout = HeadPage { format: Format::Bf16, size };
    let (heads, pages, words) = (batch * key_value_heads, keys.div_ceil(PAGE), layout.words());
    let mut cache = Buffer::default();
    let shared = Disjoint::new(cache.take(heads * pages * words));
    pool.run(heads * pages, &|index, _| {
        let (head, first) = (index / pages, index % pages * PAGE);
        s.enter(
            #[inline(always)]
            // SAFETY: each task has one whole page.
            || unsafe {
                let page = shared.part(index * words, words).as_mut_ptr();
                for key in first..keys.min(first + PAGE) {
                    let at = (head * keys + key) * size;
                    layout.write_key(s, page, key - first, &inputs.keys[at..at + size]);
                    layout.write_value(s, page, key - first, &inputs.values[at..at + size], key + 1 == keys);
                }
            },
        );
    });

    let (group, mask) = (query_heads / key_value_heads, inputs.mask_view());
    let (blocks, out) = ((group * queries).div_ceil(BLOCK), Disjoint::new(out));
    pool.run(heads * blocks, &|index, scratch| {
        let (head, first) = (index / blocks, index % blocks * BLOCK);
        // Each query's head, counted across the batch, and its row.
        let place = |query: usize| (head * group + (first + query) % group, (first + query) / group);
        let start = |query| (place(query).0 * queries + place(query).1) * size;
        let block: Vec<_> = (0..BLOCK.min(group * queries - first))
            .map(|query| (&inputs.queries[start(query)..][..size], 0..inputs.visible_keys(place(query).1)))
            .collect();
        let bias = |query: usize, first: usize, scores: &mut [f32]| {
            mask.apply(place(query).0, place(query).1, first, &mut scores[..PAGE.min(keys - first)]);
        };
        let flash = Flash {
            layout,
            scale: inputs.scale,
            cap: None,
            queries: &block,
            page: &|page| &cache.values()[(head * pages + page) * words..][..words],
            bias: (!matches!(inputs.mask, Mask::None | Mask::Causal)).then_some(&bias),
        };
        let [partials, scratch] = scratch.split([block.len() * partial_len(size), scratch_len(size)]);
        flash.run(s, partials, scratch);
        s.enter(
            #[inline(always)]
            || {
                for (query, partial) in partials.chunks_exact(partial_len(size)).enumerate() {
                    // SAFETY: each query is in one block.
                    merge(s, std::iter::once(partial), None, unsafe { out.part(start(query), size) });
                }
            },
        );
    });
}

/// Three separate passes in `f32`: all of a block's scores, their softmax, and the weighted values.
fn plain<S: Simd>(s: S, pool: &Pool, inputs: &Inputs, out: &mut [f32]) {
    let Shape { batch, query_heads, key_value_heads, queries, keys, size } = inputs.shape;
    let (columns, mask, out) = (keys.next_multiple_of(LANES), inputs.mask_view(), Disjoint::new(out));
    pool.run(batch * query_heads, &|head, _| {
        let shared = head / (query_heads / key_value_heads) * keys * size;
        let (mut transposed, mut scores) =
            (vec![0.0; size * columns], vec![0.0; BLOCK.min(queries) * columns]);
        for (index, &element) in inputs.keys[shared..][..keys * size].iter().enumerate() {
            transposed[index % size * columns + index / size] = element * inputs.scale;
        }
        for first in (0..queries).step_by(BLOCK) {
            let (rows, start) = (BLOCK.min(queries - first), (head * queries + first) * size);
            multiply(
                s,
                (&inputs.queries[start..], size),
                &transposed,
                columns,
                &mut scores[..rows * columns],
            );
            for (row, scores) in (first..first + rows).zip(scores.chunks_exact_mut(columns)) {
                mask.apply(head, row, 0, &mut scores[..keys]);
                scores[inputs.visible_keys(row)..].fill(f32::NEG_INFINITY);
                softmax(s, scores);
            }
            // SAFETY: each task has one head.
            let out = unsafe { out.part(start, rows * size) };
            multiply(s, (&scores, columns), &inputs.values[shared..][..keys * size], size, out);
        }
    });
}

/// `out = inputs · operand`, where the operand and the output have `columns`.
fn multiply<S: Simd>(
    s: S,
    (inputs, input_stride): (&[f32], usize),
    operand: &[f32],
    columns: usize,
    out: &mut [f32],
) {
    let (rows, steps) = (out.len() / columns, operand.len() / columns);
    Product {
        rows,
        inputs,
        input_stride,
        fetch_inputs: false,
        operand,
        steps,
        columns,
        fetch: &[],
        start: Start::Zero,
        out,
        out_stride: columns,
    }
    .run::<S, tile::F32>(s);
}

fn softmax<S: Simd>(s: S, scores: &mut [f32]) {
    s.enter(
        #[inline(always)]
        || {
            let (mut top, mut total) = (s.splat(f32::MIN), s.zero());
            for scores in scores.chunks_exact(LANES) {
                top = s.max(top, s.load(scores));
            }
            let largest = s.splat(s.largest(top));
            for scores in scores.chunks_exact_mut(LANES) {
                s.store(scores, s.exp(s.sub(s.load(scores), largest)));
                total = s.add(total, s.load(scores));
            }
            let factor = s.sum(total).max(f32::MIN_POSITIVE).recip();
            for score in scores {
                *score *= factor;
            }
        },
    );
}
