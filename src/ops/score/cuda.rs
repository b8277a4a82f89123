//! Response scores and per-token gaps of data on the GPU.

use super::launch::{BLOCK, Launch, Queue};
use super::{changed, first_refused, reference};
use crate::base::batch::{Layout, Span, expect_bytes};
use crate::cuda::args::{Array, Mask, kernel_struct};
use crate::cuda::{Buffer, DeviceBatch, DeviceMemory, Stream};
use crate::{Batch, DType, Error, OnInvalid, Result, Scores, Status, View};

kernel_struct! {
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
        group: u32,
        team: u32,
        limit: u32,
        queue_bytes: u32,
        from_queue: u32,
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
        let responses = batch.responses();
        let gap_size = batch.gap_dtype().size();
        let results = [
            ("disagreement", outputs.disagreement, 8),
            ("agreement", outputs.agreement, 8),
            ("tokens", outputs.tokens, 4),
            ("status", outputs.status, 1),
        ];
        results.iter().try_for_each(|&(name, memory, size)| expect_bytes(name, memory.len, responses * size))?;
        outputs.gaps.map_or(Ok(()), |gaps| batch.check_gap_bytes(gaps.len))?;
        for (name, memory, size) in results.into_iter().chain(outputs.gaps.map(|gaps| ("gaps", gaps, gap_size))) {
            self.check_output(name, memory, size)?;
        }
        let launch = launch.map_or_else(|| Ok(Launch::choose(self.gpu(), batch)), Launch::check)?;
        if responses == 0 {
            return Ok(());
        }

        let queue = launch.queue(self.gpu(), batch);
        let scratch = self.alloc(queue.as_ref().map_or(0, |queue| queue.bytes))?;
        let mut args = ScoreArgs {
            student: batch.student.into(),
            teacher: batch.teacher.into(),
            index: batch.layout.index().map(Into::into).unwrap_or_default(),
            mask: batch.mask.map(Into::into).unwrap_or_default(),
            rows: batch.student.rows,
            columns: batch.student.columns,
            responses,
            disagreement: outputs.disagreement.address,
            agreement: outputs.agreement.address,
            tokens: outputs.tokens.address,
            status: outputs.status.address,
            gaps: outputs.gaps.map_or(0, |gaps| gaps.address),
            queue: scratch.memory().address,
            layout: match batch.layout {
                Layout::Rows => 0,
                Layout::Lengths(_) => 1,
                Layout::Offsets(_) => 2,
                Layout::Spans(_) => 3,
            },
            gap_size: gap_size as u32,
            group: launch.group,
            team: launch.team.unwrap_or(0),
            limit: launch.limit_in_steps(),
            queue_bytes: scratch.memory().len as u32,
            from_queue: 0,
        };
        let inputs = batch.arrays().chain(batch.layout.index()).map(|view| view.memory);
        let memories: Vec<_> = inputs.chain(results.map(|(_, memory, _)| memory)).chain(outputs.gaps).collect();
        // SAFETY: views are checked against their memory, the outputs were checked above, the scratch memory is
        // this stream's own, and the kernel checks every length, offset and span before it follows one.
        let run = |blocks, args: &ScoreArgs| unsafe { self.launch(kernel_for(batch), blocks, BLOCK, args, &memories) };
        let groups = responses.div_ceil(launch.group as usize);
        let Some(queue) = queue else { return run(groups, &args) };
        self.enqueue_zeros(scratch.memory().slice(0..Queue::LENGTH_BYTES))?;
        run(groups, &args)?;
        args.from_queue = 1;
        run(queue.blocks, &args)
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

/// The typed kernels need every array aligned to its elements.
fn kernel_for(batch: &DeviceBatch) -> &'static str {
    let aligned = batch.arrays().all(|view| view.memory.address.is_multiple_of(view.dtype.size() as u64));
    match (batch.student.dtype, batch.teacher.dtype) {
        (DType::F32, DType::F32) if aligned => "score_f32",
        (DType::BF16, DType::BF16) if aligned => "score_bf16",
        (DType::F16, DType::F16) if aligned => "score_f16",
        (DType::F32, DType::BF16) if aligned => "score_f32_bf16",
        (DType::BF16, DType::F32) if aligned => "score_bf16_f32",
        _ => "score_any",
    }
}
