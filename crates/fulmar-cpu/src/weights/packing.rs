//! The one tiled form that holds every integer and table layout, losslessly.
//!
//! A *strip* is 32 features, two vectors wide, and lies in memory in the order that the kernel
//! reads it. For each *unit* of 32 columns it holds:
//!
//! 1. The codes of each half of the strip, in `bits` vectors. Unpacked, they are eight vectors whose
//!    lanes hold four consecutive columns of one feature. Codes are split into a low and a high
//!    *plane* of 1, 2, 4 or 8 bits; a byte of a plane's vector holds its bits for as many unpacked
//!    vectors as fit, the first lowest.
//! 2. For each group in the unit: 32 scales and perhaps 32 offsets if new ones start there, in the
//!    file's type; then, if scales are nested, 32 steps for each, which share a byte if they fit.
//!
//! Where [`Simd::STREAMS`] is above one, each unit's vectors of codes are dealt to that many *streams*,
//! and the rest goes to the last. A stream has its part of every strip, in order.

use super::{page_in, read_rows, repack::Packer};
use crate::{
    input::{BYTE_LIMIT, Encoding, PAIR_LIMIT, Sum, UNIT},
    memory::{Buffer, Memory},
    pool::Pool,
    simd::{LANES, LINE, MAX_STREAMS, Simd},
};
use fulmar_core::{Code, DeviceError, Layout, Matrix, Quant};
use std::{
    cell::RefCell,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

pub const STRIP: usize = 2 * LANES;

#[derive(Clone, Copy)]
pub struct Format {
    pub quant: Quant,
    /// Groups in a unit. A longer group counts as one in each unit.
    pub groups: usize,
    /// Such groups from one set of scales to the next.
    pub period: usize,
    pub steps: Steps,
}

/// How the steps of nested scales are stored.
#[derive(Clone, Copy, PartialEq)]
pub enum Steps {
    None,
    Bytes,
    /// The scale's step in the low half of a byte, and the offset's in the high half.
    Nibbles,
}

pub struct Integers {
    pub format: Format,
    pub encoding: Encoding,
    /// The kernel's byte that stands for 0.
    pub zero: i32,
    /// What 4-bit indices stand for, as the kernel's bytes.
    pub table: Option<[u8; 16]>,
    /// Whether a whole group's products add up in 16 bits.
    pub narrow: bool,
    /// What turns a code into the kernel's byte, by exclusive or.
    pub flip: u8,
    pub matrix: Matrix,
    /// Untouched until it is `packed`.
    memory: Memory,
    streams: [Stream; MAX_STREAMS],
    packed: OnceLock<()>,
    used: AtomicBool,
}

thread_local! {
    /// And room for one strip.
    static PACKER: RefCell<(Packer, Buffer)> = RefCell::default();
}

#[derive(Clone, Copy, Default)]
struct Stream {
    start: usize,
    strip_bytes: usize,
}

impl Stream {
    /// Where its part of the strip that has this feature starts.
    fn offset(self, feature: usize) -> usize {
        self.start + feature / STRIP * self.strip_bytes
    }
}

/// The width of the low plane.
pub const fn low_bits(bits: usize) -> usize {
    1 << bits.ilog2()
}

/// Bytes of a unit's codes in one of `count` streams.
pub const fn dealt(bits: usize, stream: usize, count: usize) -> usize {
    (2 * bits - stream).div_ceil(count) * LINE
}

impl Format {
    /// `None` for floats.
    pub fn of(layout: Layout) -> Option<Self> {
        let Layout::Quant(quant) = layout else { return None };
        let group = quant.group.min(UNIT);
        let steps = match quant.nesting {
            None => Steps::None,
            Some(nesting) if quant.offset && nesting.bits <= 4 => Steps::Nibbles,
            Some(_) => Steps::Bytes,
        };
        let format = Self { quant, groups: UNIT / group, period: quant.span() / group, steps };
        (!matches!(quant.code, Code::E4m3 | Code::E5m2)).then_some(format)
    }

    pub fn bytes(self, matrix: &Matrix) -> usize {
        matrix.rows.div_ceil(STRIP) * self.strip_bytes(matrix.cols)
    }

    fn strip_bytes(self, cols: usize) -> usize {
        let (units, factors) = (cols.div_ceil(UNIT), 1 + usize::from(self.quant.offset));
        let steps = match self.steps {
            Steps::None => 0,
            Steps::Bytes => factors,
            Steps::Nibbles => 1,
        };
        let scales = (units * self.groups).div_ceil(self.period) * factors * self.quant.scale.bytes();
        STRIP * (units * (UNIT * self.quant.code.bits() / 8 + self.groups * steps) + scales)
    }

    fn streams(self, rows: usize, cols: usize, count: usize) -> [Stream; MAX_STREAMS] {
        let (mut streams, mut taken) = ([Stream::default(); MAX_STREAMS], 0);
        for (index, stream) in streams[..count].iter_mut().enumerate() {
            let strip_bytes = if index + 1 < count {
                cols.div_ceil(UNIT) * dealt(self.quant.code.bits(), index, count)
            } else {
                self.strip_bytes(cols) - taken
            };
            *stream = Stream { start: rows.div_ceil(STRIP) * taken, strip_bytes };
            taken += strip_bytes;
        }
        streams
    }
}

impl Integers {
    /// Values are moved to suit the way that the kernel reads a byte.
    pub fn load<S: Simd>(
        s: S,
        matrix: &Matrix,
        format: Format,
        pool: &Pool,
        defer: bool,
    ) -> Result<Self, DeviceError> {
        let unsigned = S::UNSIGNED_WEIGHTS;
        let (mut flip, mut table, mut gain) = (0, None, 1.0);
        let zero = match format.quant.code {
            Code::Int { bits: 8, zero } if !unsigned => {
                flip = 0x80;
                i32::from(zero) - 128
            }
            Code::Int { zero, .. } => zero.into(),
            Code::Table(values) => {
                let zero = if unsigned { -i32::from(values.iter().fold(0, |a, &b| b.min(a))) } else { 0 };
                table = Some(values.map(|value| (i32::from(value) + zero) as u8));
                zero
            }
            _ => {
                gain = -0.25;
                4
            }
        };
        let sum = if format.quant.offset { Sum::Float } else { Sum::Times(-zero) };
        let top = table
            .map_or((1 << format.quant.code.bits()) - 1, |table| table.into_iter().fold(0, u8::max).into());
        let (narrow, limit_pairs) =
            if S::NARROW_DOT { short_sums(top, format.groups) } else { (false, false) };
        let encoding = Encoding::Bytes { groups: format.groups, gain, sum, limit_pairs };
        let integers = Self {
            format,
            encoding,
            zero,
            table,
            narrow,
            flip,
            matrix: matrix.clone(),
            memory: Memory::new(format.bytes(matrix))?,
            streams: format.streams(matrix.rows, matrix.cols, S::STREAMS),
            packed: OnceLock::new(),
            used: AtomicBool::new(false),
        };
        match matrix.source.stored().filter(|_| defer) {
            Some(bytes) => page_in(bytes, pool),
            None => integers.prepare(s, pool, true),
        }
        Ok(integers)
    }

    /// Packs the whole matrix, unless this is its first product and that reads each strip only once.
    /// Fresh memory takes longer to get than to fill.
    pub fn prepare<S: Simd>(&self, s: S, pool: &Pool, rereads: bool) {
        if self.packed.get().is_some() || !(rereads || self.used.swap(true, Relaxed)) {
            return;
        }
        self.packed.get_or_init(|| {
            read_rows(&self.matrix, pool, STRIP, |rows| {
                // SAFETY: each task has one strip, and nothing reads any until all are packed.
                let strip = self.streams.map(|stream| unsafe {
                    std::slice::from_raw_parts_mut(
                        self.memory.pointer().add(stream.offset(rows.start)),
                        stream.strip_bytes,
                    )
                });
                PACKER.with_borrow_mut(|(packer, _)| packer.pack(s, self, rows.start, strip));
            });
        });
    }

    /// Lends where the strip that starts at this feature lies in each stream.
    pub fn with_strip<S: Simd>(&self, s: S, feature: usize, work: impl FnOnce([*const u8; MAX_STREAMS])) {
        if self.packed.get().is_some() {
            return work(self.streams.map(|stream| self.memory[stream.offset(feature)..].as_ptr()));
        }
        PACKER.with_borrow_mut(|(packer, buffer)| {
            let parts = buffer.split(self.streams.map(|stream| stream.strip_bytes / size_of::<f32>()));
            let mut strip = parts.map(bytemuck::cast_slice_mut::<_, u8>);
            packer.pack(s, self, feature, strip.each_mut().map(|part| &mut **part));
            work(strip.map(|part| part.as_ptr()));
        });
    }
}

/// For weights from 0 to `top`: whether a whole group can be summed in 16 bits, and whether the inputs'
/// pairs must be limited for that, or for a single pair of products to fit.
fn short_sums(top: usize, groups: usize) -> (bool, bool) {
    let fits = |pairs: usize, inputs: usize| pairs * top * inputs <= i16::MAX as usize;
    let chain = UNIT / 4 / groups;
    let narrow = fits(chain, PAIR_LIMIT);
    (narrow, !fits(if narrow { chain } else { 1 }, 2 * BYTE_LIMIT))
}
