//! One self-contained HTML page that shows the scores and decisions of a batch, or of a run's steps. See docs/report.md.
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

mod command;
mod decided;
mod drawing;
#[cfg(feature = "cli")]
pub(crate) mod explain;
mod metrics;
mod names;
mod numbers;
mod page;
mod run;
mod step;
mod story;
mod totals;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use decided::Decided;
use page::{Details, Page};
use step::{Extras, LoadedBatch};

use crate::base::text::counted;
use crate::check::Finding;
use crate::dataset::folder::{Recorded, sort_steps};
use crate::io::{ReadOptions, Response, Table, TrialRecord};
use crate::{AcceptOptions, Error, Result, SelectOptions};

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

/// Options of [`report_steps`]. Each step has its own rules.
#[derive(Clone)]
pub struct StepsOptions {
    /// How to read the steps. `needs`, `keep` and the guard's options make no difference.
    pub read: ReadOptions,
    /// [`ReportOptions::close`].
    pub close: f64,
    /// Puts the observations, actions and tokens of the chosen states in the page.
    pub text: bool,
    /// The run's own `metrics.jsonl`, whose numbers are charted too.
    pub metrics: Option<PathBuf>,
}

impl Default for StepsOptions {
    fn default() -> Self {
        Self { read: ReadOptions::default(), close: ReportOptions::default().close, text: false, metrics: None }
    }
}

/// A page, and how much of the data is on it.
#[derive(Clone, Debug)]
pub struct Report {
    /// The page: under 10 MB, with nothing to fetch.
    pub html: String,
    /// The tasks, counted once for each step that has them. The page's totals and charts cover them all.
    pub tasks: usize,
    /// The tasks that are drawn: those with the closest decisions, if not all fit.
    pub drawn: usize,
    /// Faults that would stop selection. The page shows them first.
    pub faults: Vec<Finding>,
}

/// Selects, judges and draws. The rollouts must have been read with [`Needs::States`](crate::io::Needs::States).
pub fn report(rollouts: &[Response], trials: &[TrialRecord], options: &ReportOptions) -> Result<Report> {
    let mut page = Page::new(&[String::new()], None).expect("one step fits");
    let table = Table::unguarded(rollouts.to_vec(), trials.to_vec());
    page.add(&Decided::new(&table, *options, &Recorded::default(), &[])?, &Details::default());
    Ok(page.finish())
}

/// Reads and draws one batch, or several as the steps of a run. Only one is in memory at a time.
///
/// Steps whose names differ only in their numbers are put in the order of those. One that has not finished is
/// marked, and kept out of the charts. `each` sees every step that is read.
///
/// ```
/// use frontier_opd::io::Recorded;
/// use frontier_opd::report::report_steps;
///
/// let page = report_steps(vec![Recorded::folder("examples/data".as_ref())?], &Default::default(), |_, _| {})?;
/// assert_eq!(page.tasks, 8);
/// # Ok::<(), frontier_opd::Error>(())
/// ```
pub fn report_steps(
    mut steps: Vec<Recorded>,
    options: &StepsOptions,
    mut each: impl FnMut(&[Response], &[TrialRecord]),
) -> Result<Report> {
    if let Some(first) = steps.first().filter(|_| steps.iter().all(Recorded::is_still_playing)) {
        return Err(first.unfinished_error());
    }
    sort_steps(&mut steps);
    let too_many =
        || Error::Argument(format!("{} do not fit in one page: give every tenth", counted(steps.len(), "step")));
    let names = step_names(&steps)?;
    let metrics = options.metrics.as_deref().map(metrics::charts).transpose()?;
    let mut page = Page::new(&names, metrics).ok_or_else(too_many)?;
    let extras = Extras { text: options.text.then_some(&|_| true), success: page.is_run() };
    for (recorded, name) in steps.iter().zip(&names) {
        if recorded.is_still_playing() {
            page.add_playing();
            continue;
        }
        let step = LoadedBatch::read(recorded, &options.read, extras)?;
        let rules =
            ReportOptions { select: recorded.rules.select(), accept: recorded.rules.accept(), close: options.close };
        let explain = command::explain_arguments(recorded, name, &options.read);
        let details = Details { texts: step.texts, success: step.success, unfinished: recorded.unfinished, explain };
        let decided = Decided::new(&step.table, rules, recorded, &step.ranked_values)?;
        page.add(&decided, &details);
        each(step.table.rollouts(), step.table.trials());
    }
    Ok(page.finish())
}

/// The steps that `folder` stands for, and the `metrics.jsonl` beside them if there is one.
///
/// A folder of the loop is one step. A folder that holds such folders is a run, and they are its steps.
pub fn steps_in(folder: &Path) -> Result<(Vec<Recorded>, Option<PathBuf>)> {
    let is_step = |path: &Path| ["run.json", "rollouts.jsonl"].iter().any(|name| path.join(name).is_file());
    let mut inside: Vec<PathBuf> = Vec::new();
    if !is_step(folder) {
        let listing = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        inside = listing.map_err(|source| Error::Io { path: folder.display().to_string(), source })?;
        inside.retain(|path| is_step(path));
        inside.sort();
    }
    if inside.is_empty() {
        return Ok((vec![Recorded::folder(folder)?], None));
    }
    let steps = inside.iter().map(|path| Recorded::folder(path)).collect::<Result<_>>()?;
    Ok((steps, Some(folder.join("metrics.jsonl")).filter(|path| path.is_file())))
}

/// Names each step by the shortest ending of its path that tells the steps apart, such as `step-007`. The rest is left
/// out because pages get shared, and a full path can reveal who made one.
fn step_names(steps: &[Recorded]) -> Result<Vec<String>> {
    let paths: Vec<Vec<_>> =
        steps.iter().map(|step| Path::new(&step.name).iter().map(|part| part.to_string_lossy()).collect()).collect();
    let mut seen = HashSet::new();
    if let Some(repeated) = paths.iter().position(|path| !seen.insert(path)) {
        return Err(Error::Argument(format!("the step {} is given twice", steps[repeated].name)));
    }
    match paths.len() {
        0 => Err(Error::Argument("there are no steps to report on".into())),
        count => {
            let ends = |parts| paths.iter().map(|path| path[path.len().saturating_sub(parts)..].join("/")).collect();
            let distinct = |names: &Vec<String>| names.iter().collect::<HashSet<_>>().len() == count;
            let longest = paths.iter().map(Vec::len).max().unwrap_or(1);
            Ok((1..longest).map(ends).find(distinct).unwrap_or_else(|| ends(longest)))
        }
    }
}
