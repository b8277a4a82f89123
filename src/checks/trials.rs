//! Trials that would be accepted for a wrong reason: copies, and sides that agree perfectly.

use hashbrown::{HashMap, HashSet};

use super::findings::{Findings, Kind};
use super::groups::Member;
use super::structure::describe;
use super::token::{BRIEF_TOKENS, SIDES};
use super::{Response, TrialRecord};
use crate::Status;
use crate::base::text::counted;

/// A trial's equal sides are a fault if their [`Rarity`] is at least this. It is ln(1,000,000), so it stands for one
/// chance in a million.
const TOO_RARE: f64 = 13.8;
/// It takes this many tokens of rollouts, with this mean absolute gap in nats, to show that the models differ.
/// Two copies of one model differ by less, through rounding.
const FEWEST_TOKENS: f64 = 200.0;
const LEAST_MEAN_GAP: f64 = 0.05;
/// A certain tie is a token on which both sides have the same value, at 0 or next to it. If this share of the rollouts'
/// tokens are such ties, both models are often certain, and a trial's certain ties do not count against it.
const COMMON: f64 = 0.01;
/// Certain tokens come in runs, so only this many of a response's count as separate events.
const MOST_CERTAIN_TIES: u32 = 2;

/// A key for recognising copies of a response: its token count and the bits of its two scores.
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
    certain_tie: f64,
    uncertain_tie: f64,
}

impl Rarity {
    /// `None` unless the rollouts show that the models differ.
    fn of(rollouts: &[Member]) -> Option<Self> {
        let (mut tokens, mut gap, mut certain_ties, mut uncertain_ties) = (0.0, 0.0, 0.0, 0.0);
        let mut seen = HashSet::new();
        for response in rollouts.iter().map(|member| member.response).filter(|response| seen.insert(scores(response))) {
            tokens += f64::from(response.tokens);
            gap -= response.agreement * f64::from(response.tokens);
            certain_ties += f64::from(response.evidence.ties.certain);
            uncertain_ties += f64::from(response.evidence.ties.uncertain);
        }
        // One is added to each count, since what has not been seen can still happen.
        (tokens >= FEWEST_TOKENS && gap / tokens >= LEAST_MEAN_GAP).then(|| Self {
            certain_tie: if certain_ties / tokens >= COMMON { 0.0 } else { (tokens / (certain_ties + 1.0)).ln() },
            uncertain_tie: ((tokens - certain_ties) / (uncertain_ties + 1.0)).ln(),
        })
    }

    /// The rarity of a response whose sides are equal: the sum of the rarities of its ties.
    fn of_response(&self, response: &Response) -> f64 {
        let ties = response.evidence.ties;
        self.certain_tie * f64::from(ties.certain.min(MOST_CERTAIN_TIES))
            + self.uncertain_tie * f64::from(ties.uncertain)
    }

    /// The total rarity of a trial's responses whose sides are equal. A response that is repeated within the bridge, or
    /// within the continuation, counts once.
    fn of_trial(&self, trial: &TrialRecord) -> f64 {
        let is_all_identical = !trial.continuation.is_empty() && played(trial).all(is_identical);
        let mut rarity = 0.0;
        for responses in [&trial.bridge, &trial.continuation] {
            let mut seen = HashSet::new();
            for response in responses.iter().filter(|response| is_identical(response)) {
                let is_new = seen.insert((response.tokens, &response.evidence.sample));
                if is_new && (is_all_identical || !is_certain_choice(response)) {
                    rarity += self.of_response(response);
                }
            }
        }
        rarity
    }
}

fn is_identical(response: &Response) -> bool {
    response.status == Status::Ok && response.agreement == 0.0
}

/// Any two models can be certain of a brief answer, so that counts only if the rest of its trial is identical too.
fn is_certain_choice(response: &Response) -> bool {
    response.tokens <= BRIEF_TOKENS && response.evidence.ties.uncertain == 0
}

/// Finds trials with responses whose sides are equal, which have the best agreement that there is.
pub(super) fn identical_sides(rollouts: &[Member], trials: &[TrialRecord], findings: &mut Findings) {
    if !trials.iter().flat_map(played).any(is_identical) {
        return;
    }
    let Some(rarity) = Rarity::of(rollouts) else { return };
    for trial in trials.iter().filter(|trial| rarity.of_trial(trial) >= TOO_RARE) {
        let first = played(trial).find(|response| is_identical(response)).expect("only identical responses are rare");
        findings.add(Kind::IdenticalTrialSides, 1, &first.place, || {
            let what = if SIDES.iter().all(|&side| first.evidence.is_zero(side)) { "both 0" } else { "equal" };
            let tokens = counted(first.tokens, "active token");
            format!("the sides are {what} on {tokens}, although the models differ elsewhere")
        });
    }
}
