"""From messages to a prompt's token ids, through the tokenizer's chat template."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError

from ..loop import Response
from .ends import Ends
from .messages import Message
from .text import BREAK, Codec, Markers, any_of, placeholder

# These stand in for messages, to see what a template writes around them.
_QUESTION, _ANSWER, _REPLY, _HIDDEN = (placeholder() for _ in range(4))
_ASKED: list[Message] = [{"role": "user", "content": _QUESTION}]
_ANSWERED: list[Message] = [*_ASKED, {"role": "assistant", "content": _ANSWER}]
_FOLLOW_UP: Message = {"role": "user", "content": _REPLY}
_CALL = {"id": "123456789", "type": "function", "function": {"name": "look", "arguments": {}}}
_CALLED: list[Message] = [*_ASKED, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]
_RESULT: Message = {"role": "tool", "name": "look", "tool_call_id": _CALL["id"], "content": _REPLY}


class Template:
    """A chat template, and what a few made-up conversations show of it.

    A prompt reads `... header opening response tail ... header`. The **header** is all that stands between a message
    and the place where the model starts to answer it. A few templates add an **opening** to past responses, which the
    model writes itself when it answers, such as gpt-oss's `<|channel|>final<|message|>`.
    """

    def __init__(self, tokenizer: Any, codec: Codec, variables: Mapping[str, Any]) -> None:
        self._tokenizer, self._codec, self._variables = tokenizer, codec, variables
        # Some tokenizers do not flag their template's tokens as special. DeepSeek's role markers are among those.
        source = str(tokenizer.chat_template)
        written = [text for text in codec.added.values() if text in source and not text.strip().isalnum()]
        self._control = Markers([*codec.special.texts, *written])
        self._escape_observation = lru_cache(4096)(self._control.escape)

        header = self._try(_ASKED).partition(_QUESTION)[2]
        before, _, after = self._try([*_ANSWERED, _FOLLOW_UP]).partition(_ANSWER)
        after_last = self._try(_ANSWERED, add_generation_prompt=False).partition(_ANSWER)[2]
        self.tails = after_last, after.partition(_REPLY)[0]
        """What follows a conversation's last response, and what follows an earlier one."""

        with_result = self._try([*_CALLED, _RESULT]) or self._try([*_ANSWERED, _RESULT])
        self._loses_results = bool(header) and _REPLY not in with_result
        headers = [text for text in (with_result.partition(_REPLY)[2], header) if text.strip()]
        self._space_after = {text.strip(): text[len(text.rstrip()) :] for text in headers}
        self._header = re.compile(f"({any_of(self._space_after)})")

        opening = before.partition(_QUESTION)[2].partition(header.strip() or _QUESTION)[2]
        self._opening, self._needless_opening = "", re.compile(any_of(()))
        if (first_marker := self._control.pattern.match(opening.lstrip())) and not self._understands(opening):
            self._opening = opening.strip()
            # A response that starts with the opening's first marker has opened itself in another way.
            self._needless_opening = re.compile(rf"{re.escape(opening)}(?=\s*{re.escape(first_marker[0])})")

    @property
    def has_parts(self) -> bool:
        """Whether a response may have several parts, each with an opening and a closing token, such as reasoning."""
        return bool(self._opening)

    def prompt_ids(self, messages: Sequence[Message], past: Sequence[Response], ends: Ends) -> list[int]:
        """Apply the template, and keep the ids that were sampled for the `past` responses.

        Text does not always tokenize back to the ids that it came from. With those ids kept, a prompt starts with the
        turn before it, which the model then need not read again. They are kept wherever the template changed only
        whitespace, as by trimming a response or spacing a tool call's JSON. Any other change is obeyed.
        """
        # The split alternates between text and headers, and ends with what follows the last header.
        parts = self._header.split(self._write(messages, past))
        headers, texts = parts[1::2], parts[2::2]
        # Responses are matched from the end, since a prompt may start with examples or drop the oldest turns.
        responses = dict(zip(reversed(range(len(texts) - 1)), reversed(past), strict=False))
        closings = [ends.closing, *((token,) for token in ends.ids)]
        followers = (*map(self._codec.decode, closings), *self.tails[1].split()[:1])

        prompt: list[int] = []
        pending, is_one_turn = parts[0], True
        for index, (header, text) in enumerate(zip(headers, texts, strict=True)):
            body = ends.body(responses[index].token_ids) if index in responses else None
            rest = None if body is None else self._after_response(text, self._codec.decode(body), followers)
            if body is None or rest is None:
                pending += header + text
                is_one_turn = is_one_turn and index == len(texts) - 1
            else:
                prompt += self._encode(pending + header + self._space_after[header], bool(prompt), is_one_turn)
                prompt += body
                pending, is_one_turn = rest, True
        return [*prompt, *self._encode(pending, bool(prompt), is_one_turn and bool(prompt))]

    def _encode(self, text: str, follows_text: bool, is_one_turn: bool) -> tuple[int, ...]:
        """A turn's text comes again in every later prompt. Other text may never come again, so it is not kept."""
        return (self._codec.encode_cached if is_one_turn else self._codec.encode)(text, follows_text)

    def _after_response(self, text: str, said: str, followers: tuple[str, ...]) -> str | None:
        """Return the rest of `text`, if it starts with what was `said` and one of `followers` comes next."""
        rest = _remove_prefix_but_for_whitespace(text, said)
        if rest is None or not rest.lstrip().startswith(tuple(filter(None, followers))):
            return None
        if self._control.pattern.match(rest.lstrip()):
            return rest.lstrip()  # Any whitespace before the end token is among the response's own ids.
        return rest.removeprefix(said[len(said.rstrip()) :])

    def _write(self, messages: Sequence[Message], past: Sequence[Response]) -> str:
        """Return the prompt as escaped text."""
        unmatched = list(past)
        safe = []
        for message in reversed(messages):
            if message["role"] == "assistant":
                safe.append(self._as_answer(message, unmatched.pop() if unmatched else None))
            elif message["role"] in ("system", "developer"):
                # Instructions may name markers such as <tool_call>, which the model knows as single tokens.
                safe.append(_map_texts(message, self._codec.special.escape))
            else:
                safe.append(_map_texts(message, self._escape_observation))
        safe.reverse()
        if self._loses_results and any(message["role"] == "tool" for message in safe):
            raise ValueError('the chat template has no place for a message with the role "tool": use the role "user"')
        try:
            text = self._render(safe)
        except TemplateError:
            # gpt-oss's template refuses a response with its own markers, such as one that was cut off as it reasoned.
            hidden = [_map_texts(message, lambda text: self._control.escape(text, using=_HIDDEN)) for message in safe]
            text = self._render(hidden).replace(_HIDDEN, "")
        return self._needless_opening.sub("", text) if self._opening else text

    def _as_answer(self, message: Message, response: Response | None) -> Message:
        """Return an assistant's message as the template expects it."""
        content = message.get("content")
        if self._opening and isinstance(content, str):
            message = {**message, "content": content.rpartition(self._opening)[2]}
        if response is None:
            return message

        def escape_what_was_spelled_out(text: str) -> str:
            if not self._control.pattern.search(text):
                return text
            # A model that quotes a marker from an observation writes it in ordinary tokens.
            written = {self._codec.added.get(token, "") for token in response.token_ids}
            said = self._codec.decode(tuple(response.token_ids))
            added_by_prompt = {marker for marker in self._control.pattern.findall(text) if marker not in said}
            return self._control.escape(text, but_for=written | added_by_prompt)

        escaped: Message = _map_texts(message, escape_what_was_spelled_out)
        return escaped

    def _understands(self, opening: str) -> bool:
        """Return whether the template makes sense of a response that has the opening in it, as most do of </think>."""
        answered = [*_ASKED, {"role": "assistant", "content": _HIDDEN + opening + _ANSWER}, _FOLLOW_UP]
        return self._try(answered).partition(_QUESTION)[2].partition(_ANSWER)[0].count(opening.strip()) == 1

    def _try(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> str:
        """Render a made-up conversation, or return nothing if the template refuses it."""
        try:
            return self._render(messages, add_generation_prompt)
        except (TemplateError, TypeError):
            return ""

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> str:
        options = {**self._variables, "add_generation_prompt": add_generation_prompt, "tokenize": False}
        return str(self._tokenizer.apply_chat_template(list(messages), **options))


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Return a message with `change` applied to every text in it, however deep."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_texts(key, change): _map_texts(entry, change) for key, entry in value.items()}
    if isinstance(value, (list, tuple)):
        return [_map_texts(entry, change) for entry in value]
    return value


def _remove_prefix_but_for_whitespace(text: str, prefix: str) -> str | None:
    """Return what follows `prefix` in `text`, where the two may be spaced differently. None means that it differs."""
    if text.lstrip().startswith(prefix.strip()):
        return text.lstrip()[len(prefix.strip()) :] if prefix.strip() else text
    position = 0
    for letter in "".join(prefix.split()):
        while text[position : position + 1].isspace():
            position += 1
        if text.startswith(BREAK, position):
            position += len(BREAK)
        if text[position : position + 1] != letter:
            return None
        position += 1
    return text[position:]
