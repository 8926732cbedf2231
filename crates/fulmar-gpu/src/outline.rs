//! Lays a plan out as layers, on the host.
//!
//! A projection's input is staged in one of two ways. A residual projection, or the first kernel of a step,
//! stages it times the norm's weights, and leaves the division to the projection, which then has a `norm`.
//! A [`Join`] stages it fully normalised.

mod draft;
mod tables;

use crate::{
    kernels::{
        CHUNK, Real, TILE,
        delta::Delta,
        draft::Way,
        join::{Effect, Join, Normal},
        project::Output,
        route::Route,
        touch::{Groups, Inject},
    },
    launch::{Result, Target},
    layers::{Ending, Gains, Input, Layer, Outline, Projection, padded},
    matrices::Stack,
    mixture::{Mixture, stackable},
    products::Engine,
};
use fulmar_core::{
    Activation, Attend, CacheFormat, DeltaRule, Experts, Float, LayerInputs, Linear, Matrix, Norm, Op, Plan,
};
use std::{ops::Range, slice};
use tables::{attention_shape, attention_table, pair_up, paired, value_epsilon};

type Words = Vec<u32>;

struct Builder<'a> {
    plan: &'a Plan,
    cache: CacheFormat,
    target: &'a Target,
    layers: Vec<Layer<Stack, Words>>,
    /// For each cache so far, the index of its operation.
    caches: Vec<usize>,
    /// The kernel that would end the present branch, with no effect yet.
    ending: Join,
    /// The norm of a dense branch that has run, and that the experts' join will take up.
    beside: Option<&'a Norm>,
    /// The present stage: its first layer, the end of its operations, and the norm that follows them.
    first: usize,
    end: usize,
    norm: &'a Norm,
}

impl Outline {
    pub fn new(plan: &Plan, cache: CacheFormat, target: &Target) -> Result<Self> {
        let (width, buffer_bytes) = (plan.width(), target.buffer_bytes);
        let padded = width.next_multiple_of(CHUNK);
        let units = (padded / 8)
            .div_ceil((padded / 8).div_ceil(target.units.min(512) / 64 * 64))
            .next_multiple_of(64);
        let blank = Join { isa: target.isa, width, padded, units, ..Join::default() };
        let (layers, caches, norm) = (Vec::new(), Vec::new(), &plan.norm);
        let mut builder = Builder {
            plan,
            cache: if cache == CacheFormat::Auto { CacheFormat::Bf16 } else { cache },
            target,
            layers,
            caches,
            ending: blank,
            beside: None,
            first: 0,
            end: 0,
            norm,
        };
        builder.scale(plan.ends.embedding_scale);
        plan.ends.layer_inputs.iter().try_for_each(|inputs| builder.layer_inputs(inputs))?;
        let [ops, _] = plan.stages(false);
        builder.ops(ops)?;
        let ending = builder.end(plan.ends.logit_cap);
        let draft = plan.draft.as_ref().map(|draft| builder.draft(draft)).transpose()?;
        Ok(Self {
            width,
            vocabulary: plan.vocabulary(),
            pools: plan.pools.len(),
            embedding: Stack::shards(&plan.embedding, buffer_bytes)?,
            layers: builder.layers,
            head: if plan.head.is(&plan.embedding) {
                Vec::new()
            } else {
                Stack::shards(&plan.head, buffer_bytes)?
            },
            ending,
            draft,
        })
    }
}

