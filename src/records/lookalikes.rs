//! Fields that look like a mask or a length under another name. Ignoring one could score the padding.

use super::Field;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lookalike {
    Mask,
    Length,
}

/// A length whose name has one of these words measures something other than the response's tokens.
const OTHER_MEASURES: [&str; 19] = [
    "prompt", "input", "query", "question", "context", "history", "obs", "episode", "traj", "solution", "path", "plan",
    "text", "char", "word", "max", "min", "mean", "avg",
];

impl Lookalike {
    pub fn field(self) -> Field {
        if self == Self::Mask { Field::Mask } else { Field::Lengths }
    }

    /// The class of a field with this dotted name, such as `loss_masks` or `response_len`.
    #[inline]
    pub(super) fn of(name: &str) -> Option<Self> {
        let singular = name.strip_suffix('s').unwrap_or(name).as_bytes();
        if ends_with(singular, b"mask") {
            return Some(Self::Mask);
        }
        let is_length = ends_with(singular, b"len") || ends_with(singular, b"length");
        let is_count = ends_with(name.as_bytes(), b"tokens") && counts_tokens(name);
        if !(is_length || is_count || ends_with(singular, b"num_token") || ends_with(singular, b"token_count")) {
            return None;
        }
        let name = name.to_ascii_lowercase();
        // Nested fields, such as an environment's `info`, hold all kinds of lengths.
        let is_of_response = !name.contains('.') || name.contains("response") || name.contains("completion");
        (is_of_response && !OTHER_MEASURES.iter().any(|word| name.contains(word))).then_some(Self::Length)
    }
}

/// Whether a name that ends in `tokens` counts all the response's, as `n_tokens` and `completion_tokens` do.
/// `reasoning_tokens` is only a part of them, and plain `tokens` is what `score` writes.
fn counts_tokens(name: &str) -> bool {
    const NUMBER: [&str; 3] = ["num", "n", ""];
    const WHOLE: [&str; 8] = ["response", "completion", "output", "generated", "gen", "new", "valid", ""];
    let words = name.to_ascii_lowercase().replace('_', "");
    let Some(words) = words.strip_suffix("tokens").filter(|words| !words.is_empty()) else { return false };
    NUMBER.iter().filter_map(|number| words.strip_prefix(number)).any(|w| WHOLE.contains(&w))
}

#[inline(always)]
fn ends_with<const N: usize>(name: &[u8], lowercase: &[u8; N]) -> bool {
    name.last_chunk::<N>().is_some_and(|end| end.eq_ignore_ascii_case(lowercase))
}
