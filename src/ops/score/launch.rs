//! The shape of a scoring launch, chosen without a look at the data. No shape changes a bit of any result.
//!
//! kernels/score.cuh explains groups, teams, steps and the queue.

use std::fmt;

use crate::base::batch::Layout;
use crate::cuda::{DeviceBatch, Gpu};
use crate::{Error, MAX_TOKENS, Result};

/// How a batch is dealt to the GPU's threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Launch {
    /// Responses that one block takes: 1 to 128.
    pub group: u32,
    /// Threads that load a response's tokens together: a power of two up to 32. By default each block chooses.
    pub team: Option<u32>,
    /// The most tokens that a block scores alone. A larger group is shared between the blocks of a second launch.
    pub limit: u32,
}

/// `SCORE_BLOCK` of kernels/score.cuh.
pub(super) const BLOCK: u32 = 128;
const BLOCKS_A_MULTIPROCESSOR: usize = 4;
/// Tokens that a thread loads at once.
const STEP: usize = 16;
/// Tokens that give each of a block's threads one step.
const ROUND: usize = BLOCK as usize * STEP;
/// How often a large batch fills the GPU with blocks. With fewer, the last ones would leave it idle for longer.
const WAVES: usize = 8;
/// Below this, a second launch would cost more than it saves.
const LEAST_LIMIT: usize = 8 * ROUND;

/// What the second launch needs.
pub(super) struct Queue {
    pub bytes: usize,
    pub blocks: usize,
}

impl Queue {
    /// The queue starts with its length, which must be zeroed.
    pub const LENGTH_BYTES: usize = 8;
    /// The kernel works out how many parts fit, and a group that does not is scored by its own block.
    const PART_BYTES: usize = 48;
    const MAX_PARTS: usize = 1 << 14;
}

fn blocks_at_once(gpu: &Gpu) -> usize {
    gpu.multiprocessors() * BLOCKS_A_MULTIPROCESSOR
}

/// The most that the mean length of a batch's responses can be, unless its spans overlap.
fn mean_length(batch: &DeviceBatch) -> usize {
    let (rows, columns) = batch.shape();
    (rows * columns).div_ceil(batch.responses().max(1)).min(columns).clamp(1, MAX_TOKENS)
}

impl Launch {
    /// The shape that [`Stream::enqueue_scores`](crate::cuda::Stream::enqueue_scores) uses by default.
    pub fn choose(gpu: &Gpu, batch: &DeviceBatch) -> Self {
        let length = mean_length(batch);
        let one_wave = length.saturating_mul(batch.responses()) / blocks_at_once(gpu);
        let block_tokens = one_wave.clamp(ROUND, 4 * ROUND).max(one_wave / WAVES);
        Self {
            group: (block_tokens / length).clamp(1, BLOCK as usize) as u32,
            team: None,
            limit: (2 * block_tokens).clamp(LEAST_LIMIT, u32::MAX as usize) as u32,
        }
    }

    pub(super) fn check(self) -> Result<Self> {
        if (1..=BLOCK).contains(&self.group) && self.team.is_none_or(|team| team.is_power_of_two() && team <= 32) {
            return Ok(self);
        }
        Err(Error::Argument(format!(
            "a group has 1 to {BLOCK} responses, and a team is a power of two up to 32: not {self}"
        )))
    }

    pub(super) fn limit_in_steps(self) -> u32 {
        (self.limit / STEP as u32).max(1)
    }

    /// `None` if no group can pass the limit, or if the GPU could not allocate a queue without waiting.
    pub(super) fn queue(self, gpu: &Gpu, batch: &DeviceBatch) -> Option<Queue> {
        let (group, limit) = ((self.group as usize).min(batch.responses()), self.limit_in_steps() as usize);
        let row_steps = batch.shape().1.div_ceil(STEP).max(1);
        let largest_group = match batch.layout {
            Layout::Offsets(_) => row_steps + group,
            _ => row_steps.saturating_mul(group),
        };
        if largest_group <= limit || !gpu.has_pool() {
            return None;
        }
        // Each response may end with a step that is not full, and a part has at least half the limit.
        let steps = (mean_length(batch).div_ceil(STEP) + 1).saturating_mul(batch.responses());
        let parts = (steps / limit.div_ceil(2) + 1).min(Queue::MAX_PARTS);
        Some(Queue { bytes: Queue::LENGTH_BYTES + parts * Queue::PART_BYTES, blocks: parts.min(blocks_at_once(gpu)) })
    }
}

impl fmt::Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let team = self.team.map_or("chosen".into(), |team| team.to_string());
        write!(f, "group {}, team {team}, limit {}", self.group, self.limit)
    }
}
