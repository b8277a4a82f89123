//! Which kernel scores a batch, and in what shape. It is chosen without a look at the data, and changes no bit of any result.
//!
//! kernels/score.cuh introduces the team kernel, the scan and the queue.

use std::fmt;

use crate::base::batch::Layout;
use crate::cuda::{DeviceBatch, Gpu};
use crate::{DType, Error, MAX_TOKENS, Result};

/// How a batch is dealt to the GPU's threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Launch {
    /// Responses that one block of the scan takes: 1 to 128, rounded up to a multiple of its four warps.
    pub group: u32,
    /// Threads that share a response: a power of two up to 128. With `None`, a packed batch with no mask
    /// is scanned if its arrays are aligned to 16 bytes, and any other batch gets the default team.
    pub team: Option<u32>,
    /// The most tokens that a block scores alone. Its teams, or the warps of its scan, have equal shares of this,
    /// and leave longer responses to a second launch.
    pub limit: u32,
}

/// `SCORE_BLOCK` of kernels/response.cuh.
pub(super) const BLOCK_THREADS: u32 = 128;
pub(super) const BLOCK_WARPS: u32 = BLOCK_THREADS / 32;
/// How many blocks of each kernel fit an A100's multiprocessor, as in kernels/score.cuh. No result depends on them.
const RESIDENT_TEAM_BLOCKS: usize = 7;
const RESIDENT_QUEUE_BLOCKS: usize = 5;
/// Tokens that a thread of a team loads at once.
const STEP_TOKENS: usize = 16;
/// Tokens that a warp of the scan loads at once.
const TILE_TOKENS: usize = 256;
/// Eight steps for each of a block's threads. Below this, a second launch would cost more than it saves.
const LEAST_LIMIT_TOKENS: usize = 8 * STEP_TOKENS * BLOCK_THREADS as usize;
/// Responses with a greater mean length keep a team busy enough.
const LONGEST_SCANNED_TOKENS: usize = 1024;

/// The kernel of the first launch.
#[derive(Clone, Copy)]
pub(super) enum Kernel {
    Teams { team_threads: u32 },
    Scan { warp_responses: u32 },
}

impl Kernel {
    pub fn name(self) -> &'static str {
        match self {
            Self::Teams { .. } => "teams",
            Self::Scan { .. } => "scan",
        }
    }

    pub fn block_responses(self) -> u32 {
        match self {
            Self::Teams { team_threads } => BLOCK_THREADS / team_threads,
            Self::Scan { warp_responses } => BLOCK_WARPS * warp_responses,
        }
    }

    /// The share of a block's limit that one team has, or one warp of the scan.
    pub fn share_of(self, limit_tokens: u32) -> u32 {
        match self {
            Self::Teams { .. } => limit_tokens / self.block_responses(),
            Self::Scan { .. } => limit_tokens / BLOCK_WARPS,
        }
    }
}

/// What the second launch needs.
pub(super) struct Queue {
    pub room_responses: usize,
    pub blocks: usize,
}

impl Queue {
    /// The queue starts with its counts, which must be zeroed.
    pub const COUNTS_BYTES: usize = 8;
    /// With at most 2^15 slices in a response, the slices of a full queue can be counted in 32 bits.
    const MOST_RESPONSES: usize = 1 << 16;
}

/// How many threads of the first launch the GPU runs at once.
pub(super) fn resident_threads(gpu: &Gpu) -> usize {
    gpu.multiprocessors() * RESIDENT_TEAM_BLOCKS * BLOCK_THREADS as usize
}

/// The most that the mean length of a batch's responses can be, unless its spans overlap.
fn mean_tokens(batch: &DeviceBatch) -> usize {
    let (rows, columns) = batch.shape();
    (rows * columns).div_ceil(batch.responses().max(1)).min(columns).clamp(1, MAX_TOKENS)
}

/// The most that all of its responses can have together, unless its spans overlap.
fn all_tokens(batch: &DeviceBatch) -> usize {
    mean_tokens(batch).saturating_mul(batch.responses())
}

/// The part of a kernel's name that says which types it takes. The typed kernels need every array aligned to its elements.
pub(super) fn kernel_types(batch: &DeviceBatch) -> &'static str {
    let aligned = batch.arrays().all(|view| view.memory.address.is_multiple_of(view.dtype.size() as u64));
    match (batch.student.dtype, batch.teacher.dtype) {
        (DType::F32, DType::F32) if aligned => "f32",
        (DType::BF16, DType::BF16) if aligned => "bf16",
        (DType::F16, DType::F16) if aligned => "f16",
        (DType::F32, DType::BF16) if aligned => "f32_bf16",
        (DType::BF16, DType::F32) if aligned => "bf16_f32",
        _ => "any",
    }
}

