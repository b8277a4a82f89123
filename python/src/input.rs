//! A file or data in memory, for the library's readers. `_inputs.py` decides which form an object takes.

use std::path::PathBuf;

use frontier_opd::io::arrow_array::ffi_stream::RecordBatchStreamReader;
use frontier_opd::io::{self, AsInput};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::array::Array;
use crate::error::OrRaise;

/// Something to read records from.
#[pyclass(frozen, from_py_object, module = "frontier_opd._native")]
#[derive(Clone)]
pub struct Input(io::Input);

impl AsInput for Input {
    fn to_input(&self) -> io::Input {
        self.0.clone()
    }
}

/// The bytes of an array that is known to be row-major and on the host.
struct Lent(Py<Array>);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        self.0.get().as_bytes().expect("checked when it was lent")
    }
}

fn lend(array: Py<Array>) -> PyResult<io::Array> {
    let described = array.get();
    if described.as_bytes().is_none() {
        return Err(PyValueError::new_err(format!("{} must be row-major, and on the host", described.name)));
    }
    let (name, dtype, shape) = (described.name.clone(), described.dtype, described.shape.clone());
    io::Array::new(&name, dtype, shape, Lent(array)).or_raise()
}

#[pymethods]
impl Input {
    /// A file of any format.
    #[staticmethod]
    fn file(path: PathBuf) -> Self {
        Self(io::Input::file(path))
    }

    /// JSON Lines.
    #[staticmethod]
    fn json(name: &str, lines: &[u8]) -> Self {
        Self(io::Input::json(name, lines.to_vec()))
    }

    /// Arrays as an npz file holds them, and JSON Lines with each response's other fields.
    #[staticmethod]
    fn arrays(name: &str, arrays: Vec<Py<Array>>, other_fields: Option<&[u8]>) -> PyResult<Self> {
        let arrays = arrays.into_iter().map(lend).collect::<PyResult<_>>()?;
        Ok(Self(io::Input::arrays(name, arrays, other_fields.map(<[u8]>::to_vec))))
    }

    /// The stream in a capsule from `__arrow_c_stream__`, which this consumes.
    #[staticmethod]
    fn arrow(name: &str, capsule: &Bound<PyCapsule>) -> PyResult<Self> {
        let stream = capsule.pointer_checked(Some(c"arrow_array_stream"))?;
        // SAFETY: a capsule of this name holds an `ArrowArrayStream`. It is moved out, and a released one is left.
        let batches = unsafe { RecordBatchStreamReader::from_raw(stream.cast().as_ptr()) };
        let batches = batches.map_err(|error| PyValueError::new_err(format!("{name} is not a table: {error}")))?;
        Ok(Self(io::Input::arrow(name, batches)))
    }
}
