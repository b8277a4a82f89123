//! One self-contained HTML page that shows a batch's scores and decisions. See docs/report.md.
//!
//! ```
//! use frontier_opd::io::{Needs, ReadOptions, read_rollouts, read_trials};
//! use frontier_opd::report::{ReportOptions, report};
//!
//! let options = ReadOptions { needs: Needs::States, ..ReadOptions::default() };
//! let rollouts = read_rollouts(&["examples/data/rollouts.jsonl"], &options)?;
//! let trials = read_trials(&["examples/data/trials.jsonl"], &options)?;
//! let page = report(&rollouts, &trials, &ReportOptions::default())?;
//! assert!(page.html.starts_with("<!doctype html>") && page.drawn == 8);
//! # Ok::<(), frontier_opd::Error>(())
//! ```

mod batch;
mod task;

use serde_json::json;

use crate::base::text::push_json;
use crate::check::{Finding, suspect_faults};
use crate::io::{self, Response, TrialRecord};
use crate::{AcceptOptions, Error, Result, SelectOptions};

/// Bytes for the list of tasks, and for that list and their drawings together. The rest of a page is under 0.3 MB.
const LIST_BYTES: usize = 3_000_000;
const TASK_BYTES: usize = 9_000_000;

/// Options of [`report`].
#[derive(Clone, Copy, Debug)]
pub struct ReportOptions {
    /// How states are chosen.
    pub select: SelectOptions,
    /// How trials are judged.
    pub accept: AcceptOptions,
    /// A decision is marked as close if a change of this many nats a token could turn it. Default 0.02.
    pub close: f64,
}

impl Default for ReportOptions {
    fn default() -> Self {
        Self { select: SelectOptions::default(), accept: AcceptOptions::default(), close: 0.02 }
    }
}

/// A page, and how much of the batch is on it.
#[derive(Clone, Debug)]
pub struct Report {
    /// The page: under 10 MB, with nothing to fetch.
    pub html: String,
    /// The tasks of the batch. Its totals and charts cover them all.
    pub tasks: usize,
    /// The tasks that are drawn: those with the closest decisions, if not all fit.
    pub drawn: usize,
    /// Faults that would stop selection. The page opens with them.
    pub faults: Vec<Finding>,
}

/// Selects, judges and draws. The rollouts must have been read with [`Needs::States`](io::Needs::States).
pub fn report(rollouts: &[Response], trials: &[TrialRecord], options: &ReportOptions) -> Result<Report> {
    if !(options.close >= 0.0 && options.close.is_finite()) {
        return Err(Error::Argument(format!("close must be a finite number, 0 or more, not {}", options.close)));
    }
    let every_state = io::select(rollouts, &SelectOptions { budget: usize::MAX, min_score: None, ..options.select })?;
    let chosen = io::select(rollouts, &options.select)?;
    let decisions = io::accept(rollouts, trials, &options.accept)?;
    let visits = crate::dataset::decide::occurrences(rollouts)?;
    let reasons = crate::ineligibility(&visits, &options.select)?;
    let batch = task::Batch { rollouts, visits: &visits, reasons: &reasons, trials, decisions: &decisions, options };
    let tasks = batch.tasks(&every_state, &chosen);

    let mut closest_first: Vec<usize> = (0..tasks.len()).collect();
    closest_first.sort_by(|&a, &b| tasks[a].closest.total_cmp(&tasks[b].closest));
    let mut used = 0;
    let mut fits = |json: String, limit| (used + json.len() + 8 <= limit).then(|| (used += json.len() + 8, json).1);
    let listed: Vec<String> =
        closest_first.iter().map_while(|&task| fits(embedded(&tasks[task].summary(task)), LIST_BYTES)).collect();
    let drawn: Vec<String> = closest_first[..listed.len()]
        .iter()
        .map_while(|&task| fits(embedded(&batch.drawing(&tasks[task])), TASK_BYTES))
        .collect();

    let faults = suspect_faults(rollouts, trials);
    let head = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "faults": faults,
        "options": {
            "budget": options.select.budget,
            "bridgeHorizon": options.select.bridge_horizon,
            "continuationHorizon": options.select.continuation_horizon,
            "minScore": options.select.min_score,
            "margin": options.accept.margin,
            "close": options.close,
        },
        "batch": batch::summary(&batch, &tasks, &chosen),
    });
    let data =
        format!(r#"{{"head":{},"listed":[{}],"drawn":[{}]}}"#, embedded(&head), listed.join(","), drawn.join(","));
    let scripts = [include_str!("dom.js"), include_str!("batch.js"), include_str!("task.js"), include_str!("page.js")];
    let html =
        format!(include_str!("page.html"), style = include_str!("page.css"), data = data, script = scripts.concat());
    Ok(Report { html, tasks: tasks.len(), drawn: drawn.len(), faults })
}

/// JSON that cannot end the `<script>` element that holds it.
fn embedded(value: &impl serde::Serialize) -> String {
    let mut json = String::new();
    push_json(&mut json, value);
    json.replace('<', r"\u003c")
}

/// To four digits, which is what the page shows. NaN stays, and becomes null.
fn rounded(value: f64) -> f64 {
    if value.abs() >= 0.001 { (value * 1e4).round() / 1e4 } else { format!("{value:.1e}").parse().unwrap_or(value) }
}
