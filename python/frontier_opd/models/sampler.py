"""Chooses each next token, and keeps its log-prob from before any sampling setting."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from transformers import TopPLogitsWarper

from .base import Request, Settings
from .ends import Ends
from .network import Outputs, logprobs


class Draft:
    """A response as it is being written."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.ids: list[int] = []
        self.logp: list[float] = []
        self.hidden: list[torch.Tensor] = []
        """What the output layer was given for each token, if the request wants logits."""
        self.rests = None if request.choices is None else list(request.choices.values())
        """The tokens that are left of each choice that the response still fits."""
        self.generator: torch.Generator | None = None
        self.is_done = False

    def add(self, token: int, logp: float, ends: Ends) -> None:
        """Take the next token."""
        self.ids.append(token)
        self.logp.append(logp)
        if self.rests is None:
            self.is_done = ends.reached(self.ids) or len(self.ids) == self.request.max_tokens
        else:
            self.rests = [rest[1:] for rest in self.rests if rest[0] == token]
            self.is_done = () in self.rests


class Sampler:
    """The rules by which a model's logits become tokens. It never picks an id of `id_count` or more."""

    def __init__(self, settings: Settings, ends: Ends, id_count: int) -> None:
        self._settings, self._ends, self._id_count = settings, ends, id_count

    def advance(self, drafts: Sequence[Draft], outputs: Outputs) -> None:
        """Add a token to each draft, from its row of `outputs`."""
        tokens = self._draw(drafts, _constrain(drafts, outputs.logits[:, : self._id_count].float()))
        values = logprobs(outputs.logits, tokens)
        for row, (draft, token, logp) in enumerate(zip(drafts, tokens.tolist(), values, strict=True)):
            if not math.isfinite(logp):
                raise ValueError("the model's logits hold NaN or infinity, so no token can be drawn from them")
            draft.add(token, logp, self._ends)
            if draft.request.wants_logits and outputs.hidden is not None:
                draft.hidden.append(outputs.hidden[row])

    def _draw(self, drafts: Sequence[Draft], logits: torch.Tensor) -> torch.Tensor:
        """Take the largest logit after adding Gumbel noise, which is a draw from the softmax.

        Each draft has a generator of its own, so its noise does not depend on the batch. Rounding in the logits changes
        the token only where the two largest sums are that close.
        """
        if self._settings.temperature == 0:
            return logits.argmax(dim=1)
        logits = logits / self._settings.temperature
        if self._settings.top_p < 1:
            logits = TopPLogitsWarper(self._settings.top_p)(None, logits)
        noise = torch.empty_like(logits)
        for draft, row in zip(drafts, noise.unbind(), strict=True):
            if draft.generator is None:
                draft.generator = torch.Generator(logits.device).manual_seed(draft.request.seed)
            row.exponential_(generator=draft.generator)
        return (logits - noise.clamp_(min=torch.finfo(noise.dtype).tiny).log_()).argmax(dim=1)


def _constrain(drafts: Sequence[Draft], logits: torch.Tensor) -> torch.Tensor:
    """In the rows of drafts with choices, leave only the tokens that continue one."""
    allowed = {(row, rest[0]) for row, draft in enumerate(drafts) for rest in draft.rests or ()}
    if not allowed:
        return logits
    rows, tokens = torch.tensor(list(allowed), device=logits.device).T
    constrained = logits.index_fill(0, rows.unique(), -math.inf)
    constrained[rows, tokens] = logits[rows, tokens]
    return constrained
