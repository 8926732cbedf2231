//! Flash attention for prefill on cooperative matrices and `simdgroup_matrix`.
//!
//! Each plane owns one matrix's worth of queries. Where an element of a matrix lives is not defined, so
//! scores and weights pass through shared memory, and so do the sums on the rare step that rescales them.
//!
//! Matrices take `f16`, so every query, key and value is scaled to its range. A value's scale joins its
//! score, which makes the weight carry it.

use super::{
    EMPTY, Shape,
    band::{Band, adjusted, emit, gates, normaliser},
    cache::{self, KEY, VALUE},
    rotate::{has_run, head_start, own_run},
};
use crate::kernels::{
    Quad, UNITS,
    gemm::{Cooperative, Half4, halves, load, magnitude, operand, scale_for, zero},
    kernel,
    primitives::{exp2, group_max, group_sum, unpack_run},
    steering::hurry,
};
use cubecl::{
    cmma::{self, Matrix, MatrixIdent, MatrixLayout},
    prelude::*,
};
use half::f16;

/// Keys per step: one for each 8 units.
const KEYS: usize = UNITS / 8;
/// Floats per row of scores, and vectors per row of weights, padded against bank conflicts.
const SCORE_PITCH: usize = KEYS + 4;
const WEIGHT_PITCH: usize = KEYS / 4 + 2;
/// A row's reference score moves only when a score passes it by this much, and then to [`MARGIN`] below
/// that score. Weights so stay within `f16`, and away from its subnormal range.
const HEADROOM: f32 = 14.0;
const MARGIN: f32 = 5.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiled {
    pub shape: Shape,
    pub matrix: Cooperative,
    /// Rows per workgroup: 32, 64 or 128.
    pub rows: usize,
    /// The units that share a plane's rows are that plane's, so planes need not keep in step.
    pub local: bool,
}

impl Tiled {
    fn pitch(&self) -> usize {
        self.shape.size / 4 + 2
    }

    pub fn shared_bytes(&self) -> usize {
        2 * 8 * KEYS * self.pitch() + self.rows * (4 * SCORE_PITCH + 8 * WEIGHT_PITCH) + 4 * (2 * KEYS + 8)
    }
}

kernel!(Tiled => tiled_kernel::TiledKernel(meta, table, heads, projected, quads, words, out), |_| UNITS);

