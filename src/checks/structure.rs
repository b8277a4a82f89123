//! Findings about ids, turns, states and trials.

use hashbrown::{HashMap, HashSet};

use super::findings::{Findings, Kind};
use super::token::share;
use super::{Response, TrialRecord};
use crate::base::text::excerpt;
use crate::records::Name;
use crate::{AcceptOptions, Error, Id, Ineligible, Occurrence, Result, SelectOptions, TurnId};
use crate::{accept_bridge, ineligibility};

/// The first response of each turn, in the files' order, with its id.
pub(crate) type Turns<'a> = Vec<(TurnId<'a>, &'a Response)>;

pub(super) fn describe(id: &TurnId) -> String {
    let [task, trajectory] = [id.task, id.trajectory].map(|name| excerpt(&name.to_string()));
    format!("task {task}, trajectory {trajectory}, turn {}", id.turn)
}

/// Finds repeated and missing turns.
pub(crate) fn turns<'a>(rollouts: &'a [Response], findings: &mut Findings) -> Turns<'a> {
    let (mut seen, mut turns) = (HashMap::new(), Vec::new());
    for (id, response) in rollouts.iter().filter_map(|response| Some((response.labels.id()?, response))) {
        let first: &Response = seen.entry(id).or_insert(response);
        if std::ptr::eq(first, response) {
            turns.push((id, response));
            continue;
        }
        findings.add(Kind::RepeatedId, 1, &response.place, || {
            let scores = |response: &Response| (response.disagreement.to_bits(), response.agreement.to_bits());
            let how = if scores(first) == scores(response) { "the same" } else { "other" };
            format!("{} is also at {}, with {how} scores", describe(&id), first.place)
        });
    }
    let mut sorted: Vec<_> = turns.iter().collect();
    sorted.sort_by_key(|(id, _)| id);
    for pair in sorted.windows(2) {
        let ((before, _), (id, response)) = (pair[0], pair[1]);
        if (before.task, before.trajectory) == (id.task, id.trajectory) && !before.precedes(id) {
            findings.add(Kind::MissingTurns, 1, &response.place, || {
                format!("{} follows turn {}", describe(id), before.turn)
            });
        }
    }
    turns
}

/// Finds a task, trajectory or state whose id is 3 in one row and "3" in another, and which would be counted as two.
pub(crate) fn mixed_ids(rollouts: &[Response], trials: &[TrialRecord], findings: &mut Findings) {
    let recorded = rollouts.iter().map(|Response { place, labels, .. }| {
        (place, [&labels.task, &labels.trajectory, &labels.state].map(Option::as_ref))
    });
    let all =
        recorded.chain(trials.iter().map(|trial| (&trial.place, [Some(&trial.task), Some(&trial.trajectory), None])));
    // Trajectories and states belong to their task.
    let key =
        |field, [task, ..]: [Option<&Name>; 3], number: i128| (field, task.filter(|_| field > 0).cloned(), number);
    let quoted = |name: Option<&Name>| {
        let text = name?.id().as_str()?;
        text.parse::<i128>().ok().filter(|number| number.to_string() == text)
    };
    let texts: HashSet<_> = all
        .clone()
        .flat_map(|(_, names)| (0..3).filter_map(move |field| Some(key(field, names, quoted(names[field])?))))
        .collect();
    for (place, names) in all.take_while(|_| !texts.is_empty()) {
        let number = |field: usize| Some((field, names[field]?.id().as_integer()?));
        if let Some((field, number)) =
            (0..3).filter_map(number).find(|&(field, n)| texts.contains(&key(field, names, n)))
        {
            let field = ["task", "trajectory", "state"][field];
            findings.add(Kind::MixedIds, 1, place, || format!("{field} {number} is \"{number}\" elsewhere"));
        }
    }
}

