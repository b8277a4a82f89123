//! Scoring adjacent responses a group at a time, so that their conversions and divisions share vectors.

use std::ops::Range;

use fearless_simd::{Level, prelude::*};

use super::sums::{SHIFT, Totals, UNITS};
use crate::base::batch::Layout;
use crate::base::simd::{dispatch, prefetch_elements};
use crate::ops::score::output::Slots;
use crate::{HostBatch, Status};

const RESPONSES: usize = 64;
/// How far ahead of their use the offsets and the slots are prefetched.
const AHEAD_RESPONSES: usize = 2 * RESPONSES;

/// Where responses end, among all the batch's tokens. The layout was checked, so no offset is negative.
#[derive(Clone, Copy)]
pub(super) enum Ends<'a> {
    /// They are rows of so many tokens, with no space between them.
    Rows(usize),
    Offsets32(&'a [[u8; 4]]),
    Offsets64(&'a [[u8; 8]]),
}

impl<'a> Ends<'a> {
    /// None unless the batch's responses lie end to end, with offsets of a usual type.
    pub fn of(batch: &HostBatch<'a>) -> Option<Self> {
        let columns = batch.student.columns;
        let rows_adjoin = batch.arrays().all(|view| view.pitch == columns * view.dtype.size());
        match batch.layout {
            Layout::Rows | Layout::Lengths(_) if rows_adjoin => Some(Self::Rows(columns)),
            Layout::Offsets(offsets) if offsets.dtype.size() == 4 => {
                Some(Self::Offsets32(offsets.memory.as_chunks().0))
            }
            Layout::Offsets(offsets) if offsets.dtype.size() == 8 => {
                Some(Self::Offsets64(offsets.memory.as_chunks().0))
            }
            _ => None,
        }
    }

    /// The index of a response's first token, which is where the response before it ends.
    pub fn start_of(self, response: usize) -> usize {
        let mut start = [0];
        self.copy_starts(response, &mut start);
        start[0] as usize
    }

    /// The same for each response from `first` on, until `starts` is full.
    #[inline(always)]
    fn copy_starts(self, first: usize, starts: &mut [u64]) {
        let count = starts.len();
        match self {
            Self::Rows(columns) => {
                for (start, response) in starts.iter_mut().zip(first..) {
                    *start = (response * columns) as u64;
                }
            }
            Self::Offsets32(offsets) => {
                prefetch_elements(offsets, first + AHEAD_RESPONSES, RESPONSES);
                for (start, offset) in starts.iter_mut().zip(&offsets[first..][..count]) {
                    *start = u32::from_ne_bytes(*offset).into();
                }
            }
            Self::Offsets64(offsets) => {
                prefetch_elements(offsets, first + AHEAD_RESPONSES, RESPONSES);
                bytemuck::cast_slice_mut(starts).copy_from_slice(&offsets[first..][..count]);
            }
        }
    }
}

/// A job's running totals at the start of a group of its responses, and then at the end of each of them.
pub(super) struct Group<'a> {
    /// The index of the token at each of those places. The one after the job's last response is beyond any token.
    pub ends: [u64; 1 + RESPONSES],
    pub signed: [u64; 1 + RESPONSES],
    pub positive: [u64; 1 + RESPONSES],
    /// Kept only if `has_mask`.
    pub active_tokens: [u64; 1 + RESPONSES],
    /// How many entries have their totals.
    pub filled: usize,
    /// Whether a mask or lengths leave some tokens out.
    pub has_mask: bool,
    batch_ends: Ends<'a>,
    job_responses: Range<usize>,
    first_slot: usize,
}

impl<'a> Group<'a> {
    /// The first group of these responses.
    pub fn new(batch_ends: Ends<'a>, job_responses: Range<usize>, has_mask: bool) -> Self {
        let zeros = [0; _];
        let mut group = Self {
            ends: zeros,
            signed: zeros,
            positive: zeros,
            active_tokens: zeros,
            filled: 1,
            batch_ends,
            has_mask,
            job_responses,
            first_slot: 0,
        };
        group.find_ends();
        group
    }

    /// How many of the job's responses have ended.
    pub fn ended(&self) -> usize {
        self.first_slot + self.filled - 1
    }

