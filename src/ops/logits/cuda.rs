//! Log-probs from logits on the GPU.

use super::reference;
use crate::base::batch::{Span, expect_bytes};
use crate::cuda::args::{Array, Mask, kernel_struct};
use crate::cuda::staging::Slot;
use crate::cuda::{Buffer, DeviceMemory, Gpu, Stream};
use crate::ops::score::changed;
use crate::{Batch, DType, Error, HostLogits, Logits, OnInvalid, Result, Scores, Side, View};

/// `ROW_BLOCK` of kernels/rows.cuh.
pub(crate) const ROW_BLOCK: u32 = 256;

kernel_struct! {
    struct LogitsArgs {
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
        self.check_output("log-probs", output, 4)?;
        if !logits.memory.address.is_multiple_of(logits.dtype.size() as u64) {
            return Err(Error::Shape(format!("logits on a GPU must be aligned to {} bytes", logits.dtype.size())));
        }
        if logits.positions() == 0 {
            return Ok(());
        }
        let args = LogitsArgs {
            logits: logits.memory.address,
            response_pitch: logits.pitches[0],
            token_pitch: logits.pitches[1],
            ids: logits.ids.into(),
            mask: logits.mask.map(Into::into).unwrap_or_default(),
            tokens: logits.ids.columns,
            output: output.address,
            inverse_temperature: logits.temperature.recip(),
            scale: logits.scale(),
            vocab: logits.vocab as u32,
        };
        let kernel = match logits.dtype {
            DType::BF16 => "logits_bf16",
            DType::F16 => "logits_f16",
            _ => "logits_f32",
        };
        let memories = [logits.memory, logits.ids.memory, logits.mask.map_or(output, |mask| mask.memory), output];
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
                let id = self.download_span(&logits.ids, Span { row: response, start: token, len: 1 })?;
                let alone = Logits::new(View::row(&row[..], logits.dtype), View::row(&id[..], logits.ids.dtype))?;
                return Err(match reference::logprob(&alone, 0) {
                    Err(Error::Logits { cause, .. }) => Error::Logits { response, token, cause },
                    _ => changed(),
                });
            }
        }
        Ok(())
    }
}

impl Gpu {
    /// Streams the active rows through one pinned slot. The link, not the kernel, sets the pace.
    pub(crate) fn logprobs_host(&'static self, logits: &HostLogits, output: &mut [f32]) -> Result<()> {
        let mut active = Vec::new();
        for (position, slot) in output.iter_mut().enumerate() {
            match reference::row(logits, position) {
                Ok(row) => active.extend(row.map(|(row, id)| (slot, row, id as u32))),
                Err(_) => *slot = f32::NAN,
            }
        }
        let pitch = (logits.vocab * logits.dtype.size()).next_multiple_of(16);
        let mut slot = Slot::take(self, pitch + 8)?;
        for rows in active.chunks_mut(slot.len() / (pitch + 8)) {
            let [ids, results, end] = [0, 4, 8].map(|bytes| rows.len() * (pitch + bytes));
            let host = slot.host()?;
            for (index, (_, row, id)) in rows.iter().enumerate() {
                host[index * pitch..][..row.len()].copy_from_slice(row);
                host[ids + index * 4..][..4].copy_from_slice(&id.to_ne_bytes());
            }
            slot.send(results)?;
            let memory = slot.device.memory();
            let id_view = View::row(memory.slice(ids..results), DType::U32);
            let staged =
                Logits::strided(memory, logits.dtype, logits.vocab, [0, pitch / logits.dtype.size()], id_view)?;
            slot.stream.enqueue_logprobs(&staged.with_temperature(logits.temperature)?, memory.slice(results..end))?;
            slot.fetch(results..end)?;
            for ((wanted, ..), bytes) in rows.iter_mut().zip(slot.host()?[results..end].chunks_exact(4)) {
                **wanted = bytemuck::pod_read_unaligned(bytes);
            }
        }
        slot.put_back();
        Ok(())
    }
}
