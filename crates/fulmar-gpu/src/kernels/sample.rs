//! Chooses tokens on the device, as `fulmar_core::sampling` defines it.
//!
//! [`Scan`] adjusts the logits and sums up each *cell* of 64 of them. [`Choose`] then needs only the
//! cells unless a filter is set, and otherwise only the logits of cells that reach the filter.

use super::{
    Isa, Quad, UNITS, kernel,
    meta::{self, pick},
    primitives::{block_sum, exp2, filled, group_max, group_sum, quad, release, wait},
    stream::resolve,
};
use cubecl::prelude::*;
use std::f32::consts::{LN_2, LOG2_E};

/// The result when a logit is not finite or no token is allowed.
pub const FAILED: u32 = u32::MAX;
/// The score of a banned token. It is finite because Metal assumes that floats are.
pub const BANNED: f32 = -1e30;
pub const CELL: usize = 64;
/// Logits per workgroup of [`Scan`]. Rows of logits are padded to it.
pub const SLICE: usize = 8 * UNITS;
/// Probabilities are added as integers on this scale, which makes their sum independent of timing.
const CERTAIN: f32 = 2_147_483_648.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scan {
    pub isa: Isa,
    pub vocabulary: usize,
}

kernel!(Scan => scan_kernel::ScanKernel(meta, logits, picked, scores, cells), |_| UNITS);

/// A cell is its largest score, its total weight relative to that, and its best noisy score with the
/// token that has it.
#[cube(launch_unchecked)]
fn scan_kernel(
    meta: &[u32],
    logits: &[f32],
    picked: &[u32],
    scores: &mut [f32],
    cells: &mut [Quad],
    #[comptime] config: Scan,
) {
    let isa = config.isa;
    release(isa);
    let unit = UNIT_POS as usize;
    let first = CUBE_POS_X as usize * SLICE;
    let row = CUBE_POS_Y as usize * comptime!(config.vocabulary.next_multiple_of(SLICE));
    let at = meta[meta::PICKS_AT] as usize + CUBE_POS_Y as usize * pick::WORDS;
    let temperature = real(meta, at + pick::TEMPERATURE);
    let allowed = meta[at + pick::ALLOWED] as usize;
    let adjusted = (meta[at + pick::BIAS + 1] | meta[at + pick::SEEN + 1] | meta[at + pick::OWN]) != 0;
    wait(isa);
    // Unit `8c + l` holds tokens `64c + l + 8i`.
    let own = unit / 8 * CELL + unit % 8;
    let mut held = filled::<f32>(BANNED, 8usize);
    let mut broken = 0.0f32.runtime();
    #[unroll]
    for index in 0..8usize {
        if first + own + 8 * index < config.vocabulary {
            held[index] = logits[row + first + own + 8 * index];
            broken +=
                select(u32::reinterpret(held[index]) & 0x7fff_ffffu32 >= 0x7f80_0000u32, 1.0f32, 0.0f32);
        }
    }
    let mut slice = Shared::<[f32]>::new_slice(comptime!(SLICE + 1));
    if adjusted {
        #[unroll]
        for index in 0..8usize {
            slice[own + 8 * index] = held[index];
        }
        adjust(meta, picked, &mut slice, at, first);
        #[unroll]
        for index in 0..8usize {
            held[index] = slice[own + 8 * index];
        }
    }

    let mut largest = BANNED.runtime();
    let mut best = BANNED.runtime();
    let mut winner = 0u32.runtime();
    #[unroll]
    for index in 0..8usize {
        let token = first + own + 8 * index;
        if allowed != 0 {
            if meta[allowed + token / 32] >> (token % 32) as u32 & 1 == 0 {
                held[index] = BANNED;
            }
        }
        // Adding zero makes negative zero order like zero.
        held[index] = select(held[index] < BANNED / 1e6f32, BANNED, held[index] + 0.0f32);
        largest = max(largest, held[index]);
        let mut noisy = held[index];
        if temperature > 0.0f32 {
            scores[row + token] = noisy;
            noisy = fma(noise(meta, at, token as u32), temperature, noisy);
        }
        keep_best(&mut best, &mut winner, noisy, token as u32);
    }
    largest = group_max(largest, 8usize);
    let mut weight = 0.0f32.runtime();
    if temperature > 0.0f32 {
        #[unroll]
        for index in 0..8usize {
            weight += relative(held[index], largest, temperature, isa);
        }
    }
    weight = group_sum(weight, 8usize);
    group_best(&mut best, &mut winner);
    if group_sum(broken, 8usize) > 0.0f32 {
        best = comptime!(f32::MAX).runtime();
        winner = FAILED;
    }
    if unit % 8 == 0 {
        let cell = quad(u32::reinterpret(largest), u32::reinterpret(weight), u32::reinterpret(best), winner);
        cells[(row + first + own) / CELL] = cell;
    }
}

