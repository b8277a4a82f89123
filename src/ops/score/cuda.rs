//! Response scores and per-token gaps of data on the GPU.

use super::launch::{BLOCK_THREADS, BLOCK_WARPS, Kernel, Launch, Queue, kernel_types, resident_threads};
use super::{changed, first_refused, reference};
use crate::base::batch::{Layout, Span, expect_bytes};
use crate::cuda::args::{Array, Mask, kernel_struct};
use crate::cuda::{Buffer, DeviceBatch, DeviceMemory, Stream};
use crate::{Batch, Error, OnInvalid, Result, Scores, Status, View};

kernel_struct! {
    #[derive(Default)]
    struct ScoreArgs {
        student: Array,
        teacher: Array,
        index: Array,
        mask: Mask,
        rows: usize,
        columns: usize,
        responses: usize,
        disagreement: u64,
        agreement: u64,
        tokens: u64,
        status: u64,
        gaps: u64,
        queue: u64,
        layout: u32,
        gap_size: u32,
        team_log2: u32,
        resident_teams: u32,
        warp_responses: u32,
        limit_tokens: u32,
        queue_room: u32,
    }
}

kernel_struct! {
    /// Only the kernels read and write it. The host needs its size.
    struct QueuedResponse {
        index: usize,
        first_slice: u32,
        end_slice: u32,
        slices_done: u32,
        totals: [u64; 4],
    }
}

/// Where on the GPU the results go: one entry a response, as in [`Scores`], each aligned to its type.
#[derive(Clone, Copy, Debug)]
pub struct Outputs<'a> {
    /// `f64`.
    pub disagreement: DeviceMemory<'a>,
    /// `f64`.
    pub agreement: DeviceMemory<'a>,
    /// `u32`.
    pub tokens: DeviceMemory<'a>,
    /// `u8`, the discriminants of [`Status`].
    pub status: DeviceMemory<'a>,
    /// If wanted, one [`gap_dtype`](Batch::gap_dtype) value for each element of the batch's shape.
    pub gaps: Option<DeviceMemory<'a>>,
}

impl<'a> Outputs<'a> {
    /// Bytes of results for one response.
    pub const RESPONSE_BYTES: usize = 21;

    /// The four results, one after the other in `memory`, which has [`RESPONSE_BYTES`](Self::RESPONSE_BYTES) a response.
    pub fn within(memory: DeviceMemory<'a>, gaps: Option<DeviceMemory<'a>>) -> Self {
        let responses = memory.len / Self::RESPONSE_BYTES;
        let part = |from: usize, to: usize| memory.slice(from * responses..to * responses);
        Self { disagreement: part(0, 8), agreement: part(8, 16), tokens: part(16, 20), status: part(20, 21), gaps }
    }

    /// Each result's name, its memory, and its bytes for one response.
    fn results(&self) -> [(&'static str, DeviceMemory<'a>, usize); 4] {
        [
            ("disagreement", self.disagreement, 8),
            ("agreement", self.agreement, 8),
            ("tokens", self.tokens, 4),
            ("status", self.status, 1),
        ]
    }
}

impl Stream {
    /// [`response_scores`](crate::response_scores) of a batch on this stream's GPU. Waits for the results.
    pub fn response_scores(&self, batch: &DeviceBatch, on_invalid: OnInvalid) -> Result<Scores> {
        self.score_and_wait(batch, None, on_invalid)
    }

    /// [`token_gaps`](crate::token_gaps) of a batch on this stream's GPU. The gaps stay there.
    pub fn token_gaps(&self, batch: &DeviceBatch, on_invalid: OnInvalid) -> Result<(Buffer, Scores)> {
        let gaps = self.alloc(batch.shape().0 * batch.shape().1 * batch.gap_dtype().size())?;
        let scores = self.score_and_wait(batch, Some(gaps.memory()), on_invalid)?;
        Ok((gaps, scores))
    }

    fn score_and_wait(&self, batch: &DeviceBatch, gaps: Option<DeviceMemory>, on_invalid: OnInvalid) -> Result<Scores> {
        let results = self.alloc(batch.responses() * Outputs::RESPONSE_BYTES)?;
        let outputs = Outputs::within(results.memory(), gaps);
        self.enqueue_scores(batch, &outputs, None)?;
        let scores = self.download_scores(&outputs)?;
        self.explain(batch, &scores.status, on_invalid)?;
        Ok(scores)
    }

    /// Queues the scoring and returns without waiting. Every fault in the data shows only as a
    /// status, [`Status::BadMask`] and [`Status::BadLayout`] included; with the second, a packed
    /// batch's gaps are unspecified. `launch` overrides the tuned shape.
    pub fn enqueue_scores(&self, batch: &DeviceBatch, outputs: &Outputs, launch: Option<Launch>) -> Result<()> {
        let mut args = self.score_args(batch, outputs)?;
        let launch = launch.map_or_else(|| Ok(Launch::choose(self.gpu(), batch)), Launch::check)?;
        if batch.responses() == 0 {
            return Ok(());
        }
        let kernel = launch.kernel(self.gpu(), batch);
        match kernel {
            Kernel::Teams { team_threads } => {
                args.team_log2 = team_threads.ilog2();
                args.resident_teams = resident_threads(self.gpu()) as u32 / team_threads;
            }
            Kernel::Scan { warp_responses } => args.warp_responses = warp_responses,
        }
        let blocks = batch.responses().div_ceil(kernel.block_responses() as usize);
        let Some(queue) = launch.queue(self.gpu(), batch, kernel) else {
            return self.launch_scoring(kernel.name(), blocks, &args, batch, outputs);
        };

        let scratch = self.alloc(Queue::COUNTS_BYTES + queue.room_responses * size_of::<QueuedResponse>())?;
        self.enqueue_zeros(scratch.memory().slice(0..Queue::COUNTS_BYTES))?;
        args.queue = scratch.memory().address;
        args.queue_room = queue.room_responses as u32;
        args.limit_tokens = kernel.share_of(launch.limit);
        self.launch_scoring(kernel.name(), blocks, &args, batch, outputs)?;
        self.launch_scoring("queued", queue.blocks, &args, batch, outputs)
    }

