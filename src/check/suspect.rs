//! Data that scores without error and is wrong all the same: a shifted teacher, zeros, and different tokens.

use std::hash::Hash;

use hashbrown::HashMap;

use super::findings::{Findings, Kind};
use super::signs::Evidence;
use super::{Response, TrialRecord};
use crate::base::text::{counted, excerpt};
use crate::records::{Name, TokenIds};
use crate::{Side, Status};

/// A scored response and its task.
type Member<'a> = (&'a Response, Option<&'a Name>);

/// Rollouts, bridges and continuations are scored by different code, so each is judged apart.
pub(crate) fn find(rollouts: &[Response], trials: &[TrialRecord], findings: &mut Findings) {
    let played = |part: fn(&TrialRecord) -> &Vec<Response>| -> Vec<Member> {
        trials.iter().flat_map(|trial| part(trial).iter().map(|response| (response, Some(&trial.task)))).collect()
    };
    let recorded = rollouts.iter().map(|response| (response, response.labels.task.as_ref())).collect();
    for mut members in [recorded, played(|trial| &trial.bridge), played(|trial| &trial.continuation)] {
        for (response, _) in members.iter().filter(|(response, _)| response.token_ids == TokenIds::Differ) {
            findings.add(Kind::TokenIdsDiffer, 1, &response.place, || "the token ids differ".into());
        }
        members.retain(|(response, _)| response.status == Status::Ok);
        shifts(&members, findings);
        zeros(&members, findings);
    }
}

/// Members' indices by key, in order of first appearance.
fn group<'a, K: Hash + Eq + Copy>(members: &[Member<'a>], key: impl Fn(&Member<'a>) -> Option<K>) -> Vec<Vec<usize>> {
    let (mut numbers, mut groups, mut last) = (HashMap::new(), Vec::<Vec<usize>>::new(), None);
    for (index, key) in members.iter().enumerate().filter_map(|(index, member)| Some((index, key(member)?))) {
        let number = match last {
            Some((previous, number)) if previous == key => number,
            _ => *numbers.entry(key).or_insert(groups.len()),
        };
        groups.resize_with(groups.len().max(number + 1), Vec::new);
        groups[number].push(index);
        last = Some((key, number));
    }
    groups
}

/// Looks at the whole, then each file, task, trajectory and response, since one bad worker shifts only its part.
fn shifts(members: &[Member], findings: &mut Findings) {
    let mut blamed = vec![false; members.len()];
    let mut judge = |indices: &[usize], scope: &dyn Fn(&Member) -> String, doubts: bool| {
        let open = || indices.iter().filter(|&&index| !blamed[index]);
        let mut evidence = Evidence::default();
        open().for_each(|&index| evidence.add(members[index].0.signs.shift));
        let Some(shift) = evidence.verdict().filter(|shift| shift.evident || doubts) else { return };
        let first = &members[*open().next().expect("evidence comes from a member")];
        let kind = if shift.evident { Kind::ShiftedTeacher } else { Kind::PossibleShift };
        findings.add(kind, open().count(), &first.0.place, || {
            let (way, index) = if shift.late { ("late", "i + 1") } else { ("early", "i - 1") };
            let closer = (100.0 * (1.0 - shift.ratio)).round();
            let scope = scope(first);
            format!("the teacher is one token {way}{scope}; teacher[{index}] follows student[i] {closer}% more closely than teacher[i] does")
        });
        indices.iter().for_each(|&index| blamed[index] = true);
    };
    let named = |what: &str, name: Option<&Name>| {
        name.map_or(String::new(), |name| {
            format!(", here and in the rest of {what} {}", excerpt(&name.id().to_string()))
        })
    };
    let all: Vec<usize> = (0..members.len()).collect();
    let files = group(members, |(response, _)| Some(&*response.place.file));
    files.iter().for_each(|file| judge(file, &|_| ", here and in the rest of the file".into(), false));
    judge(&all, &|_| ", here and in the rest of the batch".into(), false);
    group(members, |member| member.1).iter().for_each(|task| judge(task, &|first| named("task", first.1), false));
    for trajectory in group(members, |(response, task)| Some(((*task)?, response.labels.trajectory.as_ref()?))) {
        judge(&trajectory, &|first| named("trajectory", first.0.labels.trajectory.as_ref()), false);
    }
    all.chunks(1).for_each(|response| judge(response, &|_| String::new(), false));
    judge(&all, &|_| ", here and in the rest of the batch".into(), true);
}

/// A model can be sure enough of a few tokens to give exactly 0. It is not sure of many, nor of a whole file,
/// and seldom of several that surprise the other model.
fn zeros(members: &[Member], findings: &mut Findings) {
    for file in group(members, |(response, _)| Some(&*response.place.file)) {
        let responses = || file.iter().map(|&index| members[index].0);
        let tokens: u64 = responses().map(|response| u64::from(response.tokens)).sum();
        let throughout = [0, 1].map(|side| tokens >= 4 && responses().all(|response| response.signs.zeros[side]));
        for response in responses().filter(|response| response.signs.zeros.contains(&true)) {
            let evident = throughout.contains(&true)
                || response.tokens >= 32
                || (response.tokens >= 8 && response.agreement <= -0.1);
            findings.add(if evident { Kind::ZeroSide } else { Kind::ShortZeros }, 1, &response.place, || {
                let side = match response.signs.zeros {
                    [true, true] => "both sides are".into(),
                    [student, _] => format!("the {} is", if student { Side::Student } else { Side::Teacher }),
                };
                format!("{side} 0 on {}", counted(response.tokens, "active token"))
            });
        }
    }
}
