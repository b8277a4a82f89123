//! What one response's tokens say about how they were recorded.

use crate::base::batch::Span;
use crate::{DType, HostBatch, HostView};

/// The shift test looks at this many tokens of a response, from its first active one.
const WINDOW: usize = 256;

#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Signs {
    pub shift: Shift,
    /// Whether every active value of the student, and of the teacher, is exactly 0.
    pub zeros: [bool; 2],
}

/// Evidence that the teacher's values belong to the neighbouring tokens. It adds up over responses.
///
/// Two models find the same tokens hard, so their log-probs rise and fall together. For each three active tokens
/// in a row, this compares the student's two steps with the teacher's, as they are and moved by one. Steps, unlike
/// the values, are blind to a teacher that is lower throughout, and to a slow drift.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Shift {
    triples: f32,
    /// The distance between the sides' steps as they are.
    aligned: f32,
    /// The distance if the teacher is one token late, and if it is one early.
    moved: [f32; 2],
    /// The sums of the squares of what each triple gains by the move.
    squares: [f32; 2],
}

/// A shift that the evidence shows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shifted {
    pub late: bool,
    /// The distance after the move, as a share of that before.
    pub ratio: f32,
    /// Sure enough to refuse the data.
    pub evident: bool,
}

impl Shift {
    fn of(student: &[f32], teacher: &[f32], active: &[f32]) -> Self {
        const LANES: usize = 8;
        let mut sums = [[0f32; LANES]; 6];
        let triples = student.len().saturating_sub(2) / LANES * LANES;
        for first in (0..triples).step_by(LANES) {
            let [s, t, on] = [student, teacher, active].map(|values| &values[first..first + LANES + 2]);
            for i in 0..LANES {
                let weight = on[i] * on[i + 1] * on[i + 2];
                let (s0, s1, t0, t1) = (s[i + 1] - s[i], s[i + 2] - s[i + 1], t[i + 1] - t[i], t[i + 2] - t[i + 1]);
                let aligned = weight * 0.5 * ((s0 - t0).abs() + (s1 - t1).abs());
                let (late, early) = (weight * (s0 - t1).abs(), weight * (s1 - t0).abs());
                let terms = [weight, aligned, late, early, (aligned - late).powi(2), (aligned - early).powi(2)];
                sums.iter_mut().zip(terms).for_each(|(sum, term)| sum[i] += term);
            }
        }
        let [triples, aligned, late, early, late_squares, early_squares] = sums.map(|lanes| lanes.iter().sum());
        Self { triples, aligned, moved: [late, early], squares: [late_squares, early_squares] }
    }
}

/// [`Shift`]s added up, in f64 so that millions of them still count.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Evidence([f64; 6]);

impl Evidence {
    pub fn add(&mut self, Shift { triples, aligned, moved, squares }: Shift) {
        let terms = [triples, aligned, moved[0], moved[1], squares[0], squares[1]];
        self.0.iter_mut().zip(terms).for_each(|(sum, term)| *sum += f64::from(term));
    }

    /// A move must bring the sides much closer, and by more standard errors than chance gives in a large batch.
    pub fn verdict(&self) -> Option<Shifted> {
        let [triples, aligned, late, early, late_squares, early_squares] = self.0;
        let (moved, squares) = if late <= early { (late, late_squares) } else { (early, early_squares) };
        let (ratio, errors) = (moved / aligned, (aligned - moved) / squares.sqrt());
        let likely = aligned > 0.01 * triples && ratio <= 0.7 && errors >= 4.0;
        likely.then_some(Shifted { late: late <= early, ratio: ratio as f32, evident: ratio <= 0.6 && errors >= 6.0 })
    }
}

fn read(view: &HostView, row: usize, start: usize, out: &mut [f32]) {
    fn convert<const N: usize>(bytes: &[u8], out: &mut [f32], number: impl Fn([u8; N]) -> f32) {
        out.iter_mut().zip(bytes.as_chunks().0).for_each(|(out, bytes)| *out = number(*bytes));
    }
    let bytes = view.bytes(row, start, out.len());
    match view.dtype {
        DType::F64 => convert(bytes, out, |bytes| f64::from_ne_bytes(bytes) as f32),
        DType::F32 => convert(bytes, out, f32::from_ne_bytes),
        DType::BF16 => convert(bytes, out, |bytes| half::bf16::from_ne_bytes(bytes).to_f32()),
        DType::Bool | DType::U8 => convert(bytes, out, |[byte]| byte.into()),
        DType::I64 => convert(bytes, out, |bytes| i64::from_ne_bytes(bytes) as i32 as f32),
        dtype => {
            out.iter_mut().zip(bytes.chunks(dtype.size())).for_each(|(out, bytes)| *out = dtype.number(bytes) as f32)
        }
    }
}

impl Signs {
    /// Looks at a response whose status is `ok`.
    pub fn measure(&mut self, batch: &HostBatch, Span { row, start, len }: Span) {
        let active = (start..start + len).filter(|&at| batch.mask.is_none_or(|mask| mask.number(row, at) != 0.0));
        let first = active.clone().next().unwrap_or(start);
        let rest = (first..start + len).filter(|&at| batch.mask.is_none_or(|mask| mask.number(row, at) != 0.0));
        self.zeros = [batch.student, batch.teacher].map(|side| rest.clone().all(|at| side.number(row, at) == 0.0));

        let tokens = WINDOW.min(start + len - first);
        let [mut student, mut teacher, mut on] = [[0f32; WINDOW + 10]; 3];
        read(&batch.student, row, first, &mut student[..tokens]);
        read(&batch.teacher, row, first, &mut teacher[..tokens]);
        match &batch.mask {
            Some(mask) => read(mask, row, first, &mut on[..tokens]),
            None => on[..tokens].fill(1.0),
        }
        for at in 0..tokens {
            (student[at], teacher[at]) = if on[at] == 0.0 { (0.0, 0.0) } else { (student[at], teacher[at]) };
        }
        let padded = tokens.next_multiple_of(8) + 2;
        self.shift = Shift::of(&student[..padded], &teacher[..padded], &on[..padded]);
    }
}
