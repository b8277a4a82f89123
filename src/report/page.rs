//! Puts the steps into one page, and keeps it under 10 MB.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::Report;
use super::decided::Decided;
use super::drawing::{Drawing, listing};
use super::names::Names;
use super::run::{Stays, step_line};
use super::story::{Texts, meaning};
use super::totals::totals;
use crate::Verdict;
use crate::base::text::push_json;
use crate::check::{Finding, suspect_faults};

/// The bytes for the steps. The rest of a page is under 0.2 MB.
const BYTES: usize = 9_600_000;
/// The most that a step's line in the table of the run can take, without its name.
const LINE_BYTES: usize = 400;

pub(super) struct Page {
    /// Each step's name, as JSON.
    names: Vec<String>,
    /// Each step so far, as JSON.
    steps: Vec<String>,
    /// The bytes left for the batches of the steps to come. Their lines are already paid for.
    room: usize,
    stays: Stays,
    meanings: BTreeMap<Verdict, &'static str>,
    tasks: usize,
    drawn: usize,
    faults: Vec<Finding>,
}

impl Page {
    /// None if the steps' names and lines alone would not fit.
    pub fn new(names: &[String]) -> Option<Self> {
        let names: Vec<String> = names.iter().map(embedded).collect();
        let room = BYTES.checked_sub(names.iter().map(|name| name.len() + LINE_BYTES).sum())?;
        let (steps, stays, meanings, faults) = Default::default();
        Some(Self { names, steps, room, stays, meanings, tasks: 0, drawn: 0, faults })
    }

    /// Adds the next step. It may take an even share of the room, and what it leaves goes to the later ones.
    pub fn add(&mut self, batch: &Decided, texts: &Texts, success: &[Option<bool>]) {
        let (index, names) = (self.steps.len(), Names::new(batch.tasks.iter().map(|task| task.name)));
        if self.names.len() > 1 {
            self.stays.add(index, batch, &names);
        }
        self.meanings.extend(batch.decisions.iter().map(|decision| (decision.verdict, meaning(decision.verdict))));
        let faults = suspect_faults(batch.rollouts, batch.trials);
        let mut line = step_line(batch, success, &self.stays);
        line["faults"] = json!(faults.len());

        let share = self.room / (self.names.len() - index);
        let (drawn, json) = self.batch(batch, &names, texts, &faults, share).unwrap_or((0, "null".into()));
        self.room = self.room.saturating_sub(json.len());
        self.steps.push(extended(&line, &[("name", &self.names[index]), ("batch", &json)]));
        self.tasks += batch.tasks.len();
        self.drawn += drawn;
        self.faults.extend(faults);
    }

    /// The number of tasks drawn and the batch's JSON, in at most `room` bytes. The closest decisions come first.
    fn batch(
        &self,
        batch: &Decided,
        names: &Names,
        texts: &Texts,
        faults: &[Finding],
        room: usize,
    ) -> Option<(usize, String)> {
        let super::ReportOptions { select, accept, close } = batch.options;
        let head = json!({
            "faults": faults,
            "options": {
                "budget": select.budget,
                "bridgeHorizon": select.bridge_horizon,
                "continuationHorizon": select.continuation_horizon,
                "minScore": select.min_score,
                "margin": accept.margin,
                "close": close,
                "selector": batch.own_selector,
                "acceptor": batch.own_acceptor,
                "rankBy": batch.rank_by.words(),
            },
            "totals": totals(batch, (room / 500).clamp(10, 2000)),
        });
        let mut left = room.checked_sub(embedded(&head).len() + 32)?;
        // The list takes at most a third.
        let for_drawings = left - left / 3;
        let mut fits = |entry: Value, reserved: usize| {
            let entry = embedded(&entry);
            left = left.checked_sub(entry.len() + 1).filter(|&after| after >= reserved)?;
            Some(entry)
        };
        let slacks: Vec<f64> = batch.tasks.iter().map(|task| batch.least_slack(task)).collect();
        let mut order: Vec<usize> = (0..batch.tasks.len()).collect();
        order.sort_by(|&a, &b| slacks[a].total_cmp(&slacks[b]));
        let list = |&task: &usize| listing(batch, task, names.of_task(batch.tasks[task].name));
        let listed: Vec<String> = order.iter().map_while(|task| fits(list(task), for_drawings)).collect();
        let draw =
            |&task: &usize| Drawing::new(batch, &batch.tasks[task]).json(texts, |state| self.stays.of(batch, state));
        let drawn: Vec<String> = order[..listed.len()].iter().map_while(|task| fits(draw(task), 0)).collect();
        Some((drawn.len(), extended(&head, &[("listed", &array(&listed)), ("drawn", &array(&drawn))])))
    }

    pub fn finish(self) -> Report {
        let head =
            json!({"version": env!("CARGO_PKG_VERSION"), "meanings": self.meanings, "longest": self.stays.longest()});
        let scripts = [
            include_str!("page/dom.js"),
            include_str!("page/names.js"),
            include_str!("page/batch.js"),
            include_str!("page/list.js"),
            include_str!("page/graph.js"),
            include_str!("page/task.js"),
            include_str!("page/run.js"),
            include_str!("page/page.js"),
        ];
        let html = format!(
            include_str!("page/page.html"),
            style = include_str!("page/page.css"),
            data = extended(&head, &[("steps", &array(&self.steps))]),
            script = scripts.concat()
        );
        Report { html, tasks: self.tasks, drawn: self.drawn, faults: self.faults }
    }
}

/// Records with the same fields, as a list for each field. `records` in dom.js undoes this.
pub(super) fn columns(records: impl IntoIterator<Item = Value>) -> Value {
    let mut columns = Map::new();
    for record in records {
        let Value::Object(record) = record else { unreachable!("a record is an object") };
        for (field, value) in record {
            columns.entry(field).or_insert(json!([])).as_array_mut().expect("a column is a list").push(value);
        }
    }
    columns.into()
}

/// JSON that cannot end the `<script>` element that holds it.
fn embedded(value: &impl serde::Serialize) -> String {
    let mut json = String::new();
    push_json(&mut json, value);
    json.replace('<', r"\u003c")
}

fn array(items: &[String]) -> String {
    format!("[{}]", items.join(","))
}

/// An `object` that is not empty, with more fields whose values are JSON already.
fn extended(object: &Value, fields: &[(&str, &str)]) -> String {
    let mut json = embedded(object);
    json.pop();
    json.extend(fields.iter().map(|(name, value)| format!(r#","{name}":{value}"#)));
    json + "}"
}
