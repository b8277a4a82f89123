//! Seeded properties of selection, acceptance and state keys.

use std::collections::BTreeMap;

use approx::assert_abs_diff_eq;
use fastrand::Rng;
use frontier_opd::{
    AcceptOptions, Batch, Candidate, Decision, Id, Occurrence, Options, SelectOptions, Trial, TurnId, Verdict, View,
    accept_bridge, accept_trials, ineligibility, response_scores, select_frontier, state_key,
};

const STATES: [&str; 6] = ["", "hallway", "kitchen", "10", "9", "garden"];

/// Shuffled visits with gaps between turns, loops, ties and every kind of ineligibility.
fn visits(rng: &mut Rng, tasks: i32) -> Vec<Occurrence<'static>> {
    let mut visits = Vec::new();
    for task in 0..tasks {
        for trajectory in [Id::from(9), 10.into(), "10".into(), "9".into()] {
            for turn in 0..rng.i64(0..12) {
                let score = if rng.bool() { f64::from(rng.i8(-2..3)) } else { 4.0 * rng.f64() - 2.0 };
                let visit = Occurrence {
                    id: TurnId::new(task, trajectory, turn),
                    state: STATES[rng.usize(..STATES.len())].into(),
                    disagreement: if rng.u8(..20) == 0 { f64::NAN } else { score },
                    valid_actions: rng.u8(..10) > 0,
                    replayable_prefix: rng.u8(..10) > 0,
                    remaining_turns: rng.bool().then(|| rng.u64(..12)),
                };
                visits.extend((rng.u8(..15) > 0).then_some(visit));
            }
        }
    }
    rng.shuffle(&mut visits);
    visits
}

fn options(rng: &mut Rng) -> SelectOptions {
    let min_score = rng.bool().then(|| f64::from(rng.i8(-1..2)));
    SelectOptions { budget: rng.usize(..6), bridge_horizon: 1, continuation_horizon: rng.usize(..4), min_score }
}

fn mean(mut terms: Vec<f64>) -> f64 {
    terms.sort_by(f64::total_cmp);
    terms[0] + terms.iter().map(|term| term - terms[0]).sum::<f64>() / terms.len() as f64
}

fn eligible(visit: &Occurrence, all: &[Occurrence], options: &SelectOptions) -> bool {
    let recorded = |turn: &i64| all.iter().any(|other| other.id == TurnId { turn: *turn, ..visit.id });
    let remaining = visit.remaining_turns.unwrap_or_else(|| (visit.id.turn..).take_while(recorded).count() as u64);
    visit.valid_actions
        && visit.replayable_prefix
        && visit.state != "".into()
        && !visit.disagreement.is_nan()
        && remaining >= (options.bridge_horizon + options.continuation_horizon) as u64
}

/// The rules of docs/scoring.md for one task, with no thought of speed.
fn plainly<'a>(task: Id<'a>, all: &[Occurrence<'a>], options: &SelectOptions) -> Vec<Candidate<'a>> {
    let mut rows: Vec<_> = (0..all.len()).filter(|&row| all[row].id.task == task).collect();
    rows.retain(|&row| eligible(&all[row], all, options));
    rows.sort_by_key(|&row| all[row].id);
    let mut ranked: Vec<Candidate> = Vec::new();
    for state in rows.iter().map(|&row| all[row].state) {
        if ranked.iter().any(|candidate| candidate.state == state) {
            continue;
        }
        let own: Vec<_> = rows.iter().copied().filter(|&row| all[row].state == state).collect();
        let mut votes = BTreeMap::<_, Vec<f64>>::new();
        own.iter().for_each(|&row| votes.entry(all[row].id.trajectory).or_default().push(all[row].disagreement));
        let row = *own.iter().find(|&&a| own.iter().all(|&b| all[a].disagreement >= all[b].disagreement)).unwrap();
        let (visits, trajectories, TurnId { trajectory, turn, .. }) = (own.len(), votes.len(), all[row].id);
        let score = mean(votes.into_values().map(mean).collect());
        ranked.push(Candidate { task, rank: 0, state, score, visits, trajectories, row, trajectory, turn });
    }
    ranked.retain(|candidate| options.min_score.is_none_or(|min| candidate.score >= min));
    ranked.sort_by(|a, b| b.score.partial_cmp(&a.score).unwrap());
    ranked.into_iter().zip(1..=options.budget).map(|(candidate, rank)| Candidate { rank, ..candidate }).collect()
}

#[test]
fn selection_follows_the_plain_rules() {
    let mut chosen = 0;
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let (visits, options) = (visits(rng, 3), options(rng));
        let mut tasks = Vec::new();
        for visit in &visits {
            tasks.extend((!tasks.contains(&visit.id.task)).then_some(visit.id.task));
        }
        let expected: Vec<_> = tasks.iter().flat_map(|&task| plainly(task, &visits, &options)).collect();
        assert_eq!(select_frontier(&visits, &options).unwrap(), expected, "seed {seed}");
        for (visit, reason) in visits.iter().zip(ineligibility(&visits, &options).unwrap()) {
            assert_eq!(reason.is_none(), eligible(visit, &visits, &options), "seed {seed}: {visit:?}");
        }
        chosen += expected.len();
    }
    assert!(chosen > 500, "the seeds chose only {chosen} states");
}

