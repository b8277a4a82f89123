//! Bytes to records, and back: JSON, safetensors, npz, Parquet and Arrow. Nothing here scores or judges a record.
//!
//! An [`Input`] is opened, and then decoded as a run of [`Block`]s. One thread at a time takes the next block, which is
//! cheap, and any number decode theirs at once.
//!
//! Each module imports only from the groups above its own, which `tests/rooms.rs` checks.

// What all formats share.
mod block;
mod panics;
mod pickle;
mod watch;

mod storage;

// The two kinds of record: an object of JSON, and a row of Arrow's arrays.
pub(crate) mod json;

mod table;

// The formats whose records are rows.
mod arrays;
mod arrow;
mod parquet;

// Telling the formats apart.
pub(crate) mod output;
mod source;

mod input;

pub use arrays::{Array, MAX_HEADER_BYTES};
pub(crate) use block::Block;
pub use input::{AsInput, Input};
pub use json::{MAX_NESTING, MAX_RECORD_BYTES};
pub use panics::is_panic_caught;
pub(crate) use source::{Source, Stamp};
pub(crate) use storage::display_name;
#[cfg(feature = "cli")]
pub(crate) use storage::temporary_error;
pub(crate) use watch::Watch;
pub use watch::{Cancel, Progress, Warn};
