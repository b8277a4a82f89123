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
        self.wait_until(&other.mark(UNTIMED)?)
    }

    /// An event at the end of the work queued so far.
    pub(super) fn mark(&self, flags: sys::CUevent_flags) -> Result<Event> {
        self.gpu().call("marking a stream", || {
            let event = Event { gpu: self.gpu(), raw: result::event::create(flags)? as usize };
            // SAFETY: the event is new, and the stream is live.
            unsafe { result::event::record(event.raw(), self.raw()) }.map(|()| event)
        })
    }

    /// The event may be another GPU's. The call is made in this one's context, which says whose default stream is meant.
    pub(super) fn wait_until(&self, event: &Event) -> Result<()> {
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: the stream and the event are live.
        let wait = || unsafe { result::stream::wait_event(self.raw(), event.raw(), flags) };
        self.gpu().call("ordering two streams", wait)
    }

    fn is_capturing(&self) -> Result<bool> {
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is live, and the pointer is to a live status.
        let ask = || unsafe { sys::cuStreamIsCapturing(self.raw(), &mut status) }.result();
        self.gpu().call("asking about a stream", ask)?;
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// Runs `queue`, which queues work on this stream that uses these `memories`.
    ///
    /// Memory of another GPU is refused. A [`Buffer`](super::Buffer) of another stream is allocated and freed in
    /// that stream's order, so the work is placed between the two. Whoever launches a captured graph must see to that.
    pub(super) fn using(&self, memories: &[DeviceMemory], queue: impl FnOnce() -> Result<()>) -> Result<()> {
        let own = self.gpu().ordinal();
        if let Some(DeviceMemory { ordinal, .. }) = memories.iter().find(|memory| memory.ordinal != own) {
            return Err(Error::Device(format!("an array is on cuda:{ordinal}, but the stream is on cuda:{own}")));
        }
        let buffers = memories.iter().filter_map(|memory| memory.buffer);
        let mut foreign = buffers.filter(|buffer| buffer.stream().handle() != self.handle());
        if foreign.clone().next().is_none() || self.is_capturing()? {
            return queue();
        }
        foreign.clone().try_for_each(|buffer| self.wait_for(buffer.stream()))?;
        queue()?;
        foreign.try_for_each(|buffer| buffer.keep_for(self))
    }

    /// Refuses an output that is not aligned to its type.
    pub(crate) fn check_output(&self, name: &str, memory: DeviceMemory, size: usize) -> Result<()> {
        if memory.address.is_multiple_of(size as u64) {
            return Ok(());
        }
        Err(Error::Shape(format!("the output for {name} must be aligned to {size} bytes")))
    }

    /// Queues a kernel on `blocks` blocks of `threads`.
    ///
    /// # Safety
    /// `args` must be that kernel's struct, and lead it only to bytes of `memories`.
    pub(crate) unsafe fn launch<A>(
        &self,
        kernel: &str,
        blocks: usize,
        threads: u32,
        args: &A,
        memories: &[DeviceMemory],
    ) -> Result<()> {
        let Ok(blocks) = i32::try_from(blocks) else {
            return Err(Error::Shape(format!("the batch needs {blocks} blocks, which is more than a GPU can launch")));
        };
        let (grid, parameters) = ((blocks as u32, 1, 1), &mut [std::ptr::from_ref(args).cast_mut().cast()]);
        // SAFETY: the caller vouches for the arguments, which the driver copies before it returns.
        let launch = || unsafe {
            result::launch_kernel(self.gpu().kernel(kernel)?, grid, (threads, 1, 1), 0, self.raw(), parameters)
        };
        self.using(memories, || self.gpu().call(format_args!("launching {kernel}"), launch))
    }
}

/// The flags of an event that only orders work.
pub(super) const UNTIMED: sys::CUevent_flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING;

/// A point in a stream's work.
#[derive(Debug)]
pub(super) struct Event {
    gpu: &'static Gpu,
    raw: usize,
}

impl Event {
    pub fn raw(&self) -> sys::CUevent {
        self.raw as sys::CUevent
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and the driver keeps it for the streams that wait for it.
        let _ = self.gpu.call("closing an event", || unsafe { result::event::destroy(self.raw()) });
    }
}
