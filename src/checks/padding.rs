//! Padding that is scored, because nothing leaves it out.
//!
//! A run of zeros at the end of a row may be padding, but it is also what two sure models give to a learned format or
//! a loop. So what the record says outright comes first: its token ids, and then its mask or lengths. Only rows that
//! say nothing are refused on how they look.

use std::ops::Range;

use hashbrown::HashSet;
use serde::{Deserialize, Serialize};

use super::findings::{Findings, Kind};
use super::groups::Member;
use super::token::{MARKER, SIDES, TOO_UNLIKELY_TO_SAMPLE, Token, share};
use crate::records::Ends;

/// How many tokens beside a run show whether it begins abruptly.
const TOKENS_BESIDE: usize = 16;
/// A run begins abruptly if at most this share of those tokens have its value already.
const MOST_ALIKE_BESIDE: f32 = 0.34;
/// It takes this many rows with a run to show a pattern. If the runs also have this many different lengths, they are
/// not the fixed opening or ending of a response format.
const FEWEST_ROWS: usize = 4;
/// Among the responses that are as long as some row with a run, at least this share must have a run. Padding is on most
/// rows of its width, whereas few responses loop until they hit a length limit.
const LEAST_SHARE_PADDED: f32 = 0.33;
/// A trainer pads a whole batch to one width. So at least this share of the rows with a run must be exactly as wide as
/// the previous such row.
const LEAST_SHARE_AS_WIDE: f32 = 0.6;
/// A run of this many tokens is too long for the usual ending of a format.
const LONG_RUN_TOKENS: u32 = 32;

/// The tokens at the ends of a response that repeat a value which padding could have.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct EndRun {
    pub tokens: u32,
    /// Whether most of them are at the start.
    is_leading: bool,
    look: Look,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Look {
    /// Both sides hold a marker, such as -100. That is padding, whatever the record says.
    Marker,
    /// It is padding if other rows are filled out in the same way.
    Filler,
    /// A model wrote it.
    Written,
}

fn is_unwritten(token: Token) -> bool {
    SIDES.iter().all(|&side| token.of(side) >= TOO_UNLIKELY_TO_SAMPLE)
}

/// How many of the first tokens repeat a value that padding could have: on each side, 0 or a marker.
#[inline(always)]
fn run_length(tokens: impl Iterator<Item = Token> + Clone) -> usize {
    let could_pad = |&token: &Token| {
        is_unwritten(token) || SIDES.iter().all(|&side| token.of(side) == 0 || token.of(side) >= MARKER)
    };
    let Some(first) = tokens.clone().next().filter(could_pad) else { return 0 };
    let length = tokens.take_while(|&token| token == first).count();
    if length >= Ends::SHORTEST_RUN { length } else { 0 }
}

/// Returns the range of a response's tokens that lies between the runs at its ends, and what those runs look like.
#[inline(always)]
pub(super) fn split_off_runs(tokens: &[Token], ends: Ends) -> (Range<usize>, Option<EndRun>) {
    let (forwards, backwards) = (tokens.iter().copied(), tokens.iter().copied().rev());
    let (leading, trailing) = (run_length(forwards.clone()), run_length(backwards.clone()));
    // A response that is all one value has no end to fill out. Other tests judge it.
    if leading + trailing == 0 || leading == tokens.len() {
        return (0..tokens.len(), None);
    }
    let is_leading = leading > trailing;
    let look = match is_leading {
        true => look(forwards, leading, ends.equal_ids.map(|[at_start, _]| at_start as usize)),
        false => look(backwards, trailing, ends.equal_ids.map(|[_, at_end]| at_end as usize)),
    };
    (leading..tokens.len() - trailing, Some(EndRun { tokens: (leading + trailing) as u32, is_leading, look }))
}

