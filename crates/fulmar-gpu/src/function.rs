//! The public attention function: runs the models' kernels on tensors that the caller holds.

use crate::{
    attend::{Attention, MOST_SPLITS, Operands},
    context::{Arena, Work, launch},
    kernels::{
        Real,
        attention::{
            Shape,
            plain::{Pass, Plain},
            split::spans,
        },
        meta::{self, band},
    },
    launch::{Buffer, Result},
    section::slot,
};
use fulmar_core::{
    CacheFormat, PAGE, Phase,
    attention::{Inputs, Mask},
};
use half::bf16;
use std::{f32::consts::LOG2_E, ops::Range};

/// Query and key pairs per launch, which bounds its time and the memory of masks and plain scores.
const PAIRS: usize = 1 << 26;
/// Up to this many queries, keys are split as in decoding.
const FEW: usize = 16;
/// The bias of a hidden key.
const HIDDEN: f32 = -1e35;

/// One batch entry's keys and values on the device, for the fused kernels.
pub struct Fused<'a> {
    inputs: &'a Inputs<'a>,
    entry: usize,
    shape: Shape,
    cache: Buffer,
}

impl<'a> Fused<'a> {
    pub fn new(arena: &mut Arena, inputs: &'a Inputs<'a>, entry: usize) -> Result<Self> {
        let fulmar_core::attention::Shape {
            query_heads: query, key_value_heads: key_value, keys, size, ..
        } = inputs.shape;
        let (isa, masked) = (arena.context.target().isa, !matches!(inputs.mask, Mask::None | Mask::Causal));
        let (epsilons, window, cap, cache) = (None, None, None, CacheFormat::Bf16);
        let shape = Shape {
            gated: false,
            borrows: false,
            regroups: false,
            isa,
            query,
            key_value,
            size,
            epsilons,
            window,
            sight: fulmar_core::Sight::Causal,
            cap,
            sinks: false,
            masked,
            cache,
            pool: 0,
            pools: 1,
        };
        let mut pages = vec![bf16::NAN; keys.div_ceil(PAGE) * key_value * 2 * PAGE * size];
        for (kind, tensor) in [inputs.keys, inputs.values].into_iter().enumerate() {
            for (index, from) in
                tensor.chunks(size).skip(entry * key_value * keys).take(key_value * keys).enumerate()
            {
                let (head, key) = (index / keys, index % keys);
                let at = ((key / PAGE * key_value + head) * 2 + kind) * PAGE + key % PAGE;
                narrow(from, 1.0, &mut pages[at * size..]);
            }
        }
        Ok(Self { inputs, entry, shape, cache: arena.constant(&pages)? })
    }

    /// The launches for some queries, each of which sees a key, and the buffer that they fill.
    pub fn work(
        &self,
        arena: &mut Arena,
        rows: Range<usize>,
    ) -> Result<(impl Fn() -> Vec<Work> + use<>, Buffer)> {
        let (inputs, shape) = (self.inputs, self.shape);
        let (queries, keys, stride) = (inputs.shape.queries, inputs.shape.keys, 8 * shape.input_quads());
        let attention = Attention::new(
            arena.context.target(),
            shape,
            if queries <= FEW { Phase::Decode } else { Phase::Prefill },
        );
        let band_rows = if queries == 1 { 1 } else { attention.rows() };
        let (attention, bands) = (attention.narrowed(band_rows, false), rows.len().div_ceil(band_rows));

        let table = meta::HEADER + bands * band::WORDS;
        let mut words: Vec<u32> =
            std::iter::repeat_n(0, table).chain(0..keys.div_ceil(PAGE) as u32).collect();
        let mask = words.len();
        if shape.masked {
            let view = inputs.mask_view();
            let heads = if view.strides[1] == 0 { 1 } else { shape.query };
            for (head, row) in (0..heads).flat_map(|head| rows.clone().map(move |row| (head, row))) {
                let mut biases = vec![0.0; keys];
                view.apply(self.entry * shape.query + head, row, 0, &mut biases);
                words.extend(biases.into_iter().map(|bias| (bias * LOG2_E).max(HIDDEN).to_bits()));
            }
            (words[meta::MASK_HEAD], words[meta::MASK_ROW]) =
                (if heads == 1 { 0 } else { (rows.len() * keys) as u32 }, keys as u32);
        }
        // The last rows see the most keys, so they start first.
        for (index, first) in (0..rows.len()).step_by(band_rows).rev().enumerate() {
            let count = band_rows.min(rows.len() - first);
            let last_key = |row: usize| inputs.visible_keys(rows.start + row) - 1;
            let fields = [
                (band::FIRST_ROW, first),
                (band::ROWS, count),
                (band::POSITION, last_key(first)),
                (band::TABLE, table),
            ];
            for (field, value) in fields
                .into_iter()
                .chain([(band::LAST, last_key(first + count - 1)), (band::MASK, mask + first * keys)])
            {
                words[meta::HEADER + index * band::WORDS + field] = value as u32;
            }
        }

        let mut heads = vec![bf16::ZERO; rows.len() * stride];
        for (head, row) in (0..shape.query).flat_map(|head| rows.clone().map(move |row| (head, row))) {
            let from = &inputs.queries[((self.entry * shape.query + head) * queries + row) * shape.size..]
                [..shape.size];
            narrow(
                from,
                inputs.scale * LOG2_E,
                &mut heads[(row - rows.start) * stride + head * shape.size..],
            );
        }
        let (meta, heads, cache) = (arena.constant(&words)?, arena.constant(&heads)?, self.cache.clone());
        let (table, partials) = (arena.scratch(0)?, arena.scratch(rows.len() * attention.partial_bytes())?);
        let (arrivals, out) =
            (arena.zeroed(4 * bands * shape.query)?, arena.scratch(4 * rows.len() * shape.output_words())?);
        let result = out.clone();
        let work = move || {
            let operands = Operands {
                meta: &meta,
                table: &table,
                heads: &heads,
                cache: &cache,
                partials: &partials,
                arrivals: &arrivals,
                out: &out,
            };
            let mut work = Vec::new();
            attention.work(bands, spans(keys).min(MOST_SPLITS), &operands, &mut work);
            work
        };
        Ok((work, result))
    }
}

