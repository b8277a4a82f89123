"""Ready environments: one for anything with Gymnasium's `reset` and `step`, and one for an OpenEnv server."""

from __future__ import annotations

import asyncio
import copy
import dataclasses
import inspect
import json
import numbers
import random
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import state_key
from .protocols import Step, has_method
from .rows import Id, Row, as_json

# Held while an environment has its own state in the global random generators.
_GENERATORS = threading.RLock()
# For each class of environment: whether its first reset used those generators.
_USES_GLOBAL_GENERATORS: dict[type, bool] = {}
# For each environment's id: the adapter that reset it last.
_OWNERS: dict[int, int] = {}
# An OpenEnv server frees a session a moment after its client has gone, so a full one is tried again after these waits.
_SESSION_WAIT_SECONDS = (0.1, 0.5, 2.0)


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

    The seed is the task, if that is an integer from 0 to 2^32 - 1, or else a hash of it. It goes to `reset`, or to the
    older Gym's `seed` method. TextWorld's is left alone, since `make` may have chosen the game with it. Where a second
    reset still starts another game, as ALFWorld's does, the environment is made anew for each episode.

    Some environments draw from Python's or NumPy's global generator. If one does so when it is made or first reset,
    each episode gets a state of its own in those generators, and such environments run one at a time. With several
    `workers` or a `step_timeout`, a model that draws from the same generators disturbs them, and their replays fail.

    `make` is called for one episode at a time, and the wait for that counts towards a `step_timeout`. So a `make` that
    hangs fails every episode that needs one after it.

    Args:
        make: Returns a new environment for a task. The one for the previous task is closed.
        action: Turns the response's action into what `step` takes, such as `int`. If it raises ValueError, or
            gives a number outside a `Discrete` action space, the action is illegal and no step is taken.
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
        self._start_of_task: tuple[str, Id] | None = None
        """The text and state key with which the environment began when it was new."""
        self._moves_on = False
        self._is_batched = False

    def reset(self, task: Id) -> GymObservation:
        """Start `task`, the same way each time."""
        seed = _seed_of(task)
        if self._environment is not None and task == self._task and not self._moves_on:
            self._reset(seed)
            if self._start_of_task == (str(self._seen), self.state_key()):
                return self._seen
            self._moves_on = True
        self._open(task, seed)
        self._reset(seed)
        self._start_of_task = str(self._seen), self.state_key()
        return self._seen

    def step(self, action: str) -> Step[GymObservation]:
        """Take an action. The episode is done when it is terminated or truncated."""
        if _OWNERS.get(id(_inner(self._environment))) != id(self):
            raise ValueError("make returned one environment for two episodes at once; it must make a new one each time")
        try:
            parsed = self._action(action)
        except ValueError:
            return Step(self._seen, legal=False)
        if _is_outside_discrete_space(self._environment, parsed):
            return Step(self._seen, legal=False)
        legal = self._legal(self._seen, action)
        with self._generators.in_place() if self._generators else nullcontext():
            answer = self._environment.step([parsed] if self._is_batched else parsed)
        _refuse_async(answer, "step")
        if not isinstance(answer, tuple) or len(answer) not in (4, 5):
            raise TypeError(f"step must return (observation, reward, terminated, truncated, info), not {answer!r:.80}")
        observation, reward, *ends, info = _unbatched(answer) if self._is_batched else answer
        if _is_textworld(self._environment):  # It gives the score so far.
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

    def _reset(self, seed: int) -> None:
        environment, kind = self._environment, type(_inner(self._environment))
        _OWNERS[id(_inner(environment))] = id(self)
        parameters = inspect.signature(environment.reset).parameters.values()
        takes_seed = any(given.name == "seed" or given.kind is given.VAR_KEYWORD for given in parameters)
        generators = _Generators(seed) if _USES_GLOBAL_GENERATORS.get(kind, True) else None
        with generators.in_place() if generators else nullcontext():
            if not takes_seed and has_method(environment, "seed") and not _is_textworld(environment):
                environment.seed(seed)
            answer = environment.reset(seed=seed) if takes_seed else environment.reset()
        if generators is not None and not _USES_GLOBAL_GENERATORS.setdefault(kind, generators.used):
            generators = None
        _refuse_async(answer, "reset")
        if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], Mapping)):
            raise TypeError(f"reset must return (observation, info), not {answer!r:.80}")
        self._is_batched = _is_textworld(environment) and isinstance(answer[0], (list, tuple))
        self._seen = _observation(*(_unbatched(answer) if self._is_batched else answer))
        self._generators, self._score = generators, 0.0

    def _open(self, task: Id, seed: int) -> None:
        generators = _Generators(seed)
        with generators.in_place():
            environment = self._make(task)
        _refuse_async(environment, "make")
        if generators.used:
            _USES_GLOBAL_GENERATORS[type(_inner(environment))] = True
        if environment is not self._environment:
            self.close()
        self._environment, self._task, self._start_of_task = environment, task, None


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


