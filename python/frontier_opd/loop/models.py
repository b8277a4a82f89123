"""Makes every call to the student and the teacher, and records their answers."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .. import InvalidResponseError, Status, response_scores
from .episode import Episode, mask_of
from .options import Options
from .plain import Row, as_logp, as_text, as_tokens
from .position import Position
from .protocols import Context, Model, Response, Role, refuse_async, require_methods
from .work import Work

Active = Sequence[tuple[Episode, Position]]


class Models:
    """The student and, unless the student is only being evaluated, the teacher."""

    def __init__(self, student: Model[Any], teacher: Model[Any] | None, options: Options) -> None:
        self._models: Mapping[Role, Model[Any]] = (
            {"student": student} if teacher is None else {"student": student, "teacher": teacher}
        )
        self.scorers: Sequence[Role] = () if teacher is None else ("student", "teacher")
        self._options = options
        # The teacher is first asked to respond only after all the rollouts have been paid for.
        for role, model in self._models.items():
            require_methods(model, f"the {role}", ("respond", "score") if self.scorers else ("respond",))
        self._has_prompts = bool(self.scorers) and callable(getattr(student, "prompt_ids", None))
        if self._has_prompts:
            require_methods(student, "the student", ("prompt_ids",))

    def respond(self, work: Work, active: Active) -> None:
        """Get the next response of each episode."""
        for role in self._models:
            if due := [(episode, position) for episode, position in active if episode.role == role]:
                self._respond(work, role, due)

    def score(self, work: Work, active: Active) -> None:
        """Get the log-probs that are due."""
        for role in self.scorers:
            due = self.due(role, active)
            size = max(len(due), 1) if self._scores_trajectories(role) else self._options.batch_size
            for first in range(0, len(due), size):
                self._score(work, role, due[first : first + size])

    def due(self, role: Role, active: Active) -> list[tuple[Episode, Position, int]]:
        """Return the turns that a model should score now.

        One that scores trajectories waits for an episode's end, unless a new process could not replay the episode.
        """
        waits = self._scores_trajectories(role)
        return [
            (episode, position, index)
            for episode, position in active
            if not waits or episode.finished or not episode.replayable
            for index in episode.unscored[role]
        ]

    def _scores_trajectories(self, role: Role) -> bool:
        return bool(getattr(self._models[role], "scores_trajectories", False))

    def _respond(self, work: Work, role: Role, due: Active) -> None:
        contexts = [position.context() for _, position in due]
        # Whatever else can fail comes first, so that no response is lost to it.
        events = []
        for (episode, position), prompt in zip(due, self._prompts(due, contexts), strict=True):
            text, form = as_text(position.observation)
            before = {"state": position.state, "observation": text, "form": form, "prompt": prompt}
            events.append({"event": "response", "episode": episode.number, **before})
        responses = self._ask(role, "respond", contexts)
        if len(responses) != len(due):
            raise ValueError(f"the {role} gave {len(responses)} responses for {len(due)} contexts")
        for (episode, _), response in zip(due, responses, strict=True):
            if not isinstance(response, Response):
                place = episode.place(len(episode.turns))
                raise TypeError(f"{place}: the {role} gave a {type(response).__name__}, not a Response")
        # A response whose own log-probs are invalid is scored like one that has none.
        scored = [response.logp is not None for response in responses]
        with_logp = [index for index, has_logp in enumerate(scored) if has_logp]
        for invalid in _invalid([responses[i].logp for i in with_logp], [responses[i] for i in with_logp]):
            scored[with_logp[invalid]] = False
        for event, response, is_scored in zip(events, responses, scored, strict=True):
            event.update(response=response, scored=is_scored)
        work.record(events)

    def _prompts(self, due: Active, contexts: list[Context[Any]]) -> Sequence[tuple[int, list[int]] | None]:
        if not self._has_prompts:
            return [None] * len(due)
        prompts = self._ask("student", "prompt_ids", list(contexts))
        if len(prompts) != len(due):
            raise ValueError(f"the student gave {len(prompts)} prompts for {len(due)} contexts")
        return [
            episode.shorten(as_tokens("each of the student's prompt_ids", prompt, operator.index))
            for (episode, _), prompt in zip(due, prompts, strict=True)
        ]

    def _score(self, work: Work, role: Role, due: Sequence[tuple[Episode, Position, int]]) -> None:
        contexts = [position.context(len(episode.history) + index) for episode, position, index in due]
        responses = [episode.turns[index].response for episode, _, index in due]
        rows = self._ask(role, "score", contexts, list(responses))
        if len(rows) != len(due):
            raise ValueError(f"the {role} scored {len(rows)} of {len(due)} responses")
        events: list[Row] = []
        for (episode, _, index), response, row in zip(due, responses, rows, strict=True):
            place, tokens = episode.place(index), len(response.token_ids)
            values = as_tokens(f"{place}: the {role}'s log-probs", row, as_logp)
            if len(values) != tokens:
                raise ValueError(f"{place}: the {role} gave {len(values)} log-probs for {tokens} tokens")
            events.append({"event": "logp", "episode": episode.number, "index": index, "role": role, "values": values})
        # Invalid values stay out of the journal, so that the next run asks for them again.
        logp = [event["values"] for event in events]
        invalid = _invalid(logp, responses) if self._options.on_invalid == "raise" else []
        work.record([event for number, event in enumerate(events) if number not in invalid])
        for number in invalid:
            try:
                response_scores([logp[number]], [logp[number]], [mask_of(responses[number])])
            except InvalidResponseError as error:
                episode, _, index = due[number]
                raise ValueError(
                    f"{episode.place(index)}: token {error.token}: the {role} gave {logp[number][error.token]}, "
                    'which is no log-prob. Options(on_invalid="skip") keeps such a response without a score'
                ) from None

    def _ask(self, role: Role, method: str, *arguments: object) -> list[Any]:
        answers = getattr(self._models[role], method)(*arguments)
        if not isinstance(answers, Iterable):
            refuse_async(answers, f"the {role}'s {method}")
            kind = type(answers).__name__
            raise TypeError(f"the {role}'s {method} gave a {kind}, not a list with an entry a context")
        return list(answers)


def _invalid(logp: Sequence[Any], responses: Sequence[Response]) -> list[int]:
    """Return the indices of the responses that one model's log-probs make invalid."""
    if not responses:
        return []
    statuses = response_scores(logp, logp, list(map(mask_of, responses)), on_invalid="skip").status.tolist()
    return [index for index, status in enumerate(statuses) if status not in (Status.OK, Status.EMPTY)]
