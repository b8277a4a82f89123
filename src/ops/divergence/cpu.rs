//! The vectorised, threaded forward pass. kernels/divergence.cuh takes the same steps.
//!
//! Call `x - maximum` a logit's *difference*, and `exp(difference / temperature)` its *weight*. A side's entropy and KL
//! follow from three sums: of its weights, of its weights times its own differences, and of its weights times the other
//! side's differences. As for log-probs, a tile is read from memory for its maxima and from the cache for the sums,
//! which are corrected when a maximum rises. Both sides go through the same loops, so equal rows give exactly 0.
//!
//! Trainers rule tokens out with the lowest float. Against a difference of -2^128 even a weight of 2^-150 counts,
//! which an f32 cannot hold. So weights are kept 2^64 times too large, and logits 2^96 times too small.

use fearless_simd::{Level, f32x16, prelude::*};

use crate::HostLogits;
use crate::base::simd::dispatch;
use crate::ops::logits::exponential::Exponential;
use crate::ops::logits::planes::{self, SIDE_PLANES};
use crate::ops::logits::reference;
use crate::ops::logits::row::{Decoded, Row, total};

const WEIGHT_BITS: u8 = 64;
const SHRINK: f32 = 1.0 / (1u128 << 96) as f32;
/// Far below every finite shrunken logit. It takes the place of -inf, which times a weight of 0 would be NaN.
const RULED_OUT: f32 = -((1u64 << 33) as f32);
/// A lower log-prob is a probability of 0 in f64, and makes no KL infinite.
const LEAST_LOGPROB: f64 = -745.133;

/// What one side has seen of its row, in those units.
#[derive(Clone, Copy)]
struct Running {
    /// A finite start keeps tiles of -inf from making NaN.
    highest: f32,
    /// The highest logit that faces a -inf of the other side's.
    unmatched: f32,
    weights: f64,
    /// Of weights times this side's differences.
    own: f64,
    /// Of weights times the other side's differences.
    other: f64,
}

pub(crate) fn forward(
    student: &HostLogits,
    teacher: &HostLogits,
    level: Level,
    threads: Option<usize>,
    results: &mut [f32],
) {
    let models = [student, teacher];
    planes::fill(student, threads, results, |position| {
        let planes = match reference::row(student, position) {
            Ok(Some((_, id))) => {
                let rows = models.map(|logits| &logits.memory[logits.locate(position).2]);
                let sides = dispatch!(level, simd => sum_rows(simd, models, rows));
                [0, 1].map(|side| {
                    let (logits, other) = (models[side], 1 - side);
                    let chosen = id.map(|id| logits.value(rows[side], id));
                    sides[side].results(logits.temperature, chosen, &sides[other], models[other].temperature)
                })
            }
            Ok(None) => [std::array::from_fn(planes::masked); 2],
            Err(_) => [[f32::NAN; SIDE_PLANES]; 2],
        };
        bytemuck::cast::<_, [f32; 2 * SIDE_PLANES]>(planes)
    });
}

#[inline(always)]
fn sum_rows<S: Simd>(simd: S, models: [&HostLogits; 2], bytes: [&[u8]; 2]) -> [Running; 2] {
    let rows = [0, 1].map(|side| Row::new(models[side].dtype, bytes[side]));
    let exponentials = models.map(|logits| Exponential::times_power_of_two(logits.scale() / SHRINK, WEIGHT_BITS));
    let start =
        Running { highest: f32::MIN * SHRINK, unmatched: f32::NEG_INFINITY, weights: 0.0, own: 0.0, other: 0.0 };
    let zeros = f32x16::splat(simd, 0.0);
    let (mut sides, mut logits): (_, [Decoded<S>; 2]) = ([start; 2], [[[zeros; 2]; _]; 2]);
    for index in 0..rows[0].tiles() {
        // A NaN among the logits leaves these unspecified, and makes that side's sums NaN.
        let (mut highest, mut any_infinite, mut steps) = ([0.0; 2], false, 0);
        for side in 0..2 {
            let (mut top, mut bottom) = (f32x16::splat(simd, sides[side].highest), zeros);
            steps = rows[side].tile(index).decode(
                simd,
                &mut logits[side],
                #[inline(always)]
                |[first, second]| {
                    let (first, second) = (first * SHRINK, second * SHRINK);
                    (top, bottom) = (first.max(second).max(top), first.min(second).min(bottom));
                    [first, second]
                },
            );
            highest[side] = top.reduce_max();
            any_infinite |= bottom.simd_eq(f32::NEG_INFINITY).any_true();
        }
        if any_infinite {
            replace_infinities(simd, &mut logits, steps, &mut sides);
        }
        let before = sides.map(|side| side.highest);
        for (own, other) in [(0, 1), (1, 0)] {
            let (side, exponential) = (&mut sides[own], exponentials[own]);
            if highest != before {
                side.raise(exponential, highest[own], f64::from(highest[other]) - f64::from(before[other]));
            }
            let (mut weights, mut own_sums, mut other_sums) = (zeros, zeros, zeros);
            for (step, (owns, others)) in rows[own].tile(index).steps().zip(logits[own].iter().zip(&logits[other])) {
                step.prefetch_ahead();
                for half in 0..2 {
                    let difference = owns[half] - highest[own];
                    let (fraction, whole) = exponential.factors(difference);
                    let weight = fraction * whole;
                    weights += weight;
                    own_sums = weight.mul_add(difference, own_sums);
                    other_sums = weight.mul_add(others[half] - highest[other], other_sums);
                }
            }
            side.weights += total(weights);
            side.own += total(own_sums);
            side.other += total(other_sums);
        }
    }
    sides
}

