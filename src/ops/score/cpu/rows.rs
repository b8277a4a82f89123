//! The pass for any layout: one response after another, a segment at a time.
//!
//! It is the plain algorithm but for its prefetching. Long padding should never be fetched, so values cannot be asked
//! for until their mask is known. Segments therefore wait in a short queue between their reading and their adding, and
//! while the oldest is added the newest is prefetched.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::gaps::GapWriter;
use super::load::{SEGMENT_STEPS, SEGMENT_TOKENS, STEP_TOKENS, ahead_tokens};
use super::read::{Inputs, Segment};
use super::sums::{Order, Sums, Totals, floor_for};
use crate::DType::{self, BF16};
use crate::base::batch::Span;
use crate::base::simd::dispatch;
use crate::ops::score::output::Slots;

/// Only short responses need this many segments to get [`ahead_tokens`] ahead.
const QUEUE_SEGMENTS: usize = 16;

/// A segment in the queue.
#[derive(Clone, Copy)]
#[repr(align(128))]
struct Queued<'a> {
    segment: Segment<'a>,
    ends_response: bool,
}

impl Queued<'_> {
    const EMPTY: Self = Self { segment: Segment::EMPTY, ends_response: false };
}

/// Scores these responses, which span so many `tokens`. Returns the slots of those that may hold a bad value.
pub(super) fn score(
    inputs: &Inputs,
    responses: Range<usize>,
    tokens: usize,
    slots: &mut Slots,
    gaps: Option<&mut GapWriter>,
) -> Vec<usize> {
    dispatch_dtypes!(inputs.level, inputs.dtypes, (simd, dtypes) => {
        score_as(simd, dtypes, inputs, responses, tokens, slots.reborrow(), gaps)
    })
}

#[inline(always)]
fn score_as<S: Simd>(
    simd: S,
    dtypes: [DType; 2],
    inputs: &Inputs,
    responses: Range<usize>,
    tokens: usize,
    mut slots: Slots,
    mut gaps: Option<&mut GapWriter>,
) -> Vec<usize> {
    let floor = floor_for(tokens);
    let segment_tokens = (tokens / responses.len()).clamp(1, SEGMENT_TOKENS);
    let lead = (ahead_tokens::<S>() / segment_tokens).min(QUEUE_SEGMENTS - 1);
    let mut reader = Reader { rest: inputs.batch.span(responses.start), responses };
    let mut queue = [Queued::EMPTY; QUEUE_SEGMENTS];
    let mut suspects = Vec::new();
    // The response that is being added: its slot, its totals so far, and whether its values have all been good.
    let (mut slot, mut totals, mut is_good) = (0, Totals::default(), true);
    // Once a bf16 value is above 0 there are likely more, so the cheaper arithmetic is not tried again in this job.
    let mut has_positive_bf16 = false;

    // For the first `lead` turns the oldest segment is an empty one, while the queue fills.
    for turn in 0.. {
        let (oldest, newest) = (turn % QUEUE_SEGMENTS, (turn + lead) % QUEUE_SEGMENTS);
        reader.read(dtypes, inputs, &mut queue[newest]);
        let (Queued { segment, ends_response }, later) = (&queue[oldest], &queue[newest].segment);

        let mut added = None;
        if !has_positive_bf16 {
            added = add(simd, dtypes, Order::Any, floor, segment, later);
        }
        if added.is_none() && dtypes == [BF16; 2] {
            added = add_positive_bf16(inputs, floor, segment, later);
            has_positive_bf16 |= added.is_some();
        }
        totals = totals.plus(added.unwrap_or_default());
        is_good &= added.is_some() & !segment.has_bad_mask;
        if let Some(gaps) = &mut gaps {
            gaps.write(segment);
        }

        if *ends_response {
            slots.set(slot, totals.scores());
            if !is_good {
                suspects.push(slot);
            }
            (slot, totals, is_good) = (slot + 1, Totals::default(), true);
            if slot == slots.status.len() {
                break;
            }
        }
    }
    suspects
}

/// A segment's totals, or None if a value is out of bounds. Meanwhile a `later` segment is prefetched.
#[inline(always)]
fn add<S: Simd>(
    simd: S,
    dtypes: [DType; 2],
    order: Order,
    floor: f32,
    segment: &Segment,
    later: &Segment,
) -> Option<Totals> {
    let (values, later_values) = (segment.values(dtypes), later.values(dtypes));
    let (mut sums, mut totals) = (Sums::new(simd, floor), Totals::default());
    // All of a segment is fetched, or none: memory is slower to skip a few lines than to read them.
    let wanted_steps = if later.active_steps == 0 { 0 } else { later.steps };
    let steps = SEGMENT_STEPS - (segment.active_steps | wanted_steps).leading_zeros() as usize;
    for step in 0..steps {
        let (values, active) = (values.step(step), segment.active[step]);
        // If the later step is not wanted, this one is asked for again, which costs less than a branch.
        let wanted = if wanted_steps >> step & 1 == 1 { later_values.step(step) } else { values };
        // A whole step needs no mask, and the end of a response may need only half a step.
        if active == u64::MAX {
            sums.add(
                order,
                values,
                STEP_TOKENS,
                None,
                #[inline(always)]
                |added, _| wanted.prefetch_up_to([added; 2]),
            );
            totals.count(STEP_TOKENS, active);
        } else if active >> (STEP_TOKENS / 2) != 0 {
            sums.add(
                order,
                values,
                STEP_TOKENS,
                Some(active),
                #[inline(always)]
                |added, _| wanted.prefetch_up_to([added; 2]),
            );
            totals.count(STEP_TOKENS, active);
        } else {
            wanted.prefetch();
            if active != 0 {
                sums.add(order, values, STEP_TOKENS / 2, Some(active), |_, _| {});
                totals.count(STEP_TOKENS / 2, active);
            }
        }
    }
    (totals.signed, totals.positive) = (sums.signed.reduce_sum(), sums.positive.reduce_sum());
    sums.within_bounds().then_some(totals)
}

/// The same for bf16 values that may be a little above 0, which [`Order::Any`] does not take.
#[inline(never)]
fn add_positive_bf16(inputs: &Inputs, floor: f32, segment: &Segment, later: &Segment) -> Option<Totals> {
    dispatch!(inputs.level, simd => add(simd, [BF16; 2], Order::Tokens, floor, segment, later))
}

/// Cuts responses into segments.
struct Reader {
    /// The responses that are not wholly read.
    responses: Range<usize>,
    /// What is left to read of the first of them.
    rest: Span,
}

impl Reader {
    /// Reads the next segment that is more than padding, or that ends a response. Once all is read, it has no steps.
    #[inline(always)]
    fn read<'a>(&mut self, dtypes: [DType; 2], inputs: &'a Inputs, next: &mut Queued<'a>) {
        if self.responses.is_empty() {
            *next = Queued::EMPTY;
            return;
        }
        loop {
            inputs.read(dtypes, self.rest, &mut next.segment);
            next.ends_response = self.rest.len <= SEGMENT_TOKENS;
            if next.ends_response {
                self.responses.start += 1;
                if !self.responses.is_empty() {
                    self.rest = inputs.batch.span(self.responses.start);
                }
                return;
            }
            self.rest.start += SEGMENT_TOKENS;
            self.rest.len -= SEGMENT_TOKENS;
            if next.segment.active_steps != 0 || next.segment.has_bad_mask {
                return;
            }
        }
    }
}
