//! Cuts a host batch into runs of responses, each with its own part of the outputs.

use std::ops::Range;

use super::output::{Slots, take};
use crate::base::batch::Layout;
use crate::{HostBatch, Scores};

pub(crate) struct Job<'a> {
    pub responses: Range<usize>,
    /// Tokens that those responses span.
    pub tokens: usize,
    pub slots: Slots<'a>,
    /// The gaps of those responses' rows or, in a packed batch, of their tokens.
    pub gaps: Option<&'a mut [u8]>,
}

/// Runs of at most `tokens` tokens and `responses` responses. A longer response is a run of its own.
pub(crate) fn split<'a>(
    batch: &'a HostBatch,
    scores: &'a mut Scores,
    mut gaps: Option<&'a mut [u8]>,
    tokens: usize,
    responses: usize,
) -> impl Iterator<Item = Job<'a>> + Send {
    let mut slots = scores.slots();
    let mut next = 0;
    std::iter::from_fn(move || {
        let first = next;
        let limit = batch.responses().min(first + responses);
        if first == limit {
            return None;
        }
        let mut spanned = batch.span(first).len;
        next += 1;
        match batch.layout {
            Layout::Rows => {
                next = limit.min(first + (tokens / spanned.max(1)).max(1));
                spanned *= next - first;
            }
            Layout::Offsets(offsets) => {
                let until = |end| (offsets.integer(0, end) - offsets.integer(0, first)) as usize;
                for stride in (0..=responses.ilog2()).rev().map(|power| 1 << power) {
                    if next + stride <= limit && until(next + stride) <= tokens {
                        next += stride;
                    }
                }
                spanned = until(next);
            }
            Layout::Lengths(_) | Layout::Spans(_) => {}
        }
        while next < limit
            && let with_next = spanned + batch.span(next).len
            && with_next <= tokens
        {
            (spanned, next) = (with_next, next + 1);
        }
        let packed = matches!(batch.layout, Layout::Offsets(_));
        let cells = if packed { spanned } else { (next - first) * batch.student.columns };
        let gaps = gaps.as_mut().map(|gaps| take(gaps, cells * batch.gap_dtype().size()));
        Some(Job { responses: first..next, tokens: spanned, slots: slots.take(next - first), gaps })
    })
}

/// Splits off the gaps of the next response, `len` tokens long, and zeroes the padding after them.
#[inline(always)]
pub(crate) fn take_gaps<'a>(batch: &HostBatch, gaps: &mut &'a mut [u8], len: usize) -> &'a mut [u8] {
    let size = batch.gap_dtype().size();
    let own = take(gaps, len * size);
    if matches!(batch.layout, Layout::Lengths(_)) {
        take(gaps, (batch.student.columns - len) * size).fill(0);
    }
    own
}
