//! The vectorised, threaded CPU path.
//!
//! The plain algorithm walks each response, checks each active token's two values, and adds their gap.
//! Here the batch is cut into jobs for the threads, and a job into segments of at most 512 tokens. [`read`] finds a
//! segment's values and makes a bit for each active token. One of two passes then adds it, in steps of 64 tokens, with
//! the arithmetic of [`sums`]:
//!
//! - [`rows`] adds one response after another. It takes any layout, and never fetches long padding.
//! - [`flat`] takes short responses that lie end to end, where a loop for each would cost more than its tokens do.
//!   It adds straight across their ends, and takes each response as the difference of two running sums.
//!
//! A pass does not look for a bad value: it only notices that a segment holds one. The responses in that segment are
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
mod mask;
mod read;
mod rows;
mod sums;

use fearless_simd::Level;

use self::gaps::GapWriter;
use self::read::Inputs;
use super::jobs::{self, Job};
use super::reference;
use crate::{HostBatch, Scores, base::threads};

/// Waking a thread takes about as long as scoring this many tokens.
const TOKENS_PER_THREAD: usize = 1 << 17;
/// Jobs are small enough for the threads to end together, and large enough for their start to cost little.
const JOBS_PER_THREAD: usize = 64;
const MIN_JOB_TOKENS: usize = 1 << 16;
const MAX_JOB_RESPONSES: usize = 1 << 16;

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
    let mut tails = [[0; _]; _];
    let inputs = Inputs::new(batch, level, &mut tails);
    threads::share(threads, jobs::split(batch, scores, gaps, job_tokens, MAX_JOB_RESPONSES), |jobs| {
        for job in jobs {
            score_job(&inputs, job);
        }
    });
}

fn score_job(inputs: &Inputs, job: Job) {
    let Job { responses, tokens, mut slots, gaps } = job;
    let mut gaps = gaps.map(|gaps| GapWriter::new(inputs, responses.start, gaps));
    let suspects = match flat::ends_if_suited(inputs.batch, responses.len(), tokens) {
        Some(ends) => flat::score(inputs, ends, responses.clone(), &mut slots, gaps.as_mut()),
        None => rows::score(inputs, responses.clone(), tokens, &mut slots, gaps.as_mut()),
    };
    if let Some(gaps) = &mut gaps {
        gaps.zero_the_rest();
    }
    for slot in suspects {
        let response = responses.start + slot;
        let span = inputs.batch.span(response);
        // A suspect may owe that to its neighbours, or to the floor of a whole job, so it first gets a pass of its own.
        if !rows::score(inputs, response..response + 1, span.len, &mut slots.one(slot), None).is_empty() {
            slots.set(slot, reference::response(inputs.batch, span, gaps.as_mut().map(|gaps| gaps.of(span))));
        }
    }
}
