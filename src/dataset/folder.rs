//! The folder that the bridge loop saves: its rollouts and trials, and the rules that it decided by.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::base::place::Place;
use crate::formats::{Input, display_name};
use crate::records::Name;
use crate::{AcceptOptions, Error, Result, SelectOptions, TurnId};

/// The rules of selection and acceptance that someone has given. The others have their defaults.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub struct GivenRules {
    /// [`SelectOptions::budget`].
    pub budget: Option<usize>,
    /// [`SelectOptions::min_score`].
    pub min_score: Option<f64>,
    /// K, for selection and acceptance alike.
    pub bridge_horizon: Option<usize>,
    /// H, likewise.
    pub continuation_horizon: Option<usize>,
    /// [`AcceptOptions::margin`].
    pub margin: Option<f64>,
}

impl GivenRules {
    /// These rules, with `others` where they are silent.
    pub fn or(self, others: Self) -> Self {
        Self {
            budget: self.budget.or(others.budget),
            min_score: self.min_score.or(others.min_score),
            bridge_horizon: self.bridge_horizon.or(others.bridge_horizon),
            continuation_horizon: self.continuation_horizon.or(others.continuation_horizon),
            margin: self.margin.or(others.margin),
        }
    }

    /// The options of selection.
    pub fn select(&self) -> SelectOptions {
        let default = SelectOptions::default();
        SelectOptions {
            budget: self.budget.unwrap_or(default.budget),
            min_score: self.min_score,
            bridge_horizon: self.bridge_horizon.unwrap_or(default.bridge_horizon),
            continuation_horizon: self.continuation_horizon.unwrap_or(default.continuation_horizon),
        }
    }

    /// The options of acceptance.
    pub fn accept(&self) -> AcceptOptions {
        let default = AcceptOptions::default();
        AcceptOptions {
            margin: self.margin.unwrap_or(default.margin),
            bridge_horizon: self.bridge_horizon,
            continuation_horizon: self.continuation_horizon.unwrap_or(default.continuation_horizon),
        }
    }
}

/// The rollouts and trials of one batch, not yet read, and what the loop that played them has said of them.
#[derive(Clone, Default)]
pub struct Recorded {
    /// The batch's name among the steps of a run. For a folder, its path.
    pub name: String,
    /// The rollouts.
    pub rollouts: Vec<Input>,
    /// The trials, if there are any.
    pub trials: Vec<Input>,
    /// The rules to decide by.
    pub rules: GivenRules,
    pub(crate) skip_invalid: bool,
    pub(crate) unfinished: bool,
    /// The visits that a selector other than the method's chose.
    pub(crate) frontier: Option<Vec<ChosenVisit>>,
}

/// A line of `frontier.jsonl`.
#[derive(Clone, Deserialize)]
pub(crate) struct ChosenVisit {
    pub row: usize,
    task: Name,
    trajectory: Name,
    turn: i64,
}

impl ChosenVisit {
    pub fn is(&self, id: TurnId) -> bool {
        id == TurnId::new(self.task.id(), self.trajectory.id(), self.turn)
    }
}

/// What the commands need of `run.json`. A folder without that file has finished, and used the default rules.
#[derive(Default, Deserialize)]
struct Description {
    format: Option<u64>,
    finished: Option<bool>,
    teacher: Option<bool>,
    selector: Option<String>,
    on_invalid: Option<String>,
    #[serde(flatten)]
    rules: GivenRules,
}

impl Recorded {
    /// A batch that no loop has described.
    pub fn new(name: &str, rollouts: Vec<Input>, trials: Vec<Input>) -> Self {
        Self { name: name.into(), rollouts, trials, ..Self::default() }
    }

    /// The batch in a folder that the loop saved. It has no rollouts while the loop is still playing them.
    pub fn folder(folder: &Path) -> Result<Self> {
        let read = |name: &str| {
            let path = folder.join(name);
            std::fs::read(&path).map_err(|source| Error::Io { path: display_name(&path).to_string(), source })
        };
        let present = |name: &str| Some(folder.join(name)).filter(|path| path.exists()).map(Input::file);
        let (rollouts, trials) = (present("rollouts.jsonl"), present("trials.jsonl"));
        let mut recorded = Self::new(&display_name(folder), Vec::from_iter(rollouts), Vec::from_iter(trials));
        if present("run.json").is_some() {
            recorded = recorded.described(&read("run.json")?, || read("frontier.jsonl"))?;
        }
        if recorded.rollouts.is_empty() && !recorded.unfinished {
            return Err(recorded.error("this is a folder, but not one of the loop's: it has no rollouts.jsonl"));
        }
        Ok(recorded)
    }

    /// The files that will be read.
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.rollouts.iter().chain(&self.trials).filter_map(Input::path)
    }

    /// Takes on what a loop's `run.json` says. `frontier` gives its `frontier.jsonl`, if that is needed.
    pub fn described(self, run: &[u8], frontier: impl FnOnce() -> Result<Vec<u8>>) -> Result<Self> {
        let damaged = |name: &str, error| self.error(format!("{name} is damaged: {error}"));
        let run: Description = serde_json::from_slice(run).map_err(|error| damaged("run.json", error))?;
        if run.format.is_some_and(|format| format != 1) {
            return Err(self.error("a later release of the loop saved this"));
        }
        if run.teacher == Some(false) {
            return Err(self.error("this run had no teacher, so it has no log-probs to score"));
        }
        let frontier = match run.selector {
            Some(_) if !self.rollouts.is_empty() => {
                let lines = frontier()?;
                let visits = serde_json::Deserializer::from_slice(&lines).into_iter().collect::<Result<_, _>>();
                Some(visits.map_err(|error| damaged("frontier.jsonl", error))?)
            }
            _ => None,
        };
        let (skip_invalid, unfinished) = (run.on_invalid.as_deref() == Some("skip"), run.finished == Some(false));
        Ok(Self { rules: run.rules, skip_invalid, unfinished, frontier, ..self })
    }

    /// Lets `rules` override the loop's. Any rule of selection also sets aside the choice of the loop's own selector.
    pub fn overridden(self, rules: GivenRules) -> Self {
        let selects_anew = GivenRules { margin: None, ..rules } != GivenRules::default();
        Self { rules: rules.or(self.rules), frontier: self.frontier.filter(|_| !selects_anew), ..self }
    }

    pub(crate) fn is_still_playing(&self) -> bool {
        self.unfinished && self.rollouts.is_empty()
    }

    pub(crate) fn error(&self, cause: impl Into<crate::Cause>) -> Error {
        Place::whole(&self.name).error(cause)
    }

    pub(crate) fn unfinished_error(&self) -> Error {
        self.error("this run has not finished. The loop's run(folder, resume=True) carries it on")
    }
}

/// Puts folders whose names differ only in their numbers into the order of those, which a shell's `step-*` does not:
/// it has `step-10` before `step-2`. Any others keep the order that they were given in.
pub(crate) fn sort_steps(steps: &mut [Recorded]) {
    let words = |step: &Recorded| step.name.replace(|c: char| c.is_ascii_digit(), "");
    if steps.windows(2).all(|pair| words(&pair[0]) == words(&pair[1])) {
        steps.sort_by_cached_key(|step| {
            let numbers = step.name.split(|c: char| !c.is_ascii_digit());
            numbers.filter_map(|digits| digits.parse::<u128>().ok()).collect::<Vec<_>>()
        });
    }
}
