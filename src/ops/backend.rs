//! Chooses what runs an op on host data.

use fearless_simd::Level;

use super::probe::{self, Op};
use crate::cuda::Gpu;
use crate::{Device, Options, Result};

/// One of the three implementations that every op has.
pub(crate) enum Backend {
    Reference,
    Cpu(Level),
    Cuda(&'static Gpu),
}

impl Options {
    /// The backend that these options ask for, once it has passed the probe of `op` in this process.
    pub(crate) fn backend(&self, op: Op) -> Result<Backend> {
        match self.device {
            Device::Reference => Ok(Backend::Reference),
            Device::Auto | Device::Cpu => {
                let simd = self.simd_level()?;
                probe::trust_cpu(op, simd)?;
                Ok(Backend::Cpu(simd.0))
            }
            Device::Cuda(ordinal) => {
                let gpu = Gpu::open(ordinal)?;
                gpu.trust(op)?;
                Ok(Backend::Cuda(gpu))
            }
        }
    }
}
