//! Which fields could be a mask or a length under another name, as far as the name can tell.
//!
//! A name is read as whole words, so `logprobs_len` has nothing to do with `obs`. The plainer the name, the less the
//! field's values need show before `padding.rs` refuses the record.

use std::cell::RefCell;

use hashbrown::HashMap;

use super::Field;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lookalike {
    /// It is called a mask: `loss_mask`, `info.action_masks`.
    Mask,
    /// A list whose name says that it picks tokens: `loss_weights`, `is_valid`, `mask_response`.
    Weights,
    /// A list whose name does not say what it holds, or that may be a trainer's `labels`.
    List,
    /// It is called the response's length: `response_len`, `num_tokens`, `usage.output_tokens`.
    Length,
    /// It may count the tokens, or something else: `response_size`, `num_logprobs`, `meta.length`.
    Count,
}

impl Lookalike {
    /// The field that this could be.
    pub fn field(self) -> Field {
        if matches!(self, Self::Length | Self::Count) { Field::Lengths } else { Field::Mask }
    }

    /// Whether 1 may mark the padding in a list of this name, where a mask has 0.
    pub(super) fn may_be_inverted(name: &str) -> bool {
        Words::of(name).has(PAD)
    }
}

/// The classes that a field of some name has, by what it holds.
#[derive(Clone, Copy, Default)]
pub(crate) struct Likeness {
    /// If it holds a list of numbers or flags.
    pub as_list: Option<Lookalike>,
    /// If it holds anything else, or a list of one number.
    pub as_single: Option<Lookalike>,
}

impl Likeness {
    /// Every record of a JSON file brings the same names, so each thread remembers the answers.
    pub(super) fn of(name: &str) -> Self {
        const MOST_REMEMBERED: usize = 4096;
        const LONGEST_NAME_BYTES: usize = 256;
        thread_local!(static REMEMBERED: RefCell<HashMap<String, Likeness>> = RefCell::default());
        // Such a name is data, as the keys of an environment's table of texts are.
        if name.len() > LONGEST_NAME_BYTES {
            return Self::default();
        }
        REMEMBERED.with_borrow_mut(|remembered| {
            if remembered.len() == MOST_REMEMBERED {
                remembered.clear();
            }
            *remembered.entry_ref(name).or_insert_with(|| Self::by_words(name))
        })
    }

    fn by_words(name: &str) -> Self {
        let lower = name.to_ascii_lowercase();
        if lower.ends_with("mask") || lower.ends_with("masks") {
            return Self { as_list: Some(Lookalike::Mask), as_single: Some(Lookalike::Mask) };
        }
        let (outer, own) = name.rsplit_once('.').unwrap_or(("", name));
        let (outer, own) = (Words::of(outer), Words::of(own));
        Self { as_list: list_class(&outer, &own), as_single: single_class(&outer, &own) }
    }
}

/// The words of an object that may describe the response.
const AROUND_RESPONSE: u32 = HOLDER | INFO | RESPONSE | OUTPUT;

/// `own` is the field's own name, and `outer` the names of the objects around it.
fn list_class(outer: &Words, own: &Words) -> Option<Lookalike> {
    if own.has(MASK) {
        Some(Lookalike::Weights)
    } else if !outer.only(AROUND_RESPONSE) {
        None
    } else if own.has(PICKS) && own.only(PICKS | PICKING | TOKEN | RESPONSE | QUALIFIER) {
        Some(Lookalike::Weights)
    } else if own.has(LABEL) || !own.has(OTHER_MEASURE | OTHER_LIST) {
        Some(Lookalike::List)
    } else {
        None
    }
}

fn single_class(outer: &Words, own: &Words) -> Option<Lookalike> {
    if own.has(OTHER_MEASURE) || outer.has(OTHER_MEASURE) {
        return None;
    }
    // Any length of the record's own is suspect. Nested ones, such as an environment's, measure all kinds of things.
    let is_length = own.ends_with(LENGTH) && (outer.0.is_empty() || own.has(RESPONSE) || outer.has(RESPONSE));
    let is_understood =
        outer.only(AROUND_RESPONSE) && own.only(LENGTH | COUNT | TOKEN | RESPONSE | OUTPUT | QUALIFIER | TEXT);
    // Plain `tokens` is what `score` writes.
    let counts_tokens = own.has(TOKEN) && own.has(LENGTH | COUNT | RESPONSE | OUTPUT | QUALIFIER);
    let counts_output = own.has(LENGTH | COUNT) && own.has(RESPONSE | OUTPUT);
    let is_bare_length = own.has(LENGTH) && !outer.has(INFO);

    if (is_length || (is_understood && counts_tokens)) && !own.has(TEXT) {
        Some(Lookalike::Length)
    } else if is_understood && (counts_tokens || counts_output || is_bare_length) {
        Some(Lookalike::Count)
    } else {
        None
    }
}

