"""Exact divergences and entropies from both models' logits, in one pass."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from . import _native
from ._arrays import AnyArray, ArrayLike, Call, OnInvalid, from_list, library_of, to_numpy

# The native passes give their results as planes: one array for each of these, for the student and then the teacher.
# A student alone has the first few. src/ops/logits/planes.rs says what they hold.
_NUMBERS = dict(_native.plane_numbers())
LOGPROB, REFERENCE, LOG_SUM, ENTROPY, KL = map(
    _NUMBERS.__getitem__, ("LOGPROB", "REFERENCE", "LOG_SUM", "ENTROPY", "KL")
)
TEACHER = _NUMBERS["SIDE_PLANES"]
"""Added to a plane's number, it gives the teacher's."""
ALONE_PLANES, PAIR_PLANES = _NUMBERS["LOGPROB_PLANES"], 2 * TEACHER


@dataclass(eq=False)
class Divergences:
    """One float32 a token, in nats, in arrays of the input's kind: 0 where masked, and NaN at a skipped fault."""

    reverse_kl: Any
    """KL(student || teacher), of which a token's gap is a one-sample estimate."""
    forward_kl: Any
    """KL(teacher || student)."""
    student_entropy: Any
    teacher_entropy: Any
    student_logp: Any
    """The student's log-prob of each id, or None without ids."""
    teacher_logp: Any
    _log_sums: Any = field(repr=False)
    """-inf just where a token is masked."""

    def mean_kl(self, *, offsets: ArrayLike | None = None, spans: ArrayLike | None = None) -> Any:
        """Each response's mean reverse KL over its active tokens, which `select_frontier` takes as a disagreement.

        It is float64, has no gradient, and is NaN for a response with no active token or with a skipped fault.
        A response is a row, unless `offsets` or `spans` say otherwise, as for `response_scores`. Waits for a GPU.
        """

        def lend(name: str, array: ArrayLike) -> _native.Array:
            values = from_list(name, array, None) if isinstance(array, (list, tuple)) else to_numpy(name, array)
            return _native.Array.from_numpy(name, values, False)

        triples: AnyArray = spans
        means = _native.response_means(
            lend("reverse_kl", self.reverse_kl),
            lend("mask", to_numpy("mask", self._log_sums) != -np.inf),
            None if offsets is None else lend("offsets", offsets),
            None if spans is None else lend("spans", triples if len(triples) else np.empty((0, 3), int)),
        )
        return library_of(self.reverse_kl).adopt(np.array(means), self.reverse_kl)


class Lent(NamedTuple):
    """The arguments that the native forward and backward passes share."""

    student: _native.Array
    teacher: _native.Array | None
    ids: _native.Array | None
    mask: _native.Array | None
    student_temperature: float
    teacher_temperature: float
    alone_as: str | None = None
    """Without a teacher, the side that names the one model in errors: "student", "teacher" or none."""


def token_divergences(
    student_logits: ArrayLike,
    teacher_logits: ArrayLike,
    ids: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    student_temperature: float = 1.0,
    teacher_temperature: float = 1.0,
    *,
    on_invalid: OnInvalid = "raise",
    device: str = "auto",
) -> Divergences:
    """Both KLs and both entropies of each token, over the whole vocabulary, and with `ids` both log-probs.

    The arguments and errors are those of `token_logprobs`. The two models' logits have one shape, and may differ in
    type. Results are within 1e-4, absolute plus relative, of the exact ones, and have no gradient: for that, see
    `frontier_opd.torch`. A KL is never negative, and is inf where one side has mass and the other -inf.
    """
    if teacher_logits is None:
        raise TypeError("teacher_logits is None: for one model's log-probs, use token_logprobs")
    call = Call(student_logits)
    lent = lend(call, student_logits, teacher_logits, ids, mask, student_temperature, teacher_temperature)
    planes = call.adopt(_native.forward(lent, call.route(on_invalid, device)))
    return named([planes[index, ...] for index in range(PAIR_PLANES)], ids is not None)


def lend(
    call: Call,
    student: ArrayLike,
    teacher: ArrayLike | None,
    ids: ArrayLike | None,
    mask: ArrayLike | None,
    student_temperature: float,
    teacher_temperature: float,
) -> Lent:
    """Describes a pass's inputs to the native module. All but the student's logits may be None."""
    return Lent(
        call.lend("logits" if teacher is None else "student_logits", student, np.float32),
        None if teacher is None else call.lend("teacher_logits", teacher, np.float32),
        None if ids is None else call.lend("ids", ids),
        None if mask is None else call.lend("mask", mask, np.float64),
        student_temperature,
        teacher_temperature,
    )


def named(planes: list[Any], has_ids: bool) -> Divergences:
    """A pair's planes, by name."""
    return Divergences(
        reverse_kl=planes[KL],
        forward_kl=planes[TEACHER + KL],
        student_entropy=planes[ENTROPY],
        teacher_entropy=planes[TEACHER + ENTROPY],
        student_logp=planes[LOGPROB] if has_ids else None,
        teacher_logp=planes[TEACHER + LOGPROB] if has_ids else None,
        _log_sums=planes[LOG_SUM],
    )
