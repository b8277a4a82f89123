//! Each task's line in the list, and what its drawing needs. list.js, graph.js and task.js read these.

use hashbrown::HashMap;
use serde_json::{Value, json};

use super::decided::{Decided, Task};
use super::names::{Names, TaskName};
use super::numbers::rounded;
use super::page::columns;
use super::story::{Said, Story, Texts, Token};
use crate::base::text::{counted, printable};
use crate::method::mean::mean;
use crate::{Candidate, Id, Occurrence};

// The most of one task that is drawn. The page says when there is more.
const TRAJECTORIES: usize = 16;
const TURNS_A_TRAJECTORY: usize = 120;
const CHOSEN_STATES: usize = 32;
const TRIALS: usize = 32;
const TURNS_A_WINDOW: usize = 32;
const STATES_LEFT_OUT: usize = 2;
const CHARACTERS_A_TEXT: usize = 4000;
const TOKENS_A_RESPONSE: usize = 2000;

/// A task's line in the list. `order` is its index among the batch's tasks.
pub(super) fn listing(batch: &Decided, order: usize, name: TaskName) -> Value {
    let task = &batch.tasks[order];
    let close = batch.close([task]);
    let mut entry = json!({
        "order": order,
        "chosen": task.chosen,
        "lead": task.lead.map(rounded),
        "distance": rounded(batch.least_slack(task)),
        "accepted": task.trials.iter().filter(|&&trial| batch.decisions[trial].accepted()).count(),
        "trials": task.trials.len(),
        "close": close.cuts + close.representatives + close.trials,
    });
    if let (Value::Object(entry), Value::Object(name)) = (&mut entry, json!(name)) {
        entry.extend(name);
    }
    entry
}

/// Draws one task. Turn numbers are written as strings, since JavaScript's numbers hold only 53 bits.
pub(super) struct Drawing<'a> {
    batch: &'a Decided<'a>,
    task: &'a Task<'a>,
    texts: &'a Texts,
    states: Names<'a>,
    trajectories: Names<'a>,
}

impl<'a> Drawing<'a> {
    pub fn new(batch: &'a Decided<'a>, task: &'a Task<'a>, texts: &'a Texts) -> Self {
        let trajectories = Names::new(task.rows.iter().map(|&row| batch.visits[row].id.trajectory));
        Self { batch, task, texts, states: Names::of_states(batch, task, texts), trajectories }
    }

    /// `stay` says how many times in a row a chosen state has been on the frontier, in a run.
    pub fn json(&self, stay: impl Fn(&Candidate) -> Option<u32>) -> Value {
        let Self { batch, task, .. } = *self;
        let mut trials = task.trials.clone();
        if trials.len() > TRIALS {
            trials.sort_by(|&a, &b| batch.trial_slack(task, a).total_cmp(&batch.trial_slack(task, b)));
            trials.truncate(TRIALS);
        }
        let mut drawing = self.graph();
        drawing["ranking"] = self.ranking(stay);
        drawing["slack"] = json!(rounded(task.cut_slack));
        drawing["closeCut"] = json!(batch.is_close(task.cut_slack));
        drawing["trials"] = columns(trials.iter().map(|&trial| self.trial(trial)));
        drawing["stories"] =
            batch.stories(task, self.texts).take(CHOSEN_STATES).map(|story| self.story(&story)).collect();
        drawing
    }

    /// The rows to draw of each trajectory that is drawn. The representatives of the best chosen states come first.
    fn drawn_rows(&self) -> Vec<Vec<usize>> {
        let Self { batch, task, .. } = *self;
        let best = &task.frontier()[..task.chosen.min(CHOSEN_STATES)];
        let trajectory = |row: usize| batch.visits[row].id.trajectory;
        let mut trajectories: Vec<&[usize]> = task.rows.chunk_by(|&a, &b| trajectory(a) == trajectory(b)).collect();
        let best_rank = |rows: &&[usize]| best.iter().position(|state| state.trajectory == trajectory(rows[0]));
        trajectories.sort_by_key(|rows| best_rank(rows).unwrap_or(usize::MAX));
        trajectories.truncate(TRAJECTORIES);
        trajectories.sort_by_key(|rows| trajectory(rows[0]));

        let drawn_of = |rows: &[usize]| {
            let (early, late) = rows.split_at(rows.len().min(TURNS_A_TRAJECTORY));
            let late_representatives = late.iter().filter(|&&row| best.iter().any(|state| state.row == row));
            early.iter().chain(late_representatives).copied().collect()
        };
        trajectories.into_iter().map(drawn_of).collect()
    }

