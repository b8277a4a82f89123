//! Named arrays, from a safetensors file, an npz file or the caller's memory.

mod array;
mod layout;
mod meta;
mod npz;
mod parts;
mod safetensors;
mod table;

use std::sync::Arc;

pub use array::Array;
pub use safetensors::MAX_HEADER_BYTES;

use super::block::Blocks;
use super::json::Splitter;
use super::storage::Storage;
use crate::Result;
use crate::records::Rules;

/// Where a set of arrays is.
pub(crate) enum Arrays {
    Safetensors(Storage),
    Npz(Storage),
    /// With the JSON Lines of their other fields, if there are any.
    InMemory(Vec<Array>, Option<Box<Splitter>>),
}

impl Arrays {
    pub(super) fn blocks<'a>(
        self,
        name: &Arc<str>,
        meta: Option<Box<Splitter>>,
        rules: &'a Rules,
        block_tokens: usize,
    ) -> Result<Blocks<'a>> {
        let (arrays, meta) = match self {
            Self::Safetensors(storage) => (safetensors::arrays(name, &storage)?, meta),
            Self::Npz(storage) => (npz::arrays(name, &storage, rules)?, meta),
            Self::InMemory(arrays, other_fields) => (arrays, other_fields),
        };
        table::blocks(name, arrays, meta.map(meta::Meta::new), rules, block_tokens)
    }
}
