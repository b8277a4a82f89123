//! Arguments that give one value a row, or one value for all rows.

use frontier_opd::io::{self, FromValue, Value};
use frontier_opd::{DType, Id, TurnId, View};
use numpy::{PyArray1, PyArrayMethods};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyBool, PyFloat, PyInt, PyList, PyString};

use crate::array::{Array, dtype_name};
use crate::error::OrRaise;
use crate::route::stream_of;

/// A Python object as the readers' rules take a field's value.
#[inline]
pub fn value_of<'a>(object: &'a Bound<PyAny>) -> Value<'a> {
    // Most labels are ints and bools. Comparing types is far quicker than a cast that fails.
    if object.is_exact_instance_of::<PyInt>() {
        return object.extract::<i64>().map_or_else(|_| value_of_any(object), |integer| Value::Integer(integer.into()));
    }
    if object.is_exact_instance_of::<PyBool>() {
        return Value::Bool(object.is(PyBool::new(object.py(), true)));
    }
    value_of_any(object)
}

fn value_of_any<'a>(object: &'a Bound<PyAny>) -> Value<'a> {
    let other = Value::Nested("".into());
    if object.is_none() {
        Value::Null
    } else if let Ok(text) = object.cast::<PyString>() {
        text.to_cow().map_or(other, Value::Text)
    } else if let Ok(float) = object.cast::<PyFloat>() {
        Value::from_float(float.value(), f64::MANTISSA_DIGITS)
    } else if let Ok(integer) = object.extract::<i64>().map(i128::from).or_else(|_| object.extract()) {
        Value::Integer(integer)
    } else if let Ok(flag) = object.extract() {
        Value::Bool(flag)
    } else {
        // A float of an array library, which may be as narrow as any.
        let digits = DType::BF16.float_digits().unwrap_or_default();
        object.extract().map_or(other, |float| Value::from_float(float, digits))
    }
}

/// Refuses an array of ids or counts if its float type may have rounded one. Call it before widening the type.
#[pyfunction]
pub fn refuse_rounded(array: &Array) -> PyResult<()> {
    let Some(digits) = array.dtype.float_digits().filter(|&digits| digits < f64::MANTISSA_DIGITS) else {
        return Ok(());
    };
    let bytes = array.gather(stream_of(array, 0).or_raise()?.as_ref()).or_raise()?;
    let values = View::row(&bytes[..], array.dtype);
    let is_rounded = |value: f64| value.fract() == 0.0 && matches!(Value::from_float(value, digits), Value::Float(_));
    if (0..values.shape().1).any(|index| is_rounded(values.number(0, index))) {
        let (name, dtype, first) = (&array.name, dtype_name(array.dtype), 1u64 << digits);
        return Err(PyValueError::new_err(format!(
            "{name} is {dtype}, which rounds integers from {first} on, so that different ones may have become the \
            same. Keep it as integers"
        )));
    }
    Ok(())
}

/// What a column can hold. The rules are the readers', so a value means here what it means in a file.
pub trait Cell: Sized {
    /// Completes "must be ...".
    const EXPECTED: &'static str;

    /// From a value that has been converted.
    fn from_value(value: &Value) -> Option<Self>;

    /// From a Python object.
    fn read(object: &Bound<PyAny>) -> Option<Self> {
        Self::from_value(&value_of(object))
    }
}

macro_rules! cells_as_in_files {
    ($($type:ty),*) => {$(
        impl Cell for $type {
            const EXPECTED: &'static str = <Self as FromValue>::EXPECTED;

            fn from_value(value: &Value) -> Option<Self> {
                FromValue::from_value(value)
            }
        }
    )*};
}
cells_as_in_files!(i64, u64, bool);

impl<T: Cell> Cell for Option<T> {
    const EXPECTED: &'static str = T::EXPECTED;

    fn from_value(value: &Value) -> Option<Self> {
        if *value == Value::Null { Some(None) } else { T::from_value(value).map(Some) }
    }

