//! Tensors that are read a row at a time, so that cutting, joining and reordering them copies nothing.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use burn_moe_rocm::Encoding;
use rayon::prelude::*;

/// One row of a tensor.
#[derive(Clone, Debug)]
pub enum Row {
    /// The row's values as F32, dequantised if need be.
    Floats(Vec<f32>),
    /// The row's stored bytes, which are in the encoding that was asked for.
    Encoded(Vec<u8>),
}

pub(crate) type Read = Arc<dyn Fn(usize, Option<Encoding>) -> Row + Send + Sync>;

/// The rows of an opened tensor. A stack's are numbered among those of all its matrices.
pub struct Reader(Read);

impl Reader {
    /// Reads a row: its stored bytes if they are in the `wanted` encoding, and otherwise F32 values.
    pub fn row(&self, row: usize, wanted: Encoding) -> Row {
        (self.0)(row, Some(wanted))
    }

    /// Reads a row as F32, dequantising it if need be.
    pub fn floats(&self, row: usize) -> Vec<f32> {
        let Row::Floats(values) = (self.0)(row, None) else { unreachable!("no encoding was asked for") };
        values
    }
}

/// A tensor that has not been read yet. Cloning it copies no data.
#[derive(Clone)]
pub struct Values {
    shape: Vec<usize>,
    open: Arc<dyn Fn() -> Read + Send + Sync>,
}

impl fmt::Debug for Values {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Values").field("shape", &self.shape).finish_non_exhaustive()
    }
}

impl Values {
    fn new<R>(shape: Vec<usize>, open: impl Fn() -> R + Send + Sync + 'static) -> Self
    where
        R: Fn(usize, Option<Encoding>) -> Row + Send + Sync + 'static,
    {
        Self { shape, open: Arc::new(move || -> Read { Arc::new(open()) }) }
    }

    pub(crate) fn stored(
        shape: Vec<usize>,
        read: impl Fn(usize, Option<Encoding>) -> Row + Send + Sync + 'static,
    ) -> Self {
        let read: Read = Arc::new(read);
        Self { shape, open: Arc::new(move || Arc::clone(&read)) }
    }

    pub(crate) fn opened(shape: Vec<usize>, open: impl Fn() -> Read + Send + Sync + 'static) -> Self {
        Self { shape, open: Arc::new(open) }
    }

    /// A tensor in memory. If there are no `values`, it is zeros.
    pub(crate) fn of_floats(shape: Vec<usize>, values: Vec<f32>) -> Self {
        let depth = shape[shape.len() - 1];
        let row = move |row: usize| values.get(row * depth..(row + 1) * depth).map_or(vec![0.0; depth], Vec::from);
        Self::stored(shape, move |index, _| Row::Floats(row(index)))
    }

    /// Reads the whole tensor.
    pub(crate) fn to_floats(&self) -> Vec<f32> {
        let reader = self.open();
        (0..self.rows()).flat_map(|row| reader.floats(row)).collect()
    }

    /// The tensor's shape, row-major.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The length of a row: the last axis, which is a weight matrix's input width.
    pub fn depth(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    /// The number of rows: the product of all axes but the last.
    pub fn rows(&self) -> usize {
        self.shape[..self.shape.len() - 1].iter().product()
    }

    /// Opens the tensor for reading by rows. Only one that was [`transposed`](Self::transposed) is held in memory.
    pub fn open(&self) -> Reader {
        Reader((self.open)())
    }

    /// The same rows under another shape.
    ///
    /// # Panics
    /// If that changes the rows' length or number.
    #[must_use]
    pub fn reshaped(self, shape: &[usize]) -> Self {
        let before = (self.rows(), self.depth());
        let reshaped = Self { shape: shape.to_vec(), ..self };
        assert_eq!((reshaped.rows(), reshaped.depth()), before);
        reshaped
    }

    /// A tensor of `shape` gathered from the rows of `parts`. `locate` maps each of its rows to
    /// `(part, row of that part)`.
    pub(crate) fn gather(
        parts: Vec<Self>,
        shape: Vec<usize>,
        locate: impl Fn(usize) -> (usize, usize) + Clone + Send + Sync + 'static,
    ) -> Self {
        Self::new(shape, move || {
            let (readers, locate): (Vec<Reader>, _) = (parts.iter().map(Self::open).collect(), locate.clone());
            move |row: usize, wanted: Option<Encoding>| {
                let (part, row) = locate(row);
                (readers[part].0)(row, wanted)
            }
        })
    }

    /// The same tensor with each row passed through `edit`.
    pub(crate) fn edited(self, edit: impl Fn(Vec<f32>) -> Vec<f32> + Copy + Send + Sync + 'static) -> Self {
        Self::new(self.shape.clone(), move || {
            let reader = self.open();
            move |row: usize, _: Option<Encoding>| Row::Floats(edit(reader.floats(row)))
        })
    }

    /// The shape as a stack of matrices: `[matrices, rows in each, depth]`.
    fn as_stack(&self) -> [usize; 3] {
        let out = self.shape.iter().rev().nth(1).copied().unwrap_or(1);
        [self.rows() / out, out, self.depth()]
    }

    /// Stacks matrices of one shape `[out, in]` into `[matrices, out, in]`.
    pub(crate) fn stack(matrices: Vec<Self>) -> Self {
        let (count, out, depth) = (matrices.len(), matrices[0].rows(), matrices[0].depth());
        Self::gather(matrices, vec![count, out, depth], move |row| (row / out, row % out))
    }

    /// One matrix of a stack.
    pub(crate) fn matrix(&self, index: usize) -> Self {
        let [_, out, depth] = self.as_stack();
        Self::gather(vec![self.clone()], vec![out, depth], move |row| (0, index * out + row))
    }

    /// Slices `rows` out of each matrix of a stack, giving `[matrices, rows.len(), in]`.
    #[must_use]
    pub fn part(&self, rows: Range<usize>) -> Self {
        let [count, out, depth] = self.as_stack();
        let first = rows.start;
        let taken = rows.len();
        let locate = move |row: usize| (0, row / taken * out + first + row % taken);
        Self::gather(vec![self.clone()], vec![count, taken, depth], locate)
    }

    /// Concatenates two stacks along their rows: `[matrices, a, in]` and `[matrices, b, in]` give
    /// `[matrices, a + b, in]`.
    #[must_use]
    pub fn above(self, other: Self) -> Self {
        let [count, upper, depth] = self.as_stack();
        let [_, lower, _] = other.as_stack();
        Self::gather(vec![self, other], vec![count, upper + lower, depth], move |row| {
            let (matrix, row) = (row / (upper + lower), row % (upper + lower));
            if row < upper { (0, matrix * upper + row) } else { (1, matrix * lower + row - upper) }
        })
    }

    /// Transposes each matrix of a stack: `[matrices, out, in]` gives `[matrices, in, out]`.
    #[must_use]
    pub fn transposed(self) -> Self {
        let [count, out, depth] = self.as_stack();
        Self::new(vec![count, depth, out], move || {
            let reader = self.open();
            let rows: Vec<Vec<f32>> = (0..count * out).into_par_iter().map(|row| reader.floats(row)).collect();
            move |row: usize, _: Option<Encoding>| {
                Row::Floats(rows[row / depth * out..][..out].iter().map(|stored| stored[row % depth]).collect())
            }
        })
    }
}
