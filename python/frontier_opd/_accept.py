"""Bridge acceptance, and the pool of responses that may be trained on."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, ClassVar, Generic, Literal, TypeVar

import numpy as np

from . import _native
from ._arrays import AnyArray, ArrayLike, library_of, to_numpy
from ._columns import Column, Id, column, count, floats, turn_ids
from ._inputs import Reading
from ._ragged import is_ragged

Response = TypeVar("Response")


class Verdict(str, Enum):
    """The outcome of a trial: the first of these that applies. Each equals its name in files."""

    REPLAY_FAILED = "replay_failed"
    TERMINAL_HANDOFF = "terminal_handoff"
    INCOMPLETE_CONTINUATION = "incomplete_continuation"
    SHORT_ORIGINAL_WINDOW = "short_original_window"
    UNSCORED_RESPONSE = "unscored_response"
    BELOW_MARGIN = "below_margin"
    ACCEPTED = "accepted"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True, slots=True)
class Decision:
    """One trial's outcome. Unpacks as `accepted, gain`, and is true if accepted."""

    verdict: Verdict
    gain: float | None
    """Mean agreement of the new window minus that of the old, or None if they could not be compared."""

    @property
    def accepted(self) -> bool:
        """Whether the bridge may be trained on. It says that agreement did not fall, and nothing of task success."""
        return self.verdict is Verdict.ACCEPTED

    def __iter__(self) -> Iterator[Any]:
        return iter((self.accepted, self.gain))

    def __bool__(self) -> bool:
        return self.accepted


@dataclass(eq=False, slots=True)
class Decisions:
    """One entry a trial. Unpacks as `accepted, gain`, arrays of the input's kind."""

    accepted: Any
    """bool."""
    gain: Any
    """float64, NaN where the windows could not be compared."""
    verdict: list[Verdict]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.accepted, self.gain))

    def __bool__(self) -> bool:
        raise TypeError("many decisions are neither true nor false: use accepted.any() or accepted.all()")


@dataclass(frozen=True, eq=False, kw_only=True)
class Trial:
    """What was played from one turn of the rollouts, and the collector's word on how it went."""

    task: Id
    trajectory: Id
    turn: int
    bridge: ArrayLike
    """The agreement of each of the teacher's responses."""
    continuation: ArrayLike
    """The agreement of each of the student's responses after them."""
    replay_succeeded: bool
    nonterminal_handoff: bool
    continuation_complete: bool
    bridge_records: list[dict[str, Any]] | None = None
    """From `read_trials` with `keep_records`: the bridge's responses, as `training_pool` wants them."""
    _origin: ClassVar[tuple[Origin, int] | None] = None
    """`read_trials` sets this on each trial: the table that has the guard's evidence, and the trial's index there.
    It is not a field, so that `dataclasses.asdict` gives only plain data."""


@dataclass(frozen=True, slots=True)
class Origin:
    """A native table, and how it was read."""

    table: _native.Table
    reading: Reading


class TaskColumn(list["Id | None"]):
    """`Rollouts.task`. It leads `accept_trials` back to the table that has the guard's evidence."""

    origin: Origin


@dataclass(frozen=True, slots=True)
class AcceptRules:
    """The options of acceptance, as the native module takes them."""

    continuation_horizon: int
    margin: float
    bridge_horizon: int | None

    def __post_init__(self) -> None:
        count("continuation_horizon", self.continuation_horizon)
        if self.bridge_horizon is not None:
            count("bridge_horizon", self.bridge_horizon)


@dataclass(frozen=True, slots=True)
class PoolEntry(Generic[Response]):
    """One response of the training pool."""

    response: Response
    """The caller's own object, unchanged."""
    source: Literal["student", "bridge"]
    trial: int | None
    """The trial that a bridge response comes from."""
    index: int
    """Its place among the student's responses, or in that trial's bridge."""


def accept_bridge(
    old_agreement: ArrayLike,
    new_agreement: ArrayLike,
    *,
    bridge_length: int,
    replay_succeeded: bool,
    nonterminal_handoff: bool,
    continuation_complete: bool,
    continuation_horizon: int = 3,
    margin: float = 0.0,
    bridge_horizon: int | None = None,
) -> Decision:
    """Accepts a bridge if mean agreement rose by `margin` or more. Every turn weighs the same.

    Args:
        old_agreement: Of the original trajectory's consecutive turns from the trial's start. Turns past
            `bridge_length + continuation_horizon` are not compared.
        new_agreement: Of the bridge's responses, then the continuation's.
        bridge_length: The responses that the teacher really played.
        replay_succeeded: The replay reached the same state.
        nonterminal_handoff: The episode was still running after the bridge.
        continuation_complete: The student played all its turns with legal actions.
        continuation_horizon: The turns that the student was to play.
        margin: The least gain that is accepted.
        bridge_horizon: If given, a longer bridge is an error.
    """
    ((verdict, gain),) = _native.accept_bridges(
        [(floats("old_agreement", old_agreement).tolist(), floats("new_agreement", new_agreement).tolist())],
        column("bridge_length", bridge_length),
        _flags(replay_succeeded, nonterminal_handoff, continuation_complete),
        AcceptRules(continuation_horizon, margin, bridge_horizon),
    )
    return Decision(Verdict(verdict), gain)


