"""verl's batches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ._logprobs import LogProbs
from ._objects import required

if TYPE_CHECKING:
    from ..torch.top_k import Tail, TopK

_TEACHER = ("teacher_logprobs", "teacher_ids")
_SOUGHT_TOKENS = 32
"""So many of a response's first active tokens are looked for along the teacher's row."""
_LIES_ELSEWHERE = (
    "the response lies elsewhere in the teacher's row, as it does after padding on the right. Pass the jagged "
    "batch, or one with prompts padded on the left and teacher position i about token i + 1"
)


def from_verl(data: Any, *, student: str = "old_log_probs") -> LogProbs:
    """Read a verl `DataProto` or `TensorDict`, padded or jagged, into padded tensors on its device.

    `student` is the key of the student's log-probs; `"rollout_log_probs"` takes the inference engine's. The teacher's
    value is the one whose `teacher_ids` entry is the sampled token. An active token that has none is an error.
    """
    batch = getattr(data, "batch", data)
    logp, mask, tokens, teacher, teacher_ids = _read_responses(batch, student)
    active, is_top_k = mask != 0, teacher.shape[-1] > 1
    found, column = (teacher_ids == tokens.unsqueeze(-1)).max(dim=-1)
    missing = active & ~found
    if missing.any():
        if not is_top_k:
            missing &= ~_is_sglangs_last_id(tokens, teacher[..., 0], teacher_ids[..., 0], active, found)
        if missing.any():
            row, token = divmod(int(missing.flatten().byte().argmax()), missing.shape[1])
            cause = _why_missing(
                tokens[row], active[row], found[row], required(batch, "teacher_ids", "the batch").unbind()[row]
            )
            raise ValueError(
                f"response {row}, token {token}: the teacher has no log-prob for the sampled id "
                f"{int(tokens[row, token])}; {cause}"
            )
    if not is_top_k:
        _compare_prompts(batch)
    sampled = teacher.gather(-1, column.unsqueeze(-1)) if is_top_k else teacher
    return LogProbs(logp, sampled.squeeze(-1), mask)


def verl_top_k(data: Any, *, tail: Tail = "bucket") -> tuple[TopK, Any]:
    """Read the teacher's likeliest tokens from a verl batch of a top-k loss mode, padded or jagged.

    Returns a `TopK` of shape `[batch, response, k]` and the response mask, both padded on the right. A sampled token
    need not be among the k. But a batch whose tokens fit far better elsewhere in the teacher's rows is an error.
    """
    from ..torch import TopK

    batch = getattr(data, "batch", data)
    mask, tokens, teacher, teacher_ids = _read_responses(batch)
    active, found = mask != 0, (teacher_ids == tokens.unsqueeze(-1)).any(dim=-1)
    if (found & active).sum() < active.sum() / 2:
        teacher_rows = required(batch, "teacher_ids", "the batch").unbind()
        searches = [_search(*row) for row in zip(tokens, active, found, teacher_rows, strict=True) if row[1].any()]
        sought, here, at_best = map(sum, zip(*searches, strict=True))
        # A few tokens can fit elsewhere by chance.
        if sought >= _SOUGHT_TOKENS and at_best - here > sought / 2:
            raise ValueError(f"most sampled tokens are not among the teacher's k: {_LIES_ELSEWHERE}")
    return TopK(teacher_ids, teacher, tail), mask


def _read_responses(batch: Any, *keys: str) -> list[Any]:
    """The tensors under `keys`, the mask, the tokens, and the teacher's log-probs and ids, all cut to the responses."""
    tensors = {key: required(batch, key, "the batch") for key in (*keys, "response_mask", "responses", *_TEACHER)}
    if any(tensor.is_nested for tensor in tensors.values()):
        *others, mask, tokens, teacher, teacher_ids = _pad(tensors, batch.get("attention_mask", None))
    else:
        *others, mask, tokens, teacher, teacher_ids = tensors.values()
        # The teacher's tensors cover the prompt too, and position i scores token i + 1.
        window = slice(-tokens.shape[1] - 1, -1)
        teacher, teacher_ids = teacher[:, window], teacher_ids[:, window]
    if teacher.ndim != 3 or teacher.shape != teacher_ids.shape or not teacher.shape[:2] == tokens.shape == mask.shape:
        shapes = ", ".join(f"{key} {list(tensor.shape)}" for key, tensor in tensors.items())
        raise ValueError(f"the teacher's tensors must be [batch, prompt + response, k], but the batch has {shapes}")
    return [*others, mask, tokens, teacher, teacher_ids]


def _is_sglangs_last_id(tokens: Any, teacher: Any, teacher_ids: Any, active: Any, found: Any) -> Any:
    """Where id 0 can stand for the last id of the vocabulary, as SGLang reports it and verl passes it on."""
    highest = tokens == tokens[active].max()
    # An id that the teacher reports as it is anywhere is not the last.
    highest &= ~(highest & active & found).any()
    # verl's padding is id 0 with log-prob 0, so that pair counts only in a row which otherwise lines up.
    return highest & (teacher_ids == 0) & ((teacher != 0) | (active & found).any(dim=1, keepdim=True))


def _search(tokens: Any, active: Any, found: Any, teacher_row: Any) -> tuple[int, int, int]:
    """Looks for the response's first active tokens along the teacher's whole row.

    Returns how many were sought, how many the teacher lists where they belong, and how many at the best shift.
    """
    places = active.nonzero().flatten()[:_SOUGHT_TOKENS].tolist()
    starts = len(teacher_row) - places[-1]
    hits: Any = sum((teacher_row[place : place + starts] == tokens[place]).any(dim=-1).long() for place in places)
    return len(places), int(found[places].sum()), int(hits.max())


def _why_missing(tokens: Any, active: Any, found: Any, teacher_row: Any) -> str:
    sought, here, at_best = _search(tokens, active, found, teacher_row)
    if at_best == sought > here or at_best - here > sought / 2:
        return _LIES_ELSEWHERE
    if teacher_row.shape[-1] > 1:
        return "a top-k teacher keeps only its likeliest tokens: use verl_top_k, or a mode that scores the sampled one"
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
