"""Trinity-RFT's experiences."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .._arrays import to_numpy
from ._logprobs import LogProbs
from ._objects import required


def from_trinity(experiences: Iterable[Any]) -> LogProbs:
    """Read Trinity-RFT `Experience`s, one row each. A truncated prompt gives an `empty` row.

    Where an experience is a whole trajectory, `LogProbs.turns` gives its turns.
    """
    batch = LogProbs([], [], [])
    for row, experience in enumerate(experiences):
        place = f"experience {row}"
        student, mask = required(experience, "logprobs", place), required(experience, "action_mask", place)
        # A workflow need not ask the teacher about a placeholder, and no value of one is read.
        is_placeholder = not to_numpy("action_mask", mask).any()
        batch.student.append(student)
        batch.teacher.append(student if is_placeholder else required(experience, "teacher_logprobs", place))
        batch.mask.append(mask)
    return batch


def trinity_ids(experiences: Iterable[Any]) -> dict[str, list[Any]]:
    """Return the `task`, `trajectory` and `turn` of Trinity-RFT `Experience`s.

    A task is named `"batch/task"`, because `eid.task` starts again from 0 in each batch.
    """
    ids = [required(experience, "eid", f"experience {row}") for row, experience in enumerate(experiences)]
    batch, task, run, step = (
        [required(eid, name, "an eid") for eid in ids] for name in ("batch", "task", "run", "step")
    )
    return {"task": list(map("{}/{}".format, batch, task)), "trajectory": run, "turn": step}
