//! Reading a batch's layout and mask into steps of 64 adjacent tokens. No log-prob is touched here.

use std::ops::Range;

use fearless_simd::{Level, prelude::*};

use super::load::{STEP_TOKENS, WINDOW_BYTES, Window, low_bits, mask_bits};
use crate::base::batch::Span;
use crate::base::simd::{dispatch, prefetch_to_l1};
use crate::{DType, HostBatch, HostView};

/// The most steps in a tile.
pub(super) const MAX_TILE_STEPS: usize = 24;
/// How far ahead of its reading the mask is prefetched.
const MASK_AHEAD_BYTES: usize = 4096;

/// [`STEP_TOKENS`] adjacent tokens. A step may run past the end of its response, where no token is active.
#[derive(Clone, Copy, Default)]
pub(super) struct Step {
    /// Byte offsets of the student's values and of the teacher's.
    offsets: [usize; 2],
    /// The index of its first token in the batch's shape, counted row after row.
    pub cell: usize,
    /// A bit for each active token.
    pub active: u64,
}

/// A few steps, which are read and then added in one go.
#[derive(Default)]
pub(super) struct Tile {
    /// Those from `len` on are left over from an earlier tile.
    pub room: [Step; MAX_TILE_STEPS],
    len: usize,
    /// A bit for each step that is the last of its response.
    pub last_steps: u32,
    /// Whether a mask value in it is neither 0 nor 1.
    pub has_bad_mask: bool,
}

impl Tile {
    #[inline(always)]
    pub fn steps(&self) -> &[Step] {
        &self.room[..self.len]
    }
}

/// An array that has a [`Window`] at every element, even the last.
struct Source<'a> {
    view: HostView<'a>,
    element_size: usize,
    /// A copy of the memory from `tail_start` on, and then zeros.
    tail: [u8; 2 * WINDOW_BYTES],
    tail_start: usize,
}

impl<'a> Source<'a> {
    fn new(view: HostView<'a>) -> Self {
        let tail_start = view.memory.len().saturating_sub(WINDOW_BYTES);
        let mut tail = [0; _];
        tail[..view.memory.len() - tail_start].copy_from_slice(&view.memory[tail_start..]);
        Self { view, element_size: view.dtype.size(), tail, tail_start }
    }

    #[inline(always)]
    fn offset(&self, span: Span) -> usize {
        span.row * self.view.pitch + span.start * self.element_size
    }

    #[inline(always)]
    fn window(&self, offset: usize) -> &Window {
        if offset < self.tail_start {
            // SAFETY: `tail_start` is above 0, so a whole window lies between it and the end of the memory.
            unsafe { &*self.view.memory.as_ptr().add(offset).cast() }
        } else {
            self.tail[offset - self.tail_start..].first_chunk().expect("a step starts inside its array")
        }
    }
}

/// A batch, ready to be read in steps.
pub(super) struct Inputs<'a> {
    pub batch: &'a HostBatch<'a>,
    pub level: Level,
    /// The student's type and the teacher's.
    pub dtypes: [DType; 2],
    student: Source<'a>,
    teacher: Source<'a>,
    mask: Option<Source<'a>>,
    /// The mask's [`DType::mask_bits`].
    one_and_sign: (u64, u64),
}

impl<'a> Inputs<'a> {
    pub fn new(batch: &'a HostBatch<'a>, level: Level) -> Self {
        Self {
            batch,
            level,
            dtypes: [batch.student.dtype, batch.teacher.dtype],
            student: Source::new(batch.student),
            teacher: Source::new(batch.teacher),
            mask: batch.mask.map(Source::new),
            one_and_sign: batch.mask.map_or((1, 0), |mask| mask.dtype.mask_bits()),
        }
    }

    /// The student's values and the teacher's, from a step's first token on.
    #[inline(always)]
    pub fn values(&self, step: &Step) -> [&Window; 2] {
        [self.student.window(step.offsets[0]), self.teacher.window(step.offsets[1])]
    }

    /// Which of a step's `tokens` the mask leaves active. Those whose mask value is bad are added to `bad_mask`.
    #[inline(always)]
    fn active<S: Simd, Bits: SimdIntElement>(
        &self,
        simd: S,
        mask: Option<&Source>,
        mask_offset: usize,
        tokens: u64,
        bad_mask: &mut u64,
    ) -> u64 {
        let Some(mask) = mask else { return tokens };
        let window = mask.window(mask_offset);
        prefetch_to_l1(window, MASK_AHEAD_BYTES, STEP_TOKENS * size_of::<Bits>());
        let (ones, others) = mask_bits::<S, Bits::Native<S>>(simd, window, self.one_and_sign);
        *bad_mask |= tokens & others;
        tokens & ones
    }

