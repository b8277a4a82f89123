"""An environment in mid-episode: starting it, stepping it, and replaying it to where an episode stands."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from .episode import Episode
from .plain import Id, Row, as_id, as_text
from .protocols import Context, Environment, Response, Step, Turn, refuse_async


class _Past(NamedTuple):
    turn: int
    state: Id
    response: Response
    replayable: bool


class Position:
    """An environment, and what has been seen of its episode."""

    def __init__(self, environment: Environment[Any], task: Id) -> None:
        """Start `task`."""
        self.environment, self.task = environment, task
        self.history: tuple[Turn[Any], ...] = ()
        self.observation = environment.reset(task)
        refuse_async(self.observation, "the environment's reset")
        self.state = self._state_key()

    def context(self, index: int | None = None) -> Context[Any]:
        """Return the context of the turn that had `index` turns before it, or of the next turn."""
        if index is None or index == len(self.history):
            return Context(self.task, self.history, self.observation)
        return Context(self.task, self.history[:index], self.history[index].observation)

    def advance(self, response: Response) -> Step[Any]:
        """Take the response's action."""
        step = self.environment.step(response.action)
        if not isinstance(step, Step):
            refuse_async(step, "the environment's step")
            raise TypeError(f"the environment's step gave a {type(step).__name__}, not a Step")
        self.history, self.observation = (*self.history, Turn(self.observation, response)), step.observation
        self.state = "" if step.done else self._state_key()
        return step

    def play(self, episode: Episode) -> Row:
        """Take the action of the episode's last response, and return the journal's event."""
        # A model that has yet to score this turn will be shown its observation after the step.
        needed = self.observation if any(episode.unscored.values()) else None
        before = as_text(needed)
        step = self.advance(episode.turns[-1].response)
        if as_text(needed) != before:
            raise ValueError(
                f"{episode.place(len(episode.turns) - 1)}: the environment's step changed the observation that it gave "
                "before, so this turn would be scored after the wrong one. Return a new one from each step"
            )
        told = {name: getattr(step, name) for name in ("legal", "done", "replayable", "reward", "success", "info")}
        event = {"event": "step", "episode": episode.number, "state": self.state}
        return event | {name: value for name, value in told.items() if value is not None}

    def replay(self, episode: Episode) -> Row | None:
        """Go from the start to where `episode` stands. If that fails, return the journal's event that stops it."""
        past = [_Past(row["turn"], row["state"], response, True) for row, response in episode.history]
        for index, played in enumerate(episode.turns):
            replayable = played.step is None or played.step["replayable"]
            past.append(_Past(episode.turn + index, played.state, played.response, replayable))
        # Scoring the last turn needs only what came before its action.
        state = past.pop().state if episode.finished or episode.pending else episode.state
        seen: list[Any] = []
        failure = self._follow(past, state, seen)

        # A response must be scored after what it really saw, so a saved observation beats a replayed one.
        for at, played in enumerate(episode.turns, len(episode.history)):
            if played.observation is not None and played.form != "object" and at <= len(seen):
                seen[at : at + 1] = [json.loads(played.observation) if played.form == "json" else played.observation]
        if seen:
            self.history = tuple(Turn(saw, turn.response) for saw, turn in zip(seen[:-1], past, strict=False))
            self.observation = seen[-1]

        known = len(seen) - len(episode.history)
        unscorable = [index for indices in episode.unscored.values() for index in indices if index >= known]
        if failure is None or (episode.finished and not unscorable):
            return None
        keep = min([len(episode.turns) - (episode.pending is not None), *unscorable])
        return {"event": "stop", "episode": episode.number, "keep": keep, "reason": failure}

    def _state_key(self) -> Id:
        key = self.environment.state_key()
        refuse_async(key, "the environment's state_key")
        return as_id(key, "a state key")

    def _follow(self, past: Sequence[_Past], state: Id, seen: list[Any]) -> str | None:
        """Take the actions that led to `state`, and add to `seen` the observation of each state that is as it was.

        Return how the episode went another way, if it did.
        """
        for turn in past:
            if turn.state not in ("", self.state):
                return f"turn {turn.turn} started in {turn.state!r}, but its replay in {self.state!r}"
            seen.append(self.observation)
            if not turn.replayable:
                return f"it was interrupted after turn {turn.turn}, which cannot be replayed"
            if self.advance(turn.response).done:
                return f"the replay of turn {turn.turn} ended the episode"
        if state not in ("", self.state):
            return f"the replay reached {self.state!r}, not {state!r}"
        seen.append(self.observation)
        return None
