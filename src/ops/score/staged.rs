//! Host data on the GPU: streamed through fixed, pinned buffers, so a batch may be larger than the device.
//!
//! One core cannot copy as fast as the link, so several threads each pack runs of responses into
//! two slots in turn. While one slot is being filled, the other is crossing the link or being scored.

use std::sync::OnceLock;

use super::cuda::statuses;
use super::jobs::{self, Job};
use crate::cuda::staging::{SLOT_BYTES, Slot};
use crate::cuda::{Gpu, Outputs};
use crate::{Batch, DType, HostBatch, Options, Result, Scores, View, base::threads};

const JOB_RESPONSES: usize = 1 << 14;
const ALIGNMENT: usize = 256;
/// Input and output bytes of the tokens in one slot. A longer response gets a larger slot for the call.
const JOB_BYTES: usize = SLOT_BYTES - JOB_RESPONSES * (4 + Outputs::RESPONSE_BYTES) - 8 * ALIGNMENT;
const MAX_THREADS: usize = 12;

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
