//! Scoring adjacent responses a group at a time, so that their conversions and divisions share vectors.

use fearless_simd::prelude::*;

use super::sums::{SHIFT, Totals, UNITS};
use crate::Status;
use crate::base::simd::prefetch_element;
use crate::ops::score::output::Slots;

const RESPONSES: usize = 16;
/// How many responses ahead the slots are prefetched.
const AHEAD_RESPONSES: usize = 128;

/// The running [`Totals`] at the start of a group, and then at the end of each of its responses.
#[derive(Default)]
pub(super) struct Group {
    signed: [u64; 1 + RESPONSES],
    positive: [u64; 1 + RESPONSES],
    added_tokens: [u64; 1 + RESPONSES],
    active_tokens: [u64; 1 + RESPONSES],
}

impl Group {
    /// Notes the running totals at the end of the response in `slot`, and scores its group if that is now whole.
    /// Slots come in order, from 0.
    #[inline(always)]
    pub fn end_response<S: Simd>(&mut self, simd: S, slot: usize, totals: Totals, slots: &mut Slots) {
        self.set(1 + slot % RESPONSES, totals);
        if slot % RESPONSES == RESPONSES - 1 {
            self.score(simd, slot + 1 - RESPONSES, slots);
            self.set(0, self.get(RESPONSES));
        }
    }

    /// Scores the last responses, which are too few for a group, once all have ended.
    pub fn score_the_rest(&self, slots: &mut Slots) {
        let count = slots.status.len() % RESPONSES;
        let first_slot = slots.status.len() - count;
        for index in 0..count {
            slots.set(first_slot + index, self.get(index + 1).minus(self.get(index)).scores());
        }
    }

    /// [`Totals::scores`] for each response of the group.
    #[inline(always)]
    fn score<S: Simd>(&self, simd: S, first_slot: usize, slots: &mut Slots) {
        let disagreement = &mut slots.disagreement[first_slot..][..RESPONSES];
        let agreement = &mut slots.agreement[first_slot..][..RESPONSES];
        let tokens = &mut slots.tokens[first_slot..][..RESPONSES];
        let status = &mut slots.status[first_slot..][..RESPONSES];
        for line_start in [0, RESPONSES / 2] {
            prefetch_element(disagreement, AHEAD_RESPONSES + line_start);
            prefetch_element(agreement, AHEAD_RESPONSES + line_start);
        }
        prefetch_element(tokens, AHEAD_RESPONSES);

        let lanes = S::u64s::LEN;
        for vector in 0..RESPONSES / lanes {
            let first = vector * lanes;
            let shifts = differences(simd, &self.added_tokens[first..]) * SHIFT.to_bits();
            let signed = differences(simd, &self.signed[first..]) - shifts;
            let positive = differences(simd, &self.positive[first..]) - shifts;
            let divisors = differences(simd, &self.active_tokens[first..]).cast_signed().to_float::<S::f64s>() * UNITS;
            means::<S>(signed, divisors).store_slice(&mut disagreement[first..][..lanes]);
            means::<S>(signed - positive - positive, divisors).store_slice(&mut agreement[first..][..lanes]);
        }

        let counts: [u32; RESPONSES] =
            std::array::from_fn(|index| (self.active_tokens[index + 1] - self.active_tokens[index]) as u32);
        tokens.copy_from_slice(&counts);
        for index in 0..RESPONSES {
            status[index] = if counts[index] == 0 { Status::Empty } else { Status::Ok };
        }
    }

    #[inline(always)]
    fn set(&mut self, index: usize, totals: Totals) {
        self.signed[index] = totals.signed;
        self.positive[index] = totals.positive;
        self.added_tokens[index] = totals.added_tokens as u64;
        self.active_tokens[index] = totals.active_tokens as u64;
    }

    #[inline(always)]
    fn get(&self, index: usize) -> Totals {
        Totals {
            signed: self.signed[index],
            positive: self.positive[index],
            added_tokens: self.added_tokens[index] as usize,
            active_tokens: self.active_tokens[index] as usize,
        }
    }
}

/// A vector of `running[1] - running[0]`, `running[2] - running[1]`, and so on.
#[inline(always)]
fn differences<S: Simd>(simd: S, running: &[u64]) -> S::u64s {
    S::u64s::from_slice(simd, &running[1..][..S::u64s::LEN]) - S::u64s::from_slice(simd, &running[..S::u64s::LEN])
}

/// Each signed sum over its divisor, or NaN for an empty response.
#[inline(always)]
fn means<S: Simd>(sums: S::u64s, divisors: S::f64s) -> S::f64s {
    let nan = S::f64s::splat(divisors.token(), f64::NAN);
    divisors.simd_eq(0.0).select(nan, sums.cast_signed().to_float::<S::f64s>() / divisors)
}
