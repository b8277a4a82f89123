"""Tables of pyarrow, pandas, polars and `datasets`, in memory and saved by this package."""

import numpy as np
import pytest
from doors import table
from support import DATA, assert_scores, exact_scores, read_lines, sample

import frontier_opd as fo

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")
datasets = pytest.importorskip("datasets")

ROLLOUTS, TRIALS = read_lines(DATA / "rollouts.jsonl"), read_lines(DATA / "trials.jsonl")


def frame(rows):
    return pd.DataFrame(rows).astype({"task": "category"})


def polars(rows):
    return pl.DataFrame(rows, infer_schema_length=None).with_columns(pl.col("task").cast(pl.Categorical))


def dataset(rows):
    return datasets.Dataset.from_list(rows)


def saved(make):
    def door(rows, path):
        fo.save_records(path := path.with_suffix(".parquet"), make(rows))
        return path

    return door


TABLES = {
    "pyarrow reader": lambda rows, _: pa.RecordBatchReader.from_batches(
        table(rows).schema, (batch for batch in table(rows).to_batches(7))
    ),
    "pyarrow slices": lambda rows, _: [table(rows)[:9], table(rows)[9:].to_batches()[0]],
    "pandas": lambda rows, _: frame(rows),
    "polars": lambda rows, _: polars(rows),
    "datasets": lambda rows, _: dataset(rows),
    "datasets, reordered": lambda rows, _: dataset(rows[::-1]).select(range(len(rows))[::-1]).with_format("numpy"),
    "datasets, transformed": lambda rows, _: dataset([{"n": n} for n in range(len(rows))]).with_transform(
        lambda batch: {name: [rows[n].get(name) for n in batch["n"]] for name in rows[0]}
    ),
    "datasets, iterable": lambda rows, _: dataset(rows).to_iterable_dataset(),
    "pyarrow, saved": saved(table),
    "pandas, saved": saved(lambda rows: frame(rows).set_index("turn")),
    "polars, saved": saved(polars),
}


def outcome(rollouts, trials):
    read, played = fo.read_rollouts(rollouts, keep_records=True), fo.read_trials(trials, keep_records=True)
    decisions = fo.accept_trials(read.scores.agreement, played, **read.ids)
    pool = fo.training_pool(read.records, [trial.bridge_records for trial in played], decisions)
    records = [{name: value for name, value in entry.response.items() if value is not None} for entry in pool]
    return [scores.tobytes() for scores in (*read.scores, decisions.gain)], read.visits, decisions.verdict, records


EXPECTED = outcome(DATA / "rollouts.jsonl", DATA / "trials.jsonl")


@pytest.mark.parametrize("kind", TABLES)
def test_every_table_gives_the_result_of_json_lines(kind, tmp_path):
    make = TABLES[kind]
    assert outcome(make(ROLLOUTS, tmp_path / "rollouts"), make(TRIALS, tmp_path / "trials")) == EXPECTED


STUDENT, TEACHER, MASK = sample()
LISTS = {
    "list": pa.list_,
    "large list": pa.large_list,
    "fixed-size list": lambda kind: pa.list_(kind, MASK.shape[1]),
}


@pytest.mark.parametrize("lists", LISTS)
@pytest.mark.parametrize(("floats", "flags"), [("float16", "bool"), ("float32", "int8"), ("float64", "float32")])
def test_every_kind_of_list_in_a_struct_with_nulls_under_the_mask(lists, floats, flags, tmp_path):
    def column(values, kind, hidden=None):
        flat = pa.array(values.astype(kind).ravel(), mask=None if hidden is None else hidden.ravel())
        return pa.FixedSizeListArray.from_arrays(flat, values.shape[1]).cast(LISTS[lists](flat.type))

    sides = pa.StructArray.from_arrays([column(side, floats, ~MASK) for side in (STUDENT, TEACHER)], ["ours", "theirs"])
    whole = pa.table({"logp": sides, "mask": column(MASK, flags)})
    pq.write_table(whole, tmp_path / "pyarrow")
    pl.from_arrow(whole).write_parquet(tmp_path / "polars")
    options = {"needs": "scores", "fields": {"student_logp": "logp.ours", "teacher_logp": "logp.theirs"}}
    for given in (whole, tmp_path / "pyarrow", tmp_path / "polars"):
        assert_scores(fo.read_rollouts(given, **options).scores, exact_scores(STUDENT, TEACHER, MASK))
    assert_scores(fo.read_rollouts(whole[2:5], **options).scores, exact_scores(STUDENT[2:5], TEACHER[2:5], MASK[2:5]))


