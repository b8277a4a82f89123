//! Reading one step of tokens into vectors.

use fearless_simd::{
    f32x16, f64x8, i16x32, i32x16, mask16x32, mask32x16, mask64x8, prelude::*, u8x64, u16x32, u32x16, u64x8,
};

use crate::base::simd::{LINE, load_floats, prefetch, prefetch_to};
use crate::{DType, HostBatch};

/// Tokens in a step: one bit each of a `u64`.
pub(super) const STEP: usize = 64;
/// Tokens in a quarter of a step: one vector of f32.
pub(super) const QUARTER: usize = STEP / 4;
/// The highest valid log-prob.
pub(super) const HIGHEST: f32 = 1.0 / 1024.0;
/// The highest log-prob that stands in for minus infinity.
pub(super) const STAND_IN: f32 = -8192.0;
/// Bytes between the mask's prefetch and its reading.
const MASK_LEAD: usize = 4096;

/// [`STEP`] adjacent tokens. It may run past the end of its row, where no token is active.
#[derive(Clone, Copy)]
pub(super) struct Step {
    /// Byte offsets of the student's and the teacher's values.
    pub offsets: [usize; 2],
    /// Index of its first token in the batch's shape, row after row.
    pub cell: usize,
    /// A bit for each token whose mask value is 1.
    pub active: u64,
    /// A bit for each token whose mask value is neither 0 nor 1.
    pub bad_mask: u64,
}

/// An array from which a whole step can be read at any element, the last included.
pub(super) struct Source<'a> {
    memory: &'a [u8],
    /// The memory from `tail_start` on, and then zeros.
    tail: [u8; 2 * Source::WIDEST_STEP],
    tail_start: usize,
}

impl<'a> Source<'a> {
    const WIDEST_STEP: usize = STEP * DType::F64.size();

    fn new(memory: &'a [u8]) -> Self {
        let (mut tail, tail_start) = ([0; 2 * Source::WIDEST_STEP], memory.len().saturating_sub(Self::WIDEST_STEP));
        tail[..memory.len() - tail_start].copy_from_slice(&memory[tail_start..]);
        Self { memory, tail, tail_start }
    }

    /// The step of `size`-byte elements at `offset`.
    #[inline(always)]
    pub fn step(&self, offset: usize, size: usize) -> &[u8] {
        if offset < self.tail_start {
            // SAFETY: `tail_start` is not 0, so the widest step fits between it and the end of the memory.
            unsafe { self.memory.get_unchecked(offset..offset + (STEP * size).min(Self::WIDEST_STEP)) }
        } else {
            &self.tail[offset - self.tail_start..][..STEP * size]
        }
    }
}

/// A batch, ready to be read in steps.
pub(super) struct Inputs<'a> {
    pub batch: &'a HostBatch<'a>,
    /// The student's values and the teacher's.
    pub sides: [Source<'a>; 2],
    /// Empty if there is no mask.
    pub mask: Source<'a>,
}

impl<'a> Inputs<'a> {
    pub fn new(batch: &'a HostBatch<'a>) -> Self {
        let sides = [batch.student.memory, batch.teacher.memory].map(Source::new);
        Self { batch, sides, mask: Source::new(batch.mask.map_or(&[], |mask| mask.memory)) }
    }

    #[inline(always)]
    pub fn dtypes(&self) -> [DType; 2] {
        [self.batch.student.dtype, self.batch.teacher.dtype]
    }

    /// Asks for the first cache line of each side of a step.
    #[inline(always)]
    pub fn prefetch_start(&self, offsets: [usize; 2]) {
        prefetch(self.sides[0].memory, offsets[0], 1);
        prefetch(self.sides[1].memory, offsets[1], 1);
    }

    /// Asks for the step's other lines, including the one more that it reaches into if it is not aligned.
    #[inline(always)]
    pub fn prefetch_rest(&self, dtypes: [DType; 2], step: &Step) {
        prefetch_to::<1>(self.sides[0].memory, step.offsets[0] + LINE - 1, STEP * dtypes[0].size());
        prefetch_to::<1>(self.sides[1].memory, step.offsets[1] + LINE - 1, STEP * dtypes[1].size());
    }

    /// Both sides' bytes of a step. `dtypes` are the batch's, passed apart so that they can be constants.
    #[inline(always)]
    pub fn read(&self, dtypes: [DType; 2], step: &Step) -> [&[u8]; 2] {
        [self.sides[0].step(step.offsets[0], dtypes[0].size()), self.sides[1].step(step.offsets[1], dtypes[1].size())]
    }
}

