//! The rule that padding is never scored in silence.
//!
//! A record with no mask, or no lengths, is refused if another of its fields shows that some tokens are not the
//! response's. `lookalikes.rs` sorts the fields by their names, and this looks at what they hold.

use std::ops::Range;

use super::{Field, Judged, Lookalike, Reader, Unnamed, Value};
use crate::{Cause, Fault, HostView};

/// The label that PyTorch's losses ignore, and that trainers give to padding.
const IGNORED_LABEL: f64 = -100.0;

/// A response's lists, as the fields that are named describe them.
#[derive(Clone, Copy)]
pub(super) struct Described<'a> {
    /// The student's log-probs and the teacher's, with any padding.
    pub sides: [HostView<'a>; 2],
    /// The mask, or all ones, up to where `lengths` ends the response.
    pub active: &'a [u8],
    pub has_mask: bool,
    pub has_lengths: bool,
    /// Whether the record gives ids for these tokens, and they are not all the same.
    pub ids_vary: &'a dyn Fn(Range<usize>) -> bool,
}

/// How a field leaves tokens out.
#[derive(Clone, Copy, PartialEq)]
enum Marking {
    /// It can be read as the mask or the lengths, as it is.
    Usable,
    /// By weights of 0, among others that are not all 1.
    ZeroWeights,
    IgnoredLabels,
}

impl Lookalike {
    /// Whether a field of this class could mark padding, given the least and the greatest of its values in all rows.
    pub fn could_be_among(self, [least, greatest]: [f64; 2]) -> bool {
        self != Self::List || least <= IGNORED_LABEL || (least >= 0.0 && greatest <= 1.0)
    }
}

impl Reader<'_> {
    /// Whether the response, of `width` log-probs, has ids for these `tokens` that are not all the same.
    pub(super) fn ids_vary(&self, width: usize, tokens: Range<usize>) -> bool {
        self.id_of_each_token(width)
            .is_some_and(|id_of| tokens.clone().any(|token| id_of(token) != id_of(tokens.start)))
    }

    pub(super) fn refuse_unnamed_padding(&self, described: Described) -> Judged<()> {
        if described.has_mask && described.has_lengths {
            return Ok(());
        }
        let lookalikes = self.record.lookalikes();
        for (field, is_given) in [(Field::Mask, described.has_mask), (Field::Lengths, described.has_lengths)] {
            let candidates = lookalikes.iter().filter(|other| !is_given && other.class.field() == field);
            let marking: Vec<_> =
                candidates.filter_map(|other| Some((other.name, self.marking(other, described)?))).collect();
            if !marking.is_empty() && !self.is_chosen(field)? {
                return Err(self.unnamed(field, &marking));
            }
        }
        Ok(())
    }

    /// `None` if the field leaves out no token that would be scored.
    fn marking(&self, other: &Unnamed, described: Described) -> Option<Marking> {
        let numbers = || self.record.lookalike_numbers(other.name);
        match (other.class, &other.value) {
            (_, Ok(Value::Null)) => None,
            // Whatever it holds: a mask of another length, for one, may cover the prompt too.
            (Lookalike::Mask, _) => Some(Marking::Usable),
            // An array that fits no row, such as `cu_seqlens` beside one long row of many responses.
            (Lookalike::Length, Err(_)) => (!described.has_mask).then_some(Marking::Usable),
            (_, Err(_)) => None,
            (Lookalike::Weights | Lookalike::List, _) => described.marking_by_list(other.class, numbers()?.view()),
            // A name such as `response_tokens` may hold the one token's id.
            (_, Ok(Value::Nested(_))) if described.active.len() == 1 => None,
            (_, Ok(Value::Nested(_))) => described.marking_by_count(other.class, &numbers()?.only_entry()?),
            (_, Ok(value)) => described.marking_by_count(other.class, value),
        }
    }

    fn unnamed(&self, field: Field, others: &[(&str, Marking)]) -> Box<Fault> {
        const MOST_SUGGESTED: usize = 8;
        let lookalikes = others.iter().map(|(name, _)| name.to_string()).collect();
        let mut fault = self.place.fault(Cause::Unnamed { field: field.name(), lookalikes });
        let any = |wanted: Marking| others.iter().any(|&(_, marking)| marking == wanted);
        if any(Marking::Usable) {
            let usable = others.iter().filter(|(_, marking)| *marking == Marking::Usable);
            let choices = usable.take(MOST_SUGGESTED).map(|(name, _)| field.read_from(name));
            fault = fault.advise(if others.len() == 1 { "To use it, pass" } else { "To use one, pass" }, choices);
        }
        let is_mask = field == Field::Mask;
        for (applies, advice) in [
            (any(Marking::IgnoredLabels), "To go by labels, save a mask that is 0 where they are -100"),
            (any(Marking::ZeroWeights), "To go by weights, save a mask that is 0 where they are"),
            (
                is_mask && others.iter().any(|(name, _)| Lookalike::may_be_inverted(name)),
                "If 1 marks the padding there, save its opposite as the mask",
            ),
            (is_mask && others.len() > 1, "If a token must be 1 in several, save their product"),
        ] {
            if applies {
                fault = fault.advise(advice, []);
            }
        }
        fault.advise(&format!("To score with no {}, pass", field.name()), [field.read_from("")])
    }
}