/// Makes each -inf in the first `steps` finite, and notes the logits that face one.
#[inline(always)]
fn replace_infinities<S: Simd>(
    simd: S,
    [student, teacher]: &mut [Decoded<S>; 2],
    steps: usize,
    sides: &mut [Running; 2],
) {
    let (nothing, ruled_out) = (f32x16::splat(simd, f32::NEG_INFINITY), f32x16::splat(simd, RULED_OUT));
    let mut unmatched = [nothing; 2];
    for (student, teacher) in student[..steps].as_flattened_mut().iter_mut().zip(teacher.as_flattened_mut()) {
        let infinite = [student.simd_eq(nothing), teacher.simd_eq(nothing)];
        unmatched[0] = infinite[1].select(*student, nothing).max(unmatched[0]);
        unmatched[1] = infinite[0].select(*teacher, nothing).max(unmatched[1]);
        (*student, *teacher) = (infinite[0].select(ruled_out, *student), infinite[1].select(ruled_out, *teacher));
    }
    for side in 0..2 {
        sides[side].unmatched = sides[side].unmatched.max(unmatched[side].reduce_max());
    }
}

impl Running {
    /// Corrects the sums for this side's maximum rising to `highest`, and for the other side's rise.
    fn raise(&mut self, exponential: Exponential, highest: f32, other_rise: f64) {
        let (factor, own_rise) =
            (exponential.rescaling(self.highest, highest), f64::from(highest) - f64::from(self.highest));
        self.own = (self.own - own_rise * self.weights) * factor;
        self.other = (self.other - other_rise * self.weights) * factor;
        self.weights *= factor;
        self.highest = highest;
    }

    /// NaN for a row with a fault. The maximum alone adds 1, so a smaller sum means that every logit was -inf.
    fn log_sum(&self) -> f64 {
        let sum = self.weights / f64::from(WEIGHT_BITS).exp2();
        if sum >= 0.5 { sum.ln() } else { f64::NAN }
    }

    /// This side's planes. `chosen` is the logit of the id.
    fn results(
        &self,
        temperature: f64,
        chosen: Option<f64>,
        other: &Self,
        other_temperature: f64,
    ) -> [f32; SIDE_PLANES] {
        let (log_sum, other_log_sum) = (self.log_sum(), other.log_sum());
        if log_sum.is_nan() {
            return [f32::NAN; SIDE_PLANES];
        }
        let reference = f64::from(self.highest / SHRINK);
        let logprob = |logit: f64| (logit - reference) / temperature - log_sum;
        let mean = |sum: f64| sum / self.weights / f64::from(SHRINK);
        let entropy = log_sum - mean(self.own) / temperature;
        let cross_entropy = other_log_sum - mean(self.other) / other_temperature;
        let kl = if other_log_sum.is_nan() {
            f64::NAN
        } else if logprob((self.unmatched / SHRINK).into()) > LEAST_LOGPROB {
            f64::INFINITY
        } else {
            (cross_entropy - entropy).max(0.0)
        };
        let chosen = chosen.map_or(0.0, |logit| logprob(logit).min(0.0));
        [chosen, reference, log_sum, entropy.max(0.0), kl].map(|value| value as f32)
    }
}
