"""From logits to log-probs and scores, in one pass over the logits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _native
from ._arrays import AnyArray, ArrayLike, Call, OnInvalid, library_of, to_numpy
from ._divergences import LOGPROB, Lent
from ._scores import Scores, response_scores


def token_logprobs(
    logits: ArrayLike,
    ids: ArrayLike,
    mask: ArrayLike | None = None,
    temperature: float = 1.0,
    *,
    on_invalid: OnInvalid = "raise",
    device: str = "auto",
) -> Any:
    """`log_softmax(logits / temperature)` at each id: float32 in the shape of `ids`, 0 where masked.

    Nothing is shifted: row `i` is asked about `ids[i]`. A causal model's row `i` predicts token `i + 1`,
    so pass `logits[:, :-1]` with `input_ids[:, 1:]`. Such slices are not copied.

    The result is within 1e-5, absolute plus relative, of the exact one, never above 0, and has no gradient.

    Args:
        logits: `[tokens, vocab]` or `[responses, tokens, vocab]`, in float32, bfloat16 or float16.
        ids: Integers, in the shape of `logits` without its last axis.
        mask: In the shape of `ids`. Where it is 0 the row is never read, and the id may be anything.
        temperature: Between 1e-6 and 1e6.
        on_invalid: "skip" gives NaN instead of raising, and needs no wait for a GPU.
        device: "auto" computes where the data is. Host data can also go to "cpu", "reference" or "cuda[:N]".

    Raises:
        InvalidResponseError: An active id is outside the vocabulary, or its row has NaN, +inf or only -inf.
    """
    call = Call(logits)
    lent = call.lend("logits", logits, np.float32)
    return call.adopt(_logprobs(call, [(lent, temperature, None)], ids, mask, on_invalid, device)[0])


def logit_scores(
    student_logits: ArrayLike,
    teacher_logits: ArrayLike,
    ids: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    student_temperature: float = 1.0,
    teacher_temperature: float = 1.0,
    on_invalid: OnInvalid = "raise",
    device: str = "auto",
) -> Scores:
    """`response_scores` of the two models' `token_logprobs`, whose arguments and errors these are.

    The models may differ in float type and in width, but an id must mean the same token to both.
    """
    call = Call(student_logits)
    models = [
        (call.lend("student_logits", student_logits, np.float32), student_temperature, "student"),
        (call.lend("teacher_logits", teacher_logits, np.float32), teacher_temperature, "teacher"),
    ]
    student, teacher = _logprobs(call, models, ids, mask, on_invalid, device)
    if call.empty is None and library_of(mask).on_gpu(mask):
        mask = to_numpy("mask", mask)  # The log-probs have come to the host.
    scores = response_scores(student, teacher, mask, on_invalid=on_invalid)
    return Scores(*map(call.adopt, (*scores, scores.tokens, scores.status)))


def _logprobs(
    call: Call,
    models: Sequence[tuple[_native.Array, float, str | None]],
    ids: AnyArray,
    mask: AnyArray,
    on_invalid: OnInvalid,
    device: str,
) -> list[Any]:
    """The log-probs of each model, which is its logits, its temperature and the side that names it in errors."""
    ids, mask = call.lend("ids", ids), None if mask is None else call.lend("mask", mask, np.float64)
    route = call.route(on_invalid, device)
    return [
        _native.forward(Lent(logits, None, ids, mask, temperature, temperature, side), route)[LOGPROB, ...]
        for logits, temperature, side in models
    ]
