//! The rules about a trial: its start, its three flags, and its two lists of responses.

use serde::{Deserialize, Serialize};

use super::{Field, Judged, Name, Reader, Record, Value};
use crate::TurnId;
use crate::base::place::{Place, TrialStage};

/// One trial, with each of its responses read as an `R`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trial<R> {
    /// Where it is.
    pub place: Place,
    /// The task.
    pub task: Name,
    /// The trajectory that was replayed.
    pub trajectory: Name,
    /// The turn at which the teacher took over.
    pub turn: i64,
    /// The replay reached the same state.
    pub replay_succeeded: bool,
    /// The episode was still running after the bridge.
    pub nonterminal_handoff: bool,
    /// The student played all H turns with legal actions.
    pub continuation_complete: bool,
    /// The teacher's responses.
    pub bridge: Vec<R>,
    /// The student's responses after them.
    pub continuation: Vec<R>,
}

impl<R> Trial<R> {
    /// The turn of the rollouts that the trial starts at.
    pub fn start(&self) -> TurnId<'_> {
        TurnId::new(self.task.id(), self.trajectory.id(), self.turn)
    }
}

fn has(record: &dyn Record, field: Field) -> bool {
    !matches!(record.value(field), Ok(None))
}

/// Whether this is a trial, and not a response.
pub(crate) fn is_trial(record: &dyn Record) -> bool {
    !has(record, Field::Student) && (has(record, Field::ReplaySucceeded) || has(record, Field::Bridge))
}

impl Reader<'_> {
    /// Reads the record as a trial. `read` is given each of its responses, the bridge's first.
    pub fn trial<R>(&self, mut read: impl FnMut(Reader) -> Judged<R>) -> Judged<Trial<R>> {
        if has(self.record, Field::Student) && !has(self.record, Field::Bridge) {
            return Err(self.place.fault("this is a response, where a trial was expected: trials come last"));
        }
        let (task, trajectory, turn) = (self.task()?, self.required(Field::Trajectory)?, self.required(Field::Turn)?);
        let replay_succeeded = self.required(Field::ReplaySucceeded)?;
        let nonterminal_handoff = self.required(Field::NonterminalHandoff)?;
        Ok(Trial {
            place: self.place.clone(),
            task,
            trajectory,
            turn,
            replay_succeeded,
            nonterminal_handoff,
            continuation_complete: self.required(Field::ContinuationComplete)?,
            bridge: self.part(TrialStage::Bridge, replay_succeeded, &mut read)?,
            continuation: self.part(TrialStage::Continuation, replay_succeeded && nonterminal_handoff, &mut read)?,
        })
    }

    /// A part that was never played may be absent.
    fn part<R>(
        &self,
        part: TrialStage,
        was_played: bool,
        read: &mut impl FnMut(Reader) -> Judged<R>,
    ) -> Judged<Vec<R>> {
        let field = if part == TrialStage::Bridge { Field::Bridge } else { Field::Continuation };
        let records = match self.value(field)? {
            None if was_played => return Err(self.missing(field)),
            None | Some(Value::Null) => return Ok(Vec::new()),
            Some(value) => {
                self.record.records(field).ok_or_else(|| self.wrong(field, "a list of responses", &value))?
            }
        };
        let mut responses = Vec::new();
        for (record, step) in records.into_iter().zip(0..) {
            let place = &Place { part: Some((part, step)), ..self.place.clone() };
            let record = record.map_err(|cause| place.fault(cause))?;
            responses.push(read(Reader { rules: self.rules, record: &*record, place })?);
        }
        Ok(responses)
    }
}
