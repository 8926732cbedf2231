//! Runs steps. `submit` does all the work, on the calling thread and the pool's.

mod probe;

use crate::{
    attention::paged::{Pass, angles},
    cache::Pages,
    experts,
    input::Activations,
    linear::Products,
    memory::{Buffer, Disjoint},
    model::{Model, Op},
    pool::Pool,
    rows::{self, Rows, add, normalise},
    sampling,
    simd::Simd,
};
use fulmar_core::{
    Capacity, DeviceError, DeviceInfo, Executor, LoadOptions, PAGE, Phase, Picked, Plan, Progress, Rope,
    Segment, Shortlist, Step, Token, probe::Probe,
};
use std::{collections::VecDeque, ops::Range, slice, sync::Arc};

pub struct Run<S> {
    s: S,
    pool: Arc<Pool>,
    device: DeviceInfo,
    model: Model,
    cache: Vec<Pages>,
    /// Of recurrent state.
    slots: Pages,
    poison: bool,
    scratch: Scratch,
    /// The last step's tokens.
    previous: Vec<u32>,
    finished: VecDeque<Vec<Picked>>,
    probed: probe::Probed,
}

#[derive(Default)]
struct Scratch {
    stream: Buffer,
    /// What `Project`, `Output` and `Experts` produce; after the last layer, the picked rows of the stream.
    projected: Buffer,
    branch: Buffer,
    held: Buffer,
    layer_inputs: Buffer,
    /// A drafter's, and what its convolution makes of the stream.
    features: Buffer,
    angles: Buffer,
    /// The working memory of `Attend` and `Recur`.
    partials: Buffer,
    experts: experts::Scratch,
    logits: Buffer,
    encoded: Vec<Buffer>,
}

impl<S: Simd> Executor for Run<S> {
    fn capacity(&self) -> Capacity {
        self.model.capacity.clone()
    }

    fn submit(&mut self, step: &Step) -> Result<(), DeviceError> {
        self.grow_cache(step)?;
        self.begin(step.phase);
        for copy in &step.copies {
            self.cache[copy.pool].copy(copy.from, copy.to);
            for op in self.model.ops.iter().filter(|_| copy.turn != 0) {
                if let Op::Attend(layer) = op
                    && layer.op.pool == copy.pool
                    && layer.op.source.is_none()
                {
                    layer.turn(self.s, copy, &mut self.cache[copy.pool]);
                }
            }
        }
        let draft = self.model.draft.as_ref().map(|draft| &draft.ops);
        let [before, after] = fulmar_core::stages(self.model.ops.len(), draft, step.drafts);
        if step.rows() > 0 {
            self.embed(step);
            self.forward(step, before);
        }
        let picked = if step.picks().next().is_some() { self.pick(step) } else { Vec::new() };
        if step.rows() > 0 && !after.is_empty() {
            self.forward(step, after);
        }
        self.previous = picked.iter().map(|picked| picked.token.unwrap_or(0)).collect();
        self.finished.push_back(picked);
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<Picked>, DeviceError> {
        Ok(self.finished.pop_front().expect("a step was submitted"))
    }

    fn peak_memory(&self) -> u64 {
        let Scratch {
            stream,
            projected,
            branch,
            held,
            layer_inputs,
            features,
            angles,
            partials,
            experts,
            logits,
            encoded,
        } = &self.scratch;
        let scratch = [stream, projected, branch, held, layer_inputs, features, angles, partials, logits];
        let scratch = scratch.into_iter().chain(experts.buffers()).chain(encoded).map(Buffer::bytes);
        let cache = self.cache.iter().chain([&self.slots]).map(|pages| pages.bytes(0));
        self.model.bytes + scratch.chain(cache).sum::<u64>()
    }

    fn probe(&mut self) -> Option<&mut dyn Probe> {
        Some(self)
    }
}

impl<S: Simd> Run<S> {
    pub fn load(
        s: S,
        (pool, device): (Arc<Pool>, DeviceInfo),
        plan: &Plan,
        options: &LoadOptions,
        progress: Progress,
    ) -> Result<Self, DeviceError> {
        let (model, cache, slots) = Model::load(s, plan, options, (&pool, &device), progress)?;
        let (poison, scratch) = (options.poison, Scratch::default());
        Ok(Self {
            s,
            pool,
            device,
            model,
            cache,
            slots,
            poison,
            scratch,
            previous: Vec::new(),
            finished: VecDeque::new(),
            probed: probe::Probed::default(),
        })
    }

