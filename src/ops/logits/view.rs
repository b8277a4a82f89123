//! Borrowed logits, with the token that each row is asked about.

use crate::base::batch::{expect_dtype, expect_shape};
use crate::base::view::check_extent;
use crate::{DType, Error, Memory, Result, View};

/// The widest row of logits.
pub const MAX_VOCAB: usize = 1 << 30;

/// Rows of logits, and for each row the id whose log-prob is wanted.
///
/// Nothing is shifted: row `i` is asked about `ids[i]`. A causal model's row `i` predicts token
/// `i + 1`, so pass `logits[:, :-1]` with `input_ids[:, 1:]`, which [`Logits::strided`] does with no copy.
#[derive(Clone, Copy)]
pub struct Logits<M> {
    pub(crate) memory: M,
    pub(crate) dtype: DType,
    pub(crate) vocab: usize,
    /// Bytes between responses, and between tokens.
    pub(crate) pitches: [usize; 2],
    pub(crate) ids: View<M>,
    pub(crate) mask: Option<View<M>>,
    pub(crate) temperature: f64,
}

/// [`Logits`] in host memory.
pub type HostLogits<'a> = Logits<&'a [u8]>;

impl<M: Memory> Logits<M> {
    /// `[positions, vocab]` logits, with a row for each element of the `[responses, tokens]` ids.
    pub fn new(rows: View<M>, ids: View<M>) -> Result<Self> {
        if rows.rows != ids.rows * ids.columns {
            return Err(Error::Shape(format!(
                "{} rows of logits do not match {} x {} ids",
                rows.rows, ids.rows, ids.columns
            )));
        }
        let stride = rows.pitch / rows.dtype.size();
        Self::strided(rows.memory, rows.dtype, rows.columns, [stride.saturating_mul(ids.columns), stride], ids)
    }

    /// `[responses, tokens, vocab]` logits, whose first two axes are those of `ids` and have these strides, in elements.
    pub fn strided(memory: M, dtype: DType, vocab: usize, strides: [usize; 2], ids: View<M>) -> Result<Self> {
        expect_dtype("logits", dtype, |dtype| dtype.is_float() && dtype != DType::F64, "f16, bf16 or f32")?;
        expect_dtype("ids", ids.dtype, DType::is_integer, "integers")?;
        if !(1..=MAX_VOCAB).contains(&vocab) {
            return Err(Error::Shape(format!("a row of logits has 1 to {MAX_VOCAB} entries, not {vocab}")));
        }
        check_extent(&memory, dtype, &[(ids.rows, strides[0]), (ids.columns, strides[1]), (vocab, 1)])?;
        let pitch = |length: usize, stride: usize| if length > 1 { stride.saturating_mul(dtype.size()) } else { 0 };
        let pitches = [pitch(ids.rows, strides[0]), pitch(ids.columns, strides[1])];
        Ok(Self { memory, dtype, vocab, pitches, ids, mask: None, temperature: 1.0 })
    }

    /// Leaves out the positions where `mask`, of the ids' shape and any type, is 0. Their ids may be anything.
    pub fn with_mask(self, mask: View<M>) -> Result<Self> {
        expect_shape("mask", &mask, "ids", self.ids.shape())?;
        Ok(Self { mask: Some(mask), ..self })
    }

    /// Divides the logits by `temperature`, which is between 1e-6 and 1e6.
    pub fn with_temperature(self, temperature: f64) -> Result<Self> {
        if !(1e-6..=1e6).contains(&temperature) {
            return Err(Error::Argument(format!("temperature must be between 1e-6 and 1e6, not {temperature}")));
        }
        Ok(Self { temperature, ..self })
    }

    /// Responses and tokens: the shape of the ids and of the log-probs.
    pub fn shape(&self) -> (usize, usize) {
        self.ids.shape()
    }

    pub(crate) fn positions(&self) -> usize {
        self.ids.rows * self.ids.columns
    }

    /// The response and token of a position, and the bytes of its row.
    pub(crate) fn locate(&self, position: usize) -> (usize, usize, std::ops::Range<usize>) {
        let (response, token) = (position / self.ids.columns, position % self.ids.columns);
        let start = response * self.pitches[0] + token * self.pitches[1];
        (response, token, start..start + self.vocab * self.dtype.size())
    }

    /// The factor that turns a difference of logits into a power of two.
    pub(crate) fn scale(&self) -> f32 {
        (std::f64::consts::LOG2_E / self.temperature) as f32
    }

    pub(crate) fn check_same_tokens(&self, other: &Self, same_memory: impl Fn(&M, &M) -> bool) -> Result<()> {
        let same = |a: &View<M>, b: &View<M>| {
            (a.dtype, a.shape(), a.pitch) == (b.dtype, b.shape(), b.pitch) && same_memory(&a.memory, &b.memory)
        };
        let same_mask = match (&self.mask, &other.mask) {
            (Some(a), Some(b)) => same(a, b),
            (a, b) => a.is_none() && b.is_none(),
        };
        if same(&self.ids, &other.ids) && same_mask {
            return Ok(());
        }
        Err(Error::Argument("the student's and the teacher's logits must be given the same ids and mask".into()))
    }
}

impl<M> std::fmt::Debug for Logits<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Logits({} x {} x {} {})", self.ids.rows, self.ids.columns, self.vocab, self.dtype)
    }
}
