//! The rows of the training pool.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::decide::id;
use super::prompts::{self, Prompts};
use super::{AsInput, Keep, Needs, ReadOptions, Table};
use crate::base::text::{push_json, push_key};
use crate::checks::{Response, TrialRecord};
use crate::formats::json;
use crate::{AcceptOptions, Decision, PoolEntry, Result, TurnId};

/// One response of the training pool.
#[derive(Clone, Copy, Debug)]
pub struct PoolRow<'a> {
    /// Its row in the rollouts, or its trial and its step in that trial's bridge.
    pub entry: PoolEntry,
    /// Its task, its trajectory, and the turn at which it was played.
    pub id: TurnId<'a>,
    /// Its scores.
    pub response: &'a Response,
    /// For a bridge's response, the gain of its trial.
    pub gain: Option<f64>,
}

impl<'a> PoolRow<'a> {
    pub(super) fn student(row: usize, response: &'a Response) -> Result<Self> {
        Ok(Self { entry: PoolEntry::Student { row }, id: id(response)?, response, gain: None })
    }

    pub(super) fn bridge(trial: usize, played: &'a TrialRecord, step: usize, decision: Decision) -> Self {
        let id = TurnId { turn: played.turn + step as i64, ..played.start() };
        Self { entry: PoolEntry::Bridge { trial, step }, id, response: &played.bridge[step], gain: decision.gain }
    }

    /// Who wrote the response: `student` or `bridge`.
    pub fn source(&self) -> &'static str {
        match self.entry {
            PoolEntry::Student { .. } => "student",
            PoolEntry::Bridge { .. } => "bridge",
        }
    }

    /// The fields that the pool puts before the response's own.
    pub fn added_fields(&self) -> Vec<(&'static str, Value)> {
        let mut added = vec![
            ("task", json!(self.id.task)),
            ("trajectory", json!(self.id.trajectory)),
            ("turn", json!(self.id.turn)),
            ("source", json!(self.source())),
            ("disagreement", json!(self.response.disagreement)),
            ("agreement", json!(self.response.agreement)),
            ("status", json!(self.response.status)),
        ];
        if let PoolEntry::Bridge { trial, .. } = self.entry {
            added.extend([("trial", json!(trial)), ("gain", json!(self.gain))]);
        }
        added
    }

    /// The name under which the pool keeps one of the response's own fields, or `None` if it leaves the field out.
    ///
    /// A field that has the name of an `added` one is left out if it `says_nothing_new` beside the added value, and is
    /// otherwise kept as `original_NAME`. `is_own` tells whether the response has a field of some name.
    pub fn own_name<'n>(
        name: &'n str,
        added: &[(&str, Value)],
        says_nothing_new: impl FnOnce(&Value) -> bool,
        is_own: impl Fn(&str) -> bool,
    ) -> Option<Cow<'n, str>> {
        let Some((_, added_value)) = added.iter().find(|(added_name, _)| *added_name == name) else {
            return Some(name.into());
        };
        if says_nothing_new(added_value) {
            return None;
        }
        let mut name = name.to_owned();
        while is_own(&name) {
            name.insert_str(0, "original_");
        }
        Some(name.into())
    }

    /// The row as a line of JSON. The response must have been read with [`Keep::json`].
    fn line(&self, prompts: &mut Prompts) -> Result<String> {
        let (added, own_json) = (self.added_fields(), self.response.json().unwrap_or("{}"));
        let mut line = String::with_capacity(own_json.len() + 256);
        for (name, value) in &added {
            push_key(&mut line, name);
            push_json(&mut line, value);
        }
        let own = json::members(own_json);
        for (name, own_value) in &own {
            if name == prompts::DELTA && *own_value != "null" {
                let whole = prompts.whole(self.id, own_value).map_err(|cause| self.response.place.error(cause))?;
                push_key(&mut line, prompts::WHOLE);
                push_json(&mut line, &whole);
                continue;
            }
            // A null says nothing, and is what a table has where a row lacks the field.
            let says_nothing_new = |added: &Value| {
                *own_value == "null" || json::value(own_value).ok() == json::value(&added.to_string()).ok()
            };
            let is_own = |name: &str| own.iter().any(|(other, _)| other == name);
            if let Some(name) = Self::own_name(name, &added, says_nothing_new, is_own) {
                push_key(&mut line, &name);
                line.push_str(own_value);
            }
        }
        Ok(line + "}\n")
    }
}

/// What [`write_pool`] read and decided.
#[derive(Debug)]
pub struct Pool {
    /// The student's responses, all of which were written, and the trials.
    pub table: Table,
    /// A decision for each trial. The bridges of those accepted were written.
    pub decisions: Vec<Decision>,
}

/// Passes the training pool to `out`, a line of JSON at a time.
///
/// A line has the response's ids, `source`, `disagreement`, `agreement` and `status`, and then its own fields.
/// A bridge's also has `trial`, the index among the trials, and that trial's `gain`.
/// A prompt that the loop saved as an addition to the previous one is written whole, as `student_prompt_ids`.
/// Student lines go out as they are read, so after an error they must be thrown away.
pub fn write_pool(
    rollouts: &[impl AsInput],
    trials: &[impl AsInput],
    options: &ReadOptions,
    rules: &AcceptOptions,
    out: impl FnMut(&str) -> Result<()> + Send,
) -> Result<Pool> {
    write_pool_by(rollouts, trials, options, |table| table.accept(rules), out)
}

/// As [`write_pool`], with the decisions that `decide` makes.
pub(crate) fn write_pool_by(
    rollouts: &[impl AsInput],
    trials: &[impl AsInput],
    options: &ReadOptions,
    decide: impl FnOnce(&Table) -> Result<Vec<Decision>>,
    mut out: impl FnMut(&str) -> Result<()> + Send,
) -> Result<Pool> {
    let options = ReadOptions { needs: Needs::Ids, keep: Keep { json: true, ..Keep::default() }, ..options.clone() };
    let (mut students, mut prompts) = (0, Prompts::default());
    let table = Table::read_each(rollouts, trials, &options, |response| {
        out(&PoolRow::student(students, &response)?.line(&mut prompts)?)?;
        students += 1;
        Ok(response.without_tokens())
    })?;
    let decisions = decide(&table)?;
    table.pool(&decisions)?.skip(students).try_for_each(|bridge| out(&bridge.line(&mut prompts)?))?;
    Ok(Pool { table, decisions })
}
