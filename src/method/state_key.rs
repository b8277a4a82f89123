//! A state's name, for collectors that have none.

/// A stable key for an observation and its admissible actions.
///
/// Runs of whitespace, and the order and repeats of actions, make no difference; digits and case do.
/// The key is `v1:` and the first 128 bits, in hex, of the BLAKE3 hash of the observation and then
/// each distinct action in byte order, every one preceded by its length as a little-endian `u64`.
///
/// ```
/// use frontier_opd::state_key;
///
/// assert_eq!(state_key("a  hallway\n", ["go", "look"]), state_key("a hallway", ["look", "go", "go"]));
/// assert_ne!(state_key("door 1", ["go"]), state_key("door 2", ["go"]));
/// ```
pub fn state_key(observation: &str, actions: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let collapse = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    let actions: std::collections::BTreeSet<_> = actions.into_iter().map(|action| collapse(action.as_ref())).collect();
    let mut hasher = blake3::Hasher::new();
    for field in std::iter::once(collapse(observation)).chain(actions) {
        hasher.update(&(field.len() as u64).to_le_bytes()).update(field.as_bytes());
    }
    format!("v1:{}", &hasher.finalize().to_hex()[..32])
}
