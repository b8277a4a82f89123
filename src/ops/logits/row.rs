//! Reading a row of logits with SIMD, for every CPU path over logits.
//!
//! A row is cut into tiles that fit the cache, and a tile into steps. Both follow the element's
//! index, so alignment cannot change the order of any additions.

use fearless_simd::{f32x16, i16x32, prelude::*, u8x64, u16x32, u32x16};
use half::{bf16, f16};

use crate::DType;
use crate::base::simd::{LINE, load_floats, prefetch_to_l1};

/// Logits in one step: two vectors.
pub(crate) const STEP: usize = 32;
/// Logits in one tile.
const TILE: usize = 32 * STEP;

/// Room for a tile's values as f32.
pub(crate) type Decoded<S> = [[f32x16<S>; 2]; TILE / STEP];

/// A row of f16, bf16 or f32 logits, filled up with -inf to a whole number of steps.
pub(crate) struct Row<'a> {
    dtype: DType,
    whole_steps: &'a [u8],
    last_step: Option<[u8; STEP * 4]>,
}

impl<'a> Row<'a> {
    /// Pass `dtype` as a constant, or [`decode`](Tile::decode) each tile, so that no long loop has a branch on it.
    #[inline(always)]
    pub fn new(dtype: DType, bytes: &'a [u8]) -> Self {
        let (whole_steps, rest) = bytes.split_at(bytes.len() - bytes.len() % (STEP * dtype.size()));
        let minus_infinity = match dtype {
            DType::BF16 => &bf16::NEG_INFINITY.to_ne_bytes()[..],
            DType::F16 => &f16::NEG_INFINITY.to_ne_bytes(),
            _ => &f32::NEG_INFINITY.to_ne_bytes(),
        };
        let mut last_step: [u8; STEP * 4] = std::array::from_fn(|byte| minus_infinity[byte % dtype.size()]);
        last_step[..rest.len()].copy_from_slice(rest);
        Self { dtype, whole_steps, last_step: (!rest.is_empty()).then_some(last_step) }
    }

    /// How many tiles there are. Rows of one width are cut alike, whatever their types.
    #[inline(always)]
    pub fn tiles(&self) -> usize {
        self.whole_steps.len().div_ceil(TILE * self.dtype.size()) + usize::from(self.last_step.is_some())
    }

    #[inline(always)]
    pub fn tile(&self, index: usize) -> Tile<'_> {
        let (dtype, len) = (self.dtype, TILE * self.dtype.size());
        let rest = self.whole_steps.get(index * len..).unwrap_or_default();
        match &self.last_step {
            Some(last_step) if rest.is_empty() => Tile { dtype, bytes: &last_step[..STEP * dtype.size()] },
            _ => Tile { dtype, bytes: &rest[..len.min(rest.len())] },
        }
    }
}

/// Whole steps of a row, few enough to stay in the first-level cache.
#[derive(Clone, Copy)]
pub(crate) struct Tile<'a> {
    dtype: DType,
    bytes: &'a [u8],
}

