"""Inputs that look like plain arrays and are not."""

import json

import numpy as np
import pytest
from support import assert_scores, exact_scores, read_lines, sample

import frontier_opd as fo

torch = pytest.importorskip("torch")
pd = pytest.importorskip("pandas")

VISITS = {"task": "t", "trajectory": [0, 1], "turn": 0, "valid_actions": True, "replayable_prefix": True}


@pytest.mark.parametrize(
    ("make", "first_rounded"),
    [
        (lambda ids: np.array(ids, np.float32), 2**24),
        (lambda ids: np.array(ids, np.float16), 2**11),
        (lambda ids: pd.Series(ids, dtype="float32"), 2**24),
        (lambda ids: torch.tensor(ids, dtype=torch.bfloat16), 2**8),
    ],
)
def test_ids_that_a_narrow_float_may_have_rounded_are_refused(make, first_rounded, tmp_path):
    exact, rounded = [first_rounded - 2, first_rounded - 1], make([-first_rounded, -first_rounded - 1])
    assert [c.state for c in fo.select_frontier([2.0, 1.0], state=make(exact), remaining_turns=9, **VISITS)] == exact
    with pytest.raises(ValueError, match=f"state is .*float.*rounds integers from {first_rounded} on"):
        fo.select_frontier([2.0, 1.0], state=rounded, **VISITS)
    with pytest.raises(ValueError, match=r"state is .*rounds integers"):
        fo.save_rollouts(tmp_path / "x.jsonl", [[-1], [-1]], [[-1], [-1]], state=rounded)
    fo.save_rollouts(tmp_path / "x.jsonl", [[-1], [-1]], [[-1], [-1]], reward=rounded)
    assert read_lines(tmp_path / "x.jsonl")[0]["reward"] == -first_rounded


def test_masked_arrays_are_refused_wherever_they_lie():
    masked = np.ma.array([[-0.5, -2], [-1, -7.0]], mask=[[0, 0], [0, 1]])
    for call in (
        lambda: fo.response_scores(list(masked), masked.data, lengths=[2, 2]),
        lambda: fo.response_scores([[-0.5, -2], masked[1]], masked.data, lengths=[2, 2]),
        lambda: fo.response_scores(masked.data, masked.data, list(masked < 0)),
        lambda: fo.token_logprobs([list(masked)], [[0, 0]]),
    ):
        with pytest.raises(TypeError, match="is a numpy masked array"):
            call()


@pytest.mark.parametrize("bytes_left", [0, 100])
def test_a_view_of_freed_storage_is_refused(bytes_left, tmp_path):
    base = -torch.ones(4, 9)
    whole, view, turned, rows = base[:], base[:, 1:], base.t(), list(base)
    base.untyped_storage().resize_(bytes_left)
    for call in (
        lambda: fo.response_scores(whole, whole),
        lambda: fo.response_scores(view, view),
        lambda: fo.response_scores(turned, turned),
        lambda: fo.response_scores(rows, rows),
        lambda: fo.response_scores(rows, rows, lengths=[1] * 4),
        lambda: fo.token_logprobs(view, [0] * 4),
        lambda: fo.select_frontier(rows[3], state="s", **VISITS),
        lambda: fo.save_rollouts(tmp_path / "x.jsonl", view, view),
    ):
        with pytest.raises(ValueError, match="its storage was freed or shrunk"):
            call()


def test_results_too_large_for_memory_are_an_exception():
    endless = np.broadcast_to(np.float32(-1), (2**45, 1))
    for call in (fo.response_scores, fo.token_gaps):
        with pytest.raises(MemoryError):
            call(endless, endless)
    with pytest.raises(MemoryError):
        fo.token_logprobs(endless[:, None], np.broadcast_to(np.int8(0), endless.shape))


def test_a_saved_dataframe_gives_its_rows(tmp_path):
    student, ids = pd.DataFrame([[-1.0, -2.0], [-3.0, -4.0]], columns=["a", "b"]), [[11, 12], [13, 14]]
    fo.save_rollouts(tmp_path / "x.jsonl", student, student, token_ids=pd.DataFrame(ids), own=pd.Series(ids))
    lines = map(json.loads, (tmp_path / "x.jsonl").read_text().splitlines())
    assert [(line["token_ids"], line["own"], line["student_logp"]) for line in lines] == [
        ([11, 12], [11, 12], [-1, -2]),
        ([13, 14], [13, 14], [-3, -4]),
    ]


@pytest.mark.parametrize("kind", [None, "numpy", "torch"])
def test_columns_of_a_dataset_are_scored(kind):
    datasets = pytest.importorskip("datasets")
    padded = dict(zip(("student", "teacher", "mask"), (side.tolist() for side in sample()), strict=True))
    ragged = {name: [row[: 3 + number] for number, row in enumerate(rows)] for name, rows in padded.items()}
    expected = exact_scores(*ragged.values())
    dataset = datasets.Dataset.from_dict(ragged).with_format(kind)
    assert_scores(fo.response_scores(*(dataset[name] for name in ragged)), expected)
    dataset = datasets.Dataset.from_dict(padded | {"lengths": range(3, 10)}).with_format(kind)
    assert_scores(fo.response_scores(*(dataset[name] for name in padded), lengths=dataset["lengths"]), expected)
