"""The numbers that describe one run."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from .. import Verdict, read_rollouts
from .plain import Id, Row

if TYPE_CHECKING:
    from .result import LoopResult


def metrics(result: LoopResult) -> dict[str, float]:
    """Return the numbers that docs/loop.md lists, less the means of nothing."""
    spent = vars(result.spent)
    found = _episodes(result.rollouts) | {f"spent/{name}": turns for name, turns in spent.items()}
    found["spent/total"] = sum(spent.values())
    if result.settings.get("teacher", True):
        found |= _method(result)
    return {name: value for name, value in found.items() if value is not None}


def _episodes(rollouts: list[Row]) -> dict[str, float | None]:
    episodes: dict[tuple[Id, Id], list[Row]] = defaultdict(list)
    for row in sorted(rollouts, key=lambda row: row["turn"]):
        episodes[row["task"], row["trajectory"]].append(row)

    def over_episodes(name: str, of_episode: Callable[[list[float]], float]) -> float | None:
        """An episode that gave no value counts as 0, unless none gave any."""
        given = [_numbers(row.get(name) for row in turns) for turns in episodes.values()]
        return _mean(of_episode(values) if values else 0 for values in given) if any(given) else None

    return {
        "rollouts/episodes": len(episodes),
        "rollouts/length": _mean(map(len, episodes.values())),
        "rollouts/success": over_episodes("success", lambda values: values[-1]),
        "rollouts/reward": over_episodes("reward", math.fsum),
        "rollouts/done": over_episodes("done", lambda values: values[-1]),
        "rollouts/legal": _mean(row["valid_actions"] for row in rollouts),
    }


def _method(result: LoopResult) -> dict[str, float | None]:
    scores = read_rollouts(result.rollouts, needs="scores", on_invalid="skip").scores if result.rollouts else None
    verdicts = Counter(row["verdict"] for row in result.verdicts)
    sources = Counter(row["source"] for row in result.pool)
    return {
        "scores/disagreement": None if scores is None else _mean(scores.disagreement.tolist()),
        "scores/agreement": None if scores is None else _mean(scores.agreement.tolist()),
        "scores/frontier": _mean(row["score"] for row in result.frontier),
        "scores/gain": _mean(row["gain"] for row in result.verdicts),
        **{f"verdicts/{verdict.value}": verdicts[verdict.value] for verdict in Verdict},
        "pool/student": sources["student"],
        "pool/bridge": sources["bridge"],
        "pool/bridge_share": _mean(row["source"] == "bridge" for row in result.pool),
    }


def _numbers(values: Iterable[Any]) -> list[float]:
    """A user's own field may have one of the loop's names and hold anything, and NaN stands for no score."""
    return [value for value in values if isinstance(value, (int, float)) and math.isfinite(value)]


def _mean(values: Iterable[Any]) -> float | None:
    numbers = _numbers(values)
    return math.fsum(numbers) / len(numbers) if numbers else None
