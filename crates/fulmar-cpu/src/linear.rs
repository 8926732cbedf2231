//! The fused matrix operations: each shares out patches of a product and finishes them while they
//! are in cache.

use crate::{
    input::{Activations, Input},
    memory::{Buffer, Disjoint},
    pool::Pool,
    rows::{activate, add},
    simd::{LANES, Simd},
    weights::{self, Patch, Weights},
};
use fulmar_core::{Activation, Phase, Vector};
use std::{ops::Range, slice};

pub struct Linear {
    pub weights: Weights,
    pub bias: Option<Vector>,
}

/// What a step's products share.
pub struct Products<'a, S> {
    pub s: S,
    pub pool: &'a Pool,
    pub phase: Phase,
    /// One for each encoding that an operation needs.
    pub encoded: &'a mut Vec<Buffer>,
}

/// Rows that go through one of the matrices in a stack. Each of those has as many features as the
/// output, padded to a multiple of [`weights::ALIGN`].
pub struct Group {
    pub matrix: usize,
    pub rows: Range<usize>,
}

/// Cuts the results of one or two matrices of the same shape into patches, features varying fastest.
struct Grid {
    rows: Range<usize>,
    features: usize,
    height: usize,
    width: usize,
    /// Which of an operation's linears this is of, and its first feature there.
    part: usize,
    base: usize,
    /// Where its results start in each row of the output.
    column: usize,
}

/// The patches of several grids, numbered in turn.
struct Patches {
    grids: Vec<Grid>,
    starts: Vec<usize>,
    len: usize,
}

impl Grid {
    fn new(rows: Range<usize>, features: usize, (height, width): (usize, usize)) -> Self {
        Self { height: height.min(rows.len()), rows, features, width, part: 0, base: 0, column: 0 }
    }

    fn len(&self) -> usize {
        self.rows.len().div_ceil(self.height) * self.features.div_ceil(self.width)
    }

    /// A patch's rows and features.
    fn place(&self, index: usize) -> (Range<usize>, Range<usize>) {
        let across = self.features.div_ceil(self.width);
        let (row, feature) = (self.rows.start + index / across * self.height, index % across * self.width);
        (row..self.rows.end.min(row + self.height), feature..self.features.min(feature + self.width))
    }
}

impl Patches {
    fn new(grids: impl Iterator<Item = Grid>) -> Self {
        let (grids, mut starts, mut len) = (Vec::from_iter(grids), Vec::new(), 0);
        for grid in &grids {
            starts.push(len);
            len += grid.len();
        }
        Self { grids, starts, len }
    }

    fn of_groups(groups: &[Group], features: usize, patch: (usize, usize)) -> Self {
        Self::new(groups.iter().map(|group| Grid {
            base: group.matrix * features.next_multiple_of(weights::ALIGN),
            ..Grid::new(group.rows.clone(), features, patch)
        }))
    }

    /// A patch's grid, and its number there.
    fn get(&self, index: usize) -> (&Grid, usize) {
        let grid = self.starts.partition_point(|&start| start <= index) - 1;
        (&self.grids[grid], index - self.starts[grid])
    }
}

impl Linear {
    /// Patch `index` of `weights · input + bias`.
    fn patch<S: Simd>(
        &self,
        s: S,
        phase: Phase,
        input: &Input,
        (grid, index): (&Grid, usize),
        [out, scratch]: [&mut [f32]; 2],
    ) {
        let (rows, features) = grid.place(index);
        let patch = Patch { rows: rows.clone(), feature: grid.base + features.start, width: grid.width, out };
        self.weights.multiply(s, phase, input, patch, scratch);
        if let Some(bias) = &self.bias {
            let bias = &bias[grid.base..][features];
            out.chunks_mut(grid.width).take(rows.len()).for_each(|row| add(row, bias, 1.0));
        }
    }
}

