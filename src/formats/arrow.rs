//! Arrow record batches, from an IPC file or stream or from the caller, as columns.

use std::borrow::Cow;
use std::cell::Cell;
use std::io::BufReader;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Once};

use arrow_array::cast::AsArray;
use arrow_array::types::{self, ArrowTemporalType, DecimalType};
use arrow_array::{
    Array, ArrayRef, GenericListArray, GenericListViewArray, OffsetSizeTrait, PrimitiveArray, RecordBatch,
    downcast_temporal_array,
};
use arrow_buffer::Buffer;
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_schema::{ArrowError, DataType, Field};

use super::column::{Column, Kind, Texts};
use super::source::Stream;
use super::storage::{Storage, damaged};
use super::{Block, Blocks, row};
use crate::base::text::{excerpt, excerpt_of};
use crate::records::Rules;
use crate::{DType, Place, Result};

pub(crate) type Batches = Box<dyn Iterator<Item = Result<RecordBatch, ArrowError>> + Send>;

/// The name of Arrow's extension type for text that holds JSON.
pub(super) const JSON_TYPE: &str = "arrow.json";

/// Runs a call of Apache's crates, which panic on some damaged files. Such a panic is an error, and is not printed.
pub(super) fn guarded<T, E: ToString>(call: impl FnOnce() -> Result<T, E>) -> Result<T, String> {
    thread_local!(static IS_GUARDED: Cell<bool> = const { Cell::new(false) });
    static QUIET: Once = Once::new();
    QUIET.call_once(|| {
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !IS_GUARDED.get() {
                print(panic);
            }
        }));
    });
    let was_guarded = IS_GUARDED.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(call));
    IS_GUARDED.set(was_guarded);
    match outcome {
        Ok(result) => result.map_err(|error| error.to_string()),
        Err(_) => Err("its parts contradict each other".into()),
    }
}

pub(super) fn file(name: &str, storage: &Storage) -> Result<Batches> {
    let reader = guarded(|| FileReader::try_new(storage.reader(), None)).map_err(|error| damaged(name, error))?;
    Ok(Box::new(reader))
}

pub(super) fn stream(name: &str, stream: Stream) -> Result<Batches> {
    let reader = guarded(|| StreamReader::try_new(BufReader::new(stream), None));
    Ok(Box::new(reader.map_err(|error| damaged(name, error))?))
}

/// The most rows in a block.
pub(super) const BLOCK_ROWS: usize = 4096;

pub(super) fn blocks<'a>(name: Arc<str>, mut batches: Batches, rules: &'a Rules, block_tokens: usize) -> Blocks<'a> {
    // The batch that is being cut into blocks, and the rows in each of them.
    let mut current: Option<(RecordBatch, usize)> = None;
    let (mut next_row, mut has_failed) = (0, false);
    Box::new(std::iter::from_fn(move || {
        while current.as_ref().is_none_or(|(rest, _)| rest.num_rows() == 0) {
            if has_failed {
                return None;
            }
            match guarded(|| batches.next().transpose()).transpose()? {
                Ok(batch) => current = Some((batch.clone(), rows_in_block(&batch, block_tokens))),
                Err(error) => {
                    has_failed = true;
                    let cause = format!("the Arrow data is cut short or cannot be read ({})", excerpt_of(&error, 400));
                    return Some(Err(Place::whole(&name).error(cause)));
                }
            }
        }
        let (rest, most) = current.as_mut()?;
        let count = rest.num_rows().min(*most);
        let (batch, rows, name) = (rest.slice(0, count), next_row..next_row + count, name.clone());
        (*rest, next_row) = (rest.slice(count, rest.num_rows() - count), rows.end);
        let block: Block = Box::new(move |visit| {
            row::visit_all(&name, &Column::new(Kind::Struct(columns(&batch))), rows, rules, visit);
            Ok(())
        });
        Some(Ok(block))
    }))
}

