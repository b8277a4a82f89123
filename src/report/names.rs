//! Users' ids as the page holds them: at most 100 characters each, chosen so that ids can be told apart.

use hashbrown::HashMap;
use serde::Serialize;

use super::decided::{Decided, Task};
use super::story::Texts;
use crate::Id;
use crate::base::text::printable;

const MOST_CHARACTERS: usize = 100;
/// A state whose id is a hash is named by this many characters of its observation, and this many digits of the hash.
const OBSERVATION_CHARACTERS: usize = 60;
const HASH_DIGITS: usize = 6;

/// A task's name in the page. names.js finds it by this.
#[derive(Clone, Serialize)]
pub(super) struct TaskName {
    pub name: String,
    /// The 32-bit FNV-1a hash of the whole id, where `name` is not that, or could be another task's.
    #[serde(skip_serializing_if = "Option::is_none")]
    hash: Option<u32>,
}

/// What the page calls each of a set of ids.
pub(super) struct Names<'a> {
    /// The ids that are not shown as they are.
    replaced: HashMap<&'a str, String>,
}

impl<'a> Names<'a> {
    pub fn new(ids: impl Iterator<Item = Id<'a>>) -> Self {
        let mut long: Vec<&str> =
            ids.filter_map(Id::as_str).filter(|id| id.chars().nth(MOST_CHARACTERS).is_some()).collect();
        long.sort_unstable();
        long.dedup();
        let shared = |a: &str, b: &str| a.chars().zip(b.chars()).take_while(|(a, b)| a == b).count();
        let name = |(index, &id): (usize, &&'a str)| {
            // In sorted order, the ids most like this one are next to it.
            let neighbours = [index.wrapping_sub(1), index + 1].into_iter().filter_map(|other| long.get(other));
            let unique_from = neighbours.map(|other| shared(id, other)).max().unwrap_or(0);
            let common = if long.len() > 1 { shared(long[0], long[long.len() - 1]) } else { 0 };
            (id, shorten(id, common, unique_from))
        };
        Self { replaced: long.iter().enumerate().map(name).collect() }
    }

    /// The names of a task's states. One whose id is a hash goes by its observation, if the text was kept.
    pub fn of_states(batch: &Decided<'a>, task: &Task, texts: &Texts) -> Self {
        let mut names = Self::new(task.rows.iter().map(|&row| batch.visits[row].state));
        // The rows go backwards, so that a state ends up with the observation of its first visit.
        for &row in task.rows.iter().rev() {
            let observation = texts.rollouts.get(&row).and_then(|said| said.observation.as_deref());
            if let Some((state, observation)) = batch.visits[row].state.as_str().zip(observation)
                && let Some(digits) = hash_digits(state)
            {
                names.replaced.insert(state, format!("{} ({})", start_of(observation), &digits[..HASH_DIGITS]));
            }
        }
        names
    }

    pub fn of(&self, id: Id) -> String {
        match id.as_str() {
            Some(text) => printable(self.replaced.get(text).map_or(text, String::as_str)).into_owned(),
            None => id.to_string(),
        }
    }

    pub fn of_task(&self, id: Id) -> TaskName {
        let name = self.of(id);
        let needs_hash = |text: &&str| *text != name || text.parse::<i128>().is_ok();
        let fnv = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        let hash = id.as_str().filter(needs_hash).map(|text| text.bytes().fold(0x811c_9dc5, fnv));
        TaskName { name, hash }
    }
}

/// The hexadecimal digits of an id that is a hash, as `state_key` makes them or bare.
fn hash_digits(id: &str) -> Option<&str> {
    const FEWEST_DIGITS: usize = 16;
    let digits = id.strip_prefix("v1:").unwrap_or(id);
    (digits.len() >= FEWEST_DIGITS && digits.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(digits)
}

/// The start of an observation, on one line.
fn start_of(observation: &str) -> String {
    let mut characters = observation.split_whitespace().flat_map(|word| " ".chars().chain(word.chars())).skip(1);
    let mut start: String = characters.by_ref().take(OBSERVATION_CHARACTERS).collect();
    start.extend(characters.next().map(|_| '…'));
    start
}

/// The parts of a long id that tell it from the others.
///
/// All the long ids share their first `common` characters, so the name starts just before those end. No other id shares
/// more than `unique_from` characters with this one. If that place is too far on, the name's second half jumps to it.
fn shorten(id: &str, common: usize, unique_from: usize) -> String {
    const CONTEXT: usize = 10;
    let id: Vec<char> = id.chars().collect();
    let start = common.saturating_sub(CONTEXT).min(id.len() - MOST_CHARACTERS);
    let kept = if unique_from + CONTEXT <= start + MOST_CHARACTERS || start + MOST_CHARACTERS == id.len() {
        [start..start + MOST_CHARACTERS, 0..0]
    } else {
        let second = (unique_from - CONTEXT).min(id.len() - MOST_CHARACTERS / 2);
        [start..start + MOST_CHARACTERS / 2, second..second + MOST_CHARACTERS / 2]
    };
    let (mut name, mut end) = (String::new(), 0);
    for part in kept.into_iter().filter(|part| !part.is_empty()) {
        name.extend((part.start > end).then_some('…'));
        name.extend(&id[part.clone()]);
        end = part.end;
    }
    name.extend((end < id.len()).then_some('…'));
    name
}
