//! The scorer over candle tensors, which are read where they lie.
//!
//! Tensors on the CPU go to `options.device`. With the `candle-cuda` feature, tensors on a GPU are
//! scored there, on their device's stream. Results are on the inputs' device and carry no gradient.
//! A tensor is copied only if the elements of its last axis are not adjacent.
//!
//! ```
//! use candle_core::{Device, Tensor};
//! use frontier_opd::Options;
//! use frontier_opd::candle::{Tensors, response_scores};
//!
//! let student = Tensor::new(&[[-0.5f32, -2.0], [-1.0, 0.0]], &Device::Cpu)?;
//! let teacher = Tensor::new(&[[-1.0f32, -1.0], [-3.0, 0.0]], &Device::Cpu)?;
//! let mask = Tensor::new(&[[1u8, 1], [1, 0]], &Device::Cpu)?;
//! let scores = response_scores(&Tensors::new(&student, &teacher, Some(&mask)), &Options::default())?;
//! assert_eq!(scores.disagreement.to_vec1::<f64>()?, [-0.25, 2.0]);
//! # Ok::<(), frontier_opd::Error>(())
//! ```

use candle_core::{CpuStorage, DType as Kind, Storage, StorageRef, Tensor};

use crate::{Batch, DType, Error, Gaps, Memory, Options, Result, Scores, View};

#[cfg(feature = "candle-cuda")]
mod cuda;
mod logits;

pub use logits::{TensorDivergences, token_divergences, token_logprobs};

/// A batch as tensors: `[responses, tokens]`, or `[tokens]` for one response or packed values.
#[derive(Clone, Copy, Debug)]
pub struct Tensors<'a> {
    /// The student's log-probs.
    pub student: &'a Tensor,
    /// The teacher's.
    pub teacher: &'a Tensor,
    /// 1 for an active token and 0 for a masked one.
    pub mask: Option<&'a Tensor>,
    /// Where the responses are.
    pub responses: Responses<'a>,
}

/// Where the responses of [`Tensors`] are.
#[derive(Clone, Copy, Debug)]
pub enum Responses<'a> {
    /// One a row.
    Rows,
    /// See [`Batch::with_lengths`].
    Lengths(&'a Tensor),
    /// See [`Batch::packed`].
    Offsets(&'a Tensor),
    /// See [`Batch::with_spans`].
    Spans(&'a Tensor),
}

/// [`Scores`] as tensors, with one entry a response.
#[derive(Clone, Debug)]
pub struct TensorScores {
    /// f64.
    pub disagreement: Tensor,
    /// f64.
    pub agreement: Tensor,
    /// u32.
    pub tokens: Tensor,
    /// u8: each is a [`Status`](crate::Status) `as u8`.
    pub status: Tensor,
}

/// [`response_scores`](crate::response_scores) of tensors.
pub fn response_scores(tensors: &Tensors, options: &Options) -> Result<TensorScores> {
    let held = tensors.hold()?;
    let inputs = lock(&held)?;
    #[cfg(feature = "candle-cuda")]
    if tensors.student.device().is_cuda() {
        return cuda::score(tensors, &inputs, None, options);
    }
    on_cpu(crate::response_scores(&tensors.batch(&inputs, Input::host)?, options)?)
}

/// [`token_gaps`](crate::token_gaps) of tensors. The gaps have the student's shape.
pub fn token_gaps(tensors: &Tensors, options: &Options) -> Result<(Tensor, TensorScores)> {
    let (held, shape, device) = (tensors.hold()?, tensors.student.shape(), tensors.student.device());
    let inputs = lock(&held)?;
    #[cfg(feature = "candle-cuda")]
    if device.is_cuda() {
        let wide = [tensors.student, tensors.teacher].iter().any(|side| side.dtype() == Kind::F64);
        let gaps = Tensor::zeros(shape, if wide { Kind::F64 } else { Kind::F32 }, device)?;
        return cuda::score(tensors, &inputs, Some(&gaps), options).map(|scores| (gaps, scores));
    }
    let (gaps, scores) = crate::token_gaps(&tensors.batch(&inputs, Input::host)?, options)?;
    let gaps = match gaps {
        Gaps::F32(values) => Tensor::from_vec(values, shape, device),
        Gaps::F64(values) => Tensor::from_vec(values, shape, device),
    };
    Ok((gaps?, on_cpu(scores)?))
}

fn on_cpu(scores: Scores) -> Result<TensorScores> {
    let (len, cpu) = (scores.len(), &candle_core::Device::Cpu);
    Ok(TensorScores {
        disagreement: Tensor::from_vec(scores.disagreement, len, cpu)?,
        agreement: Tensor::from_vec(scores.agreement, len, cpu)?,
        tokens: Tensor::from_vec(scores.tokens, len, cpu)?,
        status: Tensor::from_slice::<_, u8>(bytemuck::cast_slice(&scores.status), len, cpu)?,
    })
}

impl<'a> Tensors<'a> {
    /// One response a row.
    pub fn new(student: &'a Tensor, teacher: &'a Tensor, mask: Option<&'a Tensor>) -> Self {
        Self { student, teacher, mask, responses: Responses::Rows }
    }

    /// Student, teacher, the mask if there is one, and last the index if there is one.
    fn hold(&self) -> Result<Vec<Tensor>> {
        let index = match self.responses {
            Responses::Rows => None,
            Responses::Lengths(index) | Responses::Offsets(index) | Responses::Spans(index) => Some(index),
        };
        hold([self.student, self.teacher].into_iter().chain(self.mask).chain(index))
    }

    fn batch<'i, 't, M: Memory>(
        &self,
        inputs: &'i [Input<'t>],
        memory: fn(&'i Input<'t>) -> Result<M>,
    ) -> Result<Batch<M>> {
        let view = |at: usize| inputs[at].view(memory(&inputs[at])?);
        let (student, teacher, last) = (view(0)?, view(1)?, inputs.len() - 1);
        let batch = match self.responses {
            Responses::Rows => Batch::padded(student, teacher),
            Responses::Lengths(_) => Batch::padded(student, teacher)?.with_lengths(view(last)?),
            Responses::Offsets(_) => Batch::packed(student, teacher, view(last)?),
            Responses::Spans(_) => Batch::padded(student, teacher)?.with_spans(view(last)?),
        };
        if self.mask.is_some() { batch?.with_mask(view(2)?) } else { batch }
    }
}

/// The tensors, which must share a device, each with adjacent elements along its last axis.
fn hold<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> Result<Vec<Tensor>> {
    let mut held: Vec<Tensor> = Vec::new();
    for tensor in tensors {
        if let Some(first) = held.first().filter(|first| !first.device().same_device(tensor.device())) {
            let places = (first.device().location(), tensor.device().location());
            return Err(Error::Device(format!(
                "the tensors are on different devices: {:?} and {:?}",
                places.0, places.1
            )));
        }
        let adjacent = tensor.stride().last() == Some(&1);
        held.push(if adjacent { tensor.clone() } else { tensor.detach().contiguous()? });
    }
    Ok(held)
}

fn lock(held: &[Tensor]) -> Result<Vec<Input<'_>>> {
    held.iter().map(Input::new).collect()
}

