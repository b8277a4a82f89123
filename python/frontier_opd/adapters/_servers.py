"""The replies of vLLM and SGLang to a request that scores given tokens."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ._objects import numbers, optional, required

if TYPE_CHECKING:
    from ..torch.top_k import Tail, TopK


def vllm_logprobs(output: Any, response_ids: Iterable[int], prompt_ids: Iterable[int] | None = None) -> list[float]:
    """Return the log-probs of a response from vLLM's scoring of the prompt followed by that response.

    `output` is a `RequestOutput`, or the JSON of `/v1/completions` or its one choice, asked with `prompt_logprobs=0`
    or more. With `prompt_ids`, a reply about another prompt is an error.
    """
    _raise_server_error(output, "vLLM")
    counted = optional(optional(output, "usage"), "prompt_tokens")
    output = _only_choice(output)
    for completion in optional(output, "outputs") or [output]:
        if (reason := optional(completion, "finish_reason")) in ("abort", "error"):
            raise ValueError(f"vLLM did not finish the request: its finish_reason is {reason!r}")

    positions, scored = required(output, "prompt_logprobs", "vLLM's output"), optional(output, "prompt_token_ids")
    counted = counted if scored is None else len(scored)
    if counted not in (None, len(positions)):
        raise ValueError(f"vLLM scored {len(positions)} of its {counted} prompt tokens; was the request aborted?")
    response, prompt = _ids(response_ids), None if prompt_ids is None else _ids(prompt_ids)
    start = _response_start(len(positions), len(response), "vLLM")
    if prompt is not None and len(prompt) != start:
        raise _other_length(len(positions), len(prompt) + len(response), "vLLM")

    def logprob(position: int, wanted: int, place: str) -> float:
        if scored is not None and scored[position] != wanted:
            raise _other_token(place, wanted, scored[position], "vLLM")
        # JSON has text for keys.
        entries = {int(token): entry for token, entry in (positions[position] or {}).items()}
        if wanted not in entries:
            raise ValueError(f"{place} has id {wanted}, but vLLM has no log-prob for it there")
        for token, entry in entries.items():
            # Beside the likeliest tokens, vLLM lists only the one that it was given.
            if token != wanted and (optional(entry, "rank") or 0) > len(entries):
                raise _other_token(place, wanted, token, "vLLM")
        return float(required(entries[wanted], "logprob", f"vLLM's entry for id {wanted}"))

    logp = [logprob(start + token, wanted, f"token {token}: the response") for token, wanted in enumerate(response)]
    for token, wanted in enumerate(prompt or []):
        if scored is not None and scored[token] != wanted:
            raise _other_token(f"token {token}: the prompt", wanted, scored[token], "vLLM")
        if scored is None and token > 0:
            logprob(token, wanted, f"token {token}: the prompt")
    return logp


def vllm_top_k(
    output: Any, response_ids: Iterable[int], prompt_ids: Iterable[int] | None = None, *, k: int, tail: Tail = "bucket"
) -> TopK:
    """Return the `k` likeliest tokens at each token of a response, as a `TopK` of shape `[tokens, k]`.

    The other arguments and the checks are those of `vllm_logprobs`. Ask with `prompt_logprobs=k`. vLLM then also lists
    the response's own token, which is left out here unless it is among the k.
    """
    tokens = len(vllm_logprobs(output, response_ids, prompt_ids))
    positions = required(_only_choice(output), "prompt_logprobs", "vLLM's output")
    rows = []
    for position in range(len(positions) - tokens, len(positions)):
        likeliest = [
            (required(entry, "logprob", f"vLLM's entry for id {token}"), int(token))
            for token, entry in positions[position].items()
            if (optional(entry, "rank") or 0) <= k
        ]
        rows.append(sorted(likeliest, reverse=True)[:k])
    if k < 1 or (rows and max(map(len, rows)) < k):
        raise ValueError(f"vLLM's output does not have the top {k} tokens: ask with prompt_logprobs=k, of 1 or more")
    return _top_k(rows, k, tail)


def sglang_logprobs(
    reply: Mapping[str, Any], response_ids: Iterable[int], prompt_ids: Iterable[int] | None = None
) -> list[float]:
    """Return the log-probs of a response from SGLang's scoring of the prompt followed by that response.

    `reply` is one result of `/generate` or `Engine.generate`, asked with `return_logprob=True` and a
    `logprob_start_len` below the prompt's length. With `prompt_ids`, a reply about another prompt is an error, as far
    as the reply shows the prompt.
    """
    _raise_server_error(reply, "SGLang")
    meta = required(reply, "meta_info", "SGLang's reply")
    finish = optional(meta, "finish_reason")
    if optional(finish, "type") == "abort":
        raise ValueError(f"SGLang aborted the request: {optional(finish, 'message') or 'it gave no reason'}")
    triples = required(meta, "input_token_logprobs", "SGLang's meta_info")
    response = _ids(response_ids)
    start = _response_start(len(triples), len(response), "SGLang")
    values, scored = [triple[0] for triple in triples], [triple[1] for triple in triples]

    # SGLang reports the last id of its vocabulary as 0, as it does an image's placeholders.
    highest = max(scored + response)
    may_be_last = None if highest in scored else highest
    for token, (wanted, found) in enumerate(zip(response, scored[start:], strict=True)):
        if found != wanted and (found, wanted) != (0, may_be_last):
            raise _other_token(f"token {token}: the response", wanted, found, "SGLang")
    if prompt_ids is not None:
        prompt = _ids(prompt_ids)
        sent, read = len(prompt) + len(response), optional(meta, "prompt_tokens")
        if len(triples) > sent or read not in (None, sent):
            raise _other_length(read or len(triples), sent, "SGLang")
        for token, found in enumerate(scored[:start], len(prompt) - start):
            if found not in (prompt[token], 0):
                raise _other_token(f"token {token}: the prompt", prompt[token], found, "SGLang")
    return [math.nan if value is None else float(value) for value in values[start:]]


def sglang_top_k(
    reply: Mapping[str, Any],
    response_ids: Iterable[int],
    prompt_ids: Iterable[int] | None = None,
    *,
    k: int,
    tail: Tail = "bucket",
) -> TopK:
    """Return the `k` likeliest tokens at each token of a response, as a `TopK` of shape `[tokens, k]`.

    The other arguments and the checks are those of `sglang_logprobs`. Ask with `top_logprobs_num=k` too.
    """
    tokens = len(sglang_logprobs(reply, response_ids, prompt_ids))
    meta = required(reply, "meta_info", "SGLang's reply")
    positions, scored = optional(meta, "input_top_logprobs") or [], len(optional(meta, "input_token_logprobs"))
    if positions and len(positions) != scored:
        raise ValueError(f"SGLang scored {scored} positions, but has input_top_logprobs for {len(positions)}")
    rows = [
        # JSON has no minus infinity, so it can come as null.
        sorted(((logp, token) for logp, token, *_ in triples or [] if logp is not None), reverse=True)[:k]
        for triples in positions[len(positions) - tokens :]
    ]
    if k < 1 or (tokens and max(map(len, rows), default=0) < k):
        raise ValueError(f"SGLang's reply does not have the top {k} tokens: ask with top_logprobs_num=k, of 1 or more")
    return _top_k(rows, k, tail)


def _top_k(rows: list[list[tuple[float, int]]], k: int, tail: Tail) -> TopK:
    """Each token's pairs of a log-prob and an id, with short rows filled up."""
    import torch

    from ..torch import TopK

    filled = [row + [(-math.inf, -1)] * (k - len(row)) for row in rows]
    ids = torch.tensor([[token for _, token in row] for row in filled], dtype=torch.int64)
    logp = torch.tensor([[logp for logp, _ in row] for row in filled], dtype=torch.float32)
    return TopK(ids.view(-1, k), logp.view(-1, k), tail)


