//! Writes lines of JSON as Parquet.
//!
//! The last line may add a column or widen a type, so the lines are held in a temporary file and read twice: once for
//! the columns' types, and once for their values. A field whose values have no one type becomes a column of JSON text.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Seek, Write};
use std::sync::Arc;

use arrow_array::types::{ArrowPrimitiveType, Float64Type, Int64Type, UInt64Type};
use arrow_array::{
    Array, ArrayRef, BooleanArray, ListArray, NullArray, PrimitiveArray, RecordBatch, StringArray, StructArray,
};
use arrow_buffer::{NullBuffer, OffsetBuffer};
use arrow_schema::{DataType, Field};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use tempfile::SpooledTempFile;

use crate::formats::json::{self, Cursor};
use crate::formats::table::{JSON_TYPE, extension_field};

/// The bytes of JSON that are converted at a time, and the bytes of Parquet in a row group.
const BATCH_BYTES: usize = 8 << 20;
const ROW_GROUP_BYTES: usize = 64 << 20;
/// An object with more keys than this over all lines, or nested deeper, is written as JSON text.
const MOST_KEYS: usize = 1000;
const MOST_DEPTH: usize = 16;

pub(crate) struct ParquetOutput {
    pub lines: SpooledTempFile,
    sink: Box<dyn Write + Send>,
}

impl ParquetOutput {
    pub fn new(sink: Box<dyn Write + Send>) -> Self {
        Self { lines: tempfile::spooled_tempfile(BATCH_BYTES), sink }
    }

    pub fn finish(&mut self) -> io::Result<()> {
        let mut shape = Shape::Object(Keys::default());
        batches(&mut self.lines, |lines| {
            for line in lines {
                shape.add(json::validated(line).map_err(io::Error::other)?, 0);
            }
            Ok(())
        })?;
        if !matches!(shape, Shape::Object(_)) {
            return Err(io::Error::other(format!("Parquet holds objects, of up to {MOST_KEYS} fields in all")));
        }
        let batch = |lines: &[&str]| -> RecordBatch {
            let Shape::Object(keys) = &shape else { unreachable!("the shape was just matched") };
            keys.array(&lines.iter().copied().map(Some).collect::<Vec<_>>()).into()
        };
        let properties = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .set_max_row_group_bytes(Some(ROW_GROUP_BYTES))
            .build();
        let mut writer = ArrowWriter::try_new(&mut self.sink, batch(&[]).schema(), Some(properties))?;
        batches(&mut self.lines, |lines| Ok(writer.write(&batch(lines))?))?;
        writer.close()?;
        Ok(())
    }
}

/// Passes all the lines to `each`, some at a time.
fn batches(file: &mut SpooledTempFile, mut each: impl FnMut(&[&str]) -> io::Result<()>) -> io::Result<()> {
    // Every line has an entry in every column, so short lines must be few too.
    const MOST_LINES: usize = 4096;
    file.rewind()?;
    let (mut reader, mut text) = (BufReader::with_capacity(1 << 16, file), String::new());
    loop {
        text.clear();
        for _ in 0..MOST_LINES {
            if text.len() >= BATCH_BYTES || reader.read_line(&mut text)? == 0 {
                break;
            }
        }
        if text.is_empty() {
            return Ok(());
        }
        each(&text.lines().map(str::trim).filter(|line| !line.is_empty()).collect::<Vec<_>>())?;
    }
}

/// The type that holds all the values seen so far of one field.
enum Shape {
    Null,
    Flag,
    /// Numbers, among which flags count as 0 and 1. `whole` is the least and the greatest of the integers.
    Number {
        whole: (i128, i128),
        has_floats: bool,
    },
    Text,
    List(Box<Shape>),
    Object(Keys),
    Mixed,
}

/// An object's fields, in order of first appearance.
#[derive(Default)]
struct Keys {
    shapes: Vec<(String, Shape)>,
    indices: HashMap<String, usize>,
}

