//! What every command that reads files sets up first: options, destination and progress bar.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use super::args::{Format, Input, Output};
use crate::io::Destination;
use crate::io::{Fields, Needs, Progress, ReadOptions, holds_trials};
use crate::{Error, OnInvalid, Options, Result};

impl Output {
    pub fn open<'a>(&self, inputs: impl IntoIterator<Item = &'a PathBuf>) -> Result<(Destination, Format)> {
        let destination = Destination::open(self.output.as_deref(), inputs)?;
        let format = self.format.unwrap_or(if destination.is_terminal { Format::Table } else { Format::Jsonl });
        if format == Format::Table {
            destination.expect_text("a table for a terminal")?;
        }
        Ok((destination, format))
    }
}

impl Input {
    /// The options for reading `files`. Dropping them clears their progress bar.
    pub fn options(&self, files: &[PathBuf], needs: Needs) -> Result<ReadOptions> {
        let all = || files.iter().chain(&self.meta);
        if all().filter(|path| *path == Path::new("-")).count() > 1 {
            return Err(Error::Argument("standard input can be read only once".into()));
        }
        let mut fields = Fields::default();
        self.fields.iter().try_for_each(|(field, name)| fields.rename(field, name))?;
        let on_invalid = if self.skip_invalid { OnInvalid::Skip } else { OnInvalid::Raise };
        let size = |path: &PathBuf| path.metadata().ok().filter(|file| file.is_file()).map(|file| file.len());
        Ok(ReadOptions {
            scoring: Options { on_invalid, ..Options::on(self.device) },
            needs,
            fields,
            meta: self.meta.clone(),
            single_task: self.single_task,
            assume_eligible: self.assume_eligible,
            progress: Some(progress_bar(all().map(size).sum())),
            ..ReadOptions::default()
        })
    }
}

/// Shows only on a terminal, and only once the work has proved long.
fn progress_bar(bytes: Option<u64>) -> Progress {
    let template = match bytes {
        Some(_) => "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left",
        None => "{spinner} {bytes}, {bytes_per_sec}",
    };
    let bar = ProgressBar::with_draw_target(bytes, ProgressDrawTarget::hidden())
        .with_style(ProgressStyle::with_template(template).expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear);
    let (started, shown) = (Instant::now(), std::sync::Once::new());
    Arc::new(move |read| {
        if started.elapsed() > Duration::from_millis(400) {
            shown.call_once(|| bar.set_draw_target(ProgressDrawTarget::stderr()));
        }
        bar.inc(read);
    })
}

/// Tells rollouts from trials by each file's first record. The last of several is trials if that
/// cannot tell, or if trials are `required`.
pub fn split_files(files: &[PathBuf], fields: &Fields, required: bool) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    let (mut rollouts, mut trials) = (Vec::new(), Vec::new());
    for (index, path) in files.iter().enumerate() {
        let is_last = index > 0 && index + 1 == files.len();
        let is_trials = (is_last && required) || holds_trials(path, fields).unwrap_or(is_last);
        if is_trials { &mut trials } else { &mut rollouts }.push(path.clone());
    }
    if rollouts.is_empty() || (required && trials.is_empty()) {
        return Err(Error::Argument("give the rollouts first, and then the trials".into()));
    }
    Ok((rollouts, trials))
}
