//! The pass for any layout: one response after another, a step at a time.
//!
//! It is the plain algorithm but for its prefetching. Padding should never be fetched, so values cannot be asked for
//! until their mask is known. The reader therefore stays a tile ahead, and each step prefetches one of that next tile.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::Pass;
use super::load::STEP_TOKENS;
use super::read::{Inputs, Reader, Tile};
use super::sums::{Sums, Totals, floor_for};
use crate::DType;
use crate::ops::score::output::Slots;

pub(super) struct RowPass<'a> {
    inputs: &'a Inputs<'a>,
    floor: f32,
    ended: usize,
    /// What earlier tiles held of the first response that has not ended.
    open: Totals,
}

impl<'a> RowPass<'a> {
    /// The pass over these responses, which span so many `tokens`, and the reader of its tiles.
    pub fn new(inputs: &'a Inputs, responses: Range<usize>, tokens: usize) -> (Self, Reader<'a>) {
        let pass = Self { inputs, floor: floor_for(tokens), ended: 0, open: Totals::default() };
        (pass, Reader::of_responses(inputs, responses))
    }

    #[inline(always)]
    fn add_as<S: Simd>(
        &mut self,
        simd: S,
        dtypes: [DType; 2],
        tile: &Tile,
        next_tile: &Tile,
        slots: &mut Slots,
    ) -> bool {
        let inputs = self.inputs;
        let (mut slots, mut ended, mut open) = (slots.reborrow(), self.ended, self.open);
        let mut sums = Sums::new(simd, self.floor);
        for (index, (step, later)) in tile.steps().iter().zip(&next_tile.room).enumerate() {
            inputs.prefetch(dtypes, later, 0);
            let values = inputs.values(step);
            // A whole step needs no mask, and the end of a response may need only half a step.
            if step.active == u64::MAX {
                sums.add(dtypes, values, STEP_TOKENS, None);
                open.count(STEP_TOKENS, step.active);
            } else if step.active >> (STEP_TOKENS / 2) == 0 {
                sums.add(dtypes, values, STEP_TOKENS / 2, Some(step.active));
                open.count(STEP_TOKENS / 2, step.active);
            } else {
                sums.add(dtypes, values, STEP_TOKENS, Some(step.active));
                open.count(STEP_TOKENS, step.active);
            }
            if tile.last_steps >> index & 1 == 1 {
                sums.move_to(&mut open);
                slots.set(ended, open.scores());
                (ended, open) = (ended + 1, Totals::default());
            }
        }
        sums.move_to(&mut open);
        (self.ended, self.open) = (ended, open);
        sums.within_bounds()
    }
}

impl Pass for RowPass<'_> {
    fn add(&mut self, tile: &Tile, next_tile: &Tile, slots: &mut Slots) -> bool {
        let Inputs { level, dtypes, .. } = *self.inputs;
        dispatch_dtypes!(level, dtypes, (simd, dtypes) => self.add_as(simd, dtypes, tile, next_tile, slots))
    }

    fn ended(&self) -> usize {
        self.ended
    }
}
