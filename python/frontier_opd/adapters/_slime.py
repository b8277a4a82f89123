"""slime's samples and its two dumps."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from ._logprobs import LogProbs
from ._objects import numbers, optional, required
from ._servers import sglang_logprobs

# A sample's fields, with their names in the training data.
_IN_TRAINING = {"response_length": "response_lengths", "loss_mask": "loss_masks", "rollout_log_probs": "log_probs"}


def from_slime(
    samples: Iterable[Any] | Mapping[str, Any],
    *,
    student: str = "rollout_log_probs",
    reward_key: str | None = None,
    same_prompt: bool = True,
) -> LogProbs:
    """Read slime `Sample`s, or a loaded rollout or train dump, one row a sample.

    A removed sample gives an `empty` row, and so does one that was aborted or failed before the teacher scored it.
    Where `reward` holds the teacher server's reply, that must agree with `tokens` and `teacher_log_probs`, and it
    stands in for the latter until slime has filled it in.

    Args:
        samples: The samples, or all that `torch.load` gives for a dump.
        student: The student's field. A train dump has the trainer's own as `"log_probs"`, which also stands in where
            there are no `rollout_log_probs`.
        reward_key: slime's `--reward-key`. Needed only if a reward holds several replies.
        same_prompt: False if your reward function gives the teacher another prompt than the student's.
    """
    batch = LogProbs([], [], [])
    for row, sample in enumerate(_samples(samples)):
        place = f"sample {row}"
        length = int(_required(sample, "response_length", place))
        mask = _optional(sample, "loss_mask")
        mask = [1] * length if mask is None else numbers(mask)
        unused = optional(sample, "remove_sample") or length == 0 or not any(mask)
        try:
            teacher = None if unused else _teacher(sample, mask, length, reward_key, same_prompt)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
        if teacher is not None:
            values = (_required(sample, student, place), teacher, mask)
        elif unused or _is_unfinished(sample):
            values = ([0.0] * length, [0.0] * length, [0] * length)
        else:
            raise ValueError(f"{place} has no teacher_log_probs, and no teacher's reply as its reward")
        for side, value in zip(batch, values, strict=True):
            side.append(value)
    return batch


def _samples(given: Iterable[Any] | Mapping[str, Any]) -> Iterable[Any]:
    if not isinstance(given, Mapping):
        return given
    if "samples" in given:
        return list(given["samples"])
    # Training data, and the older train dump that wraps it, have a list for each field.
    columns = given.get("rollout_data", given)
    count = len(required(columns, "response_lengths", "a dict with no samples"))
    lists = {name: values for name, values in columns.items() if isinstance(values, list) and len(values) == count}
    return [{name: values[row] for name, values in lists.items()} for row in range(count)]


def _optional(sample: Any, name: str) -> Any:
    value = optional(sample, name)
    return optional(sample, _IN_TRAINING.get(name, name)) if value is None else value


def _required(sample: Any, name: str, place: str) -> Any:
    value = _optional(sample, name)
    return required(sample, name, place) if value is None else value


def _is_unfinished(sample: Any) -> bool:
    status = optional(sample, "status")
    return getattr(status, "value", status) in ("aborted", "failed")


def _teacher(sample: Any, mask: list[int], length: int, reward_key: str | None, same_prompt: bool) -> Any:
    """The teacher's log-probs of the response, or None if the sample has none."""
    stored, reward = optional(sample, "teacher_log_probs"), optional(sample, "reward")
    if not isinstance(reward, Mapping):
        return stored
    candidates = [reward, *reward.values()] if reward_key is None else [required(reward, reward_key, "its reward")]
    replies = [reply for reply in candidates if optional(optional(reply, "meta_info"), "input_token_logprobs")]
    if len(replies) > 1:
        raise ValueError("its reward holds several replies: name the teacher's with reward_key=")
    if not replies and stored is None and not _is_unfinished(sample):
        # A reply with no log-probs says why it has none.
        replies = [reply for reply in candidates if optional(reply, "meta_info") or optional(reply, "error")]
    if not replies:
        return stored

    tokens = numbers(required(sample, "tokens", "it"))
    # The server may expand an image into its own number of placeholders.
    has_media = any((optional(sample, "multimodal_inputs") or {}).values())
    replied = sglang_logprobs(replies[0], tokens[-length:], tokens[:-length] if same_prompt and not has_media else None)
    if stored is None:
        return replied
    # Rows of unequal length are left to the scorer, which names them.
    for token, (active, ours, theirs) in enumerate(zip(mask, numbers(stored), replied, strict=False)):
        # The tolerance allows for a copy that was rounded, even to bfloat16.
        if active and not math.isclose(ours, theirs, rel_tol=2**-7, abs_tol=1e-6):
            raise ValueError(f"token {token}: teacher_log_probs has {ours}, but the teacher's reply has {theirs}")
    return stored