#[cube(launch_unchecked)]
fn tiled_kernel(
    meta: &[u32],
    table: &[Quad],
    heads: &[Quad],
    projected: &[u32],
    quads: &mut [Quad],
    words: &[u32],
    out: &mut [u32],
    #[comptime] config: Tiled,
) {
    let (shape, size, pitch) = comptime!((config.shape, config.matrix.size, config.pitch()));
    let (depth, own) = comptime!((shape.size / size, shape.lane_runs()));
    // Units per row, and so the keys or columns of each 32 that one takes.
    let (sharers, each) = comptime!((UNITS / config.rows, KEYS * config.rows / UNITS));
    hurry(quads);
    let band = Band::read(meta, CUBE_POS_Y as usize, shape);
    let (head, unit, plane) = (CUBE_POS_X as usize, UNIT_POS as usize, PLANE_POS as usize);
    let (row, column) = (unit / sharers, unit % sharers * each);
    let working = plane * size < min(band.rows, config.rows);
    let mut tiles = Shared::<[Half4]>::new_aligned_slice(comptime!(2 * KEYS * pitch), 32usize);
    let mut scores = Shared::<[f32]>::new_aligned_slice(comptime!(config.rows * SCORE_PITCH), 32usize);
    let mut weights = Shared::<[Half4]>::new_aligned_slice(comptime!(config.rows * WEIGHT_PITCH), 32usize);
    // Of the keys and values in `tiles`; then whether any row's sums must be rescaled.
    let mut scales = Shared::<[f32]>::new_slice(comptime!(2 * KEYS + 1));

    let mut queries = Sequence::<Matrix<f16>>::new();
    let mut sums = Sequence::<Matrix<f32>>::new();
    #[unroll]
    for _ in 0..depth {
        queries.push(Matrix::<f16>::from_value(
            MatrixIdent::A,
            size,
            size,
            size,
            MatrixLayout::RowMajor,
            f16::new(0.0),
        ));
        sums.push(zero(size));
    }
    let mut query_scale = 0.0f32.runtime();
    for first in range_stepped(0usize, config.rows, KEYS) {
        let start = head_start(band.first_row + min(first + unit / 8, band.rows - 1), head, shape);
        let mut runs = Sequence::<Array<f32>>::new();
        #[unroll]
        for index in 0..own {
            runs.push(unpack_run(heads[start + own_run(index, shape)]));
        }
        sync_cube();
        stage(&runs, &mut tiles, &mut scales, KEY, config);
        sync_cube();
        if row - first < KEYS {
            query_scale = scales[row - first];
        }
        if plane * size - first < KEYS {
            #[unroll]
            for step in 0..depth {
                let at = (plane * size - first) * pitch + comptime!(step * size / 4);
                load(queries.index_mut(step), &tiles, at, pitch, size);
            }
        }
    }

    let position = band.position_of(row);
    let mut reference = EMPTY.runtime();
    let mut total = 0.0f32.runtime();
    let mut first = band.first / KEYS * KEYS;
    let mut held = Array::<Quad>::new(comptime!(2 * own));
    fetch(&*quads, words, &band, block_at(meta, &band, first, shape), first, &mut held, shape);
    let mut block = block_at(meta, &band, first + KEYS, shape);
    while first <= band.last {
        sync_cube();
        #[unroll]
        for kind in 0..2usize {
            let mut runs = Sequence::<Array<f32>>::new();
            #[unroll]
            for index in 0..own {
                runs.push(cache::widen(held[kind * own + index], shape));
            }
            stage(&runs, &mut tiles, &mut scales, kind, config);
        }
        if unit == 0 {
            scales[comptime!(2 * KEYS)] = 0.0f32;
        }
        fetch(&*quads, words, &band, block, first + KEYS, &mut held, shape);
        block = block_at(meta, &band, first + 2 * KEYS, shape);
        sync_cube();
        if working {
            #[unroll]
            for part in 0..comptime!(KEYS / size) {
                let product = zero(size);
                #[unroll]
                for step in 0..depth {
                    let at = comptime!(part * size * pitch + step * size / 4).runtime();
                    let keys = operand(&tiles, at, MatrixIdent::B, MatrixLayout::ColMajor, pitch, size);
                    cmma::execute(queries.index(step), &keys, &product, &product);
                }
                spill(&product, &mut scores, part, size);
            }
        }
        meet(config);

        let mut mine = Array::<f32>::new(each);
        let mut largest = EMPTY.runtime();
        #[unroll]
        for index in 0..each {
            let key = column + index;
            let score = adjusted(
                meta,
                &band,
                scores[row * SCORE_PITCH + key] * query_scale * scales[key],
                head,
                row,
                first + key,
                shape,
            );
            let exponent = f32::cast_from(u32::reinterpret(scales[KEYS + key]) >> 23) - 127.0f32;
            mine[index] = score + exponent;
        }
        if row >= band.rows
            || !band.sees(position, first, shape)
            || !band.sees(position, first + KEYS - 1, shape)
        {
            #[unroll]
            for index in 0..each {
                let seen = row < band.rows && band.sees(position, first + column + index, shape);
                mine[index] = select(seen, mine[index], EMPTY);
            }
        }
        #[unroll]
        for index in 0..each {
            largest = max(largest, mine[index]);
        }
        largest = group_max(largest, sharers);
        let mut factor = 1.0f32.runtime();
        if largest > EMPTY && largest > reference + HEADROOM {
            if reference > EMPTY {
                factor = exp2(reference - (largest - MARGIN), shape.isa);
                if comptime!(!config.local) {
                    scales[comptime!(2 * KEYS)] = 1.0f32;
                }
            }
            reference = largest - MARGIN;
        }
        total *= factor;
        #[unroll]
        for part in 0..comptime!(each / 4) {
            let mut four = Vector::<f32, Const<4>>::new(0.0f32);
            #[unroll]
            for element in 0..4usize {
                let score = mine[4 * part + element];
                let weight = select(score <= EMPTY, 0.0f32, exp2(score - reference, shape.isa));
                // The reciprocal of a power of two.
                total = fma(
                    weight,
                    f32::reinterpret(
                        0x7f00_0000u32 - u32::reinterpret(scales[KEYS + column + 4 * part + element]),
                    ),
                    total,
                );
                four.insert(element, weight);
            }
            weights[row * WEIGHT_PITCH + column / 4 + part] = Half4::cast_from(four);
        }
        meet(config);

        let shrinks =
            if config.local { plane_any(factor < 1.0f32) } else { scales[comptime!(2 * KEYS)] > 0.0f32 };
        if shrinks {
            #[unroll]
            for round in 0..comptime!(shape.size.div_ceil(KEYS)) {
                spill_sums(&sums, &mut scores, working, round, config);
                for index in 0..each {
                    scores[row * SCORE_PITCH + column + index] *= factor;
                }
                meet(config);
                if working {
                    #[unroll]
                    for part in 0..comptime!(KEYS.min(shape.size - round * KEYS) / size) {
                        let at = plane * comptime!(size * SCORE_PITCH) + part * size;
                        let from = &scores[at..at + comptime!((size - 1) * SCORE_PITCH + size)];
                        let sum = sums.index_mut(comptime!(round * KEYS / size + part));
                        cmma::load_with_layout(
                            sum,
                            from,
                            comptime!(SCORE_PITCH as u32),
                            MatrixLayout::RowMajor,
                        );
                    }
                }
            }
        }
        if working {
            #[unroll]
            for part in 0..comptime!(KEYS / size) {
                let at = plane * comptime!(size * WEIGHT_PITCH) + comptime!(part * size / 4);
                let left = operand(&weights, at, MatrixIdent::A, MatrixLayout::RowMajor, WEIGHT_PITCH, size);
                #[unroll]
                for step in 0..depth {
                    let at = comptime!((KEYS + part * size) * pitch + step * size / 4).runtime();
                    let values = operand(&tiles, at, MatrixIdent::B, MatrixLayout::RowMajor, pitch, size);
                    cmma::execute(&left, &values, sums.index(step), sums.index(step));
                }
            }
        }
        first += KEYS;
    }

    let factor = normaliser(table, head, reference, group_sum(total, sharers), shape);
    #[unroll]
    for round in 0..comptime!(shape.size.div_ceil(KEYS)) {
        spill_sums(&sums, &mut scores, working, round, config);
        for index in range_stepped(column, column + each, 2usize) {
            if row < band.rows && round * KEYS + index < shape.size {
                let at = row * SCORE_PITCH + index;
                let (row, pair) = (band.first_row + row, (round * KEYS + index) / 2);
                let gates = gates(projected, row, head, pair, shape);
                emit(out, gates, row, head, pair, scores[at] * factor, scores[at + 1] * factor, shape);
            }
        }
    }
}

