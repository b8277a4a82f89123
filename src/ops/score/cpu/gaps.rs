//! Per-token gaps, written while a step's values are still in the cache.

use fearless_simd::prelude::*;

use super::load::{LOAD_TOKENS, STEP_TOKENS, WINDOW_BYTES, Window, doubles, floats, has_f64};
use super::read::{Inputs, Tile};
use crate::DType;
use crate::base::batch::Span;
use crate::base::simd::{dispatch, prefetch_to_l1};

/// How far ahead of their writing the gaps are prefetched.
const AHEAD_BYTES: usize = 4096;

/// Fills one job's gaps, from first to last.
pub(super) struct GapWriter<'a> {
    inputs: &'a Inputs<'a>,
    gaps: &'a mut [u8],
    /// The index of the job's first gap in the batch's shape, counted row after row.
    first_cell: usize,
    written_bytes: usize,
}

impl<'a> GapWriter<'a> {
    pub fn new(inputs: &'a Inputs, first_response: usize, gaps: &'a mut [u8]) -> Self {
        let first = inputs.batch.span(first_response);
        Self { inputs, gaps, first_cell: first.row * inputs.batch.student.columns + first.start, written_bytes: 0 }
    }

    /// Writes the gaps of a tile's steps, and zeros for the tokens between them.
    /// A step that runs on into the next response writes zeros there, and that response's steps come later.
    pub fn write(&mut self, tile: &Tile) {
        let Inputs { level, dtypes, .. } = *self.inputs;
        match dtypes {
            [DType::F32, DType::F32] => dispatch!(level, simd => self.write_as(simd, [DType::F32; 2], tile)),
            _ => dispatch!(level, simd => self.write_as(simd, dtypes, tile)),
        }
    }

    #[inline(always)]
    fn write_as<S: Simd>(&mut self, simd: S, dtypes: [DType; 2], tile: &Tile) {
        let Self { inputs, first_cell, mut written_bytes, .. } = *self;
        let gaps = &mut *self.gaps;
        let gap_size = if has_f64(dtypes) { 8 } else { 4 };
        for step in tile.steps() {
            let (values, start) = (inputs.values(step), (step.cell - first_cell) * gap_size);
            prefetch_to_l1(gaps, start + AHEAD_BYTES, STEP_TOKENS * gap_size);
            if written_bytes < start {
                gaps[written_bytes..start].fill(0);
            }
            written_bytes = gaps.len().min(start + STEP_TOKENS * gap_size);
            match gaps[start..].first_chunk_mut() {
                Some(window) if step.active == u64::MAX => subtract(simd, dtypes, values, None, window),
                Some(window) => subtract(simd, dtypes, values, Some(step.active), window),
                // The job's last gaps have no whole window.
                None => {
                    let mut window = [0; WINDOW_BYTES];
                    subtract(simd, dtypes, values, Some(step.active), &mut window);
                    gaps[start..written_bytes].copy_from_slice(&window[..written_bytes - start]);
                }
            }
        }
        self.written_bytes = written_bytes;
    }

    /// The gaps from the first token of a response on.
    pub fn of(&mut self, span: Span) -> &mut [u8] {
        let batch = self.inputs.batch;
        let cell = span.row * batch.student.columns + span.start;
        &mut self.gaps[(cell - self.first_cell) * batch.gap_dtype().size()..]
    }

    pub fn zero_the_rest(&mut self) {
        self.gaps[self.written_bytes..].fill(0);
    }
}

/// Writes a step's gaps. Given `active`, those of the other tokens are 0.
#[inline(always)]
fn subtract<S: Simd>(simd: S, dtypes: [DType; 2], values: [&Window; 2], active: Option<u64>, gaps: &mut Window) {
    for load in 0..STEP_TOKENS / LOAD_TOKENS {
        let token = load * LOAD_TOKENS;
        if has_f64(dtypes) {
            let student = doubles(simd, dtypes[0], values[0], token, active);
            let teacher = doubles(simd, dtypes[1], values[1], token, active);
            (student[0] - teacher[0]).to_bytes().store_slice(&mut gaps[token * 8..][..64]);
            (student[1] - teacher[1]).to_bytes().store_slice(&mut gaps[token * 8 + 64..][..64]);
        } else {
            // An f32 subtraction gives the bits of the f64 one rounded to f32, since 53 is more than twice 24 plus 2.
            let student = floats(simd, dtypes[0], values[0], token, active);
            let teacher = floats(simd, dtypes[1], values[1], token, active);
            (student - teacher).to_bytes().store_slice(&mut gaps[token * 4..][..64]);
        }
    }
}
