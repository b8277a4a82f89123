"""Parquet and Arrow files as pandas, polars, pyarrow and `datasets` write them, and our Parquet as they read it."""

import datetime
import decimal
import json
import struct

import pytest
from support import DATA, read_lines
from test_files import printed

import frontier_opd as fo

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
ROLLOUTS, TRIALS = DATA / "rollouts.jsonl", DATA / "trials.jsonl"


def write_ipc(new, table, path, **options):
    with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=100)


def with_pandas(rows):
    return pytest.importorskip("pandas").DataFrame(rows).astype({"task": "category"})


def with_polars(rows):
    polars = pytest.importorskip("polars")
    return polars.from_arrow(pa.Table.from_pylist(rows)).with_columns(polars.col("task").cast(polars.Categorical))


def with_datasets(rows):
    return pytest.importorskip("datasets").Dataset.from_list(rows)


def save_to_disk(rows, path):
    with_datasets(rows).save_to_disk(path.with_suffix(".folder"))
    next(path.with_suffix(".folder").glob("*.arrow")).rename(path)


WRITERS = {
    "pyarrow Parquet": lambda rows, path: pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=100),
    "pyarrow Parquet, gzip": lambda rows, path: pq.write_table(pa.Table.from_pylist(rows), path, compression="gzip"),
    "pyarrow file": lambda rows, path: write_ipc(pa.ipc.new_file, pa.Table.from_pylist(rows), path, compression="zstd"),
    "pyarrow stream": lambda rows, path: write_ipc(pa.ipc.new_stream, pa.Table.from_pylist(rows), path),
    "pandas Parquet": lambda rows, path: with_pandas(rows).to_parquet(path),
    "pandas Feather": lambda rows, path: with_pandas(rows).to_feather(path),
    "polars Parquet": lambda rows, path: with_polars(rows).write_parquet(path),
    "polars file": lambda rows, path: with_polars(rows).write_ipc(path),
    "polars stream": lambda rows, path: with_polars(rows).write_ipc_stream(path),
    "datasets Parquet": lambda rows, path: with_datasets(rows).to_parquet(path),
    "datasets folder": save_to_disk,
}


def everything(rollouts_path, trials_path):
    rollouts = fo.read_rollouts(rollouts_path, keep_records=True)
    lean = fo.read_rollouts(rollouts_path)
    trials = [
        (trial.task, trial.turn, list(trial.bridge), list(trial.continuation)) for trial in fo.read_trials(trials_path)
    ]
    return rollouts.records, lean.visits, lean.scores.disagreement.tolist(), trials


@pytest.mark.parametrize("writer", WRITERS)
def test_each_writers_file_gives_the_result_of_the_json(writer, tmp_path):
    paths = tmp_path / "rollouts", tmp_path / "trials"
    for path, source in zip(paths, (ROLLOUTS, TRIALS), strict=True):
        WRITERS[writer](read_lines(source), path)
    assert everything(*paths) == everything(ROLLOUTS, TRIALS)


@pytest.mark.parametrize(
    "kind",
    [
        pa.list_(pa.float16()),
        pa.large_list(pa.float32()),
        pa.list_(pa.float64(), 3),
        pa.list_view(pa.int32()),
        pa.large_list_view(pa.float32()),
        pa.fixed_shape_tensor(pa.float32(), [3]),
    ],
    ids=str,
)
def test_every_kind_of_list_is_read(kind, tmp_path):
    columns = {
        "student_logp": pa.array([[-9, -9, -9], [-1, None, -2], [-1, -1, -1]], kind),
        "teacher_logp": pa.array([[-9, -9, -9], [-2, -2, -4], [-4, -4, -4]], kind),
        "mask": [None, [True, False, True], None],
    }
    write_ipc(pa.ipc.new_file, pa.table(columns).slice(1), tmp_path / "r")
    assert fo.read_rollouts(tmp_path / "r", needs="scores").scores.disagreement.tolist() == [1.5, 3.0]


def test_fields_of_every_type_are_kept(tmp_path):
    moment = datetime.datetime(2026, 1, 2, 3, 4, 5)
    kept = {
        "local": (pa.array([moment]), "2026-01-02T03:04:05"),
        "utc": (pa.array([moment], pa.timestamp("ms", "UTC")), "2026-01-02T03:04:05Z"),
        "day": (pa.array([moment.date()]), "2026-01-02"),
        "took": (pa.array([1500], pa.duration("ms")), "1500 ms"),
        "price": (pa.array([decimal.Decimal("1.25")]), 1.25),
        "bytes": (pa.array([b"\xff\x00"]), "0xff00"),
        "map": (pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())), {"a": 1}),
        "json": (pa.array(['{"a": [1, "b"]}'], pa.json_()), {"a": [1, "b"]}),
        "nothing": (pa.nulls(1), None),
        "student_logp": (pa.array([[-1.0]]), [-1.0]),
        "teacher_logp": (pa.array([[-2.0]]), [-2.0]),
    }
    pq.write_table(pa.table({name: array for name, (array, _) in kept.items()}), tmp_path / "r")
    records = fo.read_rollouts(tmp_path / "r", needs="scores", keep_records=True).records
    assert records == [{name: value for name, (_, value) in kept.items()}]


def runs(values):
    return pytest.importorskip("pyarrow.compute").run_end_encode(pa.array(values))