    fn graph(&self) -> Value {
        let Self { batch, task, .. } = *self;
        // Reversed, so that a state that was chosen twice has its first rank.
        let ranked: HashMap<Id, &Candidate> = task.states.iter().rev().map(|state| (state.state, state)).collect();
        let (mut numbers, mut states, mut lines, mut drawn) = (HashMap::new(), Vec::new(), Vec::new(), 0);
        for rows in self.drawn_rows() {
            let mut visits = Vec::new();
            for &row in &rows {
                let Occurrence { id, state, disagreement, .. } = batch.visits[row];
                // An empty state is unknown, so no two visits share it.
                let key = (state, (state.as_str() == Some("")).then_some(row));
                let number = *numbers.entry(key).or_insert(states.len());
                if number == states.len() {
                    let (score, rank) = ranked.get(&state).map(|state| (rounded(state.score), state.rank)).unzip();
                    states.push(json!({"name": self.states.of(state), "score": score, "rank": rank}));
                }
                let (turn, reason) = (id.turn.to_string(), batch.reasons[row].map_or(0, |reason| reason as u8 + 1));
                visits.push(json!({"turn": turn, "state": number, "score": rounded(disagreement), "reason": reason}));
            }
            drawn += visits.len();
            let name = self.trajectories.of(batch.visits[rows[0]].id.trajectory);
            lines.push(json!({"name": name, "visits": columns(visits)}));
        }
        json!({"states": columns(states), "lines": lines, "visitsLeftOut": task.rows.len() - drawn})
    }

    fn ranking(&self, stay: impl Fn(&Candidate) -> Option<u32>) -> Value {
        let Self { batch, task, .. } = *self;
        let around_the_cut = task.states.iter().take(task.chosen + STATES_LEFT_OUT);
        columns(around_the_cut.filter(|state| state.rank < CHOSEN_STATES || state.rank >= task.chosen).map(|state| {
            json!({
                "rank": state.rank,
                "name": self.states.of(state.state),
                "score": rounded(state.score),
                "visits": state.visits,
                "trajectories": state.trajectories,
                "trajectory": self.trajectories.of(state.trajectory),
                "turn": state.turn.to_string(),
                "close": task.representative_slacks.get(state.rank - 1).is_some_and(|&slack| batch.is_close(slack)),
                "stay": stay(state),
            })
        }))
    }

    fn trial(&self, index: usize) -> Value {
        let Self { batch, task, .. } = *self;
        let (trial, decision) = (&batch.trials[index], batch.decisions[index]);
        let [old, new] = batch.windows(task, index).map(|mut agreements| {
            let shown: Vec<_> = agreements.iter().take(TURNS_A_WINDOW).copied().map(rounded).collect();
            let mean = decision.gain.map(|_| rounded(mean(&mut agreements)));
            json!({"agreements": shown, "mean": mean, "length": agreements.len()})
        });
        json!({
            "state": self.states.of(batch.visits[batch.old_window(task, index)[0]].state),
            "trajectory": self.trajectories.of(trial.trajectory.id()),
            "turn": trial.turn.to_string(),
            "verdict": decision.verdict,
            "gain": decision.gain.map(rounded),
            "close": batch.is_close(batch.trial_slack(task, index)),
            "bridge": trial.bridge.len(),
            "old": old,
            "new": new,
        })
    }

    fn story(&self, story: &Story) -> Value {
        let trials = story.trials.iter().take(TRIALS).map(|trial| {
            json!({"bridge": trial.bridge.iter().take(TURNS_A_WINDOW).map(said).collect::<Value>(), "sentence": trial.sentence})
        });
        json!({
            "rank": story.state.rank,
            "state": self.states.of(story.state.state),
            "observation": story.student.observation.as_deref().map(shown_text),
            "student": said(story.student),
            "largest": story.student.largest_gaps().into_iter().map(ranked_token).collect::<Value>(),
            "trials": trials.collect::<Value>(),
        })
    }
}

fn ranked_token((_, token, gap): (usize, &Token, f64)) -> Value {
    let (student, teacher) = (rounded(token.student_logp), rounded(token.teacher_logp));
    json!({"text": printable(&token.text), "gap": rounded(gap), "student": student, "teacher": teacher})
}

fn said(said: &Said) -> Value {
    let tokens = said.tokens.iter().take(TOKENS_A_RESPONSE);
    json!({
        "action": said.action.as_deref().map(shown_text),
        "tokens": columns(tokens.map(|token| json!({"text": printable(&token.text), "gap": token.gap.map(rounded)}))),
        "tokensLeftOut": said.tokens.len().saturating_sub(TOKENS_A_RESPONSE),
    })
}

/// An observation or an action, with its lines and tabs kept and its other control characters spelt out.
fn shown_text(text: &str) -> String {
    let clipped = clipped(text).replace('\t', "    ");
    clipped.lines().map(printable).collect::<Vec<_>>().join("\n")
}

/// A long text's start and end: an observation's newest part is often its last.
fn clipped(text: &str) -> String {
    let left_out = text.chars().count().saturating_sub(CHARACTERS_A_TEXT);
    if left_out == 0 {
        return text.into();
    }
    let start: String = text.chars().take(CHARACTERS_A_TEXT / 2).collect();
    let end: String = text.chars().skip(CHARACTERS_A_TEXT / 2 + left_out).collect();
    format!("{start}\n[{} left out]\n{end}", counted(left_out, "character"))
}
