//! The scored table, which the command, the Python package and the report all decide by.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::decide::{self, locate, occurrences};
use super::pool::PoolRow;
use super::{AsInput, ReadOptions, scan_rollouts, unguarded_trials};
use crate::checks::{Response, TrialRecord, refusal, warnings};
use crate::method::turns::Turns;
use crate::records::Needs;
use crate::{
    AcceptOptions, Candidate, Decision, Error, Ineligible, Occurrence, Place, PoolEntry, Result, SelectOptions,
};
use crate::{ineligibility, select_frontier, training_pool};

/// A batch that has been scored once and has passed the guard: its rollouts, and any trials that start from them.
///
/// It keeps each response's labels, its scores and the guard's evidence, but not its tokens. So trials that are added
/// later are still judged together with the rollouts.
///
/// ```
/// use frontier_opd::io::{Needs, ReadOptions, Table};
///
/// let options = ReadOptions { needs: Needs::States, ..ReadOptions::default() };
/// let table = Table::read(&["examples/data/rollouts.jsonl"], &options)?;
/// let frontier = table.select(&Default::default())?;
/// let judged = table.with_trials(&["examples/data/trials.jsonl"], &options)?;
/// let decisions = judged.accept(&Default::default())?;
/// let pool: Vec<_> = judged.pool(&decisions)?.collect();
/// assert!(frontier.len() == 32 && pool.len() > table.rollouts().len());
/// # Ok::<(), frontier_opd::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Table {
    /// Shared with the tables that [`Table::with_trials`] makes of this one.
    rollouts: Arc<Vec<Response>>,
    trials: Vec<TrialRecord>,
    /// False if only scores were needed. The responses then hold nothing for the guard to go by.
    has_evidence: bool,
}

impl Table {
    /// Reads and scores rollouts. The guard runs unless `options` needs only [`Needs::Scores`].
    pub fn read(rollouts: &[impl AsInput], options: &ReadOptions) -> Result<Self> {
        Self::read_both(rollouts, &[] as &[super::Input], options)
    }

    /// Reads and scores rollouts and the trials that start from them.
    pub fn read_both(rollouts: &[impl AsInput], trials: &[impl AsInput], options: &ReadOptions) -> Result<Self> {
        Self::read_each(rollouts, trials, options, Ok)
    }

    /// As [`Table::read_both`], but the table keeps what `each` makes of each response of the rollouts.
    ///
    /// Use it to take what [`Keep`](super::Keep) asks for while the data is read, and return
    /// [`Response::without_tokens`]. Memory then does not grow with the tokens.
    pub fn read_each(
        rollouts: &[impl AsInput],
        trials: &[impl AsInput],
        options: &ReadOptions,
        mut each: impl FnMut(Response) -> Result<Response> + Send,
    ) -> Result<Self> {
        let mut responses = Vec::new();
        scan_rollouts(rollouts, options, |response| each(response).map(|response| responses.push(response)))?;
        Self::new(responses, unguarded_trials(trials, options)?, options)
    }

    /// Reads and scores trials alone. Some of their faults show only beside the rollouts: see [`Table::with_trials`].
    pub fn read_trials(trials: &[impl AsInput], options: &ReadOptions) -> Result<Self> {
        Self::new(Vec::new(), unguarded_trials(trials, options)?, options)
    }

    /// Runs the guard over responses and trials that were scored apart, with [`Needs::Ids`] or more.
    pub fn new(rollouts: Vec<Response>, trials: Vec<TrialRecord>, options: &ReadOptions) -> Result<Self> {
        let table = Self { rollouts: Arc::new(rollouts), trials, has_evidence: options.needs > Needs::Scores };
        table.guarded(options, |_| true)
    }

    /// A table to look at. The report lists the guard's faults, and does not stop on them.
    pub(crate) fn unguarded(rollouts: Vec<Response>, trials: Vec<TrialRecord>) -> Self {
        Self { rollouts: Arc::new(rollouts), trials, has_evidence: true }
    }

    /// The same rollouts with these trials, which are read and scored. The guard sees both together.
    pub fn with_trials(&self, trials: &[impl AsInput], options: &ReadOptions) -> Result<Self> {
        self.require_evidence()?;
        let options = ReadOptions { needs: Needs::Ids, ..options.clone() };
        self.with_scored_trials(unguarded_trials(trials, &options)?, &options)
    }

    /// As [`Table::with_trials`], for trials that have already been read with [`Needs::Ids`].
    pub fn with_scored_trials(&self, trials: Vec<TrialRecord>, options: &ReadOptions) -> Result<Self> {
        let table = Self { rollouts: self.rollouts.clone(), trials, has_evidence: self.has_evidence };
        // The warnings about the rollouts were given when those were read.
        table.guarded(options, |place| place.part.is_some())
    }

    /// Runs the guard, and gives those of its warnings whose place `is_news`. Allowing a fault silences no warning.
    fn guarded(self, options: &ReadOptions, is_news: fn(&Place) -> bool) -> Result<Self> {
        if self.has_evidence {
            refuse_suspect(&self.rollouts, &self.trials, options)?;
            for warning in warnings(&self.rollouts, &self.trials).iter().filter(|warning| is_news(&warning.place)) {
                options.watch().warn(warning);
            }
        }
        Ok(self)
    }

    fn require_evidence(&self) -> Result<()> {
        let cause = "these rollouts were read for their scores alone, so the guard has not seen them. \
            To decide by them, read them with their ids";
        if self.has_evidence { Ok(()) } else { Err(Error::Argument(cause.into())) }
    }

