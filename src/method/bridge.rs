//! Decides whether a teacher's bridge may be trained on, by comparing two windows of equal length.

use crate::method::mean::{MAX_SCORE, mean};
use crate::method::turns::Turns;
use crate::{Error, Result, TurnId};

/// Options of [`accept_bridge`]. The defaults are the paper's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AcceptOptions {
    /// H: the turns of a continuation. Default 3.
    pub continuation_horizon: usize,
    /// The least gain that is accepted. Default 0.
    pub margin: f64,
    /// K: if given, a longer bridge is an error. Default none.
    pub bridge_horizon: Option<usize>,
}

impl Default for AcceptOptions {
    fn default() -> Self {
        Self { continuation_horizon: 3, margin: 0.0, bridge_horizon: None }
    }
}

/// What was played from a frontier state. An agreement of NaN marks a response with no score.
#[derive(Clone, Copy, Debug)]
pub struct Trial<'a> {
    /// The replay reached the same state.
    pub replay_succeeded: bool,
    /// The episode was still running after the bridge.
    pub nonterminal_handoff: bool,
    /// The student played all H turns with legal actions.
    pub continuation_complete: bool,
    /// The agreement of each of the teacher's responses.
    pub bridge: &'a [f64],
    /// The agreement of each of the student's responses after them.
    pub continuation: &'a [f64],
}

/// The outcome of a trial: the first of these that applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Verdict {
    /// The replay did not reach the same state.
    ReplayFailed,
    /// The episode ended during the bridge.
    TerminalHandoff,
    /// The student did not play H legal turns.
    IncompleteContinuation,
    /// A turn of the old window is missing.
    ShortOriginalWindow,
    /// A response in either window has no score.
    UnscoredResponse,
    /// The gain is under the margin.
    BelowMargin,
    /// The gain is the margin or more.
    Accepted,
}

impl Verdict {
    /// The name used in files, such as `below_margin`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::ReplayFailed => "replay_failed",
            Self::TerminalHandoff => "terminal_handoff",
            Self::IncompleteContinuation => "incomplete_continuation",
            Self::ShortOriginalWindow => "short_original_window",
            Self::UnscoredResponse => "unscored_response",
            Self::BelowMargin => "below_margin",
            Self::Accepted => "accepted",
        }
    }
}

impl serde::Serialize for Verdict {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// A verdict, and the gain where the windows could be compared.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Decision {
    /// The outcome.
    pub verdict: Verdict,
    /// Mean agreement of the new window, minus that of the old. It is 0 where rounding could explain the difference.
    pub gain: Option<f64>,
}

impl Decision {
    /// Whether the bridge may be trained on. It says that agreement did not fall, and nothing of task success.
    pub fn accepted(&self) -> bool {
        self.verdict == Verdict::Accepted
    }

    /// Decides again by a gain of the caller's own. The gates come first: a trial that failed one keeps its verdict.
    /// For the others, a `gain` of NaN gives [`Verdict::UnscoredResponse`], and any other is held to the `margin`.
    pub fn with_gain(self, gain: f64, margin: f64) -> Self {
        match self.gain {
            None => self,
            Some(_) if gain.is_nan() => Self { verdict: Verdict::UnscoredResponse, gain: None },
            Some(_) => Self::of_gain(gain, margin),
        }
    }

    fn of_gain(gain: f64, margin: f64) -> Self {
        Self { verdict: if gain >= margin { Verdict::Accepted } else { Verdict::BelowMargin }, gain: Some(gain) }
    }
}

/// Judges one trial. `original` holds the agreement of the original trajectory's consecutive turns
/// from the trial's start; the first L + H of them are the old window, where L is the bridge's length.
///
/// ```
/// use frontier_opd::{AcceptOptions, Trial, accept_bridge};
///
/// let trial = Trial {
///     replay_succeeded: true,
///     nonterminal_handoff: true,
///     continuation_complete: true,
///     bridge: &[-0.25],
///     continuation: &[-0.5, -0.5, -0.75],
/// };
/// let decision = accept_bridge(&[-1.0; 4], &trial, &AcceptOptions::default())?;
/// assert!(decision.accepted());
/// assert_eq!(decision.gain, Some(0.5));
/// # Ok::<(), frontier_opd::Error>(())
/// ```
pub fn accept_bridge(original: &[f64], trial: &Trial, options: &AcceptOptions) -> Result<Decision> {
    check_margin(options)?;
    decide(original, trial, options).map_err(|cause| Error::Trial { trial: 0, cause })
}

