//! Finds, from a table's types alone, where the fields that the rules look for lie.

use arrow_array::cast::AsArray;
use arrow_schema::{DataType, Fields};

use super::cell::{Cell, Column, item_field};
use crate::records::{FIELDS, Lookalike, Rules};

/// The way from a value to one inside it: the index of a struct's field, or of a list's item, at each level.
type Route = Vec<usize>;

/// The way from a row to one of its fields.
pub struct Path {
    /// The index of the table's column.
    pub column: usize,
    pub(super) steps: Route,
    /// For a name such as `content.*.logprob`, `steps` lead to the list, and these lead on from each of its items.
    pub(super) within_items: Route,
}

pub struct Paths {
    pub fields: [Option<Path>; FIELDS],
    /// Each with its dotted name.
    pub lookalikes: Vec<(Lookalike, String, Path)>,
    /// A name that is sought, and that two columns have.
    pub(super) repeated: Option<String>,
}

impl Paths {
    pub fn find(columns: &Fields, rules: &Rules) -> Self {
        let mut paths = Self { fields: [const { None }; FIELDS], lookalikes: Vec::new(), repeated: None };
        let row = DataType::Struct(columns.clone());
        for sought in rules.sought() {
            let mut found = Vec::new();
            for (steps, data_type) in ways_to(&row, sought.name) {
                let Some(within) = sought.within_items else {
                    found.push(Path::new(&steps, Vec::new()));
                    continue;
                };
                let onward = item_field(data_type).map_or(Vec::new(), |item| ways_to(item.data_type(), within));
                found.extend(onward.into_iter().map(|(within_items, _)| Path::new(&steps, within_items)));
            }
            if found.len() > 1 {
                paths.repeated = Some(sought.name.into());
            }
            let path = &mut paths.fields[sought.field as usize];
            *path = path.take().or(found.pop());
        }
        paths.add_lookalikes(columns, "", &[], rules);
        paths
    }

    fn add_lookalikes(&mut self, members: &Fields, prefix: &str, steps: &[usize], rules: &Rules) {
        for (index, member) in members.iter().enumerate() {
            let (name, steps) = (format!("{prefix}{}", member.name()), [steps, &[index]].concat());
            if let DataType::Struct(inner) = unencoded(member.data_type()) {
                self.add_lookalikes(inner, &format!("{name}."), &steps, rules);
            }
            if rules.fields_named(&name).next().is_some() {
                continue;
            }
            // A list may be a mask or, where it has one item, a length.
            let likeness = rules.likeness(&name);
            let (as_single, as_list) =
                (likeness.as_single, likeness.as_list.filter(|_| holds_numbers(member.data_type())));
            for class in as_single.into_iter().chain(as_list.filter(|_| as_list != as_single)) {
                self.lookalikes.push((class, name.clone(), Path::new(&steps, Vec::new())));
            }
        }
    }
}

impl Path {
    fn new(steps_from_row: &[usize], within_items: Route) -> Self {
        Self { column: steps_from_row[0], steps: steps_from_row[1..].to_vec(), within_items }
    }
}

/// The type of the values of a dictionary or of runs. Any other type is its own.
pub(super) fn unencoded(data_type: &DataType) -> &DataType {
    match data_type {
        DataType::Dictionary(_, values) => unencoded(values),
        DataType::RunEndEncoded(_, values) => unencoded(values.data_type()),
        other => other,
    }
}

/// Whether this is a list of numbers or flags, or a list of such lists.
fn holds_numbers(data_type: &DataType) -> bool {
    item_field(unencoded(data_type)).is_some_and(|item| {
        let item = unencoded(item.data_type());
        item.is_numeric() || matches!(item, DataType::Boolean | DataType::FixedSizeBinary(2)) || holds_numbers(item)
    })
}

/// Every way to read a dotted name, with the type that it leads to. A field's own name may have dots too.
fn ways_to<'t>(data_type: &'t DataType, name: &str) -> Vec<(Route, &'t DataType)> {
    let mut ways = Vec::new();
    let mut try_step = |step: usize, step_name: &str, inner: &'t DataType| match name.strip_prefix(step_name) {
        Some("") => ways.push((vec![step], unencoded(inner))),
        Some(rest) if rest.starts_with('.') => {
            let onward = ways_to(inner, &rest[1..]).into_iter();
            ways.extend(onward.map(|(steps, end)| ([vec![step], steps].concat(), end)));
        }
        _ => {}
    };
    let data_type = unencoded(data_type);
    if let DataType::Struct(members) = data_type {
        members.iter().enumerate().for_each(|(index, member)| try_step(index, member.name(), member.data_type()));
    } else if let Some(item) = item_field(data_type) {
        let digits = name.split('.').next().unwrap_or(name);
        digits.parse().into_iter().for_each(|index| try_step(index, digits, item.data_type()));
    }
    ways
}

/// What `steps` lead to from `cell`: `None` if a list on the way is too short, and `Some(None)` for a null.
#[inline]
pub(super) fn follow<'a>(mut cell: Option<Cell<'a>>, steps: &[usize]) -> Option<Option<Cell<'a>>> {
    for &step in steps {
        let Some(outer) = cell else { break };
        cell = match outer.column.array.as_struct_opt() {
            Some(members) => Column::member(members, step).cell(outer.index),
            None => outer.list().and_then(|mut list| Some(list.items.cell(list.range.nth(step)?)))?,
        };
    }
    Some(cell)
}
