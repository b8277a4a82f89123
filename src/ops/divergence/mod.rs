//! Exact divergences and entropies from both models' logits, in one pass, and their gradient.

pub(crate) mod cpu;
mod cuda;
pub(crate) mod gradient;
mod output;
pub mod planes;
pub(crate) mod reference;

pub use output::{Divergences, response_means};

use crate::{HostLogits, Options, Result};
use planes::Models;

/// Both KLs and both entropies at each position, over the whole vocabulary, and each response's mean reverse KL.
///
/// The two sides have one width, and the same ids and mask. Their types and temperatures may differ.
/// Each active row is read once and a masked one never. Results are within 1e-4, absolute plus relative,
/// of exact. A KL is never negative, and is exactly 0 between equal rows. It is infinite where one side
/// has -inf and the other a probability that an f64 can hold. Faults are those of
/// [`token_logprobs`](crate::token_logprobs).
///
/// ```
/// use frontier_opd::{DType, Logits, Options, token_divergences};
///
/// // One response of one token: the student splits evenly what the teacher gives to one entry.
/// let (student, teacher) = ([0.0f32, 0.0], [0.0f32, f32::NEG_INFINITY]);
/// let logits = |row| Logits::without_ids(bytemuck::cast_slice(row), DType::F32, 2, [2, 2], (1, 1));
/// let found = token_divergences(&logits(&student[..])?, &logits(&teacher[..])?, &Options::default())?;
/// approx::assert_abs_diff_eq!(found.forward_kl[0], 2f32.ln(), epsilon = 1e-4);
/// assert_eq!(found.reverse_kl, [f32::INFINITY]);
/// # Ok::<(), frontier_opd::Error>(())
/// ```
pub fn token_divergences(student: &HostLogits, teacher: &HostLogits, options: &Options) -> Result<Divergences> {
    student.check_same_tokens(teacher, |a, b| std::ptr::eq(*a, *b) || a == b)?;
    let models = Models::pair(*student, *teacher)?;
    let results = planes::forward(&models, options)?;
    for (side, logits, logprobs) in models.sides() {
        planes::check(logits, &results[logprobs], options.on_invalid).map_err(|error| error.of_side(side))?;
    }
    Divergences::new(student, &results)
}
