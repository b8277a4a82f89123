//! Log-probs and divergences from tensors of logits.

use candle_core::Tensor;

#[cfg(feature = "candle-cuda")]
use super::cuda;
use super::{Input, hold, lock};
use crate::{Error, Logits, Memory, Options, Result};

/// [`Divergences`](crate::Divergences) as tensors, which but for `mean_kl` are f32 with one entry a token.
#[derive(Clone, Debug)]
pub struct TensorDivergences {
    /// KL(student || teacher).
    pub reverse_kl: Tensor,
    /// KL(teacher || student).
    pub forward_kl: Tensor,
    /// The entropy of the student's distribution.
    pub student_entropy: Tensor,
    /// That of the teacher's.
    pub teacher_entropy: Tensor,
    /// The student's log-prob of each id, if there are ids.
    pub student_logp: Option<Tensor>,
    /// The teacher's.
    pub teacher_logp: Option<Tensor>,
    /// Each response's mean reverse KL, in f64.
    pub mean_kl: Tensor,
}

/// [`token_logprobs`](crate::token_logprobs) of `[tokens, vocab]` or `[responses, tokens, vocab]`
/// logits. The ids, the mask and the f32 result have that shape without its last axis.
pub fn token_logprobs(
    logits: &Tensor,
    ids: &Tensor,
    mask: Option<&Tensor>,
    temperature: f64,
    options: &Options,
) -> Result<Tensor> {
    let held = hold([logits, ids].into_iter().chain(mask))?;
    let inputs = lock(&held)?;
    let model = Model { rows: &inputs[0], temperature, ids: Some(&inputs[1]), mask: inputs.get(2) };
    #[cfg(feature = "candle-cuda")]
    if logits.device().is_cuda() {
        return cuda::logprobs(&model, ids, options);
    }
    let logprobs = crate::token_logprobs(&model.logits(Input::host)?, options)?;
    Ok(Tensor::from_vec(logprobs, ids.shape(), ids.device())?)
}

/// [`token_divergences`](crate::token_divergences) of logits, ids and a mask that are shaped as for [`token_logprobs`].
/// The temperatures are the student's and the teacher's.
pub fn token_divergences(
    student: &Tensor,
    teacher: &Tensor,
    ids: Option<&Tensor>,
    mask: Option<&Tensor>,
    temperatures: [f64; 2],
    options: &Options,
) -> Result<TensorDivergences> {
    let held = hold([student, teacher].into_iter().chain(ids).chain(mask))?;
    let inputs = lock(&held)?;
    let (ids, mask) = (ids.and(inputs.get(2)), mask.and(inputs.last()));
    let models = [0, 1].map(|side| Model { rows: &inputs[side], temperature: temperatures[side], ids, mask });
    let found = match student.device() {
        #[cfg(feature = "candle-cuda")]
        candle_core::Device::Cuda(_) => cuda::divergences(&models, options),
        _ => crate::token_divergences(&models[0].logits(Input::host)?, &models[1].logits(Input::host)?, options),
    }?;
    let per_token = |values| Tensor::from_vec(values, &student.dims()[..student.rank() - 1], student.device());
    Ok(TensorDivergences {
        reverse_kl: per_token(found.reverse_kl)?,
        forward_kl: per_token(found.forward_kl)?,
        student_entropy: per_token(found.student_entropy)?,
        teacher_entropy: per_token(found.teacher_entropy)?,
        student_logp: found.student_logp.map(per_token).transpose()?,
        teacher_logp: found.teacher_logp.map(per_token).transpose()?,
        mean_kl: Tensor::new(found.mean_kl, student.device())?,
    })
}

/// One model's logits, with the ids and the mask if there are any.
pub(super) struct Model<'i, 't> {
    pub rows: &'i Input<'t>,
    temperature: f64,
    ids: Option<&'i Input<'t>>,
    mask: Option<&'i Input<'t>>,
}

impl<'i, 't> Model<'i, 't> {
    pub fn logits<M: Memory>(&self, memory: fn(&'i Input<'t>) -> Result<M>) -> Result<Logits<M>> {
        let (dims, strides, dtype) = (self.rows.tensor.dims(), self.rows.tensor.stride(), self.rows.dtype);
        let (shape, vocab, strides) = match *dims {
            [tokens, vocab] => ((1, tokens), vocab, [0, strides[0]]),
            [responses, tokens, vocab] => ((responses, tokens), vocab, [strides[0], strides[1]]),
            _ => return Err(Error::Shape(format!("logits of shape {dims:?} must have two or three axes"))),
        };
        let logits = match self.ids {
            None => Logits::without_ids(memory(self.rows)?, dtype, vocab, strides, shape),
            Some(ids) if ids.tensor.dims() == &dims[..dims.len() - 1] => {
                Logits::strided(memory(self.rows)?, dtype, vocab, strides, ids.view(memory(ids)?)?)
            }
            Some(ids) => {
                Err(Error::Shape(format!("logits of shape {dims:?} do not match ids of shape {:?}", ids.tensor.dims())))
            }
        };
        let logits = logits?.with_temperature(self.temperature)?;
        self.mask.map_or(Ok(logits), |mask| logits.with_mask(mask.view(memory(mask)?)?))
    }
}
