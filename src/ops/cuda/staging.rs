//! Pinned buffers, through which host data reaches a GPU a piece at a time.

use std::sync::PoisonError;

use cudarc::driver::result;

use super::{Buffer, Gpu, Stream};
use crate::Result;

/// The size of a slot that is kept between calls.
pub(crate) const SLOT_BYTES: usize = 4 << 20;

/// A pinned host buffer, its twin on the GPU, and the stream that copies between them.
pub(crate) struct Slot {
    pub stream: Stream,
    pub device: Buffer,
    host: *mut u8,
}

// SAFETY: the slot owns its host buffer.
unsafe impl Send for Slot {}

impl Drop for Slot {
    fn drop(&mut self) {
        let _ = self.stream.synchronize();
        // SAFETY: the buffer is ours, and no copy is using it.
        let _ = self.stream.gpu().call("freeing", || unsafe { result::free_host(self.host.cast()) });
    }
}

impl Slot {
    /// A slot of at least `len` bytes.
    pub fn take(gpu: &'static Gpu, len: usize) -> Result<Self> {
        let idle = || gpu.idle_slots.lock().unwrap_or_else(PoisonError::into_inner).pop();
        if let Some(slot) = (len <= SLOT_BYTES).then(idle).flatten() {
            return Ok(slot);
        }
        let (len, stream) = (len.max(SLOT_BYTES), gpu.stream()?);
        let device = stream.alloc(len)?;
        // SAFETY: the new buffer has `len` bytes, and is zeroed before anything can read it.
        let host = gpu.call(format_args!("pinning {len} bytes of host memory"), || unsafe {
            result::malloc_host(len, 0).map(|host| host.cast::<u8>()).inspect(|host| host.write_bytes(0, len))
        })?;
        Ok(Self { stream, device, host })
    }

    pub fn len(&self) -> usize {
        self.device.memory().len
    }

    /// Keeps a slot of the usual size for the next call.
    pub fn put_back(self) {
        if self.len() == SLOT_BYTES {
            self.stream.gpu().idle_slots.lock().unwrap_or_else(PoisonError::into_inner).push(self);
        }
    }

    /// Waits for the slot's copies, and lends its host buffer.
    pub fn host(&mut self) -> Result<&mut [u8]> {
        self.stream.synchronize()?;
        // SAFETY: no copy is in flight, and starting one needs the borrow that this holds.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.host, self.len()) })
    }

    /// Queues a copy of the first `len` bytes to the GPU.
    pub fn send(&mut self, len: usize) -> Result<()> {
        let address = self.device.memory().slice(0..len).address;
        // SAFETY: both buffers hold the range, and `host` and `drop` wait for the copy.
        self.stream.gpu().call("copying to the GPU", || unsafe {
            result::memcpy_htod_async(address, std::slice::from_raw_parts(self.host, len), self.stream.raw())
        })
    }

    /// Queues a copy of a range back to the host.
    pub fn fetch(&mut self, range: std::ops::Range<usize>) -> Result<()> {
        let address = self.device.memory().slice(range.clone()).address;
        // SAFETY: both buffers hold the range, and `host` and `drop` wait for the copy.
        self.stream.gpu().call("copying from the GPU", || unsafe {
            let host = std::slice::from_raw_parts_mut(self.host.add(range.start), range.len());
            result::memcpy_dtoh_async(host, address, self.stream.raw())
        })
    }
}
