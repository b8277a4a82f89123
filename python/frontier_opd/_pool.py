"""The `accept` and `pool` commands for rows in memory. This is the loop's way in."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from . import _native
from ._accept import limits
from ._arrays import OnInvalid
from ._inputs import BULKY, Allowed, Reading, from_rows


def judge(
    rollouts: Sequence[Mapping[str, Any]],
    trials: Sequence[Mapping[str, Any]],
    *,
    on_invalid: OnInvalid,
    allow_suspect: Allowed,
    continuation_horizon: int,
    bridge_horizon: int | None,
    margin: float,
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The verdicts and the training pool, as the commands write them. The guard sees rollouts and trials together."""
    if not rollouts and not trials:
        return [], []
    # A bulky field goes through the reader as its index in this list.
    set_aside: list[Any] = []

    def light(row: Mapping[str, Any]) -> Mapping[str, Any]:
        if BULKY not in row:
            return row
        set_aside.append(row[BULKY])
        return {**row, BULKY: len(set_aside) - 1}

    def light_trial(trial: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**trial, **{part: list(map(light, trial.get(part) or [])) for part in ("bridge", "continuation")}}

    reading = Reading(needs="ids", on_invalid=on_invalid, allow_suspect=allow_suspect, keep_records=True)
    verdicts, lines = _native.judge(
        from_rows(list(map(light, rollouts)), "rollouts", "rollouts", reading),
        from_rows(list(map(light_trial, trials)), "trials", "trials", reading),
        reading,
        limits(continuation_horizon, margin, bridge_horizon),
    )
    pool = list(map(json.loads, lines))
    return verdicts, [row | {BULKY: set_aside[row[BULKY]]} if BULKY in row else row for row in pool]
