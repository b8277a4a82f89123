//! The values that formats hand to the rules.

use std::borrow::Cow;

use crate::base::text::excerpt;
use crate::{Cause, DType, HostView, MAX_TOKENS, View};

/// One field's value. Front ends that hold values of their own use it to read them by the rules of files.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq)]
pub enum Value<'a> {
    /// Also NaN, which is how pandas marks a missing number.
    Null,
    Bool(bool),
    Integer(i128),
    Float(f64),
    Text(Cow<'a, str>),
    /// A list or an object: its JSON, or words for it.
    Nested(Cow<'a, str>),
}

impl Value<'_> {
    /// A whole number is an integer, unless a float with this many `digits` of binary precision could have rounded
    /// another integer to it. Such ids would merge.
    pub fn from_float(value: f64, digits: u32) -> Self {
        match value {
            _ if value.is_nan() => Self::Null,
            _ if value.fract() == 0.0 && value.abs() < (1u64 << digits) as f64 => Self::Integer(value as i128),
            _ => Self::Float(value),
        }
    }

    /// The number or flag that these bytes hold.
    #[inline]
    pub(crate) fn from_number(dtype: DType, bytes: &[u8]) -> Self {
        match dtype.float_digits() {
            Some(digits) => Self::from_float(dtype.number(bytes), digits),
            None if dtype == DType::Bool && bytes[0] <= 1 => Self::Bool(bytes[0] == 1),
            None => Self::Integer(dtype.integer(bytes)),
        }
    }

    /// As an entry of a list of log-probs or ids. Null is NaN, and a number may be in quotes, as writers that keep to
    /// strict JSON give `"-Infinity"`.
    pub(crate) fn as_token_number(&self) -> Option<f64> {
        match self {
            Self::Null => Some(f64::NAN),
            Self::Integer(number) => Some(*number as f64),
            Self::Float(number) => Some(*number),
            Self::Text(text) => text.parse().ok(),
            Self::Bool(_) | Self::Nested(_) => None,
        }
    }

    /// As an entry of [`Numbers::Mask`].
    pub(crate) fn as_mask_entry(&self) -> u8 {
        match (self, self.as_token_number()) {
            (Self::Bool(true), _) | (_, Some(1.0)) => 1,
            (Self::Bool(false), _) | (_, Some(0.0)) => 0,
            _ => 2,
        }
    }

    pub(super) fn as_length(&self) -> Option<usize> {
        u64::from_value(self)?.try_into().ok()
    }

    pub fn into_owned(self) -> Value<'static> {
        match self {
            Self::Null => Value::Null,
            Self::Bool(value) => Value::Bool(value),
            Self::Integer(value) => Value::Integer(value),
            Self::Float(value) => Value::Float(value),
            Self::Text(text) => Value::Text(text.into_owned().into()),
            Self::Nested(json) => Value::Nested(json.into_owned().into()),
        }
    }

    /// For a message.
    pub fn describe(&self) -> String {
        match self {
            Self::Null => "null".into(),
            Self::Bool(value) => value.to_string(),
            Self::Integer(value) => value.to_string(),
            Self::Float(value) => format!("{value:?}"),
            Self::Text(text) => format!("\"{}\"", excerpt(text)),
            Self::Nested(json) => excerpt(json),
        }
    }
}

/// A type that a field's value can be read as.
#[doc(hidden)]
pub trait FromValue: Sized {
    /// What the value must be, for a message.
    const EXPECTED: &str;

    fn from_value(value: &Value) -> Option<Self>;
}

impl FromValue for i64 {
    const EXPECTED: &str = "an integer";

    fn from_value(value: &Value) -> Option<Self> {
        match value {
            Value::Integer(value) => (*value).try_into().ok(),
            Value::Text(text) => text.parse().ok(),
            _ => None,
        }
    }
}

impl FromValue for u64 {
    const EXPECTED: &str = "an integer, 0 or more";

    fn from_value(value: &Value) -> Option<Self> {
        i64::from_value(value)?.try_into().ok()
    }
}

impl FromValue for bool {
    const EXPECTED: &str = "true, false, 1 or 0";

    fn from_value(value: &Value) -> Option<Self> {
        match value {
            Value::Bool(value) => Some(*value),
            Value::Integer(value @ (0 | 1)) => Some(*value == 1),
            Value::Text(text) => text.to_ascii_lowercase().parse().ok(),
            _ => None,
        }
    }
}

/// A list with an entry for each token.
pub(crate) enum Numbers<'a> {
    /// One row of numbers, as they lie in a table.
    Stored(HostView<'a>),
    /// Numbers read one by one. Null is NaN. So is an entry that is no number at all, and `junk` has its position.
    Parsed { values: Cow<'a, [f64]>, junk: Cow<'a, [u32]> },
    /// A mask as bytes, with 2 for each entry that is neither 0 nor 1.
    Mask(Cow<'a, [u8]>),
}

impl Numbers<'_> {
    #[inline]
    pub fn view(&self) -> HostView<'_> {
        match self {
            Self::Stored(view) => *view,
            Self::Parsed { values, .. } => View::vector(values),
            Self::Mask(mask) => View::vector(mask),
        }
    }

    pub fn len(&self) -> usize {
        self.view().columns
    }

    pub fn junk(&self) -> &[u32] {
        if let Self::Parsed { junk, .. } = self { junk } else { &[] }
    }

    /// The entry of a list that has exactly one.
    pub(super) fn only_entry(&self) -> Option<Value<'static>> {
        let view = self.view();
        (view.columns == 1).then(|| Value::from_number(view.dtype, view.bytes(0, 0, 1)))
    }
}

/// Why a field cannot be read as [`Numbers`].
pub(crate) enum NotTokens {
    /// With what it holds instead.
    NoList(String),
    SeveralLists,
    TooMany,
}

impl NotTokens {
    #[cold]
    pub fn cause(self, name: &str) -> Cause {
        Cause::from(match self {
            Self::NoList(found) => format!("{name} must be a list with an entry a token, not {found}"),
            Self::SeveralLists => {
                format!("{name} holds several lists. A record is one response, with one entry a token")
            }
            Self::TooMany => format!("{name} has more than the limit of {MAX_TOKENS} tokens"),
        })
    }
}
