//! The command line, and its readers, check and writer.

use std::ffi::OsString;
use std::path::PathBuf;

use frontier_opd::check::CheckOptions;
use frontier_opd::io::{self, Destination, Name, Response, TrialRecord};
use frontier_opd::{AcceptOptions, Decision, Scores, SelectOptions, Wording};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyDict;

use crate::accept::{self, Limits};
use crate::column::id_object;
use crate::error::OrRaise;
use crate::input::Input;
use crate::reading::Reading;
use crate::score::to_numpy;

fn each<'a, T>(responses: &'a [Response], field: impl Fn(&'a Response) -> T) -> Vec<T> {
    responses.iter().map(field).collect()
}

fn records(responses: &[Response]) -> Vec<&str> {
    responses.iter().filter_map(Response::json).collect()
}

/// The four arrays of `Scores`.
pub fn scores<'py>(py: Python<'py>, responses: &[Response]) -> Vec<Bound<'py, PyAny>> {
    let scores = Scores {
        disagreement: each(responses, |response| response.disagreement),
        agreement: each(responses, |response| response.agreement),
        tokens: each(responses, |response| response.tokens),
        status: each(responses, |response| response.status),
    };
    to_numpy(py, scores)
}

/// The fields of `Rollouts`, with the scores as four arrays and the records as JSON.
#[pyfunction]
pub fn read_rollouts<'py>(py: Python<'py>, inputs: Vec<Input>, reading: Reading) -> PyResult<Bound<'py, PyDict>> {
    let rollouts = reading.run(move |options| io::read_rollouts(&inputs, &options))?;
    let names = |field: fn(&Response) -> &Option<Name>| {
        let name = |response| field(response).as_ref().map(|name| id_object(py, name.id())).transpose();
        rollouts.iter().map(name).collect::<PyResult<Vec<_>>>()
    };
    let fields = PyDict::new(py);
    fields.set_item("scores", scores(py, &rollouts))?;
    fields.set_item("task", names(|response| &response.labels.task)?)?;
    fields.set_item("trajectory", names(|response| &response.labels.trajectory)?)?;
    fields.set_item("turn", each(&rollouts, |response| response.labels.turn))?;
    fields.set_item("state", names(|response| &response.labels.state)?)?;
    fields.set_item("valid_actions", each(&rollouts, |response| response.labels.valid_actions))?;
    fields.set_item("replayable_prefix", each(&rollouts, |response| response.labels.replayable_prefix))?;
    fields.set_item("remaining_turns", each(&rollouts, |response| response.labels.remaining_turns))?;
    fields.set_item("records", records(&rollouts))?;
    Ok(fields)
}

fn start<'py>(py: Python<'py>, trial: &TrialRecord) -> PyResult<Bound<'py, PyDict>> {
    let fields = PyDict::new(py);
    fields.set_item("task", id_object(py, trial.task.id())?)?;
    fields.set_item("trajectory", id_object(py, trial.trajectory.id())?)?;
    fields.set_item("turn", trial.turn)?;
    Ok(fields)
}

/// The fields of each `Trial`, with the bridge's records as JSON.
#[pyfunction]
pub fn read_trials<'py>(py: Python<'py>, inputs: Vec<Input>, reading: Reading) -> PyResult<Vec<Bound<'py, PyDict>>> {
    let fields = |trial: &TrialRecord| {
        let fields = start(py, trial)?;
        fields.set_item("replay_succeeded", trial.replay_succeeded)?;
        fields.set_item("nonterminal_handoff", trial.nonterminal_handoff)?;
        fields.set_item("continuation_complete", trial.continuation_complete)?;
        fields.set_item("bridge", each(&trial.bridge, |response| response.agreement))?;
        fields.set_item("continuation", each(&trial.continuation, |response| response.agreement))?;
        fields.set_item("bridge_records", records(&trial.bridge))?;
        Ok(fields)
    };
    reading.run(move |options| io::read_trials(&inputs, &options))?.iter().map(fields).collect()
}

/// What the check found, as JSON and as text.
#[pyfunction]
pub fn check(
    rollouts: Vec<Input>,
    trials: Vec<Input>,
    reading: Reading,
    continuation_horizon: usize,
    bridge_horizon: Option<usize>,
) -> PyResult<(String, String)> {
    let select = SelectOptions { continuation_horizon, ..SelectOptions::default() };
    let select = SelectOptions { bridge_horizon: bridge_horizon.unwrap_or(select.bridge_horizon), ..select };
    let accept = AcceptOptions { continuation_horizon, bridge_horizon, ..AcceptOptions::default() };
    let checked = reading.run(move |read| {
        frontier_opd::check::check(&rollouts, &trials, &CheckOptions { read, select, accept, wording: Wording::Python })
    })?;
    Ok((serde_json::json!(checked).to_string(), checked.to_string()))
}

/// The rows that the `accept` command writes, and the lines that `pool` does.
#[pyfunction]
pub fn judge<'py>(
    py: Python<'py>,
    rollouts: Input,
    trials: Input,
    reading: Reading,
    limits: Limits,
) -> PyResult<(Vec<Bound<'py, PyDict>>, Vec<String>)> {
    let (pool, lines) = reading.run(move |options| {
        let mut lines = Vec::new();
        let pool = io::write_pool(&[rollouts], &[trials], &options, &accept::options(limits), |line| {
            lines.push(line.to_owned());
            Ok(())
        })?;
        Ok((pool, lines))
    })?;
    let verdict = |(trial, decision): (&TrialRecord, &Decision)| {
        let row = start(py, trial)?;
        row.set_item("accepted", decision.accepted())?;
        row.set_item("verdict", decision.verdict.name())?;
        row.set_item("gain", decision.gain)?;
        Ok(row)
    };
    Ok((pool.trials.iter().zip(&pool.decisions).map(verdict).collect::<PyResult<_>>()?, lines))
}

/// Writes lines of JSON as the command's `-o` does. If `lines` raises, the file stays as it was.
#[pyfunction]
pub fn save(py: Python, path: PathBuf, lines: &Bound<PyAny>) -> PyResult<()> {
    let mut destination = py.detach(|| Destination::create(path)).or_raise()?;
    for line in lines.try_iter()? {
        let line: PyBackedStr = line?.extract()?;
        py.detach(|| destination.put(&line)).or_raise()?;
    }
    py.detach(|| destination.commit()).or_raise()
}

/// Runs the `frontier-opd` command, and returns its exit status.
#[pyfunction]
pub fn run(py: Python, arguments: Vec<OsString>) -> u8 {
    py.detach(|| frontier_opd::cli::run(arguments))
}
