//! Puts the steps into one page, and keeps it under 10 MB.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::Report;
use super::decided::Decided;
use super::drawing::{Drawing, listing};
use super::names::Names;
use super::run::{Choices, step_line, unfinished_line};
use super::story::{Texts, meaning};
use super::totals::totals;
use crate::base::text::push_json;
use crate::check::{Finding, suspect_faults, unjudged_alignment, warnings};
use crate::{Candidate, Verdict};

/// The bytes for the steps and the metrics. The rest of a page is under 0.2 MB.
const DATA_BYTES: usize = 9_600_000;
/// The most that a step's line in the table of the run can take, without its name.
const LINE_BYTES: usize = 400;

/// What the page shows of a step besides its decisions.
#[derive(Default)]
pub(super) struct Details {
    pub texts: Texts,
    /// Each response's `success`, or nothing.
    pub success: Vec<Option<bool>>,
    pub unfinished: bool,
    /// The arguments with which `explain` reads the step, if it can.
    pub explain: Option<Vec<String>>,
}

pub(super) struct Page {
    /// Each step's name, as JSON.
    names: Vec<String>,
    /// Each step so far, as JSON.
    steps: Vec<String>,
    /// The bytes left for the batches of the steps to come. Room for each step's line in the table of the run has
    /// already been set aside.
    room_bytes: usize,
    /// Whether the page opens on the overview of a run, and not on its only step.
    is_run: bool,
    /// The charts of the run's own metrics, as JSON.
    metrics: String,
    choices: Choices,
    meanings: BTreeMap<Verdict, &'static str>,
    tasks: usize,
    drawn: usize,
    faults: Vec<Finding>,
}

impl Page {
    /// None if the steps' names and lines alone would not fit.
    pub fn new(names: &[String], metrics: Option<Value>) -> Option<Self> {
        let is_run = names.len() > 1 || metrics.is_some();
        let (names, metrics): (Vec<String>, _) = (names.iter().map(embedded).collect(), embedded(&metrics));
        let line_bytes: usize = names.iter().map(|name| name.len() + LINE_BYTES).sum();
        let room_bytes = DATA_BYTES.checked_sub(line_bytes + metrics.len())?;
        let (steps, choices, meanings, faults) = Default::default();
        Some(Self { names, steps, room_bytes, is_run, metrics, choices, meanings, tasks: 0, drawn: 0, faults })
    }

    pub fn is_run(&self) -> bool {
        self.is_run
    }

    /// Adds the next step, whose rollouts the loop is still playing.
    pub fn add_playing(&mut self) {
        let mut line = unfinished_line();
        line["playing"] = json!(true);
        self.push(&line, "null");
    }

    /// Adds the next step. It may take an even share of the room, and what it leaves goes to the later ones.
    pub fn add(&mut self, batch: &Decided, details: &Details) {
        let (index, names) = (self.steps.len(), Names::new(batch.tasks.iter().map(|task| task.name)));
        if self.is_run && !details.unfinished {
            self.choices.add(index, batch, &names, &details.texts);
        }
        self.meanings.extend(batch.decisions.iter().map(|decision| (decision.verdict, meaning(decision.verdict))));
        let faults = suspect_faults(batch.rollouts, batch.trials);
        let unjudged = if faults.is_empty() { unjudged_alignment(batch.rollouts) } else { None };

        let mut line =
            if details.unfinished { unfinished_line() } else { step_line(batch, &details.success, &self.choices) };
        line["faults"] = json!(faults.len());
        line["unjudged"] = json!(unjudged.is_some());

        // Many right batches get this note, so it goes without its place, whose path says who made the page.
        let unjudged = unjudged.map(
            |note| json!({"title": note.title, "reason": note.first.map(|(_, reason)| reason), "advice": note.advice}),
        );
        let warnings: Vec<String> = warnings(batch.rollouts, batch.trials).iter().map(ToString::to_string).collect();
        let head = json!({"faults": faults, "unjudged": unjudged, "warnings": warnings, "explain": details.explain});
        let share_bytes = self.room_bytes / (self.names.len() - index);
        let (drawn, json) = self.batch(batch, &names, details, head, share_bytes).unwrap_or((0, "null".into()));
        self.push(&line, &json);
        self.tasks += batch.tasks.len();
        self.drawn += drawn;
        self.faults.extend(faults);
    }

    fn push(&mut self, line: &Value, batch_json: &str) {
        self.room_bytes = self.room_bytes.saturating_sub(batch_json.len());
        self.steps.push(extended(line, &[("name", &self.names[self.steps.len()]), ("batch", batch_json)]));
    }

    /// The number of tasks drawn, and the batch's JSON: `head`, and as much more as fits `room_bytes`.
    /// The tasks with the closest decisions come first.
    fn batch(
        &self,
        batch: &Decided,
        names: &Names,
        details: &Details,
        mut head: Value,
        room_bytes: usize,
    ) -> Option<(usize, String)> {
        let super::ReportOptions { select, accept, close } = batch.options;
        head["options"] = json!({
                "budget": select.budget,
                "bridgeHorizon": select.bridge_horizon,
                "continuationHorizon": select.continuation_horizon,
                "minScore": select.min_score,
                "margin": accept.margin,
                "close": close,
                "selector": batch.own_selector,
                "acceptor": batch.own_acceptor,
                "rankBy": batch.rank_by.words(),
        });
        let slider_stops = (room_bytes / 500).clamp(10, 2000);
        head["totals"] = totals(batch, slider_stops);
        let mut left = room_bytes.checked_sub(embedded(&head).len() + 32)?;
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
        let stay = |state: &Candidate| self.choices.stay(batch, state).filter(|_| !details.unfinished);
        let draw = |&task: &usize| Drawing::new(batch, &batch.tasks[task], &details.texts).json(stay);
        let drawn: Vec<String> = order[..listed.len()].iter().map_while(|task| fits(draw(task), 0)).collect();
        Some((drawn.len(), extended(&head, &[("listed", &array(&listed)), ("drawn", &array(&drawn))])))
    }

    pub fn finish(self) -> Report {
        let head = json!({"version": env!("CARGO_PKG_VERSION"), "meanings": self.meanings, "isRun": self.is_run, "choices": self.choices.json()});
        let scripts = [
            include_str!("page/dom.js"),
            include_str!("page/names.js"),
            include_str!("page/batch.js"),
            include_str!("page/list.js"),
            include_str!("page/graph.js"),
            include_str!("page/task.js"),
            include_str!("page/metrics.js"),
            include_str!("page/run.js"),
            include_str!("page/page.js"),
        ];
        let html = format!(
            include_str!("page/page.html"),
            style = include_str!("page/page.css"),
            data = extended(&head, &[("metrics", &self.metrics), ("steps", &array(&self.steps))]),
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
