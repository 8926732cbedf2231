//! Turns a source's rows into [strips](super::packing), by transposing words of 16 features at a time.

use super::packing::{Integers, STRIP, Steps, dealt, low_bits};
use crate::{
    input::UNIT,
    memory::Buffer,
    simd::{LANES, LINE, MAX_STREAMS, Simd, prefetch},
};
use bytemuck::{bytes_of, cast, cast_slice};
use fulmar_core::{Float, Layout, Row, Scale};

type Strip<'a> = [&'a mut [u8]; MAX_STREAMS];

/// A thread's scratch for half a strip.
#[derive(Default)]
pub struct Packer {
    rows: [Row; LANES],
    /// The layout and columns that `rows` are sized for.
    shape: Option<(Layout, usize)>,
    transposed: Buffer,
}

impl Packer {
    /// Overwrites `strip` with the features from `first` on. Those past the last repeat it.
    pub fn pack<S: Simd>(&mut self, s: S, integers: &Integers, first: usize, mut strip: Strip) {
        let (matrix, flip) = (&integers.matrix, integers.flip);
        if self.shape.replace((matrix.layout, matrix.cols)) != self.shape {
            self.rows.fill_with(|| matrix.row_buffer());
        }
        let write = match integers.format.quant.code.bits() {
            2 => Self::write::<S, 2>,
            3 => Self::write::<S, 3>,
            4 => Self::write::<S, 4>,
            5 => Self::write::<S, 5>,
            6 => Self::write::<S, 6>,
            _ => Self::write::<S, 8>,
        };
        let stored = matrix.source.stored().unwrap_or_default();
        let stride = stored.len() / matrix.rows;
        for half in 0..2 {
            let first = first + half * LANES;
            for (feature, row) in (first..).zip(&mut self.rows) {
                matrix.source.read(feature.min(matrix.rows - 1), row);
                if flip != 0 {
                    row.codes.iter_mut().for_each(|code| *code ^= flip);
                }
            }
            let next = stored.get((first + LANES) * stride..).unwrap_or_default();
            write(self, s, integers, half, &mut strip, &next[..next.len().min(LANES * stride)]);
        }
    }

    /// Writes the rows as one half of the strip, while `fetch` is brought into cache.
    fn write<S: Simd, const BITS: usize>(
        &mut self,
        s: S,
        integers: &Integers,
        half: usize,
        strip: &mut Strip,
        fetch: &[u8],
    ) {
        let (format, units) = (integers.format, integers.matrix.cols.div_ceil(UNIT));
        let (quant, rows) = (format.quant, self.rows.each_ref());
        let codes = rows.map(|row| &row.codes[..]);
        let fields: [[&[u8]; LANES]; 4] = [
            rows.map(|row| cast_slice(&row.scales)),
            rows.map(|row| cast_slice(&row.offsets)),
            rows.map(|row| cast_slice(&row.scale_steps)),
            rows.map(|row| cast_slice(&row.offset_steps)),
        ];
        assert!(
            fields.iter().chain([&codes]).all(|field| field.iter().all(|row| row.len() == field[0].len()))
        );
        // A short last unit has groups that the rows lack, whose zeros are in the rest of a line.
        let mut columns =
            self.transposed.split(fields.map(|field| field[0].len().div_ceil(LINE) * LANES * LANES));
        let lines = fetch.len().div_ceil(LINE * units);
        s.enter(
            #[inline(always)]
            || {
                for (field, out) in fields.iter().zip(&mut columns) {
                    for (line, out) in out.chunks_exact_mut(LANES * LANES).enumerate() {
                        let words = transposed(s, field, line);
                        for word in 0..LANES {
                            s.store(&mut out[word * LANES..], words[word]);
                        }
                    }
                }
                let (mut at, mut entry, mut until_entry) = ([0; MAX_STREAMS], 0, 0);
                let mut words = [s.zero(); LANES];
                for unit in 0..units {
                    for line in 0..lines {
                        prefetch(fetch.as_ptr().wrapping_add((unit * lines + line) * LINE));
                    }
                    if unit % 2 == 0 {
                        words = transposed(s, &codes, unit / 2);
                    }
                    let packed = planes::<S, BITS>(s, &words[unit % 2 * UNIT / 4..][..UNIT / 4]);
                    for index in 0..BITS {
                        let vector = half * BITS + index;
                        let stream = vector % S::STREAMS;
                        let out = &mut strip[stream][at[stream] + vector / S::STREAMS * LINE..][..LINE];
                        // SAFETY: `out` has a line.
                        unsafe { s.write(out.as_mut_ptr().cast(), packed[index]) };
                    }
                    for stream in 0..S::STREAMS {
                        at[stream] += dealt(BITS, stream, S::STREAMS);
                    }

                    let mut out =
                        Factors { s, half, strip: strip[S::STREAMS - 1], at: &mut at[S::STREAMS - 1] };
                    for group in 0..format.groups {
                        if until_entry == 0 {
                            for factors in &columns[..1 + usize::from(quant.offset)] {
                                out.scales(quant.scale, s.load(&factors[entry * LANES..]));
                            }
                            (entry, until_entry) = (entry + 1, format.period);
                        }
                        until_entry -= 1;
                        if format.steps != Steps::None {
                            // Nested groups divide their block, so their size is a power of two.
                            let index = ((unit * UNIT) >> quant.group.ilog2()) + group;
                            let mut steps = [s.zero(); 2];
                            for part in 0..1 + usize::from(quant.offset) {
                                let word = s.load(&columns[2 + part][index / 4 * LANES..]);
                                steps[part] = s.shift_right(word, index % 4 * 8);
                            }
                            if format.steps == Steps::Nibbles {
                                steps[0] = s.or(steps[0], s.shift_left(steps[1], 4));
                            }
                            out.put(&s.low_bytes(steps[0]));
                            if quant.offset && format.steps == Steps::Bytes {
                                out.put(&s.low_bytes(steps[1]));
                            }
                        }
                    }
                }
            },
        );
    }
}

