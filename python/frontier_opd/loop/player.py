"""Advances many episodes together, a turn at a time, so that the models get batches."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .episode import Episode
from .models import Active, Models
from .options import Options
from .plain import Row
from .position import Position
from .protocols import Environment, refuse_async, require_methods
from .work import Work
from .workers import run_all


class Player:
    """Owns the environments. They outlive an exception if they are known to be sound, which saves a replay."""

    def __init__(self, make_environment: Callable[[], Environment[Any]], models: Models, options: Options) -> None:
        """Make nothing yet: environments are made as they are needed."""
        if not callable(make_environment):
            raise TypeError("make_environment must be a class or function that makes an environment, not one itself")
        refuse_async(make_environment, "make_environment")
        self._make_environment, self._models, self._options = make_environment, models, options
        self._idle: list[Environment[Any]] = []
        self._positions: dict[int, Position] = {}
        """By episode number. At every instruction, each is where the journal says that its episode is."""

    def forget(self) -> None:
        """Drop the environments, so that each episode is replayed."""
        self._positions, self._idle = {}, []

    def rounds(self, work: Work, episodes: Sequence[Episode]) -> Iterator[None]:
        """Play and score `episodes` to their end, yielding after each round."""
        playing = [episode for episode in episodes if episode.number in self._positions]
        waiting = deque(episode for episode in episodes if not episode.settled and episode not in playing)
        while playing or waiting:
            while waiting and (room := self._options.batch_size - len(playing)):
                entering = [waiting.popleft() for _ in range(min(room, len(waiting)))]
                self._enter(work, entering)
                playing = self._release_settled([*playing, *entering])
            active = [(episode, self._positions[episode.number]) for episode in playing]
            if not self._interrupted(active):
                self._models.respond(
                    work, [(episode, position) for episode, position in active if not episode.finished]
                )
            self._models.score(work, active)
            self._step(work, [(episode, position) for episode, position in active if episode.pending])
            self._models.score(work, active)
            playing = self._release_settled(playing)
            work.journal.sync()
            yield

    def _interrupted(self, active: Active) -> bool:
        """Whether a round was left half done. Finishing it first keeps the batches those of an unbroken run."""
        return any(episode.pending for episode, _ in active) or any(
            self._models.due(role, active) for role in self._models.scorers
        )

    def _enter(self, work: Work, episodes: Sequence[Episode]) -> None:
        environments: dict[Episode, Environment[Any]] = {}
        in_use = {id(position.environment) for position in self._positions.values()}
        for episode in episodes:
            environment = environments[episode] = self._idle.pop() if self._idle else self._new_environment()
            if id(environment) in in_use:
                raise ValueError(
                    "make_environment returned an environment that is in use; for just one, set batch_size=1"
                )
            in_use.add(id(environment))

        def replay(episode: Episode) -> tuple[Position, Row | None]:
            position = Position(environments[episode], episode.task)
            return position, position.replay(episode)

        def admit(episode: Episode, replayed: tuple[Position, Row | None]) -> None:
            position, stop = replayed
            if stop is not None:
                if episode.turns:
                    place = episode.place(stop["keep"])
                    logging.getLogger(__package__).warning("%s: the episode ends here: %s", place, stop["reason"])
                work.record([stop])
            self._positions[episode.number] = position

        run_all(episodes, replay, admit, self._options.workers)

    def _new_environment(self) -> Environment[Any]:
        environment = self._make_environment()
        refuse_async(environment, "make_environment")
        require_methods(environment, "the environment", ("reset", "step", "state_key"))
        return environment

    def _step(self, work: Work, due: Active) -> None:
        # Nothing says how far a failed step got, or whether it took others down. So the environments are set aside
        # until every step has been taken and recorded.
        positions, idle = self._positions, self._idle
        self.forget()
        run_all(due, lambda job: job[1].play(job[0]), lambda _, event: work.record([event]), self._options.workers)
        self._positions, self._idle = positions, idle

    def _release_settled(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Free the environments of those that are settled, and return the others in order."""
        for episode in episodes:
            if episode.settled:
                self._idle.append(self._positions.pop(episode.number).environment)
        return sorted((episode for episode in episodes if not episode.settled), key=lambda episode: episode.number)
