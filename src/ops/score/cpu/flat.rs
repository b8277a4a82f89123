//! The pass for short responses that lie end to end. It has no branch on any response's length.
//!
//! A segment is added across the ends of responses, and the running totals are kept at every token. Each response that
//! ends in the segment is then the totals at its end, less those at the end of the response before it.
//! The totals are wrapping integers, so that difference is exact, whatever the other responses hold.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::gaps::GapWriter;
use super::group::{Ends, Group};
use super::load::{SEGMENT_STEPS, SEGMENT_TOKENS, STEP_TOKENS, SegmentValues, ahead_tokens, low_bits};
use super::read::{Inputs, Segment};
use super::sums::{Order, Sums, floor_for};
use crate::base::batch::{Layout, Span};
use crate::ops::score::output::Slots;
use crate::{DType, HostBatch};

/// How much further ahead the teacher's values are prefetched than the student's. Fetched at the same place, two arrays
/// that were filled together, as packing fills them, measure up to 15% slower.
const STAGGER_TOKENS: usize = 512;
/// The most lanes that a vector of sums has.
const MAX_LANES: usize = 8;

/// Where the batch's responses end, if this pass is the better one for so many of them, which span so many `tokens`.
pub(super) fn ends_if_suited<'a>(batch: &HostBatch<'a>, responses: usize, tokens: usize) -> Option<Ends<'a>> {
    let is_bf16 = [batch.student.dtype, batch.teacher.dtype] == [DType::BF16; 2];
    // The pass over rows gains sooner where it has padding to skip, or its cheaper arithmetic for bf16.
    let is_short = match batch.layout {
        Layout::Lengths(_) => (1..=STEP_TOKENS).contains(&batch.student.columns),
        _ if batch.mask.is_some() || is_bf16 => tokens < responses * 128,
        _ => tokens < responses * 512,
    };
    Ends::of(batch).filter(|_| is_short)
}

/// Scores these responses. Returns the slots of those that may hold a bad value.
pub(super) fn score(
    inputs: &Inputs,
    ends: Ends,
    responses: Range<usize>,
    slots: &mut Slots,
    gaps: Option<&mut GapWriter>,
) -> Vec<usize> {
    dispatch_dtypes!(inputs.level, inputs.dtypes, (simd, dtypes) => {
        score_as(simd, dtypes, inputs, ends, responses, slots, gaps)
    })
}

#[inline(always)]
fn score_as<S: Simd>(
    simd: S,
    dtypes: [DType; 2],
    inputs: &Inputs,
    ends: Ends,
    responses: Range<usize>,
    slots: &mut Slots,
    mut gaps: Option<&mut GapWriter>,
) -> Vec<usize> {
    let batch = inputs.batch;
    let has_lengths = matches!(batch.layout, Layout::Lengths(_));
    let has_mask = batch.mask.is_some() || has_lengths;
    let first_token = ends.start_of(responses.start);
    let tokens = ends.start_of(responses.end) - first_token;
    let floor = floor_for(tokens);
    let mut group = Group::new(ends, responses, has_mask);
    let mut running = Running { signed: [0; _], positive: [0; _], active_before: [0; _] };
    let mut segment = Segment::EMPTY;
    let mut suspects: Vec<usize> = Vec::new();

    // Even a job of no tokens has a segment, in which its responses end.
    for tokens_before in (0..tokens.max(1)).step_by(SEGMENT_TOKENS) {
        let rest = Span { row: 0, start: first_token + tokens_before, len: tokens - tokens_before };
        inputs.read(dtypes, rest, &mut segment);
        if has_lengths {
            cut_to_lengths(batch, &mut segment);
        }
        let is_good = running.fill(simd, dtypes, &segment, floor);
        let first_slot = group.ended();
        while running.end_responses(simd, &segment, &mut group) {
            group.score(inputs.level, slots);
        }
        if !is_good || segment.has_bad_mask {
            // The segment may also hold the start of the first response that has not ended.
            let first_new = suspects.last().map_or(0, |last| last + 1).max(first_slot);
            suspects.extend(first_new..slots.status.len().min(group.ended() + 1));
        }
        if let Some(gaps) = &mut gaps {
            gaps.write(&segment);
        }
    }
    group.score_the_rest(slots);
    suspects
}

