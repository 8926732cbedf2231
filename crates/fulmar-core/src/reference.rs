//! The plain implementation of every operation, in `f64`. It is the definition that fast kernels are
//! checked against, and far too slow for real models.

mod delta;
mod draft;
mod experts;

use crate::{
    Activation, Adjust, Attend, Capacity, Device, DeviceError, DeviceInfo, Executor, Heads, Join,
    LayerInputs, Linear, LoadOptions, Matrix, Norm, Op, PAGE, PageCopy, Picked, Plan, Progress, Segment,
    Shortlist, Step, Token,
    attention::{self, AttentionError, Inputs},
    sampling,
};
use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
};

/// A device that runs plans exactly as they are defined. Its cache is never rounded.
pub struct Reference;

impl Device for Reference {
    fn info(&self) -> DeviceInfo {
        DeviceInfo { backend: "cpu", name: "reference".into(), kernels: "plain f64".into(), software: false }
    }

    fn load(
        &self,
        plan: &Plan,
        options: &LoadOptions,
        _: Progress,
    ) -> Result<Box<dyn Executor>, DeviceError> {
        let mut page_bytes = vec![0; plan.pools.len()];
        for Attend { heads, pool, .. } in plan.attends().filter(|attend| attend.source.is_none()) {
            page_bytes[*pool] += (2 * PAGE * heads.key_value * options.cache.head_bytes(heads.size)) as u64;
        }
        if let Some(pool) = plan.draft.as_ref().and_then(|draft| draft.memory()) {
            page_bytes[pool] += (2 * PAGE * plan.width()) as u64;
        }
        let cache_bytes = options.memory.map_or(1 << 40, |cap| cap.saturating_sub(plan.weight_bytes()));
        let capacity = Capacity {
            prefill_rows: 256,
            decode_rows: 64,
            cache_bytes,
            page_bytes,
            slot_bytes: plan.rules().map(|rule| 4 * rule.state_len() as u64).sum(),
            pages: 1 << 24,
            queue: 2,
        };
        let cache = vec![HashMap::new(); plan.ops.len()];
        Ok(Box::new(Run {
            plan: plan.clone(),
            capacity,
            cache,
            slots: vec![HashMap::new(); plan.ops.len()],
            memory: draft::Memory::default(),
            previous: Vec::new(),
            queue: VecDeque::new(),
        }))
    }

    fn bandwidth(&self) -> Result<f64, DeviceError> {
        Err(DeviceError::Unusable("the reference is not a real device; measure `cpu` instead".into()))
    }

    fn attention(&self, inputs: &Inputs) -> Result<Vec<f32>, AttentionError> {
        attention::reference(inputs)
    }
}

/// One layer's keys and values of all heads, by page and slot.
type Cache = HashMap<(u32, usize), (Vec<f64>, Vec<f64>)>;

struct Run {
    plan: Plan,
    capacity: Capacity,
    /// Indexed like the plan's operations.
    cache: Vec<Cache>,
    slots: Vec<delta::Slots>,
    memory: draft::Memory,
    previous: Vec<u32>,
    queue: VecDeque<Vec<Picked>>,
}

/// What a segment's rows carry from one stage to the next.
struct Carried {
    stream: Vec<Vec<f64>>,
    features: Vec<Vec<f64>>,
    inputs: Option<Vec<Vec<f64>>>,
}

impl Executor for Run {
    fn capacity(&self) -> Capacity {
        self.capacity.clone()
    }

    fn submit(&mut self, step: &Step) -> Result<(), DeviceError> {
        step.copies.iter().for_each(|copy| self.copy(copy));
        let picked: Vec<_> =
            step.segments.iter().flat_map(|segment| self.forward(segment, step.drafts)).collect();
        self.previous = picked.iter().map(|picked| picked.token.unwrap_or(0)).collect();
        self.queue.push_back(picked);
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<Picked>, DeviceError> {
        Ok(self.queue.pop_front().expect("a step was submitted"))
    }

    fn peak_memory(&self) -> u64 {
        self.plan.weight_bytes()
    }
}

impl Run {
    fn copy(&mut self, copy: &PageCopy) {
        for (op, cache) in self.plan.ops.iter().zip(&mut self.cache) {
            let Op::Attend(Attend { heads, pool, .. }) = op else { continue };
            for slot in (0..PAGE).filter(|_| *pool == copy.pool) {
                if let Some(mut entry) = cache.get(&(copy.from, slot)).cloned() {
                    for key in entry.0.chunks_mut(heads.size) {
                        rotate(key, &heads.rope.frequencies, copy.turn, 1.0);
                    }
                    cache.insert((copy.to, slot), entry);
                }
            }
        }
    }

