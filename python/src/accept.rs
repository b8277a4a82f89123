//! Bridge acceptance and the training pool.

use frontier_opd::{AcceptOptions, Decision, Error, Result, Trial, Verdict};
use numpy::PyReadonlyArray1;
use pyo3::prelude::*;

use crate::column::{Column, TurnIds};
use crate::error::OrRaise;
use crate::table::trial_and_index;

/// `_accept.AcceptRules`.
#[derive(Clone, Copy, FromPyObject)]
pub struct AcceptRules {
    continuation_horizon: usize,
    pub margin: f64,
    bridge_horizon: Option<usize>,
}

impl AcceptRules {
    /// The library's form.
    pub fn options(self) -> AcceptOptions {
        let Self { continuation_horizon, margin, bridge_horizon } = self;
        AcceptOptions { continuation_horizon, margin, bridge_horizon }
    }
}

/// Each trial's verdict and gain.
pub type Decisions = Vec<(&'static str, Option<f64>)>;

/// The form in which Python takes decisions.
pub fn named(decisions: Result<Vec<Decision>>) -> PyResult<Decisions> {
    Ok(decisions.or_raise()?.iter().map(|decision| (decision.verdict.name(), decision.gain)).collect())
}

/// Each trial, from the collector's three flags and its `(bridge, continuation)`.
fn trials<'a>(
    [replay, handoff, complete]: &[Bound<PyAny>; 3],
    played: impl ExactSizeIterator<Item = (&'a [f64], &'a [f64])>,
) -> PyResult<Vec<Trial<'a>>> {
    let read = |name, values| Column::<bool>::read(name, values, played.len(), "trial");
    let replay_succeeded = read("replay_succeeded", replay)?;
    let nonterminal_handoff = read("nonterminal_handoff", handoff)?;
    let continuation_complete = read("continuation_complete", complete)?;
    let trial = |(number, (bridge, continuation)): (usize, _)| Trial {
        replay_succeeded: replay_succeeded[number],
        nonterminal_handoff: nonterminal_handoff[number],
        continuation_complete: continuation_complete[number],
        bridge,
        continuation,
    };
    Ok(played.enumerate().map(trial).collect())
}

/// Judges each `(old, new)` pair of windows. The first `bridge_length` of a new window are the bridge.
#[pyfunction]
pub fn accept_bridges(
    py: Python,
    windows: Vec<(Vec<f64>, Vec<f64>)>,
    bridge_length: &Bound<PyAny>,
    flags: [Bound<PyAny>; 3],
    rules: AcceptRules,
) -> PyResult<Decisions> {
    let bridge_length = Column::<u64>::read("bridge_length", bridge_length, windows.len(), "trial")?;
    let split = |number: usize| {
        let new = &windows[number].1;
        new.split_at((bridge_length[number] as usize).min(new.len()))
    };
    let trials = trials(&flags, (0..windows.len()).map(split))?;
    let decide = |(number, (old, new)): (usize, &(Vec<f64>, Vec<f64>))| {
        let (trial, length) = (trials[number], bridge_length[number] as usize);
        if trial.bridge.len() < length && trial.replay_succeeded {
            let cause = format!("bridge_length is {length}, but the new window has {} responses", new.len());
            return Err(Error::Trial { trial: number, cause });
        }
        frontier_opd::accept_bridge(old, &trial, &rules.options()).map_err(|error| match error {
            Error::Trial { cause, .. } => Error::Trial { trial: number, cause },
            other => other,
        })
    };
    named(py.detach(|| windows.iter().enumerate().map(decide).collect()))
}

/// Judges each `(bridge, continuation)` against the rollouts' turns from its start on.
#[pyfunction]
pub fn accept_trials(
    py: Python,
    agreement: PyReadonlyArray1<f64>,
    ids: [Bound<PyAny>; 3],
    starts: [Bound<PyAny>; 3],
    played: Vec<(Vec<f64>, Vec<f64>)>,
    flags: [Bound<PyAny>; 3],
    rules: AcceptRules,
) -> PyResult<Decisions> {
    let agreement = agreement.as_slice()?;
    let (ids, starts) = (TurnIds::read(&ids, agreement.len(), "row")?, TurnIds::read(&starts, played.len(), "trial")?);
    let trials = trials(&flags, played.iter().map(|(bridge, continuation)| (&bridge[..], &continuation[..])))?;
    named(py.detach(|| {
        let rollouts: Vec<_> = agreement.iter().enumerate().map(|(row, &value)| (ids.get(row), value)).collect();
        let trials: Vec<_> = trials.iter().enumerate().map(|(number, &trial)| (starts.get(number), trial)).collect();
        frontier_opd::accept_trials(&rollouts, &trials, &rules.options())
    }))
}

/// `(trial, index)` of each response of the pool, with no trial for the student's.
#[pyfunction]
pub fn training_pool(
    students: usize,
    bridge_lengths: Vec<usize>,
    accepted: &Bound<PyAny>,
) -> PyResult<Vec<(Option<usize>, usize)>> {
    let accepted = Column::<bool>::read("accepted", accepted, bridge_lengths.len(), "trial")?;
    let trials = bridge_lengths.into_iter().enumerate().map(|(trial, length)| {
        (
            length,
            Decision { verdict: if accepted[trial] { Verdict::Accepted } else { Verdict::BelowMargin }, gain: None },
        )
    });
    Ok(frontier_opd::training_pool(students, trials).map(trial_and_index).collect())
}
