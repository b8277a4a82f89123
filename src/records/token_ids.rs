//! The rule about token ids: both sides must have scored the same tokens, one id for each log-prob.

use serde::{Deserialize, Serialize};

use super::{Extent, Field, Judged, Numbers, Packed, Reader};
use crate::HostView;

/// What a response's token ids show.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum TokenIds {
    /// Nothing wrong, or there are none.
    #[default]
    Fine,
    /// The sides scored different tokens.
    Differ,
    /// The sides do not differ, but there is not one id for each log-prob.
    Miscounted { ids: u32, log_probs: u32 },
}

impl Reader<'_> {
    /// Looks at the token ids of the response that [`Reader::tokens`] has just appended to `packed`.
    pub fn token_ids(&self, extent: Extent, packed: &Packed) -> Judged<TokenIds> {
        let demands = self.rules.demands;
        if !demands.compare_ids || !(demands.count_ids || self.given(Field::TeacherTokenIds)?.is_some()) {
            return Ok(TokenIds::Fine);
        }
        // `student_token_ids` are the tokens that were scored. Plain `token_ids` may hold the prompt too.
        let is_plain = self.given(Field::StudentTokenIds)?.is_none();
        let student_field = if is_plain { Field::TokenIds } else { Field::StudentTokenIds };
        // Lists may be padded to any width if `lengths` says where the response ends.
        let fits = |ids: usize| ids == extent.width || (extent.length < extent.width && ids >= extent.length);
        if self.record.identical_lists([student_field, Field::TeacherTokenIds]).is_some_and(fits) {
            return Ok(TokenIds::Fine);
        }

        let (student, teacher) = (self.list(student_field)?, self.list(Field::TeacherTokenIds)?);
        // One or two ids more are likelier to be tokens whose log-probs were dropped.
        let shortest_prompt = if teacher.is_some() { 1 } else { 3 };
        let mut holds_prompt =
            is_plain && student.as_ref().is_some_and(|ids| ids.len() >= extent.width + shortest_prompt);
        if let (Some(student), Some(teacher)) = (&student, &teacher) {
            let (student, teacher) = (student.view(), teacher.view());
            let mask = fits(teacher.columns).then(|| packed.last_mask());
            let same_from = |start| same_tokens(student, start, teacher, mask);
            let is_same = match student.columns.checked_sub(teacher.columns) {
                Some(0) => same_from(0),
                Some(prompt) if is_plain => same_from(prompt) || same_from(0),
                _ => fits(student.columns) && fits(teacher.columns) && same_from(0),
            };
            if !is_same {
                return Ok(TokenIds::Differ);
            }
            holds_prompt &= student.columns > teacher.columns;
        }
        let counted = [student.filter(|_| !holds_prompt), teacher];
        Ok(match counted.iter().flatten().map(Numbers::len).find(|&ids| !fits(ids)) {
            Some(ids) => TokenIds::Miscounted { ids: ids as u32, log_probs: extent.width as u32 },
            None => TokenIds::Fine,
        })
    }
}

/// Whether the student's ids from `start` on are the teacher's, at the active tokens if `mask` lines up with them.
fn same_tokens(student: HostView, start: usize, teacher: HostView, mask: Option<&[u8]>) -> bool {
    let tokens = mask.map_or(teacher.columns, <[u8]>::len);
    if student.dtype == teacher.dtype && student.bytes(0, start, tokens) == teacher.bytes(0, 0, tokens) {
        return true;
    }
    let mut active = (0..tokens).filter(|&token| mask.is_none_or(|mask| mask[token] == 1));
    active.all(|token| student.number(0, start + token).to_bits() == teacher.number(0, token).to_bits())
}