/// Judges the run that is the first `length` of `tokens`. The first `equal_ids` of them have the same token id.
fn look(tokens: impl Iterator<Item = Token> + Clone, length: usize, equal_ids: Option<usize>) -> Look {
    let value = tokens.clone().next().expect("a run has tokens");
    if is_unwritten(value) {
        return Look::Marker;
    }
    let is_filler = match equal_ids {
        // Padding repeats one id, so ids that vary are text. The end token may have the padding's id, but an id that
        // repeats further back than that is a loop, which the models grew sure of as it went on.
        Some(equal_ids) => (Ends::SHORTEST_RUN..=length + 1).contains(&equal_ids),
        // Models grow sure by degrees, so their zeros are common before the last run of them.
        None => {
            let beside = tokens.skip(length).take(TOKENS_BESIDE);
            share(beside.clone().filter(|&token| token == value).count(), beside.count()) <= MOST_ALIKE_BESIDE
        }
    };
    if is_filler { Look::Filler } else { Look::Written }
}

/// A response with a run at an end.
#[derive(Clone, Copy)]
struct Row<'a> {
    member: Member<'a>,
    run: EndRun,
}

impl Row<'_> {
    fn width(&self) -> u32 {
        self.member.response.tokens
    }
}

/// Finds rows that were filled out. Zeros that a mask or lengths call active get a warning, and never a refusal.
pub(super) fn find(members: &[Member], findings: &mut Findings) {
    let rows = members.iter().filter_map(|&member| Some(Row { member, run: member.evidence().end_run? }));
    let fillers: Vec<Row> = rows.clone().filter(|row| row.run.look == Look::Filler).collect();
    let is_pattern = fill_a_common_width(&fillers, members);
    for Row { member, run } in rows {
        let kind = match run.look {
            Look::Marker => Kind::UnmaskedPadding,
            Look::Filler if is_pattern && member.evidence().ends.are_stated => Kind::PossiblePadding,
            Look::Filler if is_pattern => Kind::UnmaskedPadding,
            Look::Filler | Look::Written => continue,
        };
        findings.add(kind, 1, &member.response.place, || {
            let (padding, width) = (run.tokens, member.response.tokens);
            format!("{padding} of its {width} active tokens look like padding: one value on each side, at an end")
        });
    }
}

/// Whether the runs fill their rows out to a common width. A format's sure ending also makes a run, but at any width.
fn fill_a_common_width<'a>(fillers: &[Row<'a>], members: &[Member]) -> bool {
    let mut seen = HashSet::new();
    let is_no_copy = |row: &&Row<'a>| seen.insert((row.width(), &row.member.evidence().sample));
    let rows: Vec<Row> = fillers.iter().filter(is_no_copy).copied().collect();
    if rows.len() < FEWEST_ROWS || could_be_a_format(&rows) {
        return false;
    }
    let widths: HashSet<u32> = rows.iter().map(Row::width).collect();
    let of_those_widths = members.iter().filter(|member| widths.contains(&member.tokens())).count();
    // Two neighbours with the same task, width and run length may be one response that the agent repeated, with
    // slightly different values. Their equal width is no sign of padding, so such pairs are left out.
    let size = |row: &Row<'a>| (row.member.task, row.width(), row.run.tokens);
    let pairs = || rows.windows(2).filter(|pair| pair[0].member.task.is_none() || size(&pair[0]) != size(&pair[1]));
    let as_wide = pairs().filter(|pair| pair[0].width() == pair[1].width()).count();
    share(fillers.len(), of_those_widths) >= LEAST_SHARE_PADDED
        && share(as_wide, pairs().count()) >= LEAST_SHARE_AS_WIDE
}

/// Whether the runs could be fixed text that both models are sure of, such as the boilerplate of a tool call. They must
/// have fewer than [`FEWEST_ROWS`] different lengths. Also, either one of those lengths is short, or every run opens
/// its response and only a few tokens follow it.
fn could_be_a_format(rows: &[Row]) -> bool {
    let lengths: HashSet<u32> = rows.iter().map(|row| row.run.tokens).collect();
    let is_short = lengths.iter().any(|&length| length < LONG_RUN_TOKENS);
    let is_opening = rows.iter().all(|row| row.run.is_leading && row.member.evidence().sample.len() < TOKENS_BESIDE);
    lengths.len() < FEWEST_ROWS && (is_short || is_opening)
}