/// A tensor whose storage is locked for reading.
struct Input<'t> {
    tensor: &'t Tensor,
    storage: StorageRef<'t>,
    dtype: DType,
}

impl<'t> Input<'t> {
    fn new(tensor: &'t Tensor) -> Result<Self> {
        let dtype = match tensor.dtype() {
            Kind::U8 => DType::U8,
            Kind::U32 => DType::U32,
            Kind::I16 => DType::I16,
            Kind::I32 => DType::I32,
            Kind::I64 => DType::I64,
            Kind::BF16 => DType::BF16,
            Kind::F16 => DType::F16,
            Kind::F32 => DType::F32,
            Kind::F64 => DType::F64,
            other => return Err(Error::Argument(format!("{other:?} tensors are not supported"))),
        };
        Ok(Self { tensor, storage: tensor.storage_and_layout().0, dtype })
    }

    /// The tensor's bytes among the `len` of its storage.
    fn range(&self, len: usize) -> std::ops::Range<usize> {
        len.min(self.tensor.layout().start_offset() * self.dtype.size())..len
    }

    fn host(&self) -> Result<&[u8]> {
        use bytemuck::cast_slice as bytes;
        let all: &[u8] = match &*self.storage {
            Storage::Cpu(CpuStorage::U8(values)) => values,
            Storage::Cpu(CpuStorage::U32(values)) => bytes(values),
            Storage::Cpu(CpuStorage::I16(values)) => bytes(values),
            Storage::Cpu(CpuStorage::I32(values)) => bytes(values),
            Storage::Cpu(CpuStorage::I64(values)) => bytes(values),
            Storage::Cpu(CpuStorage::BF16(values)) => bytes(values),
            Storage::Cpu(CpuStorage::F16(values)) => bytes(values),
            Storage::Cpu(CpuStorage::F32(values)) => bytes(values),
            Storage::Cpu(CpuStorage::F64(values)) => bytes(values),
            _ => {
                return Err(Error::Device(
                    "move the tensors to the CPU or, for CUDA, turn on the candle-cuda feature".into(),
                ));
            }
        };
        Ok(&all[self.range(all.len())])
    }

    fn view<M: Memory>(&self, memory: M) -> Result<View<M>> {
        match *self.tensor.dims() {
            [columns] => View::strided(memory, self.dtype, 1, columns, 0),
            [rows, columns] => View::strided(memory, self.dtype, rows, columns, self.tensor.stride()[0]),
            ref dims => {
                Err(Error::Shape(format!("a tensor of shape {dims:?} is given where one or two axes are needed")))
            }
        }
    }
}
