//! Loading a step's values into vectors.

use fearless_simd::{f32x16, f64x8, i32x16, mask32x16, mask64x8, prelude::*, u8x64};

use crate::DType;
use crate::base::simd::{LINE, load_floats, prefetch_to_l1};

/// Tokens in a step: one bit each of a `u64`.
pub(super) const STEP_TOKENS: usize = 64;
/// Steps in a segment: one bit each of a `u8`.
pub(super) const SEGMENT_STEPS: usize = 8;
pub(super) const SEGMENT_TOKENS: usize = SEGMENT_STEPS * STEP_TOKENS;
/// Tokens that [`StepValues::floats`] and [`StepValues::doubles`] load at once.
pub(super) const LOAD_TOKENS: usize = 16;

/// An array's bytes from a segment's first token on. They hold a segment of any type, so a load needs no bounds check.
pub(super) type SegmentWindow = [u8; SEGMENT_TOKENS * DType::F64.size()];
/// The same for a step.
pub(super) type StepWindow = [u8; STEP_TOKENS * DType::F64.size()];

/// The lowest `count` bits, for a count below 64.
#[inline(always)]
pub(super) fn low_bits(count: usize) -> u64 {
    (1 << count) - 1
}

/// How many tokens ahead of their use the values are prefetched.
///
/// A Zen 3, which has only AVX2, loses 5% if that is four times as far. A Zen 5, which has AVX-512, gains by it.
#[inline(always)]
pub(super) fn ahead_tokens<S: Simd>() -> usize {
    if S::u8s::LEN == 64 { 4 * SEGMENT_TOKENS } else { SEGMENT_TOKENS }
}

/// The student's values and the teacher's, from a segment's first token on.
#[derive(Clone, Copy)]
pub(super) struct SegmentValues<'a> {
    pub dtypes: [DType; 2],
    pub windows: [&'a SegmentWindow; 2],
}

impl<'a> SegmentValues<'a> {
    #[inline(always)]
    pub fn step(self, step: usize) -> StepValues<'a> {
        let Self { dtypes, windows } = self;
        let student = windows[0][step * STEP_TOKENS * dtypes[0].size()..].first_chunk();
        let teacher = windows[1][step * STEP_TOKENS * dtypes[1].size()..].first_chunk();
        let (student, teacher) = student.zip(teacher).expect("the step is one of the segment's");
        StepValues { dtypes, windows: [student, teacher] }
    }
}

/// The same from a step's first token on.
#[derive(Clone, Copy)]
pub(super) struct StepValues<'a> {
    pub dtypes: [DType; 2],
    pub windows: [&'a StepWindow; 2],
}

impl StepValues<'_> {
    /// Asks for the cache line that ends at each side's token, if one does. The `tokens` may lie past the step.
    ///
    /// The sides take turns, and the calls are spread among the arithmetic where they can be. On a Zen 3, asking for
    /// several of one side's lines at once is 5% slower.
    #[inline(always)]
    pub fn prefetch_up_to(self, tokens: [usize; 2]) {
        for (side, token) in tokens.into_iter().enumerate() {
            let offset = token * self.dtypes[side].size();
            if offset.is_multiple_of(LINE) {
                prefetch_to_l1(self.windows[side], offset - LINE, LINE);
            }
        }
    }

    /// Asks for the whole step.
    #[inline(always)]
    pub fn prefetch(self) {
        const LINE_TOKENS: usize = LINE / DType::F64.size();
        for line in 1..=STEP_TOKENS / LINE_TOKENS {
            self.prefetch_up_to([line * LINE_TOKENS; 2]);
        }
    }

    /// Whether either side is f64. Both are then loaded with [`doubles`](Self::doubles).
    #[inline(always)]
    pub fn has_f64(self) -> bool {
        self.dtypes[0] == DType::F64 || self.dtypes[1] == DType::F64
    }

    /// Sixteen of a side's f16, bf16 or f32 values, from `token` on. Given `active`, the values of other tokens are 0.
    #[inline(always)]
    pub fn floats<S: Simd>(self, simd: S, side: usize, token: usize, active: Option<u64>) -> f32x16<S> {
        let dtype = self.dtypes[side];
        let values = load_floats(simd, dtype, &self.windows[side][token * dtype.size()..]);
        let Some(active) = active else { return values };
        (values.bitcast::<i32x16<S>>() & mask32x16::from_bitmask(simd, active >> token).to_vector()).bitcast()
    }

    /// The same for any type of values, as f64.
    #[inline(always)]
    pub fn doubles<S: Simd>(self, simd: S, side: usize, token: usize, active: Option<u64>) -> [f64x8<S>; 2] {
        if self.dtypes[side] != DType::F64 {
            return self.floats(simd, side, token, active).widen().into();
        }
        let low: f64x8<S> = u8x64::from_slice(simd, &self.windows[side][token * 8..][..64]).bitcast();
        let high: f64x8<S> = u8x64::from_slice(simd, &self.windows[side][token * 8 + 64..][..64]).bitcast();
        let Some(active) = active else { return [low, high] };
        let zeros = f64x8::splat(simd, 0.0);
        [
            mask64x8::from_bitmask(simd, active >> token).select(low, zeros),
            mask64x8::from_bitmask(simd, active >> (token + 8)).select(high, zeros),
        ]
    }
}
