"""The loss on sampled tokens. The trainer itself is the user's."""

from __future__ import annotations

import torch

CLIP = 0.2
"""The probability ratio is clipped to 1 - CLIP and 1 + CLIP."""
DUAL_CLIP = 3.0
"""Where the advantage is negative, the ratio counts for at most this."""
MAX_LOG_RATIO = 20.0
"""Keeps the ratio finite."""


def opd_loss(
    logp: torch.Tensor, old_logp: torch.Tensor, teacher_logp: torch.Tensor, mask: torch.Tensor
) -> torch.Tensor:
    """Return the loss of on-policy distillation: PPO's, with `teacher_logp - old_logp` as each token's advantage.

    It is the mean over the active tokens, and 0 if there are none. Only `logp` gets a gradient. What the tensors hold
    where `mask` is 0, NaN included, reaches neither the loss nor the gradient.

    Args:
        logp: The student's log-probs of the tokens now.
        old_logp: The student's when the pool was made. For a bridge too: not the teacher's, who chose its tokens.
        teacher_logp: The teacher's.
        mask: True or 1 for each active token. All four have one shape.
    """
    for name, other in (("old_logp", old_logp), ("teacher_logp", teacher_logp), ("mask", mask)):
        if other.shape != logp.shape:
            raise ValueError(f"{name} has the shape {tuple(other.shape)}, but logp has {tuple(logp.shape)}")
    active = mask != 0
    dtype = torch.promote_types(logp.dtype, torch.float32)
    # Junk is replaced before any arithmetic: a NaN that is multiplied by 0 later would still spoil the gradient.
    new, old, teacher = (
        torch.where(active, values.to(dtype), 0.0) for values in (logp, old_logp.detach(), teacher_logp.detach())
    )
    advantage = teacher - old
    ratio = (new - old).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    # Clipping stops a token's reward once its probability has moved far enough the way that the teacher wants.
    weight = torch.where(advantage >= 0, ratio.clamp(max=1 + CLIP), ratio.clamp(1 - CLIP, DUAL_CLIP))
    return -(advantage * weight).sum() / active.sum().clamp(min=1)
