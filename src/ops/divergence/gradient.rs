//! The vectorised, threaded backward pass. kernels/divergence.cuh takes the same steps.
//!
//! With p and q the student's and the teacher's probabilities of an entry, the derivatives by its scaled logit are:
//!
//! | of | derivative |
//! |---|---|
//! | the log-prob | 1 at the id, less p |
//! | the log-sum-exp | p |
//! | the entropy | -p (ln p + entropy) |
//! | the reverse KL | p (ln p - ln q - reverse KL) |
//! | the forward KL | p - q |
//!
//! For an entry that has nearly all of the probability, each of these is a small difference of large numbers. At a
//! temperature of 0.001, `ln q` and the reverse KL are both in the thousands, and their rounding is all that is left.
//! But a row's derivatives add up to 0, or to 1 for the log-sum-exp. So that entry, the **dominant** one, is given
//! what the others leave.

use fearless_simd::{Level, f32x16, prelude::*, u8x64, u16x32, u32x16};
use half::{f16, slice::HalfFloatSliceExt};

use super::planes::{Models, Plane};
use crate::base::simd::dispatch;
use crate::base::threads;
use crate::ops::logits::exponential::Exponential;
use crate::ops::logits::row::{Decoded, Row, STEP, Tile, total};
use crate::ops::logits::{planes::rows_a_job, reference};
use crate::{DType, HostLogits, Side};

/// A lower log-prob counts as a probability of 0, so a logit of -inf gets no gradient. [`Exponential`] ends here.
const LEAST_LOGPROB: f32 = -69.0;
/// An entry with a higher log-prob is dominant. This is a probability of 3/4, so no rounding can give a row two.
const DOMINANT_LOGPROB: f32 = -0.2877;

/// A row of logits, and what turns them into log-probs.
struct Softmax<'a> {
    row: Row<'a>,
    reference: f32,
    inverse_temperature: f32,
    log_sum: f32,
}

/// A row's weights, each divided by the student's temperature.
#[derive(Clone, Copy)]
struct Factors {
    logprob: f32,
    log_sum: f32,
    entropy: f32,
    reverse_kl: f32,
    forward_kl: f32,
    /// All that multiplies p and is the same for every entry.
    constant: f32,
}

pub(crate) fn backward(
    models: &Models<&[u8]>,
    results: &[f32],
    weights: &[f32],
    level: Level,
    threads: Option<usize>,
    gradient: &mut [u8],
) {
    let student = &models.student;
    let rows_a_job = rows_a_job(student.vocab);
    let threads = threads::count(threads, student.positions() / rows_a_job);
    threads::share(threads, gradient.chunks_mut(rows_a_job * student.row_bytes()).enumerate(), |jobs| {
        for (job, rows) in jobs {
            for (position, row) in (job * rows_a_job..).zip(rows.chunks_exact_mut(student.row_bytes())) {
                backward_row(models, results, weights, position, level, row);
            }
        }
    });
}

fn backward_row(
    models: &Models<&[u8]>,
    results: &[f32],
    weights: &[f32],
    position: usize,
    level: Level,
    row: &mut [u8],
) {
    let student = &models.student;
    let result = |plane, side| models.entry(results, plane, side, position);
    let weight = |plane, side| (f64::from(models.entry(weights, plane, side, position)) / student.temperature) as f32;
    let logprob = if student.ids.is_some() { weight(Plane::Logprob, Side::Student) } else { 0.0 };
    let [log_sum, entropy] = [Plane::LogSum, Plane::Entropy].map(|plane| weight(plane, Side::Student));
    let [reverse_kl, forward_kl] = [Side::Student, Side::Teacher].map(|side| weight(Plane::Kl, side));
    if result(Plane::LogSum, Side::Student) == f32::NEG_INFINITY
        || [logprob, log_sum, entropy, reverse_kl, forward_kl] == [0.0; 5]
    {
        return row.fill(0);
    }
    // An infinite KL does no harm while it has no weight.
    let reverse_term = if reverse_kl == 0.0 { 0.0 } else { reverse_kl * result(Plane::Kl, Side::Student) };
    let constant = forward_kl + log_sum - logprob - entropy * result(Plane::Entropy, Side::Student) - reverse_term;
    let factors = Factors { logprob, log_sum, entropy, reverse_kl, forward_kl, constant };

    let own = Softmax::new(student, position, |plane| result(plane, Side::Student));
    // Without weight on a KL, the teacher's row is not read.
    let teacher = models.teacher.as_ref().filter(|_| reverse_kl != 0.0 || forward_kl != 0.0);
    let other = teacher.map(|teacher| Softmax::new(teacher, position, |plane| result(plane, Side::Teacher)));
    let sound = constant.is_finite() && other.iter().chain([&own]).all(|side| !side.log_sum.is_nan());
    let (true, Ok(id)) = (sound, reference::id(student, position)) else {
        return row.fill(0xff); // A NaN in every type.
    };
    dispatch!(level, simd => write_row(simd, &own, other.as_ref(), factors, id, student.dtype, row));
}