/// Takes the largest column for log-probs of four bytes each.
fn rows_in_block(batch: &RecordBatch, block_tokens: usize) -> usize {
    let bytes = batch.columns().iter().map(|column| column.to_data().get_slice_memory_size().unwrap_or(0)).max();
    let row_tokens = bytes.unwrap_or(0) / 4 / batch.num_rows().max(1);
    (block_tokens / row_tokens.max(1)).clamp(1, BLOCK_ROWS)
}

pub(super) fn columns(batch: &RecordBatch) -> Vec<(String, Column)> {
    let fields = batch.schema_ref().fields().iter();
    fields.zip(batch.columns()).map(|(field, array)| (field.name().clone(), column(field, array))).collect()
}

fn column(field: &Field, array: &ArrayRef) -> Column {
    let numbers = |dtype: DType| {
        let data = array.to_data();
        Kind::Numbers(
            dtype,
            data.buffers()[0].slice_with_length(data.offset() * dtype.size(), data.len() * dtype.size()),
        )
    };
    let kind = match array.data_type() {
        DataType::Null => return Column { nulls: array.logical_nulls(), ..Column::unread() },
        DataType::Boolean => Kind::Numbers(DType::Bool, flag_bytes(array)),
        DataType::Int8 => numbers(DType::I8),
        DataType::Int16 => numbers(DType::I16),
        DataType::Int32 => numbers(DType::I32),
        DataType::Int64 => numbers(DType::I64),
        DataType::UInt8 => numbers(DType::U8),
        DataType::UInt16 => numbers(DType::U16),
        DataType::UInt32 => numbers(DType::U32),
        DataType::UInt64 => numbers(DType::U64),
        DataType::Float16 => numbers(DType::F16),
        DataType::Float32 => numbers(DType::F32),
        DataType::Float64 => numbers(DType::F64),
        DataType::List(item) => offset_list(item, array.as_list::<i32>()),
        DataType::LargeList(item) => offset_list(item, array.as_list::<i64>()),
        DataType::ListView(item) => view_list(item, array.as_list_view::<i32>()),
        DataType::LargeListView(item) => view_list(item, array.as_list_view::<i64>()),
        DataType::FixedSizeList(item, width) => {
            let width = *width as usize;
            list(item, array.as_fixed_size_list().values(), (0..array.len()).map(|row| row * width..(row + 1) * width))
        }
        DataType::Struct(fields) => {
            let children = fields.iter().zip(array.as_struct().columns());
            Kind::Struct(children.map(|(field, child)| (field.name().clone(), column(field, child))).collect())
        }
        DataType::Map(entry, _) => {
            let map = array.as_map();
            let ranges = map.value_offsets().windows(2).map(|pair| pair[0] as usize..pair[1] as usize);
            Kind::Map(Box::new(Column::new(list(entry, &(Arc::new(map.entries().clone()) as ArrayRef), ranges))))
        }
        DataType::Dictionary(..) => {
            let dictionary = array.as_any_dictionary();
            // With no values, every key is null.
            let keys = if dictionary.values().is_empty() { Vec::new() } else { dictionary.normalized_keys() };
            Kind::Dictionary { keys, values: Box::new(column(field, dictionary.values())) }
        }
        DataType::Decimal32(..) => Kind::Json(Box::new(Shown(array.clone(), decimal::<types::Decimal32Type>))),
        DataType::Decimal64(..) => Kind::Json(Box::new(Shown(array.clone(), decimal::<types::Decimal64Type>))),
        DataType::Decimal128(..) => Kind::Json(Box::new(Shown(array.clone(), decimal::<types::Decimal128Type>))),
        DataType::Decimal256(..) => Kind::Json(Box::new(Shown(array.clone(), decimal::<types::Decimal256Type>))),
        other => match as_text(other) {
            Some(show) if field.extension_type_name() == Some(JSON_TYPE) => {
                Kind::Json(Box::new(Shown(array.clone(), show)))
            }
            Some(show) => Kind::Text(Box::new(Shown(array.clone(), show))),
            None => {
                let (name, other) = (excerpt(field.name()), excerpt(&other.to_string()));
                Kind::Unreadable(format!("the column {name} has the unsupported type {other}"))
            }
        },
    };
    Column { nulls: array.nulls().filter(|nulls| nulls.null_count() > 0).cloned(), kind }
}

