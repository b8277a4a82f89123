//! One JSON object as a record. A single pass finds the known fields, and parses the token lists on the way.

use std::fmt::Write;

use super::cursor::Cursor;
use super::lists::{self, TokenLists};
use super::{entry, names, numbers, records, texts, value};
use crate::base::text::{excerpt, push_compact};
use crate::records::{Choice, Decoded, Extent, FIELDS, Field, FieldName, Lookalike, Numbers, Record, Rules, Value};

pub(crate) struct Object<'a> {
    text: &'a str,
    /// The JSON of each known field, and under which of its names it was found.
    found: [Option<(&'a str, Choice)>; FIELDS],
    lookalikes: Vec<(Lookalike, String, &'a str)>,
    pub(super) lists: TokenLists,
    rules: &'a Rules<'a>,
}

impl<'a> Object<'a> {
    /// Reads the object at `cursor`. `lists` is only memory to reuse.
    pub fn read(cursor: &mut Cursor<'a>, rules: &'a Rules, lists: TokenLists) -> Decoded<Self> {
        if cursor.peek() != Some(b'{') {
            return Err(cursor.error("expected an object"));
        }
        let start = cursor.at;
        let mut object = Self { text: "", found: [None; FIELDS], lookalikes: Vec::new(), lists, rules };
        object.read_members(cursor, &mut String::new())?;
        object.text = &cursor.text[start..cursor.at];
        Ok(object)
    }

    /// `path` is the object's dotted name and a dot, or is empty.
    fn read_members(&mut self, cursor: &mut Cursor<'a>, path: &mut String) -> Decoded<()> {
        let prefix = path.len();
        cursor.object(|cursor, key| {
            path.truncate(prefix);
            path.push_str(&key);
            self.read_value(cursor, path)
        })
    }

    fn read_items(&mut self, cursor: &mut Cursor<'a>, path: &mut String) -> Decoded<()> {
        let (prefix, mut index) = (path.len(), 0);
        cursor.list(|cursor| {
            path.truncate(prefix);
            let _ = write!(path, "{index}");
            index += 1;
            self.read_value(cursor, path)
        })
    }

    /// Moves past the value whose dotted name is `path`.
    fn read_value(&mut self, cursor: &mut Cursor<'a>, path: &mut String) -> Decoded<()> {
        let (rules, first, start) = (self.rules, cursor.peek(), cursor.at);
        for (field, choice) in rules.fields_named(path) {
            match self.found[field as usize] {
                Some((_, held)) if held == choice => return Err(format!("the field {path:?} appears twice").into()),
                Some((_, held)) if held < choice => continue,
                _ => cursor.at = start,
            }
            // Null and NaN, which is pandas' null, are no lists.
            if matches!(first, Some(b'n' | b'N')) || !self.lists.read(field, path, cursor)? {
                cursor.skip()?;
            }
            self.found[field as usize] = Some((&cursor.text[start..cursor.at], choice));
        }

        let name_length = path.len();
        if first == Some(b'{') || (first == Some(b'[') && rules.looks_inside(path)) {
            cursor.at = start;
            path.push('.');
            if first == Some(b'{') { self.read_members(cursor, path) } else { self.read_items(cursor, path) }?;
            path.truncate(name_length);
        } else if cursor.at == start {
            cursor.skip()?;
        }
        if let Some(class) = rules.lookalike(path).filter(|_| self.lookalikes.len() < super::MOST_NAMES) {
            self.lookalikes.push((class, path.clone(), &cursor.text[start..cursor.at]));
        }
        Ok(())
    }

    fn json_of(&self, field: Field) -> Option<&'a str> {
        self.found[field as usize].map(|(json, _)| json)
    }
}

impl Record for Object<'_> {
    fn value(&self, field: Field) -> Decoded<Option<Value<'_>>> {
        self.json_of(field).map(value).transpose()
    }

    fn numbers(&self, field: Field) -> Decoded<Numbers<'_>> {
        match self.lists.get(field) {
            Some(list) => Ok(list),
            None => numbers(self.json_of(field).unwrap_or("null"), field, self.rules.fields.source(field)),
        }
    }

    fn identical_lists(&self, fields: [Field; 2]) -> Option<usize> {
        let [first, second] = fields.map(|field| self.json_of(field));
        let entries = first.filter(|_| first == second)?.strip_prefix('[')?.as_bytes();
        let is_flat = entries.first()?.is_ascii_digit() && memchr::memchr3(b'[', b'{', b'"', entries).is_none();
        is_flat.then(|| memchr::memchr_iter(b',', entries).count() + 1)
    }

    fn entry(&self, field: Field, token: usize) -> String {
        entry(self.json_of(field).unwrap_or_default(), token)
    }

    fn texts(&self, field: Field) -> Option<Vec<String>> {
        texts(self.json_of(field)?)
    }

    fn records(&self, field: Field) -> Option<Vec<Decoded<Box<dyn Record + '_>>>> {
        records(self.json_of(field)?, self.rules)
    }

    fn lookalikes(&self, class: Lookalike) -> Vec<(&str, Decoded<Value<'_>>)> {
        let of_class = self.lookalikes.iter().filter(|lookalike| lookalike.0 == class);
        of_class.map(|(_, name, json)| (name.as_str(), value(json))).collect()
    }

    fn names(&self) -> Vec<FieldName> {
        names(self.text)
    }

    fn unwrapping_advice(&self) -> Option<String> {
        let student = self.rules.fields.source(Field::Student);
        let is_response = |json: &str| json.starts_with('{') && names(json).iter().any(|found| found.name == student);
        super::members(self.text).into_iter().find_map(|(key, json)| {
            if (key == "0" && is_response(json)) || (key == "columns" && json.contains(&format!("\"{student}\""))) {
                return Some("In pandas, save with orient=\"records\"".into());
            }
            let first_item = Cursor::new(json.strip_prefix('[')?).skip().ok()?;
            is_response(first_item).then(|| format!("Save the list under \"{}\" by itself", excerpt(&key)))
        })
    }

    fn json(&self, extent: Extent) -> Decoded<String> {
        let mut padded: Vec<&str> = Vec::new();
        if extent.length < extent.width {
            padded.extend(Field::PER_TOKEN.iter().filter_map(|&field| self.json_of(field)));
            padded.sort_by_key(|list| list.as_ptr());
        }
        let (mut out, mut copied) = (String::with_capacity(self.text.len()), 0);
        for list in padded {
            let start = list.as_ptr().addr() - self.text.as_ptr().addr();
            let entries = lists::entry_texts(list);
            if start >= copied && entries.len() == extent.width {
                push_compact(&mut out, &self.text[copied..start]);
                push_compact(&mut out, &format!("[{}]", entries[..extent.length].join(",")));
                copied = start + list.len();
            }
        }
        push_compact(&mut out, &self.text[copied..]);
        Ok(out)
    }
}
