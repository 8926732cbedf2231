//! Prefill's matrix product on cooperative matrices and `simdgroup_matrix`.
//!
//! Their one common input type is `f16`, whose range is too small for real activations. So each input
//! row and each tile of weights is scaled to fill that range, and the `f32` result is scaled back.

use super::{
    Float4, Quad, TILE, UNITS,
    experts::gated,
    kernel,
    primitives::{block_max, pack_run, slot, unpack_run},
    steering::hurry,
    task::{Kind, Share, Task},
    weights::{TABLES, code_tables, fetch_any, holds, values},
};
use cubecl::prelude::*;
use half::f16;

pub type Half4 = Vector<f16, Const<4>>;

/// What the largest magnitude is scaled to.
pub const FULL_SCALE: f32 = 16384.0;

/// A device's square matrix instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cooperative {
    pub size: usize,
    /// The widest that a plane may be. If planes turn out narrower, the extra ones only help to load.
    pub plane: usize,
}

impl Cooperative {
    /// That a [`Gemm`] of this many rows needs.
    pub fn shared_bytes(&self, rows: usize) -> usize {
        8 * (rows + Gemm::FEATURES) * Gemm::PITCH + 4 * (self.strips() + rows + Gemm::TILES + TABLES)
    }

    /// Whether registers hold large workgroups' sums and two sets of operands, as NVIDIA's do. Wider planes each
    /// hold more matrices, and Apple's small ones are ordinary arithmetic.
    pub fn is_roomy(&self) -> bool {
        self.size == 16 && self.plane == 32
    }

    fn planes(&self) -> usize {
        UNITS / self.plane
    }

    /// Floats in a *strip* for each plane: one matrix's rows of two tiles' results.
    fn strips(&self) -> usize {
        self.planes() * self.size * 2 * TILE
    }
}

/// Copies staged rows as scaled `f16`. A workgroup takes one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rescale {
    pub runs: usize,
}

kernel!(Rescale => rescale_kernel::RescaleKernel(staged, converted, scales), |_| UNITS);

#[cube(launch_unchecked)]
fn rescale_kernel(staged: &[Quad], converted: &mut [Quad], scales: &mut [f32], #[comptime] config: Rescale) {
    let first = CUBE_POS_X as usize * config.runs;
    let mut largest = 0.0f32.runtime();
    for run in range_stepped(UNIT_POS as usize, config.runs, UNITS) {
        largest = max(largest, magnitude(&unpack_run(staged[first + run])));
    }
    let mut exchange = Shared::<[u32]>::new_slice(comptime!(UNITS / 8));
    let scale = scale_for(block_max(&mut exchange, largest));
    for run in range_stepped(UNIT_POS as usize, config.runs, UNITS) {
        let elements = unpack_run(staged[first + run]);
        let mut out = Quad::new(0u32);
        #[unroll]
        for pair in 0..4usize {
            let mut two = Vector::<f32, Const<2>>::new(elements[2 * pair] / scale);
            two.insert(1usize, elements[2 * pair + 1] / scale);
            out.insert(pair, u32::reinterpret(Vector::<f16, Const<2>>::cast_from(two)));
        }
        converted[first + run] = out;
    }
    if UNIT_POS == 0 {
        scales[CUBE_POS_X as usize] = scale;
    }
}

#[cube]
pub fn magnitude(run: &Array<f32>) -> f32 {
    let mut largest = 0.0f32.runtime();
    #[unroll]
    for element in 0..8usize {
        largest = max(largest, run[element].abs());
    }
    largest
}

/// The power of two that divides `largest` down to between one and two times [`FULL_SCALE`].
#[cube]
pub fn scale_for(largest: f32) -> f32 {
    f32::reinterpret(u32::reinterpret(max(largest, 1e-20f32)) & 0x7f80_0000u32) * comptime!(1.0 / FULL_SCALE)
}

/// Half `part` of `run * factor`.
#[cube]
pub fn halves(run: &Array<f32>, factor: f32, #[comptime] part: usize) -> Half4 {
    let mut four = Float4::new(0.0f32);
    #[unroll]
    for element in 0..4usize {
        four.insert(element, run[4 * part + element] * factor);
    }
    Half4::cast_from(four)
}

