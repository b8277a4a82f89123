//! What is compared from one step of a run to the next. run.js reads this.

use std::cmp::Reverse;

use hashbrown::{HashMap, HashSet};
use serde::Serialize;
use serde_json::{Value, json};

use super::decided::{Decided, Task};
use super::names::{Names, TaskName};
use super::numbers::{rounded, to_places};
use super::story::Texts;
use super::totals::verdicts;
use crate::io::Name;
use crate::method::mean::mean;
use crate::{Candidate, Id};

/// How many of the longest stays are listed, and how many of the states that recur.
const MOST_LISTED: usize = 6;

/// Which states the steps of a run have chosen so far.
///
/// A state's stay is the number of times in a row that it has been on one task's frontier. A step that does not play
/// the task leaves the stay as it is.
#[derive(Default)]
pub(super) struct Choices {
    /// For each task, the states chosen when it was last played, and the stay of each.
    stays: HashMap<Name, HashMap<Name, u32>>,
    /// For each task and state, its longest stay, if that is more than 1.
    longest: HashMap<(Name, Name), Stay>,
    /// For each state, where it was chosen, in whichever task.
    by_state: HashMap<Name, Recurrence>,
    /// Whether any task was played in two steps. If none was, no stay can be longer than 1.
    replayed: bool,
}

#[derive(Serialize)]
struct Stay {
    task: TaskName,
    state: String,
    stay: u32,
    /// The last step of the stay.
    step: usize,
}

struct Recurrence {
    state: String,
    steps: usize,
    tasks: HashSet<Name>,
    last_step: usize,
    last_task: TaskName,
}

/// The ids of a row's task and state, in a form that outlives the batch.
fn task_and_state(batch: &Decided, row: usize) -> (Name, Name) {
    let labels = &batch.rollouts[row].labels;
    labels.task.clone().zip(labels.state.clone()).expect("selection has checked the labels")
}

impl Choices {
    pub fn add(&mut self, step: usize, batch: &Decided, task_names: &Names, texts: &Texts) {
        for task in &batch.tasks {
            let (task_id, _) = task_and_state(batch, task.rows[0]);
            let task_name = task_names.of_task(task.name);
            let state_names = Names::of_states(batch, task, texts);
            let earlier_stays = self.stays.remove(&task_id);
            self.replayed |= earlier_stays.is_some();
            let mut stays = HashMap::new();
            for chosen in task.frontier() {
                let (key, state) = (task_and_state(batch, chosen.row), state_names.of(chosen.state));
                let stay = 1 + earlier_stays.as_ref().and_then(|stays| stays.get(&key.1)).unwrap_or(&0);
                stays.insert(key.1.clone(), stay);
                self.note_recurrence(&key, step, &task_name, &state);
                if stay > self.longest.get(&key).map_or(1, |longest| longest.stay) {
                    self.longest.insert(key, Stay { task: task_name.clone(), state, stay, step });
                }
            }
            self.stays.insert(task_id, stays);
        }
    }

    fn note_recurrence(&mut self, (task, state): &(Name, Name), step: usize, task_name: &TaskName, state_name: &str) {
        let seen = self.by_state.entry(state.clone()).or_insert_with(|| Recurrence {
            state: state_name.into(),
            steps: 1,
            tasks: HashSet::new(),
            last_step: step,
            last_task: task_name.clone(),
        });
        if seen.last_step != step {
            seen.steps += 1;
            seen.last_step = step;
            seen.last_task = task_name.clone();
        }
        seen.tasks.insert(task.clone());
    }

    /// The stay so far of a state of the batch that was added last, if it was chosen.
    pub fn stay(&self, batch: &Decided, state: &Candidate) -> Option<u32> {
        let (task, state) = task_and_state(batch, state.row);
        self.stays.get(&task)?.get(&state).copied()
    }

    pub fn json(&self) -> Value {
        let mut longest: Vec<_> = self.longest.iter().collect();
        longest.sort_by_key(|((task, state), stay)| (Reverse(stay.stay), stay.step, task.id(), state.id()));
        let first_longest: Vec<&Stay> = longest.iter().take(MOST_LISTED).map(|&(_, stay)| stay).collect();

        let mut recurring: Vec<_> = self.by_state.iter().filter(|(_, seen)| seen.tasks.len() > 1).collect();
        recurring.sort_by_key(|(state, seen)| (Reverse(seen.steps), Reverse(seen.tasks.len()), state.id()));
        let entry = |(_, seen): &(&Name, &Recurrence)| {
            let Recurrence { state, steps, tasks, last_step, last_task } = seen;
            json!({"state": state, "steps": steps, "tasks": tasks.len(), "step": last_step, "task": last_task})
        };
        let first_recurring: Vec<Value> = recurring.iter().take(MOST_LISTED).map(entry).collect();
        json!({
            "replayed": self.replayed,
            "longest": {"first": first_longest, "count": longest.len()},
            "recurring": {"first": first_recurring, "count": recurring.len()},
        })
    }
}

/// A finished step's line in the table of the run. `success` is each response's, or empty.
pub(super) fn step_line(batch: &Decided, success: &[Option<bool>], choices: &Choices) -> Value {
    let frontier = || batch.tasks.iter().flat_map(Task::frontier);
    let tenths = |value| to_places(value, 1);
    let stays = frontier().filter_map(|state| choices.stay(batch, state)).map(f64::from);
    json!({
        "tasks": batch.tasks.len(),
        "disagreement": mean_of(batch.visits.iter().map(|visit| visit.disagreement)).map(rounded),
        "frontier": mean_of(frontier().map(|state| state.score)).map(rounded),
        "success": success_share(batch, success).map(|share| to_places(share, 3)),
        "verdicts": verdicts(batch),
        "depth": mean_of(frontier().map(|state| state.turn as f64)).map(tenths),
        "stay": mean_of(stays).map(tenths),
    })
}

/// An unfinished step's line has no numbers, because those of its first half would pass for the whole step's.
pub(super) fn unfinished_line() -> Value {
    json!({
        "unfinished": true,
        "tasks": null,
        "disagreement": null,
        "frontier": null,
        "success": null,
        "verdicts": {},
        "depth": null,
        "stay": null,
    })
}

fn mean_of(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.filter(|value| !value.is_nan()).collect();
    (!values.is_empty()).then(|| mean(&mut values))
}

/// The share of trajectories that succeeded, going by the last turn of each that has a `success` field. A trajectory
/// with no such turn counts as failed. Returns `None` if no response has the field.
fn success_share(batch: &Decided, success: &[Option<bool>]) -> Option<f64> {
    success.iter().find(|said| said.is_some())?;
    let trajectory = |row: &usize| -> Id { batch.visits[*row].id.trajectory };
    let trajectories = batch.tasks.iter().flat_map(|task| task.rows.chunk_by(|a, b| trajectory(a) == trajectory(b)));
    mean_of(trajectories.map(|rows| f64::from(rows.iter().rev().find_map(|&row| success[row]) == Some(true))))
}
