//! Notes on what is likely to be wrong with the log-probs, but can also be right.

use hashbrown::HashSet;

use super::Response;
use super::findings::{Findings, Kind};
use super::parts::{Member, files};
use super::token::{JUST_BELOW_ZERO, SIDES, Token, logp, other, surprise};
use crate::Side;

/// A habit is not noted on fewer distinct responses than this.
const FEWEST: usize = 8;

/// Looks at each file of responses that `author` wrote.
pub(super) fn find(members: &[Member], author: Side, findings: &mut Findings) {
    for file in files(members) {
        let mut seen = HashSet::new();
        let responses = file.iter().map(|&index| members[index].response);
        let distinct: Vec<_> = responses.filter(|response| seen.insert(&response.evidence.sample)).collect();
        if distinct.len() < FEWEST {
            continue;
        }
        let hints = [
            (Kind::SwappedSides, swapped(&distinct, author)),
            (Kind::LastTokenGap, last_token_gap(&distinct)),
            (Kind::LastTokenZero, last_token_zero(&distinct)),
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
    let sign = if author == Side::Student { -1.0 } else { 1.0 };
    let leads = || responses.iter().map(|response| sign * response.disagreement * f64::from(response.tokens));
    let (total, count) = (leads().sum::<f64>(), responses.len() as f64);
    let error = leads().map(|lead| (lead - total / count).powi(2)).sum::<f64>().sqrt();
    let mean = total / responses.iter().map(|response| f64::from(response.tokens)).sum::<f64>();
    (mean >= 0.05 && total >= 4.0 * error).then(|| {
        format!("the {} is above the {author} by {mean:.2} a token, on the {author}'s own text", other(author))
    })
}

/// The last token of each response that ends in no padding and has others before it.
fn last_tokens<'a>(responses: &[&'a Response]) -> Vec<(&'a Response, Token)> {
    let usable = responses.iter().filter(|response| response.tokens >= 2 && response.evidence.padding == 0);
    usable.filter_map(|&response| Some((response, *response.evidence.sample.last()?))).collect()
}

fn last_token_gap(responses: &[&Response]) -> Option<String> {
    let ends = last_tokens(responses);
    let gap = |token: Token| f64::from(logp(token.of(Side::Student)) - logp(token.of(Side::Teacher))).abs();
    let whole: f64 = ends.iter().map(|(response, _)| -response.agreement * f64::from(response.tokens)).sum();
    let last: f64 = ends.iter().map(|&(_, token)| gap(token)).sum();
    let tokens: f64 = ends.iter().map(|(response, _)| f64::from(response.tokens)).sum();
    let (share, count) = ((last / whole).min(1.0), ends.len() as f64);
    (ends.len() >= FEWEST && last >= count && share >= 0.5 && share >= 2.5 * count / tokens).then(|| {
        format!("the last token holds {:.0}% of the absolute gap, and averages {:.1}", 100.0 * share, last / count)
    })
}

fn last_token_zero(responses: &[&Response]) -> Option<String> {
    let ends = last_tokens(responses);
    let side = SIDES.into_iter().find(|&side| {
        let tokens = || ends.iter().flat_map(|(response, _)| &response.evidence.sample);
        let other_zeros = tokens().filter(|token| token.of(side) == 0).count().saturating_sub(ends.len());
        let doubted = ends.iter().filter(|(_, token)| token.of(other(side)) >= surprise(-0.1)).count();
        let is_unusual = other_zeros * 20 <= tokens().count() || doubted * 4 >= ends.len();
        let is_always = ends.iter().all(|(_, token)| token.of(side) == 0);
        ends.len() >= FEWEST && is_always && is_unusual && !ends.iter().all(|end| end.0.evidence.is_zero(side))
    })?;
    Some(format!("the {side}'s last value is exactly 0 in every response"))
}

/// Top-p leaves a likely token alone in the nucleus, so the sampler's values jump from about -0.01 to exactly 0.
fn renormalised(responses: &[&Response], author: Side) -> Option<String> {
    let tokens = || responses.iter().flat_map(|response| &response.evidence.sample);
    let share = |side, values: std::ops::RangeInclusive<u8>| {
        tokens().filter(|token| values.contains(&token.of(side))).count() as f64 / tokens().count() as f64
    };
    let (zeros, other_zeros) = (share(author, 0..=0), share(other(author), 0..=0));
    let (just_below, further) = (share(author, JUST_BELOW_ZERO), share(author, surprise(-0.1)..=u8::MAX));
    (zeros >= 0.1 && zeros >= 3.0 * other_zeros && just_below <= 0.02 * zeros && further >= 0.1).then(|| {
        let (zeros, other_zeros, other) = (100.0 * zeros, 100.0 * other_zeros, other(author));
        format!("{zeros:.0}% of the {author}'s values are exactly 0, against {other_zeros:.0}% of the {other}'s, and hardly any are just below 0")
    })
}
