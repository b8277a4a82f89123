//! The shape of a scoring launch. No shape changes a bit of any result.

use super::{DeviceBatch, Gpu};
use crate::base::batch::Layout;
use crate::{Error, Result};

/// How a batch is dealt to the GPU's threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Launch {
    /// Threads that share one response in a block: a power of two up to 256.
    pub team: u32,
    /// Blocks that share one response. More than one costs a second, small launch.
    pub parts: u32,
}

const MAX_TEAM: usize = 256;
const MAX_PARTS: usize = 4096;
/// Tokens that a thread loads at once.
const STEP: usize = 16;
const TOKENS_A_THREAD: usize = 64;
const THREADS_A_MULTIPROCESSOR: usize = 2048;

impl Launch {
    /// The shape that [`Stream::enqueue_scores`](super::Stream::enqueue_scores) uses by default.
    pub fn choose(gpu: &Gpu, batch: &DeviceBatch) -> Self {
        let ((rows, columns), responses) = (batch.shape(), batch.responses().max(1));
        let length = match batch.layout {
            Layout::Rows | Layout::Lengths(_) => columns,
            Layout::Offsets(_) | Layout::Spans(_) => columns.min(rows * columns / responses),
        };
        let chip = gpu.multiprocessors() * THREADS_A_MULTIPROCESSOR;
        let share = (length * responses / chip).clamp(STEP, TOKENS_A_THREAD);
        let threads = length.div_ceil(share).next_power_of_two();
        let parts = (threads / MAX_TEAM).min(4 * chip / MAX_TEAM / responses).clamp(1, MAX_PARTS);
        Self { team: threads.min(MAX_TEAM) as u32, parts: if threads > 4 * MAX_TEAM { parts as u32 } else { 1 } }
    }

    pub(super) fn check(self) -> Result<Self> {
        if self.team.is_power_of_two()
            && self.team as usize <= MAX_TEAM
            && (1..=MAX_PARTS).contains(&(self.parts as usize))
        {
            return Ok(self);
        }
        Err(Error::Argument(format!(
            "a team is a power of two up to {MAX_TEAM}, in 1 to {MAX_PARTS} parts: not {self:?}"
        )))
    }

    /// Threads in a block. A team wider than a warp is the whole block.
    pub(super) fn block(self) -> u32 {
        if self.team > 32 { self.team } else { 128 }
    }
}
