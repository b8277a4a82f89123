//! Records and every rule about them: fields, labels, masks, lengths, token ids and trials.
//!
//! A format decodes its bytes into [`Record`]s and judges nothing. [`Rules`] then reads each record, so the same row
//! means the same in JSON Lines, Parquet, an array file and memory.

mod ends;
mod fields;
mod labels;
mod lookalikes;
mod packed;
mod padding;
mod response_ids;
mod rules;
mod token_ids;
mod tokens;
mod trials;
mod value;

pub(crate) use ends::Ends;
pub use fields::Fields;
pub(crate) use fields::{FIELDS, Field, split_at_each};
pub use labels::{Labels, Name};
pub(crate) use lookalikes::Lookalike;
pub(crate) use packed::Packed;
pub use rules::Needs;
pub(crate) use rules::{Choice, Demands, Reader, Role, Rules, Sought};
pub(crate) use token_ids::TokenIds;
pub use trials::Trial;
pub(crate) use trials::is_trial;
pub use value::{FromValue, Value};
pub(crate) use value::{NotTokens, Numbers};

use crate::{Cause, Fault};

/// What a format makes of some bytes, or why it cannot.
pub(crate) type Decoded<T> = Result<T, Cause>;
/// What the rules make of a record, or what is wrong with it.
pub(crate) type Judged<T> = Result<T, Box<Fault>>;

/// One response or one trial, decoded: a JSON object, or a row of a table.
pub(crate) trait Record {
    /// A field's value, or `None` if the record has no such field.
    fn value(&self, field: Field) -> Decoded<Option<Value<'_>>>;

    /// The entries of a field that has one for each token, and is neither absent nor null.
    fn numbers(&self, field: Field) -> Decoded<Numbers<'_>>;

    /// The length of two lists, if the format can tell that they are the same without decoding them.
    fn identical_lists(&self, _fields: [Field; 2]) -> Option<usize> {
        None
    }

    /// One of those entries as the user wrote it, for a message.
    fn entry(&self, field: Field, token: usize) -> String;

    /// A field's entries, if it is a list of texts.
    fn texts(&self, field: Field) -> Option<Vec<String>>;

    /// A field's entries as records, if it is a list.
    fn records(&self, field: Field) -> Option<Vec<Decoded<Box<dyn Record + '_>>>>;

    /// The fields that [`Rules::likeness`] gives a class.
    fn lookalikes(&self) -> Vec<Unnamed<'_>>;

    /// The entries of one of those fields, if it is a list of tokens. Flags are 0 and 1.
    fn lookalike_numbers(&self, name: &str) -> Option<Numbers<'_>>;

    /// All the record's fields, for a message.
    fn names(&self) -> Vec<FieldName>;

    /// How to save the data again, if this record is really a whole batch of responses.
    fn unwrapping_advice(&self) -> Option<String> {
        None
    }

    /// All the record's fields as a JSON object on one line, with those of [`Field::PER_TOKEN`] cut to the extent.
    fn json(&self, extent: Extent) -> Decoded<String>;
}

/// A field that a record has.
pub(crate) struct FieldName {
    /// With dots for nested fields and list indices.
    pub name: String,
    pub is_null: bool,
    pub is_list: bool,
}

impl FieldName {
    /// How many of a record's fields are looked at for a message.
    pub const MOST: usize = 1000;
    /// How many items of a list of objects are.
    pub const ITEMS: usize = 4;
}

/// A field that no one asked for, and that could describe padding.
pub(crate) struct Unnamed<'a> {
    pub name: &'a str,
    pub class: Lookalike,
    pub value: Decoded<Value<'a>>,
}

/// How much of a record's lists is the response.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Extent {
    /// The entries in each list.
    pub width: usize,
    /// Those before the padding that `lengths` describes.
    pub length: usize,
}
