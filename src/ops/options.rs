//! Where and how scores are computed. None of it changes a bit of any response score.

use std::fmt;
use std::str::FromStr;

use crate::{Error, SimdLevel};

/// The backend for data in host memory.
///
/// ```
/// assert_eq!("cuda:1".parse::<frontier_opd::Device>()?, frontier_opd::Device::Cuda(1));
/// # Ok::<(), frontier_opd::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Device {
    /// Where the data is. A PCIe link is no faster than a few cores, so host data stays on the CPU.
    #[default]
    Auto,
    /// The vectorised, threaded CPU path.
    Cpu,
    /// The scalar reference.
    Reference,
    /// The GPU with this ordinal. If it is absent that is an error, never a fall-back.
    Cuda(usize),
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "reference" => Ok(Self::Reference),
            "cuda" => Ok(Self::Cuda(0)),
            _ => name.strip_prefix("cuda:").and_then(|n| n.parse().ok()).map(Self::Cuda).ok_or_else(|| {
                Error::Argument(format!("unknown device {name:?}: use auto, cpu, reference, cuda or cuda:N"))
            }),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Reference => f.write_str("reference"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

impl Device {
    /// What would do the work, such as `cpu (avx2)` or the driver's name for a GPU. Fails if that GPU is absent.
    pub fn describe(self) -> Result<String, Error> {
        Ok(match self {
            Self::Auto | Self::Cpu => format!("cpu ({})", SimdLevel::by_default()?),
            Self::Reference => self.to_string(),
            Self::Cuda(ordinal) => crate::cuda::Gpu::open(ordinal)?.name().to_owned(),
        })
    }
}

/// What to do about an active value that cannot be a log-prob. Bad masks and layouts are errors either way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnInvalid {
    /// Fail, naming the response, token, side and value.
    #[default]
    Raise,
    /// Give that response its [`Status`](crate::Status) and no score.
    Skip,
}

/// Options of [`response_scores`](crate::response_scores), [`token_gaps`](crate::token_gaps) and
/// [`token_logprobs`](crate::token_logprobs).
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// The backend.
    pub device: Device,
    /// What to do about invalid values.
    pub on_invalid: OnInvalid,
    /// The most CPU threads to use. By default one a core, or `RAYON_NUM_THREADS`.
    pub threads: Option<usize>,
    /// The CPU path's instruction set. By default the widest that this machine has, or `FRONTIER_OPD_SIMD`.
    pub simd: Option<SimdLevel>,
}

impl Options {
    /// The defaults, on `device`.
    pub fn on(device: Device) -> Self {
        Self { device, ..Self::default() }
    }

    pub(crate) fn simd_level(&self) -> Result<SimdLevel, Error> {
        self.simd.map_or_else(SimdLevel::by_default, Ok)
    }

    /// The same options, with invalid responses skipped.
    pub fn skipping_invalid(self) -> Self {
        Self { on_invalid: OnInvalid::Skip, ..self }
    }
}
