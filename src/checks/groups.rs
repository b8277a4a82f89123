//! Finds the group of responses that a fault is in. One bad worker spoils only its own files, tasks or responses.

use std::cmp::Reverse;
use std::hash::Hash;

use hashbrown::{HashMap, HashSet};

use super::Response;
use super::changes::Changes;
use super::evidence::Evidence;
use super::findings::{Findings, Kind};
use super::token::{Token, WINDOW, share};
use crate::base::text::excerpt;
use crate::records::Name;

/// A test is given about this many tokens of a group at most, from responses that are evenly spaced.
const MOST_TOKENS: usize = Changes::CAPACITY / 4;
/// Of the groups of one scope, only this many are tested alone, so that the time has a limit.
const MOST_GROUPS: usize = 32;
/// A file is tested if this share of its responses look odd.
const LEAST_ODD_IN_FILE: f32 = 0.25;
/// A task or a trajectory is tested if this share of its responses look odd. The bar is higher than a file's, because
/// these groups are many and small.
const LEAST_ODD_IN_SMALL_GROUP: f32 = 0.5;
/// Odd responses are tested together if they are this share of the batch. Any large batch has a few by chance.
const LEAST_ODD_TOGETHER: f32 = 0.125;

/// A scored response and its task.
#[derive(Clone, Copy)]
pub(super) struct Member<'a> {
    pub response: &'a Response,
    pub task: Option<&'a Name>,
    pub is_in_trial: bool,
}

impl<'a> Member<'a> {
    pub fn evidence(&self) -> &'a Evidence {
        &self.response.evidence
    }

    pub fn tokens(&self) -> u32 {
        self.response.tokens
    }

    /// The ids of its task and its trajectory.
    pub fn trajectory(&self) -> Option<(&'a Name, &'a Name)> {
        Some((self.task?, self.response.labels.trajectory.as_ref()?))
    }
}

/// The number of tasks. A response with no task stands for one.
pub(super) fn count_tasks<'a>(members: impl Iterator<Item = Member<'a>>) -> usize {
    members.enumerate().map(|(index, member)| member.task.ok_or(index)).collect::<HashSet<_>>().len()
}

/// The tokens of some responses, as a test is given them.
pub(super) struct Group<'a> {
    /// Tokens of each response, a [`WINDOW`] or more.
    pub rows: Vec<&'a [Token]>,
    /// The responses that they come from.
    pub evidence: Vec<&'a Evidence>,
    /// Whether these rows were picked because they looked odd. If so, a low correlation between the sides proves
    /// nothing, since that may be why they were picked.
    pub is_picked: bool,
    /// Where its one row starts in the response, if that row is a stretch of a long one.
    pub start: Option<usize>,
}

impl<'a> Group<'a> {
    pub fn of_all(members: &[Member<'a>]) -> Self {
        Self::new(members.iter().map(Member::evidence), false)
    }

    fn new(members: impl Iterator<Item = &'a Evidence> + Clone, is_picked: bool) -> Self {
        let members = members.filter(|evidence| evidence.sample.len() >= WINDOW);
        let tokens: usize = members.clone().map(|evidence| evidence.sample.len()).sum();
        let mut room = Changes::CAPACITY;
        let fits = |evidence: &&Evidence| room.checked_sub(evidence.sample.len()).map(|left| room = left).is_some();
        let evidence: Vec<_> = members.step_by(tokens.div_ceil(MOST_TOKENS).max(1)).take_while(fits).collect();
        Self { rows: evidence.iter().map(|evidence| &*evidence.sample).collect(), evidence, is_picked, start: None }
    }

    /// The worst stretch of a long response.
    fn of_stretch(evidence: &'a Evidence) -> Option<Self> {
        let stretch = evidence.stretch.as_ref()?;
        Some(Self {
            rows: vec![&stretch.tokens],
            evidence: vec![evidence],
            is_picked: true,
            start: Some(stretch.start),
        })
    }

    pub fn tokens(&self) -> impl Iterator<Item = Token> {
        self.rows.iter().copied().flatten().copied()
    }

    /// The share of the tokens for which `holds` is true.
    pub fn share(&self, holds: impl Fn(&Token) -> bool) -> f32 {
        share(self.tokens().filter(holds).count(), self.tokens().count())
    }
}

/// Finds a kind of fault in a group, with its particulars.
pub(super) type Test<'t> = &'t dyn Fn(&Group) -> Option<(Kind, String)>;

/// The indices of the members that share each key, in order of first appearance.
fn indices_by<'a, K: Hash + Eq + Copy>(
    members: &[Member<'a>],
    key: impl Fn(&Member<'a>) -> Option<K>,
) -> Vec<Vec<usize>> {
    let (mut numbers, mut groups, mut last) = (HashMap::new(), Vec::<Vec<usize>>::new(), None);
    for (index, key) in members.iter().enumerate().filter_map(|(index, member)| Some((index, key(member)?))) {
        // Neighbours mostly share their key, and comparing is quicker than hashing.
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

pub(super) fn by_file(members: &[Member]) -> Vec<Vec<usize>> {
    indices_by(members, |member| Some(&*member.response.place.file))
}

/// What the responses of a group have in common.
#[derive(Clone, Copy, PartialEq)]
enum Scope {
    File,
    AllFiles,
    Task,
    Trajectory,
}

impl Scope {
    /// Names the group that begins with `first`, for a message.
    fn describe(self, first: &Member) -> String {
        let id = |name: Option<&Name>| name.map_or(String::new(), |name| excerpt(&name.id().to_string()));
        match self {
            Self::File => "over the whole input".into(),
            Self::AllFiles => "over all the inputs".into(),
            Self::Task => format!("in task {}", id(first.task)),
            Self::Trajectory => format!("in trajectory {}", id(first.response.labels.trajectory.as_ref())),
        }
    }
}

/// Keeps the groups in which at least `least_share` of the testable responses look odd. The groups in which odd
/// responses outnumber the others by the most come first.
fn odd_groups(members: &[Member], groups: Vec<Vec<usize>>, least_share: f32) -> Vec<Vec<usize>> {
    let mut ranked = Vec::new();
    for group in groups {
        let evidence = || group.iter().map(|&index| members[index].evidence());
        let odd = evidence().filter(|evidence| evidence.is_odd).count();
        let testable = evidence().filter(|evidence| evidence.sample.len() >= WINDOW).count();
        if share(odd, testable) >= least_share {
            ranked.push((testable as isize - 2 * odd as isize, group));
        }
    }
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, group)| group).collect()
}

/// The groups of a batch that are worth testing, from the widest scope to the narrowest.
pub(super) struct Suspects<'a> {
    members: &'a [Member<'a>],
    scopes: Vec<(Scope, Vec<Vec<usize>>)>,
}

