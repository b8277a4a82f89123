//! The arithmetic: checking tokens' values, adding their gaps, and turning a response's sums into its scores.
//!
//! The reference scales each gap by 2^32, rounds it to an integer and adds it. Here [`SHIFT`] is added to the scaled gap
//! instead, which leaves it, rounded with ties to even, in the low bits of the f64. Those bit patterns are summed as
//! wrapping integers, and the shifts are taken off at the end. Absolute gaps are not summed: their sum is twice that of
//! the positive gaps, less the signed sum.
//!
//! Every vector that lives from one token to the next has the machine's own width. AVX2 has too few registers for more.

use fearless_simd::prelude::*;

use super::load::{LOAD_TOKENS, Window, doubles, floats, has_f64};
use crate::DType::{self, BF16};
use crate::base::simd::{load_native, native_part};
use crate::{MAX_TOKENS, Status};

/// Gaps are summed as whole numbers of units. There are this many in a nat.
pub(super) const UNITS: f64 = (1u64 << 32) as f64;
/// [`UNITS`] for the values that [`spread`] gives, which are 2^896 times too small.
const SPREAD_UNITS: f64 = f64::from_bits(UNITS.to_bits() + (896 << 52));
/// From 2^52 to 2^53 the f64 values are the integers. This lies halfway, so that a gap of either sign stays among them.
pub(super) const SHIFT: f64 = 1.5 * (1u64 << 52) as f64;
/// The highest valid log-prob.
const HIGHEST: f32 = 1.0 / 1024.0;
/// The highest log-prob that stands in for minus infinity.
const STAND_IN: f32 = -8192.0;

/// What every active value must be above, in responses of at most so many `tokens`.
///
/// 64 bits hold a sum of 2^31 nats, which 2^17 valid gaps cannot reach. Longer responses get a floor above [`STAND_IN`],
/// up to -64 for the longest. So a response whose sums might overflow goes to the reference, as one with a bad value does.
pub(super) fn floor_for(tokens: usize) -> f32 {
    let largest_safe_value = (1 << 30) / tokens.min(MAX_TOKENS).next_power_of_two();
    STAND_IN.max(-(largest_safe_value as f32))
}

/// The sums of some tokens' shifted gaps, spread over lanes, and the extremes of their values.
pub(super) struct Sums<S: Simd> {
    simd: S,
    pub signed: S::u64s,
    pub positive: S::u64s,
    /// Every value must be above this.
    floor: f32,
    /// Read as signed integers, floats' bits order the positive values, with NaN above them all.
    highest: S::i32s,
    /// Read as unsigned integers, they order the negative values in the same way.
    lowest: S::u32s,
    highest_bf16: S::i16s,
    lowest_bf16: S::u16s,
    doubles_in_bounds: bool,
}

impl<S: Simd> Sums<S> {
    /// Empty sums. `floor` comes from [`floor_for`].
    #[inline(always)]
    pub fn new(simd: S, floor: f32) -> Self {
        Self {
            simd,
            signed: S::u64s::splat(simd, 0),
            positive: S::u64s::splat(simd, 0),
            floor,
            highest: S::i32s::splat(simd, 0),
            lowest: S::u32s::splat(simd, 0),
            highest_bf16: S::i16s::splat(simd, 0),
            lowest_bf16: S::u16s::splat(simd, 0),
            doubles_in_bounds: true,
        }
    }

    /// Adds the first `width` tokens of a step, 32 or 64. Given `active`, the other tokens add a gap of 0.
    #[inline(always)]
    pub fn add(&mut self, dtypes: [DType; 2], values: [&Window; 2], width: usize, active: Option<u64>) {
        if dtypes[0] == BF16 && dtypes[1] == BF16 {
            self.add_bf16(values, width, active);
        } else {
            self.add_in_order(dtypes, values, width, active, |_, _| {});
        }
    }

    /// The same, with token `t` going to lane `t % lanes`. After each vector, `visit` gets the number of tokens added.
    #[inline(always)]
    pub fn add_in_order(
        &mut self,
        dtypes: [DType; 2],
        values: [&Window; 2],
        width: usize,
        active: Option<u64>,
        mut visit: impl FnMut(usize, &Self),
    ) {
        let (simd, lanes) = (self.simd, S::f64s::LEN);
        for load in 0..width / LOAD_TOKENS {
            let token = load * LOAD_TOKENS;
            if has_f64(dtypes) {
                let student = doubles(simd, dtypes[0], values[0], token, active);
                let teacher = doubles(simd, dtypes[1], values[1], token, active);
                for first in (0..LOAD_TOKENS).step_by(lanes) {
                    let student: S::f64s = native_part(student[first / 8], first % 8);
                    let teacher: S::f64s = native_part(teacher[first / 8], first % 8);
                    self.doubles_in_bounds &= (self.in_bounds(student) & self.in_bounds(teacher)).all_true();
                    self.add_gaps(student - teacher, UNITS);
                    visit(token + first + lanes, self);
                }
            } else {
                let student = floats(simd, dtypes[0], values[0], token, active);
                let teacher = floats(simd, dtypes[1], values[1], token, active);
                for part in 0..LOAD_TOKENS / S::f32s::LEN {
                    let first = part * S::f32s::LEN;
                    let student: S::f32s = native_part(student, first);
                    let teacher: S::f32s = native_part(teacher, first);
                    self.highest = self.highest.max(student.bitcast::<S::i32s>().max(teacher.bitcast::<S::i32s>()));
                    self.lowest = self.lowest.max(student.to_bits().max(teacher.to_bits()));
                    let (student, teacher) = (student.widen(), teacher.widen());
                    self.add_gaps(student.0 - teacher.0, UNITS);
                    visit(token + first + lanes, self);
                    self.add_gaps(student.1 - teacher.1, UNITS);
                    visit(token + first + 2 * lanes, self);
                }
            }
        }
    }