impl<'a> Tile<'a> {
    #[inline(always)]
    pub fn steps(self) -> impl ExactSizeIterator<Item = LogitsStep<'a>> {
        self.bytes.chunks_exact(STEP * self.dtype.size()).map(move |bytes| LogitsStep { dtype: self.dtype, bytes })
    }

    /// Puts `convert` of its logits in `room`, in order, and returns how many steps they fill. The loops that
    /// follow are then the same for every type.
    #[inline(always)]
    pub fn decode<S: Simd>(
        self,
        simd: S,
        room: &mut Decoded<S>,
        mut convert: impl FnMut([f32x16<S>; 2]) -> [f32x16<S>; 2],
    ) -> usize {
        for (step, slot) in self.steps().zip(room) {
            *slot = convert(step.load(simd));
        }
        self.steps().len()
    }

    /// The lowest of its logits and 0, and the highest of its logits. If one is NaN, both are unspecified.
    #[inline(always)]
    pub fn bounds<S: Simd>(self, simd: S) -> (f32, f32) {
        if self.dtype != DType::F32 {
            return self.half_bounds(simd);
        }
        let (mut bottoms, mut tops) = (f32x16::splat(simd, 0.0), f32x16::splat(simd, f32::MIN));
        for step in self.steps() {
            let [first, second] = step.load(simd);
            bottoms = first.min(second).min(bottoms);
            tops = first.max(second).max(tops);
        }
        (bottoms.reduce_min(), tops.reduce_max())
    }

    /// The same for f16 or bf16 logits, found among their bits, which need no conversion.
    #[inline(always)]
    fn half_bounds<S: Simd>(self, simd: S) -> (f32, f32) {
        // As unsigned integers, the negative floats come last, from -0 down. As signed ones, the positive floats do.
        let (mut bottoms, mut tops) = (u16x32::splat(simd, bf16::NEG_ZERO.to_bits()), i16x32::splat(simd, i16::MIN));
        for step in self.steps() {
            bottoms = bottoms.max(step.half_bits(simd).cast_unsigned());
            tops = tops.max(step.half_bits(simd));
        }
        let mut highest_bits = tops.reduce_max();
        // If all are negative, the highest is the one whose bits come first.
        if highest_bits < 0 {
            for step in self.steps() {
                tops = tops.min(step.half_bits(simd));
            }
            highest_bits = tops.reduce_min();
        }
        (self.half_value(bottoms.reduce_max()), self.half_value(highest_bits.cast_unsigned()))
    }

    #[inline(always)]
    fn half_value(self, bits: u16) -> f32 {
        if self.dtype == DType::BF16 { bf16::from_bits(bits).to_f32() } else { f16::from_bits(bits).to_f32() }
    }
}

/// [`STEP`] adjacent logits.
#[derive(Clone, Copy)]
pub(crate) struct LogitsStep<'a> {
    dtype: DType,
    bytes: &'a [u8],
}

impl LogitsStep<'_> {
    /// The logits, in order.
    #[inline(always)]
    pub fn load<S: Simd>(self, simd: S) -> [f32x16<S>; 2] {
        let (first, second) = self.bytes.split_at(STEP / 2 * self.dtype.size());
        [load_floats(simd, self.dtype, first), load_floats(simd, self.dtype, second)]
    }

    /// The logits, in the order that is cheapest for their type. Steps of one type are shuffled alike.
    #[inline(always)]
    pub fn load_shuffled<S: Simd>(self, simd: S) -> [f32x16<S>; 2] {
        if self.dtype != DType::BF16 {
            return self.load(simd);
        }
        // A bf16 is the upper half of an f32, so a shift gives the even logits and a mask the odd ones.
        let pairs: u32x16<S> = u8x64::from_slice(simd, self.bytes).bitcast();
        [(pairs << 16).bitcast(), (pairs & 0xffff_0000).bitcast()]
    }

    /// The bits of f16 or bf16 logits.
    #[inline(always)]
    fn half_bits<S: Simd>(self, simd: S) -> i16x32<S> {
        u8x64::from_slice(simd, self.bytes).bitcast()
    }

    /// Asks for the step two tiles on. Call it in the slowest loop over a tile, so that memory is never idle.
    #[inline(always)]
    pub fn prefetch_ahead(self) {
        // A step is one cache line, or two of f32. Where the type is no constant, a loop over them would be slower.
        let ahead_bytes = 2 * TILE * self.dtype.size();
        prefetch_to_l1(self.bytes, ahead_bytes, LINE);
        if self.dtype == DType::F32 {
            prefetch_to_l1(self.bytes, ahead_bytes + LINE, LINE);
        }
    }
}

/// The sum of all lanes, taken in f64.
#[inline(always)]
pub(crate) fn total<S: Simd>(lanes: f32x16<S>) -> f64 {
    let (low, high) = lanes.widen();
    (low + high).reduce_sum()
}
