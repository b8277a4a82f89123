//! Per-token gaps, written while a tile's values are still in the cache.

use fearless_simd::{Level, prelude::*};

use super::lanes::{Inputs, QUARTER, STEP, doubles, floats};
use super::plan::Tile;
use crate::base::batch::Span;
use crate::base::simd::{dispatch, prefetch};
use crate::{DType, HostBatch};

/// Bytes between the prefetch of gaps and their writing.
const GAP_LEAD: usize = 4096;

/// Fills one job's gaps, from first to last.
pub(super) struct GapWriter<'a> {
    gaps: &'a mut [u8],
    /// Bytes in a gap.
    size: usize,
    columns: usize,
    /// Index of the first gap in the batch's shape, row after row.
    first_cell: usize,
    /// Bytes that are written.
    written: usize,
}

impl<'a> GapWriter<'a> {
    pub fn new(batch: &HostBatch, first_response: usize, gaps: &'a mut [u8]) -> Self {
        let (first, columns) = (batch.span(first_response), batch.student.columns);
        Self {
            gaps,
            size: batch.gap_dtype().size(),
            columns,
            first_cell: first.row * columns + first.start,
            written: 0,
        }
    }

    /// Writes the gaps of the tile's steps, and zeros between them. A step that runs on into the
    /// next row writes zeros there, and that row's steps come later.
    pub fn write(&mut self, level: Level, inputs: &Inputs, tile: &Tile) {
        match inputs.dtypes() {
            [DType::F32, DType::F32] => dispatch!(level, simd => self.write_as(simd, [DType::F32; 2], inputs, tile)),
            dtypes => dispatch!(level, simd => self.write_as(simd, dtypes, inputs, tile)),
        }
    }

    #[inline(always)]
    fn write_as<S: Simd>(&mut self, simd: S, dtypes: [DType; 2], inputs: &Inputs, tile: &Tile) {
        let wide = dtypes[0] == DType::F64 || dtypes[1] == DType::F64;
        for step in tile.steps() {
            let (start, bytes) = ((step.cell - self.first_cell) * self.size, inputs.read(dtypes, step));
            prefetch(self.gaps, start + GAP_LEAD, STEP * self.size);
            if self.written < start {
                self.gaps[self.written..start].fill(0);
            }
            for quarter in 0..4 {
                let at = start + quarter * QUARTER * self.size;
                if wide {
                    let student = doubles(simd, dtypes[0], bytes[0], quarter, step.active);
                    let teacher = doubles(simd, dtypes[1], bytes[1], quarter, step.active);
                    self.put(at, (student[0] - teacher[0]).to_bytes().to_array());
                    self.put(at + 64, (student[1] - teacher[1]).to_bytes().to_array());
                } else {
                    // An f32 subtraction gives the bits of the f64 one rounded to f32, since 53 is more than twice 24 plus 2.
                    let student = floats(simd, dtypes[0], bytes[0], quarter, Some(step.active));
                    let teacher = floats(simd, dtypes[1], bytes[1], quarter, Some(step.active));
                    self.put(at, (student - teacher).to_bytes().to_array());
                }
            }
            self.written = start + STEP * self.size;
        }
    }

    /// Writes as much of `bytes` as lies inside the job.
    #[inline(always)]
    fn put(&mut self, at: usize, bytes: [u8; 64]) {
        let room = self.gaps.get_mut(at..).unwrap_or_default();
        match room.first_chunk_mut() {
            Some(whole) => *whole = bytes,
            None => room.copy_from_slice(&bytes[..room.len()]),
        }
    }

    /// The gaps from the first token of a response on.
    pub fn of(&mut self, span: Span) -> &mut [u8] {
        &mut self.gaps[(span.row * self.columns + span.start - self.first_cell) * self.size..]
    }

    pub fn zero_the_rest(self) {
        self.gaps.get_mut(self.written..).unwrap_or_default().fill(0);
    }
}
