//! The shift of the teacher that brings the sides closest.

use crate::Side;
use crate::checks::changes::Changes;
use crate::checks::token::{Token, WINDOW};

/// The furthest shift that is looked for, in tokens. A further one shows as unrelated sides.
const FURTHEST: usize = 64;
/// A shift moves some tokens off the end of their row. It is considered only if at least one token in this many still
/// has a partner on the other side.
const TOKENS_PER_OVERLAP: u32 = 3;

/// A row, and the index of a token in it that is not the first.
pub(super) type Position<'a> = (&'a [Token], usize);

#[derive(Clone, Copy)]
pub(super) struct Lag {
    /// How many tokens late the teacher is. It is negative for a teacher that is early.
    pub tokens: isize,
    /// The sides' [likeness](Changes::likeness) once the lag is undone.
    pub likeness: f32,
    /// By how much that beats the likeness at the next best shift. It is 0 if the sides fit best unshifted.
    pub lead_over_next: f32,
}

impl Lag {
    pub fn best<'a>(positions: impl Iterator<Item = Position<'a>>) -> Self {
        // The entry at `FURTHEST` is for the sides as they are.
        let mut by_shift = [Changes::default(); 2 * FURTHEST + 1];
        for (row, at) in positions {
            let student = row[at].change(row[at - 1], Side::Student);
            let reach = FURTHEST.min(row.len() / 2);
            for moved in at.saturating_sub(reach).max(1)..row.len().min(at + reach + 1) {
                by_shift[moved + FURTHEST - at].push(student, row[moved].change(row[moved - 1], Side::Teacher));
            }
        }
        let least_overlap = (by_shift[FURTHEST].count / TOKENS_PER_OVERLAP).max(WINDOW as u32);
        let shifts = (-(FURTHEST as isize)..).zip(by_shift).filter(|(_, changes)| changes.count >= least_overlap);
        let mut fits: Vec<(isize, f32)> = shifts.map(|(tokens, changes)| (tokens, changes.likeness())).collect();
        fits.sort_by(|a, b| b.1.total_cmp(&a.1));
        let (tokens, likeness) = fits.first().copied().unwrap_or_default();
        let (_, next_likeness) = fits.get(1).copied().unwrap_or_default();
        Self { tokens, likeness, lead_over_next: if tokens == 0 { 0.0 } else { likeness - next_likeness.max(0.0) } }
    }
}
