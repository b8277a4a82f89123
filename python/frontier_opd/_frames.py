"""The tables of pyarrow, pandas, polars and `datasets`, as Arrow streams or as rows.

None of these libraries is imported here. If a table is of a library's class, that library is already loaded.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any, Protocol

import numpy as np

from ._columns import LABELS, refuse_rounded

_DATASET_BATCH_ROWS = 4096


class ArrowTable(Protocol):
    """A table of pyarrow, pandas, polars or any other library that gives an Arrow stream."""

    def __arrow_c_stream__(self) -> object: ...


def is_a(data: object, module: str, name: str) -> bool:
    """`isinstance` with a class of a module that may not be loaded."""
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def is_table(data: object) -> bool:
    """Whether `arrow_stream` and `table_rows` take `data`."""
    return hasattr(data, "__arrow_c_stream__") or is_a(data, "pandas", "DataFrame") or is_a(data, "datasets", "Dataset")


def arrow_stream(table: Any, per_token: Iterable[str]) -> object | None:
    """The capsule of a table's Arrow stream, or None if only its rows can show what it holds.

    `per_token` names the columns that hold log-probs, masks and token ids.
    """
    if is_a(table, "datasets", "Dataset"):
        return _dataset_stream(table)
    if is_a(table, "pandas", "DataFrame"):
        return _pandas_stream(table, per_token)
    if is_a(table, "polars", "DataFrame"):
        kinds = {column: _standard_type(kind) for column, kind in table.schema.items()}
        table = table.cast({column: kind for column, kind in kinds.items() if kind != table[column].dtype})
    stream: object = table.__arrow_c_stream__()
    return stream


def table_rows(data: Any, labels: Iterable[str] = LABELS) -> Any:
    """The rows of a pandas, polars or pyarrow table as dicts. Anything else is returned as it is."""
    if is_a(data, "pandas", "DataFrame"):
        # As in its Arrow stream, an index with a name is a column.
        named = [name for name in data.index.names if name is not None and name not in data.columns]
        data = data.reset_index(named) if named else data
        names, rows = data.columns, data.to_dict("records")
    elif is_a(data, "polars", "DataFrame"):
        names, rows = data.columns, data.iter_rows(named=True)
    elif is_a(data, "pyarrow", "Table") or is_a(data, "pyarrow", "RecordBatch"):
        names, rows = data.column_names, data.to_pylist()
    else:
        return data
    # The rows hold every float as a float64. So look for rounded ids in the columns, which still have their types.
    for label in labels:
        if label in names:
            refuse_rounded(label, data[label])
    return rows


def _dataset_stream(dataset: Any) -> object | None:
    if dataset.format["type"] == "custom":  # Its transform makes the rows, and Arrow would not show that.
        return None
    tables = dataset.with_format("arrow").iter(batch_size=_DATASET_BATCH_ROWS)
    batches = (batch for table in tables for batch in table.to_batches())
    stream: object = sys.modules["pyarrow"].RecordBatchReader.from_batches(dataset.data.schema, batches)
    return arrow_stream(stream, ())


def _pandas_stream(frame: Any, per_token: Iterable[str]) -> object | None:
    # The stream needs pandas 2.2 and pyarrow.
    if not hasattr(frame, "__arrow_c_stream__") or find_spec("pyarrow") is None:
        return None
    # pyarrow would drop the masks of numpy's masked arrays.
    cells = (frame[name] for name in per_token if name in frame and frame[name].dtype == object)
    if any(issubclass(kind, np.ma.MaskedArray) for column in cells for kind in set(map(type, column.to_numpy()))):
        return None
    import pyarrow

    try:
        stream: object = frame.__arrow_c_stream__()
    except (pyarrow.ArrowException, OverflowError, TypeError):
        # A column holds what Arrow cannot, such as tensors, or both numbers and text. Only converting it tells.
        return None
    return stream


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