    /// With bf16 on both sides, the values are masked and checked as they lie, twice as many to a vector.
    #[inline(always)]
    fn add_bf16(&mut self, values: [&Window; 2], width: usize, active: Option<u64>) {
        for load in 0..width / S::i16s::LEN {
            let token = load * S::i16s::LEN;
            let mut student: S::i16s = load_native(self.simd, &values[0][2 * token..]);
            let mut teacher: S::i16s = load_native(self.simd, &values[1][2 * token..]);
            if let Some(active) = active {
                let kept = S::mask16s::from_bitmask(self.simd, active >> token).to_vector();
                (student, teacher) = (student & kept, teacher & kept);
            }
            self.highest_bf16 = self.highest_bf16.max(student.max(teacher));
            self.lowest_bf16 = self.lowest_bf16.max(student.cast_unsigned().max(teacher.cast_unsigned()));
            let (student, teacher) = (spread::<S>(student), spread::<S>(teacher));
            for part in 0..4 {
                self.add_gaps(student[part] - teacher[part], SPREAD_UNITS);
            }
        }
    }

    #[inline(always)]
    fn add_gaps(&mut self, gaps: S::f64s, units: f64) {
        // Scaling by a power of two is exact, so the bits are the same whether or not this is fused.
        let shifted = gaps.mul_add(units, SHIFT);
        self.signed += shifted.to_bits();
        self.positive += shifted.max(SHIFT).to_bits();
    }

    #[inline(always)]
    fn in_bounds(&self, values: S::f64s) -> S::mask64s {
        values.simd_le(f64::from(HIGHEST)) & values.simd_gt(f64::from(self.floor))
    }

    /// Adds both sums to `totals`, and starts them again from 0. The extremes are kept.
    #[inline(always)]
    pub fn move_to(&mut self, totals: &mut Totals) {
        totals.signed = totals.signed.wrapping_add(self.signed.reduce_sum());
        totals.positive = totals.positive.wrapping_add(self.positive.reduce_sum());
        self.signed = S::u64s::splat(self.simd, 0);
        self.positive = S::u64s::splat(self.simd, 0);
    }

    /// Whether every value so far can be a log-prob, and is too small to have made a response's sums overflow.
    #[inline(always)]
    pub fn within_bounds(&self) -> bool {
        // Both bounds are powers of two, so their upper 16 bits are the same numbers in bf16.
        let (highest, floor) = (HIGHEST.to_bits(), self.floor.to_bits());
        let bad_f32 = self.highest.simd_gt(highest as i32) | self.lowest.simd_ge(floor);
        let bad_bf16 =
            self.highest_bf16.simd_gt((highest >> 16) as i16) | self.lowest_bf16.simd_ge((floor >> 16) as u16);
        self.doubles_in_bounds && !bad_f32.any_true() && !bad_bf16.any_true()
    }
}

/// The sums of some tokens' shifted gaps, and their counts. All four wrap.
#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    pub signed: u64,
    pub positive: u64,
    /// Every token that was added brought a [`SHIFT`], even one that is not active.
    pub added_tokens: usize,
    pub active_tokens: usize,
}

impl Totals {
    /// Counts the tokens that were added of a step, and those that its bits say are `active`.
    #[inline(always)]
    pub fn count(&mut self, added_tokens: usize, active: u64) {
        self.added_tokens += added_tokens;
        self.active_tokens += active.count_ones() as usize;
    }

    #[inline(always)]
    pub fn minus(self, earlier: Self) -> Self {
        Self {
            signed: self.signed.wrapping_sub(earlier.signed),
            positive: self.positive.wrapping_sub(earlier.positive),
            added_tokens: self.added_tokens.wrapping_sub(earlier.added_tokens),
            active_tokens: self.active_tokens.wrapping_sub(earlier.active_tokens),
        }
    }

    /// The disagreement, agreement, token count and status of a response with these totals.
    #[inline(always)]
    pub fn scores(self) -> (f64, f64, u32, Status) {
        let tokens = self.active_tokens as u32;
        if tokens == 0 {
            return (f64::NAN, f64::NAN, 0, Status::Empty);
        }
        let shifts = SHIFT.to_bits().wrapping_mul(self.added_tokens as u64);
        let signed = self.signed.wrapping_sub(shifts) as i64;
        let positive = self.positive.wrapping_sub(shifts) as i64;
        let minus_absolute = signed.wrapping_sub(positive.wrapping_mul(2));
        let divisor = f64::from(tokens) * UNITS;
        (signed as f64 / divisor, minus_absolute as f64 / divisor, tokens, Status::Ok)
    }
}

/// bf16 values as f64 values 2^896 times smaller, in no particular order. An f64's exponent is 3 bits wider, so a value
/// moves 3 bits down from the top of its lane and keeps its own bias. That costs less than a conversion.
#[inline(always)]
fn spread<S: Simd>(values: S::i16s) -> [S::f64s; 4] {
    const SIGN_AND_VALUE: u64 = 1 << 63 | 0x7fff << 45;
    let pairs = values.bitcast::<S::i32s>();
    let odd = (pairs >> 3).bitcast::<S::u64s>();
    let even = ((pairs << 16) >> 3).bitcast::<S::u64s>();
    [
        (odd & SIGN_AND_VALUE).bitcast(),
        ((odd << 32) & SIGN_AND_VALUE).bitcast(),
        (even & SIGN_AND_VALUE).bitcast(),
        ((even << 32) & SIGN_AND_VALUE).bitcast(),
    ]
}
