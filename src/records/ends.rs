//! What a record says outright about the tokens at its ends, which the guard might otherwise take for padding.

use serde::{Deserialize, Serialize};

use super::{Extent, Field, Judged, Packed, Reader};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Ends {
    /// Whether a mask or lengths say where the response starts and ends.
    pub are_stated: bool,
    /// How many active tokens in a row have the same id, at the start and at the end. Decoding ids takes time, so this
    /// is known only if the log-probs repeat at an end.
    pub equal_ids: Option<[u32; 2]>,
}

impl Ends {
    /// Fewer equal tokens than this are never taken for padding.
    pub const SHORTEST_RUN: usize = 8;
}

impl Reader<'_> {
    /// Looks at the ends of the response that [`Reader::tokens`] has just appended to `packed`.
    pub fn ends(&self, extent: Extent, packed: &Packed) -> Judged<Ends> {
        if !self.rules.demands.compare_ids {
            return Ok(Ends::default());
        }
        let are_stated = self.given(Field::Mask)?.is_some() || self.given(Field::Lengths)?.is_some();
        let equal_ids = if repeats_at_an_end(packed) { self.equal_ids(extent, packed) } else { None };
        Ok(Ends { are_stated, equal_ids })
    }

    fn equal_ids(&self, extent: Extent, packed: &Packed) -> Option<[u32; 2]> {
        let id_of = self.id_of_each_token(extent.width)?;
        let active_ids = active(packed.last_mask()).map(&id_of);
        Some([equal_to_first(active_ids.clone()), equal_to_first(active_ids.rev())].map(|count| count as u32))
    }

    /// A function from a token of a response with `width` log-probs to the bits of its id. `None` unless the record has
    /// an id for each log-prob. Ids that cannot be read say nothing, and are no error here.
    pub(super) fn id_of_each_token(&self, width: usize) -> Option<impl Fn(usize) -> u64> {
        let id_fields = [Field::StudentTokenIds, Field::TokenIds];
        let field = id_fields.into_iter().find(|&field| matches!(self.given(field), Ok(Some(_))))?;
        let ids = self.list(field).ok()??;
        let prompt = match ids.len().checked_sub(width) {
            Some(prompt) if field == Field::TokenIds => prompt,
            _ if ids.len() == width => 0,
            _ => return None,
        };
        Some(move |token| ids.view().number(0, prompt + token).to_bits())
    }
}

/// The indices of the active tokens.
fn active(mask: &[u8]) -> impl DoubleEndedIterator<Item = usize> + Clone {
    (0..mask.len()).filter(|&token| mask[token] == 1)
}

/// How many items at the start are equal.
fn equal_to_first<T: PartialEq>(mut items: impl Iterator<Item = T>) -> usize {
    items.next().map_or(0, |first| 1 + items.take_while(|item| *item == first).count())
}

/// Whether each side of the last response has one value throughout its first active tokens, or its last.
fn repeats_at_an_end(packed: &Packed) -> bool {
    let values = active(packed.last_mask()).map(|token| packed.last_values(token));
    equal_to_first(values.clone().take(Ends::SHORTEST_RUN)) == Ends::SHORTEST_RUN
        || equal_to_first(values.rev().take(Ends::SHORTEST_RUN)) == Ends::SHORTEST_RUN
}
