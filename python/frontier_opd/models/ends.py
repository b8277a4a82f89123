"""Where a response ends: at a token of the model's stop list, or at one of the user's stop strings."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from .text import Codec

UNCLEAR = (
    "it is unclear which token ends a response, because the chat template closes one with none of the model's stop "
    "tokens: give end_ids"
)


class Ends:
    """The tokens and the strings that end a response.

    Args:
        codec: The tokenizer.
        stop_list: The tokens at which the model says that it stops, or the user's `end_ids`.
        tails: What the template writes after a conversation's last response, and after an earlier one.
        stop_strings: The user's.
        is_given: The stop list is the user's, so nothing is added to it.
        has_parts: The template's closing token may also end a part of a response, such as its reasoning.
    """

    def __init__(
        self,
        codec: Codec,
        stop_list: Sequence[int],
        tails: Sequence[str],
        stop_strings: Sequence[str],
        *,
        is_given: bool,
        has_parts: bool,
    ) -> None:
        self._codec, self._stop_strings = codec, stop_strings
        # A token holds at least one byte. One more token keeps the leading space of the first.
        self._tokens_in_a_stop_string = max((len(string.encode()) + 1 for string in stop_strings), default=0)
        runs = [list(takewhile(codec.added.__contains__, codec.encode(tail.lstrip()))) for tail in tails]
        self.closing = _find_closing(runs, stop_list, is_given, has_parts)
        """The tokens with which the model closes a plain answer. There are none where that is unclear."""
        self.ids = list(dict.fromkeys([*self.closing[-1:], *stop_list]))
        """Each of these tokens ends a response."""
        if not self.ids and not any(runs):
            raise ValueError("no token ends a response: give end_ids")

    def body(self, ids: Sequence[int]) -> tuple[int, ...]:
        """Return a response without the tokens that closed it."""
        tokens = tuple(ids)
        if self.closing and tokens[-len(self.closing) :] == self.closing:
            return tokens[: -len(self.closing)]
        return tokens[:-1] if tokens and tokens[-1] in self.ids else tokens

    def text(self, ids: Sequence[int]) -> str:
        """Return what a response says. Markers such as those of a tool call are part of it."""
        return self._codec.decode(self.body(ids))

    def reached(self, ids: Sequence[int]) -> bool:
        """Return whether a response that has come this far is over."""
        if ids[-1] in self.ids:
            return True
        if not self._stop_strings:
            return False
        latest = self._codec.decode(tuple(ids[-self._tokens_in_a_stop_string :]))
        return any(string in latest for string in self._stop_strings)

    def before_stop_string(self, text: str) -> str:
        """Return `text` up to the first stop string in it."""
        return text[: min((text.index(string) for string in self._stop_strings if string in text), default=None)]


def _find_closing(
    runs: Sequence[list[int]], stop_list: Sequence[int], is_given: bool, has_parts: bool
) -> tuple[int, ...]:
    """Choose from the runs of control tokens that the template writes after a response.

    The first token of a run need not stop the model. gpt-oss ends its reasoning with the `<|end|>` that also closes
    past responses, and Cohere 2 writes `<|END_RESPONSE|>` before its stop token. GLM writes nothing after a last
    response, and stops at the next speaker's `<|user|>`.
    """
    for run in runs:
        for length, token in enumerate(run, start=1):
            if token in stop_list:
                return tuple(run[:length])
    if is_given or not any(runs):
        return tuple(stop_list[:1])
    after_last, after_earlier = runs
    if after_last != after_earlier[:1]:
        return ()
    # One token closes every response, and the model does not list it. Where that token also closes the reasoning, the
    # list is right. Otherwise this is a base model, which lists only the end of a document.
    return tuple(stop_list[:1] if has_parts else after_last)
