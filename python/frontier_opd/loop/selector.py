"""Chooses the frontier: by the method's ranking, or by a selector of the user's."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .. import Candidate, read_rollouts, select_frontier
from .options import Options
from .plain import Id, Row


@dataclass(frozen=True)
class RandomSelector:
    """A control: draws a task's states uniformly from the eligible ones, and then one visit to each."""

    seed: int = 0
    """With the task's name, it decides the draw."""

    def __call__(self, visits: list[Row], budget: int) -> list[Row]:
        """Return visits to `budget` distinct states, or to all if there are fewer."""
        by_state: dict[Id, list[Row]] = defaultdict(list)
        for visit in visits:
            by_state[visit["state"]].append(visit)
        generator = random.Random(f"{self.seed} {visits[0]['task']}")
        states = generator.sample(list(by_state), min(budget, len(by_state)))
        return [generator.choice(by_state[state]) for state in states]


def frontier(rollouts: list[Row], options: Options) -> list[Row]:
    """Return the chosen states, as `select` writes them. Suspect log-probs are refused."""
    if not rollouts:
        return []
    read = read_rollouts(rollouts, on_invalid=options.on_invalid, allow_suspect=options.allow_suspect)

    def rank(states: Sequence[Any], budget: int, min_score: float | None) -> list[Candidate]:
        return select_frontier(
            read.scores.disagreement,
            **read.visits | {"state": states},
            budget=budget,
            bridge_horizon=options.bridge_horizon,
            continuation_horizon=options.continuation_horizon,
            min_score=min_score,
        )

    states = read.visits["state"]
    if options.selector is None or options.budget == 0:
        return [candidate._asdict() for candidate in rank(states, options.budget, options.min_score)]

    offered = {(found.task, found.state): found for found in rank(states, len(rollouts), options.min_score)}
    # Taking each visit for a state of its own lists the eligible visits, by the same rule.
    eligible = rank(["" if state == "" else row for row, state in enumerate(states)], len(rollouts), None)
    tasks: dict[Id, list[Row]] = defaultdict(list)
    for visit in sorted(eligible, key=lambda visit: visit.row):
        if state := offered.get((visit.task, states[visit.row])):
            scores = {"row": visit.row, "disagreement": visit.score, "score": state.score}
            tasks[visit.task].append(rollouts[visit.row] | scores)

    chosen = []
    for task, visits in tasks.items():
        for number, picked in enumerate(
            _checked(list(options.selector(list(visits), options.budget)), visits, options)
        ):
            start = {name: picked[name] for name in ("row", "trajectory", "turn")}
            chosen.append(offered[task, picked["state"]]._asdict() | start | {"rank": number + 1})
    return chosen


def _checked(picked: list[Row], visits: list[Row], options: Options) -> list[Row]:
    place = f"task {visits[0]['task']!r}: the selector"
    if len(picked) > options.budget:
        raise ValueError(f"{place} chose {len(picked)} visits, but the budget is {options.budget}")
    if not set(map(id, picked)) <= set(map(id, visits)):
        raise ValueError(f"{place} must return some of the dicts that it was given")
    if len({visit["state"] for visit in picked}) < len(picked):
        raise ValueError(f"{place} chose one state twice")
    return picked
