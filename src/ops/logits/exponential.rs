//! The softmax's exponential, for every CPU path over logits.
//!
//! The result is 2 to the power of a logit times `scale`. That exponent is split into a whole number, which goes straight
//! into an f32's bits, and a fraction f, for which a polynomial gives 2^f.

use fearless_simd::{f32x16, prelude::*};

use crate::base::simd::has_fused_multiply_add;

/// 2^f on [-0.5, 0.5], from the fourth power down. It is fitted for the least relative error, which is 3e-6, with the
/// constant term held at 1.
const POLYNOMIAL: [f32; 5] = [0.009582863, 0.055906456, 0.24024099, 0.6931242, 1.0];
/// Adding this rounds to a whole number, and leaves it, with the exponent's bias, in the low bits.
const ROUND: f32 = 12_582_912.0 + 127.0;

/// The exponential at one temperature. A *difference* is a logit less the maximum.
#[derive(Clone, Copy)]
pub(crate) struct Exponential {
    /// Turns a difference into an exponent of 2.
    scale: f32,
    /// The difference that gives the least result: small enough to add nothing, and far from subnormal numbers, which are slow.
    floor: f32,
    /// [`ROUND`], plus the power of two that every result is multiplied by.
    round: f32,
}

impl Exponential {
    /// `scale` is [`Logits::scale`](crate::Logits::scale).
    #[inline(always)]
    pub fn new(scale: f32) -> Self {
        Self { scale, floor: -100.0 / scale, round: ROUND }
    }

    /// The same times 2^`bits`, for results that would be too small for an f32. They end at 2^-124.
    #[inline(always)]
    pub fn times_power_of_two(scale: f32, bits: u8) -> Self {
        let bits = f32::from(bits);
        Self { scale, floor: -(124.0 + bits) / scale, round: ROUND + bits }
    }

    /// What sums of exponentials must be multiplied by when the maximum rises from `old` to `new`.
    #[inline(always)]
    pub fn rescaling(self, old: f32, new: f32) -> f64 {
        ((f64::from(old) - f64::from(new)) * f64::from(self.scale)).exp2()
    }

    /// Two factors whose product is `2^(difference * scale)`, for `difference <= 0`. Left apart, they fuse with an addition.
    ///
    /// The product is exactly 1 at 0. It never falls below 2^-100 or 2^-124, even for -inf. NaN stays NaN.
    #[inline(always)]
    pub fn factors<S: Simd>(self, difference: f32x16<S>) -> (f32x16<S>, f32x16<S>) {
        let (fraction, whole) = split(self.floored(difference), self.scale, self.round);
        let mut power = f32x16::splat(difference.simd, POLYNOMIAL[0]);
        for coefficient in &POLYNOMIAL[1..] {
            power = power.mul_add(fraction, *coefficient);
        }
        (power, whole)
    }

    /// Raises the differences that are below the floor to it. NaN stays NaN.
    #[inline(always)]
    pub fn floored<S: Simd>(self, difference: f32x16<S>) -> f32x16<S> {
        let floor = f32x16::splat(difference.simd, self.floor);
        // With its operands in this order, `max` keeps a NaN on x86 and NEON. Elsewhere it may not.
        if cfg!(any(target_arch = "x86_64", target_arch = "aarch64")) {
            floor.max(difference)
        } else {
            difference.simd_lt(floor).select(floor, difference)
        }
    }

    /// Whether [`weights`](Self::weights) can take logits from `lowest` to `highest` as they are.
    /// It can always take floored differences, whose highest is 0.
    #[inline(always)]
    pub fn takes_logits<S: Simd>(self, lowest: f32, highest: f32) -> bool {
        /// With a larger exponent, a sum with [`ROUND`] might not have its last bit worth 1.
        const LARGEST_EXPONENT: f32 = (1 << 20) as f32;
        // A large exponent keeps its fraction only if it is not rounded before the whole number is taken off.
        has_fused_multiply_add::<S>()
            && (highest * self.scale).abs() < LARGEST_EXPONENT
            && lowest - highest >= self.floor
    }

    /// The weights of values up to `highest`.
    #[inline(always)]
    pub fn weights<S: Simd>(self, simd: S, highest: f32) -> Weights {
        // The last bit of `round` is worth 1, so this takes off the whole number nearest to the highest exponent.
        let round = self.round - highest * self.scale;
        let mut weights = Weights { scale: self.scale, round, of_highest: 0.0 };
        let (power, whole) = weights.factors(f32x16::splat(simd, highest));
        weights.of_highest = f64::from(power[0] * whole[0]);
        weights
    }
}

/// A cheaper exponential, for sums: its results are only in proportion to `2^(value * scale)`.
///
/// It has no floor. The highest value is not subtracted either: the whole number nearest to its exponent is taken off in
/// the rounding, which costs nothing. And the polynomial is divided by its first coefficient, which saves a product.
#[derive(Clone, Copy)]
pub(crate) struct Weights {
    scale: f32,
    round: f32,
    /// The weight of the highest value. Divided by this, a weight is within 6e-6 of exact, relatively.
    pub of_highest: f64,
}

impl Weights {
    /// Two factors whose product is the weight of a value. NaN stays NaN.
    #[inline(always)]
    pub fn factors<S: Simd>(self, value: f32x16<S>) -> (f32x16<S>, f32x16<S>) {
        let (fraction, whole) = split(value, self.scale, self.round);
        let mut power = fraction + POLYNOMIAL[1] / POLYNOMIAL[0];
        for coefficient in &POLYNOMIAL[2..] {
            power = power.mul_add(fraction, coefficient / POLYNOMIAL[0]);
        }
        (power, whole)
    }
}

/// The fraction of `value * scale`, from -0.5 to 0.5, and 2 to the power of its whole part plus `round - ROUND`.
#[inline(always)]
fn split<S: Simd>(value: f32x16<S>, scale: f32, round: f32) -> (f32x16<S>, f32x16<S>) {
    let rounded = value.mul_add(scale, round);
    let fraction = value.mul_sub(scale, rounded - round);
    (fraction, f32x16::from_bits(rounded.to_bits() << 23))
}
