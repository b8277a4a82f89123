"""A student or teacher that runs in this process: any causal model of transformers."""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ..loop.protocols import Logits
from .base import Reading, Request, Sample, Settings, TokenModel, require_count
from .batch import Batch, of_like_length, pad, within_budget
from .cache import MIN_TOKENS, Past, PrefixCache, shared_length
from .ends import UNCLEAR
from .network import Network, Outputs, logprobs, where_kernels_run
from .passes import Pass
from .sampler import Draft, Sampler

Value = TypeVar("Value", bound=Hashable)


class TransformersModel(TokenModel):
    """The loop's `Model` for a causal model of transformers. Without a `seed`, it follows `torch.manual_seed`.

    Args:
        model: A loaded model, which you may train between runs; or a name or folder, loaded on a GPU if there is one.
        tokenizer: By default, the one under the model's name.
        batch_tokens: The most tokens in a batch, with padding, cached and new tokens. A longer sequence goes alone.
        cache_bytes: The most memory for keys and values that are kept between calls, on the model's device. They are
            dropped as a run starts and ends, and when the weights are seen to have changed. 0 keeps none.
        settings: `prompt`, `action` and the other fields of `Settings`.
    """

    def __init__(
        self, model: Any, tokenizer: Any = None, *, batch_tokens: int = 16384, cache_bytes: int = 2**31, **settings: Any
    ) -> None:
        require_count("batch_tokens", batch_tokens)
        require_count("cache_bytes", cache_bytes, least=0)
        checked = Settings(**settings)
        if isinstance(model, (str, os.PathLike)):
            model = AutoModelForCausalLM.from_pretrained(model).to("cuda" if torch.cuda.is_available() else "cpu")
        if tokenizer is None:
            if not model.name_or_path:
                raise ValueError("the model was not loaded by name, so give its tokenizer")
            tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
        super().__init__(tokenizer, checked, model.generation_config.eos_token_id)
        if not self._ends.closing:
            raise ValueError(UNCLEAR)
        self._model, self._network = model, Network(model, self._count_tokens)
        self._batch_tokens = self._network.batch_tokens(batch_tokens)
        self.context_tokens = self._network.context_tokens(checked.context_tokens)
        self._sampler = Sampler(checked, self._ends, self._codec.id_count)
        self._cache = PrefixCache(cache_bytes)
        self._uses_cache = self._network.can_reuse_cache and cache_bytes > 0

    @property
    def model(self) -> Any:
        """The model of transformers, for you to train."""
        return self._model

    def start_run(self) -> None:
        """Draw the run's seed, and start with an empty cache."""
        super().start_run()
        self._cache.clear()

    def end_run(self) -> None:
        """Free the cache, so that training has its memory."""
        super().end_run()
        self._cache.clear()

    def _draw_seed(self) -> int:
        return int(torch.randint(2**62, ())) if self.settings.seed is None else super()._draw_seed()

    def _count_tokens(self, count: int) -> None:
        self.tokens_read += count

    def _generate(self, requests: Sequence[Request]) -> list[Sample]:
        prompts = [request.prompt for request in requests]
        self._network.require_known(prompts)
        drafts = [Draft(request) for request in requests]
        longest_response = max((request.max_tokens for request in requests), default=0)
        lengths = [len(prompt) + longest_response for prompt in prompts]
        with self._network.evaluating():
            # The last token of a prompt is always read, since its output predicts the response.
            self._prepare_cache([prompt[:-1] for prompt in prompts], lengths)
            write = self._write_from_cache if self._uses_cache else self._write_from_scratch
            for indices in self._generation_batches(lengths):
                write([drafts[index] for index in indices])
        return [
            Sample(draft.ids, draft.logp, self._logits_later(torch.stack(draft.hidden)) if draft.hidden else None)
            for draft in drafts
        ]

    def _generation_batches(self, lengths: list[int]) -> list[list[int]]:
        """Group the indices of the requests, given the most tokens that each may come to in a batch."""
        together, alone = [], []
        for index, length in enumerate(lengths):
            # `generate` runs a finished row on until all are done, which must not take it past the context.
            may_overrun = self.context_tokens is not None and length > self.context_tokens
            if self._uses_cache or (self._network.can_share_batch and not may_overrun):
                together.append(index)
            else:
                alone.append([index])
        return [*within_budget(together, lengths, self._batch_tokens), *alone]

    def _write_from_cache(self, drafts: list[Draft]) -> None:
        """Write the responses, reading only the tokens that the cache lacks.

        A confident model's rollouts are often the same for many turns. Drafts share a row for as long as they agree.
        """
        distinct, rows = _number_distinct([tuple(draft.request.prompt) for draft in drafts])
        prompts = list(map(list, distinct))
        batch = Batch(self._network, prompts, self._catch_up(prompts))
        while True:
            self._sampler.advance(drafts, batch.read_to_end().select(rows))
            for row, draft in zip(rows, drafts, strict=True):
                if draft.is_done:
                    self._keep(draft.request.prompt + draft.ids[:-1], batch, row)
            steps = [(row, draft.ids[-1]) for row, draft in zip(rows, drafts, strict=True) if not draft.is_done]
            if not steps:
                return
            drafts = [draft for draft in drafts if not draft.is_done]
            distinct_steps, rows = _number_distinct(steps)
            batch.extend(distinct_steps)

    def _catch_up(self, prompts: list[list[int]]) -> list[Past]:
        """Return a past for each prompt, such that all have about as many tokens left to read.

        A prompt with many more new tokens than the others, such as one after a long observation, reads those first.
        """
        pasts = [self._cache.find(prompt[:-1]) for prompt in prompts]
        unread = [len(prompt) - past.length for prompt, past in zip(prompts, pasts, strict=True)]
        *behind, nearest = of_like_length(unread)
        left_to_read = unread[nearest[0]]
        for group in behind:
            rows = [row for row in group if unread[row] > left_to_read]  # The first of a group always is.
            batch = Batch(self._network, [prompts[row][:-left_to_read] for row in rows], [pasts[row] for row in rows])
            batch.read_to_end()
            for place, row in enumerate(rows):
                pasts[row] = batch.past(place)
        return pasts

    def _write_from_scratch(self, drafts: list[Draft]) -> None:
        """Write the responses with a model whose state cannot be cut at a token and reused."""

        def choose(outputs: Outputs) -> list[int | None]:
            rows = [row for row, draft in enumerate(drafts) if not draft.is_done]
            self._sampler.advance([drafts[row] for row in rows], outputs.select(rows))
            return [None if draft.is_done else draft.ids[-1] for draft in drafts]

        inputs = pad([draft.request.prompt for draft in drafts], "left")
        self._network.generate(inputs, max(draft.request.max_tokens for draft in drafts), choose)

    def _read(self, passes: Sequence[Pass]) -> list[Reading]:
        self._network.require_known([one.ids for one in passes])
        lengths = [len(one.ids) for one in passes]
        readings: dict[int, Reading] = {}
        with self._network.evaluating():
            # The output at a token predicts the next, so reading starts at the latest one token before a response.
            starts = [one.ids[: one.positions[0] - 1] for one in passes]
            self._prepare_cache(starts, lengths)
            unread = [length - self._cache.find(start).length for length, start in zip(lengths, starts, strict=True)]
            for group in of_like_length(unread):
                for indices in within_budget(group, lengths, self._batch_tokens):
                    pasts = [self._cache.find(starts[index]) for index in indices]
                    batch_readings = self._read_batch([passes[index] for index in indices], pasts)
                    readings.update(zip(indices, batch_readings, strict=True))
        return [readings[index] for index in range(len(passes))]

    def _read_batch(self, passes: list[Pass], pasts: list[Past]) -> list[Reading]:
        sequences = [one.ids[:-1] for one in passes]
        rows = [row for row, one in enumerate(passes) for _ in one.positions]
        longest = max(map(len, sequences))
        if self._uses_cache and longest >= MIN_TOKENS:
            batch = Batch(self._network, sequences, pasts)
            outputs = batch.read(rows, [position - len(one.ids) for one in passes for position in one.positions])
            for row, ids in enumerate(sequences):
                self._keep(ids, batch, row)
        else:
            # With the padding on the right, every token keeps its position, and no padding comes before it.
            columns = [position - 1 - longest for one in passes for position in one.positions]
            outputs = self._network.forward(pad(sequences, "right"), rows, columns)

        targets = torch.tensor([one.ids[position] for one in passes for position in one.positions])
        logp = logprobs(outputs.logits, targets)
        readings, start = [], 0
        for one in passes:
            own = slice(start, start + len(one.positions))
            readings.append(self._reading(logp[own], None if outputs.hidden is None else outputs.hidden[own]))
            start = own.stop
        return readings

    def _reading(self, logp: list[float], hidden: torch.Tensor | None) -> Reading:
        return Reading(logp, None if hidden is None else lambda part: self._logits_later(hidden[part]))

    def _logits_later(self, hidden: torch.Tensor) -> Logits:
        """Logits take a hundred times the memory of the hidden states, so they are made when the loop asks."""

        def logits() -> torch.Tensor:
            return where_kernels_run(self._network.logits_from(hidden)[:, : self._codec.id_count])

        return logits

    def _prepare_cache(self, starts: list[list[int]], lengths: list[int]) -> None:
        """Check the cache against the weights, and put into it any start that several sequences share.

        The rollouts of a task share their first prompt, and all tasks may share a system message.
        """
        if not self._uses_cache or max(lengths, default=0) < MIN_TOKENS:
            return
        self._cache.start_call(self._network.fingerprint())
        for start in starts:
            self._cache.find(start)  # This marks its entry as in use, before anything new needs room.
        shared = [first[: shared_length(first, second)] for first, second in pairwise(sorted(starts))]
        for ids in sorted(shared, key=len):
            past = self._cache.find(ids)
            if len(ids) - past.length >= MIN_TOKENS:
                batch = Batch(self._network, [ids], [past])
                batch.read_to_end()
                if not self._cache.keep(ids, batch.past(0)):
                    break

    def _keep(self, ids: list[int], batch: Batch, row: int) -> None:
        if len(ids) >= MIN_TOKENS:
            self._cache.keep(ids, batch.past(row))


def _number_distinct(values: Sequence[Value]) -> tuple[list[Value], list[int]]:
    """Return the distinct values, and the place of each value among them."""
    places: dict[Value, int] = {}
    numbers = [places.setdefault(value, len(places)) for value in values]
    return list(places), numbers
