//! Gives each response its part of every array.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::{Array as _, ArrayRef, DictionaryArray, LargeListArray, UInt8Array};
use arrow_buffer::OffsetBuffer;

use super::array::{Array, Elements};
use super::layout::{Layout, check_offsets, counts, offsets_of, token_shape};
use crate::base::text::counted;
use crate::formats::table::unread;
use crate::records::{Field, Lookalike, Rules};

/// How an array's first axis is shared out among the responses.
enum Share {
    /// It has one value, which holds for all.
    Same,
    /// An entry each.
    Rows,
    /// The entries from one offset to the next.
    Packed(Arc<[usize]>),
    /// In no way that can be told. It says why.
    Unknown(String),
}

pub(super) struct NamedArray {
    array: Array,
    share: Share,
    /// The shape of one entry of the first axis.
    inner: Vec<usize>,
}

/// Whether the values of an array with this name are needed, whatever its shape.
pub(super) fn must_be_read(name: &str, rules: &Rules) -> bool {
    rules.demands.own_fields || is_sought(name, rules) || may_be_length(name, rules)
}

/// Whether its values are needed if it has an entry for each token, because they could show padding.
pub(super) fn may_mark_padding(name: &str, rules: &Rules) -> bool {
    matches!(rules.likeness(name).as_list, Some(Lookalike::Weights | Lookalike::List))
}

fn is_sought(name: &str, rules: &Rules) -> bool {
    rules.fields_named(name).next().is_some()
}

fn may_be_length(name: &str, rules: &Rules) -> bool {
    matches!(rules.likeness(name).as_single, Some(Lookalike::Length | Lookalike::Count))
}

/// A part for each of `arrays`, but those that are only the offsets of another.
pub(super) fn share_out(arrays: Vec<&Array>, student: &Array, layout: &Layout, rules: &Rules) -> Vec<NamedArray> {
    let mut splits: Vec<Arc<[usize]>> = layout.offsets.iter().cloned().collect();
    let mut kept = Vec::new();
    for array in arrays {
        let split = as_offsets(array, layout.responses);
        let is_offsets = split.as_ref().is_some_and(|offsets| offsets.len() == array.count());
        // Beside padded log-probs, the rules must see a name such as `cu_seqlens`.
        if !is_offsets || (layout.offsets.is_none() && may_be_length(&array.name, rules)) {
            kept.push(array);
        }
        splits.extend(split.map(Into::into));
    }
    let part = |array: &Array| {
        let unknown = |why: String| (Share::Unknown(array.says(why)), &[][..]);
        let marks_tokens = may_mark_padding(&array.name, rules) && token_shape(array) == token_shape(student);
        let (share, inner) = match &array.elements {
            Elements::Unreadable(why) => unknown(why.clone()),
            _ if !marks_tokens && !must_be_read(&array.name, rules) => unknown("was not read".into()),
            _ => share(array, student, layout, &splits, rules).unwrap_or_else(|| {
                let (shape, responses) = (&array.shape, counted(layout.responses, "response"));
                let advice = "Save it with an entry for each response, or with offsets of its own, or leave it out";
                unknown(format!("has the shape {shape:?}, but there are {responses}. {advice}"))
            }),
        };
        NamedArray { array: array.clone(), share, inner: inner.to_vec() }
    };
    kept.into_iter().map(part).collect()
}

/// The offsets that this array gives, if its name and values are those of some packed array's offsets or lengths.
fn as_offsets(array: &Array, responses: usize) -> Option<Vec<usize>> {
    let is_named = |word: &str| array.name.to_lowercase().contains(word);
    let offsets = match array.shape[..] {
        [entries] if entries == responses + 1 && (is_named("offset") || is_named("cu_")) => {
            counts(array, usize::MAX).ok()?
        }
        [entries] if entries == responses && is_named("len") => offsets_of(counts(array, usize::MAX).ok()?),
        _ => return None,
    };
    check_offsets(&offsets, *offsets.last()?).ok().map(|()| offsets)
}

/// How to share out `array`, and the shape of each entry. `splits` are all the offsets that a packed one could have.
fn share<'a>(
    array: &'a Array,
    student: &Array,
    layout: &Layout,
    splits: &[Arc<[usize]>],
    rules: &Rules,
) -> Option<(Share, &'a [usize])> {
    const MOST_AXES: usize = 8;
    let is_per_token = rules.fields_named(&array.name).any(|sought| Field::PER_TOKEN.contains(&sought.field));
    let is_known = is_sought(&array.name, rules) || may_be_length(&array.name, rules);
    let is_label = !is_per_token && is_known && rules.fields.source(Field::Actions) != array.name;
    let shape = if is_per_token { token_shape(array) } else { &array.shape };
    // An array with no elements takes no bytes, so nothing else bounds its other axes.
    if shape.len() > MOST_AXES || (array.count() == 0 && shape.len() > 2 && shape[1..].contains(&0)) {
        return None;
    }
    match (shape, &layout.offsets) {
        ([], _) => Some((Share::Same, &[])),
        // Also a column of labels, `[responses, 1]`.
        _ if is_label && array.count() == layout.responses => Some((Share::Rows, &[])),
        (_, Some(offsets)) if is_per_token && shape == token_shape(student) => {
            Some((Share::Packed(offsets.clone()), &[]))
        }
        ([rows, inner @ ..], _) if *rows == layout.responses => Some((Share::Rows, inner)),
        ([1], _) => Some((Share::Same, &[])),
        // A packed array may have a first axis of 1, as a batch of one sequence has.
        ([1, entries, inner @ ..] | [entries, inner @ ..], _) => {
            let mut fitting = splits.iter().filter(|offsets| offsets.last() == Some(entries));
            let first = fitting.next()?;
            fitting.all(|other| other == first).then(|| (Share::Packed(first.clone()), inner))
        }
    }
}

/// An array with its field.
type Column = (arrow_schema::Field, ArrayRef);

impl NamedArray {
    /// A column with an entry for each of these responses.
    pub fn column(&self, rows: &Range<usize>) -> std::io::Result<Column> {
        let entries = match &self.share {
            Share::Same => 0..1,
            Share::Rows => rows.clone(),
            Share::Packed(offsets) => offsets[rows.start]..offsets[rows.end],
            Share::Unknown(why) => return Ok(unread(&self.array.name, rows.len(), why)),
        };
        let stride = if self.array.count() == 0 { 0 } else { self.inner.iter().product() };
        let mut column = self.array.read(entries.start * stride..entries.end * stride)?;
        for (axis, &width) in self.inner.iter().enumerate().rev() {
            let lists = self.inner[..axis].iter().fold(entries.len(), |lists, &length| lists * length);
            column = as_lists(column, std::iter::repeat_n(width, lists));
        }
        Ok(match &self.share {
            Share::Same => repeated(column, rows.len()),
            Share::Packed(offsets) => as_lists(column, rows.clone().map(|row| offsets[row + 1] - offsets[row])),
            _ => column,
        })
    }
}

/// Cuts a column into consecutive lists of these lengths.
fn as_lists((field, items): Column, lengths: impl Iterator<Item = usize>) -> Column {
    let name = field.name().clone();
    let lists = LargeListArray::new(field.into(), OffsetBuffer::from_lengths(lengths), items, None);
    (arrow_schema::Field::new(name, lists.data_type().clone(), true), Arc::new(lists))
}

/// Repeats a column's one entry.
fn repeated((field, entry): Column, rows: usize) -> Column {
    let array = DictionaryArray::new(UInt8Array::from_value(0, rows), entry);
    (field.with_data_type(array.data_type().clone()), Arc::new(array))
}
