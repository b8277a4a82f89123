//! Each task's line in the list, and what its drawing needs.

use hashbrown::HashMap;
use serde_json::{Value, json};

use super::{ReportOptions, rounded};
use crate::base::text::excerpt;
use crate::io::{Response, TrialRecord};
use crate::method::turns::Tasks;
use crate::{Candidate, Decision, Id, Ineligible, Occurrence};

/// The most of one task that is drawn. The page says when there is more.
const TRAJECTORIES: usize = 16;
const TURNS: usize = 120;
const CHOSEN: usize = 32;
const TRIALS: usize = 32;
const WINDOW: usize = 32;
const RUNNERS_UP: usize = 2;

pub(super) struct Batch<'a> {
    pub rollouts: &'a [Response],
    pub visits: &'a [Occurrence<'a>],
    pub reasons: &'a [Option<Ineligible>],
    pub trials: &'a [TrialRecord],
    pub decisions: &'a [Decision],
    pub options: &'a ReportOptions,
}

pub(super) struct Task<'a> {
    name: Id<'a>,
    /// In order of trajectory and turn.
    rows: Vec<usize>,
    /// Every state with an eligible visit, best first. The first `chosen` are the frontier.
    states: &'a [Candidate<'a>],
    chosen: usize,
    trials: Vec<usize>,
    accepted: usize,
    /// The least change of one score that would change which states are chosen.
    slack: f64,
    /// The least change that would turn any of the task's decisions.
    pub closest: f64,
    pub close_cut: bool,
    pub close_trials: usize,
}

fn label(id: Id) -> String {
    id.as_str().map_or_else(|| id.to_string(), excerpt)
}

impl Task<'_> {
    /// How far the last state chosen is above the first left out.
    fn lead(&self) -> Option<f64> {
        Some(self.states[self.chosen.checked_sub(1)?].score - self.states.get(self.chosen)?.score)
    }

    /// page.js names the entries.
    pub fn summary(&self, order: usize) -> Value {
        let close = usize::from(self.close_cut) + self.close_trials;
        json!([order, label(self.name), self.chosen, self.lead().map(rounded), self.accepted, self.trials.len(), close])
    }
}

impl<'a> Batch<'a> {
    /// How far a trial's gain is from the margin.
    fn trial_slack(&self, trial: usize) -> f64 {
        self.decisions[trial].gain.map_or(f64::INFINITY, |gain| (gain - self.options.accept.margin).abs())
    }

    fn cut_slack(&self, states: &[Candidate], chosen: usize) -> f64 {
        let score = |index: Option<usize>| states.get(index?).map(|state| state.score);
        let (last, next, floor) = (score(chosen.checked_sub(1)), score(Some(chosen)), self.options.select.min_score);
        let has_room = chosen < self.options.select.budget;
        let pairs = [last.zip(next), last.zip(floor), floor.zip(next).filter(|_| has_room)];
        pairs.into_iter().flatten().map(|(above, below)| above - below).fold(f64::INFINITY, f64::min)
    }