fn flag_bytes(array: &ArrayRef) -> Buffer {
    let flags = array.as_boolean().values();
    let mut bytes = Vec::with_capacity(flags.len() + 64);
    for word in flags.bit_chunks().iter_padded() {
        bytes.extend((0..64).map(|bit| (word >> bit) as u8 & 1));
    }
    Buffer::from_vec(bytes)
}

fn offset_list<O: OffsetSizeTrait>(item: &Field, array: &GenericListArray<O>) -> Kind {
    list(item, array.values(), array.value_offsets().windows(2).map(|pair| pair[0].as_usize()..pair[1].as_usize()))
}

fn view_list<O: OffsetSizeTrait>(item: &Field, array: &GenericListViewArray<O>) -> Kind {
    let views = array.value_offsets().iter().zip(array.value_sizes());
    list(item, array.values(), views.map(|(start, size)| start.as_usize()..start.as_usize() + size.as_usize()))
}

/// A slice of a list array still has all the items of the whole, so only those that it uses are converted.
fn list(item: &Field, values: &ArrayRef, ranges: impl Iterator<Item = Range<usize>> + Clone) -> Kind {
    let first = ranges.clone().map(|range| range.start).min().unwrap_or(0);
    let end = ranges.clone().map(|range| range.end).max().unwrap_or(0);
    Kind::List {
        ranges: ranges.map(|range| range.start - first..range.end - first).collect(),
        items: Box::new(column(item, &values.slice(first, end - first))),
    }
}

/// Gives one entry of an array as text.
type Show = fn(&dyn Array, usize) -> Cow<'_, str>;

struct Shown(ArrayRef, Show);

impl Texts for Shown {
    fn get(&self, index: usize) -> Cow<'_, str> {
        self.1(&self.0, index)
    }
}

fn as_text(data_type: &DataType) -> Option<Show> {
    Some(match data_type {
        DataType::Utf8 => |array, index| array.as_string::<i32>().value(index).into(),
        DataType::LargeUtf8 => |array, index| array.as_string::<i64>().value(index).into(),
        DataType::Utf8View => |array, index| array.as_string_view().value(index).into(),
        DataType::Binary => |array, index| binary(array.as_binary::<i32>().value(index)),
        DataType::LargeBinary => |array, index| binary(array.as_binary::<i64>().value(index)),
        DataType::BinaryView => |array, index| binary(array.as_binary_view().value(index)),
        DataType::FixedSizeBinary(_) => |array, index| binary(array.as_fixed_size_binary().value(index)),
        DataType::Interval(_) => return None,
        DataType::Duration(_) => duration,
        other if other.is_temporal() => {
            |array, index| downcast_temporal_array!(array => moment(array, index), _ => String::new()).into()
        }
        _ => return None,
    })
}

/// Text if the bytes are UTF-8, and otherwise `0x` and their hex digits.
fn binary(bytes: &[u8]) -> Cow<'_, str> {
    let hex =
        |_| std::iter::once("0x".into()).chain(bytes.iter().map(|byte| format!("{byte:02x}"))).collect::<String>();
    std::str::from_utf8(bytes).map_err(hex).map_or_else(Cow::Owned, Cow::Borrowed)
}

fn decimal<T: DecimalType>(array: &dyn Array, index: usize) -> Cow<'_, str> {
    array.as_primitive::<T>().value_as_string(index).into()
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

/// Such as `1500 ms`.
fn duration(array: &dyn Array, index: usize) -> Cow<'_, str> {
    let DataType::Duration(unit) = array.data_type() else { unreachable!("`as_text` has matched the type") };
    format!("{} {unit}", array.to_data().buffer::<i64>(0)[index]).into()
}