    #[inline(always)]
    fn find_ends(&mut self) {
        let first = self.job_responses.start + self.first_slot;
        let responses = self.job_responses.end - first;
        if responses >= RESPONSES {
            self.batch_ends.copy_starts(first, &mut self.ends);
        } else {
            self.batch_ends.copy_starts(first, &mut self.ends[..=responses]);
            self.ends[responses + 1] = u64::MAX;
        }
    }

    /// Takes [`Totals::scores`] of each response in this group, which is full, and becomes the next group.
    #[inline(never)]
    pub fn score(&mut self, level: Level, slots: &mut Slots) {
        dispatch!(level, simd => self.score_with(simd, slots));
    }

    #[inline(always)]
    fn score_with<S: Simd>(&mut self, simd: S, slots: &mut Slots) {
        let disagreement = &mut slots.disagreement[self.first_slot..][..RESPONSES];
        let agreement = &mut slots.agreement[self.first_slot..][..RESPONSES];
        let tokens = &mut slots.tokens[self.first_slot..][..RESPONSES];
        let status = &mut slots.status[self.first_slot..][..RESPONSES];
        prefetch_elements(disagreement, AHEAD_RESPONSES, RESPONSES);
        prefetch_elements(agreement, AHEAD_RESPONSES, RESPONSES);
        prefetch_elements(tokens, AHEAD_RESPONSES, RESPONSES);

        let active_tokens = if self.has_mask { &self.active_tokens } else { &self.ends };
        let lanes = S::u64s::LEN;
        for vector in 0..RESPONSES / lanes {
            let first = vector * lanes;
            let shifts = differences(simd, &self.ends[first..]) * SHIFT.to_bits();
            let signed = differences(simd, &self.signed[first..]) - shifts;
            let positive = differences(simd, &self.positive[first..]) - shifts;
            let divisors = in_units::<S>(differences(simd, &active_tokens[first..]));
            means::<S>(signed, divisors).store_slice(&mut disagreement[first..][..lanes]);
            means::<S>(signed - positive - positive, divisors).store_slice(&mut agreement[first..][..lanes]);
        }
        for index in 0..RESPONSES {
            tokens[index] = (active_tokens[index + 1] - active_tokens[index]) as u32;
        }
        for (status, &tokens) in status.iter_mut().zip(&*tokens) {
            *status = if tokens == 0 { Status::Empty } else { Status::Ok };
        }

        self.signed[0] = self.signed[RESPONSES];
        self.positive[0] = self.positive[RESPONSES];
        self.active_tokens[0] = self.active_tokens[RESPONSES];
        (self.first_slot, self.filled) = (self.first_slot + RESPONSES, 1);
        self.find_ends();
    }

    /// Scores the job's last responses, which are too few for a group, once all have ended.
    pub fn score_the_rest(&self, slots: &mut Slots) {
        let active_tokens = if self.has_mask { &self.active_tokens } else { &self.ends };
        for index in 0..self.filled - 1 {
            let own = |running: &[u64]| running[index + 1].wrapping_sub(running[index]);
            let totals = Totals {
                signed: own(&self.signed),
                positive: own(&self.positive),
                added_tokens: own(&self.ends) as usize,
                active_tokens: own(active_tokens) as usize,
            };
            slots.set(self.first_slot + index, totals.scores());
        }
    }
}

/// A vector of `running[1] - running[0]`, `running[2] - running[1]`, and so on.
#[inline(always)]
fn differences<S: Simd>(simd: S, running: &[u64]) -> S::u64s {
    S::u64s::from_slice(simd, &running[1..][..S::u64s::LEN]) - S::u64s::from_slice(simd, &running[..S::u64s::LEN])
}

/// Each count of tokens times [`UNITS`]. AVX2 cannot convert 64-bit integers, so the count is put in the low bits of
/// an f64 whose last bit is worth [`UNITS`], and that f64 is then taken off.
#[inline(always)]
fn in_units<S: Simd>(counts: S::u64s) -> S::f64s {
    S::f64s::from_bits(counts + (SHIFT * UNITS).to_bits()) - SHIFT * UNITS
}

/// Each signed sum over its divisor, or NaN for an empty response.
#[inline(always)]
fn means<S: Simd>(sums: S::u64s, divisors: S::f64s) -> S::f64s {
    let nan = S::f64s::splat(divisors.token(), f64::NAN);
    divisors.simd_eq(0.0).select(nan, sums.cast_signed().to_float::<S::f64s>() / divisors)
}
