//! The definition of the scores, one token at a time. The fast paths share no arithmetic with it.

use super::output::Scores;
use crate::base::batch::Span;
use crate::{DType, Error, HostBatch, Side, Status};

/// Gaps are summed as whole numbers of this many parts.
const UNITS: f64 = (1u64 << 32) as f64;

fn classify(log_prob: f64) -> Status {
    match log_prob {
        _ if !log_prob.is_finite() => Status::NonFinite,
        _ if log_prob > 1.0 / 1024.0 => Status::Positive,
        _ if log_prob <= -8192.0 => Status::StandIn,
        _ => Status::Ok,
    }
}

enum Token {
    Masked,
    Gap(f64),
    Invalid(Side, f64, Status),
    BadMask(f64),
}

fn token(batch: &HostBatch, row: usize, column: usize) -> Token {
    match batch.mask.map_or(1.0, |mask| mask.number(row, column)) {
        0.0 => return Token::Masked,
        1.0 => {}
        other => return Token::BadMask(other),
    }
    let (student, teacher) = (batch.student.number(row, column), batch.teacher.number(row, column));
    match (classify(student), classify(teacher)) {
        (Status::Ok, Status::Ok) => Token::Gap(student - teacher),
        (Status::Ok, status) => Token::Invalid(Side::Teacher, teacher, status),
        (status, _) => Token::Invalid(Side::Student, student, status),
    }
}

/// A response's first bad mask value or, if it has none, its first invalid log-prob.
pub(crate) fn fault(batch: &HostBatch, span: Span, response: usize) -> Option<Error> {
    let mut first = None;
    for at in 0..span.len {
        match token(batch, span.row, span.start + at) {
            Token::BadMask(value) => return Some(Error::Mask { response, token: at, value }),
            Token::Invalid(side, value, status) if first.is_none() => {
                first = Some(Error::Invalid { response, token: at, side, value, status });
            }
            _ => {}
        }
    }
    first
}

pub(crate) fn score(batch: &HostBatch, scores: &mut Scores, mut gaps: Option<&mut [u8]>) {
    gaps.iter_mut().for_each(|gaps| gaps.fill(0));
    for index in 0..batch.responses() {
        let span = batch.span(index);
        let first_gap = (span.row * batch.student.columns + span.start) * batch.gap_dtype().size();
        scores.slots().set(index, response(batch, span, gaps.as_mut().map(|gaps| &mut gaps[first_gap..])));
    }
}

/// One response's disagreement, agreement, token count and status. Writes the gaps of its unmasked tokens.
pub(crate) fn response(batch: &HostBatch, span: Span, mut gaps: Option<&mut [u8]>) -> (f64, f64, u32, Status) {
    let (mut signed, mut absolute, mut tokens, mut status) = (0i128, 0i128, 0u32, Status::Ok);
    for at in 0..span.len {
        let gap = match token(batch, span.row, span.start + at) {
            Token::Masked => continue,
            Token::Gap(gap) => {
                let units = (gap * UNITS).round_ties_even() as i64;
                signed += i128::from(units);
                absolute += i128::from(units.abs());
                tokens += 1;
                gap
            }
            Token::Invalid(_, _, why) => {
                status = if status == Status::Ok { why } else { status };
                tokens += 1;
                f64::NAN
            }
            Token::BadMask(_) => {
                status = Status::BadMask;
                f64::NAN
            }
        };
        if let Some(gaps) = &mut gaps {
            write_gap(gaps, batch.gap_dtype(), at, gap);
        }
    }
    if status == Status::Ok && tokens == 0 {
        status = Status::Empty;
    }
    let mean = |sum: i128| if status == Status::Ok { sum as f64 / UNITS / f64::from(tokens) } else { f64::NAN };
    (mean(signed), mean(-absolute), tokens, status)
}

fn write_gap(gaps: &mut [u8], dtype: DType, index: usize, gap: f64) {
    let slot = &mut gaps[index * dtype.size()..][..dtype.size()];
    match dtype {
        DType::F64 => slot.copy_from_slice(&gap.to_ne_bytes()),
        _ => slot.copy_from_slice(&if gap.is_nan() { f32::NAN } else { gap as f32 }.to_ne_bytes()),
    }
}
