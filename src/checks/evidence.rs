//! The summary of one response's log-probs that the guard tests, once the log-probs themselves have been dropped. Its
//! size has a fixed limit, however long the response is.

use serde::{Deserialize, Serialize};

use super::padding::{EndRun, split_off_runs};
use super::screen::{Stretch, looks_odd, worst_stretch};
use super::token::{SIDES, Token};
use crate::base::batch::Span;
use crate::base::simd::dispatch;
use crate::records::Ends;
use crate::{DType, HostBatch, HostView, Side, SimdLevel};

/// A long response's sample is this many excerpts, evenly spaced from its start to its end.
pub(super) const EXCERPTS: usize = 4;
const EXCERPT_TOKENS: usize = 32;
/// Log-probs are converted this many at a time.
const BLOCK_TOKENS: usize = 64;
/// Above this log-prob a model is certain. Few floats lie between it and 0, so two such models are often equal.
const CERTAIN: f32 = -0.001;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Evidence {
    /// What the record says outright about padding.
    pub(super) ends: Ends,
    /// The tokens at the ends that repeat a value which padding could have.
    pub(super) end_run: Option<EndRun>,
    /// The active tokens outside `end_run`. If there are more than 128, it holds four excerpts of 32.
    pub(super) sample: Box<[Token]>,
    /// The part of a long response that looks worst, if any looks bad.
    pub(super) stretch: Option<Box<Stretch>>,
    pub(super) ties: Ties,
    /// Whether every active value of the student, and of the teacher, is exactly 0.
    zero_sides: [bool; 2],
    /// Whether the quick look in `screen` found anything suspicious. This is no fault: many right responses are odd by
    /// chance. It only tells `groups` where to run the real tests.
    pub(super) is_odd: bool,
}

/// How many active tokens have the same value on both sides.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Ties {
    /// The ties above [`CERTAIN`], which are at 0 or next to it. `uncertain` counts all the others.
    pub certain: u32,
    pub uncertain: u32,
}

impl Evidence {
    /// The evidence of a response that is not yet scored.
    pub fn new(ends: Ends) -> Self {
        Self { ends, ..Self::default() }
    }

    /// Looks at the tokens of a response whose status is `ok`, of which `active` are active.
    pub fn gather(&mut self, batch: &HostBatch, span: Span, active: usize) {
        dispatch!(SimdLevel::best().0, _simd => self.gather_vectorised(batch, span, active));
    }

    #[inline(always)]
    fn gather_vectorised(&mut self, batch: &HostBatch, span: Span, active: usize) {
        let tokens;
        (tokens, self.ties) = read_tokens(batch, span, active);
        self.zero_sides = SIDES.map(|side| tokens.iter().all(|token| token.of(side) == 0));
        let body;
        (body, self.end_run) = split_off_runs(&tokens, self.ends);
        self.sample = if body.len() > EXCERPTS * EXCERPT_TOKENS {
            self.stretch = worst_stretch(&tokens[body.clone()], body.start);
            excerpts(&tokens[body])
        } else if body.len() < tokens.len() {
            tokens[body].into()
        } else {
            tokens.into()
        };
        self.is_odd = self.stretch.is_some() || looks_odd(&self.sample);
    }

    /// Whether every active value of `side` is exactly 0.
    pub(super) fn is_zero(&self, side: Side) -> bool {
        self.zero_sides[usize::from(side == Side::Teacher)]
    }

    /// The worst stretch if there is one, and otherwise the sample.
    pub(super) fn worst_tokens(&self) -> &[Token] {
        self.stretch.as_ref().map_or(&self.sample, |stretch| &stretch.tokens)
    }
}

#[inline(always)]
fn excerpts(tokens: &[Token]) -> Box<[Token]> {
    let mut sample = Vec::with_capacity(EXCERPTS * EXCERPT_TOKENS);
    for excerpt in 0..EXCERPTS {
        let start = excerpt * (tokens.len() - EXCERPT_TOKENS) / (EXCERPTS - 1);
        sample.extend_from_slice(&tokens[start..][..EXCERPT_TOKENS]);
    }
    sample.into()
}

/// The active tokens, and the ties among them.
#[inline(always)]
fn read_tokens(batch: &HostBatch, Span { row, start, len }: Span, active: usize) -> (Vec<Token>, Ties) {
    let (mut tokens, mut ties) = (Vec::with_capacity(active), Ties::default());
    let [mut student, mut teacher] = [[0f32; BLOCK_TOKENS]; 2];
    let mut block = [Token::default(); BLOCK_TOKENS];
    for first in (start..start + len).step_by(BLOCK_TOKENS) {
        let count = BLOCK_TOKENS.min(start + len - first);
        let mask = batch.mask.as_ref().map_or(&[1; BLOCK_TOKENS][..count], |mask| mask.bytes(row, first, count));
        debug_assert_eq!(mask.len(), count, "the readers' masks have a byte for each token");
        read_floats(&batch.student, row, first, &mut student[..count]);
        read_floats(&batch.teacher, row, first, &mut teacher[..count]);
        for (((token, &student), &teacher), &on) in block.iter_mut().zip(&student).zip(&teacher).zip(mask) {
            *token = Token::new(student, teacher);
            let is_tie = (student == teacher) & (on != 0);
            ties.certain += u32::from(is_tie & (student > CERTAIN));
            ties.uncertain += u32::from(is_tie & (student <= CERTAIN));
        }
        let mut kept = count;
        if active < len {
            // Every token is written and only the active ones advance, as a branch on the mask is often mispredicted.
            kept = 0;
            for (at, &on) in mask.iter().enumerate() {
                block[kept % BLOCK_TOKENS] = block[at % BLOCK_TOKENS];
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
