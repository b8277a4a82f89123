//! The pass for short responses that lie end to end. It has no branch on any response's length.
//!
//! A tile is added across the ends of responses, and the running totals are kept at every token. Each response that
//! ends in the tile is then the totals at its end, less those at the end of the response before it.
//! The totals are wrapping integers, so that difference is exact, whatever the other responses hold.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::Pass;
use super::group::Group;
use super::load::{STEP_TOKENS, Window, low_bits};
use super::read::{Inputs, Reader, Tile};
use super::sums::{Sums, Totals, floor_for};
use crate::base::batch::{Layout, Span};
use crate::base::simd::{dispatch, prefetch_element};
use crate::ops::score::output::Slots;
use crate::{DType, HostBatch};

/// From this mean length on, keeping the running totals costs more than a loop for each response does.
const LONG_RESPONSE_TOKENS: usize = 128;
/// So few that a tile's running totals stay in the first-level cache.
const TILE_STEPS: usize = 8;
const TILE_TOKENS: usize = TILE_STEPS * STEP_TOKENS;
/// How far ahead of their use the values are prefetched.
const AHEAD_BYTES: usize = 3072;
/// How many responses ahead their offsets are prefetched.
const AHEAD_RESPONSES: usize = 128;
/// The most lanes that a vector of sums has.
const MAX_LANES: usize = 8;

