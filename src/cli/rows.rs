//! Rows of results, as JSON Lines or as a table.

use std::fmt::Write;

use unicode_width::UnicodeWidthStr;

use super::args::Format;
use crate::base::text::{excerpt, push_json};
use crate::io::Destination;
use crate::{Gaps, Id, Result};

/// A table's columns are as wide as its first rows need, so that the rest can stream.
const MEASURED_ROWS: usize = 1000;

#[derive(Clone, Copy)]
pub enum Cell<'a> {
    /// Left out of a JSON line.
    Absent,
    Id(Id<'a>),
    Word(&'static str),
    Flag(bool),
    /// NaN is null.
    Score(f64),
    /// A measurement, shown to one decimal place.
    Figure(f64),
    Gaps(&'a Gaps),
}

impl Cell<'_> {
    pub fn count(count: usize) -> Self {
        Self::Id((count as u64).into())
    }

    fn push_json(self, out: &mut String) {
        match self {
            Self::Absent => {}
            Self::Id(id) => match id.as_integer() {
                Some(integer) => drop(write!(out, "{integer}")),
                None => push_json(out, &id),
            },
            Self::Word(word) => out.extend(["\"", word, "\""]),
            Self::Flag(flag) => push_json(out, &flag),
            Self::Score(score) | Self::Figure(score) => push_json(out, &score),
            Self::Gaps(Gaps::F32(gaps)) => push_json(out, gaps),
            Self::Gaps(Gaps::F64(gaps)) => push_json(out, gaps),
        }
    }

    fn text(self) -> String {
        match self {
            Self::Absent => String::new(),
            Self::Id(id) => id.as_str().map_or_else(|| id.to_string(), excerpt),
            Self::Word(word) => word.into(),
            Self::Flag(flag) => if flag { "yes" } else { "no" }.into(),
            Self::Score(score) if score.is_nan() => "-".into(),
            // Four places would hide the sign that decides a verdict.
            Self::Score(score) if score != 0.0 && score.abs() < 5e-5 => format!("{score:.1e}"),
            Self::Score(score) => format!("{score:.4}"),
            Self::Figure(figure) => format!("{figure:.1}"),
            Self::Gaps(Gaps::F32(gaps)) => format!("{gaps:.3?}"),
            Self::Gaps(Gaps::F64(gaps)) => format!("{gaps:.3?}"),
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Column {
    /// 0 for a column that no measured row fills, which is left out.
    width: usize,
    has_text: bool,
}

pub struct Rows<const N: usize> {
    destination: Destination,
    format: Format,
    names: [&'static str; N],
    columns: [Column; N],
    /// The rows being measured, until the heading is out.
    held: Option<Vec<[String; N]>>,
    line: String,
}

impl<const N: usize> Rows<N> {
    pub fn new(destination: Destination, format: Format, names: [&'static str; N]) -> Self {
        let columns = [Column::default(); N];
        Self { destination, format, names, columns, held: Some(Vec::new()), line: String::new() }
    }

    pub fn push(&mut self, cells: [Cell; N]) -> Result<()> {
        if self.format == Format::Jsonl {
            self.line.clear();
            for (name, cell) in self.names.iter().zip(cells).filter(|(_, cell)| !matches!(cell, Cell::Absent)) {
                self.line.extend([if self.line.is_empty() { "{\"" } else { ",\"" }, name, "\":"]);
                cell.push_json(&mut self.line);
            }
            self.line.push_str("}\n");
            return self.destination.put(&self.line);
        }
        let texts = cells.map(Cell::text);
        let Some(held) = &mut self.held else { return self.print(&texts) };
        for (index, cell) in cells.into_iter().enumerate().filter(|(_, cell)| !matches!(cell, Cell::Absent)) {
            let column = &mut self.columns[index];
            column.width = column.width.max(texts[index].width()).max(self.names[index].len());
            column.has_text |= !matches!(cell, Cell::Score(_) | Cell::Figure(_))
                && !matches!(cell, Cell::Id(id) if id.as_str().is_none());
        }
        held.push(texts);
        if held.len() == MEASURED_ROWS { self.release() } else { Ok(()) }
    }

    fn release(&mut self) -> Result<()> {
        let Some(held) = self.held.take().filter(|held| !held.is_empty()) else { return Ok(()) };
        self.print(&std::array::from_fn(|index| {
            if self.columns[index].width > 0 { self.names[index] } else { "" }.into()
        }))?;
        held.iter().try_for_each(|texts| self.print(texts))
    }

    fn print(&mut self, texts: &[String; N]) -> Result<()> {
        self.line.clear();
        for (text, column) in texts.iter().zip(self.columns).filter(|(text, column)| column.width + text.len() > 0) {
            let padding = " ".repeat(column.width.saturating_sub(text.width()));
            self.line.extend(if column.has_text { [text, &padding, "  "] } else { [&padding, text, "  "] });
        }
        self.line.truncate(self.line.trim_end().len());
        self.line.push('\n');
        self.destination.put(&self.line)
    }

    pub fn finish(mut self) -> Result<()> {
        self.release()?;
        self.destination.commit()
    }
}
