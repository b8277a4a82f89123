//! Responses and trials once they are scored, with the evidence that the checks need.

use super::Evidence;
use crate::records::{Labels, Name, TokenIds};
use crate::{Gaps, Occurrence, Place, Status, Trial, TurnId};

/// One response, scored. Its tokens are gone unless [`Keep`] asks for them.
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
    pub(crate) token_ids: TokenIds,
    pub(crate) evidence: Evidence,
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
    pub gaps: Option<Gaps>,
    pub values: Option<Values>,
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
        Self {
            place,
            labels,
            tokens: 0,
            disagreement,
            agreement,
            status,
            token_ids: TokenIds::Fine,
            evidence: Evidence::default(),
            kept: None,
        }
    }

    /// The visit that selection sees, if the response has its ids, state and flags.
    pub fn occurrence(&self) -> Option<Occurrence<'_>> {
        let labels = &self.labels;
        Some(Occurrence {
            id: labels.id()?,
            state: labels.state.as_ref()?.id(),
            disagreement: self.disagreement,
            valid_actions: labels.valid_actions?,
            replayable_prefix: labels.replayable_prefix?,
            remaining_turns: labels.remaining_turns,
        })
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

/// One trial, with its responses scored.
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

    /// The new window.
    pub(crate) fn agreements(&self) -> Vec<f64> {
        self.bridge.iter().chain(&self.continuation).map(|response| response.agreement).collect()
    }

    pub(crate) fn trial<'a>(&self, agreements: &'a [f64]) -> Trial<'a> {
        let Self { replay_succeeded, nonterminal_handoff, continuation_complete, .. } = *self;
        let (bridge, continuation) = agreements.split_at(self.bridge.len());
        Trial { replay_succeeded, nonterminal_handoff, continuation_complete, bridge, continuation }
    }
}