/// Stores a matrix as part `part` of this plane's rows of `scores`.
#[cube]
fn spill(matrix: &Matrix<f32>, scores: &mut Shared<[f32]>, #[comptime] part: usize, #[comptime] size: usize) {
    let at = PLANE_POS as usize * comptime!(size * SCORE_PITCH) + comptime!(part * size);
    let to = &mut scores[at..at + comptime!((size - 1) * SCORE_PITCH + size)];
    cmma::store(to, matrix, comptime!(SCORE_PITCH as u32), MatrixLayout::RowMajor);
}

/// Puts columns `32 * round..` of the sums in `scores`, for its rows' units to see.
#[cube]
fn spill_sums(
    sums: &Sequence<Matrix<f32>>,
    scores: &mut Shared<[f32]>,
    working: bool,
    #[comptime] round: usize,
    #[comptime] config: Tiled,
) {
    let size = config.matrix.size;
    meet(config);
    if working {
        #[unroll]
        for part in 0..comptime!(KEYS.min(config.shape.size - round * KEYS) / size) {
            spill(sums.index(comptime!(round * KEYS / size + part)), scores, part, size);
        }
    }
    meet(config);
}

/// A barrier between a plane and the units that share its rows.
#[cube]
fn meet(#[comptime] config: Tiled) {
    if config.local {
        sync_plane();
    } else {
        sync_cube();
    }
}

/// The block of the cache that holds this unit's key, of the 32 from `first`.
#[cube]
fn block_at(meta: &[u32], band: &Band, first: usize, #[comptime] shape: Shape) -> usize {
    let key = band.nearest(first + UNIT_POS as usize / 8);
    cache::block_of(meta, band.table, key, CUBE_POS_X as usize / comptime!(shape.group()), shape)
}

/// Loads this unit's runs of its key, of the 32 from `first`, and then of that key's value.
#[cube]
fn fetch(
    quads: &[Quad],
    words: &[u32],
    band: &Band,
    block: usize,
    first: usize,
    held: &mut Array<Quad>,
    #[comptime] shape: Shape,
) {
    let key = band.nearest(first + UNIT_POS as usize / 8);
    let own = comptime!(shape.lane_runs());
    #[unroll]
    for index in 0..comptime!(2 * own) {
        let entry = cache::entry(comptime!(if index < own { KEY } else { VALUE }), key);
        held[index] = cache::load(quads, words, block, entry, own_run(comptime!(index % own), shape), shape);
    }
}

/// Scales the head that 8 units share, and stores it as their row of tile `tile`.
#[cube]
fn stage(
    runs: &Sequence<Array<f32>>,
    tiles: &mut Shared<[Half4]>,
    scales: &mut Shared<[f32]>,
    #[comptime] tile: usize,
    #[comptime] config: Tiled,
) {
    let (shape, own) = comptime!((config.shape, config.shape.lane_runs()));
    let row = tile * KEYS + UNIT_POS as usize / 8;
    let mut largest = 0.0f32.runtime();
    #[unroll]
    for index in 0..own {
        largest = max(largest, magnitude(runs.index(index)));
    }
    let scale = scale_for(group_max(largest, 8usize));
    #[unroll]
    for index in 0..own {
        if has_run(index, shape) {
            let at = row * comptime!(config.pitch()) + 2 * own_run(index, shape);
            tiles[at] = halves(runs.index(index), 1.0f32 / scale, 0usize);
            tiles[at + 1] = halves(runs.index(index), 1.0f32 / scale, 1usize);
        }
    }
    if UNIT_POS % 8 == 0 {
        scales[row] = scale;
    }
}
