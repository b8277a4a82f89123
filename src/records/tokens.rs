//! The rules about a response's log-probs, mask and length.

use super::padding::{Described, count_active};
use super::value::FromValue;
use super::{Extent, Field, Judged, Numbers, Packed, Reader, Value};
use crate::{Cause, Fault, MAX_TOKENS};

impl<'a> Reader<'a> {
    /// Checks the response's lists, and appends its tokens to `packed`.
    pub fn tokens(&self, packed: &mut Packed) -> Judged<Extent> {
        let (student, teacher) = (self.log_probs(Field::Student)?, self.log_probs(Field::Teacher)?);
        let mask = self.list(Field::Mask)?;
        let width = student.len();
        for (field, list) in [(Field::Teacher, Some(&teacher)), (Field::Mask, mask.as_ref())] {
            if let Some(entries) = list.map(Numbers::len).filter(|&entries| entries != width) {
                let (student, name) = (self.name(Field::Student), self.name(field));
                return Err(self.place.fault(Cause::UnequalLengths { student, tokens: width, name, entries }));
            }
        }

        let active = packed.begin(mask.as_ref().map(Numbers::view), width);
        let given_length = self.length(active, mask.is_some())?;
        let length = given_length.unwrap_or(width);
        let active = &active[..length];
        let sides = [student.view(), teacher.view()];
        let (has_mask, has_lengths) = (mask.is_some(), given_length.is_some());
        let ids_vary = &|tokens| self.ids_vary(sides[0].columns, tokens);
        self.refuse_unnamed_padding(Described { sides, active, has_mask, has_lengths, ids_vary })?;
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
                let fault = self.place.fault(format!("token {token}: {name} holds {found}, not a number"));
                return Err(self.with_advice_on_items(field, fault));
            }
        }
        packed.finish(sides, length);
        Ok(Extent { width, length })
    }

    /// `None` if the field is absent or null.
    pub(super) fn list(&self, field: Field) -> Judged<Option<Numbers<'a>>> {
        let numbers = |_| self.record.numbers(field).map_err(|cause| self.place.fault(cause));
        self.given(field)?.map(numbers).transpose()
    }

    fn log_probs(&self, field: Field) -> Judged<Numbers<'a>> {
        match self.list(field).map_err(|fault| self.with_advice_on_items(field, fault))? {
            Some(list) => Ok(list),
            None if self.value(field)?.is_none() => Err(self.missing(field)),
            None => Err(self.place.fault(format!("{} is null, not a list", self.name(field)))),
        }
    }

    /// Whether the caller has named this field and the record has it. Even if it is null there, the caller has then
    /// chosen among the fields that look like it.
    pub(super) fn is_chosen(&self, field: Field) -> Judged<bool> {
        Ok(self.rules.fields.is_renamed(field) && self.value(field)?.is_some())
    }

    /// Where a field is no list of numbers, but has an object for each token in it, says how to read those.
    #[cold]
    fn with_advice_on_items(&self, field: Field, fault: Box<Fault>) -> Box<Fault> {
        let source = self.rules.fields.source(field);
        let is_inside = |name: &str| name == source || name.starts_with(&format!("{source}."));
        let mut names = self.record.names();
        names.retain(|found| is_inside(&found.name));
        match self.rules.fields.likeliest_inside(field, &names) {
            Some(name) => fault.advise("Try", [field.read_from(&name)]),
            None => fault,
        }
    }

    /// How many entries come before the padding, if `lengths` says so. `active` is the whole row's mask.
    fn length(&self, active: &[u8], has_mask: bool) -> Judged<Option<usize>> {
        let Some(value) = self.given(Field::Lengths)? else { return Ok(None) };
        let length = match &value {
            // A batch of one, `[7]`.
            Value::Nested(_) => {
                self.record.numbers(Field::Lengths).ok().and_then(|list| list.only_entry()?.as_length())
            }
            other => other.as_length(),
        };
        let length = length.ok_or_else(|| self.wrong(Field::Lengths, u64::EXPECTED, &value))?;
        let (width, name) = (active.len(), || self.name(Field::Lengths));
        if length > width {
            let fault = self.place.fault(format!("{} is {length}, but the lists have {width} tokens", name()));
            return Err(fault.advise("To ignore it, pass", [Field::Lengths.read_from("")]));
        }
        // Beside a mask that pads on the left, or that has as many ones, `lengths` may count the active tokens.
        let may_be_a_count = || active[0] == 0 || count_active(active) == length;
        if has_mask && count_active(&active[length..]) > 0 && may_be_a_count() && !self.is_chosen(Field::Lengths)? {
            return Err(self
                .place
                .fault(format!("{} is {length}, but the mask has active tokens after the first {length}", name()))
                .advise("To cut the lists there, pass", [Field::Lengths.read_from(&name())])
                .advise("To go by the mask alone, pass", [Field::Lengths.read_from("")]));
        }
        Ok(Some(length))
    }
}
