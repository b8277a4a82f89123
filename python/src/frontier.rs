//! Frontier selection.

use frontier_opd::{Candidate, Occurrence, SelectOptions};
use numpy::PyReadonlyArray1;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::column::{Column, Name, TurnIds, id_object};
use crate::error::{OrRaise, check_room};

/// `_frontier.SelectRules`.
#[derive(Clone, Copy, FromPyObject)]
pub struct SelectRules {
    budget: usize,
    bridge_horizon: usize,
    continuation_horizon: usize,
    min_score: Option<f64>,
}

impl SelectRules {
    /// The library's form.
    pub fn options(self) -> SelectOptions {
        let Self { budget, bridge_horizon, continuation_horizon, min_score } = self;
        SelectOptions { budget, bridge_horizon, continuation_horizon, min_score }
    }
}

/// The fields of each chosen candidate. `visits` is the state, `valid_actions`, `replayable_prefix` and
/// `remaining_turns`.
#[pyfunction]
pub fn select_frontier<'py>(
    py: Python<'py>,
    disagreement: PyReadonlyArray1<f64>,
    ids: [Bound<PyAny>; 3],
    visits: [Bound<PyAny>; 4],
    rules: SelectRules,
) -> PyResult<Vec<Bound<'py, PyTuple>>> {
    let disagreement = disagreement.as_slice()?;
    let rows = disagreement.len();
    check_room(rows, size_of::<Occurrence>())?;
    let ids = TurnIds::read(&ids, rows, "row")?;
    let state = Column::<Option<Name>>::read("state", &visits[0], rows, "row")?;
    let valid_actions = Column::read("valid_actions", &visits[1], rows, "row")?;
    let replayable_prefix = Column::read("replayable_prefix", &visits[2], rows, "row")?;
    let remaining_turns = Column::read("remaining_turns", &visits[3], rows, "row")?;
    let options = rules.options();
    let occurrence = |row: usize| Occurrence {
        id: ids.get(row),
        state: state[row].as_ref().map_or("".into(), Name::id),
        disagreement: disagreement[row],
        valid_actions: valid_actions[row],
        replayable_prefix: replayable_prefix[row],
        remaining_turns: remaining_turns[row],
    };
    let chosen = py.detach(|| frontier_opd::select_frontier(&(0..rows).map(occurrence).collect::<Vec<_>>(), &options));
    chosen.or_raise()?.into_iter().map(|candidate| candidate_fields(py, candidate)).collect()
}

/// The fields of the package's `Candidate`.
pub fn candidate_fields<'py>(py: Python<'py>, candidate: Candidate) -> PyResult<Bound<'py, PyTuple>> {
    let Candidate { task, rank, state, score, visits, trajectories, row, trajectory, turn } = candidate;
    let [task, state, trajectory] = [task, state, trajectory].map(|id| id_object(py, id));
    (task?, rank, state?, score, visits, trajectories, row, trajectory?, turn).into_pyobject(py)
}