fn can_scan(batch: &DeviceBatch) -> bool {
    matches!(batch.layout, Layout::Offsets(_))
        && batch.mask.is_none()
        && kernel_types(batch) != "any"
        && batch.arrays().all(|view| view.memory.address.is_multiple_of(16))
}

/// Small teams have fewer totals to merge, and large ones finish sooner and load longer runs of memory.
fn default_team(gpu: &Gpu, batch: &DeviceBatch) -> u32 {
    let steps = mean_tokens(batch).div_ceil(STEP_TOKENS);
    // A thread gets four steps, or two where that makes a team of up to four.
    let by_length = (steps / 4).max((steps / 2).min(4));
    // A batch with too few responses to fill the GPU gets larger teams, down to one step for each thread.
    let to_fill_the_gpu = (resident_threads(gpu) / batch.responses().max(1)).min(steps);
    by_length.max(to_fill_the_gpu).next_power_of_two().clamp(2, BLOCK_THREADS as usize) as u32
}

/// A warp gets about six tiles, or as little as one if the batch would not fill the GPU otherwise.
fn default_group(gpu: &Gpu, batch: &DeviceBatch) -> u32 {
    let warp_tokens = (all_tokens(batch) / (resident_threads(gpu) / 32)).clamp(TILE_TOKENS, 6 * TILE_TOKENS);
    BLOCK_WARPS * (warp_tokens / mean_tokens(batch)).clamp(1, 32) as u32
}

impl Launch {
    /// The shape that [`Stream::enqueue_scores`](crate::cuda::Stream::enqueue_scores) uses by default.
    pub fn choose(gpu: &Gpu, batch: &DeviceBatch) -> Self {
        let (group, team_threads) = (default_group(gpu, batch), default_team(gpu, batch));
        let is_scanned = can_scan(batch) && mean_tokens(batch) <= LONGEST_SCANNED_TOKENS;
        // A queued response is longer than an equal share of the limit. With this limit, the queue has room for all such.
        let block_responses = group.max(BLOCK_THREADS / team_threads) as usize;
        let limit = all_tokens(batch).div_ceil(Queue::MOST_RESPONSES).saturating_mul(block_responses);
        Self {
            group,
            team: (!is_scanned).then_some(team_threads),
            limit: limit.clamp(LEAST_LIMIT_TOKENS, u32::MAX as usize) as u32,
        }
    }

    pub(super) fn check(self) -> Result<Self> {
        let is_team = |threads: u32| threads.is_power_of_two() && threads <= BLOCK_THREADS;
        if (1..=BLOCK_THREADS).contains(&self.group) && self.team.is_none_or(is_team) {
            return Ok(self);
        }
        Err(Error::Argument(format!(
            "a group has 1 to {BLOCK_THREADS} responses, and a team is a power of two up to {BLOCK_THREADS}: not {self:?}"
        )))
    }

    pub(super) fn kernel(self, gpu: &Gpu, batch: &DeviceBatch) -> Kernel {
        match self.team {
            Some(team_threads) => Kernel::Teams { team_threads },
            None if can_scan(batch) => Kernel::Scan { warp_responses: self.group.div_ceil(BLOCK_WARPS) },
            None => Kernel::Teams { team_threads: default_team(gpu, batch) },
        }
    }

    /// `None` if no response can be too long for `kernel`, or if the GPU could not allocate a queue without waiting.
    pub(super) fn queue(self, gpu: &Gpu, batch: &DeviceBatch, kernel: Kernel) -> Option<Queue> {
        let may_be_long = batch.shape().1 > kernel.share_of(self.limit) as usize;
        // The queue counts the responses that ask for a place in 32 bits.
        if !may_be_long || !gpu.has_pool() || batch.responses() > i32::MAX as usize {
            return None;
        }
        let shortest_queued_tokens = (self.limit / kernel.block_responses()) as usize + 1;
        let room_responses = (all_tokens(batch) / shortest_queued_tokens).min(batch.responses());
        let block_tokens = BLOCK_THREADS as usize * STEP_TOKENS;
        Some(Queue {
            room_responses: room_responses.clamp(1, Queue::MOST_RESPONSES),
            blocks: all_tokens(batch).div_ceil(block_tokens).min(gpu.multiprocessors() * RESIDENT_QUEUE_BLOCKS),
        })
    }
}

impl fmt::Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.team {
            Some(threads) => write!(f, "teams of {threads}, limit {}", self.limit),
            None => write!(f, "scan in groups of {}, limit {}", self.group, self.limit),
        }
    }
}
