//! A batch's decisions, task by task, and how near each came to going the other way.

use hashbrown::HashMap;

use super::ReportOptions;
use crate::dataset::decide::occurrences;
use crate::dataset::folder::{RankBy, Recorded};
use crate::io::{Response, Table, TrialRecord};
use crate::method::turns::Tasks;
use crate::{Candidate, Decision, Error, Id, Ineligible, Occurrence, Result, SelectOptions};

pub(super) struct Decided<'a> {
    pub rollouts: &'a [Response],
    pub trials: &'a [TrialRecord],
    pub options: ReportOptions,
    pub visits: Vec<Occurrence<'a>>,
    pub reasons: Vec<Option<Ineligible>>,
    pub decisions: Vec<Decision>,
    /// In order of first appearance.
    pub tasks: Vec<Task<'a>>,
    /// Whether a selector other than the method's chose the states.
    pub own_selector: bool,
    /// Whether the gains are those of an acceptor other than the method's.
    pub own_acceptor: bool,
    pub rank_by: RankBy,
    /// For each row, its value of `rank_by`.
    values: Vec<f64>,
}

pub(super) struct Task<'a> {
    pub name: Id<'a>,
    /// In order of trajectory and turn.
    pub rows: Vec<usize>,
    /// Every state with an eligible visit. The first `chosen` are the frontier, and the rest follow, best first.
    pub states: Vec<Candidate<'a>>,
    pub chosen: usize,
    pub trials: Vec<usize>,
    /// How far the last state chosen is above the first left out.
    pub lead: Option<f64>,
    /// The least change of one score that would alter which states are chosen. Such a distance is called a slack, and
    /// the cut is the line between the chosen states and the rest. It is infinite if no such change is known.
    pub cut_slack: f64,
    /// For each chosen state, how far its representative's score is above that of the next best visit to that state.
    pub representative_slacks: Vec<f64>,
}

impl<'a> Task<'a> {
    pub fn frontier(&self) -> &[Candidate<'a>] {
        &self.states[..self.chosen]
    }
}

/// A chosen state.
#[derive(Clone, Copy)]
struct Choice {
    /// The row of its representative.
    row: usize,
    /// What a run's own selector gave it.
    score: Option<f64>,
}

/// How many decisions of each kind are close.
#[derive(Clone, Copy, Default, serde::Serialize)]
pub(super) struct Close {
    pub cuts: usize,
    pub representatives: usize,
    pub trials: usize,
}

impl<'a> Decided<'a> {
    /// `recorded` has what the loop decided by rules of its own. If it ranked by another score than disagreement,
    /// `ranked_values` has that for each row.
    pub fn new(table: &'a Table, options: ReportOptions, recorded: &Recorded, ranked_values: &[f64]) -> Result<Self> {
        if !(options.close >= 0.0 && options.close.is_finite()) {
            return Err(Error::Argument(format!("close must be a finite number, 0 or more, not {}", options.close)));
        }
        let (rollouts, trials) = (table.rollouts(), table.trials());
        let visits = occurrences(rollouts)?;
        let to_rank = if ranked_values.is_empty() { visits.clone() } else { table.visits_scored_by(ranked_values)? };
        let select = |rules| match ranked_values {
            [] => table.select(rules),
            own => table.select_by(own, rules),
        };
        let every_state = SelectOptions { budget: usize::MAX, min_score: None, ..options.select };
        let ranked = select(&every_state)?;
        let reasons = crate::ineligibility(&to_rank, &options.select)?;
        let chosen: Vec<Choice> = match &recorded.frontier {
            None => select(&options.select)?.iter().map(|state| Choice { row: state.row, score: None }).collect(),
            Some(saved) => {
                let fits = |row: usize| reasons.get(row) == Some(&None);
                if !saved.iter().all(|visit| fits(visit.row) && visit.is(visits[visit.row].id)) {
                    return Err(recorded.error("its frontier is not among the eligible visits of its rollouts"));
                }
                saved.iter().map(|visit| Choice { row: visit.row, score: visit.score }).collect()
            }
        };
        let mut decisions = table.accept(&options.accept)?;
        recorded.apply_own_gains(trials, &mut decisions, &options.accept)?;
        let mut decided = Self {
            rollouts,
            trials,
            options,
            visits,
            reasons,
            decisions,
            tasks: Vec::new(),
            own_selector: recorded.frontier.is_some(),
            own_acceptor: recorded.gains.is_some(),
            rank_by: recorded.rank_by,
            values: to_rank.iter().map(|visit| visit.disagreement).collect(),
        };

        let visits = &decided.visits;
        let states_by_task = Tasks::group(ranked.iter().map(|state| state.task));
        let chosen_by_task = Tasks::group(chosen.iter().map(|choice| visits[choice.row].id.task));
        let trials_by_task = Tasks::group(trials.iter().map(|trial| trial.task.id()));
        let task = |rows: Vec<usize>| {
            let name = visits[rows[0]].id.task;
            let states = states_by_task.rows_of(name).iter().map(|&index| ranked[index]).collect();
            let chosen: Vec<Choice> = chosen_by_task.rows_of(name).iter().map(|&index| chosen[index]).collect();
            decided.task(rows, states, &chosen, trials_by_task.rows_of(name).to_vec())
        };
        decided.tasks = Tasks::group(visits.iter().map(|visit| visit.id.task)).rows.into_iter().map(task).collect();
        Ok(decided)
    }

