//! The ids of a response's tokens, for callers that go on to train on them.

use super::{Extent, Field, Judged, Reader};

impl Reader<'_> {
    /// The id of each token before the padding. The list of ids may hold that padding too, or stop before it.
    pub fn response_ids(&self, extent: Extent) -> Judged<Vec<i64>> {
        let field =
            if self.given(Field::StudentTokenIds)?.is_some() { Field::StudentTokenIds } else { Field::TokenIds };
        let name = self.name(field);
        let ids = self.list(field)?.ok_or_else(|| self.place.fault(format!("it has no {name}")))?;
        if ids.len() != extent.width && ids.len() != extent.length {
            return Err(self.place.fault(format!("it has {} {name} for {} log-probs", ids.len(), extent.width)));
        }
        let id_of = |token: usize| match ids.view().number(0, token) {
            id if id.fract() == 0.0 => Ok(id as i64),
            _ => {
                let found = self.record.entry(field, token);
                Err(self.place.fault(format!("token {token}: {name} holds {found}, not an integer")))
            }
        };
        (0..extent.length).map(id_of).collect()
    }
}
