//! candle's CUDA tensors, scored in place on their device's stream.

use candle_core::cuda::CudaStorageSlice as Slice;
use candle_core::cuda::cudarc::driver::{CudaSlice, DevicePtr};
use candle_core::{DType as Kind, Storage, Tensor};

use super::logits::Model;
use super::{Input, TensorScores, Tensors, lock};
use crate::cuda::{DeviceMemory, Gpu, Outputs, Stream};
use crate::{Divergences, Error, Options, Result};

impl Input<'_> {
    fn device(&self) -> Result<DeviceMemory<'_>> {
        fn whole<T>(slice: &CudaSlice<T>) -> DeviceMemory<'_> {
            // SAFETY: the slice is borrowed, and the callers below wait for the GPU before they return.
            unsafe { DeviceMemory::from_raw(slice.ordinal(), slice.device_ptr(slice.stream()).0, slice.num_bytes()) }
        }
        let unsupported = || Error::Device("a tensor is not in CUDA memory of a supported type".into());
        let Storage::Cuda(storage) = &*self.storage else { return Err(unsupported()) };
        let all = match &storage.slice {
            Slice::U8(slice) => whole(slice),
            Slice::U32(slice) => whole(slice),
            Slice::I16(slice) => whole(slice),
            Slice::I32(slice) => whole(slice),
            Slice::I64(slice) => whole(slice),
            Slice::BF16(slice) => whole(slice),
            Slice::F16(slice) => whole(slice),
            Slice::F32(slice) => whole(slice),
            Slice::F64(slice) => whole(slice),
            _ => return Err(unsupported()),
        };
        Ok(all.slice(self.range(crate::Memory::byte_len(&all))))
    }

    fn stream(&self) -> Result<Stream> {
        let stream = self.tensor.device().as_cuda_device()?.cuda_stream();
        // SAFETY: candle uses the primary context, and the tensor keeps its device's stream alive.
        Ok(unsafe { Gpu::open(stream.context().ordinal())?.borrow_stream(stream.cu_stream() as usize) })
    }
}

pub(super) fn score(
    tensors: &Tensors,
    inputs: &[Input],
    gaps: Option<&Tensor>,
    options: &Options,
) -> Result<TensorScores> {
    let (batch, stream) = (tensors.batch(inputs, Input::device)?, inputs[0].stream()?);
    let new = |kind| Tensor::zeros(batch.responses(), kind, tensors.student.device());
    let results = [new(Kind::F64)?, new(Kind::F64)?, new(Kind::U32)?, new(Kind::U8)?];
    {
        let (results, gaps) = (lock(&results)?, gaps.map(Input::new).transpose()?);
        let outputs = Outputs {
            disagreement: results[0].device()?,
            agreement: results[1].device()?,
            tokens: results[2].device()?,
            status: results[3].device()?,
            gaps: gaps.as_ref().map(Input::device).transpose()?,
        };
        stream.enqueue_scores(&batch, &outputs, None)?;
        stream.check_scores(&batch, &outputs, options.on_invalid)?;
    }
    let [disagreement, agreement, tokens, status] = results;
    Ok(TensorScores { disagreement, agreement, tokens, status })
}

pub(super) fn divergences([student, teacher]: &[Model; 2], options: &Options) -> Result<Divergences> {
    let sides = (student.logits(Input::device)?, teacher.logits(Input::device)?);
    student.rows.stream()?.token_divergences(&sides.0, &sides.1, options.on_invalid)
}

pub(super) fn logprobs(model: &Model, ids: &Tensor, options: &Options) -> Result<Tensor> {
    let (logits, stream) = (model.logits(Input::device)?, model.rows.stream()?);
    let result = Tensor::zeros(ids.shape(), Kind::F32, ids.device())?;
    let output = Input::new(&result)?;
    stream.enqueue_logprobs(&logits, output.device()?)?;
    stream.check_logprobs(&logits, output.device()?, options.on_invalid)?;
    Ok(result.clone())
}
