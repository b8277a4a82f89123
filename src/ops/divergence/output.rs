//! The divergences of a batch, by name.

use super::planes::Plane;
use crate::{Batch, Error, HostBatch, Logits, Result, Side, View};

/// In nats. All but `mean_kl` have one entry a position, row after row: 0 where masked, and NaN at a skipped fault.
#[derive(Clone, Debug, PartialEq)]
pub struct Divergences {
    /// KL(student || teacher), of which a token's gap is a one-sample estimate.
    pub reverse_kl: Vec<f32>,
    /// KL(teacher || student).
    pub forward_kl: Vec<f32>,
    /// The entropy of the student's distribution.
    pub student_entropy: Vec<f32>,
    /// That of the teacher's.
    pub teacher_entropy: Vec<f32>,
    /// The student's log-prob of each id, if the logits have ids.
    pub student_logp: Option<Vec<f32>>,
    /// The teacher's.
    pub teacher_logp: Option<Vec<f32>>,
    /// Each response's mean reverse KL over its active tokens, or NaN if it has none. It can take the place of
    /// the disagreement in [`select_frontier`](crate::select_frontier).
    pub mean_kl: Vec<f64>,
}

impl Divergences {
    /// Names the planes that the forward pass gave for `student` and a teacher.
    pub(super) fn new<M>(student: &Logits<M>, results: &[f32]) -> Result<Self> {
        let (responses, tokens) = student.shape;
        let plane = |plane: Plane, side| &results[plane.range(side, responses * tokens)];
        let logprobs = |side| student.ids.is_some().then(|| plane(Plane::Logprob, side).to_vec());
        let active: Vec<bool> =
            plane(Plane::LogSum, Side::Student).iter().map(|&sum| sum != f32::NEG_INFINITY).collect();
        let kl = View::matrix(plane(Plane::Kl, Side::Student), responses, tokens)?;
        Ok(Self {
            reverse_kl: plane(Plane::Kl, Side::Student).to_vec(),
            forward_kl: plane(Plane::Kl, Side::Teacher).to_vec(),
            student_entropy: plane(Plane::Entropy, Side::Student).to_vec(),
            teacher_entropy: plane(Plane::Entropy, Side::Teacher).to_vec(),
            student_logp: logprobs(Side::Student),
            teacher_logp: logprobs(Side::Teacher),
            mean_kl: response_means(&Batch::padded(kl, kl)?.with_mask(View::matrix(&active, responses, tokens)?)?)?,
        })
    }
}

/// The mean of each response's active values on the student's side, or NaN if it has none.
///
/// The values need not be log-probs. This gives the mean KL of responses that are packed, or are spans of a row.
///
/// ```
/// use frontier_opd::{Batch, View, response_means};
///
/// let kl = View::vector(&[1.0f32, 2.0, 7.0]);
/// assert_eq!(response_means(&Batch::packed(kl, kl, View::vector(&[0, 2, 3]))?)?, [1.5, 7.0]);
/// # Ok::<(), frontier_opd::Error>(())
/// ```
pub fn response_means(batch: &HostBatch) -> Result<Vec<f64>> {
    batch.check_layout(Some(1))?;
    let mean = |response| {
        let span = batch.span(response);
        let (mut sum, mut count) = (0.0, 0.0);
        for token in 0..span.len {
            match batch.mask.map_or(1.0, |mask| mask.number(span.row, span.start + token)) {
                0.0 => {}
                1.0 => (sum, count) = (sum + batch.student.number(span.row, span.start + token), count + 1.0),
                value => return Err(Error::Mask { response, token, value }),
            }
        }
        Ok(sum / count)
    };
    (0..batch.responses()).map(mean).collect()
}
