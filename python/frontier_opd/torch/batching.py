"""From the training pool to a causal model's batches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from .. import Status, read_rollouts
from .._columns import field_of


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
