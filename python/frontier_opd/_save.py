"""Writing files that the command reads."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from . import _json, _native
from ._arrays import ArrayLike
from ._columns import one_each
from ._frames import ArrowTable, table_rows
from ._inputs import Path
from ._ragged import matching_rows


def save_records(path: Path, records: Iterable[Mapping[str, Any]] | ArrowTable) -> None:
    """Writes rollouts, trials or results, as dicts or a table's rows, the way the command's `-o` does.

    The file is JSON Lines, compressed if its name ends in .gz or .zst, or Parquet if it ends in .parquet. Values may be
    arrays and tensors, on any device; every float reads back as the same number. The file is replaced whole, and only
    on success.
    """
    _native.save(path, _json.lines(table_rows(records), "record"))


def save_rollouts(
    path: Path, student: ArrayLike, teacher: ArrayLike, mask: ArrayLike | None = None, **columns: object
) -> None:
    """Writes a batch of padded or ragged rows with `save_records`, one response a line.

    Each of `columns`, such as `task`, `turn` or a field of your own, has one value a response, or one for all.
    """
    if reserved := columns.keys() & {"student_logp", "teacher_logp", "lengths", "offsets", "spans"}:
        raise TypeError(f"save_rollouts takes no {min(reserved)}: give rows, and a mask if they are padded")
    rows, lengths = matching_rows(student, teacher, mask)
    fields = {name: one_each(name, values, len(lengths)) for name, values in columns.items()} | rows
    save_records(path, (dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)))