/// Judges each `(start, trial)` against `rollouts`, the id and agreement of every student turn, in any order.
///
/// ```
/// use frontier_opd::{AcceptOptions, Trial, TurnId, Verdict, accept_trials};
///
/// let rollouts: Vec<_> = (0..4).map(|turn| (TurnId::new("boil", 0, turn), -1.0)).collect();
/// let trial = Trial {
///     replay_succeeded: true,
///     nonterminal_handoff: true,
///     continuation_complete: true,
///     bridge: &[-1.0],
///     continuation: &[-1.0; 3],
/// };
/// let trials = [(rollouts[0].0, trial), (rollouts[1].0, trial)];
/// let decisions = accept_trials(&rollouts, &trials, &AcceptOptions::default())?;
/// assert_eq!([decisions[0].verdict, decisions[1].verdict], [Verdict::Accepted, Verdict::ShortOriginalWindow]);
/// # Ok::<(), frontier_opd::Error>(())
/// ```
pub fn accept_trials<'a>(
    rollouts: &[(TurnId<'a>, f64)],
    trials: &[(TurnId<'a>, Trial)],
    options: &AcceptOptions,
) -> Result<Vec<Decision>> {
    check_margin(options)?;
    let turns = Turns::sorted(rollouts.len(), |row| &rollouts[row].0)?;
    let judge = |start: &TurnId<'a>, trial: &Trial| {
        let length = trial.bridge.len().saturating_add(options.continuation_horizon);
        let rows = turns.from(start, length).ok_or_else(|| format!("its start, {start}, is not in the rollouts"))?;
        let original: Vec<f64> = rows.iter().map(|&row| rollouts[row].1).collect();
        decide(&original, trial, options)
    };
    let numbered = trials.iter().enumerate();
    numbered.map(|(n, (start, trial))| judge(start, trial).map_err(|cause| Error::Trial { trial: n, cause })).collect()
}

fn check_margin(options: &AcceptOptions) -> Result<()> {
    match options.margin {
        margin if margin.is_finite() => Ok(()),
        margin => Err(Error::Argument(format!("the margin must be finite, not {margin}"))),
    }
}

fn decide(original: &[f64], trial: &Trial, options: &AcceptOptions) -> Result<Decision, String> {
    let (bridged, continued, horizon) = (trial.bridge.len(), trial.continuation.len(), options.continuation_horizon);
    if continued > horizon {
        return Err(format!("the continuation has {continued} responses, but the continuation horizon is {horizon}"));
    }
    if bridged == 0 && trial.replay_succeeded {
        return Err("the bridge is empty although the replay succeeded".into());
    }
    if let Some(limit) = options.bridge_horizon.filter(|&limit| bridged > limit) {
        return Err(format!("the bridge has {bridged} responses, but the bridge horizon is {limit}"));
    }
    for (name, window) in [("original", original), ("bridge", trial.bridge), ("continuation", trial.continuation)] {
        if let Some(turn) = window.iter().position(|value| !value.is_nan() && !(-MAX_SCORE..=0.0).contains(value)) {
            let value = window[turn];
            let fault = if value > 0.0 { "is positive, which no agreement is" } else { "is not a score" };
            return Err(format!("{name} response {turn}: agreement {value:?} {fault}"));
        }
    }

    let mut new = [trial.bridge, trial.continuation].concat();
    let mut old = original[..new.len().min(original.len())].to_vec();
    let verdict = match trial {
        _ if !trial.replay_succeeded => Verdict::ReplayFailed,
        _ if !trial.nonterminal_handoff => Verdict::TerminalHandoff,
        _ if !trial.continuation_complete || continued < horizon => Verdict::IncompleteContinuation,
        _ if old.len() < new.len() => Verdict::ShortOriginalWindow,
        _ if old.iter().chain(&new).any(|agreement| agreement.is_nan()) => Verdict::UnscoredResponse,
        _ => return Ok(Decision::of_gain(gain(&mut new, &mut old), options.margin)),
    };
    Ok(Decision { verdict, gain: None })
}

/// The difference of the windows' means, or exactly 0 if it may be nothing but rounding.
///
/// Without this, windows that are equal in exact arithmetic would be accepted or rejected by their last bit.
fn gain(new: &mut [f64], old: &mut [f64]) -> f64 {
    // Scoring rounds each token's gap to a multiple of 2^-32, which can move each window's mean by half of that.
    const GAP_ROUNDING: f64 = 1.0 / (1u64 << 32) as f64;
    // Then come two roundings to f64 in each agreement, and up to `turns + 2` in each window's mean.
    let largest = new.iter().chain(&*old).fold(0.0, |largest, agreement| agreement.abs().max(largest));
    let float_rounding = (new.len() + 4) as f64 * f64::EPSILON * largest;
    let gain = mean(new) - mean(old);
    if gain.abs() <= GAP_ROUNDING + float_rounding { 0.0 } else { gain }
}
