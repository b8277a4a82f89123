"""A student or teacher that runs in this process: any causal model of transformers."""

from __future__ import annotations

import inspect
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedModel

from .. import token_logprobs
from .base import Request, Sample, Settings, TokenModel, require_count
from .passes import Pass
from .sampler import Sampler

Job = TypeVar("Job")
Answer = TypeVar("Answer")


class TransformersModel(TokenModel):
    """The loop's `Model` for a causal model of transformers. It samples from torch's global generator.

    Args:
        model: A loaded model, which you may train between runs; or a name or folder, loaded on a GPU if there is one.
        tokenizer: By default, the one under the model's name.
        batch_tokens: The most tokens in a batch, padding and new tokens included. A longer sequence goes alone.
        settings: `prompt`, `action` and the other fields of `Settings`.
    """

    def __init__(self, model: Any, tokenizer: Any = None, *, batch_tokens: int = 16384, **settings: Any) -> None:
        require_count("batch_tokens", batch_tokens)
        checked = Settings(**settings)
        if isinstance(model, (str, os.PathLike)):
            model = AutoModelForCausalLM.from_pretrained(model).to("cuda" if torch.cuda.is_available() else "cpu")
        # A wrapper, such as PEFT's or torch.compile's, hides the model's own signature and settings.
        self._inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)
        if tokenizer is None:
            if not model.name_or_path:
                raise ValueError("the model was not loaded by name, so give its tokenizer")
            tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
        ends = model.generation_config.eos_token_id
        super().__init__(tokenizer, checked, ends if isinstance(ends, list) else [ends])
        self.model, self._batch_tokens = model, batch_tokens
        config = model.config.get_text_config()
        # Rotary positions go on past the configured length. A table of positions ends there.
        rotary = getattr(config, "rope_parameters", None) is not None
        self._positions: int | None = None if rotary else getattr(config, "max_position_embeddings", None)

    def _generate(self, requests: Sequence[Request]) -> list[Sample]:
        # A model that takes no position ids may count padding as text, so it gets prompts of one length at a time.
        can_pad = "position_ids" in inspect.signature(self._inner.forward).parameters
        groups: dict[int, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            groups[0 if can_pad else len(request.prompt)].append(index)
        samples: dict[int, Sample] = {}
        for group in groups.values():
            jobs = [requests[index] for index in group]
            longest = max(map(self._longest_response, jobs))
            lengths = [len(job.prompt) + longest for job in jobs]
            samples.update(zip(group, self._in_batches(self._generate_batch, jobs, lengths), strict=True))
        return [samples[index] for index in range(len(requests))]

    def _read(self, passes: Sequence[Pass]) -> list[list[float]]:
        return self._in_batches(self._read_batch, passes, [len(one.ids) for one in passes])

    def _in_batches(
        self, run: Callable[[list[Job]], list[Answer]], jobs: Sequence[Job], lengths: Sequence[int]
    ) -> list[Answer]:
        """Run jobs of like length together, the longest first, and return the answers in the jobs' order."""
        order = sorted(range(len(jobs)), key=lengths.__getitem__, reverse=True)
        if order and self._positions is not None and lengths[order[0]] > self._positions:
            raise ValueError(
                f"a prompt and its response take up to {lengths[order[0]]} tokens, but the model has "
                f"{self._positions} positions: shorten the prompt, or lower max_turns or max_new_tokens"
            )
        answers: dict[int, Answer] = {}
        with torch.no_grad(), self._as_plain_model():
            while (start := len(answers)) < len(order):
                batch = order[start : start + max(1, self._batch_tokens // lengths[order[start]])]
                answers.update(zip(batch, run([jobs[index] for index in batch]), strict=True))
        return [answers[index] for index in range(len(jobs))]

    def _generate_batch(self, requests: list[Request]) -> list[Sample]:
        ends = self._codec.end_ids
        sampler = Sampler([self._spell(request) for request in requests], ends, self.settings)
        config = GenerationConfig(
            max_new_tokens=max(map(self._longest_response, requests)), eos_token_id=ends, pad_token_id=ends[0]
        )
        # `generate` takes the position ids from the attention mask.
        inputs = self._pad([request.prompt for request in requests], "left")
        self.model.generate(**inputs, generation_config=config, logits_processor=[sampler])
        return sampler.samples()

    def _read_batch(self, passes: list[Pass]) -> list[list[float]]:
        # With the padding on the right, every token keeps its position, and no padding comes before it.
        inputs = self._pad([one.ids for one in passes], "right")
        rows = torch.tensor([row for row, one in enumerate(passes) for _ in one.positions])
        columns = torch.tensor([position for one in passes for position in one.positions])
        # The logits at a position are for the token after it.
        predicting = rows, columns - 1
        # The output layer sees only those positions. What the model does after it, such as capping, still applies.
        with self.model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0][predicting][None]):
            logits = self.model(**inputs, use_cache=False).logits
        # A model that uses the layer's weights without calling it has computed every position.
        logits = logits[predicting] if logits.shape[:2] == inputs["input_ids"].shape else logits[0]
        logp = token_logprobs(logits, inputs["input_ids"][rows, columns].to(logits.device), on_invalid="skip")
        return [part.tolist() for part in logp.cpu().split([len(one.positions) for one in passes])]

    def _spell(self, request: Request) -> list[tuple[int, ...]] | None:
        """Return the tokens of each choice, with an end after them."""
        if request.choices is None:
            return None
        return [(*self._codec.encode(choice), self._codec.end_ids[0]) for choice in request.choices]

    def _longest_response(self, request: Request) -> int:
        spelled = self._spell(request)
        return self.settings.max_new_tokens if spelled is None else max(map(len, spelled))

    def _pad(self, sequences: list[list[int]], side: str) -> dict[str, torch.Tensor]:
        lengths = torch.tensor([len(ids) for ids in sequences])
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        if side == "left":
            mask = mask.flip(1)
        ids = torch.full(mask.shape, self._codec.end_ids[0])
        ids[mask] = torch.tensor([token for sequence in sequences for token in sequence])
        vocabulary = self.model.get_input_embeddings().num_embeddings
        if (unknown := ids[(ids < 0) | (ids >= vocabulary)]).numel():
            raise ValueError(f"token id {int(unknown[0])} is outside the model's vocabulary of {vocabulary}")
        return {"input_ids": ids.to(self.model.device), "attention_mask": mask.long().to(self.model.device)}

    @contextmanager
    def _as_plain_model(self) -> Iterator[None]:
        """Set aside dropout and the model's own generation settings, such as a penalty, which change the log-probs."""
        training = [module for module in self.model.modules() if module.training]
        own_config, self._inner.generation_config = self._inner.generation_config, GenerationConfig()
        try:
            for module in training:
                module.training = False
            yield
        finally:
            self._inner.generation_config = own_config
            for module in training:
                module.training = True
