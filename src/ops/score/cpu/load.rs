//! Loading a step's values and mask into vectors.

use fearless_simd::{f32x16, f64x8, i32x16, mask32x16, mask64x8, prelude::*, u8x64};

use crate::DType;
use crate::base::simd::{load_floats, load_native};

/// Tokens in a step: one bit each of a `u64`.
pub(super) const STEP_TOKENS: usize = 64;
/// Tokens that [`floats`] and [`doubles`] load at once.
pub(super) const LOAD_TOKENS: usize = 16;

pub(super) const WINDOW_BYTES: usize = STEP_TOKENS * DType::F64.size();
/// An array's bytes from a step's first token on. They hold a step of any type, so a load needs no bounds check.
pub(super) type Window = [u8; WINDOW_BYTES];

/// A bit for each of a step's first `tokens`.
#[inline(always)]
pub(super) fn low_bits(tokens: usize) -> u64 {
    if tokens < STEP_TOKENS { (1 << tokens) - 1 } else { u64::MAX }
}

/// Whether either side is f64. Both are then loaded with [`doubles`].
#[inline(always)]
pub(super) fn has_f64(dtypes: [DType; 2]) -> bool {
    dtypes[0] == DType::F64 || dtypes[1] == DType::F64
}

/// Sixteen of a step's f16, bf16 or f32 values, from `token` on. Given `active`, the values of other tokens are 0.
#[inline(always)]
pub(super) fn floats<S: Simd>(simd: S, dtype: DType, window: &Window, token: usize, active: Option<u64>) -> f32x16<S> {
    let values = load_floats(simd, dtype, &window[token * dtype.size()..]);
    let Some(active) = active else { return values };
    (values.bitcast::<i32x16<S>>() & mask32x16::from_bitmask(simd, active >> token).to_vector()).bitcast()
}

/// The same for any type of values, as f64.
#[inline(always)]
pub(super) fn doubles<S: Simd>(
    simd: S,
    dtype: DType,
    window: &Window,
    token: usize,
    active: Option<u64>,
) -> [f64x8<S>; 2] {
    if dtype != DType::F64 {
        return floats(simd, dtype, window, token, active).widen().into();
    }
    let low: f64x8<S> = u8x64::from_slice(simd, &window[token * 8..][..64]).bitcast();
    let high: f64x8<S> = u8x64::from_slice(simd, &window[token * 8 + 64..][..64]).bitcast();
    let Some(active) = active else { return [low, high] };
    let zeros = f64x8::splat(simd, 0.0);
    [
        mask64x8::from_bitmask(simd, active >> token).select(low, zeros),
        mask64x8::from_bitmask(simd, active >> (token + 8)).select(high, zeros),
    ]
}

/// A bit for each of a step's mask values that is 1, and a bit for each that is neither 0 nor 1.
///
/// A lane of `V` is as wide as a mask value. `one` and `sign` are the [`DType::mask_bits`].
#[inline(always)]
pub(super) fn mask_bits<S: Simd, V: SimdInt<S>>(simd: S, window: &Window, (one, sign): (u64, u64)) -> (u64, u64) {
    let size = size_of::<V::Element>();
    // A byte is never a float, and the compiler does better with constants.
    let (one, sign) = if size == 1 { (1, 0) } else { (one, sign) };
    let (mut ones, mut all_valid) = (0, V::Mask::splat(simd, true));
    for vector in 0..STEP_TOKENS / V::LEN {
        let token = vector * V::LEN;
        let values: V = load_native(simd, &window[token * size..]);
        let is_one = values.simd_eq(low_bytes::<S, V>(simd, one));
        let is_zero = (values & low_bytes::<S, V>(simd, !sign)).simd_eq(low_bytes::<S, V>(simd, 0));
        ones |= is_one.to_bitmask() << token;
        all_valid &= is_one | is_zero;
    }
    // A bad value may lie past the response's end, so the caller must be told where it is.
    let others = if all_valid.all_true() { 0 } else { !ones & nonzero_bits(window, size, sign) };
    (ones, others)
}

/// A vector whose every lane holds as many of the low bytes of `bits` as it has room for.
#[inline(always)]
fn low_bytes<S: Simd, V: SimdInt<S>>(simd: S, bits: u64) -> V {
    let kept = bits & (u64::MAX >> (64 - V::Element::BITS));
    V::splat(simd, kept.try_into().expect("only the lane's bits are kept"))
}

/// A bit for each of a step's mask values, of `size` bytes each, that has any bit set but its `sign`.
#[cold]
#[inline(never)]
fn nonzero_bits(window: &Window, size: usize, sign: u64) -> u64 {
    let magnitude = (!sign).to_le_bytes();
    let is_nonzero = |value: &[u8]| value.iter().zip(magnitude).any(|(byte, kept)| byte & kept != 0);
    let values = window.chunks(size).take(STEP_TOKENS).enumerate();
    values.fold(0, |bits, (token, value)| bits | u64::from(is_nonzero(value)) << token)
}
