//! The fields that records hold, and the names that a trainer gives them.

use super::FieldName;
use crate::{Error, Result, Setting};

macro_rules! fields {
    ($($variant:ident $name:literal [$($hint:literal),*],)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Field { $($variant),* }

        impl Field {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            /// Parts of the names that trainers use for this field, the likeliest first.
            const fn hints(self) -> &'static [&'static str] {
                match self { $(Self::$variant => &[$($hint),*]),* }
            }
        }
    };
}

fields! {
    Student "student_logp" ["studentlog", "studentlp", "rolloutlog", "oldlog", "logprob", "logp", "student"],
    Teacher "teacher_logp" ["teacherlog", "teacherlp", "reflog", "teacher"],
    Mask "mask" ["mask"],
    Task "task" ["task", "problem", "promptid", "group", "uid"],
    Trajectory "trajectory" ["traj", "episode", "rolloutid", "run", "sample"],
    Turn "turn" ["turn", "step"],
    State "state" ["state", "anchor", "obs"],
    Observation "observation" ["obs"],
    Actions "actions" ["admissible", "actions"],
    ValidActions "valid_actions" ["valid", "legal"],
    ReplayablePrefix "replayable_prefix" ["replay"],
    RemainingTurns "remaining_turns" ["remaining"],
    TokenIds "token_ids" [],
    StudentTokenIds "student_token_ids" [],
    TeacherTokenIds "teacher_token_ids" [],
    TokenTexts "token_texts" [],
    Action "action" [],
    Success "success" ["won"],
    Lengths "lengths" ["len"],
    Offsets "offsets" ["offset", "cuseq"],
    ReplaySucceeded "replay_succeeded" ["replay"],
    NonterminalHandoff "nonterminal_handoff" ["handoff"],
    ContinuationComplete "continuation_complete" ["complete"],
    Bridge "bridge" ["bridge"],
    Continuation "continuation" ["continuation"],
}

pub(crate) const FIELDS: usize = Field::ALL.len();

impl Field {
    /// The fields that are lists with an entry for each token.
    pub const PER_TOKEN: [Self; 7] = [
        Self::Student,
        Self::Teacher,
        Self::Mask,
        Self::TokenIds,
        Self::StudentTokenIds,
        Self::TeacherTokenIds,
        Self::TokenTexts,
    ];

    /// The fields that only trials have.
    pub const OF_TRIALS: [Self; 5] =
        [Self::ReplaySucceeded, Self::NonterminalHandoff, Self::ContinuationComplete, Self::Bridge, Self::Continuation];

    /// Whether the field is a list of numbers or texts, and so may be gathered from a list of objects.
    fn is_plain_list(self) -> bool {
        Self::PER_TOKEN.contains(&self) || self == Self::Actions
    }

    /// The setting that reads this field under `name`, for advice.
    pub(super) fn read_from(self, name: &str) -> Setting {
        Setting::Field { field: self.name(), name: name.into() }
    }
}

/// The step of a name that stands for each item of a list, with the dots around it.
const EACH: &str = ".*.";

/// Splits `content.*.logprob` into the list's name, and the name within each of its items. Most names have no such part.
pub(crate) fn split_at_each(name: &str) -> (&str, Option<&str>) {
    name.split_once(EACH).map_or((name, None), |(list, within_items)| (list, Some(within_items)))
}

/// The name with its last list index made `*`, if it has one before its last step.
fn for_each_item(name: &str) -> Option<String> {
    let mut steps: Vec<&str> = name.split('.').collect();
    let is_index = |step: &&str| step.parse::<usize>().is_ok();
    let index = steps[..steps.len() - 1].iter().rposition(is_index).filter(|&index| index > 0)?;
    steps[index] = "*";
    Some(steps.join("."))
}

/// The name under which each field is read. By default, its own.
///
/// ```
/// let mut fields = frontier_opd::io::Fields::default();
/// fields.rename("mask", "action_mask")?;
/// fields.rename("turn", "eid.step")?;
/// assert!(fields.rename("tern", "step").is_err());
/// # Ok::<(), frontier_opd::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Fields {
    renamed: [Option<String>; FIELDS],
}

