"""The losses: on sampled tokens, and on whole distributions. The trainer itself is the user's."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._arrays import OnInvalid
from . import ops, top_k
from .functions import active_tokens, check_pair
from .hidden import Hidden
from .job import loss_plane
from .masks import check_shape, loss_weights, to_bool
from .top_k import TopK

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

CLIP = 0.2
"""The probability ratio is clipped to 1 - CLIP and 1 + CLIP."""
DUAL_CLIP = 3.0
"""Where the advantage is negative, the ratio counts for at most this."""
MAX_LOG_RATIO = 20.0
"""Keeps the ratio finite."""


def opd_loss(
    logp: Tensor,
    old_logp: Tensor,
    teacher_logp: Tensor,
    mask: Tensor,
    *,
    total_tokens: float | Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """Return the loss of on-policy distillation: PPO's, with `teacher_logp - old_logp` as each token's advantage.

    It is the weighted sum over the active tokens, divided by their number, and 0 if there are none. Only `logp` gets a
    gradient. What the tensors hold where `mask` is 0, NaN included, reaches neither the loss nor the gradient.

    Args:
        logp: The student's log-probs of the tokens now.
        old_logp: The student's when the pool was made. For a bridge too: not the teacher's, who chose its tokens.
        teacher_logp: The teacher's.
        mask: True or 1 for each active token. All four have one shape. Unless it is bool, its check waits for a GPU.
        total_tokens: The divisor, in place of the number of active tokens. Give each micro-batch that of the whole
            batch, and their losses and gradients add up to the batch's.
        weights: One for each token. They do not change the divisor.

    Raises:
        ValueError: The shapes differ, or the mask holds a value other than 0 and 1.
    """
    for name, other in (("old_logp", old_logp), ("teacher_logp", teacher_logp), ("mask", mask)):
        check_shape(name, other, logp.shape)
    active = to_bool(mask)
    dtype = torch.promote_types(logp.dtype, torch.float32)
    # Junk is replaced before any arithmetic: a NaN that is multiplied by 0 later would still spoil the gradient.
    new, old, teacher = (
        torch.where(active, values.to(dtype), 0.0) for values in (logp, old_logp.detach(), teacher_logp.detach())
    )
    advantage = teacher - old
    ratio = (new - old).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    # Clipping stops a token's reward once its probability has moved far enough the way that the teacher wants.
    clipped = torch.where(advantage >= 0, ratio.clamp(max=1 + CLIP), ratio.clamp(1 - CLIP, DUAL_CLIP))
    return -(advantage * clipped * loss_weights(active, weights, total_tokens, dtype)).sum()


def distillation_loss(
    student: Tensor | Hidden,
    teacher: Tensor | Hidden | TopK,
    mask: Tensor | None = None,
    *,
    beta: float = 1.0,
    weights: Tensor | None = None,
    total_tokens: float | Tensor | None = None,
    student_temperature: float = 1.0,
    teacher_temperature: float = 1.0,
    on_invalid: OnInvalid = "raise",
    group: ProcessGroup | None = None,
    chunk_bytes: int | None = None,
) -> Tensor:
    """Return the divergence between the two models' distributions, summed and divided as in `opd_loss`.

    At `beta=0` it is the forward KL, KL(teacher || student), and at 1 the reverse KL. Between them it is the
    generalised Jensen-Shannon divergence: with `m = beta * teacher + (1 - beta) * student`, that is
    `beta * KL(teacher || m) + (1 - beta) * KL(student || m)`. It is not multiplied by the square of a temperature.

    Only the student gets a gradient. A token that is masked or has a weight of 0 is never read. With
    `on_invalid="skip"`, a fault makes the loss NaN. The other keywords are those of `token_logprobs`.
    """
    if not 0 <= beta <= 1:
        raise ValueError(f"beta must be between 0 and 1, not {beta}")
    options = ops.Options(student_temperature, teacher_temperature, on_invalid, group, chunk_bytes)
    active = active_tokens(mask, check_pair(student, teacher, None, mask), student.device)
    token_weights = loss_weights(active, weights, total_tokens, torch.float32)
    counts = token_weights != 0
    if isinstance(teacher, TopK):
        divergence = top_k.divergence(student, teacher, counts, beta, options)
    elif isinstance(student, Hidden):
        return ops.loss(student, teacher, counts, token_weights, beta, options)
    else:
        divergence = ops.planes(student, teacher, None, counts, options, beta=beta)[loss_plane(beta)]
    return (divergence * token_weights).sum()
