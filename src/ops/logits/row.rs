//! Reading a row of logits with SIMD, and taking its exponentials: what the CPU paths over logits share.
//!
//! A row is cut into tiles that fit the cache, and a tile into steps. Both follow the element's
//! index, so alignment cannot change the order of any additions.

use fearless_simd::{f32x16, i16x32, prelude::*, u8x64, u32x16};
use half::{bf16, f16};

use crate::DType;
use crate::base::simd::{load_floats, prefetch_to_l1};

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

    /// The highest of its logits and `floor`. If one is NaN, the result is unspecified.
    #[inline(always)]
    pub fn highest<S: Simd>(self, simd: S, floor: f32) -> f32 {
        if self.dtype != DType::F32 {
            return self.highest_half(simd).max(floor);
        }
        let mut tops = [f32x16::splat(simd, floor); 2];
        for step in self.steps() {
            let logits = step.load_shuffled(simd);
            tops = [logits[0].max(tops[0]), logits[1].max(tops[1])];
        }
        tops[0].max(tops[1]).reduce_max()
    }

    /// The highest of its f16 or bf16 logits, found among their bits, which need no conversion.
    #[inline(always)]
    fn highest_half<S: Simd>(self, simd: S) -> f32 {
        let mut tops = i16x32::splat(simd, i16::MIN);
        for step in self.steps() {
            tops = tops.max(step.half_bits(simd));
        }
        let mut bits = tops.reduce_max();
        // As integers, positive floats keep their order and negative ones reverse it.
        if bits < 0 {
            let mut bottoms = tops;
            for step in self.steps() {
                bottoms = bottoms.min(step.half_bits(simd));
            }
            bits = bottoms.reduce_min();
        }
        let bits = bits as u16;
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
        prefetch_to_l1(self.bytes, 2 * TILE * self.dtype.size(), STEP * self.dtype.size());
    }
}

/// The softmax's exponential at one temperature, of logits from which their maximum was subtracted.
#[derive(Clone, Copy)]
pub(crate) struct Exponential {
    /// Turns a difference of logits into a power of two.
    scale: f32,
    /// The difference that gives the least result: small enough to add nothing, and far from subnormal numbers, which are slow.
    floor: f32,
    /// Adding this rounds to a whole number, and leaves it, with the exponent's bias, in the low bits.
    round: f32,
}

impl Exponential {
    /// `scale` is [`Logits::scale`](crate::Logits::scale).
    #[inline(always)]
    pub fn new(scale: f32) -> Self {
        Self { scale, floor: -100.0 / scale, round: 12_582_912.0 + 127.0 }
    }

    /// The same times 2^`bits`, for results that would be too small for an f32. They end at 2^-124.
    #[inline(always)]
    pub fn times_power_of_two(scale: f32, bits: u8) -> Self {
        let bits = f32::from(bits);
        Self { scale, floor: -(124.0 + bits) / scale, round: Self::new(scale).round + bits }
    }

    /// What sums of exponentials must be multiplied by when the maximum rises from `old` to `new`.
    #[inline(always)]
    pub fn rescaling(self, old: f32, new: f32) -> f64 {
        ((f64::from(old) - f64::from(new)) * f64::from(self.scale)).exp2()
    }

    /// Two factors whose product is `2^(difference * scale)`, for `difference <= 0`. Left apart, they fuse with an addition.
    ///
    /// The product is within 3e-6 of exact, relatively, and is exactly 1 at 0. It never falls below 2^-100,
    /// even for -inf. NaN stays NaN.
    #[inline(always)]
    pub fn factors<S: Simd, V: SimdFloat<S, Element = f32>>(self, difference: V) -> (V, V) {
        // 2^f on [-0.5, 0.5], fitted for the least relative error with the constant term held at 1.
        const POLYNOMIAL: [f32; 5] = [0.009582863, 0.055906456, 0.24024099, 0.6931242, 1.0];
        let simd = difference.token();
        let floor = V::splat(simd, self.floor);
        // With its operands in this order, `max` keeps a NaN on x86 and NEON. Elsewhere it may not.
        let difference = if cfg!(any(target_arch = "x86_64", target_arch = "aarch64")) {
            floor.max(difference)
        } else {
            difference.simd_lt(floor).select(floor, difference)
        };
        let rounded = difference.mul_add(self.scale, self.round);
        let fraction = difference.mul_sub(self.scale, rounded - self.round);
        let mut power = V::splat(simd, POLYNOMIAL[0]);
        for coefficient in &POLYNOMIAL[1..] {
            power = power.mul_add(fraction, *coefficient);
        }
        (power, V::from_bits(rounded.to_bits() << 23))
    }
}

/// The sum of all lanes, taken in f64.
#[inline(always)]
pub(crate) fn total<S: Simd>(lanes: f32x16<S>) -> f64 {
    let (low, high) = lanes.widen();
    (low + high).reduce_sum()
}
