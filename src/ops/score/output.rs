//! What scoring gives back.

use crate::Status;

/// One entry a response. Both scores are NaN, never 0, where the status is not [`Status::Ok`].
#[derive(Clone, Debug, Default)]
pub struct Scores {
    /// The mean of `student - teacher` over active tokens. For ranking.
    pub disagreement: Vec<f64>,
    /// Minus the mean of `abs(student - teacher)`. For acceptance.
    pub agreement: Vec<f64>,
    /// The number of active tokens.
    pub tokens: Vec<u32>,
    /// Whether the response has scores.
    pub status: Vec<Status>,
}

impl Scores {
    /// Room for `responses` results, to pass to [`score_into`](crate::score_into).
    pub fn new(responses: usize) -> Self {
        Self {
            disagreement: vec![0.0; responses],
            agreement: vec![0.0; responses],
            tokens: vec![0; responses],
            status: vec![Status::Empty; responses],
        }
    }

    /// The number of responses.
    pub fn len(&self) -> usize {
        self.status.len()
    }

    /// Whether there are no responses.
    pub fn is_empty(&self) -> bool {
        self.status.is_empty()
    }

    /// Whether every field of `other` has the same bits. Unlike `==`, this holds NaN equal to itself and 0 unequal to -0.
    pub fn same_bits(&self, other: &Self) -> bool {
        let bits = bytemuck::cast_slice::<f64, u64>;
        bits(&self.disagreement) == bits(&other.disagreement)
            && bits(&self.agreement) == bits(&other.agreement)
            && self.tokens == other.tokens
            && self.status == other.status
    }

    pub(crate) fn slots(&mut self) -> Slots<'_> {
        let Self { disagreement, agreement, tokens, status } = self;
        Slots { disagreement, agreement, tokens, status }
    }
}

/// Per-token `student - teacher`, row after row in the batch's shape: 0 where masked, and NaN at
/// a skipped invalid value.
#[derive(Clone, Debug, PartialEq)]
pub enum Gaps {
    /// For f16, bf16 and f32 input.
    F32(Vec<f32>),
    /// Where either side is f64.
    F64(Vec<f64>),
}

impl Gaps {
    /// The values' bytes.
    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Self::F32(values) => bytemuck::cast_slice(values),
            Self::F64(values) => bytemuck::cast_slice(values),
        }
    }

    pub(crate) fn as_bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::F32(values) => bytemuck::cast_slice_mut(values),
            Self::F64(values) => bytemuck::cast_slice_mut(values),
        }
    }
}

/// The part of a [`Scores`] that one job fills.
#[derive(Default)]
pub(crate) struct Slots<'a> {
    pub disagreement: &'a mut [f64],
    pub agreement: &'a mut [f64],
    pub tokens: &'a mut [u32],
    pub status: &'a mut [Status],
}

impl Slots<'_> {
    #[inline(always)]
    pub fn set(&mut self, index: usize, score: (f64, f64, u32, Status)) {
        (self.disagreement[index], self.agreement[index], self.tokens[index], self.status[index]) = score;
    }

    /// The same slots. The compiler sees that their four lengths are equal, so `set` checks its index only once.
    #[inline(always)]
    pub fn reborrow(&mut self) -> Slots<'_> {
        let len = self.status.len();
        Slots {
            disagreement: &mut self.disagreement[..len],
            agreement: &mut self.agreement[..len],
            tokens: &mut self.tokens[..len],
            status: self.status,
        }
    }

    /// The slot of one response.
    pub fn one(&mut self, index: usize) -> Slots<'_> {
        let mut rest = self.reborrow();
        rest.take(index);
        rest.take(1)
    }

    /// Splits off the first `count` responses.
    pub fn take(&mut self, count: usize) -> Self {
        Self {
            disagreement: take(&mut self.disagreement, count),
            agreement: take(&mut self.agreement, count),
            tokens: take(&mut self.tokens, count),
            status: take(&mut self.status, count),
        }
    }
}

/// Splits off the first `count` items.
pub(crate) fn take<'a, T>(slice: &mut &'a mut [T], count: usize) -> &'a mut [T] {
    let (head, rest) = std::mem::take(slice).split_at_mut(count);
    *slice = rest;
    head
}
