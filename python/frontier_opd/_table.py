"""The scored table, which selects, accepts and pools. It lies in the native module, and every rule is there."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._accept import AcceptRules, Decisions, Origin, TaskColumn, as_decisions
from ._arrays import ArrayLike
from ._columns import Id, field_of, floats
from ._frontier import Candidate, SelectRules
from ._inputs import Allowed, Data, Reading, inputs
from ._prompts import with_whole_prompts
from ._scores import Scores

Row: TypeAlias = dict[str, Any]


@dataclass(frozen=True, eq=False, slots=True)
class Tokens:
    """A batch's active tokens, end to end: those of row `i` are at `offsets[i]:offsets[i + 1]`.

    A row that has no score, because it is empty or was skipped as invalid, has no active token.
    """

    offsets: NDArray[np.int64]
    positions: NDArray[np.int64]
    """Each token's index in its response, where masked tokens count too."""
    token_ids: NDArray[np.int64]
    student_logp: NDArray[np.float64]
    teacher_logp: NDArray[np.float64]
    response_offsets: NDArray[np.int64]
    """Row `i` has `response_ids[response_offsets[i]:response_offsets[i + 1]]`."""
    response_ids: NDArray[np.int64]
    """Every token of each response, masked or not, up to the padding that `lengths` describes."""


class Rollouts:
    """A batch of responses that `read_rollouts` has scored once, and that has passed the guard.

    It keeps the guard's evidence, so trials are later judged together with it. Each list has one entry a response, None
    where it was not read. The lists and `scores` are copies: changing them does not change what the methods decide.
    """

    def __init__(self, origin: Origin, records: list[Row] | None, tokens: Tokens | None) -> None:
        self._origin = origin
        self.scores: Scores = Scores(*origin.table.scores())
        self.records = records
        """With `keep_records`: all of each response's own fields, the log-probs included."""
        self.tokens = tokens
        """With `keep_tokens`: the active tokens, with their ids and log-probs."""

    def __len__(self) -> int:
        return len(self._origin.table)

    def __repr__(self) -> str:
        return f"<Rollouts of {len(self)} responses>"

    def select(
        self,
        *,
        budget: int = 4,
        bridge_horizon: int = 1,
        continuation_horizon: int = 3,
        min_score: float | None = None,
        scores: ArrayLike | None = None,
    ) -> list[Candidate]:
        """Chooses each task's `budget` distinct states of highest disagreement, as the `select` command does.

        `scores` ranks by a number of your own for each response, such as an exact KL; NaN leaves a response out. The
        other arguments are those of `select_frontier`.
        """
        rules = SelectRules(budget, bridge_horizon, continuation_horizon, min_score)
        chosen = self._origin.table.select(rules, None if scores is None else floats("scores", scores))
        return list(map(Candidate._make, chosen))

    def eligible(self, *, bridge_horizon: int = 1, continuation_horizon: int = 3) -> NDArray[np.bool_]:
        """Whether each response takes part in selection with these horizons."""
        rules = SelectRules(0, bridge_horizon, continuation_horizon, None)
        return np.array(self._origin.table.eligible(rules), np.bool_)

    def accept(
        self,
        trials: Data,
        *,
        continuation_horizon: int = 3,
        margin: float = 0.0,
        bridge_horizon: int | None = None,
        allow_suspect: Allowed | None = None,
    ) -> Judged:
        """Reads and scores trials that start from these rollouts, and judges them as the `accept` command does.

        `trials` has any form that `read_rollouts` takes, and is read with the arguments that the rollouts were read
        with, unless `allow_suspect` is given. The rules are those of `accept_bridge`.

        Raises:
            ValueError: A trial is bad, or the guard refuses the trials beside these rollouts.
        """
        rules = AcceptRules(continuation_horizon, margin, bridge_horizon)
        reading = replace(self._origin.reading, keep_tokens=False)
        if allow_suspect is not None:
            reading = replace(reading, allow_suspect=allow_suspect)
        table = self._origin.table.with_trials(inputs(trials, "trials", reading), reading)
        played = table.trials()
        for trial in played:
            trial["bridge_records"] = parsed_records(trial["bridge_records"], reading)
        return Judged(Origin(table, reading), _Ruling(rules, None), self.records, played)

    @cached_property
    def _labels(self) -> dict[str, list[Any]]:
        labels = self._origin.table.labels()
        tasks = TaskColumn(labels["task"])
        tasks.origin = self._origin
        return labels | {"task": tasks}

    @property
    def task(self) -> list[Id | None]:
        return self._labels["task"]

    @property
    def trajectory(self) -> list[Id | None]:
        return self._labels["trajectory"]

    @property
    def turn(self) -> list[int | None]:
        return self._labels["turn"]

    @property
    def state(self) -> list[Id | None]:
        return self._labels["state"]

    @property
    def valid_actions(self) -> list[bool | None]:
        return self._labels["valid_actions"]

    @property
    def replayable_prefix(self) -> list[bool | None]:
        return self._labels["replayable_prefix"]

    @property
    def remaining_turns(self) -> list[int | None]:
        return self._labels["remaining_turns"]

    @property
    def ids(self) -> dict[str, Any]:
        """The columns that `accept_trials` takes."""
        return {"task": self.task, "trajectory": self.trajectory, "turn": self.turn}

    @property
    def visits(self) -> dict[str, Any]:
        """The columns that `select_frontier` takes."""
        return dict(self._labels)