/// Applies bias and penalties to the slice that starts at token `first`. Its extra last entry notes
/// whether the row's own token has yet to be penalised.
#[cube]
fn adjust(meta: &[u32], picked: &[u32], slice: &mut Shared<[f32]>, at: usize, first: usize) {
    let unit = UNIT_POS as usize;
    let word = meta[at + pick::OWN];
    let own = select(word == 0, FAILED, resolve(word, picked));
    if unit == 0 {
        slice[SLICE] = 1.0f32;
    }
    sync_cube();
    for entry in range_stepped(unit, meta[at + pick::BIAS + 1] as usize, UNITS) {
        let entry = meta[at + pick::BIAS] as usize + 2 * entry;
        let index = meta[entry] as usize - first;
        if index < SLICE {
            slice[index] += real(meta, entry + 1);
        }
    }
    sync_cube();
    for entry in range_stepped(unit, meta[at + pick::SEEN + 1] as usize, UNITS) {
        let entry = meta[at + pick::SEEN] as usize + 2 * entry;
        let index = meta[entry] as usize - first;
        if index < SLICE {
            slice[index] =
                penalise(meta, at, slice[index], meta[entry + 1] + select(meta[entry] == own, 1u32, 0u32));
            if meta[entry] == own {
                slice[SLICE] = 0.0f32;
            }
        }
    }
    sync_cube();
    let index = own as usize - first;
    if unit == 0 && index < SLICE && slice[SLICE] > 0.0f32 {
        slice[index] = penalise(meta, at, slice[index], 1u32);
    }
    sync_cube();
}