#[test]
fn row_order_and_other_tasks_change_no_bit() {
    let rng = &mut Rng::with_seed(1);
    // Enough rows for several threads.
    let (mut visits, options) = (visits(rng, 8000), SelectOptions::default());
    let outcome = |visits: &[Occurrence<'static>]| {
        let chosen = select_frontier(visits, &options).unwrap();
        let keyed =
            chosen.iter().map(|one| ((one.task, one.rank), (one.state, one.score.to_bits(), visits[one.row].id)));
        keyed.collect::<BTreeMap<_, _>>()
    };
    let whole = outcome(&visits);
    assert!(visits.len() > 32_768 && whole.len() > 1000);
    rng.shuffle(&mut visits);
    assert_eq!(outcome(&visits), whole);
    visits.sort_by_key(|visit| visit.id.task);
    assert_eq!(visits.chunk_by(|a, b| a.id.task == b.id.task).flat_map(outcome).collect::<BTreeMap<_, _>>(), whole);
}

#[test]
fn a_repeated_turn_names_both_rows() {
    let mut visits = visits(&mut Rng::with_seed(2), 20);
    visits.push(visits[7]);
    let message = select_frontier(&visits, &SelectOptions::default()).unwrap_err().to_string();
    assert!(message.contains(&format!("7 and {}", visits.len() - 1)), "{message}");
}

fn played<'a>(bridge: &'a [f64], continuation: &'a [f64]) -> Trial<'a> {
    Trial { replay_succeeded: true, nonterminal_handoff: true, continuation_complete: true, bridge, continuation }
}

#[test]
fn the_same_agreements_in_any_order_gain_exactly_nothing() {
    for seed in 0..500 {
        let rng = &mut Rng::with_seed(seed);
        let old: Vec<_> = (0..rng.usize(4..8)).map(|_| -10f64.powf(4.0 * rng.f64() - 3.0)).collect();
        let mut new = old.clone();
        rng.shuffle(&mut new);
        let (bridge, continuation) = new.split_at(new.len() - 3);
        let decision = accept_bridge(&old, &played(bridge, continuation), &AcceptOptions::default()).unwrap();
        assert_eq!((decision.verdict, decision.gain), (Verdict::Accepted, Some(0.0)), "seed {seed}");
    }
}

/// The agreement of a response whose gaps are these numbers of thousandths.
fn agreement(gaps: &[u32]) -> f64 {
    let teacher: Vec<f64> = gaps.iter().map(|&gap| -f64::from(gap) / 1000.0).collect();
    let student = vec![0.0; gaps.len()];
    let [student, teacher] = [&student, &teacher].map(|side| View::matrix(side, 1, gaps.len()).unwrap());
    let batch = Batch::padded(student, teacher).unwrap();
    response_scores(&batch, &Options::default()).unwrap().agreement[0]
}

#[test]
fn a_gain_of_nothing_in_exact_arithmetic_is_exactly_nothing() {
    for seed in 0..500 {
        // Both windows have four responses of one length, and the same total of gaps.
        let rng = &mut Rng::with_seed(seed);
        let (tokens, largest) = (rng.usize(1..8), [10, 1000, 1_000_000][seed as usize % 3]);
        let old: Vec<_> = (0..4 * tokens).map(|_| rng.u32(..largest)).collect();
        let mut new = old.clone();
        let moved = rng.u32(..=new[0]);
        (new[0], new[1]) = (new[0] - moved, new[1] + moved);
        rng.shuffle(&mut new);
        let [old, new] = [old, new].map(|gaps| gaps.chunks(tokens).map(agreement).collect::<Vec<_>>());
        let decide = |new: &[f64]| accept_bridge(&old, &played(&new[..1], &new[1..]), &AcceptOptions::default());
        assert_eq!(decide(&new).unwrap(), Decision { verdict: Verdict::Accepted, gain: Some(0.0) }, "seed {seed}");
        let worse: Vec<_> = new.iter().map(|agreement| agreement - 1e-9).collect();
        assert_eq!(decide(&worse).unwrap().verdict, Verdict::BelowMargin, "seed {seed}");
    }
}

