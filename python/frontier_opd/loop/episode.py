"""The rules of rollouts and trials: who plays next, when they stop, and their rows. No user code is called here."""

from __future__ import annotations

import asyncio
import json
import logging
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from .._prompts import PROMPT, Prompt, for_users, shared_length
from .journal import (
    Cause,
    EpisodeEvent,
    Event,
    GaveLogProbs,
    Journal,
    Measured,
    ReadTokens,
    Responded,
    Selected,
    Stepped,
    Stopped,
)
from .options import Options
from .protocols import RESERVED, Logits, Response, Role
from .rows import Id, Row, as_unicode, unpadded

# For each value of `Options.rank_by`, the models whose logits it needs.
_LOGITS_NEEDED: dict[str, tuple[Role, ...]] = {
    "disagreement": (),
    "entropy": ("student",),
    "reverse_kl": ("student", "teacher"),
}


@dataclass(slots=True)
class Played:
    """One generated turn. It is whole once its action is taken and it has all its scores."""

    role: Role
    responded: Responded
    prompt: Prompt | None
    logp: dict[Role, Sequence[float]]
    """From each model that has scored it."""
    step: Stepped | None = None
    measure: float | None = None
    """Its mean reverse KL or entropy, if the run ranks by one."""
    logits: dict[Role, Logits] = field(default_factory=dict)
    """Held only until the measure is computed. The journal does not have them."""