    fn forward(&mut self, segment: &Segment, drafts: bool) -> Vec<Picked> {
        let id = |token| match token {
            Token::Known(id) => id,
            Token::Picked(index) => self.previous[index],
        };
        let ids: Vec<u32> = segment.tokens.iter().copied().map(id).collect();
        let (ends, draft) = (&self.plan.ends, self.plan.draft.as_ref().filter(|_| drafts));
        let scale = draft.map_or(ends.embedding_scale, |draft| draft.embedding_scale);
        let stream = look_up(&self.plan.embedding, &ids, scale);
        let inputs = ends.layer_inputs.as_ref().map(|inputs| layer_inputs(inputs, &ids, &stream));
        let mut rows = Carried { stream, features: vec![vec![0.0; self.plan.features()]; ids.len()], inputs };
        let [before, after] = self.plan.stages(drafts);
        self.run(before, segment, &mut rows);
        let picked = self.pick(segment, &ids, &rows.stream, drafts);
        self.run(after, segment, &mut rows);
        picked
    }

    fn run(
        &mut self,
        ops: Range<usize>,
        segment: &Segment,
        Carried { stream, features, inputs }: &mut Carried,
    ) {
        let (mut branch, mut held, mut convolved) = (Vec::new(), Vec::new(), None);
        let memory =
            || self.plan.draft.as_ref().and_then(|draft| draft.memory()).expect("the draft has a pool");
        for (index, op) in ops.clone().zip(&self.plan.ops[ops]) {
            let mut input = |norm| convolved.take().unwrap_or_else(|| normalised(stream, Some(norm)));
            match op {
                Op::Project { norm, parts } => {
                    let input = input(norm);
                    branch = vec![Vec::new(); input.len()];
                    for part in parts {
                        branch.iter_mut().zip(project(part, &input)).for_each(|(row, more)| row.extend(more));
                    }
                }
                Op::Attend(op) => {
                    let (cache, positions) =
                        (&mut self.cache[op.source.unwrap_or(index)], || segment.start..);
                    let rows: Vec<_> = positions()
                        .zip(&branch)
                        .map(|(at, row)| append(op, cache, segment, at, row))
                        .collect();
                    branch =
                        positions().zip(&rows).map(|(at, row)| attend(op, cache, segment, at, row)).collect();
                }
                Op::Store { attend, cache } => {
                    for (at, row) in (segment.start..).zip(&branch) {
                        append(attend, &mut self.cache[*cache], segment, at, row);
                    }
                }
                Op::Recur(rule) => branch = delta::recur(rule, &mut self.slots[index], segment, &branch),
                Op::Gate { norm, gate, up, activation } => {
                    branch = gated(gate, up, *activation, &input(norm));
                }
                Op::Experts(experts) => branch = experts::mix(experts, stream),
                Op::Inject { gate, activation, input } => {
                    branch = project(gate, stream);
                    for (row, inputs) in branch.iter_mut().zip(inputs.iter().flatten()) {
                        let own = &inputs[input * row.len()..];
                        row.iter_mut().zip(own).for_each(|(x, &own)| *x = activate(*activation, *x, own));
                    }
                }
                Op::Accumulate(linear) => add(stream, &project(linear, &branch), 1.0),
                Op::Output(linear) => branch = project(linear, &branch),
                Op::Hold(norm) => held = normalised(&branch, norm.as_ref()),
                Op::Join(join) => self::join(join, stream, &branch, &held),
                Op::Tap { index, norm } => set(features, *index, normalised(stream, norm.as_ref())),
                Op::Remember(norm) => self.memory.remember(segment, memory(), normalised(stream, Some(norm))),
                Op::Recall(norm) => set(features, 1, self.memory.recall(segment, memory(), norm)),
                Op::Fuse(linear) => *stream = project(linear, features),
                Op::Convolve { norm, convolution } => {
                    held = normalised(stream, Some(norm));
                    convolved = Some(draft::convolve(convolution, 0, &held, &held));
                }
                Op::Settle(convolution) => add(stream, &draft::convolve(convolution, 1, &held, &branch), 1.0),
            }
        }
    }

