//! Memory on a GPU, and copies to and from it.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use bytemuck::{NoUninit, Pod};
use cudarc::driver::result;

use super::Stream;
use super::stream::{Event, UNTIMED};
use crate::base::batch::Span;
use crate::{Batch, HostBatch, HostView, Memory, Result, View};

/// Borrowed bytes on a GPU.
#[derive(Clone, Copy, Debug)]
pub struct DeviceMemory<'a> {
    pub(crate) address: u64,
    pub(crate) len: usize,
    pub(super) ordinal: usize,
    /// Its owner, unless that is the caller.
    pub(super) buffer: Option<&'a Buffer>,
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
        Self { address, len, ordinal, buffer: None }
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

/// Owned bytes on a GPU, freed in their stream's order.
///
/// Work that this crate queues on them on another stream starts after what is already queued on their own, and they
/// are not freed until it is done. Any other use, a captured graph's included, is for the caller to order.
#[derive(Debug)]
pub struct Buffer {
    stream: Stream,
    address: u64,
    len: usize,
    /// The end of all work on other streams that uses them.
    last_use: Mutex<Option<Event>>,
}

impl Buffer {
    /// All of its bytes.
    pub fn memory(&self) -> DeviceMemory<'_> {
        DeviceMemory { address: self.address, len: self.len, ordinal: self.stream.gpu().ordinal(), buffer: Some(self) }
    }

    /// The stream that it was allocated on.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Keeps the bytes until what is queued on `user` now is done.
    pub(super) fn keep_for(&self, user: &Stream) -> Result<()> {
        let mut last_use = self.last_use.lock().unwrap_or_else(PoisonError::into_inner);
        last_use.iter().try_for_each(|earlier| user.wait_until(earlier))?;
        *last_use = Some(user.mark(UNTIMED)?);
        Ok(())
    }

    fn free(&mut self) -> Result<()> {
        let (stream, last_use) = (&self.stream, self.last_use.get_mut().unwrap_or_else(PoisonError::into_inner));
        last_use.iter().try_for_each(|event| stream.wait_until(event))?;
        // SAFETY: the allocation is ours, and is freed after the work queued on it.
        stream.gpu().call("freeing", || unsafe {
            match &stream.gpu().pool {
                Some(pool) => pool.free(self.address, self.len, stream.raw()),
                None => result::stream::synchronize(stream.raw()).and_then(|()| result::free_sync(self.address)),
            }
        })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.len > 0 {
            let _ = self.free();
        }
    }
}

/// A copy of a host batch on a GPU, with the same strides and alignment.
#[derive(Debug)]
pub struct Resident {
    batch: Batch<Place>,
    buffers: Vec<Buffer>,
}

/// An array that fills one of the buffers, but for its first `lead` bytes.
#[derive(Clone, Copy, Debug)]
struct Place {
    buffer: usize,
    lead: usize,
}

impl Resident {
    /// The copy.
    pub fn batch(&self) -> DeviceBatch<'_> {
        let view = |view: View<Place>| {
            let buffer = &self.buffers[view.memory.buffer];
            view.over(buffer.memory().slice(view.memory.lead..buffer.len))
        };
        let Batch { student, teacher, mask, layout } = self.batch;
        let layout = layout.map(|index| Ok(view(index))).expect("the closure cannot fail");
        Batch { student: view(student), teacher: view(teacher), mask: mask.map(view), layout }
    }
}

impl Stream {
    /// `len` bytes, with no particular contents.
    pub fn alloc(&self, len: usize) -> Result<Buffer> {
        // SAFETY: the stream is live.
        let allocate = || unsafe {
            match &self.gpu().pool {
                Some(pool) => pool.alloc(len, self.raw()),
                None => result::malloc_sync(len),
            }
        };
        let address = if len == 0 { 0 } else { self.gpu().call(format_args!("allocating {len} bytes"), allocate)? };
        Ok(Buffer { stream: self.clone(), address, len, last_use: Mutex::default() })
    }

    /// Queues the zeroing of `memory`.
    pub(crate) fn enqueue_zeros(&self, memory: DeviceMemory) -> Result<()> {
        // SAFETY: the bytes are allocated.
        let fill = || unsafe { result::memset_d8_async(memory.address, 0, memory.len, self.raw()) };
        self.using(&[memory], || self.gpu().call("zeroing", fill))
    }

    /// A copy of `values` on the GPU.
    pub fn upload<T: NoUninit>(&self, values: &[T]) -> Result<Buffer> {
        let buffer = self.alloc(size_of_val(values))?;
        self.write(buffer.memory(), values)?;
        Ok(buffer)
    }

    /// Copies `values` over `memory`, which has the same size, and waits.
    pub fn write<T: NoUninit>(&self, memory: DeviceMemory, values: &[T]) -> Result<()> {
        crate::base::batch::expect_bytes("the copy", memory.len, size_of_val(values))?;
        if memory.len > 0 {
            // SAFETY: the sizes match, and `values` outlives the wait below.
            let copy = || unsafe { result::memcpy_htod_async(memory.address, values, self.raw()) };
            self.using(&[memory], || self.gpu().call("copying to the GPU", copy))?;
        }
        self.synchronize()
    }

    /// Waits for the stream, and copies as many whole `T` as `memory` holds to the host.
    pub fn download<T: Pod>(&self, memory: DeviceMemory) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); memory.len / size_of::<T>()];
        if !values.is_empty() {
            // SAFETY: `values` is no larger than `memory`, and outlives the wait below.
            let copy = || unsafe { result::memcpy_dtoh_async(&mut values, memory.address, self.raw()) };
            self.using(&[memory], || self.gpu().call("copying from the GPU", copy))?;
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
            self.write(buffer.memory().slice(lead..buffer.len), view.memory)?;
            buffers.push(buffer);
            Ok(view.over(Place { buffer: buffers.len() - 1, lead }))
        };
        let (student, teacher) = (copy(batch.student)?, copy(batch.teacher)?);
        let (mask, layout) = (batch.mask.map(&mut copy).transpose()?, batch.layout.map(&mut copy)?);
        Ok(Resident { batch: Batch { student, teacher, mask, layout }, buffers })
    }

    /// The bytes of one span of an array.
    pub(crate) fn download_span(&self, view: &DeviceView, span: Span) -> Result<Vec<u8>> {
        self.download(
            view.memory.slice(view.offset(span.row, span.start)..view.offset(span.row, span.start + span.len)),
        )
    }
}
