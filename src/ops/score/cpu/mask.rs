//! Turning a segment's mask values, of any type, into a bit for each token.

use fearless_simd::{Level, prelude::*};

use super::load::{SEGMENT_STEPS, STEP_TOKENS, SegmentWindow};
use crate::DType;
use crate::base::simd::{dispatch, load_native, prefetch_to_l1};

/// How far ahead of its reading the mask is prefetched.
const AHEAD_BYTES: usize = 4096;

/// Clears the bits in `active` of the tokens whose mask value is not 1. Of the values in `bytes`, only the first
/// `tokens` count.
///
/// Returns a bit for each step that still has an active token, and whether a value is neither 0 nor 1.
#[inline(never)]
pub(super) fn apply(
    level: Level,
    dtype: DType,
    bytes: &SegmentWindow,
    tokens: usize,
    active: &mut [u64; SEGMENT_STEPS],
) -> (u8, bool) {
    let steps = tokens.div_ceil(STEP_TOKENS);
    let (active_steps, steps_are_valid) = match dtype.size() {
        // A byte is never a float, and the compiler does better with constants.
        1 => dispatch!(level, simd => apply_to_steps::<_, u8>(simd, DType::U8, bytes, steps, active)),
        2 => dispatch!(level, simd => apply_to_steps::<_, u16>(simd, dtype, bytes, steps, active)),
        4 => dispatch!(level, simd => apply_to_steps::<_, u32>(simd, dtype, bytes, steps, active)),
        _ => dispatch!(level, simd => apply_to_steps::<_, u64>(simd, dtype, bytes, steps, active)),
    };
    // The last step may run on into values that are no part of the segment.
    (active_steps, !steps_are_valid && !are_valid(dtype, &bytes[..tokens * dtype.size()]))
}

/// The same for whole `steps`, except that it returns whether all values are valid. `Bits` is as wide as one of them.
#[inline(always)]
fn apply_to_steps<S: Simd, Bits: SimdIntElement>(
    simd: S,
    dtype: DType,
    bytes: &SegmentWindow,
    steps: usize,
    active: &mut [u64; SEGMENT_STEPS],
) -> (u8, bool) {
    let (size, lanes) = (size_of::<Bits>(), Bits::Native::<S>::LEN);
    let (one, sign) = dtype.mask_bits();
    let [zero, one, magnitude] =
        [splat::<S, Bits>(simd, 0), splat::<S, Bits>(simd, one), splat::<S, Bits>(simd, !sign)];
    let mut active_steps = 0;
    // The bits that are set in any value other than 1.
    let mut other_bits = zero;
    for step in 0..steps.min(SEGMENT_STEPS) {
        let step_bytes = &bytes[step * STEP_TOKENS * size..];
        prefetch_to_l1(step_bytes, AHEAD_BYTES, STEP_TOKENS * size);
        let mut ones = 0u64;
        for vector in 0..STEP_TOKENS / lanes {
            let token = vector * lanes;
            let values: Bits::Native<S> = load_native(simd, &step_bytes[token * size..]);
            let is_one = values.simd_eq(one);
            // Each part enters at the bottom, and the rotations bring it to its place.
            ones = (ones | is_one.to_bitmask()).rotate_right(lanes as u32);
            other_bits |= is_one.select(zero, values);
        }
        active[step] &= ones;
        active_steps |= u8::from(active[step] != 0) << step;
    }
    (active_steps, (other_bits & magnitude).simd_eq(zero).all_true())
}

/// A vector whose every lane holds as many of the low bytes of `bits` as it has room for.
#[inline(always)]
fn splat<S: Simd, Bits: SimdIntElement>(simd: S, bits: u64) -> Bits::Native<S> {
    let kept = bits & (u64::MAX >> (64 - 8 * size_of::<Bits>()));
    Bits::Native::<S>::splat(simd, kept.try_into().expect("only the lane's bits are kept"))
}

#[cold]
fn are_valid(dtype: DType, bytes: &[u8]) -> bool {
    bytes.chunks(dtype.size()).all(|value| matches!(dtype.number(value), 0.0 | 1.0))
}
