//! Log-probs from logits on the GPU.

use super::{planes, reference};
use crate::base::batch::{Span, expect_bytes};
use crate::cuda::args::{Array, Mask, kernel_struct};
use crate::cuda::staging::Slot;
use crate::cuda::{Buffer, DeviceMemory, Gpu, Stream};
use crate::ops::{probe::Op, score::changed};
use crate::{Batch, DType, Error, HostLogits, Logits, OnInvalid, Result, Scores, Side, View};

/// `ROW_BLOCK` of kernels/rows.cuh.
pub(crate) const ROW_BLOCK: u32 = 256;

kernel_struct! {
    #[derive(Clone, Copy)]
    pub(crate) struct LogitsArgs {
        logits: u64,
        response_pitch: usize,
        token_pitch: usize,
        ids: Array,
        mask: Mask,
        tokens: usize,
        output: u64,
        inverse_temperature: f64,
        scale: f32,
        vocab: u32,
        planes: u32,
    }
}

impl LogitsArgs {
    /// `output` is whole planes.
    pub fn new(logits: &Logits<DeviceMemory>, output: DeviceMemory) -> Result<Self> {
        if !logits.memory.address.is_multiple_of(logits.dtype.size() as u64) {
            return Err(Error::Shape(format!("logits on a GPU must be aligned to {} bytes", logits.dtype.size())));
        }
        Ok(Self {
            logits: logits.memory.address,
            response_pitch: logits.pitches[0],
            token_pitch: logits.pitches[1],
            ids: logits.ids.map(Into::into).unwrap_or_default(),
            mask: logits.mask.map(Into::into).unwrap_or_default(),
            tokens: logits.shape.1,
            output: output.address,
            inverse_temperature: logits.temperature.recip(),
            scale: logits.scale(),
            vocab: logits.vocab as u32,
            planes: (output.len / 4 / logits.positions().max(1)) as u32,
        })
    }
}

impl<'a> Logits<DeviceMemory<'a>> {
    /// Those of the logits, the ids and the mask.
    pub(crate) fn memories(&self) -> impl Iterator<Item = DeviceMemory<'a>> + use<'a> {
        self.ids.into_iter().chain(self.mask).map(|view| view.memory).chain([self.memory])
    }
}

impl Stream {
    /// [`token_logprobs`](crate::token_logprobs) of logits on this stream's GPU. The f32 result stays there. Waits.
    pub fn token_logprobs(&self, logits: &Logits<DeviceMemory>, on_invalid: OnInvalid) -> Result<Buffer> {
        let output = self.alloc(logits.positions() * 4)?;
        self.enqueue_logprobs(logits, output.memory())?;
        self.check_logprobs(logits, output.memory(), on_invalid)?;
        Ok(output)
    }

    /// [`logit_scores`](crate::logit_scores) of logits on this stream's GPU, which share their ids and mask.
    pub fn logit_scores(
        &self,
        student: &Logits<DeviceMemory>,
        teacher: &Logits<DeviceMemory>,
        on_invalid: OnInvalid,
    ) -> Result<Scores> {
        student.check_same_tokens(teacher, |a, b| a.address == b.address)?;
        let student_logp = self.token_logprobs(student, on_invalid).map_err(|error| error.of_side(Side::Student))?;
        let teacher_logp = self.token_logprobs(teacher, on_invalid).map_err(|error| error.of_side(Side::Teacher))?;
        let (responses, tokens) = student.shape();
        let view = |memory| View::strided(memory, DType::F32, responses, tokens, tokens);
        let batch = Batch::padded(view(student_logp.memory())?, view(teacher_logp.memory())?)?;
        self.response_scores(&Batch { mask: student.mask, ..batch }, on_invalid)
    }

    /// Queues the work and returns without waiting. `output` has one f32 a position; a position
    /// with any fault, a bad mask value included, gets NaN.
    pub fn enqueue_logprobs(&self, logits: &Logits<DeviceMemory>, output: DeviceMemory) -> Result<()> {
        expect_bytes("log-probs", output.len, logits.positions() * 4)?;
        self.enqueue_logprob_planes(logits, output)
    }

    /// The caller has checked that `output` is the plane of log-probs, or all three planes.
    pub(crate) fn enqueue_logprob_planes(&self, logits: &Logits<DeviceMemory>, output: DeviceMemory) -> Result<()> {
        logits.expect_ids()?;
        self.gpu().trust(Op::Logprobs)?;
        self.check_output("log-probs", output, 4)?;
        let args = LogitsArgs::new(logits, output)?;
        if logits.positions() == 0 {
            return Ok(());
        }
        let kernel = match logits.dtype {
            DType::BF16 => "logits_bf16",
            DType::F16 => "logits_f16",
            _ => "logits_f32",
        };
        let memories: Vec<_> = logits.memories().chain([output]).collect();
        // SAFETY: the logits are checked against their memory, the output was checked above, and the kernel checks each id.
        unsafe { self.launch(kernel, logits.positions(), ROW_BLOCK, &args, &memories) }
    }