/// A workgroup multiplies some rows by [`Gemm::TILES`] tiles, of which a gate's and an up projection's alternate.
///
/// Each row of its shared tiles has two halves of 16 columns, and one is filled while the other is multiplied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Gemm {
    pub task: Task,
    pub matrix: Cooperative,
    /// 64, 128 or 256.
    pub rows: usize,
}

impl Gemm {
    pub const TILES: usize = UNITS / 32;
    const FEATURES: usize = Self::TILES * TILE;
    /// Vectors per row of a shared tile: 32 columns, and padding against bank conflicts.
    const PITCH: usize = 10;

    /// Halves between loading operands and multiplying them, so that the matrix units run beside the loads.
    fn lag(&self) -> usize {
        usize::from(self.matrix.is_roomy())
    }

    /// Whether there are registers to load each chunk while the last is still in use. Anything less gains nothing on
    /// NVIDIA, where using one load waits for all that have been issued.
    fn is_doubled(&self) -> bool {
        self.matrix.is_roomy() && self.rows <= 128 && self.task.sections.held() <= 32
    }

    /// Runs of input that are loaded at a time.
    fn stretch(&self) -> usize {
        if self.is_doubled() { 4 } else { 1 }
    }

    /// Planes along the rows; the rest lie along the features.
    fn down(&self) -> usize {
        ((1 << (self.matrix.planes().ilog2() / 2)) * self.rows.div_ceil(Self::FEATURES))
            .max(self.matrix.planes() / 4)
    }

    /// Matrices that a plane holds along the rows and along the features.
    fn held(&self) -> (usize, usize) {
        (
            self.rows / self.matrix.size / self.down(),
            Self::FEATURES / self.matrix.size * self.down() / self.matrix.planes(),
        )
    }
}

kernel!(Gemm => gemm_kernel::GemmKernel(quads, words, ranges, bias, order, bundles, input, scales, out), |_| UNITS);

