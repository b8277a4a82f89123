//! The HTML report.

use std::path::PathBuf;

use frontier_opd::Result;
use frontier_opd::io::{AsInput, Destination, GivenRules, Recorded};
use frontier_opd::report::{StepsOptions, report_steps, steps_in};
use pyo3::prelude::*;

use crate::input::Input;
use crate::reading::Reading;

/// A folder of the loop, or `_report._Batch`.
#[derive(FromPyObject)]
pub enum GivenBatch {
    Folder(PathBuf),
    Batch { name: String, rollouts: Vec<Input>, trials: Vec<Input>, run: String, frontier: String, verdicts: String },
}

impl GivenBatch {
    /// The steps that this stands for, and the `metrics.jsonl` beside them.
    fn recorded(self) -> Result<(Vec<Recorded>, Option<PathBuf>)> {
        match self {
            Self::Folder(path) => steps_in(&path),
            Self::Batch { name, rollouts, trials, run, frontier, verdicts } => {
                let [rollouts, trials] = [rollouts, trials].map(|given| given.iter().map(Input::to_input).collect());
                let read =
                    |file: &str| Ok(if file == "frontier.jsonl" { &frontier } else { &verdicts }.clone().into_bytes());
                Ok((vec![Recorded::new(&name, rollouts, trials).described(run.as_bytes(), read)?], None))
            }
        }
    }
}

/// `_report._Wishes`.
#[derive(FromPyObject)]
pub struct Wishes {
    output: Option<PathBuf>,
    text: bool,
    close: Option<f64>,
    budget: Option<usize>,
    min_score: Option<f64>,
    bridge_horizon: Option<usize>,
    continuation_horizon: Option<usize>,
    margin: Option<f64>,
}

/// The page, which is also written to `wishes.output`.
#[pyfunction]
pub fn report(given: Vec<GivenBatch>, reading: Reading, wishes: Wishes) -> PyResult<String> {
    let Wishes { output, text, close, budget, min_score, bridge_horizon, continuation_horizon, margin } = wishes;
    let rules = GivenRules { budget, min_score, bridge_horizon, continuation_horizon, margin };
    reading.run(move |read| {
        let (is_alone, mut steps, mut metrics) = (given.len() == 1, Vec::new(), None);
        for step in given {
            let (inside, beside) = step.recorded()?;
            steps.extend(inside.into_iter().map(|step| step.overridden(rules)));
            metrics = beside.filter(|_| is_alone);
        }
        let files = steps.iter().flat_map(Recorded::paths).chain(&read.meta).chain(&metrics);
        let destination = output.map(|path| Destination::for_page(Some(&path), files)).transpose()?;
        let options = StepsOptions { read, text, metrics, close: close.unwrap_or(StepsOptions::default().close) };
        let page = report_steps(steps, &options, |_, _| {})?.html;
        if let Some(mut destination) = destination {
            destination.put(&page)?;
            destination.commit()?;
        }
        Ok(page)
    })
}
