"""Response scores as a registered op. Its default overload may wait for a GPU, and `no_wait` does not."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _scores
from .._arrays import OnInvalid
from .._scores import Scores
from .ops import skips_invalid
from .registry import define


def response_scores(
    student: Tensor,
    teacher: Tensor,
    mask: Tensor | None = None,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    spans: Tensor | None = None,
    on_invalid: OnInvalid = "raise",
) -> Scores:
    """`frontier_opd.response_scores` of dense tensors, bit for bit. Scores have no gradient."""
    skip_invalid = skips_invalid(on_invalid)
    waits = not skip_invalid
    if lengths is not None and offsets is None and student.dim() == 1:
        is_integer = not lengths.is_floating_point() and lengths.dtype != torch.bool
        if lengths.device == student.device and lengths.dim() == 1 and is_integer:
            offsets = torch.nn.functional.pad(lengths.long().cumsum(0), (1, 0))
            lengths = None
        else:
            waits = True  # They are checked and summed on the host.
    op = torch.ops.frontier_opd.response_scores
    arguments = student.detach(), teacher.detach(), mask, lengths, offsets, spans, skip_invalid
    return Scores(*(op.default if waits else op.no_wait)(*arguments))


def _run(student: Tensor, teacher: Tensor, mask: Tensor | None, *others: Any) -> tuple[Tensor, ...]:
    lengths, offsets, spans, skip_invalid = others
    on_invalid: OnInvalid = "skip" if skip_invalid else "raise"
    scores = _scores.response_scores(
        student, teacher, mask, lengths=lengths, offsets=offsets, spans=spans, on_invalid=on_invalid
    )
    return scores.disagreement, scores.agreement, scores.tokens, scores.status


def _fake(student: Tensor, _teacher: Tensor, _mask: Tensor | None, *others: Any) -> tuple[Tensor, ...]:
    lengths, offsets, spans, _ = others
    if offsets is not None:
        responses = offsets.numel() - 1
    elif spans is not None:
        responses = spans.numel() // 3
    elif lengths is not None:
        responses = lengths.numel()
    else:
        responses = student.shape[0] if student.dim() == 2 else 1
    dtypes = torch.float64, torch.float64, torch.int32, torch.uint8
    return tuple(student.new_empty(responses, dtype=dtype) for dtype in dtypes)


_SCHEMA = (
    "(Tensor student, Tensor teacher, Tensor? mask, Tensor? lengths, Tensor? offsets, Tensor? spans, bool skip_invalid)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
define("response_scores", _SCHEMA, _run, _fake)
define("response_scores.no_wait", _SCHEMA, _run, _fake, waits=False)
