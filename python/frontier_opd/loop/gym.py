"""An `Environment` for anything with Gymnasium's `reset` and `step`."""

from __future__ import annotations

import copy
import inspect
import json
import random
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import state_key
from .plain import Id, Row, as_json
from .protocols import Step, refuse_async

# Held while an environment has its own state in the global random generators.
_GENERATORS = threading.RLock()
# For each class of environment: whether its first reset used those generators.
_USES_GLOBAL_GENERATORS: dict[type, bool] = {}
# For each environment's id: the adapter that reset it last.
_OWNERS: dict[int, int] = {}


@dataclass(frozen=True)
class GymObservation:
    """What a model is shown. It prints as its `observation`, between any `prefix` and `suffix` in `info`."""

    observation: Any
    """What `reset` or `step` returned first."""
    info: Mapping[str, Any]
    """What it returned last, such as TextWorld's `admissible_commands`."""

    def __str__(self) -> str:
        # GEM's games keep the board in the suffix, and their observation says only what just happened.
        text = str(self.observation)
        before, after = (
            [part] if isinstance(part, str) and part not in text else []  # A wrapper may have added it already.
            for part in (self.info.get("prefix"), self.info.get("suffix"))
        )
        return "\n".join([*before, text, *after])


class GymEnvironment:
    """Plays each task in a Gymnasium environment, or in one with the older Gym's four answers, such as TextWorld's.

    Each `reset` that takes a seed gets the task, if that is an integer of 0 or more, or else a hash of it.

    Args:
        make: Returns a new environment for a task. The one for the previous task is closed.
        action: Turns the response's action into what `step` takes, such as `int`. If it raises ValueError, the action
            is illegal and no step is taken.
        legal: Whether an action is legal after a `GymObservation`. By default it must be among the info's
            `admissible_commands`, if there are any.
        key: Names the state of a `GymObservation`. By default it is `state_key` of its text and those commands.
            Where the info has TextWorld's `description` and `inventory`, they stand in for the text.
    """

    def __init__(
        self,
        make: Callable[[Any], Any],
        *,
        action: Callable[[str], Any] = str,
        legal: Callable[[GymObservation, str], bool] | None = None,
        key: Callable[[GymObservation], Id] | None = None,
    ) -> None:
        if not callable(make):
            raise TypeError("make must be a function from a task to a new environment, not one itself")
        self._make, self._action, self._legal, self._key = make, action, legal or _is_admissible, key or _key
        self._environment: Any = None
        self._task: Id | None = None
        self._seen = GymObservation(None, {})
        self._score = 0.0
        self._generators: _Generators | None = None

    def reset(self, task: Id) -> GymObservation:
        """Start `task`, with the same seed each time."""
        seed = task if isinstance(task, int) and 0 <= task < 2**32 else zlib.crc32(str(task).encode())
        if self._environment is None or task != self._task:
            self._open(task, seed)
        environment, kind = self._environment, type(_inner(self._environment))
        _OWNERS[id(_inner(environment))] = id(self)
        parameters = inspect.signature(environment.reset).parameters.values()
        takes_seed = any(given.name == "seed" or given.kind is given.VAR_KEYWORD for given in parameters)
        generators = _Generators(seed) if _USES_GLOBAL_GENERATORS.get(kind, True) else None
        with generators.in_place() if generators else nullcontext():
            answer = environment.reset(seed=seed) if takes_seed else environment.reset()
        if generators is not None and not _USES_GLOBAL_GENERATORS.setdefault(kind, generators.used):
            generators = None
        refuse_async(answer, "the environment's reset")
        if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], Mapping)):
            raise TypeError(f"reset must return (observation, info), not {answer!r:.80}")
        self._generators, self._seen, self._score = generators, _observation(*answer), 0.0
        return self._seen

    def step(self, action: str) -> Step[GymObservation]:
        """Take an action. The episode is done when it is terminated or truncated."""
        if _OWNERS.get(id(_inner(self._environment))) != id(self):
            raise ValueError("make returned one environment for two episodes at once; it must make a new one each time")
        try:
            parsed = self._action(action)
        except ValueError:
            return Step(self._seen, legal=False)
        legal = self._legal(self._seen, action)
        with self._generators.in_place() if self._generators else nullcontext():
            answer = self._environment.step(parsed)
        refuse_async(answer, "the environment's step")
        if not isinstance(answer, tuple) or len(answer) not in (4, 5):
            raise TypeError(f"step must return (observation, reward, terminated, truncated, info), not {answer!r:.80}")
        observation, reward, *ends, info = answer
        if type(_inner(self._environment)).__module__.startswith("textworld."):  # It gives the score so far.
            reward, self._score = reward - self._score, reward
        success = next((bool(info[name]) for name in ("success", "is_success", "won") if name in info), None)
        self._seen = _observation(observation, info)
        return Step(self._seen, legal, done=any(ends), reward=reward, success=success, info=_savable(info))

    def state_key(self) -> Id:
        """Name the current state."""
        return self._key(self._seen)

    def close(self) -> None:
        """Close the environment, if one is open."""
        environment, self._environment = self._environment, None
        if environment is not None and _OWNERS.get(id(_inner(environment))) == id(self):
            del _OWNERS[id(_inner(environment))]
            getattr(environment, "close", lambda: None)()

    def _open(self, task: Id, seed: int) -> None:
        generators = _Generators(seed)
        with generators.in_place():
            environment = self._make(task)
        refuse_async(environment, "make")
        if generators.used:
            _USES_GLOBAL_GENERATORS[type(_inner(environment))] = True
        if environment is not self._environment:
            self.close()
        self._environment, self._task = environment, task


