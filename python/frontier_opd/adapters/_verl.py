"""verl's batches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ._logprobs import LogProbs
from ._objects import required

_TEACHER = ("teacher_logprobs", "teacher_ids")


def from_verl(data: Any, *, student: str = "old_log_probs") -> LogProbs:
    """Read a verl `DataProto` or `TensorDict`, padded or jagged, into padded tensors on its device.

    `student` is the key of the student's log-probs; `"rollout_log_probs"` takes the inference engine's. The teacher's
    value is the one whose `teacher_ids` entry is the sampled token. An active token that has none is an error.
    """
    batch = getattr(data, "batch", data)
    tensors = {key: required(batch, key, "the batch") for key in (student, "response_mask", "responses", *_TEACHER)}
    if any(tensor.is_nested for tensor in tensors.values()):
        logp, mask, tokens, teacher, teacher_ids = _pad(tensors, batch.get("attention_mask", None))
    else:
        logp, mask, tokens, teacher, teacher_ids = tensors.values()
        # The teacher's tensors cover the prompt too, and position i scores token i + 1.
        window = slice(-tokens.shape[1] - 1, -1)
        teacher, teacher_ids = teacher[:, window], teacher_ids[:, window]
    if teacher.ndim != 3 or teacher.shape != teacher_ids.shape or not teacher.shape[:2] == tokens.shape == mask.shape:
        shapes = ", ".join(f"{key} {list(tensor.shape)}" for key, tensor in tensors.items())
        raise ValueError(f"the teacher's tensors must be [batch, prompt + response, k], but the batch has {shapes}")

    active, is_top_k = mask != 0, teacher.shape[-1] > 1
    found, column = (teacher_ids == tokens.unsqueeze(-1)).max(dim=-1)
    missing = active & ~found
    if missing.any():
        if not is_top_k:
            missing &= ~_is_sglangs_last_id(tokens, teacher[..., 0], teacher_ids[..., 0], active, found)
        if missing.any():
            row, token = divmod(int(missing.flatten().byte().argmax()), missing.shape[1])
            cause = _why_missing(tokens[row], active[row], found[row], tensors["teacher_ids"].unbind()[row])
            raise ValueError(
                f"response {row}, token {token}: the teacher has no log-prob for the sampled id "
                f"{int(tokens[row, token])}; {cause}"
            )
    if not is_top_k:
        _compare_prompts(batch)
    sampled = teacher.gather(-1, column.unsqueeze(-1)) if is_top_k else teacher
    return LogProbs(logp, sampled.squeeze(-1), mask)


def _is_sglangs_last_id(tokens: Any, teacher: Any, teacher_ids: Any, active: Any, found: Any) -> Any:
    """Where id 0 can stand for the last id of the vocabulary, as SGLang reports it and verl passes it on."""
    highest = tokens == tokens[active].max()
    # An id that the teacher reports as it is anywhere is not the last.
    highest &= ~(highest & active & found).any()
    # verl's padding is id 0 with log-prob 0, so that pair counts only in a row which otherwise lines up.
    return highest & (teacher_ids == 0) & ((teacher != 0) | (active & found).any(dim=1, keepdim=True))


def _why_missing(tokens: Any, active: Any, found: Any, teacher_row: Any) -> str:
    """Looks for the response's first active tokens along the teacher's whole row."""
    places = active.nonzero().flatten()[:32].tolist()
    starts = len(teacher_row) - places[-1]
    hits: Any = sum((teacher_row[place : place + starts] == tokens[place]).any(dim=-1).long() for place in places)
    most, here = int(hits.max()), int(found[places].sum())
    if most == len(places) > here or most - here > len(places) / 2:
        return (
            "the response lies elsewhere in the teacher's row, as it does after padding on the right. Pass the jagged "
            "batch, or one with prompts padded on the left and teacher position i about token i + 1"
        )
    if teacher_row.shape[-1] > 1:
        return "a top-k teacher keeps only its own likeliest tokens, so use a loss mode that scores the sampled one"
    return "the teacher scored other tokens, or kept only its likeliest one"


def _compare_prompts(batch: Any) -> None:
    """Refuses a teacher that read another prompt, if the batch shows where its prompts lie."""
    prompts, attention, teacher_ids = (batch.get(key, None) for key in ("prompts", "attention_mask", "teacher_ids"))
    if prompts is None or not (prompts.is_nested or (attention is not None and not attention.is_nested)):
        return
    for row, (prompt, scored) in enumerate(zip(prompts.unbind(), teacher_ids.unbind(), strict=True)):
        if not prompts.is_nested:
            real = attention[row, : len(prompt)] != 0
            scored, prompt = scored if teacher_ids.is_nested else scored[: len(prompt)][real], prompt[real]
        wanted = prompt[1:]
        scored = scored[: len(wanted), 0]
        # SGLang reports an image's placeholders as 0.
        if len(scored) != len(wanted) or ((scored != wanted) & (scored != 0)).any():
            raise ValueError(f"response {row}: teacher_ids has another prompt than prompts has")


def _pad(tensors: Mapping[str, Any], attention_mask: Any) -> list[Any]:
    """Cut each row of a batch that has jagged tensors to its response, and pad them all on the right."""
    from torch.nn.utils.rnn import pad_sequence

    tokens = tensors["responses"]
    # Padded responses beside a jagged teacher: only the attention mask says where each ends.
    trim = not tokens.is_nested and tensors["teacher_logprobs"].is_nested and attention_mask is not None
    trim = trim and not attention_mask.is_nested
    lengths = attention_mask[:, -tokens.shape[1] :].sum(dim=1).tolist() if trim else [len(r) for r in tokens.unbind()]
    padded = []
    for key, tensor in tensors.items():
        rows = tensor.unbind()
        if len(rows) != len(lengths):
            raise ValueError(f"{key} has {len(rows)} rows for {len(lengths)} responses")
        if key in _TEACHER:
            rows = [row[-length - 1 : -1] for row, length in zip(rows, lengths, strict=True)]
        elif trim and not tensor.is_nested:
            rows = [row[:length] for row, length in zip(rows, lengths, strict=True)]
        for number, (row, length) in enumerate(zip(rows, lengths, strict=True)):
            if len(row) != length:
                raise ValueError(f"response {number}: {key} has {len(row)} values for {length} tokens")
        padded.append(pad_sequence(list(rows), batch_first=True))
    return padded
