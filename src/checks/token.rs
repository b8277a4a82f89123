//! A token's two log-probs, compressed to a byte each, and the terms that the guard's tests share: surprise, hard,
//! sure, marker, shape and context. A token is easy for a model if it is not hard.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::Side;

pub(super) const SIDES: [Side; 2] = [Side::Student, Side::Teacher];

/// How unlikely a model finds a token, on a logarithmic scale where no one token outweighs the rest.
/// A log-prob of exactly 0 gives 0, -0.001 gives 1, -0.1 gives 21, -1 gives 66 and -10 gives 117.
pub(super) type Surprise = u8;

/// A model finds a token hard at this surprise or more.
pub(super) const HARD: Surprise = surprise(-1.0);
/// A model is all but sure of a token at this surprise or less. Above it, the model doubts the token.
pub(super) const SURE: Surprise = surprise(-0.15);
/// Values that are just below 0. A log-softmax in 16 bits and top-p both turn them into exactly 0.
pub(super) const JUST_BELOW_ZERO: RangeInclusive<Surprise> = 1..=surprise(-0.003);
/// A log-prob of -15 is far below that of a uniform guess in any vocabulary. A run of tokens at this surprise or more
/// was therefore not sampled by a model.
pub(super) const TOO_UNLIKELY_TO_SAMPLE: Surprise = surprise(-15.0);
/// At this surprise or more, a value that repeats is a marker such as -100 and no model's opinion.
pub(super) const MARKER: Surprise = surprise(-50.0);

/// This is added to minus the log-prob before its logarithm is taken, since much smaller differences mean little.
const FLOOR: f32 = 0.0625;
/// Without these low bits, a float is its exponent and four more bits: a logarithm with 16 steps to a doubling.
const DROPPED_BITS: u32 = 19;

#[inline(always)]
pub(super) const fn surprise(logp: f32) -> Surprise {
    let level = ((FLOOR - logp).to_bits() >> DROPPED_BITS) as i32 - (FLOOR.to_bits() >> DROPPED_BITS) as i32;
    let level = if level < 0 { 0 } else { level } + (logp != 0.0) as i32;
    if level > Surprise::MAX as i32 { Surprise::MAX } else { level as Surprise }
}

/// The log-prob that has this surprise, to within 6%.
pub(super) fn logp(surprise: Surprise) -> f32 {
    FLOOR - f32::from_bits(FLOOR.to_bits() + (u32::from(surprise.saturating_sub(1)) << DROPPED_BITS))
}

pub(super) fn other(side: Side) -> Side {
    if side == Side::Student { Side::Teacher } else { Side::Student }
}

/// `part / whole`, and 0 if there is nothing.
pub(super) fn share(part: usize, whole: usize) -> f32 {
    part as f32 / whole.max(1) as f32
}

/// Each side's [`Surprise`] at one token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Token(u16);

impl Token {
    #[inline(always)]
    pub fn new(student: f32, teacher: f32) -> Self {
        Self(u16::from(surprise(student)) | (u16::from(surprise(teacher)) << Surprise::BITS))
    }

    #[inline(always)]
    pub fn of(self, side: Side) -> Surprise {
        (if side == Side::Student { self.0 } else { self.0 >> Surprise::BITS }) as Surprise
    }

    /// By how much a side's surprise rose from the token before.
    #[inline(always)]
    pub fn change(self, before: Self, side: Side) -> i16 {
        i16::from(self.of(side)) - i16::from(before.of(side))
    }

    /// Whether both models are all but sure of it.
    #[inline(always)]
    pub fn is_sure(self) -> bool {
        SIDES.iter().all(|&side| self.of(side) <= SURE)
    }

    /// Whether `side` is exactly 0 although the other finds the token hard.
    #[inline(always)]
    pub fn is_contradicted_zero(self, side: Side) -> bool {
        (self.of(side) == 0) & (self.of(other(side)) >= HARD)
    }
}

/// The number of tokens in a [`shape`]. Shorter responses are left out of the tests of alignment, because over so few
/// tokens an ordinary difference between two models can look like a shift.
pub(super) const WINDOW: usize = 8;

/// A response of up to this many tokens can be a single choice, such as a word and the end token.
pub(super) const BRIEF_TOKENS: u32 = 3;

/// A fingerprint of the eight tokens around `at`, with a bit for each. The bit is 1 if `side` finds that token clearly
/// more surprising than their mean. For example, one hard token among seven sure ones gives `0b0000_1000`.
///
/// An agent that loops repeats a few tokens many times, and that must not pass for much evidence. Its values drift
/// from one repeat to the next but keep their shape, so the tests count each shape once.
pub(super) fn shape(tokens: &[Token], at: usize, side: Side) -> u8 {
    /// A token stands out if its surprise is this far above the window's mean, which is half a doubling.
    const MARGIN: u16 = 8;
    let start = at.saturating_sub(WINDOW / 2).min(tokens.len() - WINDOW);
    let window: [u16; WINDOW] = std::array::from_fn(|index| tokens[start + index].of(side).into());
    let bar = window.iter().sum::<u16>() / WINDOW as u16 + MARGIN;
    window.iter().fold(0, |bits, &surprise| (bits << 1) | u8::from(surprise > bar))
}

/// A key for counting hard tokens without their repeats: the token's [`shape`], and the distance back to the previous
/// hard token. The shape alone would not do. A strong model's hard tokens are isolated, so they all have the same
/// shape, and only that distance tells them apart.
pub(super) fn context(tokens: &[Token], at: usize, side: Side) -> (u8, usize) {
    /// All longer distances count as this one.
    const FURTHEST_BACK: usize = 32;
    let earlier = tokens[..at].iter().rev().take(FURTHEST_BACK);
    (shape(tokens, at, side), earlier.take_while(|token| token.of(side) < HARD).count())
}
