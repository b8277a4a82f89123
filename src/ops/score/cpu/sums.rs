//! The second stage: a tile's running sums.
//!
//! The reference scales each gap by 2^32, rounds it to an integer and adds it. Here 1.5 * 2^52 is added to
//! the scaled gap instead, which leaves it, rounded with ties to even, in the low bits of the f64. Those
//! bit patterns are summed as wrapping integers, and the constant's share is taken off at the end.
//! The sum of absolute gaps is twice that of the positive ones, less the signed sum.

use fearless_simd::{Level, f64x8, i16x32, i32x16, mask64x8, prelude::*, u16x32, u32x16, u64x4, u64x8};
use half::bf16;

use super::lanes::{HIGHEST, Inputs, STAND_IN, STEP, doubles, floats, halves, in_range};
use super::plan::{DENSE_STEPS, Tile};
use crate::DType::{self, BF16, F16, F32, F64};
use crate::base::simd::dispatch;

/// Gaps are summed as whole numbers of this many parts.
pub(super) const UNITS: f64 = (1u64 << 32) as f64;
/// [`UNITS`] for the values that [`spread`] gives: times 2^896.
const SPREAD_UNITS: f64 = f64::from_bits(UNITS.to_bits() + (896 << 52));
/// What is added at each position, masked ones included.
pub(super) const SHIFT: f64 = 1.5 * (1u64 << 52) as f64;
const LANES: usize = 8;
const ENTRIES: usize = LANES + DENSE_STEPS * STEP;

/// The sums' lanes, stored one vector after another as they grow. The first vector is 0.
///
/// For a dense tile that is done after every `LANES` tokens. The `LANES` entries from `p` on then hold the
/// latest state of each lane before position `p`, whatever `p` is. For other tiles it is done after every step.
#[repr(align(64))]
pub(super) struct RunningSums {
    signed: [u64; ENTRIES],
    positive: [u64; ENTRIES],
    /// Positions from one entry to the next, as a power of two.
    spacing: u32,
}

impl RunningSums {
    pub const ZERO: Self = Self { signed: [0; _], positive: [0; _], spacing: 0 };

    /// Sums `tile` and prefetches `next`. Returns whether every active value can be a log-prob.
    pub fn add(&mut self, level: Level, inputs: &Inputs, tile: &Tile, next: &Tile) -> bool {
        macro_rules! add {
            ($dtypes:expr, $dense:expr, $masked:expr) => {
                dispatch!(level, simd => self.add_as(simd, Form { dtypes: $dtypes, dense: $dense, masked: $masked }, inputs, tile, next))
            };
            ($dtypes:expr) => {
                match (tile.dense, tile.tokens < tile.len()) {
                    (false, false) => add!($dtypes, false, false),
                    (false, true) => add!($dtypes, false, true),
                    (true, false) => add!($dtypes, true, false),
                    (true, true) => add!($dtypes, true, true),
                }
            };
        }
        // The usual pairs get loops of their own, with no branch on the form.
        match inputs.dtypes() {
            [F32, F32] => add!([F32, F32]),
            [BF16, BF16] => add!([BF16, BF16]),
            [F32, BF16] => add!([F32, BF16], tile.dense, true),
            [F16, F16] => add!([F16, F16], tile.dense, true),
            dtypes => add!(dtypes, tile.dense, true),
        }
    }

    #[inline(always)]
    fn add_as<S: Simd>(&mut self, simd: S, form: Form, inputs: &Inputs, tile: &Tile, next: &Tile) -> bool {
        let Form { dtypes, dense, masked } = form;
        // Only a dense tile needs its tokens in order.
        let shuffled = dtypes[0] == BF16 && dtypes[1] == BF16 && !dense;
        let (mut totals, mut bounds) = (Totals::new(simd), Bounds::new(simd));
        for (index, (step, later)) in tile.steps().iter().zip(&next.all_steps).enumerate() {
            let (bytes, active) = (inputs.read(dtypes, step), masked.then_some(step.active));
            inputs.prefetch_rest(dtypes, later);
            if shuffled {
                for half in 0..2 {
                    let (student, teacher) =
                        (halves(simd, bytes[0], half, active), halves(simd, bytes[1], half, active));
                    bounds.note_bf16(student, teacher);
                    let (student, teacher) = (spread(student), spread(teacher));
                    for part in 0..4 {
                        totals.add(student[part] - teacher[part], SPREAD_UNITS);
                    }
                }
            } else {
                for quarter in 0..4 {
                    let [student, teacher]: [[f64x8<S>; 2]; 2] = if dtypes[0] == F64 || dtypes[1] == F64 {
                        let student = doubles(simd, dtypes[0], bytes[0], quarter, step.active);
                        let teacher = doubles(simd, dtypes[1], bytes[1], quarter, step.active);
                        bounds.doubles_in_range &=
                            in_range(student[0]) & in_range(student[1]) & in_range(teacher[0]) & in_range(teacher[1]);
                        [student, teacher]
                    } else {
                        let student = floats(simd, dtypes[0], bytes[0], quarter, active);
                        let teacher = floats(simd, dtypes[1], bytes[1], quarter, active);
                        bounds.note_f32(student.bitcast(), teacher.bitcast());
                        [student.widen().into(), teacher.widen().into()]
                    };
                    for part in 0..2 {
                        totals.add(student[part] - teacher[part], UNITS);
                        if dense {
                            self.store(1 + index.min(DENSE_STEPS - 1) * (STEP / LANES) + 2 * quarter + part, totals);
                        }
                    }
                }
            }
            if !dense {
                self.store(1 + index, totals);
            }
        }
        self.spacing = if dense { 0 } else { (STEP / LANES).ilog2() };
        if shuffled { bounds.hold_for_bf16() } else { bounds.hold() }
    }

