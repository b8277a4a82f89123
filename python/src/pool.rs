//! Rows of the training pool as dicts, which share their values with the caller's own records.

use frontier_opd::io::{Fields, PoolRow, Value};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PySlice, PyString};
use pyo3::{IntoPyObjectExt, intern};
use serde_json::Value as Json;

use crate::column::value_of;

/// What the `pool` command writes for this row, given the response's `own` fields.
pub fn pool_row<'py>(row: PoolRow, mut own: Bound<'py, PyDict>, fields: &Fields) -> PyResult<Bound<'py, PyDict>> {
    let (py, added) = (own.py(), row.added_fields());
    if let Some(extent) = row.response.width_and_length() {
        for source in fields.per_token_sources() {
            own = without_padding(&own, source, extent)?.cast_into()?;
        }
    }
    let pooled = PyDict::new(py);
    for (name, value) in &added {
        pooled.set_item(PyString::intern(py, name), scalar(py, value)?)?;
    }
    for (key, own_value) in own.iter() {
        let Ok(name) = key.extract::<&str>() else {
            pooled.set_item(&key, &own_value)?;
            continue;
        };
        let says_nothing_new = |added: &Json| match value_of(&own_value) {
            Value::Null => true,
            own_value => scalar(py, added).is_ok_and(|added| value_of(&added) == own_value),
        };
        let is_own = |name: &str| own.contains(name).unwrap_or(false);
        match PoolRow::own_name(name, &added, says_nothing_new, is_own) {
            Some(pooled_name) if pooled_name == name => pooled.set_item(&key, &own_value)?,
            Some(pooled_name) => pooled.set_item(pooled_name, &own_value)?,
            None => {}
        }
    }
    Ok(pooled)
}

/// The pool adds only text, numbers and nulls.
fn scalar<'py>(py: Python<'py>, value: &Json) -> PyResult<Bound<'py, PyAny>> {
    match value {
        Json::String(text) => text.into_bound_py_any(py),
        Json::Number(number) if !number.is_f64() => number.as_i128().into_bound_py_any(py),
        other => other.as_f64().into_bound_py_any(py),
    }
}

/// `value`, with the list at the dotted `path` cut from `width` entries to `length`. What leads there is copied.
fn without_padding<'py>(value: &Bound<'py, PyAny>, path: &str, extent: (usize, usize)) -> PyResult<Bound<'py, PyAny>> {
    let (step, rest) = path.split_once('.').map_or((path, None), |(step, rest)| (step, Some(rest)));
    let onward = |inner: Bound<'py, PyAny>, rest: Option<&str>| match rest {
        Some(rest) => without_padding(&inner, rest, extent),
        None => cut(inner, extent),
    };
    if let Ok(dict) = value.cast::<PyDict>() {
        // A field's own name may have dots in it.
        let (key, rest) = if dict.contains(path)? { (path, None) } else { (step, rest) };
        let Some(inner) = dict.get_item(key)? else { return Ok(value.clone()) };
        let copy = dict.copy()?;
        copy.set_item(key, onward(inner, rest)?)?;
        return Ok(copy.into_any());
    }
    match (value.cast::<PyList>(), step.parse::<usize>()) {
        (Ok(list), Ok(index)) if index < list.len() => {
            let copy = list.get_slice(0, list.len());
            copy.set_item(index, onward(list.get_item(index)?, rest)?)?;
            Ok(copy.into_any())
        }
        _ if step == "*" => cut(value.clone(), extent),
        _ => Ok(value.clone()),
    }
}

/// The first `length` entries of a list or an array of `width`. Any other value stays as it is.
fn cut(list: Bound<'_, PyAny>, (width, length): (usize, usize)) -> PyResult<Bound<'_, PyAny>> {
    let is_list = list.hasattr(intern!(list.py(), "__getitem__"))? && !list.is_instance_of::<PyString>();
    match list.len().ok().filter(|_| is_list) {
        Some(entries) if entries == width => list.get_item(PySlice::new(list.py(), 0, length as isize, 1)),
        // A batch of one, which the readers unwrap.
        Some(1) if list.get_item(0)?.len().is_ok_and(|entries| entries == width) => {
            cut(list.get_item(0)?, (width, length))
        }
        _ => Ok(list),
    }
}
