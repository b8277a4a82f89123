//! One entry of an Arrow array, whatever the array's type. Nothing is converted or copied until it is asked for.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{
    Array, ArrayRef, ArrowPrimitiveType, ListLikeArray, MapArray, NullArray, StructArray, downcast_dictionary_array,
    downcast_run_array, types,
};
use arrow_buffer::NullBuffer;
use arrow_schema::{DataType, Field};

use super::text::{decimal, text};
use crate::DType;
use crate::base::text::excerpt;
use crate::formats::json;
use crate::records::{Decoded, Value};

/// Arrow's extension type for text that holds JSON.
pub const JSON_TYPE: &str = "arrow.json";
/// Arrow's extension type for flags of one byte each, which are stored as `Int8`.
pub const BYTE_FLAG_TYPE: &str = "arrow.bool8";
/// Arrow has no bfloat16. This is Lance's extension type for it, which is stored as `FixedSizeBinary(2)`.
pub const BFLOAT16_TYPE: &str = "lance.bfloat16";
/// The key under which the field of an [`unread`] column says why it has no values.
const WHY_UNREAD: &str = "frontier_opd.unread";

/// A field of an extension type, whose values are stored as `storage`.
pub fn extension_field(name: &str, storage: DataType, extension: &str) -> Field {
    Field::new(name, storage, true).with_metadata(HashMap::from([("ARROW:extension:name".into(), extension.into())]))
}

/// Stands in for a column that was not decoded, or cannot be. Reading one of its entries is an error that says `why`.
pub fn unread(name: &str, rows: usize, why: &str) -> (Field, ArrayRef) {
    let field = Field::new(name, DataType::Null, true).with_metadata(HashMap::from([(WHY_UNREAD.into(), why.into())]));
    (field, Arc::new(NullArray::new(rows)))
}

/// An array, with the field that names it and gives its extension type.
#[derive(Clone, Copy)]
pub(super) struct Column<'a> {
    field: &'a Field,
    pub array: &'a dyn Array,
    // Every cell needs these two, and asking the array for them is a dynamic call.
    pub data_type: &'a DataType,
    nulls: Option<&'a NullBuffer>,
}

/// An entry that is not null. Its column holds the values themselves, and is not a dictionary, runs or a union.
#[derive(Clone, Copy)]
pub(super) struct Cell<'a> {
    pub column: Column<'a>,
    pub index: usize,
}

