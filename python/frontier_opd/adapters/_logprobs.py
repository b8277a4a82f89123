"""What the trainers' adapters return."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from .._arrays import to_numpy
from .._columns import Column, one_each
from .._ragged import matching_rows, rows_of


class LogProbs(NamedTuple):
    """One row a response, in the order of the arguments of `response_scores`."""

    student: Any
    """The student's log-probs."""
    teacher: Any
    """The teacher's log-probs of the same tokens."""
    mask: Any
    """1 for each token that the student generated."""

    def columns(self, **fields: Column) -> dict[str, Any]:
        """The rows as `read_rollouts` and `check` take them, with `fields` such as `task` and `state` beside them."""
        return {"student_logp": self.student, "teacher_logp": self.teacher, "mask": self.mask, **fields}

    def spans(self) -> list[tuple[int, int, int]]:
        """`(row, start, end)` of each turn, for rows that are whole trajectories. A turn is a run of active tokens.

        A row with no active token gives one empty span, so that no row goes missing.
        """
        spans = []
        for row, mask in enumerate(rows_of("mask", self.mask)):
            edges = np.flatnonzero(np.diff(to_numpy("mask", mask) != 0, prepend=False, append=False)).tolist() or [0, 0]
            spans += [(row, start, end) for start, end in zip(edges[::2], edges[1::2], strict=True)]
        return spans

    def turns(self, *, turn: Column = 0, **fields: Column) -> dict[str, Any]:
        """`columns` for rows that are whole trajectories: each of `spans` becomes a response.

        Each of `fields` has one value a row, which its turns share. A row's turns are numbered from its `turn`.
        """
        sides, lengths = matching_rows(*self)
        spans, rows = self.spans(), len(lengths)
        columns = {name: [side[row][start:end] for row, start, end in spans] for name, side in sides.items()}
        for name, values in (fields | {"turn": turn}).items():
            each = one_each(name, values, rows)
            columns[name] = [each[row] for row, _, _ in spans]
        earlier: Counter[int] = Counter()
        for number, (row, _, _) in enumerate(spans):
            columns["turn"][number] = columns["turn"][number] + earlier[row]
            earlier[row] += 1
        return columns