@dataclass(frozen=True, slots=True)
class _Ruling:
    """What decides a table's trials: the rules, and the caller's own gains if there are any."""

    rules: AcceptRules
    gains: list[float] | None


class Judged(Decisions):
    """What `Rollouts.accept` decided about each trial, and the training pool that follows."""

    def __init__(self, origin: Origin, ruling: _Ruling, records: list[Row] | None, trials: list[Row]) -> None:
        self._origin, self._ruling, self._records, self._trials = origin, ruling, records, trials
        self._decided = origin.table.accept(ruling)
        decisions = as_decisions(self._decided, ())
        super().__init__(decisions.accepted, decisions.gain, decisions.verdict)

    def __repr__(self) -> str:
        return f"<Judged: {self.accepted.sum()} of {len(self.verdict)} trials accepted>"

    def rows(self) -> list[Row]:
        """A dict for each trial, with the fields that the `accept` command writes."""
        return [
            {name: trial[name] for name in ("task", "trajectory", "turn")}
            | {"accepted": verdict == "accepted", "verdict": verdict, "gain": gain}
            for trial, (verdict, gain) in zip(self._trials, self._decided, strict=True)
        ]

    def old_windows(self) -> list[list[int]]:
        """For each trial, the rows of the rollouts that it is compared with, as far as they were recorded."""
        return self._origin.table.old_windows(self._ruling.rules)

    def with_gains(self, gains: ArrayLike) -> Judged:
        """Decides again by a gain of your own for each trial, in place of the gain in agreement.

        A trial that failed a gate, such as `replay_failed`, has NaN in `self.gain`. It keeps its verdict, whatever you
        give for it. Each of the others is accepted if your gain reaches the margin. None or NaN for one of those gives
        `unscored_response`.
        """
        ruling = replace(self._ruling, gains=floats("gains", gains).tolist())
        return Judged(self._origin, ruling, self._records, self._trials)

    def pool_index(self) -> list[tuple[int | None, int]]:
        """The pool as row numbers: `(None, row)` for the rollouts, then `(trial, step)` for accepted bridges."""
        return self._origin.table.pool_index(self._ruling)

    def pool(
        self, rollouts: Sequence[Mapping[str, Any]] | None = None, trials: Sequence[Mapping[str, Any]] | None = None
    ) -> list[Row]:
        """The training pool: a dict for each response, with the fields that the `pool` command writes.

        The responses' own fields are those that `keep_records=True` kept. If the data was lists of dicts, pass those
        as `rollouts` and `trials` instead. The pool then shares their values, tensors included, and copies none.
        """
        reading = self._origin.reading
        if rollouts is not None and trials is not None:
            self._check_counts(len(rollouts), len(trials))
            # Trials may keep the standard name of a field that the rollouts have renamed.
            bridges = [field_of(trial, *reading.sources("bridge")) for trial in trials]
            bridges = [trial.get("bridge") if own is None else own for trial, own in zip(trials, bridges, strict=True)]
        elif rollouts is None and trials is None and self._records is not None:
            rollouts, bridges = self._records, [trial["bridge_records"] for trial in self._trials]
        else:
            raise TypeError(
                "the pool needs the responses' own fields: read the rollouts with keep_records=True, "
                "or pass both the rollouts and the trials as lists of dicts"
            )
        own = [dict(rollouts[index] if trial is None else bridges[trial][index]) for trial, index in self.pool_index()]
        return self._origin.table.pool(self._ruling, own, reading)

    def _check_counts(self, responses: int, trials: int) -> None:
        if (responses, trials) != (read := (len(self._origin.table), len(self._trials))):
            raise ValueError(
                f"{responses} responses and {trials} trials were given, but {read[0]} and {read[1]} were judged"
            )


def parsed_records(records: list[str], reading: Reading) -> list[Row] | None:
    """The records that a read has kept as JSON, or None if it was not asked to."""
    return with_whole_prompts(map(json.loads, records)) if reading.keep_records else None
