//! Bridge acceptance and the training pool.

use frontier_opd::{AcceptOptions, Decision, Error, PoolEntry, Result, Trial, Verdict};
use numpy::PyReadonlyArray1;
use pyo3::prelude::*;

use crate::column::{Column, TurnIds};
use crate::error::OrRaise;

/// The continuation horizon, the margin and the bridge horizon.
pub type Limits = (usize, f64, Option<usize>);
/// Each trial's verdict and gain.
type Decisions = Vec<(&'static str, Option<f64>)>;

/// The library's form of the limits.
pub fn options((continuation_horizon, margin, bridge_horizon): Limits) -> AcceptOptions {
    AcceptOptions { continuation_horizon, margin, bridge_horizon }
}

fn named(decisions: Result<Vec<Decision>>) -> PyResult<Decisions> {
    Ok(decisions.or_raise()?.iter().map(|decision| (decision.verdict.name(), decision.gain)).collect())
}

/// The collector's three flags for each trial.
struct Flags([Column<bool>; 3]);

impl Flags {
    fn read([replay, handoff, complete]: &[Bound<PyAny>; 3], trials: usize) -> PyResult<Self> {
        let read = |name, values| Column::read(name, values, trials, "trial");
        Ok(Self([
            read("replay_succeeded", replay)?,
            read("nonterminal_handoff", handoff)?,
            read("continuation_complete", complete)?,
        ]))
    }

    fn trial<'a>(&self, trial: usize, bridge: &'a [f64], continuation: &'a [f64]) -> Trial<'a> {
        let [replay_succeeded, nonterminal_handoff, continuation_complete] = self.0.each_ref().map(|flag| flag[trial]);
        Trial { replay_succeeded, nonterminal_handoff, continuation_complete, bridge, continuation }
    }
}

/// Judges each `(old, new)` pair of windows. The first `bridge_length` of a new window are the bridge.
#[pyfunction]
pub fn accept_bridges(
    py: Python,
    windows: Vec<(Vec<f64>, Vec<f64>)>,
    bridge_length: &Bound<PyAny>,
    flags: [Bound<PyAny>; 3],
    limits: Limits,
) -> PyResult<Decisions> {
    let bridge_length = Column::<u64>::read("bridge_length", bridge_length, windows.len(), "trial")?;
    let flags = Flags::read(&flags, windows.len())?;
    let decide = |(number, (old, new)): (usize, &(Vec<f64>, Vec<f64>))| {
        let length = bridge_length[number] as usize;
        let (bridge, continuation) = new.split_at(length.min(new.len()));
        let trial = flags.trial(number, bridge, continuation);
        if bridge.len() < length && trial.replay_succeeded {
            let cause = format!("bridge_length is {length}, but the new window has {} responses", new.len());
            return Err(Error::Trial { trial: number, cause });
        }
        frontier_opd::accept_bridge(old, &trial, &options(limits)).map_err(|error| match error {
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
    limits: Limits,
) -> PyResult<Decisions> {
    let agreement = agreement.as_slice()?;
    let (ids, starts) = (TurnIds::read(&ids, agreement.len(), "row")?, TurnIds::read(&starts, played.len(), "trial")?);
    let flags = Flags::read(&flags, played.len())?;
    named(py.detach(|| {
        let rollouts: Vec<_> = agreement.iter().enumerate().map(|(row, &value)| (ids.get(row), value)).collect();
        let numbered = played.iter().enumerate();
        let trials: Vec<_> =
            numbered.map(|(n, (bridge, rest))| (starts.get(n), flags.trial(n, bridge, rest))).collect();
        frontier_opd::accept_trials(&rollouts, &trials, &options(limits))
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
    let place = |entry| match entry {
        PoolEntry::Student { row } => (None, row),
        PoolEntry::Bridge { trial, step } => (Some(trial), step),
    };
    Ok(frontier_opd::training_pool(students, trials).map(place).collect())
}