#[cube(launch_unchecked)]
fn gemm_kernel(
    quads: &mut [Quad],
    words: &mut [u32],
    ranges: &[f32],
    bias: &[f32],
    order: &[u32],
    bundles: &[u32],
    input: &mut [Quad],
    scales: &[f32],
    out: &mut [Quad],
    #[comptime] config: Gemm,
) {
    let (task, size, pitch) = comptime!((config.task, config.matrix.size, Gemm::PITCH));
    let (isa, sections, sets) = comptime!((task.isa, task.sections, task.sets()));
    let (chunks, parts, unit) =
        (comptime!(sections.chunks()), comptime!(config.rows / 64), UNIT_POS as usize);
    let share = Share::read(bundles, config.rows, task);
    if share.count == 0 {
        terminate!();
    }
    hurry(quads);
    hurry(words);
    hurry(input);
    let tile = share.weights((share.group * Gemm::TILES + unit / 32) / sets, unit / 32 % sets, task);
    let mut held = Array::<u32>::new(comptime!(sections.held()));
    fetch_any(&*quads, &*words, tile, 0usize, &mut held, 0usize, sections, isa);
    let mut next = Array::<u32>::new(comptime!(sections.held()));
    let (stretch, doubled) = comptime!((config.stretch(), config.is_doubled()));
    if doubled {
        fetch_any(
            &*quads,
            &*words,
            tile,
            comptime!(1.min(chunks - 1)).runtime(),
            &mut next,
            0usize,
            sections,
            isa,
        );
    }
    // Neighbouring rows would meet in the same banks.
    let own_row = unit / 32 * 8 + unit / 4 % 4 * 2 + unit / 16 % 2;
    let mut sources = Array::<usize>::new(parts);
    let mut runs = Array::<Quad>::new(comptime!(stretch * parts));
    let mut coming = Array::<Quad>::new(comptime!(stretch * parts));
    #[unroll]
    for part in 0..parts {
        let source = share.target(order, 64 * part + own_row, task) / comptime!(task.ways());
        sources[part] = source * comptime!(16 * chunks) + unit % 4;
    }
    load_runs(&*input, &sources, 0usize, &mut runs, config);
    if doubled {
        load_runs(&*input, &sources, stretch.runtime(), &mut coming, config);
    }
    // Of the rows, and then of the tiles.
    let mut factors = Shared::<[f32]>::new_slice(comptime!(config.rows + Gemm::TILES));
    let range = scale_for(ranges[tile]);
    if unit < config.rows {
        factors[unit] = scales[share.target(order, unit, task) / comptime!(task.ways())];
    }
    if unit % 32 == 0 {
        factors[config.rows + unit / 32] = range;
    }
    let tables = code_tables(sections);
    // The features follow the rows.
    let mut tiles =
        Shared::<[Half4]>::new_aligned_slice(comptime!((config.rows + Gemm::FEATURES) * pitch), 32usize);
    let mut sums = Sequence::<cmma::Matrix<f32>>::new();
    #[unroll]
    for _ in 0..comptime!(config.held().0 * config.held().1) {
        sums.push(zero(size));
    }

    // For each half and each matrix's depth in it: the features, and then the rows.
    let mut operands = Sequence::<cmma::Matrix<f16>>::new();
    let (tall, wide) = comptime!(config.held());
    #[unroll]
    for index in 0..comptime!(32 / size * (tall + wide)) {
        let (role, layout) = comptime!(match index % (tall + wide) < wide {
            true => (cmma::MatrixIdent::B, cmma::MatrixLayout::ColMajor),
            false => (cmma::MatrixIdent::A, cmma::MatrixLayout::RowMajor),
        });
        operands.push(cmma::Matrix::<f16>::from_value(role, size, size, size, layout, f16::new(0.0)));
    }

    let mut weights = Array::<Half4>::new(4usize);
    decode(&held, &tables, tile, 1.0f32 / range, &mut weights, 0usize, task);
    fill(&mut tiles, &weights, &runs, own_row, 0usize, 0usize, config);
    for chunk in 0..chunks {
        #[unroll]
        for run in 0..4usize {
            sync_cube();
            fill(&mut tiles, &weights, &runs, own_row, run, 1usize, config);
            if comptime!(!doubled) {
                load_runs(&*input, &sources, 4 * chunk + comptime!(run + 1), &mut runs, config);
            } else if comptime!(run == 3) {
                #[unroll]
                for index in 0..comptime!(stretch * parts) {
                    runs[index] = coming[index];
                }
                #[unroll]
                for word in 0..comptime!(sections.held()) {
                    held[word] = next[word];
                }
                fetch_any(
                    &*quads,
                    &*words,
                    tile,
                    min(chunk + 2, comptime!(chunks - 1)),
                    &mut next,
                    0usize,
                    sections,
                    isa,
                );
                load_runs(&*input, &sources, 4 * (chunk + 2), &mut coming, config);
            }
            multiply(&tiles, &mut operands, &sums, 0usize, config);
            decode(&held, &tables, tile, 1.0f32 / range, &mut weights, comptime!((run + 1) % 4), task);
            if comptime!(run == 2 && !doubled) {
                fetch_any(
                    &*quads,
                    &*words,
                    tile,
                    min(chunk + 1, comptime!(chunks - 1)),
                    &mut held,
                    0usize,
                    sections,
                    isa,
                );
            }
            sync_cube();
            multiply(&tiles, &mut operands, &sums, 1usize, config);
            fill(&mut tiles, &weights, &runs, own_row, comptime!(run + 1), 0usize, config);
        }
    }
    if comptime!(config.lag() == 1) {
        multiply(&tiles, &mut operands, &sums, 0usize, config);
    }
    finish(&sums, &factors, &share, bias, order, out, config);
}

/// Loads a stretch of this unit's runs from run `first` on. Those past the end repeat the last.
#[cube]
fn load_runs(
    input: &[Quad],
    sources: &Array<usize>,
    first: usize,
    runs: &mut Array<Quad>,
    #[comptime] config: Gemm,
) {
    let parts = comptime!(config.rows / 64);
    let first = min(first, comptime!(4 * config.task.sections.chunks() - config.stretch()));
    #[unroll]
    for index in 0..comptime!(config.stretch() * parts) {
        runs[index] = input[sources[comptime!(index % parts)] + 4 * first + comptime!(index / parts * 4)];
    }
}

/// Decodes a run on each side, each as two vectors.
#[cube]
fn decode(
    held: &Array<u32>,
    tables: &Shared<[f32]>,
    tile: usize,
    factor: f32,
    weights: &mut Array<Half4>,
    #[comptime] run: usize,
    #[comptime] task: Task,
) {
    #[unroll]
    for index in 0..comptime!(task.sections.len()) {
        if holds(tile, task.sections, index) {
            #[unroll]
            for side in 0..2usize {
                let values = values(held, tables, 0usize, side, run, task.sections, index, task.isa);
                weights[2 * side] = halves(&values, factor, 0usize);
                weights[2 * side + 1] = halves(&values, factor, 1usize);
            }
        }
    }
}