    /// The tasks in order of first appearance, which is also the order of both lists of states.
    pub fn tasks(&self, mut every_state: &'a [Candidate<'a>], mut chosen: &'a [Candidate<'a>]) -> Vec<Task<'a>> {
        let trials = Tasks::group(self.trials.iter().map(|trial| trial.task.id()));
        let task = |mut rows: Vec<usize>| {
            let name = self.visits[rows[0]].id.task;
            rows.sort_by_key(|&row| self.visits[row].id);
            let take = |states: &mut &'a [Candidate<'a>]| {
                let own;
                (own, *states) = states.split_at(states.iter().take_while(|state| state.task == name).count());
                own
            };
            let (states, chosen, trials) = (take(&mut every_state), take(&mut chosen).len(), trials.rows_of(name));
            let slack = self.cut_slack(states, chosen);
            Task {
                name,
                rows,
                states,
                chosen,
                trials: trials.to_vec(),
                accepted: trials.iter().filter(|&&trial| self.decisions[trial].accepted()).count(),
                slack,
                closest: trials.iter().map(|&trial| self.trial_slack(trial)).fold(slack, f64::min),
                close_cut: slack <= self.options.close,
                close_trials: trials.iter().filter(|&&trial| self.trial_slack(trial) <= self.options.close).count(),
            }
        };
        Tasks::group(self.visits.iter().map(|visit| visit.id.task)).rows.into_iter().map(task).collect()
    }

    /// task.js names the entries of the lists. Turns are text, since a browser's numbers hold only 53 bits.
    pub fn drawing(&self, task: &Task) -> Value {
        let ranked: HashMap<Id, &Candidate> = task.states.iter().map(|state| (state.state, state)).collect();
        let (mut numbers, mut states, mut lines, mut drawn) = (HashMap::new(), Vec::new(), Vec::new(), 0);
        let same_trajectory = |&a: &usize, &b: &usize| self.visits[a].id.trajectory == self.visits[b].id.trajectory;
        for rows in task.rows.chunk_by(same_trajectory).take(TRAJECTORIES) {
            let mut steps = Vec::new();
            for &row in rows.iter().take(TURNS) {
                let Occurrence { id, state, disagreement, .. } = self.visits[row];
                // An empty state is unknown, so no two visits share it.
                let key = (state, (state.as_str() == Some("")).then_some(row));
                let number = *numbers.entry(key).or_insert(states.len());
                if number == states.len() {
                    let ranked = ranked.get(&state);
                    states.push(json!([label(state), ranked.map(|r| rounded(r.score)), ranked.map(|r| r.rank)]));
                }
                let reason = self.reasons[row].map_or(0, |reason| reason as u8 + 1);
                steps.push(json!([id.turn.to_string(), number, rounded(disagreement), reason]));
            }
            drawn += steps.len();
            lines.push(json!([label(self.visits[rows[0]].id.trajectory), steps]));
        }

        let around_the_cut = task.states.iter().take(task.chosen + RUNNERS_UP);
        let ranking = around_the_cut.filter(|state| state.rank < CHOSEN || state.rank >= task.chosen).map(|state| {
            let rivals = task.rows.iter().filter(|&&row| row != state.row && self.reasons[row].is_none());
            let rivals = rivals.map(|&row| &self.visits[row]).filter(|visit| visit.state == state.state);
            let best = self.visits[state.row].disagreement;
            let close = rivals.into_iter().any(|visit| best - visit.disagreement <= self.options.close);
            let (name, from, turn) = (label(state.state), label(state.trajectory), state.turn.to_string());
            json!([state.rank, name, rounded(state.score), state.visits, state.trajectories, from, turn, close])
        });
        let mut trials = task.trials.clone();
        if trials.len() > TRIALS {
            trials.sort_by(|&a, &b| self.trial_slack(a).total_cmp(&self.trial_slack(b)));
            trials.truncate(TRIALS);
        }
        json!({
            "states": states,
            "lines": lines,
            "visitsLeftOut": task.rows.len() - drawn,
            "ranking": ranking.collect::<Vec<_>>(),
            "slack": rounded(task.slack),
            "closeCut": task.close_cut,
            "trials": trials.iter().map(|&trial| self.windows(task, trial)).collect::<Vec<_>>(),
        })
    }

    fn windows(&self, task: &Task, index: usize) -> Value {
        let (trial, decision) = (&self.trials[index], self.decisions[index]);
        let length = trial.bridge.len().max(1).saturating_add(self.options.accept.continuation_horizon);
        let from = &task.rows[task.rows.partition_point(|&row| self.visits[row].id < trial.start())..];
        let run = 1 + from
            .windows(2)
            .take(length - 1)
            .take_while(|pair| self.visits[pair[0]].id.precedes(&self.visits[pair[1]].id))
            .count();
        let old: Vec<f64> = from[..run].iter().map(|&row| self.rollouts[row].agreement).collect();
        let window = |mut agreements: Vec<f64>| {
            let shown: Vec<_> = agreements.iter().take(WINDOW).copied().map(rounded).collect();
            json!([shown, decision.gain.map(|_| rounded(crate::method::mean::mean(&mut agreements))), agreements.len()])
        };
        let (start, close) = (trial.start(), self.trial_slack(index) <= self.options.close);
        let (from, turn, gain) = (label(start.trajectory), start.turn.to_string(), decision.gain.map(rounded));
        json!([from, turn, decision.verdict, gain, close, trial.bridge.len(), window(old), window(trial.agreements())])
    }
}