#[cube]
fn penalise(meta: &[u32], at: usize, logit: f32, generated: u32) -> f32 {
    let repetition = real(meta, at + pick::REPETITION);
    let scaled = select(logit > 0.0f32, logit / repetition, logit * repetition);
    let penalty =
        real(meta, at + pick::PRESENCE) + real(meta, at + pick::FREQUENCY) * f32::cast_from(generated);
    select(generated == 0, scaled, scaled - penalty)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Choose {
    pub isa: Isa,
    pub vocabulary: usize,
}

impl Choose {
    fn cells(&self) -> usize {
        self.vocabulary.next_multiple_of(SLICE) / CELL
    }
}

kernel!(Choose => choose_kernel::ChooseKernel(meta, scores, cells, picked), |_| UNITS);

#[cube(launch_unchecked)]
fn choose_kernel(
    meta: &[u32],
    scores: &[f32],
    cells: &[Quad],
    picked: &mut [u32],
    #[comptime] config: Choose,
) {
    let isa = config.isa;
    release(isa);
    let unit = UNIT_POS as usize;
    let at = meta[meta::PICKS_AT] as usize + CUBE_POS_X as usize * pick::WORDS;
    let temperature = real(meta, at + pick::TEMPERATURE);
    let (top_k, top_p, min_p) =
        (meta[at + pick::TOP_K], real(meta, at + pick::TOP_P), real(meta, at + pick::MIN_P));
    let count = comptime!(config.cells());
    let first = CUBE_POS_X as usize * count;
    let mut exchange = Shared::<[u32]>::new_slice(comptime!(UNITS / 4));
    wait(isa);
    let mut largest = BANNED.runtime();
    let mut best = BANNED.runtime();
    let mut winner = 0u32.runtime();
    #[unroll]
    for step in 0..comptime!(count.div_ceil(UNITS)) {
        let cell = cells[first + min(step * UNITS + unit, comptime!(count - 1))];
        largest = max(largest, f32::reinterpret(cell.extract(0usize)));
        keep_best(&mut best, &mut winner, f32::reinterpret(cell.extract(2usize)), cell.extract(3usize));
    }
    block_best(&mut exchange, &mut best, &mut winner);
    winner = select(best > BANNED / 2.0f32, winner, FAILED);

    if winner != FAILED && temperature > 0.0f32 && (top_k != 0 || top_p < 1.0f32 || min_p > 0.0f32) {
        let mut ignored = 0u32.runtime();
        block_best(&mut exchange, &mut largest, &mut ignored);
        let mut total = 0.0f32.runtime();
        for cell in range_stepped(unit, count, UNITS) {
            let cell = cells[first + cell];
            let weight = relative(f32::reinterpret(cell.extract(0usize)), largest, temperature, isa);
            total = fma(f32::reinterpret(cell.extract(1usize)), weight, total);
        }
        total = block_sum(&mut exchange, total);

        let mut search = Search {
            bins: Shared::<[Atomic<u32>]>::new_slice(comptime!(UNITS + 1)),
            coarse: Shared::<[u32]>::new_slice(16usize),
            listed: Shared::<[u32]>::new_slice(count),
        };
        let weighing = Weighing { largest, temperature, scale: CERTAIN / total };
        let by_min_p = select(min_p > 0.0f32, order(fma(min_p.ln(), temperature, largest)), 0u32);
        // No token below `floor` can matter. The k largest all lie in cells that reach the k-th
        // largest cell; and the tokens below the bound for top-p hold less than `1 - top_p` together.
        let mut floor = by_min_p;
        if top_k != 0 {
            floor = search.threshold(scores, cells, first, count, 0u32, top_k, &weighing, Items::Cells, isa);
        } else if top_p < 1.0f32 {
            let share = (1.0f32 - top_p) / comptime!(2.0 * config.vocabulary as f32);
            floor = order(fma(share.ln(), temperature, largest));
        }
        // The winner among all tokens is also the winner among any that include it. With top-p alone it usually
        // is included, and one pass over the tokens above it shows that.
        let own = order(scores[first * CELL + winner as usize]);
        let mut included = false.runtime();
        if top_k == 0 && own >= max(floor, by_min_p) {
            included = top_p >= 1.0f32;
            if !included {
                let listed = search.list(cells, first, own + 1, count) * CELL;
                included =
                    search.mass(scores, first, listed, own + 1, &weighing, isa) < share_of(CERTAIN, top_p);
            }
        }
        if !included {
            let listed = search.list(cells, first, floor, count) * CELL;
            let mut mass = CERTAIN.runtime();
            if top_k != 0 {
                floor = search.threshold(
                    scores,
                    cells,
                    first,
                    listed,
                    floor,
                    top_k,
                    &weighing,
                    Items::Tokens,
                    isa,
                );
                mass = f32::cast_from(search.mass(scores, first, listed, floor, &weighing, isa));
            }
            if top_p < 1.0f32 {
                let wanted = share_of(mass, top_p);
                floor = search.threshold(
                    scores,
                    cells,
                    first,
                    listed,
                    floor,
                    wanted,
                    &weighing,
                    Items::Masses,
                    isa,
                );
            }
            floor = min(max(floor, by_min_p), order(largest));

            best = BANNED;
            for item in range_stepped(unit, listed, UNITS) {
                let token = search.token(item);
                let score = scores[first * CELL + token];
                if order(score) >= floor {
                    let noisy = fma(noise(meta, at, token as u32), temperature, score);
                    keep_best(&mut best, &mut winner, noisy, token as u32);
                }
            }
            block_best(&mut exchange, &mut best, &mut winner);
        }
    }
    if unit == 0 {
        picked[CUBE_POS_X as usize] = winner;
    }
}

/// What top-p's tokens must be worth together.
#[cube]
fn share_of(mass: f32, top_p: f32) -> u32 {
    max(u32::cast_from(mass * top_p), 1u32)
}

/// What a threshold search counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Items {
    Cells,
    /// The tokens of the listed cells.
    Tokens,
    /// Their probabilities.
    Masses,
}

