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
    /// Responses and tokens.
    pub(crate) shape: (usize, usize),
    pub(crate) ids: Option<View<M>>,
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
        expect_dtype("ids", ids.dtype, DType::is_integer, "integers")?;
        Ok(Self { ids: Some(ids), ..Self::without_ids(memory, dtype, vocab, strides, ids.shape())? })
    }

    /// As [`strided`](Self::strided), for [`token_divergences`](crate::token_divergences), which needs no ids.
    pub fn without_ids(
        memory: M,
        dtype: DType,
        vocab: usize,
        strides: [usize; 2],
        shape: (usize, usize),
    ) -> Result<Self> {
        expect_dtype("logits", dtype, |dtype| dtype.is_float() && dtype != DType::F64, "f16, bf16 or f32")?;
        if !(1..=MAX_VOCAB).contains(&vocab) {
            return Err(Error::Shape(format!("a row of logits has 1 to {MAX_VOCAB} entries, not {vocab}")));
        }
        check_extent(&memory, dtype, &[(shape.0, strides[0]), (shape.1, strides[1]), (vocab, 1)])?;
        let pitch = |length: usize, stride: usize| if length > 1 { stride.saturating_mul(dtype.size()) } else { 0 };
        let pitches = [pitch(shape.0, strides[0]), pitch(shape.1, strides[1])];
        Ok(Self { memory, dtype, vocab, pitches, shape, ids: None, mask: None, temperature: 1.0 })
    }

    /// Leaves out the positions where `mask`, of the ids' shape and any type, is 0. Their ids may be anything.
    pub fn with_mask(self, mask: View<M>) -> Result<Self> {
        expect_shape("mask", &mask, "the batch", self.shape)?;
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
        self.shape
    }

    pub(crate) fn positions(&self) -> usize {
        self.shape.0 * self.shape.1
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.vocab * self.dtype.size()
    }

    /// The logit at `index` in the bytes of a row.
    pub(crate) fn value(&self, row: &[u8], index: usize) -> f64 {
        self.dtype.number(&row[index * self.dtype.size()..][..self.dtype.size()])
    }

    pub(crate) fn expect_ids(&self) -> Result<()> {
        if self.ids.is_some() { Ok(()) } else { Err(Error::Argument("log-probs need logits that have ids".into())) }
    }

    /// The response and token of a position, and the bytes of its row.
    pub(crate) fn locate(&self, position: usize) -> (usize, usize, std::ops::Range<usize>) {
        let (response, token) = (position / self.shape.1, position % self.shape.1);
        let start = response * self.pitches[0] + token * self.pitches[1];
        (response, token, start..start + self.row_bytes())
    }

    /// The factor that turns a difference of logits into a power of two.
    pub(crate) fn scale(&self) -> f32 {
        (std::f64::consts::LOG2_E / self.temperature) as f32
    }

    pub(crate) fn check_same_tokens(&self, other: &Self, same_memory: impl Fn(&M, &M) -> bool) -> Result<()> {
        let same = |a: &Option<View<M>>, b: &Option<View<M>>| match (a, b) {
            (Some(a), Some(b)) => {
                (a.dtype, a.shape(), a.pitch) == (b.dtype, b.shape(), b.pitch) && same_memory(&a.memory, &b.memory)
            }
            (a, b) => a.is_none() && b.is_none(),
        };
        if same(&self.ids, &other.ids) && same(&self.mask, &other.mask) {
            return Ok(());
        }
        Err(Error::Argument("the student's and the teacher's logits must be given the same ids and mask".into()))
    }
}

impl<M> std::fmt::Debug for Logits<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Logits({} x {} x {} {})", self.shape.0, self.shape.1, self.vocab, self.dtype)
    }
}
