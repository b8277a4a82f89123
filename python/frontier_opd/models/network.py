"""A model of transformers, with any wrapper around it: what it can do, and how to run it."""

from __future__ import annotations

import inspect
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from transformers import DynamicCache, GenerationConfig, PreTrainedModel

from .. import token_logprobs

# A student and a teacher may be one network, and the hooks and flags that a call sets on it are not the thread's own.
_LOCKS: WeakKeyDictionary[Any, threading.RLock] = WeakKeyDictionary()
# The kinds of cache layer that hold a key and a value for each token. Only these can be cut at any token.
_PLAIN_CACHE_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_SAMPLES_PER_WEIGHT = 256


class Outputs(NamedTuple):
    """What a forward pass gave at some positions, with one row for each."""

    logits: torch.Tensor
    hidden: torch.Tensor | None
    """What the output layer was given. It is None for a model that uses the layer's weights without calling it."""

    def select(self, rows: list[int]) -> Outputs:
        """Return these rows, which may repeat."""
        if rows == list(range(len(self.logits))):
            return self
        return Outputs(self.logits[rows], None if self.hidden is None else self.hidden[rows])


class Network:
    """Runs a model with logits at the wanted positions only, and counts the tokens that it reads."""

    def __init__(self, model: Any, count_tokens: Callable[[int], None]) -> None:
        # The shapes change at every call, so torch.compile's wrapper would compile again and again.
        self.model = getattr(model, "_orig_mod", model)
        self._count_tokens = count_tokens
        # A wrapper, such as PEFT's, hides the model's own signature.
        self._inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)
        self._lock = _LOCKS.setdefault(self._inner, threading.RLock())
        self._config = self._inner.config.get_text_config()
        self._output_layer_is_last: bool | None = None

        adapter = getattr(self.model, "active_peft_config", None)
        learns_prompt = getattr(adapter, "is_prompt_learning", False)
        self._virtual_tokens: int = getattr(adapter, "num_virtual_tokens", 0) if learns_prompt else 0
        # These adapters look at the whole input, so they cannot be given only its new tokens.
        needs_whole_input = learns_prompt or bool(getattr(adapter, "alora_invocation_tokens", None))

        parameters = inspect.signature(self._inner.forward).parameters
        self._cache_keyword = next((name for name in ("cache", "past_key_values") if name in parameters), None)
        # Without position ids, a model may take padding for text. RecurrentGemma's convolutions do so in any case.
        ignores_padding = "position_ids" in parameters and self._config.model_type != "recurrent_gemma"
        self.can_share_batch = ignores_padding and not needs_whole_input
        """Whether it can generate several responses at once, with padding on the left."""
        self.can_reuse_cache = self.can_share_batch and self._cache_keyword is not None and self._has_plain_cache()

    def context_tokens(self, asked: int | None) -> int | None:
        """Return the most tokens of a sequence: what the user `asked` for, or else what the model was made for."""
        length = getattr(self._config, "max_position_embeddings", None)
        if length is None or length < 1:
            return asked
        rope = getattr(self._config, "rope_parameters", None) or {}
        # A model with several kinds of layer has settings for each.
        kinds = [each for each in rope.values() if isinstance(each, dict)] or [rope]
        # A table of positions ends at its length, whereas rotary positions go on, and RWKV has no positions.
        is_hard_limit = not rope and self._config.model_type != "rwkv"
        for kind in kinds:
            original = kind.get("original_max_position_embeddings") or length
            if kind.get("rope_type") == "yarn":
                length = max(length, int(original * (kind.get("factor") or 1)))
            # Past the original length, these two encode every position by the longest sequence of the batch.
            if kind.get("rope_type") == "longrope":
                length, is_hard_limit = original, True
            if kind.get("rope_type") == "dynamic":
                is_hard_limit = True
        length -= self._virtual_tokens
        if asked is not None and asked > length and is_hard_limit:
            raise ValueError(f"context_tokens is {asked}, but this model's positions hold only up to {length} tokens")
        return asked or int(length)

    def batch_tokens(self, asked: int) -> int:
        """Return the most tokens of a batch: what the user `asked` for, unless padding would then change the logits."""
        if getattr(self._config, "attn_temperature_tuning", False):
            # Llama 4 scales its attention from column `floor_scale` on, padding included. So longer rows must go alone.
            return min(asked, 2 * int(self._config.floor_scale))
        return asked

    def require_known(self, sequences: Sequence[Sequence[int]]) -> None:
        """Refuse an id that the model has no embedding for. On a GPU it would end the process."""
        size = self._config.vocab_size
        for ids in sequences:
            if min(ids) < 0 or max(ids) >= size:
                unknown = next(token for token in ids if not 0 <= token < size)
                raise ValueError(f"token id {unknown} is outside the model's vocabulary of {size}")

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Hold the model, with gradients and dropout off. The methods that run it are called within this."""
        with self._lock, torch.no_grad():
            training = [module for module in self.model.modules() if module.training]
            try:
                for module in training:
                    module.training = False
                yield
            finally:
                for module in training:
                    module.training = True

    def forward(
        self, inputs: dict[str, torch.Tensor], rows: Sequence[int], columns: Sequence[int], cache: Any = None
    ) -> Outputs:
        """Read the inputs after what `cache` holds, and return the outputs at each row and column.

        Columns are negative and count from the end, because prompt tuning puts tokens of its own before the input.
        """
        self._count_tokens(inputs["input_ids"].numel())
        device = self.model.device
        arguments = {name: tensor.to(device) for name, tensor in inputs.items()}
        if cache is not None:
            arguments[str(self._cache_keyword)] = cache
        wanted = torch.tensor(rows), torch.tensor(columns)
        # The output layer sees only those positions. What the model does after it, such as capping, still applies.
        with self._feeding_output_layer(lambda hidden: hidden[wanted][None]) as fed:
            logits = self.model(**arguments, use_cache=cache is not None).logits
        return Outputs(logits[0], fed[0][0]) if fed else Outputs(logits[wanted], None)

    def generate(
        self, inputs: dict[str, torch.Tensor], max_tokens: int, choose: Callable[[Outputs], list[int | None]]
    ) -> None:
        """Let transformers drive the model, with whatever state it keeps between tokens.

        `choose` returns each row's next token, or None for a row that needs no further step.
        """
        chosen: list[int | None] = []

        def force_choice(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            self._count_tokens(len(ids) if chosen else ids.numel())
            chosen[:] = choose(Outputs(logits, fed.pop()[:, -1] if fed else None))
            tokens = torch.tensor([[token or 0] for token in chosen], device=logits.device)
            return torch.zeros_like(logits).scatter_(1, tokens, 1.0)

        def all_done(ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            return torch.full((len(ids),), all(token is None for token in chosen), device=ids.device)

        with self._without_generation_settings(), self._feeding_output_layer(lambda hidden: hidden[:, -1:]) as fed:
            self.model.generate(
                **{name: tensor.to(self.model.device) for name, tensor in inputs.items()},
                generation_config=GenerationConfig(max_new_tokens=max_tokens),
                logits_processor=[force_choice],
                stopping_criteria=[all_done],
            )

    def logits_from(self, hidden: torch.Tensor) -> torch.Tensor:
        """Return the logits that a forward pass made of these inputs to the output layer."""
        with self.evaluating():
            layer = self.model.get_output_embeddings()
            if self._output_layer_is_last:
                return torch.as_tensor(layer(hidden))
            # The model may cap or scale what its output layer gives. To have that done, it is run on a single token,
            # and the layer is fed `hidden` instead.
            self._count_tokens(1)
            token = torch.zeros((1, 1), dtype=torch.long, device=self.model.device)
            with self._feeding_output_layer(lambda _: hidden[None]):
                logits: torch.Tensor = self.model(input_ids=token, attention_mask=token + 1, use_cache=False).logits[0]
            if self._output_layer_is_last is None:
                self._output_layer_is_last = torch.equal(logits, layer(hidden[None])[0].to(logits))
            return logits

    def fingerprint(self) -> list[object]:
        """Return a value that changes when the model's weights, its active adapters or the autocast type do."""
        device_type = self.model.device.type
        marks: list[object] = [torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)]
        weights, samples = [], defaultdict(list)
        for module in self.model.modules():
            weights += [weight for weight in module._parameters.values() if weight is not None]
            if isinstance(getattr(type(module), "disable_adapters", None), property):  # It is a layer of PEFT.
                marks.append(repr((module.disable_adapters, module.active_adapters, vars(module).get("scaling"))))
        for weight in weights:
            marks.append((id(weight), None if weight.is_inference() else weight._version))
            # Fused optimizers and writes to `.data` leave the version as it is, so some values are compared too.
            if type(weight) is torch.nn.Parameter and not weight.is_meta:
                stride = weight.numel() // _SAMPLES_PER_WEIGHT | 1
                samples[weight.device, weight.dtype].append(weight.reshape(-1)[::stride])
        for kind, values in samples.items():
            marks.append((kind, torch.cat(values).view(torch.uint8).cpu().numpy().tobytes()))
        return marks

    def _has_plain_cache(self) -> bool:
        model = self._inner
        if getattr(model, "_is_stateful", False) or not model._supports_default_dynamic_cache():
            return False
        return all(type(layer).__name__ in _PLAIN_CACHE_LAYERS for layer in DynamicCache(config=model.config).layers)

    @contextmanager
    def _feeding_output_layer(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[list[torch.Tensor]]:
        """Change each input of the output layer, and collect what it was fed."""
        fed: list[torch.Tensor] = []

        def feed(_: object, arguments: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
            fed.append(change(arguments[0]))
            return fed[-1], *arguments[1:]

        with self.model.get_output_embeddings().register_forward_pre_hook(feed):
            yield fed

    @contextmanager
    def _without_generation_settings(self) -> Iterator[None]:
        """Set aside the settings of the model and of its wrappers, such as a penalty, which change the log-probs."""
        own = {each: each.generation_config for each in self.model.modules() if "generation_config" in vars(each)}
        try:
            for module in own:
                module.generation_config = GenerationConfig()
            yield
        finally:
            for module, config in own.items():
                module.generation_config = config


def logprobs(logits: torch.Tensor, ids: torch.Tensor) -> list[float]:
    """Return the log-prob of each row's id, or NaN where the row has none. The logits may be on any device."""
    logits = where_kernels_run(logits)
    values: list[float] = token_logprobs(logits, ids.to(logits.device), on_invalid="skip").tolist()
    return values


def where_kernels_run(logits: torch.Tensor) -> torch.Tensor:
    """Move logits to the host, unless they are on an NVIDIA GPU from Ampere on. Torch calls an AMD GPU "cuda" too."""
    is_nvidia = logits.is_cuda and torch.version.hip is None
    return logits if is_nvidia and torch.cuda.get_device_capability(logits.device) >= (8, 0) else logits.cpu()
