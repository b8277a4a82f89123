//! Looking into JSON that is held as text.

use std::borrow::Cow;

use super::cursor::Cursor;
use crate::records::{Decoded, FieldName, Value, split_at_each};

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
pub(crate) fn validated(json: &str) -> Decoded<&str> {
    let mut cursor = Cursor::new(json);
    let value = cursor.skip()?;
    if cursor.peek().is_some() { Err(cursor.error("expected the end")) } else { Ok(value) }
}

/// The entries of a list of texts.
pub(crate) fn texts(json: &str) -> Option<Vec<String>> {
    let mut texts = Vec::new();
    Cursor::new(json).list(|cursor| cursor.string().map(|text| texts.push(text.into_owned()))).ok()?;
    Some(texts)
}

/// The keys of a valid object, with their values' JSON.
pub(crate) fn members(object: &str) -> Vec<(Cow<'_, str>, &str)> {
    let mut members = Vec::new();
    let _ = Cursor::new(object).object(|cursor, key| cursor.skip().map(|value| members.push((key, value))));
    members
}

/// The JSON of each item of a valid list.
pub(crate) fn items(list: &str) -> Vec<&str> {
    let mut items = Vec::new();
    let _ = Cursor::new(list).list(|cursor| cursor.skip().map(|item| items.push(item)));
    items
}

/// The JSON of the field of a valid object that has this name, in any form that `--field` takes.
pub(crate) fn field<'a>(object: &'a str, name: &str) -> Option<Cow<'a, str>> {
    let (name, within_items) = split_at_each(name);
    let found = find(&mut Cursor::new(object), name).ok()??;
    match within_items {
        Some(within) => gather(&mut Cursor::new(found), within).ok()?.map(Cow::Owned),
        None => Some(found.into()),
    }
}

/// Moves past a list, and makes a list of what each of its items holds under the dotted name `within`.
///
/// An item that lacks the name gives null, as it would in a table. If all of them lack it, there is no such list.
pub(super) fn gather(cursor: &mut Cursor, within: &str) -> Decoded<Option<String>> {
    let (mut list, mut is_found) = (String::from("["), false);
    cursor.list(|cursor| {
        let entry = find(cursor, within)?;
        is_found |= entry.is_some();
        list.extend((list.len() > 1).then_some(','));
        list.push_str(entry.unwrap_or("null"));
        Ok(())
    })?;
    Ok((is_found || list.len() == 1).then(|| list + "]"))
}

/// Moves past a value, and returns the JSON of what it holds under this dotted name.
fn find<'a>(cursor: &mut Cursor<'a>, name: &str) -> Decoded<Option<&'a str>> {
    let mut found = None;
    let mut visit = |cursor: &mut Cursor<'a>, step: &str| -> Decoded<()> {
        let here = match name.strip_prefix(step) {
            Some("") => Some(cursor.skip()?),
            Some(rest) if rest.starts_with('.') => find(cursor, &rest[1..])?,
            _ => cursor.skip().map(|_| None)?,
        };
        if here.is_some() && found.is_some() {
            return Err(format!("the field {name:?} appears twice").into());
        }
        found = found.or(here);
        Ok(())
    };
    let mut indices = (0usize..).map(|index| index.to_string());
    match cursor.peek() {
        Some(b'{') => cursor.object(|cursor, key| visit(cursor, &key))?,
        Some(b'[') => cursor.list(|cursor| visit(cursor, &indices.next().unwrap_or_default()))?,
        _ => drop(cursor.skip()?),
    }
    Ok(found)
}

/// The dotted names of an object's fields, for a message.
pub(super) fn names(object: &str) -> Vec<FieldName> {
    /// Enough for `teacher.reply.choices.0.logprobs.content.0.logprob`.
    const DEEPEST: usize = 8;
    fn add(json: &str, name: String, depth: usize, names: &mut Vec<FieldName>) {
        let inner = |step: &str| if depth == 0 { step.to_owned() } else { format!("{name}.{step}") };
        let can_enter = depth <= DEEPEST && name.len() < 100;
        if names.len() >= FieldName::MOST {
            return;
        }
        if can_enter && json.starts_with('{') {
            let _ =
                Cursor::new(json).object(|cursor, key| cursor.skip().map(|v| add(v, inner(&key), depth + 1, names)));
        } else if can_enter && json.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with('{')) {
            for (index, item) in items(json).into_iter().take(FieldName::ITEMS).enumerate() {
                add(item, inner(&index.to_string()), depth + 1, names);
            }
        } else {
            names.push(FieldName { name, is_null: json == "null", is_list: json.starts_with('[') });
        }
    }
    let mut names = Vec::new();
    add(object, String::new(), 0, &mut names);
    names
}
