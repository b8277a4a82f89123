//! The options that all readers share, and how a read is run so that Ctrl-C can end it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;
use std::{panic, thread};

use frontier_opd::io::{Fields, Keep, Needs, ReadOptions};
use frontier_opd::{Error, Options, Result};
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::route::parse_on_invalid;

/// `_inputs.Reading`.
#[derive(FromPyObject)]
pub struct Reading<'py> {
    needs: String,
    fields: BTreeMap<String, String>,
    meta: Vec<PathBuf>,
    single_task: bool,
    assume_eligible: bool,
    allow_suspect: bool,
    keep_records: bool,
    on_invalid: Bound<'py, PyAny>,
}

impl Reading<'_> {
    /// The library's form.
    pub fn options(self) -> Result<ReadOptions> {
        let mut fields = Fields::default();
        self.fields.iter().try_for_each(|(field, source)| fields.rename(field, source))?;
        Ok(ReadOptions {
            scoring: Options { on_invalid: parse_on_invalid(&self.on_invalid)?, ..Options::default() },
            needs: match self.needs.as_str() {
                "scores" => Needs::Scores,
                "ids" => Needs::Ids,
                "states" => Needs::States,
                other => return Err(Error::Argument(format!("needs is 'scores', 'ids' or 'states', not {other:?}"))),
            },
            keep: Keep { json: self.keep_records, ..Keep::default() },
            fields,
            meta: self.meta,
            single_task: self.single_task,
            assume_eligible: self.assume_eligible,
            allow_suspect: self.allow_suspect,
            ..ReadOptions::default()
        })
    }

    /// Runs `read` on a thread of its own, while this one lets Python handle its signals.
    ///
    /// If a handler raises, the read is cancelled and not waited for, since it may be stuck on a silent pipe.
    pub fn run<T: Send + 'static>(self, read: impl FnOnce(ReadOptions) -> Result<T> + Send + 'static) -> PyResult<T> {
        const SIGNAL_POLL: Duration = Duration::from_millis(50);
        let (py, cancelled) = (self.on_invalid.py(), Arc::new(AtomicBool::new(false)));
        let is_cancelled = cancelled.clone();
        let cancel = Arc::new(move || is_cancelled.load(Ordering::Relaxed));
        let options = ReadOptions { cancel: Some(cancel), ..self.options().or_raise()? };
        let (sender, receiver) = channel();
        let reader = thread::Builder::new().spawn(move || sender.send(read(options)).is_ok())?;
        py.detach(move || {
            loop {
                match receiver.recv_timeout(SIGNAL_POLL) {
                    Ok(result) => return result.or_raise(),
                    Err(RecvTimeoutError::Timeout) => Python::attach(|py| py.check_signals())
                        .inspect_err(|_| cancelled.store(true, Ordering::Relaxed))?,
                    Err(RecvTimeoutError::Disconnected) => {
                        panic::resume_unwind(reader.join().expect_err("only a panic sends no result"))
                    }
                }
            }
        })
    }
}
