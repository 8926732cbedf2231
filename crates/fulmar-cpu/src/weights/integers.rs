//! The one kernel for all packed integer weights, in both phases.
//!
//! It unpacks a unit of a strip into registers and then runs every row past it, so unpacking is paid
//! once however many rows there are, and each result is summed in the same order.

use super::{
    Patch, fetch_ahead,
    packing::{Integers, STRIP, Steps, low_bits},
};
use crate::{
    input::{Input, UNIT, byte_record},
    simd::{LANES, LINE, MAX_STREAMS, Simd},
};
use fulmar_core::{Float, Scale};
use std::hint::black_box;

/// Unpacked vectors in each half of a unit.
const WORDS: usize = UNIT / 4;

/// A value for each feature of a strip.
type Pair<S> = [<S as Simd>::Vector; 2];

impl Integers {
    pub fn multiply<S: Simd>(&self, s: S, input: &Input, patch: Patch) {
        if S::NARROW_DOT && self.narrow {
            self.strips::<S, true>(s, input, patch);
        } else {
            self.strips::<S, false>(s, input, patch);
        }
    }

    fn strips<S: Simd, const NARROW: bool>(&self, s: S, input: &Input, patch: Patch) {
        let kernel = match (self.format.groups, self.format.quant.offset) {
            (1, false) => strip::<S, 1, false, NARROW>,
            (1, true) => strip::<S, 1, true, NARROW>,
            (2, false) => strip::<S, 2, false, NARROW>,
            (2, true) => strip::<S, 2, true, NARROW>,
            (4, false) => strip::<S, 4, false, NARROW>,
            _ => unreachable!("only gf4 has groups of 8, and it has no offsets"),
        };
        patch.out[..patch.rows.len() * patch.width].fill(0.0);
        for column in (0..patch.width.min(self.matrix.rows - patch.feature)).step_by(STRIP) {
            let rows = Rows {
                count: patch.rows.len(),
                records: input.words[patch.rows.start * input.encoding.record().1..].as_ptr(),
                out: patch.out[column..].as_mut_ptr(),
                out_stride: patch.width,
            };
            // SAFETY: `Weights::multiply` checked that the input and the patch fit this matrix.
            self.with_strip(s, patch.feature + column, |at| unsafe {
                kernel(Reader { s, at }, self, input, rows)
            });
        }
    }
}

/// Rows of the input at one unit, and their results.
#[derive(Clone, Copy)]
struct Rows {
    count: usize,
    records: *const f32,
    out: *mut f32,
    out_stride: usize,
}

impl Rows {
    #[inline(always)]
    fn after<const GROUPS: usize>(self, rows: usize) -> Self {
        let records = self.records.wrapping_add(rows * byte_record(GROUPS));
        Self { count: self.count - rows, records, out: self.out.wrapping_add(rows * self.out_stride), ..self }
    }
}

/// # Safety
/// `reader` is at the start of a strip of `matrix`, `input` is encoded for it, and `rows` lie within the
/// input and have room for a strip of results.
unsafe fn strip<S: Simd, const GROUPS: usize, const OFFSET: bool, const NARROW: bool>(
    reader: Reader<S>,
    matrix: &Integers,
    input: &Input,
    rows: Rows,
) {
    let (s, format, table) = (reader.s, matrix.format, matrix.table);
    let (units, unit_stride) = (input.cols.div_ceil(UNIT), input.rows * byte_record(GROUPS));
    let (bits, zero) = (format.quant.code.bits(), matrix.zero);
    s.enter(
        #[inline(always)]
        // SAFETY: this reads the strip exactly as it was packed, and the input's records.
        move || unsafe {
            // Without a vector in memory the stack is not aligned, and spilled codes straddle lines.
            black_box(s.zero());
            // Locals, unlike captures, can stay in registers.
            let (mut reader, mut rows) = (reader, rows);
            let (mut scales, mut offsets, mut until_entry) = ([s.zero(); 2], [s.zero(); 2], 0);
            for _ in 0..units {
                let codes = match (bits, table) {
                    (2, _) => reader.codes::<2>(None),
                    (3, _) => reader.codes::<3>(None),
                    (4, None) => reader.codes::<4>(None),
                    (4, table) => reader.codes::<4>(table),
                    (5, _) => reader.codes::<5>(None),
                    (6, _) => reader.codes::<6>(None),
                    _ => reader.codes::<8>(None),
                };
                macro_rules! groups {
                    ($($index:literal)*) => {$(if $index < GROUPS {
                        if until_entry == 0 {
                            scales = reader.factors(format.quant.scale);
                            if OFFSET {
                                offsets = reader.factors(format.quant.scale);
                            }
                            until_entry = format.period;
                        }
                        until_entry -= 1;
                        let (scales, mut offsets) = reader.stepped::<OFFSET>(format.steps, scales, offsets);
                        if OFFSET && zero != 0 {
                            for half in 0..2 {
                                offsets[half] = s.mul_add(scales[half], s.splat(-zero as f32), offsets[half]);
                            }
                        }
                        Group::<S, GROUPS, OFFSET, NARROW> { s, codes: &codes, index: $index, scales, offsets }.add(rows);
                    })*};
                }
                // Written out, since the codes stay in registers only if their indices are constants.
                groups!(0 1 2 3);
                rows.records = rows.records.wrapping_add(unit_stride);
            }
        },
    );
}

