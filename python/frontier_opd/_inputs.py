"""Hands files and data in memory to the native readers.

This only changes the form of the data. Every rule about what it holds is in the readers, the same for all forms.
"""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import _json
from ._arrays import from_list, is_array, is_list, to_numpy
from ._columns import LABELS, field_of, one_each, refuse_rounded
from ._native import Array, Input
from ._ragged import is_ragged, rows_of

Path: TypeAlias = "str | os.PathLike[str]"
Paths: TypeAlias = "Path | Iterable[Path]"
Data: TypeAlias = Any
"""A file's path, a list of dicts, a dict of columns, or a table; or a list of paths and tables, read as one batch."""
Allowed: TypeAlias = bool | str | Collection[str]
"""What the guard lets pass: True for every kind of fault, or the names of some."""
Role: TypeAlias = Literal["rollouts", "trials"]

_SIDES = ("student_logp", "teacher_logp")
PER_TOKEN = (*_SIDES, "mask", "token_ids", "student_token_ids", "teacher_token_ids")
_INTEGERS = (*LABELS, "lengths", "offsets")
BULKY = "student_prompt_ids"
"""No rule reads this field, and it grows with the square of a trajectory's length."""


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


def inputs(data: Data, role: Role, reading: Reading) -> list[Input]:
    """The native form of `data`, whose `role` names it in messages."""
    if (whole := _file_or_table(data, role, role, reading)) is not None:
        return [whole]
    if isinstance(data, Mapping):
        return [_from_columns(data, role, role, reading)]
    # An open file iterates too, and its lines would be taken for names.
    if isinstance(data, (bytes, io.IOBase)) or not isinstance(data, Iterable):
        raise _unreadable(data, role)
    parts = list(data)
    if not parts and not isinstance(data, (list, tuple)):
        raise ValueError(f"no file was given for the {role}, and no rows")
    if not parts or isinstance(parts[0], Mapping):
        return [from_rows(parts, role, role, reading)]
    found = [_file_or_table(part, f"{role}[{number}]", role, reading) for number, part in enumerate(parts)]
    if None in found:
        raise _unreadable(parts[found.index(None)], role)
    return [part for part in found if part is not None]


def table_rows(data: Any, labels: Iterable[str] = LABELS) -> Any:
    """The rows of a pandas, polars or pyarrow table as dicts. Anything else is returned as it is."""
    if _is_a(data, "pandas", "DataFrame"):
        # As in its Arrow stream, an index with a name is a column.
        named = [name for name in data.index.names if name is not None and name not in data.columns]
        data = data.reset_index(named) if named else data
        names, rows = data.columns, data.to_dict("records")
    elif _is_a(data, "polars", "DataFrame"):
        names, rows = data.columns, data.iter_rows(named=True)
    elif _is_a(data, "pyarrow", "Table") or _is_a(data, "pyarrow", "RecordBatch"):
        names, rows = data.column_names, data.to_pylist()
    else:
        return data
    # In the rows, every float is a float64.
    for label in labels:
        if label in names:
            refuse_rounded(label, data[label])
    return rows


def _unreadable(data: object, role: Role) -> TypeError:
    return TypeError(
        f"the {role} must be a file's path, dicts, a dict of columns or a table, not {type(data).__name__}"
    )


def _is_a(data: object, module: str, name: str) -> bool:
    """`isinstance` with no import: if `data` is of a library's class, that library is loaded."""
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def _file_or_table(data: Any, name: str, role: Role, reading: Reading) -> Input | None:
    if isinstance(data, (str, os.PathLike)):
        return Input.file(data)
    if _is_a(data, "datasets", "Dataset"):
        if data.format["type"] == "custom":  # Its transform makes the rows, and Arrow would not show that.
            return from_rows(list(data), name, role, reading)
        tables = data.with_format("arrow").iter(batch_size=4096)
        batches = (batch for table in tables for batch in table.to_batches())
        data = sys.modules["pyarrow"].RecordBatchReader.from_batches(data.data.schema, batches)
    if _is_a(data, "pandas", "DataFrame"):
        # The stream needs pandas 2.2 and pyarrow, and a DataFrame can hold what Arrow cannot, such as tensors.
        with suppress(AttributeError, ImportError, TypeError, ValueError, OverflowError, NotImplementedError):
            if not any(_holds_masked_arrays(data[source]) for source in reading.sources(*PER_TOKEN) if source in data):
                return Input.arrow(name, data.__arrow_c_stream__())
        return from_rows(table_rows(data, reading.sources(*LABELS)), name, role, reading)
    if _is_a(data, "polars", "DataFrame"):
        kinds = {column: _standard_type(kind) for column, kind in data.schema.items()}
        data = data.cast({column: kind for column, kind in kinds.items() if kind != data[column].dtype})
    return Input.arrow(name, data.__arrow_c_stream__()) if hasattr(data, "__arrow_c_stream__") else None


