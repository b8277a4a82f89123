//! JSON Lines and JSON arrays, with Python's bare `NaN` and `Infinity`.

mod cursor;
mod decimal;
mod lists;
mod object;
mod split;

use std::borrow::Cow;
use std::ops::ControlFlow;
use std::sync::Arc;

pub(super) use cursor::{Cursor, utf8};
pub(super) use lists::{entry, numbers};
pub(super) use object::Object;
pub(super) use split::Splitter;

use super::source::Stream;
use super::{Block, Blocks, Visit};
use crate::Place;
use crate::records::{Decoded, FieldName, Record, Rules, Value};

/// How many of a record's fields, and how many items of a list of objects, are looked at for a message.
pub(super) const MOST_NAMES: usize = 1000;
pub(super) const NAMED_ITEMS: usize = 4;

pub(super) fn blocks<'a>(name: Arc<str>, stream: Stream, in_memory: bool, rules: &'a Rules) -> Blocks<'a> {
    Box::new(Splitter::new(name.clone(), stream, in_memory).map(move |pieces| {
        let (pieces, name) = (pieces?, name.clone());
        let block: Block = Box::new(move |visit| {
            let (mut place, mut lists) = (Place::whole(&name), lists::TokenLists::default());
            for (range, at) in pieces.ranges {
                place.at = at;
                let flow = visit_piece(&pieces.text[range], &place, rules, &mut lists, visit);
                if flow.unwrap_or_else(|cause| visit(&place, Err(cause))).is_break() {
                    break;
                }
            }
            Ok(())
        });
        Ok(block)
    }))
}

/// Visits the records of one line, or one object. `lists` is memory that they all reuse.
fn visit_piece(
    piece: &[u8],
    place: &Place,
    rules: &Rules,
    lists: &mut lists::TokenLists,
    visit: Visit,
) -> Decoded<ControlFlow<()>> {
    let cursor = &mut Cursor::new(utf8(piece)?);
    while cursor.next_record() {
        let object = Object::read(cursor, rules, std::mem::take(lists))?;
        if visit(place, Ok(&object)).is_break() {
            return Ok(ControlFlow::Break(()));
        }
        *lists = object.lists;
    }
    Ok(ControlFlow::Continue(()))
}

/// The value that this JSON stands for.
pub(crate) fn value(json: &str) -> Decoded<Value<'_>> {
    Ok(match json {
        "null" => Value::Null,
        "true" | "false" => Value::Bool(json == "true"),
        _ if json.starts_with('"') => Value::Text(Cursor::new(json).string()?),
        _ if json.starts_with(['[', '{']) => Value::Nested(json.into()),
        _ => match json.parse() {
            Ok(integer) => Value::Integer(integer),
            Err(_) => Value::from_float(json.parse().map_err(|_| "not valid JSON")?, f64::MANTISSA_DIGITS),
        },
    })
}

/// `json` less the space around it, if it is one valid value.
pub(super) fn validated(json: &str) -> Decoded<&str> {
    let mut cursor = Cursor::new(json);
    let value = cursor.skip()?;
    if cursor.peek().is_some() { Err(cursor.error("expected the end")) } else { Ok(value) }
}

/// The entries of a list of texts.
pub(super) fn texts(json: &str) -> Option<Vec<String>> {
    let mut texts = Vec::new();
    Cursor::new(json).list(|cursor| cursor.string().map(|text| texts.push(text.into_owned()))).ok()?;
    Some(texts)
}

/// The entries of a list, as records. It ends with the first that cannot be decoded.
pub(super) fn records<'a>(json: &'a str, rules: &'a Rules) -> Option<Vec<Decoded<Box<dyn Record + 'a>>>> {
    let mut cursor = Cursor::new(json);
    let mut records: Vec<Decoded<Box<dyn Record>>> = Vec::new();
    if cursor.peek() != Some(b'[') {
        return None;
    }
    let read =
        cursor.list(|cursor| Object::read(cursor, rules, Default::default()).map(|o| records.push(Ok(Box::new(o)))));
    records.extend(read.err().map(Err));
    Some(records)
}

/// The keys of a valid object, with their values' JSON.
pub(crate) fn members(object: &str) -> Vec<(Cow<'_, str>, &str)> {
    let mut members = Vec::new();
    let _ = Cursor::new(object).object(|cursor, key| cursor.skip().map(|value| members.push((key, value))));
    members
}

/// The JSON of each item of a valid list.
pub(super) fn items(list: &str) -> Vec<&str> {
    let mut items = Vec::new();
    let _ = Cursor::new(list).list(|cursor| cursor.skip().map(|item| items.push(item)));
    items
}

/// The dotted names of an object's fields, for a message.
fn names(object: &str) -> Vec<FieldName> {
    fn add(json: &str, name: String, depth: usize, names: &mut Vec<FieldName>) {
        let inner = |step: &str| if depth == 0 { step.to_owned() } else { format!("{name}.{step}") };
        let can_enter = depth <= 5 && name.len() < 100;
        if names.len() >= MOST_NAMES {
            return;
        }
        if can_enter && json.starts_with('{') {
            let _ =
                Cursor::new(json).object(|cursor, key| cursor.skip().map(|v| add(v, inner(&key), depth + 1, names)));
        } else if can_enter && json.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with('{')) {
            for (index, item) in items(json).into_iter().take(NAMED_ITEMS).enumerate() {
                add(item, inner(&index.to_string()), depth + 1, names);
            }
        } else {
            names.push(FieldName { name, is_null: json == "null" });
        }
    }
    let mut names = Vec::new();
    add(object, String::new(), 0, &mut names);
    names
}
