//! The vectorised, threaded CPU path.
//!
//! The plain algorithm walks each response and adds its active gaps. This departs from it in two ways:
//!
//! - Responses are cut into segments, and the mask is read a segment or more ahead of the arithmetic,
//!   across the ends of responses. While one segment is added, a later one is prefetched, unless it is
//!   all padding. So long padding is never fetched, and memory is never idle.
//! - The arithmetic only notices that a response has a bad value. The reference then says which.

use fearless_simd::{Level, dispatch, prelude::*};

use super::jobs::{self, Job};
use super::lanes::{BLOCK, GROUP, Sums, read_mask};
use super::reference;
use crate::base::batch::Layout;
use crate::base::simd::prefetch;
use crate::{DType, HostBatch, Scores, Status, base::threads};

/// Waking a thread takes about as long as scoring this many tokens.
const TOKENS_A_THREAD: usize = 1 << 17;
const JOB_TOKENS: usize = 1 << 16;
const JOB_RESPONSES: usize = 1 << 12;
const BLOCKS: usize = 8;
const SEGMENT: usize = BLOCKS * BLOCK;
/// The most segments between the mask and the arithmetic. Only short responses need more than one.
const MAX_LAG: usize = 15;
/// Bytes between the mask's prefetch and its reading.
const MASK_LEAD: usize = 2048;

pub(crate) fn score(
    batch: &HostBatch,
    tokens: usize,
    level: Level,
    threads: Option<usize>,
    scores: &mut Scores,
    gaps: Option<&mut [u8]>,
) {
    let threads = threads::count(threads, tokens / TOKENS_A_THREAD);
    let job_tokens = (tokens / (threads * 64)).max(JOB_TOKENS);
    threads::share(threads, jobs::split(batch, scores, gaps, job_tokens, JOB_RESPONSES), |jobs| {
        macro_rules! run {
            ($job:ident, $dtypes:expr) => {
                match $job.gaps {
                    None => dispatch!(level, simd => walk::<_, false>(simd, $dtypes, batch, $job)),
                    Some(_) => dispatch!(level, simd => walk::<_, true>(simd, $dtypes, batch, $job)),
                }
            };
        }
        for job in jobs {
            match (batch.student.dtype, batch.teacher.dtype) {
                (DType::F32, DType::F32) => run!(job, [DType::F32; 2]),
                (DType::BF16, DType::BF16) => run!(job, [DType::BF16; 2]),
                (DType::F16, DType::F16) => run!(job, [DType::F16; 2]),
                (student, teacher) => run!(job, [student, teacher]),
            }
        }
    });
}

/// Up to [`SEGMENT`] tokens of one response.
#[derive(Clone, Copy, Default)]
struct Segment {
    /// Byte offsets of the student's and the teacher's values.
    offsets: [usize; 2],
    /// Index of its first gap among the job's.
    gap: usize,
    len: usize,
    /// A bit for each token.
    active: [u64; BLOCKS],
    /// A bit for each block that has an active token.
    occupied: u8,
    bad_mask: bool,
    ends_response: bool,
}

/// Room for a segment of any type.
type Spare = [u8; SEGMENT * 8];

/// `len` bytes, which may run on into the next row. At the end of the memory they are copied to `spare`.
#[inline(always)]
fn whole<'a>(memory: &'a [u8], offset: usize, len: usize, spare: &'a mut Spare) -> &'a [u8] {
    #[cold]
    fn pad<'a>(memory: &[u8], offset: usize, len: usize, spare: &'a mut Spare) -> &'a [u8] {
        let rest = memory.get(offset..).unwrap_or_default();
        spare[..rest.len()].copy_from_slice(rest);
        &spare[..len]
    }
    match memory.get(offset..offset + len) {
        Some(bytes) => bytes,
        None => pad(memory, offset, len, spare),
    }
}

impl Segment {
    /// Fills `active`, `occupied` and `bad_mask`. A `SIZE` of 0 stands for no mask.
    #[inline(always)]
    fn read_mask<S: Simd, const SIZE: usize>(&mut self, simd: S, bits: (u64, u64), bytes: &[u8]) {
        let (mut occupied, mut bad) = (0, 0);
        for block in 0..self.len.div_ceil(BLOCK).min(BLOCKS) {
            let present = u64::MAX >> BLOCK.saturating_sub(self.len - block * BLOCK);
            let own = &bytes[block * BLOCK * SIZE..][..BLOCK * SIZE];
            prefetch(own, MASK_LEAD, own.len());
            let (ones, zeros) = if SIZE == 0 { (u64::MAX, 0) } else { read_mask::<S, SIZE>(simd, bits, own) };
            self.active[block] = ones & present;
            occupied |= u8::from(ones & present != 0) << block;
            bad |= !(ones | zeros) & present;
        }
        (self.occupied, self.bad_mask) = (occupied, bad != 0);
    }
}

