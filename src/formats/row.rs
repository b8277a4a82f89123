//! One row of a table of columns, as a record.

use std::ops::Range;
use std::rc::Rc;

use super::column::{Cell, Column, Kind, push_cell};
use super::{Visit, json};
use crate::Place;
use crate::base::place::At;
use crate::records::{Decoded, Extent, FIELDS, Field, FieldName, Lookalike, Numbers, Record, Rules, Value};

/// The way from a row to one of its values: the index of a struct's field, or of a list's item, at each level.
type Path = Vec<usize>;

/// Where the fields that the rules look for lie in a column of structs.
pub(super) struct Paths {
    pub fields: [Option<Path>; FIELDS],
    pub lookalikes: Vec<(Lookalike, String, Path)>,
    /// A name that is sought, and that two columns have.
    repeated: Option<String>,
}

impl Paths {
    pub fn find(table: &Column, rules: &Rules) -> Self {
        let mut paths = Self { fields: [const { None }; FIELDS], lookalikes: Vec::new(), repeated: None };
        for &(name, field, _) in rules.sought() {
            let mut found = paths_to(table, name);
            if found.len() > 1 {
                paths.repeated = Some(name.into());
            }
            paths.fields[field as usize] = paths.fields[field as usize].take().or(found.pop());
        }
        paths.add_lookalikes(table, "", &[], rules);
        paths
    }

    fn add_lookalikes(&mut self, column: &Column, prefix: &str, path: &[usize], rules: &Rules) {
        let Kind::Struct(fields) = &column.kind else { return };
        for (index, (name, field)) in fields.iter().enumerate() {
            let (name, path) = (format!("{prefix}{name}"), [path, &[index]].concat());
            self.add_lookalikes(field, &format!("{name}."), &path, rules);
            self.lookalikes.extend(rules.lookalike(&name).map(|class| (class, name, path)));
        }
    }
}

/// Every way to read a dotted name. A field's own name may have dots too.
fn paths_to(column: &Column, name: &str) -> Vec<Path> {
    let onward = |step: usize, step_name: &str, inner: &Column| -> Vec<Path> {
        let rests = match name.strip_prefix(step_name) {
            Some("") => vec![Vec::new()],
            Some(rest) => rest.strip_prefix('.').map_or(Vec::new(), |rest| paths_to(inner, rest)),
            None => Vec::new(),
        };
        rests.into_iter().map(|rest| [vec![step], rest].concat()).collect()
    };
    match &column.kind {
        Kind::Struct(fields) => {
            fields.iter().enumerate().flat_map(|(index, (name, field))| onward(index, name, field)).collect()
        }
        Kind::List { items, .. } => {
            let digits = name.split('.').next().unwrap_or(name);
            digits.parse().map_or(Vec::new(), |item| onward(item, digits, items))
        }
        _ => Vec::new(),
    }
}

pub(super) struct Row<'a> {
    cell: Cell<'a>,
    paths: Rc<Paths>,
    rules: &'a Rules<'a>,
}

impl<'a> Row<'a> {
    /// Some rows of a column of structs.
    pub fn all(table: &'a Column, rows: Range<usize>, rules: &'a Rules) -> impl Iterator<Item = Decoded<Self>> {
        let paths = Rc::new(Paths::find(table, rules));
        rows.map(move |row| match (table.cell(row), &paths.repeated) {
            (_, Some(name)) => Err(format!("the field {name:?} appears twice").into()),
            (Some(cell), _) if matches!(table.kind, Kind::Struct(_)) => Ok(Self { cell, paths: paths.clone(), rules }),
            _ => Err("expected an object".into()),
        })
    }

    pub fn column_names(&self) -> Vec<&'a str> {
        let Kind::Struct(fields) = &self.cell.column.kind else { return Vec::new() };
        fields.iter().map(|(name, _)| name.as_str()).collect()
    }

    /// `None` if a list on the way is too short, and `Some(None)` for a null.
    #[inline]
    fn follow(&self, path: &[usize]) -> Option<Option<Cell<'a>>> {
        let mut cell = Some(self.cell);
        for &step in path {
            let Some(outer) = cell else { break };
            cell = match &outer.column.kind {
                Kind::Struct(fields) => fields[step].1.cell(outer.index),
                _ => outer.items().and_then(|(items, mut range)| Some(items.cell(range.nth(step)?)))?,
            };
        }
        Some(cell)
    }

    #[inline]
    fn find(&self, field: Field) -> Option<Option<Cell<'a>>> {
        self.follow(self.paths.fields[field as usize].as_ref()?)
    }

    fn tokens(&self, field: Field) -> Option<Cell<'a>> {
        self.find(field).flatten().map(Cell::unwrapped)
    }

    /// A field as JSON, whose reader takes the unusual lists: those with nulls, text or further lists in them.
    fn json_of(&self, field: Field) -> Decoded<String> {
        self.tokens(field).map_or(Ok("null".into()), Cell::json)
    }
}

