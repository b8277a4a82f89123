//! Users' text, written so that it stays text in a terminal and in JSON.

use std::borrow::Cow;
use std::fmt::Write;

/// Whether a terminal would act on this character, or reorder the text around it.
fn acts(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` with its control characters spelt out.
pub(crate) fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(acts) {
        return text.into();
    }
    text.chars().map(|c| if acts(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// The printable start of `text`, for a message.
pub(crate) fn excerpt(text: &str) -> String {
    excerpt_of(text, 100)
}

/// Likewise, with up to this many characters.
pub(crate) fn excerpt_of(text: &str, characters: usize) -> String {
    match text.char_indices().nth(characters) {
        Some((end, _)) => format!("{}...", printable(&text[..end])),
        None => printable(text).into_owned(),
    }
}

/// Appends valid JSON on one line, with no spaces and with every control character escaped.
pub(crate) fn push_compact(out: &mut String, json: &str) {
    let (mut in_string, mut escaped, mut copied) = (false, false, 0);
    for (at, c) in json.char_indices() {
        if (in_string && acts(c)) || (!in_string && c <= ' ') {
            out.push_str(&json[copied..at]);
            copied = at + c.len_utf8();
            if in_string {
                let _ = write!(out, "\\u{:04x}", u32::from(c));
            }
        }
        in_string ^= c == '"' && !escaped;
        escaped = c == '\\' && !escaped;
    }
    out.push_str(&json[copied..]);
}

/// Appends `value` as JSON. A float that is not finite becomes null.
pub(crate) fn push_json(out: &mut String, value: &(impl serde::Serialize + ?Sized)) {
    push_compact(out, &serde_json::to_string(value).expect("the crate's types have only text for keys"));
}

/// Appends a key to an object that `out` has begun, or begins the object if `out` is empty.
pub(crate) fn push_key(out: &mut String, name: &str) {
    out.push(if out.is_empty() { '{' } else { ',' });
    push_json(out, name);
    out.push(':');
}

/// `1 task`, `1,024 tasks`.
pub(crate) fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    let digits = count.try_into().unwrap_or(u64::MAX).to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    format!("{} {noun}{}", groups.join(","), if digits == "1" { "" } else { "s" })
}
