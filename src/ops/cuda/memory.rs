//! Memory on a GPU, and copies to and from it.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{NoUninit, Pod};
use cudarc::driver::result;

use super::Stream;
use crate::base::batch::Span;
use crate::{Batch, HostBatch, HostView, Memory, Result, View};

/// Borrowed bytes on a GPU.
#[derive(Clone, Copy, Debug)]
pub struct DeviceMemory<'a> {
    pub(super) address: u64,
    pub(super) len: usize,
    pub(super) ordinal: usize,
    borrow: PhantomData<&'a ()>,
}

/// A [`View`] of GPU memory.
pub type DeviceView<'a> = View<DeviceMemory<'a>>;
/// A [`Batch`] in GPU memory.
pub type DeviceBatch<'a> = Batch<DeviceMemory<'a>>;

impl Memory for DeviceMemory<'_> {
    fn byte_len(&self) -> usize {
        self.len
    }
}

impl DeviceMemory<'_> {
    /// The caller's own memory, such as a PyTorch tensor's.
    ///
    /// # Safety
    /// `len` bytes at `address` must be allocated on the GPU with this ordinal, and stay so until
    /// the work queued on them is done.
    pub unsafe fn from_raw(ordinal: usize, address: u64, len: usize) -> Self {
        Self { address, len, ordinal, borrow: PhantomData }
    }

    /// The device pointer.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// A part of the bytes.
    ///
    /// # Panics
    /// If `range` is not inside them.
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "range outside the memory");
        Self { address: self.address + range.start as u64, len: range.len(), ..self }
    }
}

/// Owned bytes on a GPU, freed in their stream's order. Work on another stream that uses them must
/// be ordered with [`Stream::wait_for`], both before it starts and before the buffer is dropped.
#[derive(Debug)]
pub struct Buffer {
    stream: Stream,
    address: u64,
    len: usize,
}

impl Buffer {
    /// All of its bytes.
    pub fn memory(&self) -> DeviceMemory<'_> {
        DeviceMemory { address: self.address, len: self.len, ordinal: self.stream.gpu().ordinal(), borrow: PhantomData }
    }

    /// The stream that it was allocated on.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: the allocation is ours, and is freed after the work queued on it.
            let _ =
                self.stream.gpu().call("freeing", || unsafe { result::free_async(self.address, self.stream.raw()) });
        }
    }
}

/// A copy of a host batch on a GPU, with the same strides and alignment.
#[derive(Debug)]
pub struct Resident {
    /// Its memory is in `_buffers`.
    batch: DeviceBatch<'static>,
    _buffers: Vec<Buffer>,
}

impl Resident {
    /// The copy.
    pub fn batch(&self) -> DeviceBatch<'_> {
        self.batch
    }
}

impl Stream {
    /// `len` bytes, with no particular contents.
    pub fn alloc(&self, len: usize) -> Result<Buffer> {
        // SAFETY: the pool and the stream are live.
        let allocate = || unsafe { result::mem_pool::alloc_async(self.gpu().pool, len, self.raw()) };
        let address = if len == 0 { 0 } else { self.gpu().call(format_args!("allocating {len} bytes"), allocate)? };
        Ok(Buffer { stream: self.clone(), address, len })
    }

    /// A copy of `values` on the GPU.
    pub fn upload<T: NoUninit>(&self, values: &[T]) -> Result<Buffer> {
        let buffer = self.alloc(size_of_val(values))?;
        self.write(buffer.memory(), values)?;
        Ok(buffer)
    }

    /// Copies `values` over `memory`, which has the same size, and waits.
    pub fn write<T: NoUninit>(&self, memory: DeviceMemory, values: &[T]) -> Result<()> {
        self.check_owns([memory])?;
        crate::base::batch::expect_bytes("the copy", memory.len, size_of_val(values))?;
        if memory.len > 0 {
            // SAFETY: the sizes match, and `values` outlives the wait below.
            let copy = || unsafe { result::memcpy_htod_async(memory.address, values, self.raw()) };
            self.gpu().call("copying to the GPU", copy)?;
        }
        self.synchronize()
    }

    /// Waits for the stream, and copies as many whole `T` as `memory` holds to the host.
    pub fn download<T: Pod>(&self, memory: DeviceMemory) -> Result<Vec<T>> {
        self.check_owns([memory])?;
        let mut values = vec![T::zeroed(); memory.len / size_of::<T>()];
        if !values.is_empty() {
            // SAFETY: `values` is no larger than `memory`, and outlives the wait below.
            let copy = || unsafe { result::memcpy_dtoh_async(&mut values, memory.address, self.raw()) };
            self.gpu().call("copying from the GPU", copy)?;
        }
        self.synchronize()?;
        Ok(values)
    }

    /// Copies a whole batch to the GPU, to be scored there more than once.
    pub fn upload_batch(&self, batch: &HostBatch) -> Result<Resident> {
        let mut buffers = Vec::new();
        let mut copy = |view: HostView| {
            let lead = view.memory.as_ptr() as usize % 16;
            let buffer = self.alloc(lead + view.memory.len())?;
            let memory = DeviceMemory { borrow: PhantomData, ..buffer.memory().slice(lead..buffer.len) };
            self.write(memory, view.memory)?;
            buffers.push(buffer);
            Ok(view.over(memory))
        };
        let (student, teacher) = (copy(batch.student)?, copy(batch.teacher)?);
        let (mask, layout) = (batch.mask.map(&mut copy).transpose()?, batch.layout.map(&mut copy)?);
        Ok(Resident { batch: Batch { student, teacher, mask, layout }, _buffers: buffers })
    }

    /// The bytes of one span of an array.
    pub(super) fn download_span(&self, view: &DeviceView, span: Span) -> Result<Vec<u8>> {
        self.download(
            view.memory.slice(view.offset(span.row, span.start)..view.offset(span.row, span.start + span.len)),
        )
    }
}