impl Fields {
    /// Reads `field` from `source`, with dots for nested fields and list indices, as in `output.1.logprobs`.
    /// A `*` makes a list from each item of another, as in `content.*.logprob`. An empty `source` says that there is none.
    pub fn rename(&mut self, field: &str, source: &str) -> Result<()> {
        let Some(&known) = Field::ALL.iter().find(|known| known.name() == field) else {
            let names: Vec<_> = Field::ALL.iter().map(|known| known.name()).collect();
            let form = "the standard name comes first, as in mask=action_mask";
            return Err(Error::Argument(format!("{field:?} is not a field ({form}). Fields: {}", names.join(", "))));
        };
        match source.split('.').filter(|&step| step == "*").count() {
            0 => {}
            1 if known.is_plain_list() && source.contains(EACH) => {}
            _ => {
                let rule = "a `*` stands once, between two names, and only in the name of a list such as student_logp";
                return Err(Error::Argument(format!("{field} cannot be read from {source:?}: {rule}")));
            }
        }
        match self.renamed[known as usize].replace(source.into()) {
            Some(other) if other != source => {
                Err(Error::Argument(format!("{field} cannot be read from both {other:?} and {source:?}")))
            }
            _ => Ok(()),
        }
    }

    /// Each field's standard name, and the name under which it is read. That is empty if there is none.
    pub fn sources(&self) -> impl Iterator<Item = (&'static str, &str)> {
        Field::ALL.iter().map(|&field| (field.name(), self.source(field)))
    }

    /// The names under which the lists with an entry for each token are read.
    pub fn per_token_sources(&self) -> impl Iterator<Item = &str> {
        Field::PER_TOKEN.into_iter().map(|field| self.source(field))
    }

    /// The name to look for, which is empty if there is none.
    pub(crate) fn source(&self, field: Field) -> &str {
        self.renamed[field as usize].as_deref().unwrap_or(field.name())
    }

    /// Whether the caller has named a source, which must then exist: a misspelt one would go unnoticed.
    pub(crate) fn is_renamed(&self, field: Field) -> bool {
        self.renamed[field as usize].as_ref().is_some_and(|source| !source.is_empty())
    }

    /// Whether the caller has said that there is no such field.
    pub(crate) fn is_waived(&self, field: Field) -> bool {
        self.source(field).is_empty()
    }

    /// Whether some field is read under this name.
    pub(crate) fn is_taken(&self, name: &str) -> bool {
        Field::ALL.iter().any(|&field| self.source(field) == name)
    }

    /// Which of a record's fields is most likely to be `field` under another name.
    pub(crate) fn likeliest(&self, field: Field, present: &[FieldName]) -> Option<String> {
        let mut free = self.candidates(field, present);
        free.retain(|name| field != Field::Student || !letters(name).contains("teacher"));
        let standard = letters(field.name());
        let mut hints = std::iter::once(standard.as_str()).chain(field.hints().iter().copied());
        hints.find_map(|hint| free.iter().find(|name| letters(name).contains(hint))).cloned()
    }

    /// Which of the fields `inside` a side's source holds its log-probs, if the source itself does not.
    pub(super) fn likeliest_inside(&self, side: Field, inside: &[FieldName]) -> Option<String> {
        self.candidates(side, inside).into_iter().find(|name| ends_in_log_probs(name))
    }

    /// The names under which `field` could be read, and that no field is read under. The plainest come first.
    fn candidates(&self, field: Field, present: &[FieldName]) -> Vec<String> {
        let as_source = |found: &FieldName| match for_each_item(&found.name) {
            Some(gathered) if field.is_plain_list() && !found.is_list => gathered,
            _ => found.name.clone(),
        };
        let mut names: Vec<_> = present.iter().filter(|found| !found.is_null).map(as_source).collect();
        names.retain(|name| !self.is_taken(name));
        // In a chat server's `logprobs.content`, every field has the word in its name, but only one ends with it.
        let is_side = matches!(field, Field::Student | Field::Teacher);
        names.sort_by_cached_key(|name| (is_side && !ends_in_log_probs(name), letters(name).len()));
        names
    }
}

fn letters(name: &str) -> String {
    name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "")
}

/// Whether the last step of a dotted name speaks of log-probs.
fn ends_in_log_probs(name: &str) -> bool {
    letters(name.rsplit('.').next().unwrap_or(name)).contains("logp")
}