class Episode(ABC):
    """The turns of one episode. They change only through `apply`."""

    def __init__(self, number: int, start: Row, scorers: Sequence[Role], options: Options) -> None:
        """Prepare to play from `start`'s task, trajectory, turn and state. `number` names it in the journal."""
        self.number, self.options = number, options
        self.task: Id = start["task"]
        self.trajectory: Id = start["trajectory"]
        self.first_turn: int = start["turn"]
        self.state: Id = start["state"]
        """The state that the last action led to."""
        self.history: Sequence[tuple[Row, Response]] = ()
        """The turns to replay before the first."""
        self.turns: list[Played] = []
        self.unscored: dict[Role, list[int]] = {role: [] for role in scorers}
        """For each model, the indices of the turns that it has yet to score."""
        self.logits_needed: Sequence[Role] = ()
        self.unmeasured: list[int] = []
        """The indices of the turns that still need their `measure`."""
        self.responses_generated = 0
        self.actions_taken = 0
        self.replayable = True
        self.finished = False
        self.failure: Stopped | None = None
        """What first cut it short, if anything did."""
        self._latest_prompt: list[int] = []

    @property
    @abstractmethod
    def most_turns(self) -> int:
        """The most turns that may be played."""

    @property
    def role(self) -> Role:
        """Who plays next."""
        return "student"

    @property
    def trial_start(self) -> int | None:
        """The turn at which a trial starts. A rollout has none."""
        return None

    @property
    def pending(self) -> Response | None:
        """A response whose action has not been taken."""
        return self.turns[-1].responded.response if self.turns and self.turns[-1].step is None else None

    @property
    def lacks_scores(self) -> bool:
        """Whether a model has yet to be shown one of its turns."""
        return any(self.unscored.values()) or bool(self.unmeasured)

    @property
    def settled(self) -> bool:
        """Whether it is over and scored."""
        return self.finished and not self.lacks_scores

    def to_score(self, role: Role) -> list[int]:
        """Return the indices of the turns for which a model still owes its log-probs or its logits."""
        if role not in self.logits_needed:
            return list(self.unscored[role])
        without_logits = (index for index in self.unmeasured if role not in self.turns[index].logits)
        return sorted({*self.unscored[role], *without_logits})

    def turns_to_keep(self, contexts_known: int) -> int:
        """Return how many turns can still become whole, if only the first `contexts_known` can be shown to a model."""
        lacking = [index for indices in (*self.unscored.values(), self.unmeasured) for index in indices]
        stepped = len(self.turns) - (self.pending is not None)
        return min([stepped, *(index for index in lacking if index >= contexts_known)])

    def place(self, index: int) -> str:
        """Name one of its turns in a message."""
        place = f"task {self.task!r}, trajectory {self.trajectory!r}, turn {self.first_turn + index}"
        return place if self.trial_start is None else f"{place} (in the trial from turn {self.trial_start})"

    def turn_key(self, index: int) -> str:
        """Return `Context.turn_key` for one of its turns. Models seed their draws with it, so its form must stay."""
        return json.dumps([self.task, self.trajectory, self.trial_start, self.first_turn + index])

    def shared_with_latest_prompt(self, prompt: list[int]) -> int:
        """Return the number of tokens that the next turn's prompt shares with the one before."""
        return shared_length(self._latest_prompt, prompt)

    def apply(self, event: EpisodeEvent) -> None:
        """Take in an event of the journal."""
        match event:
            case Responded():
                self._add_turn(event)
            case GaveLogProbs():
                self.turns[event.index].logp[event.role] = event.values
                self.unscored[event.role].remove(event.index)
            case Measured():
                self.turns[event.index].measure = event.value
                self.turns[event.index].logits.clear()
                self.unmeasured.remove(event.index)
            case Stepped():
                self.turns[-1].step, self.state = event, event.state
                self.actions_taken += 1
                self.replayable = self.replayable and event.replayable
                self._after_step(self.turns[-1].responded.response, event)
            case Stopped():
                del self.turns[event.keep :]
                for indices in (*self.unscored.values(), self.unmeasured):
                    indices[:] = [index for index in indices if index < event.keep]
                self._after_stop(event)

    def failure_row(self) -> Row | None:
        """Return its entry in `LoopResult.failures`, if it has one."""
        if self.failure is None:
            return None
        ids = {"task": self.task, "trajectory": self.trajectory, "turn": self.first_turn + len(self.turns)}
        return ids | {"trial_start": self.trial_start, "cause": self.failure.cause, "reason": self.failure.reason}

    def _whole_turns(self) -> list[Row]:
        """Return the fields of each turn, up to the first that is not whole."""
        rows: list[Row] = []
        for played in self.turns[: self.turns_to_keep(0)]:
            responded, response, step = played.responded, played.responded.response, played.step
            assert step is not None
            row: Row = {"state": responded.state, "valid_actions": step.legal, "action": response.action}
            given: Row = {"observation": responded.observation, "done": step.done, "reward": step.reward}
            given |= {"success": step.success, "info": step.info, "truncated": response.truncated}
            row |= {name: value for name, value in given.items() if value is not None}
            row |= response.fields
            # The student's own field wins. The teacher's would hold the teacher's prompt.
            if played.prompt is not None and (played.role == "teacher" or PROMPT not in row):
                row[PROMPT] = played.prompt
            # The readers cut the lists at `lengths`. With it there, they take no other field of the user's for it.
            tokens = len(response.token_ids)
            if row.get("lengths", tokens) != tokens:
                row["original_lengths"] = row["lengths"]
            row |= {"token_ids": response.token_ids, "mask": response.active, "lengths": tokens}
            row |= {f"{role}_logp": played.logp[role] for role in self.unscored}
            if self.logits_needed:
                row[self.options.rank_by] = played.measure
            rows.append(row)
        return rows

    def _add_turn(self, event: Responded) -> None:
        index = len(self.turns)
        logp = self._known_logp(event.state, event.response)
        if not logp and event.scored:
            logp = {self.role: event.response.logp}
        for role, indices in self.unscored.items():
            if role not in logp:
                indices.append(index)
        if self.logits_needed:
            self.unmeasured.append(index)
        prompt = None
        if event.prompt is not None:
            shared, added = event.prompt
            prompt = Prompt(self.turns[-1].prompt if shared else None, shared, added)
            self._latest_prompt[shared:] = added
        else:
            self._latest_prompt.clear()
        self.turns.append(Played(self.role, event, prompt, logp))
        self.responses_generated += 1

    def _known_logp(self, state: Id, response: Response) -> dict[Role, Any]:
        """Return both models' log-probs of the next response if they are known without asking, or nothing."""
        return {}

    @abstractmethod
    def _after_step(self, response: Response, step: Stepped) -> None:
        """Apply the rules to the action just taken."""

    def _after_stop(self, event: Stopped) -> None:
        self.finished, self.failure = True, self.failure or event


