//! The files and folders on a command line, as rollouts and trials, and the rules to decide them by.

use std::path::{Path, PathBuf};

use crate::io::{Fields, GivenRules, Input, Recorded, holds_trials};
use crate::{AcceptOptions, Error, Result, SelectOptions};

/// Whether a command reads trials.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trials {
    None,
    Optional,
    Required,
    /// Optional, and folders are the steps of a run, which may still be playing one.
    OfSteps,
}

pub struct Given {
    /// All the rollouts, in the order given.
    pub rollouts: Vec<Input>,
    pub trials: Vec<Input>,
    folders: Vec<Recorded>,
    has_files: bool,
}

impl Given {
    /// Tells rollouts from trials by each file's first record. The last of several is trials if that cannot tell, or if
    /// trials are required and no folder has any.
    pub fn new(paths: &[PathBuf], fields: &Fields, wanted: Trials) -> Result<Self> {
        let mut given = Self { rollouts: Vec::new(), trials: Vec::new(), folders: Vec::new(), has_files: false };
        for (index, path) in paths.iter().enumerate() {
            if path != Path::new("-") && path.is_dir() {
                let folder = Recorded::folder(path)?;
                if folder.is_still_playing() && (wanted != Trials::OfSteps || paths.len() == 1) {
                    return Err(folder.unfinished_error());
                }
                given.rollouts.extend_from_slice(&folder.rollouts);
                given.trials.extend(folder.trials.iter().filter(|_| wanted != Trials::None).cloned());
                given.folders.push(folder);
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
        self.rollouts.iter().chain(&self.trials).filter_map(Input::path)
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

    /// A sentence for the summary, if a run has not finished.
    pub fn unfinished(&self) -> String {
        let first = self.folders.iter().find(|folder| folder.unfinished);
        first.map_or(String::new(), |folder| format!(" The run in {} has not finished.", folder.name))
    }

    /// A sentence for the summary of `select`, if a run chose its states in another way.
    pub fn own_selector(&self) -> String {
        let first = self.folders.iter().find(|folder| folder.frontier.is_some());
        first
            .map_or(String::new(), |folder| format!(" The run in {} chose others, with its own selector.", folder.name))
    }
}
