"""Gathers the episodes' requests into batches, makes every call to the two models, and records the answers.

A batch goes out once every episode in play has asked for something, or is away on a call that may take any time.
If some are away, the others first wait a moment for them, so that quick environments still make large batches. While
all calls run on the caller's thread nobody is ever away, so the batches are the same in every run.
"""

from __future__ import annotations

import asyncio
import dataclasses
import inspect
import math
import operator
import statistics
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from .. import InvalidResponseError, Status, response_scores, token_divergences
from .calls import CallFailed, Calls, blaming_the_call
from .environments import Session
from .episode import Episode, Episodes, Played
from .journal import Event, GaveLogProbs, Measured, ReadTokens, Responded
from .options import Options
from .protocols import Context, ContextFull, Model, Response, Role, Scored, has_method, require_methods
from .rows import as_list, as_logp, as_text, as_tokens

Method = Literal["respond", "score"]
OnFailure = Callable[[Sequence[tuple[Episode, int]], str, BaseException], None]
"""Is told each episode with the index of the turn that failed, what was called, and the exception. It may raise."""

# Scoring goes first. The episodes that it lets go on then join the others' next batch of responses.
_ORDER: Sequence[Sequence[tuple[Method, Role]]] = (
    [("score", "student")],
    [("score", "teacher")],
    [("respond", "student"), ("respond", "teacher")],
)


def checked_models(student: Model[Any], teacher: Model[Any] | None) -> Mapping[Role, Model[Any]]:
    """Return the models by role. A missing method is refused now, and not after the rollouts have been paid for."""
    if teacher is None:
        require_methods(student, "the student", ("respond",))
        return {"student": student}
    require_methods(student, "the student", ("respond", "score"))
    require_methods(teacher, "the teacher", ("respond", "score"))
    return {"student": student, "teacher": teacher}


@dataclass(eq=False)
class _Request:
    """An episode that waits for a model."""

    session: Session
    method: Method
    role: Role
    served: asyncio.Future[None]

    def indices(self) -> list[int]:
        """Return the indices of the episode's turns that the model is still to be asked about."""
        episode = self.session.episode
        if self.method == "score":
            return episode.to_score(self.role)
        return [] if episode.finished else [len(episode.turns)]


_Turns = Sequence[tuple[Session, int]]