    /// The student's responses, in the order in which they were read. A response's index here is its row.
    pub fn rollouts(&self) -> &[Response] {
        &self.rollouts
    }

    /// The trials, in the order in which they were read.
    pub fn trials(&self) -> &[TrialRecord] {
        &self.trials
    }

    /// The rollouts and the trials.
    pub fn into_parts(self) -> (Vec<Response>, Vec<TrialRecord>) {
        (Arc::unwrap_or_clone(self.rollouts), self.trials)
    }

    /// Each task's frontier. The table must have been read with [`Needs::States`].
    pub fn select(&self, options: &SelectOptions) -> Result<Vec<Candidate<'_>>> {
        decide::select(&self.rollouts, options)
    }

    /// As [`Table::select`], but ranks by the caller's own score for each row. NaN makes a row ineligible.
    ///
    /// A response that has no disagreement, because it is empty or invalid, stays ineligible whatever its score.
    pub fn select_by(&self, scores: &[f64], options: &SelectOptions) -> Result<Vec<Candidate<'_>>> {
        select_frontier(&self.visits_scored_by(scores)?, options).map_err(|error| locate(error, &self.rollouts, &[]))
    }

    pub(crate) fn visits_scored_by(&self, scores: &[f64]) -> Result<Vec<Occurrence<'_>>> {
        one_each("scores", scores.len(), self.rollouts.len(), "responses")?;
        let mut visits = occurrences(&self.rollouts)?;
        for (visit, &score) in visits.iter_mut().zip(scores).filter(|(visit, _)| !visit.disagreement.is_nan()) {
            visit.disagreement = score;
        }
        Ok(visits)
    }

    /// For each row, why selection leaves it out, or `None` if it is eligible.
    pub fn ineligibility(&self, options: &SelectOptions) -> Result<Vec<Option<Ineligible>>> {
        ineligibility(&occurrences(&self.rollouts)?, options).map_err(|error| locate(error, &self.rollouts, &[]))
    }

    /// A decision for each trial. To decide by a gain of your own, pass each to [`Decision::with_gain`].
    pub fn accept(&self, options: &AcceptOptions) -> Result<Vec<Decision>> {
        self.require_evidence()?;
        decide::accept(&self.rollouts, &self.trials, options)
    }

    /// For each trial, the rows of its old window, as far as the rollouts have them.
    pub fn old_windows(&self, options: &AcceptOptions) -> Result<Vec<Vec<usize>>> {
        let ids = self.rollouts.iter().map(decide::id).collect::<Result<Vec<_>>>()?;
        let turns = Turns::sorted(ids.len(), |row| &ids[row]).map_err(|error| locate(error, &self.rollouts, &[]))?;
        let windows = self.trials.iter().map(|trial| {
            let length = trial.bridge.len().saturating_add(options.continuation_horizon);
            turns.from(&trial.start(), length).unwrap_or_default().to_vec()
        });
        Ok(windows.collect())
    }

    /// The training pool: every row of the rollouts, and then the bridges of the trials that `decisions` accepts.
    pub fn pool<'a>(&'a self, decisions: &'a [Decision]) -> Result<impl Iterator<Item = PoolRow<'a>>> {
        self.require_evidence()?;
        one_each("decisions", decisions.len(), self.trials.len(), "trials")?;
        self.rollouts.iter().try_for_each(|response| decide::id(response).map(drop))?;
        let bridges = self.trials.iter().map(|trial| trial.bridge.len()).zip(decisions.iter().copied());
        Ok(training_pool(self.rollouts.len(), bridges).map(|entry| match entry {
            PoolEntry::Student { row } => {
                PoolRow::student(row, &self.rollouts[row]).expect("every response was seen to have its ids")
            }
            PoolEntry::Bridge { trial, step } => PoolRow::bridge(trial, &self.trials[trial], step, decisions[trial]),
        }))
    }

    /// All but what [`Keep`](super::Keep) adds, for [`Table::from_bytes`] in the same version of this crate.
    pub fn to_bytes(&self) -> Vec<u8> {
        let parts = TableFields(self.rollouts(), self.trials(), self.has_evidence);
        serde_json::to_vec(&parts).expect("a table has only text for keys")
    }

    /// The table that [`Table::to_bytes`] was called on.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let foreign = |_| Error::Argument("these bytes are not a table that this version has scored".into());
        let TableFields(rollouts, trials, has_evidence) = serde_json::from_slice(bytes).map_err(foreign)?;
        Ok(Self { rollouts: Arc::new(rollouts), trials, has_evidence })
    }
}

/// A table's fields on their way between processes: borrowed when they are written, and owned when they are read.
#[derive(Serialize, Deserialize)]
struct TableFields<Rollouts, Trials>(Rollouts, Trials, bool);

fn one_each(name: &str, given: usize, expected: usize, unit: &str) -> Result<()> {
    match given == expected {
        true => Ok(()),
        false => Err(Error::Argument(format!("there are {given} {name} for {expected} {unit}"))),
    }
}

/// The guard. It fails on any of [`Kind::GUARDED`](crate::check::Kind::GUARDED) that `options` does not allow.
/// The responses must have been read with [`Needs::Ids`] or more.
///
/// Making a [`Table`] calls it, and so do the readers.
pub fn refuse_suspect(rollouts: &[Response], trials: &[TrialRecord], options: &ReadOptions) -> Result<()> {
    if options.allow_suspect {
        return Ok(());
    }
    refusal(rollouts, trials, &options.allow).map_or(Ok(()), |fault| Err(fault.into()))
}