fn narrow(from: &[f32], factor: f32, to: &mut [bf16]) {
    to.iter_mut().zip(from).for_each(|(to, from)| *to = bf16::from_f32(from * factor));
}

/// The queries that see at least one key, in batches of at most `most`.
fn batches(inputs: &Inputs, most: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    let (queries, most) = (inputs.shape.queries, most.clamp(1, 1 << 15));
    let first = (0..queries).find(|&row| inputs.visible_keys(row) > 0).unwrap_or(queries);
    (first..queries).step_by(most).map(move |start| start..queries.min(start + most))
}

pub fn fused(arena: &mut Arena, inputs: &Inputs) -> Result<Vec<f32>> {
    let fulmar_core::attention::Shape { batch, query_heads, queries, keys, size, .. } = inputs.shape;
    let mut result = vec![0.0; inputs.queries.len()];
    for entry in 0..batch {
        let fused = Fused::new(arena, inputs, entry)?;
        let per_row = keys * if fused.shape.masked { query_heads } else { 1 };
        for rows in batches(inputs, PAIRS / per_row) {
            let (work, out) = fused.work(arena, rows.clone())?;
            arena.run(work())?;
            let words = arena.read(&out)?;
            for (row, staged) in
                rows.zip(bytemuck::cast_slice::<u32, bf16>(&words).chunks(2 * fused.shape.output_words()))
            {
                for element in 0..query_heads * size {
                    let at = ((entry * query_heads + element / size) * queries + row) * size + element % size;
                    result[at] = staged[slot(element / 8) * 8 + element % 8].to_f32();
                }
            }
        }
    }
    Ok(result)
}

pub fn plain(arena: &mut Arena, inputs: &Inputs) -> Result<Vec<f32>> {
    let fulmar_core::attention::Shape { query_heads, key_value_heads, queries, keys, size, .. } =
        inputs.shape;
    let mut result = vec![0.0; inputs.queries.len()];
    let count = arena.constant(&[keys as u32])?;
    for (head, result) in result.chunks_mut(queries * size).enumerate() {
        let shared = head / (query_heads / key_value_heads) * keys * size;
        let (key_rows, value_rows) = (
            arena.constant(&inputs.keys[shared..][..keys * size])?,
            arena.constant(&inputs.values[shared..][..keys * size])?,
        );
        for rows in batches(inputs, PAIRS / 16 / keys) {
            let mut biases = vec![0.0; rows.len() * keys];
            for (row, biases) in rows.clone().zip(biases.chunks_mut(keys)) {
                inputs.mask_view().apply(head, row, 0, biases);
                biases[inputs.visible_keys(row)..].fill(HIDDEN);
                biases.iter_mut().for_each(|bias| *bias = bias.max(HIDDEN));
            }
            let span = rows.start * size..rows.end * size;
            let query_rows = arena.constant(&inputs.queries[head * queries * size..][span.clone()])?;
            let (scores, out) = (arena.scratch(4 * biases.len())?, arena.scratch(4 * span.len())?);
            arena.write(&scores, &biases)?;
            // One run each, since launches within a run may overlap.
            for pass in [Pass::Scores, Pass::Softmax, Pass::Mix] {
                let kernel = Plain { pass, size, scale: Real::new(inputs.scale) };
                arena.run(vec![launch(
                    kernel,
                    [rows.len(), 1, 1],
                    &[&count, &query_rows, &key_rows, &value_rows, &scores, &out],
                )])?;
            }
            result[span.clone()].copy_from_slice(bytemuck::cast_slice(&arena.read(&out)?[..span.len()]));
        }
    }
    Ok(result)
}
