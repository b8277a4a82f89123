//! Ranks each task's states by disagreement: trajectories first, then states.

use std::cmp::Ordering;

use hashbrown::HashMap;

use crate::method::mean::{MAX_SCORE, mean};
use crate::method::turns::{Tasks, sort_turns};
use crate::{Error, Id, Result, TurnId, base::threads};

/// One visit to a state.
#[derive(Clone, Copy, Debug)]
pub struct Occurrence<'a> {
    /// The task, trajectory and turn.
    pub id: TurnId<'a>,
    /// The state that the turn started in. Empty text means unknown, and is never selected.
    pub state: Id<'a>,
    /// The response's disagreement, or NaN if it has no score.
    pub disagreement: f64,
    /// The collector's word that the turn's actions were legal.
    pub valid_actions: bool,
    /// The collector's word that the history before the turn can be replayed.
    pub replayable_prefix: bool,
    /// Turns that the trajectory has from here on, this one included. `None` counts the
    /// consecutive turns that are among the occurrences.
    pub remaining_turns: Option<u64>,
}

/// Why an occurrence takes no part in selection. The first that applies is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ineligible {
    /// `valid_actions` is false.
    InvalidActions,
    /// `replayable_prefix` is false.
    UnreplayablePrefix,
    /// The state is empty text.
    EmptyState,
    /// The response has no score.
    Unscored,
    /// Fewer than K + H turns remain.
    TooFewTurns,
}

/// Options of [`select_frontier`]. The defaults are the paper's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SelectOptions {
    /// B: the most states chosen for a task. Default 4.
    pub budget: usize,
    /// K: the most turns of a bridge. Default 1.
    pub bridge_horizon: usize,
    /// H: the turns of a continuation. Default 3.
    pub continuation_horizon: usize,
    /// The lowest state score that may be chosen, inclusive. Default none.
    pub min_score: Option<f64>,
}

impl Default for SelectOptions {
    fn default() -> Self {
        Self { budget: 4, bridge_horizon: 1, continuation_horizon: 3, min_score: None }
    }
}

/// A chosen state, and the visit from which to try a bridge.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Candidate<'a> {
    /// The task.
    pub task: Id<'a>,
    /// The place within the task, from 1.
    pub rank: usize,
    /// The state.
    pub state: Id<'a>,
    /// The mean over trajectories of the mean disagreement within each.
    pub score: f64,
    /// Eligible visits to the state.
    pub visits: usize,
    /// Trajectories that made those visits.
    pub trajectories: usize,
    /// The index of the representative: the eligible visit of highest disagreement.
    pub row: usize,
    /// The representative's trajectory.
    pub trajectory: Id<'a>,
    /// The representative's turn.
    pub turn: i64,
}

/// Chooses each task's states of highest disagreement. Tasks come out in order of first appearance,
/// and ties go to the earliest eligible (trajectory, turn).
///
/// ```
/// use frontier_opd::{Occurrence, SelectOptions, TurnId, select_frontier};
///
/// let visit = |trajectory: i32, turn, disagreement| Occurrence {
///     id: TurnId::new("boil", trajectory, turn),
///     state: "hallway".into(),
///     disagreement,
///     valid_actions: true,
///     replayable_prefix: true,
///     remaining_turns: Some(10),
/// };
/// // A trajectory that loops through a state still has one vote.
/// let visits = [visit(0, 0, 10.0), visit(0, 1, 10.0), visit(0, 2, 10.0), visit(1, 0, 0.0)];
/// let frontier = select_frontier(&visits, &SelectOptions::default())?;
/// assert_eq!((frontier[0].score, frontier[0].row), (5.0, 0));
/// # Ok::<(), frontier_opd::Error>(())
/// ```
pub fn select_frontier<'a>(occurrences: &[Occurrence<'a>], options: &SelectOptions) -> Result<Vec<Candidate<'a>>> {
    const TASKS_A_JOB: usize = 64;
    const ROWS_A_THREAD: usize = 16_384;
    if options.min_score.is_some_and(f64::is_nan) {
        return Err(Error::Argument("min_score must be a number, not NaN".into()));
    }
    let mut tasks = Tasks::group(occurrences.iter().map(|visit| visit.id.task));
    let mut chosen: Vec<_> = tasks.rows.chunks(TASKS_A_JOB).map(|_| Ok(Vec::new())).collect();
    let jobs = tasks.rows.chunks_mut(TASKS_A_JOB).zip(&mut chosen);
    threads::share(threads::count(None, occurrences.len() / ROWS_A_THREAD), jobs, |jobs| {
        let mut ranker = Ranker::default();
        for (tasks, chosen) in jobs {
            let mut found = Vec::new();
            let done = tasks.iter_mut().try_for_each(|rows| ranker.rank(occurrences, rows, options, &mut found));
            *chosen = done.map(|()| found);
        }
    });
    Ok(chosen.into_iter().collect::<Result<Vec<_>>>()?.concat())
}