    /// Asks for the values that lie `ahead_bytes` after a step's. The `dtypes` are passed so that they can be constants.
    #[inline(always)]
    pub fn prefetch(&self, dtypes: [DType; 2], step: &Step, ahead_bytes: usize) {
        prefetch_to_l1(self.student.view.memory, step.offsets[0] + ahead_bytes, STEP_TOKENS * dtypes[0].size());
        prefetch_to_l1(self.teacher.view.memory, step.offsets[1] + ahead_bytes, STEP_TOKENS * dtypes[1].size());
    }
}

/// Cuts responses into tiles.
pub(super) struct Reader<'a> {
    inputs: &'a Inputs<'a>,
    /// The responses that are not wholly read.
    responses: Range<usize>,
    /// What is left to read of the first of them.
    rest: Span,
    steps_per_tile: usize,
    keeps_padding: bool,
}

impl<'a> Reader<'a> {
    /// Reads each of these responses from a new step on, and drops the steps that have no active token.
    pub fn of_responses(inputs: &'a Inputs, responses: Range<usize>) -> Self {
        let rest = inputs.batch.span(responses.start);
        Self { inputs, responses, rest, steps_per_tile: MAX_TILE_STEPS, keeps_padding: false }
    }

    /// Reads these tokens as if they were one response, and keeps every step.
    pub fn of_tokens(inputs: &'a Inputs, tokens: Span, steps_per_tile: usize) -> Self {
        Self { inputs, responses: 0..1, rest: tokens, steps_per_tile, keeps_padding: true }
    }

    /// Reads the next tile, which has no steps once all is read.
    pub fn fill(&mut self, tile: &mut Tile) {
        let mask_size = self.inputs.mask.as_ref().map_or(0, |mask| mask.element_size);
        match mask_size {
            0 => dispatch!(self.inputs.level, simd => self.fill_with::<_, u8>(simd, None, tile)),
            1 => dispatch!(self.inputs.level, simd => self.fill_with::<_, u8>(simd, Some(self.mask()), tile)),
            2 => dispatch!(self.inputs.level, simd => self.fill_with::<_, u16>(simd, Some(self.mask()), tile)),
            4 => dispatch!(self.inputs.level, simd => self.fill_with::<_, u32>(simd, Some(self.mask()), tile)),
            _ => dispatch!(self.inputs.level, simd => self.fill_with::<_, u64>(simd, Some(self.mask()), tile)),
        }
    }

    #[inline(always)]
    fn mask(&self) -> &'a Source<'a> {
        self.inputs.mask.as_ref().expect("there is a mask")
    }

    /// `Bits` is as wide as a value of the mask.
    #[inline(always)]
    fn fill_with<S: Simd, Bits: SimdIntElement>(&mut self, simd: S, mask: Option<&Source>, tile: &mut Tile) {
        let Self { inputs, keeps_padding, .. } = *self;
        let (mut responses, mut rest) = (self.responses.clone(), self.rest);
        let capacity = self.steps_per_tile.min(MAX_TILE_STEPS);
        let step_bytes = [STEP_TOKENS * inputs.student.element_size, STEP_TOKENS * inputs.teacher.element_size];
        let (mut kept, mut last_steps, mut bad_mask) = (0, 0, 0);

        while kept < capacity && !responses.is_empty() {
            let kept_before = kept;
            let mut offsets = [inputs.student.offset(rest), inputs.teacher.offset(rest)];
            let mut mask_offset = mask.map_or(0, |mask| mask.offset(rest));
            let mut cell = rest.row * inputs.batch.student.columns + rest.start;

            // All the response's steps but its last.
            while rest.len > STEP_TOKENS && kept < capacity {
                let active = inputs.active::<S, Bits>(simd, mask, mask_offset, u64::MAX, &mut bad_mask);
                // A dropped step is written too, and then overwritten: a branch on the mask could not be predicted.
                tile.room[kept] = Step { offsets, cell, active };
                kept += usize::from((active != 0) | keeps_padding);
                offsets = [offsets[0] + step_bytes[0], offsets[1] + step_bytes[1]];
                mask_offset += STEP_TOKENS * size_of::<Bits>();
                cell += STEP_TOKENS;
                rest = Span { start: rest.start + STEP_TOKENS, len: rest.len - STEP_TOKENS, ..rest };
            }
            if kept >= capacity {
                break;
            }

            // Even with no active token, the last step is kept if the tile has no other to mark the response's end.
            let active = inputs.active::<S, Bits>(simd, mask, mask_offset, low_bits(rest.len), &mut bad_mask);
            tile.room[kept] = Step { offsets, cell, active };
            kept += usize::from((active != 0) | keeps_padding | (kept == kept_before));
            last_steps |= 1 << (kept - 1);
            responses.start += 1;
            if !responses.is_empty() {
                rest = inputs.batch.span(responses.start);
            }
        }
        (self.responses, self.rest) = (responses, rest);
        (tile.len, tile.last_steps, tile.has_bad_mask) = (kept, last_steps, bad_mask != 0);
    }
}
