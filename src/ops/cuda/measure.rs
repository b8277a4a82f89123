//! What benchmarks need of a GPU: a clock, and the two yardsticks.

use std::time::Duration;

use cudarc::driver::{result, sys};

use super::staging::Slot;
use super::{DeviceMemory, Stream, args};
use crate::{Error, Result};

/// Chunks of 16 bytes that one block of the read kernel takes.
const READ_CHUNKS: usize = 1024;

impl Stream {
    /// The GPU's time between the start and the end of what `work` queues, measured with events. Waits.
    pub fn time(&self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        // SAFETY: the event is new and the stream is live.
        let mark = || unsafe {
            let event = result::event::create(sys::CUevent_flags::CU_EVENT_DEFAULT)?;
            result::event::record(event, self.raw()).map(|()| event)
        };
        let start = self.gpu().call("timing", mark)?;
        let queued = work();
        // SAFETY: both events are recorded, and are destroyed once.
        let milliseconds = self.gpu().call("timing", || unsafe {
            let end = mark()?;
            let elapsed = result::event::synchronize(end).and_then(|()| result::event::elapsed(start, end));
            result::event::destroy(start).and(result::event::destroy(end)).and(elapsed)
        });
        queued?;
        Ok(Duration::from_secs_f32(milliseconds? / 1e3))
    }

    /// Queues one kernel that only reads up to three 16-byte-aligned arrays. It may overwrite the four bytes of `sink`.
    pub fn enqueue_read(&self, arrays: &[DeviceMemory], sink: DeviceMemory) -> Result<()> {
        if arrays.len() > 3 || arrays.iter().any(|array| array.address % 16 != 0) || sink.len != 4 {
            return Err(Error::Argument(
                "a plain read takes up to three aligned arrays, and a sink of four bytes".into(),
            ));
        }
        self.check_owns(arrays.iter().copied())?;
        self.check_output("the sink", sink, 4)?;
        let mut args = args::Read { arrays: [0; 3], ends: [0; 3], sink: sink.address };
        for (index, array) in arrays.iter().enumerate() {
            args.arrays[index] = array.address;
            args.ends[index..].iter_mut().for_each(|end| *end += array.len / 16);
        }
        // SAFETY: the arrays are aligned, and the kernel stops at their last whole chunks.
        unsafe { self.launch("read_plain", args.ends[2].div_ceil(READ_CHUNKS).max(1), 1, 256, &args) }
    }

    /// The time of one copy of `len` bytes of pinned host memory to the GPU: the link at its best.
    pub fn time_pinned_copy(&self, len: usize) -> Result<Duration> {
        let mut slot = Slot::take(self.gpu(), len)?;
        slot.host()?.fill(0x5a);
        let stream = slot.stream.clone();
        (0..5).try_fold(Duration::MAX, |best, _| Ok(best.min(stream.time(|| slot.send(len))?)))
    }
}
