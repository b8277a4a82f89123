"""From the training pool to a loss. The trainer itself is the user's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from .. import Status, read_rollouts
from .._columns import field_of

CLIP = 0.2
"""The probability ratio is clipped to 1 - CLIP and 1 + CLIP."""
DUAL_CLIP = 3.0
"""Where the advantage is negative, the ratio counts for at most this."""
MAX_LOG_RATIO = 20.0
"""Keeps the ratio finite."""


def collate(
    rows: Iterable[Mapping[str, Any]], pad_token_id: int = 0, *, fields: Mapping[str, str] | None = None
) -> dict[str, torch.Tensor]:
    """Return rows of the pool as a causal model's batch: the student's prompt, then the response, padded on the right.

    Every tensor is `[rows, positions]`. `input_ids` and `attention_mask` go to the model. The others line up with the
    logits that it returns, so nothing is left to shift: `target_ids` is the token that each position predicts, `mask`
    is true where that is an active token of a response, and `old_logp` and `teacher_logp` are the saved log-probs
    there, and 0 elsewhere. A row with invalid log-probs, which the pool holds only if it was skipped, is all masked.
    `fields` is as for `read_rollouts`, for a pool that was made with your own names.

    Raises:
        ValueError: A row lacks its tokens, its log-probs or the student's prompt, or their lengths differ.
    """
    rows = list(rows)
    if not rows:
        raise ValueError("there are no rows to collate")
    fields = fields or {}
    prompts = [_student_prompt(row, number) for number, row in enumerate(rows)]
    # The readers know what a valid row is, and refuse a mask under a name that they were not told.
    read = read_rollouts(rows, needs="scores", fields=fields, on_invalid="skip").scores
    tokens, student, teacher, masks = (
        [field_of(row, fields.get(name, name)) for row in rows]
        for name in ("token_ids", "student_logp", "teacher_logp", "mask")
    )
    for number, response in enumerate(tokens):
        if response is None:
            raise ValueError(f"row {number} has no token_ids")
        if len(response) != len(student[number]):
            raise ValueError(f"row {number} has {len(response)} token_ids for {len(student[number])} log-probs")

    shape = len(rows), max(len(prompt) + len(response) for prompt, response in zip(prompts, tokens, strict=True))
    batch = {
        "input_ids": np.full(shape, pad_token_id, np.int64),
        "attention_mask": np.zeros(shape, np.int64),
        "target_ids": np.full(shape, pad_token_id, np.int64),
        "mask": np.zeros(shape, np.bool_),
        "old_logp": np.zeros(shape, np.float32),
        "teacher_logp": np.zeros(shape, np.float32),
    }
    for number, (prompt, response) in enumerate(zip(prompts, tokens, strict=True)):
        end = len(prompt) + len(response)
        batch["input_ids"][number, :end] = [*prompt, *response]
        batch["attention_mask"][number, :end] = 1
        batch["target_ids"][number, : end - 1] = batch["input_ids"][number, 1:end]
        if read.status[number] == Status.OK:
            unmasked = np.arange(len(response)) if masks[number] is None else np.flatnonzero(masks[number])
            active = unmasked[: read.tokens[number]]  # Fewer, where the row has `lengths`.
            # The prompt's last position predicts the response's first token.
            positions = len(prompt) - 1 + active
            batch["mask"][number, positions] = True
            batch["old_logp"][number, positions] = [student[number][token] for token in active]
            batch["teacher_logp"][number, positions] = [teacher[number][token] for token in active]
    return {name: torch.from_numpy(values) for name, values in batch.items()}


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


def _student_prompt(row: Mapping[str, Any], number: int) -> Any:
    prompt = row.get("student_prompt_ids")
    # A response's own prompt is that of the model that wrote it.
    if prompt is None and (prompt := row.get("prompt_ids")) is not None and row.get("source") != "student":
        raise ValueError(
            f"row {number} is not a student's response, so its prompt_ids may be the teacher's prompt: "
            "save the student's prompt for that turn as student_prompt_ids"
        )
    if prompt is None:
        raise ValueError(f"row {number} has no student_prompt_ids: the loop saves them if the student has prompt_ids()")
    if len(prompt) == 0:
        raise ValueError(f"row {number} has an empty prompt, so nothing predicts its first token")
    return prompt
