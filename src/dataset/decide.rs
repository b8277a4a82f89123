//! Selection and acceptance for what was read, with errors that name the records' places.

use crate::checks::{Response, TrialRecord};
use crate::{AcceptOptions, Candidate, Decision, Error, Occurrence, Result, SelectOptions, TurnId};
use crate::{accept_trials, select_frontier};

pub(crate) fn occurrences(rollouts: &[Response]) -> Result<Vec<Occurrence<'_>>> {
    let unlabelled = |response: &Response| response.place.error("its ids, state and flags were not read");
    rollouts.iter().map(|response| response.occurrence().ok_or_else(|| unlabelled(response))).collect()
}

/// Replaces row and trial numbers with places.
pub(crate) fn locate(error: Error, rollouts: &[Response], trials: &[TrialRecord]) -> Error {
    match error {
        Error::RepeatedTurn { first, second, turn } => {
            rollouts[second].place.error(format!("{turn} is repeated: it is also at {}", rollouts[first].place))
        }
        Error::Score { row, cause } => rollouts[row].place.error(cause),
        Error::Trial { trial, cause } => trials[trial].place.error(cause),
        other => other,
    }
}

/// [`select_frontier`] over responses read with [`Needs::States`](super::Needs::States).
pub fn select<'a>(rollouts: &'a [Response], options: &SelectOptions) -> Result<Vec<Candidate<'a>>> {
    select_frontier(&occurrences(rollouts)?, options).map_err(|error| locate(error, rollouts, &[]))
}

/// [`accept_trials`] over responses read with [`Needs::Ids`](super::Needs::Ids) or more.
pub fn accept(rollouts: &[Response], trials: &[TrialRecord], options: &AcceptOptions) -> Result<Vec<Decision>> {
    let turns = rollouts.iter().map(|response| Ok((id(response)?, response.agreement))).collect::<Result<Vec<_>>>()?;
    let agreements: Vec<_> = trials.iter().map(TrialRecord::agreements).collect();
    let judged: Vec<_> = trials.iter().zip(&agreements).map(|(trial, new)| (trial.start(), trial.trial(new))).collect();
    accept_trials(&turns, &judged, options).map_err(|error| locate(error, rollouts, trials))
}

pub(super) fn id(response: &Response) -> Result<TurnId<'_>> {
    response.labels.id().ok_or_else(|| response.place.error("its ids were not read"))
}