class Models:
    """The student and, unless the student is only being evaluated, the teacher, as the episodes of one run see them.

    Args:
        models: By role.
        episodes: Where the answers are recorded.
        calls: Makes the calls.
        options: The run's options.
        on_failure: Deals with a call that failed.
        before_responses: Is awaited before each batch of responses.
    """

    def __init__(
        self,
        models: Mapping[Role, Model[Any]],
        episodes: Episodes,
        calls: Calls,
        options: Options,
        on_failure: OnFailure,
        before_responses: Callable[[], Awaitable[None]],
    ) -> None:
        self._models, self._episodes, self._calls, self._options = models, episodes, calls, options
        self._on_failure, self._before_responses = on_failure, before_responses
        self._has_prompts = "teacher" in models and has_method(models["student"], "prompt_ids")
        self._tokens_read = {id(model): _tokens_read(model) for model in models.values()}
        self._episodes_in_play = 0
        self._waiting: list[_Request] = []
        self._recent_step_seconds: deque[float] = deque(maxlen=options.batch_size)
        self._respond_seconds = 0.0
        """How long the latest batch of responses took."""
        self._timer: asyncio.TimerHandle | None = None
        self._has_waited = False
        """The next batch has waited long enough for the episodes that are away."""
        calls.on_going_away = self._send_if_ready

    def expect(self, episodes: int) -> None:
        """Take note that this many more episodes are in play at a time, or fewer if it is negative."""
        self._episodes_in_play += episodes
        self._send_if_ready()

    async def respond(self, session: Session) -> None:
        """Get an episode's next response. If the model fails, the episode is finished instead."""
        self._recent_step_seconds.append(session.latest_call_seconds)
        await self._request(session, "respond", session.episode.role)

    async def score(self, session: Session) -> None:
        """Get the log-probs that are due in an episode.

        A model that scores trajectories waits for the episode's end, unless a new process could not replay it.
        """
        episode = session.episode
        for role in episode.unscored:
            waits = getattr(self._models[role], "scores_trajectories", False) and episode.replayable
            if (episode.finished or not waits) and episode.to_score(role):
                await self._request(session, "score", role)
        await self._measure(episode)

    async def _measure(self, episode: Episode) -> None:
        """Compute the reverse KL or entropy of the turns that have all the logits for it."""
        for index in list(episode.unmeasured):
            played = episode.turns[index]
            if len(played.logits) < len(episode.logits_needed):
                return
            try:
                value = await self._calls.call(partial(_mean_over_tokens, played, self._options))
            except CallFailed as failed:
                return self._on_failure([(episode, index)], f"computing the {self._options.rank_by}", failed.error)
            self._episodes.record([Measured(episode.number, index, value)])

    def _patience_seconds(self) -> float:
        """Return how long a batch waits for the episodes that are away."""
        step_seconds = statistics.median_low(self._recent_step_seconds or [0.0])
        return max(
            # Threads need about this long to hand back their quickest steps.
            0.002,
            # This slows no episode by much.
            0.15 * (step_seconds + self._respond_seconds),
            # Those that miss a batch must sit it out, so a slow model is worth waiting for all but the stragglers.
            min(2 * step_seconds, self._respond_seconds / 2),
        )

    async def _request(self, session: Session, method: Method, role: Role) -> None:
        request = _Request(session, method, role, self._calls.event_loop.create_future())
        self._waiting.append(request)
        self._send_if_ready()
        await request.served

    def _send_if_ready(self) -> None:
        away = self._calls.episodes_away
        if not self._waiting or len(self._waiting) + away < self._episodes_in_play:
            return
        asked = {(request.method, request.role) for request in self._waiting}
        kinds = next(kinds for kinds in _ORDER if asked.intersection(kinds))
        due = [request for request in self._waiting if (request.method, request.role) in kinds]
        # Turns that are scored before their step come straight from one batch of responses, so they are all here.
        is_complete = not away or any(request.session.episode.pending for request in due)
        if not is_complete and not self._has_waited:
            self._timer = self._timer or self._calls.event_loop.call_later(self._patience_seconds(), self._stop_waiting)
            return
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._has_waited = None, False
        self._waiting = [request for request in self._waiting if (request.method, request.role) not in kinds]
        self._calls.spawn(self._send(sorted(due, key=lambda request: request.session.episode.number)))

    def _stop_waiting(self) -> None:
        self._has_waited = True
        self._send_if_ready()

    async def _send(self, requests: list[_Request]) -> None:
        if requests[0].method == "respond":
            await self._before_responses()
        for role in self._models:
            if batch := [request for request in requests if request.role == role]:
                self._calls.spawn(self._serve(batch))

    async def _serve(self, batch: list[_Request]) -> None:
        """Answer requests of one kind, and let their episodes go on."""
        method, role = batch[0].method, batch[0].role
        turns = [(request.session, index) for request in batch for index in request.indices()]
        try:
            await (self._respond if method == "respond" else self._score)(role, turns)
        except CallFailed as failed:
            error = failed.error
            if isinstance(error, ContextFull):
                self._end_full_contexts(role, turns, error)
                if remaining := [request for request in batch if request.indices()]:
                    self._calls.spawn(self._serve(remaining))
                _release([request for request in batch if request not in remaining])
                return
            if len(batch) > 1 and not self._calls.is_fatal(error):
                # Nothing says which episode is to blame, so each half is asked for again.
                self._calls.spawn(self._serve(batch[: len(batch) // 2]))
                self._calls.spawn(self._serve(batch[len(batch) // 2 :]))
                return
            # Reversed, so that each episode is left with its first turn in the call.
            first_turns = {session.episode: index for session, index in reversed(turns)}
            self._on_failure(list(reversed(first_turns.items())), f"the {role}'s {method}", error)
        _release(batch)

    def _end_full_contexts(self, role: Role, turns: _Turns, error: ContextFull) -> None:
        if not error.indices or error.indices[0] < 0 or error.indices[-1] >= len(turns):
            raise ValueError(f"the {role}'s ContextFull names {error.indices}, in a call of {len(turns)}") from error
        ended: set[Session] = set()
        for session, index in (turns[place] for place in error.indices):
            if session not in ended:
                ended.add(session)
                self._episodes.give_up(session.episode, index, "context_full", f"the {role}: {error}")

    async def _respond(self, role: Role, turns: _Turns) -> None:
        started_at = time.monotonic()
        # Whatever else can fail comes first, so that no response is lost to it.
        with blaming_the_call():
            contexts = [session.context(index) for session, index in turns]
            observations = [as_text(context.observation) for context in contexts]
            prompts = await self._prompts(turns, contexts)
            responses = await self._ask(role, "respond", turns, contexts)
            if len(responses) != len(turns):
                raise ValueError(f"the {role} gave {len(responses)} responses for {len(turns)} contexts")
            for (session, index), response in zip(turns, responses, strict=True):
                if not isinstance(response, Response):
                    kind = type(response).__name__
                    raise TypeError(f"{session.episode.place(index)}: the {role} gave a {kind}, not a Response")
        self._respond_seconds = time.monotonic() - started_at
        # A response whose own log-probs are invalid is scored like one that has none.
        invalid = _invalid([response.logp for response in responses], responses)
        events: list[Event] = []
        for place, (session, _) in enumerate(turns):
            response = responses[place]
            saved = response if response.logits is None else dataclasses.replace(response, logits=None)
            is_scored = response.logp is not None and place not in invalid
            before = (session.state, *observations[place], prompts[place])
            events.append(Responded(session.episode.number, *before, saved, is_scored))
        self._record(role, events)
        for place, (session, index) in enumerate(turns):
            if (logits := responses[place].logits) and place not in invalid and role in session.episode.logits_needed:
                session.episode.turns[index].logits[role] = logits

    async def _prompts(self, turns: _Turns, contexts: list[Context[Any]]) -> Sequence[tuple[int, list[int]] | None]:
        """Return the student's prompts, as the journal holds them."""
        if not self._has_prompts:
            return [None] * len(turns)
        prompts = await self._ask("student", "prompt_ids", turns, list(contexts))
        if len(prompts) != len(turns):
            raise ValueError(f"the student gave {len(prompts)} prompts for {len(turns)} contexts")
        shortened = []
        for (session, _), prompt in zip(turns, prompts, strict=True):
            whole = as_tokens("each of the student's prompt_ids", prompt, operator.index)
            shared = session.episode.shared_with_latest_prompt(whole)
            shortened.append((shared, whole[shared:]))
        return shortened

    async def _score(self, role: Role, turns: _Turns) -> None:
        responses = [session.episode.turns[index].responded.response for session, index in turns]
        logp: list[list[float]] = []
        with blaming_the_call():
            contexts = [session.context(index) for session, index in turns]
            answers = await self._ask(role, "score", turns, contexts, list(responses))
            if len(answers) != len(turns):
                raise ValueError(f"the {role} scored {len(answers)} of {len(turns)} responses")
            for (session, index), response, answer in zip(turns, responses, answers, strict=True):
                place, tokens = session.episode.place(index), len(response.token_ids)
                values = answer.logp if isinstance(answer, Scored) else answer
                logp.append(as_tokens(f"{place}: the {role}'s log-probs", values, as_logp))
                if len(logp[-1]) != tokens:
                    raise ValueError(f"{place}: the {role} gave {len(logp[-1])} log-probs for {tokens} tokens")
        # Invalid values stay out of the journal, so that the next run asks for them again.
        invalid = _invalid(logp, responses) if self._options.on_invalid == "raise" else []
        self._record(
            role,
            [
                GaveLogProbs(session.episode.number, index, role, logp[place])
                for place, (session, index) in enumerate(turns)
                if place not in invalid and role not in session.episode.turns[index].logp
            ],
        )
        if invalid:
            session, index = turns[invalid[0]]
            raise _invalid_log_prob(session.episode.place(index), role, logp[invalid[0]], responses[invalid[0]])
        for (session, index), answer in zip(turns, answers, strict=True):
            if role in session.episode.logits_needed and index in session.episode.unmeasured:
                if not isinstance(answer, Scored):
                    raise TypeError(
                        f'rank_by="{self._options.rank_by}" needs the {role}\'s logits, so its score must return '
                        "Scored(logp, logits) for each context that wants_logits"
                    )
                session.episode.turns[index].logits[role] = answer.logits

    async def _ask(self, role: Role, name: str, turns: _Turns, *arguments: object) -> list[Any]:
        method = getattr(self._models[role], name)

        def as_answers(answers: Any) -> list[Any]:
            if not isinstance(answers, Iterable):
                kind = type(answers).__name__
                raise TypeError(f"the {role}'s {name} gave a {kind}, not a list with an entry a context")
            return list(answers)

        def call() -> Any:
            # A generator does its work when it is read, and that belongs on the model's thread too.
            answers = method(*arguments)
            return answers if inspect.isawaitable(answers) else as_answers(answers)

        episodes = len({session for session, _ in turns})
        return as_answers(await self._calls.call(call, is_async=inspect.iscoroutinefunction(method), episodes=episodes))

    def _record(self, role: Role, events: Sequence[Event]) -> None:
        """Record a call's events, and the tokens that its model has read since its last ones."""
        model = self._models[role]
        before, now = self._tokens_read[id(model)], _tokens_read(model)
        self._tokens_read[id(model)] = now
        if now is not None and now > (before or 0):
            events = [*events, ReadTokens(role, now - (before or 0))]
        self._episodes.record(events)


def _release(requests: Iterable[_Request]) -> None:
    """Let the episodes go on, unless the run has cancelled them."""
    for request in requests:
        if not request.served.done():
            request.served.set_result(None)


def _tokens_read(model: object) -> int | None:
    count = getattr(model, "tokens_read", None)
    return count if isinstance(count, int) else None


def _invalid(logp: Sequence[Any], responses: Sequence[Response]) -> list[int]:
    """Return the places of the responses that one model's log-probs make invalid. None stands for no log-probs."""
    places = [place for place, values in enumerate(logp) if values is not None and not _are_ordinary(values)]
    if not places:
        return []
    given, masks = [logp[place] for place in places], [responses[place].active for place in places]
    statuses = response_scores(given, given, masks, on_invalid="skip").status.tolist()
    return [place for place, status in zip(places, statuses, strict=True) if status not in (Status.OK, Status.EMPTY)]


def _are_ordinary(logp: Sequence[float]) -> bool:
    """Whether the log-probs are well within the scorer's limits. Asking it would cost a quarter of a lone turn."""
    return all(-1000.0 < value <= 0.0 for value in logp)  # A NaN fails both comparisons.


def _invalid_log_prob(place: str, role: Role, logp: list[float], response: Response) -> ValueError:
    """Return the error for log-probs that are known to be invalid."""
    try:
        response_scores([logp], [logp], [response.active])
    except InvalidResponseError as error:
        return ValueError(
            f"{place}: token {error.token}: the {role} gave {logp[error.token]}, which is no log-prob. "
            'Options(on_invalid="skip") keeps such a response without a score'
        )
    raise AssertionError("the scorer found these log-probs invalid before")


def _mean_over_tokens(played: Played, options: Options) -> float | None:
    """Return the mean of `options.rank_by` over a response's active tokens, or None if it has no such score."""
    mask = played.responded.response.active
    if not any(mask):
        return None
    student = played.logits["student"]()
    teacher = played.logits["teacher"]() if options.rank_by == "reverse_kl" else student
    for role, logits in (("student", student), ("teacher", teacher)):
        if len(logits.shape) != 2 or len(logits) != len(mask):
            raise ValueError(f"the {role}'s logits have the shape {tuple(logits.shape)}, for {len(mask)} tokens")
    if hasattr(teacher, "to"):  # The two models may be on different GPUs.
        teacher = teacher.to(student.device)
    # Models that share a tokenizer may still pad their output layers to different widths.
    width = min(student.shape[1], teacher.shape[1])
    found = token_divergences(student[:, :width], teacher[:, :width], mask=mask, on_invalid="skip")
    values = as_list(found.reverse_kl if options.rank_by == "reverse_kl" else found.student_entropy)
    mean = math.fsum(values) / sum(mask)
    if math.isfinite(mean):
        return mean
    if options.on_invalid == "raise":
        raise ValueError(f'the {options.rank_by} is {mean}. Options(on_invalid="skip") leaves such a response unranked')
    return None
