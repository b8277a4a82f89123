"""Ray Data datasets, on a local Ray."""

import random

import numpy as np
import pytest
from support import DATA, exact_scores, read_lines, sample

import frontier_opd as fo

pa = pytest.importorskip("pyarrow", reason="needs the ray extra")
parquet = pytest.importorskip("pyarrow.parquet")
on_ray = pytest.importorskip("frontier_opd.ray")

RECORDS = read_lines(DATA / "rollouts.jsonl")
ALONE = fo.read_rollouts(DATA / "rollouts.jsonl")


def blocks(ray, *tables):
    return ray.data.from_arrow([pa.table(table) for table in tables])


@pytest.mark.parametrize(("files", "options"), [(1, {}), (5, {"budget": 2, "min_score": 0.6, "bridge_horizon": 2})])
def test_parquet_gives_the_bits_of_one_process_however_it_is_split(ray, tmp_path, files, options):
    rows = random.Random(files).sample(RECORDS, len(RECORDS))
    for part in range(files):
        parquet.write_table(pa.Table.from_pylist(rows[part::files]), tmp_path / f"{part}.parquet")
    scored = on_ray.response_scores(ray.data.read_parquet(str(tmp_path), override_num_blocks=files)).materialize()

    found = {(r["task"], r["trajectory"], r["turn"]): (r["disagreement"], r["agreement"]) for r in scored.take_all()}
    assert found == dict(zip(zip(*ALONE.ids.values(), strict=True), zip(*ALONE.scores, strict=True), strict=True))

    expected = [c._asdict() for c in sorted(fo.select_frontier(ALONE.scores.disagreement, **ALONE.visits, **options))]
    chosen = on_ray.select_frontier(scored, partitions=min(files, 2), **options).take_all()
    frontier = sorted(chosen, key=lambda row: (row["task"], row["rank"]))
    assert frontier == [{name: value for name, value in row.items() if name != "row"} for row in expected] != []


def test_tensor_columns_and_own_names(ray):
    student, teacher, mask = sample()
    rows = [{"lp": s, "teacher_logp": t[:], "action_mask": m} for s, t, m in zip(student, teacher, mask, strict=True)]
    ragged = [{name: values[: 10 + n] for name, values in row.items()} for n, row in enumerate(rows)]
    for items in (rows, ragged):
        dataset = ray.data.from_items(items, override_num_blocks=1)
        scored = on_ray.response_scores(dataset, fields={"student_logp": "lp", "mask": "action_mask"}).take_all()
        expected = exact_scores(*zip(*(item.values() for item in items), strict=True))
        assert [[row[name] for row in scored] for name in ("disagreement", "agreement", "tokens")] == expected


def test_nulls_integers_and_slices(ray):
    def table(student, teacher, mask):
        return pa.table({"student_logp": student, "teacher_logp": teacher, "mask": mask})

    cases = [
        (table([[-1.0], [None, -1.0], [None]], [[-2], [-2, -4], [-2]], [[1], [0, 1], [1]]).slice(1), [3, np.nan]),
        (table([[-1.0], [-1.0]], [[-2.0], [-3.0]], [None, [False]]), [1, np.nan]),
        (table([[]], [[]], [[]]), [np.nan]),
    ]
    statuses = []
    for block, expected in cases:
        scored = on_ray.response_scores(blocks(ray, block), on_invalid="skip").take_all()
        np.testing.assert_array_equal([row["disagreement"] for row in scored], expected)
        statuses += [row["status"] for row in scored]
    assert statuses == ["ok", "non_finite", "ok", "empty", "empty"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"teacher_logp": [[-1.0], [-1.0, -9999.0]]}, 'task "b", turn 7: token 1: teacher log-prob -9999'),
        ({"teacher_logp": [[-1.0, -1.0], [-1.0]]}, 'task "a", turn 6: unequal lengths'),
        ({"response_length": [1, 1]}, 'fields={"lengths": "response_length"}'),
        ({"loss_mask": [[1], [1, 0]]}, "there is no mask, but there is loss_mask"),
        ({"tokens": [[5], [5, 6]]}, "already a column 'tokens'"),
    ],
)
def test_bad_rows_are_named_by_their_ids(ray, changes, words):
    rows = {"task": ["a", "b"], "turn": [6, 7], **dict.fromkeys(("student_logp", "teacher_logp"), ([-1.0], [-1.0] * 2))}
    with pytest.raises(Exception, match=words):
        on_ray.response_scores(blocks(ray, rows | changes)).materialize()


