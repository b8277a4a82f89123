//! Arrays as the library's views: in place where the rows allow it, and as a copy where they do not.

use frontier_opd::cuda::{Buffer, DeviceMemory, Stream};
use frontier_opd::{DType, Error, Memory, Result, View};

use crate::array::{Array, Location};

/// Host or GPU memory.
pub trait Addressable<'a>: Memory {
    /// The memory of `array`, which must have been placed on this side of the link.
    fn of(array: &'a Placed) -> Self;
}

impl<'a> Addressable<'a> for &'a [u8] {
    fn of(array: &'a Placed) -> Self {
        assert!(array.ordinal.is_none(), "GPU memory read as host memory");
        // SAFETY: `array` borrows or owns these bytes.
        unsafe { host_bytes(array.address, array.len) }
    }
}

impl<'a> Addressable<'a> for DeviceMemory<'a> {
    fn of(array: &'a Placed) -> Self {
        // SAFETY: `array` borrows or owns these bytes. Its own are freed in the stream's order, and
        // so are those of the libraries for which a call does not wait.
        unsafe { Self::from_raw(array.ordinal.expect("host memory read as GPU memory"), array.address, array.len) }
    }
}

/// # Safety
/// Unless `len` is 0, the bytes must be readable for `'a`.
unsafe fn host_bytes<'a>(address: u64, len: usize) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(address as *const u8, len) } }
}

/// An array whose last axis is adjacent and whose strides are not negative, where the work will run.
pub struct Placed<'a> {
    /// The array that it shows or copies.
    pub source: &'a Array,
    /// In elements.
    pub strides: Vec<usize>,
    address: u64,
    len: usize,
    ordinal: Option<usize>,
    _host_copy: Vec<u8>,
    _gpu_copy: Option<Buffer>,
}

