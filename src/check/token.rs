//! A token's two log-probs in two bytes, and the measures that the tests of the sides share.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::Side;

pub(super) const SIDES: [Side; 2] = [Side::Student, Side::Teacher];

/// A model finds a token hard at this surprise or more.
pub(super) const HARD: u8 = surprise(-1.0);
/// A model is all but sure of a token at this surprise or less.
pub(super) const SURE: u8 = surprise(-0.15);
/// Values that are just below 0. Top-p leaves hardly any: it turns them into exactly 0.
pub(super) const JUST_BELOW_ZERO: RangeInclusive<u8> = 1..=surprise(-0.005);
/// At this surprise or more, a value that repeats is a marker such as -100 and no model's opinion.
pub(super) const MARKER: u8 = surprise(-50.0);

/// Differences between log-probs that are much nearer to 0 than this mean little.
const FLOOR: f32 = 0.0625;
/// A float's bits above this are its exponent and four more: a logarithm with 16 steps to a doubling.
const SHIFT: u32 = 19;

/// A log-prob on a logarithmic scale, where no one token outweighs the rest. Only exactly 0 gives 0.
#[inline(always)]
pub(super) const fn surprise(logp: f32) -> u8 {
    let steps = ((FLOOR - logp).to_bits() >> SHIFT) as i32 - (FLOOR.to_bits() >> SHIFT) as i32;
    let steps = if steps < 0 { 0 } else { steps } + (logp != 0.0) as i32;
    if steps > 255 { 255 } else { steps as u8 }
}

/// The log-prob that has this surprise, to within 6%.
pub(super) fn logp(surprise: u8) -> f32 {
    FLOOR - f32::from_bits(FLOOR.to_bits() + (u32::from(surprise.saturating_sub(1)) << SHIFT))
}

pub(super) fn other(side: Side) -> Side {
    if side == Side::Student { Side::Teacher } else { Side::Student }
}

/// Each side's [`surprise`] at one token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Token(u16);

impl Token {
    /// Exactly 0 on both sides.
    pub const ZERO: Self = Self(0);

    #[inline(always)]
    pub fn new(student: f32, teacher: f32) -> Self {
        Self(u16::from(surprise(student)) | (u16::from(surprise(teacher)) << 8))
    }

    #[inline(always)]
    pub fn of(self, side: Side) -> u8 {
        (if side == Side::Student { self.0 } else { self.0 >> 8 }) as u8
    }

    /// How a side's surprise changed from the token before.
    #[inline(always)]
    pub fn step(self, before: Self, side: Side) -> i16 {
        i16::from(self.of(side)) - i16::from(before.of(side))
    }

    /// Whether both models are all but sure of it.
    #[inline(always)]
    pub fn is_sure(self) -> bool {
        SIDES.iter().all(|&side| self.of(side) <= SURE)
    }

    /// Whether both sides put it so far below chance that neither model can have written it.
    #[inline(always)]
    pub fn is_unwritten(self) -> bool {
        SIDES.iter().all(|&side| self.of(side) >= surprise(-15.0))
    }

    /// Whether `side` is exactly 0 although the other finds the token hard.
    #[inline(always)]
    pub fn is_unlikely_zero(self, side: Side) -> bool {
        (self.of(side) == 0) & (self.of(other(side)) >= HARD)
    }
}

/// The tokens in a [`shape`]. A response with fewer says nothing of alignment: two models' habits look like a shift.
pub(super) const WINDOW: usize = 8;

/// A response of up to this many tokens can be a single choice, such as a word and the end token.
pub(super) const BRIEF: u32 = 3;

/// Which of the tokens around `at` stand out for a side, a bit for each. A loop keeps its shape as its values drift.
pub(super) fn shape(tokens: &[Token], at: usize, side: Side) -> u8 {
    const MARGIN: u16 = 8;
    let start = at.saturating_sub(WINDOW / 2).min(tokens.len() - WINDOW);
    let window: [u16; WINDOW] = std::array::from_fn(|index| tokens[start + index].of(side).into());
    let bar = window.iter().sum::<u16>() / WINDOW as u16 + MARGIN;
    window.iter().fold(0, |bits, &surprise| (bits << 1) | u8::from(surprise > bar))
}

/// Sums over pairs of a student's step and a teacher's step.
///
/// Two models find the same tokens hard, so their surprise rises and falls together. Steps, unlike the values, are
/// blind to a teacher that is lower throughout, and to a slow drift.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Steps {
    pub count: u32,
    product: i32,
    student_squares: i32,
    teacher_squares: i32,
}

impl Steps {
    /// The most steps whose sums cannot overflow.
    pub const MOST: usize = 1 << 15;

    /// The steps between neighbouring tokens.
    #[inline(always)]
    pub fn along(tokens: &[Token]) -> Self {
        let mut steps = Self::default();
        for (before, token) in tokens.iter().zip(&tokens[1..]) {
            steps.push(token.step(*before, Side::Student), token.step(*before, Side::Teacher));
        }
        steps
    }

    #[inline(always)]
    pub fn push(&mut self, student: i16, teacher: i16) {
        let (student, teacher) = (i32::from(student), i32::from(teacher));
        self.count += 1;
        self.product += student * teacher;
        self.student_squares += student * student;
        self.teacher_squares += teacher * teacher;
    }

    pub fn add(&mut self, other: &Self) {
        self.count += other.count;
        self.product += other.product;
        self.student_squares += other.student_squares;
        self.teacher_squares += other.teacher_squares;
    }

    /// From -1 to 1, and 0 if a side does not move.
    #[inline(always)]
    pub fn correlation(&self) -> f32 {
        self.product as f32 / (self.student_squares as f32 * self.teacher_squares as f32 + 1.0).sqrt()
    }

    /// As the correlation, but lower if one side's steps are larger than the other's.
    pub fn likeness(&self) -> f32 {
        2.0 * self.product as f32 / (self.student_squares as f32 + self.teacher_squares as f32 + 1.0)
    }

    /// Whether each side tells hard tokens from easy ones, which an untrained model does not.
    #[inline(always)]
    pub fn both_move(&self) -> bool {
        const LEAST_STEP: i32 = 14;
        self.student_squares.min(self.teacher_squares) >= self.count as i32 * LEAST_STEP * LEAST_STEP
    }

    /// Whether both sides move, and by like amounts.
    #[inline(always)]
    pub fn are_comparable(&self) -> bool {
        let (student, teacher) = (self.student_squares, self.teacher_squares);
        self.both_move() && student.min(teacher) >= student.max(teacher) / 4
    }
}