#[derive(CubeType)]
struct Weighing {
    largest: f32,
    temperature: f32,
    scale: f32,
}

#[cube]
impl Weighing {
    fn mass(&self, score: f32, #[comptime] isa: Isa) -> u32 {
        u32::cast_from(fma(relative(score, self.largest, self.temperature, isa), self.scale, 0.5f32))
    }
}

/// Shared memory for radix selection. All units call its methods together.
#[derive(CubeType)]
struct Search {
    /// A histogram of one byte of the scores, then the length of `listed`.
    bins: Shared<[Atomic<u32>]>,
    /// Sums of 16 bins.
    coarse: Shared<[u32]>,
    /// The cells worth reading, in no particular order.
    listed: Shared<[u32]>,
}

#[cube]
impl Search {
    fn clear(&mut self) {
        sync_cube();
        self.bins[UNIT_POS as usize].store(0u32);
        sync_cube();
    }

    /// Lists the cells that reach `floor`, and returns their number.
    fn list(&mut self, cells: &[Quad], first: usize, floor: u32, #[comptime] count: usize) -> usize {
        if UNIT_POS == 0 {
            self.bins[UNITS].store(0u32);
        }
        sync_cube();
        for cell in range_stepped(UNIT_POS as usize, count, UNITS) {
            if order(f32::reinterpret(cells[first + cell].extract(0usize))) >= floor {
                let place = self.bins[UNITS].fetch_add(1u32);
                self.listed[place as usize] = cell as u32;
            }
        }
        sync_cube();
        self.bins[UNITS].load() as usize
    }

    fn token(&self, item: usize) -> usize {
        self.listed[item / CELL] as usize * CELL + item % CELL
    }

    /// Of the first `count` listed tokens, those that reach `floor`.
    fn mass(
        &mut self,
        scores: &[f32],
        first: usize,
        count: usize,
        floor: u32,
        weighing: &Weighing,
        #[comptime] isa: Isa,
    ) -> u32 {
        self.clear();
        let mut sum = 0u32.runtime();
        for item in range_stepped(UNIT_POS as usize, count, UNITS) {
            let score = scores[first * CELL + self.token(item)];
            sum += select(order(score) >= floor, weighing.mass(score, isa), 0u32);
        }
        self.bins[0].fetch_add(sum);
        sync_cube();
        self.bins[0].load()
    }