/// For each occurrence, why [`select_frontier`] leaves it out, or `None` if it is eligible.
pub fn ineligibility(occurrences: &[Occurrence], options: &SelectOptions) -> Result<Vec<Option<Ineligible>>> {
    let mut reasons = vec![None; occurrences.len()];
    for rows in &mut Tasks::group(occurrences.iter().map(|visit| visit.id.task)).rows {
        judge_backwards(occurrences, rows, options, |place| reasons[place.row] = place.reason)?;
    }
    Ok(reasons)
}

struct Judged {
    row: usize,
    reason: Option<Ineligible>,
}

/// Sorts a task's rows, then judges them from last to first, the order in which remaining turns add up.
fn judge_backwards(
    occurrences: &[Occurrence],
    rows: &mut [usize],
    options: &SelectOptions,
    mut judged: impl FnMut(Judged),
) -> Result<()> {
    sort_turns(rows, |row| &occurrences[row].id)?;
    let needed = options.bridge_horizon.saturating_add(options.continuation_horizon) as u64;
    let mut next: Option<&TurnId> = None;
    let mut recorded = 0;
    for &row in rows.iter().rev() {
        let visit = &occurrences[row];
        if visit.disagreement.abs() > MAX_SCORE {
            return Err(Error::Score { row, cause: format!("disagreement {:e} is not a score", visit.disagreement) });
        }
        recorded = if next.is_some_and(|next| visit.id.precedes(next)) { recorded + 1 } else { 1 };
        next = Some(&visit.id);
        let reason = match visit {
            _ if !visit.valid_actions => Some(Ineligible::InvalidActions),
            _ if !visit.replayable_prefix => Some(Ineligible::UnreplayablePrefix),
            _ if visit.state.as_str() == Some("") => Some(Ineligible::EmptyState),
            _ if visit.disagreement.is_nan() => Some(Ineligible::Unscored),
            _ if visit.remaining_turns.unwrap_or(recorded) < needed => Some(Ineligible::TooFewTurns),
            _ => None,
        };
        judged(Judged { row, reason });
    }
    Ok(())
}

const END: usize = usize::MAX;

/// An eligible visit, linked to the next visit to its state.
struct Link {
    row: usize,
    next: usize,
}

struct Ranked {
    score: f64,
    /// The state's earliest visit. Links are made backwards, so a higher one is earlier.
    earliest: usize,
    visits: usize,
    trajectories: usize,
    representative: usize,
}

/// Buffers that one thread reuses from task to task.
#[derive(Default)]
struct Ranker<'a> {
    earliest: HashMap<Id<'a>, usize>,
    links: Vec<Link>,
    states: Vec<Ranked>,
    within: Vec<f64>,
    across: Vec<f64>,
}

impl<'a> Ranker<'a> {
    fn rank(
        &mut self,
        occurrences: &[Occurrence<'a>],
        rows: &mut [usize],
        options: &SelectOptions,
        chosen: &mut Vec<Candidate<'a>>,
    ) -> Result<()> {
        self.earliest.clear();
        // Or one huge task would make clearing slow for every small one after it.
        self.earliest.shrink_to(4 * rows.len().max(256));
        self.links.clear();
        judge_backwards(occurrences, rows, options, |Judged { row, reason }| {
            if reason.is_none() {
                let next = self.earliest.insert(occurrences[row].state, self.links.len()).unwrap_or(END);
                self.links.push(Link { row, next });
            }
        })?;

        self.states.clear();
        for &earliest in self.earliest.values() {
            let (mut at, mut visits, mut representative) = (earliest, 0, self.links[earliest].row);
            self.across.clear();
            while at != END {
                let Link { row, next } = self.links[at];
                let visit = &occurrences[row];
                if visit.disagreement > occurrences[representative].disagreement {
                    representative = row;
                }
                self.within.push(visit.disagreement);
                if next == END || occurrences[self.links[next].row].id.trajectory != visit.id.trajectory {
                    self.across.push(mean(&mut self.within));
                    self.within.clear();
                }
                (at, visits) = (next, visits + 1);
            }
            let score = mean(&mut self.across);
            if options.min_score.is_none_or(|min| score >= min) {
                self.states.push(Ranked { score, earliest, visits, trajectories: self.across.len(), representative });
            }
        }

        let best_first = |a: &Ranked, b: &Ranked| {
            b.score.partial_cmp(&a.score).unwrap_or(Ordering::Equal).then(b.earliest.cmp(&a.earliest))
        };
        if options.budget < self.states.len() {
            self.states.select_nth_unstable_by(options.budget, best_first);
            self.states.truncate(options.budget);
        }
        self.states.sort_unstable_by(best_first);
        chosen.extend(self.states.iter().zip(1..).map(|(ranked, rank)| {
            let &Ranked { score, visits, trajectories, representative: row, .. } = ranked;
            let Occurrence { id: TurnId { task, trajectory, turn }, state, .. } = occurrences[row];
            Candidate { task, rank, state, score, visits, trajectories, row, trajectory, turn }
        }));
        Ok(())
    }
}
