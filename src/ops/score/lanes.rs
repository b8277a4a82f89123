//! The CPU path's arithmetic on one group of tokens.
//!
//! The reference rounds each gap to an integer and adds it. Here 1.5 * 2^20 is added to the gap
//! instead, which leaves it, rounded to 2^-32 with ties to even, in the low bits of the f64. Those
//! bit patterns are summed as wrapping integers, and the constant's share is taken off at the end.
//! The sum of absolute gaps is twice that of the positive ones, less the signed sum.

use fearless_simd::{f32x16, f64x8, i16x32, i32x16, mask16x32, mask32x16, mask64x8, prelude::*};
use fearless_simd::{u8x64, u16x32, u32x16, u64x8};
use half::{bf16, f16};

use crate::DType;
use crate::base::simd::{from_f16, load_floats};

/// Tokens in a block: one bit each of a `u64`.
pub(super) const BLOCK: usize = 64;
/// Tokens in one step through a block. [`Sums::add_halves`] takes twice as many.
pub(super) const GROUP: usize = 16;

const SHIFT: f64 = 1.5 * (1 << 20) as f64;
/// [`SHIFT`] at the scale of [`spread`]: times 2^-896.
const SPREAD_SHIFT: f64 = f64::from_bits(SHIFT.to_bits() - (896 << 52));
const HIGHEST: f32 = 1.0 / 1024.0;
const STAND_IN: f32 = -8192.0;

/// Which of a whole block's mask values, of `SIZE` bytes each, are 1, and which are 0.
#[inline(always)]
pub(super) fn read_mask<S: Simd, const SIZE: usize>(simd: S, (one, sign): (u64, u64), bytes: &[u8]) -> (u64, u64) {
    let (mut ones, mut zeros) = (0, 0);
    for step in 0..SIZE {
        let raw = u8x64::from_slice(simd, &bytes[step * 64..][..64]);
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
        ones |= found.0 << (step * BLOCK / SIZE);
        zeros |= found.1 << (step * BLOCK / SIZE);
    }
    (ones, zeros)
}

/// The running sums of at most 2^17 tokens, and whether any active value was out of range.
/// A gap is under 2^45 units, so an `i64` holds that many.
#[derive(Clone, Copy)]
pub(super) struct Sums<S: Simd> {
    signed: u64x8<S>,
    positive: u64x8<S>,
    /// The constant's share of each sum.
    shifts: u64,
    // As a signed integer, a float's bits order the positive values, with NaN above them all.
    highest: i32x16<S>,
    // As an unsigned integer they order the negative ones, likewise.
    lowest: u32x16<S>,
    out_of_range: bool,
}

