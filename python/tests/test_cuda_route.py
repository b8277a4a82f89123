"""The route of GPU arrays through the package, on the stand-in driver. test_gpu.py has a real GPU's cases."""

import ctypes
import sys

import numpy as np
import pytest
from standin import Device, imitate_cupy, open_driver
from support import (
    assert_divergences,
    assert_logprobs,
    assert_scores,
    exact_divergences,
    exact_logprobs,
    exact_scores,
    sample,
)

import frontier_opd as fo

DRIVER = open_driver()
pytestmark = pytest.mark.skipif(DRIVER is None, reason="needs the stand-in driver: run under scripts/with-standin")

HOST = STUDENT, TEACHER, MASK = sample()
EXPECTED = exact_scores(*HOST)


@pytest.fixture
def cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", module := imitate_cupy(DRIVER))
    return module


@pytest.fixture(params=["dlpack", "cupy"])
def upload(request, cupy):
    """Makes arrays whose values arrive late, on a side stream."""
    kind = Device if request.param == "dlpack" else cupy.ndarray
    with DRIVER.side_stream():
        yield lambda *arguments: kind(DRIVER, *arguments)


VIEWS = {
    "contiguous": lambda a: (a,),
    "float16": lambda a: (a.astype(np.float16),),
    "offset": lambda a: (np.pad(a, 3), lambda whole: whole[3:-3, 3:-3]),
    "transposed": lambda a: (a.T, np.transpose),
    "reversed": lambda a: (a[::-1, ::-1], lambda whole: whole[::-1, ::-1]),
}


@pytest.mark.parametrize("on_invalid", ["raise", "skip"])
@pytest.mark.parametrize("view", VIEWS)
def test_every_view_gives_the_cpus_bits(upload, view, on_invalid):
    def arrays():
        return [upload(*VIEWS[view](array)) for array in HOST]

    assert_scores(fo.response_scores(*arrays(), on_invalid=on_invalid), EXPECTED)
    assert fo.token_gaps(*arrays(), on_invalid=on_invalid).tolist() == np.where(MASK, STUDENT - TEACHER, 0).tolist()
    context = ctypes.c_void_p()
    DRIVER.library.cuCtxGetCurrent(ctypes.byref(context))
    assert context.value is None


def test_layouts_and_lists(upload):
    lengths, arrays = [70, 0, 1, 64, 65, 3, 17], [upload(array) for array in HOST]
    rows = [[row[:n] for row, n in zip(array, lengths, strict=True)] for array in HOST]
    expected, packed = exact_scores(*rows), [upload(np.concatenate(side)) for side in rows]
    assert_scores(fo.response_scores(*arrays, lengths=upload(lengths)), expected)
    assert_scores(fo.response_scores(*arrays[:2], MASK.tolist(), lengths=lengths, on_invalid="skip"), expected)
    assert_scores(fo.response_scores(*arrays, spans=[(row, 0, n) for row, n in enumerate(lengths)]), expected)
    assert_scores(fo.response_scores(*packed, offsets=upload(np.cumsum([0, *lengths]))), expected)
    assert fo.response_scores(*arrays, spans=[]).status.tolist() == []


def test_skipping_needs_no_wait_and_results_stay_on_the_gpu(cupy):
    arrays, ids = [cupy.asarray(array) for array in HOST], cupy.asarray(np.zeros(7, int))
    ran = DRIVER.marker()
    scores = fo.response_scores(*arrays, on_invalid="skip")
    results = [*scores, fo.token_gaps(*arrays, on_invalid="skip")]
    results += fo.logit_scores(arrays[0], arrays[1], ids, on_invalid="skip")
    results += [fo.token_divergences(arrays[0], arrays[1], ids, on_invalid="skip").reverse_kl]
    assert not ran.value and all(isinstance(result, cupy.ndarray) for result in results)
    fo.response_scores(*arrays)
    assert ran.value
    assert_scores(scores, EXPECTED)


def test_another_librarys_array_makes_the_call_wait(cupy):
    student, ran = cupy.asarray(STUDENT), DRIVER.marker()
    scores = fo.response_scores(student, Device(DRIVER, TEACHER), Device(DRIVER, MASK), on_invalid="skip")
    assert ran.value
    assert_scores(scores, EXPECTED)


