"""Between text and token ids.

A tokenizer turns the text `<|im_end|>` into that control token wherever it stands. Where such text comes from the
environment, `escape` puts a break after its first character. The break passes through a chat template, and `encode`
tokenizes its two sides apart, so the model reads the same characters as ordinary tokens.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


def placeholder() -> str:
    """Return a word that no real text holds, and that a template's `trim` and `tojson` leave as it is."""
    return "x" + secrets.token_hex(12)


BREAK = placeholder()


def any_of(texts: Iterable[str]) -> str:
    """Return a pattern that matches the longest of these texts, and nothing if there are none."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


class Markers:
    """The texts of a set of control tokens."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.texts = frozenset(text for text in texts if len(text.strip()) > 1)
        self.pattern = re.compile(any_of(self.texts))

    def escape(self, text: str, *, but_for: Iterable[str] = (), using: str = BREAK) -> str:
        """Return `text` with a break in each of these markers, except those in `but_for`."""
        spared = set(but_for)
        return self.pattern.sub(lambda hit: hit[0] if hit[0] in spared else hit[0][0] + using + hit[0][1:], text)


class Codec:
    """A tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.id_count: int = max(tokenizer.get_vocab().values()) + 1
        """A model's output layer may be wider than this. The ids in that padding have no text."""
        added = tokenizer.added_tokens_decoder
        self.added: dict[int, str] = {token: entry.content for token, entry in added.items() if entry.content.strip()}
        """The text of each token that the tokenizer picks out before it splits the rest into words."""
        self.special = Markers(entry.content for entry in added.values() if entry.special)
        # Each turn's prompt repeats the pieces of the turns before it.
        self.encode_cached = lru_cache(4096)(self.encode)
        self.decode = lru_cache(4096)(self._decode)

    def encode(self, text: str, follows_text: bool = False) -> tuple[int, ...]:
        """Return the tokens of a text, which may be escaped."""
        # Python's text may hold lone surrogates, as in a file name that is not UTF-8. The loop saves them so too.
        first, *others = text.encode(errors="backslashreplace").decode().split(BREAK)
        ids = self._encode_within(first) if follows_text else self._encode_alone(first)
        for part in others:
            ids += self._encode_within(part)
        return tuple(ids)

    def token_texts(self, ids: Sequence[int]) -> list[str]:
        """Return a text for each token. A character that spans several tokens belongs to the last of them."""
        texts, previous, start = [], 0, 0
        for end in range(1, len(ids) + 1):
            # Decoded alone, a token can lose its leading space.
            known, text = self.decode(tuple(ids[previous:start])), self.decode(tuple(ids[previous:end]))
            if text.endswith(_INCOMPLETE) and end < len(ids):
                texts.append("")
            else:
                texts.append(text[len(known) :])
                previous, start = start, end
        return texts

    def _encode_alone(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _encode_within(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text. In the middle of a prompt, a leading line break takes it."""
        line_break, both = self._encode_alone("\n"), self._encode_alone("\n" + text)
        stayed_apart = len(both) > len(line_break) and both[: len(line_break)] == line_break
        return both[len(line_break) :] if stayed_apart else self._encode_alone(text)

    def _decode(self, ids: tuple[int, ...]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False))
