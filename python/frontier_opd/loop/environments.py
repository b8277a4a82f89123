"""Makes, lends and closes environments, and makes every call to one: reset, replay or restore, and step."""

from __future__ import annotations

import asyncio
import inspect
import json
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from .calls import CallFailed, Calls, StepTimeout, blaming_the_call
from .episode import Episode
from .journal import Stepped, Stopped
from .options import Options
from .protocols import Context, Environment, Response, Step, Turn, has_method, require_methods
from .rows import Id, as_id, as_text

MakeEnvironment = Callable[[], Environment[Any] | Awaitable[Environment[Any]]]


class _Past(NamedTuple):
    """A turn to replay."""

    turn: int
    state: Id
    response: Response
    replayable: bool


class Snapshot(NamedTuple):
    """A rollout's environment before one of its turns."""

    saved: Any
    """What the environment's `snapshot` returned."""
    observations: list[Any]
    """The rollout's own list, so it goes on past this turn."""


class Session:
    """An episode in play: its environment, and all that the environment has shown it."""

    def __init__(self, episode: Episode, calls: Calls) -> None:
        self.episode, self.calls = episode, calls
        self.latest_call_seconds = 0.0
        self.environment: Any = None
        self.state: Id = ""
        self.is_in_step_with_journal = False
        """The environment is known to stand where the journal says that the episode does."""
        self.observations: list[Any] = []
        """What each turn saw, from the task's start. In a trial, that includes the turns before the bridge."""
        self._history: list[Turn[Any]] = []

    @property
    def contexts_known(self) -> int:
        """The number of the episode's turns that `context` can give."""
        return len(self.observations) - len(self.episode.history)

    def context(self, index: int) -> Context[Any]:
        """Return the context of the episode's turn at `index`, which may be the next one."""
        episode, earlier = self.episode, len(self.episode.history) + index
        history = tuple(self._history[:earlier])
        wants_logits = bool(episode.logits_needed)
        return Context(episode.task, history, self.observations[earlier], episode.turn_key(index), wants_logits)

    async def start(self, snapshot: Snapshot | None) -> Stopped | None:
        """Reset the environment, and bring it to where the episode stands. If that fails, return the event to record.

        That is a rollout's start or a trial's, and after an interruption it is further on.
        """
        episode = self.episode
        past = [_Past(row["turn"], row["state"], response, True) for row, response in episode.history]
        for index, played in enumerate(episode.turns):
            replayable = played.step is None or played.step.replayable
            past.append(
                _Past(episode.first_turn + index, played.responded.state, played.responded.response, replayable)
            )
        # Scoring the last turn needs only what came before its action.
        state = past.pop().state if episode.finished or episode.pending else episode.state
        try:
            difference = await self._follow(past, state, snapshot)
        finally:
            self._prefer_saved_observations()
            self._history = [Turn(saw, turn.response) for saw, turn in zip(self.observations[:-1], past, strict=False)]
        keep = episode.turns_to_keep(self.contexts_known)
        if difference is None or (episode.finished and keep == len(episode.turns)):
            return None
        if episode.turns:
            logging.getLogger(__package__).warning("%s: the episode ends here: %s", episode.place(keep), difference)
        return Stopped(episode.number, keep, difference)

    async def step(self, response: Response) -> Stepped:
        """Take the action of the episode's last response, and return the event to record."""
        observation = self.observations[-1]
        # A model that has yet to score this turn will be shown its observation after the step, so the step must not
        # change that observation in place. A str cannot be changed, and need not be watched.
        watched = observation if self.episode.lacks_scores and type(observation) is not str else ""
        with blaming_the_call():
            before = as_text(watched)
            step = await self._call("step", response.action)
            if as_text(watched) != before:
                raise ValueError(
                    f"{self.episode.place(len(self.episode.turns) - 1)}: the environment's step changed the "
                    "observation that it gave before, so this turn would be scored after the wrong one. Return a new "
                    "one from each step"
                )
        self._history.append(Turn(observation, response))
        self.observations.append(step.observation)
        told = (step.legal, step.done, step.replayable, step.reward, step.success, step.info)
        return Stepped(self.episode.number, self.state, *told)

    async def snapshot(self) -> Snapshot:
        """Return the environment's present state."""
        method = self.environment.snapshot
        saved = await self.calls.call(method, is_async=inspect.iscoroutinefunction(method), on_worker=True, episodes=1)
        return Snapshot(saved, self.observations)

    async def _follow(self, past: Sequence[_Past], state: Id, snapshot: Snapshot | None) -> str | None:
        """Go from the task's start through `past` to `state`, keeping the observation of each state that is as it was.

        Return how the episode went another way, if it did.
        """
        observation = await self._call("reset", self.episode.task)
        way = "replay"
        if snapshot is not None:
            await self._call("restore", snapshot.saved)
            *self.observations, observation = snapshot.observations[: len(self.episode.history) + 1]
            past = past[len(self.episode.history) :]
            way = "replay" if past else "restored snapshot"
        for turn in past:
            if turn.state not in ("", self.state):
                return f"turn {turn.turn} started in {turn.state!r}, but its replay in {self.state!r}"
            self.observations.append(observation)
            if not turn.replayable:
                return f"it was interrupted after turn {turn.turn}, which cannot be replayed"
            step = await self._call("step", turn.response.action)
            if step.done:
                return f"the replay of turn {turn.turn} ended the episode"
            observation = step.observation
        if state not in ("", self.state):
            return f"the {way} reached {self.state!r}, not {state!r}"
        self.observations.append(observation)
        return None

    def _prefer_saved_observations(self) -> None:
        """A response must be scored after what it really saw, so the journal's observation beats a replayed one."""
        for at, played in enumerate(self.episode.turns, len(self.episode.history)):
            text, form = played.responded.observation, played.responded.form
            if text is not None and form != "object" and at <= len(self.observations):
                self.observations[at : at + 1] = [json.loads(text) if form == "json" else text]

    async def _call(self, name: str, argument: Any) -> Any:
        """Call `reset`, `step` or `restore`, and then `state_key`, which makes one trip to a thread and not two."""
        environment, method = self.environment, getattr(self.environment, name)

        def key_after(answer: Any) -> Any:
            if name == "step" and not isinstance(answer, Step):
                raise TypeError(f"the environment's step gave a {type(answer).__name__}, not a Step")
            return "" if name == "step" and answer.done else environment.state_key()

        async def await_key(answer: Any, key: Any) -> tuple[Any, Any]:
            return answer, await key if inspect.isawaitable(key) else key

        async def await_answer(awaitable: Awaitable[Any]) -> tuple[Any, Any]:
            answer = await awaitable
            return await await_key(answer, key_after(answer))

        def call() -> Any:
            answer = method(argument)
            if inspect.isawaitable(answer):
                return await_answer(answer)
            key = key_after(answer)
            return await_key(answer, key) if inspect.isawaitable(key) else (answer, key)

        await self.calls.unless_stopping()
        self.is_in_step_with_journal = False
        is_async = inspect.iscoroutinefunction(method)
        started_at = time.monotonic()
        answer, key = await self.calls.call(call, is_async=is_async, on_worker=True, episodes=1)
        self.latest_call_seconds = time.monotonic() - started_at
        with blaming_the_call():
            self.state = as_id(key, "a state key")
        return answer