def accept_bridges(
    old_agreement: ArrayLike,
    new_agreement: ArrayLike,
    *,
    bridge_length: Column,
    replay_succeeded: Column,
    nonterminal_handoff: Column,
    continuation_complete: Column,
    continuation_horizon: int = 3,
    margin: float = 0.0,
    bridge_horizon: int | None = None,
) -> Decisions:
    """`accept_bridge` for many trials.

    The agreements have one row a trial, as a matrix or as ragged rows. `bridge_length` and each flag
    have one value a trial, or one for all.
    """
    old, new = _windows("old_agreement", old_agreement), _windows("new_agreement", new_agreement)
    if len(old) != len(new):
        raise ValueError(f"old_agreement has {len(old)} trials, but new_agreement has {len(new)}")
    decided = _native.accept_bridges(
        list(zip(old, new, strict=True)),
        column("bridge_length", bridge_length),
        _flags(replay_succeeded, nonterminal_handoff, continuation_complete),
        AcceptRules(continuation_horizon, margin, bridge_horizon),
    )
    return as_decisions(decided, old_agreement)


def accept_trials(
    agreement: ArrayLike,
    trials: Iterable[Trial],
    *,
    task: Column,
    trajectory: Column,
    turn: Column,
    continuation_horizon: int = 3,
    margin: float = 0.0,
    bridge_horizon: int | None = None,
) -> Decisions:
    """Judges each trial against the rollouts, in which it finds the old window itself.

    `agreement`, `task`, `trajectory` and `turn` describe the rollouts' responses, in any order. A trial
    whose start is not among them is an error. The options are those of `accept_bridge`.

    With `**rollouts.ids` and the trials of `read_trials`, the guard sees both together, as in `Rollouts.accept`. It
    lets pass what either read was told to allow. Bare numbers hold nothing for it to go by.
    """
    trials = list(trials)
    if isinstance(task, TaskColumn):
        _guard_together(task.origin, [trial._origin for trial in trials if trial._origin is not None])

    def each(name: str) -> list[Any]:
        return [getattr(trial, name) for trial in trials]

    decided = _native.accept_trials(
        floats("agreement", agreement),
        turn_ids(task, trajectory, turn),
        turn_ids(each("task"), each("trajectory"), each("turn")),
        list(zip(_windows("bridge", each("bridge")), _windows("continuation", each("continuation")), strict=True)),
        _flags(each("replay_succeeded"), each("nonterminal_handoff"), each("continuation_complete")),
        AcceptRules(continuation_horizon, margin, bridge_horizon),
    )
    return as_decisions(decided, agreement)


def training_pool(
    responses: Iterable[Response],
    bridges: Iterable[Iterable[Response]],
    decisions: Decisions | Sequence[Decision],
) -> list[PoolEntry[Response]]:
    """Every student response, repeats included, then the bridge responses of accepted trials.

    A response is any object of the caller's. `bridges` has the teacher's responses of each trial, in the
    order of `decisions`.
    """
    students = _responses("responses", responses)
    played = [_responses(f"the bridge of trial {trial}", bridge) for trial, bridge in enumerate(bridges)]
    verdicts = decisions.verdict if isinstance(decisions, Decisions) else list(map(_verdict, decisions))
    if len(verdicts) != len(played):
        raise ValueError(f"there are {len(played)} bridges, but {len(verdicts)} decisions")
    accepted = [verdict == Verdict.ACCEPTED for verdict in verdicts]
    return [
        PoolEntry(students[index], "student", None, index)
        if trial is None
        else PoolEntry(played[trial][index], "bridge", trial, index)
        for trial, index in _native.training_pool(len(students), list(map(len, played)), accepted)
    ]


def _guard_together(rollouts: Origin, trials: list[tuple[Origin, int]]) -> None:
    """Runs the guard over rollouts and trials that were read apart. What any of those reads allowed is allowed."""
    allowances = [rollouts.reading.allow_suspect, *(origin.reading.allow_suspect for origin, _ in trials)]
    if trials and True not in allowances:
        kinds = {kind for allowed in allowances for kind in _native.allowed_kinds(allowed)}
        scored = [(origin.table, index) for origin, index in trials]
        rollouts.table.guard_with(scored, replace(rollouts.reading, allow_suspect=kinds))


def _responses(name: str, responses: Iterable[Response]) -> list[Response]:
    """Text and dicts iterate too, but each is one response, whose characters or keys must not be trained on."""
    if responses is None:
        raise TypeError(f"{name} is None: files give their records only when read with keep_records=True")
    if isinstance(responses, (str, bytes, Mapping)):
        raise TypeError(f"{name} must be a list of responses, not one {type(responses).__name__}")
    if hasattr(responses, "columns"):
        raise TypeError(f'{name} must be a list of responses, not a table: pass its rows, such as to_dict("records")')
    return list(responses)


def _verdict(decision: object) -> Verdict:
    if not isinstance(decision, Decision):
        raise TypeError(f"decisions must be a Decisions or a list of Decision, but holds {decision!r}")
    return decision.verdict


def _windows(name: str, rows: AnyArray) -> list[list[float]]:
    if not isinstance(rows, (list, tuple)) and not is_ragged(rows):
        rows = to_numpy(name, rows)
    return [floats(f"{name} of trial {trial}", row).tolist() for trial, row in enumerate(rows)]


def _flags(replay: Column, handoff: Column, complete: Column) -> tuple[object, object, object]:
    return (
        column("replay_succeeded", replay),
        column("nonterminal_handoff", handoff),
        column("continuation_complete", complete),
    )


def as_decisions(decided: list[tuple[str, float | None]], like: AnyArray) -> Decisions:
    """The native module's verdicts and gains, in arrays of the kind of `like`."""
    verdicts = [Verdict(verdict) for verdict, _ in decided]
    accepted = np.array([verdict is Verdict.ACCEPTED for verdict in verdicts], np.bool_)
    gains = np.array([math.nan if gain is None else gain for _, gain in decided], np.float64)
    like = like[0] if isinstance(like, (list, tuple)) and like else like
    library = library_of(like)
    return Decisions(library.adopt(accepted, like), library.adopt(gains, like), verdicts)
