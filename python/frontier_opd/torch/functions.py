"""Log-probs and divergences for each token, with gradients."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._arrays import OnInvalid
from .._divergences import ENTROPY, KL, LOGPROB, PAIR_PLANES, TEACHER, Divergences, named
from . import ops, top_k
from .hidden import Hidden
from .masks import check_shape, to_bool
from .passes import ABSENT
from .top_k import TopK

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_DIFFERENTIABLE = (LOGPROB, ENTROPY, KL, TEACHER + KL)


def token_logprobs(
    logits: Tensor | Hidden,
    ids: Tensor,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    *,
    on_invalid: OnInvalid = "raise",
    group: ProcessGroup | None = None,
    chunk_bytes: int | None = None,
) -> Tensor:
    """`frontier_opd.token_logprobs`, differentiable in the logits. For a tensor and one id a token, the bits are equal.

    Args:
        logits: A tensor, or a `Hidden`.
        ids: One id a token, or `[..., k]`. The result has their shape.
        mask: One value a token or, with k ids, one for each id.
        temperature: Between 1e-6 and 1e6.
        on_invalid: "skip" gives NaN instead of raising.
        group: The ranks between which the vocabulary is split, in order. Each passes its slice of the logits, or of a
            `Hidden`'s weight and bias, and the same tokens, with ids that count through the whole vocabulary. Each
            gets the whole result and must compute the same loss from it. The gradient of a `Hidden`'s states is
            summed over the ranks for you.
        chunk_bytes: The memory for the logits of one chunk of tokens and their gradient, where those have to be made.
            By default 512 MiB on a CPU and 4 GiB on a GPU.
    """
    if isinstance(logits, TopK):
        raise TypeError("a TopK can only be a teacher: token_divergences gives its log-probs of ids, as teacher_logp")
    options = ops.Options(temperature, temperature, on_invalid, group, chunk_bytes)
    shape = check_inputs(logits, None, ids, mask)
    if ids.dim() != len(shape) + 1:
        check_shape("ids", ids, shape)
        check_shape("mask", mask, shape)
        return ops.planes(logits, None, ids, mask, options)[LOGPROB]
    check_shape("ids", ids, (*shape, ids.shape[-1]))
    if mask is None or mask.dim() != ids.dim():
        check_shape("mask", mask, shape)
        return ops.planes(logits, None, ids, mask, options)[:-1].movedim(0, -1).contiguous()
    check_shape("mask", mask, ids.shape)
    is_asked = to_bool(mask)
    planes = ops.planes(logits, None, torch.where(is_asked, ids.long(), ABSENT), is_asked.any(-1), options)
    return torch.where(is_asked, planes[:-1].movedim(0, -1), 0)


def token_divergences(
    student_logits: Tensor | Hidden,
    teacher_logits: Tensor | Hidden | TopK,
    ids: Tensor | None = None,
    mask: Tensor | None = None,
    student_temperature: float = 1.0,
    teacher_temperature: float = 1.0,
    *,
    on_invalid: OnInvalid = "raise",
    group: ProcessGroup | None = None,
    chunk_bytes: int | None = None,
) -> Divergences:
    """`frontier_opd.token_divergences`, with the same bits for tensors. The keywords are those of `token_logprobs`.

    Both KLs and the student's entropy and log-prob are differentiable in the student, and one backward pass serves
    them all. The teacher gets no gradient.

    With a `TopK`, the KLs and both entropies are over the outcomes that its tail defines. The log-probs of `ids` are
    still those under the whole distributions, and the teacher's is NaN for an id that is not among its k.
    """
    options = ops.Options(student_temperature, teacher_temperature, on_invalid, group, chunk_bytes)
    shape = check_pair(student_logits, teacher_logits, ids, mask)
    if isinstance(teacher_logits, TopK):
        active = active_tokens(mask, shape, student_logits.device)
        return top_k.divergences(student_logits, teacher_logits, ids, active, options)
    planes = ops.planes(student_logits, teacher_logits, ids, mask, options)
    constants = planes.detach()
    each = [(planes if index in _DIFFERENTIABLE else constants)[index] for index in range(PAIR_PLANES)]
    return named(each, ids is not None)


def active_tokens(mask: Tensor | None, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """The mask as booleans, or all true if there is none."""
    return torch.ones(shape, dtype=torch.bool, device=device) if mask is None else to_bool(mask)


def check_pair(
    student: Tensor | Hidden, teacher: Tensor | Hidden | TopK, ids: Tensor | None, mask: Tensor | None
) -> tuple[int, ...]:
    """`check_inputs` for two models, with at most one id a token."""
    if not isinstance(teacher, (Tensor, Hidden, TopK)):
        raise TypeError(f"the teacher must be a tensor of logits, a Hidden or a TopK, not {type(teacher).__name__}")
    shape = check_inputs(student, teacher, ids, mask)
    if teacher.shape[:-1] != shape:
        shapes = f"{list(student.shape)} and the teacher {list(teacher.shape)}"
        raise ValueError(f"the student has the shape {shapes}, but both must have the same tokens")
    check_shape("ids", ids, shape)
    check_shape("mask", mask, shape)
    return shape


def check_inputs(
    student: Tensor | Hidden, teacher: Tensor | Hidden | TopK | None, ids: Tensor | None, mask: Tensor | None
) -> tuple[int, ...]:
    """Checks the types and the devices, and returns the shape of the tokens."""
    if not isinstance(student, (Tensor, Hidden)):
        raise TypeError(f"the student must be a tensor of logits or a Hidden, not {type(student).__name__}")
    if len(student.shape) not in (2, 3):
        raise ValueError(f"logits of shape {list(student.shape)} must be [tokens, vocab] or [responses, tokens, vocab]")
    for side in (student, teacher):
        if isinstance(side, Tensor) and side.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise TypeError(f"logits must be float32, bfloat16 or float16, not {side.dtype}")
    if ids is not None and (ids.is_floating_point() or ids.dtype == torch.bool):
        raise TypeError(f"ids must be integers, not {ids.dtype}")
    for name, other in (("the teacher", teacher), ("ids", ids), ("mask", mask)):
        if other is not None and other.device != student.device:
            places = f"the student is on {student.device}, but {name} is on {other.device}"
            raise ValueError(f"{places}: inputs must be on one device")
    return tuple(student.shape[:-1])