impl<'a> Builder<'a> {
    /// The norm through which `next`, or else the head, first reads the stream.
    fn norm_of(&self, next: Option<&'a Op>) -> Option<&'a Norm> {
        match next {
            Some(Op::Experts(experts)) => Some(router_norm(experts)),
            Some(other) => other.input_norm(),
            None => Some(self.norm),
        }
    }

    fn scale(&mut self, scale: f32) {
        if scale != 1.0 {
            self.join(Effect::Add, [None; 2], [0.0, scale]);
        }
    }

    fn ops(&mut self, mut ops: Range<usize>) -> Result<()> {
        self.end = ops.end;
        ops.try_for_each(|index| self.op(index))
    }

    fn end(&self, cap: Option<f32>) -> Ending<Words> {
        let centred = self.norm.centred.then(|| {
            let kernel = Join { stages: true, next: Some(normal(self.norm)), picked: true, ..self.ending };
            (kernel, [vec![0; kernel.padded], gains(self.norm).weights].concat())
        });
        Ending { norm: gains(self.norm), centred, cap: cap.map(Real::new) }
    }

    fn op(&mut self, index: usize) -> Result<()> {
        let ops = &self.plan.ops;
        match (&ops[index], ops[index + 1..self.end].iter().find(|op| !op.is_aside())) {
            (Op::Project { norm, parts }, Some(Op::Attend(attend) | Op::Store { attend, .. })) => {
                let mut parts = pair_up(parts, attend)?;
                // The gates go first, beside the queries, whose layout they share.
                parts.rotate_right(attend.gated.into());
                self.project(&parts, Output::Plain, Some(norm))?;
            }
            (Op::Project { norm, parts }, Some(Op::Recur(_))) => {
                self.project(&few_layouts(parts), Output::Plain, Some(norm))?;
            }
            (Op::Project { .. }, _) => return Err("a projection must be followed by its mixer".into()),
            (Op::Attend(attend), _) => self.attend(attend, attend.source, index),
            (Op::Store { attend, cache }, _) => self.attend(attend, Some(*cache), index),
            (Op::Tap { index, norm }, _) => self.carry(Way::Tap, *index, norm.as_ref()),
            (Op::Remember(norm), _) => self.carry(Way::Remember, 0, Some(norm)),
            (Op::Recall(norm), _) => self.carry(Way::Recall, 1, Some(norm)),
            (Op::Fuse(linear), _) => {
                self.output(linear, Input::Features)?;
                self.join(Effect::Replace, [None; 2], [1.0; 2]);
            }
            (Op::Convolve { norm, convolution }, _) => self.convolve(norm, convolution)?,
            (Op::Settle(convolution), _) => self.blend(convolution, 1),
            (Op::Recur(rule), _) => self.recur(rule, index),
            (
                Op::Gate { activation: Activation::Clamped, .. }
                | Op::Inject { activation: Activation::Clamped, .. },
                _,
            ) => {
                return Err("GPU kernels have the clamped activation only for routed experts".into());
            }
            (Op::Gate { norm, gate, up, activation }, _) => {
                self.project(&[gate.clone(), up.clone()], Output::Gated(*activation), Some(norm))?;
            }
            (Op::Experts(experts), _) => self.experts(experts)?,
            (Op::Inject { gate, activation, input }, _) => {
                self.project(slice::from_ref(gate), Output::Plain, None)?;
                let (size, inputs) = (gate.weights.rows, self.plan.ends.layer_inputs.as_ref());
                let stride = inputs.map_or(0, |inputs| inputs.table.cols.next_multiple_of(CHUNK));
                let (isa, padded) = (self.target.isa, size.next_multiple_of(CHUNK));
                let kernel = Inject { isa, activation: *activation, size, padded, stride };
                self.layers.push(Layer::Inject { kernel, start: vec![(input * size) as u32] });
            }
            (Op::Accumulate(linear), next) => {
                let mut projection = self.projection(slice::from_ref(linear), Output::Residual, None)?;
                projection.vectors.extend(gains(self.norm_of(next).unwrap_or(self.norm)).weights);
                self.layers.push(Layer::Project(Projection { input: Input::Branch, ..projection }));
            }
            (Op::Output(linear), _) => self.output(linear, Input::Branch)?,
            (Op::Hold(Some(norm)), Some(Op::Experts(experts))) if self.stage_aside(experts) => {
                self.beside = Some(norm)
            }
            (Op::Hold(norm), _) => self.join(Effect::Hold, [norm.as_ref(), None], [1.0; 2]),
            (Op::Join(join), next) => {
                let bare = join.norm.is_none() && !join.held && !self.ending.projected;
                if let Some(norm) = self.norm_of(next).filter(|norm| bare && !norm.centred) {
                    let table = [self.scales([join.scale, join.stream_scale]), gains(norm).weights].concat();
                    if let Some(Layer::Experts(mixture)) = self.layers.last_mut() {
                        (mixture.ending, self.ending.ways) = (Some(table), 0);
                        return Ok(());
                    }
                }
                let effect = if join.held { Effect::AddHeld } else { Effect::Add };
                self.join(
                    effect,
                    [join.norm.as_ref(), join.sum_norm.as_ref()],
                    [join.scale, join.stream_scale],
                );
            }
        }
        Ok(())
    }

    /// The first row of a join's table.
    fn scales(&self, scales: [f32; 2]) -> Words {
        let mut row = scales.map(f32::to_bits).to_vec();
        row.resize(self.ending.padded, 0);
        row
    }

    fn join(&mut self, effect: Effect, norms: [Option<&Norm>; 2], scales: [f32; 2]) {
        let mut table = self.scales(scales);
        let beside = self.beside.take();
        table.extend([beside].into_iter().chain(norms).flatten().flat_map(|norm| gains(norm).weights));
        let [norm, sum_norm] = norms.map(|norm| norm.map(normal));
        self.layers.push(Layer::Join {
            kernel: Join { effect, beside: beside.map(normal), norm, sum_norm, ..self.ending },
            table,
        });
        self.ending = Join { ways: 0, projected: false, ..self.ending };
    }

    /// Has the stream staged through a norm, or as it is. Returns the norm if its division is still due.
    fn stage(&mut self, norm: Option<&Norm>) -> Option<Gains<Words>> {
        match self.last() {
            Some(Layer::Store { .. }) => return None,
            last if last.as_deref().is_none_or(Layer::is_residual) => {
                if let Some(norm) = norm.filter(|norm| !norm.centred) {
                    return Some(gains(norm));
                }
            }
            _ => {}
        }
        self.stage_fully(norm);
        None
    }

    /// Has the join before a dense branch stage the stream for these experts too, which saves two more. Returns
    /// whether it can.
    fn stage_aside(&mut self, experts: &Experts) -> bool {
        let (Some(router), None) = (&experts.router.norm, &experts.shared) else { return false };
        let [
            ..,
            Layer::Join { kernel, table },
            Layer::Project(Projection { output: Output::Gated(_), .. }),
            Layer::Project(_),
        ] = &mut self.layers[self.first..]
        else {
            return false;
        };
        let norms = [router, &experts.norm];
        kernel.asides = norms.iter().all(|norm| kernel.next == Some(normal(norm)));
        table.extend(norms.into_iter().filter(|_| kernel.asides).flat_map(|norm| gains(norm).weights));
        kernel.asides
    }

    /// The stage's latest layer that touches the stream.
    fn last(&mut self) -> Option<&mut Layer<Stack, Words>> {
        self.layers[self.first..].iter_mut().rfind(|layer| !layer.is_aside())
    }

    fn stage_fully(&mut self, norm: Option<&Norm>) {
        if !matches!(self.last(), Some(Layer::Join { kernel: Join { stages: false, .. }, .. })) {
            self.join(Effect::None, [None; 2], [1.0; 2]);
        }
        if let Some(Layer::Join { kernel, table }) = self.last() {
            (kernel.stages, kernel.next) = (true, norm.map(normal));
            table.extend(norm.into_iter().flat_map(|norm| gains(norm).weights));
        }
    }

    fn project(&mut self, parts: &[Linear], output: Output, norm: Option<&Norm>) -> Result<()> {
        let (input, norm) = match self.last() {
            Some(Layer::Blend { kernel, .. }) if kernel.side == 0 => (Input::Features, None),
            _ => (Input::Stream, self.stage(norm)),
        };
        let projection = Projection { input, ..self.projection(parts, output, norm)? };
        self.layers.push(Layer::Project(projection));
        Ok(())
    }

    /// Projects for a [`Join`].
    fn output(&mut self, linear: &Linear, input: Input) -> Result<()> {
        let projection = self.projection(slice::from_ref(linear), Output::Plain, None)?;
        self.layers.push(Layer::Project(Projection { input, ..projection }));
        self.ending.projected = true;
        Ok(())
    }

    fn projection(
        &self,
        parts: &[Linear],
        output: Output,
        norm: Option<Gains<Words>>,
    ) -> Result<Projection<Stack, Words>> {
        let align = if matches!(output, Output::Plain | Output::Logits { .. }) { TILE } else { CHUNK };
        let weights = Stack::new(parts.iter().map(|part| part.weights.clone()).collect(), align)?;
        let bias = biases(parts, align);
        let vectors = bias.clone().unwrap_or_default();
        let narrow = |words: Words| {
            let halves: Vec<_> =
                words.into_iter().map(|word| half::bf16::from_f32(f32::from_bits(word))).collect();
            bytemuck::pod_collect_to_vec(&halves)
        };
        let cublas = matches!(Engine::new(self.target, weights.sections, false), Some(Engine::Cublas { .. }));
        let narrows = cublas && output != Output::Residual;
        let bias = if narrows { bias.map(narrow) } else { bias };
        Ok(Projection { weights, output, input: Input::Stream, norm, vectors, bias })
    }

    /// `source` is the operation whose cache it uses, if that is another.
    fn attend(&mut self, attend: &Attend, source: Option<usize>, index: usize) {
        let (heads, isa) = (&attend.heads, self.target.isa);
        let shape = attention_shape(attend, self.plan.pools.len(), self.cache, self.target);
        let (mut start, clip) = (attend.parts()[3], attend.adjust.clip.map(Real::new));
        for (part, (len, grouped)) in attend.parts().into_iter().zip(&attend.adjust.norms).enumerate() {
            let fused = part == 2 && value_epsilon(attend).is_some();
            if len > 0 && !fused && (grouped.is_some() || clip.is_some()) {
                let (size, norm) = grouped.as_ref().map_or((len, None), |own| (own.group, Some(&own.norm)));
                // Queries and keys have been reordered, and values not.
                let source = |at: usize| {
                    if part < 2 { at - at % heads.size + paired(heads, at % heads.size) } else { at }
                };
                let gains =
                    padded(norm.into_iter().flat_map(|norm| (0..len).map(|at| norm.weight[source(at)])));
                let (stride, norm) = (8 * shape.input_quads(), norm.map(normal));
                let kernel = Groups { isa, stride, start, size, count: len / size, norm, clip, onto: None };
                self.layers.push(Layer::Groups { kernel, gains });
            }
            start += len;
        }
        let cache =
            self.caches.iter().position(|&op| Some(op) == source).unwrap_or_else(|| self.new_cache(index));
        let table = attention_table(heads);
        self.layers.push(match heads.query {
            0 => Layer::Store { shape, table, cache },
            _ => Layer::Attend { shape, table, cache },
        });
    }

    fn recur(&mut self, rule: &DeltaRule, index: usize) {
        let DeltaRule { key_heads, value_heads, key_size, value_size, tiled, .. } = *rule;
        let (isa, taps, epsilon) = (self.target.isa, rule.taps(), Real::new(rule.norm.epsilon));
        let delta = Delta { isa, key_heads, value_heads, key_size, value_size, taps, tiled, epsilon };
        let convolution = (0..taps).flat_map(|tap| rule.convolution.iter().skip(tap).step_by(taps));
        let heads = rule.rates.iter().zip(&*rule.decay_bias).flat_map(|(rate, bias)| [rate, bias]);
        let (table, cache) =
            (padded(convolution.chain(heads).chain(&*rule.norm.weight).copied()), self.new_cache(index));
        self.layers.push(Layer::Recur { delta, table, cache });
    }

    fn new_cache(&mut self, op: usize) -> usize {
        self.caches.push(op);
        self.caches.len() - 1
    }

    fn experts(&mut self, experts: &Experts) -> Result<()> {
        let Experts { router, shared, activation, .. } = experts;
        let unstacked = shared.as_ref().filter(|_| stackable(experts).is_none());
        if shared.is_some() && (router.norm.is_some() || *activation == Activation::Clamped) {
            return Err(
                "GPU kernels have no shared expert beside a router's norm or a clamped activation".into()
            );
        }
        let scores: Vec<_> =
            [&router.scores].into_iter().chain(shared.iter().map(|one| &one.score)).cloned().collect();
        let stride = scores
            .iter()
            .map(|part| part.weights.rows.next_multiple_of(TILE))
            .sum::<usize>()
            .next_multiple_of(CHUNK);
        let aside = self.beside.is_some();
        let mut norm = if aside { None } else { self.stage(Some(router_norm(experts))) };
        let projection = self.projection(&scores, Output::Logits { offset: 0, stride }, norm.clone())?;
        let input = if aside { Input::Aside } else { Input::Stream };
        self.layers.push(Layer::Project(Projection { input, ..projection }));
        if router.norm.is_some() && !aside {
            norm = self.stage(Some(&experts.norm));
        }
        let route = Route {
            isa: self.target.isa,
            lanes: self.target.plane.min(32),
            experts: experts.count(),
            active: router.routing.active,
            renormalise: router.routing.renormalise,
            scaled: router.routing.scales.is_some(),
            shared: shared.is_some(),
            stride,
            norm: norm.as_ref().map(|norm| (self.ending.width, norm.epsilon)),
        };
        let mixture = Mixture { aside, ..Mixture::new(experts, route)? };
        self.ending.ways = mixture.ways;
        self.layers.push(Layer::Experts(Box::new(mixture)));
        let Some(one) = unstacked else { return Ok(()) };
        let gate = self.projection(&[one.gate.clone(), one.up.clone()], Output::Gated(*activation), norm)?;
        self.layers.push(Layer::Project(gate));
        self.output(&one.down, Input::Branch)
    }

    fn layer_inputs(&mut self, inputs: &LayerInputs) -> Result<()> {
        self.project(&[inputs.projection.clone().into()], Output::Plain, None)?;
        let (len, size) = (inputs.table.cols, inputs.norm.weight.len());
        let shards = Stack::shards(&inputs.table, self.target.buffer_bytes)?;
        let kernel = Groups {
            isa: self.target.isa,
            stride: len.next_multiple_of(CHUNK),
            start: 0,
            size,
            count: len / size,
            norm: Some(normal(&inputs.norm)),
            clip: None,
            onto: Some(Real::new(inputs.scale)),
        };
        let gains = padded(inputs.norm.weight.iter().copied().cycle().take(len));
        self.layers.extend([Layer::LookUp { shards, width: len }, Layer::Groups { kernel, gains }]);
        Ok(())
    }
}

fn router_norm(experts: &Experts) -> &Norm {
    experts.router.norm.as_ref().unwrap_or(&experts.norm)
}

fn gains(norm: &Norm) -> Gains<Words> {
    Gains { weights: padded(norm.weight.iter().copied()), epsilon: Real::new(norm.epsilon) }
}

fn normal(norm: &Norm) -> Normal {
    Normal { epsilon: Real::new(norm.epsilon), centred: norm.centred }
}

/// The parts' biases, if any has one, padded as [`Stack::new`] pads their weights.
pub fn biases(parts: &[Linear], align: usize) -> Option<Words> {
    parts.iter().any(|part| part.bias.is_some()).then(|| {
        padded(parts.iter().flat_map(|part| {
            let given = part.bias.iter().flat_map(|bias| bias.iter().copied());
            given.chain(std::iter::repeat(0.0)).take(part.weights.rows.next_multiple_of(align))
        }))
    })
}

/// A delta net's four projections, with the two small ones widened if that is needed to fit in a stack.
fn few_layouts(parts: &[Linear]) -> Vec<Linear> {
    let mut parts = parts.to_vec();
    if parts.chunk_by(|a, b| a.weights.layout == b.weights.layout).count() > 3 {
        for Linear { weights, .. } in &mut parts[2..] {
            let values: Vec<f32> = (0..weights.rows).flat_map(|row| weights.row(row)).collect();
            *weights = Matrix::dense(
                weights.rows,
                weights.cols,
                Float::F32,
                bytemuck::cast_slice(&values).to_vec().into(),
            );
        }
    }
    parts
}
