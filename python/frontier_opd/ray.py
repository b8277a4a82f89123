"""Scores and frontiers of Ray Data datasets, with the bits of one process however the rows are split.

Needs the `ray` extra. A row is one response, with the fields of a rollout file as its columns. Each block goes through
the readers of `read_rollouts`, so the same rules hold.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import pyarrow as pa

from . import _native
from ._accept import Origin
from ._arrays import OnInvalid
from ._columns import count, floats
from ._frontier import Candidate, SelectRules
from ._inputs import Allowed, Reading, from_rows
from ._scores import Status
from ._table import Rollouts

if TYPE_CHECKING:
    from ray.data import Dataset

__all__ = ["gather", "response_scores", "select_frontier"]

_EVIDENCE = "frontier_opd_evidence"
_ADDED = ("disagreement", "agreement", "tokens", "status", _EVIDENCE)
_STATUS_NAMES = [status.name.lower() for status in Status]
_IDS = ("task", "state", "trajectory")


def response_scores(
    dataset: Dataset, *, fields: Mapping[str, str] | None = None, on_invalid: OnInvalid = "raise"
) -> Dataset:
    """Adds the columns `disagreement`, `agreement`, `tokens` and `status`, a name such as "ok". Lazy.

    It also adds `frontier_opd_evidence`, from which `select_frontier` runs the guard.

    Args:
        dataset: Has `student_logp`, `teacher_logp` and perhaps `mask`, as list or tensor columns.
        fields: Your own column names, such as `{"mask": "action_mask"}`. "" says there is none.
        on_invalid: "skip" gives an invalid response its status instead of failing the job.
    """
    reading = Reading(needs="scores", fields=_without(fields, "disagreement"), on_invalid=on_invalid)
    _native.score_block(_block(pa.table({}), reading), reading)  # Refuses a bad option now, not in a worker.

    def score_responses(table: Any) -> Any:
        for name in _ADDED:
            if name in table.column_names:
                raise ValueError(f"there is already a column {name!r}: rename it or drop it first")
        (*scores, status), evidence = _native.score_block(_block(table, reading), reading)
        added = [*map(pa.array, scores), pa.array(_STATUS_NAMES).take(status), pa.array(evidence, pa.large_string())]
        for name, column in zip(_ADDED, added, strict=True):
            table = table.append_column(name, column)
        return table

    return dataset.map_batches(score_responses, batch_format="pyarrow", batch_size=None)


def select_frontier(
    scored: Dataset,
    *,
    fields: Mapping[str, str] | None = None,
    single_task: bool = False,
    assume_eligible: bool = False,
    allow_suspect: Allowed = False,
    partitions: int = 1,
    budget: int = 4,
    bridge_horizon: int = 1,
    continuation_horizon: int = 3,
    min_score: float | None = None,
) -> Dataset:
    """Runs the guard, and then `frontier_opd.select_frontier`, over a scored dataset. Lazy; no token is shuffled.

    The result has a row for each chosen state, with the fields of `Candidate` but `row`, in no set order.
    `partitions` shares the tasks among that many workers, each of which guards its own; with 1, the guard sees all, as
    it does for files. The arguments before it are those of `read_rollouts`.
    """
    reading = Reading(
        fields=_without(fields, "disagreement"),
        single_task=single_task,
        assume_eligible=assume_eligible,
        allow_suspect=allow_suspect,
    )
    rules = SelectRules(budget, bridge_horizon, continuation_horizon, min_score)
    _native.Table.gather([], reading).select(rules, None)  # Refuses a bad option now, not after the shuffle.
    if count("partitions", partitions) == 0:
        raise ValueError("partitions must be at least 1")

    def select_among(block: Any) -> Any:
        table = _native.Table.gather(block["response"].to_pylist() if len(block) else [], reading)
        return _frontier_block(list(map(Candidate._make, table.select(rules, None))))

    visits = _visits(scored, reading, (fields or {}).get("disagreement", "disagreement"), needs_evidence=False)
    visits = visits.repartition(partitions, keys=["task"] if partitions > 1 else None)
    return visits.map_batches(select_among, batch_format="pyarrow", batch_size=None)


def gather(
    scored: Dataset,
    *,
    needs: Literal["ids", "states"] = "states",
    fields: Mapping[str, str] | None = None,
    single_task: bool = False,
    assume_eligible: bool = False,
    on_invalid: OnInvalid = "raise",
    allow_suspect: Allowed = False,
) -> Rollouts:
    """Brings what `response_scores` found to this process, without the tokens, and runs the guard.

    The result selects, and accepts trials, as that of `read_rollouts` does. Its rows are in the order of their ids.
    The arguments are those of `read_rollouts`; `on_invalid` is for the trials.
    """
    reading = Reading(
        needs=needs,
        fields=dict(fields or {}),
        single_task=single_task,
        assume_eligible=assume_eligible,
        on_invalid=on_invalid,
        allow_suspect=allow_suspect,
    )
    _native.Table.gather([], reading)  # Refuses a bad option now, not in a worker.
    visits = _visits(scored, reading, "disagreement", needs_evidence=True)
    blocks: Iterable[Any] = visits.iter_batches(batch_format="pyarrow", batch_size=None)
    responses = [response for block in blocks if len(block) for response in block["response"].to_pylist()]
    if not responses:
        raise ValueError("the dataset has no responses in it")
    return Rollouts(Origin(_native.Table.gather(responses, reading), reading), None, None)


def _visits(scored: Dataset, reading: Reading, score_name: str, *, needs_evidence: bool) -> Dataset:
    """Each row as a key for its task, and the text that `Table.gather` takes."""
    # By now the columns of tokens may have been dropped.
    of_tokens = Reading().per_token_sources()
    reading = replace(reading, fields=_without(reading.fields, "lengths", *of_tokens))

    def keep_visits(block: Any) -> Any:
        names, rows = block.column_names, len(block)
        for name in [score_name, _EVIDENCE] if needs_evidence else [score_name]:
            if rows and name not in names:
                raise ValueError(f"no column {name!r}: pass the dataset through response_scores first")
        disagreement = floats(score_name, block[score_name]).tolist() if rows else []
        evidence = block[_EVIDENCE].to_pylist() if _EVIDENCE in names else [None] * rows
        tasks, responses = _native.label_block(_block(block, reading), disagreement, evidence, reading)
        return pa.table({"task": pa.array(tasks, pa.string()), "response": pa.array(responses, pa.large_string())})

    return scored.map_batches(keep_visits, batch_format="pyarrow", batch_size=None)


def _without(fields: Mapping[str, str] | None, *names: str) -> dict[str, str]:
    return {name: source for name, source in (fields or {}).items() if name not in names}


def _block(table: Any, reading: Reading) -> _native.Input:
    # Ray pickles the cells of a column that Arrow has no type for, and only Python can read those.
    if any(getattr(kind, "extension_name", None) == "ray.data.arrow_pickled_object" for kind in table.schema.types):
        return from_rows(table.to_pylist(), "a block", "rollouts", reading)
    return _native.Input.arrow("a block", table.__arrow_c_stream__())


def _frontier_block(chosen: list[Candidate]) -> Any:
    columns = {name: [getattr(one, name) for one in chosen] for name in Candidate._fields if name != "row"}
    return pa.table({name: _column(name, values) for name, values in columns.items()})


def _column(name: str, values: list[Any]) -> Any:
    if name == "score":
        return pa.array(values, pa.float64())
    if name in _IDS and all(isinstance(value, str) for value in values):
        return pa.array(values, pa.string())
    for kind, fitting in (pa.int64(), range(-(2**63), 2**63)), (pa.uint64(), range(2**64)):
        if all(isinstance(value, int) and value in fitting for value in values):
            return pa.array(values, kind)
    # No Arrow type holds both "a" and the task 0 that `single_task` gives, so Ray keeps such ids as Python's objects.
    from ray.data.extensions import ArrowPythonObjectArray

    return ArrowPythonObjectArray.from_objects(values)
