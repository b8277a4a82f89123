//! The library's errors as Python exceptions.

use std::hint::black_box;

use frontier_opd::{Cause, Error, Side, Wording};
use pyo3::exceptions::{PyMemoryError, PyOSError, PyTypeError, PyValueError};
use pyo3::{PyErr, PyResult, import_exception};

import_exception!(frontier_opd._errors, DeviceError);
import_exception!(frontier_opd._errors, InvalidResponseError);

/// The exception for `error`. `side` says whose logits were being read.
pub fn exception(error: Error, side: Option<Side>) -> PyErr {
    let error = side.into_iter().fold(error, Error::of_side);
    let message = error.worded(Wording::Python);
    match error {
        Error::Invalid { response, token, side, .. } => {
            InvalidResponseError::new_err((message, response, token, side.to_string()))
        }
        Error::Data(fault) => match (fault.cause, fault.place.row()) {
            (Cause::Invalid { token, side, .. }, Some(row)) => {
                InvalidResponseError::new_err((message, row, token, side.to_string()))
            }
            _ => PyValueError::new_err(message),
        },
        Error::Logits { response, token, .. } => {
            InvalidResponseError::new_err((message, response, token, side.map(|side| side.to_string())))
        }
        // Given the number, OSError picks its subclass, such as FileNotFoundError.
        Error::Io { source, .. } => PyOSError::new_err((source.raw_os_error(), message)),
        Error::Device(_) => DeviceError::new_err(message),
        Error::DType { .. } => PyTypeError::new_err(message),
        _ => PyValueError::new_err(message),
    }
}

/// Raises `MemoryError` unless `count` results of `size` bytes can be allocated now. The library's own allocation
/// would abort the process, and an expanded view can ask for any number of results while it takes no memory itself.
pub fn check_room(count: usize, size: usize) -> PyResult<()> {
    const ALWAYS_FITS: usize = 1 << 20;
    let (bytes, mut trial) = (count.saturating_mul(size), Vec::<u8>::new());
    // Without `black_box`, the compiler may drop an allocation that nothing uses.
    if bytes <= ALWAYS_FITS || black_box(&mut trial).try_reserve_exact(bytes).is_ok() {
        return Ok(());
    }
    Err(PyMemoryError::new_err(format!("{count} results need {bytes} bytes, which cannot be allocated")))
}

/// Turns the library's results into Python's.
pub trait OrRaise<T> {
    /// The value, or the error's [`exception`].
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for frontier_opd::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| exception(error, None))
    }
}
