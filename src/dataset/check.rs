//! Reads the data for the check.

use super::scan::Scan;
use super::{AsInput, Keep, Needs, ReadOptions, inputs};
use crate::checks::{Checked, Findings, Kind, examine};
use crate::records::Role;
use crate::{AcceptOptions, Cause, Error, Fault, OnInvalid, Result, SelectOptions, Wording};

/// Options of [`check`].
#[derive(Clone, Default)]
pub struct CheckOptions {
    /// How to read the files. `needs` and `keep` make no difference.
    pub read: ReadOptions,
    /// The horizons that decide which visits are eligible.
    pub select: SelectOptions,
    /// The horizons that trials must fit.
    pub accept: AcceptOptions,
    /// How findings spell the settings that they suggest. By default, as the command's flags.
    pub wording: Wording,
}

/// Reads the data once, and lists each kind of finding with its count, its first places and what to do.
///
/// Bad data is a finding. The errors are a file that cannot be opened, a failed device and a bad option.
pub fn check(rollouts: &[impl AsInput], trials: &[impl AsInput], options: &CheckOptions) -> Result<Checked> {
    let read = ReadOptions { needs: Needs::States, keep: Keep::default(), ..options.read.clone() };
    let (rollout_inputs, trial_inputs) = (inputs(rollouts), inputs(trials));
    let (mut responses, mut trials, mut findings) = (Vec::new(), Vec::new(), Findings::new(options.wording));
    let mut add = |kind, fault: &Fault| findings.add(kind, 1, &fault.place, || fault.particulars(options.wording));
    let mut unreadable = Vec::new();
    for (inputs, role) in [(rollout_inputs, Role::Rollouts), (trial_inputs, Role::Trials)] {
        let mut scan = Scan { every_fault: true, ..Scan::new(&read, role) };
        scan.demands.count_ids = true;
        scan.run(
            &inputs,
            |chunk| {
                chunk.faults.iter().for_each(|fault| add(kind_of(&fault.cause), fault));
                responses.extend(chunk.responses);
                trials.extend(chunk.trials);
                Ok(())
            },
            |error| {
                let Error::Data(fault) = error else { return Err(error) };
                unreadable.push(fault);
                Ok(())
            },
        )?;
    }
    unreadable.iter().for_each(|fault| add(Kind::UnreadableFile, fault));
    let is_skipping = read.scoring.on_invalid == OnInvalid::Skip;
    let allowed = if read.allow_suspect { Kind::GUARDED } else { &read.allow };
    examine(&responses, &trials, findings, is_skipping, allowed, &options.select, &options.accept)
}

fn kind_of(cause: &Cause) -> Kind {
    match cause {
        Cause::UnequalLengths { .. } => Kind::UnequalLengths,
        Cause::BadMask { .. } => Kind::BadMask,
        Cause::Invalid { .. } => Kind::InvalidValue,
        Cause::MissingLabel { .. } => Kind::MissingLabel,
        _ => Kind::UnreadableRecord,
    }
}
