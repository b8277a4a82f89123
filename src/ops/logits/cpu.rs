//! The vectorised, threaded log-softmax.
//!
//! The plain algorithm reads a row twice: for its maximum, then for the sum of exponentials. Here
//! each tile is read from memory once, for its maximum, and again from the cache, for its sum; the
//! running sum is rescaled when the maximum rises. Tiles and lanes follow the element's index, so
//! alignment cannot change the order of the additions.

use fearless_simd::{dispatch, f32x16, prelude::*, u32x16};

use super::reference;
use crate::base::simd::{load_floats, prefetch};
use crate::{DType, HostLogits, Options, SimdLevel, base::threads};

const LANES: usize = 16;
/// Elements in one step. Its four vectors are independent, which hides the polynomial's latency.
const STEP: usize = 4 * LANES;
const TILE: usize = 16 * STEP;
/// Waking a thread takes about as long as this many elements.
const ELEMENTS_A_THREAD: usize = 1 << 17;

pub(super) fn logprobs(logits: &HostLogits, options: &Options, output: &mut [f32]) {
    let level = options.simd.unwrap_or_else(SimdLevel::best).0;
    let rows_a_job = ELEMENTS_A_THREAD.div_ceil(logits.vocab);
    let threads = threads::count(options.threads, output.len() / rows_a_job);
    threads::share(threads, output.chunks_mut(rows_a_job).enumerate(), |jobs| {
        for (job, slots) in jobs {
            for (position, slot) in (job * rows_a_job..).zip(slots) {
                *slot = match reference::row(logits, position) {
                    Ok(Some((row, id))) => {
                        let scale = logits.scale();
                        let (highest, sum) = match logits.dtype {
                            DType::BF16 => dispatch!(level, simd => sum_row(simd, DType::BF16, row, scale)),
                            DType::F16 => dispatch!(level, simd => sum_row(simd, DType::F16, row, scale)),
                            _ => dispatch!(level, simd => sum_row(simd, DType::F32, row, scale)),
                        };
                        let chosen = logits.dtype.number(&row[id * logits.dtype.size()..][..logits.dtype.size()]);
                        let logprob = (chosen - f64::from(highest)) / logits.temperature - sum.ln();
                        // The maximum alone adds 1, so a smaller sum means that every logit was -inf.
                        if sum >= 0.5 { logprob.min(0.0) as f32 } else { f32::NAN }
                    }
                    Ok(None) => 0.0,
                    Err(_) => f32::NAN,
                };
            }
        }
    });
}

/// The row's maximum, and the sum of 2^((x - maximum) * scale): NaN if any x is NaN or +inf.
#[inline(always)]
fn sum_row<S: Simd>(simd: S, dtype: DType, row: &[u8], scale: f32) -> (f32, f64) {
    let size = dtype.size();
    let (whole, rest) = row.split_at(row.len() - row.len() % (STEP * size));
    let minus_infinity = match dtype {
        DType::BF16 => &half::bf16::NEG_INFINITY.to_ne_bytes()[..],
        DType::F16 => &half::f16::NEG_INFINITY.to_ne_bytes(),
        _ => &f32::NEG_INFINITY.to_ne_bytes(),
    };
    let mut last: [u8; STEP * 4] = std::array::from_fn(|byte| minus_infinity[byte % size]);
    last[..rest.len()].copy_from_slice(rest);
    let last = (!rest.is_empty()).then_some(&last[..STEP * size]);

    // A finite start keeps tiles of -inf from making NaN.
    let (mut highest, mut sum) = (f32::MIN, 0.0f64);
    for tile in whole.chunks(TILE * size).chain(last) {
        let mut tops = [f32x16::splat(simd, highest); 4];
        for step in tile.chunks_exact(STEP * size) {
            for (index, top) in tops.iter_mut().enumerate() {
                *top = load_floats(simd, dtype, &step[index * LANES * size..]).max(*top);
            }
        }
        let top = tops[0].max(tops[1]).max(tops[2].max(tops[3])).reduce_max();
        if top > highest {
            sum *= ((f64::from(highest) - f64::from(top)) * f64::from(scale)).exp2();
            highest = top;
        }
        let mut sums = [f32x16::splat(simd, 0.0); 4];
        for step in tile.chunks_exact(STEP * size) {
            prefetch(step, 2 * TILE * size, STEP * size);
            for (index, sum) in sums.iter_mut().enumerate() {
                *sum = add_exp2(*sum, (load_floats(simd, dtype, &step[index * LANES * size..]) - highest) * scale);
            }
        }
        let (low, high) = ((sums[0] + sums[1]) + (sums[2] + sums[3])).widen();
        sum += (low + high).reduce_sum();
    }
    (highest, sum)
}

/// `sum + 2^x` for `x <= 0`, with 2^x within 3e-7 of exact, relatively. NaN stays NaN.
#[inline(always)]
fn add_exp2<S: Simd>(sum: f32x16<S>, x: f32x16<S>) -> f32x16<S> {
    // Adding this rounds to a whole number, and leaves it, with the exponent's bias, in the low bits.
    const ROUND: f32 = 12_582_912.0 + 127.0;
    // 2^f on [-0.5, 0.5], fitted for relative error with the constant term held at 1.
    #[expect(clippy::approx_constant, reason = "the fitted linear term is near ln 2, and is not it")]
    const POLYNOMIAL: [f32; 6] = [0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147, 1.0];
    // Far enough down to add nothing, and far enough from subnormal numbers, which are slow.
    const FLOOR: f32 = -100.0;
    let x = x.simd_lt(FLOOR).select(f32x16::splat(x.simd, FLOOR), x);
    let rounded = x + ROUND;
    let fraction = x - (rounded - ROUND);
    let mut power = f32x16::splat(x.simd, POLYNOMIAL[0]);
    for coefficient in &POLYNOMIAL[1..] {
        power = power.mul_add(fraction, *coefficient);
    }
    power.mul_add((rounded.bitcast::<u32x16<S>>() << 23).bitcast::<f32x16<S>>(), sum)
}
