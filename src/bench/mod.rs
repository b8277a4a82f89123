//! Benchmarks: each checks its result, then times it beside a plain read of the same bytes.
//!
//! ```
//! use frontier_opd::{Options, bench};
//!
//! let measured = bench::measure(&"120x512 bf16 ragged".parse()?, &Options::default())?;
//! assert_eq!(measured.bytes, 120 * 512 * 5);
//! # Ok::<(), frontier_opd::Error>(())
//! ```

mod case;
mod cpu;
mod gpu;
pub mod synthetic;

use std::time::{Duration, Instant};

pub use case::{Case, standard_cases, sweep_cases};
pub use cpu::plain_read;
pub use gpu::{Sweep, sweep};

use crate::planes::Plane;
use crate::{Device, Error, Options, Result, Side};

/// The median times of one case.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Measurement {
    /// The case's name.
    pub case: String,
    /// Positions in the batch, masked ones included. For logits, rows.
    pub tokens: usize,
    /// Bytes of input, masked ones included.
    pub bytes: usize,
    /// One call, with every check on.
    pub seconds: f64,
    /// A plain read of those bytes or, for host data on a GPU, a copy of them from pinned memory.
    pub baseline_seconds: f64,
    /// For data on a GPU, the host's time in a call that does not wait. The other two are the GPU's, between events.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_seconds: Option<f64>,
}

impl Measurement {
    /// The rate as a share of the baseline's. It passes 1 where padding is never read.
    pub fn share(&self) -> f64 {
        self.baseline_seconds / self.seconds
    }
}

/// Checks and times one case on `options.device`. A wrong result is an error.
pub fn measure(case: &Case, options: &Options) -> Result<Measurement> {
    if case.has("host") && !matches!(options.device, Device::Cuda(_)) {
        return Err(Error::Argument(format!("{case}: \"host\" times the copy to a GPU, so it needs a cuda device")));
    }
    // The read must have the same instruction set as the case.
    let options = &Options { simd: Some(options.simd_level()?), ..*options };
    let data = case.data();
    let ([seconds, baseline_seconds], host_seconds) = match options.device {
        Device::Cuda(ordinal) => gpu::measure(case, &data, ordinal, options)?,
        _ => (cpu::measure(case, &data, options)?, None),
    };
    let bytes = data.arrays().iter().map(|array| array.len()).sum();
    Ok(Measurement { case: case.to_string(), tokens: data.tokens()?, bytes, seconds, baseline_seconds, host_seconds })
}

/// Something that runs once and says how long it took.
pub type Contender<'a> = &'a mut dyn FnMut() -> Result<Duration>;

/// Each contender's median seconds. They take turns, so that a noisy machine slows them alike:
/// one round to warm up, then at least 9, and up to 301 while `budget` lasts.
pub fn race<const N: usize>(budget: Duration, mut contenders: [Contender; N]) -> Result<[f64; N]> {
    let (start, mut rounds) = (Instant::now(), Vec::new());
    while rounds.len() < 10 || (rounds.len() < 302 && start.elapsed() < budget) {
        rounds.push(contenders.iter_mut().map(|run| run()).collect::<Result<Vec<_>>>()?);
    }
    Ok(std::array::from_fn(|contender| {
        let mut times: Vec<_> = rounds[1..].iter().map(|round| round[contender]).collect();
        times.sort();
        times[times.len() / 2].as_secs_f64()
    }))
}

/// The wall-clock time of `work`.
pub fn clock<T>(work: impl FnOnce() -> Result<T>) -> Result<Duration> {
    let start = Instant::now();
    std::hint::black_box(work()?);
    Ok(start.elapsed())
}

fn expect(right: bool, case: &Case) -> Result<()> {
    if right { Ok(()) } else { Err(Error::Device(format!("{case}: the result is wrong, so it was not timed"))) }
}

/// Whether log-probs are within twice the promised tolerance, as two backends' are of each other.
fn close(found: &[f32], expected: &[f32]) -> bool {
    found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= 2e-5 * (1.0 + b.abs()))
}

/// The same of the two KLs among a pair's planes, which depend on every sum of the pass.
fn same_kls(found: &[f32], expected: &[f32], positions: usize) -> bool {
    let mut places = [Side::Student, Side::Teacher].into_iter().flat_map(|side| Plane::Kl.range(side, positions));
    places.all(|at| (found[at] - expected[at]).abs() <= 2e-4 * (1.0 + expected[at]))
}
