"""Response scores and per-token gaps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from . import _native
from ._arrays import AnyArray, ArrayLike, Call, OnInvalid
from ._ragged import offsets_of, pack, packed_spans


class Status(IntEnum):
    """Whether a response has scores, and if not, why. `Scores.status` holds these as uint8."""

    OK = 0
    EMPTY = 1
    """No active token. Never an error."""
    NON_FINITE = 2
    """An active value is NaN, infinite or None."""
    POSITIVE = 3
    """An active value is above 2^-10."""
    STAND_IN = 4
    """An active value is -8192 or lower: servers write -9999 for minus infinity."""
    BAD_MASK = 5
    """A mask value is neither 0 nor 1. Only from a call that does not wait for the GPU; others raise."""
    BAD_LAYOUT = 6
    """A length, offset or span does not fit. Only from a call that does not wait for the GPU; others raise."""


@dataclass(eq=False, slots=True)
class Scores:
    """One entry a response, in arrays of the input's kind. Unpacks as `disagreement, agreement`.

    Both scores are NaN, never 0, where the status is not OK.
    """

    disagreement: Any
    """float64: the mean of `student - teacher` over active tokens. For ranking."""
    agreement: Any
    """float64: minus the mean of `abs(student - teacher)`. For acceptance."""
    tokens: Any
    """int32: the number of active tokens."""
    status: Any
    """uint8: a `Status`."""

    def __iter__(self) -> Iterator[Any]:
        return iter((self.disagreement, self.agreement))


def response_scores(
    student: ArrayLike,
    teacher: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    spans: ArrayLike | None = None,
    on_invalid: OnInvalid = "raise",
    device: str = "auto",
) -> Scores:
    """Scores each response from the student's and the teacher's log-probs of the same tokens.

    The bits depend only on a response's active pairs of values: not on device, dtype, layout or batch.

    Args:
        student: `[responses, tokens]`, ragged rows, a jagged tensor, packed values, or one response.
        teacher: The same layout, on the same device. Its float type may differ.
        mask: The same layout, of any type: 1 is active and 0 is never looked at. None makes all active.
        lengths: Ends row `i` after `lengths[i]` tokens. For packed values, it stands in for `offsets`.
        offsets: For packed values: response `i` is `offsets[i]:offsets[i + 1]`.
        spans: `[responses, 3]`: makes one response of each `(row, start, end)`, for padded or ragged rows
            of several turns.
        on_invalid: "skip" gives an invalid response its status instead of raising, and needs no wait for a GPU.
        device: "auto" scores where the data is. Host data can also go to "cpu", "reference" or "cuda[:N]".

    Raises:
        InvalidResponseError: An active value is NaN, infinite, positive, or -8192 or lower.
        ValueError: Shapes, devices, a mask value, a length, an offset or a span do not fit.
    """
    return Scores(*_score(student, teacher, mask, lengths, offsets, spans, False, on_invalid, device))


def token_gaps(
    student: ArrayLike,
    teacher: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    on_invalid: OnInvalid = "raise",
    device: str = "auto",
) -> Any:
    """`student - teacher` for each token, in the input's layout. Trainers' advantages have the opposite sign.

    The result is float32, or float64 if either side is: 0 where masked, and NaN at a skipped invalid value.
    The arguments and errors are those of `response_scores`.
    """
    return _score(student, teacher, mask, lengths, offsets, None, True, on_invalid, device)[4]


def _score(
    student: AnyArray,
    teacher: AnyArray,
    mask: AnyArray,
    lengths: AnyArray,
    offsets: AnyArray,
    spans: AnyArray,
    gaps: bool,
    on_invalid: OnInvalid,
    device: str,
) -> list[Any]:
    packed = None
    if lengths is None and offsets is None:
        packed = pack(student, teacher, mask, wait=on_invalid != "skip" or spans is not None)
    if packed:
        student, teacher, mask = (*packed.arrays, None)[:3]
        offsets, spans = (packed.offsets, None) if spans is None else (None, packed_spans(spans, packed.offsets))
    call = Call(student)
    lend = call.lend
    first = lend("student_logp", student, np.float64)
    if offsets is not None:
        offsets = lend("offsets", offsets)
    elif lengths is not None and len(first.shape) == 1:
        # Lent as a list is, so that they go to the values' device.
        lengths, offsets = None, _native.Array.from_numpy("offsets", offsets_of(lengths), True)
    results = _native.score(
        first,
        lend("teacher_logp", teacher, np.float64),
        (
            None if mask is None else lend("mask", mask, np.float64),
            None if lengths is None else lend("lengths", lengths),
            offsets,
            None if spans is None else lend("spans", spans),
        ),
        gaps,
        call.route(on_invalid, device),
    )
    if call.empty is None:
        results = list(map(call.adopt, results))
    if gaps and packed:
        results[4] = packed.unpack(results[4])
    return results
