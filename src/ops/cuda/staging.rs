//! Host data on the GPU: streamed through fixed, pinned buffers, so a batch may be larger than the device.
//!
//! One core cannot copy as fast as the link, so several threads each pack runs of responses into
//! two slots in turn. While one slot is being filled, the other is crossing the link or being scored.

use std::sync::{OnceLock, PoisonError};

use cudarc::driver::result;

use super::score::statuses;
use super::{Buffer, Gpu, Outputs, Stream};
use crate::ops::score::jobs::{self, Job};
use crate::{Batch, DType, HostBatch, Options, Result, Scores, View, base::threads};

/// Input and output bytes of the tokens in one slot. A longer response gets a larger slot for the call.
const JOB_BYTES: usize = 4 << 20;
const JOB_RESPONSES: usize = 1 << 14;
const ALIGNMENT: usize = 256;
pub(super) const SLOT_BYTES: usize = JOB_BYTES + JOB_RESPONSES * (4 + Outputs::RESPONSE_BYTES) + 8 * ALIGNMENT;
const MAX_THREADS: usize = 12;

/// A pinned host buffer, its twin on the GPU, and the stream that copies between them.
pub(super) struct Slot {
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

/// Where a job lies in its slot, as a packed batch: offsets, student, teacher, mask, scores, gaps.
struct Plan([std::ops::Range<usize>; 6]);

impl Plan {
    fn new(batch: &HostBatch, job: &Job) -> Self {
        let lens = [
            (job.responses.len() + 1) * 4,
            job.tokens * batch.student.dtype.size(),
            job.tokens * batch.teacher.dtype.size(),
            job.tokens * batch.mask.map_or(0, |mask| mask.dtype.size()),
            job.responses.len() * Outputs::RESPONSE_BYTES,
            job.gaps.as_ref().map_or(0, |_| job.tokens * batch.gap_dtype().size()),
        ];
        let mut end = 0usize;
        Self(lens.map(|len| {
            let start = end.next_multiple_of(ALIGNMENT);
            end = start + len;
            start..end
        }))
    }
}

/// A job that the GPU is working on.
struct Flight<'a> {
    slot: Slot,
    plan: Plan,
    job: Job<'a>,
}

impl Gpu {
    pub(crate) fn score_host(
        &'static self,
        batch: &HostBatch,
        tokens: usize,
        options: &Options,
        scores: &mut Scores,
        gaps: Option<&mut [u8]>,
    ) -> Result<()> {
        let job_tokens = JOB_BYTES / (batch.token_bytes() + gaps.as_ref().map_or(0, |_| batch.gap_dtype().size()));
        let threads = threads::count(options.threads, tokens.div_ceil(job_tokens).min(MAX_THREADS));
        let failure = OnceLock::new();
        threads::share(threads, jobs::split(batch, scores, gaps, job_tokens, JOB_RESPONSES), |jobs| {
            if let Err(error) = self.stream_jobs(batch, jobs.take_while(|_| failure.get().is_none())) {
                let _ = failure.set(error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    fn stream_jobs<'a>(&'static self, batch: &HostBatch, jobs: impl Iterator<Item = Job<'a>>) -> Result<()> {
        let mut previous = None;
        for job in jobs {
            let flight = self.start(batch, job)?;
            previous.replace(flight).map_or(Ok(()), |flight| land(batch, flight))?;
        }
        previous.map_or(Ok(()), |flight| land(batch, flight))
    }

    fn start<'a>(&'static self, batch: &HostBatch, job: Job<'a>) -> Result<Flight<'a>> {
        let plan = Plan::new(batch, &job);
        let [offsets, student, teacher, mask, scores, gaps] = plan.0.clone();
        let mut slot = Slot::take(self, gaps.end)?;
        let (host, mut packed) = (slot.host()?, 0);
        host[..4].fill(0);
        for (index, response) in job.responses.clone().enumerate() {
            let span = batch.span(response);
            for (view, place) in batch.arrays().zip([&student, &teacher, &mask]) {
                let bytes = view.bytes(span.row, span.start, span.len);
                host[place.start + packed * view.dtype.size()..][..bytes.len()].copy_from_slice(bytes);
            }
            packed += span.len;
            host[4 * (index + 1)..][..4].copy_from_slice(&(packed as u32).to_ne_bytes());
        }
        slot.send(mask.end)?;

        let memory = slot.device.memory();
        let view = |range, dtype| View::row(memory.slice(range), dtype);
        let mut staged = Batch::packed(
            view(student, batch.student.dtype),
            view(teacher, batch.teacher.dtype),
            view(offsets, DType::U32),
        )?;
        staged.mask = batch.mask.map(|original| view(mask, original.dtype));
        let outputs =
            Outputs::within(memory.slice(scores.clone()), job.gaps.is_some().then(|| memory.slice(gaps.clone())));
        slot.stream.enqueue_scores(&staged, &outputs, None)?;
        slot.fetch(scores)?;
        if !gaps.is_empty() {
            slot.fetch(gaps)?;
        }
        Ok(Flight { slot, plan, job })
    }
}

/// Waits for a job, and moves its results to the caller's memory.
fn land(batch: &HostBatch, Flight { mut slot, plan, job }: Flight) -> Result<()> {
    let [.., scores, gaps] = plan.0;
    let host = &*slot.host()?;
    let part = |from: usize, to: usize| &host[scores.clone()][from * job.responses.len()..to * job.responses.len()];
    bytemuck::cast_slice_mut(job.slots.disagreement).copy_from_slice(part(0, 8));
    bytemuck::cast_slice_mut(job.slots.agreement).copy_from_slice(part(8, 16));
    bytemuck::cast_slice_mut(job.slots.tokens).copy_from_slice(part(16, 20));
    job.slots.status.copy_from_slice(statuses(part(20, 21))?);
    if let Some(mut wanted) = job.gaps {
        let mut packed = &host[gaps];
        for response in job.responses {
            let own = jobs::take_gaps(batch, &mut wanted, batch.span(response).len);
            own.copy_from_slice(&packed[..own.len()]);
            packed = &packed[own.len()..];
        }
    }
    slot.put_back();
    Ok(())
}
