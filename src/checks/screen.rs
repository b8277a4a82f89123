//! A quick look at each response as it is read. It accuses nothing: it only says where the real tests should look, so
//! that clean data costs next to no time.

use serde::{Deserialize, Serialize};

use super::changes::{APART, Changes};
use super::evidence::EXCERPTS;
use super::token::{HARD, MARKER, SIDES, Token, WINDOW, other};

/// The whole of a long response is searched, in blocks of this many tokens.
const BLOCK_TOKENS: usize = 64;
/// The most tokens that are kept of the stretch that the search finds.
const STRETCH_TOKENS: usize = 512;
/// Zeros are worth a look if they fall on one in this many of the tokens that the other side finds hard.
const HARD_TOKENS_PER_ZERO: u16 = 8;

/// Consecutive tokens of a long response.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Stretch {
    /// The number of active tokens before it.
    pub start: usize,
    pub tokens: Box<[Token]>,
}

/// Whether a side is exactly 0 on some of the tokens that are hard for the other.
#[inline(always)]
fn has_contradicted_zeros(tokens: &[Token]) -> bool {
    let mut found = false;
    for side in SIDES {
        let (mut zeros, mut hard) = (0u16, 0u16);
        for token in tokens {
            zeros += u16::from(token.is_contradicted_zero(side));
            hard += u16::from(token.of(other(side)) >= HARD);
        }
        found |= zeros > 0 && zeros * HARD_TOKENS_PER_ZERO >= hard;
    }
    found
}

#[inline(always)]
fn is_all_sure(tokens: &[Token]) -> bool {
    tokens.iter().all(|token| token.is_sure())
}

/// Whether a sample has contradicted zeros, or a piece in which the sides are apart.
#[inline(always)]
pub(super) fn looks_odd(sample: &[Token]) -> bool {
    if sample.len() < WINDOW {
        return false;
    }
    let pieces = (sample.len() / WINDOW).clamp(2, EXCERPTS);
    let boundary = |piece: usize| piece * (sample.len() - 1) / pieces;
    let mut is_odd = has_contradicted_zeros(sample);
    for piece in 0..pieces {
        let tokens = &sample[boundary(piece)..=boundary(piece + 1)];
        is_odd |= Changes::along(tokens).correlation() < APART && !is_all_sure(tokens);
    }
    is_odd
}

/// 1 for a block that looks bad, -1 for one that looks right, and 0 for one that is too easy to show either.
#[inline(always)]
fn badness(block: &[Token]) -> i32 {
    let changes = Changes::along(block);
    let is_apart = changes.both_move() && changes.are_of_like_size() && changes.correlation() < APART;
    let is_marked = SIDES.iter().any(|&side| block.iter().all(|token| token.of(side) >= MARKER));
    if is_apart || is_marked || has_contradicted_zeros(block) {
        1
    } else if changes.both_move() {
        -1
    } else {
        0
    }
}

/// Finds the run of consecutive blocks in which the bad ones outnumber the right ones by the most, and returns up to
/// [`STRETCH_TOKENS`] tokens from its start. Returns `None` unless they outnumber them by two or more. `offset` is the
/// number of active tokens before `tokens`.
#[inline(always)]
pub(super) fn worst_stretch(tokens: &[Token], offset: usize) -> Option<Box<Stretch>> {
    let (mut start, mut excess) = (0, 0);
    let (mut worst, mut worst_excess) = (0..0, 1);
    for first in (0..tokens.len()).step_by(BLOCK_TOKENS) {
        if excess <= 0 {
            (start, excess) = (first, 0);
        }
        let end = tokens.len().min(first + BLOCK_TOKENS);
        excess += badness(&tokens[end - BLOCK_TOKENS..end]);
        if excess > worst_excess {
            (worst, worst_excess) = (start..end.min(start + STRETCH_TOKENS), excess);
        }
    }
    (!worst.is_empty()).then(|| Box::new(Stretch { start: offset + worst.start, tokens: tokens[worst].into() }))
}