pub(crate) fn eligibility(turns: &Turns, options: &SelectOptions, findings: &mut Findings) -> Result<()> {
    let (visits, responses): (Vec<Occurrence>, Vec<&Response>) =
        turns.iter().filter_map(|(_, response)| Some((response.occurrence()?, *response))).unzip();
    for (reason, response) in ineligibility(&visits, options)?.into_iter().zip(responses) {
        let kind = match reason {
            None => continue,
            Some(Ineligible::InvalidActions) => Kind::InvalidActions,
            Some(Ineligible::UnreplayablePrefix) => Kind::UnreplayablePrefix,
            Some(Ineligible::EmptyState) => Kind::EmptyState,
            Some(Ineligible::Unscored) => Kind::Unscored,
            Some(Ineligible::TooFewTurns) => Kind::TooFewTurns,
        };
        findings.add(kind, 1, &response.place, String::new);
    }
    Ok(())
}

/// Finds state keys that are too fine, so that trajectories almost never share one, or too coarse, so that almost all
/// visits have the same one. Only tasks with several trajectories count. First turns are left out, because every
/// trajectory of a task starts in the same state.
pub(crate) fn state_key_granularity(turns: &Turns, findings: &mut Findings) {
    /// Fewer visits than this show nothing.
    const ENOUGH_VISITS: usize = 20;
    /// Up to this share of the visits is almost none of them.
    const ALMOST_NONE: f32 = 0.05;
    let mut visits: Vec<(&TurnId, Id)> =
        turns.iter().filter_map(|(id, response)| Some((id, response.labels.state.as_ref()?.id()))).collect();
    visits.retain(|(_, state)| state.as_str() != Some(""));
    visits.sort_by_key(|(id, _)| *id);
    let (mut tasks, mut total, mut shared, mut commonest, mut across_turns) = (0, 0, 0, 0, 0);
    for task in visits.chunk_by(|a, b| a.0.task == b.0.task) {
        let trajectories: Vec<_> = task.chunk_by(|a, b| a.0.trajectory == b.0.trajectory).collect();
        let mut later: Vec<_> = trajectories.iter().flat_map(|trajectory| &trajectory[1..]).collect();
        if trajectories.len() < 2 || later.is_empty() {
            continue;
        }
        later.sort_by_key(|(_, state)| *state);
        let states = || later.chunk_by(|a, b| a.1 == b.1);
        let varying = |differ: fn(&TurnId, &TurnId) -> bool| -> usize {
            states().filter(|state| state.iter().any(|visit| differ(visit.0, state[0].0))).map(<[_]>::len).sum()
        };
        shared += varying(|a, b| a.trajectory != b.trajectory);
        across_turns += varying(|a, b| a.turn != b.turn);
        commonest += states().map(<[_]>::len).max().unwrap_or(0);
        (tasks, total) = (tasks + 1, total + later.len());
    }
    let of = |part: usize, what: &str| format!("{part} of {total} visits after the first turn {what}");
    match total {
        ..ENOUGH_VISITS => {}
        _ if share(total - commonest, total) <= ALMOST_NONE => {
            findings
                .add_general(Kind::StatesAlwaysShared, tasks, || of(commonest, "are to their task's commonest state"));
        }
        _ if share(shared, total) <= ALMOST_NONE => {
            findings.add_general(Kind::StatesNeverShared, tasks, || {
                of(shared, "are to a state that another trajectory reaches")
            });
        }
        // No state recurs at another turn, which suggests that the key includes the step number. Trajectories that
        // start with the same actions still share such keys, so the test above does not catch them.
        _ if across_turns == 0 => findings.add_general(Kind::StatesNeverShared, tasks, || {
            of(shared, "are to a shared state, but no state occurs at two different turns")
        }),
        _ => {}
    }
}

pub(crate) fn trials(
    turns: &Turns,
    trials: &[TrialRecord],
    options: &AcceptOptions,
    findings: &mut Findings,
) -> Result<()> {
    let recorded: HashSet<TurnId> =
        if trials.is_empty() { HashSet::new() } else { turns.iter().map(|turn| turn.0).collect() };
    for trial in trials {
        let start = trial.start();
        let cause = match accept_bridge(&[], &trial.trial(&trial.agreements()), options) {
            _ if !recorded.contains(&start) => format!("its start, {}, is not in the rollouts", describe(&start)),
            Ok(_) => continue,
            Err(Error::Trial { cause, .. }) => cause,
            Err(other) => return Err(other),
        };
        findings.add(Kind::BadTrial, 1, &trial.place, || cause);
    }
    Ok(())
}
