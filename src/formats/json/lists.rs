//! Lists with an entry a token. Nearly all the time of reading JSON is spent here.

use super::cursor::Cursor;
use super::decimal;
use super::values::value;
use crate::MAX_TOKENS;
use crate::base::text::excerpt;
use crate::records::{Decoded, Field, NotTokens, Numbers};

/// One object's log-probs and mask, as [`Numbers`] describes them.
#[derive(Default)]
pub(crate) struct TokenLists {
    student: Floats,
    teacher: Floats,
    mask: Vec<u8>,
}

#[derive(Default)]
struct Floats {
    values: Vec<f64>,
    junk: Vec<u32>,
}

impl TokenLists {
    /// Reads the list at `cursor` if `field` is one of the three, and says whether it is.
    pub(super) fn read(&mut self, field: Field, name: &str, cursor: &mut Cursor) -> Decoded<bool> {
        match field {
            Field::Student => self.student.read(cursor, name)?,
            Field::Teacher => self.teacher.read(cursor, name)?,
            Field::Mask => read_mask(cursor, name, &mut self.mask)?,
            _ => return Ok(false),
        }
        Ok(true)
    }

    pub(super) fn get(&self, field: Field) -> Option<Numbers<'_>> {
        let Floats { values, junk } = match field {
            Field::Student => &self.student,
            Field::Teacher => &self.teacher,
            Field::Mask => return Some(Numbers::Mask(self.mask.as_slice().into())),
            _ => return None,
        };
        Some(Numbers::Parsed { values: values.into(), junk: junk.into() })
    }
}

/// The entries of `json`, which is the list of this `field` and is called `name`.
pub(crate) fn numbers(json: &str, field: Field, name: &str) -> Decoded<Numbers<'static>> {
    let cursor = &mut Cursor::new(json);
    if field == Field::Mask {
        let mut mask = Vec::new();
        return read_mask(cursor, name, &mut mask).map(|()| Numbers::Mask(mask.into()));
    }
    let mut floats = Floats::default();
    floats.read(cursor, name)?;
    Ok(Numbers::Parsed { values: floats.values.into(), junk: floats.junk.into() })
}

/// The entries of a list that no rule has a name for, with flags as 0 and 1.
pub(super) fn any_numbers(json: &str) -> Option<Numbers<'static>> {
    let has_flags = json.trim_start_matches(|c: char| c == '[' || c.is_whitespace()).starts_with(['t', 'f']);
    numbers(json, if has_flags { Field::Mask } else { Field::TokenIds }, "").ok()
}

/// Whether a list could hold only 0 and 1, or hold -100. Most cannot, and that shows with no number parsed.
pub(super) fn could_mark_tokens(json: &str) -> bool {
    !json.bytes().any(|byte| matches!(byte, b'2'..=b'9' | b'"' | b'{')) || json.contains("-100")
}

/// The JSON of each entry, or of none if this is not a list of tokens.
pub(super) fn entry_texts(json: &str) -> Vec<&str> {
    let mut texts = Vec::new();
    let read =
        entries(&mut Cursor::new(json), "", &mut texts, |cursor, texts| cursor.skip().map(|text| texts.push(text)));
    if read.is_ok() { texts } else { Vec::new() }
}

/// One entry, for a message.
pub(crate) fn entry(json: &str, token: usize) -> String {
    excerpt(entry_texts(json).get(token).unwrap_or(&""))
}

/// Calls `each` at every entry of `[a, b]`, of a batch of one `[[a, b]]`, or of a column `[[a], [b]]`.
/// `each` adds one or more entries to `out`, which is emptied first.
#[inline]
fn entries<'a, T>(
    cursor: &mut Cursor<'a>,
    name: &str,
    out: &mut Vec<T>,
    mut each: impl FnMut(&mut Cursor<'a>, &mut Vec<T>) -> Decoded<()>,
) -> Decoded<()> {
    out.clear();
    if cursor.peek() != Some(b'[') {
        let found = cursor.skip()?;
        let advice = if found.starts_with("{\"0\"") { ". In pandas, save with orient=\"records\"" } else { "" };
        return Err(NotTokens::NoList(excerpt(found) + advice).cause(name));
    }
    let mut limited = |cursor: &mut Cursor<'a>, out: &mut Vec<T>| -> Decoded<()> {
        each(cursor, out)?;
        if out.len() > MAX_TOKENS {
            return Err(NotTokens::TooMany.cause(name));
        }
        Ok(())
    };
    if cursor.rest()[1..].trim_ascii_start().first() != Some(&b'[') {
        return cursor.list(|cursor| limited(cursor, out));
    }
    let mut lists = 0;
    cursor.list(|cursor| {
        let before = out.len();
        if cursor.peek() == Some(b'[') {
            cursor.list(|cursor| limited(cursor, out))?;
        } else {
            limited(cursor, out)?;
        }
        lists += 1;
        if lists > 1 && (out.len() != lists || out.len() - before != 1) {
            return Err(NotTokens::SeveralLists.cause(name));
        }
        Ok(())
    })
}

impl Floats {
    fn read(&mut self, cursor: &mut Cursor, name: &str) -> Decoded<()> {
        self.junk.clear();
        entries(cursor, name, &mut self.values, |cursor, values| {
            cursor.peek();
            cursor.at = decimal::run(cursor.text.as_bytes(), cursor.at, values);
            let number = match cursor.peek() {
                Some(b'-' | b'0'..=b'9' | b'N' | b'I') => Some(cursor.number()?),
                _ => spelt_number(cursor)?,
            };
            if number.is_none() {
                self.junk.push(values.len() as u32);
            }
            values.push(number.unwrap_or(f64::NAN));
            Ok(())
        })
    }
}

/// An entry that is no bare number.
#[cold]
fn spelt_number(cursor: &mut Cursor) -> Decoded<Option<f64>> {
    Ok(value(cursor.skip()?).ok().and_then(|entry| entry.as_token_number()))
}

fn read_mask(cursor: &mut Cursor, name: &str, out: &mut Vec<u8>) -> Decoded<()> {
    entries(cursor, name, out, |cursor, out| {
        cursor.peek();
        cursor.at += match cursor.rest() {
            [_, b',', b' ', ..] => digit_run::<3>(cursor.rest(), out),
            rest => digit_run::<2>(rest, out),
        };
        cursor.peek();
        if let [digit @ (b'0' | b'1'), b',' | b']', ..] = cursor.rest() {
            cursor.at += 1;
            out.push(digit - b'0');
            return Ok(());
        }
        out.push(match cursor.skip()? {
            "true" | "1.0" => 1,
            "false" | "0.0" => 0,
            other => value(other).map_or(2, |entry| entry.as_mask_entry()),
        });
        Ok(())
    })
}

/// Appends up to a few thousand entries that are `0,` or `1,`, with a space if `N` is 3. Returns their bytes.
#[inline]
fn digit_run<const N: usize>(text: &[u8], out: &mut Vec<u8>) -> usize {
    let entries = text.as_chunks::<N>().0;
    let is_plain = |entry: &&[u8; N]| entry[0] | 1 == b'1' && entry[1..] == b", "[..N - 1];
    let count = entries.iter().take(1 << 14).take_while(is_plain).count();
    out.extend(entries[..count].iter().map(|entry| entry[0] & 1));
    count * N
}
