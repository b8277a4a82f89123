//! The scored table, which Python holds by handle. `_table.py` is its public face.

use frontier_opd::io::{self, Name, Response};
use frontier_opd::{Decision, Error, PoolEntry, Result, Scores};
use numpy::PyReadonlyArray1;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::accept::{AcceptRules, Decisions, named};
use crate::column::id_object;
use crate::error::OrRaise;
use crate::frontier::{SelectRules, candidate_fields};
use crate::input::Input;
use crate::pool::pool_row;
use crate::reading::Reading;
use crate::score::to_numpy;
use crate::tokens::Tokens;

/// Rollouts and trials, scored and guarded.
#[pyclass(frozen, module = "frontier_opd._native")]
pub struct Table(io::Table);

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

fn each<'a, T>(responses: &'a [Response], field: impl Fn(&'a Response) -> T) -> Vec<T> {
    responses.iter().map(field).collect()
}

/// `_table._Ruling`: the rules of acceptance, and the caller's own gains if there are any.
#[derive(FromPyObject)]
pub struct Ruling {
    rules: AcceptRules,
    gains: Option<Vec<f64>>,
}

impl Table {
    fn decide(&self, py: Python, Ruling { rules, gains }: Ruling) -> Result<Vec<Decision>> {
        let decisions = py.detach(|| self.0.accept(&rules.options()))?;
        let Some(gains) = gains else { return Ok(decisions) };
        if gains.len() != decisions.len() {
            return Err(Error::Argument(format!("there are {} gains for {} trials", gains.len(), decisions.len())));
        }
        if let Some(trial) = gains.iter().position(|gain| gain.is_infinite()) {
            return Err(Error::Trial { trial, cause: format!("a gain must be finite, not {}", gains[trial]) });
        }
        Ok(decisions.iter().zip(gains).map(|(decision, gain)| decision.with_gain(gain, rules.margin)).collect())
    }
}

#[pymethods]
impl Table {
    /// The table that was pickled as these bytes.
    #[new]
    fn new(py: Python, pickled: &[u8]) -> PyResult<Self> {
        py.detach(|| io::Table::from_bytes(pickled)).map(Self).or_raise()
    }

    fn __getnewargs__(&self, py: Python) -> (Vec<u8>,) {
        (py.detach(|| self.0.to_bytes()),)
    }

    fn __len__(&self) -> usize {
        self.0.rollouts().len()
    }

