//! Responses in which a side is exactly 0 on every token.
//!
//! That is how a missing reply is often filled in. It is also what a sure model gives: in bf16, the log-prob of any
//! token above about 95% can round to 0. So zeros are a fault only where the other side contradicts them. Zeros on
//! both sides, as in a solved task, get a warning at most.

use hashbrown::HashSet;

use super::findings::{Findings, Kind};
use super::groups::{Member, by_file, count_tasks};
use super::token::{BRIEF_TOKENS, JUST_BELOW_ZERO, SIDES, SURE, WINDOW, context, other, share};
use crate::Side;
use crate::base::text::counted;

/// A side's zeros are rare if they fall on at most this share of the tokens.
const RARE: f32 = 0.05;
/// To conclude that a side is seldom 0 where the other side is not [`SURE`], at least this many such tokens are needed.
const FEWEST_DOUBTED: usize = 20;
/// About this many responses of each file are enough to show a side's habit.
const MOST_RESPONSES: usize = 4096;
/// A contradiction is a token on which a side is exactly 0 and which the other side finds hard. A side of zeros with
/// this many different contradictions is taken to be missing, since luck does not explain so many.
const FEWEST_CONTRADICTIONS: usize = 6;
/// The model that wrote the tokens may have learned an answer by heart, which gives real contradictions. So this many
/// are needed before that side is taken to be missing from a whole file.
const FEWEST_CONTRADICTIONS_OF_AUTHOR: usize = 20;

/// How a side is recorded where nothing suggests that it is missing. Each field counts tokens.
#[derive(Default)]
struct Habit {
    tokens: usize,
    zeros: usize,
    just_below_zero: usize,
    doubted_by_other: usize,
    doubted_zeros: usize,
}

impl Habit {
    /// Measures `side` over every response that was read, except those in which it may be missing: files and responses
    /// in which it is 0 throughout. A brief response of zeros does count, since a sure one-word answer looks like that.
    fn of(side: Side, everyone: &[&[Member]]) -> Self {
        let mut habit = Self::default();
        for members in everyone {
            for file in by_file(members) {
                let in_file = file.iter().map(|&index| members[index]);
                if in_file.clone().all(|member| member.evidence().is_zero(side)) {
                    continue;
                }
                let is_usable = |member: &Member| !member.evidence().is_zero(side) || member.tokens() <= BRIEF_TOKENS;
                for member in in_file.filter(is_usable).step_by(file.len().div_ceil(MOST_RESPONSES)) {
                    habit.add(member, side);
                }
            }
        }
        habit
    }

    fn add(&mut self, member: Member, side: Side) {
        for token in &member.evidence().sample {
            let (is_zero, is_doubted) = (token.of(side) == 0, token.of(other(side)) > SURE);
            self.tokens += 1;
            self.zeros += usize::from(is_zero);
            self.just_below_zero += usize::from(JUST_BELOW_ZERO.contains(&token.of(side)));
            self.doubted_by_other += usize::from(is_doubted);
            self.doubted_zeros += usize::from(is_doubted && is_zero);
        }
    }

    fn is_often_zero(&self) -> bool {
        share(self.zeros, self.tokens) > RARE
    }

    fn is_often_zero_against_doubt(&self) -> bool {
        share(self.doubted_zeros, self.doubted_by_other) > RARE
    }

    fn is_seldom_zero_against_doubt(&self) -> bool {
        self.doubted_by_other >= FEWEST_DOUBTED && !self.is_often_zero_against_doubt()
    }

    /// Whether the side is recorded so finely that a sure token is more often just below 0 than exactly 0.
    fn is_fine(&self) -> bool {
        self.just_below_zero > self.zeros
    }
}

