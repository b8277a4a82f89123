//! One way to call every backend.

use frontier_opd::cuda::{Buffer, Gpu, Launch, Outputs, Stream};
use frontier_opd::{Device, HostBatch, OnInvalid, Options, Result, Scores, SimdLevel, score_into};

/// Outputs start as this, so that a byte which no backend writes is noticed.
pub const POISON: u8 = 0xa5;

#[derive(Clone, Copy, Debug)]
pub enum Backend {
    /// Data on the host.
    Host(Options),
    /// Data on the GPU, with the tuned launch or another.
    Resident(Option<Launch>),
}

fn gpu() -> &'static Gpu {
    Gpu::open_without_probe(0).unwrap()
}

pub fn stream() -> Stream {
    gpu().stream().unwrap()
}

pub fn on_standin() -> bool {
    gpu().name().starts_with("stand-in")
}

pub fn poisoned(stream: &Stream, len: usize) -> Buffer {
    stream.upload(&vec![POISON; len]).unwrap()
}

impl Backend {
    pub fn reference() -> Self {
        Self::Host(Options::on(Device::Reference))
    }

    /// Each SIMD level that this machine has, and the best one on a single thread.
    pub fn cpus() -> Vec<Self> {
        let cpu = Options::on(Device::Cpu);
        let levels = SimdLevel::available().into_iter().map(|level| Options { simd: Some(level), ..cpu });
        levels.chain([Options { threads: Some(1), ..cpu }]).map(Self::Host).collect()
    }

    /// Resident data comes first: its buffers end with their arrays, so a stray read is out of bounds.
    pub fn gpus() -> Vec<Self> {
        vec![Self::Resident(None), Self::Host(Options::on(Device::Cuda(gpu().ordinal())))]
    }

    pub fn is_cuda(&self) -> bool {
        matches!(self, Self::Resident(_) | Self::Host(Options { device: Device::Cuda(_), .. }))
    }

    /// The scores, and the gaps' bytes if they are wanted.
    pub fn score(&self, batch: &HostBatch, on_invalid: OnInvalid, with_gaps: bool) -> Result<(Scores, Vec<u8>)> {
        let gap_bytes = if with_gaps { batch.shape().0 * batch.shape().1 * batch.gap_dtype().size() } else { 0 };
        match *self {
            Self::Host(options) => {
                let (mut scores, mut gaps) = (Scores::new(batch.responses()), vec![POISON; gap_bytes]);
                score_into(batch, &Options { on_invalid, ..options }, &mut scores, with_gaps.then_some(&mut gaps))?;
                Ok((scores, gaps))
            }
            Self::Resident(launch) => {
                let stream = stream();
                let resident = stream.upload_batch(batch)?;
                let results = poisoned(&stream, batch.responses() * Outputs::RESPONSE_BYTES);
                let gaps = poisoned(&stream, gap_bytes);
                let outputs = Outputs::within(results.memory(), with_gaps.then(|| gaps.memory()));
                stream.enqueue_scores(&resident.batch(), &outputs, launch)?;
                stream.check_scores(&resident.batch(), &outputs, on_invalid)?;
                Ok((stream.download_scores(&outputs)?, stream.download(gaps.memory())?))
            }
        }
    }

    pub fn scores(&self, batch: &HostBatch) -> Scores {
        self.score(batch, OnInvalid::Skip, false).unwrap().0
    }
}

#[track_caller]
pub fn assert_same_bits(found: &Scores, expected: &Scores, context: impl std::fmt::Debug) {
    let row = |s: &Scores, i: usize| (s.disagreement[i].to_bits(), s.agreement[i].to_bits(), s.tokens[i], s.status[i]);
    assert_eq!(found.len(), expected.len(), "{context:?}");
    for index in 0..found.len() {
        assert_eq!(row(found, index), row(expected, index), "response {index} differs: {context:?}");
    }
}

/// Scores, and gaps where the layout has them, are the reference's bit for bit.
#[track_caller]
pub fn assert_parity(backends: &[Backend], batch: &HostBatch, with_gaps: bool, context: impl std::fmt::Debug) {
    let (expected, expected_gaps) = Backend::reference().score(batch, OnInvalid::Skip, with_gaps).unwrap();
    for backend in backends {
        assert_same_bits(&backend.scores(batch), &expected, (backend, &context));
        if with_gaps {
            let (scores, gaps) = backend.score(batch, OnInvalid::Skip, true).unwrap();
            assert_same_bits(&scores, &expected, (backend, &context, "with gaps"));
            let differs = gaps.iter().zip(&expected_gaps).position(|(a, b)| a != b);
            assert_eq!(differs, None, "a byte of the gaps differs: {backend:?}, {context:?}");
        }
    }
}