    /// Waits for [`enqueue_logprobs`](Self::enqueue_logprobs), and fails as [`token_logprobs`](Self::token_logprobs) would.
    pub fn check_logprobs(
        &self,
        logits: &Logits<DeviceMemory>,
        output: DeviceMemory,
        on_invalid: OnInvalid,
    ) -> Result<()> {
        expect_bytes("log-probs", output.len, logits.positions() * 4)?;
        let logprobs = self.download::<f32>(output)?;
        let mut failed = (0..logprobs.len()).filter(|&position| logprobs[position].is_nan()).peekable();
        if failed.peek().is_none() {
            return Ok(());
        }
        let mask: Vec<u8> = logits.mask.map_or(Ok(Vec::new()), |mask| self.download(mask.memory))?;
        for position in failed {
            let (response, token, bytes) = logits.locate(position);
            let value = logits.mask.map_or(1.0, |view| view.over(&mask[..]).number(response, token));
            if value != 1.0 {
                return Err(Error::Mask { response, token, value });
            }
            if on_invalid == OnInvalid::Raise {
                let row: Vec<u8> = self.download(logits.memory.slice(bytes))?;
                let span = Span { row: response, start: token, len: 1 };
                let id = logits.ids.map(|ids| self.download_span(&ids, span)).transpose()?;
                let ids = id.as_deref().zip(logits.ids).map(|(id, ids)| View::row(id, ids.dtype));
                let alone = Logits::without_ids(&row[..], logits.dtype, logits.vocab, [0, 0], (1, 1))?;
                return Err(match reference::softmax(&Logits { ids, ..alone }, 0) {
                    Err(Error::Logits { cause, .. }) => Error::Logits { response, token, cause },
                    _ => changed(),
                });
            }
        }
        Ok(())
    }
}

impl Gpu {
    pub(crate) fn logprobs_host(&'static self, logits: &HostLogits, output: &mut [f32]) -> Result<()> {
        self.stream_rows(&[*logits], output, |stream, staged, planes| stream.enqueue_logprob_planes(&staged[0], planes))
    }

    /// Streams the active rows of one model, or of two that share their ids and mask, through one pinned slot, and
    /// gathers the planes that `enqueue` gives for them. The link, not the kernel, sets the pace.
    pub(crate) fn stream_rows(
        &'static self,
        models: &[HostLogits],
        output: &mut [f32],
        enqueue: impl Fn(&Stream, &[Logits<DeviceMemory>], DeviceMemory) -> Result<()>,
    ) -> Result<()> {
        let (first, positions) = (&models[0], models[0].positions());
        let planes = output.len() / positions.max(1);
        let mut active = Vec::new();
        for position in 0..positions {
            let row = reference::row(first, position);
            if let Ok(Some((_, id))) = row {
                active.push((position, id.unwrap_or(0) as u32));
            }
            for plane in 0..planes {
                output[plane * positions + position] = if row.is_ok() { planes::masked(plane) } else { f32::NAN };
            }
        }
        // The slot holds each position's rows side by side, then the ids, then the results.
        let row_starts = [0, first.row_bytes().next_multiple_of(16)];
        let pitch: usize = models.iter().map(|model| model.row_bytes().next_multiple_of(16)).sum();
        let position_bytes = pitch + 4 + 4 * planes;
        let mut slot = Slot::take(self, position_bytes)?;
        for rows in active.chunks(slot.len() / position_bytes) {
            let [ids, results, end] = [pitch, pitch + 4, position_bytes].map(|bytes| rows.len() * bytes);
            let host = slot.host()?;
            for (index, &(position, id)) in rows.iter().enumerate() {
                for (model, start) in models.iter().zip(row_starts) {
                    let row = &model.memory[model.locate(position).2];
                    host[index * pitch + start..][..row.len()].copy_from_slice(row);
                }
                host[ids + index * 4..][..4].copy_from_slice(&id.to_ne_bytes());
            }
            slot.send(results)?;
            let memory = slot.device.memory();
            let stage = |(model, start): (&HostLogits, usize)| {
                let (strides, shape) = ([0, pitch / model.dtype.size()], (1, rows.len()));
                let staged = Logits::without_ids(memory.slice(start..ids), model.dtype, model.vocab, strides, shape)?;
                let ids = model.ids.map(|_| View::row(memory.slice(ids..results), DType::U32));
                Ok(Logits { ids, temperature: model.temperature, ..staged })
            };
            let staged: Vec<_> = models.iter().zip(row_starts).map(stage).collect::<Result<_>>()?;
            enqueue(&slot.stream, &staged, memory.slice(results..end))?;
            slot.fetch(results..end)?;
            for (index, bytes) in slot.host()?[results..end].chunks_exact(4).enumerate() {
                let (plane, (position, _)) = (index / rows.len(), rows[index % rows.len()]);
                output[plane * positions + position] = bytemuck::pod_read_unaligned(bytes);
            }
        }
        slot.put_back();
        Ok(())
    }
}
