//! Small fixed inputs that a backend must get right before its first use.
//!
//! The parity suite has run on few machines. On any other, a fault of the hardware, the driver or
//! the compiler must give an error, never a wrong score.

use std::sync::atomic::{AtomicU8, Ordering};

use half::{bf16, f16};

use super::divergence::planes::Models;
use super::logits::planes::{Plane, SIDE_PLANES};
use super::{divergence, logits, score};
use crate::DType::{self, BF16, F16, F32, F64};
use crate::cuda::{Gpu, Launch, Outputs, Stream};
use crate::{Batch, Error, HostBatch, HostLogits, Logits, Memory, Result, Scores, Side, SimdLevel, View};

/// The kernels that one probe covers. A call probes only those of its own op.
#[derive(Clone, Copy)]
pub(crate) enum Op {
    Scores,
    Logprobs,
    /// The divergences, and the gradient of any result over logits.
    Divergences,
}

/// The ops whose probes a backend has passed. No lock guards it, since a fork could copy one while it is held.
pub(crate) struct Passed(AtomicU8);

impl Passed {
    pub const fn none() -> Self {
        Self(AtomicU8::new(0))
    }

    /// Runs `probe`, unless `op` has passed before.
    pub fn ensure(&self, op: Op, probe: impl FnOnce() -> Result<()>) -> Result<()> {
        let bit = 1 << op as u8;
        if self.0.load(Ordering::Relaxed) & bit == 0 {
            probe()?;
            self.0.fetch_or(bit, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Lets every op run without its probe.
    pub fn waive(&self) {
        self.0.store(u8::MAX, Ordering::Relaxed);
    }
}

/// Refuses an instruction set unless it passes the probe of `op`, now or earlier in this process.
pub(crate) fn trust_cpu(op: Op, simd: SimdLevel) -> Result<()> {
    static BY_RANK: [Passed; 8] = [const { Passed::none() }; _];
    BY_RANK[simd.rank()].ensure(op, || check_cpu(op, simd))
}

fn check_cpu(op: Op, simd: SimdLevel) -> Result<()> {
    let backend = format!("cpu ({simd})");
    match op {
        Op::Scores => check_scores(&backend, |batch, scores, gaps| {
            score::cpu::score(batch, batch.check_layout(Some(1))?, simd.0, Some(1), scores, gaps);
            Ok(())
        }),
        Op::Logprobs => check_logprobs(&backend, |rows, output| {
            logits::cpu::logprobs(rows, simd.0, Some(1), output);
            Ok(())
        }),
        Op::Divergences => check_divergences(&backend, |pair| {
            let ([student, teacher], (mut results, mut gradient)) = (pair.on_host()?, pair.outputs());
            divergence::cpu::forward(&student, &teacher, simd.0, Some(1), &mut results);
            let models = Models::pair(student, teacher)?;
            divergence::gradient::backward(&models, &results, &Pair::WEIGHTS, simd.0, Some(1), &mut gradient);
            Ok((results, gradient))
        }),
    }
}

/// Refuses a GPU unless its kernels for `op` pass the probe.
pub(crate) fn check_gpu(op: Op, gpu: &'static Gpu) -> Result<()> {
    let backend = format!("{gpu:?}");
    match op {
        Op::Scores => check_gpu_scores(&backend, &gpu.stream()?),
        Op::Logprobs => check_logprobs(&backend, |rows, output| gpu.logprobs_host(rows, output)),
        Op::Divergences => check_gpu_divergences(&backend, &gpu.stream()?),
    }
}

fn check_gpu_scores(backend: &str, stream: &Stream) -> Result<()> {
    // The second shape queues even these short responses, and the last packed one is then shared between warps.
    for launch in [None, Some(Launch { group: 1, team: Some(2), limit: 2048 })] {
        check_scores(backend, |batch, scores, gaps| {
            let resident = stream.upload_batch(batch)?;
            let results = stream.alloc(batch.responses() * Outputs::RESPONSE_BYTES)?;
            let gaps_on_gpu = stream.alloc(gaps.as_ref().map_or(0, |gaps| gaps.len()))?;
            let outputs = Outputs::within(results.memory(), gaps.is_some().then(|| gaps_on_gpu.memory()));
            stream.enqueue_scores(&resident.batch(), &outputs, launch)?;
            *scores = stream.download_scores(&outputs)?;
            gaps.unwrap_or_default().copy_from_slice(&stream.download(gaps_on_gpu.memory())?);
            Ok(())
        })?;
    }
    Ok(())
}

fn check_gpu_divergences(backend: &str, stream: &Stream) -> Result<()> {
    let (ids, weights) = (stream.upload(&Pair::IDS)?, stream.upload(&Pair::WEIGHTS)?);
    check_divergences(backend, |pair| {
        let rows = [stream.upload(&pair.bytes[0])?, stream.upload(&pair.bytes[1])?];
        let [student, teacher] = pair.over([rows[0].memory(), rows[1].memory()], ids.memory())?;
        let (results, gradient) = pair.outputs();
        let (models, results, gradient) =
            (Models::pair(student, teacher)?, stream.upload(&results)?, stream.upload(&gradient)?);
        stream.enqueue_forward(&models, results.memory())?;
        stream.enqueue_backward(&models, results.memory(), weights.memory(), gradient.memory())?;
        Ok((stream.download(results.memory())?, stream.download(gradient.memory())?))
    })
}

/// Refuses `backend` unless `score` gives the reference's bits. It is given scores to fill and, in some calls, gaps.
pub(crate) fn check_scores(
    backend: &str,
    mut score: impl FnMut(&HostBatch, &mut Scores, Option<&mut [u8]>) -> Result<()>,
) -> Result<()> {
    const ROWS: usize = 16;
    // On the CPU, rows of this width go through the flat pass with a mask, and through the pass over rows with lengths.
    const COLUMNS: usize = 80;
    const OFFSETS: [i64; 10] = [0, 1, 1, 4, 37, 64, 90, 120, 150, (ROWS * COLUMNS) as i64];
    // Whole, short and empty rows, each of which the CPU's pass over rows adds in its own way.
    let lengths: [i64; ROWS] = std::array::from_fn(|row| [64, 80, 20, 0, 50][row % 5]);
    // Short rows, enough to fill a group of the flat pass. No bad value lies among them, or they would be scored again.
    const SHORT_ROWS: usize = 70;
    const SHORT_COLUMNS: usize = 8;
    const SHORT_START: usize = 240;
    let short_lengths: [i64; SHORT_ROWS] = std::array::from_fn(|row| (row % (SHORT_COLUMNS + 1)) as i64);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut draw = || (0..ROWS * COLUMNS).map(|_| -12.0 * rng.f64().powi(8)).collect::<Vec<_>>();
    let (mut student, mut teacher) = (draw(), draw());
    let mut mask: Vec<bool> = (0..ROWS * COLUMNS).map(|at| at % 11 != 3 && !(240..320).contains(&at)).collect();
    // A gap halfway between two units of 2^-32, then a value of each invalid kind. The mask hides the last two.
    (student[0], teacher[0]) = (-2.5 / (1u64 << 32) as f64, 0.0);
    (student[85], teacher[110], student[140]) = (f64::NAN, 0.5, -9999.0);
    (mask[85], mask[110], mask[140]) = (true, false, false);
    // In the long packed response, a value that is too high in every type but bf16, which rounds it to the bound.
    student[840] = 1.002 / 1024.0;

    for sides in [[F32, F32], [BF16, BF16], [F16, F16], [F32, BF16], [BF16, F32], [F64, F32]] {
        let (student, teacher) = (encode(&student, sides[0]), encode(&teacher, sides[1]));
        let matrix = |bytes, dtype| View::strided(bytes, dtype, ROWS, COLUMNS, COLUMNS);
        let rows = Batch::padded(matrix(&student[..], sides[0])?, matrix(&teacher[..], sides[1])?)?;
        let (padded, cut) =
            (rows.with_mask(View::matrix(&mask, ROWS, COLUMNS)?)?, rows.with_lengths(View::vector(&lengths))?);
        let short_matrix = |bytes, dtype| View::strided(bytes, dtype, SHORT_ROWS, SHORT_COLUMNS, SHORT_COLUMNS);
        let starts = sides.map(|dtype| SHORT_START * dtype.size());
        let short = Batch::padded(
            short_matrix(&student[starts[0]..], sides[0])?,
            short_matrix(&teacher[starts[1]..], sides[1])?,
        )?;
        let short_cut = short.with_lengths(View::vector(&short_lengths))?;
        let (student, teacher) = (View::row(&student[..], sides[0]), View::row(&teacher[..], sides[1]));
        let packed = Batch::packed(student, teacher, View::vector(&OFFSETS))?;
        for (batch, with_gaps) in
            [(padded, false), (packed, false), (cut, false), (short, false), (short_cut, false), (padded, true)]
        {
            let gap_bytes = if with_gaps { ROWS * COLUMNS * batch.gap_dtype().size() } else { 0 };
            let (mut expected, mut expected_gaps) = (Scores::new(batch.responses()), vec![0; gap_bytes]);
            let (mut found, mut found_gaps) = (expected.clone(), expected_gaps.clone());
            score::reference::score(&batch, &mut expected, with_gaps.then_some(&mut expected_gaps));
            score(&batch, &mut found, with_gaps.then_some(&mut found_gaps))?;
            if !found.same_bits(&expected) || found_gaps != expected_gaps {
                return Err(refusal(backend, &format!("scores of {} and {} log-probs", sides[0], sides[1])));
            }
        }
    }
    Ok(())
}

/// Refuses `backend` unless `logprobs` fills its output within the promised tolerance, with NaN for a faulty row.
pub(crate) fn check_logprobs(
    backend: &str,
    mut logprobs: impl FnMut(&HostLogits, &mut [f32]) -> Result<()>,
) -> Result<()> {
    const VOCAB: usize = 139;
    const IDS: [i32; 3] = [VOCAB as i32 - 1, 7, 0];
    let mut rng = fastrand::Rng::with_seed(2);
    let mut values: Vec<f64> = (0..IDS.len() * VOCAB).map(|_| 12.0 * rng.f64() - 9.0).collect();
    (values[VOCAB - 1], values[VOCAB + 40], values[2 * VOCAB + 50]) = (6.0, f64::NEG_INFINITY, f64::NAN);

    for dtype in [F32, BF16, F16] {
        let bytes = encode(&values, dtype);
        let rows = Logits::strided(&bytes[..], dtype, VOCAB, [0, VOCAB], View::vector(&IDS))?.with_temperature(0.7)?;
        let (mut expected, mut found) = ([0.0; IDS.len()], [0.0; IDS.len()]);
        logits::reference::logprobs(&rows, &mut expected);
        logprobs(&rows, &mut found)?;
        let close = |(a, b): (&f32, &f32)| (a - b).abs() <= 1e-5 * (1.0 + b.abs()) || (a.is_nan() && b.is_nan());
        if !found.iter().zip(&expected).all(close) {
            return Err(refusal(backend, &format!("log-probs of {dtype} logits")));
        }
    }
    Ok(())
}

/// The student's logits and the teacher's, for two tokens. The width is odd, so the second rows are not aligned.
struct Pair {
    dtypes: [DType; 2],
    bytes: [Vec<u8>; 2],
}

/// The planes of the forward pass, and the bytes of the gradient.
type Passes = (Vec<f32>, Vec<u8>);

impl Pair {
    const VOCAB: usize = 75;
    const IDS: [i32; 2] = [7, Self::VOCAB as i32 - 1];
    const WEIGHTS: [f32; 2 * SIDE_PLANES * Self::IDS.len()] = [0.5; _];

    fn over<M: Memory>(&self, rows: [M; 2], ids: M) -> Result<[Logits<M>; 2]> {
        let ids = View::row(ids, DType::I32);
        let side = |side: usize| Logits::strided(rows[side], self.dtypes[side], Self::VOCAB, [0, Self::VOCAB], ids);
        Ok([side(0)?.with_temperature(0.7)?, side(1)?])
    }

    fn on_host(&self) -> Result<[HostLogits<'_>; 2]> {
        self.over([&self.bytes[0][..], &self.bytes[1][..]], bytemuck::cast_slice(&Self::IDS))
    }

    fn outputs(&self) -> Passes {
        (vec![0.0; Self::WEIGHTS.len()], vec![0; self.bytes[0].len()])
    }
}

/// Refuses `backend` unless both of its `passes` are within the promised tolerance, for every pair of types.
fn check_divergences(backend: &str, passes: impl Fn(&Pair) -> Result<Passes>) -> Result<()> {
    let (tokens, mut rng) = (Pair::IDS.len(), fastrand::Rng::with_seed(3));
    let mut values = [0, 1].map(|_| (0..tokens * Pair::VOCAB).map(|_| 12.0 * rng.f64() - 9.0).collect::<Vec<_>>());
    (values[0][40], values[1][40]) = (f64::NEG_INFINITY, f64::NEG_INFINITY);
    // The student is nearly sure of one entry of its second row, whose gradient is then taken another way.
    values[0][Pair::VOCAB + 20] = 6.0;
    let close = |found: f64, expected: f64, relative: f64| (found - expected).abs() <= 1e-4 + relative * expected.abs();

    for dtypes in [F32, BF16, F16].into_iter().flat_map(|student| [[student, F32], [student, BF16], [student, F16]]) {
        let pair = Pair { dtypes, bytes: [0, 1].map(|side| encode(&values[side], dtypes[side])) };
        let refuse = |what| Err(refusal(backend, &format!("{what} of {} and {} logits", dtypes[0], dtypes[1])));
        let ([student, teacher], (mut expected, mut expected_gradient)) = (pair.on_host()?, pair.outputs());
        divergence::reference::forward(&student, &teacher, &mut expected);
        divergence::reference::backward(&Models::pair(student, teacher)?, &Pair::WEIGHTS, &mut expected_gradient);
        let (found, found_gradient) = passes(&pair)?;

        let planes = [Plane::Logprob, Plane::Entropy, Plane::Kl];
        let places = [Side::Student, Side::Teacher].map(|side| planes.map(|plane| plane.range(side, tokens)));
        if !places.into_iter().flatten().flatten().all(|at| close(found[at].into(), expected[at].into(), 1e-4)) {
            return refuse("divergences");
        }
        // A 16-bit gradient may round to the neighbour of the reference's.
        let relative = if dtypes[0] == F32 { 1e-4 } else { 1e-2 };
        let [found, expected] = [&found_gradient, &expected_gradient].map(|bytes| View::row(&bytes[..], dtypes[0]));
        if !(0..values[0].len()).all(|at| close(found.number(0, at), expected.number(0, at), relative)) {
            return refuse("gradients");
        }
    }
    Ok(())
}

fn encode(values: &[f64], dtype: DType) -> Vec<u8> {
    let values = values.iter().copied();
    match dtype {
        F16 => values.flat_map(|value| f16::from_f64(value).to_ne_bytes()).collect(),
        BF16 => values.flat_map(|value| bf16::from_f64(value).to_ne_bytes()).collect(),
        F32 => values.flat_map(|value| (value as f32).to_ne_bytes()).collect(),
        _ => values.flat_map(f64::to_ne_bytes).collect(),
    }
}

fn refusal(backend: &str, what: &str) -> Error {
    Error::Device(format!(
        "{backend} is refused: on a fixed test batch, its {what} differ from the reference's. \
         Use another device, such as \"reference\", and please report this"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The probe's verdict on a backend that is the reference, but for what `spoil` then does.
    fn verdict(spoil: impl Fn(&mut Scores, &mut [u8])) -> Result<()> {
        check_scores("this backend", |batch, scores, mut gaps| {
            score::reference::score(batch, scores, gaps.as_deref_mut());
            spoil(scores, gaps.unwrap_or_default());
            Ok(())
        })
    }

    #[test]
    fn one_wrong_bit_refuses_a_backend() {
        verdict(|_, _| {}).unwrap();
        let faults: [fn(&mut Scores, &mut [u8]); 5] = [
            |scores, _| scores.disagreement[0] = scores.disagreement[0].next_up(),
            |scores, _| scores.agreement[4] = scores.agreement[4].next_down(),
            |scores, _| scores.tokens[2] += 1,
            |scores, _| scores.status.fill(crate::Status::Ok),
            |_, gaps| gaps.iter_mut().take(1).for_each(|byte| *byte ^= 1),
        ];
        for fault in faults {
            let message = verdict(fault).unwrap_err().to_string();
            assert!(message.starts_with("this backend is refused"), "{message}");
        }
    }

    #[test]
    fn a_log_prob_outside_the_tolerance_refuses_a_backend() {
        let verdict = |spoil: fn(f32) -> f32| {
            check_logprobs("this backend", |rows, output| {
                logits::reference::logprobs(rows, output);
                output.iter_mut().for_each(|logprob| *logprob = spoil(*logprob));
                Ok(())
            })
        };
        verdict(|logprob| logprob - 5e-6).unwrap();
        verdict(|logprob| logprob - 1e-4).unwrap_err();
        verdict(|logprob| if logprob.is_nan() { -1.0 } else { logprob }).unwrap_err();
    }
}
