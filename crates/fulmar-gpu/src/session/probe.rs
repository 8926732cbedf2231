//! Times a step's parts, and changes a loaded plan's kernels.

use super::{Session, band_rows};
use crate::{
    attend::{self, Attention},
    context::Work,
    kernels::project::Output,
    launch::{Command, Product},
    layers::{Input, Layer, Projection},
    scratch::DECODE_ROWS,
    tiling, timing,
};
use fulmar_core::{
    DeviceError, Phase, Step,
    probe::{Build, Choices, Operation, Part, Probe, Site},
};
use std::{collections::HashSet, iter::zip};

const LOGITS: Output = Output::Logits { offset: 0, stride: 0 };

impl Session {
    /// A step's launches, in groups that share a purpose and a kernel.
    fn groups(&mut self, step: &Step) -> Result<Vec<(Part, Vec<Work>)>, DeviceError> {
        self.reserve(step)?;
        let extent = self.prepare(step).map_err(|cause| self.arena.context.failed(cause))?;
        let (mut starts, mut groups) = (Vec::new(), Vec::<(Part, Vec<Work>)>::new());
        let (work, operations) = (self.program(extent).work(&mut starts), operations(&self.layers.layers));
        let mut shards = self.layers.head().iter();
        for (index, work) in work.into_iter().enumerate() {
            let kernel = match &work {
                Command::Launch { kernel, .. } => format!("{kernel:?}"),
                Command::Cublas(Product { shape, .. }) => format!("cuBLASLt({shape:?})"),
                Command::Break => continue,
            };
            let is = |name: &str| kernel.split([' ', '(']).next() == Some(name);
            let layer = starts.partition_point(|&start| start <= index).checked_sub(1);
            let (operation, site) = match layer.map(|at| self.layers.layers.get(at).zip(operations.get(at))) {
                None => (Operation::Embedding, None),
                Some(Some((Layer::Project(Projection { weights, output, .. }), &operation)))
                    if is("Project") =>
                {
                    (operation, Some(tiling::name(weights.sections, *output)))
                }
                Some(Some((Layer::Attend { shape, .. }, &operation))) if is("Split") || is("Merge") => {
                    (operation, (step.phase == Phase::Decode).then(|| attend::name(*shape)))
                }
                Some(Some((_, &operation))) => (operation, None),
                Some(None) if is("Project") => {
                    (Operation::Head, shards.next().map(|shard| tiling::name(shard.sections, LOGITS)))
                }
                Some(None) if is("Scan") || is("Choose") => (Operation::Sampling, None),
                Some(None) => (Operation::Head, None),
            };
            match groups.iter_mut().find(|(part, _)| part.operation == operation && part.kernel == kernel) {
                Some((part, group)) => {
                    part.calls += 1;
                    // Short submissions, as in the step itself.
                    group.extend((step.phase == Phase::Prefill).then_some(Command::Break));
                    group.push(work);
                }
                None => groups.push((Part { operation, site, kernel, calls: 1, seconds: 0.0 }, vec![work])),
            }
        }
        Ok(groups)
    }
}

/// What each layer is for.
fn operations(layers: &[Layer]) -> Vec<Operation> {
    let mut last = Operation::Embedding;
    let purpose = |(index, layer): (usize, &Layer)| {
        let ended = index.checked_sub(1).is_some_and(|before| layers[before].is_residual());
        last = match layer {
            Layer::Project(Projection { input: Input::Branch, .. }) => last.output(),
            Layer::Project(Projection { output: Output::Logits { .. }, .. }) | Layer::Experts(_) => {
                Operation::Experts
            }
            // A shared expert.
            Layer::Project(_) if last == Operation::Experts && !ended => last,
            Layer::Project(Projection { output: Output::Gated(_), .. }) => Operation::GateUp,
            Layer::Project(_) | Layer::Groups { .. } => {
                match layers[index + 1..].iter().find(|next| !matches!(next, Layer::Groups { .. })) {
                    Some(Layer::Attend { .. }) => Operation::Qkv,
                    Some(Layer::Recur { .. }) => Operation::DeltaInput,
                    _ => Operation::LayerInputs,
                }
            }
            Layer::Attend { .. } => Operation::Attention,
            Layer::Recur { .. } => Operation::Delta,
            Layer::LookUp { .. } | Layer::Inject { .. } => Operation::LayerInputs,
            _ => Operation::Norms,
        };
        last
    };
    layers.iter().enumerate().map(purpose).collect()
}

impl Probe for Session {
    fn sites(&self) -> Vec<Site> {
        let (target, mut seen) = (self.arena.context.target(), HashSet::new());
        let inner = self.layers.projections().map(|own| (own.weights.sections, own.output));
        let head = self.layers.head().iter().map(|shard| (shard.sections, LOGITS));
        let projections = inner.chain(head).map(|(sections, output)| tiling::site(target, sections, output));
        let all = projections.chain(self.layers.attends().map(|shape| attend::site(target, shape)));
        all.filter(|site| seen.insert(site.name.clone())).collect()
    }

    fn choose(&mut self, choices: &Choices) -> Result<(), DeviceError> {
        let context = self.arena.context.with_choices(choices);
        let (target, failed) = (context.target(), |cause| context.failed(cause));
        self.arena.queue.drain().map_err(failed)?;
        self.recordings.clear();
        let each =
            self.layers.attends().map(|shape| Attention::new(target, shape, Phase::Decode).partial_bytes());
        let partials = DECODE_ROWS * each.max().unwrap_or(0);
        if partials as u64 > self.scratch.partials.bytes {
            let larger = self.arena.scratch(partials).map_err(failed)?;
            self.arena.held -= std::mem::replace(&mut self.scratch.partials, larger).bytes;
        }
        self.band_rows = band_rows(target, &self.layers);
        self.arena.context = context;
        Ok(())
    }

    fn builds(&mut self, step: &Step) -> Result<Vec<Build>, DeviceError> {
        let context = self.arena.context.clone();
        let build = |(Part { kernel: name, site, .. }, work): (Part, Vec<Work>)| {
            let Some(Command::Launch { kernel, .. }) = work.into_iter().next() else { return None };
            let (context, known) = (context.clone(), context.knows(&*kernel));
            (!known).then(|| Build { name, site, run: Box::new(move || context.try_out(&*kernel)) })
        };
        Ok(self.groups(step)?.into_iter().filter_map(build).collect())
    }

    fn parts(&mut self, step: &Step, repeats: usize) -> Result<Vec<Part>, DeviceError> {
        let (parts, groups): (Vec<_>, Vec<_>) = self.groups(step)?.into_iter().unzip();
        let seconds = timing::in_turn(&mut self.arena, groups, repeats);
        let seconds = seconds.map_err(|cause| self.arena.context.failed(cause))?;
        Ok(zip(parts, seconds).map(|(part, seconds)| Part { seconds, ..part }).collect())
    }
}
