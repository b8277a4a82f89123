//! `frontier_opd._native`: what the Python package calls. `_native.pyi` describes it from that side.
#![warn(clippy::undocumented_unsafe_blocks)]

mod accept;
mod array;
mod blocks;
mod column;
mod error;
mod files;
mod frontier;
mod input;
mod logits;
mod numbers;
mod placed;
mod pool;
mod reading;
mod report;
mod route;
mod score;
mod table;
mod tokens;

use pyo3::prelude::*;

use error::OrRaise;

/// The key of an observation and its actions.
#[pyfunction]
fn state_key(observation: &str, actions: Vec<String>) -> String {
    frontier_opd::state_key(observation, actions)
}

/// The diagnostic's report, as JSON.
#[pyfunction]
fn diagnostic(py: Python, seed: u64, device: &str) -> PyResult<String> {
    let report = py.detach(|| frontier_opd::diagnostic(seed, device.parse()?)).or_raise()?;
    Ok(serde_json::json!(report).to_string())
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        accept::{accept_bridges, accept_trials, training_pool},
        array::Array,
        blocks::{label_block, score_block},
        column::refuse_rounded,
        diagnostic,
        files::{check, run, save},
        frontier::select_frontier,
        input::Input,
        logits::{backward, forward, plane_numbers, response_means},
        numbers::numbers,
        reading::{allowed_kinds, sources},
        report::report,
        score::score,
        state_key,
        table::Table,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// The numpy crate imports numpy's C API on first use, and panics if a Ctrl-C is waiting at that moment.
    #[pymodule_init]
    fn load_numpy(module: &pyo3::Bound<pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        use numpy::PyArrayMethods;
        // This module has its own copy of Rust's runtime, so other extensions keep their hooks.
        frontier_opd::cli::hide_caught_panics();
        module.py().import("numpy")?;
        numpy::PyArray1::<u8>::zeros(module.py(), 0, false).try_readonly()?;
        Ok(())
    }
}
