//! The arguments with which `frontier-opd explain` sees a batch as the report did.

use std::path::Path;

use crate::OnInvalid;
use crate::io::{GivenRules, ReadOptions, Recorded};

/// The arguments, or None if some of the batch is in no file. Files are named without their folders, because pages get
/// shared, and a full path can reveal who made one.
pub(super) fn explain_arguments(step: &Recorded, step_name: &str, read: &ReadOptions) -> Option<Vec<String>> {
    // A name that starts with a dash would be read as a flag.
    let as_path = |name: &str| if name.starts_with('-') { format!("./{name}") } else { name.into() };
    let last_name = |path: &Path| Some(as_path(path.file_name().filter(|_| path.is_file())?.to_str()?));
    let files = step.rollouts.iter().chain(&step.trials).map(|input| last_name(input.path()?));
    let files: Vec<String> = files.collect::<Option<_>>()?;
    let mut arguments = if step_name.is_empty() { files } else { vec![as_path(step_name)] };

    let GivenRules { budget, min_score, bridge_horizon, continuation_horizon, margin } = step.overrides;
    arguments.extend(budget.map(|value| format!("--budget={value}")));
    arguments.extend(min_score.map(|value| format!("--min-score={value}")));
    arguments.extend(bridge_horizon.map(|value| format!("--bridge-horizon={value}")));
    arguments.extend(continuation_horizon.map(|value| format!("--continuation-horizon={value}")));
    arguments.extend(margin.map(|value| format!("--margin={value}")));

    let renamed = read.fields.sources().filter(|(field, source)| field != source);
    arguments.extend(renamed.map(|(field, source)| format!("--field={field}={source}")));
    for path in &read.meta {
        arguments.push(format!("--meta={}", last_name(path)?));
    }
    arguments.extend((read.scoring.on_invalid == OnInvalid::Skip).then(|| "--skip-invalid".into()));
    arguments.extend(read.single_task.then(|| "--single-task".into()));
    arguments.extend(read.assume_eligible.then(|| "--assume-eligible".into()));
    Some(arguments)
}
