//! One row of a table, as a record.

use std::borrow::Cow;
use std::ops::Range;
use std::rc::Rc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, StructArray};
use arrow_schema::DataType;

use super::cell::{Cell, Column, Content, value_of};
use super::json::{push_cell, push_row};
use super::path::{Path, Paths, follow};
use super::plain::Plain;
use super::tokens::Tokens;
use crate::Place;
use crate::base::place::At;
use crate::base::text::excerpt;
use crate::formats::block::Visit;
use crate::formats::json;
use crate::records::{Decoded, Extent, FIELDS, Field, FieldName, NotTokens, Numbers, Record, Rules, Unnamed, Value};

/// What the rows of one table share.
struct Table<'a> {
    array: &'a StructArray,
    columns: Vec<Column<'a>>,
    paths: Paths,
    /// For each field, the quick way to it if there is one.
    plain: [Option<Plain<'a>>; FIELDS],
    rules: &'a Rules<'a>,
}

pub struct Row<'a> {
    table: Rc<Table<'a>>,
    index: usize,
}

/// Visits these `rows` of `table`. The first of them is row `first_number` of the input `name`.
pub fn visit_rows(
    name: &str,
    first_number: usize,
    table: &StructArray,
    rows: Range<usize>,
    rules: &Rules,
    visit: Visit,
) {
    let mut place = Place::whole(name);
    for (row, number) in Row::all(table, rows, rules).zip(first_number as u64..) {
        place.at = At::Row(number);
        if visit(&place, row.as_ref().map(|row| row as &dyn Record).map_err(Clone::clone)).is_break() {
            break;
        }
    }
}

impl<'a> Row<'a> {
    /// Some rows of a table, or some items of a list of structs.
    pub fn all(array: &'a StructArray, rows: Range<usize>, rules: &'a Rules) -> impl Iterator<Item = Decoded<Self>> {
        let columns: Vec<_> = Column::members(array).map(|(_, column)| column).collect();
        let paths = Paths::find(array.fields(), rules);
        let plain = paths.fields.each_ref().map(|path| {
            let path = path.as_ref().filter(|path| path.steps.is_empty() && path.within_items.is_empty())?;
            Plain::of(columns[path.column])
        });
        let table = Rc::new(Table { array, columns, paths, plain, rules });
        rows.map(move |index| match &table.paths.repeated {
            Some(name) => Err(format!("the field {name:?} appears twice").into()),
            None if array.is_null(index) => Err(NOT_AN_OBJECT.into()),
            None => Ok(Self { table: table.clone(), index }),
        })
    }

    pub fn column_names(&self) -> Vec<&'a str> {
        self.table.array.column_names()
    }

    /// `None` if a list on the way is too short, and `Some(None)` for a null.
    #[inline]
    fn follow(&self, path: &Path) -> Option<Option<Cell<'a>>> {
        follow(self.table.columns[path.column].cell(self.index), &path.steps)
    }

    /// Kept out of line, so that the quick way to a value stays small.
    #[inline(never)]
    fn value_at(&self, path: &Path) -> Decoded<Option<Value<'a>>> {
        self.follow(path).map(value_of).transpose()
    }

    #[inline]
    fn path(&self, field: Field) -> Option<&Path> {
        self.table.paths.fields[field as usize].as_ref()
    }

    /// `None` if the field is absent or null.
    #[inline]
    fn cell(&self, field: Field) -> Option<Cell<'a>> {
        self.follow(self.path(field)?)?
    }

    /// `None` if what the path leads to is no list.
    #[inline]
    fn tokens<'p>(&self, path: &'p Path) -> Option<Tokens<'a, 'p>> {
        Tokens::of(self.follow(path)??, &path.within_items)
    }

    /// The field's text, if its column is one of JSON. That is how a Parquet pool holds values of no one type.
    fn json_text(&self, field: Field) -> Option<Cow<'a, str>> {
        let Ok(Content::Json(text)) = self.cell(field)?.content() else { return None };
        Some(text)
    }
}

const NOT_AN_OBJECT: &str = "expected an object";

