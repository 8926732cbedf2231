//! Weight matrices that are read a row at a time, so that loading never holds a second copy.

use crate::{Float, Layout, Row};
use memmap2::Mmap;
use std::{fmt, ops::Range, sync::Arc};

/// Produces the rows of one matrix. Everything is validated before a source is built, so reading
/// cannot fail. Back ends read from many threads at once.
pub trait Source: Send + Sync {
    /// Overwrites `out`, which [`Row::new`] sized for this matrix, with row `row`.
    fn read(&self, row: usize, out: &mut Row);

    /// The whole matrix, row-major, when it is a float matrix that lies in memory as it is.
    fn contiguous(&self) -> Option<&[u8]> {
        None
    }

    /// The bytes that the rows are stored in, roughly in order, if reading only unpacks them.
    fn stored(&self) -> Option<&[u8]> {
        self.contiguous()
    }

    /// Hints that these rows will not be read again, so their memory can leave the process.
    fn release(&self, _rows: Range<usize>) {}
}

/// A weight matrix of `rows` outputs by `cols` inputs. Clones share their source.
#[derive(Clone)]
pub struct Matrix {
    pub rows: usize,
    pub cols: usize,
    pub layout: Layout,
    pub source: Arc<dyn Source>,
}

impl Matrix {
    pub fn new(rows: usize, cols: usize, layout: Layout, source: impl Source + 'static) -> Self {
        Self { rows, cols, layout, source: Arc::new(source) }
    }

    /// A row-major float matrix.
    ///
    /// # Panics
    /// If `bytes` is not exactly as long as the shape needs.
    pub fn dense(rows: usize, cols: usize, float: Float, bytes: Bytes) -> Self {
        let stride = cols * float.bytes();
        assert_eq!(bytes.len(), rows * stride, "the loader checks shapes");
        Self::new(rows, cols, Layout::Float(float), Dense { bytes, stride })
    }

    /// The matrix whose row `i` is this one's row `rows[i]`: a slice, or a reordering.
    pub fn select(&self, rows: Vec<usize>) -> Self {
        Self::new(rows.len(), self.cols, self.layout, Selection { of: self.source.clone(), rows })
    }

    /// A buffer for [`Source::read`].
    pub fn row_buffer(&self) -> Row {
        Row::new(self.layout, self.cols)
    }

    /// One row's weights.
    pub fn row(&self, row: usize) -> Vec<f32> {
        let (mut packed, mut weights) = (self.row_buffer(), vec![0.0; self.cols]);
        self.source.read(row, &mut packed);
        packed.decode(self.layout, &mut weights);
        weights
    }

    /// Size when tightly packed.
    pub fn bytes(&self) -> u64 {
        self.rows as u64 * self.layout.row_bytes(self.cols) as u64
    }

    /// Whether both are the same weights, as a tied embedding and head are.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.source, &other.source)
    }
}

impl fmt::Debug for Matrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Matrix[{} x {}, {:?}]", self.rows, self.cols, self.layout)
    }
}

struct Dense {
    bytes: Bytes,
    stride: usize,
}

impl Source for Dense {
    fn read(&self, row: usize, out: &mut Row) {
        out.codes.copy_from_slice(&self.bytes[row * self.stride..][..self.stride]);
    }

    fn contiguous(&self) -> Option<&[u8]> {
        Some(&self.bytes)
    }

    fn release(&self, rows: Range<usize>) {
        self.bytes.release(rows.start * self.stride..rows.end * self.stride);
    }
}

struct Selection {
    of: Arc<dyn Source>,
    rows: Vec<usize>,
}

impl Source for Selection {
    fn read(&self, row: usize, out: &mut Row) {
        self.of.read(self.rows[row], out);
    }

    fn release(&self, rows: Range<usize>) {
        let rows = &self.rows[rows];
        if let (Some(&first), Some(&last)) = (rows.iter().min(), rows.iter().max()) {
            self.of.release(first..last + 1);
        }
    }
}

/// Shared, immutable bytes: part of a mapped file or of a vector.
#[derive(Clone)]
pub struct Bytes {
    storage: Arc<Storage>,
    range: Range<usize>,
}

enum Storage {
    Mapped(Mmap),
    Owned(Vec<u8>),
}

impl Bytes {
    /// `map` must be a read-only mapping of a file.
    pub fn mapped(map: Mmap) -> Self {
        Self { range: 0..map.len(), storage: Arc::new(Storage::Mapped(map)) }
    }

    /// The given part, or `None` if it reaches outside.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        self.get(range.clone())?;
        let start = self.range.start;
        Some(Self { storage: self.storage.clone(), range: start + range.start..start + range.end })
    }

    /// Drops a part of a mapped file from this process's resident memory. It stays readable.
    pub fn release(&self, range: Range<usize>) {
        #[cfg(unix)]
        if let (Storage::Mapped(map), Some(part)) = (&*self.storage, self.slice(range)) {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the mapping is read-only and backed by a file, so dropped pages come back
            // with the same contents. It is only a hint, so failure does not matter.
            let _ = unsafe { map.unchecked_advise_range(advice, part.range.start, part.len()) };
        }
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self { range: 0..bytes.len(), storage: Arc::new(Storage::Owned(bytes)) }
    }
}

impl std::ops::Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &*self.storage {
            Storage::Mapped(map) => &map[self.range.clone()],
            Storage::Owned(bytes) => &bytes[self.range.clone()],
        }
    }
}