impl Described<'_> {
    fn marking_by_list(self, class: Lookalike, list: HostView) -> Option<Marking> {
        if list.columns != self.sides[0].columns {
            return None;
        }
        let entries = || (0..self.active.len()).map(|token| list.number(0, token));
        let is_label = |entry: f64| entry == IGNORED_LABEL || (entry >= 0.0 && entry.fract() == 0.0);
        if entries().all(is_label) && entries().any(|entry| entry == IGNORED_LABEL) {
            return Some(Marking::IgnoredLabels);
        }
        let is_binary = entries().all(|entry| entry == 0.0 || entry == 1.0);
        if class == Lookalike::Weights {
            let picks = entries().all(|entry| entry >= 0.0)
                && entries().any(|entry| entry == 0.0)
                && entries().any(|entry| entry > 0.0);
            return picks.then_some(if is_binary { Marking::Usable } else { Marking::ZeroWeights });
        }
        // Many lists of flags are no mask, such as `is_thinking`. So with no help from the name, the ones must be a
        // single run, and the log-probs on one side of it must look like padding.
        let ones = is_binary.then(|| span(entries().map(|entry| entry == 1.0)))??;
        let is_one_run = entries().filter(|&entry| entry == 1.0).count() == ones.len();
        // A lone 1 after zeros likelier marks the end, as `is_eos` does.
        let is_padded = self.is_filled_from(ones.end) || (ones.len() > 1 && self.is_filled(0..ones.start, ones.start));
        (is_one_run && is_padded).then_some(Marking::Usable)
    }

    fn marking_by_count(self, class: Lookalike, count: &Value) -> Option<Marking> {
        let length = match count {
            // Too large for its type of float to hold exactly.
            Value::Float(length) if length.fract() == 0.0 && *length > 0.0 => *length as usize,
            other => other.as_length()?,
        };
        // The response may start anywhere in the row, and a length may count only the mask's ones.
        let active = span(self.active.iter().map(|&entry| entry == 1))?;
        let excludes_active = active.len() > length && count_active(self.active) != length;
        (excludes_active && (class == Lookalike::Length || self.is_filled_from(length))).then_some(Marking::Usable)
    }

    /// Whether the log-probs look like a response of `length` tokens and then padding.
    fn is_filled_from(self, length: usize) -> bool {
        length > 0 && self.is_filled(length..self.active.len(), length - 1)
    }

    /// Whether each side has one value throughout `tokens`, and the `neighbour` next to them has other values.
    /// A sure model's zeros look the same, but their token ids vary.
    fn is_filled(self, run: Range<usize>, neighbour: usize) -> bool {
        let mut tokens = run.clone();
        let pair = |token: usize| self.sides.map(|side| side.number(0, token).to_bits());
        let Some(filler) = tokens.next().map(pair) else { return false };
        // One token is trivially constant. It looks like padding only if both sides have the same value there.
        let is_telling = !tokens.is_empty() || filler[0] == filler[1];
        is_telling && pair(neighbour) != filler && tokens.all(|token| pair(token) == filler) && !(self.ids_vary)(run)
    }
}

pub(super) fn count_active(mask: &[u8]) -> usize {
    mask.iter().filter(|&&entry| entry == 1).count()
}

/// The positions from the first flag that is set to the last. `None` if none is.
fn span(mut flags: impl DoubleEndedIterator<Item = bool> + ExactSizeIterator + Clone) -> Option<Range<usize>> {
    Some(flags.clone().position(|is_set| is_set)?..flags.rposition(|is_set| is_set)? + 1)
}