impl Record for Row<'_> {
    fn value(&self, field: Field) -> Decoded<Option<Value<'_>>> {
        match (&self.table.plain[field as usize], self.path(field)) {
            (Some(plain), _) => Ok(Some(plain.value(self.index))),
            (None, Some(path)) => self.value_at(path),
            (None, None) => Ok(None),
        }
    }

    fn numbers(&self, field: Field) -> Decoded<Numbers<'_>> {
        let plain = self.table.plain[field as usize].as_ref();
        if let Some(numbers) = plain.and_then(|plain| plain.numbers(self.index, field == Field::Mask)) {
            return Ok(numbers);
        }
        let name = self.table.rules.fields.source(field);
        match self.path(field).and_then(|path| self.tokens(path)) {
            Some(tokens) if field == Field::Mask => tokens.mask(name),
            Some(tokens) => tokens.numbers(name),
            None => match self.json_text(field) {
                Some(text) => json::numbers(&text, field, name),
                None => Err(NotTokens::NoList(value_of(self.cell(field))?.describe()).cause(name)),
            },
        }
    }

    fn entry(&self, field: Field, token: usize) -> String {
        let Some(tokens) = self.path(field).and_then(|path| self.tokens(path)) else {
            return json::entry(&self.json_text(field).unwrap_or_default(), token);
        };
        let mut shown = String::new();
        if let Some(Ok(entry)) = tokens.entries("").ok().and_then(|mut entries| entries.nth(token)) {
            let _ = push_cell(&mut shown, entry, &|_, items| items);
        }
        excerpt(&shown)
    }

    fn texts(&self, field: Field) -> Option<Vec<String>> {
        let Some(tokens) = self.tokens(self.path(field)?) else { return json::texts(&self.json_text(field)?) };
        let text = |entry: Decoded<Option<Cell>>| match entry.ok()??.value() {
            Ok(Value::Text(text)) => Some(text.into_owned()),
            _ => None,
        };
        tokens.entries("").ok()?.map(text).collect()
    }

    fn records(&self, field: Field) -> Option<Vec<Decoded<Box<dyn Record + '_>>>> {
        let rules = self.table.rules;
        if let Some(Cow::Borrowed(text)) = self.json_text(field) {
            return json::records(text, rules);
        }
        let list = self.cell(field)?.list()?;
        let Some(items) = list.items.array.as_struct_opt() else {
            return Some(list.range.take(1).map(|_| Err(NOT_AN_OBJECT.into())).collect());
        };
        Some(Row::all(items, list.range, rules).map(|row| Ok(Box::new(row?) as Box<dyn Record>)).collect())
    }

    fn lookalikes(&self) -> Vec<Unnamed<'_>> {
        let present = self.table.paths.lookalikes.iter().filter_map(|(class, name, path)| {
            Some(Unnamed { name, class: *class, value: self.follow(path)??.value() })
        });
        present.collect()
    }

    fn lookalike_numbers(&self, name: &str) -> Option<Numbers<'_>> {
        let (_, _, path) = self.table.paths.lookalikes.iter().find(|lookalike| lookalike.1 == name)?;
        self.tokens(path)?.any_numbers()
    }

    fn names(&self) -> Vec<FieldName> {
        let mut names = Vec::new();
        for (name, column) in Column::members(self.table.array) {
            add_names(column.cell(self.index), name.into(), &mut names);
        }
        names
    }

    fn json(&self, extent: Extent) -> Decoded<String> {
        let per_token = Field::PER_TOKEN.map(|field| Some(self.tokens(self.path(field)?)?.cell));
        let cut = |list: Cell, items: usize| {
            let is_this =
                |cell: &Cell| std::ptr::addr_eq(cell.column.array, list.column.array) && cell.index == list.index;
            if items == extent.width && per_token.iter().flatten().any(is_this) { extent.length } else { items }
        };
        let mut out = String::new();
        push_row(&mut out, self.table.array, self.index, &cut)?;
        Ok(out)
    }
}

/// Looks inside structs, and inside the first few items of a list of them.
fn add_names(cell: Option<Cell>, name: String, names: &mut Vec<FieldName>) {
    match cell.map(|cell| (cell.content(), cell.index)) {
        _ if names.len() >= FieldName::MOST => {}
        Some((Ok(Content::Struct(members)), index)) => {
            for (step, member) in Column::members(members) {
                add_names(member.cell(index), format!("{name}.{step}"), names);
            }
        }
        Some((Ok(Content::List(list)), _))
            if matches!(list.items.data_type, DataType::Struct(_)) && !list.range.is_empty() =>
        {
            for (step, item) in list.cells().take(FieldName::ITEMS).enumerate() {
                add_names(item, format!("{name}.{step}"), names);
            }
        }
        found => {
            let is_list = matches!(found, Some((Ok(Content::List(_)), _)));
            names.push(FieldName { name, is_null: cell.is_none(), is_list });
        }
    }
}
