//! Per-token gaps, written while a segment's values are still in the cache.

use fearless_simd::prelude::*;

use super::load::{LOAD_TOKENS, STEP_TOKENS, SegmentWindow, StepValues, StepWindow};
use super::read::{Inputs, Segment};
use crate::DType::{self, BF16, F32};
use crate::base::batch::Span;
use crate::base::simd::{dispatch, prefetch_to_l1};

/// How far ahead of their writing the gaps are prefetched.
const AHEAD_BYTES: usize = 4096;

/// Fills one job's gaps, from first to last.
pub(super) struct GapWriter<'a> {
    inputs: &'a Inputs<'a>,
    gaps: &'a mut [u8],
    gap_size: usize,
    /// The index of the job's first gap in the batch's shape, counted row after row.
    first_cell: usize,
    written_bytes: usize,
}

impl<'a> GapWriter<'a> {
    pub fn new(inputs: &'a Inputs, first_response: usize, gaps: &'a mut [u8]) -> Self {
        let first_cell = inputs.cell(inputs.batch.span(first_response));
        Self { inputs, gaps, gap_size: inputs.batch.gap_dtype().size(), first_cell, written_bytes: 0 }
    }

    /// Writes a segment's gaps, and zeros for the tokens between it and the segment before.
    /// A step that runs on into the next response writes zeros there, and that response's segments come later.
    #[inline(never)]
    pub fn write(&mut self, segment: &Segment) {
        if segment.steps == 0 {
            return;
        }
        let start = (segment.cell - self.first_cell) * self.gap_size;
        if self.written_bytes < start {
            self.gaps[self.written_bytes..start].fill(0);
        }
        let rest = &mut self.gaps[start..];
        let bytes = rest.len().min(segment.steps.count_ones() as usize * STEP_TOKENS * self.gap_size);
        if let Some(window) = rest.first_chunk_mut() {
            subtract(self.inputs, segment, window);
        } else {
            // The job's last gaps have no whole window.
            let mut window = [0; _];
            subtract(self.inputs, segment, &mut window);
            rest[..bytes].copy_from_slice(&window[..bytes]);
        }
        self.written_bytes = start + bytes;
    }

    /// The gaps from the first token of a response on.
    pub fn of(&mut self, span: Span) -> &mut [u8] {
        &mut self.gaps[(self.inputs.cell(span) - self.first_cell) * self.gap_size..]
    }

    pub fn zero_the_rest(&mut self) {
        self.gaps[self.written_bytes..].fill(0);
    }
}

/// Writes the gaps of a segment's steps.
fn subtract(inputs: &Inputs, segment: &Segment, gaps: &mut SegmentWindow) {
    match inputs.dtypes {
        [F32, F32] => dispatch!(inputs.level, simd => subtract_as(simd, [F32; 2], segment, gaps)),
        [BF16, BF16] => dispatch!(inputs.level, simd => subtract_as(simd, [BF16; 2], segment, gaps)),
        dtypes => dispatch!(inputs.level, simd => subtract_as(simd, dtypes, segment, gaps)),
    }
}

#[inline(always)]
fn subtract_as<S: Simd>(simd: S, dtypes: [DType; 2], segment: &Segment, gaps: &mut SegmentWindow) {
    let segment_values = segment.values(dtypes);
    for step in 0..segment.steps.count_ones() as usize {
        let values = segment_values.step(step);
        let step_bytes = STEP_TOKENS * if values.has_f64() { 8 } else { 4 };
        let gaps: &mut StepWindow = gaps[step * step_bytes..].first_chunk_mut().expect("a window holds every step");
        prefetch_to_l1(gaps, AHEAD_BYTES, step_bytes);
        match segment.active[step] {
            0 => gaps[..step_bytes].fill(0),
            u64::MAX => subtract_step(simd, values, None, gaps),
            active => subtract_step(simd, values, Some(active), gaps),
        }
    }
}

/// Writes a step's gaps. Given `active`, those of the other tokens are 0.
#[inline(always)]
fn subtract_step<S: Simd>(simd: S, values: StepValues, active: Option<u64>, gaps: &mut StepWindow) {
    for load in 0..STEP_TOKENS / LOAD_TOKENS {
        let token = load * LOAD_TOKENS;
        if values.has_f64() {
            let student = values.doubles(simd, 0, token, active);
            let teacher = values.doubles(simd, 1, token, active);
            (student[0] - teacher[0]).to_bytes().store_slice(&mut gaps[token * 8..][..64]);
            (student[1] - teacher[1]).to_bytes().store_slice(&mut gaps[token * 8 + 64..][..64]);
        } else {
            // An f32 subtraction gives the bits of the f64 one rounded to f32, since 53 is more than twice 24 plus 2.
            let student = values.floats(simd, 0, token, active);
            let teacher = values.floats(simd, 1, token, active);
            (student - teacher).to_bytes().store_slice(&mut gaps[token * 4..][..64]);
        }
    }
}