def test_pandas_floats_for_integers_with_gaps_and_ids_in_the_index(tmp_path):
    rows = [{"trajectory": 0, "turn": turn, "student_logp": [-1.0], "teacher_logp": [-2.0]} for turn in range(2)]
    rows[0] |= {"remaining_turns": 5, "mask": [0]}
    given = pd.DataFrame(rows).assign(task="t", state=3).set_index(["task", "trajectory"])
    given.to_parquet(tmp_path / "x")
    for door in (given, tmp_path / "x"):
        read = fo.read_rollouts(door, assume_eligible=True)
        assert (read.task, read.remaining_turns, read.scores.tokens.tolist()) == (["t", "t"], [5, None], [0, 1])


def test_a_dataframe_that_arrow_cannot_hold():
    torch = pytest.importorskip("torch")
    sides = {"student_logp": [torch.tensor([-1.0]), -torch.ones(2)], "teacher_logp": [[-2.0], np.array([-3, -3])]}
    read = fo.read_rollouts(pd.DataFrame(sides | {"task": ["a", 1], "trajectory": 0, "turn": 0}), needs="ids")
    assert (read.task, read.scores.disagreement.tolist()) == (["a", 1], [1.0, 2.0])


def test_a_stream_that_fails_midway_gives_no_result():
    def batches():
        yield from table(ROLLOUTS).to_batches()
        raise OSError("the disk is gone")

    with pytest.raises(ValueError, match="the disk is gone"):
        fo.read_rollouts(pa.RecordBatchReader.from_batches(table(ROLLOUTS).schema, batches()))


@pytest.mark.parametrize("make", [pa.table, pd.DataFrame, pl.DataFrame])
def test_ids_that_a_narrow_float_may_have_rounded_are_refused(make, tmp_path):
    given = make({"student_logp": [[-1.0]], "teacher_logp": [[-2.0]], "task": np.float32([2**24 + 1])})
    with pytest.raises(ValueError, match="task is float32"):
        fo.save_records(tmp_path / "x.jsonl", given)
    with pytest.raises(ValueError, match="row 0: task must be"):
        fo.read_rollouts(given, needs="ids")


def test_polars_columns_of_nothing_but_nulls_and_of_wide_integers(tmp_path):
    sides = {"student_logp": [-1.0], "teacher_logp": [-3.0], "mask": None}
    ids = {"task": 2**63 + 1, "trajectory": 0, "turn": 0}
    rollouts = pl.DataFrame([sides | ids | {"info": {"won": None}}], schema_overrides={"task": pl.Int128})
    read = fo.read_rollouts(rollouts, needs="ids", keep_records=True)
    assert (read.scores.disagreement.tolist(), read.records) == ([2.0], rollouts.to_dicts())

    flags = {"replay_succeeded": True, "nonterminal_handoff": False, "continuation_complete": False}
    trials = pl.DataFrame([ids | {"task": "boil"} | flags | {"bridge": [sides], "continuation": []}])
    trials.write_parquet(tmp_path / "trials.parquet")
    trials.write_ipc(tmp_path / "trials.arrow")
    for door in (trials, tmp_path / "trials.parquet", tmp_path / "trials.arrow"):
        (trial,) = fo.read_trials(door)
        assert (trial.bridge, trial.continuation) == ([-2.0], [])


def test_a_dataframes_masked_arrays_are_refused():
    given = pd.DataFrame({"student_logp": [np.ma.array([-1.0, -7.0], mask=[0, 1])], "teacher_logp": [[-3.0, -1.0]]})
    with pytest.raises(TypeError, match="masked array"):
        fo.read_rollouts(given, needs="scores")


def test_a_missing_mask_that_pandas_has_made_nan():
    sides = {"student_logp": [-1.0, -1.0], "teacher_logp": [-3.0, -3.0]}
    rows = pd.DataFrame([sides | {"mask": [1, 0]}, sides]).to_dict("records")
    for keep_records in (False, True):
        assert fo.read_rollouts(rows, needs="scores", keep_records=keep_records).scores.tokens.tolist() == [1, 2]


def test_brotli_is_named_and_not_called_damage(tmp_path):
    pq.write_table(table(ROLLOUTS[:2]), tmp_path / "x.parquet", compression="brotli")
    with pytest.raises(ValueError, match="Brotli and LZO compression are not read"):
        fo.read_rollouts(tmp_path / "x.parquet")
