//! Entries of the Arrow types that are read as text: strings, bytes, times and decimals.

use std::borrow::Cow;

use arrow_array::cast::AsArray;
use arrow_array::types::{self, ArrowTemporalType};
use arrow_array::{Array, PrimitiveArray, downcast_temporal_array};
use arrow_schema::DataType;

/// `None` if the array is of another type.
#[inline]
pub(super) fn text(array: &dyn Array, index: usize) -> Option<Cow<'_, str>> {
    Some(match array.data_type() {
        DataType::Utf8 => array.as_string::<i32>().value(index).into(),
        DataType::LargeUtf8 => array.as_string::<i64>().value(index).into(),
        DataType::Utf8View => array.as_string_view().value(index).into(),
        DataType::Binary => binary(array.as_binary::<i32>().value(index)),
        DataType::LargeBinary => binary(array.as_binary::<i64>().value(index)),
        DataType::BinaryView => binary(array.as_binary_view().value(index)),
        DataType::FixedSizeBinary(_) => binary(array.as_fixed_size_binary().value(index)),
        _ => time(array, index)?.into(),
    })
}

/// Text if the bytes are UTF-8, and otherwise `0x` and their hex digits.
fn binary(bytes: &[u8]) -> Cow<'_, str> {
    match std::str::from_utf8(bytes) {
        Ok(text) => text.into(),
        Err(_) => format!("0x{}", bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>()).into(),
    }
}

/// A duration, such as `1500 ms`, or a moment.
fn time(array: &dyn Array, index: usize) -> Option<String> {
    match array.data_type() {
        DataType::Duration(unit) => Some(format!("{} {unit}", array.to_data().buffer::<i64>(0)[index])),
        _ => downcast_temporal_array!(array => Some(moment(array, index)), _ => None),
    }
}

/// A date, a time or both, in ISO 8601. One that is out of range keeps its number.
fn moment<T: ArrowTemporalType>(array: &PrimitiveArray<T>, index: usize) -> String
where
    i64: From<T::Native>,
{
    let shown = match array.data_type() {
        DataType::Timestamp(_, Some(_)) => array.value_as_datetime(index).map(|utc| format!("{utc:?}Z")),
        DataType::Timestamp(_, None) => array.value_as_datetime(index).map(|local| format!("{local:?}")),
        DataType::Date32 | DataType::Date64 => array.value_as_date(index).map(|date| date.to_string()),
        _ => array.value_as_time(index).map(|time| time.to_string()),
    };
    shown.unwrap_or_else(|| i64::from(array.value(index)).to_string())
}

/// The digits of an entry, in an array of decimals.
pub(super) fn decimal(array: &dyn Array, index: usize) -> String {
    match array.data_type() {
        DataType::Decimal32(..) => array.as_primitive::<types::Decimal32Type>().value_as_string(index),
        DataType::Decimal64(..) => array.as_primitive::<types::Decimal64Type>().value_as_string(index),
        DataType::Decimal128(..) => array.as_primitive::<types::Decimal128Type>().value_as_string(index),
        _ => array.as_primitive::<types::Decimal256Type>().value_as_string(index),
    }
}
