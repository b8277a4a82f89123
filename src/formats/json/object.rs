//! One JSON object as a record. A single pass finds the known fields, and parses the token lists on the way.

use std::fmt::Write;

use super::cursor::Cursor;
use super::lists::{self, TokenLists, entry, numbers};
use super::values::{gather, items, members, names, texts, value};
use crate::base::text::{excerpt, push_compact};
use crate::records::{
    Choice, Decoded, Extent, FIELDS, Field, FieldName, Lookalike, Numbers, Record, Rules, Sought, Unnamed, Value,
};

pub(crate) struct Object<'a> {
    text: &'a str,
    /// The JSON of each known field, and under which of its names it was found.
    found: [Option<(&'a str, Choice)>; FIELDS],
    /// The list that was made for each field with a `*` in its name. `found` has the list that it was made from.
    gathered: Vec<(Field, String)>,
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
        let mut object =
            Self { text: "", found: [None; FIELDS], gathered: Vec::new(), lookalikes: Vec::new(), lists, rules };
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
        let mut is_sought = false;
        for sought in rules.fields_named(path) {
            is_sought = true;
            match self.found[sought.field as usize] {
                Some((_, held)) if held == sought.choice => {
                    return Err(format!("the field {path:?} appears twice").into());
                }
                Some((_, held)) if held < sought.choice => continue,
                _ => cursor.at = start,
            }
            if self.read_sought(cursor, sought)? {
                self.found[sought.field as usize] = Some((&cursor.text[start..cursor.at], sought.choice));
            }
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
        if !is_sought {
            self.note_lookalike(path, &cursor.text[start..cursor.at]);
        }
        Ok(())
    }

    /// Moves past a value that has the name which is `sought`, and says whether the field is there.
    #[inline]
    fn read_sought(&mut self, cursor: &mut Cursor<'a>, sought: &Sought) -> Decoded<bool> {
        let Sought { name, within_items, field, .. } = *sought;
        match (cursor.peek(), within_items) {
            (Some(b'['), None) if self.lists.read(field, name, cursor)? => Ok(true),
            (_, None) => cursor.skip().map(|_| true),
            (Some(b'['), Some(within)) => {
                let Some(list) = gather(cursor, within)? else { return Ok(false) };
                self.lists.read(field, self.rules.fields.source(field), &mut Cursor::new(&list))?;
                self.gathered.push((field, list));
                Ok(true)
            }
            (_, Some(_)) => Ok(value(cursor.skip()?)? == Value::Null),
        }
    }

    fn note_lookalike(&mut self, name: &str, json: &'a str) {
        let likeness = self.rules.likeness(name);
        let class = match likeness.as_list {
            _ if !json.starts_with('[') => likeness.as_single,
            _ if likeness.as_single.is_some() && !json.contains(',') => likeness.as_single,
            Some(Lookalike::List) if !lists::could_mark_tokens(json) => None,
            as_list => as_list,
        };
        if let Some(class) = class.filter(|_| self.lookalikes.len() < FieldName::MOST) {
            self.lookalikes.push((class, name.into(), json));
        }
    }

    fn gathered(&self, field: Field) -> Option<&str> {
        self.gathered.iter().find(|(made_for, _)| *made_for == field).map(|(_, list)| list.as_str())
    }

    #[inline]
    fn json_of(&self, field: Field) -> Option<&str> {
        let (json, _) = self.found[field as usize]?;
        Some(self.gathered(field).unwrap_or(json))
    }
}

/// The entries of a list, as records. It ends with the first that cannot be decoded.
pub(crate) fn records<'a>(json: &'a str, rules: &'a Rules) -> Option<Vec<Decoded<Box<dyn Record + 'a>>>> {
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

impl Record for Object<'_> {
    fn value(&self, field: Field) -> Decoded<Option<Value<'_>>> {
        self.json_of(field).map(value).transpose()
    }

    fn numbers(&self, field: Field) -> Decoded<Numbers<'_>> {
        let json = self.json_of(field).unwrap_or("null");
        match self.lists.get(field).filter(|_| json.starts_with('[')) {
            Some(list) => Ok(list),
            None => numbers(json, field, self.rules.fields.source(field)),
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

    fn lookalikes(&self) -> Vec<Unnamed<'_>> {
        self.lookalikes.iter().map(|(class, name, json)| Unnamed { name, class: *class, value: value(json) }).collect()
    }

    fn lookalike_numbers(&self, name: &str) -> Option<Numbers<'_>> {
        let (_, _, json) = self.lookalikes.iter().find(|lookalike| lookalike.1 == name)?;
        lists::any_numbers(json)
    }

    fn names(&self) -> Vec<FieldName> {
        names(self.text)
    }

    fn unwrapping_advice(&self) -> Option<String> {
        let student = self.rules.fields.source(Field::Student);
        let is_response = |json: &str| json.starts_with('{') && names(json).iter().any(|found| found.name == student);
        members(self.text).into_iter().find_map(|(key, json)| {
            if (key == "0" && is_response(json)) || (key == "columns" && json.contains(&format!("\"{student}\""))) {
                return Some("In pandas, save with orient=\"records\"".into());
            }
            let first_item = Cursor::new(json.strip_prefix('[')?).skip().ok()?;
            is_response(first_item).then(|| format!("Save the list under \"{}\" by itself", excerpt(&key)))
        })
    }

    fn json(&self, extent: Extent) -> Decoded<String> {
        // Each list that has padding, with its entries.
        let mut padded: Vec<(&str, Vec<&str>)> = Vec::new();
        for field in Field::PER_TOKEN.into_iter().filter(|_| extent.length < extent.width) {
            let entries = if self.gathered(field).is_some() { items } else { lists::entry_texts };
            padded.extend(self.found[field as usize].map(|(list, _)| (list, entries(list))));
        }
        padded.sort_by_key(|(list, _)| list.as_ptr());
        let (mut out, mut copied) = (String::with_capacity(self.text.len()), 0);
        for (list, entries) in padded {
            let start = list.as_ptr().addr() - self.text.as_ptr().addr();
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
