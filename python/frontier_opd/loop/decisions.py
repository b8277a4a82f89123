"""From rows to the frontier, the verdicts and the pool: by the method's rules, or by a selector and an acceptor."""

from __future__ import annotations

import math
import os
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import InvalidResponseError, Rollouts, Status, read_rollouts
from .._prompts import PromptChains, as_held, for_users
from .episode import response_of
from .options import Acceptor, Options, Selector
from .rows import Id, Row, as_id, as_json

_OF_THE_READERS = (
    "Of the readers' arguments, the loop takes only on_invalid and allow_suspect, in its Options. "
    "In place of any other, change the rows."
)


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


class ScoredRollouts:
    """A run's rollouts, of which there must be some, scored once. Suspect log-probs are refused."""

    def __init__(self, rows: list[Row], options: Options) -> None:
        self.rows, self._options = rows, options
        self.table = read_rollouts(
            list(map(as_held, rows)), on_invalid=options.on_invalid, allow_suspect=options.allow_suspect
        )

    def require_tokens(self) -> None:
        """Refuse rollouts in which no response could be trained on."""
        statuses = self.table.scores.status.tolist()
        if Status.OK not in statuses:
            empty = statuses.count(Status.EMPTY)
            raise ValueError(
                f"the rollouts have no token to train on: of their {len(statuses)} responses, {empty} have no active "
                f"token, and {len(statuses) - empty} were skipped for an invalid log-prob"
            )

    def frontier(self) -> list[Row]:
        """Return the chosen states, as `select` writes them."""
        options = self._options
        if options.selector is None or options.budget == 0:
            return self._ranked_states(options.budget)
        states = {(state["task"], state["state"]): state for state in self._ranked_states(len(self.rows))}
        eligible = self.table.eligible(
            bridge_horizon=options.bridge_horizon, continuation_horizon=options.continuation_horizon
        )
        disagreement = self.table.scores.disagreement.tolist()
        visits_by_task: dict[Id, list[Row]] = defaultdict(list)
        for index in np.flatnonzero(eligible & ~np.isnan(self._values_to_rank())).tolist():
            row = self.rows[index]
            if state := states.get((row["task"], row["state"])):
                scores = {"row": index, "disagreement": disagreement[index], "score": state["score"]}
                visits_by_task[row["task"]].append(for_users(as_held(row) | scores))
        chosen = []
        for visits in visits_by_task.values():
            for rank, (index, score) in enumerate(_selected(options.selector, visits, options.budget), 1):
                row = self.rows[index]
                own = {"rank": rank, "score": score, "row": index, "trajectory": row["trajectory"], "turn": row["turn"]}
                chosen.append(states[row["task"], row["state"]] | own)
        return chosen

    def judge(self, trials: list[Row]) -> tuple[list[Row], list[Row]]:
        """Return the verdicts and the pool, as the commands write them. The guard sees rollouts and trials together."""
        options = self._options
        held = [
            trial | {part: list(map(as_held, trial[part])) for part in ("bridge", "continuation")} for trial in trials
        ]
        judged = self.table.accept(
            held,
            margin=options.margin,
            bridge_horizon=options.bridge_horizon,
            continuation_horizon=options.continuation_horizon,
        )
        if options.acceptor is not None:
            gains = judged.gain.tolist()
            for index, window in enumerate(judged.old_windows()):
                if not math.isnan(gains[index]):  # It has passed the gates.
                    gains[index] = _own_gain(options.acceptor, [self.rows[row] for row in window], trials[index])
            judged = judged.with_gains(gains)
        return judged.rows(), list(map(for_users, judged.pool(list(map(as_held, self.rows)), held)))

    def _values_to_rank(self) -> Any:
        """Return a number for each row. One without a disagreement has none, since no trial from it could be judged."""
        disagreement = self.table.scores.disagreement
        if self._options.rank_by == "disagreement":
            return disagreement
        values = np.array([row[self._options.rank_by] for row in self.rows], float)
        return np.where(np.isnan(disagreement), np.nan, values)

    def _ranked_states(self, budget: int) -> list[Row]:
        options = self._options
        chosen = self.table.select(
            budget=budget,
            bridge_horizon=options.bridge_horizon,
            continuation_horizon=options.continuation_horizon,
            min_score=options.min_score,
            scores=self._values_to_rank(),
        )
        return [candidate._asdict() for candidate in chosen]


