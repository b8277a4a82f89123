//! The evidence and the findings about scored responses. Nothing here reads: `dataset` brings the responses.
//! Start at `guard`, which lists the tests of the log-probs. `structure` has those of ids, turns and states.

mod alignment;
mod changes;
mod evidence;
mod filled_zeros;
mod findings;
mod groups;
mod guard;
mod hints;
mod padding;
pub(crate) mod scored;
mod screen;
mod structure;
mod token;
mod trials;
mod zero_sides;

use std::fmt;

pub(crate) use evidence::Evidence;
pub(crate) use findings::Findings;
pub use findings::{Finding, Kind};
use guard::Guard;
pub(crate) use scored::{Keep, Response, TrialRecord, Values};

use crate::base::text::counted;
use crate::{AcceptOptions, Fault, Result, SelectOptions, Setting, Side, Status, Wording};

/// What [`check`](crate::check::check) found. It prints as the command's text, and serialises as the command's JSON.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Checked {
    /// False if there is a fault: the data should not be trained on.
    pub passed: bool,
    /// The responses of the rollouts that could be read.
    pub responses: usize,
    /// Their active tokens.
    pub tokens: u64,
    /// The trials that could be read.
    pub trials: usize,
    /// Faults, and then notes.
    pub findings: Vec<Finding>,
}

impl Checked {
    /// The last line of the text.
    pub(crate) fn summary(&self) -> String {
        let faults = self.findings.iter().filter(|finding| finding.fault).count();
        let allowed: Vec<_> = self.findings.iter().filter(|finding| finding.allowed).cloned().collect();
        let (faults, notes) = (counted(faults, "fault"), counted(self.findings.len() - faults - allowed.len(), "note"));
        let allowed = allowance(&allowed);
        let trials = if self.trials > 0 { format!(" and {}", counted(self.trials, "trial")) } else { String::new() };
        let warning = if self.passed { "" } else { " Do not train on this data." };
        format!("Checked {}{trials}: {faults}, {notes}.{allowed}{warning}", counted(self.responses, "response"))
    }
}

/// What a summary adds about faults that were allowed, if there are any.
pub(crate) fn allowance(faults: &[Finding]) -> String {
    let named = |fault: &Finding| format!("{} ({})", fault.kind.name(), counted(fault.count, fault.unit));
    let named: Vec<_> = faults.iter().map(named).collect();
    if named.is_empty() { String::new() } else { format!(" Allowed: {}.", named.join(", ")) }
}

impl fmt::Display for Checked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.findings.iter().try_for_each(|finding| write!(f, "{finding}\n\n"))?;
        f.write_str(&self.summary())
    }
}

/// Adds every other finding to those that reading gave. `is_skipping` says that invalid responses are no fault.
pub(crate) fn examine(
    responses: &[Response],
    trials: &[TrialRecord],
    mut findings: Findings,
    is_skipping: bool,
    allowed: &[Kind],
    select: &SelectOptions,
    accept: &AcceptOptions,
) -> Result<Checked> {
    let has_ids = responses.iter().all(|response| response.labels.id().is_some());
    if findings.count(Kind::MissingLabel) == responses.len()
        && (has_ids || trials.is_empty())
        && have_same_labels(responses)
    {
        findings.reclassify(Kind::MissingLabel, Kind::ScoresOnly);
    }
    let guard = Guard::new(responses, trials);
    for response in guard.responses() {
        let kind = match response.status {
            Status::Empty => Kind::EmptyResponse,
            Status::Ok if response.agreement == 0.0 && !response.evidence.is_zero(Side::Student) => {
                Kind::IdenticalSides
            }
            status if status.is_invalid() && is_skipping => Kind::SkippedInvalid,
            _ => continue,
        };
        findings.add(kind, 1, &response.place, String::new);
    }
    guard.faults(&mut findings);
    guard.notes(&mut findings);
    findings.allow(allowed);
    let turns = structure::turns(responses, &mut findings);
    structure::eligibility(&turns, select, &mut findings)?;
    structure::state_key_granularity(&turns, &mut findings);
    structure::trials(&turns, trials, accept, &mut findings)?;
    if !findings.has_fault() && responses.iter().all(|response| response.status != Status::Ok) {
        findings.add_general(Kind::NoResponses, 1, || {
            format!("the rollouts have {}", counted(responses.len(), "response"))
        });
    }
    Ok(Checked {
        passed: !findings.has_fault(),
        responses: responses.len(),
        tokens: responses.iter().map(|response| u64::from(response.tokens)).sum(),
        trials: trials.len(),
        findings: findings.into_vec(),
    })
}

/// Whether all the responses have the same set of labels. A label that no row has was left out on purpose, as in a file
/// that is only to be scored. A label that only some rows lack was lost, which is a fault.
fn have_same_labels(responses: &[Response]) -> bool {
    let given = |Response { labels, .. }: &Response| {
        let names = [&labels.task, &labels.trajectory, &labels.state].map(Option::is_some);
        (names, labels.turn.is_some(), labels.valid_actions.is_some(), labels.replayable_prefix.is_some())
    };
    responses.windows(2).all(|pair| given(&pair[0]) == given(&pair[1]))
}

/// Why the guard refuses these responses, if it does.
pub(crate) fn refusal(rollouts: &[Response], trials: &[TrialRecord], allowed: &[Kind]) -> Option<Box<Fault>> {
    let finding = suspect_faults(rollouts, trials).into_iter().find(|finding| !allowed.contains(&finding.kind))?;
    let ways_on = [Setting::Allow(finding.kind.name()), Setting::AllowSuspect];
    let fault = finding.into_fault().advise("To list every finding, run", [Setting::Check]);
    Some(fault.advise("To go on regardless, pass", ways_on))
}

/// The faults that the guard looks for.
pub(crate) fn suspect_faults(rollouts: &[Response], trials: &[TrialRecord]) -> Vec<Finding> {
    let mut findings = Findings::new(Wording::default());
    Guard::new(rollouts, trials).faults(&mut findings);
    findings.into_vec().into_iter().filter(|finding| finding.fault).collect()
}

/// What the user must be told of these responses although it stops nothing: one message for each of [`Kind::WARNED`].
pub fn warnings(rollouts: &[Response], trials: &[TrialRecord]) -> Vec<Box<Fault>> {
    let mut findings = Findings::new(Wording::default());
    Guard::new(rollouts, trials).warnings(&mut findings);
    let warned = findings.into_vec().into_iter().filter(|finding| Kind::WARNED.contains(&finding.kind));
    warned.map(Finding::into_fault).collect()
}

/// The note that says why the guard could not judge whether the sides of these rollouts describe the same tokens.
/// It is `None` if they clearly do, and if the guard has found a fault in them.
pub fn unjudged_alignment(rollouts: &[Response]) -> Option<Finding> {
    let guard = Guard::new(rollouts, &[]);
    let [mut doubts, mut faults] = [(); 2].map(|()| Findings::new(Wording::default()));
    guard.doubts(&mut doubts);
    let doubt = doubts.into_vec().pop()?;
    guard.faults(&mut faults);
    (!guard::are_sides_at_fault(&faults)).then_some(doubt)
}
