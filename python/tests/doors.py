"""Every way in which rows can reach the readers. Each door takes rows and a folder, and gives what to read."""

import json

import numpy as np
import pytest

PER_TOKEN = ("student_logp", "teacher_logp", "mask", "action_mask", "token_ids", "teacher_token_ids")


class CannotHoldError(Exception):
    """The rows have no form in this door's format."""


def columns(rows):
    names = {name: None for row in rows for name in row}
    return {name: [row.get(name) for row in rows] for name in names}


def table(rows):
    """Arrow has one type a column. Text under a mask's zeros becomes null, which is what it stands for."""
    pa = pytest.importorskip("pyarrow")

    def typed(name, values):
        if name not in PER_TOKEN:
            return values
        return [row and [value if isinstance(value, (int, float)) else None for value in row] for row in values]

    return pa.table({name: typed(name, values) for name, values in columns(rows).items()})


def arrays(rows, packed):
    if any("bridge" in row or len(row["student_logp"]) != len(row["teacher_logp"]) for row in rows):
        raise CannotHoldError
    found = table(rows).to_pydict()
    lengths = list(map(len, found["student_logp"]))
    for name in found.keys() & PER_TOKEN:
        kind = np.float64 if name.endswith("logp") else np.int64
        parts = [np.array([1] * n if row is None else row, kind) for row, n in zip(found[name], lengths, strict=True)]
        padded = [np.pad(part, (0, max(lengths) - len(part))) for part in parts]
        found[name] = np.concatenate(parts) if packed else np.stack(padded)
    if packed:
        return found | {"offsets": np.cumsum([0, *lengths])}
    return found if len(set(lengths)) == 1 else found | {"lengths": np.array(lengths)}


def json_lines(rows, path):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def parquet(rows, path):
    pytest.importorskip("pyarrow.parquet").write_table(table(rows), path)
    return path


def npz(rows, path):
    found = {name: np.asarray(values) for name, values in arrays(rows, packed=False).items()}
    if any(array.dtype.hasobject for array in found.values()):
        raise CannotHoldError
    with path.open("wb") as file:
        np.savez(file, **found)
    return path


DOORS = {
    "JSON Lines": json_lines,
    "Parquet": parquet,
    "npz": npz,
    "dicts": lambda rows, _: rows,
    "columns": lambda rows, _: columns(rows),
    "padded arrays": lambda rows, _: arrays(rows, packed=False),
    "packed arrays": lambda rows, _: arrays(rows, packed=True),
    "Arrow table": lambda rows, _: table(rows),
}
