//! Notes on what is likely to be wrong with the log-probs, but can also be right. None of them stops anything.

use hashbrown::HashSet;

use super::Response;
use super::findings::{Findings, Kind};
use super::groups::{Member, by_file};
use super::token::{JUST_BELOW_ZERO, SIDES, Surprise, Token, logp, other, share, surprise};
use crate::Side;

/// A habit is not noted on fewer distinct responses than this.
const FEWEST_RESPONSES: usize = 8;
/// At this surprise or more, a value is clearly not 0 at any precision.
const CLEARLY_NOT_ZERO: Surprise = surprise(-0.1);

/// Looks at each file of responses that `author` wrote.
pub(super) fn find(members: &[Member], author: Side, findings: &mut Findings) {
    for file in by_file(members) {
        let mut seen = HashSet::new();
        let responses = file.iter().map(|&index| members[index].response);
        let distinct: Vec<_> = responses.filter(|response| seen.insert(&response.evidence.sample)).collect();
        if distinct.len() < FEWEST_RESPONSES {
            continue;
        }
        let hints = [
            (Kind::SwappedSides, swapped(&distinct, author)),
            (Kind::LastTokenGap, last_token_gap(&distinct)),
            (Kind::LastTokenZero, SIDES.into_iter().find_map(|side| last_token_zero(&distinct, side))),
            (Kind::Renormalised, renormalised(&distinct, author)),
        ];
        for (kind, particulars) in hints {
            if let Some(particulars) = particulars {
                findings.add(kind, file.len(), &distinct[0].place, || format!("over the whole input, {particulars}"));
            }
        }
    }
}

/// On average, no model finds another's samples likelier than their author does: a KL divergence is not negative.
fn swapped(responses: &[&Response], author: Side) -> Option<String> {
    /// The other side must lead by this many nats a token, and by this many standard errors.
    const LEAST_LEAD: f64 = 0.05;
    const LEAST_Z: f64 = 4.0;
    let sign = if author == Side::Student { -1.0 } else { 1.0 };
    let leads = || responses.iter().map(|response| sign * response.disagreement * f64::from(response.tokens));
    let (total, count) = (leads().sum::<f64>(), responses.len() as f64);
    let standard_error = leads().map(|lead| (lead - total / count).powi(2)).sum::<f64>().sqrt();
    let mean = total / responses.iter().map(|response| f64::from(response.tokens)).sum::<f64>();
    (mean >= LEAST_LEAD && total >= LEAST_Z * standard_error).then(|| {
        format!("the {} is above the {author} by {mean:.2} a token, on the {author}'s own text", other(author))
    })
}

/// The last token of each response that has others before it and no run at an end, if there are enough of them.
fn last_tokens<'a>(responses: &[&'a Response]) -> Option<Vec<(&'a Response, Token)>> {
    let usable = responses.iter().filter(|response| response.tokens > 1 && response.evidence.end_run.is_none());
    let ends: Vec<_> = usable.filter_map(|&response| Some((response, *response.evidence.sample.last()?))).collect();
    (ends.len() >= FEWEST_RESPONSES).then_some(ends)
}

/// Models that end a turn with different tokens disagree there far more than anywhere else.
fn last_token_gap(responses: &[&Response]) -> Option<String> {
    /// The last token's absolute gap must average this many nats.
    const LEAST_MEAN_GAP: f64 = 1.0;
    /// It must be this share of the whole absolute gap, and this many times the average token's.
    const LEAST_SHARE: f64 = 0.5;
    const LEAST_RATIO: f64 = 2.5;
    let ends = last_tokens(responses)?;
    let gap = |token: Token| f64::from(logp(token.of(Side::Student)) - logp(token.of(Side::Teacher))).abs();
    let whole_gap: f64 = ends.iter().map(|(response, _)| -response.agreement * f64::from(response.tokens)).sum();
    let last_gap: f64 = ends.iter().map(|&(_, token)| gap(token)).sum();
    let tokens: f64 = ends.iter().map(|(response, _)| f64::from(response.tokens)).sum();
    let (share, mean_gap) = ((last_gap / whole_gap).min(1.0), last_gap / ends.len() as f64);
    (mean_gap >= LEAST_MEAN_GAP && share >= LEAST_SHARE && mean_gap >= LEAST_RATIO * whole_gap / tokens)
        .then(|| format!("the last token holds {:.0}% of the absolute gap, and averages {mean_gap:.1}", 100.0 * share))
}

/// An end token that was appended after scoring is often given a log-prob of 0.
fn last_token_zero(responses: &[&Response], side: Side) -> Option<String> {
    /// A last 0 is unusual if at most this share of the side's other values are 0.
    const MOST_OTHER_ZEROS: f32 = 0.05;
    /// It is also unusual if the other side doubts this share of the last tokens.
    const LEAST_DOUBTED: f32 = 0.25;
    let ends = last_tokens(responses)?;
    let is_always_zero = ends.iter().all(|(_, token)| token.of(side) == 0);
    if !is_always_zero || ends.iter().all(|(response, _)| response.evidence.is_zero(side)) {
        return None;
    }
    let tokens = || ends.iter().flat_map(|(response, _)| &response.evidence.sample);
    let other_zeros = tokens().filter(|token| token.of(side) == 0).count() - ends.len();
    let doubted = ends.iter().filter(|(_, token)| token.of(other(side)) >= CLEARLY_NOT_ZERO).count();
    (share(other_zeros, tokens().count()) <= MOST_OTHER_ZEROS || share(doubted, ends.len()) >= LEAST_DOUBTED)
        .then(|| format!("the {side}'s last value is exactly 0 in every response"))
}

/// Top-p leaves a likely token alone in the nucleus, so the sampler's values jump from about -0.01 to exactly 0.
fn renormalised(responses: &[&Response], author: Side) -> Option<String> {
    /// This share of the author's values must be 0, and as many must be clearly not 0.
    const LEAST_SHARE: f32 = 0.1;
    /// The author must have this many times the other side's zeros.
    const LEAST_RATIO: f32 = 3.0;
    /// For each of its zeros, it may have only this many values just below 0.
    const MOST_JUST_BELOW: f32 = 0.02;
    let tokens = || responses.iter().flat_map(|response| &response.evidence.sample);
    let share_in = |side, values: std::ops::RangeInclusive<Surprise>| {
        share(tokens().filter(|token| values.contains(&token.of(side))).count(), tokens().count())
    };
    let (zeros, other_zeros) = (share_in(author, 0..=0), share_in(other(author), 0..=0));
    let has_jump = share_in(author, JUST_BELOW_ZERO) <= MOST_JUST_BELOW * zeros
        && share_in(author, CLEARLY_NOT_ZERO..=Surprise::MAX) >= LEAST_SHARE;
    (zeros >= LEAST_SHARE && zeros >= LEAST_RATIO * other_zeros && has_jump).then(|| {
        let (zeros, other_zeros, other) = (100.0 * zeros, 100.0 * other_zeros, other(author));
        let shares = format!("{zeros:.0}% of the {author}'s values are exactly 0, against {other_zeros:.0}%");
        format!("{shares} of the {other}'s, and hardly any are just below 0")
    })
}
