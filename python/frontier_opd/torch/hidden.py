"""Logits that are described by a model's last hidden states and its head, and never held whole."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .heads import run_to_head


@dataclass(eq=False)
class Hidden:
    """Stands for the logits `(states @ weight.T + bias) * scale`, capped as `softcap * tanh(logits / softcap)`.

    The tensors are float32, bfloat16 or float16. Their products are kept in float32, and autocast does not change
    them. A student's states, weight and bias get gradients.

    Index it as you would the logits: `hidden[:, :-1]` drops the last position, and `hidden[..., :1000]` keeps the
    first 1,000 tokens of the vocabulary.
    """

    states: Tensor
    """`[tokens, width]` or `[responses, tokens, width]`."""
    weight: Tensor
    """`[vocab, width]`."""
    bias: Tensor | None = None
    """`[vocab]`."""
    scale: float = 1.0
    softcap: float | None = None

    def __post_init__(self) -> None:
        states, weight, bias = self.states, self.weight, self.bias
        for name, tensor in (("states", states), ("weight", weight), ("bias", bias)):
            if tensor is not None and tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
                raise TypeError(f"{name} must be float32, bfloat16 or float16, not {tensor.dtype}")
            if hasattr(tensor, "placements"):
                raise TypeError(f"{name} is a DTensor: pass its full_tensor(), or its to_local() and group=")
        if weight.dim() != 2 or weight.shape[0] == 0 or states.shape[-1:] != weight.shape[1:]:
            raise ValueError(
                f"states of shape {list(states.shape)} and a weight of shape {list(weight.shape)} do not match: "
                "they must be [..., width] and [vocab, width], and the weight must not be sharded"
            )
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(f"bias has the shape {list(bias.shape)}, but the weight has {weight.shape[0]} rows")
        for name, number in (("scale", self.scale), ("softcap", self.softcap)):
            if isinstance(number, Tensor) and number.requires_grad:
                raise TypeError(
                    f"{name} must be a plain number, since it gets no gradient. "
                    "To learn a scale, multiply the states and the bias by it"
                )
        if not 0 < self.scale < math.inf:
            raise ValueError(f"scale must be positive and finite, not {self.scale}")
        if self.softcap is not None and not 0 < self.softcap < math.inf:
            raise ValueError(f"softcap must be None, or positive and finite, not {self.softcap}")

    @classmethod
    def of(cls, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Hidden:
        """Run a transformers model, and return what stands for `model(*args, **kwargs).logits`.

        The model runs as usual but for its head, so adapters in its layers, gradient checkpointing and
        `DistributedDataParallel` work. Its scale and cap are measured from what it does to the head's output, for
        which the call waits for a GPU. Under autocast the states and the weight are cast as the head would cast them.
        No other thread may use the model meanwhile.

        Raises:
            ValueError: A `Hidden` cannot describe this model's logits. Its head has LoRA, is quantised, sharded or
                offloaded, or the model does more to the logits than to scale and cap them.
        """
        return cls(*run_to_head(model, args, kwargs))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the logits."""
        return *self.states.shape[:-1], self.weight.shape[0]

    @property
    def device(self) -> torch.device:
        """The device of the logits."""
        return self.states.device

    def __getitem__(self, index: Any) -> Hidden:
        parts = index if isinstance(index, tuple) else (index,)
        axes = sum(_axes_taken(part) for part in parts)
        has_ellipsis = any(part is Ellipsis for part in parts)
        if parts[-1] is Ellipsis or not (has_ellipsis or axes == self.states.dim()):
            return Hidden(self.states[parts], self.weight, self.bias, self.scale, self.softcap)
        *tokens, vocab = parts
        if not isinstance(vocab, slice):
            raise IndexError("the last axis of a Hidden, its vocabulary, takes only a slice")
        bias = None if self.bias is None else self.bias[vocab]
        return Hidden(self.states[(*tokens, slice(None))], self.weight[vocab], bias, self.scale, self.softcap)


def _axes_taken(part: Any) -> int:
    """How many axes one part of an index addresses."""
    if part is None or part is Ellipsis:
        return 0
    return part.dim() if isinstance(part, Tensor) and part.dtype == torch.bool else 1