def _only_choice(output: Any) -> Any:
    """The part of vLLM's output that has the prompt's log-probs."""
    if optional(output, "prompt_logprobs") is not None or (choices := optional(output, "choices")) is None:
        return output
    if len(choices) != 1:
        raise ValueError(f"vLLM's reply has {len(choices)} choices: pass the one for this response")
    return choices[0]


def _raise_server_error(reply: Any, server: str) -> None:
    """Both servers nest an error under "error", or in older versions mark the whole reply as one."""
    error = reply if optional(reply, "object") == "error" else optional(reply, "error") or optional(reply, "detail")
    if error:
        raise ValueError(f"{server} answered with an error: {optional(error, 'message') or error}")


def _ids(ids: Iterable[int]) -> list[int]:
    return [int(token) for token in numbers(ids)]


def _response_start(positions: int, tokens: int, server: str) -> int:
    if positions <= tokens:
        raise ValueError(
            f"{server} returned {positions} positions, but a response of {tokens} tokens needs {tokens + 1}: "
            "the first position never has a log-prob, so it must lie in the prompt"
        )
    return positions - tokens


def _other_length(read: int, sent: int, server: str) -> ValueError:
    return ValueError(f"{server} scored {read} tokens, but the prompt and the response have {sent}")


def _other_token(place: str, wanted: int, scored: int, server: str) -> ValueError:
    return ValueError(
        f"{place} has id {wanted}, but {server} scored id {scored}; "
        "send token ids, since text can be tokenized another way"
    )
