//! A scored response, as it comes out of any file.

use super::place::{Bad, Flaw, Problem};
use super::{Labels, Name, Place, ReadOptions};
use crate::check::Signs;
use crate::ops::score::reference;
use crate::{Error, Gaps, HostBatch, OnInvalid, Options, Result, Status, TurnId, response_scores, token_gaps};

/// One response of a file, scored. Its tokens are gone unless [`Keep`] asks for them.
#[derive(Clone, Debug)]
pub struct Response {
    /// Where it is.
    pub place: Place,
    /// Its ids, state and flags. A trial's responses have none.
    pub labels: Labels,
    /// The number of active tokens.
    pub tokens: u32,
    /// The mean of `student - teacher`, or NaN.
    pub disagreement: f64,
    /// Minus the mean of `abs(student - teacher)`, or NaN.
    pub agreement: f64,
    /// Whether it has scores.
    pub status: Status,
    pub(crate) signs: Signs,
    pub(crate) kept: Option<Box<Kept>>,
}

/// What to keep of each response besides its scores. Each takes memory that grows with the tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Keep {
    /// [`Response::gaps`].
    pub gaps: bool,
    /// [`Response::values`].
    pub values: bool,
    /// [`Response::json`].
    pub json: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Kept {
    gaps: Option<Gaps>,
    values: Option<Values>,
    pub json: Option<String>,
}

/// One response's log-probs and mask, of equal length.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Values {
    /// The student's log-probs.
    pub student: Vec<f64>,
    /// The teacher's log-probs.
    pub teacher: Vec<f64>,
    /// Which tokens are active.
    pub mask: Vec<bool>,
}

impl Response {
    pub(crate) fn unscored(place: Place, labels: Labels) -> Self {
        let (disagreement, agreement, status) = (f64::NAN, f64::NAN, Status::Empty);
        Self { place, labels, tokens: 0, disagreement, agreement, status, signs: Signs::default(), kept: None }
    }

    /// `student - teacher` for each token, 0 where masked.
    pub fn gaps(&self) -> Option<&Gaps> {
        self.kept.as_ref()?.gaps.as_ref()
    }

    /// The log-probs and mask.
    pub fn values(&self) -> Option<&Values> {
        self.kept.as_ref()?.values.as_ref()
    }

    /// All the response's own fields, as a JSON object on one line. It may hold a bare `NaN` or `Infinity`.
    pub fn json(&self) -> Option<&str> {
        self.kept.as_ref()?.json.as_deref()
    }
}

/// One line of a trials file, with its responses scored.
#[derive(Clone, Debug)]
pub struct TrialRecord {
    /// Where it is.
    pub place: Place,
    /// The task.
    pub task: Name,
    /// The trajectory that was replayed.
    pub trajectory: Name,
    /// The turn at which the teacher took over.
    pub turn: i64,
    /// The replay reached the same state.
    pub replay_succeeded: bool,
    /// The episode was still running after the bridge.
    pub nonterminal_handoff: bool,
    /// The student played all H turns with legal actions.
    pub continuation_complete: bool,
    /// The teacher's responses.
    pub bridge: Vec<Response>,
    /// The student's responses after them.
    pub continuation: Vec<Response>,
}

impl TrialRecord {
    /// The turn of the rollouts that the trial starts at.
    pub fn start(&self) -> TurnId<'_> {
        TurnId::new(self.task.id(), self.trajectory.id(), self.turn)
    }
}

/// What one stretch of a file holds. A record that could not be read is only among the problems.
#[derive(Default)]
pub(crate) struct Chunk {
    pub responses: Vec<Response>,
    pub trials: Vec<TrialRecord>,
    pub problems: Vec<Problem>,
}

impl Chunk {
    /// Scores `batch`, which holds the tokens of this chunk's responses in order.
    pub fn score(&mut self, batch: &HostBatch, options: &ReadOptions) -> Result<()> {
        // Chunks are already spread over the threads.
        let scoring = Options { threads: Some(1), ..options.scoring.skipping_invalid() };
        let scored = match options.keep.gaps {
            true => token_gaps(batch, &scoring).map(|(gaps, scores)| (Some(gaps), scores)),
            false => response_scores(batch, &scoring).map(|scores| (None, scores)),
        };
        let played = self.trials.iter_mut().flat_map(|trial| trial.bridge.iter_mut().chain(&mut trial.continuation));
        let mut responses = self.responses.iter_mut().chain(played);
        let (gaps, scores) = scored.map_err(|error| match error {
            Error::Mask { response, .. } | Error::Layout { response, .. } => {
                responses.nth(response).expect("a response for each of the batch").place.error(without_response(&error))
            }
            other => other,
        })?;
        for (index, response) in responses.enumerate() {
            let span = batch.span(index);
            (response.disagreement, response.agreement) = (scores.disagreement[index], scores.agreement[index]);
            (response.tokens, response.status) = (scores.tokens[index], scores.status[index]);
            if response.status.is_invalid() && options.scoring.on_invalid == OnInvalid::Raise {
                let fault = reference::fault(batch, span, index).unwrap_or_else(crate::ops::score::changed);
                self.problems.push(Bad::new(Flaw::InvalidValue, without_response(&fault)).at(&response.place));
            }
            if response.status == Status::Ok && options.needs > super::Needs::Scores {
                response.signs.measure(batch, span);
            }
            if let Some(gaps) = &gaps {
                let first = span.row * batch.shape().1 + span.start;
                response.kept.get_or_insert_default().gaps = Some(match gaps {
                    Gaps::F32(gaps) => Gaps::F32(gaps[first..][..span.len].to_vec()),
                    Gaps::F64(gaps) => Gaps::F64(gaps[first..][..span.len].to_vec()),
                });
            }
            if options.keep.values {
                let columns = || span.start..span.start + span.len;
                response.kept.get_or_insert_default().values = Some(Values {
                    student: columns().map(|at| batch.student.number(span.row, at)).collect(),
                    teacher: columns().map(|at| batch.teacher.number(span.row, at)).collect(),
                    mask: columns().map(|at| batch.mask.is_none_or(|mask| mask.number(span.row, at) == 1.0)).collect(),
                });
            }
        }
        self.problems.sort_by_key(|problem| problem.place.at);
        Ok(())
    }
}

/// A scoring error's message, less its number within the chunk.
fn without_response(error: &Error) -> String {
    let message = error.to_string();
    message.trim_start_matches("response ").trim_start_matches(|c: char| c.is_ascii_digit() || ",: ".contains(c)).into()
}