/// A position in a strip. Its methods require that what they read comes next.
struct Reader<S> {
    s: S,
    at: [*const u8; MAX_STREAMS],
}

impl<S: Simd> Reader<S> {
    #[inline(always)]
    unsafe fn next_in<T>(&mut self, stream: usize) -> T {
        let at = self.at[stream];
        for line in 0..size_of::<T>().div_ceil(LINE) {
            fetch_ahead::<S>(at.wrapping_add(line * LINE));
        }
        // SAFETY: the caller's promise; `T` is always plain numbers.
        unsafe {
            self.at[stream] = at.add(size_of::<T>());
            at.cast::<T>().read_unaligned()
        }
    }

    #[inline(always)]
    unsafe fn next<T>(&mut self) -> T {
        // SAFETY: the caller's promise.
        unsafe { self.next_in(S::STREAMS - 1) }
    }

    #[inline(always)]
    unsafe fn codes<const BITS: usize>(&mut self, table: Option<[u8; 16]>) -> [[S::Vector; WORDS]; 2] {
        let (s, mut packed) = (self.s, [[self.s.zero(); BITS]; 2]);
        for vector in 0..2 * BITS {
            // SAFETY: the caller's promise.
            packed[vector / BITS][vector % BITS] = unsafe { self.next_in(vector % S::STREAMS) };
        }
        [unpack(s, packed[0], table), unpack(s, packed[1], table)]
    }

