"""Makes a model's logits a chunk of whole rows at a time, and takes their gradient back to what they came from.

With whole rows, a chunk's results and its gradient need only one set of logits. Tiles of the vocabulary would have to
be made again for each pass.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .hidden import Hidden
from .passes import allocate

Tokens: TypeAlias = tuple[Tensor, ...]
"""The places of a chunk's tokens in the batch: one index for each axis but the last."""

# Products of 256 rows keep a CPU busy, and a GPU needs thousands. At a vocabulary of 151,936, these give 294 and 2,355.
_CPU_CHUNK_BYTES, _GPU_CHUNK_BYTES = 512 << 20, 4 << 30
_WIDENED_BLOCK_VALUES = 1 << 22
_LARGEST_HALF_GRADIENT = 2.0**14


def split(selected: Tensor, row_bytes: int, chunk_bytes: int | None) -> list[Tokens]:
    """The selected tokens, in chunks of nearly equal size that each fit `chunk_bytes`. The first is the largest."""
    places = selected.nonzero()
    chunk_bytes = chunk_bytes or (_CPU_CHUNK_BYTES if selected.is_cpu else _GPU_CHUNK_BYTES)
    most_rows = max(1, chunk_bytes // row_bytes)
    chunks = -(-len(places) // most_rows)
    return [tuple(chunk.unbind(1)) for chunk in places.tensor_split(chunks)] if chunks else []


class Room:
    """Float32 memory for one chunk's rows, which every chunk uses in turn."""

    def __init__(self, side: Tensor | Hidden) -> None:
        self.vocab, self.device = side.shape[-1], side.device
        self.memory: Tensor | None = None

    def take(self, tokens: Tokens) -> Tensor:
        """A row for each token. The first chunk must be the largest."""
        if self.memory is None:
            self.memory = allocate((len(tokens[0]), self.vocab), torch.float32, self.device)
        return self.memory[: len(tokens[0])]


class CopiedLogits:
    """Chunks of logits that are already in memory."""

    def __init__(self, logits: Tensor, wanted: Sequence[bool]) -> None:
        self.source, self.room = logits, Room(logits)
        self.gradients = [logits.new_zeros(logits.shape) if wanted[0] else None, None, None]

    def logits(self, tokens: Tokens) -> Tensor:
        """The tokens' logits in float32, valid until the next call."""
        return self.room.take(tokens).copy_(self.source[tokens])

    def take_back(self, tokens: Tokens, by_logits: Tensor) -> None:
        """Records the gradient of the tokens' logits."""
        assert self.gradients[0] is not None
        self.gradients[0][tokens] = by_logits.to(self.source.dtype)


class ProjectedLogits:
    """Chunks of the logits that a `Hidden` stands for. `gradients` are in float32: of its states, weight and bias."""

    def __init__(self, hidden: Hidden, wanted: Sequence[bool]) -> None:
        self.hidden, self.room = hidden, Room(hidden)
        self.gradients = [
            allocate(tensor.shape, torch.float32, tensor.device).zero_() if tensor is not None and want else None
            for tensor, want in zip((hidden.states, hidden.weight, hidden.bias), wanted, strict=True)
        ]
        # Logits that are rounded to 16 bits swamp a small KL, so a product must give float32.
        is_narrow = hidden.states.dtype == hidden.weight.dtype and _multiplies_halves_into_float32(hidden.device)
        self.operand_dtype = hidden.weight.dtype if is_narrow else torch.float32

    def logits(self, tokens: Tokens) -> Tensor:
        """The tokens' logits in float32, valid until the next call."""
        hidden, logits = self.hidden, self.room.take(tokens)
        states = hidden.states[tokens].to(self.operand_dtype)
        scale = hidden.scale / (hidden.softcap or 1.0)
        for columns, weight in self._weight_blocks():
            _product(states, weight.T, scale, logits[:, columns], add=False)
        if hidden.bias is not None:
            logits.add_(hidden.bias.float(), alpha=scale)
        if hidden.softcap is not None:
            logits.tanh_().mul_(hidden.softcap)
        return logits

    def take_back(self, tokens: Tokens, by_logits: Tensor) -> None:
        """Carries the gradient of the last chunk's logits back to the states, weight and bias, in `gradients`.

        `by_x` is the derivative of the loss by x. Both `by_logits` and the logits may be overwritten.
        """
        hidden, scale = self.hidden, self.hidden.scale
        by_states, by_weight, by_bias = self.gradients
        if hidden.softcap is not None:
            # The cap's slope is 1 - (logit / softcap)^2.
            by_logits.addcmul_(by_logits, self.room.take(tokens).square_(), value=-(hidden.softcap**-2))
        if by_bias is not None:
            by_bias.add_(by_logits.sum(0), alpha=scale)
        if self.operand_dtype == torch.float16:
            # Most of the gradient would vanish in float16, so it is first moved to the top of that type's range.
            unit = max(float(by_logits.max()), -float(by_logits.min()), 1e-30) / _LARGEST_HALF_GRADIENT
            by_logits, scale = by_logits.div_(unit), scale * unit
        by_logits = by_logits.to(self.operand_dtype)
        if by_weight is not None:
            _product(by_logits.T, hidden.states[tokens].to(self.operand_dtype), scale, by_weight, add=True)
        if by_states is not None:
            of_chunk = by_states.new_zeros((len(by_logits), by_states.shape[-1]))
            for columns, weight in self._weight_blocks():
                _product(by_logits[:, columns], weight, scale, of_chunk, add=True)
            by_states[tokens] = of_chunk

    def _weight_blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """The weight in the operands' type, with its columns of the logits. A copy is made in blocks, to stay small."""
        weight = self.hidden.weight
        vocab, width = weight.shape
        step = vocab if weight.dtype == self.operand_dtype else max(1, _WIDENED_BLOCK_VALUES // width)
        for start in range(0, vocab, step):
            yield slice(start, start + step), weight[start : start + step].to(self.operand_dtype)


def source_of(side: Tensor | Hidden, wanted: Sequence[bool] = (False,) * 3) -> CopiedLogits | ProjectedLogits:
    """What makes `side`'s chunks. `wanted` says which gradients to take: of its states or logits, weight and bias."""
    return ProjectedLogits(side, wanted) if isinstance(side, Hidden) else CopiedLogits(side, wanted)


def _multiplies_halves_into_float32(device: torch.device) -> bool:
    """torch can from 2.8, on CUDA only. Elsewhere the operands are widened first."""
    return device.type == "cuda" and hasattr(torch.ops.aten.addmm, "dtype_out")


def _product(left: Tensor, right: Tensor, scale: float, output: Tensor, add: bool) -> None:
    """Writes `scale * left @ right` to the float32 `output`, or adds it. Autocast leaves a call with `out=` alone."""
    widening: dict[str, Any] = {} if left.dtype == torch.float32 else {"out_dtype": torch.float32}
    torch.addmm(output, left, right, beta=int(add), alpha=scale, out=output, **widening)
