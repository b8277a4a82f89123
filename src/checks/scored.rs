//! Responses and trials once they are scored, with the evidence that the checks need.

use super::Evidence;
use crate::records::{self, Extent, Labels, TokenIds};
use crate::{Gaps, Occurrence, Place, Status, Trial};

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
    pub(crate) extent: Extent,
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
    /// [`Response::token_ids`]. A response that does not have one id for each log-prob is then an error.
    pub token_ids: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Kept {
    pub gaps: Option<Gaps>,
    pub values: Option<Values>,
    pub json: Option<String>,
    pub token_ids: Option<Vec<i64>>,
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
            extent: Extent::default(),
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

    /// The id of each token, masked ones included.
    pub fn token_ids(&self) -> Option<&[i64]> {
        self.kept.as_ref()?.token_ids.as_deref()
    }

    /// If the record's `lengths` showed padding: how many entries its lists had, and how many of them are the response.
    pub fn width_and_length(&self) -> Option<(usize, usize)> {
        let Extent { width, length } = self.extent;
        (length < width).then_some((width, length))
    }

    /// Drops all that [`Keep`] asked for.
    pub fn without_tokens(self) -> Self {
        Self { kept: None, ..self }
    }

    /// All the response's own fields, as a JSON object on one line. It may hold a bare `NaN` or `Infinity`.
    pub fn json(&self) -> Option<&str> {
        self.kept.as_ref()?.json.as_deref()
    }
}

/// One trial, with its responses scored.
pub type TrialRecord = records::Trial<Response>;

impl TrialRecord {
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