def _holds_masked_arrays(series: Any) -> bool:
    """pyarrow would drop their masks."""
    return series.dtype == object and any(isinstance(cell, np.ma.MaskedArray) for cell in series)


def _standard_type(kind: Any) -> Any:
    """polars exports its nulls and its 128-bit integers in forms that Arrow's C interface does not have."""
    polars = sys.modules["polars"]
    if isinstance(kind, polars.List):
        return polars.List(_standard_type(kind.inner))
    if isinstance(kind, polars.Array):
        return polars.Array(_standard_type(kind.inner), kind.size)
    if isinstance(kind, polars.Struct):
        return polars.Struct({inner.name: _standard_type(inner.dtype) for inner in kind.fields})
    wide = polars.Decimal(38, 0)
    return {"Null": polars.Float64, "Int128": wide, "UInt128": wide}.get(str(kind), kind)


def from_rows(rows: list[Any], name: str, role: Role, reading: Reading) -> Input:
    """Dicts. Log-probs go as arrays where they can, since printing them as JSON is far slower."""
    arrays = _packed(rows, reading) if role == "rollouts" and not reading.keep_records else {}
    if not arrays:
        return Input.json(name, _lines(rows, name, reading))
    packed = (arrays.keys() - {"offsets"}) | ({BULKY} - set(reading.fields.values()))
    others = [{key: value for key, value in row.items() if key not in packed} for row in rows]
    return Input.arrays(name, _lend(arrays), _lines(others, name, reading))


def _lines(rows: Iterable[Any], name: str, reading: Reading) -> bytes:
    lines = _json.lines(rows, f"{name}, row", reading.sources(*_INTEGERS), whole=reading.keep_records)
    return "".join(lines).encode()


def _lend(arrays: Mapping[str, NDArray[Any]]) -> list[Array]:
    return [Array.from_numpy(str(name), np.require(array, requirements="C"), False) for name, array in arrays.items()]


def _packed(rows: list[Any], reading: Reading) -> dict[str, NDArray[Any]]:
    """The per-token fields that are plain rows of numbers, as long as the student's, end to end. With `offsets`."""
    if not rows or "offsets" in reading.fields or not all(isinstance(row, Mapping) for row in rows):
        return {}
    sides, arrays = reading.sources(*_SIDES), {}
    lengths: list[int] | None = None
    for source in reading.sources(*PER_TOKEN):
        kinds = "fiu" if source in sides else "fiub" if [source] == reading.sources("mask") else "iu"
        parts = _number_rows(rows, source, kinds)
        if parts is not None and lengths in (None, its_lengths := list(map(len, parts))):
            # An empty list is float64 to numpy, and would widen the others.
            arrays[source], lengths = np.concatenate([part for part in parts if len(part)] or parts), its_lengths
        elif source in sides:
            return {}
    floats = {side: arrays[side].astype(np.float64) for side in sides if arrays[side].dtype.kind != "f"}
    return arrays | floats | {"offsets": np.cumsum([0, *(lengths or [])])}


def _number_rows(rows: list[Any], source: str, kinds: str) -> list[NDArray[Any]] | None:
    """Each row's `source`, if all are one-dimensional and of one of numpy's `kinds`."""
    parts = []
    for row in rows:
        values = row.get(source)
        try:
            # Not `from_list`, which would turn None and text into numbers.
            part = to_numpy(source, values)
        except (TypeError, ValueError, RuntimeError):
            return None
        if part.ndim != 1 or (len(part) and part.dtype.kind not in kinds):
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
    arrays_even_as_lists = [offsets, lengths, *(reading.sources(*PER_TOKEN) if is_packed else ())]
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
