//! A queue of work on one GPU.

use std::sync::Arc;

use cudarc::driver::{result, sys};

use super::{DeviceMemory, Gpu};
use crate::{Error, Result};

/// A CUDA stream. Work on it runs in order. Clones are the same stream.
#[derive(Clone, Debug)]
pub struct Stream(Arc<Handle>);

#[derive(Debug)]
struct Handle {
    gpu: &'static Gpu,
    raw: usize,
    owned: bool,
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: the stream is ours, and the driver lets its queued work finish.
            let _ = self.gpu.call("closing a stream", || unsafe { result::stream::destroy(self.raw as sys::CUstream) });
        }
    }
}

impl Gpu {
    /// A new stream, which does not wait for the default one.
    pub fn stream(&'static self) -> Result<Stream> {
        let raw = self.call("opening a stream", || result::stream::create(result::stream::StreamKind::NonBlocking))?;
        Ok(Stream(Arc::new(Handle { gpu: self, raw: raw as usize, owned: true })))
    }

    /// The caller's own `CUstream` or `cudaStream_t`. 0 is the default stream.
    ///
    /// # Safety
    /// `raw` must be a stream of this GPU's primary context, and outlive the result and its buffers.
    pub unsafe fn borrow_stream(&'static self, raw: usize) -> Stream {
        Stream(Arc::new(Handle { gpu: self, raw, owned: false }))
    }
}

impl Stream {
    /// The GPU that it belongs to.
    pub fn gpu(&self) -> &'static Gpu {
        self.0.gpu
    }

    /// The `CUstream`, as an integer.
    pub fn handle(&self) -> usize {
        self.0.raw
    }

    pub(super) fn raw(&self) -> sys::CUstream {
        self.0.raw as sys::CUstream
    }

    /// Waits on the host until all work queued so far is done.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        self.gpu().call("running queued work", || unsafe { result::stream::synchronize(self.raw()) })
    }

    /// Makes later work on this stream wait for what is queued on `other` now. The host does not wait.
    pub fn wait_for(&self, other: &Stream) -> Result<()> {
        // SAFETY: both streams are live, and the driver keeps a destroyed event until it is reached.
        other.gpu().call("ordering two streams", || unsafe {
            let event = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
            let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
            let ordered = result::event::record(event, other.raw())
                .and_then(|()| result::stream::wait_event(self.raw(), event, flags));
            ordered.and(result::event::destroy(event))
        })
    }

    /// Refuses memory of another GPU.
    pub(super) fn check_owns<'a>(&self, memories: impl IntoIterator<Item = DeviceMemory<'a>>) -> Result<()> {
        let own = self.gpu().ordinal();
        match memories.into_iter().find(|memory| memory.ordinal != own) {
            Some(other) => {
                Err(Error::Device(format!("an array is on cuda:{}, but the stream is on cuda:{own}", other.ordinal)))
            }
            None => Ok(()),
        }
    }

    /// Queues a kernel on `blocks` x `parts` blocks.
    ///
    /// # Safety
    /// `args` must be that kernel's struct, and describe memory of this GPU.
    pub(super) unsafe fn launch<A>(
        &self,
        kernel: &str,
        blocks: usize,
        parts: u32,
        threads: u32,
        args: &A,
    ) -> Result<()> {
        let Ok(blocks) = i32::try_from(blocks) else {
            return Err(Error::Shape(format!("the batch needs {blocks} blocks, which is more than a GPU can launch")));
        };
        let (function, parameters) = (self.gpu().kernel(kernel), &mut [std::ptr::from_ref(args).cast_mut().cast()]);
        // SAFETY: the caller vouches for the arguments, which the driver copies before it returns.
        self.gpu().call(format_args!("launching {kernel}"), || unsafe {
            result::launch_kernel(function, (blocks as u32, parts, 1), (threads, 1, 1), 0, self.raw(), parameters)
        })
    }
}