    /// Allocates every page and slot up to the highest that the step writes or copies.
    fn grow_cache(&mut self, step: &Step) -> Result<(), DeviceError> {
        let count = |pool: usize| {
            let written =
                step.segments.iter().flat_map(|segment| &segment.pages[pool][segment.start / PAGE..]);
            let copied =
                step.copies.iter().filter(|copy| copy.pool == pool).flat_map(|copy| [&copy.from, &copy.to]);
            written.chain(copied).max().map_or(0, |&page| page as usize + 1)
        };
        let written = step.segments.iter().map(|segment| segment.slots.to as usize + 1);
        let slots = written.max().filter(|_| self.slots.words > 0).unwrap_or(0);
        let pages: u64 = self.cache.iter().enumerate().map(|(pool, pages)| pages.bytes(count(pool))).sum();
        let needed = pages + self.slots.bytes(slots);
        if needed > self.model.capacity.cache_bytes {
            return Err(DeviceError::cache_too_large(needed, self.model.capacity.cache_bytes, &self.device));
        }
        self.slots.grow(slots, self.poison)?;
        self.cache.iter_mut().enumerate().try_for_each(|(pool, pages)| pages.grow(count(pool), self.poison))
    }

    fn id(&self, token: Token) -> u32 {
        match token {
            Token::Known(id) => id,
            Token::Picked(index) => self.previous[index],
        }
    }

    fn embed(&mut self, step: &Step) {
        let ids: Vec<_> =
            step.segments.iter().flat_map(|segment| &segment.tokens).map(|&token| self.id(token)).collect();
        let (Model { embedding, ends, projection, .. }, s, pool) = (&self.model, self.s, &*self.pool);
        let (rows, stream) =
            (Rows { s, pool, count: ids.len() }, self.scratch.stream.take(ids.len() * embedding.cols));
        let draft = self.model.draft.as_ref().filter(|_| step.drafts);
        let scale = draft.map_or(ends.embedding_scale, |draft| draft.embedding_scale);
        rows.each(stream, |row, out| {
            out.iter_mut().zip(embedding.row(ids[row] as usize)).for_each(|(out, x)| *out = x * scale);
        });
        let Some((inputs, projection)) = ends.layer_inputs.as_ref().zip(projection.as_ref()) else { return };
        let out = self.scratch.layer_inputs.take(ids.len() * inputs.table.cols);
        let mut products = Products { s, pool, phase: step.phase, encoded: &mut self.scratch.encoded };
        products.project(
            Activations::new(stream, embedding.cols, None),
            slice::from_ref(projection),
            out,
            false,
        );
        rows.each(
            out,
            #[inline(always)]
            |row, out| {
                for one in out.chunks_exact_mut(inputs.norm.weight.len()) {
                    normalise(s, one, &inputs.norm);
                }
                add(out, &inputs.table.row(ids[row] as usize), inputs.scale);
            },
        );
    }

