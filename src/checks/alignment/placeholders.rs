//! A side whose values are no model's opinion of the text: a constant, a marker, or scores of another vocabulary's ids.

use super::FEWEST_DISTINCT;
use super::survey::Measures;
use crate::Side;
use crate::checks::changes::APART;
use crate::checks::groups::Group;
use crate::checks::token::{HARD, MARKER, SIDES, Surprise, Token, logp, other, share, surprise};

/// A model reads text with ease if it finds this share of the tokens easy, which an untrained model does not.
const LEAST_SHARE_EASY: f32 = 0.1;
/// It must also find this share hard, or the text may be a loop that deserves one value throughout.
const LEAST_SHARE_HARD: f32 = 0.03;
/// A side finds no token likely if at most this share of its values are less surprising than [`LIKELY`].
const MOST_SHARE_LIKELY: f32 = 0.03;
const LIKELY: Surprise = surprise(-2.0);
/// A constant must be this far from 0, since a teacher that was shown the answer may rightly be next to 0 throughout.
const LEAST_CONSTANT: Surprise = surprise(-0.01);
/// No model averages less than this on its own samples, unless its vocabulary has over 400,000 tokens.
const BELOW_CHANCE: f32 = -13.0;
/// No teacher averages less than this on text that its student reads with ease.
const LOWEST_TEACHER: f32 = -8.0;
/// A marker makes a run when it is on this many tokens in a row.
const RUN_TOKENS: usize = 4;
/// Such runs must cover this share of the tokens.
const LEAST_SHARE_MARKED: f32 = 0.1;

/// Says which side is a placeholder, and why. `whole` measures all of `group`, and `author` wrote it.
pub(super) fn find(group: &Group, whole: &Measures, author: Side) -> Option<String> {
    let is_unlike = whole.distinct_tokens >= FEWEST_DISTINCT && whole.correlation < APART;
    let has_enough = whole.distinct_tokens >= FEWEST_DISTINCT || group.start.is_some();
    SIDES.into_iter().find_map(|side| {
        constant(group, side, is_unlike)
            .or_else(|| is_unlike.then(|| another_vocabulary(group, side, author))?)
            .or_else(|| has_enough.then(|| marked(group, side))?)
    })
}

fn reads_with_ease(group: &Group, side: Side) -> bool {
    let hard = group.share(|token| token.of(side) >= HARD);
    hard >= LEAST_SHARE_HARD && 1.0 - hard >= LEAST_SHARE_EASY
}

/// Finds a side with one value throughout. An untrained student rightly has one, unless that is below chance.
fn constant(group: &Group, side: Side, is_unlike: bool) -> Option<String> {
    let first = group.tokens().next()?.of(side);
    let is_constant = first >= LEAST_CONSTANT && group.tokens().all(|token| token.of(side) == first);
    let value = logp(first);
    let is_senseless = value <= BELOW_CHANCE || (side == Side::Teacher && is_unlike);
    (is_constant && is_senseless && reads_with_ease(group, other(side))).then(|| {
        let digits = if value <= BELOW_CHANCE { 0 } else { 2 };
        format!("the {side} is constant, about {value:.digits$} on every token, as a filled-in value is")
    })
}

/// Finds a side that sees only noise in text which the other reads with ease.
fn another_vocabulary(group: &Group, side: Side, author: Side) -> Option<String> {
    let lowest_mean = match side {
        Side::Teacher => LOWEST_TEACHER,
        Side::Student if author == Side::Student => BELOW_CHANCE,
        // An untrained student can make anything of its teacher's text.
        Side::Student => return None,
    };
    if group.share(|token| token.of(side) < LIKELY) > MOST_SHARE_LIKELY || !reads_with_ease(group, other(side)) {
        return None;
    }
    let mean = group.tokens().map(|token| logp(token.of(side))).sum::<f32>() / group.tokens().count() as f32;
    (mean <= lowest_mean)
        .then(|| format!("the {side} finds no token likely and averages {mean:.1}, as with ids of another vocabulary"))
}

/// Finds a side that has runs of a marker where the other has log-probs, as when a reply was cut short and filled out.
fn marked(group: &Group, side: Side) -> Option<String> {
    let runs = || group.rows.iter().flat_map(|row| row.windows(RUN_TOKENS));
    let is_marked = |run: &&[Token]| {
        let value = run[0].of(side);
        value >= MARKER && run.iter().all(|token| token.of(side) == value && token.of(other(side)) < MARKER)
    };
    let value = logp(runs().find(is_marked)?[0].of(side));
    (share(runs().filter(is_marked).count(), runs().count()) >= LEAST_SHARE_MARKED)
        .then(|| format!("the {side} is constant for long runs, about {value:.0}, as a filled-in value is"))
}