impl<'a> Suspects<'a> {
    pub fn new(members: &'a [Member<'a>]) -> Self {
        if !members.iter().any(|member| member.evidence().is_odd) {
            return Self { members, scopes: Vec::new() };
        }
        let files = by_file(members);
        let all_files = if files.len() > 1 { vec![(0..members.len()).collect()] } else { Vec::new() };
        let scopes = vec![
            (Scope::File, odd_groups(members, files, LEAST_ODD_IN_FILE)),
            (Scope::AllFiles, odd_groups(members, all_files, LEAST_ODD_IN_FILE)),
            (Scope::Task, odd_groups(members, indices_by(members, |member| member.task), LEAST_ODD_IN_SMALL_GROUP)),
            (Scope::Trajectory, odd_groups(members, indices_by(members, Member::trajectory), LEAST_ODD_IN_SMALL_GROUP)),
        ];
        Self { members, scopes }
    }

    /// Reports the groups in which `test` finds a fault. No response is reported twice, nor any that is `blamed` already.
    pub fn search(&self, test: Test, blamed: Vec<bool>, findings: &mut Findings) {
        let mut search = Search { members: self.members, test, blamed, findings };
        for (scope, groups) in &self.scopes {
            for group in groups.iter().take(MOST_GROUPS) {
                search.test_group(group.iter().copied(), false, |first| scope.describe(first));
            }
            if *scope == Scope::Task {
                search.test_together(groups.iter().flatten().copied(), "in this task and others");
            }
        }
        search.test_stretches();
        let odd = (0..self.members.len()).filter(|&index| self.members[index].evidence().is_odd);
        search.test_together(odd, "in this response and others");
    }
}

/// The state of running one test over a batch's groups. `blamed` marks the responses that are already reported.
struct Search<'s, 'a> {
    members: &'a [Member<'a>],
    test: Test<'s>,
    blamed: Vec<bool>,
    findings: &'s mut Findings,
}

impl Search<'_, '_> {
    fn test_group(
        &mut self,
        indices: impl Iterator<Item = usize>,
        is_picked: bool,
        scope: impl FnOnce(&Member) -> String,
    ) {
        let unblamed: Vec<usize> = indices.filter(|&index| !self.blamed[index]).collect();
        let group = Group::new(unblamed.iter().map(|&index| self.members[index].evidence()), is_picked);
        if let Some((kind, particulars)) = (self.test)(&group) {
            let first = &self.members[unblamed[0]];
            let particulars = || format!("{}, {particulars}", scope(first));
            self.findings.add(kind, unblamed.len(), &first.response.place, particulars);
            unblamed.iter().for_each(|&index| self.blamed[index] = true);
        }
    }

    /// Tests these responses as one group, to find a fault that is spread over groups too small to show it alone.
    fn test_together(&mut self, indices: impl Iterator<Item = usize> + Clone, scope: &str) {
        let unblamed = indices.clone().filter(|&index| !self.blamed[index]).count();
        if share(unblamed, self.members.len()) >= LEAST_ODD_TOGETHER {
            self.test_group(indices, true, |_| scope.into());
        }
    }

    /// Tests the longest of the bad stretches, each alone.
    fn test_stretches(&mut self) {
        let unblamed = self.members.iter().enumerate().filter(|(index, _)| !self.blamed[*index]);
        let mut stretches: Vec<(usize, Group)> =
            unblamed.filter_map(|(index, member)| Some((index, Group::of_stretch(member.evidence())?))).collect();
        stretches.sort_by_key(|(_, stretch)| Reverse(stretch.rows[0].len()));
        for (index, stretch) in stretches.into_iter().take(MOST_GROUPS) {
            if let Some((kind, particulars)) = (self.test)(&stretch) {
                self.findings.add(kind, 1, &self.members[index].response.place, || particulars);
                self.blamed[index] = true;
            }
        }
    }
}
