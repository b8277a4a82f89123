"""What the user supplies to the loop, and the values that pass between them."""

from __future__ import annotations

import operator
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, Protocol, TypeVar

from .._prompts import PROMPT_DELTA
from .rows import Id, as_json, as_list, as_logp, as_tokens

Observation = TypeVar("Observation")
Role = Literal["student", "teacher"]

RESERVED = frozenset(
    {"task", "trajectory", "turn", "state", "valid_actions", "replayable_prefix", "remaining_turns", "source"}
    | {"action", "token_ids", "mask", "student_logp", "teacher_logp", PROMPT_DELTA}
)
"""The fields of a saved response that the loop writes itself."""

Logits = Callable[[], Any]
"""Returns a model's logits for one response, as an array or tensor of `[tokens, vocabulary]`.

Row `i` is the distribution from which token `i` came, at temperature 1 and without constraints. It is a function so
that a model can keep only its last hidden states, and apply its output layer when the loop asks.
"""


class ContextFull(Exception):
    """Raised by a model's `respond`, `score` or `prompt_ids` when some of the contexts do not fit in the model.

    The loop ends those episodes, counts them, and asks again for the others.

    Args:
        indices: The places, in the call's list of contexts, of those that do not fit.
        message: What did not fit, such as the number of tokens and the model's limit.
    """

    def __init__(self, indices: Iterable[int], message: str = "the model's context is full") -> None:
        self.indices = sorted(set(map(operator.index, indices)))
        self.message = message
        super().__init__(self.indices, message)

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Scored:
    """What `score` returns for a response, in place of the bare log-probs, when its context `wants_logits`."""

    logp: Sequence[float]
    """The log-prob of each token."""
    logits: Logits
    """The logits from the same forward pass."""


@dataclass(frozen=True)
class Response:
    """What a model said in one turn."""

    action: str
    """What the environment is given."""
    token_ids: Sequence[int]
    """The tokens that both models score."""
    mask: Sequence[int] | None = None
    """0 for each token that the model did not choose, such as inserted text. `None` means all 1."""
    logp: Sequence[float] | None = None
    """This model's log-probs of the tokens, if it has what `score` would return. It is then not asked again."""
    hand_back: bool = False
    """From the teacher: end the bridge after this turn, although K allows more."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """JSON values to save with the response, such as its text."""
    truncated: bool = False
    """The response was cut off at the model's limit of new tokens. It is played all the same, marked and counted."""
    logits: Logits | None = field(default=None, compare=False, repr=False)
    """With `logp`, when the context `wants_logits`: the logits from the same forward passes. They are never saved."""

    def __post_init__(self) -> None:
        """Refuse now what could not be scored or saved later."""
        if not isinstance(self.action, str):
            raise TypeError(f"an action is text, not {type(self.action).__name__}")
        for name, values in (("mask", self.mask), ("logp", self.logp)):
            if values is not None and len(values) != len(self.token_ids):
                raise ValueError(f"{name} has {len(values)} values for {len(self.token_ids)} tokens")
        if self.mask is not None and any(value not in (0, 1) for value in as_list(self.mask)):
            raise ValueError("a mask holds only 0 and 1")
        if taken := RESERVED.intersection(self.fields):
            raise ValueError(f"the loop writes these fields itself: {', '.join(sorted(taken))}")
        # Copies, because a model may reuse its buffers, and the response is saved long after.
        object.__setattr__(self, "fields", as_json(self.fields))
        for name in ("hand_back", "truncated"):
            object.__setattr__(self, name, bool(getattr(self, name)))
        for name, kind in (("token_ids", operator.index), ("mask", int), ("logp", as_logp)):
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, as_tokens(name, values, kind))

    @property
    def active(self) -> Sequence[int]:
        """The mask, written out if there is none."""
        return [1] * len(self.token_ids) if self.mask is None else self.mask


