"""Between messages, text and token ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from ..loop import Context, Turn

Message = Mapping[str, Any]
"""A `role` and its `content`, as a chat template takes them."""

# Stands in for a response, to see where a template puts it. It is a private-use character, which no template changes.
_MARK = "\U0010fffd"
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


def chat(context: Context[Any], system: str | None = None) -> list[Message]:
    """Return the episode as a conversation: the user says each observation, and the assistant each response."""
    messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
    for turn in context.history:
        messages.append({"role": "user", "content": str(turn.observation)})
        messages.append({"role": "assistant", "content": turn.response.fields.get("text", turn.response.action)})
    return [*messages, {"role": "user", "content": str(context.observation)}]


class Codec:
    """A tokenizer, with its chat template and the tokens that end a response."""

    def __init__(
        self, tokenizer: Any, end_ids: Sequence[int] | None, model_end_ids: Sequence[int], template: Mapping[str, Any]
    ) -> None:
        self._tokenizer, self._template = tokenizer, template
        # Each turn's prompt repeats the pieces of the turns before it.
        self.encode = lru_cache(4096)(self._encode)
        self._decode = lru_cache(4096)(self._decode_ids)
        if end_ids is None:
            end_ids = [*self._end_of_turn(), tokenizer.eos_token_id, *model_end_ids]
        self.end_ids = list(dict.fromkeys(token for token in end_ids if token is not None))
        """The first is the one that follows a constrained action."""
        if not self.end_ids:
            raise ValueError("no token ends a response: give end_ids")

    def prompt_ids(self, messages: Sequence[Message], history: Sequence[Turn[Any]]) -> list[int]:
        """Apply the chat template, and keep the ids that were sampled for the responses of `history`.

        Text does not always tokenize back to the ids that it came from. With those ids kept, a prompt starts with the
        turn before it, and the two can be scored together.
        """
        marked = list(messages)
        bodies: list[tuple[int, ...]] = []
        texts: list[str] = []
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        # From the end, since a prompt may start with examples or drop the oldest turns.
        for index, turn in zip(reversed(answers), reversed(history), strict=False):
            content, ids = messages[index].get("content"), turn.response.token_ids
            # Masked ids may be a trainer's padding, which decodes to nothing and belongs in no prompt.
            is_sampled = all(turn.response.mask or ())
            if is_sampled and isinstance(content, str) and content.strip() == self.text(ids).strip():
                marked[index] = {**messages[index], "content": _MARK}
                bodies.insert(0, self._body(ids))
                texts.insert(0, content)
        whole = self._render(messages)
        *before, last = (self._render(marked) if bodies else whole).split(_MARK)
        filled = "".join(piece + text for piece, text in zip(before, texts, strict=False)) + last
        # Many templates trim a response. Any other change, such as dropping its reasoning, is the template's to make.
        if not bodies or len(before) != len(bodies) or "".join(filled.split()) != "".join(whole.split()):
            return list(self._encode(whole))
        prompt: list[int] = []
        for piece, body in zip(before, bodies, strict=True):
            # A space that the template writes only before past responses is part of their first token.
            prompt += self.encode(piece if last.endswith(" ") else piece.rstrip(" ")) + body
        return [*prompt, *self.encode(last)]

    def text(self, ids: Sequence[int]) -> str:
        """Return what a response says, without its end or any special token."""
        return self._decode(self._body(ids), True)

    def token_texts(self, ids: Sequence[int]) -> list[str]:
        """Return a text for each token. A character that spans several tokens belongs to the last of them."""
        texts, previous, start = [], 0, 0
        for end in range(1, len(ids) + 1):
            # Decoded alone, a token can lose its leading space.
            known, text = (self._decode(tuple(ids[previous:stop]), False) for stop in (start, end))
            if text.endswith(_INCOMPLETE) and end < len(ids):
                texts.append("")
            else:
                texts.append(text[len(known) :])
                previous, start = start, end
        return texts

    def _body(self, ids: Sequence[int]) -> tuple[int, ...]:
        return tuple(ids[:-1] if len(ids) and ids[-1] in self.end_ids else ids)

    def _end_of_turn(self) -> list[int]:
        """Return the added token that the template closes a response with, if any. It need not be the EOS token."""
        if self._tokenizer.chat_template is None:
            return []
        exchange = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": _MARK}]
        after = self._render(exchange).partition(_MARK)[2]
        return [token for token in self._encode(after)[:1] if token in self._tokenizer.added_tokens_decoder]

    def _render(self, messages: Sequence[Message]) -> str:
        if self._tokenizer.chat_template is None:
            raise ValueError("the tokenizer has no chat template, so the prompt function must return token ids")
        options = {**self._template, "add_generation_prompt": True, "tokenize": False}
        return str(self._tokenizer.apply_chat_template(list(messages), **options))

    def _encode(self, text: str) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False))

    def _decode_ids(self, ids: tuple[int, ...], skip_special: bool) -> str:
        options = {"skip_special_tokens": skip_special, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(list(ids), **options))
