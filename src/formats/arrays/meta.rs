//! JSON Lines that describe the responses of a set of arrays, a record each.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use arrow_array::StructArray;

use crate::base::place::At;
use crate::base::text::{counted, push_key};
use crate::formats::block::Visit;
use crate::formats::json::{self, Cursor, Object, Splitter};
use crate::formats::table::Row;
use crate::records::{Decoded, Extent, Field, FieldName, Numbers, Record, Rules, Unnamed, Value};
use crate::{Place, Result};

pub(super) struct Description {
    place: Place,
    json: Box<str>,
}

/// The records one at a time, not yet decoded.
pub(super) struct Meta {
    name: Arc<str>,
    pieces: Box<Splitter>,
    ready: VecDeque<Description>,
    taken: usize,
}

impl Meta {
    pub fn new(pieces: Box<Splitter>) -> Self {
        Self { name: pieces.name.clone(), pieces, ready: VecDeque::new(), taken: 0 }
    }

    fn next(&mut self) -> Result<Option<Description>> {
        while self.ready.is_empty() {
            let Some(pieces) = self.pieces.next().transpose()? else { return Ok(None) };
            for (range, at) in pieces.ranges {
                let place = Place::new(&self.name, at);
                let mut cursor = Cursor::new(json::utf8(&pieces.text[range]).map_err(|cause| place.error(cause))?);
                while cursor.next_record() {
                    let json = cursor.skip().map_err(|cause| place.error(cause))?.into();
                    self.ready.push_back(Description { place: place.clone(), json });
                }
            }
        }
        self.taken += 1;
        Ok(self.ready.pop_front())
    }

    /// The records of the next `rows`, of the `responses` that the input `arrays` has.
    pub fn take(&mut self, rows: Range<usize>, arrays: &str, responses: usize) -> Result<Vec<Description>> {
        let taken: Vec<_> = rows.clone().map_while(|_| self.next().transpose()).collect::<Result<_>>()?;
        // Before the last rows go out, so that a small file with the wrong meta file gives no output.
        while rows.end == responses && self.next()?.is_some() {}
        if self.taken != rows.end {
            let (records, responses) = (counted(self.taken, "record"), counted(responses, "response"));
            return Err(Place::whole(&self.name).error(format!("it has {records}, but {arrays} has {responses}")));
        }
        Ok(taken)
    }
}

/// Visits all of `table`, which holds these `rows` of the input `name`, each with its description.
pub(super) fn visit_all(
    name: &str,
    table: &StructArray,
    rows: Range<usize>,
    descriptions: &[Description],
    rules: &Rules,
    visit: Visit,
) -> Result<()> {
    let mut place = Place::whole(name);
    for ((row, number), description) in Row::all(table, 0..rows.len(), rules).zip(rows).zip(descriptions) {
        place.at = At::Row(number as u64);
        let object = Object::read(&mut Cursor::new(&description.json), rules, Default::default());
        let flow = match (row, object) {
            (Ok(row), Ok(object)) => visit(&place, Ok(&Described { row, object, rules })),
            (Err(cause), _) => return Err(place.error(cause)),
            (_, Err(cause)) => visit(&description.place, Err(cause)),
        };
        if flow.is_break() {
            break;
        }
    }
    Ok(())
}

/// A row of the arrays with its record of the meta file. A list that both have is read from the arrays.
struct Described<'a> {
    row: Row<'a>,
    object: Object<'a>,
    rules: &'a Rules<'a>,
}

impl Described<'_> {
    fn holder(&self, field: Field) -> &dyn Record {
        if matches!(self.row.value(field), Ok(None)) { &self.object } else { &self.row }
    }
}

impl Record for Described<'_> {
    fn value(&self, field: Field) -> Decoded<Option<Value<'_>>> {
        let as_number = |value: &Value<'_>| match *value {
            Value::Bool(flag) => Value::Integer(flag.into()),
            ref other => other.clone().into_owned(),
        };
        match (self.row.value(field)?, self.object.value(field)?) {
            (Some(value @ Value::Nested(_)), _) => Ok(Some(value)),
            (Some(value), Some(other)) if as_number(&value) != as_number(&other) => {
                let (name, value, other) = (self.rules.fields.source(field), value.describe(), other.describe());
                Err(format!("the array {name} holds {value}, but the meta file says {other}").into())
            }
            (value, described) => Ok(value.or(described)),
        }
    }

    fn numbers(&self, field: Field) -> Decoded<Numbers<'_>> {
        self.holder(field).numbers(field)
    }

    fn entry(&self, field: Field, token: usize) -> String {
        self.holder(field).entry(field, token)
    }

    fn texts(&self, field: Field) -> Option<Vec<String>> {
        self.holder(field).texts(field)
    }

    fn records(&self, field: Field) -> Option<Vec<Decoded<Box<dyn Record + '_>>>> {
        self.holder(field).records(field)
    }

    fn lookalikes(&self) -> Vec<Unnamed<'_>> {
        self.row.lookalikes().into_iter().chain(self.object.lookalikes()).collect()
    }

    fn lookalike_numbers(&self, name: &str) -> Option<Numbers<'_>> {
        self.row.lookalike_numbers(name).or_else(|| self.object.lookalike_numbers(name))
    }

    fn names(&self) -> Vec<FieldName> {
        self.row.names().into_iter().chain(self.object.names()).collect()
    }

    fn json(&self, extent: Extent) -> Decoded<String> {
        let (mut out, described) = (self.row.json(extent)?, self.object.json(extent)?);
        let arrays = self.row.column_names();
        out.pop();
        for (name, value) in json::members(&described).iter().filter(|(name, _)| !arrays.contains(&name.as_ref())) {
            push_key(&mut out, name);
            out.push_str(value);
        }
        Ok(out + "}")
    }
}
