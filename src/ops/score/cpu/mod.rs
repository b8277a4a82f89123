//! The vectorised, threaded CPU path.
//!
//! The plain algorithm walks each response and adds its active gaps, so every response costs a loop,
//! a reduction and two divisions. Here the cost follows the tokens instead. They pass through three
//! stages, a tile at a time, and no stage branches on the length of a packed response:
//!
//! 1. [`plan`] reads the mask and the layout. It lists the steps of 64 tokens that hold an active one,
//!    and notes where among them each response ends. Long padding is never fetched.
//! 2. [`sums`] adds up those steps, across the ends of responses, and keeps the running sums: each token's
//!    or, where responses end only between steps, each step's.
//! 3. [`finish`] takes each response as the difference of two running sums, four responses at a time.
//!    The sums are integers, so that is exact.
//!
//! Plans are made one tile ahead, so that the first two stages can prefetch that next tile and keep memory busy.
//!
//! The arithmetic only notices that a response has a bad value. The reference then says which.

mod finish;
mod gaps;
mod lanes;
mod plan;
mod sums;

use fearless_simd::Level;

use self::finish::Part;
use self::gaps::GapWriter;
use self::lanes::Inputs;
use self::plan::{Planner, Tile};
use self::sums::RunningSums;
use super::jobs::{self, Job};
use super::reference;
use crate::base::simd::dispatch;
use crate::{HostBatch, Scores, base::threads};

/// Waking a thread takes about as long as scoring this many tokens.
const TOKENS_A_THREAD: usize = 1 << 17;
const JOB_TOKENS: usize = 1 << 16;
const JOB_RESPONSES: usize = 1 << 16;

pub(crate) fn score(
    batch: &HostBatch,
    tokens: usize,
    level: Level,
    threads: Option<usize>,
    scores: &mut Scores,
    gaps: Option<&mut [u8]>,
) {
    let threads = threads::count(threads, tokens / TOKENS_A_THREAD);
    let job_tokens = (tokens / (threads * 64)).max(JOB_TOKENS);
    let inputs = Inputs::new(batch);
    threads::share(threads, jobs::split(batch, scores, gaps, job_tokens, JOB_RESPONSES), |jobs| {
        let (mut tiles, mut sums) = ([Tile::EMPTY; 2], RunningSums::ZERO);
        for job in jobs {
            run(level, &inputs, job, &mut tiles, &mut sums);
        }
    });
}

fn run(level: Level, inputs: &Inputs, job: Job, [tile, next]: &mut [Tile; 2], sums: &mut RunningSums) {
    let (batch, Job { responses, mut slots, gaps, .. }) = (inputs.batch, job);
    let (mut tile, mut next) = (tile, next);
    let mut planner = Planner::new(inputs, responses.clone());
    let mut gaps = gaps.map(|gaps| GapWriter::new(batch, responses.start, gaps));
    // What earlier tiles held of the first response that has not ended, and whether they held a bad value of it.
    let (mut open, mut open_is_bad) = (Part::default(), false);
    let mut ended = 0;

    planner.fill(level, tile);
    while ended < responses.len() {
        planner.fill(level, next);
        let in_range = sums.add(level, inputs, tile, next);
        if let Some(gaps) = &mut gaps {
            gaps.write(level, inputs, tile);
        }
        dispatch!(level, simd => finish::responses(simd, tile, sums, &mut open, &mut slots, ended));

        if open_is_bad || !in_range || tile.has_bad_mask {
            let mut bad: Vec<usize> = open_is_bad.then_some(0).into_iter().collect();
            if !in_range || tile.has_bad_mask {
                dispatch!(level, simd => find_bad_responses(simd, inputs, tile, &mut bad));
            }
            open_is_bad = bad.pop_if(|index| *index == tile.ends().len()).is_some();
            for index in bad {
                let span = batch.span(responses.start + ended + index);
                slots.set(ended + index, reference::response(batch, span, gaps.as_mut().map(|gaps| gaps.of(span))));
            }
        }
        ended += tile.ends().len();
        std::mem::swap(&mut tile, &mut next);
    }
    if let Some(gaps) = gaps {
        gaps.zero_the_rest();
    }
}

/// Appends to `bad`, once each and in order, the responses that have a bad value or mask value in `tile`.
/// They are counted from the first that ends in it.
#[inline(always)]
fn find_bad_responses<S: fearless_simd::Simd>(simd: S, inputs: &Inputs, tile: &Tile, bad: &mut Vec<usize>) {
    for (index, step) in tile.steps().iter().enumerate() {
        let mut tokens = step.bad_mask | lanes::out_of_range(simd, inputs, step);
        while tokens != 0 {
            let position = (index * lanes::STEP) as u32 + tokens.trailing_zeros();
            let response = tile.ends().partition_point(|&end| end <= position);
            if bad.last() != Some(&response) {
                bad.push(response);
            }
            tokens &= tokens - 1;
        }
    }
}
