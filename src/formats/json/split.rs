//! Cuts a stream of JSON into blocks of whole records, so that threads can parse them apart.

use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use memchr::{memchr, memchr_iter, memchr2, memchr3};

use crate::base::place::At;
use crate::base::text::excerpt;
use crate::formats::storage::{Stream, read_error};
use crate::{Error, Place, Result};

/// The most bytes in one line, or in one object of a JSON array: about five million tokens at full precision.
pub const MAX_RECORD_BYTES: usize = 256 << 20;
const BLOCK_BYTES: usize = 1 << 19;

/// Some text, cut into lines or into objects that may span lines.
pub(crate) struct Pieces {
    pub text: Vec<u8>,
    pub ranges: Vec<(Range<usize>, At)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Unknown,
    Lines,
    /// An array of objects, or pretty-printed objects one after another.
    Objects,
}

pub(crate) struct Splitter {
    pub name: Arc<str>,
    stream: Stream,
    /// Data in memory has a record on each line, and its places are rows.
    in_memory: bool,
    shape: Shape,
    text: Vec<u8>,
    /// Where the unfinished piece starts, and its line.
    start: usize,
    line: u64,
    scanned: usize,
    depth: usize,
    in_string: bool,
    in_array: bool,
    items: u64,
    ended: bool,
    /// Held back until the records before it are out.
    failure: Option<Error>,
}

impl Splitter {
    pub fn new(name: Arc<str>, stream: Stream, in_memory: bool) -> Self {
        Self {
            name,
            stream,
            in_memory,
            shape: if in_memory { Shape::Lines } else { Shape::Unknown },
            text: Vec::new(),
            start: 0,
            line: 1,
            scanned: 0,
            depth: 0,
            in_string: false,
            in_array: false,
            items: 0,
            ended: false,
            failure: None,
        }
    }

    fn at(&self) -> At {
        if self.in_memory { At::Row(self.line - 1) } else { At::Line(self.line) }
    }

    fn error(&self, cause: impl std::fmt::Display) -> Error {
        Place::new(&self.name, self.at()).error(cause.to_string())
    }

    fn fill(&mut self) -> Result<()> {
        self.text.drain(..self.start);
        self.scanned -= std::mem::take(&mut self.start);
        if self.text.len() > MAX_RECORD_BYTES {
            return Err(self.too_long());
        }
        if self.text.capacity() - self.text.len() < BLOCK_BYTES {
            let room = (self.text.len() / 2).min(MAX_RECORD_BYTES - self.text.len()) + BLOCK_BYTES;
            self.text.try_reserve_exact(room).map_err(|_| self.error("there is no memory for a record this long"))?;
        }
        let read = self.stream.by_ref().take(BLOCK_BYTES as u64).read_to_end(&mut self.text);
        self.ended = read.map_err(|source| read_error(&self.name, source))? < BLOCK_BYTES;
        Ok(())
    }

    fn too_long(&self) -> Error {
        self.error(format_args!("a record is longer than the limit of {} MiB", MAX_RECORD_BYTES >> 20))
    }

    /// Moves past finished text.
    fn advance(&mut self, to: usize) {
        self.line += memchr_iter(b'\n', &self.text[self.start..to]).count() as u64;
        (self.start, self.scanned) = (to, to);
    }

    fn choose_shape(&mut self) -> Result<()> {
        self.advance(self.text.len() - self.text.trim_ascii_start().len());
        let rest = &self.text[self.start..];
        self.shape = match rest {
            [] => Shape::Unknown,
            [b'[', ..] => Shape::Objects,
            [b'{', after @ ..] => {
                let first = after[..memchr(b'\n', after).unwrap_or(after.len())].trim_ascii_end();
                // A first line that stops inside its object, before an indented one, is pretty-printed.
                let indented =
                    after[first.len()..].iter().find(|c| !b"\r\n".contains(c)).is_some_and(|c| b" \t".contains(c));
                if first.is_empty() || (indented && !first.ends_with(b"}")) { Shape::Objects } else { Shape::Lines }
            }
            _ => {
                let start = String::from_utf8_lossy(&rest[..memchr(b'\n', rest).unwrap_or(rest.len()).min(40)]);
                let formats = "JSON Lines, a JSON array, Parquet, Arrow, safetensors or npz";
                return Err(
                    self.error(format_args!("expected {formats}, but the file starts with `{}`", excerpt(&start)))
                );
            }
        };
        Ok(())
    }

