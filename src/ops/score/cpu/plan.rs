//! The first stage: from the mask and the layout, which steps to add and where responses end among them.

use std::ops::Range;

use bytemuck::pod_read_unaligned;
use fearless_simd::{Level, prelude::*};

use super::finish::GROUP;
use super::lanes::{Inputs, STEP, Step, read_mask};
use crate::HostView;
use crate::base::batch::{Layout, Span};
use crate::base::simd::{dispatch, prefetch};

/// The most steps in a tile.
pub(super) const STEPS: usize = 32;
/// The same where responses end inside steps. Every token's running sums must then stay in the first-level cache.
pub(super) const DENSE_STEPS: usize = 16;
/// Bytes of the student's values in a tile, at most. Memory idles during the other stages, so each must be short.
const TILE_BYTES: usize = 4096;
/// Up to this width, padded rows with lengths are read as one long row. Wider ones are better left at their lengths.
const NARROW_ROW: usize = 2 * STEP;
/// The most responses that end in a tile.
pub(super) const ENDS: usize = 256;
/// The most steps that are looked at, kept or not, before the responses that end in them are noted.
const STRETCH: usize = 2 * STEPS;

/// Steps to add, and the responses that end in them. A token's position is its index when the steps are laid end to end.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    /// Only the first `step_count` are this tile's.
    pub all_steps: [Step; STEPS],
    step_count: usize,
    /// For each response that ends here, the position after its last token. Whole groups can be read.
    pub end_positions: [u32; ENDS + GROUP],
    /// 0, and then for each such response, how many of the tile's tokens before its end are active.
    pub end_tokens: [u32; 1 + ENDS + GROUP],
    end_count: usize,
    /// Active tokens in all.
    pub tokens: u32,
    pub has_bad_mask: bool,
    /// Whether responses may end inside steps, and not only between them.
    pub dense: bool,
}

impl Tile {
    pub const EMPTY: Self = Self {
        all_steps: [Step { offsets: [0; 2], cell: 0, active: 0, bad_mask: 0 }; STEPS],
        step_count: 0,
        end_positions: [0; _],
        end_tokens: [0; _],
        end_count: 0,
        tokens: 0,
        has_bad_mask: false,
        dense: false,
    };

    #[inline(always)]
    pub fn steps(&self) -> &[Step] {
        &self.all_steps[..self.step_count]
    }

    /// The position after the last token of each response that ends here.
    #[inline(always)]
    pub fn ends(&self) -> &[u32] {
        &self.end_positions[..self.end_count]
    }

    /// The position after its last step.
    #[inline(always)]
    pub fn len(&self) -> u32 {
        (self.step_count * STEP) as u32
    }
}

/// How the ends of responses are found. In all but the last, the responses lie end to end as one long row.
#[derive(Clone, Copy)]
enum Ends<'a> {
    /// Rows of this many tokens, with no space between them.
    Even(usize),
    Offsets32(&'a [[u8; 4]]),
    Offsets64(&'a [[u8; 8]]),
    /// Each response starts a new step.
    Apart,
}

/// Tokens of the long row that were planned in one go.
#[derive(Clone, Copy)]
struct Stretch {
    start: usize,
    len: usize,
    /// Where it begins in the tile.
    position: u32,
    tokens_before: u32,
}

/// Where a step of a stretch begins in the tile, whether it was kept or not.
#[derive(Clone, Copy, Default)]
struct Mark {
    position: u32,
    tokens_before: u32,
    active: u64,
}

/// Cuts a run of responses into tiles.
pub(super) struct Planner<'a> {
    inputs: &'a Inputs<'a>,
    mask_bits: (u64, u64),
    /// The lengths of the rows that make up the long row. They act as a mask.
    lengths: Option<HostView<'a>>,
    ends: Ends<'a>,
    dense: bool,
    /// The most steps in one of its tiles.
    capacity: usize,
    /// Those that have not ended.
    responses: Range<usize>,
    /// Tokens that are planned: of the long row or, for responses that lie apart, of the current response.
    planned: usize,
    marks: [Mark; STRETCH + 2],
}