    fn pick(&self, segment: &Segment, ids: &[u32], stream: &[Vec<f64>], drafts: bool) -> Vec<Picked> {
        let draft = self.plan.draft.as_ref().filter(|_| drafts);
        let (norm, cap) =
            draft.map_or((&self.plan.norm, self.plan.ends.logit_cap), |draft| (&draft.norm, draft.logit_cap));
        let picked: Vec<_> = segment.picks.iter().map(|pick| normalise(&stream[pick.row], norm)).collect();
        let rows = segment.picks.iter().zip(multiply(&self.plan.head, &picked)).zip(picked.chunks(1));
        let answers = rows.map(|((pick, logits), hidden)| {
            let logits: Vec<f32> = logits.into_iter().map(|logit| capped(logit, cap) as f32).collect();
            let shortlist = draft.and_then(|draft| draft.selector()).map(|selector| {
                let query: Vec<_> =
                    multiply(&selector.projection, hidden)[0].iter().map(|&x| x as f32).collect();
                Shortlist::new((0..).zip(logits.iter().copied()), selector.candidates, &query)
            });
            let own = matches!(segment.tokens[pick.row], Token::Picked(_)).then_some(ids[pick.row]);
            Picked { shortlist, ..pick.answer(sampling::choose(&logits, pick, own), &logits) }
        });
        answers.collect()
    }
}

fn set(features: &mut [Vec<f64>], index: usize, rows: Vec<Vec<f64>>) {
    features
        .iter_mut()
        .zip(rows)
        .for_each(|(all, row)| all[index * row.len()..][..row.len()].copy_from_slice(&row));
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn multiply(matrix: &Matrix, rows: &[Vec<f64>]) -> Vec<Vec<f64>> {
    let mut out = vec![Vec::with_capacity(matrix.rows); rows.len()];
    for feature in (0..matrix.rows).filter(|_| !rows.is_empty()) {
        let weights: Vec<f64> = matrix.row(feature).into_iter().map(f64::from).collect();
        out.iter_mut().zip(rows).for_each(|(out, row)| out.push(dot(&weights, row)));
    }
    out
}

fn project(linear: &Linear, rows: &[Vec<f64>]) -> Vec<Vec<f64>> {
    let mut out = multiply(&linear.weights, rows);
    if let Some(bias) = &linear.bias {
        out.iter_mut().flatten().zip(bias.iter().cycle()).for_each(|(y, &bias)| *y += f64::from(bias));
    }
    out
}

fn gated(gate: &Linear, up: &Linear, activation: Activation, rows: &[Vec<f64>]) -> Vec<Vec<f64>> {
    let mut out = project(gate, rows);
    for (gate, up) in out.iter_mut().flatten().zip(project(up, rows).concat()) {
        *gate = activate(activation, *gate, up);
    }
    out
}

fn look_up(table: &Matrix, ids: &[u32], scale: f32) -> Vec<Vec<f64>> {
    let row =
        |&id: &u32| table.row(id as usize).into_iter().map(|x| f64::from(x) * f64::from(scale)).collect();
    ids.iter().map(row).collect()
}

fn layer_inputs(inputs: &LayerInputs, ids: &[u32], stream: &[Vec<f64>]) -> Vec<Vec<f64>> {
    let normalise = |row: &Vec<f64>| normalise_groups(row, inputs.norm.weight.len(), &inputs.norm);
    let mut out: Vec<_> = multiply(&inputs.projection, stream).iter().map(normalise).collect();
    add(&mut out, &look_up(&inputs.table, ids, inputs.scale), 1.0);
    out
}

fn join(join: &Join, stream: &mut [Vec<f64>], branch: &[Vec<f64>], held: &[Vec<f64>]) {
    let mut sum = normalised(branch, join.norm.as_ref());
    if join.held {
        add(&mut sum, held, 1.0);
    }
    add(stream, &normalised(&sum, join.sum_norm.as_ref()), join.scale.into());
    stream.iter_mut().flatten().for_each(|x| *x *= f64::from(join.stream_scale));
}

fn add(rows: &mut [Vec<f64>], more: &[Vec<f64>], scale: f64) {
    rows.iter_mut().flatten().zip(more.iter().flatten()).for_each(|(x, y)| *x += scale * y);
}

fn normalised(rows: &[Vec<f64>], norm: Option<&Norm>) -> Vec<Vec<f64>> {
    rows.iter().map(|row| norm.map_or(row.clone(), |norm| normalise(row, norm))).collect()
}

fn normalise(x: &[f64], norm: &Norm) -> Vec<f64> {
    normalise_groups(x, x.len(), norm)
}

/// The weights repeat if they are shorter than `x`.
fn normalise_groups(x: &[f64], group: usize, norm: &Norm) -> Vec<f64> {
    let unit = |x: &[f64]| {
        let mean = if norm.centred { x.iter().sum::<f64>() / group as f64 } else { 0.0 };
        let x: Vec<f64> = x.iter().map(|x| x - mean).collect();
        let size = (dot(&x, &x) / group as f64 + f64::from(norm.epsilon)).sqrt();
        x.into_iter().map(move |x| x / size)
    };
    x.chunks(group).flat_map(unit).zip(norm.weight.iter().cycle()).map(|(x, &w)| x * f64::from(w)).collect()
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn capped(x: f64, cap: Option<f32>) -> f64 {
    cap.filter(|_| x.is_finite()).map(f64::from).map_or(x, |cap| cap * (x / cap).tanh())
}

fn activate(activation: Activation, x: f64, up: f64) -> f64 {
    match activation {
        Activation::Silu => x * sigmoid(x) * up,
        Activation::Gelu => {
            0.5 * x * (1.0 + (std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()) * up
        }
        Activation::Clamped => {
            let limit = f64::from(Activation::LIMIT);
            let x = x.clamp(f64::NEG_INFINITY, limit);
            x * sigmoid(f64::from(Activation::SLOPE) * x) * (up.clamp(-limit, limit) + 1.0)
        }
    }
}

fn rotate(head: &mut [f64], frequencies: &[f32], position: usize, magnitude: f64) {
    for (i, &frequency) in frequencies.iter().enumerate() {
        let (sin, cos) = (position as f64 * f64::from(frequency)).sin_cos();
        let (x, y) = (head[i], head[i + frequencies.len()]);
        head[i] = (x * cos - y * sin) * magnitude;
        head[i + frequencies.len()] = (x * sin + y * cos) * magnitude;
    }
}

/// Caches a row's keys and values, and returns its queries and its gates.
fn append(op: &Attend, cache: &mut Cache, segment: &Segment, position: usize, row: &[f64]) -> [Vec<f64>; 2] {
    let heads = &op.heads;
    let Heads { size, rope, .. } = heads;
    let prepare = |raw: &[f64], norm: Option<&Norm>| -> Vec<f64> {
        let head = |raw: &[f64]| {
            let mut head = norm.map_or(raw.to_vec(), |norm| normalise(raw, norm));
            rotate(&mut head, &rope.frequencies, position + segment.dropped, rope.magnitude.into());
            head
        };
        raw.chunks(*size).flat_map(head).collect()
    };
    let [query_len, key_len, value_len, _] = op.parts();
    let (queries, rest) = row.split_at(query_len);
    let (keys, rest) = rest.split_at(key_len);
    let (values, gates) = rest.split_at(value_len);
    let [queries, keys, values] = adjust(&op.adjust, [queries, keys, values]);
    let (query_norm, key_norm) = heads.norms.as_ref().map(|(query, key)| (query, key)).unzip();
    if op.source.is_none() {
        cache.insert(place(segment, op.pool, position), (prepare(&keys, key_norm), values));
    }
    [prepare(&queries, query_norm), gates.to_vec()]
}

fn place(segment: &Segment, pool: usize, position: usize) -> (u32, usize) {
    (segment.pages[pool][position / PAGE], position % PAGE)
}

fn attend(
    op: &Attend,
    cache: &Cache,
    segment: &Segment,
    position: usize,
    [queries, gates]: &[Vec<f64>; 2],
) -> Vec<f64> {
    let (heads, size) = (&op.heads, &op.heads.size);
    let visible: Vec<_> =
        op.visible(position, segment.end()).map(|key| &cache[&place(segment, op.pool, key)]).collect();
    let head = |(index, query): (usize, &[f64])| {
        let shared = index / heads.group() * size..(index / heads.group() + 1) * size;
        let score =
            |key: &[f64]| capped(dot(query, &key[shared.clone()]) * f64::from(heads.scale), heads.cap);
        let terms: Vec<_> = visible.iter().map(|(key, value)| (score(key), &value[shared.clone()])).collect();
        weighted_mean(&terms, heads.sinks.as_ref().map(|sinks| sinks[index].into()), *size)
    };
    let mut out: Vec<f64> = queries.chunks(*size).enumerate().flat_map(head).collect();
    out.iter_mut().zip(gates).for_each(|(out, &gate)| *out *= sigmoid(gate));
    out
}

fn adjust(adjust: &Adjust, parts: [&[f64]; 3]) -> [Vec<f64>; 3] {
    let limit = adjust.clip.map_or(f64::INFINITY, f64::from);
    std::array::from_fn(|index| {
        let part = match &adjust.norms[index] {
            Some(grouped) => normalise_groups(parts[index], grouped.group, &grouped.norm),
            None => parts[index].to_vec(),
        };
        part.into_iter().map(|x| x.clamp(-limit, limit)).collect()
    })
}

/// The softmax-weighted mean of `(score, value)` terms; zeros if every score is negative infinity.
pub fn weighted_mean(terms: &[(f64, &[f64])], sink: Option<f64>, size: usize) -> Vec<f64> {
    let scores = || terms.iter().map(|term| term.0).chain(sink);
    let largest = scores().fold(f64::NEG_INFINITY, f64::max);
    let mut out = vec![0.0; size];
    if largest > f64::NEG_INFINITY {
        let total: f64 = scores().map(|score| (score - largest).exp()).sum();
        for (score, value) in terms {
            let weight = (score - largest).exp() / total;
            out.iter_mut().zip(*value).for_each(|(out, value)| *out += weight * value);
        }
    }
    out
}
