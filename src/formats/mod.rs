//! Bytes to records, and back: JSON, safetensors, npz, Parquet and Arrow. Nothing here scores or judges a record.
//!
//! An [`Input`] is opened, and then decoded as a run of [`Block`]s. One thread at a time takes the next block, which is
//! cheap, and any number decode theirs at once.

mod arrays;
mod arrow;
mod column;
mod input;
pub(crate) mod json;
pub(crate) mod output;
mod parquet;
mod row;
mod source;
mod storage;

use std::ops::ControlFlow;
use std::sync::Arc;

pub use arrays::Array;
use arrays::Arrays;
pub use input::{AsInput, Input};
use source::Content;
pub(crate) use source::{Source, Stamp, display_name};
#[cfg(feature = "cli")]
pub(crate) use storage::temporary_error;

use crate::records::{Decoded, Record, Rules};
use crate::{Place, Result};

/// The most bytes in one line, or in one object of a JSON array: about five million tokens at full precision.
pub const MAX_RECORD_BYTES: usize = 256 << 20;
/// The deepest that lists and objects may be nested in a record.
pub const MAX_NESTING: usize = 128;
/// The most bytes in a safetensors header.
pub const MAX_HEADER_BYTES: usize = 16 << 20;

/// Told each time that more bytes of the files have been read, and how many. Any thread may call it.
pub type Progress = Arc<dyn Fn(u64) + Send + Sync>;
/// Asked between blocks of a read, by any thread, whether to stop. Once it has said true, it must go on saying so.
pub type Cancel = Arc<dyn Fn() -> bool + Send + Sync>;
/// Given the text of each warning. Any thread may call it.
pub type Warn = Arc<dyn Fn(&str) + Send + Sync>;

/// The caller's hold on a read.
#[derive(Clone, Default)]
pub(crate) struct Watch {
    pub progress: Option<Progress>,
    pub cancel: Option<Cancel>,
    pub warn: Option<Warn>,
}

impl Watch {
    /// Tells the user of data that can be used but looks wrong.
    #[allow(dead_code)]
    pub fn warn(&self, warning: impl std::fmt::Display) {
        use std::io::Write;
        match &self.warn {
            Some(warn) => warn(&warning.to_string()),
            None => drop(writeln!(std::io::stderr(), "warning: {warning}")),
        }
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancel.as_ref().is_some_and(|cancel| cancel())
    }
}

/// Is given each record in turn, or the reason why it cannot be decoded.
pub(crate) type Visit<'v> = &'v mut dyn FnMut(&Place, Decoded<&dyn Record>) -> ControlFlow<()>;
/// Decodes some consecutive records.
pub(crate) type Block<'a> = Box<dyn FnOnce(Visit) -> Result<()> + Send + 'a>;
pub(crate) type Blocks<'a> = Box<dyn Iterator<Item = Result<Block<'a>>> + Send + 'a>;

impl Source {
    /// Whether this is a safetensors or npz file, which a meta file may describe.
    pub fn is_array_file(&self) -> bool {
        matches!(self.content, Content::Arrays(Arrays::Safetensors(_) | Arrays::Npz(_)))
    }

    /// The records, in blocks of about `block_tokens` where the format can tell. `meta` is for arrays alone.
    pub fn blocks<'a>(self, meta: Option<Source>, rules: &'a Rules, block_tokens: usize) -> Result<Blocks<'a>> {
        let name = self.name;
        match self.content {
            Content::Json { stream, in_memory } => Ok(json::blocks(name.clone(), stream, in_memory, rules)),
            Content::Arrays(arrays) => arrays.blocks(&name, meta, rules, block_tokens),
            Content::Parquet(storage) => parquet::blocks(name.clone(), storage, rules, block_tokens),
            Content::Arrow(batches) => Ok(arrow::blocks(name.clone(), batches, rules, block_tokens)),
        }
    }
}
