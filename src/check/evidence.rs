//! What is kept of one response's tokens, to tell later how they were recorded. Its size has a fixed limit.

use serde::{Deserialize, Serialize};

use super::token::{HARD, MARKER, SIDES, Steps, Token, WINDOW, other};
use crate::base::batch::Span;
use crate::base::simd::dispatch;
use crate::{DType, HostBatch, HostView, Side, SimdLevel};

/// A long response's sample is this many excerpts, evenly spaced from its start to its end.
const EXCERPTS: usize = 4;
const EXCERPT: usize = 32;
/// The whole of a long response is searched, in blocks of this many tokens.
const BLOCK: usize = 64;
/// The most tokens that are kept of the stretch that the search finds.
const STRETCH: usize = 512;
/// Sides whose steps correlate less than this are worth a closer look.
pub(super) const APART: f32 = 0.35;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Evidence {
    /// The active tokens less any padding, or excerpts of them.
    pub(super) sample: Box<[Token]>,
    /// The part of a long response that looks worst, if any looks bad.
    pub(super) stretch: Option<Box<Stretch>>,
    /// How many tokens at the ends repeat one value on each side, as padding does.
    pub(super) padding: u32,
    /// Whether that value is rare in the tokens beside them.
    pub(super) abrupt: bool,
    /// Whether most of them are at the start.
    pub(super) leading: bool,
    /// Whether that value is a marker on both sides, which nothing but padding is.
    pub(super) marked: bool,
    /// How many tokens are not 0 and are equal on both sides.
    pub(super) ties: u32,
    /// Whether every active value of the student, and of the teacher, is exactly 0.
    pub(super) zeros: [bool; 2],
    /// Whether some of the sample looks wrong. By chance, that of many right responses does.
    pub(super) odd: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Stretch {
    /// The number of active tokens before it.
    pub start: usize,
    pub tokens: Vec<Token>,
}

impl Evidence {
    /// Looks at a response whose status is `ok`, and which has `active` active tokens.
    pub fn of(batch: &HostBatch, span: Span, active: usize) -> Self {
        let mut evidence = Self::default();
        dispatch!(SimdLevel::best().0, _simd => evidence.gather(batch, span, active));
        evidence
    }

    #[inline(always)]
    fn gather(&mut self, batch: &HostBatch, span: Span, active: usize) {
        let (tokens, ties) = read_tokens(batch, span, active);
        self.ties = ties;
        self.zeros = SIDES.map(|side| tokens.iter().all(|token| token.of(side) == 0));
        let (before, after) = (padding(tokens.iter()), padding(tokens.iter().rev()));
        let body = if before == tokens.len() { 0..before } else { before..tokens.len() - after };
        let (start, body) = (body.start, &tokens[body]);
        if body.len() < tokens.len() {
            self.padding = (tokens.len() - body.len()) as u32;
            self.leading = before > after;
            let value = if self.leading { tokens[0] } else { tokens[tokens.len() - 1] };
            self.abrupt = if self.leading { is_rare(value, body.iter()) } else { is_rare(value, body.iter().rev()) };
            self.marked = value.is_unwritten();
        }
        self.sample = if body.len() > EXCERPTS * EXCERPT {
            self.stretch = worst_stretch(body, start);
            let starts = (0..EXCERPTS).map(|index| index * (body.len() - EXCERPT) / (EXCERPTS - 1));
            starts.map(|start| &body[start..][..EXCERPT]).collect::<Vec<_>>().concat().into()
        } else if self.padding > 0 {
            body.into()
        } else {
            tokens.into()
        };
        self.odd = self.stretch.is_some() || is_odd(&self.sample);
    }

    /// Whether every active value of `side` is exactly 0.
    pub(super) fn is_zero(&self, side: Side) -> bool {
        self.zeros[usize::from(side == Side::Teacher)]
    }
}

/// The active tokens, and the number of ties among them.
#[inline(always)]
fn read_tokens(batch: &HostBatch, Span { row, start, len }: Span, active: usize) -> (Vec<Token>, u32) {
    let (mut tokens, mut ties) = (Vec::with_capacity(active), 0);
    let ([mut student, mut teacher], mut block) = ([[0f32; BLOCK]; 2], [Token::ZERO; BLOCK]);
    for first in (start..start + len).step_by(BLOCK) {
        let count = BLOCK.min(start + len - first);
        let mask = batch.mask.as_ref().map_or(&[1; BLOCK][..count], |mask| mask.bytes(row, first, count));
        debug_assert_eq!(mask.len(), count, "the readers' masks have a byte for each token");
        read_floats(&batch.student, row, first, &mut student[..count]);
        read_floats(&batch.teacher, row, first, &mut teacher[..count]);
        for (((token, &student), &teacher), &on) in block.iter_mut().zip(&student).zip(&teacher).zip(mask) {
            *token = Token::new(student, teacher);
            ties += u32::from((student == teacher) & (student != 0.0) & (on != 0));
        }
        let mut kept = count;
        if active < len {
            // Every token is written and only the active ones advance, as a branch on the mask is often mispredicted.
            kept = 0;
            for (at, &on) in mask.iter().enumerate() {
                block[kept % BLOCK] = block[at % BLOCK];
                kept += usize::from(on);
            }
        }
        tokens.extend_from_slice(&block[..kept]);
    }
    (tokens, ties)
}

#[inline(always)]
fn read_floats(view: &HostView, row: usize, start: usize, out: &mut [f32]) {
    #[inline(always)]
    fn convert<const N: usize>(bytes: &[u8], out: &mut [f32], number: impl Fn([u8; N]) -> f32) {
        out.iter_mut().zip(bytes.as_chunks().0).for_each(|(out, bytes)| *out = number(*bytes));
    }
    let bytes = view.bytes(row, start, out.len());
    match view.dtype {
        DType::F64 => convert(bytes, out, |bytes| f64::from_ne_bytes(bytes) as f32),
        DType::F32 => convert(bytes, out, f32::from_ne_bytes),
        DType::BF16 => convert(bytes, out, |bytes| half::bf16::from_ne_bytes(bytes).to_f32()),
        _ => convert(bytes, out, |bytes| half::f16::from_ne_bytes(bytes).to_f32()),
    }
}

/// How many of the first tokens could be padding: each side repeats 0, or a marker such as -100.
#[inline(always)]
fn padding<'a>(tokens: impl Iterator<Item = &'a Token>) -> usize {
    let mut tokens = tokens.peekable();
    let could_pad = |token: &Token| {
        token.is_unwritten() || SIDES.iter().all(|&side| token.of(side) == 0 || token.of(side) >= MARKER)
    };
    let Some(first) = tokens.peek().copied().filter(|token| could_pad(token)) else { return 0 };
    let run = tokens.take_while(|&token| token == first).count();
    if run >= WINDOW { run } else { 0 }
}