class Rollout(Episode):
    """The student plays a task from its start."""

    def __init__(self, number: int, task: Id, trajectory: int, scorers: Sequence[Role], options: Options) -> None:
        super().__init__(number, {"task": task, "trajectory": trajectory, "turn": 0, "state": ""}, scorers, options)
        self.logits_needed = _LOGITS_NEEDED[options.rank_by] if scorers else ()

    @property
    def most_turns(self) -> int:
        """The most turns that may be played."""
        return self.options.max_turns

    def rows(self) -> list[Row]:
        """Return the whole turns, as lines of a rollouts file."""
        whole, rows, replayable = self._whole_turns(), [], True
        for turn, (fields, played) in enumerate(zip(whole, self.turns, strict=False)):
            ids = {"task": self.task, "trajectory": self.trajectory, "turn": turn}
            flags = {"replayable_prefix": replayable, "remaining_turns": len(whole) - turn}
            rows.append(for_users(ids | fields | flags))
            replayable = replayable and played.step is not None and played.step.replayable
        return rows

    def _after_step(self, response: Response, step: Stepped) -> None:
        self.finished = step.done or self.actions_taken == self.most_turns


class Trial(Episode):
    """A return to a representative's state, then the teacher's bridge and the student's continuation."""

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
        if history and history[0][0]["turn"] != self.first_turn - len(history):
            self._finish(0, "a turn of the history is missing from the rollouts")

    @property
    def most_turns(self) -> int:
        """The most turns that may be played."""
        return self.options.bridge_horizon + self.options.continuation_horizon

    @property
    def role(self) -> Role:
        """Who plays next."""
        return "teacher" if self._bridge_length is None else "student"

    @property
    def trial_start(self) -> int:
        """The turn at which the trial starts."""
        return self.first_turn

    def row(self) -> Row:
        """Return the settled trial, as a line of a trials file."""
        responses = list(map(for_users, self._whole_turns()))
        length = len(responses) if self._bridge_length is None else self._bridge_length
        return {
            "task": self.task,
            "trajectory": self.trajectory,
            "turn": self.first_turn,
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
        if self._unrepeated and _repeats(self._unrepeated[0], self.first_turn + len(self.turns), state, response):
            original = self._unrepeated.pop(0)
            return {role: original[f"{role}_logp"][: len(response.token_ids)] for role in self.unscored}
        self._unrepeated.clear()
        return {}

    def _after_step(self, response: Response, step: Stepped) -> None:
        if self._bridge_length is None:
            if step.done:
                return self._finish(1, f"the teacher's action {response.action!r} ended the episode")
            if not response.hand_back and self.actions_taken < self.options.bridge_horizon:
                return None
            self._bridge_length = self.actions_taken
        elif not step.legal:
            return self._finish(2, f"the student's action {response.action!r} was illegal")
        continued, horizon = self.actions_taken - self._bridge_length, self.options.continuation_horizon
        if continued == horizon:
            self._finish(3, None)
        elif step.done:
            self._finish(2, f"the episode ended after {continued} of the continuation's {horizon} turns")
        return None

    def _after_stop(self, event: Stopped) -> None:
        """A replay that goes another way is the method's first gate. Any other failure leaves no trial to judge."""
        if event.cause == "replay":
            self._finish(0, event.reason)
        else:
            super()._after_stop(event)

    def _finish(self, gates_passed: int, reason: str | None) -> None:
        self._gates_passed, self._reason, self.finished = gates_passed, reason, True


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
        and mask[:tokens] == response.active
        and not any(mask[tokens:])
    )


def response_of(row: Row) -> Response:
    """Return what the models see of a turn of rollouts that the loop did not collect."""
    if row.get("action") is None:
        raise ValueError("it has no action")
    fields = {name: row[name] for name in row if name not in RESERVED and name != PROMPT}
    if row.get("token_ids") is None:
        return Response(row["action"], (), fields=fields)
    token_ids, logp = unpadded(row, "token_ids"), unpadded(row, "student_logp")
    if logp and len(token_ids) != len(logp):
        raise ValueError(f"it has {len(token_ids)} token_ids for {len(logp)} log-probs")
    return Response(row["action"], token_ids, unpadded(row, "mask") or None, fields=fields)


