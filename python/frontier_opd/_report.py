"""The HTML report, from files, from memory or from the loop's results."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from . import _native
from ._arrays import OnInvalid
from ._columns import count
from ._files import _listed
from ._frames import is_a
from ._inputs import Data, Path, Paths, Reading, inputs

if TYPE_CHECKING:
    from .loop import LoopResult


@dataclass(frozen=True)
class _Batch:
    """Rollouts and trials that are not in a folder, with what a folder's other files would hold."""

    name: str
    rollouts: list[_native.Input]
    trials: list[_native.Input]
    run: str = "{}"
    frontier: str = ""
    verdicts: str = ""


@dataclass(frozen=True, kw_only=True)
class _Wishes:
    output: Path | None
    text: bool
    close: float | None
    budget: int | None
    min_score: float | None
    bridge_horizon: int | None
    continuation_horizon: int | None
    margin: float | None


def report(
    rollouts: Data | LoopResult | Iterable[Path | LoopResult],
    trials: Data = (),
    *,
    output: Path | None = None,
    text: bool = False,
    close: float | None = None,
    budget: int | None = None,
    min_score: float | None = None,
    bridge_horizon: int | None = None,
    continuation_horizon: int | None = None,
    margin: float | None = None,
    fields: Mapping[str, str] | None = None,
    meta: Paths = (),
    single_task: bool = False,
    assume_eligible: bool = False,
    on_invalid: OnInvalid = "raise",
) -> str:
    """`frontier-opd report`: returns one self-contained HTML page that shows the scores and decisions.

    A rule that is left out, from `budget` to `margin`, is the loop's where there was one, and otherwise the default.
    The last five arguments are those of `read_rollouts`.

    Args:
        rollouts: What `read_rollouts` takes; or a loop's folder or result; or several of those, as the steps of a run;
            or a folder that holds a run's steps, and perhaps its `metrics.jsonl`.
        trials: What `read_trials` takes. A folder or a result has its own.
        output: Where to write the page too. It is replaced only on success.
        text: Puts the chosen states' observations, actions and tokens in the page.
        close: A decision is marked as close if a change of this many nats a token could turn it. By default 0.02.
    """
    reading = Reading(
        fields=dict(fields or {}),
        meta=_listed(meta),
        single_task=single_task,
        assume_eligible=assume_eligible,
        on_invalid=on_invalid,
        keep_records=True,
    )
    counts = {"budget": budget, "bridge_horizon": bridge_horizon, "continuation_horizon": continuation_horizon}
    counts = {name: None if value is None else count(name, value) for name, value in counts.items()}
    wishes = _Wishes(output=output, text=text, close=close, min_score=min_score, margin=margin, **counts)
    given: Any = list(rollouts) if isinstance(rollouts, Iterator) else rollouts
    runs = given if isinstance(given, (list, tuple)) else [given]
    if not any(map(_is_run, runs)):
        batch = _Batch("", inputs(given, "rollouts", reading), inputs(trials, "trials", reading))
        return _native.report([batch], reading, wishes)
    if not all(map(_is_run, runs)) or not (isinstance(trials, (list, tuple)) and not trials):
        raise TypeError("give either the loop's folders and results, which have their own trials, or other data")
    # Names that differ only in their numbers are sorted, which would put a result among folders such as step-010.
    word = "result" if any(isinstance(run, (str, os.PathLike)) for run in runs) else "step"
    steps = [_step(run, f"{word}-{number}" if runs is given else "", reading) for number, run in enumerate(runs)]
    return _native.report(steps, reading, wishes)


def _is_run(data: object) -> bool:
    is_folder = isinstance(data, (str, os.PathLike)) and os.path.isdir(data)
    return is_folder or is_a(data, "frontier_opd.loop", "LoopResult")


def _step(run: Any, name: str, reading: Reading) -> Path | _Batch:
    if isinstance(run, (str, os.PathLike)):
        return run
    return _Batch(
        name,
        inputs(run.rollouts, "rollouts", reading),
        inputs(run.trials, "trials", reading),
        run=json.dumps({"finished": run.finished, **run.settings}),
        frontier="\n".join(map(json.dumps, run.frontier)),
        verdicts="\n".join(map(json.dumps, run.verdicts)),
    )
