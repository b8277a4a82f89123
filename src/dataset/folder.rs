//! The folder that the bridge loop saves: its rollouts and trials, and the rules that it decided by.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::base::place::Place;
use crate::checks::TrialRecord;
use crate::formats::{Input, display_name};
use crate::records::Name;
use crate::{AcceptOptions, Decision, Error, Result, SelectOptions, TurnId};

/// The latest `format` of `run.json`. In 1, each response holds its whole prompt, and there is no acceptor.
const FORMAT: u64 = 2;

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

    /// Whether any rule of selection is given.
    pub(crate) fn selects_anew(self) -> bool {
        Self { margin: None, ..self } != Self::default()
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
    /// Those of `rules` that the caller gave, and not the loop.
    pub(crate) overrides: GivenRules,
    pub(crate) skip_invalid: bool,
    pub(crate) unfinished: bool,
    /// The visits that a selector other than the method's chose.
    pub(crate) frontier: Option<Vec<ChosenVisit>>,
    pub(crate) rank_by: RankBy,
    /// The gains that an acceptor other than the method's gave.
    pub(crate) gains: Option<OwnGains>,
}

/// What a run ranked its states by.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RankBy {
    #[default]
    Disagreement,
    ReverseKl,
    Entropy,
}

impl RankBy {
    /// The field in which the loop saved each response's value. Disagreement is computed, and has none.
    pub fn field(self) -> Option<&'static str> {
        match self {
            Self::Disagreement => None,
            Self::ReverseKl => Some("reverse_kl"),
            Self::Entropy => Some("entropy"),
        }
    }

    pub fn words(self) -> &'static str {
        match self {
            Self::Disagreement => "disagreement",
            Self::ReverseKl => "the exact reverse KL",
            Self::Entropy => "the student's entropy",
        }
    }
}

/// What a run's own acceptor gave each of its trials, in their order.
#[derive(Clone)]
pub(crate) struct OwnGains {
    verdicts: Vec<SavedVerdict>,
    /// The H of the windows that it was shown.
    continuation_horizon: usize,
}

impl OwnGains {
    #[cfg(feature = "cli")]
    pub fn trials(&self) -> usize {
        self.verdicts.len()
    }
}

/// A line of `verdicts.jsonl`.
#[derive(Clone, Deserialize)]
struct SavedVerdict {
    task: Name,
    trajectory: Name,
    turn: i64,
    gain: Option<f64>,
}

/// A line of `frontier.jsonl`.
#[derive(Clone, Deserialize)]
pub(crate) struct ChosenVisit {
    pub row: usize,
    /// The selector's own score, or else that of the visit's state.
    pub score: Option<f64>,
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
    #[serde(default)]
    rank_by: RankBy,
    selector: Option<String>,
    acceptor: Option<String>,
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
            recorded = recorded.described(&read("run.json")?, read)?;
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

    /// Takes on what a loop's `run.json` says. `read` gives its `frontier.jsonl` or `verdicts.jsonl`, if one is needed.
    pub fn described(self, run: &[u8], read: impl Fn(&str) -> Result<Vec<u8>>) -> Result<Self> {
        let run: Description = serde_json::from_slice(run).map_err(|error| self.damaged("run.json", error))?;
        if run.format.is_some_and(|format| !(1..=FORMAT).contains(&format)) {
            return Err(self.error("a later release of the loop saved this"));
        }
        if run.teacher == Some(false) {
            return Err(self.error("this run had no teacher, so it has no log-probs to score"));
        }
        // A run that is still playing its rollouts has saved no lists.
        let has_lists = !self.rollouts.is_empty();
        let frontier = match run.selector {
            Some(_) if has_lists => Some(self.lines("frontier.jsonl", &read)?),
            _ => None,
        };
        let gains = match run.acceptor {
            Some(_) if has_lists => Some(OwnGains {
                verdicts: self.lines("verdicts.jsonl", &read)?,
                continuation_horizon: run.rules.accept().continuation_horizon,
            }),
            _ => None,
        };
        let (skip_invalid, unfinished) = (run.on_invalid.as_deref() == Some("skip"), run.finished == Some(false));
        Ok(Self { rules: run.rules, skip_invalid, unfinished, frontier, rank_by: run.rank_by, gains, ..self })
    }

    fn lines<T: DeserializeOwned>(&self, name: &str, read: impl Fn(&str) -> Result<Vec<u8>>) -> Result<Vec<T>> {
        let text = read(name)?;
        let lines = serde_json::Deserializer::from_slice(&text).into_iter().collect::<Result<_, _>>();
        lines.map_err(|error| self.damaged(name, error))
    }

    fn damaged(&self, name: &str, error: serde_json::Error) -> Error {
        self.error(format!("{name} is damaged: {error}"))
    }

    /// Decides this batch's `trials` again by the gains of the run's own acceptor, if it had one.
    pub(crate) fn apply_own_gains(
        &self,
        trials: &[TrialRecord],
        decisions: &mut [Decision],
        rules: &AcceptOptions,
    ) -> Result<()> {
        let Some(OwnGains { verdicts, continuation_horizon }) = &self.gains else { return Ok(()) };
        if rules.continuation_horizon != *continuation_horizon {
            return Err(self.error(format!(
                "the run's own acceptor judged continuations of {continuation_horizon} turns, so its gains say nothing \
                of others. To judge by agreement, give rollouts.jsonl and trials.jsonl in place of the folder"
            )));
        }
        let mismatch =
            || self.error("verdicts.jsonl, which has the gains of the run's own acceptor, is of other trials");
        if verdicts.len() != trials.len() {
            return Err(mismatch());
        }
        for ((saved, trial), decision) in verdicts.iter().zip(trials).zip(decisions) {
            let start = TurnId::new(saved.task.id(), saved.trajectory.id(), saved.turn);
            if start != trial.start() || saved.gain.is_some() != decision.gain.is_some() {
                return Err(mismatch());
            }
            *decision = decision.with_gain(saved.gain.unwrap_or(f64::NAN), rules.margin);
        }
        Ok(())
    }

    /// The rules of the run's own that its rows alone do not show, such as "its own acceptor".
    #[cfg(feature = "cli")]
    pub(crate) fn own_rules(&self, of_selection: bool, of_acceptance: bool) -> Vec<&'static str> {
        let ranking = (of_selection && self.rank_by != RankBy::Disagreement).then(|| self.rank_by.words());
        let selector = (of_selection && self.frontier.is_some()).then_some("its own selector");
        let acceptor = (of_acceptance && self.gains.is_some()).then_some("its own acceptor");
        [ranking, selector, acceptor].into_iter().flatten().collect()
    }

    /// Lets `rules` override the loop's. Any rule of selection also sets aside the choice of the loop's own selector.
    pub fn overridden(self, rules: GivenRules) -> Self {
        let frontier = self.frontier.filter(|_| !rules.selects_anew());
        Self { rules: rules.or(self.rules), overrides: rules.or(self.overrides), frontier, ..self }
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
