"""The rules of one rollout or one trial: who plays next, when it stops, and its rows. No user code is called here."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .inputs import unpadded
from .options import Options
from .plain import Form, Id, Row
from .protocols import Response, Role


@dataclass(slots=True)
class Played:
    """One generated turn."""

    role: Role
    state: Id
    """The state in which it started."""
    observation: str | None
    form: Form
    prompt: tuple[int, list[int]] | None
    """The student's prompt: the number of tokens that it shares with the previous turn's, and the rest."""
    response: Response
    logp: dict[Role, Sequence[float]]
    """From each model that has scored it."""
    step: Row | None = None
    """The journal's step event, once the action has been taken."""


class Episode(ABC):
    """The turns of one episode. They change only through `apply`."""

    def __init__(self, number: int, start: Row, scorers: Sequence[Role], options: Options) -> None:
        """Prepare to play from `start`'s task, trajectory, turn and state. `number` names it in the journal."""
        self.number, self.options = number, options
        self.task: Id = start["task"]
        self.trajectory: Id = start["trajectory"]
        self.turn: int = start["turn"]
        self.state: Id = start["state"]
        """The state that the last action led to."""
        self.history: Sequence[tuple[Row, Response]] = ()
        """The turns to replay before the first."""
        self.turns: list[Played] = []
        self.unscored: dict[Role, list[int]] = {role: [] for role in scorers}
        """For each model, the indices of the turns that it has yet to score."""
        self.spent = 0
        """The responses generated."""
        self.played = 0
        """The actions taken."""
        self.replayable = True
        self.finished = False
        self._prompt: list[int] = []

    @property
    @abstractmethod
    def limit(self) -> int:
        """The most turns that may be played."""

    @property
    def role(self) -> Role:
        """Who plays next."""
        return "student"

    @property
    def pending(self) -> Response | None:
        """A response whose action has not been taken."""
        return self.turns[-1].response if self.turns and self.turns[-1].step is None else None

    @property
    def settled(self) -> bool:
        """Whether it is over and scored."""
        return self.finished and not any(self.unscored.values())

    def place(self, index: int) -> str:
        """Name one of its turns in a message."""
        return f"task {self.task!r}, trajectory {self.trajectory!r}, turn {self.turn + index}"

    def shorten(self, prompt: list[int]) -> tuple[int, list[int]]:
        """Return the next turn's prompt as `Played` holds it. Whole prompts grow with the square of the turns."""
        shared = min(len(prompt), len(self._prompt))
        if prompt[:shared] != self._prompt[:shared]:
            shared = int(np.argmax(np.not_equal(prompt[:shared], self._prompt[:shared])))
        return shared, prompt[shared:]

    def apply(self, event: Row) -> None:
        """Take in an event of the journal."""
        match event["event"]:
            case "response":
                self._add(event)
            case "logp":
                self.turns[event["index"]].logp[event["role"]] = event["values"]
                self.unscored[event["role"]].remove(event["index"])
            case "step":
                self.turns[-1].step, self.state = event, event["state"]
                self.played += 1
                self.replayable = self.replayable and event["replayable"]
                self._after(self.turns[-1].response, event)
            case "stop":
                del self.turns[event["keep"] :]
                for indices in self.unscored.values():
                    indices[:] = [index for index in indices if index < event["keep"]]
                self._abandon(event["reason"])

    def responses(self) -> list[Row]:
        """Return the turns that are played and scored, as a file holds them."""
        rows: list[Row] = []
        prompt: list[int] = []
        for played in self.turns:
            response, step = played.response, played.step
            if step is None or not all(role in played.logp for role in self.unscored):
                break
            row = {"state": played.state, "valid_actions": step["legal"], "action": response.action}
            row |= {} if played.observation is None else {"observation": played.observation}
            row |= {name: step[name] for name in ("done", "reward", "success", "info") if name in step}
            row |= response.fields
            if played.prompt is not None:
                prompt = prompt[: played.prompt[0]] + played.prompt[1]
                # The student's own field wins. The teacher's would hold the teacher's prompt.
                if played.role == "teacher" or "student_prompt_ids" not in row:
                    row["student_prompt_ids"] = prompt
            # The readers cut the lists at `lengths`. With it there, they take no other field of the user's for it.
            tokens = len(response.token_ids)
            if row.get("lengths", tokens) != tokens:
                row["original_lengths"] = row["lengths"]
            row |= {"token_ids": response.token_ids, "mask": mask_of(response), "lengths": tokens}
            rows.append(row | {f"{role}_logp": played.logp[role] for role in self.unscored})
        return rows

    def _add(self, event: Row) -> None:
        response, prompt = event["response"], event["prompt"]
        logp = self._known_logp(event["state"], response) or ({self.role: response.logp} if event["scored"] else {})
        for role, indices in self.unscored.items():
            if role not in logp:
                indices.append(len(self.turns))
        if prompt is not None:
            self._prompt[prompt[0] :] = prompt[1]
        self.turns.append(
            Played(self.role, event["state"], event["observation"], event["form"], prompt, response, logp)
        )
        self.spent += 1

    def _known_logp(self, state: Id, response: Response) -> dict[Role, Any]:
        """Return both models' log-probs of the next response if they are known without asking, or nothing."""
        return {}

    @abstractmethod
    def _after(self, response: Response, step: Row) -> None:
        """Apply the rules to the action just taken."""

    def _abandon(self, reason: str) -> None:
        self.finished = True


