//! The guard: every test for data that scores without error and is wrong all the same.
//!
//! | file | finds |
//! |---|---|
//! | `zero_sides` | a side that is 0 on a whole response |
//! | `filled_zeros` | a side that is 0 on some tokens, whatever they are |
//! | `padding` | padding that is scored |
//! | `alignment` | sides that describe different tokens |
//! | `trials` | trials that are copies, or whose sides are |
//! | `hints` | what is likely to be wrong, but can be right |
//!
//! They work on each response's `evidence`, and `groups` decides which responses to test together. After a change to
//! a threshold, `tests/right/rates.py` shows what it has gained and lost.

use super::findings::{Findings, Kind};
use super::groups::{Group, Member, Suspects};
use super::{Response, TrialRecord};
use super::{alignment, filled_zeros, hints, padding, structure, trials, zero_sides};
use crate::base::text::counted;
use crate::records::TokenIds;
use crate::{Side, Status};

/// The author, meaning the model that sampled the tokens, of the rollouts, of the bridges and of the continuations. A
/// user's code scores these three in different places, so each is judged separately.
const AUTHORS: [Side; 3] = [Side::Student, Side::Teacher, Side::Student];

pub(super) struct Guard<'a> {
    rollouts: &'a [Response],
    trials: &'a [TrialRecord],
    /// The responses that have scores: those of the rollouts, of the bridges and of the continuations.
    scored: [Vec<Member<'a>>; 3],
}

impl<'a> Guard<'a> {
    pub fn new(rollouts: &'a [Response], trials: &'a [TrialRecord]) -> Self {
        let member = |response: &'a Response, trial: Option<&'a TrialRecord>| {
            let task = trial.map_or(response.labels.task.as_ref(), |trial| Some(&trial.task));
            (response.status == Status::Ok).then_some(Member { response, task, is_in_trial: trial.is_some() })
        };
        let recorded = rollouts.iter().filter_map(|response| member(response, None)).collect();
        let (mut bridges, mut continuations) = (Vec::new(), Vec::new());
        for trial in trials {
            bridges.extend(trial.bridge.iter().filter_map(|response| member(response, Some(trial))));
            continuations.extend(trial.continuation.iter().filter_map(|response| member(response, Some(trial))));
        }
        Self { rollouts, trials, scored: [recorded, bridges, continuations] }
    }

    /// Every response, scored or not.
    pub fn responses(&self) -> impl Iterator<Item = &'a Response> {
        self.rollouts.iter().chain(self.trials.iter().flat_map(trials::played))
    }

    fn everyone(&self) -> [&[Member<'a>]; 3] {
        self.scored.each_ref().map(Vec::as_slice)
    }

    /// Runs only the quick tests that can end in a warning. [`Self::faults`] runs them too.
    pub fn warnings(&self, findings: &mut Findings) {
        for (members, author) in self.scored.iter().zip(AUTHORS) {
            zero_sides::find(members, author, &self.everyone(), findings);
            padding::find(members, findings);
        }
    }

    /// Finds what stops a decision. Each test is run whatever the others find, since one kind can be allowed alone.
    pub fn faults(&self, findings: &mut Findings) {
        for response in self.responses().filter(|response| response.token_ids == TokenIds::Differ) {
            findings.add(Kind::TokenIdsDiffer, 1, &response.place, || "the token ids differ".into());
        }
        for (members, author) in self.scored.iter().zip(AUTHORS) {
            let lacks_a_side = zero_sides::find(members, author, &self.everyone(), findings);
            padding::find(members, findings);
            let (suspects, whole) = (Suspects::new(members), Group::of_all(members));
            suspects.search(&|group| filled_zeros::fault(group, &whole, author), lacks_a_side.clone(), findings);
            suspects.search(&|group| alignment::fault(group, author), lacks_a_side, findings);
        }
        trials::repeats(self.trials, findings);
        // Trials that are read alone are compared with their own continuations.
        let [rollouts, _, continuations] = self.everyone();
        trials::identical_sides(if rollouts.is_empty() { continuations } else { rollouts }, self.trials, findings);
        structure::mixed_ids(self.rollouts, self.trials, findings);
    }

    /// Adds what is likely but not sure, and what the data cannot tell. Call it after [`Self::faults`].
    pub fn notes(&self, findings: &mut Findings) {
        for response in self.responses() {
            if let TokenIds::Miscounted { ids, log_probs } = response.token_ids {
                let counts = || format!("{} for {}", counted(ids, "token id"), counted(log_probs, "log-prob"));
                findings.add(Kind::TokenCount, 1, &response.place, counts);
            }
        }
        if are_sides_at_fault(findings) {
            return;
        }
        for (members, author) in self.scored.iter().zip(AUTHORS) {
            hints::find(members, author, findings);
        }
        self.doubts(findings);
    }

    /// Notes where the data does not show that the sides are aligned.
    pub fn doubts(&self, findings: &mut Findings) {
        for members in &self.scored {
            let Some(first) = members.first() else { continue };
            let Some((kind, particulars)) = alignment::doubt(&Group::of_all(members)) else { continue };
            // There are usually too few trials to show their alignment, so for them only a possible shift is noted.
            if !first.is_in_trial || kind == Kind::PossibleShift {
                findings.add(kind, members.len(), &first.response.place, || particulars);
            }
        }
    }
}

/// Whether a fault has been found that explains anything else which is odd about the sides.
pub(super) fn are_sides_at_fault(findings: &Findings) -> bool {
    let kinds = [Kind::ShiftedTeacher, Kind::UnrelatedSides, Kind::ZeroSide, Kind::FilledZeros];
    kinds.into_iter().any(|kind| findings.count(kind) > 0)
}
