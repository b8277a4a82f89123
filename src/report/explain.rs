//! Says why each state of a frontier was chosen, and what came of it.

use std::fmt::Write;

use serde_json::{Value, json};

use super::decided::{Decided, Task};
use super::numbers::shown;
use super::step::{Extras, Step};
use super::story::{Said, Story, Token};
use super::{Recorded, ReportOptions};
use crate::base::text::{counted, excerpt, printable, push_json};
use crate::check::{Finding, suspect_faults};
use crate::io::{ReadOptions, Response};
use crate::{Error, Id, Result};

/// How many tokens are named for a gap.
const TOKENS: usize = 5;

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

/// Explains the task of this name, or every task.
pub(crate) fn explain(recorded: &Recorded, read: &ReadOptions, task: Option<&str>) -> Result<Explanation> {
    let is_asked = |id: Id| task.is_none_or(|name| id.as_str().map_or_else(|| id.to_string() == name, |id| id == name));
    let wanted = |response: &Response| response.labels.task.as_ref().is_some_and(|task| is_asked(task.id()));
    let step = Step::read(recorded, read, Extras { text: Some(&wanted), success: false })?;
    let options = ReportOptions { select: recorded.rules.select(), accept: recorded.rules.accept(), close: 0.0 };
    let batch = Decided::new(&step.table, options, recorded, &step.ranked_values)?;
    let asked: Vec<&Task> = batch.tasks.iter().filter(|task| is_asked(task.name)).collect();
    if let (Some(name), []) = (task, &asked[..]) {
        return Err(no_such_task(name, &batch.tasks));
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

/// The tokens that move the response's disagreement most in the way that it points, largest first.
fn largest_gaps(said: &Said) -> Vec<(usize, &Token, f64)> {
    let scored = said.tokens.iter().enumerate().filter_map(|(position, token)| Some((position, token, token.gap?)));
    let mut gaps: Vec<_> = scored.collect();
    let sign = gaps.iter().map(|&(_, _, gap)| gap).sum::<f64>().signum();
    gaps.retain(|&(_, _, gap)| sign * gap > 0.0);
    gaps.sort_by(|(_, _, a), (_, _, b)| b.abs().total_cmp(&a.abs()));
    gaps.truncate(TOKENS);
    gaps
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
    for (_, token, gap) in largest_gaps(student) {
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
    line["largest_gaps"] = largest_gaps(student).into_iter().map(token).collect();
    line["trials"] = trials.collect();
    line
}