class Rollout(Episode):
    """The student plays a task from its start."""

    @property
    def limit(self) -> int:
        """The most turns that may be played."""
        return self.options.max_turns

    def rows(self) -> list[Row]:
        """Return the turns that are played and scored, as lines of a rollouts file."""
        responses, rows, replayable = self.responses(), [], True
        for turn, (row, played) in enumerate(zip(responses, self.turns, strict=False)):
            ids = {"task": self.task, "trajectory": self.trajectory, "turn": turn}
            rows.append({**ids, **row, "replayable_prefix": replayable, "remaining_turns": len(responses) - turn})
            replayable = replayable and played.step is not None and played.step["replayable"]
        return rows

    def _after(self, response: Response, step: Row) -> None:
        self.finished = step["done"] or self.played == self.limit


class Trial(Episode):
    """A replay of a representative's history, then the teacher's bridge and the student's continuation."""

    def __init__(
        self, number: int, start: Row, history: Sequence[tuple[Row, Response]], window: Sequence[Row], options: Options
    ) -> None:
        """Prepare a trial. `history` has its trajectory's earlier turns, and `window` those from `start` on."""
        super().__init__(number, start, ("student", "teacher"), options)
        self.history = history
        self._unrepeated = list(window)
        self._bridge_length: int | None = None
        self._gates_passed = 0
        self._reason: str | None = None
        if history and history[0][0]["turn"] != self.turn - len(history):
            self._abandon("a turn of the history is missing from the rollouts")

    @property
    def limit(self) -> int:
        """The most turns that may be played."""
        return self.options.bridge_horizon + self.options.continuation_horizon

    @property
    def role(self) -> Role:
        """Who plays next."""
        return "teacher" if self._bridge_length is None else "student"

    def place(self, index: int) -> str:
        """Name one of its turns in a message."""
        return f"{super().place(index)} (in the trial from turn {self.turn})"

    def row(self) -> Row:
        """Return the settled trial, as a line of a trials file."""
        responses = self.responses()
        length = len(responses) if self._bridge_length is None else self._bridge_length
        return {
            "task": self.task,
            "trajectory": self.trajectory,
            "turn": self.turn,
            "replay_succeeded": self._gates_passed >= 1,
            "nonterminal_handoff": self._gates_passed >= 2,
            "continuation_complete": self._gates_passed >= 3,
            **({} if self._reason is None else {"reason": self._reason}),
            "bridge": responses[:length],
            "continuation": responses[length:],
        }

    def _known_logp(self, state: Id, response: Response) -> dict[Role, Any]:
        """While the trial repeats its original window, it takes the window's log-probs.

        Scoring the same tokens again would only add the noise of another batch, which would then decide the verdict.
        """
        if self._unrepeated and _repeats(self._unrepeated[0], self.turn + len(self.turns), state, response):
            original = self._unrepeated.pop(0)
            return {role: original[f"{role}_logp"][: len(response.token_ids)] for role in self.unscored}
        self._unrepeated.clear()
        return {}

    def _after(self, response: Response, step: Row) -> None:
        if self._bridge_length is None:
            if step["done"]:
                return self._stop(1, f"the teacher's action {response.action!r} ended the episode")
            if not response.hand_back and self.played < self.options.bridge_horizon:
                return None
            self._bridge_length = self.played
        elif not step["legal"]:
            return self._stop(2, f"the student's action {response.action!r} was illegal")
        continued, horizon = self.played - self._bridge_length, self.options.continuation_horizon
        if continued == horizon:
            self._stop(3, None)
        elif step["done"]:
            self._stop(2, f"the episode ended after {continued} of the continuation's {horizon} turns")
        return None

    def _abandon(self, reason: str) -> None:
        self._stop(0, reason)

    def _stop(self, gates_passed: int, reason: str | None) -> None:
        self._gates_passed, self._reason, self.finished = gates_passed, reason, True


def mask_of(response: Response) -> Sequence[int]:
    """Return a response's mask, written out if it has none."""
    return [1] * len(response.token_ids) if response.mask is None else response.mask


def _repeats(original: Row, turn: int, state: Id, response: Response) -> bool:
    """The original may be a trainer's row, with padding after its tokens."""
    tokens = len(response.token_ids)
    ids = unpadded(original, "token_ids")
    mask = unpadded(original, "mask") or [1] * len(unpadded(original, "student_logp"))
    return (
        original["turn"] == turn
        and original["state"] == state != ""
        and original["action"] == response.action
        and ids[:tokens] == response.token_ids
        and mask[:tokens] == mask_of(response)
        and not any(mask[tokens:])
    )
