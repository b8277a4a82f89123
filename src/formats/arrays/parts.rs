//! Gives each response its part of every array.

use std::ops::Range;
use std::sync::Arc;

use super::layout::{Layout, check_offsets, counts, offsets_of, token_shape};
use super::{Array, Elements};
use crate::base::text::counted;
use crate::formats::column::{Column, Kind};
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

pub(super) struct Part {
    pub array: Array,
    share: Share,
    /// The shape of one entry of the first axis.
    inner: Vec<usize>,
}

/// Whether the rules may look at the values of an array with this name.
pub(super) fn is_needed(name: &str, rules: &Rules) -> bool {
    rules.demands.own_fields || is_known(name, rules)
}

fn is_known(name: &str, rules: &Rules) -> bool {
    rules.fields_named(name).next().is_some() || rules.lookalike(name) == Some(Lookalike::Length)
}

/// A part for each of `arrays`, but those that are only the offsets of another.
pub(super) fn share_out(arrays: Vec<&Array>, student: &Array, layout: &Layout, rules: &Rules) -> Vec<Part> {
    let mut splits: Vec<Arc<[usize]>> = layout.offsets.iter().cloned().collect();
    let mut kept = Vec::new();
    for array in arrays {
        let split = as_offsets(array, layout.responses);
        let is_offsets = split.as_ref().is_some_and(|offsets| offsets.len() == array.count());
        // Beside padded log-probs, the rules must see a name such as `cu_seqlens`.
        if !is_offsets || (layout.offsets.is_none() && rules.lookalike(&array.name).is_some()) {
            kept.push(array);
        }
        splits.extend(split.map(Into::into));
    }
    let part = |array: &Array| {
        let unknown = |why: String| (Share::Unknown(array.says(why)), &[][..]);
        let (share, inner) = match &array.elements {
            Elements::Unreadable(why) => unknown(why.clone()),
            _ if !is_needed(&array.name, rules) => unknown("was not read".into()),
            _ => share(array, student, layout, &splits, rules).unwrap_or_else(|| {
                let (shape, responses) = (&array.shape, counted(layout.responses, "response"));
                let advice = "Save it with an entry for each response, or with offsets of its own, or leave it out";
                unknown(format!("has the shape {shape:?}, but there are {responses}. {advice}"))
            }),
        };
        Part { array: array.clone(), share, inner: inner.to_vec() }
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
    let is_per_token = rules.fields_named(&array.name).any(|(field, _)| Field::PER_TOKEN.contains(&field));
    let is_label = !is_per_token && is_known(&array.name, rules) && rules.fields.source(Field::Actions) != array.name;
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

impl Part {
    pub fn column(&self, rows: &Range<usize>) -> std::io::Result<Column> {
        let entries = match &self.share {
            Share::Same => 0..1,
            Share::Rows => rows.clone(),
            Share::Packed(offsets) => offsets[rows.start]..offsets[rows.end],
            Share::Unknown(why) => return Ok(Column::new(Kind::Unreadable(why.clone()))),
        };
        let stride = if self.array.count() == 0 { 0 } else { self.inner.iter().product() };
        let mut column = self.array.read(entries.start * stride..entries.end * stride)?;
        for (axis, &width) in self.inner.iter().enumerate().rev() {
            let lists = self.inner[..axis].iter().fold(entries.len(), |lists, &length| lists * length);
            let ranges = (0..lists).map(|list| list * width..(list + 1) * width).collect();
            column = Column::new(Kind::List { ranges, items: Box::new(column) });
        }
        Ok(match &self.share {
            Share::Same => Column::new(Kind::Dictionary { keys: vec![0; rows.len()], values: Box::new(column) }),
            Share::Packed(offsets) => {
                let ranges = rows.clone().map(|row| offsets[row] - entries.start..offsets[row + 1] - entries.start);
                Column::new(Kind::List { ranges: ranges.collect(), items: Box::new(column) })
            }
            _ => column,
        })
    }
}
