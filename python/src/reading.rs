//! The options that all readers share, and how a read is run so that Ctrl-C can end it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;
use std::{panic, thread};

use frontier_opd::check::Kind;
use frontier_opd::io::{Fields, Keep, Needs, ReadOptions};
use frontier_opd::{Error, Options, Result};
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::route::parse_on_invalid;

/// What `allow_suspect=` lets pass.
struct Allowed {
    all: bool,
    kinds: Vec<Kind>,
}

impl Allowed {
    fn parse(given: &Bound<PyAny>) -> Result<Self> {
        if let Ok(all) = given.extract() {
            return Ok(Self { all, kinds: Vec::new() });
        }
        let one = given.extract().map(|name: String| vec![name]);
        let names = one.or_else(|_| given.try_iter()?.map(|name| name?.extract()).collect::<PyResult<_>>());
        let names = names.map_err(|_| Error::Argument("allow_suspect is True, False or names of kinds".into()))?;
        Ok(Self { all: false, kinds: names.iter().map(|name| Kind::guarded(name)).collect::<Result<_>>()? })
    }
}

/// The names of the kinds that `allow_suspect=` lists, in one order. A name that cannot be allowed is an error.
#[pyfunction]
pub fn allowed_kinds(allow_suspect: &Bound<PyAny>) -> PyResult<Vec<&'static str>> {
    let Allowed { kinds, .. } = Allowed::parse(allow_suspect).or_raise()?;
    Ok(Kind::GUARDED.iter().filter(|kind| kinds.contains(kind)).map(|kind| kind.name()).collect())
}

/// The names under which the readers look for anything, and those of them that have an entry for each token.
#[pyfunction]
pub fn sources(reading: Reading) -> PyResult<(Vec<String>, Vec<String>)> {
    let fields = reading.fields().or_raise()?;
    // Trials may keep the standard name of a field that has been renamed.
    let sought = fields.sources().flat_map(|(standard, source)| [standard, source]).map(String::from).collect();
    Ok((sought, fields.per_token_sources().map(String::from).collect()))
}

/// `_inputs.Reading`.
#[derive(FromPyObject)]
pub struct Reading<'py> {
    needs: String,
    fields: BTreeMap<String, String>,
    meta: Vec<PathBuf>,
    single_task: bool,
    assume_eligible: bool,
    allow_suspect: Bound<'py, PyAny>,
    keep_records: bool,
    keep_tokens: bool,
    on_invalid: Bound<'py, PyAny>,
}

impl Reading<'_> {
    /// The names under which the fields are read.
    pub fn fields(&self) -> Result<Fields> {
        let mut fields = Fields::default();
        self.fields.iter().try_for_each(|(field, source)| fields.rename(field, source))?;
        Ok(fields)
    }

    /// The library's form.
    pub fn options(self) -> Result<ReadOptions> {
        let allowed = Allowed::parse(&self.allow_suspect)?;
        let fields = self.fields()?;
        Ok(ReadOptions {
            scoring: Options { on_invalid: parse_on_invalid(&self.on_invalid)?, ..Options::default() },
            needs: match self.needs.as_str() {
                "scores" => Needs::Scores,
                "ids" => Needs::Ids,
                "states" => Needs::States,
                other => return Err(Error::Argument(format!("needs is 'scores', 'ids' or 'states', not {other:?}"))),
            },
            keep: Keep { json: self.keep_records, values: self.keep_tokens, token_ids: self.keep_tokens, gaps: false },
            fields,
            meta: self.meta,
            single_task: self.single_task,
            assume_eligible: self.assume_eligible,
            allow_suspect: allowed.all,
            allow: allowed.kinds,
            ..ReadOptions::default()
        })
    }

    /// Runs `read` on a thread of its own, while this one lets Python handle its signals. Its warnings become
    /// Python's once it has succeeded.
    ///
    /// If a handler raises, the read is cancelled and not waited for, since it may be stuck on a silent pipe.
    pub fn run<T: Send + 'static>(self, read: impl FnOnce(ReadOptions) -> Result<T> + Send + 'static) -> PyResult<T> {
        const SIGNAL_POLL: Duration = Duration::from_millis(50);
        let (py, cancelled) = (self.on_invalid.py(), Arc::new(AtomicBool::new(false)));
        let is_cancelled = cancelled.clone();
        let cancel = Arc::new(move || is_cancelled.load(Ordering::Relaxed));
        let (warning_sender, warnings) = channel();
        let warn = Arc::new(move |warning: &str| drop(warning_sender.send(warning.to_owned())));
        let options = ReadOptions { cancel: Some(cancel), warn: Some(warn), ..self.options().or_raise()? };
        let (sender, receiver) = channel();
        let reader = thread::Builder::new().spawn(move || sender.send(read(options)).is_ok())?;
        let result = py.detach(move || {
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
        })?;
        for warning in warnings.try_iter() {
            py.import("frontier_opd._errors")?.call_method1("warn", (warning,))?;
        }
        Ok(result)
    }
}