class Environments:
    """A loop's environments. Those that are known to be sound outlive an exception, which saves a replay."""

    def __init__(self, make_environment: MakeEnvironment, options: Options) -> None:
        """Make nothing yet: environments are made as they are needed."""
        if not callable(make_environment):
            raise TypeError("make_environment must be a class or function that makes an environment, not one itself")
        self._make_environment, self._options = make_environment, options
        self._open: dict[int, Any] = {}
        """By id, all that were made and are not closed."""
        self._idle: list[Any] = []
        self._to_close: list[Any] = []
        """Those that have failed or are in doubt. They are closed when the next new one is made."""
        self._hung: list[Any] = []
        """Those with a call that has timed out, and may still be under way."""
        self._sessions: dict[int, Session] = {}
        """By episode number."""
        self._snapshots: dict[tuple[Id, Id, int], Snapshot] = {}
        """By task, trajectory and turn."""
        self._event_loop: asyncio.AbstractEventLoop | None = None

    def begin_run(self, calls: Calls) -> None:
        """Set aside the environments that an earlier run left in doubt."""
        # An async environment's connections belong to the event loop that made them.
        is_same_event_loop, self._event_loop = calls.event_loop is self._event_loop, calls.event_loop
        is_any_async = any(inspect.iscoroutinefunction(environment.step) for environment in self._open.values())
        if is_any_async and not is_same_event_loop:
            self.forget()
            return
        self._sessions = {number: kept for number, kept in self._sessions.items() if kept.is_in_step_with_journal}
        # An async environment may hold a server's session, which its replacement will need. A plain one is left for
        # `close`, since a call to it may still be under way on a thread.
        accounted_for = set(map(id, (*self._in_use(), *self._to_close)))
        for key, environment in self._open.items():
            if key not in accounted_for and inspect.iscoroutinefunction(getattr(environment, "close", None)):
                self._to_close.append(environment)

    def forget(self) -> None:
        """Use none of the present environments again, so that each episode is replayed in a new one."""
        self._sessions, self._idle = {}, []

    def is_playing(self, episode: Episode) -> bool:
        """Whether an earlier run left an episode's environment where the episode stands."""
        return episode.number in self._sessions

    def session(self, episode: Episode, calls: Calls) -> Session:
        """Return the session that an earlier run left for an episode, or a new one that has no environment yet."""
        session = self._sessions.setdefault(episode.number, Session(episode, calls))
        session.episode, session.calls = episode, calls
        return session

    async def start(self, session: Session) -> Stopped | None:
        """Give a new session an environment, and do what `Session.start` does."""
        episode = session.episode
        if self._idle:
            session.environment = self._idle.pop()
        else:
            session.environment = await self._new_environment(session.calls)
            await self._close_replaced(session)
        has_snapshot = episode.trial_start is not None and has_method(session.environment, "restore")
        start = (episode.task, episode.trajectory, episode.first_turn)
        return await session.start(self._snapshots.get(start) if has_snapshot else None)

    async def take_snapshot(self, session: Session) -> None:
        """Keep the state before a rollout's next turn, if the environment can give it and a trial could start there."""
        episode, options = session.episode, self._options
        turn = episode.actions_taken
        has_room = turn + options.bridge_horizon + options.continuation_horizon <= options.max_turns
        could_start_trial = episode.trial_start is None and episode.replayable and has_room
        has_trials = bool(episode.unscored) and options.budget > 0
        offers = has_method(session.environment, "snapshot") and has_method(session.environment, "restore")
        if offers and has_trials and could_start_trial:
            self._snapshots[episode.task, episode.trajectory, turn] = await session.snapshot()

    def keep_snapshots_for(self, trials: Sequence[Episode]) -> None:
        """Drop all other snapshots."""
        starts = {(trial.task, trial.trajectory, trial.first_turn) for trial in trials}
        self._snapshots = {start: snapshot for start, snapshot in self._snapshots.items() if start in starts}

    def retire(self, session: Session, error: BaseException) -> None:
        """Never use again an environment whose call has failed."""
        environment, session.environment = session.environment, None
        session.is_in_step_with_journal = False
        if environment is not None:
            self._to_close.append(environment)
            if isinstance(error, StepTimeout):
                self._hung.append(environment)

    def release(self, session: Session) -> None:
        """Take back the environment of an episode that is settled."""
        if self._sessions.pop(session.episode.number, None) is session and session.environment is not None:
            self._idle.append(session.environment)

    async def close(self, calls: Calls) -> None:
        """Close every environment that has a `close` method."""
        self.forget()
        self._to_close, self._snapshots = [], {}
        await asyncio.gather(*(self._close(environment, calls) for environment in list(self._open.values())))

    def _in_use(self) -> list[Any]:
        return [*(session.environment for session in self._sessions.values()), *self._idle, *self._hung]

    async def _new_environment(self, calls: Calls) -> Any:
        make = self._make_environment
        # Only a worker's call can be timed out. Otherwise they are made one at a time, on the caller's thread.
        on_worker = self._options.step_timeout is not None
        environment = await calls.call(
            make, is_async=inspect.iscoroutinefunction(make), on_worker=on_worker, episodes=1
        )
        require_methods(environment, "the environment", ("reset", "step", "state_key"))
        if any(environment is other for other in self._in_use()):
            raise ValueError("make_environment returned an environment that is in use; for just one, set batch_size=1")
        self._open[id(environment)] = environment
        return environment

    async def _close_replaced(self, session: Session) -> None:
        """This waits until `session` has a new environment, because `make_environment` may return the old one again."""
        replaced, self._to_close = self._to_close, []
        closings = []
        for environment in replaced:
            if any(environment is hung for hung in self._hung):
                session.calls.spawn(self._close(environment, session.calls))
            elif environment is not session.environment:
                closings.append(self._close(environment, session.calls, episodes=1))
        # The new environment may need what these hold, such as a session on a server.
        await asyncio.gather(*closings)

    async def _close(self, environment: Any, calls: Calls, episodes: int = 0) -> None:
        if has_method(environment, "close"):
            try:
                is_async = inspect.iscoroutinefunction(environment.close)
                await calls.call(environment.close, is_async=is_async, on_worker=True, episodes=episodes)
            except CallFailed as failed:
                if not isinstance(failed.error, Exception):  # Such as Ctrl-C.
                    raise
                logging.getLogger(__package__).warning("an environment could not be closed: %r", failed.error)
        self._open.pop(id(environment), None)
