//! The one place where reading, scoring and the guard meet. `lib.rs` shows it as `io`.

pub(crate) mod check;
mod chunk;
pub(crate) mod decide;
pub(crate) mod destination;
pub(crate) mod distributed;
pub(crate) mod folder;
mod ordered;
pub(crate) mod pool;
mod prompts;
mod scan;
pub(crate) mod table;

use std::path::PathBuf;

use scan::Scan;
pub use scan::holds_trials;
use table::Table;

use crate::checks::{Keep, Kind, Response, TrialRecord};
use crate::formats::{AsInput, Cancel, Input, Progress, Warn, Watch};
use crate::records::{Fields, Needs, Role};
use crate::{Cause, Options, Place, Result};

/// How to read records.
#[derive(Clone, Default)]
pub struct ReadOptions {
    /// The device, the threads, and what to do about invalid values.
    pub scoring: Options,
    /// Which fields must be there. The guard runs unless this is [`Needs::Scores`].
    pub needs: Needs,
    /// What to keep besides scores.
    pub keep: Keep,
    /// The fields' names.
    pub fields: Fields,
    /// For each safetensors or npz file in turn, JSON Lines with a record for each of its responses.
    pub meta: Vec<PathBuf>,
    /// Gives the task 0 to records that have none.
    pub single_task: bool,
    /// Takes `valid_actions` and `replayable_prefix` as true where they are not given.
    pub assume_eligible: bool,
    /// Turns the guard, [`refuse_suspect`](crate::check::refuse_suspect), off.
    pub allow_suspect: bool,
    /// The kinds of fault that the guard lets pass, while it still stops on the others.
    pub allow: Vec<Kind>,
    /// Where to report progress.
    pub progress: Option<Progress>,
    /// Whom to ask whether to stop. The read then ends with [`Error::Cancelled`](crate::Error::Cancelled).
    pub cancel: Option<Cancel>,
    /// Whom to tell of data that can be used but looks wrong. By default, warnings go to standard error.
    pub warn: Option<Warn>,
}

impl ReadOptions {
    fn watch(&self) -> Watch {
        Watch { progress: self.progress.clone(), cancel: self.cancel.clone(), warn: self.warn.clone() }
    }
}

fn inputs(given: &[impl AsInput]) -> Vec<Input> {
    given.iter().map(AsInput::to_input).collect()
}

/// Passes each response of the inputs to `each`, in order, and keeps none. So the guard does not run.
///
/// The first bad record is an error. So is a batch with no response at all, which is what a failed export leaves.
pub fn scan_rollouts(
    rollouts: &[impl AsInput],
    options: &ReadOptions,
    mut each: impl FnMut(Response) -> Result<()> + Send,
) -> Result<()> {
    let (inputs, mut is_empty) = (inputs(rollouts), true);
    Scan::new(options, Role::Rollouts).strictly(&inputs, |chunk| {
        is_empty &= chunk.responses.is_empty();
        chunk.responses.into_iter().try_for_each(&mut each)
    })?;
    match inputs.first().filter(|_| is_empty) {
        Some(first) => Err(Place::whole(first.name()).error(Cause::NoResponses { several_inputs: inputs.len() > 1 })),
        None => Ok(()),
    }
}

fn unguarded_trials(given: &[impl AsInput], options: &ReadOptions) -> Result<Vec<TrialRecord>> {
    let mut trials = Vec::new();
    Scan::new(options, Role::Trials).strictly(&inputs(given), |chunk| {
        trials.extend(chunk.trials);
        Ok(())
    })?;
    Ok(trials)
}

/// Every response of the inputs, as one batch that has passed the guard.
pub fn read_rollouts(rollouts: &[impl AsInput], options: &ReadOptions) -> Result<Vec<Response>> {
    Ok(Table::read(rollouts, options)?.into_parts().0)
}

/// Every trial of the inputs, once their responses have passed the guard.
///
/// Some faults show only beside the rollouts, so judge the trials in a [`Table`] that has those.
pub fn read_trials(trials: &[impl AsInput], options: &ReadOptions) -> Result<Vec<TrialRecord>> {
    Ok(Table::read_trials(trials, options)?.into_parts().1)
}

/// The rollouts and the trials that start from them. The guard sees them together.
///
/// ```
/// use frontier_opd::io::{Needs, ReadOptions, accept, read_both};
///
/// let options = ReadOptions { needs: Needs::Ids, ..ReadOptions::default() };
/// let (rollouts, trials) = read_both(&["examples/data/rollouts.jsonl"], &["examples/data/trials.jsonl"], &options)?;
/// assert!(accept(&rollouts, &trials, &Default::default())?[0].accepted());
/// # Ok::<(), frontier_opd::Error>(())
/// ```
pub fn read_both(
    rollouts: &[impl AsInput],
    trials: &[impl AsInput],
    options: &ReadOptions,
) -> Result<(Vec<Response>, Vec<TrialRecord>)> {
    Ok(Table::read_both(rollouts, trials, options)?.into_parts())
}
