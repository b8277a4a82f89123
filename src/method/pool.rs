//! Which responses may be trained on.

use crate::Decision;

/// One response of the training pool, by its place in the inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolEntry {
    /// A student response from the rollouts.
    Student {
        /// Its row.
        row: usize,
    },
    /// A teacher response from an accepted trial.
    Bridge {
        /// The trial.
        trial: usize,
        /// Its place in that trial's bridge.
        step: usize,
    },
}

/// Every student response, repeats included, then the bridge responses of accepted trials.
/// `trials` gives each trial's bridge length and decision. Continuations never enter.
///
/// ```
/// use frontier_opd::{Decision, PoolEntry, Verdict, training_pool};
///
/// let rejected = Decision { verdict: Verdict::ReplayFailed, gain: None };
/// let accepted = Decision { verdict: Verdict::Accepted, gain: Some(0.5) };
/// let pool: Vec<_> = training_pool(1, [(0, rejected), (1, accepted)]).collect();
/// assert_eq!(pool, [PoolEntry::Student { row: 0 }, PoolEntry::Bridge { trial: 1, step: 0 }]);
/// ```
pub fn training_pool(
    student_responses: usize,
    trials: impl IntoIterator<Item = (usize, Decision)>,
) -> impl Iterator<Item = PoolEntry> {
    let accepted = trials.into_iter().enumerate().filter(|(_, (_, decision))| decision.accepted());
    let bridges =
        accepted.flat_map(|(trial, (length, _))| (0..length).map(move |step| PoolEntry::Bridge { trial, step }));
    (0..student_responses).map(|row| PoolEntry::Student { row }).chain(bridges)
}
