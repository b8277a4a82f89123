//! The definition of a token's log-prob, in f64.

use super::planes;
use crate::{Error, HostLogits, Result};

/// A position's row of logits and its id, or `None` if it is masked.
pub(crate) fn row<'a>(logits: &HostLogits<'a>, position: usize) -> Result<Option<(&'a [u8], Option<usize>)>> {
    let (response, token, bytes) = logits.locate(position);
    match logits.mask.map_or(1.0, |mask| mask.number(response, token)) {
        0.0 => Ok(None),
        1.0 => Ok(Some((&logits.memory[bytes], id(logits, position)?))),
        value => Err(Error::Mask { response, token, value }),
    }
}

/// A position's id, if there are ids.
pub(crate) fn id(logits: &HostLogits, position: usize) -> Result<Option<usize>> {
    let (response, token, _) = logits.locate(position);
    let Some(id) = logits.ids.map(|ids| ids.integer(response, token)) else { return Ok(None) };
    if !(0..logits.vocab as i128).contains(&id) {
        let cause =
            format!("token id {id} is outside the vocabulary of {}; mask the position if it is padding", logits.vocab);
        return Err(Error::Logits { response, token, cause });
    }
    Ok(Some(id as usize))
}

/// The distribution that a row of logits gives.
pub(crate) struct Softmax<'a> {
    logits: HostLogits<'a>,
    row: &'a [u8],
    pub id: Option<usize>,
    pub highest: f64,
    pub log_sum: f64,
}

impl Softmax<'_> {
    fn logprob(&self, index: usize) -> f64 {
        (self.logits.value(self.row, index) - self.highest) / self.logits.temperature - self.log_sum
    }

    pub fn logprobs(&self) -> impl Iterator<Item = f64> {
        (0..self.logits.vocab).map(|index| self.logprob(index))
    }

    /// The log-prob of the id, or 0 without ids.
    pub fn chosen(&self) -> f64 {
        self.id.map_or(0.0, |id| self.logprob(id))
    }
}

/// A position's distribution, or `None` if it is masked.
pub(crate) fn softmax<'a>(logits: &HostLogits<'a>, position: usize) -> Result<Option<Softmax<'a>>> {
    let Some((row, id)) = row(logits, position)? else { return Ok(None) };
    let (response, token, _) = logits.locate(position);
    let values = || (0..logits.vocab).map(|index| logits.value(row, index));
    if let Some((index, value)) = values().enumerate().find(|&(_, value)| value.is_nan() || value == f64::INFINITY) {
        return Err(Error::Logits { response, token, cause: format!("logit {index} is {value}") });
    }
    let highest = values().fold(f64::NEG_INFINITY, f64::max);
    if highest == f64::NEG_INFINITY {
        return Err(Error::Logits { response, token, cause: "logits are all -inf".into() });
    }
    let log_sum = values().map(|value| ((value - highest) / logits.temperature).exp()).sum::<f64>().ln();
    Ok(Some(Softmax { logits: *logits, row, id, highest, log_sum }))
}

pub(crate) fn logprobs(logits: &HostLogits, output: &mut [f32]) {
    planes::fill(logits, Some(1), output, |position| match softmax(logits, position) {
        Ok(Some(softmax)) => [softmax.chosen(), softmax.highest, softmax.log_sum].map(|value| value as f32),
        Ok(None) => std::array::from_fn(planes::masked),
        Err(_) => [f32::NAN; planes::LOGPROB_PLANES],
    });
}
