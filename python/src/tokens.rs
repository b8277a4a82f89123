//! The active tokens of a batch, laid end to end for `_table.Tokens`.

use frontier_opd::Status;
use frontier_opd::io::Response;
use numpy::IntoPyArray;
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// `_table.Tokens` describes the fields.
pub struct Tokens {
    offsets: Vec<i64>,
    positions: Vec<i64>,
    token_ids: Vec<i64>,
    student_logp: Vec<f64>,
    teacher_logp: Vec<f64>,
    response_offsets: Vec<i64>,
    response_ids: Vec<i64>,
}

impl Default for Tokens {
    fn default() -> Self {
        Self {
            offsets: vec![0],
            positions: Vec::new(),
            token_ids: Vec::new(),
            student_logp: Vec::new(),
            teacher_logp: Vec::new(),
            response_offsets: vec![0],
            response_ids: Vec::new(),
        }
    }
}

impl Tokens {
    /// Adds a response, if its values and ids were kept. One that has no score adds no active token.
    pub fn push(&mut self, response: &Response) {
        let (Some(values), Some(ids)) = (response.values(), response.token_ids()) else { return };
        let is_active = |position: &usize| response.status == Status::Ok && values.mask[*position];
        for position in (0..ids.len()).filter(is_active) {
            self.positions.push(position as i64);
            self.token_ids.push(ids[position]);
            self.student_logp.push(values.student[position]);
            self.teacher_logp.push(values.teacher[position]);
        }
        self.offsets.push(self.positions.len() as i64);
        self.response_ids.extend_from_slice(ids);
        self.response_offsets.push(self.response_ids.len() as i64);
    }

    /// A numpy array under each field's name.
    pub fn into_arrays(self, py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
        let arrays = PyDict::new(py);
        arrays.set_item("offsets", self.offsets.into_pyarray(py))?;
        arrays.set_item("positions", self.positions.into_pyarray(py))?;
        arrays.set_item("token_ids", self.token_ids.into_pyarray(py))?;
        arrays.set_item("student_logp", self.student_logp.into_pyarray(py))?;
        arrays.set_item("teacher_logp", self.teacher_logp.into_pyarray(py))?;
        arrays.set_item("response_offsets", self.response_offsets.into_pyarray(py))?;
        arrays.set_item("response_ids", self.response_ids.into_pyarray(py))?;
        Ok(arrays)
    }
}