/// Writes one half's share of the factors that follow a unit's codes.
struct Factors<'a, S> {
    s: S,
    half: usize,
    strip: &'a mut [u8],
    at: &'a mut usize,
}

impl<S: Simd> Factors<'_, S> {
    #[inline(always)]
    fn put(&mut self, bytes: &[u8]) {
        self.strip[*self.at + self.half * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
        *self.at += STRIP / LANES * bytes.len();
    }

    /// `scale` holds the values exactly.
    #[inline(always)]
    fn scales(&mut self, scale: Scale, vector: S::Vector) {
        let (s, mut values) = (self.s, [0.0; LANES]);
        s.store(&mut values, vector);
        match scale {
            Scale::Float(Float::F32) => self.put(bytes_of(&values)),
            Scale::Float(Float::F16) => self.put(bytes_of(&s.narrow_f16(vector))),
            Scale::Float(Float::Bf16) => self.put(bytes_of(&values.map(|value| scale.to_bits(value) as u16))),
            Scale::E5m2 => self.put(&cast::<_, [[u8; 2]; LANES]>(s.narrow_f16(vector)).map(|half| half[1])),
            Scale::Exponent => self.put(&s.low_bytes(s.shift_right(vector, 23))),
        }
    }
}

/// The words of one line of each row, with a row in each lane. The rows are equally long, and zeros
/// follow them.
#[inline(always)]
fn transposed<S: Simd>(s: S, rows: &[&[u8]; LANES], line: usize) -> [S::Vector; LANES] {
    let mut vectors = [s.zero(); LANES];
    if (line + 1) * LINE <= rows[0].len() {
        for lane in 0..LANES {
            // SAFETY: each row has this whole line.
            vectors[lane] = unsafe { s.read(rows[lane].as_ptr().add(line * LINE)) };
        }
    } else {
        let mut padded = [[0u8; LINE]; LANES];
        for lane in 0..LANES {
            let rest = &rows[lane][line * LINE..];
            padded[lane][..rest.len()].copy_from_slice(rest);
        }
        for lane in 0..LANES {
            // SAFETY: it is a line long.
            vectors[lane] = unsafe { s.read(padded[lane].as_ptr()) };
        }
    }
    s.transpose(vectors)
}

/// Packs a unit's eight vectors of codes.
#[inline(always)]
fn planes<S: Simd, const BITS: usize>(s: S, codes: &[S::Vector]) -> [S::Vector; BITS] {
    let (low, mut packed) = (const { low_bits(BITS) }, [s.zero(); BITS]);
    for word in 0..UNIT / 4 {
        for (first, width) in [(0, low), (low, BITS - low)] {
            if width > 0 {
                let mask = s.splat_bits(0x0101_0101 * ((1 << width) - 1));
                let (plane, at) = (s.and(s.shift_right(codes[word], first), mask), first + word * width / 8);
                packed[at] = s.or(packed[at], s.shift_left(plane, word * width % 8));
            }
        }
    }
    packed
}