/// On how many different tokens `side` is 0 although the other finds them hard.
fn contradictions(members: &[Member], side: Side) -> usize {
    let (mut contexts, mut short_rows) = (HashSet::new(), HashSet::new());
    for member in members.iter().step_by(members.len().div_ceil(MOST_RESPONSES)) {
        let tokens = member.evidence().worst_tokens();
        for at in (0..tokens.len()).filter(|&at| tokens[at].is_contradicted_zero(side)) {
            if tokens.len() >= WINDOW {
                contexts.insert(context(tokens, at, other(side)));
            } else {
                // This row is too short to have a shape, so repeats are recognised by their values instead. But it may
                // be what is left after a run was split off an end, such as the one free argument of a memorised tool
                // call. All such rows count once for each position, whatever their values.
                let is_open_slot = member.evidence().end_run.is_some();
                short_rows.insert((at, (!is_open_slot).then_some(tokens)));
            }
        }
    }
    contexts.len() + short_rows.len()
}

/// Whether `side` is missing from one response, given that it is all zeros there.
fn is_missing_from_response(member: Member, side: Side, habit: &Habit) -> bool {
    habit.is_seldom_zero_against_doubt() && contradictions(&[member], side) >= FEWEST_CONTRADICTIONS
}

/// Whether `side` is missing from a file of responses that `author` wrote, given that it is all zeros there.
fn is_missing_from_file(file: &[Member], side: Side, habit: &Habit, author: Side) -> bool {
    if habit.is_often_zero_against_doubt() {
        return false;
    }
    // A finely recorded side is hardly ever exactly 0, so any doubt in two tasks is enough.
    let has_doubt = |member: &Member| member.evidence().sample.iter().any(|token| token.of(other(side)) > SURE);
    if habit.is_fine()
        && habit.is_seldom_zero_against_doubt()
        && count_tasks(file.iter().copied().filter(has_doubt)) > 1
    {
        return true;
    }
    contradictions(file, side) >= if side == author { FEWEST_CONTRADICTIONS_OF_AUTHOR } else { FEWEST_CONTRADICTIONS }
}

/// Reports each of `members` that has a side of zeros, as a fault, a warning or a note. Returns which are faults.
///
/// `author` wrote them. `everyone` is every response that was read, which shows whether the models are ever that sure.
pub(super) fn find(members: &[Member], author: Side, everyone: &[&[Member]], findings: &mut Findings) -> Vec<bool> {
    let mut blamed = vec![false; members.len()];
    let has_zero_side = |member: &Member| SIDES.iter().any(|&side| member.evidence().is_zero(side));
    if !members.iter().any(has_zero_side) {
        return blamed;
    }
    let habits = SIDES.map(|side| (side, Habit::of(side, everyone)));
    let are_zeros_usual = habits.iter().any(|(_, habit)| habit.is_often_zero());
    for indices in by_file(members) {
        let file: Vec<Member> = indices.iter().map(|&index| members[index]).collect();
        let zero_throughout: Vec<_> =
            habits.iter().filter(|(side, _)| file.iter().all(|member| member.evidence().is_zero(*side))).collect();
        let is_file_missing =
            zero_throughout.iter().any(|(side, habit)| is_missing_from_file(&file, *side, habit, author));
        // A few trials can rightly be all zeros when the rollouts often are. Rollouts always get the warning.
        let is_file_odd = zero_throughout.iter().any(|(_, habit)| !file[0].is_in_trial || !habit.is_often_zero());
        for (index, member) in indices.into_iter().zip(file).filter(|(_, member)| has_zero_side(member)) {
            let mut zero_sides = habits.iter().filter(|(side, _)| member.evidence().is_zero(*side));
            let is_blank = zero_sides.clone().count() == SIDES.len() && member.tokens() as usize >= WINDOW;
            blamed[index] =
                is_file_missing || zero_sides.any(|(side, habit)| is_missing_from_response(member, *side, habit));
            let kind = if blamed[index] {
                Kind::ZeroSide
            } else if is_file_odd || (is_blank && !are_zeros_usual) {
                Kind::AllZeros
            } else {
                Kind::ShortZeros
            };
            findings.add(kind, 1, &member.response.place, || describe(member));
        }
    }
    blamed
}

fn describe(member: Member) -> String {
    let sides = match SIDES.map(|side| member.evidence().is_zero(side)) {
        [true, true] => "both sides are",
        [true, false] => "the student is",
        _ => "the teacher is",
    };
    format!("{sides} 0 on {}", counted(member.tokens(), "active token"))
}
