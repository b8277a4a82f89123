//! Benchmarks on a GPU: timed with events, from a cold L2 cache.

use std::time::Duration;

use super::case::Data;
use super::cpu::{checked_scorer, results};
use super::{Case, clock, close, expect, race, same_kls};
use crate::cuda::{Buffer, DeviceBatch, DeviceMemory, Gpu, Launch, Outputs, Stream};
use crate::{Device, Error, OnInvalid, Options, Result, Scores, planes, token_logprobs};

const BUDGET: Duration = Duration::from_millis(60);
/// For each multiprocessor: five times an A100's or an H100's share of L2.
const FLUSH_BYTES: usize = 2 << 20;

/// The case's seconds and its baseline's, and the host's where those are the GPU's.
type Times = ([f64; 2], Option<f64>);

/// A stream, and what it reads to empty the cache. That read also keeps the GPU busy while the
/// host queues the timed work, so no launch gap is counted.
struct Timer {
    stream: Stream,
    flush: Buffer,
    sink: Buffer,
}

impl Timer {
    fn new(ordinal: usize) -> Result<Self> {
        let gpu = Gpu::open(ordinal)?;
        let stream = gpu.stream()?;
        // The stand-in driver has no cache, and would take minutes.
        let len = if gpu.name().starts_with("stand-in") { 16 } else { gpu.multiprocessors() * FLUSH_BYTES };
        Ok(Self { flush: stream.upload(&vec![0x5au8; len])?, sink: stream.alloc(4)?, stream })
    }

    fn cold(&self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        self.stream.enqueue_read(&[self.flush.memory()], self.sink.memory())?;
        self.stream.time(work)
    }

    /// The GPU's seconds for `enqueue` and for a plain read of `arrays`, and the host's for `enqueue`.
    fn race(&self, enqueue: impl Fn() -> Result<()>, arrays: &[DeviceMemory]) -> Result<Times> {
        let read = || self.stream.enqueue_read(arrays, self.sink.memory());
        let [seconds, baseline, host] =
            race(BUDGET, [&mut || self.cold(&enqueue), &mut || self.cold(read), &mut || clock(&enqueue)])?;
        Ok(([seconds, baseline], Some(host)))
    }

    fn upload(&self, data: &Data) -> Result<[Buffer; 3]> {
        let [first, second, third] = data.arrays().map(|array| self.stream.upload(array));
        Ok([first?, second?, third?])
    }
}

/// A case on the GPU, with room for its results and the CPU path's answer.
struct Scoring<'a> {
    case: &'a Case,
    timer: &'a Timer,
    batch: DeviceBatch<'a>,
    expected: (Scores, Vec<u8>),
}

impl Scoring<'_> {
    /// Checks the bits that `enqueue` gives, and returns a call that queues it again.
    fn checked(&self, enqueue: impl Fn(&Outputs) -> Result<()>) -> Result<impl Fn() -> Result<()>> {
        let stream = &self.timer.stream;
        let scores = stream.upload(&vec![0xffu8; self.batch.responses() * Outputs::RESPONSE_BYTES])?;
        let gaps = stream.upload(&vec![0xffu8; self.expected.1.len()])?;
        let with_gaps = self.case.has("gaps");
        let outputs = Outputs::within(scores.memory(), with_gaps.then(|| gaps.memory()));
        enqueue(&outputs)?;
        let right = stream.download_scores(&outputs)?.same_bits(&self.expected.0);
        expect(right && stream.download::<u8>(gaps.memory())? == self.expected.1, self.case)?;
        Ok(move || enqueue(&Outputs::within(scores.memory(), with_gaps.then(|| gaps.memory()))))
    }

    /// The median seconds of `enqueue`, once its bits are checked.
    fn seconds(&self, enqueue: impl Fn(&Outputs) -> Result<()>) -> Result<f64> {
        let enqueue = self.checked(enqueue)?;
        let [seconds] = race(BUDGET / 20, [&mut || self.timer.cold(&enqueue)])?;
        Ok(seconds)
    }
}