/// Where responses end, among all the batch's tokens. The layout was checked, so no offset is negative.
#[derive(Clone, Copy)]
enum Ends<'a> {
    /// They are rows of so many tokens, with no space between them.
    Rows(usize),
    Offsets32(&'a [[u8; 4]]),
    Offsets64(&'a [[u8; 8]]),
}

impl<'a> Ends<'a> {
    /// None unless the batch's responses lie end to end, with offsets of a usual type.
    fn of(batch: &HostBatch<'a>) -> Option<Self> {
        let columns = batch.student.columns;
        let rows_adjoin = batch.arrays().all(|view| view.pitch == columns * view.dtype.size());
        match batch.layout {
            Layout::Rows if rows_adjoin => Some(Self::Rows(columns)),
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
    #[inline(always)]
    fn start_of(self, response: usize) -> usize {
        match self {
            Self::Rows(columns) => response * columns,
            Self::Offsets32(offsets) => {
                prefetch_element(offsets, response + AHEAD_RESPONSES);
                u32::from_ne_bytes(offsets[response]) as usize
            }
            Self::Offsets64(offsets) => {
                prefetch_element(offsets, response + AHEAD_RESPONSES);
                u64::from_ne_bytes(offsets[response]) as usize
            }
        }
    }
}

pub(super) struct FlatPass<'a> {
    inputs: &'a Inputs<'a>,
    floor: f32,
    ends: Ends<'a>,
    first_response: usize,
    /// The index of the job's first token among all the batch's.
    first_token: usize,
    ended: usize,
    group: Group,
    running: Running,
}

impl<'a> FlatPass<'a> {
    /// The pass over these responses, which span so many `tokens`, and the reader of its tiles.
    /// None unless they are short and lie end to end.
    pub fn if_suited(inputs: &'a Inputs, responses: Range<usize>, tokens: usize) -> Option<(Self, Reader<'a>)> {
        let ends = Ends::of(inputs.batch).filter(|_| tokens < responses.len() * LONG_RESPONSE_TOKENS)?;
        let pass = Self {
            inputs,
            floor: floor_for(tokens),
            ends,
            first_response: responses.start,
            first_token: ends.start_of(responses.start),
            ended: 0,
            group: Group::default(),
            running: Running { signed: [0; _], positive: [0; _], active: [0; _], active_before: [0; _] },
        };
        let all_tokens = Span { row: 0, start: pass.first_token, len: tokens };
        Some((pass, Reader::of_tokens(inputs, all_tokens, TILE_STEPS)))
    }

    /// Scores the responses that end in the tile, whose running totals are kept.
    #[inline(always)]
    fn end_responses<S: Simd>(&mut self, simd: S, ends: Ends, has_mask: bool, tile: &Tile, slots: &mut Slots) {
        let (tile_start, first_response) = (tile.room[0].cell, self.first_response);
        let (tokens_before_tile, responses) = (tile_start - self.first_token, slots.status.len());
        let mut ended = self.ended;
        while ended < responses {
            let end_in_tile = ends.start_of(first_response + ended + 1) - tile_start;
            if end_in_tile > TILE_TOKENS {
                break;
            }
            let totals = self.running.before(simd, tokens_before_tile, end_in_tile, has_mask);
            self.group.end_response(simd, ended, totals, slots);
            ended += 1;
        }
        if ended == responses {
            self.group.score_the_rest(slots);
        }
        self.ended = ended;
    }
}

impl Pass for FlatPass<'_> {
    fn add(&mut self, tile: &Tile, _next_tile: &Tile, slots: &mut Slots) -> bool {
        let (inputs, level, floor) = (self.inputs, self.inputs.level, self.floor);
        let running = &mut self.running;
        let good =
            dispatch_dtypes!(level, inputs.dtypes, (simd, dtypes) => running.fill(simd, dtypes, inputs, tile, floor));
        // Each usual form gets a loop of its own, with no branch on the form.
        match (self.ends, self.inputs.batch.mask.is_some()) {
            (Ends::Rows(columns), true) => {
                dispatch!(level, simd => self.end_responses(simd, Ends::Rows(columns), true, tile, slots))
            }
            (Ends::Offsets64(offsets), false) => {
                dispatch!(level, simd => self.end_responses(simd, Ends::Offsets64(offsets), false, tile, slots))
            }
            (ends, has_mask) => dispatch!(level, simd => self.end_responses(simd, ends, has_mask, tile, slots)),
        }
        good
    }

    fn ended(&self) -> usize {
        self.ended
    }
}

/// The job's running totals at every token of a tile.
#[repr(C, align(64))]
struct Running {
    /// The vectors of [`Sums`] as they grow, stored one after another. The first is from before the tile.
    ///
    /// With 4 lanes, entry `4 + t` is token `t`'s lane just after that token was added. So entries `t` to `t + 3` are
    /// the latest state of each lane before token `t`, for any `t`, and they add up to the running sum there.
    signed: [u64; MAX_LANES + TILE_TOKENS],
    positive: [u64; MAX_LANES + TILE_TOKENS],
    /// For each step, a bit for each active token, and how many of the job's tokens before it are active.
    active: [u64; TILE_STEPS + 1],
    active_before: [usize; TILE_STEPS + 1],
}

impl Running {
    /// Adds up a tile. Returns whether its values were all good.
    #[inline(always)]
    fn fill<S: Simd>(&mut self, simd: S, dtypes: [DType; 2], inputs: &Inputs, tile: &Tile, floor: f32) -> bool {
        // The tile starts where the one before it ended. Only a job's last tile can be short.
        let lanes = S::u64s::LEN;
        let mut sums = Sums::new(simd, floor);
        sums.signed = S::u64s::from_slice(simd, &self.signed[TILE_TOKENS..][..lanes]);
        sums.positive = S::u64s::from_slice(simd, &self.positive[TILE_TOKENS..][..lanes]);
        sums.signed.store_slice(&mut self.signed[..lanes]);
        sums.positive.store_slice(&mut self.positive[..lanes]);
        self.active_before[0] = self.active_before[TILE_STEPS];

        for (index, step) in (0..TILE_STEPS).zip(tile.steps()) {
            inputs.prefetch(dtypes, step, AHEAD_BYTES);
            let values = inputs.values(step);
            if step.active == u64::MAX {
                self.add_step(&mut sums, dtypes, index, values, None);
            } else {
                self.add_step(&mut sums, dtypes, index, values, Some(step.active));
            }
            self.active[index] = step.active;
            self.active_before[index + 1] = self.active_before[index] + step.active.count_ones() as usize;
        }
        sums.within_bounds()
    }

    /// Adds the tile's step with this `index` to `sums`, and stores them after each vector.
    #[inline(always)]
    fn add_step<S: Simd>(
        &mut self,
        sums: &mut Sums<S>,
        dtypes: [DType; 2],
        index: usize,
        values: [&Window; 2],
        active: Option<u64>,
    ) {
        sums.add_in_order(
            dtypes,
            values,
            STEP_TOKENS,
            active,
            #[inline(always)]
            |added_in_step, sums| {
                let entry = index * STEP_TOKENS + added_in_step;
                sums.signed.store_slice(&mut self.signed[entry..][..S::u64s::LEN]);
                sums.positive.store_slice(&mut self.positive[entry..][..S::u64s::LEN]);
            },
        );
    }

    /// The totals before a `token` of the tile.
    #[inline(always)]
    fn before<S: Simd>(&self, simd: S, tokens_before_tile: usize, token: usize, has_mask: bool) -> Totals {
        let (step, token_in_step) = (token / STEP_TOKENS, token % STEP_TOKENS);
        Totals {
            signed: S::u64s::from_slice(simd, &self.signed[token..][..S::u64s::LEN]).reduce_sum(),
            positive: S::u64s::from_slice(simd, &self.positive[token..][..S::u64s::LEN]).reduce_sum(),
            added_tokens: tokens_before_tile + token,
            active_tokens: if has_mask {
                self.active_before[step] + (self.active[step] & low_bits(token_in_step)).count_ones() as usize
            } else {
                tokens_before_tile + token
            },
        }
    }
}