impl Record for Row<'_> {
    fn value(&self, field: Field) -> Decoded<Option<Value<'_>>> {
        self.find(field).map(|cell| cell.map_or(Ok(Value::Null), Cell::value)).transpose()
    }

    fn numbers(&self, field: Field) -> Decoded<Numbers<'_>> {
        match self.tokens(field).and_then(Cell::numbers) {
            Some(view) if field == Field::Mask || view.dtype != crate::DType::Bool => Ok(Numbers::Stored(view)),
            _ => json::numbers(&self.json_of(field)?, field, self.rules.fields.source(field)),
        }
    }

    fn entry(&self, field: Field, token: usize) -> String {
        json::entry(&self.json_of(field).unwrap_or_default(), token)
    }

    fn texts(&self, field: Field) -> Option<Vec<String>> {
        json::texts(&self.find(field)??.json().ok()?)
    }

    fn records(&self, field: Field) -> Option<Vec<Decoded<Box<dyn Record + '_>>>> {
        let cell = self.find(field)??;
        if let Kind::Json(texts) = &cell.column.kind {
            let std::borrow::Cow::Borrowed(text) = texts.get(cell.index) else { return None };
            return json::records(text, self.rules);
        }
        let (items, range) = cell.items()?;
        Some(Row::all(items, range, self.rules).map(|row| Ok(Box::new(row?) as Box<dyn Record>)).collect())
    }

    fn lookalikes(&self, class: Lookalike) -> Vec<(&str, Decoded<Value<'_>>)> {
        let of_class = self.paths.lookalikes.iter().filter(|lookalike| lookalike.0 == class);
        of_class.filter_map(|(_, name, path)| Some((name.as_str(), self.follow(path)??.value()))).collect()
    }

    fn names(&self) -> Vec<FieldName> {
        let mut names = Vec::new();
        add_names(Some(self.cell), String::new(), &mut names);
        names
    }

    fn json(&self, extent: Extent) -> Decoded<String> {
        let per_token = Field::PER_TOKEN.map(|field| self.tokens(field));
        let cut = |column: &Column, all: Range<usize>| {
            let is_per_token = || per_token.iter().flatten().any(|cell| std::ptr::eq(cell.column, column));
            if all.len() == extent.width && is_per_token() { all.start..all.start + extent.length } else { all }
        };
        let mut out = String::new();
        push_cell(&mut out, Some(self.cell), &cut)?;
        Ok(out)
    }
}

/// Looks inside structs, and inside the first few items of a list of them.
fn add_names(cell: Option<Cell>, name: String, names: &mut Vec<FieldName>) {
    let inner = |step: &str| if name.is_empty() { step.to_owned() } else { format!("{name}.{step}") };
    match cell.map(|cell| (&cell.column.kind, cell.index)) {
        _ if names.len() >= json::MOST_NAMES => {}
        Some((Kind::Struct(fields), index)) => {
            fields.iter().for_each(|(step, field)| add_names(field.cell(index), inner(step), names));
        }
        Some((Kind::List { ranges, items }, index))
            if matches!(items.kind, Kind::Struct(_)) && !ranges[index].is_empty() =>
        {
            for (step, item) in ranges[index].clone().take(json::NAMED_ITEMS).enumerate() {
                add_names(items.cell(item), inner(&step.to_string()), names);
            }
        }
        _ => names.push(FieldName { name, is_null: cell.is_none() }),
    }
}

/// Visits all of `table`, which holds these `rows` of the input `name`.
pub(super) fn visit_all(name: &str, table: &Column, rows: Range<usize>, rules: &Rules, visit: Visit) {
    let mut place = Place::whole(name);
    for (row, number) in Row::all(table, 0..rows.len(), rules).zip(rows) {
        place.at = At::Row(number as u64);
        if visit(&place, row.as_ref().map(|row| row as &dyn Record).map_err(Clone::clone)).is_break() {
            break;
        }
    }
}
