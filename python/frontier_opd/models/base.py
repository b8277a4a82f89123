"""What the ready models share: everything between the loop's contexts and a backend's token ids."""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..loop import Context, Response
from .passes import Pass, score_together
from .text import Codec, Message, chat


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keyword arguments that every ready model takes."""

    prompt: Callable[[Context[Any]], Sequence[Message] | Sequence[int]] = chat
    """From a context to messages for the chat template, or to token ids."""
    action: Callable[[str], str] = str.strip
    """From a response's text to the environment's action."""
    choices: Callable[[Context[Any]], Iterable[str]] | None = None
    """From a context to the texts that the model may answer with. `None` allows any."""
    max_new_tokens: int = 256
    """The most tokens of a response. A choice is never cut short."""
    temperature: float = 1.0
    """For sampling only, as is `top_p`. 0 takes the likeliest token."""
    top_p: float = 1.0
    end_ids: Sequence[int] | None = None
    """The tokens that end a response. By default, the template's end of turn and the EOS tokens."""
    template: Mapping[str, Any] = field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""

    def __post_init__(self) -> None:
        """Refuse a setting that is out of range."""
        require_count("max_new_tokens", self.max_new_tokens)
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be finite and 0 or more, not {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p}")


class Request(NamedTuple):
    """A response for a backend to generate."""

    prompt: list[int]
    choices: list[str] | None


class Sample(NamedTuple):
    """A generated response."""

    ids: list[int]
    logp: list[float] | None
    """At temperature 1 and without constraint, if the backend has those."""


class TokenModel(ABC):
    """The loop's `Model`, for a backend that takes and gives token ids."""

    scores_trajectories = True
    """Asks the loop for whole trajectories in one `score` call."""

    def __init__(self, tokenizer: Any, settings: Settings, model_end_ids: Sequence[int] = ()) -> None:
        self.tokenizer, self.settings = tokenizer, settings
        self.tokens_read = 0
        """The tokens that `score` has had the model read so far."""
        self._codec = Codec(tokenizer, settings.end_ids, model_end_ids, settings.template)

    def prompt_ids(self, contexts: Sequence[Context[Any]]) -> list[list[int]]:
        """Return what the model reads before each response."""
        return [self._prompt(context) for context in contexts]

    def respond(self, contexts: Sequence[Context[Any]]) -> list[Response]:
        """Generate a response for each context, with its `text` and `token_texts` as fields."""
        responses = []
        for ids, logp in self._generate([Request(self._prompt(c), self._choices(c)) for c in contexts]):
            text = self._codec.text(ids)
            fields = {"text": text, "token_texts": self._codec.token_texts(ids)}
            responses.append(Response(self.settings.action(text), ids, logp=logp, fields=fields))
        return responses

    def score(self, contexts: Sequence[Context[Any]], responses: Sequence[Response]) -> list[list[float]]:
        """Return the log-probs of each response's tokens. Turns that extend each other are read once."""
        for context, response in zip(contexts, responses, strict=True):
            self._require_same_tokens(context, response)

        def read(passes: Sequence[Pass]) -> Sequence[Sequence[float]]:
            self.tokens_read += sum(len(one.ids) for one in passes)
            return self._read(passes)

        return score_together(self.prompt_ids(contexts), [response.token_ids for response in responses], read)

    @abstractmethod
    def _generate(self, requests: Sequence[Request]) -> Sequence[Sample]:
        """Return a response for each request, with the token that ended it."""

    @abstractmethod
    def _read(self, passes: Sequence[Pass]) -> Sequence[Sequence[float]]:
        """Return the log-probs at each pass's positions."""

    def _prompt(self, context: Context[Any]) -> list[int]:
        prompt: Any = self.settings.prompt(context)
        if not isinstance(prompt, (str, Mapping)) and isinstance(prompt, Iterable):
            if not (items := list(prompt)):
                raise ValueError(f"{_place(context)}: the prompt is empty, so nothing predicts the first token")
            if isinstance(items[0], Mapping):
                return self._codec.prompt_ids(items, context.history)
            try:
                return list(map(operator.index, items))
            except TypeError:
                pass
        raise TypeError(f"{_place(context)}: a prompt is a list of messages or of token ids, not {prompt!r:.80}")

    def _choices(self, context: Context[Any]) -> list[str] | None:
        if self.settings.choices is None:
            return None
        given = self.settings.choices(context)
        if isinstance(given, str) or not (choices := list(given)) or not all(isinstance(c, str) for c in choices):
            raise ValueError(f"{_place(context)}: choices must give a list of one or more texts, not {given!r:.80}")
        return choices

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


def require_count(name: str, value: int, least: int = 1) -> None:
    """Refuse a setting that is not a whole number of at least `least`."""
    if not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be an integer of {least} or more, not {value!r}")


def _place(context: Context[Any]) -> str:
    return f"task {context.task!r}, turn {len(context.history)}"
