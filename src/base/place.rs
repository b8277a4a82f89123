//! Where a record is: in which file or table, and where in it.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize};

/// A record's place. It prints as, for example, `trials.jsonl, line 3, bridge response 0`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    /// The name of the file, or of the data in memory. It is safe to print.
    #[serde(serialize_with = "str::serialize", deserialize_with = "shared_text")]
    pub(crate) file: Arc<str>,
    pub(crate) at: At,
    /// For a response of a trial: its part, and its index there.
    pub(crate) part: Option<(TrialStage, u32)>,
}

fn shared_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Arc<str>, D::Error> {
    String::deserialize(deserializer).map(Arc::from)
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum At {
    /// No one record.
    Whole,
    /// From 1, as editors count.
    Line(u64),
    /// An element of a JSON array, from 0, and the line that it starts on.
    Item { item: u64, line: u64 },
    /// From 0: a row of arrays or of a table.
    Row(u64),
    /// A row whose number means nothing to the user, and the ids that name it instead.
    Ids { row: u64, ids: Box<str> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum TrialStage {
    Bridge,
    Continuation,
}

impl fmt::Display for TrialStage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Bridge { "bridge" } else { "continuation" })
    }
}

impl Place {
    pub(crate) fn new(file: &Arc<str>, at: At) -> Self {
        Self { file: file.clone(), at, part: None }
    }

    /// This copies the name. A block starts from it, so that threads do not all count references to one copy.
    pub(crate) fn whole(file: &str) -> Self {
        Self::new(&file.into(), At::Whole)
    }

    /// The row, from 0, for a record of arrays, of a table or of data in memory.
    pub fn row(&self) -> Option<u64> {
        match self.at {
            At::Row(row) | At::Ids { row, .. } => Some(row),
            _ => None,
        }
    }

    /// Sorts the records of one file into their order there.
    pub(crate) fn order(&self) -> (u64, u64) {
        match self.at {
            At::Whole => (0, 0),
            At::Item { item, line } => (line, item),
            At::Line(number) | At::Row(number) | At::Ids { row: number, .. } => (number, 0),
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let file = &self.file;
        match &self.at {
            At::Whole => write!(f, "{file}"),
            At::Line(line) => write!(f, "{file}, line {line}"),
            At::Item { item, line } => write!(f, "{file}, line {line}, item {item}"),
            At::Row(row) => write!(f, "{file}, row {row}"),
            At::Ids { ids, .. } => write!(f, "{ids}"),
        }?;
        self.part.map_or(Ok(()), |(part, step)| write!(f, ", {part} response {step}"))
    }
}
