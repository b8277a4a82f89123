//! Users' ids as the page holds them: at most 100 characters each, chosen so that ids can be told apart.

use hashbrown::HashMap;
use serde::Serialize;

use crate::Id;
use crate::base::text::printable;

const MOST: usize = 100;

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
    shortened: HashMap<&'a str, String>,
}

impl<'a> Names<'a> {
    pub fn new(ids: impl Iterator<Item = Id<'a>>) -> Self {
        let mut long: Vec<&str> = ids.filter_map(Id::as_str).filter(|id| id.chars().nth(MOST).is_some()).collect();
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
        Self { shortened: long.iter().enumerate().map(name).collect() }
    }

    pub fn of(&self, id: Id) -> String {
        match id.as_str() {
            Some(text) => printable(self.shortened.get(text).map_or(text, String::as_str)).into_owned(),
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

/// `id` from about where it leaves the `common` start of all the ids, and around where it leaves its last likeness.
fn shorten(id: &str, common: usize, unique_from: usize) -> String {
    const CONTEXT: usize = 10;
    let id: Vec<char> = id.chars().collect();
    let start = common.saturating_sub(CONTEXT).min(id.len() - MOST);
    let kept = if unique_from + CONTEXT <= start + MOST || start + MOST == id.len() {
        [start..start + MOST, 0..0]
    } else {
        let second = (unique_from - CONTEXT).min(id.len() - MOST / 2);
        [start..start + MOST / 2, second..second + MOST / 2]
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
