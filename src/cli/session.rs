//! What every command that reads files sets up first: options, destination and progress bar.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use super::args::{Format, Input, Output};
use super::given::{Given, Trials};
use crate::io::Destination;
use crate::io::{Fields, Needs, Progress, ReadOptions, Warn};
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
    /// What `paths` hold, and the options for reading it. Dropping those clears their progress bar.
    pub fn open(&self, paths: &[PathBuf], needs: Needs, trials: Trials) -> Result<(Given, ReadOptions)> {
        if paths.iter().chain(&self.meta).filter(|path| *path == Path::new("-")).count() > 1 {
            return Err(Error::Argument("standard input can be read only once".into()));
        }
        let mut fields = Fields::default();
        self.fields.iter().try_for_each(|(field, name)| fields.rename(field, name))?;
        let given = Given::new(paths, &fields, trials)?;
        let on_invalid = if self.skip_invalid || given.skips_invalid() { OnInvalid::Skip } else { OnInvalid::Raise };
        let size = |path: &PathBuf| path.metadata().ok().filter(|file| file.is_file()).map(|file| file.len());
        let (progress, warn) = progress_bar(given.paths().chain(&self.meta).map(size).sum());
        let options = ReadOptions {
            scoring: Options { on_invalid, ..Options::on(self.device) },
            needs,
            fields,
            meta: self.meta.clone(),
            single_task: self.single_task,
            assume_eligible: self.assume_eligible,
            progress: Some(progress),
            warn: Some(warn),
            ..ReadOptions::default()
        };
        Ok((given, options))
    }
}

/// Shows only on a terminal, and only once the work has proved long. Warnings are printed above it.
fn progress_bar(bytes: Option<u64>) -> (Progress, Warn) {
    let template = match bytes {
        Some(_) => "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left",
        None => "{spinner} {bytes}, {bytes_per_sec}",
    };
    let bar = ProgressBar::with_draw_target(bytes, ProgressDrawTarget::hidden())
        .with_style(ProgressStyle::with_template(template).expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear);
    let (started, shown) = (Instant::now(), std::sync::Once::new());
    let while_shown = bar.downgrade();
    let warn = Arc::new(move |warning: &str| {
        let say = || super::say(format_args!("warning: {warning}"));
        while_shown.upgrade().map_or_else(say, |bar| bar.suspend(say));
    });
    let progress = Arc::new(move |read: u64| {
        if started.elapsed() > Duration::from_millis(400) {
            shown.call_once(|| bar.set_draw_target(ProgressDrawTarget::stderr()));
        }
        bar.inc(read);
    });
    (progress, warn)
}