    fn read(object: &Bound<PyAny>) -> Option<Self> {
        T::read(object).map(Some).or_else(|| Self::from_value(&value_of(object)))
    }
}

/// A task, trajectory or state.
pub enum Name {
    /// A Python string, which is not copied.
    Borrowed(PyBackedStr),
    /// Anything else.
    Owned(io::Name),
}

impl Name {
    /// The id.
    pub fn id(&self) -> Id<'_> {
        match self {
            Self::Borrowed(text) => Id::from(&**text),
            Self::Owned(name) => name.id(),
        }
    }
}

impl Cell for Name {
    const EXPECTED: &'static str = io::Name::EXPECTED;

    fn from_value(value: &Value) -> Option<Self> {
        io::Name::from_value(value).map(Self::Owned)
    }

    fn read(object: &Bound<PyAny>) -> Option<Self> {
        match object.is_instance_of::<PyString>() {
            true => object.extract().ok().map(Self::Borrowed),
            false => Self::from_value(&value_of(object)),
        }
    }
}

/// An id as a Python string or integer.
pub fn id_object<'py>(py: Python<'py>, id: Id) -> PyResult<Bound<'py, PyAny>> {
    Ok(match id.as_str() {
        Some(text) => PyString::new(py, text).into_any(),
        None => id.as_integer().into_pyobject(py)?,
    })
}

/// The values of one argument.
pub enum Column<T> {
    /// One value for all rows.
    Same(T),
    /// One value a row.
    Each(Vec<T>),
}

impl<T: Cell> Column<T> {
    /// Reads a list or an int64 array of `rows` values, or else one value. `unit` names a row in messages.
    pub fn read(name: &str, values: &Bound<PyAny>, rows: usize, unit: &str) -> PyResult<Self> {
        let refuse = |row: Option<usize>, found: &dyn std::fmt::Debug| {
            let place = row.map(|row| format!("{unit} {row}: ")).unwrap_or_default();
            PyTypeError::new_err(format!("{place}{name} must be {}, not {found:?}", T::EXPECTED))
        };
        let each: PyResult<Vec<T>> = if let Ok(list) = values.cast::<PyList>() {
            list.iter()
                .enumerate()
                .map(|(row, value)| T::read(&value).ok_or_else(|| refuse(Some(row), &value)))
                .collect()
        } else if let Ok(array) = values.cast::<PyArray1<i64>>() {
            let cell = |(row, &value): (usize, &i64)| {
                T::from_value(&Value::Integer(value.into())).ok_or_else(|| refuse(Some(row), &value))
            };
            array.readonly().as_slice()?.iter().enumerate().map(cell).collect()
        } else {
            return T::read(values).map(Self::Same).ok_or_else(|| refuse(None, values));
        };
        match each? {
            each if each.len() == rows => Ok(Self::Each(each)),
            each => Err(PyValueError::new_err(format!("{name} has {} values for {rows} {unit}s", each.len()))),
        }
    }
}

impl<T> std::ops::Index<usize> for Column<T> {
    type Output = T;

    fn index(&self, row: usize) -> &T {
        match self {
            Self::Same(value) => value,
            Self::Each(values) => &values[row],
        }
    }
}

/// The task, trajectory and turn of each row.
pub struct TurnIds(Column<Name>, Column<Name>, Column<i64>);

impl TurnIds {
    /// Reads the three columns.
    pub fn read([task, trajectory, turn]: &[Bound<PyAny>; 3], rows: usize, unit: &str) -> PyResult<Self> {
        Ok(Self(
            Column::read("task", task, rows, unit)?,
            Column::read("trajectory", trajectory, rows, unit)?,
            Column::read("turn", turn, rows, unit)?,
        ))
    }

    /// One row's id.
    pub fn get(&self, row: usize) -> TurnId<'_> {
        TurnId::new(self.0[row].id(), self.1[row].id(), self.2[row])
    }
}