    /// The table of some rollouts, and what `reading` keeps of them: each record's JSON, and the arrays of `Tokens`.
    #[staticmethod]
    fn read<'py>(
        py: Python<'py>,
        rollouts: Vec<Input>,
        reading: Reading,
    ) -> PyResult<(Self, Vec<String>, Bound<'py, PyDict>)> {
        let (table, records, tokens) = reading.run(move |options| {
            let (mut records, mut tokens) = (Vec::new(), Tokens::default());
            let table = io::Table::read_each(&rollouts, &[] as &[Input], &options, |response| {
                records.extend(response.json().map(String::from));
                tokens.push(&response);
                Ok(response.without_tokens())
            })?;
            Ok((table, records, tokens))
        })?;
        Ok((Self(table), records, tokens.into_arrays(py)?))
    }

    /// A table of trials with no rollouts.
    #[staticmethod]
    fn read_trials(trials: Vec<Input>, reading: Reading) -> PyResult<Self> {
        reading.run(move |options| io::Table::read_trials(&trials, &options)).map(Self)
    }

    /// The table of responses that were scored in blocks, in the order of their ids.
    #[staticmethod]
    fn gather(responses: Vec<String>, reading: Reading) -> PyResult<Self> {
        reading.run(move |options| crate::blocks::gather(&responses, &options)).map(Self)
    }

    /// These rollouts with some trials, which the guard sees together.
    fn with_trials(&self, trials: Vec<Input>, reading: Reading) -> PyResult<Self> {
        let rollouts = self.0.clone();
        reading.run(move |options| rollouts.with_trials(&trials, &options)).map(Self)
    }

    /// Runs the guard over these rollouts and some trials of other tables, each given as `(table, index)`.
    fn guard_with(&self, trials: Vec<(Bound<Self>, usize)>, reading: Reading) -> PyResult<()> {
        let trials = trials.iter().map(|(table, index)| table.get().0.trials()[*index].clone()).collect();
        let rollouts = self.0.clone();
        reading.run(move |options| rollouts.with_scored_trials(trials, &options).map(drop))
    }

    /// The four arrays of the rollouts' `Scores`.
    fn scores<'py>(&self, py: Python<'py>) -> Vec<Bound<'py, PyAny>> {
        scores(py, self.0.rollouts())
    }

    /// The rollouts' labels: a list under each one's name.
    fn labels<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (rollouts, labels) = (self.0.rollouts(), PyDict::new(py));
        let names = |field: fn(&Response) -> &Option<Name>| {
            let name = |response| field(response).as_ref().map(|name| id_object(py, name.id())).transpose();
            rollouts.iter().map(name).collect::<PyResult<Vec<_>>>()
        };
        labels.set_item("task", names(|response| &response.labels.task)?)?;
        labels.set_item("trajectory", names(|response| &response.labels.trajectory)?)?;
        labels.set_item("turn", each(rollouts, |response| response.labels.turn))?;
        labels.set_item("state", names(|response| &response.labels.state)?)?;
        labels.set_item("valid_actions", each(rollouts, |response| response.labels.valid_actions))?;
        labels.set_item("replayable_prefix", each(rollouts, |response| response.labels.replayable_prefix))?;
        labels.set_item("remaining_turns", each(rollouts, |response| response.labels.remaining_turns))?;
        Ok(labels)
    }

    /// The fields of each `Trial`. The bridge's records are JSON, and are there only if they were kept.
    fn trials<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyDict>>> {
        let fields = |trial: &io::TrialRecord| {
            let fields = PyDict::new(py);
            fields.set_item("task", id_object(py, trial.task.id())?)?;
            fields.set_item("trajectory", id_object(py, trial.trajectory.id())?)?;
            fields.set_item("turn", trial.turn)?;
            fields.set_item("replay_succeeded", trial.replay_succeeded)?;
            fields.set_item("nonterminal_handoff", trial.nonterminal_handoff)?;
            fields.set_item("continuation_complete", trial.continuation_complete)?;
            fields.set_item("bridge", each(&trial.bridge, |response| response.agreement))?;
            fields.set_item("continuation", each(&trial.continuation, |response| response.agreement))?;
            fields.set_item("bridge_records", trial.bridge.iter().filter_map(Response::json).collect::<Vec<_>>())?;
            Ok(fields)
        };
        self.0.trials().iter().map(fields).collect()
    }

    /// The fields of each chosen `Candidate`. `own_scores` takes the place of disagreement.
    fn select<'py>(
        &self,
        py: Python<'py>,
        rules: SelectRules,
        own_scores: Option<PyReadonlyArray1<f64>>,
    ) -> PyResult<Vec<Bound<'py, PyTuple>>> {
        let own_scores = own_scores.as_ref().map(|scores| scores.as_slice()).transpose()?;
        let chosen = py.detach(|| match own_scores {
            Some(scores) => self.0.select_by(scores, &rules.options()),
            None => self.0.select(&rules.options()),
        });
        chosen.or_raise()?.into_iter().map(|candidate| candidate_fields(py, candidate)).collect()
    }

    /// Whether each row takes part in selection.
    fn eligible(&self, py: Python, rules: SelectRules) -> PyResult<Vec<bool>> {
        let reasons = py.detach(|| self.0.ineligibility(&rules.options())).or_raise()?;
        Ok(reasons.iter().map(Option::is_none).collect())
    }

    /// Each trial's verdict and gain.
    fn accept(&self, py: Python, ruling: Ruling) -> PyResult<Decisions> {
        named(self.decide(py, ruling))
    }

    /// For each trial, the rows of the rollouts that are its old window.
    fn old_windows(&self, py: Python, rules: AcceptRules) -> PyResult<Vec<Vec<usize>>> {
        py.detach(|| self.0.old_windows(&rules.options())).or_raise()
    }

    /// `(trial, index)` of each response of the pool, with no trial for the student's.
    fn pool_index(&self, py: Python, ruling: Ruling) -> PyResult<Vec<(Option<usize>, usize)>> {
        let decisions = self.decide(py, ruling).or_raise()?;
        Ok(self.0.pool(&decisions).or_raise()?.map(|row| trial_and_index(row.entry)).collect())
    }

    /// The pool's rows, given the record of each of its responses in the order of `pool_index`.
    fn pool<'py>(
        &self,
        py: Python<'py>,
        ruling: Ruling,
        records: Vec<Bound<'py, PyDict>>,
        reading: Reading,
    ) -> PyResult<Vec<Bound<'py, PyDict>>> {
        let (decisions, fields) = (self.decide(py, ruling).or_raise()?, reading.fields().or_raise()?);
        self.0.pool(&decisions).or_raise()?.zip(records).map(|(row, own)| pool_row(row, own, &fields)).collect()
    }
}

/// A response's place as Python gives it: its trial, if it has one, and its index there or in the rollouts.
pub fn trial_and_index(entry: PoolEntry) -> (Option<usize>, usize) {
    match entry {
        PoolEntry::Student { row } => (None, row),
        PoolEntry::Bridge { trial, step } => (Some(trial), step),
    }
}