    fn forward(&mut self, step: &Step, ops: Range<usize>) {
        let (s, pool, count, width) = (self.s, &*self.pool, step.rows(), self.model.embedding.cols);
        let Scratch {
            stream,
            projected,
            branch,
            held,
            layer_inputs,
            features,
            angles,
            partials,
            experts,
            encoded,
            ..
        } = &mut self.scratch;
        let (rows, stream) = (Rows { s, pool, count }, stream.take(count * width));
        let mut products = Products { s, pool, phase: step.phase, encoded };
        let places: Vec<_> = step
            .segments
            .iter()
            .flat_map(|segment| (segment.start..segment.end()).map(move |at| (segment, at)))
            .collect();
        let (mut branch_width, mut turned, mut convolved) = (0, None, false);
        let (features, memory) = (features.take(count * self.model.features), self.model.memory);
        for op in &self.model.ops[ops] {
            self.probed.lap();
            let was_convolved = std::mem::take(&mut convolved);
            let normalised = |norm| match was_convolved {
                true => Activations::new(&features[..count * width], width, None),
                false => Activations::new(stream, width, Some(norm)),
            };
            match op {
                Op::Project { norm, parts } => {
                    let len: usize = parts.iter().map(|part| part.weights.rows).sum();
                    products.project(normalised(norm), parts, projected.take(count * len), false);
                }
                Op::Attend(layer) | Op::Store(layer) => {
                    let (op, projected) = (&layer.op, projected.take(count * layer.input_len()));
                    if turned.replace(&op.heads.rope) != Some(&op.heads.rope) {
                        fill_angles(pool, &op.heads.rope, &places, angles);
                    }
                    if !op.adjust.is_none() {
                        rows.adjust(op, projected);
                    }
                    let pass = Pass { s, pool, layer, step, places: &places, pages: &self.cache[op.pool] };
                    branch_width = op.parts()[0];
                    pass.append(projected, angles.values());
                    if branch_width > 0 {
                        pass.attend(projected, partials, branch.take(count * branch_width));
                    }
                    if op.gated {
                        rows.gate(projected, branch.take(count * branch_width));
                    }
                }
                Op::Recur(layer) => {
                    branch_width = layer.rule.output_len();
                    let (projected, out) =
                        (projected.take(count * layer.rule.input_len()), branch.take(count * branch_width));
                    layer.run(rows, step, projected, (&mut self.slots, partials), out);
                }
                Op::Gate { norm, pair, activation } => {
                    branch_width = pair[0].weights.rows;
                    products.gate(normalised(norm), pair, *activation, branch.take(count * branch_width));
                }
                Op::Experts(mixture) => {
                    mixture.run(&mut products, stream, experts, projected.take(count * width))
                }
                Op::Inject { gate, activation, input } => {
                    branch_width = gate.weights.rows;
                    let len = self.model.projection.as_ref().map_or(0, |all| all.weights.rows);
                    let (x, gates) =
                        (Activations::new(stream, width, None), branch.take(count * branch_width));
                    products.project(x, slice::from_ref(gate), gates, false);
                    rows.inject(*activation, layer_inputs.take(count * len), *input, gates);
                }
                Op::Accumulate(linear) | Op::Output(linear) => {
                    let x = Activations::new(branch.take(count * branch_width), branch_width, None);
                    let accumulate = matches!(op, Op::Accumulate(_));
                    let out = if accumulate { &mut *stream } else { projected.take(count * width) };
                    products.project(x, slice::from_ref(linear), out, accumulate);
                }
                Op::Hold(norm) => rows.hold(projected.values(), norm.as_ref(), held.take(count * width)),
                Op::Join(join) => rows.join(join, projected.take(count * width), held.values(), stream),
                Op::Tap { index, norm } => rows.tap(stream, norm.as_ref(), *index, features),
                Op::Remember(norm) => {
                    let kept = held.take(count * width);
                    rows.hold(stream, Some(norm), kept);
                    rows.remember(kept, &places, memory, &mut self.cache[memory.pool]);
                }
                Op::Recall(norm) => rows.recall(norm, &places, memory, &self.cache[memory.pool], features),
                Op::Fuse(linear) => {
                    let x = Activations::new(features, self.model.features, None);
                    products.project(x, slice::from_ref(linear), stream, false);
                }
                Op::Convolve { norm, convolution, projection } => {
                    let (input, changes) =
                        (projected.take(count * width), held.take(count * projection.weights.rows));
                    rows.hold(stream, Some(norm), input);
                    products.project(
                        Activations::new(input, width, None),
                        slice::from_ref(projection),
                        changes,
                        false,
                    );
                    features.fill(0.0);
                    rows.convolve(
                        (convolution, 0),
                        &places,
                        [changes, input],
                        &mut features[..count * width],
                    );
                    convolved = true;
                }
                Op::Settle(convolution) => {
                    rows.convolve((convolution, 1), &places, [held.values(), projected.values()], stream);
                }
            }
        }
    }

