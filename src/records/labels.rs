//! The rules about what a record says besides its tokens: ids, state and flags.

use serde::{Deserialize, Serialize};

use super::value::FromValue;
use super::{Field, Judged, Needs, Reader, Value};
use crate::{Cause, Fault, Id, TurnId, state_key};

/// An [`Id`] that owns its text.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Name {
    /// An integer.
    Integer(i64),
    /// An integer above `i64::MAX`, such as a hash.
    Large(u64),
    /// Text.
    Text(Box<str>),
}

impl Name {
    /// The borrowed form.
    pub fn id(&self) -> Id<'_> {
        match self {
            Self::Integer(value) => (*value).into(),
            Self::Large(value) => (*value).into(),
            Self::Text(text) => (**text).into(),
        }
    }
}

impl FromValue for Name {
    const EXPECTED: &str = "text or an exact integer of up to 64 bits";

    fn from_value(value: &Value) -> Option<Self> {
        match *value {
            Value::Text(ref text) => Some(Self::Text(text.as_ref().into())),
            Value::Integer(n) => n.try_into().map(Self::Integer).or(n.try_into().map(Self::Large)).ok(),
            _ => None,
        }
    }
}

/// A response's ids, state and flags. Those that [`Needs`] asks for are always there.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Labels {
    /// The task.
    pub task: Option<Name>,
    /// The trajectory.
    pub trajectory: Option<Name>,
    /// The turn.
    pub turn: Option<i64>,
    /// The state, or the [`state_key`] of the observation and actions.
    pub state: Option<Name>,
    /// Whether the turn's actions were legal.
    pub valid_actions: Option<bool>,
    /// Whether the history before the turn can be replayed.
    pub replayable_prefix: Option<bool>,
    /// The turns that the trajectory has from here on.
    pub remaining_turns: Option<u64>,
}

impl Labels {
    /// The task, trajectory and turn, if all three are given.
    pub fn id(&self) -> Option<TurnId<'_>> {
        Some(TurnId::new(self.task.as_ref()?.id(), self.trajectory.as_ref()?.id(), self.turn?))
    }
}

/// The one fault to report of a record's labels: the first that is wrong or, failing that, the first that is absent.
#[derive(Default)]
struct WorstFault(Option<Box<Fault>>);

impl WorstFault {
    fn note<T>(&mut self, label: Judged<T>) -> Option<T> {
        let is_absent = |fault: &Fault| matches!(fault.cause, Cause::MissingLabel { .. });
        match label {
            Ok(label) => return Some(label),
            Err(fault) if self.0.as_deref().is_none_or(|held| is_absent(held) && !is_absent(&fault)) => {
                self.0 = Some(fault);
            }
            Err(_) => {}
        }
        None
    }
}

impl Reader<'_> {
    /// The task, trajectory and turn, where they are given and can be read, and what is wrong if one cannot.
    pub fn given_ids(&self) -> (Labels, Option<Box<Fault>>) {
        let mut worst = WorstFault::default();
        let labels = Labels {
            task: worst.note(self.optional(Field::Task)).flatten(),
            trajectory: worst.note(self.optional(Field::Trajectory)).flatten(),
            turn: worst.note(self.optional(Field::Turn)).flatten(),
            ..Labels::default()
        };
        (labels, worst.0)
    }

    /// Every label that is wanted and can be read, and what is wrong if one cannot.
    pub fn labels(&self) -> (Labels, Option<Box<Fault>>) {
        let needs = self.rules.demands.needs;
        if needs == Needs::Scores {
            return self.given_ids();
        }
        let (mut labels, mut worst) = (Labels::default(), WorstFault::default());
        labels.task = worst.note(self.task());
        labels.trajectory = worst.note(self.required(Field::Trajectory));
        labels.turn = worst.note(self.required(Field::Turn));
        if needs == Needs::States {
            labels.state = worst.note(self.state());
            labels.valid_actions = worst.note(self.flag(Field::ValidActions));
            labels.replayable_prefix = worst.note(self.flag(Field::ReplayablePrefix));
            labels.remaining_turns = worst.note(self.optional(Field::RemainingTurns)).flatten();
        }
        (labels, worst.0)
    }

    /// A task that is given is never overridden: merging tasks would share their states.
    pub(super) fn task(&self) -> Judged<Name> {
        if self.rules.demands.single_task {
            return Ok(self.optional(Field::Task)?.unwrap_or(Name::Integer(0)));
        }
        self.required(Field::Task)
    }

    /// A flag that is given is never overridden either.
    fn flag(&self, field: Field) -> Judged<bool> {
        if self.rules.demands.assume_eligible {
            return Ok(self.optional(field)?.unwrap_or(true));
        }
        self.required(field)
    }

    /// The state, or else the key of the observation and its actions. A null state is empty, and so ineligible.
    fn state(&self) -> Judged<Name> {
        if let Some(state) = self.optional(Field::State)? {
            return Ok(state);
        }
        match self.value(Field::Observation)? {
            Some(Value::Text(observation)) => Ok(Name::Text(state_key(&observation, self.actions()?).into())),
            None if self.value(Field::State)?.is_none() => Err(self.missing(Field::State)),
            None | Some(Value::Null) => Ok(Name::Text("".into())),
            Some(other) => Err(self.wrong(Field::Observation, "text", &other)),
        }
    }

    fn actions(&self) -> Judged<Vec<String>> {
        match self.value(Field::Actions)? {
            None if !self.rules.fields.is_waived(Field::Actions) => Err(self.missing(Field::Actions)),
            None | Some(Value::Null) => Ok(Vec::new()),
            Some(value) => {
                self.record.texts(Field::Actions).ok_or_else(|| self.wrong(Field::Actions, "a list of texts", &value))
            }
        }
    }
}
