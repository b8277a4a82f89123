//! Finds the part of a batch that a fault is in. One bad worker spoils only its own files, tasks or responses.

use std::hash::Hash;

use hashbrown::HashMap;

use super::Response;
use super::evidence::Evidence;
use super::findings::{Findings, Kind};
use super::token::{Steps, Token, WINDOW};
use crate::base::text::excerpt;
use crate::records::Name;

/// A test is given about this many tokens of a part at most, from responses that are evenly spaced.
const MOST_TOKENS: usize = Steps::MOST / 4;
/// Of each size of part, only so many are tested alone, so that the time has a limit. The rest are tested together.
const MOST_PARTS: usize = 32;

/// A scored response and its task.
#[derive(Clone, Copy)]
pub(super) struct Member<'a> {
    pub response: &'a Response,
    pub task: Option<&'a Name>,
}

impl<'a> Member<'a> {
    pub fn evidence(&self) -> &'a Evidence {
        &self.response.evidence
    }
}

/// What a test is given.
pub(super) struct Part<'a> {
    /// Tokens of each response, a [`WINDOW`] or more.
    pub rows: Vec<&'a [Token]>,
    /// The responses that they come from.
    pub evidence: Vec<&'a Evidence>,
    /// Whether it is made of what looked worst, so that a poor likeness alone proves nothing.
    pub is_picked: bool,
    /// Where its one row starts in the response, if that is a stretch of a long one.
    pub start: Option<usize>,
}

impl<'a> Part<'a> {
    pub fn new(members: impl Iterator<Item = &'a Evidence> + Clone, is_picked: bool) -> Self {
        let members = members.filter(|evidence| evidence.sample.len() >= WINDOW);
        let tokens: usize = members.clone().map(|evidence| evidence.sample.len()).sum();
        let mut room = Steps::MOST;
        let fits = |evidence: &&Evidence| room.checked_sub(evidence.sample.len()).map(|left| room = left).is_some();
        let evidence: Vec<_> = members.step_by(tokens.div_ceil(MOST_TOKENS).max(1)).take_while(fits).collect();
        Self { rows: evidence.iter().map(|evidence| &*evidence.sample).collect(), evidence, is_picked, start: None }
    }

    /// The worst stretch of a long response.
    pub fn stretch(evidence: &'a Evidence) -> Option<Self> {
        let stretch = evidence.stretch.as_ref()?;
        let (rows, start) = (vec![&stretch.tokens[..]], Some(stretch.start));
        Some(Self { rows, evidence: vec![evidence], is_picked: true, start })
    }
}

/// Finds a kind of fault in a part, with its particulars.
pub(super) type Test<'t> = &'t dyn Fn(&Part) -> Option<(Kind, String)>;

/// Members' indices by key, in order of first appearance.
pub(super) fn group<'a, K: Hash + Eq + Copy>(
    members: &[Member<'a>],
    key: impl Fn(&Member<'a>) -> Option<K>,
) -> Vec<Vec<usize>> {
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

pub(super) fn files(members: &[Member]) -> Vec<Vec<usize>> {
    group(members, |member| Some(&*member.response.place.file))
}

#[derive(Clone, Copy, PartialEq)]
enum Level {
    File,
    Batch,
    Task,
    Trajectory,
}

/// The parts of a batch that are worth testing, from the largest to the smallest.
pub(super) struct Parts<'a> {
    members: &'a [Member<'a>],
    levels: Vec<(Level, Vec<Vec<usize>>)>,
}