impl<S: Simd> Products<'_, S> {
    /// Writes the parts' results side by side in each row of `out`, or adds them to it.
    pub fn project(&mut self, x: Activations, parts: &[Linear], out: &mut [f32], accumulate: bool) {
        let mut end = 0;
        let grids = parts.iter().enumerate().map(|(part, linear)| {
            let (column, features) = (end, linear.weights.rows);
            end += features;
            Grid { part, column, ..Grid::new(0..x.rows(), features, self.patch(&parts[part..=part])) }
        });
        let patches = Patches::new(grids);
        self.write(x, parts, &patches, out, accumulate);
    }

    /// Writes each group's results to its rows of `out`.
    pub fn project_groups(&mut self, x: Activations, stack: &Linear, groups: &[Group], out: &mut [f32]) {
        let parts = slice::from_ref(stack);
        self.write(
            x,
            parts,
            &Patches::of_groups(groups, out.len() / x.rows(), self.patch(parts)),
            out,
            false,
        );
    }

    /// `out = activation(gate · x) * (up · x)`.
    pub fn gate(&mut self, x: Activations, pair: &[Linear; 2], activation: Activation, out: &mut [f32]) {
        self.gate_groups(x, pair, &[Group { matrix: 0, rows: 0..x.rows() }], activation, out);
    }

    pub fn gate_groups(
        &mut self,
        x: Activations,
        pair: &[Linear; 2],
        groups: &[Group],
        activation: Activation,
        out: &mut [f32],
    ) {
        let (Self { s, pool, phase, .. }, [gate, up]) = (&*self, pair);
        let (s, pool, phase) = (*s, *pool, *phase);
        let patches = Patches::of_groups(groups, out.len() / x.rows(), self.patch(pair));
        let (inputs, out) = (self.encode(x, pair), Disjoint::new(out));
        pool.for_each(patches.len, pool.blocking.patches, |index, scratch| {
            let (grid, index) = patches.get(index);
            let size = grid.height * grid.width;
            let [gates, ups, scratch] = scratch.split([size, size, weights::SCRATCH]);
            gate.patch(s, phase, &inputs[0], (grid, index), [gates, scratch]);
            up.patch(s, phase, &inputs[1], (grid, index), [ups, scratch]);
            let (rows, features) = grid.place(index);
            s.enter(
                #[inline(always)]
                || {
                    let vectors = gates.chunks_exact_mut(LANES).zip(ups.chunks_exact(LANES));
                    for (gate, up) in vectors.take(rows.len() * grid.width / LANES) {
                        s.store(gate, activate(s, activation, s.load(gate), s.load(up)));
                    }
                    for (row, results) in rows.zip(gates.chunks_exact(grid.width)) {
                        // SAFETY: patches do not overlap.
                        let out = unsafe { out.part(row * grid.features + features.start, features.len()) };
                        copy(s, out, results);
                    }
                },
            );
        });
    }

    /// The rows and features of a patch that suits all the linears.
    fn patch(&self, linears: &[Linear]) -> (usize, usize) {
        let suggested = linears.iter().map(|linear| linear.weights.patch(self.phase));
        let (height, width) = suggested.max().unwrap_or((1, 1));
        ((height * self.pool.blocking.height_pct).div_ceil(100), width)
    }

    fn write(
        &mut self,
        x: Activations,
        parts: &[Linear],
        patches: &Patches,
        out: &mut [f32],
        accumulate: bool,
    ) {
        let Self { s, pool, phase, .. } = *self;
        let (inputs, stride) = (self.encode(x, parts), out.len() / x.rows());
        let out = Disjoint::new(out);
        pool.for_each(patches.len, pool.blocking.patches, |index, scratch| {
            let (grid, index) = patches.get(index);
            let [results, scratch] = scratch.split([grid.height * grid.width, weights::SCRATCH]);
            parts[grid.part].patch(s, phase, &inputs[grid.part], (grid, index), [results, scratch]);
            let (rows, features) = grid.place(index);
            s.enter(
                #[inline(always)]
                || {
                    for (row, results) in rows.zip(results.chunks_exact(grid.width)) {
                        // SAFETY: patches do not overlap.
                        let out =
                            unsafe { out.part(row * stride + grid.column + features.start, features.len()) };
                        if accumulate { add(out, results, 1.0) } else { copy(s, out, results) }
                    }
                },
            );
        });
    }

    /// Readies the linears, and gives each an input, encoded once for those that agree.
    fn encode(&mut self, x: Activations, linears: &[Linear]) -> Vec<Input<'_>> {
        if self.encoded.len() < linears.len() {
            self.encoded.resize_with(linears.len(), Buffer::default);
        }
        let mut inputs: Vec<Input> = Vec::with_capacity(linears.len());
        for (linear, buffer) in linears.iter().zip(self.encoded.iter_mut()) {
            linear.weights.prepare(self.s, self.pool, x.rows());
            let encoding = linear.weights.encoding::<S>();
            let known = inputs.iter().find(|input| input.encoding == encoding).copied();
            inputs.push(known.unwrap_or_else(|| x.encode(self.s, self.pool, encoding, buffer)));
        }
        inputs
    }
}

/// Fills `out` from the start of `values`; quicker than a library call at these lengths.
#[inline(always)]
fn copy<S: Simd>(s: S, out: &mut [f32], values: &[f32]) {
    if out.len().is_multiple_of(LANES) {
        for (out, values) in out.chunks_exact_mut(LANES).zip(values.chunks_exact(LANES)) {
            s.store(out, s.load(values));
        }
    } else {
        out.copy_from_slice(&values[..out.len()]);
    }
}
