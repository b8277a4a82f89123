//! What benchmarks need of a GPU: a clock, and the two yardsticks.

use std::time::Duration;

use cudarc::driver::{result, sys};

use super::args::kernel_struct;
use super::staging::Slot;
use super::{DeviceMemory, Stream};
use crate::{Error, Result};

/// Chunks of 16 bytes that one block of the read kernel takes.
const READ_CHUNKS: usize = 1024;

kernel_struct! {
    struct ReadArgs {
        arrays: [u64; 3],
        ends: [usize; 3],
        sink: u64,
    }
}

impl Stream {
    /// The GPU's time between the start and the end of what `work` queues, measured with events. Waits.
    pub fn time(&self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let start = self.mark(sys::CUevent_flags::CU_EVENT_DEFAULT)?;
        work()?;
        let end = self.mark(sys::CUevent_flags::CU_EVENT_DEFAULT)?;
        // SAFETY: both events are recorded.
        let milliseconds = self.gpu().call("timing", || unsafe {
            result::event::synchronize(end.raw()).and_then(|()| result::event::elapsed(start.raw(), end.raw()))
        })?;
        Ok(Duration::from_secs_f32(milliseconds / 1e3))
    }

    /// Queues one kernel that only reads up to three 16-byte-aligned arrays. It may overwrite the four bytes of `sink`.
    pub fn enqueue_read(&self, arrays: &[DeviceMemory], sink: DeviceMemory) -> Result<()> {
        if arrays.len() > 3 || arrays.iter().any(|array| array.address % 16 != 0) || sink.len != 4 {
            return Err(Error::Argument(
                "a plain read takes up to three aligned arrays, and a sink of four bytes".into(),
            ));
        }
        self.check_output("the sink", sink, 4)?;
        let mut args = ReadArgs { arrays: [0; 3], ends: [0; 3], sink: sink.address };
        for (index, array) in arrays.iter().enumerate() {
            args.arrays[index] = array.address;
            args.ends[index..].iter_mut().for_each(|end| *end += array.len / 16);
        }
        let (blocks, memories) = (args.ends[2].div_ceil(READ_CHUNKS).max(1), [arrays, &[sink]].concat());
        // SAFETY: the arrays are aligned, and the kernel stops at their last whole chunks.
        unsafe { self.launch("read_plain", blocks, 256, &args, &memories) }
    }

    /// The time of one copy of `len` bytes of pinned host memory to the GPU: the link at its best.
    pub fn time_pinned_copy(&self, len: usize) -> Result<Duration> {
        let mut slot = Slot::take(self.gpu(), len)?;
        slot.host()?.fill(0x5a);
        let stream = slot.stream.clone();
        (0..5).try_fold(Duration::MAX, |best, _| Ok(best.min(stream.time(|| slot.send(len))?)))
    }
}
