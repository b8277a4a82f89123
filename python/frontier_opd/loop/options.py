"""The loop's settings."""

from __future__ import annotations

import dataclasses
import inspect
import math
import reprlib
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from .._inputs import Allowed
from .._native import allowed_kinds
from .rows import Row

Selector = Callable[[list[Row], int], Iterable[Row]]
"""Given one task's eligible visits and the budget, returns the visits at which to start trials, the best first.

To record its own score of a visit, it returns `visit | {"score": score}`.
"""

Acceptor = Callable[[list[Row], list[Row]], float]
"""Given the rows of a trial's old window and of its new one, returns the trial's gain."""

# The saved settings that a resumed run may change: they are the ways past an error.
_MAY_CHANGE = ("on_invalid", "allow_suspect")

_LEAST = {
    "trajectories": 1,
    "max_turns": 1,
    "budget": 0,
    "bridge_horizon": 1,
    "continuation_horizon": 0,
    "batch_size": 1,
    "workers": 1,
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The loop's settings. They are checked here, before any turn is spent."""

    trajectories: int = 4
    """The rollouts collected for each task."""
    max_turns: int = 30
    """The most turns of a collected rollout."""
    budget: int = 4
    """B: the most trials for a task. 0 is plain on-policy distillation."""
    bridge_horizon: int = 1
    """K: the most turns of a bridge."""
    continuation_horizon: int = 3
    """H: the turns of a continuation."""
    min_score: float | None = None
    """The lowest state score that may be chosen, inclusive."""
    margin: float = 0.0
    """The least gain that is accepted."""
    rank_by: Literal["disagreement", "reverse_kl", "entropy"] = "disagreement"
    """What ranks the states. The exact reverse KL and the student's entropy need models that give their logits."""
    selector: Selector | None = None
    """Chooses the frontier instead of the method's ranking; see `RandomSelector`."""
    acceptor: Acceptor | None = None
    """Gives the gain of each trial that has passed the gates, in place of the gain in agreement."""
    batch_size: int = 32
    """The most episodes in play, and so the most environments made and contexts to respond to."""
    workers: int = 1
    """The threads for environments' plain methods. With 1 and no `step_timeout`, that is the caller's own."""
    on_error: Literal["raise", "skip"] = "raise"
    """Whether an exception from an environment or a model ends the run, or only its episode."""
    step_timeout: float | None = None
    """The seconds after which a call to an environment, or to a model's async method, counts as failed."""
    on_invalid: Literal["raise", "skip"] = "raise"
    """Whether a response with an invalid log-prob is an error, or is kept without a score."""
    allow_suspect: Allowed = False
    """Go on in spite of the faults that the guard stops on: all of them if True, or the kinds that are named."""

    def __post_init__(self) -> None:
        """Refuse a setting that is out of range."""
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if not isinstance(value, int) or value < least:
                raise ValueError(f"{name} must be an integer of {least} or more, not {value!r}")
        if not math.isfinite(self.margin):
            raise ValueError(f"margin must be finite, not {self.margin}")
        if self.min_score is not None and math.isnan(self.min_score):
            raise ValueError("min_score must be a number, not NaN")
        if self.step_timeout is not None and not 0 < self.step_timeout < math.inf:
            raise ValueError(f"step_timeout must be a finite number of seconds above 0, not {self.step_timeout!r}")
        for name in ("on_error", "on_invalid"):
            if getattr(self, name) not in ("raise", "skip"):
                raise ValueError(f'{name} must be "raise" or "skip", not {getattr(self, name)!r}')
        if self.rank_by not in ("disagreement", "reverse_kl", "entropy"):
            raise ValueError(f'rank_by must be "disagreement", "reverse_kl" or "entropy", not {self.rank_by!r}')
        allowed_kinds(self.allow_suspect)
        for name in ("selector", "acceptor"):
            rule = getattr(self, name)
            if rule is not None and (not callable(rule) or inspect.iscoroutinefunction(rule)):
                raise TypeError(f"{name} must be a plain function, not {rule!r}")

    @property
    def worker_threads(self) -> int:
        """The threads to start for environments. The caller's own thread could not leave a hung call behind."""
        return 0 if self.workers == 1 and self.step_timeout is None else self.workers

    def settings(self) -> Row:
        """Return the options that can change a result, as JSON values."""
        counts = ("trajectories", "max_turns", "budget", "bridge_horizon", "continuation_horizon")
        largest = sys.float_info.max  # JSON has no infinity.
        return {name: getattr(self, name) for name in counts} | {
            "min_score": None if self.min_score is None else max(-largest, min(float(self.min_score), largest)),
            "margin": float(self.margin),
            "rank_by": self.rank_by,
            "selector": None if self.selector is None else _name(self.selector),
            "acceptor": None if self.acceptor is None else _name(self.acceptor),
            "on_invalid": self.on_invalid,
            "allow_suspect": allowed_kinds(self.allow_suspect) or bool(self.allow_suspect),
        }


def other_setting(saved: Row, settings: Row) -> str | None:
    """Say which setting makes `saved` those of another run, if one does. One that was not saved had its default."""
    defaults = Options().settings()
    for name, now in settings.items():
        was = saved.get(name, defaults.get(name))
        if name in _MAY_CHANGE or was == now:
            continue
        if name == "tasks" and was is not None and now is not None:
            return _other_tasks(was, now)
        return f"{name} was {reprlib.repr(was)}, and is now {reprlib.repr(now)}"
    return None


def _other_tasks(was: list[object], now: list[object]) -> str:
    old_tasks, new_tasks = set(was), set(now)
    if missing := [task for task in was if task not in new_tasks]:
        return f"tasks lacks {len(missing)} of that run's, the first being {missing[0]!r}"
    if added := [task for task in now if task not in old_tasks]:
        return f"tasks has {len(added)} that the run did not, the first being {added[0]!r}"
    moved = next(index for index, task in enumerate(was) if task != now[index])
    return f"tasks is in another order: tasks[{moved}] was {was[moved]!r}, and is now {now[moved]!r}"


def _name(rule: object) -> str:
    """Return a name that is the same in another process, which a repr with an address is not."""
    if dataclasses.is_dataclass(rule) and " at 0x" not in repr(rule):
        return repr(rule)
    return getattr(rule, "__qualname__", type(rule).__qualname__)
