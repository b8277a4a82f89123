"""Writing files that the command reads."""

from __future__ import annotations

import gzip
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from ._arrays import ArrayLike, to_numpy
from ._columns import Column, one_each
from ._ragged import matching_rows

_OTHER_FORMATS = (".safetensors", ".npz", ".npy", ".parquet", ".pt", ".pth", ".pkl", ".pickle", ".zst", ".csv")


def save_records(path: str | os.PathLike[str], records: Iterable[Mapping[str, Any]]) -> None:
    """Writes rollouts, trials or results as JSON Lines, with gzip if the name ends in .gz.

    Values may be arrays and tensors, on any device; every float reads back as the same number. The file
    is replaced whole, and only on success.
    """
    target = Path(os.path.realpath(path))
    if Path(path).suffix in _OTHER_FORMATS:
        raise ValueError(f"{path}: this writes JSON Lines, so the name should end in .jsonl or .jsonl.gz")
    if target.exists():
        if not target.is_file():
            raise ValueError(f"{path} is not a regular file")
        # Replacing a file needs no permission to write it, so ask for that first.
        target.open("ab").close()
    unfinished = target.with_name(f".frontier-opd-{uuid.uuid4().hex}")
    try:
        with unfinished.open("xb") as file:
            if target.exists():
                shutil.copymode(target, unfinished)
            with gzip.GzipFile("", "wb", 6, file) if Path(path).suffix == ".gz" else nullcontext(file) as out:
                out.writelines(_line(number, record) for number, record in enumerate(records))
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(target)
    except FileNotFoundError as error:
        error.filename = os.fspath(path) if error.filename == str(unfinished) else error.filename
        raise
    finally:
        unfinished.unlink(missing_ok=True)


def save_rollouts(
    path: str | os.PathLike[str], student: ArrayLike, teacher: ArrayLike, mask: ArrayLike = None, **columns: Column
) -> None:
    """Writes a batch of padded or ragged rows with `save_records`, one response a line.

    Each of `columns`, such as `task`, `turn` or a field of your own, has one value a response, or one for all.
    """
    if reserved := columns.keys() & {"student_logp", "teacher_logp", "lengths", "offsets", "spans"}:
        raise TypeError(f"save_rollouts takes no {min(reserved)}: give rows, and a mask if they are padded")
    rows, lengths = matching_rows(student, teacher, mask)
    fields = {name: one_each(name, values, len(lengths)) for name, values in columns.items()} | rows
    save_records(path, (dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)))


def _line(number: int, record: Mapping[str, Any]) -> bytes:
    if not isinstance(record, Mapping):
        raise TypeError(f"record {number} must be a dict, not {type(record).__name__}")
    try:
        return json.dumps(dict(record), default=_plain).encode() + b"\n"
    except TypeError as error:
        raise TypeError(f"record {number}: {error}") from None


def _plain(value: object) -> Any:
    if not any(hasattr(value, protocol) for protocol in ("__array__", "__dlpack__")):
        raise TypeError(f"a {type(value).__name__} cannot be written as JSON")
    return to_numpy("a value", value).tolist()
