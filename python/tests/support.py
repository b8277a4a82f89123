"""Expected values and sample data that the tests share."""

import json
import math
from fractions import Fraction
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
DATA = ROOT / "examples" / "data"


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def sample(rows=7, columns=70, seed=0):
    """Log-probs that all four float types hold exactly, and a mask with holes and no empty row."""
    rng = np.random.default_rng(seed)
    student, teacher = (-rng.integers(0, 256, (2, rows, columns)) / 32).astype(np.float32)
    mask = rng.random((rows, columns)) < 0.7
    mask[:, 0] = True
    return student, teacher, mask


def exact_scores(student, teacher, mask=None):
    """Disagreement, agreement and tokens by the documented rule, in integer arithmetic."""
    scores = []
    for row, (ours, theirs) in enumerate(zip(student, teacher, strict=True)):
        active = [at for at in range(len(ours)) if mask is None or mask[row][at]]
        units = [round(Fraction(float(ours[at]) - float(theirs[at])) * 2**32) for at in active]
        means = [
            float(total) / 2**32 / len(units) if units else math.nan for total in (sum(units), -sum(map(abs, units)))
        ]
        scores.append((*means, len(units)))
    return [[score[field] for score in scores] for field in range(3)]


def assert_scores(scores, expected):
    for found, wanted in zip((scores.disagreement, scores.agreement, scores.tokens), expected, strict=True):
        np.testing.assert_array_equal(np.array(found.tolist()), np.array(wanted), strict=len(wanted) > 0)


def exact_logprobs(logits, ids, temperature=1.0):
    scaled = np.asarray(logits, np.float64) / temperature
    scaled = scaled - scaled.max(-1, keepdims=True)
    return np.take_along_axis(scaled, np.asarray(ids)[..., None], -1)[..., 0] - np.log(np.exp(scaled).sum(-1))


def assert_logprobs(found, expected):
    found = np.array(found.tolist())
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5, equal_nan=False)
    assert (found <= 0).all()


def exact_divergences(student, teacher, ids=None, mask=None, student_temperature=1.0, teacher_temperature=1.0):
    def log_softmax(logits, temperature):
        scaled = np.asarray(logits, np.float64) / temperature
        return scaled - np.logaddexp.reduce(scaled, -1, keepdims=True)

    own, other = log_softmax(student, student_temperature), log_softmax(teacher, teacher_temperature)
    exact = {
        "reverse_kl": (np.exp(own) * (own - other)).sum(-1),
        "forward_kl": (np.exp(other) * (other - own)).sum(-1),
        "student_entropy": -(np.exp(own) * own).sum(-1),
        "teacher_entropy": -(np.exp(other) * other).sum(-1),
    }
    if ids is not None:
        exact |= {"student_logp": exact_logprobs(own, ids), "teacher_logp": exact_logprobs(other, ids)}
    return exact if mask is None else {name: np.where(mask, values, 0) for name, values in exact.items()}


def assert_divergences(found, expected):
    assert (found.student_logp is None) == (found.teacher_logp is None) == ("student_logp" not in expected)
    for name, values in expected.items():
        own = np.array(getattr(found, name).tolist())
        assert own.shape == values.shape
        np.testing.assert_allclose(own, values, rtol=1e-4, atol=1e-4, equal_nan=False, err_msg=name)


class Foreign:
    """An array that speaks DLPack and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()
