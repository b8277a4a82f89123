//! Named arrays, from a safetensors file, an npz file or the caller's memory.

mod layout;
mod meta;
mod npz;
mod parts;
mod safetensors;
mod table;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use crate::base::text::excerpt;
use crate::formats::column::{Column, Kind};
use crate::formats::storage::Storage;
use crate::formats::{Blocks, Source};
use crate::records::Rules;
use crate::{DType, Error, Result};

/// A named array for [`Input::arrays`](crate::io::Input::arrays).
#[derive(Clone)]
pub struct Array {
    name: String,
    elements: Elements,
    shape: Vec<usize>,
    /// Row-major and little-endian, and as many bytes as the shape needs.
    storage: Storage,
}

#[derive(Clone)]
enum Elements {
    Numbers(DType),
    /// NumPy's text of a fixed number of bytes, padded with zeros.
    Text {
        bytes: usize,
        is_utf32: bool,
    },
    /// Why the array cannot be read. That is an error only if it is needed.
    Unreadable(String),
}

/// Where a set of arrays is.
pub(crate) enum Arrays {
    Safetensors(Storage),
    Npz(Storage),
    /// With the JSON Lines of their other fields, if there are any.
    InMemory(Vec<Array>, Option<Box<Source>>),
}

impl Arrays {
    pub(super) fn blocks<'a>(
        self,
        name: &Arc<str>,
        meta: Option<Source>,
        rules: &'a Rules,
        block_tokens: usize,
    ) -> Result<Blocks<'a>> {
        let (arrays, meta) = match self {
            Self::Safetensors(storage) => (safetensors::arrays(name, &storage)?, meta),
            Self::Npz(storage) => (npz::arrays(name, &storage, |array| parts::is_needed(array, rules))?, meta),
            Self::InMemory(arrays, other_fields) => (arrays, other_fields.map(|source| *source)),
        };
        table::blocks(name, arrays, meta.map(meta::Meta::new).transpose()?, rules, block_tokens)
    }
}

impl Array {
    /// An array whose `bytes` are its elements in row-major order, at any alignment. They are not copied.
    pub fn new(
        name: &str,
        dtype: DType,
        shape: Vec<usize>,
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Result<Self> {
        let bytes = Bytes::from_owner(bytes);
        if shape.iter().try_fold(dtype.size(), |size, &length| size.checked_mul(length)) != Some(bytes.len()) {
            return Err(Error::Shape(format!("{} bytes do not make a {dtype} array of shape {shape:?}", bytes.len())));
        }
        Ok(Self { name: name.into(), elements: Elements::Numbers(dtype), shape, storage: Storage::Memory(bytes) })
    }

    pub(super) fn bytes(&self) -> u64 {
        self.storage.len()
    }

    /// A sentence about this array.
    fn says(&self, what: impl std::fmt::Display) -> String {
        format!("the array {} {what}", excerpt(&self.name))
    }

    fn count(&self) -> usize {
        if self.shape.contains(&0) { 0 } else { self.shape.iter().product() }
    }

    fn dtype(&self) -> Result<DType, String> {
        match &self.elements {
            Elements::Numbers(dtype) => Ok(*dtype),
            Elements::Text { .. } => Err(self.says("holds text, not numbers")),
            Elements::Unreadable(why) => Err(self.says(why)),
        }
    }

    /// Some consecutive elements, whatever the shape.
    fn read(&self, elements: Range<usize>) -> io::Result<Column> {
        let read = |size: usize| self.storage.read((elements.start * size) as u64, elements.len() * size);
        Ok(Column::new(match self.elements {
            Elements::Numbers(dtype) => Kind::Numbers(dtype, read(dtype.size())?.into()),
            Elements::Text { bytes, is_utf32 } => {
                match read(bytes)?.chunks(bytes).map(|element| text(element, is_utf32)).collect::<Option<Vec<_>>>() {
                    Some(texts) => Kind::Text(Box::new(texts)),
                    None => Kind::Unreadable(self.says("holds text that is not Unicode")),
                }
            }
            Elements::Unreadable(ref why) => Kind::Unreadable(self.says(why)),
        }))
    }
}

fn text(element: &[u8], is_utf32: bool) -> Option<String> {
    let mut text: String = if is_utf32 {
        element.as_chunks().0.iter().map(|&unit| char::from_u32(u32::from_le_bytes(unit))).collect::<Option<_>>()?
    } else {
        String::from_utf8(element.to_vec()).ok()?
    };
    text.truncate(text.trim_end_matches('\0').len());
    Some(text)
}