def test_categories_and_blocks_with_no_rows(ray):
    visits = {"task": pa.array(["a", "b"]).dictionary_encode(), "state": pa.array(["s", "s"]).dictionary_encode()}
    visits |= {"trajectory": [0, 0], "turn": [0, 0], "remaining_turns": [9, 9], "valid_actions": [True, True]}
    visits |= {"replayable_prefix": [True, True], "student_logp": [[-1.0]] * 2, "teacher_logp": [[-2.0], [-3.0]]}
    frontier = on_ray.select_frontier(on_ray.response_scores(blocks(ray, visits))).take_all()
    assert sorted((row["task"], row["state"], row["score"]) for row in frontier) == [("a", "s", 1), ("b", "s", 2)]
    whole = pa.table(visits)
    gappy = blocks(ray, whole[:0], whole[:1], whole[:0], whole[:0])
    assert [row["task"] for row in on_ray.select_frontier(on_ray.response_scores(gappy)).take_all()] == ["a"]


def test_tasks_of_text_beside_the_task_that_single_task_gives(ray):
    rows = [RECORDS[0] | {"task": task, "remaining_turns": 9} for task in ("a", None)]
    scored = on_ray.response_scores(blocks(ray, pa.Table.from_pylist(rows)))
    frontier = on_ray.select_frontier(scored, single_task=True, assume_eligible=True).take_all()
    assert [row["task"] for row in frontier] == [0, "a"]


def test_the_gathered_table_decides_as_that_of_the_file(ray):
    scored = on_ray.response_scores(ray.data.from_items(RECORDS[::-1], override_num_blocks=2))
    gathered = on_ray.gather(scored.drop_columns(["student_logp", "teacher_logp"]))
    assert list(zip(*gathered.ids.values(), strict=True)) == sorted(zip(*ALONE.ids.values(), strict=True))
    assert sorted(chosen[:6] for chosen in gathered.select()) == sorted(chosen[:6] for chosen in ALONE.select())
    assert gathered.accept(DATA / "trials.jsonl").rows() == ALONE.accept(DATA / "trials.jsonl").rows()


def test_an_empty_dataset_has_an_empty_frontier(ray):
    whole = pa.Table.from_pylist(RECORDS[:3])
    for dataset in (blocks(ray, whole[:0]), blocks(ray, whole).filter(lambda _: False), ray.data.from_items([])):
        assert on_ray.select_frontier(on_ray.response_scores(dataset)).take_all() == []


def test_the_guard_sees_all_blocks_together(ray):
    shifted = [row | {"teacher_logp": row["teacher_logp"][1:] + row["teacher_logp"][:1]} for row in RECORDS]
    scored = on_ray.response_scores(ray.data.from_items(shifted, override_num_blocks=8)).materialize()
    scored = scored.drop_columns(["student_logp", "teacher_logp"])
    with pytest.raises(Exception, match=r"(?s)shifted.*allow_suspect="):
        on_ray.select_frontier(scored).materialize()
    assert on_ray.select_frontier(scored, fields={"student_logp": "student_logp"}, allow_suspect=True).count() == 32


def test_cells_that_ray_has_pickled(ray):
    rows = [{"student_logp": [-1.0, "junk"], "teacher_logp": [-3.0, -1.0], "mask": [1, 0]}]
    assert on_ray.response_scores(ray.data.from_items(rows)).take_all()[0]["disagreement"] == 2


def test_bad_options_are_refused_before_any_work(ray):
    dataset = blocks(ray, {"task": ["a"]})
    with pytest.raises(ValueError, match="budget must be"):
        on_ray.select_frontier(dataset, budget=-1)
    with pytest.raises(ValueError, match="'raise' or 'skip'"):
        on_ray.response_scores(dataset, on_invalid="ignore")


def test_a_turn_repeated_in_another_block_is_an_error(ray):
    visit = {"task": ["a"], "trajectory": [0], "turn": [0], "state": ["s"], "disagreement": [1.0]}
    flags = {"valid_actions": [True], "replayable_prefix": [True]}
    with pytest.raises(Exception, match='task "a", trajectory 0, turn 0 is repeated'):
        on_ray.select_frontier(blocks(ray, visit | flags, visit | flags)).materialize()
    with pytest.raises(Exception, match='no field "valid_actions"'):
        on_ray.select_frontier(blocks(ray, visit)).materialize()