@dataclass(frozen=True)
class Step(Generic[Observation]):
    """The environment's answer to an action."""

    observation: Observation
    """What the next turn sees."""
    legal: bool
    """The action was legal."""
    done: bool = False
    """The episode is over."""
    replayable: bool = True
    """False if the action must not or cannot be repeated. No later turn of the trajectory then starts a trial."""
    reward: float | None = None
    """The reward for this action alone."""
    success: bool | None = None
    """The task is solved. An episode counts by the last value that it gave."""
    info: Mapping[str, Any] | None = None
    """JSON values to save with the turn."""

    def __post_init__(self) -> None:
        """Refuse what could not be saved, and a flag that would otherwise be read as one, such as None or a reward."""
        for name in ("legal", "done", "replayable", *(() if self.success is None else ("success",))):
            if (value := getattr(self, name)) not in (True, False):
                raise TypeError(f"{name} must be True or False, not {value!r}")
            object.__setattr__(self, name, bool(value))
        if self.reward is not None:
            if not hasattr(self.reward, "__float__"):
                raise TypeError(f"a reward is a number, not {self.reward!r}")
            object.__setattr__(self, "reward", float(self.reward))
        if self.info is not None:
            if not isinstance(self.info, Mapping):
                raise TypeError(f"info is a dict, not {type(self.info).__name__}")
            object.__setattr__(self, "info", as_json(self.info))


@dataclass(frozen=True)
class Turn(Generic[Observation]):
    """A past turn."""

    observation: Observation
    """What the model saw."""
    response: Response
    """What it said."""


@dataclass(frozen=True)
class Context(Generic[Observation]):
    """All that a model may know before a turn."""

    task: Id
    """The task."""
    history: tuple[Turn[Observation], ...]
    """The episode's earlier turns, whoever played them."""
    observation: Observation
    """What this turn sees."""
    turn_key: str = ""
    """Names this turn within the run, whatever the timing: by its task, trajectory, turn and any trial's start.

    A model that seeds each turn's draws with it gives the same response whatever shared the batch.
    """
    wants_logits: bool = False
    """The run ranks by the reverse KL or by entropy, so give this turn's logits along with its log-probs."""


class Environment(Protocol[Observation]):
    """One episode at a time. The loop resets an environment and uses it again, for any task. Any method may be async.

    These methods are optional. `close()` is called by `BridgeLoop.close`. `snapshot()` returns any value that holds the
    present state, and that later steps do not change. `restore(snapshot)` puts an environment into that state, after a
    reset to the same task; it may be another environment than the one that gave the snapshot.
    """

    def reset(self, task: Any) -> Observation | Awaitable[Observation]:
        """Start `task`, the same way each time, and return the first observation."""

    def step(self, action: str) -> Step[Observation] | Awaitable[Step[Observation]]:
        """Take an action, legal or not."""

    def state_key(self) -> Id | Awaitable[Id]:
        """Name the current state, so that a replay of the same actions gives the same name. Empty means unknown."""


class Model(Protocol[Observation]):
    """A student or a teacher. The two share a tokenizer.

    Any method may be async. A plain method gets one call at a time, and an async one may have several under way.

    These members are optional:

    - `prompt_ids(contexts)` returns the tokens that the model reads before each response. The student's are saved.
    - `start_run()` is called as each run starts, and `end_run()` as it ends, however it ends.
    - `tokens_read` is a running count, of which the run's share goes into its metrics.
    - With `scores_trajectories = True`, `score` is not called until an episode is over, and then gets all its turns in
      order, so that it can read them in one pass. After a step that is not `replayable`, it is called at once.
    """

    def respond(self, contexts: Sequence[Context[Observation]]) -> Sequence[Response] | Awaitable[Sequence[Response]]:
        """Return a response for each context."""

    def score(
        self, contexts: Sequence[Context[Observation]], responses: Sequence[Response]
    ) -> Sequence[Any] | Awaitable[Sequence[Any]]:
        """Return, for each response, a list or array with the log-prob of each of its tokens after its context."""


def require_methods(owner: object, what: str, names: Iterable[str]) -> None:
    """Refuse an environment or a model that lacks one of these methods."""
    for name in names:
        if not has_method(owner, name):
            raise TypeError(f"{what} has no {name} method")


def has_method(owner: object, name: str) -> bool:
    """Return whether an environment or a model has a method of this name."""
    return callable(getattr(owner, name, None))
