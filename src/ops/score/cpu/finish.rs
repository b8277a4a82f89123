//! The third stage: from a tile's running sums, the scores of the responses that end in it.

use fearless_simd::{f64x4, mask64x4, prelude::*, u32x4, u64x4};

use super::plan::{ENDS, Tile};
use super::sums::{RunningSums, SHIFT, UNITS};
use crate::Status;
use crate::base::simd::prefetch;
use crate::ops::score::output::Slots;

/// Responses that are finished together.
pub(super) const GROUP: usize = 4;
/// Responses between the prefetch of their slots and the writing of their scores.
const LEAD: usize = 192;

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
    tile: &Tile,
    sums: &RunningSums,
    open: &mut Part,
    slots: &mut Slots,
    first: usize,
) {
    let ends = tile.ends();
    let groups = ends.len().div_ceil(GROUP).min((slots.status.len() - first) / GROUP);
    score_groups(simd, tile, sums, slots, first, groups);

    // The groups left out what earlier tiles held of the first response, and a job's last few responses make no group.
    // Those are scored one by one. Only the first response finds anything in `open`.
    let start_of = |index: usize| index.checked_sub(1).map_or(0, |before| ends[before]);
    let continued = (open.tokens != 0 && groups > 0).then_some(0);
    for index in continued.into_iter().chain(groups * GROUP..ends.len()) {
        let mut part = std::mem::take(open);
        part.add(simd, sums, start_of(index), ends[index], tile.end_tokens[index + 1] - tile.end_tokens[index]);
        slots.set(first + index, part.score());
    }
    if !ends.is_empty() {
        *open = Part::default();
    }
    open.add(simd, sums, start_of(ends.len()), tile.len(), tile.tokens - tile.end_tokens[ends.len()]);
}

/// Scores the tile's part of its first `groups` groups of responses.
#[inline(always)]
fn score_groups<S: Simd>(simd: S, tile: &Tile, sums: &RunningSums, slots: &mut Slots, first: usize, groups: usize) {
    // With these lengths known, the loop needs no bounds checks.
    let len = (groups * GROUP).min(ENDS);
    let disagreement = &mut slots.disagreement[first..][..len];
    let agreement = &mut slots.agreement[first..][..len];
    let token_counts = &mut slots.tokens[first..][..len];
    let status = &mut slots.status[first..][..len];
    let (mut signed_before, mut positive_before) = (u64x4::splat(simd, 0), u64x4::splat(simd, 0));
    for group in 0..len / GROUP {
        let at = group * GROUP;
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

        prefetch_slot(disagreement, at + LEAD);
        prefetch_slot(agreement, at + LEAD);
        prefetch_slot(token_counts, at + LEAD);
        disagreement.as_chunks_mut().0[group] = means(signed, units);
        agreement.as_chunks_mut().0[group] = means(signed - positive - positive, units);
        token_counts.as_chunks_mut().0[group] = tokens;
        status.as_chunks_mut().0[group] = STATUSES[units.simd_eq(0.0).to_bitmask() as usize % STATUSES.len()];
    }
}

/// Each signed sum over its `units`, or NaN for an empty response.
#[inline(always)]
fn means<S: Simd>(sums: u64x4<S>, units: f64x4<S>) -> [f64; GROUP] {
    let nan = f64x4::splat(units.simd, f64::NAN);
    units.simd_eq(0.0).select(nan, sums.cast_signed().to_float::<f64x4<S>>() / units).to_array()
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
