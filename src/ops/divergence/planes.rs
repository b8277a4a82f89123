//! The forward and backward passes over logits, for a library with automatic differentiation to build on.
//!
//! A **plane** is one f32 for each position. The forward pass gives its results as planes, end to end, and they are
//! all that the backward pass needs beside the logits. The backward pass also takes **weights**, laid out like the
//! results: the derivative of the loss by each. It reads those of both KLs, and of the student's log-prob,
//! entropy and log-sum. The log-sum's weight stands for the whole log-sum-exp, `reference / temperature + log_sum`.
//!
//! ```
//! use frontier_opd::planes::{self, Models, Plane};
//! use frontier_opd::{Logits, Options, Side, View};
//!
//! let models = Models::alone(Logits::new(View::vector(&[0.0f32; 4]), View::vector(&[1]))?);
//! let results = planes::forward(&models, &Options::default())?;
//! let (mut weights, mut gradient) = (vec![0.0; results.len()], [0.0f32; 4]);
//! weights[Plane::Logprob.range(Side::Student, 1)].fill(1.0);
//! planes::backward(&models, &results, &weights, &Options::default(), bytemuck::cast_slice_mut(&mut gradient))?;
//! approx::assert_abs_diff_eq!(gradient[..], [-0.25, 0.75, -0.25, -0.25], epsilon = 1e-4);
//! # Ok::<(), frontier_opd::Error>(())
//! ```

use std::ops::Range;

use super::{cpu, gradient, reference};
use crate::base::batch::expect_bytes;
pub use crate::ops::logits::check;
pub use crate::ops::logits::planes::{LOGPROB_PLANES, Plane, SIDE_PLANES};
use crate::ops::{backend::Backend, logits, probe::Op};
use crate::{Error, Logits, Memory, Options, Result, Side};

/// The student's logits, and perhaps the teacher's for the same tokens.
#[derive(Clone, Copy, Debug)]
pub struct Models<M> {
    pub(super) student: Logits<M>,
    pub(super) teacher: Option<Logits<M>>,
}

impl<M: Memory> Models<M> {
    /// For the log-probs of [`token_logprobs`](crate::token_logprobs), bit for bit.
    pub fn alone(student: Logits<M>) -> Self {
        Self { student, teacher: None }
    }

    /// For the results of [`token_divergences`](crate::token_divergences). The student's ids and mask serve both.
    pub fn pair(student: Logits<M>, teacher: Logits<M>) -> Result<Self> {
        if student.shape != teacher.shape {
            let [own, other] = [student, teacher].map(|side| format!("{} x {}", side.shape.0, side.shape.1));
            return Err(Error::Shape(format!("the student has {own} rows of logits, but the teacher {other}")));
        }
        if student.vocab != teacher.vocab {
            let (wider, width) = if student.vocab > teacher.vocab {
                (Side::Student, teacher.vocab)
            } else {
                (Side::Teacher, student.vocab)
            };
            return Err(Error::Shape(format!(
                "the student has {} logits a token and the teacher {}, but a divergence needs one vocabulary: \
                 if the extra columns are padding, pass {wider}_logits[..., :{width}], which is not copied",
                student.vocab, teacher.vocab
            )));
        }
        Ok(Self { student, teacher: Some(Logits { ids: student.ids, mask: student.mask, ..teacher }) })
    }

    /// How many planes the results have.
    pub fn planes(&self) -> usize {
        if self.teacher.is_some() { 2 * SIDE_PLANES } else { LOGPROB_PLANES }
    }

    /// Each side, with its logits and the place of its log-probs among the results: what [`check`] takes.
    pub fn sides(&self) -> impl Iterator<Item = (Side, &Logits<M>, Range<usize>)> {
        let teacher = self.teacher.iter().map(|teacher| (Side::Teacher, teacher));
        let sides = [(Side::Student, &self.student)].into_iter().chain(teacher);
        sides.map(|(side, logits)| (side, logits, Plane::Logprob.range(side, logits.positions())))
    }

    /// A position's entry in one plane of results or weights, or 0 if there is no such plane.
    pub(super) fn entry(&self, planes: &[f32], plane: Plane, side: Side, position: usize) -> f32 {
        planes.get(plane.range(side, self.student.positions())).map_or(0.0, |plane| plane[position])
    }

    pub(super) fn result_bytes(&self) -> usize {
        self.planes() * self.student.positions() * size_of::<f32>()
    }

    /// Checks the sizes, in bytes, of what the backward pass is given.
    pub(super) fn check_backward(&self, results: usize, weights: usize, gradient: usize) -> Result<()> {
        expect_bytes("results", results, self.result_bytes())?;
        expect_bytes("weights", weights, self.result_bytes())?;
        expect_bytes("the gradient", gradient, self.student.positions() * self.student.row_bytes())
    }
}

/// The results' planes. A fault only gives NaN: [`check`] raises it.
pub fn forward(models: &Models<&[u8]>, options: &Options) -> Result<Vec<f32>> {
    let mut results = vec![0.0; models.planes() * models.student.positions()];
    let (student, Some(teacher)) = (&models.student, &models.teacher) else {
        return logits::forward(&models.student, options, &mut results).map(|()| results);
    };
    match options.backend(Op::Divergences)? {
        Backend::Reference => reference::forward(student, teacher, &mut results),
        Backend::Cpu(level) => cpu::forward(student, teacher, level, options.threads, &mut results),
        Backend::Cuda(gpu) => gpu.divergences_host(student, teacher, &mut results)?,
    }
    Ok(results)
}

/// Writes the derivative of the loss by each of the student's logits: in their type, and with no gap between rows.
///
/// A row that is masked, or whose weights are all 0, gets zeros and is not read. A row gets NaN if a result that has
/// weight is NaN, or is an infinite reverse KL.
pub fn backward(
    models: &Models<&[u8]>,
    results: &[f32],
    weights: &[f32],
    options: &Options,
    gradient: &mut [u8],
) -> Result<()> {
    models.check_backward(size_of_val(results), size_of_val(weights), gradient.len())?;
    match options.backend(Op::Divergences)? {
        Backend::Reference => reference::backward(models, weights, gradient),
        Backend::Cpu(level) => gradient::backward(models, results, weights, level, options.threads, gradient),
        Backend::Cuda(_) => {
            let device = options.device;
            return Err(Error::Argument(format!("{device} takes the gradient only of logits that are already there")));
        }
    }
    Ok(())
}