    fn pick(&mut self, step: &Step) -> Vec<Picked> {
        self.probed.lap();
        let (width, vocabulary) = (self.model.embedding.cols, self.model.head.weights.rows);
        let (mut picks, mut first) = (Vec::new(), 0);
        for segment in &step.segments {
            for pick in &segment.picks {
                let token = segment.tokens[pick.row];
                picks.push((
                    first + pick.row,
                    pick,
                    matches!(token, Token::Picked(_)).then(|| self.id(token)),
                ));
            }
            first += segment.tokens.len();
        }
        let Scratch { stream, projected, branch, logits, encoded, .. } = &mut self.scratch;
        let draft = self.model.draft.as_ref().filter(|_| step.drafts);
        let (norm, cap) = draft
            .map_or((&self.model.norm, self.model.ends.logit_cap), |draft| (&draft.norm, draft.logit_cap));
        let values = projected.take(picks.len() * width);
        for (out, (row, ..)) in values.chunks_exact_mut(width).zip(&picks) {
            out.copy_from_slice(&stream.values()[row * width..][..width]);
        }
        // Few rows are picked even from a prompt, so the head always runs as when decoding.
        let (s, pool, stride) = (self.s, &*self.pool, vocabulary.next_multiple_of(sampling::RUN));
        let mut products = Products { s, pool, phase: Phase::Decode, encoded };
        let mut project = |linear, out: &mut [f32]| {
            products.project(
                Activations::new(values, width, Some(norm)),
                slice::from_ref(linear),
                out,
                false,
            );
        };
        let logits = logits.take(picks.len() * stride);
        project(&self.model.head, logits);
        let selector = self.model.selector.as_ref().zip(draft.and_then(|draft| draft.selector()));
        let rank = selector.map_or(0, |(linear, _)| linear.weights.rows);
        let queries = branch.take(picks.len() * rank);
        selector.into_iter().for_each(|(linear, _)| project(linear, queries));

        self.probed.lap();
        let mut answers = vec![Picked::default(); picks.len()];
        let (logits, out) = (Disjoint::new(logits), Disjoint::new(&mut answers));
        pool.run(picks.len(), &|index, scratch| {
            // SAFETY: each pick has its own logits and its own answer.
            let (row, answer) = unsafe { (logits.part(index * stride, stride), &mut out.part(index, 1)[0]) };
            let (_, pick, own) = picks[index];
            if let Some(cap) = cap {
                rows::cap(s, row, cap);
            }
            // Choosing changes the row.
            let original = scratch.take(if pick.reads_logits() { vocabulary } else { 0 });
            original.copy_from_slice(&row[..original.len()]);
            let shortlist = selector.map(|(_, own)| {
                Shortlist::new(
                    (0..).zip(row[..vocabulary].iter().copied()),
                    own.candidates,
                    &queries[index * rank..][..rank],
                )
            });
            *answer = Picked {
                shortlist,
                ..pick.answer(sampling::choose(s, row, vocabulary, pick, own), original)
            };
        });
        answers
    }
}

fn fill_angles(pool: &Pool, rope: &Rope, places: &[(&Segment, usize)], out: &mut Buffer) {
    let len = 2 * rope.frequencies.len();
    let out = Disjoint::new(out.take(places.len() * len));
    pool.for_each(places.len(), 8, |row, _| {
        let (segment, position) = places[row];
        // SAFETY: each row is written once.
        angles(rope, position + segment.dropped, rope.magnitude, unsafe { out.part(row * len, len) });
    });
}
