//! Scores student and teacher log-probs for on-policy distillation, with the same bits on CPU and GPU.
//!
//! Data flows one way, in these steps:
//!
//! | step | start at |
//! |---|---|
//! | describe arrays without copying them | [`View`], [`Batch`] |
//! | turn logits into log-probs, if you hold logits | [`token_logprobs`], [`logit_scores`] |
//! | get exact KLs and entropies from both models' logits | [`token_divergences`]; for gradients, [`planes`] |
//! | score each response | [`response_scores`], [`token_gaps`]; for data on a GPU, [`cuda`] |
//! | rank the states where the student is furthest from the teacher | [`select_frontier`], [`state_key`] |
//! | judge the teacher's bridges | [`accept_bridge`], [`accept_trials`] |
//! | list what may be trained on | [`training_pool`] |
//!
//! ```
//! use frontier_opd::{Batch, Options, View, response_scores};
//!
//! let student = [-0.5f32, -2.0, -1.0, 0.0];
//! let teacher = [-1.0f32, -1.0, -3.0, 0.0];
//! let batch = Batch::padded(View::matrix(&student, 2, 2)?, View::matrix(&teacher, 2, 2)?)?
//!     .with_mask(View::matrix(&[true, true, true, false], 2, 2)?)?;
//! let scores = response_scores(&batch, &Options::default())?;
//! assert_eq!(scores.disagreement, [-0.25, 2.0]);
//! assert_eq!(scores.agreement, [-0.75, -2.0]);
//! # Ok::<(), frontier_opd::Error>(())
//! ```
#![warn(missing_docs, clippy::undocumented_unsafe_blocks)]

mod base;
#[doc(hidden)]
pub mod bench;
#[cfg(feature = "candle")]
pub mod candle;
#[cfg(feature = "files")]
mod checks;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "files")]
mod dataset;
mod diagnostic;
#[cfg(feature = "files")]
mod formats;
mod method;
mod ops;
#[cfg(feature = "files")]
mod records;
#[cfg(feature = "files")]
pub mod report;

pub use base::batch::{Batch, HostBatch, MAX_TOKENS};
pub use base::dtype::{DType, Element};
pub use base::error::{Error, Result};
pub use base::id::{Id, TurnId};
pub use base::simd::SimdLevel;
pub use base::status::{Side, Status};
pub use base::view::{HostView, Memory, View};
#[cfg(feature = "files")]
pub use base::{
    advice::{Advice, Setting, Wording},
    fault::{Cause, Fault},
    place::Place,
};
pub use diagnostic::{Diagnostic, diagnostic};
pub use method::bridge::{AcceptOptions, Decision, Trial, Verdict, accept_bridge, accept_trials};
pub use method::frontier::{Candidate, Ineligible, Occurrence, SelectOptions, ineligibility, select_frontier};
pub use method::pool::{PoolEntry, training_pool};
pub use method::state_key::state_key;
pub use ops::cuda;
pub use ops::divergence::{Divergences, planes, response_means, token_divergences};
pub use ops::logits::{HostLogits, Logits, MAX_VOCAB, logit_scores, token_logprobs};
pub use ops::options::{Device, OnInvalid, Options};
pub use ops::score::{Gaps, Scores, response_scores, score_into, token_gaps};

/// Reads and scores rollouts and trials, from files of any format or from memory. docs/files.md has the formats.
///
/// Records are scored as they are read, so memory grows with the responses and not with their tokens.
/// The path `-` is standard input.
///
/// ```
/// use frontier_opd::io::{Needs, ReadOptions, Table};
///
/// let options = ReadOptions { needs: Needs::States, ..ReadOptions::default() };
/// let table = Table::read(&["examples/data/rollouts.jsonl"], &options)?;
/// let frontier = table.select(&Default::default())?;
/// assert_eq!((table.rollouts().len(), frontier.len()), (275, 32));
/// # Ok::<(), frontier_opd::Error>(())
/// ```
#[cfg(feature = "files")]
pub mod io {
    pub use arrow_array;

    pub use crate::base::place::Place;
    pub use crate::checks::scored::{Keep, Response, TrialRecord, Values};
    pub use crate::dataset::decide::{accept, select};
    pub use crate::dataset::destination::Destination;
    pub use crate::dataset::distributed::{label_block, score_block};
    pub use crate::dataset::folder::{GivenRules, Recorded};
    pub use crate::dataset::pool::{Pool, PoolRow, write_pool};
    pub use crate::dataset::table::Table;
    pub use crate::dataset::{ReadOptions, holds_trials, read_both, read_rollouts, read_trials, scan_rollouts};
    pub use crate::formats::{
        Array, AsInput, Cancel, Input, MAX_HEADER_BYTES, MAX_NESTING, MAX_RECORD_BYTES, Progress, Warn, is_panic_caught,
    };
    pub use crate::records::{Fields, FromValue, Labels, Name, Needs, Value};
}

/// Finds the faults in rollouts that would otherwise be trained on in silence. See docs/check.md.
///
/// ```
/// use frontier_opd::check::{CheckOptions, check};
///
/// let (rollouts, trials) = (["examples/data/rollouts.jsonl"], ["examples/data/trials.jsonl"]);
/// let checked = check(&rollouts, &trials, &CheckOptions::default())?;
/// assert!(checked.passed);
/// assert_eq!((checked.responses, checked.trials), (275, 32));
/// # Ok::<(), frontier_opd::Error>(())
/// ```
#[cfg(feature = "files")]
pub mod check {
    pub use crate::checks::*;
    pub use crate::dataset::check::{CheckOptions, check};
    pub use crate::dataset::table::refuse_suspect;
}

#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
struct Manual;
