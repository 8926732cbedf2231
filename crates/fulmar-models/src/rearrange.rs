//! Views that split, reorder, stack or transpose matrices, without copying them.

use fulmar_core::{Layout, Linear, Matrix, Row, Source};
use std::ops::Range;

/// The projection of `rows` outputs whose output `i` is `linear`'s output `from(i)`.
pub(crate) fn pick(
    linear: &Linear,
    rows: usize,
    from: impl Fn(usize) -> usize + Send + Sync + 'static,
) -> Linear {
    let bias = linear.bias.as_ref().map(|bias| (0..rows).map(|row| bias[from(row)]).collect());
    let of = linear.weights.clone();
    Linear { weights: Matrix::new(rows, of.cols, of.layout, Picked { of, from }), bias }
}

/// Separates projections whose outputs take turns: `runs[0]` of the first, `runs[1]` of the second, and
/// so on, as many times over as `linear` is long.
pub(crate) fn split<const N: usize>(linear: &Linear, runs: [usize; N]) -> [Linear; N] {
    let period: usize = runs.iter().sum();
    std::array::from_fn(|index| {
        let (start, run) = (runs[..index].iter().sum::<usize>(), runs[index]);
        pick(linear, linear.weights.rows / period * run, move |row| row / run * period + start + row % run)
    })
}

/// Matrices of one shape, end to end. `None` if their layouts differ.
pub(crate) fn stack(parts: Vec<Matrix>) -> Option<Matrix> {
    let &Matrix { rows, cols, layout, .. } = parts.first()?;
    let alike = parts.iter().all(|part| part.layout == layout);
    alike.then(|| Matrix::new(rows * parts.len(), cols, layout, Stacked(parts)))
}

/// Transposes each of the `count` matrices in a stack. `None` unless they are stored as plain floats.
pub(crate) fn transpose(stack: Matrix, count: usize) -> Option<Matrix> {
    let (Layout::Float(float), Some(_)) = (stack.layout, stack.source.contiguous()) else { return None };
    let (rows, cols, layout) = (count * stack.cols, stack.rows / count, stack.layout);
    Some(match float.bytes() {
        2 => Matrix::new(rows, cols, layout, Transposed::<2> { stack, height: cols }),
        _ => Matrix::new(rows, cols, layout, Transposed::<4> { stack, height: cols }),
    })
}

struct Picked<F> {
    of: Matrix,
    from: F,
}

impl<F: Fn(usize) -> usize + Send + Sync> Source for Picked<F> {
    fn read(&self, row: usize, out: &mut Row) {
        self.of.source.read((self.from)(row), out);
    }

    fn stored(&self) -> Option<&[u8]> {
        self.of.source.stored()
    }

    fn release(&self, rows: Range<usize>) {
        let rows = rows.map(&self.from);
        if let (Some(first), Some(last)) = (rows.clone().min(), rows.max()) {
            self.of.source.release(first..last + 1);
        }
    }
}

struct Stacked(Vec<Matrix>);

impl Source for Stacked {
    fn read(&self, row: usize, out: &mut Row) {
        let height = self.0[0].rows;
        self.0[row / height].source.read(row % height, out);
    }

    fn release(&self, rows: Range<usize>) {
        let height = self.0[0].rows;
        for index in rows.start / height..rows.end.div_ceil(height) {
            let first = index * height;
            self.0[index].source.release(rows.start.saturating_sub(first)..height.min(rows.end - first));
        }
    }
}

/// Elements have `BYTES` bytes.
struct Transposed<const BYTES: usize> {
    stack: Matrix,
    /// Stored rows per matrix.
    height: usize,
}

impl<const BYTES: usize> Source for Transposed<BYTES> {
    fn read(&self, row: usize, out: &mut Row) {
        let stored = self.stack.source.contiguous().expect("`transpose` checked").as_chunks::<BYTES>().0;
        let width = self.stack.cols;
        let column = stored[row / width * self.height * width + row % width..].iter().step_by(width);
        out.codes.as_chunks_mut().0.iter_mut().zip(column).for_each(|(out, element)| *out = *element);
    }

    /// Every row needs the whole of its matrix, so that goes when its last row does.
    fn release(&self, rows: Range<usize>) {
        let [first, end] = [rows.start, rows.end].map(|row| row / self.stack.cols * self.height);
        self.stack.source.release(first..end);
    }
}
