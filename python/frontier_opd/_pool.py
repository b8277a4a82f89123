"""The `accept` and `pool` commands for rows in memory. This is the loop's way in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ._arrays import OnInvalid
from ._files import read_rollouts
from ._inputs import Allowed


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
    table = read_rollouts(rollouts, needs="ids", on_invalid=on_invalid, allow_suspect=allow_suspect)
    judged = table.accept(
        trials, continuation_horizon=continuation_horizon, bridge_horizon=bridge_horizon, margin=margin
    )
    return judged.rows(), judged.pool(rollouts, trials)