class _Generators:
    """One episode's own state of Python's and NumPy's global random generators.

    Some environments seed those in `reset` and draw from them in `step`. Interleaved episodes would take each
    other's numbers, so that no replay could repeat them.
    """

    def __init__(self, seed: int) -> None:
        # Not the seed itself, so that an environment that seeds with it is seen to change the state.
        self._python = random.Random(f"episode {seed}").getstate()
        self._numpy = np.random.RandomState([1, seed]).get_state()
        self.used = False

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Put this state in the global generators for a while."""
        with _GENERATORS:
            outer_python, outer_numpy = random.getstate(), np.random.get_state()
            try:
                random.setstate(self._python)
                np.random.set_state(self._numpy)
                yield
                python, numpy = random.getstate(), np.random.get_state()
                self.used = self.used or python != self._python or not all(map(np.array_equal, numpy, self._numpy))
                self._python, self._numpy = python, numpy
            finally:
                random.setstate(outer_python)
                np.random.set_state(outer_numpy)


def _inner(environment: Any) -> Any:
    return getattr(environment, "unwrapped", environment)


def _observation(observation: Any, info: Mapping[str, Any]) -> GymObservation:
    """Copy what the environment may change in its next step."""
    return GymObservation(copy.deepcopy(observation), {name: copy.copy(value) for name, value in info.items()})


def _is_admissible(seen: GymObservation, action: str) -> bool:
    commands = seen.info.get("admissible_commands")
    return not commands or action in commands


def _key(seen: GymObservation) -> Id:
    if seen.info.get("description") is not None and seen.info.get("inventory") is not None:
        text = f"{seen.info['description']}\n{seen.info['inventory']}"
    elif isinstance(seen.observation, str):
        text = str(seen)
    else:  # An array's text leaves out most of a large one.
        text = json.dumps(as_json({"observation": seen.observation}), sort_keys=True)
    return state_key(text, seen.info.get("admissible_commands") or ())


def _savable(info: Mapping[str, Any]) -> Row:
    """Return the entries that are JSON, or arrays."""
    saved: Row = {}
    for name, value in info.items():
        with suppress(TypeError, ValueError):
            saved |= as_json({name: value})
    return saved
