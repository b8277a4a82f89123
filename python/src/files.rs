//! The command line, and its check and writer.

use std::ffi::OsString;
use std::path::PathBuf;

use frontier_opd::Wording;
use frontier_opd::check::CheckOptions;
use frontier_opd::io::{Destination, GivenRules};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::error::OrRaise;
use crate::input::Input;
use crate::reading::Reading;

/// What the check found, as JSON and as text.
#[pyfunction]
pub fn check(
    rollouts: Vec<Input>,
    trials: Vec<Input>,
    reading: Reading,
    continuation_horizon: usize,
    bridge_horizon: Option<usize>,
) -> PyResult<(String, String)> {
    let rules = GivenRules { bridge_horizon, continuation_horizon: Some(continuation_horizon), ..Default::default() };
    let (select, accept) = (rules.select(), rules.accept());
    let checked = reading.run(move |read| {
        frontier_opd::check::check(&rollouts, &trials, &CheckOptions { read, select, accept, wording: Wording::Python })
    })?;
    Ok((serde_json::json!(checked).to_string(), checked.to_string()))
}

/// Writes lines of JSON as the command's `-o` does. If `lines` raises, the file stays as it was.
#[pyfunction]
pub fn save(py: Python, path: PathBuf, lines: &Bound<PyAny>) -> PyResult<()> {
    let mut destination = py.detach(|| Destination::create(path)).or_raise()?;
    for line in lines.try_iter()? {
        let line: PyBackedStr = line?.extract()?;
        py.detach(|| destination.put(&line)).or_raise()?;
    }
    py.detach(|| destination.commit()).or_raise()
}

/// Runs the `frontier-opd` command, and returns its exit status.
#[pyfunction]
pub fn run(py: Python, arguments: Vec<OsString>) -> u8 {
    py.detach(|| frontier_opd::cli::run(arguments))
}
