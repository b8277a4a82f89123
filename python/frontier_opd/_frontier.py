"""Frontier selection: the states where the student is furthest from the teacher."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from . import _native
from ._arrays import ArrayLike
from ._columns import Column, Id, column, count, floats, turn_ids


class Candidate(NamedTuple):
    """A chosen state, and the visit from which to try a bridge."""

    task: Id
    rank: int
    """The place within the task, from 1."""
    state: Id
    score: float
    """The mean over trajectories of the mean disagreement within each."""
    visits: int
    """Eligible visits to the state."""
    trajectories: int
    """Trajectories that made those visits."""
    row: int
    """The index of the representative, the eligible visit of highest disagreement."""
    trajectory: Id
    """The representative's trajectory."""
    turn: int
    """The representative's turn."""


@dataclass(frozen=True, slots=True)
class SelectRules:
    """The options of selection, as the native module takes them."""

    budget: int
    bridge_horizon: int
    continuation_horizon: int
    min_score: float | None

    def __post_init__(self) -> None:
        count("budget", self.budget)
        count("bridge_horizon", self.bridge_horizon)
        count("continuation_horizon", self.continuation_horizon)


def select_frontier(
    disagreement: ArrayLike,
    *,
    task: Column,
    trajectory: Column,
    turn: Column,
    state: Column,
    valid_actions: Column,
    replayable_prefix: Column,
    remaining_turns: Column = None,
    budget: int = 4,
    bridge_horizon: int = 1,
    continuation_horizon: int = 3,
    min_score: float | None = None,
) -> list[Candidate]:
    """Chooses each task's `budget` distinct states of highest disagreement.

    Tasks come out in order of first appearance, and ties go to the earliest eligible (trajectory, turn).
    Each column is a list or an array with one value a response, or one value for all. A value means what it does in a
    file. This takes bare scores, so no guard runs: `Rollouts.select` starts from log-probs.

    Args:
        disagreement: `Scores.disagreement`. A response with NaN takes no part.
        task: Strings or integers. States are never shared between tasks.
        trajectory: Strings or integers.
        turn: Integers; consecutive turns differ by 1. A repeated (task, trajectory, turn) is an error.
        state: Strings or integers, such as `state_key` makes. An empty string or None is never chosen.
        valid_actions: The collector's word that the turn's actions were legal.
        replayable_prefix: The collector's word that the history before the turn can be replayed.
        remaining_turns: Turns that the trajectory has from here on, this one included. A visit needs
            `bridge_horizon + continuation_horizon`. None counts the consecutive turns among the rows.
        budget: The most states for a task.
        bridge_horizon: The most turns that the teacher will play.
        continuation_horizon: The turns that the student will play after them.
        min_score: The lowest state score that may be chosen, inclusive.
    """
    visits = (
        column("state", state),
        column("valid_actions", valid_actions),
        column("replayable_prefix", replayable_prefix),
        column("remaining_turns", remaining_turns),
    )
    rules = SelectRules(budget, bridge_horizon, continuation_horizon, min_score)
    ids = turn_ids(task, trajectory, turn)
    chosen = _native.select_frontier(floats("disagreement", disagreement), ids, visits, rules)
    return list(map(Candidate._make, chosen))


def state_key(observation: str, actions: Iterable[str]) -> str:
    """A stable key for an observation and its admissible actions, for collectors that have no state ids.

    Runs of whitespace, and the order and repeats of actions, make no difference; digits and case do.
    """
    if isinstance(actions, str):
        raise TypeError("actions must be a collection of strings, not one string")
    return _native.state_key(observation, list(actions))