impl Shape {
    /// Widens this to hold `json`, which is valid.
    fn add(&mut self, json: &str, depth: usize) {
        let first = json.as_bytes()[0];
        let is_number = matches!(first, b'-' | b'0'..=b'9' | b'N' | b'I');
        match (&*self, first) {
            (_, b'n') => return,
            (Self::Null, b'[') if depth < MOST_DEPTH => *self = Self::List(Box::new(Self::Null)),
            (Self::Null, b'{') if depth < MOST_DEPTH => *self = Self::Object(Keys::default()),
            (Self::Null, b'"') => *self = Self::Text,
            (Self::Null, b't' | b'f') => *self = Self::Flag,
            (Self::Null | Self::Flag, _) if is_number => *self = Self::Number { whole: (0, 0), has_floats: false },
            _ => {}
        }
        let fits = match (&mut *self, first) {
            (Self::Flag | Self::Number { .. }, b't' | b'f') => true,
            (Self::Number { has_floats, .. }, _) if is_number && json.contains(['.', 'e', 'E', 'N', 'I']) => {
                *has_floats = true;
                true
            }
            (Self::Number { whole, .. }, _) => {
                json.parse().map(|integer: i128| *whole = (whole.0.min(integer), whole.1.max(integer))).is_ok()
            }
            // Half a surrogate pair has no UTF-8.
            (Self::Text, b'"') => Cursor::new(json).string().is_ok(),
            (Self::List(item), b'[') => {
                json::items(json).into_iter().for_each(|json| item.add(json, depth + 1));
                true
            }
            (Self::Object(keys), b'{') => {
                json::members(json).into_iter().for_each(|(key, json)| keys.shape_of(&key).add(json, depth + 1));
                keys.shapes.len() <= MOST_KEYS
            }
            _ => false,
        };
        if !fits {
            *self = Self::Mixed;
        }
    }

    /// The column of these `values`, with its field. A value that is absent is `None`.
    fn column(&self, name: &str, values: Vec<Option<&str>>) -> (Field, ArrayRef) {
        const EXACT_IN_FLOATS: i128 = 1 << f64::MANTISSA_DIGITS;
        let values: Vec<_> = values.into_iter().map(|value| value.filter(|json| *json != "null")).collect();
        let within = |(least, greatest): (i128, i128), low: i128, high: i128| low <= least && greatest <= high;
        let array: ArrayRef = match *self {
            Self::Null => Arc::new(NullArray::new(values.len())),
            Self::Flag => Arc::new(values.iter().map(|json| json.map(|json| json == "true")).collect::<BooleanArray>()),
            Self::Number { whole, has_floats: true } if within(whole, -EXACT_IN_FLOATS, EXACT_IN_FLOATS) => {
                numbers::<Float64Type>(&values)
            }
            Self::Number { whole, has_floats: false } if within(whole, i64::MIN.into(), i64::MAX.into()) => {
                numbers::<Int64Type>(&values)
            }
            Self::Number { whole, has_floats: false } if within(whole, 0, u64::MAX.into()) => {
                numbers::<UInt64Type>(&values)
            }
            Self::Text => {
                Arc::new(values.iter().map(|json| Cursor::new((*json)?).string().ok()).collect::<StringArray>())
            }
            Self::List(ref item) => {
                let lists: Vec<_> = values.iter().map(|json| json.map(json::items).unwrap_or_default()).collect();
                let (field, items) = item.column("element", lists.iter().flatten().copied().map(Some).collect());
                let offsets = OffsetBuffer::from_lengths(lists.iter().map(Vec::len));
                Arc::new(ListArray::new(field.into(), offsets, items, nulls(&values)))
            }
            // Parquet has no struct without fields.
            Self::Object(ref keys) if !keys.shapes.is_empty() => Arc::new(keys.array(&values)),
            _ => return (extension_field(name, DataType::Utf8, JSON_TYPE), Arc::new(StringArray::from(values))),
        };
        (Field::new(name, array.data_type().clone(), true), array)
    }
}

impl Keys {
    fn shape_of(&mut self, key: &str) -> &mut Shape {
        if !self.indices.contains_key(key) {
            self.indices.insert(key.into(), self.shapes.len());
            self.shapes.push((key.into(), Shape::Null));
        }
        &mut self.shapes[self.indices[key]].1
    }

    fn array(&self, objects: &[Option<&str>]) -> StructArray {
        let mut columns = vec![vec![None; objects.len()]; self.shapes.len()];
        for (row, object) in objects.iter().enumerate() {
            for (key, json) in object.map(json::members).unwrap_or_default() {
                columns[self.indices[key.as_ref()]][row] = Some(json);
            }
        }
        let (fields, arrays): (Vec<_>, Vec<_>) =
            self.shapes.iter().zip(columns).map(|((name, shape), values)| shape.column(name, values)).unzip();
        StructArray::try_new_with_length(fields.into(), arrays, nulls(objects), objects.len())
            .expect("each column has its field's type, and an entry for each object")
    }
}

fn numbers<T: ArrowPrimitiveType<Native: std::str::FromStr>>(values: &[Option<&str>]) -> ArrayRef {
    let parse = |json: &Option<&str>| match (*json)? {
        "true" => "1".parse().ok(),
        "false" | "-0" => "0".parse().ok(),
        digits => digits.parse::<T::Native>().ok(),
    };
    Arc::new(values.iter().map(parse).collect::<PrimitiveArray<T>>())
}

fn nulls(values: &[Option<&str>]) -> Option<NullBuffer> {
    values.contains(&None).then(|| values.iter().map(Option::is_some).collect())
}