/// Clears the bits of a segment's tokens that lie past the lengths of their rows. Its `active_steps` stay as they are.
#[inline(never)]
fn cut_to_lengths(batch: &HostBatch, segment: &mut Segment) {
    let (rows, columns) = batch.shape();
    // A bit for each token at which padding starts or stops. The last word takes those that lie past the segment.
    let mut edges = [0u64; SEGMENT_STEPS + 1];
    for row in segment.cell / columns..rows.min((segment.cell + SEGMENT_TOKENS).div_ceil(columns)) {
        for column in [batch.span(row).len, columns] {
            let token = (row * columns + column).saturating_sub(segment.cell).min(SEGMENT_TOKENS);
            edges[token / STEP_TOKENS] ^= 1 << (token % STEP_TOKENS);
        }
    }
    // A token is padding if the edges up to it are odd in number.
    let mut starts_in_padding = 0;
    for (active, edges) in segment.active.iter_mut().zip(edges) {
        let padding = [1, 2, 4, 8, 16, 32].iter().fold(edges ^ starts_in_padding, |bits, shift| bits ^ bits << shift);
        *active &= !padding;
        starts_in_padding = padding >> (STEP_TOKENS - 1);
    }
}

/// The job's running totals at every token of a segment.
#[repr(C, align(64))]
struct Running {
    /// The vectors of [`Sums`] as they grow, stored one after another. The first is from before the segment.
    ///
    /// With 4 lanes, entry `4 + t` is token `t`'s lane just after that token was added. So entries `t` to `t + 3` are
    /// the latest state of each lane before token `t`, for any `t`, and they add up to the running sum there.
    signed: [u64; MAX_LANES + SEGMENT_TOKENS],
    positive: [u64; MAX_LANES + SEGMENT_TOKENS],
    /// For each step, how many of the job's tokens before it are active.
    active_before: [u64; SEGMENT_STEPS + 1],
}

impl Running {
    /// Adds up a segment. Returns whether its values were all good.
    #[inline(always)]
    fn fill<S: Simd>(&mut self, simd: S, dtypes: [DType; 2], segment: &Segment, floor: f32) -> bool {
        // The segment starts where the one before it ended. Only a job's last segment can be short.
        let lanes = S::u64s::LEN;
        let mut sums = Sums::new(simd, floor);
        sums.signed = S::u64s::from_slice(simd, &self.signed[SEGMENT_TOKENS..][..lanes]);
        sums.positive = S::u64s::from_slice(simd, &self.positive[SEGMENT_TOKENS..][..lanes]);
        sums.signed.store_slice(&mut self.signed[..lanes]);
        sums.positive.store_slice(&mut self.positive[..lanes]);
        let mut active_tokens = self.active_before[SEGMENT_STEPS];
        self.active_before[0] = active_tokens;

        let values = segment.values(dtypes);
        for step in 0..segment.steps.count_ones() as usize {
            let active = segment.active[step];
            if active == u64::MAX {
                self.add_step(&mut sums, values, step, None);
            } else {
                self.add_step(&mut sums, values, step, Some(active));
            }
            active_tokens += u64::from(active.count_ones());
            self.active_before[step + 1] = active_tokens;
        }
        sums.within_bounds()
    }

    /// Adds a `step` of the segment's `values` to `sums`, and stores them after each vector.
    #[inline(always)]
    fn add_step<S: Simd>(&mut self, sums: &mut Sums<S>, values: SegmentValues, step: usize, active: Option<u64>) {
        let values = values.step(step);
        sums.add(
            Order::Tokens,
            values,
            STEP_TOKENS,
            active,
            #[inline(always)]
            |added_in_step, sums| {
                let ahead = added_in_step + ahead_tokens::<S>();
                values.prefetch_up_to([ahead, ahead + STAGGER_TOKENS]);
                let entry = step * STEP_TOKENS + added_in_step;
                sums.signed.store_slice(&mut self.signed[entry..][..S::u64s::LEN]);
                sums.positive.store_slice(&mut self.positive[entry..][..S::u64s::LEN]);
            },
        );
    }

    /// Gives `group` the totals at the end of each response that ends in the segment, or returns true once it is full.
    #[inline(always)]
    fn end_responses<S: Simd>(&self, simd: S, segment: &Segment, group: &mut Group) -> bool {
        let (first_token, has_mask) = (segment.cell as u64, group.has_mask);
        for entry in group.filled..group.ends.len() {
            let end = (group.ends[entry] - first_token) as usize;
            if end > SEGMENT_TOKENS {
                group.filled = entry;
                return false;
            }
            group.signed[entry] = S::u64s::from_slice(simd, &self.signed[end..][..S::u64s::LEN]).reduce_sum();
            group.positive[entry] = S::u64s::from_slice(simd, &self.positive[end..][..S::u64s::LEN]).reduce_sum();
            if has_mask {
                let step = end / STEP_TOKENS;
                let active_in_step = segment.active[step % SEGMENT_STEPS] & low_bits(end % STEP_TOKENS);
                group.active_tokens[entry] = self.active_before[step] + u64::from(active_in_step.count_ones());
            }
        }
        true
    }
}
