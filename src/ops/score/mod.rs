//! Response scores and per-token gaps of host data: the checks that all backends share, and the dispatch.

pub(crate) mod cpu;
mod cuda;
pub(crate) mod jobs;
mod launch;
pub(crate) mod output;
pub(crate) mod reference;
mod staged;

pub use cuda::Outputs;
pub use launch::Launch;
pub use output::{Gaps, Scores};

use crate::ops::{backend::Backend, probe::Op};
use crate::{DType, Error, HostBatch, OnInvalid, Options, Result, Status};

/// Each response's disagreement, agreement, token count and status.
///
/// The bits depend only on the response's active (student, teacher) pairs: not on the backend,
/// dtype, layout, padding, token order, other responses or thread count. Masked values are ignored.
///
/// ```
/// use frontier_opd::{Batch, Options, Status, View, response_scores};
///
/// let (student, teacher) = ([-0.5f32, -2.0], [-1.0f32, -1.0]);
/// let batch = Batch::packed(View::vector(&student), View::vector(&teacher), View::vector(&[0, 2, 2]))?;
/// let scores = response_scores(&batch, &Options::default())?;
/// assert_eq!((scores.disagreement[0], scores.agreement[0]), (-0.25, -0.75));
/// assert_eq!(scores.status, [Status::Ok, Status::Empty]);
/// # Ok::<(), frontier_opd::Error>(())
/// ```
pub fn response_scores(batch: &HostBatch, options: &Options) -> Result<Scores> {
    let mut scores = Scores::new(batch.responses());
    score_into(batch, options, &mut scores, None)?;
    Ok(scores)
}

/// `student - teacher` for each token, and the responses' scores, which come from the same pass.
///
/// ```
/// use frontier_opd::{Batch, Gaps, Options, View, token_gaps};
///
/// let (student, teacher) = ([-0.5f32, f32::NAN], [-1.0f32, -1.0]);
/// let batch = Batch::padded(View::vector(&student), View::vector(&teacher))?.with_mask(View::vector(&[1, 0]))?;
/// let (gaps, _scores) = token_gaps(&batch, &Options::default())?;
/// assert_eq!(gaps, Gaps::F32(vec![0.5, 0.0]));
/// # Ok::<(), frontier_opd::Error>(())
/// ```
pub fn token_gaps(batch: &HostBatch, options: &Options) -> Result<(Gaps, Scores)> {
    let (rows, columns) = batch.shape();
    let mut gaps = match batch.gap_dtype() {
        DType::F64 => Gaps::F64(vec![0.0; rows * columns]),
        _ => Gaps::F32(vec![0.0; rows * columns]),
    };
    let mut scores = Scores::new(batch.responses());
    score_into(batch, options, &mut scores, Some(gaps.as_bytes_mut()))?;
    Ok((gaps, scores))
}

/// [`response_scores`] and [`token_gaps`] into memory that the caller owns and can reuse.
///
/// `scores` comes from [`Scores::new`]. `gaps` has room for exactly one
/// [`gap_dtype`](crate::Batch::gap_dtype) value for each element of the batch's shape.
/// After an error, what both hold is unspecified.
pub fn score_into(batch: &HostBatch, options: &Options, scores: &mut Scores, gaps: Option<&mut [u8]>) -> Result<()> {
    let room = [scores.disagreement.len(), scores.agreement.len(), scores.tokens.len(), scores.status.len()];
    if room != [batch.responses(); 4] {
        return Err(Error::Shape(format!("scores have room for {room:?} responses, not {}", batch.responses())));
    }
    if let Some(gaps) = &gaps {
        batch.check_gap_bytes(gaps.len())?;
    }
    let tokens = batch.check_layout(options.threads)?;
    match options.backend(Op::Scores)? {
        Backend::Reference => reference::score(batch, scores, gaps),
        Backend::Cpu(level) => cpu::score(batch, tokens, level, options.threads, scores, gaps),
        Backend::Cuda(gpu) => gpu.score_host(batch, tokens, options, scores, gaps)?,
    }
    match first_refused(&scores.status, options.on_invalid) {
        Some(response) => Err(reference::fault(batch, batch.span(response), response).unwrap_or_else(changed)),
        None => Ok(()),
    }
}

/// The first response whose status makes the call fail.
pub(crate) fn first_refused(statuses: &[Status], on_invalid: OnInvalid) -> Option<usize> {
    let least = if on_invalid == OnInvalid::Skip { Status::BadMask } else { Status::NonFinite } as u8;
    let codes: &[u8] = bytemuck::cast_slice(statuses);
    // The maximum vectorises, where the search does not.
    let worst = codes.iter().fold(0, |worst, &code| worst.max(code));
    if worst < least { None } else { codes.iter().position(|&code| code >= least) }
}

/// For a fault that a backend saw and that a second look does not find.
pub(crate) fn changed() -> Error {
    Error::Device("the inputs changed while they were being read".into())
}
