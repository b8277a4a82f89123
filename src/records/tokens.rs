//! The rules about a response's log-probs, mask and length.

use super::value::FromValue;
use super::{Extent, Field, Judged, Lookalike, Numbers, Packed, Reader, Value};
use crate::{Cause, Fault, MAX_TOKENS, Setting};

impl<'a> Reader<'a> {
    /// Checks the response's lists, and appends its tokens to `packed`.
    pub fn tokens(&self, packed: &mut Packed) -> Judged<Extent> {
        let (student, teacher) = (self.log_probs(Field::Student)?, self.log_probs(Field::Teacher)?);
        let mask = self.mask()?;
        let width = student.len();
        for (field, list) in [(Field::Teacher, Some(&teacher)), (Field::Mask, mask.as_ref())] {
            if let Some(entries) = list.map(Numbers::len).filter(|&entries| entries != width) {
                let (student, name) = (self.name(Field::Student), self.name(field));
                return Err(self.place.fault(Cause::UnequalLengths { student, tokens: width, name, entries }));
            }
        }

        let active = packed.begin(mask.as_ref().map(Numbers::view), width);
        let length = self.length(active, mask.is_some())?;
        let active = &active[..length];
        if length > MAX_TOKENS {
            return Err(self.place.fault(format!("{length} tokens are more than the limit of {MAX_TOKENS}")));
        }
        // The maximum vectorises, where the search does not.
        if active.iter().fold(0, |highest, &entry| entry.max(highest)) > 1 {
            let token = active.iter().take_while(|&&entry| entry <= 1).count();
            let (name, found) = (self.name(Field::Mask), self.record.entry(Field::Mask, token));
            return Err(self.place.fault(Cause::BadMask { name, token, found }));
        }
        for (field, list) in [(Field::Student, &student), (Field::Teacher, &teacher)] {
            if let Some(&token) = list.junk().iter().find(|&&token| active.get(token as usize) == Some(&1)) {
                let (name, found) = (self.name(field), self.record.entry(field, token as usize));
                return Err(self.place.fault(format!("token {token}: {name} holds {found}, not a number")));
            }
        }
        packed.finish([student.view(), teacher.view()], length);
        Ok(Extent { width, length })
    }

    /// `None` if the field is absent or null.
    pub(super) fn list(&self, field: Field) -> Judged<Option<Numbers<'a>>> {
        let numbers = |_| self.record.numbers(field).map_err(|cause| self.place.fault(cause));
        self.given(field)?.map(numbers).transpose()
    }

    fn log_probs(&self, field: Field) -> Judged<Numbers<'a>> {
        match self.list(field)? {
            Some(list) => Ok(list),
            None if self.value(field)?.is_none() => Err(self.missing(field)),
            None => Err(self.place.fault(format!("{} is null, not a list", self.name(field)))),
        }
    }

    /// Whether the caller has named this field and the record has it. Even if it is null there, the caller has then
    /// chosen among the fields that look like it.
    fn is_chosen(&self, field: Field) -> Judged<bool> {
        Ok(self.rules.fields.is_renamed(field) && self.value(field)?.is_some())
    }

    fn mask(&self) -> Judged<Option<Numbers<'a>>> {
        let mask = self.list(Field::Mask)?;
        if mask.is_some() || self.is_chosen(Field::Mask)? {
            return Ok(mask);
        }
        let mut others = self.record.lookalikes(Lookalike::Mask);
        others.retain(|(_, value)| !matches!(value, Ok(Value::Null)));
        match others.len() {
            0 => Ok(None),
            1 => Err(self.unnamed(Field::Mask, others)),
            _ => {
                Err(self.unnamed(Field::Mask, others).advise("If a token must be 1 in several, save their product", []))
            }
        }
    }

    /// How many entries come before the padding, given the whole row's mask.
    fn length(&self, active: &[u8], has_mask: bool) -> Judged<usize> {
        let width = active.len();
        let Some(value) = self.given(Field::Lengths)? else {
            let mut others = self.record.lookalikes(Lookalike::Length);
            others.retain(|(_, value)| match value {
                // Too large for its type of float to hold exactly.
                Ok(Value::Float(length)) => length.fract() == 0.0 && excludes_active(*length as usize, active),
                // A name such as `response_tokens` may hold the one token's id.
                Ok(Value::Nested(_)) if width == 1 => false,
                Ok(value) => as_length(value).is_some_and(|length| excludes_active(length, active)),
                // An array that fits no row, such as `cu_seqlens` beside one long row of many responses.
                Err(_) => !has_mask,
            });
            let is_settled = others.is_empty() || self.is_chosen(Field::Lengths)?;
            return if is_settled { Ok(width) } else { Err(self.unnamed(Field::Lengths, others)) };
        };
        let length = as_length(&value).ok_or_else(|| self.wrong(Field::Lengths, u64::EXPECTED, &value))?;
        let name = || self.name(Field::Lengths);
        if length > width {
            let fault = self.place.fault(format!("{} is {length}, but the lists have {width} tokens", name()));
            return Err(fault.advise("To ignore it, pass", [reading(Field::Lengths, "")]));
        }
        // Beside a mask that pads on the left, or that has as many ones, `lengths` may count the active tokens.
        let may_be_a_count = || active[0] == 0 || count(active) == length;
        if has_mask && count(&active[length..]) > 0 && may_be_a_count() && !self.is_chosen(Field::Lengths)? {
            return Err(self
                .place
                .fault(format!("{} is {length}, but the mask has active tokens after the first {length}", name()))
                .advise("To cut the lists there, pass", [reading(Field::Lengths, &name())])
                .advise("To go by the mask alone, pass", [reading(Field::Lengths, "")]));
        }
        Ok(length)
    }

    fn unnamed<T>(&self, field: Field, others: Vec<(&str, T)>) -> Box<Fault> {
        const SUGGESTED: usize = 8;
        let lookalikes = others.iter().map(|(name, _)| name.to_string()).collect();
        let choices = others.iter().take(SUGGESTED).map(|(name, _)| reading(field, name));
        self.place
            .fault(Cause::Unnamed { field: field.name(), lookalikes })
            .advise(if others.len() == 1 { "To use it, pass" } else { "To use one, pass" }, choices)
            .advise(&format!("To score with no {}, pass", field.name()), [reading(field, "")])
    }
}

fn reading(field: Field, name: &str) -> Setting {
    Setting::Field { field: field.name(), name: name.into() }
}

fn as_length(value: &Value) -> Option<usize> {
    match value {
        // A batch of one, `[7]`.
        Value::Nested(json) => json.strip_prefix('[')?.strip_suffix(']')?.trim().parse().ok(),
        other => u64::from_value(other)?.try_into().ok(),
    }
}

fn count(mask: &[u8]) -> usize {
    mask.iter().filter(|&&entry| entry == 1).count()
}

/// Whether a response of this length cannot hold all the active tokens, wherever in the row it starts.
fn excludes_active(length: usize, mask: &[u8]) -> bool {
    let is_active = |entry: &u8| *entry == 1;
    let (Some(first), Some(last)) = (mask.iter().position(is_active), mask.iter().rposition(is_active)) else {
        return false;
    };
    last - first >= length && count(mask) != length
}
