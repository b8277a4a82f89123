//! Trials that would be accepted for a wrong reason: copies, and sides that agree perfectly.

use hashbrown::{HashMap, HashSet};

use super::findings::{Findings, Kind};
use super::parts::Member;
use super::structure::describe;
use super::token::{BRIEF, SIDES, Token, surprise};
use super::{Response, TrialRecord};
use crate::Status;
use crate::base::text::counted;

/// Equal for copies of a response.
fn scores(response: &Response) -> (u32, u64, u64) {
    (response.tokens, response.disagreement.to_bits(), response.agreement.to_bits())
}

pub(super) fn played(trial: &TrialRecord) -> impl Iterator<Item = &Response> {
    trial.bridge.iter().chain(&trial.continuation)
}

/// Finds trials that start at the same turn. With the same scores too, one is a copy.
pub(super) fn repeats(trials: &[TrialRecord], findings: &mut Findings) {
    let (mut starts, mut contents) = (HashMap::new(), HashMap::new());
    for trial in trials {
        let (start, content) = (trial.start(), played(trial).map(scores).collect::<Vec<_>>());
        let earlier = starts.insert(start, &trial.place);
        let original = contents.insert((start, content), &trial.place).filter(|_| !trial.bridge.is_empty());
        if let Some(other) = original.or(earlier) {
            let (kind, how) = match original {
                Some(_) => (Kind::RepeatedTrial, ", with the same scores"),
                None => (Kind::SharedStart, ""),
            };
            findings.add(kind, 1, &trial.place, || format!("{} is also at {other}{how}", describe(&start)));
        }
    }
}

/// How seldom the rollouts' sides are equal at a token, as minus the logarithm of the chance.
struct Rarity {
    /// Where they are not 0.
    tie: f64,
    both_zero: f64,
}

impl Rarity {
    /// `None` unless the rollouts show that the models differ, by more than two copies of one model do.
    fn of(rollouts: &[Member]) -> Option<Self> {
        const FEWEST_TOKENS: f64 = 200.0;
        let mut seen = HashSet::new();
        let distinct: Vec<&Response> =
            rollouts.iter().map(|member| member.response).filter(|response| seen.insert(scores(response))).collect();
        let sum = |of: &dyn Fn(&Response) -> f64| distinct.iter().map(|response| of(response)).sum::<f64>();
        let tokens = sum(&|response| response.tokens.into());
        let mean_gap = sum(&|response| -response.agreement * f64::from(response.tokens)) / tokens;
        let identical = rollouts.iter().filter(|member| member.response.agreement == 0.0).count();
        let sampled = sum(&|response| response.evidence.sample.len() as f64);
        let zeros =
            sum(&|response| response.evidence.sample.iter().filter(|&&token| token == Token::ZERO).count() as f64);
        (tokens >= FEWEST_TOKENS && mean_gap >= 0.05).then(|| Self {
            tie: (tokens / (1.0 + sum(&|response| response.evidence.ties.into()))).ln(),
            both_zero: if identical * 100 > rollouts.len() { 0.0 } else { (sampled / (1.0 + zeros)).ln() },
        })
    }

    /// That of a response whose sides are equal. Sure tokens come in runs, so only a few of its zeros count.
    fn of_response(&self, response: &Response) -> f64 {
        let ties = response.evidence.ties;
        self.tie * f64::from(ties) + self.both_zero * f64::from(response.tokens.saturating_sub(ties).min(2))
    }

    /// That of some responses whose sides are equal, each counted once. They are `all` of their trial's, or not.
    fn of_responses(&self, responses: &[Response], all: bool) -> f64 {
        let mut seen = HashSet::new();
        let identical = responses.iter().filter(|response| is_identical(response));
        let distinct = identical.filter(|response| seen.insert((response.tokens, &response.evidence.sample)));
        let rarity = |response: &Response| match !all && is_sure_choice(response) {
            true => self.of_response(response).min(self.tie.max(self.both_zero)).min(0.75 * TOO_RARE),
            false => self.of_response(response),
        };
        distinct.map(rarity).sum()
    }
}

/// One chance in a million.
const TOO_RARE: f64 = 13.8;

fn is_identical(response: &Response) -> bool {
    response.status == Status::Ok && response.agreement == 0.0
}

/// Both models are sure of a brief response. That is one event, as a single token is, and never proof by itself.
fn is_sure_choice(response: &Response) -> bool {
    let is_sure = |token: &Token| SIDES.iter().all(|&side| token.of(side) <= surprise(-0.001));
    response.tokens <= BRIEF && response.evidence.sample.iter().all(is_sure)
}

/// Finds trials with responses whose sides are equal, which have the best agreement that there is.
pub(super) fn identical_sides(rollouts: &[Member], trials: &[TrialRecord], findings: &mut Findings) {
    let any = trials.iter().flat_map(played).any(is_identical);
    let Some(rarity) = any.then(|| Rarity::of(rollouts)).flatten() else { return };
    for trial in trials {
        let identical: Vec<_> = played(trial).filter(|response| is_identical(response)).collect();
        let all = !trial.continuation.is_empty() && identical.len() == played(trial).count();
        if rarity.of_responses(&trial.bridge, all) + rarity.of_responses(&trial.continuation, all) >= TOO_RARE {
            findings.add(Kind::IdenticalTrialSides, 1, &identical[0].place, || {
                let what = if identical[0].evidence.ties == 0 { "both 0" } else { "equal" };
                let tokens = counted(identical[0].tokens, "active token");
                format!("the sides are {what} on {tokens}, although the models differ elsewhere")
            });
        }
    }
}