/// Models that fall into a loop grow sure by degrees, so zeros are common before their last run of them.
fn is_rare<'a>(value: Token, beside: impl Iterator<Item = &'a Token>) -> bool {
    let beside: Vec<_> = beside.take(2 * WINDOW).collect();
    3 * beside.iter().filter(|&&&token| token == value).count() <= beside.len()
}

/// Whether one side is exactly 0 on several tokens that are hard for the other, and at least one in `share` of them.
#[inline(always)]
fn has_unlikely_zeros(tokens: &[Token], several: u16, share: u16) -> bool {
    let mut found = false;
    for side in SIDES {
        let (mut zeros, mut hard) = (0u16, 0u16);
        for token in tokens {
            zeros += u16::from(token.is_unlikely_zero(side));
            hard += u16::from(token.of(other(side)) >= HARD);
        }
        found |= zeros >= several && zeros * share >= hard;
    }
    found
}

#[inline(always)]
fn is_odd(sample: &[Token]) -> bool {
    if sample.len() < WINDOW {
        return false;
    }
    let pieces = (sample.len() / WINDOW).clamp(2, EXCERPTS);
    let mut odd = has_unlikely_zeros(sample, 1, 8);
    for piece in 0..pieces {
        let tokens = &sample[piece * (sample.len() - 1) / pieces..=(piece + 1) * (sample.len() - 1) / pieces];
        let is_dull = || tokens.iter().all(|token| token.is_sure());
        odd |= Steps::along(tokens).correlation() < APART && !is_dull();
    }
    odd
}

/// The start of the run of blocks in which those that look bad most outnumber the rest, if they do by two.
#[inline(always)]
fn worst_stretch(tokens: &[Token], offset: usize) -> Option<Box<Stretch>> {
    let (mut start, mut excess, mut worst, mut most) = (0, 0, 0..0, 1);
    for first in (0..tokens.len()).step_by(BLOCK) {
        let end = tokens.len().min(first + BLOCK);
        let block = &tokens[end - BLOCK..end];
        let steps = Steps::along(block);
        let is_apart = steps.are_comparable() && steps.correlation() < APART;
        let is_marked = |&side: &Side| block.iter().all(|token| token.of(side) >= MARKER);
        let is_bad = is_apart || has_unlikely_zeros(block, 3, 5) || SIDES.iter().any(is_marked);
        if excess <= 0 {
            (start, excess) = (first, 0);
        }
        excess += if is_bad { 1 } else { -1 };
        if excess > most {
            (worst, most) = (start..end.min(start + STRETCH), excess);
        }
    }
    (!worst.is_empty()).then(|| Box::new(Stretch { start: offset + worst.start, tokens: tokens[worst].to_vec() }))
}
