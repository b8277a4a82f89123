//! Writes cells as JSON, for the pool and for messages.

use std::fmt::Write;

use arrow_array::StructArray;

use super::cell::{Cell, Column, Content, List, value_of};
use crate::DType;
use crate::base::text::{push_compact, push_json};
use crate::formats::json::{MAX_RECORD_BYTES, validated};
use crate::records::{Decoded, Value};

/// Says how many of a list's items to write, given the list's cell and the number that it has.
pub(super) type Cut<'c> = &'c dyn Fn(Cell, usize) -> usize;

/// Appends one row of `table` as an object.
pub(super) fn push_row(out: &mut String, table: &StructArray, row: usize, cut: Cut) -> Decoded<()> {
    push_each(out, ['{', '}'], Column::members(table), |out, (name, column)| {
        push_json(out, name);
        out.push(':');
        push_cell(out, column.cell(row), cut)
    })
}

/// Appends a cell, or a null.
pub(super) fn push_cell(out: &mut String, cell: Option<Cell>, cut: Cut) -> Decoded<()> {
    let Some(cell) = cell else {
        out.push_str("null");
        return Ok(());
    };
    match cell.content()? {
        Content::Number(dtype, bytes) => push_number(out, dtype, bytes),
        Content::Text(text) => push_json(out, &text),
        Content::Json(text) => push_compact(out, validated(&text)?),
        Content::List(list) => push_list(out, &list, cut(cell, list.range.len()), cut)?,
        Content::Struct(table) => push_row(out, table, cell.index, cut)?,
        Content::Map(map) => {
            let [keys, values] = [0, 1].map(|member| Column::member(map.entries(), member));
            let [start, end] = [cell.index, cell.index + 1].map(|index| map.value_offsets()[index] as usize);
            push_each(out, ['{', '}'], start..end, |out, entry| {
                match value_of(keys.cell(entry))? {
                    Value::Text(key) => push_json(out, &key),
                    key => push_json(out, &key.describe()),
                }
                out.push(':');
                push_cell(out, values.cell(entry), cut)
            })?;
        }
    }
    Ok(())
}

/// Appends the first `count` items of a list.
fn push_list(out: &mut String, list: &List, count: usize, cut: Cut) -> Decoded<()> {
    // Most lists are of plain numbers, whose type need be looked up only once.
    match list.items.numbers().filter(|_| !list.items.has_null(&list.range)) {
        Some((dtype, bytes)) => {
            let numbers = bytes[list.range.start * dtype.size()..].chunks_exact(dtype.size());
            push_each(out, ['[', ']'], numbers.take(count), |out, bytes| {
                push_number(out, dtype, bytes);
                Ok(())
            })
        }
        None => push_each(out, ['[', ']'], list.cells().take(count), |out, item| push_cell(out, item, cut)),
    }
}

/// NaN and the infinities are spelt as Python spells them.
fn push_number(out: &mut String, dtype: DType, bytes: &[u8]) {
    let _ = match dtype.number(bytes) {
        _ if dtype == DType::Bool && bytes[0] <= 1 => write!(out, "{}", bytes[0] == 1),
        _ if !dtype.is_float() => write!(out, "{}", dtype.integer(bytes)),
        f64::INFINITY => write!(out, "Infinity"),
        f64::NEG_INFINITY => write!(out, "-Infinity"),
        float => write!(out, "{float:?}"),
    };
}

fn push_each<T>(
    out: &mut String,
    [open, close]: [char; 2],
    parts: impl IntoIterator<Item = T>,
    push: impl Fn(&mut String, T) -> Decoded<()>,
) -> Decoded<()> {
    out.push(open);
    for (index, part) in parts.into_iter().enumerate() {
        out.extend((index > 0).then_some(','));
        push(out, part)?;
        // Nulls and runs take no room in Arrow, so a small file can claim a list of any length.
        if out.len() > MAX_RECORD_BYTES {
            return Err(format!("as JSON, the row is longer than the limit of {} MiB", MAX_RECORD_BYTES >> 20).into());
        }
    }
    out.push(close);
    Ok(())
}