    fn cut_lines(&mut self, pieces: &mut Vec<(Range<usize>, At)>) -> Result<()> {
        while self.start < self.text.len() {
            let found = memchr(b'\n', &self.text[self.scanned..]).map(|offset| self.scanned + offset);
            self.scanned = self.text.len();
            let Some(end) = found.or(self.ended.then_some(self.text.len())) else { break };
            if end - self.start > MAX_RECORD_BYTES {
                return Err(self.too_long());
            }
            if !self.text[self.start..end].trim_ascii_start().is_empty() {
                pieces.push((self.start..end, self.at()));
            }
            self.start = (end + 1).min(self.text.len());
            (self.scanned, self.line) = (self.start, self.line + 1);
        }
        Ok(())
    }

    /// Matches braces outside strings. What lies between them is left for the parser to judge.
    fn cut_objects(&mut self, pieces: &mut Vec<(Range<usize>, At)>) -> Result<()> {
        while let Some(rest @ [first, ..]) = self.text.get(self.scanned..) {
            if self.depth == 0 {
                match first {
                    b'{' => (self.depth, self.scanned) = (1, self.scanned + 1),
                    b'[' if !self.in_array => self.in_array = true,
                    b']' if self.in_array => self.in_array = false,
                    b'\n' => self.line += 1,
                    b',' | b' ' | b'\t' | b'\r' => {}
                    _ => {
                        let found = excerpt(&String::from_utf8_lossy(&rest[..rest.len().min(20)]));
                        return Err(self.error(format_args!("expected an object for each record, but found `{found}`")));
                    }
                }
                if self.depth == 0 {
                    (self.start, self.scanned) = (self.scanned + 1, self.scanned + 1);
                }
                continue;
            }
            let next = if self.in_string { memchr2(b'"', b'\\', rest) } else { memchr3(b'"', b'{', b'}', rest) };
            self.scanned += next.map_or(rest.len(), |offset| offset + 1);
            match next.map(|offset| rest[offset]) {
                Some(b'\\') => self.scanned += 1,
                Some(b'"') => self.in_string = !self.in_string,
                Some(b'{') => self.depth += 1,
                Some(_) => self.depth -= 1,
                None => {}
            }
            if self.depth == 0 {
                if self.scanned - self.start > MAX_RECORD_BYTES {
                    return Err(self.too_long());
                }
                let at = if self.in_array { At::Item { item: self.items, line: self.line } } else { self.at() };
                pieces.push((self.start..self.scanned, at));
                self.items += 1;
                self.advance(self.scanned);
            }
        }
        match self.ended {
            true if self.depth > 0 => Err(self.error("the object that starts here never ends: is the file cut short?")),
            true if self.in_array => Err(self.error("the array has no closing `]`: is the file cut short?")),
            _ => Ok(()),
        }
    }

    fn cut(&mut self, pieces: &mut Vec<(Range<usize>, At)>) -> Result<()> {
        while pieces.is_empty() && !self.ended {
            self.fill()?;
            if self.shape == Shape::Unknown {
                self.choose_shape()?;
            }
            match self.shape {
                Shape::Unknown => {}
                Shape::Lines => self.cut_lines(pieces)?,
                Shape::Objects => self.cut_objects(pieces)?,
            }
        }
        Ok(())
    }
}

impl Iterator for Splitter {
    type Item = Result<Pieces>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut pieces = Vec::new();
        if let Err(failure) = self.cut(&mut pieces) {
            (self.failure, self.ended) = (Some(failure), true);
        }
        if pieces.is_empty() {
            return self.failure.take().map(Err);
        }
        let mut rest = Vec::new();
        if !self.ended {
            rest.reserve_exact(self.text.len() - self.start + BLOCK_BYTES);
            rest.extend_from_slice(&self.text[self.start..]);
        }
        self.scanned -= std::mem::take(&mut self.start);
        Some(Ok(Pieces { text: std::mem::replace(&mut self.text, rest), ranges: pieces }))
    }
}
