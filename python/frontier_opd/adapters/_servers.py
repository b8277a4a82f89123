"""The replies of vLLM and SGLang to a request that scores given tokens."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from ._objects import numbers, optional, required


def vllm_logprobs(output: Any, response_ids: Iterable[int], prompt_ids: Iterable[int] | None = None) -> list[float]:
    """Return the log-probs of a response from vLLM's scoring of the prompt followed by that response.

    `output` is a `RequestOutput`, or the JSON of `/v1/completions` or its one choice, asked with `prompt_logprobs=0`
    or more. With `prompt_ids`, a reply about another prompt is an error.
    """
    _raise_server_error(output, "vLLM")
    counted = optional(optional(output, "usage"), "prompt_tokens")
    if optional(output, "prompt_logprobs") is None and (choices := optional(output, "choices")) is not None:
        if len(choices) != 1:
            raise ValueError(f"vLLM's reply has {len(choices)} choices: pass the one for this response")
        output = choices[0]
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
