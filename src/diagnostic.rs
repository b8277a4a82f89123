//! A self-check of scoring, selection and acceptance on seeded data.

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::bench::synthetic::{Pattern, log_probs};
use crate::{
    AcceptOptions, Batch, Candidate, Device, Occurrence, Options, Result, Scores, SelectOptions, Trial, TurnId,
};
use crate::{Verdict, View, accept_bridge, response_scores, select_frontier};

const TASKS: usize = 4;
const TRAJECTORIES: usize = 4;
const TURNS: usize = 12;
const TOKENS: usize = 512;
const WINDOW: usize = 4;

/// What [`diagnostic`] found.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Diagnostic {
    /// Always true: the data is synthetic, and says nothing of any model or of training.
    pub diagnostic_only: bool,
    /// The seed.
    pub seed: u64,
    /// What did the scoring, as [`Device::describe`] names it.
    pub device: String,
    /// Counts and means of the seeded run. They are the same on every device.
    pub metrics: BTreeMap<&'static str, f64>,
    /// Each check, and whether it held.
    pub checks: BTreeMap<&'static str, bool>,
}

impl Diagnostic {
    /// Whether every check held.
    pub fn passed(&self) -> bool {
        self.checks.values().all(|&held| held)
    }
}

/// Scores seeded rollouts on `device`, selects and accepts, and checks the rules that are easiest to get wrong.
///
/// ```
/// let report = frontier_opd::diagnostic(42, frontier_opd::Device::Cpu)?;
/// assert!(report.diagnostic_only && report.passed());
/// # Ok::<(), frontier_opd::Error>(())
/// ```
pub fn diagnostic(seed: u64, device: Device) -> Result<Diagnostic> {
    let stages = Stages {
        score: &|batch| response_scores(batch, &Options::on(device)),
        select: select_frontier,
        accept: accept_bridge,
    };
    Ok(Diagnostic { device: device.describe()?, ..stages.run(seed)? })
}

/// The three stages, held apart so that tests can break each and see a check fail.
#[derive(Clone, Copy)]
struct Stages<'s> {
    score: &'s dyn Fn(&crate::HostBatch) -> Result<Scores>,
    select: for<'a> fn(&[Occurrence<'a>], &SelectOptions) -> Result<Vec<Candidate<'a>>>,
    accept: fn(&[f64], &Trial, &AcceptOptions) -> Result<crate::Decision>,
}

/// Responses, as each token's student and teacher log-prob.
type Responses = Vec<Vec<(f32, f32)>>;

fn padded(
    responses: &Responses,
    padding: (f32, f32),
    score: impl Fn(&crate::HostBatch) -> Result<Scores>,
) -> Result<Scores> {
    let tokens = || responses.iter().flat_map(|response| (0..TOKENS).map(|token| response.get(token)));
    let (student, teacher): (Vec<f32>, Vec<f32>) = tokens().map(|pair| *pair.unwrap_or(&padding)).unzip();
    let mask: Vec<bool> = tokens().map(|pair| pair.is_some()).collect();
    let batch = Batch::padded(
        View::matrix(&student, responses.len(), TOKENS)?,
        View::matrix(&teacher, responses.len(), TOKENS)?,
    )?;
    score(&batch.with_mask(View::matrix(&mask, responses.len(), TOKENS)?)?)
}

fn visit(task: i32, trajectory: i32, turn: usize, state: i32, disagreement: f64) -> Occurrence<'static> {
    let id = TurnId::new(task, trajectory, turn as i64);
    Occurrence {
        id,
        state: state.into(),
        disagreement,
        valid_actions: true,
        replayable_prefix: true,
        remaining_turns: Some(9),
    }
}

fn trial(agreement: &[f64]) -> Trial<'_> {
    let (bridge, continuation) = agreement.split_at(1);
    Trial { replay_succeeded: true, nonterminal_handoff: true, continuation_complete: true, bridge, continuation }
}