    /// The benchmarks' yardstick: the same results by the plain algorithm, with a warp for each response.
    pub(crate) fn enqueue_plain_scores(&self, batch: &DeviceBatch, outputs: &Outputs) -> Result<()> {
        let args = self.score_args(batch, outputs)?;
        self.launch_scoring("plain", batch.responses().div_ceil(BLOCK_WARPS as usize), &args, batch, outputs)
    }

    /// Checks the outputs, and gives the arguments that every scoring kernel needs.
    fn score_args(&self, batch: &DeviceBatch, outputs: &Outputs) -> Result<ScoreArgs> {
        let gap_size = batch.gap_dtype().size();
        let results = outputs.results();
        results
            .iter()
            .try_for_each(|&(name, memory, size)| expect_bytes(name, memory.len, batch.responses() * size))?;
        outputs.gaps.map_or(Ok(()), |gaps| batch.check_gap_bytes(gaps.len))?;
        for (name, memory, size) in results.into_iter().chain(outputs.gaps.map(|gaps| ("gaps", gaps, gap_size))) {
            self.check_output(name, memory, size)?;
        }
        Ok(ScoreArgs {
            student: batch.student.into(),
            teacher: batch.teacher.into(),
            index: batch.layout.index().map(Into::into).unwrap_or_default(),
            mask: batch.mask.map(Into::into).unwrap_or_default(),
            rows: batch.student.rows,
            columns: batch.student.columns,
            responses: batch.responses(),
            disagreement: outputs.disagreement.address,
            agreement: outputs.agreement.address,
            tokens: outputs.tokens.address,
            status: outputs.status.address,
            gaps: outputs.gaps.map_or(0, |gaps| gaps.address),
            layout: match batch.layout {
                Layout::Rows => 0,
                Layout::Lengths(_) => 1,
                Layout::Offsets(_) => 2,
                Layout::Spans(_) => 3,
            },
            gap_size: gap_size as u32,
            ..ScoreArgs::default()
        })
    }

    /// Queues one of the kernels of kernels/score.cuh. `args` come from `score_args` of this batch and these outputs.
    fn launch_scoring(
        &self,
        kernel: &str,
        blocks: usize,
        args: &ScoreArgs,
        batch: &DeviceBatch,
        outputs: &Outputs,
    ) -> Result<()> {
        let name = format!("score_{kernel}_{}", kernel_types(batch));
        let inputs = batch.arrays().chain(batch.layout.index()).map(|view| view.memory);
        let results = outputs.results().map(|(_, memory, _)| memory);
        let memories: Vec<_> = inputs.chain(results).chain(outputs.gaps).collect();
        // SAFETY: views are checked against their memory, `score_args` has checked the outputs, a queue is
        // this stream's own, and the kernel checks every length, offset and span before it follows one.
        unsafe { self.launch(&name, blocks, BLOCK_THREADS, args, &memories) }
    }

    /// Waits for [`enqueue_scores`](Self::enqueue_scores), and copies its results to the host.
    pub fn download_scores(&self, outputs: &Outputs) -> Result<Scores> {
        Ok(Scores {
            disagreement: self.download(outputs.disagreement)?,
            agreement: self.download(outputs.agreement)?,
            tokens: self.download(outputs.tokens)?,
            status: statuses(&self.download(outputs.status)?)?.to_vec(),
        })
    }

    /// Waits for [`enqueue_scores`](Self::enqueue_scores), and fails as [`response_scores`](Self::response_scores) would.
    pub fn check_scores(&self, batch: &DeviceBatch, outputs: &Outputs, on_invalid: OnInvalid) -> Result<()> {
        expect_bytes("status", outputs.status.len, batch.responses())?;
        self.explain(batch, statuses(&self.download(outputs.status)?)?, on_invalid)
    }

    /// Fetches the first refused response, so that the host's checks can say what is wrong with it.
    fn explain(&self, batch: &DeviceBatch, statuses: &[Status], on_invalid: OnInvalid) -> Result<()> {
        let Some(refused) = first_refused(statuses, on_invalid) else { return Ok(()) };
        // The host checks the whole layout before any value.
        let response = statuses.iter().position(|&status| status == Status::BadLayout).unwrap_or(refused);
        let index: Vec<u8> = batch.layout.index().map_or(Ok(Vec::new()), |index| self.download(index.memory))?;
        let span = batch.layout.map(|view| Ok(view.over(&index[..])))?.locate(response, batch.shape())?;
        let bytes = batch.arrays().map(|view| self.download_span(&view, span)).collect::<Result<Vec<_>>>()?;
        let views: Vec<_> = batch.arrays().zip(&bytes).map(|(view, bytes)| View::row(&bytes[..], view.dtype)).collect();
        let alone = Batch { student: views[0], teacher: views[1], mask: views.get(2).copied(), layout: Layout::Rows };
        Err(reference::fault(&alone, Span { row: 0, start: 0, len: span.len }, response).unwrap_or_else(changed))
    }
}

pub(super) fn statuses(codes: &[u8]) -> Result<&[Status]> {
    bytemuck::checked::try_cast_slice(codes)
        .map_err(|_| Error::Device("the GPU returned a status that is not one".into()))
}