#[test]
fn the_gain_compares_equal_windows_and_the_margin_is_inclusive() {
    for seed in 0..200 {
        let rng = &mut Rng::with_seed(seed);
        let mut rollouts: Vec<_> = (0..12).map(|turn| (TurnId::new("boil", 0, turn), -rng.f64())).collect();
        let (start, new) = (rng.usize(..6), (0..rng.usize(4..7)).map(|_| -rng.f64()).collect::<Vec<_>>());
        let old: f64 = rollouts[start..][..new.len()].iter().map(|turn| turn.1).sum();
        let (bridge, continuation) = new.split_at(new.len() - 3);
        let trials = [(rollouts[start].0, played(bridge, continuation))];
        rng.shuffle(&mut rollouts);
        let at =
            |margin| accept_trials(&rollouts, &trials, &AcceptOptions { margin, ..Default::default() }).unwrap()[0];
        let gain = at(0.0).gain.unwrap();
        assert_abs_diff_eq!(gain, (new.iter().sum::<f64>() - old) / new.len() as f64, epsilon = 1e-12);
        assert_eq!([at(gain).verdict, at(gain.next_up()).verdict], [Verdict::Accepted, Verdict::BelowMargin]);
    }
}

#[test]
fn the_first_failed_gate_is_the_verdict() {
    use Verdict::*;
    let order = [ReplayFailed, TerminalHandoff, IncompleteContinuation, ShortOriginalWindow, UnscoredResponse];
    for failing in 0..32u32 {
        let holds = |gate: u32| failing >> gate & 1 == 0;
        let trial = Trial {
            replay_succeeded: holds(0),
            nonterminal_handoff: holds(1),
            continuation_complete: holds(2),
            bridge: &[if holds(4) { -0.5 } else { f64::NAN }],
            continuation: &[-1.0; 3],
        };
        let decision = accept_bridge(&[-1.0; 4][usize::from(!holds(3))..], &trial, &AcceptOptions::default()).unwrap();
        let verdict = order.get(failing.trailing_zeros() as usize).copied().unwrap_or(Accepted);
        assert_eq!((decision.verdict, decision.gain), (verdict, (failing == 0).then_some(0.125)));
    }
}

#[test]
fn impossible_trials_are_errors() {
    let defaults = AcceptOptions::default();
    for (trial, options, cause) in [
        (played(&[-1.0], &[-1.0; 4]), defaults, "continuation horizon is 3"),
        (played(&[], &[-1.0; 3]), defaults, "bridge is empty"),
        (played(&[-1.0; 2], &[-1.0; 3]), AcceptOptions { bridge_horizon: Some(1), ..defaults }, "bridge horizon is 1"),
        (played(&[0.5], &[-1.0; 3]), defaults, "is positive"),
        (played(&[f64::NEG_INFINITY], &[-1.0; 3]), defaults, "is not a score"),
        (played(&[-1.0], &[-1.0; 3]), AcceptOptions { margin: f64::NAN, ..defaults }, "must be finite"),
    ] {
        let message = accept_bridge(&[-1.0; 5], &trial, &options).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn state_keys_are_stable_and_keep_their_fields_apart() {
    let mut fields = Vec::new();
    for field in ["a hallway", "go", "look"] {
        fields.extend((field.len() as u64).to_le_bytes().into_iter().chain(field.bytes()));
    }
    assert_eq!(state_key(" a\thallway", ["look", "go "]), format!("v1:{}", &blake3::hash(&fields).to_hex()[..32]));

    let distinct: [(&str, &[&str]); 6] =
        [("ab", &["c"]), ("a", &["bc"]), ("a", &["b", "c"]), ("A", &["b", "c"]), ("abc", &[]), ("abc", &[""])];
    let keys: std::collections::BTreeSet<_> =
        distinct.iter().map(|(seen, actions)| state_key(seen, *actions)).collect();
    assert_eq!(keys.len(), distinct.len());
}