/// Stores one half of this unit's weights, and of its runs of input.
#[cube]
fn fill(
    tiles: &mut Shared<[Half4]>,
    weights: &Array<Half4>,
    runs: &Array<Quad>,
    own_row: usize,
    #[comptime] run: usize,
    #[comptime] half: usize,
    #[comptime] config: Gemm,
) {
    let unit = UNIT_POS as usize;
    let column = comptime!(4 * half) + unit % 4;
    #[unroll]
    for side in 0..2usize {
        let feature = unit / 32 * TILE + 8 * side + unit % 32 / 4;
        tiles[(config.rows + feature) * Gemm::PITCH + column] = weights[2 * side + half];
    }
    #[unroll]
    for part in 0..comptime!(config.rows / 64) {
        let own = runs[comptime!(run % config.stretch() * config.rows / 64 + part)];
        let mut two = Vector::<u32, Const<2>>::new(own.extract(comptime!(2 * half)));
        two.insert(1usize, own.extract(comptime!(2 * half + 1)));
        tiles[(64 * part + own_row) * Gemm::PITCH + column] = Half4::reinterpret(two);
    }
}

/// Starts loading this plane's operands from one half of the tiles, and multiplies those from `lag` halves ago.
#[cube]
fn multiply(
    tiles: &Shared<[Half4]>,
    operands: &mut Sequence<cmma::Matrix<f16>>,
    sums: &Sequence<cmma::Matrix<f32>>,
    #[comptime] half: usize,
    #[comptime] config: Gemm,
) {
    let ((tall, wide), down, size, pitch) =
        comptime!((config.held(), config.down(), config.matrix.size, Gemm::PITCH));
    let (plane, each, depths) = (PLANE_POS as usize, comptime!(tall + wide), comptime!(16 / size));
    if plane < comptime!(config.matrix.planes()) {
        #[unroll]
        for index in 0..comptime!(depths * each) {
            let (depth, own) = comptime!((index / each, index % each));
            let row = if comptime!(own < wide) {
                config.rows + (plane / down * wide + own) * size
            } else {
                (plane % down * tall + comptime!(own - wide)) * size
            };
            let at = row * pitch + comptime!(4 * half + depth * size / 4);
            load(operands.index_mut(comptime!(half * depths * each + index)), tiles, at, pitch, size);
        }
        #[unroll]
        for index in 0..comptime!(depths * tall * wide) {
            let first = comptime!(((half + config.lag()) % 2 * depths + index / (tall * wide)) * each);
            let (y, x) = comptime!((index / wide % tall, index % wide));
            let sum = sums.index(comptime!(y * wide + x));
            cmma::execute(
                operands.index(comptime!(first + wide + y)),
                operands.index(comptime!(first + x)),
                sum,
                sum,
            );
        }
    }
}