def test_invalid_values(upload):
    teacher = TEACHER.copy()
    teacher[3, 66] = np.nan
    with pytest.raises(fo.InvalidResponseError, match="response 3, token 66: teacher"):
        fo.response_scores(upload(STUDENT), upload(teacher))
    assert fo.response_scores(upload(STUDENT), upload(teacher), on_invalid="skip").status.tolist()[2:5] == [0, 2, 0]
    with pytest.raises(ValueError, match="response 0: length 71"):
        fo.response_scores(upload(STUDENT), upload(TEACHER), lengths=[71] * 7)


def test_a_call_that_does_not_wait_gives_bad_masks_and_layouts_a_status(cupy):
    mask, lengths = cupy.asarray(MASK * np.arange(7)[:, None]), cupy.asarray([70] * 6 + [71])
    scores = fo.response_scores(cupy.asarray(STUDENT), cupy.asarray(TEACHER), mask, lengths=lengths, on_invalid="skip")
    assert [fo.Status(code).name for code in scores.status.tolist()] == ["EMPTY", "OK", *["BAD_MASK"] * 4, "BAD_LAYOUT"]


def test_inputs_on_different_devices_are_an_error(upload):
    with pytest.raises(ValueError, match="student_logp is on cuda:0, but mask is on cpu"):
        fo.response_scores(upload(STUDENT), upload(TEACHER), MASK)
    with pytest.raises(ValueError, match="student_logp is on cpu, but teacher_logp is on cuda:0"):
        fo.response_scores(STUDENT, upload(TEACHER))
    with pytest.raises(ValueError, match="logits is on cuda:0, but ids is on cpu"):
        fo.token_logprobs(upload(STUDENT), np.zeros(7, int))
    with pytest.raises(ValueError, match="device=reference cannot read it"):
        fo.response_scores(upload(STUDENT), upload(TEACHER), device="reference")


def test_host_data_can_be_sent_to_the_gpu():
    assert_scores(fo.response_scores(*HOST, device="cuda"), EXPECTED)
    assert fo.diagnostic(device="cuda")["device"].startswith("stand-in")


def test_logits(upload):
    logits, ids = sample(6, 1033)[0].reshape(2, 3, 1033), np.array([[0, 5, 1030], [7, 1000, -100]])
    sliced, shifted = upload(logits, lambda whole: whole[:, :-1, :1031]), upload(ids, lambda whole: whole[:, 1:])
    active = ids[:, 1:] >= 0
    expected = np.where(active, exact_logprobs(logits[:, :-1, :1031], ids[:, 1:], 0.5), 0)
    assert_logprobs(fo.token_logprobs(sliced, shifted, upload(active), 0.5), expected)
    with pytest.raises(fo.InvalidResponseError, match="response 1, token 1"):
        fo.token_logprobs(sliced, shifted)
    assert fo.logit_scores(sliced, sliced, shifted, upload(active)).agreement.tolist() == [0, 0]


def test_divergences(upload):
    student, teacher = (side.reshape(2, 3, 1033) for side in sample(6, 1033)[:2])
    ids, mask = np.array([[0, 5, 1030], [7, 1000, 9]]), np.array([[1, 1, 1], [0, 1, 0]])
    expected = exact_divergences(student[..., 1:-1], teacher[..., :-2], ids, mask, 0.5)
    sides = upload(student, lambda whole: whole[..., 1:-1]), upload(teacher[..., :-2].astype(np.float16))
    found = fo.token_divergences(*sides, upload(ids), upload(mask), 0.5)
    assert_divergences(found, expected)
    assert found.mean_kl().tolist() == pytest.approx(expected["reverse_kl"].sum(1) / mask.sum(1), rel=1e-4)
    assert_divergences(fo.token_divergences(student, teacher, device="cuda"), exact_divergences(student, teacher))
    teacher[1, 2, 3] = np.inf
    with pytest.raises(fo.InvalidResponseError, match="response 1, token 2: teacher logit 3 is inf"):
        fo.token_divergences(upload(student), upload(teacher))


def test_selection_takes_gpu_arrays(upload):
    turns, flags = upload(np.arange(3)), {"valid_actions": upload([True, True, False]), "replayable_prefix": True}
    frontier = fo.select_frontier(
        upload([1.0, 2, 3]), task=0, trajectory=0, turn=turns, state=turns, **flags, remaining_turns=4
    )
    assert [candidate.row for candidate in frontier] == [1, 0]
