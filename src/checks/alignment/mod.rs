//! Whether the two sides describe the same tokens.
//!
//! A poor correlation is never a fault by itself, since a weak student is rightly unlike its teacher. There must also
//! be something that right data cannot show: a shift that fits far better, impossible leads, independent sides, or one
//! of the findings of `placeholders`.
//!
//! A side's lead is the mean of `max(its log-prob - the other side's, 0)` over the tokens. A token is distinct if the
//! shapes around it (see `token::shape`) have not been seen before, so a loop's repeats are not distinct.

mod lag;
mod placeholders;
mod survey;
mod wording;

use survey::{Measures, SLICES, Survey};

use super::changes::APART;
use super::findings::Kind;
use super::groups::Group;
use super::token::WINDOW;
use crate::Side;

/// Fewer distinct tokens than this can all come from one short response that drifts as it is repeated.
const FEWEST_DISTINCT: u32 = 40;

/// A shift must fit better than the sides as they are by this many standard errors.
const SHIFT_Z: f32 = 5.5;
/// A shift that fits better by this many standard errors gets a note. The sides are said to be aligned only if their
/// correlation is this many standard errors above 0.
const NOTE_Z: f32 = 4.0;
/// The best shift's likeness must beat that of the next best by this much. Periodic text fits several equally.
const LEAST_LEAD_OVER_NEXT: f32 = 0.25;

/// On tokens that one model sampled, no other model's log-prob can lead by more than 1/e on average, whatever its
/// strength or its context: the sum of `p * ln(q / p)` over the tokens where `q > p` is at most that.
const MOST_LEAD: f32 = 1.0 / std::f32::consts::E;
/// The lead must be above that bound by this many standard errors.
const LEAD_Z: f32 = 4.5;

/// Sides are independent if they correlate by no more than this, over this many distinct tokens.
const INDEPENDENT: f32 = 0.1;
const FEWEST_DISTINCT_IF_INDEPENDENT: u32 = 200;
/// A weak student is independent of its teacher too, but it mostly leads. So each side's mean lead must be at least
/// this share of the other's.
const LEAST_BALANCE: f32 = 0.33;

/// How surely one shift of the teacher fits better than the sides as they are, in standard errors.
fn shift_z_score(measures: &Measures) -> f32 {
    match measures.lag {
        Some(lag) if lag.lead_over_next >= LEAST_LEAD_OVER_NEXT => {
            measures.z_score(lag.likeness - measures.correlation.max(0.0))
        }
        _ => 0.0,
    }
}

/// Whether each side leads the other by more than it could if the other had sampled these tokens.
fn has_impossible_leads(measures: &Measures) -> bool {
    measures.z_score(measures.smaller_lead - MOST_LEAD) >= LEAD_Z
}

/// Whether the sides find different tokens hard. This catches misaligned strong models, which have too few hard tokens
/// to break the bound on leads. When such models are aligned, their few hard tokens are the same ones.
fn are_independent(measures: &Measures) -> bool {
    measures.distinct_tokens >= FEWEST_DISTINCT_IF_INDEPENDENT
        && measures.correlation <= INDEPENDENT
        && measures.balance >= LEAST_BALANCE
}

fn is_fault(measures: &Measures, group: &Group) -> bool {
    // Responses that were picked for a low correlation have one by construction.
    let is_unrelated = has_impossible_leads(measures) || (!group.is_picked && are_independent(measures));
    measures.are_apart() && (is_unrelated || shift_z_score(measures) >= SHIFT_Z)
}

/// Finds sides that describe different tokens, in responses that `author` wrote.
pub(super) fn fault(group: &Group, author: Side) -> Option<(Kind, String)> {
    let survey = Survey::new(&group.rows);
    let whole = survey.measure(0..SLICES);
    if let Some(cause) = placeholders::find(group, &whole, author) {
        return Some((Kind::UnrelatedSides, format!("the sides are unrelated: {cause}")));
    }
    let worst = Some(survey.worst()).filter(|slices| slices.len() < SLICES).map(|slices| survey.measure(slices));
    let found = worst.into_iter().chain([whole]).find(|measures| is_fault(measures, group))?;
    Some(wording::cause(&found, group, &survey))
}

/// For a group in which [`fault`] found nothing, a note that says why its alignment is still in doubt. Returns `None`
/// if the sides are clearly aligned.
pub(super) fn doubt(group: &Group) -> Option<(Kind, String)> {
    let survey = Survey::new(&group.rows);
    let (whole, worst) = (survey.measure(0..SLICES), survey.measure(survey.worst()));
    if shift_z_score(&worst) >= NOTE_Z {
        return Some((Kind::PossibleShift, wording::cause(&worst, group, &survey).1));
    }
    let cause = if whole.correlation >= APART && whole.z_score(whole.correlation) >= NOTE_Z {
        return None;
    } else if whole.distinct_tokens == 0 {
        format!("no response has {WINDOW} active tokens")
    } else if whole.distinct_tokens < FEWEST_DISTINCT || whole.correlation >= APART {
        "there are too few tokens, once repeats are set aside".into()
    } else {
        format!("the sides correlate by only {:.2}, as with a weak student", whole.correlation)
    };
    Some((Kind::UnknownAlignment, cause))
}
