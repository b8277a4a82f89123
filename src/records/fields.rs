//! The fields that records hold, and the names that a trainer gives them.

use super::FieldName;
use crate::{Error, Result};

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
    /// An empty `source` says that there is none.
    pub fn rename(&mut self, field: &str, source: &str) -> Result<()> {
        let Some(&known) = Field::ALL.iter().find(|known| known.name() == field) else {
            let names: Vec<_> = Field::ALL.iter().map(|known| known.name()).collect();
            let form = "the standard name comes first, as in mask=action_mask";
            return Err(Error::Argument(format!("{field:?} is not a field ({form}). Fields: {}", names.join(", "))));
        };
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
    pub(crate) fn likeliest<'n>(&self, field: Field, present: &'n [FieldName]) -> Option<&'n str> {
        let letters = |name: &str| name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
        let free = present.iter().filter(|found| !found.is_null && !self.is_taken(&found.name));
        let mut free: Vec<_> = free.map(|found| (letters(&found.name), found.name.as_str())).collect();
        free.retain(|(letters, _)| field != Field::Student || !letters.contains("teacher"));
        free.sort_by_key(|(letters, _)| letters.len());
        let standard = letters(field.name());
        let mut hints = std::iter::once(standard.as_str()).chain(field.hints().iter().copied());
        hints.find_map(|hint| free.iter().find(|(letters, _)| letters.contains(hint))).map(|&(_, name)| name)
    }
}