impl Stages<'_> {
    fn scores(&self, responses: &Responses) -> Result<Scores> {
        padded(responses, (0.0, 0.0), self.score)
    }

    /// Scores of responses that each have this many tokens, all with this gap.
    fn flat(&self, responses: &[(usize, f32)]) -> Result<Scores> {
        self.scores(&responses.iter().map(|&(tokens, gap)| vec![(gap - 16.0, -16.0); tokens]).collect())
    }

    fn run(&self, seed: u64) -> Result<Diagnostic> {
        let rng = &mut Rng::with_seed(seed);
        let draw = |rng: &mut Rng, count: usize| -> Responses {
            let mut response = || {
                let length = Pattern::Ragged.draw(rng, TOKENS).into_iter().filter(|&active| active).count();
                (0..length).map(|_| log_probs(rng)).map(|(student, teacher)| (student as f32, teacher as f32)).collect()
            };
            (0..count).map(|_| response()).collect()
        };
        let rollouts = draw(rng, TASKS * TRAJECTORIES * TURNS);
        let scores = self.scores(&rollouts)?;
        let occurrence = |row: usize| Occurrence {
            remaining_turns: None,
            ..visit(
                (row / TURNS / TRAJECTORIES) as i32,
                (row / TURNS) as i32,
                row % TURNS,
                rng.i32(0..8),
                scores.disagreement[row],
            )
        };
        let occurrences: Vec<_> = (0..rollouts.len()).map(occurrence).collect();
        let frontier = (self.select)(&occurrences, &SelectOptions::default())?;
        let played = self.scores(&draw(rng, frontier.len() * WINDOW))?.agreement;
        let mut accepted = 0;
        for (candidate, window) in frontier.iter().zip(played.chunks(WINDOW)) {
            let decision =
                (self.accept)(&scores.agreement[candidate.row..], &trial(window), &AcceptOptions::default())?;
            accepted += u32::from(decision.accepted());
        }
        let mean = |values: &[f64]| values.iter().sum::<f64>() / values.len() as f64;
        let metrics = BTreeMap::from([
            ("responses", rollouts.len() as f64),
            ("tokens", scores.tokens.iter().sum::<u32>().into()),
            ("mean_disagreement", mean(&scores.disagreement)),
            ("mean_agreement", mean(&scores.agreement)),
            ("frontier_states", frontier.len() as f64),
            ("accepted_bridges", accepted.into()),
        ]);

        let reference = padded(&rollouts, (0.0, 0.0), |batch| response_scores(batch, &Options::on(Device::Reference)))?;
        let junk = padded(&rollouts, (f32::NAN, f32::INFINITY), self.score);
        let window = &scores.agreement[..WINDOW];
        let verdict = |trial| (self.accept)(window, &trial, &AcceptOptions::default()).map(|decision| decision.verdict);
        let checks = BTreeMap::from([
            ("trajectory_balance", self.trajectory_balance()?),
            ("signed_and_absolute_rankings_differ", self.rankings_differ()?),
            ("equal_turn_weights", self.equal_turn_weights()?),
            ("tie_order", self.tie_order(rng)?),
            ("padding_ignored", junk.is_ok_and(|junk| junk.same_bits(&scores))),
            ("equality_accepts", verdict(trial(window))? == Verdict::Accepted),
            (
                "failed_replay_rejects",
                verdict(Trial { replay_succeeded: false, ..trial(&[0.0; WINDOW]) })? == Verdict::ReplayFailed,
            ),
            ("bits_equal_reference", scores.same_bits(&reference)),
        ]);
        Ok(Diagnostic { diagnostic_only: true, seed, device: String::new(), metrics, checks })
    }

    /// Three visits at 10 by one trajectory and one at 0 by another give 5.
    fn trajectory_balance(&self) -> Result<bool> {
        let gaps = self.flat(&[(3, 10.0), (5, 10.0), (7, 10.0), (9, 0.0)])?.disagreement;
        let visits: Vec<_> = (0..4).map(|row| visit(0, row as i32 / 3, row, 0, gaps[row])).collect();
        Ok((self.select)(&visits, &SelectOptions::default())?.first().is_some_and(|state| state.score == 5.0))
    }

    /// A gap of -3 is further from agreement than one of 1, but ranks below it.
    fn rankings_differ(&self) -> Result<bool> {
        let scores = self.flat(&[(8, -3.0), (8, 1.0)])?;
        let visits = [0, 1].map(|row| visit(0, 0, row, row as i32, scores.disagreement[row]));
        let first = (self.select)(&visits, &SelectOptions::default())?.first().map(|state| state.row);
        Ok(first == Some(1) && scores.agreement[0] < scores.agreement[1])
    }

    /// One long bad turn among three short good ones counts for a quarter.
    fn equal_turn_weights(&self) -> Result<bool> {
        let new = self.flat(&[(TOKENS, 2.0), (1, 0.0), (1, 0.0), (1, 0.0)])?.agreement;
        Ok((self.accept)(&[-1.0; WINDOW], &trial(&new), &AcceptOptions::default())?.gain == Some(0.5))
    }

    /// Equal states come out by trajectory and turn, whatever the order of the rows.
    fn tie_order(&self, rng: &mut Rng) -> Result<bool> {
        let mut visits: Vec<_> = (0..12).map(|row| visit(0, row as i32 / 2, row % 2, 12 - row as i32, 1.0)).collect();
        let expected: Vec<_> = visits[..4].iter().map(|visit| visit.state).collect();
        rng.shuffle(&mut visits);
        Ok((self.select)(&visits, &SelectOptions::default())?.iter().map(|state| state.state).eq(expected))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_check_can_fail() {
        let score = |batch: &crate::HostBatch| response_scores(batch, &Options::default());
        let sound = Stages { score: &score, select: select_frontier, accept: accept_bridge };
        let fails = |stages: Stages, check: &str| assert!(!stages.run(42).unwrap().checks[check], "{check} held");
        let altered = |alter: fn(&mut Scores)| {
            move |batch: &crate::HostBatch| {
                let mut scores = score(batch)?;
                alter(&mut scores);
                Ok(scores)
            }
        };
        assert!(sound.run(42).unwrap().passed());

        let absolute = altered(|scores| scores.disagreement = scores.agreement.iter().map(|mean| -mean).collect());
        fails(Stages { score: &absolute, ..sound }, "signed_and_absolute_rankings_differ");
        let summed = altered(|scores| scores.agreement[0] *= f64::from(scores.tokens[0]));
        fails(Stages { score: &summed, ..sound }, "equal_turn_weights");
        let one_bit = altered(|scores| scores.disagreement[0] = scores.disagreement[0].next_up());
        fails(Stages { score: &one_bit, ..sound }, "bits_equal_reference");
        fails(Stages { score: &|batch| score(&Batch { mask: None, ..*batch }), ..sound }, "padding_ignored");

        // Each row its own trajectory: visits are pooled, and ties follow the rows.
        fn by_row<'a>(visits: &[Occurrence<'a>], options: &SelectOptions) -> Result<Vec<Candidate<'a>>> {
            let renumber =
                |(row, visit): (i32, &Occurrence<'a>)| Occurrence { id: TurnId::new(visit.id.task, row, 0), ..*visit };
            select_frontier(&(0..).zip(visits).map(renumber).collect::<Vec<_>>(), options)
        }
        fails(Stages { select: by_row, ..sound }, "trajectory_balance");
        fails(Stages { select: by_row, ..sound }, "tie_order");

        let strict = |old: &[f64], trial: &Trial, options: &AcceptOptions| {
            accept_bridge(old, trial, &AcceptOptions { margin: f64::MIN_POSITIVE, ..*options })
        };
        fails(Stages { accept: strict, ..sound }, "equality_accepts");
        let trusting = |old: &[f64], trial: &Trial, options: &AcceptOptions| {
            accept_bridge(old, &Trial { replay_succeeded: true, ..*trial }, options)
        };
        fails(Stages { accept: trusting, ..sound }, "failed_replay_rejects");
    }
}