    #[inline(always)]
    fn store<S: Simd>(&mut self, vector: usize, totals: Totals<S>) {
        totals.signed.store_slice(&mut self.signed[vector * LANES..][..LANES]);
        totals.positive.store_slice(&mut self.positive[vector * LANES..][..LANES]);
    }

    /// Lanes that add up to the signed sum before `position`, and lanes that add up to the positive one.
    #[inline(always)]
    pub fn before<S: Simd>(&self, simd: S, position: u32) -> [u64x4<S>; 2] {
        // Past a tile's last end, positions are left over from earlier tiles.
        let at = ((position >> self.spacing) as usize).min(ENTRIES - LANES);
        [
            u64x4::from_slice(simd, &self.signed[at..][..4]) + u64x4::from_slice(simd, &self.signed[at + 4..][..4]),
            u64x4::from_slice(simd, &self.positive[at..][..4]) + u64x4::from_slice(simd, &self.positive[at + 4..][..4]),
        ]
    }
}

/// What the loop over a tile's steps would branch on.
#[derive(Clone, Copy)]
struct Form {
    dtypes: [DType; 2],
    dense: bool,
    /// Whether any token may be inactive.
    masked: bool,
}

#[derive(Clone, Copy)]
struct Totals<S: Simd> {
    signed: u64x8<S>,
    positive: u64x8<S>,
}

impl<S: Simd> Totals<S> {
    #[inline(always)]
    fn new(simd: S) -> Self {
        Self { signed: u64x8::splat(simd, 0), positive: u64x8::splat(simd, 0) }
    }

    #[inline(always)]
    fn add(&mut self, gaps: f64x8<S>, units: f64) {
        // Scaling by a power of two is exact, so the bits are the same whether or not this is fused.
        let shifted = gaps.mul_add(units, SHIFT);
        self.signed += shifted.to_bits();
        self.positive += shifted.max(SHIFT).to_bits();
    }
}

/// The extremes of the values seen: all as f32 or f64, or all as bf16, 16 bits a lane.
struct Bounds<S: Simd> {
    // As a signed integer, a float's bits order the positive values, with NaN above them all.
    highest: i32x16<S>,
    // As an unsigned integer they order the negative ones, likewise.
    lowest: u32x16<S>,
    doubles_in_range: mask64x8<S>,
}

impl<S: Simd> Bounds<S> {
    #[inline(always)]
    fn new(simd: S) -> Self {
        Self {
            highest: i32x16::splat(simd, 0),
            lowest: u32x16::splat(simd, 0),
            doubles_in_range: mask64x8::splat(simd, true),
        }
    }

    #[inline(always)]
    fn note_f32(&mut self, student: i32x16<S>, teacher: i32x16<S>) {
        self.highest = self.highest.max(student.max(teacher));
        self.lowest = self.lowest.max(student.cast_unsigned().max(teacher.cast_unsigned()));
    }

    #[inline(always)]
    fn note_bf16(&mut self, student: i16x32<S>, teacher: i16x32<S>) {
        self.highest = student.max(teacher).max(self.highest.bitcast::<i16x32<S>>()).bitcast();
        self.lowest =
            student.cast_unsigned().max(teacher.cast_unsigned()).max(self.lowest.bitcast::<u16x32<S>>()).bitcast();
    }

    /// Whether all the values can be log-probs.
    #[inline(always)]
    fn hold(&self) -> bool {
        let outside = self.highest.simd_gt(HIGHEST.to_bits() as i32) | self.lowest.simd_ge(STAND_IN.to_bits());
        self.doubles_in_range.all_true() && !outside.any_true()
    }

    #[inline(always)]
    fn hold_for_bf16(&self) -> bool {
        let (highest, stand_in) =
            const { (bf16::from_f32_const(HIGHEST).to_bits(), bf16::from_f32_const(STAND_IN).to_bits()) };
        let (above, below) = (self.highest.bitcast::<i16x32<S>>(), self.lowest.bitcast::<u16x32<S>>());
        !(above.simd_gt(highest as i16) | below.simd_ge(stand_in)).any_true()
    }
}

/// bf16 values as f64 values 2^896 times smaller, in no particular order. Moving the exponent to f64's place
/// and keeping its bias costs less than a conversion.
#[inline(always)]
fn spread<S: Simd>(values: i16x32<S>) -> [f64x8<S>; 4] {
    const KEPT: u64 = 1 << 63 | 0x7fff << 45;
    let pairs = values.bitcast::<i32x16<S>>();
    let (odd, even) = ((pairs >> 3).bitcast::<u64x8<S>>(), ((pairs << 16) >> 3).bitcast::<u64x8<S>>());
    [(odd & KEPT).bitcast(), ((odd << 32) & KEPT).bitcast(), (even & KEPT).bitcast(), ((even << 32) & KEPT).bitcast()]
}
