//! What is wrong with a user's records: where, why, and what to do about it.

use std::fmt;

use super::advice::{Advice, Setting, Wording};
use super::place::Place;
use super::text::excerpt;
use crate::{Error, Side, Status};

/// Bad data in a file or in memory. It is the content of [`Error::Data`].
#[derive(Clone, Debug)]
pub struct Fault {
    /// Where it is.
    pub place: Place,
    /// What is wrong there.
    pub cause: Cause,
    /// Ways to go on, a sentence each.
    pub advice: Vec<Advice>,
}

/// What is wrong. A `name` is a field's name in the user's data, and tokens count from 0, masked ones included.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Cause {
    /// The data cannot be decoded, or contradicts itself, in the way described.
    #[error("{0}")]
    Malformed(String),
    /// Another program wrote to the file.
    #[error("the file changed while it was being read")]
    Changed,
    /// A batch with no response at all, which is what a failed export leaves.
    #[error("there are no responses in it{}", if *several_inputs { ", or in the others" } else { "" })]
    NoResponses { several_inputs: bool },
    /// The record lacks a field without which it cannot be read. `present` names those that it has.
    #[error("no field {name:?}. Fields here: {}", listed(present))]
    MissingField { name: String, present: Vec<String> },
    /// The record can be scored, but lacks an id, a state or a flag.
    #[error("no field {name:?}. Fields here: {}", listed(present))]
    MissingLabel { name: String, present: Vec<String> },
    /// A field holds the wrong kind of value.
    #[error("{name} must be {expected}, not {found}")]
    WrongValue { name: String, expected: &'static str, found: String },
    /// Another list of the response is not as long as the student's.
    #[error("unequal lengths: {student} has {tokens} tokens, but {name} has {entries}")]
    UnequalLengths { student: String, tokens: usize, name: String, entries: usize },
    /// A mask holds something other than 0 and 1.
    #[error("token {token}: {name} value {found} is neither 0 nor 1")]
    BadMask { name: String, token: usize, found: String },
    /// The `field`, a mask or lengths, is not given, but other fields look like it. Ignoring them could score padding.
    #[error("there {} no {field}, but there is {}", if field.ends_with('s') { "are" } else { "is" }, listed(lookalikes))]
    Unnamed { field: &'static str, lookalikes: Vec<String> },
    /// An active value cannot be a log-prob.
    #[error("token {token}: {side} log-prob {value} {}", status.explanation())]
    Invalid { token: usize, side: Side, value: f64, status: Status },
    /// The guard refuses data that scores without error. `kind` names the finding, such as `shifted_teacher`.
    #[error("{particulars}")]
    Suspect { kind: &'static str, particulars: String },
}

fn listed(names: &[String]) -> String {
    const MOST: usize = 40;
    let mut shown: Vec<_> = names.iter().take(MOST).map(|name| excerpt(name)).collect();
    shown.extend((names.len() > MOST).then(|| format!("and {} more", names.len() - MOST)));
    if shown.is_empty() { "none".into() } else { shown.join(", ") }
}

impl From<String> for Cause {
    fn from(description: String) -> Self {
        Self::Malformed(description)
    }
}

impl From<&str> for Cause {
    fn from(description: &str) -> Self {
        Self::Malformed(description.into())
    }
}

impl Place {
    pub(crate) fn fault(&self, cause: impl Into<Cause>) -> Box<Fault> {
        Box::new(Fault { place: self.clone(), cause: cause.into(), advice: Vec::new() })
    }

    pub(crate) fn error(&self, cause: impl Into<Cause>) -> Error {
        self.fault(cause).into()
    }
}

impl Fault {
    /// Adds a sentence of advice: `text`, and then any of `settings`.
    pub(crate) fn advise(mut self: Box<Self>, text: &str, settings: impl IntoIterator<Item = Setting>) -> Box<Self> {
        self.advice.push(Advice { text: text.into(), settings: settings.into_iter().collect() });
        self
    }

    /// The cause and the advice, without the place.
    pub(crate) fn particulars(&self, wording: Wording) -> String {
        let advice = self.advice.iter().filter_map(|advice| advice.worded(wording));
        std::iter::once(self.cause.to_string()).chain(advice).collect::<Vec<_>>().join(". ")
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.place, self.particulars(Wording::Rust))
    }
}

impl From<Box<Fault>> for Error {
    fn from(fault: Box<Fault>) -> Self {
        Self::Data(fault)
    }
}

impl Error {
    /// The message, with the settings that it suggests spelt as the reader would type them.
    ///
    /// ```
    /// use frontier_opd::Wording;
    /// use frontier_opd::io::{Input, read_rollouts};
    ///
    /// let rows = Input::json("rows", br#"{"student_logp": [1], "teacher_logp": [-1]}"#.to_vec());
    /// let error = read_rollouts(&[rows], &Default::default()).unwrap_err();
    /// assert!(error.worded(Wording::Flags).ends_with("--skip-invalid"));
    /// assert!(error.worded(Wording::Python).ends_with("on_invalid=\"skip\""));
    /// ```
    pub fn worded(&self, wording: Wording) -> String {
        match self {
            Self::Data(fault) => format!("{}: {}", fault.place, fault.particulars(wording)),
            other => other.to_string(),
        }
    }
}
