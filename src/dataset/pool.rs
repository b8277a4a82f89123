//! The rows of the training pool.

use serde_json::{Value, json};

use super::decide::{accept, id};
use super::{AsInput, Keep, Needs, ReadOptions, guard, scan_rollouts, unguarded_trials};
use crate::base::text::{push_json, push_key};
use crate::check::{Response, TrialRecord};
use crate::formats::json;
use crate::{AcceptOptions, Decision, PoolEntry, Result, TurnId, training_pool};

/// What [`write_pool`] read and decided.
#[derive(Debug)]
pub struct Pool {
    /// The student's responses, all of which were written.
    pub rollouts: Vec<Response>,
    /// The trials.
    pub trials: Vec<TrialRecord>,
    /// A decision for each trial. The bridges of those accepted were written.
    pub decisions: Vec<Decision>,
}

impl Pool {
    /// The responses of accepted bridges, each with the turn at which it was played.
    pub fn bridges(&self) -> impl Iterator<Item = (TurnId<'_>, &Response)> {
        self.bridges_by_trial().map(|(_, id, response)| (id, response))
    }

    fn bridges_by_trial(&self) -> impl Iterator<Item = (usize, TurnId<'_>, &Response)> {
        let trials = self.trials.iter().map(|trial| trial.bridge.len()).zip(self.decisions.iter().copied());
        training_pool(0, trials).filter_map(|entry| {
            let PoolEntry::Bridge { trial, step } = entry else { return None };
            let start = self.trials[trial].start();
            Some((trial, TurnId { turn: start.turn + step as i64, ..start }, &self.trials[trial].bridge[step]))
        })
    }
}

/// Passes the training pool to `out`, a line of JSON at a time.
///
/// A line has the response's ids, `source`, `disagreement`, `agreement` and `status`, and then its own fields.
/// A bridge's also has `trial`, the index among the trials, and that trial's `gain`.
/// Student lines go out as they are read, so after an error they must be thrown away.
pub fn write_pool(
    rollouts: &[impl AsInput],
    trials: &[impl AsInput],
    options: &ReadOptions,
    rules: &AcceptOptions,
    mut out: impl FnMut(&str) -> Result<()> + Send,
) -> Result<Pool> {
    let options = ReadOptions { needs: Needs::Ids, keep: Keep { json: true, ..Keep::default() }, ..options.clone() };
    let mut students = Vec::new();
    scan_rollouts(rollouts, &options, |response| {
        out(&line(&response, id(&response)?, None))?;
        students.push(Response { kept: None, ..response });
        Ok(())
    })?;
    let trials = unguarded_trials(trials, &options)?;
    guard(&students, &trials, &options)?;
    let decisions = accept(&students, &trials, rules)?;
    let pool = Pool { rollouts: students, trials, decisions };
    for (trial, id, response) in pool.bridges_by_trial() {
        out(&line(response, id, Some((trial, pool.decisions[trial]))))?;
    }
    Ok(pool)
}

/// `trial` is a bridge's. An own field with the name of an added one, but another value, is kept as `original_NAME`.
fn line(response: &Response, id: TurnId, trial: Option<(usize, Decision)>) -> String {
    let mut added: Vec<(&str, Value)> = vec![
        ("task", json!(id.task)),
        ("trajectory", json!(id.trajectory)),
        ("turn", json!(id.turn)),
        ("source", json!(if trial.is_some() { "bridge" } else { "student" })),
        ("disagreement", json!(response.disagreement)),
        ("agreement", json!(response.agreement)),
        ("status", json!(response.status)),
    ];
    if let Some((index, decision)) = trial {
        added.extend([("trial", json!(index)), ("gain", json!(decision.gain))]);
    }
    let own_json = response.json().unwrap_or("{}");
    let mut line = String::with_capacity(own_json.len() + 256);
    for (name, value) in &added {
        push_key(&mut line, name);
        push_json(&mut line, value);
    }
    let own = json::members(own_json);
    for (name, theirs) in &own {
        let mut name = name.to_string();
        if let Some((_, ours)) = added.iter().find(|(added, _)| *added == name) {
            // A null says nothing, and is what a table has where a row lacks the field.
            if *theirs == "null" || json::value(theirs).ok() == json::value(&ours.to_string()).ok() {
                continue;
            }
            while own.iter().any(|(other, _)| *other == name) {
                name.insert_str(0, "original_");
            }
        }
        push_key(&mut line, &name);
        line.push_str(theirs);
    }
    line + "}\n"
}
