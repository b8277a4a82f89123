//! Finds the responses in arrays of log-probs: padded rows, or packed with offsets or lengths.

use std::ops::Range;
use std::sync::Arc;

use super::array::Array;
use crate::base::text::counted;
use crate::records::Value;

/// Where the responses lie in the log-probs.
pub(super) struct Layout {
    pub responses: usize,
    /// The width of padded rows.
    width: usize,
    /// Where packed responses start, and then the end.
    pub offsets: Option<Arc<[usize]>>,
}

/// The shape less a last axis of 1, which `gather` leaves behind.
pub(super) fn token_shape(array: &Array) -> &[usize] {
    match &array.shape[..] {
        [_, _, 1] => &array.shape[..2],
        shape => shape,
    }
}

/// The array's elements, each of which must be a count of at most `most`.
pub(super) fn counts(array: &Array, most: usize) -> Result<Vec<usize>, String> {
    let dtype = array.dtype()?;
    let bytes = array.storage.read(0, array.count() * dtype.size());
    let bytes = bytes.map_err(|error| array.says(format_args!("cannot be read ({error})")))?;
    let count = |(index, element)| match Value::from_number(dtype, element) {
        Value::Integer(count) if (0..=most as i128).contains(&count) => Ok(count as usize),
        other => {
            Err(array.says(format_args!("holds {} at {index}, which does not fit {most} values", other.describe())))
        }
    };
    bytes.chunks(dtype.size()).enumerate().map(count).collect()
}

pub(super) fn offsets_of(lengths: Vec<usize>) -> Vec<usize> {
    let ends = lengths.into_iter().scan(0usize, |end, length| {
        *end = end.saturating_add(length);
        Some(*end)
    });
    std::iter::once(0).chain(ends).collect()
}

/// Checks that `offsets` cut `values` into consecutive parts.
pub(super) fn check_offsets(offsets: &[usize], values: usize) -> Result<(), String> {
    if let Some(row) = offsets.windows(2).position(|pair| pair[1] < pair[0]) {
        return Err(format!("row {row}: offsets go backwards, from {} to {}", offsets[row], offsets[row + 1]));
    }
    match (offsets.first(), offsets.last()) {
        (Some(0), Some(&last)) if last == values => Ok(()),
        (Some(first), Some(last)) => {
            Err(format!("the responses must cover all {values} values, but they run from {first} to {last}"))
        }
        _ => Err("offsets needs one entry for each response, and one more for the end".into()),
    }
}

impl Layout {
    pub fn find(student: &Array, lengths: Option<&Array>, offsets: Option<&Array>) -> Result<Self, String> {
        let values = student.count();
        let offsets = match (token_shape(student), lengths, offsets) {
            (_, Some(_), Some(_)) => return Err("give only one of lengths and offsets".into()),
            ([_] | [1, _] | [_, 1], _, Some(offsets)) => counts(offsets, values)?,
            // One row with several lengths is packed.
            (&[rows, width], _, None) if rows != 1 || lengths.is_none_or(|lengths| lengths.count() == 1) => {
                // Rows of no tokens take no bytes, so nothing else bounds their number.
                if width == 0 && rows > 1 << 16 {
                    return Err(student.says(format_args!("claims {} of no tokens", counted(rows, "row"))));
                }
                if let Some(lengths) = lengths.filter(|lengths| lengths.count() != rows) {
                    return Err(lengths.says(format_args!("has {} entries for {rows} rows", lengths.count())));
                }
                return Ok(Self { responses: rows, width, offsets: None });
            }
            ([_] | [1, _], Some(lengths), _) => offsets_of(counts(lengths, values)?),
            ([_], None, None) => return Err(student.says("has one dimension, but there are no offsets or lengths")),
            (shape, ..) => {
                let expected = "[responses, tokens], or [tokens] with offsets";
                return Err(student.says(format_args!("has the shape {shape:?}, where {expected} is expected")));
            }
        };
        check_offsets(&offsets, values)?;
        Ok(Self { responses: offsets.len() - 1, width: 0, offsets: Some(offsets.into()) })
    }

    /// The responses from `first` on that have about this many `tokens`. `None` after the last.
    pub fn stretch(&self, first: usize, tokens: usize) -> Option<Range<usize>> {
        let start = |row: usize| self.offsets.as_ref().map_or(row * self.width, |offsets| offsets[row]);
        let last = self.responses.min(first + tokens / 32);
        let end = (first + 1..last).find(|&end| start(end) - start(first) >= tokens).unwrap_or(last);
        (first < end).then_some(first..end)
    }
}