class Episodes:
    """A run's rollouts, frontier and trials, as they follow from its journal. Each `run` builds them anew."""

    def __init__(
        self, journal: Journal, tasks: Sequence[Id], given: list[Row], scorers: Sequence[Role], options: Options
    ) -> None:
        """Apply the journal to the rollouts of `tasks`, or to the trials that follow the `given` rollouts."""
        self._journal, self._given, self._options = journal, given, options
        self.rollouts = [
            Rollout(number, task, trajectory, scorers, options)
            for number, (task, trajectory) in enumerate(product(tasks, range(options.trajectories)))
        ]
        self.frontier: list[Row] | None = None
        self.trials: list[Trial] = []
        self.tokens_read: Counter[str] = Counter()
        self.is_over = False
        """The run has returned or raised, so a call that comes back late must leave the journal alone."""
        self._episodes: list[Episode] = list(self.rollouts)
        self._given_up: list[Stopped] = []
        self._rows: list[Row] | None = None
        longest_trial = options.bridge_horizon + options.continuation_horizon
        self._turns_kept_for_trials = len(tasks) * options.budget * longest_trial if scorers else 0
        self.actions_taken = 0
        """Those of replays do not count."""
        self.most_actions = len(self.rollouts) * options.max_turns + self._turns_kept_for_trials
        """The most that `actions_taken` can reach."""
        for event in journal.events:
            self._apply(event)

    def record(self, events: Sequence[Event]) -> None:
        """Add `events` to the journal, and apply them."""
        if self.is_over:
            raise asyncio.CancelledError
        self._journal.add(events)
        for event in events:
            self._apply(event)

    def give_up(self, episode: Episode, keep: int, cause: Cause, reason: str) -> None:
        """End an episode after a failed call, with its first `keep` turns.

        The journal is not told until `settle_failures`, so a run that is resumed before then tries the episode again.
        """
        logging.getLogger(__package__).warning("%s: the episode ends here: %s", episode.place(keep), reason)
        self._given_up.append(Stopped(episode.number, keep, as_unicode(reason), cause))
        self._apply(self._given_up[-1])

    def settle_failures(self) -> None:
        """Make it final that the episodes which were given up on are over."""
        given_up, self._given_up = self._given_up, []
        self._journal.add(given_up)

    @property
    def rollouts_settled(self) -> bool:
        """Whether all rollouts are over and scored."""
        return all(rollout.settled for rollout in self.rollouts)

    def rollout_rows(self) -> list[Row]:
        """Return the lines of the rollouts file so far."""
        if self._rows is not None:
            return self._rows
        rows = self._given + [row for rollout in self.rollouts for row in rollout.rows()]
        if self.rollouts_settled:
            self._rows = rows
        return rows

    def failures(self) -> list[Row]:
        """Return a row for each episode that was cut short."""
        return [row for episode in self._episodes if (row := episode.failure_row()) is not None]

    def _apply(self, event: Event) -> None:
        if isinstance(event, Selected):
            self._plan_trials(event.states)
        elif isinstance(event, ReadTokens):
            self.tokens_read[event.role] += event.tokens
        else:
            episode = self._episodes[event.episode]
            was_finished = episode.finished
            episode.apply(event)
            self.actions_taken += isinstance(event, Stepped)
            if episode.finished and not was_finished:
                self.most_actions -= episode.most_turns - episode.actions_taken

    def _plan_trials(self, frontier: list[Row]) -> None:
        rows = self.rollout_rows()
        collected = [played.responded.response for rollout in self.rollouts for played in rollout.turns]
        trajectories: dict[tuple[Id, Id], list[int]] = defaultdict(list)
        for index in sorted(range(len(rows)), key=lambda index: rows[index]["turn"]):
            trajectories[rows[index]["task"], rows[index]["trajectory"]].append(index)
        for start in frontier:
            indices = trajectories[start["task"], start["trajectory"]]
            at = indices.index(start["row"])
            history = [(rows[i], collected[i] if collected else response_of(rows[i])) for i in indices[:at]]
            window = [rows[i] for i in indices[at:]]
            self.trials.append(Trial(len(self.rollouts) + len(self.trials), start, history, window, self._options))
        self.frontier = frontier
        self._episodes += self.trials
        self.most_actions += sum(trial.most_turns for trial in self.trials if not trial.finished)
        self.most_actions -= self._turns_kept_for_trials