/// Which of a step's mask values, of `SIZE` bytes each, are 1, and which are 0. See [`DType::mask_bits`].
#[inline(always)]
pub(super) fn read_mask<S: Simd, const SIZE: usize>(
    simd: S,
    (one, sign): (u64, u64),
    mask: &Source,
    offset: usize,
) -> (u64, u64) {
    prefetch_to::<1>(mask.memory, offset + MASK_LEAD, STEP * SIZE);
    let bytes = mask.step(offset, SIZE);
    let (mut ones, mut zeros) = (0, 0);
    for vector in 0..SIZE {
        let raw = u8x64::from_slice(simd, &bytes[vector * 64..][..64]);
        macro_rules! compare {
            ($vector:ident, $element:ty) => {{
                let values: $vector<S> = raw.bitcast();
                (values.simd_eq(one as $element).to_bitmask(), (values & !(sign as $element)).simd_eq(0).to_bitmask())
            }};
        }
        let found = match SIZE {
            1 => (raw.simd_eq(1).to_bitmask(), raw.simd_eq(0).to_bitmask()),
            2 => compare!(u16x32, u16),
            4 => compare!(u32x16, u32),
            _ => compare!(u64x8, u64),
        };
        ones |= found.0 << (vector * 64 / SIZE);
        zeros |= found.1 << (vector * 64 / SIZE);
    }
    (ones, zeros)
}

/// A quarter of a step that is not f64. With `active`, the step's other tokens are 0.
#[inline(always)]
pub(super) fn floats<S: Simd>(simd: S, dtype: DType, step: &[u8], quarter: usize, active: Option<u64>) -> f32x16<S> {
    let values = load_floats(simd, dtype, &step[quarter * QUARTER * dtype.size()..]);
    let Some(active) = active else { return values };
    (values.bitcast::<i32x16<S>>() & mask32x16::from_bitmask(simd, active >> (quarter * QUARTER)).to_vector()).bitcast()
}

/// A half of a step of f16 or bf16, as bits. With `active`, the step's other tokens are 0.
#[inline(always)]
pub(super) fn halves<S: Simd>(simd: S, step: &[u8], half: usize, active: Option<u64>) -> i16x32<S> {
    let values: i16x32<S> = u8x64::from_slice(simd, &step[half * 64..][..64]).bitcast();
    let Some(active) = active else { return values };
    values & mask16x32::from_bitmask(simd, active >> (half * STEP / 2)).to_vector()
}

/// A quarter of a step of any type. Its tokens that are not `active` are 0.
#[inline(always)]
pub(super) fn doubles<S: Simd>(simd: S, dtype: DType, step: &[u8], quarter: usize, active: u64) -> [f64x8<S>; 2] {
    let (low, high) = if dtype == DType::F64 {
        let bytes = &step[quarter * 128..][..128];
        (u8x64::from_slice(simd, &bytes[..64]).bitcast(), u8x64::from_slice(simd, &bytes[64..]).bitcast())
    } else {
        floats(simd, dtype, step, quarter, None).widen()
    };
    let (active, zero) = (active >> (quarter * QUARTER), f64x8::splat(simd, 0.0));
    [
        mask64x8::from_bitmask(simd, active).select(low, zero),
        mask64x8::from_bitmask(simd, active >> 8).select(high, zero),
    ]
}

/// Which values can be log-probs.
#[inline(always)]
pub(super) fn in_range<S: Simd>(values: f64x8<S>) -> mask64x8<S> {
    values.simd_le(f64::from(HIGHEST)) & values.simd_gt(f64::from(STAND_IN))
}

/// A bit for each active token of a step at which a side's value cannot be a log-prob.
#[inline(always)]
pub(super) fn out_of_range<S: Simd>(simd: S, inputs: &Inputs, step: &Step) -> u64 {
    let mut found = 0;
    for (dtype, bytes) in inputs.dtypes().into_iter().zip(inputs.read(inputs.dtypes(), step)) {
        for quarter in 0..4 {
            let [low, high] = doubles(simd, dtype, bytes, quarter, step.active);
            found |= ((!in_range(low)).to_bitmask() | (!in_range(high)).to_bitmask() << 8) << (quarter * QUARTER);
        }
    }
    found
}
