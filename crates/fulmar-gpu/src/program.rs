//! Lists the launches of one step.

use crate::{
    attend::{Attention, Operands},
    context::{Work, launch},
    encode::Extent,
    kernels::{
        CHUNK, TILE, UNITS,
        attention::{Shape, rotate::Append},
        bulk::Normalise,
        delta::{
            Delta,
            chunked::{Leap, Solve},
            convolve::Convolve,
            finish::Finish,
            step::Step,
            sweep::Recur,
        },
        draft::Way,
        join::Join,
        meta,
        project::{Output, Project},
        sample::{Choose, SLICE, Scan},
        stream::{Embed, Stage},
        task::Kind,
        touch::Cap,
    },
    launch::{Buffer, Command, Products, Target},
    layers::{Ending, Gains, Input, Layer, Layers, Projection},
    matrices::Packed,
    products::{Engine, Product},
    scratch::Scratch,
    tiling,
};
use fulmar_core::Phase;

pub struct Program<'a> {
    pub target: &'a Target,
    pub layers: &'a Layers,
    pub scratch: &'a Scratch,
    pub meta: &'a Buffer,
    /// As [`Layers::caches`] lists them.
    pub caches: &'a [Buffer],
    pub extent: Extent,
}

impl Program<'_> {
    /// `starts` gains the index of each layer's first launch, and then that of the head's.
    pub fn work(&self, starts: &mut Vec<usize>) -> Vec<Work> {
        let Self { layers, scratch, extent, .. } = self;
        let ([before, after], mut work) = (layers.stages(extent.drafts), Vec::new());
        if extent.upkeep {
            (0..after.len()).for_each(|index| self.layer(after, index, &mut work));
            return work;
        }
        self.look_up(&layers.embedding, layers.width, &scratch.stream, &mut work);
        let ending =
            layers.draft.as_ref().filter(|_| extent.drafts).map_or(&layers.ending, |draft| &draft.ending);
        let mut own = before.iter().filter(|layer| !layer.is_aside());
        match own.clone().next() {
            _ if self.is_bulk() => {}
            Some(Layer::Project(Projection { norm: Some(norm), .. })) => work.push(self.stage(norm, false)),
            _ => {}
        }
        for (index, layer) in before.iter().enumerate() {
            starts.push(work.len());
            self.layer(before, index, &mut work);
            if extent.phase == Phase::Prefill && matches!(layer, Layer::Attend { .. } | Layer::Recur { .. }) {
                work.push(Command::Break);
            }
        }
        starts.push(work.len());
        if extent.picks > 0 {
            // When every row is picked, a residual projection has staged them already.
            let staged = own.next_back().is_some_and(Layer::is_residual) && !self.is_bulk();
            match &ending.centred {
                Some((kernel, table)) => work.push(self.join(*kernel, table)),
                None if staged && extent.picks == extent.rows => {}
                None => work.push(self.stage(&ending.norm, true)),
            }
            self.pick(ending, &mut work);
        }
        work
    }

    /// Whether projections are large matrix products.
    fn is_bulk(&self) -> bool {
        self.extent.phase == Phase::Prefill && self.target.products != Products::Narrow
    }

    /// The engine for a layer, if it is a large matrix product. Scores must not be rounded to bf16, and are few.
    fn engine(&self, layer: &Layer) -> Option<Engine> {
        let Layer::Project(Projection { weights, output, .. }) = layer else { return None };
        let large = self.is_bulk() && !matches!(output, Output::Logits { .. });
        Engine::new(self.target, weights.sections, false).filter(|_| large)
    }

    /// Whether layer `index` finds its input in regrouped order: it wants that, and nothing else reads the input.
    fn is_regrouped(&self, stage: &[Layer], index: usize) -> bool {
        let wants = |layer| self.engine(layer) == Some(Engine::Warpgroup);
        let Some(Layer::Project(projection)) = stage.get(index).filter(|layer| wants(layer)) else {
            return false;
        };
        match (projection.input, stage[..index].last()) {
            (Input::Branch, Some(Layer::Attend { .. })) => true,
            (Input::Branch, Some(gate)) => wants(gate),
            (Input::Stream, _) => {
                // After a store, the next projection takes the same input.
                let next = stage[index + 1..].iter().find(|next| !matches!(next, Layer::Groups { .. }));
                projection.norm.is_some() && !matches!(next, Some(Layer::Store { .. }))
            }
            _ => false,
        }
    }

    fn layer(&self, stage: &[Layer], index: usize, work: &mut Vec<Work>) {
        let (Scratch { stream, normed, wide, branch, inputs, scores, features, unused, .. }, rows) =
            (self.scratch, self.extent.rows);
        let regrouped = [index, index + 1].map(|index| self.is_regrouped(stage, index));
        match &stage[index] {
            layer @ Layer::Project(projection) => {
                let Projection { weights, output, vectors, bias, .. } = projection;
                let mut norm = projection.norm.as_ref();
                if self.is_bulk() {
                    work.extend(norm.take().map(|norm| self.normalise(norm, regrouped[0])));
                }
                if let Some(engine) = self.engine(layer) {
                    return self.project_bulk(projection, engine, regrouped, work);
                }
                let out = match output {
                    Output::Logits { .. } => scores,
                    Output::Plain => wide,
                    Output::Gated(_) => branch,
                    Output::Residual => normed,
                };
                let (input, count) = (self.input(projection), (meta::ROWS, rows));
                work.push(self.project(
                    (weights, *output),
                    norm,
                    (vectors, bias.is_some()),
                    count,
                    [input, out],
                ));
            }
            Layer::Attend { shape, table, cache } => {
                self.attend(Shape { regroups: regrouped[1], ..*shape }, table, &self.caches[*cache], work)
            }
            Layer::Recur { delta, table, cache } => self.recur(*delta, table, &self.caches[*cache], work),
            Layer::Experts(mixture) => {
                let step = (self.extent.phase, rows, self.is_bulk());
                mixture.work(self.target, step, (self.meta, self.scratch), work);
            }
            Layer::Join { kernel, table } => work.push(self.join(*kernel, table)),
            Layer::Groups { kernel, gains } => {
                work.push(launch(*kernel, [kernel.count, rows, 1], &[gains, wide, inputs]))
            }
            Layer::LookUp { shards, width } => self.look_up(shards, *width, inputs, work),
            Layer::Inject { kernel, start } => {
                let grid = [(kernel.padded / 2).div_ceil(UNITS), rows, 1];
                work.push(launch(*kernel, grid, &[start, wide, inputs, branch]));
            }
            Layer::Carry { kernel, table } => {
                let memory = self.caches.last().filter(|_| kernel.way != Way::Tap).unwrap_or(unused);
                work.push(launch(*kernel, [rows, 1, 1], &[self.meta, table, stream, memory, features]));
            }
            Layer::Store { shape, table, cache } => {
                work.push(self.append(*shape, table, &self.caches[*cache]))
            }
            Layer::Blend { kernel, base } => {
                let (grid, input) =
                    ([(kernel.padded / 2).div_ceil(UNITS), rows, 1], [normed, wide][kernel.side]);
                work.push(launch(*kernel, grid, &[self.meta, base, scores, input, features, stream]));
            }
        }
    }

    fn input(&self, projection: &Projection) -> &Buffer {
        match projection.input {
            Input::Stream => &self.scratch.normed,
            Input::Branch => &self.scratch.branch,
            Input::Aside => &self.scratch.asides[0],
            Input::Features => &self.scratch.features,
        }
    }

    fn append(&self, shape: Shape, table: &Buffer, cache: &Buffer) -> Work {
        let grid = [(8 * shape.heads()).div_ceil(UNITS), self.extent.rows, 1];
        launch(Append(shape), grid, &[self.meta, table, &self.scratch.wide, cache, cache])
    }

    fn look_up(&self, shards: &[Packed], width: usize, out: &Buffer, work: &mut Vec<Work>) {
        let mut first_token = 0;
        for Packed { sections, buffer, .. } in shards {
            let grid = [(self.extent.rows * width.next_multiple_of(CHUNK) / 32).div_ceil(UNITS), 1, 1];
            let embed = Embed { isa: self.target.isa, sections: *sections, first_token, width };
            work.push(launch(embed, grid, &[self.meta, buffer, buffer, &self.scratch.picked, out]));
            first_token += sections.tiles() * TILE;
        }
    }

    fn join(&self, kernel: Join, table: &Buffer) -> Work {
        let Scratch { stream, normed, wide, held, asides: [first, second], routes, results, .. } =
            self.scratch;
        let rows = if kernel.picked { self.extent.picks } else { self.extent.rows };
        launch(
            kernel,
            [rows, 1, 1],
            &[self.meta, table, wide, results, routes, held, stream, normed, first, second],
        )
    }

    fn normalise(&self, norm: &Gains, regroups: bool) -> Work {
        let (width, padded) = (self.layers.width, self.layers.padded_width());
        let kernel = Normalise { isa: self.target.isa, width, padded, epsilon: norm.epsilon, regroups };
        let Scratch { stream, normed, .. } = self.scratch;
        launch(kernel, [self.extent.rows, 1, 1], &[&norm.weights, stream, normed, normed])
    }

    fn stage(&self, norm: &Gains, picked: bool) -> Work {
        let (width, Scratch { stream, normed, squares, .. }) = (self.layers.padded_width(), self.scratch);
        let rows = if picked { self.extent.picks } else { self.extent.rows };
        let grid = [(rows * width / 2).div_ceil(UNITS), 1, 1];
        launch(
            Stage { isa: self.target.isa, width, picked },
            grid,
            &[self.meta, &norm.weights, stream, normed, squares],
        )
    }

    /// `count` is the header word that counts the rows, and `live` its value.
    fn project(
        &self,
        (weights, output): (&Packed, Output),
        norm: Option<&Gains>,
        (vectors, bias): (&Buffer, bool),
        (count, live): (usize, usize),
        [input, out]: [&Buffer; 2],
    ) -> Work {
        let Scratch { stream, squares, .. } = self.scratch;
        let norm = norm.map(|norm| (self.layers.width, norm.epsilon));
        let kernel =
            Project { norm, bias, count, ..tiling::projection(self.target, weights.sections, output, live) };
        let buffers =
            [self.meta, &weights.buffer, &weights.buffer, vectors, input, squares, out, stream, squares];
        launch(kernel, [live.div_ceil(kernel.rows), kernel.groups(), 1], &buffers)
    }

    fn project_bulk(
        &self,
        projection: &Projection,
        engine: Engine,
        regrouped: [bool; 2],
        work: &mut Vec<Work>,
    ) {
        let (Scratch { stream, wide, branch, .. }, Projection { weights, bias, .. }) =
            (self.scratch, projection);
        let (kind, activation, out) = match projection.output {
            Output::Residual => (Kind::Residual, None, stream),
            Output::Gated(activation) => (Kind::Plain, Some(activation), branch),
            _ => (Kind::Plain, None, wide),
        };
        let (bias, input) = (bias.as_ref(), (self.input(projection), self.extent.rows));
        let regrouped = [regrouped[0], regrouped[1] && activation.is_some()];
        Product { engine, weights, bias, kind, activation, input, out, regrouped }.work(
            self.target,
            self.scratch,
            work,
        );
    }

    fn attend(&self, shape: Shape, table: &Buffer, cache: &Buffer, work: &mut Vec<Work>) {
        let Scratch { wide, branch, partials, arrivals, .. } = self.scratch;
        let Extent { phase, bands, band_rows, single, spans, .. } = self.extent;
        let fused = single && phase == Phase::Decode && !shape.borrows;
        if !fused {
            work.push(self.append(shape, table, cache));
        }
        let operands =
            Operands { meta: self.meta, table, heads: wide, cache, partials, arrivals, out: branch };
        Attention::new(self.target, shape, phase)
            .narrowed(band_rows, fused)
            .work(bands, spans, &operands, work);
    }

    fn recur(&self, delta: Delta, table: &Buffer, slots: &Buffer, work: &mut Vec<Work>) {
        let (Scratch { wide, branch, prepared, results, .. }, meta) = (self.scratch, self.meta);
        let (convolve, recur, finish) = (Convolve(delta), Recur(delta), Finish(delta));
        let Extent { phase, rows, segments, applied, plain, .. } = self.extent;
        // Clusters only pay while multiprocessors would otherwise be idle.
        let parts =
            if self.target.hopper && rows * delta.value_heads <= self.target.processors { 4 } else { 1 };
        if let Some(step) = Step::fitting(delta, parts).filter(|_| plain) {
            let buffers = [meta, table, wide, slots, branch];
            return work.push(launch(step, [delta.value_heads * step.parts, rows, 1], &buffers));
        }
        work.push(launch(convolve, [convolve.groups(), applied, 1], &[meta, table, wide, slots, prepared]));
        let buffers = [meta, wide, prepared, prepared, slots, results];
        if phase == Phase::Prefill && delta.is_chunked() {
            work.push(launch(Solve(delta), Solve(delta).grid(rows, segments), &[meta, prepared, prepared]));
            work.push(launch(Leap(delta), [Leap(delta).groups(), segments, 1], &buffers));
        } else {
            work.push(launch(recur, [recur.groups(), segments, 1], &buffers));
        }
        work.push(launch(finish, [finish.groups(), rows, 1], &[table, wide, results, branch]));
    }

    fn pick(&self, ending: &Ending, work: &mut Vec<Work>) {
        let Scratch { normed, wide: scores, logits, cells, picked, shortlists, unused, .. } = self.scratch;
        let (isa, vocabulary, picks) = (self.target.isa, self.layers.vocabulary, self.extent.picks);
        let (mut offset, stride) = (0, vocabulary.next_multiple_of(SLICE));
        let norm = Some(&ending.norm).filter(|_| ending.centred.is_none());
        let project = |weights, offset, stride, out| {
            let output = Output::Logits { offset, stride };
            self.project((weights, output), norm, (unused, false), (meta::PICKS, picks), [normed, out])
        };
        for shard in self.layers.head() {
            work.push(project(shard, offset, stride, logits));
            offset += shard.sections.tiles() * TILE;
        }
        if let Some(cap) = ending.cap {
            work.push(launch(
                Cap { isa, cap, vocabulary, stride },
                [vocabulary.div_ceil(UNITS), picks, 1],
                &[logits],
            ));
        }
        if let Some((weights, kernel)) = self.layers.selector().filter(|_| self.extent.drafts) {
            work.push(project(weights, 0, kernel.row_words(), shortlists));
            work.push(launch(*kernel, [kernel.slices(), picks, 1], &[logits, shortlists]));
        }
        work.push(launch(
            Scan { isa, vocabulary },
            [stride / SLICE, picks, 1],
            &[self.meta, logits, picked, scores, cells],
        ));
        work.push(launch(Choose { isa, vocabulary }, [picks, 1, 1], &[self.meta, scores, cells, picked]));
    }
}
