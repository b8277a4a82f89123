//! Data that scores without error and is wrong all the same.

use super::findings::{Findings, Kind};
use super::parts::{Member, Part, Parts};
use super::{Response, TrialRecord};
use super::{alignment, hints, structure, trials, zeros};
use crate::base::text::counted;
use crate::records::TokenIds;
use crate::{Side, Status};

/// The scored responses. Rollouts, bridges and continuations are scored by different code, so each is judged apart.
pub(super) struct Batch<'a> {
    rollouts: &'a [Response],
    trials: &'a [TrialRecord],
    /// Each of the three, with the side that wrote its tokens.
    sets: [(Vec<Member<'a>>, Side); 3],
}

impl<'a> Batch<'a> {
    pub fn new(rollouts: &'a [Response], trials: &'a [TrialRecord]) -> Self {
        let played = |part: fn(&TrialRecord) -> &Vec<Response>| -> Vec<Member> {
            let members = |trial: &'a TrialRecord| {
                part(trial).iter().map(|response| Member { response, task: Some(&trial.task) })
            };
            trials.iter().flat_map(members).collect()
        };
        let recorded = rollouts.iter().map(|response| Member { response, task: response.labels.task.as_ref() });
        let mut sets = [
            (recorded.collect(), Side::Student),
            (played(|trial| &trial.bridge), Side::Teacher),
            (played(|trial| &trial.continuation), Side::Student),
        ];
        sets.iter_mut().for_each(|(members, _)| members.retain(|member| member.response.status == Status::Ok));
        Self { rollouts, trials, sets }
    }

    /// Every response, scored or not.
    pub fn responses(&self) -> impl Iterator<Item = &'a Response> {
        self.rollouts.iter().chain(self.trials.iter().flat_map(trials::played))
    }

    /// Finds what stops a decision. Each test is run whatever the others find, since one kind can be allowed alone.
    pub fn faults(&self, findings: &mut Findings) {
        for response in self.responses().filter(|response| response.token_ids == TokenIds::Differ) {
            findings.add(Kind::TokenIdsDiffer, 1, &response.place, || "the token ids differ".into());
        }
        let everyone = self.sets.each_ref().map(|(members, _)| &members[..]);
        for (members, author) in &self.sets {
            let all_zeros = zeros::whole_responses(members, &everyone, findings);
            zeros::padding(members, findings);
            let parts = Parts::new(members);
            let whole = Part::new(members.iter().map(Member::evidence), false);
            parts.search(&|part| zeros::filled(part, &whole, *author), all_zeros.clone(), findings);
            parts.search(&|part| alignment::fault(part, *author), all_zeros, findings);
        }
        trials::repeats(self.trials, findings);
        // Trials that are read alone are compared with their own continuations.
        let [rollouts, _, continuations] = everyone;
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
        let explanations = [Kind::ShiftedTeacher, Kind::UnrelatedSides, Kind::ZeroSide, Kind::FilledZeros];
        if explanations.iter().any(|&kind| findings.count(kind) > 0) {
            return;
        }
        for (index, (members, author)) in self.sets.iter().enumerate().filter(|(_, set)| !set.0.is_empty()) {
            hints::find(members, *author, findings);
            let doubt = alignment::doubt(&Part::new(members.iter().map(Member::evidence), false));
            // Trials are few, so it is no news that they cannot tell.
            if let Some((kind, particulars)) = doubt.filter(|(kind, _)| index == 0 || *kind == Kind::PossibleShift) {
                findings.add(kind, members.len(), &members[0].response.place, || particulars);
            }
        }
    }
}