pub(super) fn measure(case: &Case, data: &Data, ordinal: usize, options: &Options) -> Result<Times> {
    let timer = &Timer::new(ordinal)?;
    let stream = &timer.stream;
    if case.has("host") {
        let [seconds] = race(10 * BUDGET, [&mut checked_scorer(case, data, options, Device::Cpu)?])?;
        let copy = stream.time_pinned_copy(data.arrays().iter().map(|array| array.len()).sum())?;
        return Ok(([seconds, copy.as_secs_f64()], None));
    }
    let buffers = timer.upload(data)?;
    let arrays = buffers.each_ref().map(Buffer::memory);
    match data {
        Data::Scores(sample) => {
            let expected = results(case, data, &Options::default())?;
            let scoring = Scoring { case, timer, batch: sample.over(arrays)?, expected };
            let enqueue = scoring.checked(|outputs| stream.enqueue_scores(&scoring.batch, outputs, None))?;
            timer.race(enqueue, &arrays)
        }
        Data::Logits(rows) => {
            let logits = rows.over(arrays)?;
            let output = stream.token_logprobs(&logits, OnInvalid::Raise)?;
            let expected = token_logprobs(&rows.on_host()?, &Options::default())?;
            expect(close(&stream.download(output.memory())?, &expected), case)?;
            timer.race(|| stream.enqueue_logprobs(&logits, output.memory()), &arrays)
        }
        Data::Pair(rows) => {
            let expected = planes::forward(&rows.pair_over(data.arrays())?, &Options::default())?;
            let (models, results) = (rows.pair_over(arrays)?, stream.alloc(size_of_val(&expected[..]))?);
            stream.enqueue_forward(&models, results.memory())?;
            expect(same_kls(&stream.download(results.memory())?, &expected, data.tokens()?), case)?;
            timer.race(|| stream.enqueue_forward(&models, results.memory()), &arrays)
        }
    }
}

/// The times of one case under many launch shapes.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Sweep {
    /// The case's name.
    pub case: String,
    /// The shape that is used by default, and its median seconds.
    pub tuned: (Launch, f64),
    /// The median seconds of the plain kernel, in which a warp scores a response one token at a time.
    pub plain_seconds: f64,
    /// Each shape tried, fastest first.
    pub tried: Vec<(Launch, f64)>,
}

/// Times one case under each launch shape that could suit it, and with the plain kernel. Checks that none changes a bit.
pub fn sweep(case: &Case, ordinal: usize) -> Result<Sweep> {
    let (data, timer) = (case.data(), &Timer::new(ordinal)?);
    let Data::Scores(sample) = &data else {
        return Err(Error::Argument(format!("{case}: logits have only one launch shape")));
    };
    let buffers = timer.upload(&data)?;
    let batch = sample.over(buffers.each_ref().map(Buffer::memory))?;
    let scoring = Scoring { case, timer, batch, expected: results(case, &data, &Options::default())? };
    let stream = &timer.stream;
    let time = |launch| Ok((launch, scoring.seconds(|outputs| stream.enqueue_scores(&batch, outputs, Some(launch)))?));

    // One setting changes at a time. Only the scan has groups.
    let tuned = Launch::choose(stream.gpu(), &batch);
    let powers_of_two = (0..=7).map(|power| 1 << power);
    let teams = powers_of_two.clone().map(|threads| Launch { team: Some(threads), ..tuned });
    let groups =
        powers_of_two.filter(|&group| tuned.team.is_none() && group >= 4).map(|group| Launch { group, ..tuned });
    let limits = [tuned.limit / 4, tuned.limit.saturating_mul(4)].map(|limit| Launch { limit, ..tuned });
    let mut tried = teams.chain(groups).chain(limits).map(time).collect::<Result<Vec<_>>>()?;
    tried.sort_by(|a, b| a.1.total_cmp(&b.1));
    let plain_seconds = scoring.seconds(|outputs| stream.enqueue_plain_scores(&batch, outputs))?;
    Ok(Sweep { case: case.to_string(), tuned: time(tuned)?, plain_seconds, tried })
}
