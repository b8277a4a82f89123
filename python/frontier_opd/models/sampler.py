"""Chooses each next token for transformers' `generate`, and keeps its log-prob from before any sampling setting."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from transformers import TopPLogitsWarper

from .. import token_logprobs
from .base import Sample, Settings


class Sampler:
    """A logits processor that leaves `generate` one token to take. No step's logits outlive the step."""

    def __init__(
        self, choices: Sequence[list[tuple[int, ...]] | None], end_ids: Sequence[int], settings: Settings
    ) -> None:
        """Start a response for each row. A row with choices says one of those sequences."""
        self._choices, self._end_ids, self._settings = list(choices), end_ids, settings
        self._ids: list[list[int]] = [[] for _ in choices]
        self._logp: list[list[float]] = [[] for _ in choices]

    def __call__(self, input_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """Sample a token for each row, and return scores that are highest there."""
        tokens = self._sample(self._constrain(logits))
        logp = token_logprobs(logits, tokens, on_invalid="skip")
        for row, (token, value) in enumerate(zip(tokens.tolist(), logp.tolist(), strict=True)):
            ids = self._ids[row]
            if ids and ids[-1] in self._end_ids:
                continue
            if choices := self._choices[row]:
                self._choices[row] = [rest[1:] for rest in choices if rest[0] == token and len(rest) > 1]
            ids.append(token)
            self._logp[row].append(value)
        return torch.zeros_like(logits).scatter_(1, tokens[:, None], 1.0)

    def samples(self) -> list[Sample]:
        """Return each row's response."""
        return [Sample(ids, logp) for ids, logp in zip(self._ids, self._logp, strict=True)]

    def _constrain(self, logits: torch.Tensor) -> torch.Tensor:
        allowed = {(row, rest[0]) for row, choices in enumerate(self._choices) for rest in choices or ()}
        if not allowed:
            return logits
        rows, tokens = torch.tensor(list(allowed), device=logits.device).T
        constrained = logits.index_fill(0, rows.unique(), -math.inf)
        constrained[rows, tokens] = logits[rows, tokens]
        return constrained

    def _sample(self, logits: torch.Tensor) -> torch.Tensor:
        if self._settings.temperature == 0:
            return logits.argmax(dim=1)
        logits = logits / self._settings.temperature
        if self._settings.top_p < 1:
            logits = TopPLogitsWarper(self._settings.top_p)(None, logits)
        return torch.multinomial(logits.softmax(dim=1), 1)[:, 0]
