//! The arithmetic: checking tokens' values, adding their gaps, and turning a response's sums into its scores.
//!
//! The reference scales each gap by 2^32, rounds it to an integer and adds it. Here [`SHIFT`] is added to the scaled gap
//! instead, which leaves it, rounded with ties to even, in the low bits of the f64. Those bit patterns are summed as
//! wrapping integers, and the shifts are taken off at the end. Absolute gaps are not summed: their sum is twice that of
//! the positive gaps, less the signed sum.
//!
//! Every vector that lives from one token to the next has the machine's own width. AVX2 has too few registers for more.

use fearless_simd::prelude::*;

use super::load::{LOAD_TOKENS, StepValues};
use crate::DType::BF16;
use crate::base::simd::{load_native, native_part};
use crate::{MAX_TOKENS, Status};

/// Gaps are summed as whole numbers of units. There are this many in a nat.
pub(super) const UNITS: f64 = (1u64 << 32) as f64;
/// [`UNITS`] for the values that [`spread`] gives, which are 2^896 times too large.
const SPREAD_UNITS: f64 = f64::from_bits(UNITS.to_bits() - (896 << 52));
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

/// Which lane of the sums a token goes to.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Order {
    /// Token `t` goes to lane `t % lanes`.
    Tokens,
    /// Whichever is cheapest. With bf16 on both sides, a value above 0 then counts as out of bounds.
    Any,
}

/// The sums of some tokens' shifted gaps, spread over lanes, and the extremes of their values.
pub(super) struct Sums<S: Simd> {
    simd: S,
    pub signed: S::u64s,
    pub positive: S::u64s,
    /// Every value must be above this.
    floor: f32,
    /// Read as signed integers, floats' bits order the positive values, with NaN above them all.
    /// Each extreme starts at the last value that is in bounds, so only a bad value moves it.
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
        let lowest = floor.to_bits() - 1;
        Self {
            simd,
            signed: S::u64s::splat(simd, 0),
            positive: S::u64s::splat(simd, 0),
            floor,
            highest: S::i32s::splat(simd, HIGHEST.to_bits() as i32),
            lowest: S::u32s::splat(simd, lowest),
            highest_bf16: S::i16s::splat(simd, 0),
            // The floor is a power of two, so the upper 16 bits are the bf16 just above it.
            lowest_bf16: S::u16s::splat(simd, (lowest >> 16) as u16),
            doubles_in_bounds: true,
        }
    }

    /// Adds the first `width` tokens of a step, 32 or 64. Given `active`, the other tokens add a gap of 0.
    /// After each vector, `visit` gets the number of tokens added.
    #[inline(always)]
    pub fn add(
        &mut self,
        order: Order,
        values: StepValues,
        width: usize,
        active: Option<u64>,
        visit: impl FnMut(usize, &Self),
    ) {
        if order == Order::Any && values.dtypes[0] == BF16 && values.dtypes[1] == BF16 {
            self.add_bf16(values, width, active, visit);
        } else {
            self.add_in_order(values, width, active, visit);
        }
    }

    #[inline(always)]
    fn add_in_order(
        &mut self,
        values: StepValues,
        width: usize,
        active: Option<u64>,
        mut visit: impl FnMut(usize, &Self),
    ) {
        let (simd, lanes) = (self.simd, S::f64s::LEN);
        for load in 0..width / LOAD_TOKENS {
            let token = load * LOAD_TOKENS;
            if values.has_f64() {
                let student = values.doubles(simd, 0, token, active);
                let teacher = values.doubles(simd, 1, token, active);
                for first in (0..LOAD_TOKENS).step_by(lanes) {
                    let student: S::f64s = native_part(student[first / 8], first % 8);
                    let teacher: S::f64s = native_part(teacher[first / 8], first % 8);
                    self.doubles_in_bounds &= (self.in_bounds(student) & self.in_bounds(teacher)).all_true();
                    self.add_gaps(student - teacher, UNITS);
                    visit(token + first + lanes, self);
                }
            } else {
                let student = values.floats(simd, 0, token, active);
                let teacher = values.floats(simd, 1, token, active);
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
    fn add_bf16(&mut self, values: StepValues, width: usize, active: Option<u64>, mut visit: impl FnMut(usize, &Self)) {
        for load in 0..width / S::i16s::LEN {
            let token = load * S::i16s::LEN;
            let mut student: S::i16s = load_native(self.simd, &values.windows[0][2 * token..]);
            let mut teacher: S::i16s = load_native(self.simd, &values.windows[1][2 * token..]);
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
            visit(token + S::i16s::LEN, self);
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

    /// Whether every value so far can be a log-prob, and is too small to have made a response's sums overflow.
    #[inline(always)]
    pub fn within_bounds(&self) -> bool {
        let start = Self::new(self.simd, self.floor);
        let floats = self.highest.simd_eq(start.highest) & self.lowest.simd_eq(start.lowest);
        let bf16 = self.highest_bf16.simd_eq(start.highest_bf16) & self.lowest_bf16.simd_eq(start.lowest_bf16);
        self.doubles_in_bounds & floats.all_true() & bf16.all_true()
    }
}

/// The sums of some tokens' shifted gaps, and their counts. The sums wrap.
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
    pub fn plus(self, other: Self) -> Self {
        Self {
            signed: self.signed.wrapping_add(other.signed),
            positive: self.positive.wrapping_add(other.positive),
            added_tokens: self.added_tokens + other.added_tokens,
            active_tokens: self.active_tokens + other.active_tokens,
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

/// bf16 values that are not above 0, as f64 values 2^896 times larger, in no particular order.
///
/// An f64's exponent is 3 bits wider than a bf16's. So a value belongs 3 bits down from the top of its lane, which is
/// where multiplying its bits by 2^13 puts it. The product's sign fills those 3 bits, and that adds 896 to the power.
/// -0 and the subnormal values come out as if they were near -2^-127, which is too small to change a rounded gap.
#[inline(always)]
fn spread<S: Simd>(values: S::i16s) -> [S::f64s; 4] {
    // Of the four values in a lane, these weights keep the third or the fourth.
    let third: S::i16s = S::u64s::splat(values.token(), 1 << (32 + 13)).bitcast();
    let fourth: S::i16s = S::u64s::splat(values.token(), 1 << (48 + 13)).bitcast();
    let moved_up: S::i16s = (values.bitcast::<S::u64s>() << 32).bitcast();
    [
        values.pairwise_dot_product(third).bitcast(),
        values.pairwise_dot_product(fourth).bitcast(),
        moved_up.pairwise_dot_product(third).bitcast(),
        moved_up.pairwise_dot_product(fourth).bitcast(),
    ]
}