impl<S: Simd> Sums<S> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        let (zero, highest, lowest) = (u64x8::splat(simd, 0), i32x16::splat(simd, 0), u32x16::splat(simd, 0));
        Self { signed: zero, positive: zero, shifts: 0, highest, lowest, out_of_range: false }
    }

    /// Adds a group whose sides are not f64, and returns its gaps. An f32 subtraction gives the
    /// bits of the f64 one rounded to f32, since 53 is more than twice 24 plus 2.
    #[inline(always)]
    pub fn add_narrow(&mut self, simd: S, dtypes: [DType; 2], sides: [&[u8]; 2], active: Option<u64>) -> f32x16<S> {
        let (mut student, mut teacher) =
            (load_floats(simd, dtypes[0], sides[0]), load_floats(simd, dtypes[1], sides[1]));
        if let Some(active) = active {
            let (active, zero) = (mask32x16::from_bitmask(simd, active), f32x16::splat(simd, 0.0));
            (student, teacher) = (active.select(student, zero), active.select(teacher, zero));
        }
        self.highest = self.highest.max(student.bitcast::<i32x16<S>>().max(teacher.bitcast::<i32x16<S>>()));
        self.lowest = self.lowest.max(student.bitcast::<u32x16<S>>().max(teacher.bitcast::<u32x16<S>>()));
        let (wide_student, wide_teacher) = (student.widen(), teacher.widen());
        self.add(wide_student.0 - wide_teacher.0, SHIFT);
        self.add(wide_student.1 - wide_teacher.1, SHIFT);
        student - teacher
    }

    /// Adds two groups whose sides are both f16 or both bf16. They are masked and checked as they lie, 16 bits a lane.
    #[inline(always)]
    pub fn add_halves(&mut self, simd: S, dtype: DType, sides: [&[u8]; 2], active: Option<u64>) {
        let mut student: u16x32<S> = u8x64::from_slice(simd, &sides[0][..64]).bitcast();
        let mut teacher: u16x32<S> = u8x64::from_slice(simd, &sides[1][..64]).bitcast();
        if let Some(active) = active {
            let (active, zero) = (mask16x32::from_bitmask(simd, active), u16x32::splat(simd, 0));
            (student, teacher) = (active.select(student, zero), active.select(teacher, zero));
        }
        let highest = student.bitcast::<i16x32<S>>().max(teacher.bitcast::<i16x32<S>>());
        self.highest = highest.max(self.highest.bitcast::<i16x32<S>>()).bitcast();
        self.lowest = student.max(teacher).max(self.lowest.bitcast::<u16x32<S>>()).bitcast();
        if dtype == DType::BF16 {
            let (student, teacher) = (student.bitcast::<i32x16<S>>(), teacher.bitcast::<i32x16<S>>());
            self.add_spread(student, teacher, 7);
            self.add_spread(student << 16, teacher << 16, 7);
        } else {
            let (student, teacher) = (student.split(), teacher.split());
            self.add_spread(from_f16(simd, student.0).bitcast(), from_f16(simd, teacher.0).bitcast(), 10);
            self.add_spread(from_f16(simd, student.1).bitcast(), from_f16(simd, teacher.1).bitcast(), 10);
        }
    }

    #[inline(always)]
    fn add_spread(&mut self, student: i32x16<S>, teacher: i32x16<S>, fraction: u32) {
        let (student, teacher) = (spread(student, fraction), spread(teacher, fraction));
        self.add(student[0] - teacher[0], SPREAD_SHIFT);
        self.add(student[1] - teacher[1], SPREAD_SHIFT);
    }

    /// Adds a group with an f64 side, and returns its gaps.
    #[inline(always)]
    pub fn add_wide(&mut self, simd: S, dtypes: [DType; 2], sides: [&[u8]; 2], active: u64) -> [f64x8<S>; 2] {
        let (student, teacher) = (load_doubles(simd, dtypes[0], sides[0]), load_doubles(simd, dtypes[1], sides[1]));
        let gaps = [
            self.checked(student.0, active) - self.checked(teacher.0, active),
            self.checked(student.1, active >> 8) - self.checked(teacher.1, active >> 8),
        ];
        self.add(gaps[0], SHIFT);
        self.add(gaps[1], SHIFT);
        gaps
    }

    #[inline(always)]
    fn checked(&mut self, values: f64x8<S>, active: u64) -> f64x8<S> {
        let values = mask64x8::from_bitmask(values.simd, active).select(values, f64x8::splat(values.simd, 0.0));
        self.out_of_range |= !(values.simd_le(f64::from(HIGHEST)) & values.simd_gt(f64::from(STAND_IN))).all_true();
        values
    }

    #[inline(always)]
    fn add(&mut self, gaps: f64x8<S>, shift: f64) {
        let shifted = gaps + shift;
        self.signed += shifted.bitcast::<u64x8<S>>();
        self.positive += shifted.max(shift).bitcast::<u64x8<S>>();
        self.shifts = self.shifts.wrapping_add(shift.to_bits().wrapping_mul(8));
    }

    /// The signed and absolute sums in units of 2^-32, or `None` if a value was out of range.
    /// `halves` is the type that [`add_halves`](Self::add_halves) was given, if it made the sums.
    #[inline(always)]
    pub fn total(&self, halves: Option<DType>) -> Option<(i64, i64)> {
        let outside = if let Some(dtype) = halves {
            let (highest, stand_in) = match dtype {
                DType::BF16 => {
                    const { (bf16::from_f32_const(HIGHEST).to_bits(), bf16::from_f32_const(STAND_IN).to_bits()) }
                }
                _ => const { (f16::from_f32_const(HIGHEST).to_bits(), f16::from_f32_const(STAND_IN).to_bits()) },
            };
            let (above, below) = (self.highest.bitcast::<i16x32<S>>(), self.lowest.bitcast::<u16x32<S>>());
            (above.simd_gt(highest as i16) | below.simd_ge(stand_in)).any_true()
        } else {
            (self.highest.simd_gt(HIGHEST.to_bits() as i32) | self.lowest.simd_ge(STAND_IN.to_bits())).any_true()
        };
        let signed = self.signed.reduce_sum().wrapping_sub(self.shifts) as i64;
        let positive = self.positive.reduce_sum().wrapping_sub(self.shifts) as i64;
        (!self.out_of_range && !outside).then_some((signed, positive.wrapping_mul(2).wrapping_sub(signed)))
    }
}

/// Sixteen f32 patterns as f64 values 2^896 times smaller, in no particular order. Moving the exponent to f64's place
/// and keeping its bias costs less than a conversion. `fraction` is how many bits after the exponent are the value's.
#[inline(always)]
fn spread<S: Simd>(floats: i32x16<S>, fraction: u32) -> [f64x8<S>; 2] {
    let kept = 1 << 63 | ((1u64 << (8 + fraction)) - 1) << (52 - fraction);
    let moved = (floats >> 3).bitcast::<u64x8<S>>();
    [(moved & kept).bitcast(), ((moved << 32) & kept).bitcast()]
}

#[inline(always)]
fn load_doubles<S: Simd>(simd: S, dtype: DType, bytes: &[u8]) -> (f64x8<S>, f64x8<S>) {
    if dtype != DType::F64 {
        return load_floats(simd, dtype, bytes).widen();
    }
    (u8x64::from_slice(simd, &bytes[..64]).bitcast(), u8x64::from_slice(simd, &bytes[64..128]).bitcast())
}
