//! Columns of values, which is what arrays, Parquet and Arrow are all decoded to.

use std::borrow::Cow;
use std::fmt::Write;
use std::ops::Range;

use arrow_buffer::{Buffer, NullBuffer};

use super::json;
use crate::base::text::{push_compact, push_json};
use crate::records::{Decoded, Value};
use crate::{DType, HostView, View};

pub(super) struct Column {
    pub nulls: Option<NullBuffer>,
    pub kind: Kind,
}

pub(super) enum Kind {
    /// Also flags, a byte each.
    Numbers(DType, Buffer),
    Text(Box<dyn Texts>),
    /// Text that is itself a value in JSON.
    Json(Box<dyn Texts>),
    /// Entry `i` is the `items` in `ranges[i]`.
    List {
        ranges: Vec<Range<usize>>,
        items: Box<Column>,
    },
    Struct(Vec<(String, Column)>),
    /// A list of structs, each of a key and its value.
    Map(Box<Column>),
    /// Entry `i` is entry `keys[i]` of `values`.
    Dictionary {
        keys: Vec<usize>,
        values: Box<Column>,
    },
    /// Why the column cannot be read. That is an error only if it is needed.
    Unreadable(String),
}

pub(super) trait Texts {
    fn get(&self, index: usize) -> Cow<'_, str>;
}

impl Texts for Vec<String> {
    fn get(&self, index: usize) -> Cow<'_, str> {
        self[index].as_str().into()
    }
}

impl Column {
    pub fn new(kind: Kind) -> Self {
        Self { nulls: None, kind }
    }

    /// Stands in for a column that nothing will look at.
    pub fn unread() -> Self {
        Self::new(Kind::Unreadable("the column was not read".into()))
    }

    /// `None` if the entry is null.
    #[inline]
    pub fn cell(&self, index: usize) -> Option<Cell<'_>> {
        match &self.kind {
            _ if self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(index)) => None,
            Kind::Dictionary { keys, values } => values.cell(keys[index]),
            _ => Some(Cell { column: self, index }),
        }
    }
}

/// One entry of a column that is not a dictionary. It is not null.
#[derive(Clone, Copy)]
pub(super) struct Cell<'a> {
    pub column: &'a Column,
    pub index: usize,
}

/// Which of a list's items to write, given the list's column and all its items.
pub(super) type Cut<'c> = &'c dyn Fn(&Column, Range<usize>) -> Range<usize>;

impl<'a> Cell<'a> {
    #[inline]
    pub fn value(self) -> Decoded<Value<'a>> {
        Ok(match &self.column.kind {
            Kind::Numbers(dtype, bytes) => number(*dtype, &bytes[self.index * dtype.size()..][..dtype.size()]),
            Kind::Text(texts) => Value::Text(texts.get(self.index)),
            Kind::Json(texts) => json::value(texts.get(self.index).trim())?.into_owned(),
            Kind::Unreadable(why) => return Err(why.as_str().into()),
            // The rules read `[7]` as a length. Longer lists are not worth writing out.
            Kind::List { ranges, .. } if ranges[self.index].len() == 1 && self.numbers().is_some() => {
                Value::Nested(self.json()?.into())
            }
            Kind::List { .. } => Value::Nested("a list".into()),
            _ => Value::Nested("an object".into()),
        })
    }

    /// The column of a list's items, and which of them are this list's.
    #[inline]
    pub fn items(self) -> Option<(&'a Column, Range<usize>)> {
        let Kind::List { ranges, items } = &self.column.kind else { return None };
        Some((items, ranges[self.index].clone()))
    }

    /// The list of tokens inside a batch of one, or inside a tensor of Arrow's or Ray's whose shape varies by row.
    #[inline]
    pub fn unwrapped(self) -> Self {
        let inner = match (&self.column.kind, self.items()) {
            (Kind::Struct(fields), _) if fields.iter().map(|field| &field.0).eq(["data", "shape"]) => {
                fields[0].1.cell(self.index)
            }
            (_, Some((items, range))) if range.len() == 1 => items.cell(range.start),
            _ => None,
        };
        inner.filter(|inner| inner.items().is_some()).unwrap_or(self)
    }

    /// A list's items where they lie, if they are all numbers.
    #[inline]
    pub fn numbers(self) -> Option<HostView<'a>> {
        let (Column { nulls, kind: Kind::Numbers(dtype, bytes) }, range) = self.items()? else { return None };
        if nulls.as_ref().is_some_and(|nulls| nulls.slice(range.start, range.len()).null_count() > 0) {
            return None;
        }
        Some(View::row(&bytes[range.start * dtype.size()..range.end * dtype.size()], *dtype))
    }

    pub fn json(self) -> Decoded<String> {
        let mut out = String::new();
        push_cell(&mut out, Some(self), &|_, all| all)?;
        Ok(out)
    }
}

