//! Zeros inside responses that stand for log-probs that were never computed.
//!
//! Rounding and top-p give a model exact zeros too, but those fall mostly on tokens that the other model finds easy.
//! Zeros that were filled in are blind: they fall on hard tokens nearly as often.

use std::ops::Range;

use hashbrown::HashSet;

use super::findings::Kind;
use super::groups::Group;
use super::token::{HARD, JUST_BELOW_ZERO, SIDES, SURE, context, other, shape, share, surprise};
use crate::Side;

/// Zeros are counted separately in each quarter of a response, since they may fill only its start or its end.
const QUARTERS: usize = 4;
/// There must be zeros on this many different tokens that the other side finds hard.
const FEWEST_ZEROS: usize = 20;
/// A model that loops is sure of tokens which the other all but rules out. So the zeros of the side that wrote the
/// tokens do not count where the other side is this many nats below 0.
const RULED_OUT_NATS: f32 = 6.0;
/// The zeros must also fall on at least this share of the tokens that the other side finds hard.
const LEAST_SHARE: f32 = 0.15;
/// Zeros are blind if their rate on hard tokens is at least this fraction of their rate on easy ones. For example, a
/// side that is 0 on 50% of the easy tokens must be 0 on 30% of the hard ones.
const BLIND: f32 = 0.6;
/// Replaces [`BLIND`] for a side that is recorded finely (see [`FINE`]). Such a side is hardly ever exactly 0 on a hard
/// token, so a lower rate is already suspicious.
const BLIND_IF_FINE: f32 = 0.45;
/// A very sure model can rightly be 0 on nearly every token, and then its rates on hard and easy tokens are alike too.
/// So if a side is 0 on more than this share of the easy tokens, its zeros count as blind only if they cover the share
/// [`SOLID`] of all the tokens.
const NEARLY_ALL: f32 = 0.8;
const SOLID: f32 = 0.99;
/// A side is fine, meaning precise enough to keep -0.001 apart from 0 as f32 does, if at least this share of its values
/// are [`JUST_BELOW_ZERO`].
const FINE: f32 = 0.02;
/// A side knows more than the other if it is sure, without being 0, of this share of the other's hard tokens.
const KNOWS_MORE: f32 = 0.25;
/// The zeros are said to be at one end if their share there is higher than at the other by this much.
const ONE_END: f32 = 0.6;

/// How many tokens there are, and on how many of them a side is exactly 0.
#[derive(Clone, Copy, Default)]
struct Tally {
    tokens: usize,
    zeros: usize,
}

impl Tally {
    fn total(tallies: &[Self]) -> Self {
        Self {
            tokens: tallies.iter().map(|tally| tally.tokens).sum(),
            zeros: tallies.iter().map(|tally| tally.zeros).sum(),
        }
    }

    fn share(self) -> f32 {
        share(self.zeros, self.tokens)
    }
}

/// A side's zeros in each quarter of the responses, by what the other side makes of the token. Repeats count once.
#[derive(Default)]
struct Zeros {
    on_hard: [Tally; QUARTERS],
    on_easy: [Tally; QUARTERS],
}

impl Zeros {
    fn of(group: &Group, side: Side, author: Side) -> Self {
        let ruled_out = surprise(-RULED_OUT_NATS);
        let mut zeros = Self::default();
        let mut seen_hard = HashSet::new();
        let mut seen_easy = [[false; 1 << u8::BITS]; QUARTERS];
        for row in &group.rows {
            // The first and last tokens are skipped. A response format may force them, or only one model may have been
            // trained on them, so a zero there can be right.
            for at in 1..row.len() - 1 {
                if side == author && row[at].of(other(side)) >= ruled_out {
                    continue;
                }
                let quarter = at * QUARTERS / row.len();
                let (is_new, tally) = if row[at].of(other(side)) >= HARD {
                    (seen_hard.insert((quarter, context(row, at, other(side)))), &mut zeros.on_hard[quarter])
                } else {
                    let seen = &mut seen_easy[quarter][usize::from(shape(row, at, other(side)))];
                    (!std::mem::replace(seen, true), &mut zeros.on_easy[quarter])
                };
                tally.tokens += usize::from(is_new);
                tally.zeros += usize::from(is_new && row[at].of(side) == 0);
            }
        }
        zeros
    }

    fn are_blind_in(&self, quarters: Range<usize>, is_fine: bool) -> bool {
        let (hard, easy) = (Tally::total(&self.on_hard[quarters.clone()]), Tally::total(&self.on_easy[quarters]));
        let are_blind = if is_fine {
            hard.share() >= BLIND_IF_FINE * easy.share()
        } else if easy.share() <= NEARLY_ALL {
            hard.share() >= BLIND * easy.share()
        } else {
            Tally::total(&[hard, easy]).share() >= SOLID
        };
        are_blind && hard.zeros >= FEWEST_ZEROS && hard.share() >= LEAST_SHARE
    }

    /// Where they are, as the end of a sentence.
    fn place(&self, group: &Group) -> String {
        let (at_start, at_end) = (self.on_hard[0].share(), self.on_hard[QUARTERS - 1].share());
        match group.start {
            Some(start) => format!(", from about active token {start}"),
            None if at_start - at_end >= ONE_END => ", mostly at the start of each response".into(),
            None if at_end - at_start >= ONE_END => ", mostly at the end of each response".into(),
            None => String::new(),
        }
    }
}

fn is_fine(group: &Group, side: Side) -> bool {
    group.share(|token| JUST_BELOW_ZERO.contains(&token.of(side))) >= FINE
}

/// Whether a side is often nearly sure, though not exactly 0, of tokens that are hard for the other.
/// It then really knows more, as a teacher does that was shown the answer, and its zeros may be right.
fn knows_more(group: &Group, side: Side) -> bool {
    let on_hard = || group.tokens().filter(|token| token.of(other(side)) >= HARD && token.of(side) > 0);
    share(on_hard().filter(|token| token.of(side) <= SURE).count(), on_hard().count()) > KNOWS_MORE
}

fn filled_side(group: &Group, whole: &Group, side: Side, author: Side) -> Option<String> {
    if group.tokens().filter(|token| token.is_contradicted_zero(side)).count() < FEWEST_ZEROS {
        return None;
    }
    let zeros = Zeros::of(group, side, author);
    let is_fine = is_fine(whole, side);
    let mut starts_and_ends = (1..=QUARTERS).flat_map(|count| [0..count, QUARTERS - count..QUARTERS]);
    if !starts_and_ends.any(|quarters| zeros.are_blind_in(quarters, is_fine)) {
        return None;
    }
    if knows_more(group, side) || knows_more(whole, side) {
        return None;
    }
    let (percent, other, place) = (100.0 * Tally::total(&zeros.on_hard).share(), other(side), zeros.place(group));
    Some(format!("the {side} is exactly 0 on {percent:.0}% of the tokens where the {other} is below -1{place}"))
}

/// Finds a side that is filled with zeros in `group`, which is some of the responses of `whole`. `author` wrote them.
pub(super) fn fault(group: &Group, whole: &Group, author: Side) -> Option<(Kind, String)> {
    let particulars = SIDES.into_iter().find_map(|side| filled_side(group, whole, side, author))?;
    Some((Kind::FilledZeros, particulars))
}
