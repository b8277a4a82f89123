//! From logits to the log-probs of chosen tokens, in one pass.

pub(crate) mod cpu;
pub(crate) mod cuda;
pub(crate) mod exponential;
pub(crate) mod planes;
pub(crate) mod reference;
pub(crate) mod row;
mod view;

pub use view::{HostLogits, Logits, MAX_VOCAB};

use crate::base::batch::expect_bytes;
use crate::ops::{backend::Backend, probe::Op, score::changed};
use crate::{Batch, Error, OnInvalid, Options, Result, Scores, View, response_scores};

/// `log_softmax(logits / temperature)[id]` for each position, row after row: 0 where masked.
///
/// Each active row is read once and a masked one never. The result is within 1e-5, absolute plus
/// relative, of the exact one, and never above 0. On one backend a row's bits do not depend on its
/// batch or its alignment; across backends only that tolerance holds.
///
/// An active id outside the vocabulary, a NaN or +inf logit, or a row that is all -inf is an
/// error, or NaN with [`OnInvalid::Skip`].
///
/// ```
/// use frontier_opd::{Logits, Options, View, token_logprobs};
///
/// let rows = [0.0f32, 0.0, 0.0, 0.0, 9.0, 9.0, 9.0, 9.0];
/// let logits = Logits::new(View::matrix(&rows, 2, 4)?, View::vector(&[3, -100]))?.with_mask(View::vector(&[1, 0]))?;
/// let logprobs = token_logprobs(&logits, &Options::default())?;
/// approx::assert_abs_diff_eq!(logprobs[..], [0.25f32.ln(), 0.0], epsilon = 1e-5);
/// # Ok::<(), frontier_opd::Error>(())
/// ```
pub fn token_logprobs(logits: &HostLogits, options: &Options) -> Result<Vec<f32>> {
    let mut output = vec![0.0; logits.positions()];
    forward(logits, options, &mut output)?;
    check(logits, &output, options.on_invalid)?;
    Ok(output)
}

/// Fills `output`, which is the plane of log-probs or all three planes, with NaN at any fault.
pub(crate) fn forward(logits: &HostLogits, options: &Options, output: &mut [f32]) -> Result<()> {
    logits.expect_ids()?;
    match options.backend(Op::Logprobs)? {
        Backend::Reference => reference::logprobs(logits, output),
        Backend::Cpu(level) => cpu::logprobs(logits, level, options.threads, output),
        Backend::Cuda(gpu) => gpu.logprobs_host(logits, output)?,
    }
    Ok(())
}

/// Fails as [`token_logprobs`] would, given the plane of log-probs that a pass over `logits` gave.
pub fn check(logits: &HostLogits, logprobs: &[f32], on_invalid: OnInvalid) -> Result<()> {
    expect_bytes("log-probs", size_of_val(logprobs), logits.positions() * 4)?;
    for position in (0..logprobs.len()).filter(|&position| logprobs[position].is_nan()) {
        match reference::row(logits, position) {
            Err(error @ Error::Mask { .. }) => return Err(error),
            _ if on_invalid == OnInvalid::Skip => {}
            _ => return Err(reference::softmax(logits, position).err().unwrap_or_else(changed)),
        }
    }
    Ok(())
}

/// Response scores from two models' logits for the same tokens. The two may differ in type,
/// vocabulary and temperature, but must have the same ids and mask.
///
/// ```
/// use frontier_opd::{Logits, Options, View, logit_scores};
///
/// let ids = View::vector(&[1]);
/// let student = Logits::new(View::vector(&[0.0f32; 2]), ids)?;
/// let teacher = Logits::new(View::vector(&[0.0f32; 4]), ids)?;
/// let scores = logit_scores(&student, &teacher, &Options::default())?;
/// approx::assert_abs_diff_eq!(scores.disagreement[0], 2f64.ln(), epsilon = 1e-5);
/// # Ok::<(), frontier_opd::Error>(())
/// ```
pub fn logit_scores(student: &HostLogits, teacher: &HostLogits, options: &Options) -> Result<Scores> {
    student.check_same_tokens(teacher, |a, b| std::ptr::eq(*a, *b) || a == b)?;
    let (responses, tokens) = student.shape();
    let student_logp = token_logprobs(student, options).map_err(|error| error.of_side(crate::Side::Student))?;
    let teacher_logp = token_logprobs(teacher, options).map_err(|error| error.of_side(crate::Side::Teacher))?;
    let sides = (View::matrix(&student_logp, responses, tokens)?, View::matrix(&teacher_logp, responses, tokens)?);
    response_scores(&Batch { mask: student.mask, ..Batch::padded(sides.0, sides.1)? }, options)
}