def _selected(selector: Selector, visits: list[Row], budget: int) -> list[tuple[int, float]]:
    """Return the row number and the score of each visit that a selector chooses among one task's."""
    place, offered = f"task {visits[0]['task']!r}: the selector", {visit["row"] for visit in visits}
    picked = list(selector(visits, budget))
    if len(picked) > budget:
        raise ValueError(f"{place} chose {len(picked)} visits, but the budget is {budget}")
    if not all(isinstance(visit, Mapping) and visit.get("row") in offered for visit in picked):
        raise ValueError(f"{place} must return some of the dicts that it was given, or copies with another score")
    if len({visit["row"] for visit in picked}) < len(picked):
        raise ValueError(f"{place} chose one visit twice")
    return [(int(visit["row"]), _finite(visit.get("score"), f"{place}'s score")) for visit in picked]


def _own_gain(acceptor: Acceptor, old_window: list[Row], trial: Row) -> float:
    """The acceptor gets copies, each with its `source`."""
    old = [for_users(as_held(row) | {"source": "student"}) for row in old_window]
    new = [for_users(as_held(row) | {"source": part}) for part in ("bridge", "continuation") for row in trial[part]]
    for index, row in enumerate(new):
        row.update(task=trial["task"], trajectory=trial["trajectory"], turn=trial["turn"] + index)
    place = f"task {trial['task']!r}, trajectory {trial['trajectory']!r}, the trial from turn {trial['turn']}"
    return _finite(acceptor(old, new), f"{place}: the acceptor's gain")


def _finite(value: Any, what: str) -> float:
    """False is refused because it would count as a gain of 0, which the default margin accepts."""
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(number, bool) or not isinstance(number, (int, float)) or not math.isfinite(number):
        raise ValueError(f"{what} must be a finite number, not {value!r}")
    return float(number)


def task_names(tasks: Iterable[Id], options: Options) -> list[Id]:
    """Return the tasks as a file will hold them, or refuse them before any turn is spent."""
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


def adopt(rollouts: Iterable[Mapping[str, Any]], options: Options) -> ScoredRollouts | None:
    """Copy and score existing rollouts, if there are any, with their ids and states as the readers take them."""
    if isinstance(rollouts, (str, os.PathLike, Rollouts)):
        raise TypeError("rollouts must be dicts: for a file, read_rollouts(path, keep_records=True).records")
    rows, prompts = [], PromptChains()
    for number, given in enumerate(rollouts):
        try:
            row = as_json(given)
            if options.rank_by != "disagreement" and not isinstance(row.get(options.rank_by, ""), float | int | None):
                raise ValueError(f"rank_by needs a number in its field {options.rank_by}")
            # A row whose turn is no number is for the readers to refuse or convert.
            if isinstance(row.get("turn"), int | float):
                row = prompts.read(row, (repr(row.get("task")), repr(row.get("trajectory")), row["turn"]))
            response_of(row)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"rollouts, row {number}: {error}") from None
        rows.append(row)
    if not rows:
        return None
    try:
        scored = ScoredRollouts(rows, options)
    except InvalidResponseError:
        raise
    except ValueError as error:
        raise ValueError(f"{error}\n{_OF_THE_READERS}") from None
    scored.table.select(budget=0)  # It refuses a repeated turn.
    for name in ("task", "trajectory", "turn", "state"):
        for row, value in zip(rows, getattr(scored.table, name), strict=True):
            row[name] = value
    return scored