    /// The highest [`order`] that items worth `wanted` reach, or `floor` if those above it fall short.
    fn threshold(
        &mut self,
        scores: &[f32],
        cells: &[Quad],
        first: usize,
        count: usize,
        floor: u32,
        wanted: u32,
        weighing: &Weighing,
        #[comptime] items: Items,
        #[comptime] isa: Isa,
    ) -> u32 {
        let unit = UNIT_POS as usize;
        let mut prefix = 0u32.runtime();
        let mut missing = wanted;
        for pass in 0..4u32 {
            let shift = 24 - 8 * pass;
            self.clear();
            for item in range_stepped(unit, count, UNITS) {
                let score = if comptime!(items == Items::Cells) {
                    f32::reinterpret(cells[first + item].extract(0usize))
                } else {
                    scores[first * CELL + self.token(item)]
                };
                let key = order(score);
                if key >= floor && (key ^ prefix) >> shift < 256 {
                    let worth = if comptime!(items == Items::Masses) {
                        weighing.mass(score, isa)
                    } else {
                        1u32.runtime()
                    };
                    self.bins[(key >> shift & 255) as usize].fetch_add(worth);
                }
            }
            sync_cube();
            if unit < 16 {
                let mut sum = 0u32.runtime();
                #[unroll]
                for bin in 0..16usize {
                    sum += self.bins[16 * unit + bin].load();
                }
                self.coarse[unit] = sum;
            }
            sync_cube();
            let mut digit = 15usize.runtime();
            while digit > 0 && self.coarse[digit] < missing {
                missing -= self.coarse[digit];
                digit -= 1;
            }
            digit = 16 * digit + 15;
            while digit % 16 > 0 && self.bins[digit].load() < missing {
                missing -= self.bins[digit].load();
                digit -= 1;
            }
            prefix |= (digit as u32) << shift;
        }
        max(prefix, floor)
    }
}

#[cube]
fn real(meta: &[u32], at: usize) -> f32 {
    f32::reinterpret(meta[at])
}

/// An integer that orders as the float does.
#[cube]
fn order(score: f32) -> u32 {
    let bits = u32::reinterpret(score);
    bits ^ select(bits >= 0x8000_0000u32, 0xffff_ffffu32, 0x8000_0000u32)
}

/// A score's probability relative to that of `largest`.
#[cube]
fn relative(score: f32, largest: f32, temperature: f32, #[comptime] isa: Isa) -> f32 {
    exp2(max(score - largest, temperature * comptime!(-140.0 * LN_2)) / temperature * LOG2_E, isa)
}

/// `fulmar_core::sampling::noise`. Logarithms near 1 are inexact on GPUs, so a series covers them.
#[cube]
fn noise(meta: &[u32], at: usize, token: u32) -> f32 {
    let bits = scramble(scramble(token ^ meta[at + pick::KEY]) + meta[at + pick::KEY + 1]);
    let u = min((f32::cast_from(bits) + 0.5f32) * comptime!(2f32.powi(-32)), 0.999_999f32);
    let series = u * fma(u, fma(u, fma(u, 0.25f32, comptime!(1.0f32 / 3.0).runtime()), 0.5f32), 1.0f32);
    -select(u < 0.03f32, series, -(1.0f32 - u).ln()).ln()
}

#[cube]
fn scramble(x: u32) -> u32 {
    let x = (x ^ x >> 16) * 0x7feb_352du32;
    let x = (x ^ x >> 15) * 0x846c_a68bu32;
    x ^ x >> 16
}

/// Keeps the higher score, and of equal ones the lower token.
#[cube]
fn keep_best(best: &mut f32, winner: &mut u32, score: f32, token: u32) {
    let better = score > *best || (score == *best && token < *winner);
    *best = select(better, score, *best);
    *winner = select(better, token, *winner);
}

#[cube]
fn group_best(best: &mut f32, winner: &mut u32) {
    #[unroll]
    for level in 0..3u32 {
        let score = plane_shuffle_xor(*best, comptime!(1u32 << level));
        let token = plane_shuffle_xor(*winner, comptime!(1u32 << level));
        keep_best(best, winner, score, token);
    }
}

#[cube]
fn block_best(exchange: &mut Shared<[u32]>, best: &mut f32, winner: &mut u32) {
    let unit = UNIT_POS as usize;
    group_best(best, winner);
    sync_cube();
    if unit % 8 == 0 {
        exchange[unit / 4] = u32::reinterpret(*best);
        exchange[unit / 4 + 1] = *winner;
    }
    sync_cube();
    #[unroll]
    for step in 0..comptime!(UNITS / 64) {
        let from = 2 * (8 * step + unit % 8);
        keep_best(best, winner, f32::reinterpret(exchange[from]), exchange[from + 1]);
    }
    group_best(best, winner);
}
