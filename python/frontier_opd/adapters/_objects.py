"""Reads a project's objects, or the dicts that they become in a dump or in JSON."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any


def optional(record: Any, name: str) -> Any:
    """The key or attribute `name`, or None."""
    return record.get(name, None) if isinstance(record, Mapping) else getattr(record, name, None)


def required(record: Any, name: str, place: str) -> Any:
    """The key or attribute `name`. `place` names the record in the error."""
    value = optional(record, name)
    if value is None:
        raise ValueError(f"{place} has no {name}")
    return value


def numbers(values: Iterable[Any]) -> list[Any]:
    """A list, array or tensor as a list."""
    listed: list[Any] = values.tolist() if hasattr(values, "tolist") else list(values)
    return listed
