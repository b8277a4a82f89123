//! A shortcut for the usual field: a column of the table itself, with no nulls, of numbers, flags, text or lists.
//!
//! A [`Cell`](super::cell::Cell) finds its array's type anew each time, which for short responses takes as long as
//! scoring them. This finds it once for all the rows of a block.

use arrow_array::cast::AsArray;
use arrow_array::{BooleanArray, ListLikeArray, StringArray};

use super::cell::Column;
use super::tokens::{stored, unpacked};
use crate::DType;
use crate::records::{Numbers, Value};

#[derive(Clone, Copy)]
pub(super) enum Plain<'a> {
    Numbers(DType, &'a [u8]),
    Flags(&'a BooleanArray),
    Texts(&'a StringArray),
    ListsOfNumbers(&'a dyn ListLikeArray, DType, &'a [u8]),
    ListsOfFlags(&'a dyn ListLikeArray, &'a BooleanArray),
}

impl<'a> Plain<'a> {
    /// `None` if the column is not so plain.
    pub fn of(column: Column<'a>) -> Option<Self> {
        let without_nulls = |column: Column<'a>| (column.array.null_count() == 0).then_some(column);
        if let Some((lists, items)) = without_nulls(column)?.lists() {
            return match without_nulls(items)?.numbers() {
                Some((dtype, bytes)) => Some(Self::ListsOfNumbers(lists, dtype, bytes)),
                None => Some(Self::ListsOfFlags(lists, items.array.as_boolean_opt()?)),
            };
        }
        let numbers = column.numbers().map(|(dtype, bytes)| Self::Numbers(dtype, bytes));
        let flags = column.array.as_boolean_opt().map(Self::Flags);
        let texts = column.array.as_string_opt().filter(|_| !column.holds_json()).map(Self::Texts);
        numbers.or(flags).or(texts)
    }

    #[inline]
    pub fn value(&self, row: usize) -> Value<'a> {
        match *self {
            Self::Numbers(dtype, bytes) => Value::from_number(dtype, &bytes[row * dtype.size()..][..dtype.size()]),
            Self::Flags(flags) => Value::Bool(flags.value(row)),
            Self::Texts(texts) => Value::Text(texts.value(row).into()),
            Self::ListsOfNumbers(..) | Self::ListsOfFlags(..) => Value::Nested("a list".into()),
        }
    }

    /// A row's list, if it is one of numbers or, for a mask, of flags.
    #[inline]
    pub fn numbers(&self, row: usize, is_mask: bool) -> Option<Numbers<'a>> {
        match *self {
            Self::ListsOfNumbers(lists, dtype, bytes) if is_mask || dtype != DType::Bool => {
                Some(stored(dtype, bytes, &lists.element_range(row)))
            }
            Self::ListsOfFlags(lists, flags) if is_mask => Some(unpacked(flags, &lists.element_range(row))),
            _ => None,
        }
    }
}
