//! Whether the two sides' surprise rises and falls together.
//!
//! Two models find the same tokens hard. The tests compare each side's change from one token to the next, and not the
//! values, because changes are blind to a teacher that is lower throughout, and to a slow drift. Trained pairs
//! correlate by 0.6 to 1, unrelated sides by 0, and sides that are one token off by about -0.4.

use super::token::Token;
use crate::Side;

/// The sides are called apart if their changes correlate by less than this. That is worth a closer look, but is no
/// fault by itself, since a weak student is rightly apart from its teacher.
pub(super) const APART: f32 = 0.35;

/// Sums over pairs of a student's change and a teacher's change.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Changes {
    pub count: u32,
    products: i32,
    student_squares: i32,
    teacher_squares: i32,
}

impl Changes {
    /// The most pairs whose sums cannot overflow.
    pub const CAPACITY: usize = 1 << 15;

    /// The changes between neighbouring tokens.
    #[inline(always)]
    pub fn along(tokens: &[Token]) -> Self {
        let mut changes = Self::default();
        for (before, token) in tokens.iter().zip(&tokens[1..]) {
            changes.push(token.change(*before, Side::Student), token.change(*before, Side::Teacher));
        }
        changes
    }

    #[inline(always)]
    pub fn push(&mut self, student: i16, teacher: i16) {
        let (student, teacher) = (i32::from(student), i32::from(teacher));
        self.count += 1;
        self.products += student * teacher;
        self.student_squares += student * student;
        self.teacher_squares += teacher * teacher;
    }

    pub fn add(&mut self, other: &Self) {
        self.count += other.count;
        self.products += other.products;
        self.student_squares += other.student_squares;
        self.teacher_squares += other.teacher_squares;
    }

    /// From -1 to 1, and 0 if a side does not move.
    #[inline(always)]
    pub fn correlation(&self) -> f32 {
        self.products as f32 / (self.student_squares as f32 * self.teacher_squares as f32 + 1.0).sqrt()
    }

    /// As the correlation, but lower if one side's changes are larger than the other's.
    pub fn likeness(&self) -> f32 {
        2.0 * self.products as f32 / (self.student_squares as f32 + self.teacher_squares as f32 + 1.0)
    }

    /// Whether each side tells hard tokens from easy ones, which an untrained model does not.
    #[inline(always)]
    pub fn both_move(&self) -> bool {
        /// The root mean square of a side's changes must reach this, which is nearly a doubling.
        const LEAST_CHANGE: i32 = 14;
        self.student_squares.min(self.teacher_squares) >= self.count as i32 * LEAST_CHANGE * LEAST_CHANGE
    }

    /// Whether neither side's changes are more than twice the size of the other's.
    #[inline(always)]
    pub fn are_of_like_size(&self) -> bool {
        const LARGEST_RATIO_OF_SQUARES: i32 = 4;
        let (student, teacher) = (self.student_squares, self.teacher_squares);
        student.min(teacher) >= student.max(teacher) / LARGEST_RATIO_OF_SQUARES
    }
}
