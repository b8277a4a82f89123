"""Turns what the user's code returns into plain values, as a row of a file will hold them."""

from __future__ import annotations

import json
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Literal, TypeVar

import numpy as np

Id = str | int
"""The name of a task, trajectory or state."""

Row = dict[str, Any]
"""One line of a file."""

Form = Literal["text", "json", "object"]
"""What an observation was. The text of an "object" only describes it, and cannot be turned back into it."""

Value = TypeVar("Value")


def unpadded(row: Row, name: str) -> list[Any]:
    """Return one of a row's per-token lists, cut where its `lengths` shows padding. A missing list is empty."""
    values, width = list(row.get(name) or ()), len(row.get("student_logp") or ())
    length = width if row.get("lengths") is None else int(np.asarray(row["lengths"]).item())
    return values[:length] if length < width else values


def as_id(value: Any, what: str) -> Id:
    """Return `value` as text or an integer, or refuse it now if it could not be saved later."""
    if isinstance(value, str):
        if value != as_unicode(value):
            raise ValueError(f"{what} must be valid Unicode to be saved, not {value!r}")
        return str(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} is text or an integer, not {value!r}")
    if not -(2**63) <= operator.index(value) < 2**64:
        raise ValueError(f"{what} must fit in 64 bits to be saved; give {value} as text")
    return operator.index(value)


def as_list(values: Any) -> list[Any]:
    """Return a sequence or array as a list, in one transfer if it is on a GPU."""
    return list(values.tolist() if hasattr(values, "tolist") else values)


def as_tokens(name: str, values: Any, kind: Callable[[Any], Value]) -> list[Value]:
    """Return one plain value a token."""
    try:
        return list(map(kind, as_list(values)))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a flat list or array with one number a token: {error}") from None


def as_logp(value: float | None) -> float:
    """Return a log-prob as a float. A server's null becomes NaN, which the scorer refuses where it is active."""
    return float("nan") if value is None else float(value)


def as_json(values: Mapping[str, Any]) -> Row:
    """Return a copy, with arrays as lists."""
    row: Row = json.loads(json.dumps(dict(values), default=_array_to_list)) if values else {}
    return row


def as_text(observation: object) -> tuple[str | None, Form]:
    """Return the text that is saved for an observation, or None for an object that prints only its address."""
    kind = type(observation)
    if kind in (dict, list, int, float):
        with suppress(TypeError, ValueError):
            text = as_unicode(json.dumps(observation, ensure_ascii=False))
            if json.loads(text) == observation:
                return text, "json"
    if kind.__str__ is object.__str__ and kind.__repr__ is object.__repr__:
        return None, "object"
    text = as_unicode(str(observation))
    return text, "text" if kind is str and text == observation else "object"


def as_unicode(text: str) -> str:
    """Escape lone surrogates, which Python's text may hold and UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()


def _array_to_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"{type(value).__name__} is not JSON, so it could not be saved")
    return value.tolist()
