"""The scorer's functions as registered torch ops, which compile whole and have gradients.

Each op in `torch.ops.frontier_opd` has two overloads. The default raises faults, for which it waits for a GPU, so
it is tagged to be left out of CUDA graphs. `skip` never waits.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from .. import _native, _scores
from .._arrays import Call, OnInvalid
from .._divergences import ENTROPY, KL, LOG_SUM, LOGPROB, TEACHER, Divergences, lend, named
from .._scores import Scores

_DIFFERENTIABLE = (LOGPROB, ENTROPY, KL, TEACHER + KL)


def token_logprobs(
    logits: Tensor,
    ids: Tensor,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    *,
    on_invalid: OnInvalid = "raise",
) -> Tensor:
    """`frontier_opd.token_logprobs` of tensors, bit for bit, and differentiable in the logits."""
    _refuse_forward_mode(logits)
    planes: Tensor = _overload(torch.ops.frontier_opd.token_logprobs, on_invalid)(logits, ids, mask, temperature)
    return planes[LOGPROB]


def token_divergences(
    student_logits: Tensor,
    teacher_logits: Tensor,
    ids: Tensor | None = None,
    mask: Tensor | None = None,
    student_temperature: float = 1.0,
    teacher_temperature: float = 1.0,
    *,
    on_invalid: OnInvalid = "raise",
) -> Divergences:
    """`frontier_opd.token_divergences` of tensors, bit for bit.

    Both KLs and the student's entropy and log-prob are differentiable in the student's logits, and one backward pass
    serves them all. The teacher gets no gradient.
    """
    _refuse_forward_mode(student_logits)
    op = _overload(torch.ops.frontier_opd.token_divergences, on_invalid)
    planes = op(student_logits, teacher_logits.detach(), ids, mask, student_temperature, teacher_temperature)
    constants = planes.detach()
    each = [(planes if index in _DIFFERENTIABLE else constants)[index] for index in range(2 * TEACHER)]
    return named(each, ids is not None)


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
    op = _overload(torch.ops.frontier_opd.response_scores, on_invalid)
    return Scores(*op(student.detach(), teacher.detach(), mask, lengths, offsets, spans))


def _refuse_forward_mode(logits: Tensor) -> None:
    # torch would take the derivative to be 0.
    if torch.autograd.forward_ad.unpack_dual(logits).tangent is not None:  # type: ignore[no-untyped-call]
        raise NotImplementedError("frontier_opd's ops have no forward-mode derivative")


def _overload(op: Any, on_invalid: OnInvalid) -> Any:
    if on_invalid not in ("raise", "skip"):
        raise ValueError(f"on_invalid is 'raise' or 'skip', not {on_invalid!r}")
    return op.skip if on_invalid == "skip" else op.default


def _register(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], save: Callable[..., None] | None
) -> None:
    """Defines both overloads. `run` takes `on_invalid` first, and `save` is for an op that `_backward` serves."""
    for overload, on_invalid, tags in [("", "raise", [torch.Tag.cudagraph_unsafe]), (".skip", "skip", [])]:
        qualified = f"frontier_opd::{name}{overload}"
        torch.library.define(qualified, schema, tags=[torch.Tag.pt2_compliant_tag, *tags])
        torch.library.impl(qualified, "default", partial(run, on_invalid))
        torch.library.register_fake(qualified, fake)
        if save is not None:
            torch.library.register_autograd(qualified, _backward, setup_context=save)


def _run_divergences(on_invalid: OnInvalid, student: Tensor, *others: Any) -> Any:
    call = Call(student)
    lent = lend(call, student, *others)
    return call.adopt(_native.forward(lent, call.route(on_invalid, "auto")))


def _run_logprobs(on_invalid: OnInvalid, logits: Tensor, ids: Tensor, mask: Tensor | None, temperature: float) -> Any:
    return _run_divergences(on_invalid, logits, None, ids, mask, temperature, temperature)


def _fake_planes(count: int, logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty((count, *logits.shape[:-1]), dtype=torch.float32)


def _save_divergences(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    student, teacher, ids, _mask, *ctx.temperatures = inputs
    # The planes say which rows were masked. They are copied, so that the caller may change results in place.
    ctx.save_for_backward(student, _savable(teacher), _savable(ids), output.detach().clone())


def _savable(tensor: Tensor | None) -> Tensor | None:
    """torch saves no tensor made in inference mode, as a teacher's logits often are, but saves one over its memory."""
    if tensor is None or not tensor.is_inference():
        return tensor
    return tensor.new_empty(0).set_(tensor)  # type: ignore[call-overload, no-any-return]


def _save_logprobs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    logits, ids, mask, temperature = inputs
    _save_divergences(ctx, (logits, None, ids, mask, temperature, temperature), output)


def _backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
    gradient = torch.ops.frontier_opd.student_gradient(*ctx.saved_tensors, weights, *ctx.temperatures)
    return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


def _empty_like(logits: Tensor) -> Tensor:
    if not logits.is_cpu:
        return logits.new_empty(logits.shape)
    # numpy asks for huge pages. With torch's small ones, the page faults take longer than both passes.
    return torch.from_numpy(np.empty(logits.shape, f"i{logits.element_size()}")).view(logits.dtype)


def _run_gradient(
    student: Tensor, teacher: Tensor | None, ids: Tensor | None, results: Tensor, weights: Tensor, *temperatures: float
) -> Tensor:
    call, gradient = Call(student), _empty_like(student)
    _native.backward(
        lend(call, student, teacher, ids, None, *temperatures),
        call.lend("results", results.float().contiguous()),
        call.lend("weights", weights.float().contiguous()),
        call.lend("gradient", gradient),
        call.route("skip", "auto"),
    )
    return gradient


def _no_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError("frontier_opd's ops have no second derivative")


def _run_scores(
    on_invalid: OnInvalid, student: Tensor, teacher: Tensor, mask: Tensor | None, *layout: Tensor | None
) -> tuple[Tensor, ...]:
    lengths, offsets, spans = layout
    scores = _scores.response_scores(
        student, teacher, mask, lengths=lengths, offsets=offsets, spans=spans, on_invalid=on_invalid
    )
    return scores.disagreement, scores.agreement, scores.tokens, scores.status


def _fake_scores(student: Tensor, _teacher: Tensor, _mask: Tensor | None, *layout: Tensor | None) -> tuple[Tensor, ...]:
    lengths, offsets, spans = layout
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


_register(
    "token_logprobs",
    "(Tensor logits, Tensor ids, Tensor? mask, float temperature) -> Tensor",
    _run_logprobs,
    partial(_fake_planes, LOG_SUM + 1),
    _save_logprobs,
)
_register(
    "token_divergences",
    "(Tensor student, Tensor teacher, Tensor? ids, Tensor? mask, float student_temperature, float teacher_temperature)"
    " -> Tensor",
    _run_divergences,
    partial(_fake_planes, 2 * TEACHER),
    _save_divergences,
)
_register(
    "response_scores",
    "(Tensor student, Tensor teacher, Tensor? mask, Tensor? lengths, Tensor? offsets, Tensor? spans)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _run_scores,
    _fake_scores,
    None,
)
torch.library.define(
    "frontier_opd::student_gradient",
    "(Tensor student, Tensor? teacher, Tensor? ids, Tensor results, Tensor weights, float student_temperature,"
    " float teacher_temperature) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
torch.library.impl("frontier_opd::student_gradient", "default", _run_gradient)
torch.library.register_fake("frontier_opd::student_gradient", lambda student, *_: student.new_empty(student.shape))
torch.library.register_autograd("frontier_opd::student_gradient", _no_second_derivative)