    #[inline(always)]
    unsafe fn factors(&mut self, scale: Scale) -> Pair<S> {
        let s = self.s;
        // SAFETY: the caller's promise.
        unsafe {
            match scale {
                Scale::Float(Float::F32) => self.next(),
                Scale::Float(Float::F16) => {
                    let [left, right] = self.next();
                    [s.widen_f16(left), s.widen_f16(right)]
                }
                Scale::Float(Float::Bf16) => {
                    let [left, right] = self.next();
                    [s.widen_bf16(left), s.widen_bf16(right)]
                }
                Scale::E5m2 => {
                    let (bytes, mut halves) = (self.next::<[u8; STRIP]>(), [0; STRIP]);
                    for i in 0..STRIP {
                        halves[i] = u16::from(bytes[i]) << 8;
                    }
                    let [left, right] = bytemuck::cast(halves);
                    [s.widen_f16(left), s.widen_f16(right)]
                }
                Scale::Exponent => {
                    let ([left, right], mask) = (self.integers(), s.splat_bits(0xff << 23));
                    [s.and(s.shift_left(left, 23), mask), s.and(s.shift_left(right, 23), mask)]
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn integers(&mut self) -> Pair<S> {
        // SAFETY: the caller's promise.
        let [left, right] = unsafe { self.next() };
        [self.s.widen_i8(left), self.s.widen_i8(right)]
    }

    /// A group's scales and offsets, given its block's.
    #[inline(always)]
    unsafe fn stepped<const OFFSET: bool>(
        &mut self,
        steps: Steps,
        mut scales: Pair<S>,
        mut offsets: Pair<S>,
    ) -> (Pair<S>, Pair<S>) {
        let s = self.s;
        if steps == Steps::None {
            return (scales, offsets);
        }
        // SAFETY: the caller's promise.
        let mut first = unsafe { self.integers() };
        let mut second = first;
        if OFFSET && steps == Steps::Nibbles {
            for half in 0..2 {
                first[half] = s.and(first[half], s.splat_bits(15));
                second[half] = s.and(s.shift_right(second[half], 4), s.splat_bits(15));
            }
        } else if OFFSET {
            // SAFETY: as above.
            second = unsafe { self.integers() };
        }
        for half in 0..2 {
            scales[half] = s.mul(scales[half], s.int_to_float(first[half]));
            offsets[half] = s.mul(offsets[half], s.int_to_float(second[half]));
        }
        (scales, offsets)
    }
}

#[inline(always)]
fn unpack<S: Simd, const BITS: usize>(
    s: S,
    packed: [S::Vector; BITS],
    table: Option<[u8; 16]>,
) -> [S::Vector; WORDS] {
    /// The plane of `width` bits that starts at vector `first`, moved to bit `first` of each byte.
    #[inline(always)]
    fn plane<S: Simd>(s: S, packed: &[S::Vector], first: usize, width: usize, word: usize) -> S::Vector {
        let (vector, bit) = (packed[first + word * width / 8], word * width % 8);
        let moved =
            if bit > first { s.shift_right(vector, bit - first) } else { s.shift_left(vector, first - bit) };
        s.and(moved, s.splat_bits((0x0101_0101 * ((1 << width) - 1)) << first))
    }
    let (low, mut codes) = (const { low_bits(BITS) }, [s.zero(); WORDS]);
    for word in 0..WORDS {
        codes[word] = plane(s, &packed, 0, low, word);
        if BITS > low {
            codes[word] = s.or(codes[word], plane(s, &packed, low, BITS - low, word));
        }
        if let Some(table) = table {
            codes[word] = s.look_up(table, codes[word]);
        }
    }
    codes
}

/// One of the `GROUPS` groups of an unpacked unit.
struct Group<'a, S: Simd, const GROUPS: usize, const OFFSET: bool, const NARROW: bool> {
    s: S,
    codes: &'a [[S::Vector; WORDS]; 2],
    index: usize,
    scales: Pair<S>,
    offsets: Pair<S>,
}

impl<S: Simd, const GROUPS: usize, const OFFSET: bool, const NARROW: bool>
    Group<'_, S, GROUPS, OFFSET, NARROW>
{
    /// Adds the group's products to every row's results. `rows` must be valid.
    #[inline(always)]
    unsafe fn add(&self, mut rows: Rows) {
        let words = WORDS / GROUPS;
        // SAFETY: each call has as many rows left as it takes.
        unsafe {
            if !S::ROOMY && rows.count >= 4 {
                // The codes cannot all stay in registers. A loop that is not unrolled keeps the sums
                // there instead, and shares each load of codes among four rows.
                let words = if S::NARROW_DOT { words } else { black_box(words) };
                while rows.count >= 4 {
                    self.add_rows::<4, 1>(rows, 0, words);
                    self.add_rows::<4, 1>(rows, 1, words);
                    rows = rows.after::<GROUPS>(4);
                }
            }
            while S::ROOMY && rows.count >= 2 {
                self.add_rows::<2, 2>(rows, 0, words);
                rows = rows.after::<GROUPS>(2);
            }
            while rows.count > 0 {
                self.add_rows::<1, 2>(rows, 0, words);
                rows = rows.after::<GROUPS>(1);
            }
        }
    }

    /// The first `R` rows, which must exist, for `H` halves of the strip from `first`.
    #[inline(always)]
    unsafe fn add_rows<const R: usize, const H: usize>(&self, rows: Rows, first: usize, words: usize) {
        let (s, record, sums_at) = (self.s, byte_record(GROUPS), byte_record(self.index));
        // SAFETY: the caller's promise, and the group has that many words.
        unsafe {
            let mut sums = [[s.zero(); H]; R];
            for r in 0..if OFFSET { 0 } else { R } {
                sums[r] = [s.begin_dot::<NARROW>(s.splat(*rows.records.add(r * record + sums_at))); H];
            }
            macro_rules! add_word {
                ($word:expr) => {
                    let word = self.index * WORDS / GROUPS + $word;
                    for r in 0..R {
                        let input = s.splat(*rows.records.add(r * record + word));
                        for h in 0..H {
                            let codes = *self.codes[first + h].get_unchecked(word);
                            sums[r][h] = s.dot_bytes::<NARROW>(sums[r][h], codes, input);
                        }
                    }
                };
            }
            // The compiler finds this too long to unroll, but a narrow chain is too short for a loop.
            macro_rules! unrolled {
                ($($word:literal)*) => {{$(if $word < words { add_word!($word); })*}};
            }
            if S::NARROW_DOT {
                unrolled!(0 1 2 3 4 5 6 7)
            } else {
                for word in 0..words {
                    add_word!(word);
                }
            }
            for r in 0..R {
                let record = rows.records.add(r * record);
                let (total, scale) = (s.splat(*record.add(sums_at)), s.splat(*record.add(WORDS)));
                let start = if OFFSET { s.zero() } else { total };
                for h in 0..H {
                    let out = rows.out.add(r * rows.out_stride + (first + h) * LANES);
                    let mut result = s.read(out);
                    if OFFSET {
                        result = s.mul_add(self.offsets[first + h], total, result);
                    }
                    let product = s.int_to_float(s.end_dot::<NARROW>(sums[r][h], start));
                    s.write(out, s.mul_add(product, s.mul(self.scales[first + h], scale), result));
                }
            }
        }
    }
}