/// `dtypes` are the batch's, passed apart so that the common pairs are constants after inlining.
#[inline(always)]
fn walk<S: Simd, const GAPS: bool>(simd: S, dtypes: [DType; 2], batch: &HostBatch, job: Job) {
    let responses = job.responses.clone();
    let lag = (SEGMENT * responses.len() / job.tokens.max(1)).clamp(1, MAX_LAG);
    let mut scorer = Scorer::<S, GAPS> { simd, dtypes, batch, job, response: Response::default() };
    let mut spares = [[0; SEGMENT * 8]; 3];
    let (mut queue, mut next, mut gap) = ([Segment::default(); MAX_LAG + 1], 0usize, 0);
    let (mask_size, mask_bits) = batch.mask.map_or((0, (1, 0)), |mask| (mask.dtype.size(), mask.dtype.mask_bits()));
    // Past the job's end, `lag` empty responses push the last ones through.
    for response in responses.start..responses.end + lag {
        let real = response < responses.end;
        let span = if real { batch.span(response) } else { Default::default() };
        for at in (0..span.len.max(1)).step_by(SEGMENT) {
            let (column, len) = (span.start + at, (span.len - at).min(SEGMENT));
            let segment = &mut queue[next % (MAX_LAG + 1)];
            segment.offsets = [
                span.row * batch.student.pitch + column * dtypes[0].size(),
                span.row * batch.teacher.pitch + column * dtypes[1].size(),
            ];
            (segment.gap, segment.len, segment.ends_response) = (gap + at, len, real && at + len == span.len);
            let bytes = match &batch.mask {
                Some(mask) => {
                    let offset = span.row * mask.pitch + column * mask_size;
                    whole(mask.memory, offset, len.next_multiple_of(BLOCK) * mask_size, &mut spares[0])
                }
                None => &[],
            };
            match mask_size {
                0 => segment.read_mask::<S, 0>(simd, mask_bits, bytes),
                1 => segment.read_mask::<S, 1>(simd, mask_bits, bytes),
                2 => segment.read_mask::<S, 2>(simd, mask_bits, bytes),
                4 => segment.read_mask::<S, 4>(simd, mask_bits, bytes),
                _ => segment.read_mask::<S, 8>(simd, mask_bits, bytes),
            }
            if segment.occupied == 0 {
                scorer.zero_gaps(segment.gap, len);
                if real && !segment.ends_response && !segment.bad_mask {
                    continue;
                }
            }
            let (due, later) = (&queue[next.wrapping_sub(lag) % (MAX_LAG + 1)], &queue[next % (MAX_LAG + 1)]);
            scorer.take(due, later, &mut spares);
            next += 1;
        }
        if GAPS && real {
            let cells = if matches!(batch.layout, Layout::Lengths(_)) { batch.student.columns } else { span.len };
            scorer.zero_gaps(gap + span.len, cells - span.len);
            gap += cells;
        }
    }
}

/// What is known so far of the response being added up.
#[derive(Default)]
struct Response {
    /// Its place in the job.
    index: usize,
    signed: i128,
    absolute: i128,
    tokens: u32,
    suspect: bool,
}

struct Scorer<'a, 'j, S: Simd, const GAPS: bool> {
    simd: S,
    dtypes: [DType; 2],
    batch: &'a HostBatch<'a>,
    job: Job<'j>,
    response: Response,
}

impl<S: Simd, const GAPS: bool> Scorer<'_, '_, S, GAPS> {
    #[inline(always)]
    fn gap_size(&self) -> usize {
        if self.dtypes[0] == DType::F64 || self.dtypes[1] == DType::F64 { 8 } else { 4 }
    }

    /// The sides' type, if it is one 16-bit type and no gap is needed in f32.
    #[inline(always)]
    fn halves(&self) -> Option<DType> {
        (!GAPS && self.dtypes[0] == self.dtypes[1] && self.dtypes[0].size() == 2).then_some(self.dtypes[0])
    }

    #[inline(always)]
    fn zero_gaps(&mut self, first: usize, count: usize) {
        let size = self.gap_size();
        if let Some(gaps) = self.job.gaps.as_mut().filter(|_| GAPS && count > 0) {
            gaps[first * size..][..count * size].fill(0);
        }
    }

    #[inline(always)]
    fn prefetch(&self, offsets: [usize; 2], block: usize) {
        for (side, memory) in [self.batch.student.memory, self.batch.teacher.memory].into_iter().enumerate() {
            let len = BLOCK * self.dtypes[side].size();
            prefetch(memory, offsets[side] + block * len, len);
        }
    }

