"""Per-response arguments, brought to the host in the forms that the native module reads."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arrays import AnyArray, ArrayLike, from_list, is_array, is_list, library_of, to_numpy
from ._ragged import rows_of

Id: TypeAlias = str | int
"""Names a task, trajectory or state. Integers order by value and strings by bytes; 1 and "1" differ."""
Column: TypeAlias = ArrayLike | Sequence[Id | float | None] | Id | float | None
"""One value a row, as a list or any array, or one value for all rows."""

LABELS: tuple[str, ...] = ("task", "trajectory", "turn", "state", "remaining_turns")
"""The fields that hold ids or counts."""


def column(name: str, values: AnyArray) -> object:
    """Converts a column of ids, counts or flags to a list or an int64 array. A single value stays a single value."""
    if values is None or isinstance(values, (list, str, bytes, int, float)):
        return values
    if isinstance(values, Sequence):
        return list(values)
    array = to_numpy(name, values)
    if array.dtype.kind in "fV":
        refuse_rounded(name, values)
    if array.ndim > 1:
        raise ValueError(f"{name} must have one value a row, but has shape {list(array.shape)}")
    if array.ndim == 1 and array.dtype.kind == "i":
        return np.require(array, np.int64, ["C", "A"])
    return array.tolist()


def one_each(name: str, values: Any, responses: int) -> list[Any]:
    """A field of any kind, with one value a response."""
    if name in LABELS:
        values = column(name, values)
    elif is_list(values) or len(getattr(values, "shape", ())) > 1:
        values = rows_of(name, values)
    elif is_array(values):
        values = to_numpy(name, values).tolist()
    values = values.tolist() if isinstance(values, np.ndarray) else values
    if not isinstance(values, list):
        return [values] * responses
    if len(values) != responses:
        raise ValueError(f"{name} has {len(values)} values for {responses} responses")
    return values


def field_of(record: Mapping[str, Any], name: str) -> Any:
    """A record's field, or None. Dots in the name lead into nested fields and lists."""
    if name in record or "." not in name:
        return record.get(name)
    value: Any = record
    try:
        for part in name.split("."):
            value = value.get(part) if isinstance(value, Mapping) else value[int(part)]
    except (LookupError, TypeError, ValueError):
        return None
    return value


def refuse_rounded(name: str, values: AnyArray) -> None:
    """Refuses ids or counts whose float type may have rounded them, as bfloat16 rounds 257 to 256.

    The readers have the same rule, but they cannot apply it once the values have been widened to Python's floats.
    """
    # numpy's kind for bfloat16 is "V".
    if to_numpy(name, values).dtype.kind in "fV":
        _native.refuse_rounded(library_of(values).lend(name, values, 0))


def turn_ids(task: Column, trajectory: Column, turn: Column) -> tuple[object, object, object]:
    """The three columns that name a turn."""
    return column("task", task), column("trajectory", trajectory), column("turn", turn)


def floats(name: str, values: AnyArray) -> NDArray[np.float64]:
    """One score a response. None, like NaN, stands for no score."""
    array = from_list(name, values, np.float64) if isinstance(values, (list, tuple)) else to_numpy(name, values)
    if array.ndim != 1:
        raise ValueError(f"{name} must have one value a response, but has shape {list(array.shape)}")
    return np.require(array, np.float64, ["C", "A"])


def count(name: str, value: int) -> int:
    """An option that counts something."""
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not 0 <= operator.index(value) < 2**63:
        raise ValueError(f"{name} must be between 0 and 2**63, not {value}")
    return value
