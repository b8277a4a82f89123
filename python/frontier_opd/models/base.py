"""What the ready models share: everything between the loop's contexts and a backend's token ids."""

from __future__ import annotations

import hashlib
import math
import operator
import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..loop import Context, ContextFull, Response, Scored
from ..loop.protocols import Logits
from .ends import UNCLEAR, Ends
from .messages import Message, chat
from .passes import Pass, plan_passes
from .template import Template
from .text import Codec


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keyword arguments that every ready model takes."""

    prompt: Callable[[Context[Any]], Sequence[Message] | Sequence[int]] = chat
    """From a context to messages for the chat template, or to token ids."""
    action: Callable[[str], str] = str.strip
    """From a response's text, up to any stop string, to the environment's action."""
    choices: Callable[[Context[Any]], Iterable[str]] | None = None
    """From a context to the texts that the model may answer with. `None` allows any."""
    max_new_tokens: int = 256
    """The most tokens of a response. A choice is never cut short."""
    temperature: float = 1.0
    """For sampling only, as is `top_p`. 0 takes the likeliest token."""
    top_p: float = 1.0
    seed: int | None = None
    """Fixes the draws of this model's first run, its second run, and so on.

    A new model starts again at the first. If you make one in the middle of a training, add the step to its seed.
    """
    stop: Sequence[str] = ()
    """A response also ends with the token that completes one of these strings. They do not apply to choices."""
    end_ids: Sequence[int] | None = None
    """The tokens that end a response. By default, those of the model's own generation settings."""
    context_tokens: int | None = None
    """The most tokens of a prompt with its response. By default, what the model or its server says."""
    template: Mapping[str, Any] = field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking` or `tools`."""

    def __post_init__(self) -> None:
        """Refuse a setting that is out of range."""
        require_count("max_new_tokens", self.max_new_tokens)
        if self.context_tokens is not None:
            require_count("context_tokens", self.context_tokens, least=2)
        if self.seed is not None:
            require_count("seed", self.seed, least=0)
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be finite and 0 or more, not {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if isinstance(self.stop, str) or not all(isinstance(string, str) and string for string in self.stop):
            raise ValueError(f"stop must be a list of texts that are not empty, not {self.stop!r}")
        if self.end_ids is not None and len(self.end_ids) == 0:
            raise ValueError("no token ends a response: end_ids is empty")


class Request(NamedTuple):
    """A response for a backend to generate."""

    prompt: list[int]
    choices: dict[str, tuple[int, ...]] | None
    """Each text that the model may answer with, and its tokens with those that close it."""
    max_tokens: int
    seed: int
    wants_logits: bool


class Sample(NamedTuple):
    """A generated response."""

    ids: list[int]
    logp: list[float] | None
    """At temperature 1 and without constraint, if the backend has those."""
    logits: Logits | None = None


class Reading(NamedTuple):
    """What a model made of a pass."""

    logp: Sequence[float]
    """One for each of the pass's positions."""
    logits_of: Callable[[slice], Logits] | None = None
    """Given a slice of those positions, returns the function that makes their logits."""


class TokenModel(ABC):
    """The loop's `Model`, for a backend that takes and gives token ids."""

    scores_trajectories = True
    """Asks the loop for whole trajectories in one `score` call."""

    def __init__(self, tokenizer: Any, settings: Settings, own_end_ids: int | Sequence[int] | None) -> None:
        self.tokenizer, self.settings = tokenizer, settings
        self.tokens_read = 0
        """The tokens that the model has read so far, to respond and to score, padding included."""
        self.context_tokens = settings.context_tokens
        """The most tokens of a prompt with its response, or None if no limit is known."""
        self._codec = Codec(tokenizer)
        has_template = tokenizer.chat_template is not None
        self._template = Template(tokenizer, self._codec, settings.template) if has_template else None

        if settings.end_ids is None:
            own = [own_end_ids] if isinstance(own_end_ids, int) else own_end_ids or []
            stop_list = [token for token in (*own, tokenizer.eos_token_id) if token is not None]
        else:
            stop_list = list(map(operator.index, settings.end_ids))
        tails = () if self._template is None else self._template.tails
        has_parts = self._template is not None and self._template.has_parts
        self._ends = Ends(
            self._codec, stop_list, tails, settings.stop, is_given=settings.end_ids is not None, has_parts=has_parts
        )
        if settings.choices is not None and not self._ends.closing:
            raise ValueError(UNCLEAR)

        self._seeds = random.Random(settings.seed)
        self._run_seed: int | None = None
        self._responses_given: Counter[str] = Counter()
        """For each turn key, the responses that this run has given."""

    def start_run(self) -> None:
        """Draw the run's seed. With a turn's key it fixes that turn's draws, whatever shares its batch."""
        self._run_seed = self._draw_seed()
        self._responses_given.clear()

    def end_run(self) -> None:
        """Forget the run's seed and its observations."""
        self._run_seed = None
        self._codec.encode_cached.cache_clear()

    def prompt_ids(self, contexts: Sequence[Context[Any]]) -> list[list[int]]:
        """Return what the model reads before each response."""
        return [self._prompt(context) for context in contexts]

    def respond(self, contexts: Sequence[Context[Any]]) -> list[Response]:
        """Generate a response for each context, with its `text` and `token_texts` as fields.

        Raises:
            ContextFull: Some prompts leave no room for a response.
        """
        prompts = self.prompt_ids(contexts)
        offered = [self._choices(context) for context in contexts]
        least_room = [1 if choices is None else max(map(len, choices.values())) for choices in offered]
        self._require_room(contexts, [len(prompt) + room for prompt, room in zip(prompts, least_room, strict=True)])

        requests = []
        for context, prompt, choices, seed in zip(contexts, prompts, offered, self._turn_seeds(contexts), strict=True):
            max_tokens = self.settings.max_new_tokens if choices is None else self._longest_choice(choices)
            if self.context_tokens is not None:
                max_tokens = min(max_tokens, self.context_tokens - len(prompt))
            requests.append(Request(prompt, choices, max_tokens, seed, context.wants_logits))
        responses = [self._response(*pair) for pair in zip(requests, self._generate(requests), strict=True)]
        # A call that failed does not count, or a turn's draws would depend on whether another in its batch failed.
        self._responses_given.update(context.turn_key for context in contexts)
        return responses

    def score(self, contexts: Sequence[Context[Any]], responses: Sequence[Response]) -> list[list[float] | Scored]:
        """Return the log-probs of each response's tokens. Turns that extend each other are read once.

        Raises:
            ContextFull: Some prompts do not fit in the model with their responses.
        """
        for context, response in zip(contexts, responses, strict=True):
            self._require_same_tokens(context, response)
        prompts, tokens = self.prompt_ids(contexts), [response.token_ids for response in responses]
        self._require_room(contexts, [len(prompt) + len(ids) for prompt, ids in zip(prompts, tokens, strict=True)])

        passes = plan_passes(prompts, tokens)
        scores: list[list[float] | Scored] = [[] for _ in contexts]
        for one, reading in zip(passes, self._read(passes), strict=True):
            for index, part in one.parts.items():
                logp = list(reading.logp[part])
                if contexts[index].wants_logits and reading.logits_of is not None:
                    scores[index] = Scored(logp, reading.logits_of(part))
                else:
                    scores[index] = logp
        return scores

    @abstractmethod
    def _generate(self, requests: Sequence[Request]) -> Sequence[Sample]:
        """Return a response for each request, with the token that ended it."""

    @abstractmethod
    def _read(self, passes: Sequence[Pass]) -> Sequence[Reading]:
        """Return the log-probs at each pass's positions."""

    def _longest_choice(self, choices: dict[str, tuple[int, ...]]) -> int:
        """Return the most tokens that the backend may need to say one of the choices."""
        return max(map(len, choices.values()))

    def _draw_seed(self) -> int:
        return self._seeds.getrandbits(63)

    def _turn_seeds(self, contexts: Sequence[Context[Any]]) -> list[int]:
        """Return a seed for each context. A turn that is asked for again, as for the best of four, gets a new one."""
        run_seed, keys = self._run_seed, [context.turn_key for context in contexts]
        if run_seed is None or not all(keys):
            # Outside a run, every call draws afresh.
            call_seed = self._draw_seed()
            return [derive_seed(call_seed, index) for index in range(len(contexts))]
        seeds, repeats = [], {key: self._responses_given[key] for key in keys}
        for key in keys:
            seeds.append(derive_seed(run_seed, (key, repeats[key]) if repeats[key] else key))
            repeats[key] += 1
        return seeds

    def _response(self, request: Request, sample: Sample) -> Response:
        text = self._ends.text(sample.ids)
        is_free = request.choices is None
        return Response(
            self.settings.action(self._ends.before_stop_string(text) if is_free else text),
            sample.ids,
            mask=None if request.choices is None else self._mask_forced_end(sample.ids, text, request.choices),
            logp=sample.logp,
            fields={"text": text, "token_texts": self._codec.token_texts(sample.ids)},
            truncated=not self._ends.reached(sample.ids),
            logits=sample.logits,
        )

    def _mask_forced_end(self, ids: list[int], text: str, choices: Iterable[str]) -> list[int]:
        """Mask the end of a choice, unless the model chose it over going on to a longer choice.

        A teacher that would have written more gives that token a low log-prob. Since it is forced in every response,
        training on it would teach the student not to stop.
        """
        chosen = len(self._ends.body(ids))
        if any(choice != text and choice.startswith(text) for choice in choices):
            chosen += 1
        return [int(position < chosen) for position in range(len(ids))]

    def _prompt(self, context: Context[Any]) -> list[int]:
        prompt: Any = self.settings.prompt(context)
        if not isinstance(prompt, (str, Mapping)) and isinstance(prompt, Iterable):
            if not (items := list(prompt)):
                raise ValueError(f"{_place(context)}: the prompt is empty, so nothing predicts the first token")
            if isinstance(items[0], Mapping):
                if self._template is None:
                    raise ValueError("the tokenizer has no chat template, so the prompt function must return token ids")
                return self._template.prompt_ids(items, [turn.response for turn in context.history], self._ends)
            try:
                return list(map(operator.index, items))
            except TypeError:
                pass
        raise TypeError(f"{_place(context)}: a prompt is a list of messages or of token ids, not {prompt!r:.80}")

    def _choices(self, context: Context[Any]) -> dict[str, tuple[int, ...]] | None:
        if self.settings.choices is None:
            return None
        given = self.settings.choices(context)
        if isinstance(given, str) or not (choices := list(given)) or not all(isinstance(c, str) for c in choices):
            raise ValueError(f"{_place(context)}: choices must give a list of one or more texts, not {given!r:.80}")
        codec = self._codec
        return {choice: codec.encode_cached(codec.special.escape(choice)) + self._ends.closing for choice in choices}

    def _require_room(self, contexts: Sequence[Context[Any]], lengths: Sequence[int]) -> None:
        limit = self.context_tokens
        if too_long := [index for index, length in enumerate(lengths) if limit is not None and length > limit]:
            first = too_long[0]
            raise ContextFull(
                too_long,
                f"{_place(contexts[first])}: the prompt and its response need {lengths[first]} tokens, but the "
                f"model's context holds {limit}",
            )

    def _require_same_tokens(self, context: Context[Any], response: Response) -> None:
        """Ids from another tokenizer would score without complaint, so compare what a ready model took them for."""
        if {"text", "token_texts"} <= response.fields.keys():
            theirs, ours = list(response.fields["token_texts"]), self._codec.token_texts(response.token_ids)
            # A base model and its tuned version may have different names for the token that ends a response.
            if theirs[:-1] != ours[:-1]:
                raise ValueError(
                    f"{_place(context)}: the response {''.join(theirs)!r:.80} reads {''.join(ours)!r:.80} to the model "
                    "that scores it; the student and the teacher must share a tokenizer"
                )


def derive_seed(seed: int, key: object) -> int:
    """Return a seed of 63 bits that is the same in any process, and unrelated to that of any other key."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {key!r}".encode(), digest_size=8).digest(), "little") >> 1


def require_count(name: str, value: int, least: int = 1) -> None:
    """Refuse a setting that is not a whole number of at least `least`."""
    if not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be an integer of {least} or more, not {value!r}")


def _place(context: Context[Any]) -> str:
    return f"task {context.task!r}, turn {len(context.history)}"
