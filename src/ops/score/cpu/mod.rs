//! The vectorised, threaded CPU path.
//!
//! The plain algorithm walks each response, checks each active token's two values, and adds their gap.
//! Here the batch is cut into jobs for the threads. [`read`] turns a job's layout and mask into a list of steps of
//! 64 tokens, a few at a time, and one of two passes adds those steps with the arithmetic of [`sums`]:
//!
//! - [`rows`] adds one response after another. It takes any layout, and never fetches long padding.
//! - [`flat`] takes short responses that lie end to end, where a loop for each would cost more than its tokens do.
//!   It adds straight across their ends, and takes each response as the difference of two running sums.
//!
//! A pass does not look for a bad value: it only notices that some steps hold one. The responses in those steps are
//! then checked one by one, and the reference scores those at fault.
//!
//! Reading, adding and writing gaps are separate small loops, so that each keeps its values in AVX2's 16 registers.

/// Like `dispatch!`, with `$dtypes` as a constant for the usual pairs of types. Their loops then have no branch on it.
macro_rules! dispatch_dtypes {
    ($level:expr, $pair:expr, ($simd:ident, $dtypes:ident) => $work:expr) => {{
        use crate::DType::{BF16, F16, F32};
        use crate::base::simd::dispatch;
        match $pair {
            [F32, F32] => dispatch!($level, $simd => { let $dtypes = [F32, F32]; $work }),
            [BF16, BF16] => dispatch!($level, $simd => { let $dtypes = [BF16, BF16]; $work }),
            [F32, BF16] => dispatch!($level, $simd => { let $dtypes = [F32, BF16]; $work }),
            [F16, F16] => dispatch!($level, $simd => { let $dtypes = [F16, F16]; $work }),
            $dtypes => dispatch!($level, $simd => $work),
        }
    }};
}

mod flat;
mod gaps;
mod group;
mod load;
mod read;
mod rows;
mod sums;

use fearless_simd::Level;

use self::flat::FlatPass;
use self::gaps::GapWriter;
use self::read::{Inputs, Reader, Tile};
use self::rows::RowPass;
use super::jobs::{self, Job};
use super::output::Slots;
use super::reference;
use crate::{HostBatch, Scores, base::threads};

/// Waking a thread takes about as long as scoring this many tokens.
const TOKENS_PER_THREAD: usize = 1 << 17;
/// Jobs are small enough for the threads to end together, and large enough for their start to cost little.
const JOBS_PER_THREAD: usize = 64;
const MIN_JOB_TOKENS: usize = 1 << 16;
const MAX_JOB_RESPONSES: usize = 1 << 16;

/// A way of adding a job's tiles.
trait Pass {
    /// Adds `tile` and scores the responses that end in it, as if all its values were good. Returns whether they were.
    fn add(&mut self, tile: &Tile, next_tile: &Tile, slots: &mut Slots) -> bool;

    /// How many of the job's responses have ended.
    fn ended(&self) -> usize;
}

pub(crate) fn score(
    batch: &HostBatch,
    tokens: usize,
    level: Level,
    threads: Option<usize>,
    scores: &mut Scores,
    gaps: Option<&mut [u8]>,
) {
    let threads = threads::count(threads, tokens / TOKENS_PER_THREAD);
    let job_tokens = (tokens / (threads * JOBS_PER_THREAD)).max(MIN_JOB_TOKENS);
    let inputs = Inputs::new(batch, level);
    threads::share(threads, jobs::split(batch, scores, gaps, job_tokens, MAX_JOB_RESPONSES), |jobs| {
        for job in jobs {
            score_job(&inputs, job);
        }
    });
}

fn score_job(inputs: &Inputs, job: Job) {
    let Job { responses, tokens, mut slots, gaps } = job;
    let mut gaps = gaps.map(|gaps| GapWriter::new(inputs, responses.start, gaps));
    let suspects = match FlatPass::if_suited(inputs, responses.clone(), tokens) {
        Some((mut pass, reader)) => run(&mut pass, reader, &mut slots, gaps.as_mut()),
        None => {
            let (mut pass, reader) = RowPass::new(inputs, responses.clone(), tokens);
            run(&mut pass, reader, &mut slots, gaps.as_mut())
        }
    };
    for slot in suspects {
        let response = responses.start + slot;
        let span = inputs.batch.span(response);
        // A response that is good alone was scored rightly, whatever lay beside it.
        let (mut pass, reader) = RowPass::new(inputs, response..response + 1, span.len);
        if !run(&mut pass, reader, &mut slots.one(slot), None).is_empty() {
            slots.set(slot, reference::response(inputs.batch, span, gaps.as_mut().map(|gaps| gaps.of(span))));
        }
    }
}

/// Takes all of a reader's tiles through a pass. Returns the slots of the responses that may hold a bad value.
fn run(pass: &mut impl Pass, mut reader: Reader, slots: &mut Slots, mut gaps: Option<&mut GapWriter>) -> Vec<usize> {
    let mut suspects: Vec<usize> = Vec::new();
    let (mut tile, mut next_tile) = (&mut Tile::default(), &mut Tile::default());
    reader.fill(tile);
    while !tile.steps().is_empty() {
        reader.fill(next_tile);
        let first_in_tile = pass.ended();
        if !pass.add(tile, next_tile, slots) || tile.has_bad_mask {
            // The tile may also hold the start of the first response that has not ended.
            let first = suspects.last().map_or(0, |last| last + 1).max(first_in_tile);
            suspects.extend(first..slots.status.len().min(pass.ended() + 1));
        }
        if let Some(gaps) = &mut gaps {
            gaps.write(tile);
        }
        std::mem::swap(&mut tile, &mut next_tile);
    }
    if let Some(gaps) = gaps {
        gaps.zero_the_rest();
    }
    suspects
}