impl<'a> Parts<'a> {
    pub fn new(members: &'a [Member<'a>]) -> Self {
        let mut levels = Vec::new();
        if members.iter().any(|member| member.evidence().odd) {
            let files = files(members);
            let batch = (files.len() > 1).then(|| (0..members.len()).collect());
            let trajectory = |member: &Member<'a>| Some((member.task?, member.response.labels.trajectory.as_ref()?));
            levels = vec![
                (Level::File, files),
                (Level::Batch, batch.into_iter().collect()),
                (Level::Task, group(members, |member| member.task)),
                (Level::Trajectory, group(members, trajectory)),
            ];
        }
        for (level, parts) in &mut levels {
            let odd = |part: &[usize]| part.iter().filter(|&&index| members[index].evidence().odd).count();
            let testable = |part: &[usize]| {
                part.iter().filter(|&&index| members[index].evidence().sample.len() >= WINDOW).count().max(1)
            };
            let least_share = if matches!(level, Level::File | Level::Batch) { 4 } else { 2 };
            parts.retain(|part| odd(part) * least_share >= testable(part));
            // The parts with the most odd responses beyond half go first.
            parts.sort_by_cached_key(|part| testable(part) as isize - 2 * odd(part) as isize);
        }
        Self { members, levels }
    }

    /// Reports the parts in which `test` finds a fault. No response is reported twice, nor any that is `blamed` already.
    pub fn search(&self, test: Test, blamed: Vec<bool>, findings: &mut Findings) {
        let mut search = Search { members: self.members, test, blamed, findings };
        for (level, parts) in &self.levels {
            for part in parts.iter().take(MOST_PARTS) {
                search.part(part.iter().copied(), false, |first| match level {
                    Level::File => "over the whole input".into(),
                    Level::Batch => "over all the inputs".into(),
                    Level::Task => named("task", first.task),
                    Level::Trajectory => named("trajectory", first.response.labels.trajectory.as_ref()),
                });
            }
            if *level == Level::Task {
                search.together(parts.iter().flatten().copied(), "in this task and others");
            }
        }
        search.stretches();
        let odd = (0..self.members.len()).filter(|&index| self.members[index].evidence().odd);
        search.together(odd, "in this response and others");
    }
}

fn named(what: &str, name: Option<&Name>) -> String {
    format!("in {what} {}", name.map_or(String::new(), |name| excerpt(&name.id().to_string())))
}

struct Search<'s, 'a> {
    members: &'a [Member<'a>],
    test: Test<'s>,
    blamed: Vec<bool>,
    findings: &'s mut Findings,
}

impl Search<'_, '_> {
    fn part(&mut self, indices: impl Iterator<Item = usize>, is_picked: bool, scope: impl FnOnce(&Member) -> String) {
        let open: Vec<usize> = indices.filter(|&index| !self.blamed[index]).collect();
        let part = Part::new(open.iter().map(|&index| self.members[index].evidence()), is_picked);
        if let Some((kind, particulars)) = (self.test)(&part) {
            let first = &self.members[open[0]];
            self.findings.add(kind, open.len(), &first.response.place, || format!("{}, {particulars}", scope(first)));
            open.iter().for_each(|&index| self.blamed[index] = true);
        }
    }

    /// Tests as one the parts that are each too small to tell. Any large batch has a few that look bad by chance.
    fn together(&mut self, indices: impl Iterator<Item = usize> + Clone, scope: &str) {
        if indices.clone().filter(|&index| !self.blamed[index]).count() * 8 >= self.members.len() {
            self.part(indices, true, |_| scope.into());
        }
    }

    fn stretches(&mut self) {
        let length = |member: &Member| member.evidence().stretch.as_ref().map(|stretch| stretch.tokens.len());
        let mut long: Vec<_> = self.members.iter().enumerate().filter(|(_, member)| length(member).is_some()).collect();
        long.retain(|(index, _)| !self.blamed[*index]);
        long.sort_by_key(|(_, member)| std::cmp::Reverse(length(member)));
        for &(index, member) in long.iter().take(MOST_PARTS) {
            if let Some((kind, particulars)) = Part::stretch(member.evidence()).and_then(|part| (self.test)(&part)) {
                self.findings.add(kind, 1, &member.response.place, || particulars);
                self.blamed[index] = true;
            }
        }
    }
}
