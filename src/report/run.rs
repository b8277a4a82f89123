//! What is compared from one step of a run to the next. run.js reads this.

use std::cmp::Reverse;

use hashbrown::HashMap;
use serde_json::{Value, json};

use super::decided::{Decided, Task};
use super::names::{Names, TaskName};
use super::numbers::{rounded, to_places};
use super::totals::verdicts;
use crate::io::Name;
use crate::method::mean::mean;
use crate::{Candidate, Id};

/// How many of the longest stays are listed.
const LONGEST: usize = 6;

/// How long states stay on the frontier. A step that does not play a task leaves its states' stays as they are.
#[derive(Default)]
pub(super) struct Stays {
    /// For each task, the states chosen when it was last played, and how many times in a row each was.
    current: HashMap<Name, HashMap<Name, u32>>,
    longest: Vec<Stay>,
}

#[derive(serde::Serialize)]
struct Stay {
    task: TaskName,
    state: String,
    stay: u32,
    /// The last step of the stay.
    step: usize,
    #[serde(skip)]
    key: (Name, Name),
}

/// The ids of a chosen state's task and of the state, in a form that outlives the batch.
fn owned(batch: &Decided, row: usize) -> (Name, Name) {
    let labels = &batch.rollouts[row].labels;
    labels.task.clone().zip(labels.state.clone()).expect("selection has checked the labels")
}

impl Stays {
    pub fn add(&mut self, step: usize, batch: &Decided, names: &Names) {
        for task in &batch.tasks {
            let name = owned(batch, task.rows[0]).0;
            let (before, mut now) = (self.current.remove(&name).unwrap_or_default(), HashMap::new());
            for state in task.frontier() {
                let key = owned(batch, state.row);
                let stay = before.get(&key.1).map_or(1, |stay| stay + 1);
                now.insert(key.1.clone(), stay);
                let least = self.longest.get(LONGEST - 1).map_or(1, |last| last.stay);
                if stay > least && !self.longest.iter().any(|other| other.key == key && other.stay >= stay) {
                    let states = Names::new(task.frontier().iter().map(|state| state.state));
                    self.longest.retain(|other| other.key != key);
                    self.longest.push(Stay {
                        task: names.of_task(task.name),
                        state: states.of(state.state),
                        stay,
                        step,
                        key,
                    });
                    self.longest.sort_by_key(|other| Reverse(other.stay));
                    self.longest.truncate(LONGEST);
                }
            }
            self.current.insert(name, now);
        }
    }

    /// The stay so far of a state of the batch that was added last, if it was chosen.
    pub fn of(&self, batch: &Decided, state: &Candidate) -> Option<u32> {
        let (task, state) = owned(batch, state.row);
        self.current.get(&task)?.get(&state).copied()
    }

    pub fn longest(&self) -> Value {
        json!(self.longest)
    }
}

/// A step's line in the table of the run. `success` is each response's, or empty.
pub(super) fn step_line(batch: &Decided, success: &[Option<bool>], stays: &Stays) -> Value {
    let frontier = || batch.tasks.iter().flat_map(Task::frontier);
    let tenths = |value| to_places(value, 1);
    json!({
        "tasks": batch.tasks.len(),
        "disagreement": mean_of(batch.visits.iter().map(|visit| visit.disagreement)).map(rounded),
        "frontier": mean_of(frontier().map(|state| state.score)).map(rounded),
        "success": success_share(batch, success).map(|share| to_places(share, 3)),
        "verdicts": verdicts(batch),
        "depth": mean_of(frontier().map(|state| state.turn as f64)).map(tenths),
        "stay": mean_of(frontier().filter_map(|state| stays.of(batch, state)).map(f64::from)).map(tenths),
    })
}

fn mean_of(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.filter(|value| !value.is_nan()).collect();
    (!values.is_empty()).then(|| mean(&mut values))
}

/// The share of trajectories whose last word on success is true, if any has one.
fn success_share(batch: &Decided, success: &[Option<bool>]) -> Option<f64> {
    success.iter().find(|said| said.is_some())?;
    let trajectory = |row: &usize| -> Id { batch.visits[*row].id.trajectory };
    let trajectories = batch.tasks.iter().flat_map(|task| task.rows.chunk_by(|a, b| trajectory(a) == trajectory(b)));
    mean_of(trajectories.map(|rows| f64::from(rows.iter().rev().find_map(|&row| success[row]) == Some(true))))
}
