//! Borrowed two-dimensional arrays, on the host or on a GPU.

use crate::{DType, Element, Error, Result};

/// Bytes that a [`View`] can describe: `&[u8]` on the host, or [`DeviceMemory`](crate::cuda::DeviceMemory).
pub trait Memory: Copy {
    /// How many bytes there are.
    fn byte_len(&self) -> usize;
}

impl Memory for &[u8] {
    fn byte_len(&self) -> usize {
        self.len()
    }
}

/// Rows of adjacent elements, any distance apart and at any alignment.
///
/// A view is checked against its memory when it is made, so no backend reads outside it.
///
/// ```
/// use frontier_opd::{DType, View};
///
/// let values = [-0.5f32, -1.0, -2.0, -0.1, -0.2, -0.3];
/// let whole = View::matrix(&values, 2, 3)?;
/// // values[:, 1:], with no copy
/// let sliced = View::strided(bytemuck::cast_slice(&values[1..]), DType::F32, 2, 2, 3)?;
/// assert_eq!((whole.shape(), sliced.shape()), ((2, 3), (2, 2)));
/// # Ok::<(), frontier_opd::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct View<M> {
    pub(crate) memory: M,
    pub(crate) dtype: DType,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    /// In bytes.
    pub(crate) pitch: usize,
}

/// A [`View`] of host memory.
pub type HostView<'a> = View<&'a [u8]>;

impl<M: Memory> View<M> {
    /// Rows that start `row_stride` elements apart, the first at the start of `memory`.
    pub fn strided(memory: M, dtype: DType, rows: usize, columns: usize, row_stride: usize) -> Result<Self> {
        let row_stride = if rows > 1 && columns > 0 { row_stride } else { 0 };
        check_extent(&memory, dtype, &[(rows, row_stride), (columns, 1)])?;
        Ok(Self { memory, dtype, rows, columns, pitch: row_stride * dtype.size() })
    }

    /// One row that fills `memory`.
    pub fn row(memory: M, dtype: DType) -> Self {
        Self { memory, dtype, rows: 1, columns: memory.byte_len() / dtype.size(), pitch: 0 }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Rows and columns.
    pub fn shape(&self) -> (usize, usize) {
        (self.rows, self.columns)
    }
}

impl<'a> HostView<'a> {
    /// A row-major matrix that fills `values`.
    pub fn matrix<T: Element>(values: &'a [T], rows: usize, columns: usize) -> Result<Self> {
        if rows.checked_mul(columns) != Some(values.len()) {
            return Err(Error::Shape(format!("{} values do not make a {rows} x {columns} matrix", values.len())));
        }
        Self::strided(bytemuck::cast_slice(values), T::DTYPE, rows, columns, columns)
    }

    /// One row: packed values, lengths, offsets or a single response.
    pub fn vector<T: Element>(values: &'a [T]) -> Self {
        Self::row(bytemuck::cast_slice(values), T::DTYPE)
    }

    /// The element at `row` and `column`: exact for floats, and for integers up to 2^53.
    ///
    /// # Panics
    /// If the position is outside the view.
    pub fn number(&self, row: usize, column: usize) -> f64 {
        assert!(row < self.rows && column < self.columns, "position outside the view");
        self.dtype.number(self.bytes(row, column, 1))
    }

    #[inline(always)]
    pub(crate) fn integer(&self, row: usize, column: usize) -> i128 {
        // The usual type is told apart first, which saves two jumps through tables.
        match self.dtype {
            DType::I64 => DType::I64.integer(&self.memory[row * self.pitch + column * 8..][..8]),
            dtype => dtype.integer(self.bytes(row, column, 1)),
        }
    }

    #[inline]
    pub(crate) fn bytes(&self, row: usize, column: usize, count: usize) -> &'a [u8] {
        &self.memory[self.offset(row, column)..][..count * self.dtype.size()]
    }
}

impl<M> View<M> {
    /// The same view of a copy of its memory.
    pub(crate) fn over<N>(&self, memory: N) -> View<N> {
        View { memory, dtype: self.dtype, rows: self.rows, columns: self.columns, pitch: self.pitch }
    }

    /// Bytes from the start of the memory to an element.
    #[inline(always)]
    pub(crate) fn offset(&self, row: usize, column: usize) -> usize {
        row * self.pitch + column * self.dtype.size()
    }
}

impl<M> std::fmt::Debug for View<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "View({} x {} {})", self.rows, self.columns, self.dtype)
    }
}

/// Checks that an array with these `(length, stride)` axes lies inside `memory`.
pub(crate) fn check_extent(memory: &impl Memory, dtype: DType, axes: &[(usize, usize)]) -> Result<()> {
    if axes.iter().any(|&(length, _)| length == 0) {
        return Ok(());
    }
    // An expanded array has more elements than bytes, and its outputs have 8 bytes an element.
    let countable = axes.iter().try_fold(16usize, |n, &(length, _)| n.checked_mul(length)).is_some();
    let needed = axes
        .iter()
        .try_fold(1usize, |end, &(length, stride)| end.checked_add((length - 1).checked_mul(stride)?))
        .and_then(|elements| elements.checked_mul(dtype.size()));
    let (shape, strides): (Vec<_>, Vec<_>) = match needed {
        Some(needed) if countable && needed <= memory.byte_len() => return Ok(()),
        _ => axes.iter().copied().unzip(),
    };
    Err(Error::Shape(format!(
        "a {dtype} array of shape {shape:?} and strides {strides:?} does not fit in {} bytes",
        memory.byte_len()
    )))
}
