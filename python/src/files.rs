//! The command line, and its readers and checks.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use frontier_opd::check::CheckOptions;
use frontier_opd::io::{self, Fields, Keep, Name, Needs, ReadOptions, Response};
use frontier_opd::{AcceptOptions, Error, Options, Result, Scores, SelectOptions, Wording};
use pyo3::prelude::*;

use crate::column::id_object;
use crate::error::OrRaise;
use crate::route::parse_on_invalid;
use crate::score::to_numpy;

/// The options that all readers share, as `_files._Reading` gives them.
#[derive(FromPyObject)]
pub struct Reading<'py> {
    fields: BTreeMap<String, String>,
    meta: Vec<PathBuf>,
    single_task: bool,
    assume_eligible: bool,
    allow_suspect: bool,
    keep_records: bool,
    on_invalid: Bound<'py, PyAny>,
}

impl Reading<'_> {
    fn options(self, needs: &str) -> Result<ReadOptions> {
        let mut fields = Fields::default();
        self.fields.iter().try_for_each(|(field, source)| fields.rename(field, source))?;
        Ok(ReadOptions {
            scoring: Options { on_invalid: parse_on_invalid(&self.on_invalid)?, ..Options::default() },
            needs: match needs {
                "scores" => Needs::Scores,
                "ids" => Needs::Ids,
                "states" => Needs::States,
                _ => return Err(Error::Argument(format!("needs is 'scores', 'ids' or 'states', not {needs:?}"))),
            },
            keep: Keep { json: self.keep_records, ..Keep::default() },
            fields,
            meta: self.meta,
            single_task: self.single_task,
            assume_eligible: self.assume_eligible,
            allow_suspect: self.allow_suspect,
            ..ReadOptions::default()
        })
    }
}

fn records(responses: &[Response]) -> Vec<&str> {
    responses.iter().filter_map(Response::json).collect()
}

/// The four arrays of scores, the seven columns of labels, and each record's JSON if it was kept.
#[pyfunction]
pub fn read_rollouts<'py>(
    py: Python<'py>,
    paths: Vec<PathBuf>,
    needs: &str,
    reading: Reading,
) -> PyResult<Bound<'py, PyAny>> {
    let options = reading.options(needs).or_raise()?;
    let rollouts = py.detach(|| io::read_rollouts(&paths, &options)).or_raise()?;
    fn each<'a, T>(rollouts: &'a [Response], field: impl Fn(&'a Response) -> T) -> Vec<T> {
        rollouts.iter().map(field).collect()
    }
    let names = |field: fn(&Response) -> &Option<Name>| {
        let name = |response| field(response).as_ref().map(|name| id_object(py, name.id())).transpose();
        rollouts.iter().map(name).collect::<PyResult<Vec<_>>>()
    };
    let scores = Scores {
        disagreement: each(&rollouts, |response| response.disagreement),
        agreement: each(&rollouts, |response| response.agreement),
        tokens: each(&rollouts, |response| response.tokens),
        status: each(&rollouts, |response| response.status),
    };
    let labels = (
        names(|response| &response.labels.task)?,
        names(|response| &response.labels.trajectory)?,
        each(&rollouts, |response| response.labels.turn),
        names(|response| &response.labels.state)?,
        each(&rollouts, |response| response.labels.valid_actions),
        each(&rollouts, |response| response.labels.replayable_prefix),
        each(&rollouts, |response| response.labels.remaining_turns),
    );
    Ok((to_numpy(py, scores), labels, records(&rollouts)).into_pyobject(py)?.into_any())
}

/// For each trial: its start, its flags, the bridge's and the continuation's agreements, and the bridge's JSON.
#[pyfunction]
pub fn read_trials<'py>(py: Python<'py>, paths: Vec<PathBuf>, reading: Reading) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let options = reading.options("ids").or_raise()?;
    let read = || io::read_trials(&paths, &options);
    let agreements = |responses: &[Response]| responses.iter().map(|response| response.agreement).collect::<Vec<_>>();
    let fields = |trial: &io::TrialRecord| {
        let start = (id_object(py, trial.task.id())?, id_object(py, trial.trajectory.id())?, trial.turn);
        let flags = (trial.replay_succeeded, trial.nonterminal_handoff, trial.continuation_complete);
        let fields = (start, flags, agreements(&trial.bridge), agreements(&trial.continuation), records(&trial.bridge));
        Ok(fields.into_pyobject(py)?.into_any())
    };
    py.detach(read).or_raise()?.iter().map(fields).collect()
}

/// What the check found, as JSON and as text.
#[pyfunction]
pub fn check(
    py: Python,
    rollouts: Vec<PathBuf>,
    trials: Vec<PathBuf>,
    reading: Reading,
    continuation_horizon: usize,
    bridge_horizon: Option<usize>,
) -> PyResult<(String, String)> {
    let select = SelectOptions { continuation_horizon, ..SelectOptions::default() };
    let options = CheckOptions {
        read: reading.options("states").or_raise()?,
        select: SelectOptions { bridge_horizon: bridge_horizon.unwrap_or(select.bridge_horizon), ..select },
        accept: AcceptOptions { continuation_horizon, bridge_horizon, ..AcceptOptions::default() },
        wording: Wording::Python,
    };
    let checked = py.detach(|| frontier_opd::check::check(&rollouts, &trials, &options)).or_raise()?;
    Ok((serde_json::json!(checked).to_string(), checked.to_string()))
}

/// Runs the `frontier-opd` command, and returns its exit status.
#[pyfunction]
pub fn run(py: Python, arguments: Vec<OsString>) -> u8 {
    py.detach(|| frontier_opd::cli::run(arguments))
}