impl<'a> Planner<'a> {
    pub fn new(inputs: &'a Inputs<'a>, responses: Range<usize>) -> Self {
        let (batch, columns) = (inputs.batch, inputs.batch.student.columns);
        let adjacent = batch.arrays().all(|view| view.pitch == columns * view.dtype.size());
        // The layout was checked, so no offset is negative.
        let ends = match batch.layout {
            Layout::Rows if adjacent => Ends::Even(columns),
            Layout::Lengths(_) if adjacent && columns <= NARROW_ROW => Ends::Even(columns),
            Layout::Offsets(offsets) if offsets.dtype.size() == 4 => Ends::Offsets32(offsets.memory.as_chunks().0),
            Layout::Offsets(offsets) if offsets.dtype.size() == 8 => Ends::Offsets64(offsets.memory.as_chunks().0),
            _ => Ends::Apart,
        };
        let first = batch.span(responses.start);
        let planned = if matches!(ends, Ends::Apart) { 0 } else { first.row * columns + first.start };
        let mask_bits = batch.mask.map_or((1, 0), |mask| mask.dtype.mask_bits());
        let dense = match ends {
            Ends::Even(columns) => columns % STEP != 0,
            Ends::Offsets32(_) | Ends::Offsets64(_) => true,
            Ends::Apart => false,
        };
        let lengths = batch.layout.index().filter(|_| matches!(ends, Ends::Even(_)));
        let capacity = (TILE_BYTES / (STEP * batch.student.dtype.size())).min(if dense { DENSE_STEPS } else { STEPS });
        Self { inputs, mask_bits, lengths, ends, dense, capacity, responses, planned, marks: [Mark::default(); _] }
    }

    /// Plans the next tile, which is empty once every response has ended.
    pub fn fill(&mut self, level: Level, tile: &mut Tile) {
        (tile.step_count, tile.end_count, tile.tokens, tile.has_bad_mask) = (0, 0, 0, false);
        tile.dense = self.dense;
        match self.inputs.batch.mask.map_or(0, |mask| mask.dtype.size()) {
            0 if self.lengths.is_none() => dispatch!(level, simd => self.fill_with::<_, 0, true>(simd, tile)),
            0 => dispatch!(level, simd => self.fill_with::<_, 0, false>(simd, tile)),
            1 => dispatch!(level, simd => self.fill_with::<_, 1, false>(simd, tile)),
            2 => dispatch!(level, simd => self.fill_with::<_, 2, false>(simd, tile)),
            4 => dispatch!(level, simd => self.fill_with::<_, 4, false>(simd, tile)),
            _ => dispatch!(level, simd => self.fill_with::<_, 8, false>(simd, tile)),
        }
    }

    /// `MASK` is the size of a mask value, or 0 for no mask. `ALL_ACTIVE` says that no lengths act as one either.
    #[inline(always)]
    fn fill_with<S: Simd, const MASK: usize, const ALL_ACTIVE: bool>(&mut self, simd: S, tile: &mut Tile) {
        while !self.responses.is_empty() && tile.step_count < self.capacity && tile.end_count < ENDS {
            // No more responses than the tile has room for.
            let (first, count) = (self.responses.start, self.responses.len().min(ENDS - tile.end_count));
            let span = match self.ends {
                Ends::Even(columns) => long_row((first + count) * columns),
                Ends::Offsets32(offsets) => long_row(offset32(&offsets[first + count])),
                Ends::Offsets64(offsets) => long_row(offset64(&offsets[first + count])),
                Ends::Apart => self.inputs.batch.span(first),
            };
            let start = self.planned;
            let (position, tokens_before) = (tile.len(), tile.tokens);
            let len = self.add_steps::<S, MASK, ALL_ACTIVE>(
                simd,
                tile,
                Span { start: span.start + start, len: span.len - start, ..span },
            );
            let stretch = Stretch { start, len, position, tokens_before };
            self.planned += len;

            let ended = match self.ends {
                Ends::Even(columns) => {
                    self.add_ends::<ALL_ACTIVE>(tile, stretch, (first..first + count).map(|row| (row + 1) * columns))
                }
                Ends::Offsets32(offsets) => {
                    self.add_ends::<ALL_ACTIVE>(tile, stretch, offsets[first + 1..][..count].iter().map(offset32))
                }
                Ends::Offsets64(offsets) => {
                    self.add_ends::<ALL_ACTIVE>(tile, stretch, offsets[first + 1..][..count].iter().map(offset64))
                }
                Ends::Apart if self.planned < span.len => 0,
                Ends::Apart => {
                    (tile.end_positions[tile.end_count], tile.end_tokens[1 + tile.end_count]) =
                        (tile.len(), tile.tokens);
                    self.planned = 0;
                    1
                }
            };
            if let Layout::Offsets(offsets) = &self.inputs.batch.layout {
                // The planner looks `ENDS` responses ahead, and the prefetch must come well before that.
                prefetch(offsets.memory, offsets.offset(0, first + 2 * ENDS), ended * offsets.dtype.size());
            }
            self.responses.start += ended;
            tile.end_count += ended;
        }
    }

