//! Says why each state of a frontier was chosen, and what came of it.

use std::fmt::Write;
use std::sync::Mutex;

use hashbrown::HashMap;
use serde_json::{Value, json};

use super::decided::{Decided, Task};
use super::numbers::shown;
use super::step::{Extras, LoadedBatch};
use super::story::{Story, Token};
use super::{Recorded, ReportOptions};
use crate::base::text::{counted, excerpt, printable, push_json};
use crate::check::{Finding, suspect_faults};
use crate::io::{Name, ReadOptions, Response};
use crate::{Error, Id, Result};

/// Which tasks to explain.
#[derive(Clone, Copy)]
pub(crate) enum Asked<'a> {
    All,
    Named(&'a str),
    /// The nth task in order of first appearance in the rollouts, counted from 1.
    Numbered(usize),
}

/// One batch's frontier, explained.
pub(crate) struct Explanation {
    /// For people. The data's control characters are spelt out.
    pub text: String,
    /// A line of JSON for each state.
    pub lines: String,
    pub states: usize,
    pub tasks: usize,
    pub faults: Vec<Finding>,
}

/// Explains the tasks that are asked for. Only their text is held in memory.
pub(crate) fn explain(recorded: &Recorded, read: &ReadOptions, tasks: Asked) -> Result<Explanation> {
    let numbers: Mutex<HashMap<Name, usize>> = Mutex::default();
    let wanted = |response: &Response| match (tasks, &response.labels.task) {
        (Asked::Named(name), Some(task)) => {
            task.id().as_str().map_or_else(|| task.id().to_string() == name, |id| id == name)
        }
        (Asked::Numbered(number), Some(task)) => {
            // Responses come in order, so a task that has not been seen takes the next number.
            let mut numbers = numbers.lock().expect("nothing here panics");
            let next = numbers.len() + 1;
            *numbers.entry(task.clone()).or_insert(next) == number
        }
        _ => true,
    };
    let step = LoadedBatch::read(recorded, read, Extras { text: Some(&wanted), success: false })?;
    let options = ReportOptions { select: recorded.rules.select(), accept: recorded.rules.accept(), close: 0.0 };
    let batch = Decided::new(&step.table, options, recorded, &step.ranked_values)?;
    let asked: Vec<&Task> = batch.tasks.iter().filter(|task| step.texts.rollouts.contains_key(&task.rows[0])).collect();
    match tasks {
        Asked::Named(name) if asked.is_empty() => return Err(no_such_task(name, &batch.tasks)),
        Asked::Numbered(number) if asked.is_empty() => {
            let count = counted(batch.tasks.len(), "task");
            return Err(Error::Argument(format!("there is no task number {number}: the rollouts have {count}")));
        }
        _ => {}
    }
    let (mut text, mut lines, mut states) = (String::new(), String::new(), 0);
    for task in &asked {
        let eligible = counted(task.states.len(), "eligible state");
        let how = if batch.own_selector { "chosen by the run's own selector" } else { "on the frontier" };
        let ranking = batch.rank_by.field().map_or(String::new(), |_| format!(", ranked by {}", batch.rank_by.words()));
        let _ = writeln!(text, "Task {}: {} of {eligible} {how}{ranking}.\n", plain(task.name), task.chosen);
        for story in batch.stories(task, &step.texts) {
            text += &paragraph(&batch, &story);
            push_json(&mut lines, &line(&batch, &story));
            lines.push('\n');
            states += 1;
        }
        text.extend(first_left_out(task));
    }
    Ok(Explanation { text, lines, states, tasks: asked.len(), faults: suspect_faults(batch.rollouts, batch.trials) })
}

fn no_such_task(name: &str, tasks: &[Task]) -> Error {
    const NAMED: usize = 10;
    let mut names: Vec<String> = tasks.iter().map(|task| plain(task.name)).collect();
    let part = name.trim().to_lowercase();
    names.sort_by_cached_key(|name| !name.to_lowercase().contains(&part));
    let more = if names.len() > NAMED { format!(", and {} more", names.len() - NAMED) } else { String::new() };
    names.truncate(NAMED);
    Error::Argument(format!("there is no task \"{}\". Tasks: {}{more}", excerpt(name), names.join(", ")))
}

fn plain(id: Id) -> String {
    id.as_str().map_or_else(|| id.to_string(), |text| printable(text).into_owned())
}

/// A paragraph on the best state that was not chosen, if there is one.
fn first_left_out(task: &Task) -> Option<String> {
    let state = task.states.get(task.chosen)?;
    let behind = task.lead.map_or(String::new(), |lead| format!(", {} below the last state chosen", shown(lead)));
    Some(format!("First left out: {}\n   score {}{behind}\n\n", plain(state.state), shown(state.score)))
}

fn paragraph(batch: &Decided, Story { state, student, trials }: &Story) -> String {
    let mut out = format!(
        "{}. {}\n   score {}, from {} in {} {}; below is trajectory {}, turn {}\n",
        state.rank,
        plain(state.state),
        shown(state.score),
        counted(state.visits, "visit"),
        state.trajectories,
        if state.trajectories == 1 { "trajectory" } else { "trajectories" },
        plain(state.trajectory),
        state.turn,
    );
    // Every line of the data's text is indented, so that none can pass for a heading.
    let mut entry = |term: &str, text: Option<&str>| {
        let mut lines =
            text.unwrap_or("(not saved)").lines().map(|line| printable(&line.replace('\t', "    ")).into_owned());
        let _ = writeln!(out, "   {term:<13}{}", lines.next().unwrap_or_default());
        lines.for_each(|line| out += &format!("{:16}{line}\n", ""));
    };
    entry("Observation", student.observation.as_deref());
    entry("Student", student.action.as_deref());
    let response = &batch.rollouts[state.row];
    let mut gaps = format!("{} a token, over {}", shown(response.disagreement), counted(response.tokens, "token"));
    for (_, token, gap) in student.largest_gaps() {
        let (student, teacher, text) = (shown(token.student_logp), shown(token.teacher_logp), &token.text);
        let _ = write!(gaps, "\n{:>7}  {text:?}  (student {student}, teacher {teacher})", shown(gap));
    }
    entry("Gap", Some(&gaps));
    for trial in trials {
        trial.bridge.iter().for_each(|said| entry("Teacher", said.action.as_deref()));
        entry("Verdict", Some(&trial.sentence.replace(". ", ".\n")));
    }
    if trials.is_empty() {
        entry("Verdict", Some("None: no trial from this state has finished."));
    }
    out + "\n"
}

fn line(batch: &Decided, Story { state, student, trials }: &Story) -> Value {
    let token = |(position, token, _): (usize, &Token, f64)| {
        let mut fields = json!(token);
        fields["position"] = position.into();
        fields
    };
    let trials = trials.iter().map(|trial| {
        let decision = batch.decisions[trial.index];
        json!({
            "trial": trial.index,
            "actions": trial.bridge.iter().map(|said| &said.action).collect::<Vec<_>>(),
            "verdict": decision.verdict,
            "gain": decision.gain,
            "sentence": trial.sentence,
        })
    });
    let mut line = json!(state);
    line["observation"] = json!(student.observation);
    line["action"] = json!(student.action);
    line["largest_gaps"] = student.largest_gaps().into_iter().map(token).collect();
    line["trials"] = trials.collect();
    line
}