#[inline]
fn number(dtype: DType, bytes: &[u8]) -> Value<'static> {
    let digits = match dtype {
        DType::Bool if bytes[0] <= 1 => return Value::Bool(bytes[0] == 1),
        DType::BF16 => half::bf16::MANTISSA_DIGITS,
        DType::F16 => half::f16::MANTISSA_DIGITS,
        DType::F32 => f32::MANTISSA_DIGITS,
        DType::F64 => f64::MANTISSA_DIGITS,
        _ => return Value::Integer(dtype.integer(bytes)),
    };
    Value::from_float(dtype.number(bytes), digits)
}

/// Appends a cell as JSON, spelling NaN and the infinities as Python does.
pub(super) fn push_cell(out: &mut String, cell: Option<Cell>, cut: Cut) -> Decoded<()> {
    let Some(Cell { column, index }) = cell else {
        out.push_str("null");
        return Ok(());
    };
    match &column.kind {
        Kind::Numbers(dtype, bytes) => {
            let bytes = &bytes[index * dtype.size()..][..dtype.size()];
            let _ = match dtype.number(bytes) {
                _ if *dtype == DType::Bool && bytes[0] <= 1 => write!(out, "{}", bytes[0] == 1),
                _ if !dtype.is_float() => write!(out, "{}", dtype.integer(bytes)),
                f64::INFINITY => write!(out, "Infinity"),
                f64::NEG_INFINITY => write!(out, "-Infinity"),
                float => write!(out, "{float:?}"),
            };
        }
        Kind::Text(texts) => push_json(out, &texts.get(index)),
        Kind::Json(texts) => push_compact(out, json::validated(&texts.get(index))?),
        Kind::List { ranges, items } => {
            let range = cut(column, ranges[index].clone());
            push_each(out, ['[', ']'], range, |out, item| push_cell(out, items.cell(item), cut))?;
        }
        Kind::Struct(fields) => push_each(out, ['{', '}'], fields, |out, (name, field)| {
            push_json(out, name);
            out.push(':');
            push_cell(out, field.cell(index), cut)
        })?,
        Kind::Map(entries) => {
            let Some((Column { kind: Kind::Struct(pair), .. }, range)) = entries.cell(index).and_then(Cell::items)
            else {
                return push_cell(out, None, cut);
            };
            push_each(out, ['{', '}'], range, |out, entry| {
                match pair[0].1.cell(entry).map_or(Ok(Value::Null), Cell::value)? {
                    Value::Text(key) => push_json(out, &key),
                    key => push_json(out, &key.describe()),
                }
                out.push(':');
                push_cell(out, pair[1].1.cell(entry), cut)
            })?;
        }
        Kind::Dictionary { .. } => unreachable!("`Column::cell` looks through dictionaries"),
        Kind::Unreadable(why) => return Err(why.as_str().into()),
    }
    Ok(())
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
    }
    out.push(close);
    Ok(())
}