    fn task(
        &self,
        mut rows: Vec<usize>,
        ranked: Vec<Candidate<'a>>,
        chosen: &[Choice],
        trials: Vec<usize>,
    ) -> Task<'a> {
        rows.sort_by_key(|&row| self.visits[row].id);
        let by_state: HashMap<Id, &Candidate> = ranked.iter().map(|state| (state.state, state)).collect();
        let at_visit = |&Choice { row, score }: &Choice| {
            let Occurrence { id, state, .. } = self.visits[row];
            let state = *by_state[&state];
            Candidate { row, trajectory: id.trajectory, turn: id.turn, score: score.unwrap_or(state.score), ..state }
        };
        let mut states: Vec<Candidate> = chosen.iter().map(at_visit).collect();
        let places: HashMap<Id, usize> = states.iter().map(|state| state.state).zip(0..).collect();
        states.extend(ranked.iter().filter(|state| !places.contains_key(&state.state)));
        states.iter_mut().zip(1..).for_each(|(state, rank)| state.rank = rank);

        let (name, count) = (self.visits[rows[0]].id.task, chosen.len());
        let mut representative_slacks = vec![f64::INFINITY; count];
        let (mut lead, mut cut_slack) = (None, f64::INFINITY);
        if !self.own_selector {
            for &row in rows.iter().filter(|&&row| self.reasons[row].is_none()) {
                let rival = &self.visits[row];
                if let Some(&place) =
                    places.get(&rival.state).filter(|&&place| !self.are_identical(chosen[place].row, row))
                {
                    let slack = self.values[chosen[place].row] - self.values[row];
                    representative_slacks[place] = slack.min(representative_slacks[place]);
                }
            }
            let last = count.checked_sub(1).map(|last| states[last].score);
            let (next, floor) = (states.get(count).map(|state| state.score), self.options.select.min_score);
            let has_room = count < self.options.select.budget;
            let distance = |above: Option<f64>, below: Option<f64>| Some(above? - below?);
            lead = distance(last, next);
            let distances = [lead, distance(last, floor), distance(floor, next).filter(|_| has_room)];
            cut_slack = distances.into_iter().flatten().fold(cut_slack, f64::min);
        }
        Task { name, rows, states, chosen: count, trials, lead, cut_slack, representative_slacks }
    }

    /// Whether two rows hold the same response, as far as their scores tell. Scoring them again would move both alike,
    /// so the choice between them is not a close one.
    fn are_identical(&self, row: usize, other: usize) -> bool {
        /// About how far a float32 model's scores move with the shape of its batch.
        const ROUNDING_NATS: f64 = 1e-5;
        let (one, another) = (&self.rollouts[row], &self.rollouts[other]);
        let differences = [self.values[row] - self.values[other], one.agreement - another.agreement];
        one.tokens == another.tokens && differences.iter().all(|difference| difference.abs() <= ROUNDING_NATS)
    }

    /// Whether the chosen states' scores are their disagreement, and so on the same scale as the responses'.
    pub fn scores_are_disagreement(&self) -> bool {
        !self.own_selector && self.rank_by == RankBy::Disagreement
    }

    /// How far a trial's gain is from the margin. A trial that only repeats its old window cannot turn.
    pub fn trial_slack(&self, task: &Task, trial: usize) -> f64 {
        let [old, new] = self.windows(task, trial);
        self.decisions[trial]
            .gain
            .filter(|_| old != new)
            .map_or(f64::INFINITY, |gain| (gain - self.options.accept.margin).abs())
    }

    /// The least change that would turn any of the task's decisions.
    pub fn least_slack(&self, task: &Task) -> f64 {
        let trials = task.trials.iter().map(|&trial| self.trial_slack(task, trial));
        trials.chain(task.representative_slacks.iter().copied()).fold(task.cut_slack, f64::min)
    }

    pub fn is_close(&self, slack: f64) -> bool {
        slack <= self.options.close
    }

    pub fn close<'t>(&self, tasks: impl IntoIterator<Item = &'t Task<'t>>) -> Close {
        let mut close = Close::default();
        for task in tasks {
            close.cuts += usize::from(self.is_close(task.cut_slack));
            close.representatives += task.representative_slacks.iter().filter(|&&slack| self.is_close(slack)).count();
            close.trials += task.trials.iter().filter(|&&trial| self.is_close(self.trial_slack(task, trial))).count();
        }
        close
    }

    /// The rows of the original turns that a trial is compared with, as far as they were recorded. Never empty.
    pub fn old_window<'t>(&self, task: &'t Task, trial: usize) -> &'t [usize] {
        let trial = &self.trials[trial];
        let length = trial.bridge.len().max(1).saturating_add(self.options.accept.continuation_horizon);
        let from = &task.rows[task.rows.partition_point(|&row| self.visits[row].id < trial.start())..];
        let consecutive = |pair: &&[usize]| self.visits[pair[0]].id.precedes(&self.visits[pair[1]].id);
        &from[..1 + from.windows(2).take(length - 1).take_while(consecutive).count()]
    }

    /// Each turn's agreement in a trial's old window, and in its new one.
    pub fn windows(&self, task: &Task, trial: usize) -> [Vec<f64>; 2] {
        let old = self.old_window(task, trial).iter().map(|&row| self.rollouts[row].agreement).collect();
        [old, self.trials[trial].agreements()]
    }
}
