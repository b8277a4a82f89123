//! Benchmarks on the CPU, and their yardstick.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use fearless_simd::{prelude::*, u64x8};

use super::case::Data;
use super::{Case, clock, close, expect, race, same_kls};
use crate::base::simd::{LINE, dispatch, prefetch};
use crate::{Device, Options, Result, Scores, SimdLevel, base::threads, planes, score_into, token_logprobs};

const BUDGET: Duration = Duration::from_millis(800);

pub(super) fn measure(case: &Case, data: &Data, options: &Options) -> Result<[f64; 2]> {
    let read = &mut || clock(|| Ok(plain_read(&data.arrays(), options)));
    match data {
        Data::Scores(_) => race(BUDGET, [&mut checked_scorer(case, data, options, Device::Reference)?, read]),
        Data::Logits(rows) => {
            let logits = rows.on_host()?;
            let expected = token_logprobs(&logits, &Options::on(Device::Reference))?;
            expect(close(&token_logprobs(&logits, options)?, &expected), case)?;
            race(BUDGET, [&mut || clock(|| token_logprobs(&logits, options)), read])
        }
        Data::Pair(rows) => {
            let models = rows.pair_over(data.arrays())?;
            let expected = planes::forward(&models, &Options::on(Device::Reference))?;
            expect(same_kls(&planes::forward(&models, options)?, &expected, data.tokens()?), case)?;
            race(BUDGET, [&mut || clock(|| planes::forward(&models, options)), read])
        }
    }
}

/// The scores and gaps of a case that has them.
pub(super) fn results(case: &Case, data: &Data, options: &Options) -> Result<(Scores, Vec<u8>)> {
    let Data::Scores(sample) = data else { return Ok(Default::default()) };
    let batch = sample.batch()?;
    let gap_bytes = if case.has("gaps") { data.tokens()? * batch.gap_dtype().size() } else { 0 };
    let (mut scores, mut gaps) = (Scores::new(batch.responses()), vec![0; gap_bytes]);
    score_into(&batch, options, &mut scores, case.has("gaps").then_some(&mut gaps))?;
    Ok((scores, gaps))
}

/// Checks a case's bits against those of `judge`, and returns a timed call that reuses its outputs.
pub(super) fn checked_scorer<'a>(
    case: &'a Case,
    data: &'a Data,
    options: &'a Options,
    judge: Device,
) -> Result<impl FnMut() -> Result<Duration> + 'a> {
    let ((mut scores, mut gaps), expected) = (results(case, data, options)?, results(case, data, &Options::on(judge))?);
    expect(scores.same_bits(&expected.0) && gaps == expected.1, case)?;
    Ok(move || {
        let Data::Scores(sample) = data else { return Ok(Duration::ZERO) };
        clock(|| score_into(&sample.batch()?, options, &mut scores, case.has("gaps").then_some(&mut gaps)))
    })
}

/// Reads every whole cache line's worth of `arrays` and does next to nothing with them, on the
/// scorer's threads and with its SIMD level. Returns the XOR of those 64-bit words.
///
/// It is as fast as we can make it: each thread prefetches, and reads four streams at once.
pub fn plain_read(arrays: &[&[u8]], options: &Options) -> u64 {
    const JOB_BYTES: usize = 1 << 20;
    let level = options.simd.unwrap_or_else(SimdLevel::best).0;
    let threads = threads::count(options.threads, arrays.iter().map(|array| array.len()).sum::<usize>() / JOB_BYTES);
    let folded = AtomicU64::new(0);
    threads::share(threads, arrays.iter().flat_map(|array| array.chunks(JOB_BYTES)), |jobs| {
        let own = jobs.fold(0, |own, bytes| own ^ dispatch!(level, simd => fold(simd, bytes)));
        folded.fetch_xor(own, Ordering::Relaxed);
    });
    folded.into_inner()
}

#[inline(always)]
fn fold<S: Simd>(simd: S, bytes: &[u8]) -> u64 {
    const STREAMS: usize = 4;
    const AHEAD: usize = 2048;
    let lines = bytes.as_chunks::<LINE>().0;
    let (each, mut folded) = (lines.len() / STREAMS, u64x8::splat(simd, 0));
    for step in 0..each {
        for line in (0..STREAMS).map(|stream| stream * each + step) {
            prefetch(bytes, line * LINE + AHEAD, LINE);
            folded ^= u64x8::simd_from(simd, bytemuck::cast::<_, [u64; 8]>(lines[line]));
        }
    }
    let rest = lines[each * STREAMS..].iter().flat_map(|&line| bytemuck::cast::<_, [u64; 8]>(line));
    rest.chain(folded.to_array()).fold(0, |all, word| all ^ word)
}

#[test]
fn the_plain_read_reads_every_word() {
    let mut rng = fastrand::Rng::with_seed(1);
    let words: Vec<u64> = (0..8 * 40_003).map(|_| rng.u64(..)).collect();
    let (first, second) = bytemuck::cast_slice::<u64, u8>(&words).split_at(64 * 7);
    assert_eq!(plain_read(&[first, second], &Options::default()), words.iter().fold(0, |all, word| all ^ word));
}
