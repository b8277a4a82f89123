//! The vectorised, threaded log-softmax.
//!
//! The plain algorithm reads a row twice: for its maximum, then for the sum of exponentials. Here
//! each tile is read from memory once, for its bounds, and again from the cache, for its sum; the
//! running sum is rescaled when the maximum rises.
//!
//! The exponentials take most of the time. So the maximum is subtracted from a tile's logits, and the differences are
//! given a floor, only where that is needed: for extreme logits such as -inf, and with SSE2.

use fearless_simd::{Level, f32x16, prelude::*};

use super::exponential::{Exponential, Weights};
use super::row::{Row, Tile, total};
use super::{planes, reference};
use crate::base::simd::dispatch;
use crate::{DType, HostLogits};

/// Weights are 2^64 times too large, so that a tile needs no floor while its bounds are within 130 nats of the maximum.
const WEIGHT_BITS: u8 = 64;

pub(crate) fn logprobs(logits: &HostLogits, level: Level, threads: Option<usize>, output: &mut [f32]) {
    const FAULT: [f32; planes::LOGPROB_PLANES] = [f32::NAN; planes::LOGPROB_PLANES];
    planes::fill(logits, threads, output, |position| match reference::row(logits, position) {
        Ok(Some((row, Some(id)))) => {
            let scale = logits.scale();
            let (highest, sum) = match logits.dtype {
                DType::BF16 => dispatch!(level, simd => sum_row(simd, DType::BF16, row, scale)),
                DType::F16 => dispatch!(level, simd => sum_row(simd, DType::F16, row, scale)),
                _ => dispatch!(level, simd => sum_row(simd, DType::F32, row, scale)),
            };
            let log_sum = sum.ln();
            let logprob = (logits.value(row, id) - f64::from(highest)) / logits.temperature - log_sum;
            // The maximum alone adds 1, so a smaller sum means that every logit was -inf.
            if sum >= 0.5 { [logprob.min(0.0) as f32, highest, log_sum as f32] } else { FAULT }
        }
        Ok(None) => std::array::from_fn(planes::masked),
        _ => FAULT,
    });
}

/// The row's maximum, and the sum of 2^((x - maximum) * scale): NaN if any x is NaN or +inf.
#[inline(always)]
fn sum_row<S: Simd>(simd: S, dtype: DType, bytes: &[u8], scale: f32) -> (f32, f64) {
    let (row, exponential) = (Row::new(dtype, bytes), Exponential::times_power_of_two(scale, WEIGHT_BITS));
    // A finite start keeps tiles of -inf from making NaN.
    let (mut highest, mut sum) = (f32::MIN, 0.0f64);
    for index in 0..row.tiles() {
        let tile = row.tile(index);
        let (lowest, top) = tile.bounds(simd);
        if top > highest {
            sum *= exponential.rescaling(highest, top);
            highest = top;
        }
        sum += if exponential.takes_logits::<S>(lowest, highest) {
            sum_tile(simd, tile, exponential.weights(simd, highest), |logits| logits)
        } else {
            sum_tile(
                simd,
                tile,
                exponential.weights(simd, 0.0),
                #[inline(always)]
                |logits| exponential.floored(logits - highest),
            )
        };
    }
    (highest, sum)
}

/// The sum of the weights of a tile's `values`, as a multiple of the highest value's weight.
#[inline(always)]
fn sum_tile<S: Simd>(simd: S, tile: Tile, weights: Weights, values: impl Fn(f32x16<S>) -> f32x16<S>) -> f64 {
    let mut sums = [f32x16::splat(simd, 0.0); 2];
    for step in tile.steps() {
        step.prefetch_ahead();
        let logits = step.load_shuffled(simd);
        for half in 0..2 {
            let (power, whole) = weights.factors(values(logits[half]));
            sums[half] = power.mul_add(whole, sums[half]);
        }
    }
    total(sums[0] + sums[1]) / weights.of_highest
}
