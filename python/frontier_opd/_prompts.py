"""The student's prompts, as the loop holds and saves them.

Each prompt of an episode repeats most of the one before it, so whole prompts would grow with the square of the turns.
A `Prompt` holds only what it adds. In Python, a row gives it as a whole list on request. In a file, the row has
`student_prompt_delta`: the number of tokens `shared` with the previous turn's prompt, and the tokens `added` to those.
"""

from __future__ import annotations

from collections.abc import ItemsView, Iterable, Iterator, Sequence, ValuesView
from typing import Any

import numpy as np

Row = dict[str, Any]

PROMPT = "student_prompt_ids"
PROMPT_DELTA = "student_prompt_delta"


class Prompt(Sequence[int]):
    """Token ids: the first `shared` of an `earlier` prompt, and then those `added`."""

    __slots__ = ("added", "earlier", "shared")

    def __init__(self, earlier: Prompt | None, shared: int, added: list[int]) -> None:
        self.earlier, self.shared, self.added = earlier if shared else None, shared, added

    def tolist(self) -> list[int]:
        """Return the whole prompt, as a new list."""
        pieces, missing = [self.added], self.shared
        prompt = self.earlier
        while prompt is not None and missing:
            if prompt.shared < missing:
                pieces.append(prompt.added[: missing - prompt.shared])
                missing = prompt.shared
            prompt = prompt.earlier
        whole: list[int] = []
        for piece in reversed(pieces):
            whole += piece
        return whole

    def __len__(self) -> int:
        return self.shared + len(self.added)

    def __getitem__(self, index: Any) -> Any:
        return self.tolist()[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self.tolist())

    def __eq__(self, other: object) -> bool:
        return self.tolist() == (other.tolist() if isinstance(other, Prompt) else other)

    def __repr__(self) -> str:
        return repr(self.tolist())

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.tolist(),)


class _RowWithPrompt(dict[str, Any]):
    """A dict that holds a `Prompt`, and gives it as a list. A copy or a pickle of it is a plain dict."""

    __slots__ = ()

    def __getitem__(self, name: str) -> Any:
        return _whole(super().__getitem__(name))

    def __iter__(self) -> Iterator[str]:
        # With an __iter__ of its own, `dict(row)`, `{**row}` and `row | other` go through __getitem__.
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def get(self, name: str, default: Any = None) -> Any:
        return _whole(super().get(name, default))

    def pop(self, name: str, *default: Any) -> Any:
        return _whole(super().pop(name, *default))

    def items(self) -> ItemsView[str, Any]:  # type: ignore[override]
        return ItemsView(self)

    def values(self) -> ValuesView[Any]:  # type: ignore[override]
        return ValuesView(self)


def _whole(value: Any) -> Any:
    return value.tolist() if type(value) is Prompt else value


def for_users(row: Row) -> Row:
    """Return a row that gives any `Prompt` in it as a list."""
    return _RowWithPrompt(row) if type(row.get(PROMPT)) is Prompt else row


def as_held(row: Row) -> Row:
    """Return a plain dict with the row's fields, without expanding its `Prompt` to a list."""
    return dict(dict.items(row))


def shared_length(earlier: list[int], later: list[int]) -> int:
    """Return the number of tokens with which both prompts begin."""
    length = min(len(earlier), len(later))
    if earlier[:length] == later[:length]:
        return length
    return int(np.argmax(np.not_equal(earlier[:length], later[:length])))


class PromptChains:
    """Links the prompts of a file's rows, which it must be given in order, to those of their previous turns."""

    def __init__(self) -> None:
        self._latest: dict[tuple[Any, Any], tuple[int, Prompt]] = {}
        """For each task and trajectory, the turn and prompt of its latest row."""

    def read(self, row: Row, ids: tuple[Any, Any, int]) -> Row:
        """Return a row for users, from one with a whole prompt or a delta. `ids` are its task, trajectory and turn."""
        if (delta := row.get(PROMPT_DELTA)) is not None:
            earlier = self._previous(ids)
            if not 0 <= delta["shared"] <= len(earlier or ()):
                raise ValueError(f"its {PROMPT_DELTA} needs the prompt of the previous turn, whose row must come first")
            row = _renamed(row, PROMPT_DELTA, PROMPT, Prompt(earlier, delta["shared"], delta["added"]))
        prompt = self._link(row, ids)
        return row if prompt is None else for_users(_renamed(row, PROMPT, PROMPT, prompt))

    def write(self, row: Row, ids: tuple[Any, Any, int]) -> Row:
        """Return a row as a file holds it."""
        prompt = self._link(row, ids)
        if prompt is None:
            return row
        return _renamed(row, PROMPT, PROMPT_DELTA, {"shared": prompt.shared, "added": prompt.added})

    def _previous(self, ids: tuple[Any, Any, int]) -> Prompt | None:
        turn, prompt = self._latest.get(ids[:2], (None, None))
        return prompt if isinstance(turn, int | float) and turn + 1 == ids[2] else None

    def _link(self, row: Row, ids: tuple[Any, Any, int]) -> Prompt | None:
        """Return the row's prompt as an addition to the previous turn's, or None if it has no list of token ids."""
        held, earlier = dict.get(row, PROMPT), self._previous(ids)
        if type(held) is Prompt and (held.earlier is None or held.earlier is earlier):
            prompt = held
        elif isinstance(whole := _whole(held), list) and set(map(type, whole)) <= {int}:
            shared = 0 if earlier is None else shared_length(earlier.tolist(), whole)
            prompt = Prompt(earlier, shared, whole[shared:])
        else:
            return None
        self._latest[ids[:2]] = ids[2], prompt
        return prompt


def with_whole_prompts(records: Iterable[Row]) -> list[Row]:
    """Return a file's records, or a bridge's, so that those which the loop saved give their prompts."""
    chains, rows = PromptChains(), []
    for index, record in enumerate(records):
        if record.get(PROMPT_DELTA) is not None:
            # A bridge's responses have no ids, and follow each other.
            ids = (record.get("task"), record.get("trajectory"), record.get("turn", index))
            try:
                record = chains.read(record, ids)
            except ValueError as error:
                raise ValueError(f"record {index}: {error}") from None
        rows.append(record)
    return rows


def _renamed(row: Row, old_name: str, new_name: str, value: Any) -> Row:
    """Return a copy of a row, with a new field in the place of an old one."""
    renamed = {new_name if name == old_name else name: held for name, held in dict.items(row)}
    renamed[new_name] = value
    return renamed