/// What a cell holds.
pub(super) enum Content<'a> {
    /// The bytes of a number or a flag.
    Number(DType, &'a [u8]),
    Text(Cow<'a, str>),
    /// Text that is itself a value in JSON.
    Json(Cow<'a, str>),
    List(List<'a>),
    /// The cell is a row of this array.
    Struct(&'a StructArray),
    Map(&'a MapArray),
}

/// The items of one list, which are a range of a column.
#[derive(Clone)]
pub(super) struct List<'a> {
    pub items: Column<'a>,
    pub range: Range<usize>,
}

impl<'a> Column<'a> {
    #[inline]
    pub fn new(field: &'a Field, array: &'a ArrayRef) -> Self {
        let array = array.as_ref();
        Self { field, array, data_type: array.data_type(), nulls: array.nulls().filter(|nulls| nulls.null_count() > 0) }
    }

    /// The column of a struct's field.
    #[inline]
    pub fn member(of: &'a StructArray, index: usize) -> Self {
        Self::new(&of.fields()[index], of.column(index))
    }

    /// The columns of all a struct's fields, with their names.
    pub fn members(of: &'a StructArray) -> impl Iterator<Item = (&'a str, Self)> {
        let member = |(field, array): (&'a Arc<Field>, _)| (field.name().as_str(), Self::new(field, array));
        of.fields().iter().zip(of.columns()).map(member)
    }

    /// `None` if the entry is null.
    #[inline]
    pub fn cell(self, index: usize) -> Option<Cell<'a>> {
        match self.data_type {
            _ if self.nulls.is_some_and(|nulls| nulls.is_null(index)) => None,
            DataType::Null if !self.field.metadata().contains_key(WHY_UNREAD) => None,
            DataType::Dictionary(..) | DataType::RunEndEncoded(..) | DataType::Union(..) => self.encoded_cell(index),
            _ => Some(Cell { column: self, index }),
        }
    }

    /// The entry of a column that only says where, in another array, each of its values is.
    fn encoded_cell(self, index: usize) -> Option<Cell<'a>> {
        let array = self.array;
        let (field, values, position) = match self.data_type {
            DataType::Union(variants, _) => {
                let (union, variant) = (array.as_union(), array.as_union().type_id(index));
                let (_, field) = variants.iter().find(|(id, _)| *id == variant)?;
                (field.as_ref(), union.child(variant), union.value_offset(index))
            }
            DataType::RunEndEncoded(..) => downcast_run_array!(
                array => (self.field, array.values(), array.get_physical_index(index)),
                _ => unreachable!("the type is one of runs"),
            ),
            _ => downcast_dictionary_array!(
                array => (self.field, array.values(), array.key(index)?),
                _ => unreachable!("the type is a dictionary"),
            ),
        };
        Self::new(field, values).cell(position)
    }

    #[inline]
    pub fn has_null(self, range: &Range<usize>) -> bool {
        self.nulls.is_some_and(|nulls| nulls.slice(range.start, range.len()).null_count() > 0)
    }

    /// The type and the bytes of all the entries, if they are numbers that lie side by side.
    #[inline]
    pub fn numbers(self) -> Option<(DType, &'a [u8])> {
        fn bytes<T: ArrowPrimitiveType>(array: &dyn Array) -> &[u8] {
            array.as_primitive::<T>().values().inner()
        }
        let array = self.array;
        Some(match self.data_type {
            DataType::Int8 if self.is_extension(BYTE_FLAG_TYPE) => (DType::Bool, bytes::<types::Int8Type>(array)),
            DataType::Int8 => (DType::I8, bytes::<types::Int8Type>(array)),
            DataType::Int16 => (DType::I16, bytes::<types::Int16Type>(array)),
            DataType::Int32 => (DType::I32, bytes::<types::Int32Type>(array)),
            DataType::Int64 => (DType::I64, bytes::<types::Int64Type>(array)),
            DataType::UInt8 => (DType::U8, bytes::<types::UInt8Type>(array)),
            DataType::UInt16 => (DType::U16, bytes::<types::UInt16Type>(array)),
            DataType::UInt32 => (DType::U32, bytes::<types::UInt32Type>(array)),
            DataType::UInt64 => (DType::U64, bytes::<types::UInt64Type>(array)),
            DataType::Float16 => (DType::F16, bytes::<types::Float16Type>(array)),
            DataType::Float32 => (DType::F32, bytes::<types::Float32Type>(array)),
            DataType::Float64 => (DType::F64, bytes::<types::Float64Type>(array)),
            DataType::FixedSizeBinary(2) if self.is_extension(BFLOAT16_TYPE) => {
                (DType::BF16, array.as_fixed_size_binary().value_data())
            }
            _ => return None,
        })
    }

    /// If the entries are lists: where each one's items are, and the column of all the items.
    #[inline]
    pub fn lists(self) -> Option<(&'a dyn ListLikeArray, Self)> {
        let (item, lists): (_, &dyn ListLikeArray) = match self.data_type {
            DataType::List(item) => (item, self.array.as_list::<i32>()),
            DataType::LargeList(item) => (item, self.array.as_list::<i64>()),
            DataType::FixedSizeList(item, _) => (item, self.array.as_fixed_size_list()),
            DataType::ListView(item) => (item, self.array.as_list_view::<i32>()),
            DataType::LargeListView(item) => (item, self.array.as_list_view::<i64>()),
            _ => return None,
        };
        Some((lists, Self::new(item, lists.values())))
    }

    #[inline]
    pub fn holds_json(self) -> bool {
        self.is_extension(JSON_TYPE)
    }

    #[inline]
    fn is_extension(self, name: &str) -> bool {
        !self.field.metadata().is_empty() && self.field.extension_type_name() == Some(name)
    }

    #[cold]
    fn why_unreadable(self) -> String {
        let (name, data_type) = (excerpt(self.field.name()), excerpt(&self.data_type.to_string()));
        match self.field.metadata().get(WHY_UNREAD) {
            Some(why) => crate::base::text::printable(why).into_owned(),
            None => format!("the column {name} has the unsupported type {data_type}"),
        }
    }
}

/// The field of a list's items, if this is one of Arrow's five kinds of list.
#[inline]
pub(super) fn item_field(data_type: &DataType) -> Option<&Field> {
    use DataType::*;
    match data_type {
        List(item) | LargeList(item) | FixedSizeList(item, _) | ListView(item) | LargeListView(item) => Some(item),
        _ => None,
    }
}

impl<'a> Cell<'a> {
    #[inline]
    pub fn content(self) -> Decoded<Content<'a>> {
        let Self { column, index } = self;
        if let Some((dtype, bytes)) = column.numbers() {
            return Ok(Content::Number(dtype, &bytes[index * dtype.size()..][..dtype.size()]));
        }
        Ok(match column.data_type {
            DataType::Boolean => {
                Content::Number(DType::Bool, if column.array.as_boolean().value(index) { &[1] } else { &[0] })
            }
            DataType::Struct(_) => Content::Struct(column.array.as_struct()),
            DataType::Map(..) => Content::Map(column.array.as_map()),
            other if other.is_decimal() => Content::Json(decimal(column.array, index).into()),
            _ => match self.list() {
                Some(list) => Content::List(list),
                None => {
                    let text = text(column.array, index).ok_or_else(|| column.why_unreadable())?;
                    if column.holds_json() { Content::Json(text) } else { Content::Text(text) }
                }
            },
        })
    }

    #[inline]
    pub fn value(self) -> Decoded<Value<'a>> {
        Ok(match self.content()? {
            Content::Number(dtype, bytes) => Value::from_number(dtype, bytes),
            Content::Text(text) => Value::Text(text),
            Content::Json(text) => json::value(text.trim())?.into_owned(),
            Content::List(_) => Value::Nested("a list".into()),
            Content::Struct(_) | Content::Map(_) => Value::Nested("an object".into()),
        })
    }

    #[inline]
    pub fn list(self) -> Option<List<'a>> {
        let (lists, items) = self.column.lists()?;
        Some(List { items, range: lists.element_range(self.index) })
    }
}

/// The value of a cell, or of a null.
#[inline]
pub(super) fn value_of(cell: Option<Cell>) -> Decoded<Value> {
    cell.map_or(Ok(Value::Null), Cell::value)
}

impl<'a> List<'a> {
    /// Each item, with `None` for a null.
    pub fn cells(&self) -> impl Iterator<Item = Option<Cell<'a>>> + use<'a> {
        let items = self.items;
        self.range.clone().map(move |index| items.cell(index))
    }
}