/// Where an element of a matrix lives is not defined, so results leave through shared memory, a strip at a time.
/// A unit takes a run of output.
#[cube]
fn finish(
    sums: &Sequence<cmma::Matrix<f32>>,
    factors: &Shared<[f32]>,
    share: &Share,
    bias: &[f32],
    order: &[u32],
    out: &mut [Quad],
    #[comptime] config: Gemm,
) {
    let (task, (tall, wide), down, size) =
        comptime!((config.task, config.held(), config.down(), config.matrix.size));
    let (sets, residual, per_strip) = comptime!((task.sets(), task.kind == Kind::Residual, 2 * TILE / size));
    let items = comptime!(config.matrix.strips() / 8 / sets);
    let mut strips = Shared::<[f32]>::new_aligned_slice(comptime!(config.matrix.strips()), 32usize);
    #[unroll]
    for strip in 0..comptime!(tall * wide / per_strip) {
        let (y, x) = comptime!((strip * per_strip / wide, strip * per_strip % wide));
        sync_cube();
        if (PLANE_POS as usize) < comptime!(config.matrix.planes()) {
            #[unroll]
            for index in 0..per_strip {
                let at = (PLANE_POS as usize * per_strip + index) * comptime!(size * size);
                let sum = sums.index(comptime!(strip * per_strip + index));
                cmma::store(
                    &mut strips[at..at + comptime!(size * size)],
                    sum,
                    comptime!(size as u32),
                    cmma::MatrixLayout::RowMajor,
                );
            }
        }
        // For each item: its place in the strips, its row and feature in the workgroup, and its run of output.
        let mut places = Sequence::<(usize, usize, usize, usize)>::new();
        let mut before = Array::<Quad>::new(comptime!(2 * items.div_ceil(UNITS)));
        #[unroll]
        for pass in 0..comptime!(items.div_ceil(UNITS)) {
            let item = min(pass * UNITS + UNIT_POS as usize, comptime!(items - 1)) * sets;
            let (plane, line, column) = (item / comptime!(4 * size), item / 4 % size, item % 4 / sets * 8);
            let (row, feature) =
                ((plane % down * tall + y) * size + line, (plane / down * wide + x) * size + column);
            let tile = (share.group * Gemm::TILES + feature / TILE) / sets;
            let run = (share.target(order, row, task) * comptime!(task.tiles()) + tile) * 2 + column / 8 % 2;
            places.push((
                ((plane * per_strip + column / size) * size + line) * size + column % size,
                row,
                feature,
                run,
            ));
            if residual {
                before[2 * pass] = out[2 * run];
                before[2 * pass + 1] = out[2 * run + 1];
            }
        }
        sync_cube();
        #[unroll]
        for pass in 0..comptime!(items.div_ceil(UNITS)) {
            let (at, row, feature, run) = *places.index(pass);
            let mut results = Array::<f32>::new(8usize);
            #[unroll]
            for index in 0..comptime!(8 * sets) {
                let (set, element) = comptime!((index / 8, index % 8));
                let scale = factors[row] * factors[config.rows + feature / TILE + set];
                let mut value = strips[at + comptime!(set * TILE * size + element)] * scale;
                if task.bias {
                    let tile = share.weights(run / 2 % comptime!(task.tiles()), set.runtime(), task);
                    value += bias[tile * TILE + feature % TILE + element];
                }
                if comptime!(set == 1) {
                    value = gated(results[element], value, comptime!(task.activation.unwrap()), task.isa);
                }
                results[element] = value;
            }
            if pass * UNITS + (UNIT_POS as usize) < items && row < share.count {
                if residual {
                    #[unroll]
                    for part in 0..2usize {
                        let mut four = Float4::reinterpret(before[2 * pass + part]);
                        #[unroll]
                        for element in 0..4usize {
                            four.insert(element, four.extract(element) + results[4 * part + element]);
                        }
                        out[2 * run + part] = Quad::reinterpret(four);
                    }
                } else {
                    out[if comptime!(sets == 2) { slot(run) } else { run }] =
                        pack_run(&results, 0usize, task.isa);
                }
            }
        }
    }
}

#[cube]
pub fn zero(#[comptime] size: usize) -> cmma::Matrix<f32> {
    cmma::Matrix::<f32>::from_value(
        cmma::MatrixIdent::Accumulator,
        size,
        size,
        size,
        cmma::MatrixLayout::Undefined,
        0.0f32,
    )
}

/// Loads a matrix from vector `at` of a tile whose rows are `pitch` vectors apart.
#[cube]
pub fn operand(
    tile: &Shared<[Half4]>,
    at: usize,
    #[comptime] role: cmma::MatrixIdent,
    #[comptime] layout: cmma::MatrixLayout,
    #[comptime] pitch: usize,
    #[comptime] size: usize,
) -> cmma::Matrix<f16> {
    // SAFETY: the load fills the whole matrix.
    let mut matrix = unsafe { cmma::Matrix::<f16>::uninitialized(role, size, size, size, layout) };
    load(&mut matrix, tile, at, pitch, size);
    matrix
}

/// [`operand`] into a matrix that exists.
#[cube]
pub fn load(
    matrix: &mut cmma::Matrix<f16>,
    tile: &Shared<[Half4]>,
    at: usize,
    #[comptime] pitch: usize,
    #[comptime] size: usize,
) {
    cmma::load(matrix, &tile[at..at + comptime!((size - 1) * pitch + size / 4)], comptime!(4 * pitch as u32));
}