    /// Adds the `due` segment, and meanwhile prefetches the `later` one.
    #[inline(always)]
    fn take(&mut self, due: &Segment, later: &Segment, [student, teacher, gaps]: &mut [Spare; 3]) {
        // All of a segment or none: a few lines of padding cost less than breaking the hardware prefetcher's stream.
        let mut wanted = 0..if later.occupied == 0 { 0 } else { later.len.div_ceil(BLOCK) };
        self.response.suspect |= due.bad_mask;
        if due.occupied != 0 {
            let (sizes, rounded) = ([self.dtypes[0].size(), self.dtypes[1].size()], due.len.next_multiple_of(BLOCK));
            let student = whole(self.batch.student.memory, due.offsets[0], rounded * sizes[0], student);
            let teacher = whole(self.batch.teacher.memory, due.offsets[1], rounded * sizes[1], teacher);
            let (gap_size, mut sums, mut tokens, mut blocks) = (self.gap_size(), Sums::new(self.simd), 0, due.occupied);
            let group = if self.halves().is_some() { 2 * GROUP } else { GROUP };
            if GAPS && due.active != [u64::MAX; BLOCKS] {
                gaps[..due.len * gap_size].fill(0);
            }
            while blocks != 0 {
                let block = blocks.trailing_zeros() as usize;
                blocks &= blocks - 1;
                if let Some(block) = wanted.next() {
                    self.prefetch(later.offsets, block);
                }
                let sides = [
                    &student[block * BLOCK * sizes[0]..][..BLOCK * sizes[0]],
                    &teacher[block * BLOCK * sizes[1]..][..BLOCK * sizes[1]],
                ];
                let (active, gaps) = (due.active[block], &mut gaps[block * BLOCK * gap_size..][..BLOCK * gap_size]);
                tokens += active.count_ones();
                if active == u64::MAX {
                    for at in (0..BLOCK).step_by(group) {
                        self.add_group(&mut sums, sides, at, None, gaps);
                    }
                } else {
                    for at in (0..due.len.min(BLOCK)).step_by(group) {
                        self.add_group(&mut sums, sides, at, Some(active >> at), gaps);
                    }
                }
            }
            let total = sums.total(self.halves());
            self.response.suspect |= total.is_none();
            self.response.signed += i128::from(total.unwrap_or_default().0);
            self.response.absolute += i128::from(total.unwrap_or_default().1);
            self.response.tokens += tokens;
            if let Some(wanted) = self.job.gaps.as_mut().filter(|_| GAPS) {
                wanted[due.gap * gap_size..][..due.len * gap_size].copy_from_slice(&gaps[..due.len * gap_size]);
            }
        }
        for block in wanted {
            self.prefetch(later.offsets, block);
        }
        if due.ends_response {
            self.finish(due.gap + due.len);
        }
    }

    /// Adds the group at token `at` of a block. No `active` means all of it.
    #[inline(always)]
    fn add_group(&self, sums: &mut Sums<S>, block: [&[u8]; 2], at: usize, active: Option<u64>, gaps: &mut [u8]) {
        let sides = [&block[0][at * self.dtypes[0].size()..], &block[1][at * self.dtypes[1].size()..]];
        if let Some(dtype) = self.halves() {
            sums.add_halves(self.simd, dtype, sides, active);
        } else if self.gap_size() == 8 {
            let [low, high] = sums.add_wide(self.simd, self.dtypes, sides, active.unwrap_or(u64::MAX));
            if GAPS {
                low.to_bytes().store_slice(&mut gaps[at * 8..][..64]);
                high.to_bytes().store_slice(&mut gaps[at * 8 + 64..][..64]);
            }
        } else {
            let found = sums.add_narrow(self.simd, self.dtypes, sides, active);
            if GAPS {
                found.to_bytes().store_slice(&mut gaps[at * 4..][..64]);
            }
        }
    }

    /// Writes the scores of the response whose gaps end at index `end`.
    #[inline(always)]
    fn finish(&mut self, end: usize) {
        let Response { index, signed, absolute, tokens, suspect } = self.response;
        self.response = Response { index: index + 1, ..Response::default() };
        let units = f64::from(tokens) * (1u64 << 32) as f64;
        let score = if suspect {
            rescore(self.batch, self.job.responses.start + index, self.job.gaps.as_deref_mut(), end)
        } else if tokens == 0 {
            (f64::NAN, f64::NAN, 0, Status::Empty)
        } else if let Ok(absolute) = i64::try_from(absolute) {
            (signed as i64 as f64 / units, -absolute as f64 / units, tokens, Status::Ok)
        } else {
            (to_f64(signed) / units, to_f64(-absolute) / units, tokens, Status::Ok)
        };
        self.job.slots.set(index, score);
    }
}

/// Kept out of line, or the compiler would run this slow conversion for every response.
#[cold]
#[inline(never)]
fn to_f64(sum: i128) -> f64 {
    sum as f64
}

/// Leaves a response with a bad value to the reference. Its gaps end at index `end`.
#[cold]
fn rescore(batch: &HostBatch, response: usize, gaps: Option<&mut [u8]>, end: usize) -> (f64, f64, u32, Status) {
    let span = batch.span(response);
    reference::response(batch, span, gaps.map(|gaps| &mut gaps[(end - span.len) * batch.gap_dtype().size()..]))
}
