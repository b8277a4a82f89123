"""Checks the tasks or the existing rollouts that a loop starts from, before any turn is spent."""

from __future__ import annotations

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import InvalidResponseError, Rollouts, read_rollouts, select_frontier
from .options import Options
from .plain import Id, Row, as_id, as_json
from .protocols import RESERVED, Response

_OF_THE_READERS = (
    "Of the readers' arguments, the loop takes only on_invalid and allow_suspect, in its Options. "
    "In place of any other, change the rows."
)


def task_names(tasks: Iterable[Id], options: Options) -> list[Id]:
    """Return the tasks as a file will hold them."""
    if isinstance(tasks, str):
        raise TypeError("tasks must be a collection of tasks, not one string")
    names = [as_id(task, "a task") for task in tasks]
    if repeated := [task for task, count in Counter(names).items() if count > 1]:
        raise ValueError(f"task {repeated[0]!r} is given twice; for more rollouts of it, raise trajectories")
    if isinstance(tasks, (set, frozenset)):  # Its order differs from one process to the next.
        names.sort(key=lambda task: (isinstance(task, str), task))
    if names:  # The readers refuse some names together, such as 1 and "1". Ask them now, with a turn of no tokens each.
        empty: Row = {"trajectory": 0, "turn": 0, "student_logp": [], "teacher_logp": []}
        read_rollouts([empty | {"task": task} for task in names], needs="ids", allow_suspect=options.allow_suspect)
    return names


def adopt(rollouts: Iterable[Mapping[str, Any]], options: Options) -> list[Row]:
    """Copy existing rollouts, with their ids and states as the readers take them. A replay needs each `action`."""
    if isinstance(rollouts, (str, os.PathLike, Rollouts)):
        raise TypeError("rollouts must be dicts: for a file, read_rollouts(path, keep_records=True).records")
    rows = []
    for number, given in enumerate(rollouts):
        try:
            rows.append(as_json(given))
            response_of(rows[-1])
        except (TypeError, ValueError) as error:
            raise ValueError(f"rollouts, row {number}: {error}") from None
    if rows:
        try:
            read = read_rollouts(rows, on_invalid=options.on_invalid, allow_suspect=options.allow_suspect)
        except InvalidResponseError:
            raise
        except ValueError as error:
            raise ValueError(f"{error}\n{_OF_THE_READERS}") from None
        select_frontier(read.scores.disagreement, **read.visits)  # It refuses a repeated turn.
        for name in ("task", "trajectory", "turn", "state"):
            for row, value in zip(rows, read.visits[name], strict=True):
                row[name] = value
    return rows


def response_of(row: Row) -> Response:
    """Return what the models see of a turn of rollouts that the loop did not collect."""
    if row.get("action") is None:
        raise ValueError("it has no action")
    fields = {name: value for name, value in row.items() if name not in RESERVED}
    if row.get("token_ids") is None:
        return Response(row["action"], (), fields=fields)
    token_ids, logp = unpadded(row, "token_ids"), unpadded(row, "student_logp")
    if logp and len(token_ids) != len(logp):
        raise ValueError(f"it has {len(token_ids)} token_ids for {len(logp)} log-probs")
    return Response(row["action"], token_ids, unpadded(row, "mask") or None, fields=fields)


def unpadded(row: Row, name: str) -> list[Any]:
    """Return one of a row's per-token lists, cut where its `lengths` shows padding. A missing list is empty."""
    values, width = list(row.get(name) or ()), len(row.get("student_logp") or ())
    length = width if row.get("lengths") is None else int(np.asarray(row["lengths"]).item())
    return values[:length] if length < width else values


def digest(rollouts: Sequence[Row]) -> str:
    """Return a hash by which a resumed run knows its existing rollouts."""
    hashed = hashlib.sha256()
    for row in rollouts:
        hashed.update(json.dumps(row, sort_keys=True).encode())
    return hashed.hexdigest()