def _seed_of(task: Id) -> int:
    return task if isinstance(task, int) and 0 <= task < 2**32 else zlib.crc32(str(task).encode())


def _refuse_async(answer: object, name: str) -> None:
    if inspect.iscoroutine(answer):
        answer.close()  # Or Python warns that it was never awaited.
        raise TypeError(f"{name} is async, which Gymnasium's is not; write an Environment, whose methods may be")


def _is_textworld(environment: Any) -> bool:
    return any(kind.__module__.startswith("textworld.") for kind in type(_inner(environment)).__mro__)


def _unbatched(answer: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the one game's part of an answer in TextWorld's batched form, where every value is a list."""
    *values, info = answer
    if len(values[0]) != 1:
        raise ValueError(f"the environment plays {len(values[0])} games at once; make it with batch_size=1")
    return *(value[0] for value in values), {name: value[0] for name, value in info.items()}


def _is_outside_discrete_space(environment: Any, action: object) -> bool:
    """Other spaces are not asked: environments clip what is outside a Box, and often take more than their Text."""
    space: Any = getattr(environment, "action_space", None)
    if type(space).__name__ != "Discrete" or not isinstance(action, numbers.Integral):
        return False
    first = int(getattr(space, "start", 0))
    return not first <= int(action) < first + int(space.n)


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


class OpenEnvEnvironment:
    """Plays each task in a session of an OpenEnv server. Models see its observations as the client gives them.

    Each of these holds one session until it is closed. So the server must allow `batch_size` sessions, and some more
    if steps can stall: the server keeps such a session until its step returns.

    Args:
        client: The server's address, or a client of its own, such as `GenericEnvClient(address)`.
        action: Turns the response's action into what the server takes, such as `lambda text: {"message": text}`.
            If it raises ValueError, the action is illegal and no step is taken.
        reset: Returns the keyword arguments of `reset` for a task. By default that is a `seed`, as for
            `GymEnvironment`.
        legal: Whether an action is legal after an observation. By default every action is.
        key: Names the state of an observation. By default it is `state_key` of all its fields.
    """

    def __init__(
        self,
        client: Any,
        *,
        action: Callable[[str], Any],
        reset: Callable[[Any], Mapping[str, Any]] | None = None,
        legal: Callable[[Any, str], bool] | None = None,
        key: Callable[[Any], Id] | None = None,
    ) -> None:
        if isinstance(client, str):
            from openenv.core.generic_client import GenericEnvClient

            # The client's own limit of a minute would fail a slow step, which is for `step_timeout` to judge.
            client = GenericEnvClient(client, message_timeout_s=None)
        self._client, self._action = client, action
        self._reset_arguments = reset or (lambda task: {"seed": _seed_of(task)})
        self._legal = legal or (lambda observation, action: True)
        self._key = key or _key_of_fields
        self._seen: Any = None

    async def reset(self, task: Id) -> Any:
        """Start `task`, and take a session first if there is none."""
        arguments = self._reset_arguments(task)
        waits = list(_SESSION_WAIT_SECONDS)
        while True:
            try:
                self._seen = (await self._client.reset(**arguments)).observation
                return self._seen
            except Exception as error:
                # A full server says so and hangs up, and the client meets either first.
                if "CAPACITY_REACHED" not in str(error) and not type(error).__name__.startswith("ConnectionClosed"):
                    raise
                if not waits:
                    raise ConnectionError(
                        "the OpenEnv server gives no session. If it is full, lower batch_size, or raise its "
                        "max_concurrent_envs"
                    ) from error
            await self._client.disconnect()
            await asyncio.sleep(waits.pop(0))

    async def step(self, action: str) -> Step[Any]:
        """Take an action. An error on the server is a failed call, and no illegal action."""
        try:
            parsed = self._action(action)
        except ValueError:
            return Step(self._seen, legal=False)
        legal = self._legal(self._seen, action)
        answer = await self._client.step(parsed)
        self._seen = answer.observation
        return Step(self._seen, legal, done=answer.done, reward=answer.reward)

    def state_key(self) -> Id:
        """Name the current state."""
        return self._key(self._seen)

    async def close(self) -> None:
        """Give up the session."""
        await self._client.close()


def _key_of_fields(observation: Any) -> Id:
    """The generic client gives a dict, and an environment's own client a pydantic model or a dataclass."""
    if has_method(observation, "model_dump"):
        observation = observation.model_dump(exclude={"reward", "done", "metadata"})
    elif dataclasses.is_dataclass(observation):
        observation = vars(observation)
    return state_key(json.dumps(observation, sort_keys=True, default=str), ())
