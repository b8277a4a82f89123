"""The loop's settings."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from .._inputs import Allowed
from .._native import allowed_kinds
from .plain import Row
from .protocols import refuse_async

Selector = Callable[[list[Row], int], Iterable[Row]]
"""Given one task's eligible visits and the budget, returns the visits at which to start trials."""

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
    selector: Selector | None = None
    """Chooses the frontier instead of the method's ranking; see `RandomSelector`."""
    batch_size: int = 32
    """The most episodes in play, and so the most environments made and contexts to respond to."""
    workers: int = 1
    """The threads that reset and step environments. With 1, that is the caller's own."""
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
        if self.on_invalid not in ("raise", "skip"):
            raise ValueError(f'on_invalid must be "raise" or "skip", not {self.on_invalid!r}')
        allowed_kinds(self.allow_suspect)
        if self.selector is not None and not callable(self.selector):
            raise TypeError(f"selector must be a function or RandomSelector(seed), not {self.selector!r}")
        refuse_async(self.selector, "the selector")

    def settings(self) -> Row:
        """Return the options that can change a result, as JSON values."""
        counts = ("trajectories", "max_turns", "budget", "bridge_horizon", "continuation_horizon")
        largest = sys.float_info.max  # JSON has no infinity.
        return {name: getattr(self, name) for name in counts} | {
            "min_score": None if self.min_score is None else max(-largest, min(float(self.min_score), largest)),
            "margin": float(self.margin),
            "selector": None if self.selector is None else _name(self.selector),
            "on_invalid": self.on_invalid,
            "allow_suspect": allowed_kinds(self.allow_suspect) or bool(self.allow_suspect),
        }


def other_setting(saved: Row, settings: Row) -> str | None:
    """Return the name of a setting that makes `saved` those of another run, if there is one."""
    return next((name for name in settings if name not in _MAY_CHANGE and saved.get(name) != settings[name]), None)


def _name(selector: object) -> str:
    """Return a name that is the same in another process, which a repr with an address is not."""
    if dataclasses.is_dataclass(selector) and " at 0x" not in repr(selector):
        return repr(selector)
    return getattr(selector, "__qualname__", type(selector).__qualname__)
