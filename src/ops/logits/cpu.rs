//! The vectorised, threaded log-softmax.
//!
//! The plain algorithm reads a row twice: for its maximum, then for the sum of exponentials. Here
//! each tile is read from memory once, for its maximum, and again from the cache, for its sum; the
//! running sum is rescaled when the maximum rises.

use fearless_simd::{Level, f32x16, prelude::*};

use super::row::{Exponential, Row, total};
use super::{planes, reference};
use crate::base::simd::{dispatch, native_part};
use crate::{DType, HostLogits};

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
    let (row, exponential) = (Row::new(dtype, bytes), Exponential::new(scale));
    // A finite start keeps tiles of -inf from making NaN.
    let (mut highest, mut sum) = (f32::MIN, 0.0f64);
    for index in 0..row.tiles() {
        let tile = row.tile(index);
        let top = tile.highest(simd, highest);
        if top > highest {
            sum *= exponential.rescaling(highest, top);
            highest = top;
        }
        // The sums are as wide on every machine. One with narrower vectors goes over the tile once for each part of
        // them, since AVX2 has too few registers for all the sums and the exponential's constants.
        let mut lanes = f32x16::splat(simd, 0.0);
        for first_lane in (0..16).step_by(S::f32s::LEN) {
            let mut sums = [S::f32s::splat(simd, 0.0); 2];
            for step in tile.steps() {
                step.prefetch_ahead();
                let logits = step.load_shuffled(simd);
                for half in 0..2 {
                    let part: S::f32s = native_part(logits[half], first_lane);
                    let (fraction, whole) = exponential.factors(part - highest);
                    sums[half] = fraction.mul_add(whole, sums[half]);
                }
            }
            (sums[0] + sums[1]).store_slice(&mut lanes.as_mut_slice()[first_lane..][..S::f32s::LEN]);
        }
        sum += total(lanes);
    }
    (highest, sum)
}
