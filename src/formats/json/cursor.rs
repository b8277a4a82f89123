//! A position in one record's JSON, from which values are read without building a tree.

use std::borrow::Cow;

use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType};

use crate::Cause;
use crate::base::text::excerpt;
use crate::records::Decoded;

/// The deepest that lists and objects may be nested in a record.
pub const MAX_NESTING: usize = 128;

pub(crate) struct Cursor<'a> {
    pub text: &'a str,
    pub at: usize,
    depth: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, at: 0, depth: 0 }
    }

    pub fn rest(&self) -> &'a [u8] {
        &self.text.as_bytes()[self.at..]
    }

    /// The next byte that is not white space.
    #[inline]
    pub fn peek(&mut self) -> Option<u8> {
        loop {
            match self.text.as_bytes().get(self.at) {
                Some(b' ' | b'\t' | b'\r' | b'\n') => self.at += 1,
                other => return other.copied(),
            }
        }
    }

    #[inline]
    pub fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    #[cold]
    pub fn error(&self, what: &str) -> Cause {
        let can_end = |(_, after): &(&str, &str)| !after.is_empty() && (self.depth == 0 || after.contains(['}', ']']));
        let Some((before, after)) = self.text.split_at_checked(self.at).filter(can_end) else {
            return "the record ends before its JSON does: is it cut short?".into();
        };
        let column = before.rsplit('\n').next().unwrap_or_default().chars().count() + 1;
        let line = match before.matches('\n').count() {
            0 => String::new(),
            below => format!(" of the record's line {}", below + 1),
        };
        let near: String = after.chars().take(20).collect();
        let python = ["'", "None", "True", "False", "nan", "inf", "-inf", "tensor(", "array(", "np."];
        let advice = if python.iter().any(|start| after.starts_with(start)) {
            ". This looks like Python's str(): write the file with json.dumps"
        } else if after.starts_with(['}', ']']) && before.trim_end().ends_with(',') {
            ". JSON allows no comma before a closing bracket"
        } else if after.starts_with('\0') {
            ". Zero bytes mean a damaged file, or UTF-16 with no byte-order mark"
        } else {
            ""
        };
        format!("not valid JSON at column {column}{line}, `{}`: {what}{advice}", excerpt(&near)).into()
    }

    #[inline]
    fn jiter<T>(&mut self, read: impl FnOnce(&mut Jiter<'a>) -> Result<T, JiterError>) -> Decoded<T> {
        let mut jiter = Jiter::new(self.rest()).with_allow_inf_nan();
        match read(&mut jiter) {
            Ok(value) => {
                self.at += jiter.current_index();
                Ok(value)
            }
            Err(error) => Err(self.jiter_error(error)),
        }
    }

    #[cold]
    fn jiter_error(&mut self, error: JiterError) -> Cause {
        use JsonErrorType::{EofWhileParsingList, EofWhileParsingObject, EofWhileParsingString, EofWhileParsingValue};
        let JiterErrorType::JsonError(what) = error.error_type else {
            return self.error("expected another kind of value");
        };
        if let EofWhileParsingList | EofWhileParsingObject | EofWhileParsingString | EofWhileParsingValue = what {
            self.at = self.text.len();
        }
        self.error(&what.to_string())
    }

    /// A number, or Python's bare `NaN` or `Infinity`.
    #[inline]
    pub fn number(&mut self) -> Decoded<f64> {
        self.jiter(Jiter::next_float)
    }

    /// Moves past a string, and returns whether it has escapes. Unlike `string`, this lets half a surrogate
    /// pair through: Python writes those for text that was cut between tokens.
    fn skip_string(&mut self) -> Decoded<bool> {
        let mut escaped = false;
        self.at += 1;
        loop {
            let rest = self.rest();
            let run = memchr::memchr2(b'"', b'\\', rest).unwrap_or(rest.len());
            if rest[..run].iter().fold(false, |found, &byte| found | (byte < b' ')) {
                self.at += rest.iter().take_while(|&&byte| byte >= b' ').count();
                return Err(self.error("a control character in a string"));
            }
            self.at += run;
            self.at += match rest[run..] {
                [b'"', ..] => {
                    self.at += 1;
                    return Ok(escaped);
                }
                [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => 2,
                [b'\\', b'u', a, b, c, d, ..] if [a, b, c, d].iter().all(u8::is_ascii_hexdigit) => 6,
                _ => return Err(self.error("a bad escape")),
            };
            escaped = true;
        }
    }

    pub fn string(&mut self) -> Decoded<Cow<'a, str>> {
        if self.peek() != Some(b'"') {
            return Err(self.error("expected text in double quotes"));
        }
        let start = self.at;
        if !self.skip_string()? {
            return Ok(self.text[start + 1..self.at - 1].into());
        }
        self.at = start;
        self.jiter(|jiter| jiter.next_str().map(|text| text.to_owned().into()))
    }

    #[inline]
    fn sequence(&mut self, [open, close]: [u8; 2], mut each: impl FnMut(&mut Self) -> Decoded<()>) -> Decoded<()> {
        if !self.eat(open) {
            return Err(self.error(&format!("expected `{}`", open as char)));
        }
        self.depth += 1;
        if self.depth > MAX_NESTING {
            return Err(format!("lists and objects are nested deeper than the limit of {MAX_NESTING}").into());
        }
        if !self.eat(close) {
            loop {
                each(self)?;
                if self.eat(b',') {
                    continue;
                } else if self.eat(close) {
                    break;
                }
                return Err(self.error(&format!("expected `,` or `{}`", close as char)));
            }
        }
        self.depth -= 1;
        Ok(())
    }

    /// Calls `each` at every element of a list. It must move past the element.
    #[inline]
    pub fn list(&mut self, each: impl FnMut(&mut Self) -> Decoded<()>) -> Decoded<()> {
        self.sequence(*b"[]", each)
    }

    /// Calls `each` at every value of an object, with its key. It must move past the value.
    pub fn object(&mut self, mut each: impl FnMut(&mut Self, Cow<'a, str>) -> Decoded<()>) -> Decoded<()> {
        self.sequence(*b"{}", |cursor| {
            let key = cursor.string()?;
            if !cursor.eat(b':') {
                return Err(cursor.error("expected `:`"));
            }
            each(cursor, key)
        })
    }

    /// Moves past any value, and returns its JSON.
    pub fn skip(&mut self) -> Decoded<&'a str> {
        let first = self.peek();
        let start = self.at;
        match first {
            Some(b'"') => drop(self.skip_string()?),
            Some(b'[') => self.list(|cursor| {
                cursor.peek();
                cursor.at = super::decimal::skip_integers(cursor.text.as_bytes(), cursor.at);
                cursor.skip().map(drop)
            })?,
            Some(b'{') => self.object(|cursor, _| cursor.skip().map(drop))?,
            _ => self.jiter(Jiter::next_skip)?,
        }
        Ok(&self.text[start..self.at])
    }

    /// Moves to the next record of a line, if there is one. Joining files that lack a last newline, or that
    /// start with a byte-order mark, puts two on a line.
    pub fn next_record(&mut self) -> bool {
        while self.eat(b',') {}
        if self.rest().starts_with("\u{feff}".as_bytes()) {
            self.at += 3;
        }
        self.peek().is_some()
    }
}

pub(crate) fn utf8(bytes: &[u8]) -> Decoded<&str> {
    std::str::from_utf8(bytes).map_err(|error| match error.error_len() {
        Some(_) => {
            format!("byte {} of the record is not UTF-8: save the file as UTF-8", error.valid_up_to() + 1).into()
        }
        None => "the record ends inside a character: is it cut short?".into(),
    })
}
