//! The definition of a token's log-prob, in f64.

use crate::{Error, HostLogits, Result};

/// A position's row of logits and its id, or `None` if it is masked.
pub(crate) fn row<'a>(logits: &HostLogits<'a>, position: usize) -> Result<Option<(&'a [u8], usize)>> {
    let (response, token, bytes) = logits.locate(position);
    match logits.mask.map_or(1.0, |mask| mask.number(response, token)) {
        0.0 => return Ok(None),
        1.0 => {}
        value => return Err(Error::Mask { response, token, value }),
    }
    let id = logits.ids.integer(response, token);
    if !(0..logits.vocab as i128).contains(&id) {
        let cause =
            format!("token id {id} is outside the vocabulary of {}; mask the position if it is padding", logits.vocab);
        return Err(Error::Logits { response, token, cause });
    }
    Ok(Some((&logits.memory[bytes], id as usize)))
}

pub(crate) fn logprob(logits: &HostLogits, position: usize) -> Result<f64> {
    let Some((row, id)) = row(logits, position)? else { return Ok(0.0) };
    let (response, token, _) = logits.locate(position);
    let values = || row.chunks_exact(logits.dtype.size()).map(|bytes| logits.dtype.number(bytes));
    if let Some((index, value)) = values().enumerate().find(|&(_, value)| value.is_nan() || value == f64::INFINITY) {
        return Err(Error::Logits { response, token, cause: format!("logit {index} is {value}") });
    }
    let highest = values().fold(f64::NEG_INFINITY, f64::max);
    if highest == f64::NEG_INFINITY {
        return Err(Error::Logits { response, token, cause: "logits are all -inf".into() });
    }
    let scaled = |value: f64| (value - highest) / logits.temperature;
    let chosen = logits.dtype.number(&row[id * logits.dtype.size()..][..logits.dtype.size()]);
    Ok(scaled(chosen) - values().map(|value| scaled(value).exp()).sum::<f64>().ln())
}

pub(crate) fn logprobs(logits: &HostLogits, output: &mut [f32]) {
    for (position, slot) in output.iter_mut().enumerate() {
        *slot = logprob(logits, position).map_or(f32::NAN, |logprob| logprob as f32);
    }
}
