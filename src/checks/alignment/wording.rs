//! Names the likeliest cause of a misalignment that has been found. Nothing here decides whether there is one.

use std::ops::{Range, RangeInclusive};

use super::NOTE_Z;
use super::lag::Lag;
use super::survey::{Measures, SLICES, Survey};
use crate::base::text::counted;
use crate::checks::findings::Kind;
use crate::checks::groups::Group;
use crate::checks::token::{Token, WINDOW};

/// A lag is named if it gives this likeness, and beats the next best by [`NAMED_LEAD_OVER_NEXT`].
const NAMED_LIKENESS: f32 = 0.3;
const NAMED_LEAD_OVER_NEXT: f32 = 0.15;
/// A drift is a shift of a token or two that begins partway through a response, at a different place in each. It is
/// looked for in the last two slices, where it has begun in the most responses.
const ENDS: Range<usize> = SLICES - 2..SLICES;
const DRIFTS: RangeInclusive<isize> = -2..=2;
/// The lag is also measured separately in up to this many responses, of at least [`SHORTEST_ROW`] tokens each.
const ROWS_ASKED: usize = 32;
const SHORTEST_ROW: usize = 2 * WINDOW;
/// A response's own lag is clear at this many standard errors, and always at [`PLAIN_LIKENESS`].
const OWN_LAG_Z: f32 = 3.0;
const PLAIN_LIKENESS: f32 = 0.8;
/// One in this many of those lags is left out at each extreme, as it may be chance.
const LAGS_PER_OUTLIER: usize = 8;
/// A correlation this low suggests a shift of one token. A rise in surprise is usually followed by a fall, so such a
/// shift pairs one side's rises with the other's falls.
const ONE_TOKEN_OFF: f32 = -0.3;

/// The kind of finding and its particulars, for the slices of `group` that `found` measures.
pub(super) fn cause(found: &Measures, group: &Group, survey: &Survey) -> (Kind, String) {
    let (place, correlation) = (place(&found.slices, group), found.correlation);
    let shift = one_lag(found, &place).or_else(|| drift(survey, &place)).or_else(|| own_lags(group, &place));
    if let Some(particulars) = shift {
        return (Kind::ShiftedTeacher, particulars);
    }
    let figures = format!("they correlate by {correlation:.2}");
    if correlation <= ONE_TOKEN_OFF {
        return (Kind::ShiftedTeacher, format!("the sides are likely one token off{place}: {figures}"));
    }
    (Kind::UnrelatedSides, format!("the sides are unrelated{place}: {figures}, and no shift mends that"))
}

/// Where in the responses the slices are, as the end of a sentence.
fn place(slices: &Range<usize>, group: &Group) -> String {
    if let Some(stretch_start) = group.start {
        let token = stretch_start + slices.start * group.rows[0].len() / SLICES;
        return if token == 0 { String::new() } else { format!(" from about active token {token}") };
    }
    let (is_from_start, is_to_end) = (slices.start <= 1, slices.end >= SLICES - 1);
    let [from, to] = [slices.start, slices.end].map(|slice| 100 * slice / SLICES);
    match group.evidence.iter().find_map(|evidence| evidence.stretch.as_ref()) {
        _ if is_from_start && is_to_end => String::new(),
        Some(stretch) if slices.start > 0 && stretch.start > 0 => {
            format!(" from partway through each response, such as from about active token {}", stretch.start)
        }
        _ if is_to_end => format!(" from about {from}% of the way through each response"),
        _ => format!(" from about {from}% to {to}% of the way through each response"),
    }
}

/// Says the lag and the figures that show it, if all the responses have the same one.
fn one_lag(measures: &Measures, place: &str) -> Option<String> {
    let Lag { tokens, likeness, lead_over_next } = measures.lag?;
    let is_clear =
        likeness >= NAMED_LIKENESS && lead_over_next >= NAMED_LEAD_OVER_NEXT && measures.z_score(likeness) >= NOTE_Z;
    is_clear.then(|| {
        let entry = format!("teacher[i {} {}]", if tokens > 0 { '+' } else { '-' }, tokens.abs());
        let figures = format!("{likeness:.2}, and teacher[i] by {:.2}", measures.correlation);
        format!("the teacher is {}{place}; {entry} correlates with student[i] by {figures}", lateness(tokens))
    })
}

fn drift(survey: &Survey, place: &str) -> Option<String> {
    let ends = survey.measure(ENDS);
    DRIFTS.contains(&ends.lag?.tokens).then(|| one_lag(&ends, place))?
}

/// Says the range of the lags, if at least half of the responses have a clear one of their own.
fn own_lags(group: &Group, place: &str) -> Option<String> {
    let rows = group.evidence.iter().map(|evidence| evidence.worst_tokens());
    let rows: Vec<_> = rows.filter(|row| row.len() >= SHORTEST_ROW).take(ROWS_ASKED).collect();
    let mut lags: Vec<isize> = rows.iter().filter_map(|row| own_lag(row)).collect();
    if lags.is_empty() || 2 * lags.len() < rows.len() {
        return None;
    }
    lags.sort_unstable();
    let outliers = lags.len() / LAGS_PER_OUTLIER;
    let [least, most] = [lags[outliers], lags[lags.len() - 1 - outliers]].map(lateness);
    let lag = if least == most { least } else { format!("at a lag that varies by response, from {least} to {most}") };
    Some(format!("the teacher is {lag}{place}"))
}

fn own_lag(row: &[Token]) -> Option<isize> {
    let lag = Lag::best((1..row.len()).map(|at| (row, at)));
    let least_likeness = (OWN_LAG_Z / (row.len() as f32).sqrt()).clamp(NAMED_LIKENESS, PLAIN_LIKENESS);
    (lag.tokens != 0 && lag.likeness >= least_likeness).then_some(lag.tokens)
}

/// A lag in words, such as "3 tokens late".
fn lateness(tokens: isize) -> String {
    let distance = if tokens.abs() == 1 { "one token".into() } else { counted(tokens.unsigned_abs(), "token") };
    format!("{distance} {}", if tokens > 0 { "late" } else { "early" })
}
