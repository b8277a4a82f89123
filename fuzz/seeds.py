"""Writes the small tables from which the parquet and arrow targets start. Usage: seeds.py parquet|arrow FOLDER"""

import datetime
import decimal
import json
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

TRIALS = Path(__file__).parents[1] / "tests/cases/rejections/trials.jsonl"
STUDENT, TEACHER = [[-1.0, -2.0], [-0.5, 0.0]], [[-1.5, -1.0], [-3.0, 0.0]]
PLAIN = {"trajectory": [0, 0], "turn": [0, 1], "state": ["a", "b"], "student_logp": STUDENT, "teacher_logp": TEACHER}

# Each seed is the plain table with these columns. Few columns keep a seed small, so that a change is likely to matter.
SEEDS = {
    "plain": {},
    "mask": {"mask": [[True, False], None], "lengths": [2, 1], "student_logp": [[-1.0, None], [-0.5, 0.0]]},
    "lookalikes": {"labels": [[7, 8], [9, 0]], "is_valid": [[1, 1], [1, 1]], "usage": [{"output_tokens": 2}] * 2},
    "objects": {"content": [[{"token": "a", "logprob": value} for value in row] for row in STUDENT]},
    "ids": {"token_ids": [[1, 2], [3, 4]], "teacher_token_ids": [[[1], [2]], [[3], [4]]]},
    "observed": {"state": pa.nulls(2), "observation": ["a", "b"], "actions": [["go"], []]},
    "lists": {
        "student_logp": pa.array(STUDENT, pa.list_(pa.float32(), 2)),
        "teacher_logp": pa.array(TEACHER, pa.large_list(pa.float16())),
        "task": pa.array(["t", "t"]).dictionary_encode(),
    },
    "texts": {"student_logp": pa.array(map(json.dumps, STUDENT), pa.json_()), "bytes": [b"\xff", b"a"]},
    "others": {
        "moment": [datetime.datetime(2026, 1, 2), None],
        "took": [datetime.timedelta(1), None],
        "price": [decimal.Decimal("1.25"), None],
        "map": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
    },
}
ONLY_IN_ARROW = {
    "runs": {"task": pc.run_end_encode(pa.array(["t", "t"])), "state": pa.array(["a", "b"], pa.string_view())},
    "views": {"student_logp": pa.array(STUDENT, pa.list_view(pa.float32()))},
    "union": {"task": pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array(["a", "b"])])},
}


def main(target: str, folder: Path) -> None:
    """Writes every seed that the format can hold."""
    seeds = SEEDS | (ONLY_IN_ARROW if target == "arrow" else {})
    tables = {name: pa.table(PLAIN | columns) for name, columns in seeds.items()}
    tables["trials"] = pa.Table.from_pylist([json.loads(line) for line in TRIALS.read_text().splitlines()[:2]])
    for name, table in tables.items():
        compression = "zstd" if name == "plain" else None
        if target == "parquet":
            pq.write_table(table, folder / name, compression=compression, store_schema=name in ("lists", "texts"))
            lines = [json.dumps(row, default=str) + "\n" for row in table.to_pylist()]
            (folder / f"{name}.jsonl").write_text("".join(lines))
            continue
        new_writer = pa.ipc.new_file if name in ("plain", "lists") else pa.ipc.new_stream
        with new_writer(folder / name, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
            writer.write_table(table)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
