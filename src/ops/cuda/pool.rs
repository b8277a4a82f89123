//! A GPU's memory pool, from which buffers are taken and given back in their stream's order.

use std::sync::atomic::{AtomicUsize, Ordering};

use cudarc::driver::result::{DriverError, free_async, mem_pool};
use cudarc::driver::sys;

/// Freed memory that the pool keeps for the next call. Past this it goes back to the trainer.
const KEEPS: usize = 64 << 20;
/// A smaller buffer, such as a launch's scratch memory, is not worth a driver call to move the threshold.
const LARGE: usize = 1 << 20;

pub(super) struct Pool {
    raw: sys::CUmemoryPool,
    live_bytes: AtomicUsize,
}

impl Pool {
    /// # Safety
    /// `device` must come from the driver, and support pools.
    pub unsafe fn new(device: sys::CUdevice) -> Result<Self, DriverError> {
        let mut properties = std::mem::MaybeUninit::<sys::CUmemPoolProps>::zeroed();
        let fields = properties.as_mut_ptr();
        // SAFETY: the properties are valid as zeros once their two enums are set.
        let raw = unsafe {
            (&raw mut (*fields).allocType).write(sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED);
            // The location is two ints in every CUDA version, though cudarc's names for them vary.
            let location = [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, device];
            (&raw mut (*fields).location).cast::<[i32; 2]>().write(location);
            mem_pool::create(properties.as_ptr())?
        };
        let pool = Self { raw, live_bytes: AtomicUsize::new(0) };
        pool.set_threshold().map(|()| pool)
    }

    /// At each wait the driver shrinks the pool to its release threshold, which counts the memory in use too.
    fn set_threshold(&self) -> Result<(), DriverError> {
        let mut threshold = (self.live_bytes.load(Ordering::Relaxed) + KEEPS) as u64;
        let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        // SAFETY: the pool is live, and this attribute is a u64.
        unsafe { mem_pool::set_attribute(self.raw, attribute, (&raw mut threshold).cast()) }
    }

    /// # Safety
    /// `stream` must be live.
    pub unsafe fn alloc(&self, len: usize, stream: sys::CUstream) -> Result<u64, DriverError> {
        // SAFETY: the pool and the stream are live.
        let address = unsafe { mem_pool::alloc_async(self.raw, len, stream) }?;
        self.live_bytes.fetch_add(len, Ordering::Relaxed);
        if len >= LARGE { self.set_threshold().map(|()| address) } else { Ok(address) }
    }

    /// # Safety
    /// `address` and `len` must come from [`alloc`](Self::alloc), and no work after this on `stream` may use them.
    pub unsafe fn free(&self, address: u64, len: usize, stream: sys::CUstream) -> Result<(), DriverError> {
        // SAFETY: the caller's promise.
        unsafe { free_async(address, stream) }?;
        self.live_bytes.fetch_sub(len, Ordering::Relaxed);
        if len >= LARGE { self.set_threshold() } else { Ok(()) }
    }
}