// What a word can mean. A word may have several meanings, so each is a bit.
const LENGTH: u32 = 1 << 0;
const COUNT: u32 = 1 << 1;
const TOKEN: u32 = 1 << 2;
const RESPONSE: u32 = 1 << 3;
/// What a model makes, and so most likely the response.
const OUTPUT: u32 = 1 << 4;
/// Leaves tokens the response's, as in `new_tokens`, but says nothing alone.
const QUALIFIER: u32 = 1 << 5;
/// A text's length may be in tokens, words or characters.
const TEXT: u32 = 1 << 6;
/// Something that has a length, and is not the whole response.
const OTHER_MEASURE: u32 = 1 << 7;
/// An object that holds facts about the response.
const HOLDER: u32 = 1 << 8;
/// An object that holds facts about the response, or about the environment.
const INFO: u32 = 1 << 9;
const MASK: u32 = 1 << 10;
const PAD: u32 = 1 << 11;
/// Says which tokens count.
const PICKS: u32 = 1 << 12;
/// Goes with a word that picks tokens, as in `loss_weights`.
const PICKING: u32 = 1 << 13;
const LABEL: u32 = 1 << 14;
/// A list that may hold only 0 and 1, and is no mask.
const OTHER_LIST: u32 = 1 << 15;
const UNKNOWN: u32 = 1 << 16;

/// The meanings of a word in lower case.
fn meanings(word: &str) -> Option<u32> {
    Some(match word {
        "len" | "length" => LENGTH,
        "n" | "num" | "number" | "count" | "size" => COUNT,
        "token" | "tok" => TOKEN,
        "response" | "resp" | "completion" => RESPONSE,
        "output" | "generated" | "generation" | "gen" | "predicted" | "eval" => OUTPUT,
        "logprob" | "logp" | "log" | "prob" => OUTPUT | OTHER_LIST,
        // `num_generations` counts responses, and not their tokens.
        "responses" | "completions" | "outputs" | "generations" | "samples" | "sequences" | "rollouts" => UNKNOWN,
        "new" | "seq" | "sequence" | "sample" | "sampled" | "rollout" => QUALIFIER,
        "text" => TEXT,
        "prompt" | "input" | "query" | "question" | "context" | "history" | "prefix" | "obs" | "observation"
        | "episode" | "ep" | "traj" | "trajectory" | "trajectories" | "solution" | "path" | "plan" | "tool"
        | "reasoning" | "thinking" | "char" | "character" | "word" | "byte" | "max" | "maximum" | "min" | "minimum"
        | "mean" | "avg" | "average" => OTHER_MEASURE,
        "meta" | "metadata" | "usage" | "extra" | "stat" | "detail" | "result" | "student" => HOLDER,
        "info" => INFO,
        "mask" => MASK,
        "pad" | "padded" | "padding" => PAD | PICKS,
        "valid" => QUALIFIER | PICKS,
        "weight" | "active" | "keep" | "trainable" | "assistant" => PICKS,
        "is" | "loss" | "train" | "non" | "not" => PICKING,
        "label" | "target" => LABEL,
        "id" | "position" | "reward" | "score" | "advantage" | "return" | "value" | "done" | "entropy"
        | "entropies" | "kl" | "gap" | "logit" | "embedding" | "hidden" | "rank" => OTHER_LIST,
        _ => return None,
    })
}

/// The meanings of a word, of its singular, or of the two words that are run together in it, as in `seqlens`.
fn all_meanings(word: &str) -> u32 {
    let singular = word.strip_suffix('s').unwrap_or(word);
    let compound = |end: &str| Some(meanings(singular.strip_suffix(end)?)? | meanings(end)?);
    let simple = meanings(word).or_else(|| meanings(singular));
    simple.or_else(|| ["len", "length", "token"].into_iter().find_map(compound)).unwrap_or(UNKNOWN)
}

/// The meanings of each word of a name.
struct Words(Vec<u32>);

impl Words {
    /// Words end at anything but a letter, and before a capital: `numResponseTokens`, `meta.response_len`.
    fn of(name: &str) -> Self {
        let (mut spaced, mut previous) = (String::new(), ' ');
        for letter in name.chars() {
            spaced.extend((previous.is_lowercase() && letter.is_uppercase()).then_some(' '));
            spaced.push(if letter.is_alphabetic() { letter.to_ascii_lowercase() } else { ' ' });
            previous = letter;
        }
        Self(spaced.split_whitespace().map(all_meanings).collect())
    }

    /// Whether some word has one of these meanings.
    fn has(&self, meanings: u32) -> bool {
        self.0.iter().any(|word| word & meanings != 0)
    }

    /// Whether every word has one of these meanings.
    fn only(&self, meanings: u32) -> bool {
        self.0.iter().all(|word| word & meanings != 0)
    }

    fn ends_with(&self, meanings: u32) -> bool {
        self.0.last().is_some_and(|word| word & meanings != 0)
    }
}