impl Array {
    /// Makes the array readable on `stream`'s GPU, or without one on the host.
    pub fn place(&self, stream: Option<&Stream>) -> Result<Placed<'_>> {
        let ordinal = stream.map(|stream| stream.gpu().ordinal());
        let placed = |strides, address, len, _host_copy, _gpu_copy| Placed {
            source: self,
            strides,
            address,
            len,
            ordinal,
            _host_copy,
            _gpu_copy,
        };
        if self.is_empty() {
            return Ok(placed(vec![0; self.shape.len()], 0, 0, Vec::new(), None));
        }
        let must_move = ordinal.is_some() && self.location == Location::List;
        if let Some(strides) = self.row_strides().filter(|_| !must_move) {
            return Ok(placed(strides, self.address, self.extent()?.1, Vec::new(), None));
        }
        let bytes = self.gather(stream)?;
        let strides = (1..=self.shape.len()).map(|axis| self.shape[axis..].iter().product()).collect();
        Ok(match stream.map(|stream| stream.upload(&bytes)).transpose()? {
            Some(buffer) => placed(strides, buffer.memory().address(), bytes.len(), Vec::new(), Some(buffer)),
            None => placed(strides, bytes.as_ptr() as u64, bytes.len(), bytes, None),
        })
    }

    /// The array's bytes, if it is on the host and in row-major order.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        if self.is_empty() {
            return Some(&[]);
        }
        let step = |bytes: usize, (&length, &stride): (&usize, &isize)| {
            (length == 1 || stride == bytes as isize).then(|| bytes.checked_mul(length))?
        };
        let len = self.shape.iter().zip(&self.strides).rev().try_fold(self.dtype.size(), step)?;
        // SAFETY: the owner keeps the elements allocated, and they lie end to end.
        (!matches!(self.location, Location::Cuda(_))).then(|| unsafe { host_bytes(self.address, len) })
    }

    /// The strides in elements, if the library can follow them.
    fn row_strides(&self) -> Option<Vec<usize>> {
        let (size, last) = (self.dtype.size(), self.shape.len().saturating_sub(1));
        let axes = self.shape.iter().zip(&self.strides).enumerate();
        axes.map(|(axis, (&length, &stride))| match usize::try_from(stride) {
            _ if length == 1 => Some(0),
            Ok(stride) if stride == size || (axis != last && stride % size == 0) => Some(stride / size),
            _ => None,
        })
        .collect()
    }

    /// How many bytes of a non-empty array lie before its first element, and how many it spans in all.
    fn extent(&self) -> Result<(usize, usize)> {
        let reach = |(before, len): (usize, usize), (&length, &stride): (&usize, &isize)| {
            let reach = (length - 1).checked_mul(stride.unsigned_abs())?;
            Some((before.checked_add(if stride < 0 { reach } else { 0 })?, len.checked_add(reach)?))
        };
        let extent = self.shape.iter().zip(&self.strides).try_fold((0, self.dtype.size()), reach);
        extent.filter(|&(_, len)| isize::try_from(len).is_ok()).ok_or_else(|| self.too_large())
    }

    fn too_large(&self) -> Error {
        Error::Shape(format!("{} of shape {:?} does not fit in memory", self.name, self.shape))
    }

    /// The elements in row-major order, on the host. `stream` is needed for an array on a GPU.
    pub fn gather(&self, stream: Option<&Stream>) -> Result<Vec<u8>> {
        let mut gathered = Vec::new();
        if self.is_empty() {
            return Ok(gathered);
        }
        let bytes = self.shape.iter().try_fold(self.dtype.size(), |bytes, &length| bytes.checked_mul(length));
        bytes.and_then(|bytes| gathered.try_reserve_exact(bytes).ok()).ok_or_else(|| self.too_large())?;
        let (before, len) = self.extent()?;
        let lowest = self.address.wrapping_sub(before as u64);
        let downloaded: Vec<u8>;
        let memory = match self.location {
            Location::Cuda(ordinal) => {
                // SAFETY: the owner keeps the extent allocated, and the download waits.
                let memory = unsafe { DeviceMemory::from_raw(ordinal, lowest, len) };
                downloaded = stream.expect("a stream for GPU memory").download(memory)?;
                &downloaded
            }
            // SAFETY: the owner keeps the extent allocated.
            Location::Host | Location::List => unsafe { host_bytes(lowest, len) },
        };
        let axes: Vec<_> = self.shape.iter().copied().zip(self.strides.iter().copied()).collect();
        let copy = match self.dtype.size() {
            1 => copy::<1>,
            2 => copy::<2>,
            4 => copy::<4>,
            _ => copy::<8>,
        };
        copy(memory, before, &axes, &mut gathered);
        Ok(gathered)
    }
}

/// Appends the elements of the `(length, stride)` axes that start at byte `first`.
fn copy<const SIZE: usize>(memory: &[u8], first: usize, axes: &[(usize, isize)], gathered: &mut Vec<u8>) {
    let &(length, stride) = axes.first().unwrap_or(&(1, 0));
    let starts = (0..length as isize).map(|index| first.wrapping_add_signed(index * stride));
    match axes {
        [] | [_] => starts.for_each(|start| gathered.extend_from_slice(&memory[start..][..SIZE])),
        [_, inner @ ..] => starts.for_each(|start| copy::<SIZE>(memory, start, inner, gathered)),
    }
}

impl Placed<'_> {
    /// The element type.
    pub fn dtype(&self) -> DType {
        self.source.dtype
    }

    /// The bytes of an array on the host, to write to.
    ///
    /// # Safety
    /// The array must be writable, and nothing else may read or write it meanwhile.
    pub unsafe fn host_bytes_mut(&mut self) -> &mut [u8] {
        assert!(self.ordinal.is_none(), "GPU memory written as host memory");
        if self.len == 0 {
            return &mut [];
        }
        // SAFETY: `self` borrows or owns these bytes, and the rest is the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.len) }
    }

    /// A matrix, or a vector as one row.
    pub fn view<'a, M: Addressable<'a>>(&'a self) -> Result<View<M>> {
        match self.source.shape[..] {
            [columns] => View::strided(M::of(self), self.dtype(), 1, columns, 0),
            [rows, columns] => View::strided(M::of(self), self.dtype(), rows, columns, self.strides[0]),
            ref shape => {
                Err(Error::Shape(format!("{} must have 1 or 2 dimensions, but has shape {shape:?}", self.source.name)))
            }
        }
    }
}
