//! The third stage: from a tile's running sums, the scores of the responses that end in it.

use fearless_simd::{f64x4, mask64x4, prelude::*, u32x4, u64x4};

use super::lanes::Inputs;
use super::plan::Tile;
use super::sums::{RunningSums, SHIFT, UNITS};
use crate::Status;
use crate::base::simd::prefetch;
use crate::ops::score::output::Slots;

/// Responses that are finished together.
pub(super) const GROUP: usize = 4;
/// Responses between the prefetch of their offsets or scores and its use.
pub(super) const LEAD: usize = 192;

/// The sums over part of a response. A gap is under 2^45 units, so a tile's sums fit 64 bits, but a response's may not.
#[derive(Clone, Copy, Default)]
pub(super) struct Part {
    signed: i128,
    positive: i128,
    tokens: u32,
}

impl Part {
    /// Adds the tile's tokens between two positions, of which `tokens` are active.
    #[inline(always)]
    fn add<S: Simd>(&mut self, simd: S, sums: &RunningSums, start: u32, end: u32, tokens: u32) {
        let (before, after) = (sums.before(simd, start), sums.before(simd, end));
        let shifts = SHIFT.to_bits().wrapping_mul(u64::from(end - start));
        self.signed += i128::from((after[0] - before[0]).reduce_sum().wrapping_sub(shifts) as i64);
        self.positive += i128::from((after[1] - before[1]).reduce_sum().wrapping_sub(shifts) as i64);
        self.tokens += tokens;
    }

    fn score(self) -> (f64, f64, u32, Status) {
        if self.tokens == 0 {
            return (f64::NAN, f64::NAN, 0, Status::Empty);
        }
        let units = f64::from(self.tokens) * UNITS;
        (to_f64(self.signed) / units, to_f64(self.signed - 2 * self.positive) / units, self.tokens, Status::Ok)
    }
}

/// The same as a cast, which is slow for 128 bits.
fn to_f64(sum: i128) -> f64 {
    // Out of line, or the compiler would do both conversions every time.
    #[cold]
    #[inline(never)]
    fn wide(sum: i128) -> f64 {
        sum as f64
    }
    i64::try_from(sum).map_or_else(|_| wide(sum), |sum| sum as f64)
}

/// Scores the responses that end in `tile`, into `slots` from `first` on. Slots after theirs may be overwritten.
///
/// `open` is what earlier tiles held of the first of them, and becomes what this one holds of the response after the last.
#[inline(always)]
pub(super) fn responses<S: Simd>(
    simd: S,
    inputs: &Inputs,
    [tile, next]: [&Tile; 2],
    sums: &RunningSums,
    open: &mut Part,
    slots: &mut Slots,
    first: usize,
) {
    let (ends, teacher_size) = (tile.ends(), inputs.dtypes()[1].size());
    let (mut signed_before, mut positive_before) = (u64x4::splat(simd, 0), u64x4::splat(simd, 0));
    for at in (0..ends.len()).step_by(GROUP) {
        if let Some(later) = next.steps().get(at / GROUP) {
            inputs.sides[1].prefetch_rest(later.offsets[1], teacher_size);
        }
        let positions: [u32; GROUP] = tile.end_positions[at..][..GROUP].try_into().expect("a whole group");
        let lanes = [
            sums.before(simd, positions[0]),
            sums.before(simd, positions[1]),
            sums.before(simd, positions[2]),
            sums.before(simd, positions[3]),
        ];
        let shifts = u64x4::simd_from(simd, positions.map(u64::from)) * SHIFT.to_bits();
        let signed_until = reduce_each([lanes[0][0], lanes[1][0], lanes[2][0], lanes[3][0]]) - shifts;
        let positive_until = reduce_each([lanes[0][1], lanes[1][1], lanes[2][1], lanes[3][1]]) - shifts;
        let signed = signed_until - signed_before.slide::<3>(signed_until);
        let positive = positive_until - positive_before.slide::<3>(positive_until);
        (signed_before, positive_before) = (signed_until, positive_until);

        let counts = &tile.end_tokens[at..][..1 + GROUP];
        let tokens = (u32x4::from_slice(simd, &counts[1..]) - u32x4::from_slice(simd, &counts[..GROUP])).to_array();
        let units = f64x4::simd_from(simd, tokens.map(|count| f64::from(count as i32))) * UNITS;
        let (empty, nan) = (units.simd_eq(0.0), f64x4::splat(simd, f64::NAN));
        let disagreement = empty.select(nan, signed.cast_signed().to_float::<f64x4<S>>() / units).to_array();
        let agreement =
            empty.select(nan, (signed - positive - positive).cast_signed().to_float::<f64x4<S>>() / units).to_array();
        let status = STATUSES[empty.to_bitmask() as usize % STATUSES.len()];

        let index = first + at;
        prefetch_slot(slots.disagreement, index + LEAD);
        prefetch_slot(slots.agreement, index + LEAD);
        prefetch_slot(slots.tokens, index + LEAD);
        if index + GROUP <= slots.status.len() {
            slots.disagreement[index..index + GROUP].copy_from_slice(&disagreement);
            slots.agreement[index..index + GROUP].copy_from_slice(&agreement);
            slots.tokens[index..index + GROUP].copy_from_slice(&tokens);
            slots.status[index..index + GROUP].copy_from_slice(&status);
        } else {
            for lane in 0..ends.len() - at {
                slots.set(index + lane, (disagreement[lane], agreement[lane], tokens[lane], status[lane]));
            }
        }
    }
    // That left out what earlier tiles held of the first response.
    if open.tokens != 0 && !ends.is_empty() {
        open.add(simd, sums, 0, ends[0], tile.end_tokens[1]);
        slots.set(first, open.score());
    }
    if !ends.is_empty() {
        *open = Part::default();
    }
    open.add(simd, sums, ends.last().map_or(0, |&end| end), tile.len(), tile.tokens - tile.end_tokens[ends.len()]);
}

#[inline(always)]
fn prefetch_slot<T: bytemuck::Pod>(slots: &[T], index: usize) {
    prefetch(bytemuck::cast_slice(slots), index * size_of::<T>(), 1);
}

/// A group's statuses, by the bits of its responses that are empty.
const STATUSES: [[Status; GROUP]; 1 << GROUP] = {
    let (mut table, mut entry) = ([[Status::Ok; GROUP]; 1 << GROUP], 0);
    while entry < GROUP << GROUP {
        let (bits, lane) = (entry / GROUP, entry % GROUP);
        if bits >> lane & 1 == 1 {
            table[bits][lane] = Status::Empty;
        }
        entry += 1;
    }
    table
};

/// The sum of each vector's lanes.
#[inline(always)]
fn reduce_each<S: Simd>([a, b, c, d]: [u64x4<S>; 4]) -> u64x4<S> {
    let (even_lanes, low_lanes) =
        (mask64x4::simd_from(a.simd, [-1, 0, -1, 0]), mask64x4::simd_from(a.simd, [-1, -1, 0, 0]));
    // [a0 + a1, b0 + b1, a2 + a3, b2 + b3], and the same of c and d.
    let first = even_lanes.select(a, b) + a.slide_within_blocks::<1>(b);
    let second = even_lanes.select(c, d) + c.slide_within_blocks::<1>(d);
    low_lanes.select(first, second) + first.slide::<2>(second)
}