#[inline(always)]
fn write_row<S: Simd>(
    simd: S,
    student: &Softmax,
    teacher: Option<&Softmax>,
    factors: Factors,
    id: Option<usize>,
    dtype: DType,
    output: &mut [u8],
) {
    let zeros: Decoded<S> = [[f32x16::splat(simd, 0.0); 2]; _];
    let (mut own, mut other, mut first) = (zeros, zeros, 0);
    // The dominant entry's index, and the sum of all other derivatives.
    let (mut dominant, mut others_sum) = (None, 0.0);
    for index in 0..student.row.tiles() {
        let (tile, teachers_tile) = (student.row.tile(index), teacher.map(|teacher| teacher.row.tile(index)));
        let (steps, highest) = student.logprobs(simd, tile, &mut own);
        let dominant_in_tile = if highest.simd_gt(DOMINANT_LOGPROB).any_true() { find_dominant(&own) } else { None };
        if let Some((teacher, tile)) = teacher.zip(teachers_tile) {
            teacher.logprobs(simd, tile, &mut other);
        }
        // The derivatives take the place of the student's log-probs.
        let prefetched = tile.steps().zip(teachers_tile.unwrap_or(tile).steps());
        for (steps, (owns, others)) in prefetched.zip(own.iter_mut().zip(&other)) {
            steps.0.prefetch_ahead();
            steps.1.prefetch_ahead();
            for (own, &other) in owns.iter_mut().zip(others) {
                let factor =
                    (*own - other).mul_add(factors.reverse_kl, own.mul_add(-factors.entropy, factors.constant));
                *own = probability_times(*own, factor);
            }
        }
        let derivatives = own[..steps].as_flattened_mut();
        if factors.forward_kl != 0.0 {
            for (derivative, &other) in derivatives.iter_mut().zip(other.as_flattened()) {
                *derivative -= probability_times(other, f32x16::splat(simd, factors.forward_kl));
            }
        }
        if let Some(id) = id.filter(|id| (first..first + steps * STEP).contains(id)) {
            derivatives[(id - first) / 16][id % 16] += factors.logprob;
        }
        if let Some(index) = dominant_in_tile {
            derivatives[index / 16][index % 16] = 0.0;
            dominant = Some(first + index);
        }
        let mut sums = [f32x16::splat(simd, 0.0); 2];
        for step in &own[..steps] {
            sums = [sums[0] + step[0], sums[1] + step[1]];
        }
        others_sum += total(sums[0] + sums[1]);
        // Only a row's last step can be short, and it is a tile of its own.
        let (rest, mut last) = (&mut output[first * dtype.size()..], [0; STEP * 4]);
        let short = rest.len() < STEP * dtype.size();
        store(dtype, &own[..steps], if short { &mut last } else { &mut *rest });
        if short {
            rest.copy_from_slice(&last[..rest.len()]);
        }
        first += steps * STEP;
    }
    if let Some(index) = dominant {
        let (derivative, size) = ((f64::from(factors.log_sum) - others_sum) as f32, dtype.size());
        let mut step = [0; STEP * 4];
        store(dtype, &[[f32x16::splat(simd, derivative); 2]], &mut step);
        output[index * size..][..size].copy_from_slice(&step[..size]);
    }
}

/// The index of the dominant entry among a tile's log-probs.
fn find_dominant<S: Simd>(logprobs: &Decoded<S>) -> Option<usize> {
    logprobs.as_flattened().iter().flat_map(|vector| **vector).position(|logprob| logprob > DOMINANT_LOGPROB)
}

impl<'a> Softmax<'a> {
    fn new(logits: &HostLogits<'a>, position: usize, result: impl Fn(Plane) -> f32) -> Self {
        Self {
            row: Row::new(logits.dtype, &logits.memory[logits.locate(position).2]),
            reference: result(Plane::Reference),
            inverse_temperature: logits.temperature.recip() as f32,
            log_sum: result(Plane::LogSum),
        }
    }

    /// Decodes a tile as log-probs, and returns how many steps they fill and the highest in each lane.
    /// They are finite, so that a weight of 0 removes them.
    #[inline(always)]
    fn logprobs<S: Simd>(&self, simd: S, tile: Tile, room: &mut Decoded<S>) -> (usize, f32x16<S>) {
        let mut highest = f32x16::splat(simd, f32::MIN);
        let steps = tile.decode(
            simd,
            room,
            #[inline(always)]
            |mut logits| {
                for logit in &mut logits {
                    *logit = (*logit - self.reference).mul_sub(self.inverse_temperature, self.log_sum).max(f32::MIN);
                }
                highest = logits[0].max(logits[1]).max(highest);
                logits
            },
        );
        (steps, highest)
    }
}

/// 0 where the probability is, whatever the factor.
#[inline(always)]
fn probability_times<S: Simd>(logprob: f32x16<S>, factor: f32x16<S>) -> f32x16<S> {
    let (fraction, whole) = Exponential::new(std::f32::consts::LOG2_E).factors(logprob);
    logprob.simd_gt(LEAST_LOGPROB).select(fraction * whole * factor, f32x16::splat(logprob.simd, 0.0))
}

/// Writes whole steps at the start of `bytes`, each value rounded to the nearest of `dtype`.
#[inline(always)]
fn store<S: Simd>(dtype: DType, steps: &[[f32x16<S>; 2]], bytes: &mut [u8]) {
    let lines = bytes.as_chunks_mut::<64>().0.iter_mut();
    match dtype {
        DType::BF16 => {
            for (line, values) in lines.zip(steps) {
                let upper_halves = round_to_bf16(values[0]).unzip_high(round_to_bf16(values[1]));
                upper_halves.bitcast::<u8x64<S>>().store_slice(line);
            }
        }
        DType::F16 => {
            for (line, values) in lines.zip(steps) {
                let mut halves = [f16::ZERO; STEP];
                halves.convert_from_f32_slice([*values[0], *values[1]].as_flattened());
                *line = bytemuck::cast(halves);
            }
        }
        _ => {
            for (line, values) in lines.zip(steps.as_flattened()) {
                values.bitcast::<u8x64<S>>().store_slice(line);
            }
        }
    }
}

/// Leaves the nearest bf16, with ties to even, in the upper half of each value.
#[inline(always)]
fn round_to_bf16<S: Simd>(values: f32x16<S>) -> u16x32<S> {
    let bits: u32x16<S> = values.bitcast();
    (bits + 0x7fff + ((bits >> 16) & 1)).bitcast()
}
