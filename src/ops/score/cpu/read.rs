//! Reading a batch's layout and mask, a segment at a time.

use fearless_simd::Level;

use super::load::{SEGMENT_STEPS, SEGMENT_TOKENS, STEP_TOKENS, SegmentValues, SegmentWindow, low_bits};
use super::mask;
use crate::base::batch::Span;
use crate::{DType, HostBatch, HostView};

/// At most [`SEGMENT_TOKENS`] adjacent tokens.
#[derive(Clone, Copy)]
pub(super) struct Segment<'a> {
    /// For each step, a bit for each active token. No token past the segment's end is active.
    pub active: [u64; SEGMENT_STEPS],
    /// The student's values and the teacher's.
    windows: [&'a SegmentWindow; 2],
    /// The [`Inputs::cell`] of its first token.
    pub cell: usize,
    /// A bit for each step that has some of its tokens. The last of them may run on past its end.
    pub steps: u8,
    /// A bit for each step that had an active token when it was read.
    pub active_steps: u8,
    /// Whether a mask value in it is neither 0 nor 1.
    pub has_bad_mask: bool,
}

impl<'a> Segment<'a> {
    pub const EMPTY: Self =
        Self { active: [0; _], windows: [&[0; _]; 2], cell: 0, steps: 0, active_steps: 0, has_bad_mask: false };

    /// The batch's `dtypes` are passed so that they can be constants.
    #[inline(always)]
    pub fn values(&self, dtypes: [DType; 2]) -> SegmentValues<'a> {
        SegmentValues { dtypes, windows: self.windows }
    }
}

const WINDOW_BYTES: usize = size_of::<SegmentWindow>();

/// Room for a copy of an array's last window, and for the zeros after it.
pub(super) type Tail = [u8; 2 * WINDOW_BYTES];

/// An array that has a [`SegmentWindow`] at every element, even the last.
struct Source<'a> {
    view: HostView<'a>,
    /// A copy of the memory from `tail_start` on.
    tail: &'a Tail,
    tail_start: usize,
}

impl<'a> Source<'a> {
    fn new(view: HostView<'a>, tail: &'a mut Tail) -> Self {
        let tail_start = view.memory.len().saturating_sub(WINDOW_BYTES);
        tail[..view.memory.len() - tail_start].copy_from_slice(&view.memory[tail_start..]);
        Self { view, tail, tail_start }
    }

    /// The window at the first of these `tokens`. `dtype` is the array's own.
    #[inline(always)]
    fn window(&self, dtype: DType, tokens: Span) -> &'a SegmentWindow {
        let offset = tokens.row * self.view.pitch + tokens.start * dtype.size();
        if offset < self.tail_start {
            // SAFETY: `tail_start` is above 0, so a whole window lies between it and the end of the memory.
            unsafe { &*self.view.memory.as_ptr().add(offset).cast() }
        } else {
            self.tail[offset - self.tail_start..].first_chunk().expect("a segment starts inside its array")
        }
    }
}

/// A batch, ready to be read in segments.
pub(super) struct Inputs<'a> {
    pub batch: &'a HostBatch<'a>,
    pub level: Level,
    /// The student's type and the teacher's.
    pub dtypes: [DType; 2],
    student: Source<'a>,
    teacher: Source<'a>,
    mask: Option<Source<'a>>,
}

impl<'a> Inputs<'a> {
    /// The `tails` are lent, since moving them would cost a small batch a twentieth of its time.
    pub fn new(batch: &'a HostBatch<'a>, level: Level, tails: &'a mut [Tail; 3]) -> Self {
        let [student_tail, teacher_tail, mask_tail] = tails;
        Self {
            batch,
            level,
            dtypes: [batch.student.dtype, batch.teacher.dtype],
            student: Source::new(batch.student, student_tail),
            teacher: Source::new(batch.teacher, teacher_tail),
            mask: batch.mask.map(|mask| Source::new(mask, mask_tail)),
        }
    }

    /// The index of the first of these `tokens` in the batch's shape, counted row after row.
    #[inline(always)]
    pub fn cell(&self, tokens: Span) -> usize {
        tokens.row * self.batch.student.columns + tokens.start
    }

    /// Makes a `segment` of the first of these `tokens`, as many as it has room for.
    #[inline(always)]
    pub fn read(&self, dtypes: [DType; 2], tokens: Span, segment: &mut Segment<'a>) {
        let len = tokens.len.min(SEGMENT_TOKENS);
        segment.windows = [self.student.window(dtypes[0], tokens), self.teacher.window(dtypes[1], tokens)];
        segment.cell = self.cell(tokens);
        segment.steps = low_bits(len.div_ceil(STEP_TOKENS)) as u8;
        segment.active = *FIRST_STEPS[SEGMENT_STEPS - len / STEP_TOKENS..].first_chunk().expect("it is twice as long");
        if let Some(last_step) = segment.active.get_mut(len / STEP_TOKENS) {
            *last_step = low_bits(len % STEP_TOKENS);
        }
        (segment.active_steps, segment.has_bad_mask) = match &self.mask {
            None => (segment.steps, false),
            Some(mask) => {
                let dtype = mask.view.dtype;
                mask::apply(self.level, dtype, mask.window(dtype, tokens), len, &mut segment.active)
            }
        };
    }
}

/// The 8 entries from `8 - n` on are the bits of a segment of `n` whole steps.
static FIRST_STEPS: [u64; 2 * SEGMENT_STEPS] = [!0, !0, !0, !0, !0, !0, !0, !0, 0, 0, 0, 0, 0, 0, 0, 0];
