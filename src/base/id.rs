//! Names of tasks, trajectories, states and turns.

use std::fmt;

/// The name of a task, trajectory or state: an integer or borrowed text.
///
/// Integers order by value and come before all text, which orders by bytes. `1` and `"1"` differ.
///
/// ```
/// use frontier_opd::Id;
///
/// assert!(Id::from(9) < Id::from(10));
/// assert!(Id::from("10") < Id::from("9"));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id<'a>(Repr<'a>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Repr<'a> {
    Signed(i64),
    /// Only values above `i64::MAX`, so that each integer has one form and the derived order holds.
    Large(u64),
    Text(&'a str),
}

impl<'a> Id<'a> {
    /// The text, if it is text.
    pub fn as_str(self) -> Option<&'a str> {
        match self.0 {
            Repr::Text(text) => Some(text),
            _ => None,
        }
    }

    /// The integer, if it is one.
    pub fn as_integer(self) -> Option<i128> {
        match self.0 {
            Repr::Signed(value) => Some(value.into()),
            Repr::Large(value) => Some(value.into()),
            Repr::Text(_) => None,
        }
    }
}

impl From<i32> for Id<'_> {
    fn from(value: i32) -> Self {
        Self(Repr::Signed(value.into()))
    }
}

impl From<i64> for Id<'_> {
    fn from(value: i64) -> Self {
        Self(Repr::Signed(value))
    }
}

impl From<u64> for Id<'_> {
    fn from(value: u64) -> Self {
        Self(i64::try_from(value).map_or(Repr::Large(value), Repr::Signed))
    }
}

impl<'a> From<&'a str> for Id<'a> {
    fn from(text: &'a str) -> Self {
        Self(Repr::Text(text))
    }
}

/// Text is quoted and escaped, so it is safe to print to a terminal.
impl fmt::Display for Id<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Repr::Signed(value) => write!(f, "{value}"),
            Repr::Large(value) => write!(f, "{value}"),
            Repr::Text(text) => write!(f, "{text:?}"),
        }
    }
}

impl serde::Serialize for Id<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Repr::Signed(value) => serializer.serialize_i64(value),
            Repr::Large(value) => serializer.serialize_u64(value),
            Repr::Text(text) => serializer.serialize_str(text),
        }
    }
}

/// One turn of one trajectory of one task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
pub struct TurnId<'a> {
    /// The task.
    pub task: Id<'a>,
    /// The trajectory, within the task.
    pub trajectory: Id<'a>,
    /// The turn's number. Consecutive turns differ by 1.
    pub turn: i64,
}

impl<'a> TurnId<'a> {
    /// Names a turn.
    pub fn new(task: impl Into<Id<'a>>, trajectory: impl Into<Id<'a>>, turn: i64) -> Self {
        Self { task: task.into(), trajectory: trajectory.into(), turn }
    }

    /// Whether `next` is the turn right after this one, given that both are of one task.
    pub(crate) fn precedes(&self, next: &Self) -> bool {
        self.trajectory == next.trajectory && self.turn.checked_add(1) == Some(next.turn)
    }
}

impl fmt::Display for TurnId<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "task {}, trajectory {}, turn {}", self.task, self.trajectory, self.turn)
    }
}
