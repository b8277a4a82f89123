//! Measures how alike the sides are in a group of responses. It counts, and judges nothing.

use std::ops::Range;

use super::FEWEST_DISTINCT;
use super::lag::{Lag, Position};
use crate::Side;
use crate::checks::changes::{APART, Changes};
use crate::checks::token::{SIDES, Token, logp, shape};

/// Each response is cut into this many slices, since a fault can start anywhere in it.
pub(super) const SLICES: usize = 8;
/// A larger gap counts as this many nats, so that a few tokens cannot make up a lead.
const LARGEST_GAP: f32 = 6.0;
/// Trained pairs correlate by at least this much.
const TRAINED: f32 = 0.6;

/// Sums over some tokens.
#[derive(Clone, Copy, Default)]
struct Sums {
    changes: Changes,
    /// By how much the student's log-prob is above the teacher's, over the tokens where it is.
    student_lead: f32,
    teacher_lead: f32,
}

impl Sums {
    fn push(&mut self, before: Token, token: Token) {
        self.changes.push(token.change(before, Side::Student), token.change(before, Side::Teacher));
        let gap = logp(token.of(Side::Student)) - logp(token.of(Side::Teacher));
        self.student_lead += gap.clamp(0.0, LARGEST_GAP);
        self.teacher_lead += (-gap).clamp(0.0, LARGEST_GAP);
    }

    fn total(slices: &[Self]) -> Self {
        let mut total = Self::default();
        for slice in slices {
            total.changes.add(&slice.changes);
            total.student_lead += slice.student_lead;
            total.teacher_lead += slice.teacher_lead;
        }
        total
    }

    fn smaller_mean_lead(&self) -> f32 {
        self.student_lead.min(self.teacher_lead) / self.changes.count as f32
    }
}

/// The pairs of a student's and a teacher's [`shape`] that have been seen, with a bit for each pair.
struct SeenShapes([u64; (1 << u16::BITS) / Self::WORD_BITS]);

impl SeenShapes {
    const WORD_BITS: usize = u64::BITS as usize;

    fn contains(&self, pair: usize) -> bool {
        (self.0[pair / Self::WORD_BITS] >> (pair % Self::WORD_BITS)) & 1 == 1
    }

    /// Adds a pair and returns true if it is new. A pair that differs in only one bit from a known one is not new,
    /// since a small drift in a repeated response can flip a bit.
    fn insert(&mut self, shapes: [u8; 2]) -> bool {
        let pair = usize::from(u16::from_le_bytes(shapes));
        let is_new = !self.contains(pair) && !(0..u16::BITS).any(|bit| self.contains(pair ^ (1 << bit)));
        self.0[pair / Self::WORD_BITS] |= u64::from(is_new) << (pair % Self::WORD_BITS);
        is_new
    }
}

/// A group's sums for each slice: over all tokens, and over the distinct ones, whose surroundings have a new shape.
pub(super) struct Survey<'a> {
    all: [Sums; SLICES],
    distinct: [Sums; SLICES],
    distinct_positions: Vec<Position<'a>>,
}

/// The measurements of some slices of a group. `correlation` and `smaller_lead` are each taken over all the tokens and
/// over the distinct ones, and the figure that looks less like a fault is kept.
pub(super) struct Measures {
    /// The slices, with those next to them in which the sides are apart too.
    pub slices: Range<usize>,
    pub distinct_tokens: u32,
    pub correlation: f32,
    /// The smaller of the two sides' mean leads, in nats. In right data it is that of the model that did not write.
    pub smaller_lead: f32,
    /// The smaller lead as a share of the larger.
    pub balance: f32,
    /// The shift that fits best. It is looked for only if the sides are apart.
    pub lag: Option<Lag>,
}

impl Measures {
    /// Whether both sides move and correlate poorly, on enough tokens to say so.
    pub fn are_apart(&self) -> bool {
        self.lag.is_some()
    }

    /// How many standard errors a difference in a correlation or a lead comes to, at least.
    pub fn z_score(&self, difference: f32) -> f32 {
        difference * (self.distinct_tokens as f32).sqrt()
    }
}

fn slice_of((row, at): Position) -> usize {
    at * SLICES / row.len()
}

impl<'a> Survey<'a> {
    pub fn new(rows: &[&'a [Token]]) -> Self {
        let mut survey = Self { all: Default::default(), distinct: Default::default(), distinct_positions: Vec::new() };
        let mut seen = SeenShapes([0; _]);
        for &row in rows {
            for at in 1..row.len() {
                let slice = slice_of((row, at));
                survey.all[slice].push(row[at - 1], row[at]);
                if seen.insert(SIDES.map(|side| shape(row, at, side))) {
                    survey.distinct[slice].push(row[at - 1], row[at]);
                    survey.distinct_positions.push((row, at));
                }
            }
        }
        survey
    }

    /// The run of slices in which the sides are most surely less alike than a trained pair.
    pub fn worst(&self) -> Range<usize> {
        let z_score = |slices: &Range<usize>| {
            let changes = Sums::total(&self.distinct[slices.clone()]).changes;
            (TRAINED - changes.correlation()) * (changes.count as f32).sqrt()
        };
        let runs = (0..SLICES).flat_map(|start| (start + 1..=SLICES).map(move |end| start..end));
        // One slice alone is too little to go by, but for the last, where a drift that starts late shows.
        let runs = runs.filter(|slices| slices.len() > 1 || slices.end == SLICES);
        runs.max_by(|a, b| z_score(a).total_cmp(&z_score(b))).expect("there are slices")
    }

    pub fn measure(&self, slices: Range<usize>) -> Measures {
        let [all, distinct] = [&self.all, &self.distinct].map(|sums| Sums::total(&sums[slices.clone()]));
        let correlation = all.changes.correlation().max(distinct.changes.correlation());
        let are_apart =
            correlation < APART && distinct.changes.count >= FEWEST_DISTINCT && distinct.changes.both_move();
        let positions =
            self.distinct_positions.iter().copied().filter(|&position| slices.contains(&slice_of(position)));
        Measures {
            distinct_tokens: distinct.changes.count,
            correlation,
            smaller_lead: all.smaller_mean_lead().min(distinct.smaller_mean_lead()),
            balance: all.student_lead.min(all.teacher_lead) / all.student_lead.max(all.teacher_lead),
            lag: are_apart.then(|| Lag::best(positions)),
            slices: self.widened(&slices),
        }
    }

    fn widened(&self, slices: &Range<usize>) -> Range<usize> {
        let is_apart = |sums: &&Sums| sums.changes.correlation() < APART;
        let before = self.all[..slices.start].iter().rev().take_while(is_apart).count();
        let after = self.all[slices.end..].iter().take_while(is_apart).count();
        slices.start - before..slices.end + after
    }
}