    /// Keeps the steps of `span` that are not all masked, until the tile or the stretch is full. Returns how many tokens it looked at.
    #[inline(always)]
    fn add_steps<S: Simd, const MASK: usize, const ALL_ACTIVE: bool>(
        &mut self,
        simd: S,
        tile: &mut Tile,
        span: Span,
    ) -> usize {
        let (batch, mask, mask_bits) = (self.inputs.batch, &self.inputs.mask, self.mask_bits);
        let mut offsets = [batch.student.offset(span.row, span.start), batch.teacher.offset(span.row, span.start)];
        let strides = [STEP * batch.student.dtype.size(), STEP * batch.teacher.dtype.size()];
        let mask_offset = batch.mask.map_or(0, |mask| span.row * mask.pitch + span.start * MASK);
        let first_cell = span.row * batch.student.columns + span.start;
        let (mut kept, mut tokens, mut any_bad) = (tile.step_count, tile.tokens, 0);
        let (mut looked, len, capacity) = (0, span.len.min(STRETCH * STEP), self.capacity);
        if ALL_ACTIVE {
            // Every whole step is kept, so only a last, partial one needs the loop below.
            let whole = (len / STEP).min(capacity - kept);
            for step in &mut tile.all_steps[kept..kept + whole] {
                *step = Step { offsets, cell: first_cell + looked, active: u64::MAX, bad_mask: 0 };
                self.inputs.prefetch_start(offsets);
                looked += STEP;
                offsets = [offsets[0] + strides[0], offsets[1] + strides[1]];
            }
            (kept, tokens) = (kept + whole, tokens + looked as u32);
        }
        while looked < len && kept < capacity {
            let mut present = u64::MAX >> (looked + STEP).saturating_sub(len);
            if !ALL_ACTIVE && let Some(lengths) = &self.lengths {
                present &= within_lengths(lengths, batch.student.columns, span.start + looked);
            }
            let (ones, zeros) = if MASK == 0 {
                (u64::MAX, 0)
            } else {
                read_mask::<S, MASK>(simd, mask_bits, mask, mask_offset + looked * MASK)
            };
            let (active, bad_mask) = (ones & present, !(ones | zeros) & present);
            // Written either way, and overwritten if it is not kept: a branch here could not be predicted.
            tile.all_steps[kept] = Step { offsets, cell: first_cell + looked, active, bad_mask };
            if !ALL_ACTIVE {
                self.marks[looked / STEP] = Mark { position: (kept * STEP) as u32, tokens_before: tokens, active };
            }
            let keep = ALL_ACTIVE || !zeros & present != 0;
            self.inputs.prefetch_start(offsets.map(|offset| std::hint::select_unpredictable(keep, offset, 0)));
            kept += usize::from(keep);
            tokens += active.count_ones();
            any_bad |= bad_mask;
            looked += STEP;
            offsets = [offsets[0] + strides[0], offsets[1] + strides[1]];
        }
        self.marks[looked / STEP] = Mark { position: (kept * STEP) as u32, tokens_before: tokens, active: 0 };
        (tile.step_count, tile.tokens) = (kept, tokens);
        tile.has_bad_mask |= any_bad != 0;
        looked.min(len)
    }

    /// Notes those of the `ends` in the long row that lie in the stretch just planned. Returns how many do.
    #[inline(always)]
    fn add_ends<const ALL_ACTIVE: bool>(
        &self,
        tile: &mut Tile,
        stretch: Stretch,
        ends: impl Iterator<Item = usize>,
    ) -> usize {
        let slots = tile.end_positions[tile.end_count..].iter_mut().zip(&mut tile.end_tokens[1 + tile.end_count..]);
        let mut found = 0;
        for (end, (position, tokens)) in ends.zip(slots) {
            let distance = end - stretch.start;
            if distance > stretch.len.min(STRETCH * STEP) {
                break;
            }
            (*position, *tokens) = if ALL_ACTIVE {
                (stretch.position + distance as u32, stretch.tokens_before + distance as u32)
            } else {
                let (mark, next, within) =
                    (&self.marks[distance / STEP], &self.marks[distance / STEP + 1], (distance % STEP) as u32);
                // A step that was not kept has no width: the next one begins where it does.
                let position = mark.position + within.min(next.position.wrapping_sub(mark.position));
                (position, mark.tokens_before + (mark.active & ((1 << within) - 1)).count_ones())
            };
            found += 1;
        }
        found
    }
}

/// A bit for each of a step's tokens, from `start` of the long row on, that lies within its own row's length.
#[inline(always)]
fn within_lengths(lengths: &HostView, columns: usize, start: usize) -> u64 {
    let before = |token: usize| ((1u128 << token.saturating_sub(start).min(STEP)) - 1) as u64;
    let (mut row, mut bits) = (start / columns, 0);
    while row < lengths.columns && row * columns < start + STEP {
        bits |= before(row * columns + lengths.integer(0, row) as usize) & !before(row * columns);
        row += 1;
    }
    bits
}

/// The long row, up to a response's end.
#[inline(always)]
fn long_row(len: usize) -> Span {
    Span { row: 0, start: 0, len }
}

#[inline(always)]
fn offset32(bytes: &[u8; 4]) -> usize {
    pod_read_unaligned::<u32>(bytes) as usize
}

#[inline(always)]
fn offset64(bytes: &[u8; 8]) -> usize {
    pod_read_unaligned::<u64>(bytes) as usize
}
