"""Finds the scoring requests that one forward pass can answer.

A causal model's log-prob of a token depends only on the tokens before it. So a pass over a sequence also scores every
sequence that it starts with. Only ids are compared: a history that was rewritten simply gets a pass of its own.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple


class Pass(NamedTuple):
    """A sequence for a model to read."""

    ids: list[int]
    positions: list[int]
    """The tokens whose log-probs are wanted, in rising order. 0 is never among them."""
    parts: dict[int, slice]
    """For the index of each request that the pass answers, the slice of `positions` that is its response."""


def plan_passes(prompts: Sequence[list[int]], responses: Sequence[Sequence[int]]) -> list[Pass]:
    """Return the fewest passes that score each response after its prompt. An empty response is in none."""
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

    passes = []
    for group in groups:
        positions = sorted({position for request in group for position in spans[request]})
        parts = {
            request: slice(bisect_left(positions, spans[request].start), bisect_left(positions, spans[request].stop))
            for request in group
        }
        passes.append(Pass(sequences[group[0]], positions, parts))
    return passes
