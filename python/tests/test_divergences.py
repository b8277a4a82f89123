"""Divergences from logits on the CPU, against numpy in float64. The kernels' edge cases are in the Rust tests."""

import numpy as np
import pytest
from support import Foreign, assert_divergences, exact_divergences

import frontier_opd as fo

RNG = np.random.default_rng(0)
STUDENT, TEACHER = (RNG.standard_normal((2, 3, 6, 1031)) * 4).astype(np.float32)
IDS = RNG.integers(0, 1000, (3, 6))
MASK = np.arange(6) < np.array([[6], [0], [4]])

VIEWS = {
    "whole": lambda s, t, ids: (s, t, ids),
    "no ids": lambda s, t, ids: (s, t, None),
    "shifted and cut": lambda s, t, ids: (s[:, :-1, :1001], t[:, 1:, :1001].copy(), ids[:, 1:]),
    "one response": lambda s, t, ids: (s[1], t[1], None),
    "vocabulary first": lambda s, t, ids: (s, np.asfortranarray(t), ids.astype(np.int32)),
    "expanded": lambda s, t, ids: (s, np.broadcast_to(t[0, 0], t.shape), ids),
    "two types": lambda s, t, ids: (s.astype(np.float16), t, ids),
    "lists": lambda s, t, ids: (s.tolist(), t.tolist(), ids.tolist()),
}


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("view", VIEWS)
def test_every_view(view, device):
    student, teacher, ids = VIEWS[view](STUDENT, TEACHER, IDS)
    found = fo.token_divergences(student, teacher, ids, None, 0.7, 2.0, device=device)
    assert found.reverse_kl.dtype == np.float32
    assert_divergences(found, exact_divergences(student, teacher, ids, None, 0.7, 2.0))


def test_masked_rows_may_hold_anything():
    student, ids = np.where(MASK[..., None], STUDENT, np.nan), np.where(MASK, IDS, -100)
    found = fo.token_divergences(Foreign(student), Foreign(TEACHER), ids, MASK)
    assert_divergences(found, exact_divergences(STUDENT, TEACHER, IDS, MASK))
    empty = fo.token_divergences(STUDENT[:0], TEACHER[:0])
    assert (empty.forward_kl.shape, empty.mean_kl().shape) == ((0, 6), (0,))


def test_the_plain_function_has_no_gradient():
    torch = pytest.importorskip("torch")
    student = torch.from_numpy(STUDENT).bfloat16().requires_grad_()
    found = fo.token_divergences(student, torch.from_numpy(TEACHER))
    assert not found.reverse_kl.requires_grad and found.mean_kl().dtype == torch.float64
    assert_divergences(found, exact_divergences(student.tolist(), TEACHER))


def test_mean_kl_of_rows_packed_responses_and_spans():
    kl = exact_divergences(STUDENT, TEACHER)["reverse_kl"]
    padded = fo.token_divergences(STUDENT, TEACHER, mask=MASK)
    assert padded.mean_kl() == pytest.approx([kl[0].mean(), np.nan, kl[2, :4].mean()], rel=1e-4, nan_ok=True)
    assert padded.mean_kl(spans=[(2, 3, 6), (0, 1, 3)]) == pytest.approx([kl[2, 3], kl[0, 1:3].mean()], rel=1e-4)
    assert padded.mean_kl(spans=[]).shape == (0,)
    packed = fo.token_divergences(STUDENT[MASK], TEACHER[MASK])
    np.testing.assert_array_equal(packed.mean_kl(offsets=[0, 6, 6, 10]), padded.mean_kl())
    with pytest.raises(ValueError, match="offsets end at 9, but there are 10 values"):
        packed.mean_kl(offsets=[0, 9])


def test_the_mean_kl_ranks_what_a_sampled_token_hides():
    # Both turns sampled token 0. In the second the models agree on it, and on nothing else.
    student = np.log([[[0.5, 0.25, 0.25]], [[0.5, 0.499, 0.001]]], dtype=np.float32)
    teacher = np.log([[[0.4, 0.3, 0.3]], [[0.5, 0.001, 0.499]]], dtype=np.float32)
    found = fo.token_divergences(student, teacher, [[0], [0]])
    flags = {"valid_actions": True, "replayable_prefix": True, "remaining_turns": 4, "budget": 1}
    chosen = [
        fo.select_frontier(scores, task=0, trajectory=0, turn=[0, 1], state=["a", "b"], **flags)[0].state
        for scores in (fo.response_scores(found.student_logp, found.teacher_logp).disagreement, found.mean_kl())
    ]
    assert chosen == ["a", "b"]


@pytest.mark.parametrize("side", ["student", "teacher"])
def test_a_fault_is_named_or_skipped(side):
    logits = {"student_logits": STUDENT.copy(), "teacher_logits": TEACHER.copy()}
    logits[f"{side}_logits"][2, 3, 1030] = np.nan
    with pytest.raises(fo.InvalidResponseError, match=f"response 2, token 3: {side} logit 1030 is NaN") as caught:
        fo.token_divergences(**logits)
    assert caught.value.side == side
    skipped = fo.token_divergences(**logits, on_invalid="skip")
    assert np.argwhere(np.isnan(skipped.reverse_kl)).tolist() == [[2, 3]]
    assert np.isnan(skipped.mean_kl()).tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"teacher_logits": TEACHER[..., :1000]}, ValueError, r"pass student_logits\[\.\.\., :1000\]"),
        ({"teacher_logits": TEACHER[:, 1:]}, ValueError, "student has 3 x 6 rows of logits, but the teacher 3 x 5"),
        ({"teacher_logits": None}, TypeError, "teacher_logits is None"),
        ({"student_logits": STUDENT[0, 0]}, ValueError, r"student_logits .* \[tokens, vocab\]"),
        ({"student_logits": STUDENT.astype(float)}, TypeError, "f16, bf16 or f32"),
        ({"ids": IDS.T}, ValueError, "do not match"),
        ({"mask": MASK[:2]}, ValueError, "mask is 2 x 6"),
        ({"mask": MASK * 3}, ValueError, "mask value 3"),
        ({"teacher_temperature": 0}, ValueError, "temperature"),
    ],
)
def test_bad_input(changes, error, words):
    with pytest.raises(error, match=words):
        fo.token_divergences(**{"student_logits": STUDENT, "teacher_logits": TEACHER, "on_invalid": "skip", **changes})
