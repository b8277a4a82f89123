"""Finds the scoring requests that one forward pass can answer.

A causal model's log-prob of a token depends only on the tokens before it. So a pass over a sequence also scores every
sequence that it starts with. Only ids are compared: a history that was rewritten simply gets a pass of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Pass(NamedTuple):
    """A sequence for a model to read."""

    ids: list[int]
    positions: list[int]
    """The tokens whose log-probs are wanted, in rising order. 0 is never among them."""


def score_together(
    prompts: Sequence[list[int]],
    responses: Sequence[Sequence[int]],
    read: Callable[[Sequence[Pass]], Sequence[Sequence[float]]],
) -> list[list[float]]:
    """Return the log-probs of each response after its prompt. `read` gives those at each pass's positions."""
    sequences = [[*prompt, *response] for prompt, response in zip(prompts, responses, strict=True)]
    spans = [range(len(prompt), len(ids)) for prompt, ids in zip(prompts, sequences, strict=True)]
    # In falling order, a sequence comes straight after one that starts with it, if any does.
    order = sorted((request for request, span in enumerate(spans) if span), key=sequences.__getitem__, reverse=True)
    groups: list[list[int]] = []
    for request in order:
        ids = sequences[request]
        if groups and sequences[groups[-1][0]][: len(ids)] == ids:
            groups[-1].append(request)
        else:
            groups.append([request])
    passes = [
        Pass(sequences[group[0]], sorted({position for request in group for position in spans[request]}))
        for group in groups
    ]
    logp: list[list[float]] = [[] for _ in sequences]
    for group, one, values in zip(groups, passes, read(passes), strict=True):
        at = dict(zip(one.positions, values, strict=True))
        for request in group:
            logp[request] = [at[position] for position in spans[request]]
    return logp