def test_ids_and_lists_are_read_through_runs_dictionaries_and_unions(tmp_path):
    numbers_and_texts = [pa.array([7, 8]), pa.array(["x", "y"])]
    columns = {
        "task": runs(["a", "a", "b", "b"]),
        "trajectory": pa.UnionArray.from_dense(
            pa.array([0, 1, 0, 1], pa.int8()), pa.array([0, 0, 1, 1], pa.int32()), numbers_and_texts
        ),
        "turn": runs([0, 0, 0, 5]),
        "student_logp": pa.ListArray.from_arrays([0, 1, 2, 3, 5], runs([-1.0, -1.0, -2.0, -2.0, -2.0])),
        "teacher_logp": pa.DictionaryArray.from_arrays([0, 0, 0, 1], pa.array([[-3.0], [-3.0, -5.0]])),
    }
    table = pa.table(columns).slice(1)
    write_ipc(pa.ipc.new_stream, table, tmp_path / "r")
    for given in (table, tmp_path / "r"):
        read = fo.read_rollouts(given, needs="scores", keep_records=True)
        assert (read.task, read.trajectory, list(read.turn)) == (["a", "b", "b"], ["x", 8, "y"], [0, 0, 5])
        assert (read.scores.disagreement.tolist(), read.records) == ([2.0, 1.0, 2.0], table.to_pylist())


@pytest.mark.parametrize(
    ("student", "mask", "outcome"),
    [
        ([[-1.0], [None], [-2.0]], [[True], [False], [True]], 1.5),
        ([[-1.0, -7.0, -2.0]], [["1", "0", "1.0"]], 1.5),
        (["-1", "pad", "-2e0"], [1, 0, 1], 1.5),
        ([decimal.Decimal("-1.0"), None, decimal.Decimal("-2.0")], [1, 0, 1], 1.5),
        (["-1", "pad", "-2"], [1, 1, 1], 'token 1: student_logp holds "pad"'),
        ([True, True, True], [1, 1, 1], "token 0: student_logp holds true"),
        ([-1.0, -1.0, -1.0], [1, None, 1], "token 1: mask value null"),
        ([[-1.0, -1.0], [-1.0]], [1, 1, 1], "holds several lists"),
        (-1.5, [1, 1, 1], "must be a list with an entry a token, not -1.5"),
    ],
)
def test_unusual_lists_mean_what_they_do_in_json(student, mask, outcome, tmp_path):
    row = {"student_logp": student, "teacher_logp": [-3.0, -3.0, -3.0], "mask": mask}
    (tmp_path / "r").write_text(json.dumps(row, default=float))
    for given in (pa.Table.from_pylist([row]), tmp_path / "r"):
        if isinstance(outcome, str):
            with pytest.raises(ValueError, match=outcome):
                fo.read_rollouts(given, needs="scores")
        else:
            assert fo.read_rollouts(given, needs="scores").scores.disagreement.tolist() == [outcome]


def test_pyarrow_reads_the_pool(tmp_path):
    printed("pool", ROLLOUTS, TRIALS, "-o", tmp_path / "pool.parquet")
    rows = pq.read_table(tmp_path / "pool.parquet").to_pylist()
    given = [{name: value for name, value in row.items() if value is not None} for row in rows]
    assert given == printed("pool", ROLLOUTS, TRIALS)


def test_a_flipped_bit_in_a_page_with_a_checksum_is_damage(tmp_path):
    path, table = tmp_path / "r.parquet", pa.table({"student_logp": [[-1.0]], "teacher_logp": [[-2.5]]})
    pq.write_table(table, path, compression="none", write_statistics=False, write_page_checksum=True)
    assert fo.read_rollouts(path, needs="scores").scores.disagreement[0] == 1.5
    path.write_bytes(path.read_bytes().replace(struct.pack("<d", -2.5), struct.pack("<d", -2.75)))
    with pytest.raises(ValueError, match="damaged"):
        fo.read_rollouts(path, needs="scores")


def test_a_panic_in_apaches_reader_is_an_error_and_is_not_printed(tmp_path, capfd):
    path = tmp_path / "r.parquet"
    sides = {"student_logp": [[-1.0, -2.0], [-3.0]] * 9, "teacher_logp": [[-1.0, -2.5], [-3.0]] * 9}
    table = pa.table(sides | {"task": ["a", "b"] * 9, "mask": [[True, False], [True]] * 9})
    pq.write_table(table, path, compression="none", store_schema=False, write_statistics=False)
    whole, errors = path.read_bytes(), []
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + b"\0" + whole[at + 1 :])
        try:
            fo.read_rollouts(path, needs="scores")
        except ValueError as error:
            errors.append(str(error))
    assert any("its parts contradict each other" in error for error in errors)
    assert capfd.readouterr().err == ""


def test_a_dictionary_cannot_claim_more_values_than_it_holds(tmp_path):
    path = tmp_path / "r.parquet"
    pq.write_table(pa.table({"student_logp": [[-1.0]], "teacher_logp": [[-2.0]]}), path, compression="none")
    # In Thrift: the dictionary's header, its first field, and then the count of 1, which becomes 2**24.
    header, one, many = b"\x4c\x15", b"\x02", b"\x80\x80\x80\x10"
    path.write_bytes(path.read_bytes().replace(header + one, header + many, 1))
    with pytest.raises(ValueError, match=r"damaged.*claims more values than it holds"):
        fo.read_rollouts(path, needs="scores")
