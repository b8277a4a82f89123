//! Python lists of numbers as numpy arrays.

use numpy::IntoPyArray;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyList};

/// The entries so far, in the narrowest of three types that holds them all.
enum Numbers {
    Flags(Vec<bool>),
    Integers(Vec<i64>),
    Floats(Vec<f64>),
}

impl Numbers {
    /// Adds a bool, an int or a float of Python's own. `None` if it is anything else, or a bool among numbers.
    #[inline]
    fn push(&mut self, entry: &Bound<PyAny>) -> Option<()> {
        // Comparing types is far quicker than a cast that fails.
        if entry.is_exact_instance_of::<PyFloat>() {
            self.floats()?.push(entry.cast_exact::<PyFloat>().ok()?.value());
        } else if entry.is_exact_instance_of::<PyBool>() {
            let Self::Flags(flags) = self else { return None };
            flags.push(entry.cast_exact::<PyBool>().ok()?.is_true());
        } else {
            let integer: i64 = entry.is_exact_instance_of::<PyInt>().then(|| entry.extract())?.ok()?;
            match self {
                Self::Integers(integers) => integers.push(integer),
                Self::Flags(flags) if flags.is_empty() => *self = Self::Integers(vec![integer]),
                _ => self.floats()?.push(integer as f64),
            }
        }
        Some(())
    }

    /// The entries as floats, which they then stay. `None` if they are bools.
    #[inline]
    fn floats(&mut self) -> Option<&mut Vec<f64>> {
        match self {
            Self::Flags(flags) if flags.is_empty() => *self = Self::Floats(Vec::new()),
            Self::Integers(integers) => *self = Self::Floats(integers.iter().map(|&integer| integer as f64).collect()),
            _ => {}
        }
        if let Self::Floats(floats) = self { Some(floats) } else { None }
    }
}

/// A flat list as an array of bool, int64 or float64. `None` if it holds anything but numbers, or anything but bools.
///
/// `numpy.asarray` cannot be asked that: it reads `True` beside a float as 1.0, and raises on some tensors.
#[pyfunction]
pub fn numbers<'py>(list: &Bound<'py, PyList>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let py = list.py();
    let mut numbers = if list.is_empty() { Numbers::Floats(Vec::new()) } else { Numbers::Flags(Vec::new()) };
    let mut numpy_scalar = None;
    for entry in list {
        if numbers.push(&entry).is_some() {
            continue;
        }
        let numpy_scalar = match &numpy_scalar {
            Some(class) => class,
            None => numpy_scalar.insert(py.import(intern!(py, "numpy"))?.getattr(intern!(py, "generic"))?),
        };
        if !entry.is_instance(numpy_scalar)? || numbers.push(&entry.call_method0(intern!(py, "item"))?).is_none() {
            return Ok(None);
        }
    }
    Ok(Some(match numbers {
        Numbers::Flags(flags) => flags.into_pyarray(py).into_any(),
        Numbers::Integers(integers) => integers.into_pyarray(py).into_any(),
        Numbers::Floats(floats) => floats.into_pyarray(py).into_any(),
    }))
}
