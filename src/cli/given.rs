//! The files and folders on a command line, as rollouts and trials, and the rules to decide them by.

use std::path::{Path, PathBuf};

use crate::io::{Fields, GivenRules, Input, Recorded, Table, holds_trials};
use crate::report::steps_in;
use crate::{AcceptOptions, Decision, Error, Result, SelectOptions};

/// Whether a command reads trials.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trials {
    None,
    Optional,
    Required,
    /// Optional, and folders are the steps of a run, or hold them. The run may still be playing one.
    OfSteps,
}

#[derive(Default)]
pub struct Given {
    /// All the rollouts, in the order given.
    pub rollouts: Vec<Input>,
    pub trials: Vec<Input>,
    /// The `metrics.jsonl` of the run, if a run's folder is all that was given.
    pub metrics: Option<PathBuf>,
    folders: Vec<Recorded>,
    has_files: bool,
    /// The loop's folders from which files were named one by one, and so without their rules.
    bypassed: Vec<Recorded>,
}

/// Which of a run's decisions a command shows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shown {
    Selection,
    Acceptance,
    Both,
}

impl Given {
    /// Tells rollouts from trials by each file's first record. The last of several is trials if that cannot tell, or if
    /// trials are required and no folder has any.
    pub fn new(paths: &[PathBuf], fields: &Fields, wanted: Trials) -> Result<Self> {
        let mut given = Self::default();
        for (index, path) in paths.iter().enumerate() {
            if path != Path::new("-") && path.is_dir() {
                let (folders, metrics) =
                    if wanted == Trials::OfSteps { steps_in(path)? } else { (vec![Recorded::folder(path)?], None) };
                given.metrics = metrics.filter(|_| paths.len() == 1);
                for folder in folders {
                    if folder.is_still_playing() && wanted != Trials::OfSteps {
                        return Err(folder.unfinished_error());
                    }
                    given.rollouts.extend_from_slice(&folder.rollouts);
                    given.trials.extend(folder.trials.iter().filter(|_| wanted != Trials::None).cloned());
                    given.folders.push(folder);
                }
                continue;
            }
            let is_last = index > 0 && index + 1 == paths.len();
            let is_trials = match wanted {
                Trials::None => false,
                Trials::Required if is_last && given.folders.is_empty() => true,
                _ => holds_trials(path, fields).unwrap_or(is_last),
            };
            if is_trials { &mut given.trials } else { &mut given.rollouts }.push(Input::file(path));
            given.has_files = true;
            if let Some(folder) = path.parent().filter(|_| path.ends_with("rollouts.jsonl")) {
                // This is only for a remark, so a folder that cannot be read is no error.
                given.bypassed.extend(Recorded::folder(folder).ok());
            }
        }
        if let Some(playing) = given.folders.first().filter(|_| given.rollouts.is_empty()) {
            return Err(playing.unfinished_error());
        }
        if given.rollouts.is_empty() || (wanted == Trials::Required && given.trials.is_empty()) {
            return Err(Error::Argument(
                "give the rollouts first, and then the trials; or a folder of the loop".into(),
            ));
        }
        Ok(given)
    }

    /// The files that will be read.
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.rollouts.iter().chain(&self.trials).filter_map(Input::path).chain(&self.metrics)
    }

    /// Whether the data is all from the loop, which was told to skip invalid responses.
    pub fn skips_invalid(&self) -> bool {
        !self.has_files && self.folders.iter().any(|folder| folder.skip_invalid)
    }

    pub fn select(&self, flags: GivenRules) -> Result<SelectOptions> {
        self.agreed(flags, GivenRules::select)
    }

    pub fn accept(&self, flags: GivenRules) -> Result<AcceptOptions> {
        self.agreed(flags, GivenRules::accept)
    }

    /// The options that the flags give, and the folders' runs where the flags are silent.
    fn agreed<T: PartialEq>(&self, flags: GivenRules, options: fn(&GivenRules) -> T) -> Result<T> {
        let of = |folder: &Recorded| options(&flags.or(folder.rules));
        let Some(first) = self.folders.first() else { return Ok(options(&flags)) };
        match self.folders.iter().find(|folder| of(folder) != of(first)) {
            Some(other) => {
                Err(other.error(format!("this run had other rules than {}: give them as flags", first.name)))
            }
            None => Ok(of(first)),
        }
    }

    /// Several folders as the steps of a run, or else everything as one batch.
    pub fn steps(&self, flags: GivenRules) -> Result<Vec<Recorded>> {
        let steps = match &self.folders[..] {
            [] => vec![Recorded::new("", self.rollouts.clone(), self.trials.clone())],
            _ if self.has_files => return Err(Error::Argument("give either folders of the loop or files".into())),
            folders => folders.to_vec(),
        };
        Ok(steps.into_iter().map(|step| step.overridden(flags)).collect())
    }

    /// Half a pool looks like a whole one to the trainer.
    pub fn refuse_unfinished(&self) -> Result<()> {
        self.folders.iter().find(|folder| folder.unfinished).map_or(Ok(()), |folder| Err(folder.unfinished_error()))
    }

    /// A sentence for the summary, if any run has not finished.
    pub fn unfinished(&self) -> String {
        let names: Vec<&str> =
            self.folders.iter().filter(|folder| folder.unfinished).map(|folder| &*folder.name).collect();
        match names[..] {
            [] => String::new(),
            [name] => format!(" The run in {name} has not finished."),
            _ => format!(" The runs in {} have not finished.", names.join(", ")),
        }
    }

    /// A decision for each of the table's trials, which are these. A run's own acceptor keeps its gains.
    pub fn decide(&self, table: &Table, rules: &AcceptOptions) -> Result<Vec<Decision>> {
        let mut decisions = table.accept(rules)?;
        let Some(with_acceptor) = self.folders.iter().find(|folder| folder.gains.is_some()) else {
            return Ok(decisions);
        };
        let mut first = 0;
        for (index, folder) in self.folders.iter().enumerate() {
            let Some(gains) = folder.gains.as_ref().filter(|_| !self.has_files) else {
                return Err(with_acceptor.error("this run had its own acceptor, so give it only with others that did"));
            };
            // The last folder gets all the trials that are left, so that a surplus is noticed.
            let is_last = index + 1 == self.folders.len();
            let end = if is_last { decisions.len() } else { decisions.len().min(first + gains.trials()) };
            folder.apply_own_gains(&table.trials()[first..end], &mut decisions[first..end], rules)?;
            first = end;
        }
        Ok(decisions)
    }

    /// A sentence for the summary, if the gains are those of a run's own acceptor.
    pub fn own_gains(&self) -> &'static str {
        let has_acceptor = self.folders.iter().any(|folder| folder.gains.is_some());
        if has_acceptor { " The gains are those of the run's own acceptor." } else { "" }
    }

    /// A sentence for the summary, if what is `shown` does not follow rules of its own that a run decided by.
    pub fn own_rules_set_aside(&self, shown: Shown, flags: GivenRules) -> String {
        let of_files =
            self.bypassed.iter().map(|run| run.own_rules(shown != Shown::Acceptance, shown != Shown::Selection));
        let of_folders = self.folders.iter().map(|run| match shown {
            Shown::Selection => run.own_rules(true, false),
            Shown::Both if flags.selects_anew() && run.frontier.is_some() => vec!["its own selector"],
            _ => Vec::new(),
        });
        let set_aside = of_files.chain(of_folders).find(|rules| !rules.is_empty());
        set_aside.map_or(String::new(), |rules| {
            format!(" These are not the run's own decisions, which it made by {}.", rules.join(" and "))
        })
    }
}
