"""Hands files and data in memory to the native readers.

This only changes the form of the data. Every rule about what it holds is in the readers, the same for all forms.
"""

from __future__ import annotations

import io
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import _json, _native
from ._arrays import from_list, is_array, is_list, to_numpy
from ._columns import LABELS, field_of, one_each, refuse_rounded
from ._frames import ArrowTable, arrow_stream, is_table, table_rows
from ._native import Array, Input
from ._ragged import is_ragged, rows_of

Path: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = Path | Iterable[Path]
Data: TypeAlias = Path | Iterable[Mapping[str, Any]] | Mapping[str, Any] | ArrowTable | Iterable[Path | ArrowTable]
"""A file's path, a list of dicts, a dict of columns, or a table; or a list of paths and tables, read as one batch."""
Allowed: TypeAlias = bool | str | Collection[str]
"""What the guard lets pass: True for every kind of fault, or the names of some."""
Role: TypeAlias = Literal["rollouts", "trials"]

_SIDES = ("student_logp", "teacher_logp")
_INTEGERS = (*LABELS, "lengths", "offsets")
_ALWAYS_PASSED_ENTRIES = 64
"""`_Lightener` never empties a list or a text of at most this many entries, whatever its field is called."""


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The options that all readers share."""

    needs: str = "states"
    fields: dict[str, str] = field(default_factory=dict)
    meta: list[Path] = field(default_factory=list)
    single_task: bool = False
    assume_eligible: bool = False
    on_invalid: str = "raise"
    allow_suspect: Allowed = False
    keep_records: bool = False
    keep_tokens: bool = False

    def __post_init__(self) -> None:
        for name, source in self.fields.items():
            if not isinstance(source, str):
                raise TypeError(f'fields[{name!r}] must be a name, or "" for none, not {source!r}')

    def sources(self, *names: str) -> list[str]:
        """What these fields are called in the data."""
        return [self.fields.get(name, name) for name in names]

    def per_token_sources(self) -> list[str]:
        """What the fields with an entry for each token are called in the data."""
        return _native.sources(self)[1]

    def sought_keys(self) -> set[str]:
        """The keys of a record under which the readers look for a field, or for a nested one."""
        sought = _native.sources(self)[0]
        return {
            ".".join(steps[:end]) for steps in (name.split(".") for name in sought) for end in range(len(steps) + 1)
        }


def inputs(data: Data, role: Role, reading: Reading) -> list[Input]:
    """The native form of `data`, whose `role` names it in messages."""
    if (whole := _file_or_table(data, role, role, reading)) is not None:
        return [whole]
    if isinstance(data, Mapping):
        return [_from_columns(data, role, role, reading)]
    # An open file iterates too, and its lines would be taken for names.
    if isinstance(data, (bytes, io.IOBase)) or not isinstance(data, Iterable):
        raise _unreadable(data, role)
    parts: list[Any] = list(data)
    if not parts and not isinstance(data, (list, tuple)):
        raise ValueError(f"no file was given for the {role}, and no rows")
    if not parts or isinstance(parts[0], Mapping):
        return [from_rows(parts, role, role, reading)]
    found = [_file_or_table(part, f"{role}[{number}]", role, reading) for number, part in enumerate(parts)]
    if None in found:
        raise _unreadable(parts[found.index(None)], role)
    return [part for part in found if part is not None]


def _unreadable(data: object, role: Role) -> TypeError:
    return TypeError(
        f"the {role} must be a file's path, dicts, a dict of columns or a table, not {type(data).__name__}"
    )


def _file_or_table(data: Any, name: str, role: Role, reading: Reading) -> Input | None:
    if isinstance(data, (str, os.PathLike)):
        return Input.file(data)
    if not is_table(data):
        return None
    if (stream := arrow_stream(data, reading.per_token_sources())) is not None:
        return Input.arrow(name, stream)
    return from_rows(list(table_rows(data, reading.sources(*LABELS))), name, role, reading)


def from_rows(rows: list[Any], name: str, role: Role, reading: Reading) -> Input:
    """Dicts. Log-probs go as arrays where they can, since printing them as JSON is far slower."""
    if reading.keep_records or not all(isinstance(row, Mapping) for row in rows):
        return Input.json(name, _lines(rows, name, reading))
    arrays, offsets = _packed(rows, reading) if role == "rollouts" else ({}, None)
    lighten = _Lightener(reading, arrays.keys())
    lines = _lines(map(lighten.response if role == "rollouts" else lighten.trial, rows), name, reading)
    if offsets is None:
        return Input.json(name, lines)
    return Input.arrays(name, _lend(arrays | {"offsets": offsets}), lines)


class _Lightener:
    """Shrinks a row before it is written as JSON for the native readers.

    It drops the fields that were already passed as arrays. It also empties each list or text that the readers do not
    look for and that is longer than the log-probs. The readers examine an unknown field only to see whether it is a
    mask or a length, and one so long is neither. This matters for prompts, whose total size grows with the square of an
    episode's turns.
    """

    def __init__(self, reading: Reading, packed: Collection[str]) -> None:
        self._packed, self._sought = set(packed), reading.sought_keys()
        (self._student,) = reading.sources("student_logp")
        self._parts = {"bridge", "continuation", *reading.sources("bridge", "continuation")}

    def response(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        student = row.get(self._student)
        if self._student not in self._packed and not _is_flat_list(student):
            return row
        longest = max(len(row[self._student]), _ALWAYS_PASSED_ENTRIES)
        lightened = {key: value for key, value in row.items() if key not in self._packed}
        for key, value in lightened.items():
            if key not in self._sought and _entries(value) > longest:
                # The name stays, since one such as `attention_mask` is refused whatever it holds.
                lightened[key] = "" if isinstance(value, str) else []
        return lightened

    def trial(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        def part(responses: list[Any]) -> list[Any]:
            return [self.response(each) if isinstance(each, Mapping) else each for each in responses]

        return {key: part(value) if key in self._parts and type(value) is list else value for key, value in row.items()}


def _is_flat_list(values: object) -> bool:
    return isinstance(values, list) and bool(values) and isinstance(values[0], (int, float))


def _entries(value: object) -> int:
    """The length of a list, a text or an array, and 0 for any other value."""
    if value is None or isinstance(value, (int, float, dict)):
        return 0
    return len(value) if isinstance(value, Sequence) else next(iter(getattr(value, "shape", ())), 0)


def _lines(rows: Iterable[Any], name: str, reading: Reading) -> bytes:
    lines = _json.lines(rows, f"{name}, row", reading.sources(*_INTEGERS), whole=reading.keep_records)
    return "".join(lines).encode()


def _lend(arrays: Mapping[str, NDArray[Any]]) -> list[Array]:
    return [Array.from_numpy(str(name), np.require(array, requirements="C"), False) for name, array in arrays.items()]


def _packed(rows: list[Any], reading: Reading) -> tuple[dict[str, NDArray[Any]], NDArray[np.int64] | None]:
    """Joins each per-token field of all the rows into one array, and returns those arrays and the rows' offsets.

    A field is packed only if every row holds it as a flat list of numbers, as long as the student's log-probs. If
    either side's log-probs cannot be packed, nothing is. What is not packed goes as JSON, and the readers say if it is
    wrong.
    """
    if not rows or "offsets" in reading.fields:
        return {}, None
    sides, arrays = reading.sources(*_SIDES), {}
    lengths: list[int] | None = None
    for source in reading.per_token_sources():
        # Only a mask may be packed from bools. Bools in another field go as JSON, so that the readers do not take them
        # for log-probs or token ids.
        parts = _number_rows(rows, source, "fiub" if [source] == reading.sources("mask") else "fiu")
        if parts is not None and lengths in (None, its_lengths := list(map(len, parts))):
            # An empty list is float64 to numpy, and would widen the others.
            arrays[source], lengths = np.concatenate([part for part in parts if len(part)] or parts), its_lengths
        elif source in sides:
            return {}, None
    floats = {side: arrays[side].astype(np.float64) for side in sides if arrays[side].dtype.kind != "f"}
    return arrays | floats, np.cumsum([0, *(lengths or [])])


def _number_rows(rows: list[Any], source: str, kinds: str) -> list[NDArray[Any]] | None:
    """Each row's `source`, if all are one-dimensional and of one of numpy's `kinds`."""
    parts = []
    for row in rows:
        values = row.get(source)
        part: NDArray[Any] | None = None
        if isinstance(values, (list, tuple)):
            part = _native.numbers(values if isinstance(values, list) else list(values))
        elif is_array(values):
            part = to_numpy(source, values)
        if part is None or part.ndim != 1 or (len(part) and part.dtype.kind not in kinds):
            return None
        parts.append(part)
    return parts


def _from_columns(columns: Mapping[str, Any], name: str, role: Role, reading: Reading) -> Input:
    """A dict of columns: arrays laid out as in an npz file, or else one value a row."""
    for source in reading.sources(*_INTEGERS):
        if is_array(values := field_of(columns, source)):
            refuse_rounded(source, values)
    sides = reading.sources(*_SIDES)
    if role == "rollouts":
        if all(side in columns and not is_ragged(columns[side]) for side in sides):
            return _from_arrays(columns, name, reading)
        if any(side not in columns and "." not in side for side in sides):
            # The layout is unknown, and the reader needs only the names to say what is missing.
            return from_rows([{key: [] for key in columns}], name, role, reading)
    count = _count_rows([*map(columns.get, sides), *columns.values()])
    return from_rows(_transposed(columns, 1 if count is None else count), name, role, reading)


def _from_arrays(columns: Mapping[str, Any], name: str, reading: Reading) -> Input:
    """Padded or packed log-probs. The columns that are not arrays of numbers go beside them, a record a row."""
    student, teacher, offsets, lengths = reading.sources(*_SIDES, "offsets", "lengths")
    arrays = {side: _as_array(side, columns[side], np.float64) for side in (student, teacher)}
    is_packed = arrays[student].ndim == 1
    arrays_even_as_lists = [offsets, lengths, *(reading.per_token_sources() if is_packed else ())]
    for key, values in columns.items():
        is_dense = is_array(values) and not isinstance(values, Mapping) and not is_ragged(values)
        if key not in arrays and (is_dense or (key in arrays_even_as_lists and is_list(values))):
            array = _as_array(key, values, None)
            if array.dtype.kind in "fiub":
                arrays[key] = array
    others = {key: values for key, values in columns.items() if key not in arrays}
    if offsets in arrays:
        count = arrays[offsets].size - 1
    elif lengths in arrays and arrays[lengths].ndim:
        count = arrays[lengths].size
    elif arrays[student].ndim > 1:
        count = len(arrays[student])
    else:
        count, others = 0, {}  # Nothing says where responses end, and the reader will refuse that.
    return Input.arrays(name, _lend(arrays), _lines(_transposed(others, count), name, reading) if others else None)


def _as_array(name: str, values: Any, list_dtype: type[np.generic] | None) -> NDArray[Any]:
    array = from_list(name, list(values), list_dtype) if is_list(values) else to_numpy(name, values)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def _count_rows(columns: Iterable[Any]) -> int | None:
    """The length of the first column that is not one value for all rows."""
    for values in columns:
        if isinstance(values, Mapping):
            if (count := _count_rows(values.values())) is not None:
                return count
        elif is_list(values) or (is_array(values) and getattr(values, "ndim", None) != 0):
            return len(rows_of("a column", values))
    return None


def _transposed(columns: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """A dict for each row. A dict among the columns holds columns too."""
    each = {
        key: _transposed(values, count) if isinstance(values, Mapping) else one_each(key, values, count)
        for key, values in columns.items()
    }
    return [{key: values[row] for key, values in each.items()} for row in range(count)]
