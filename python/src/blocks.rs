//! A dataset in blocks, for Ray. Between the steps, a response travels as the text of [`Response::to_bytes`].

use frontier_opd::Result;
use frontier_opd::io::{self, ReadOptions, Response, Table};
use pyo3::prelude::*;

use crate::input::Input;
use crate::reading::Reading;
use crate::table::scores;

fn shipped(response: &Response) -> String {
    String::from_utf8(response.to_bytes()).expect("JSON is text")
}

/// The four arrays of scores, and each response with the guard's evidence.
#[pyfunction]
pub fn score_block<'py>(
    py: Python<'py>,
    block: Input,
    reading: Reading,
) -> PyResult<(Vec<Bound<'py, PyAny>>, Vec<String>)> {
    let responses = reading.run(move |options| io::score_block(&block, &options))?;
    Ok((scores(py, &responses), responses.iter().map(shipped).collect()))
}

/// Each row's task as a key, and its response: the block's labels, the `disagreement`, and any `evidence`.
#[pyfunction]
pub fn label_block(
    block: Input,
    disagreement: Vec<f64>,
    evidence: Vec<Option<String>>,
    reading: Reading,
) -> PyResult<(Vec<String>, Vec<String>)> {
    reading.run(move |options| {
        let visit = |((mut response, disagreement), evidence): ((Response, f64), Option<String>)| {
            if let Some(evidence) = evidence {
                let (labels, place) = (response.labels, response.place);
                response = Response::from_bytes(evidence.as_bytes())?;
                (response.labels, response.place) = (labels, place);
            }
            response.disagreement = disagreement;
            // 3 and "3" get one key, so that the guard sees both.
            let task = response.labels.task.as_ref().map(|task| task.id());
            let key = task.map(|id| id.as_str().map_or_else(|| id.to_string(), str::to_owned));
            Ok((key.unwrap_or_default(), shipped(&response)))
        };
        io::label_block(&block, &options)?.into_iter().zip(disagreement).zip(evidence).map(visit).collect()
    })
}

/// The table of the responses that [`label_block`] gave, once they have passed the guard.
pub fn gather(responses: &[String], options: &ReadOptions) -> Result<Table> {
    let responses = responses.iter().map(|text| Response::from_bytes(text.as_bytes()));
    let mut responses = responses.collect::<Result<Vec<_>>>()?;
    // Blocks arrive in any order, and the guard's verdict should not depend on it.
    responses.sort_by(|a, b| a.labels.id().cmp(&b.labels.id()));
    Table::new(responses, Vec::new(), options)
}
