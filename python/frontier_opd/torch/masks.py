"""Masks, and the weight that each token has in a loss."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .registry import define


def to_bool(mask: Tensor) -> Tensor:
    """The mask as new booleans, which autograd may keep. For another type, this waits for a GPU to check its values."""
    if mask.dtype == torch.bool:
        return mask.clone()
    active: Tensor = torch.ops.frontier_opd.to_bool(mask.detach())
    return active


def place_of_first(found: Tensor) -> tuple[int, int]:
    """The response and the token of the first true value, in `[tokens]` or `[responses, tokens, ...]`."""
    response, token, *_ = torch.atleast_2d(found).nonzero()[0].tolist()  # type: ignore[no-untyped-call]
    return response, token


def check_shape(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    """Refuses a tensor that has not one value a token. Broadcasting it would hide a mistake."""
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"{name} has the shape {tuple(tensor.shape)}, but the tokens have {tuple(shape)}")


def loss_weights(
    active: Tensor, weights: Tensor | None, total_tokens: float | Tensor | None, dtype: torch.dtype
) -> Tensor:
    """What each token's loss is multiplied by: its weight over the number of tokens, and 0 where it is masked."""
    check_shape("weights", weights, active.shape)
    if total_tokens is None:
        count = active.sum().to(dtype)
    elif isinstance(total_tokens, Tensor):
        if total_tokens.numel() != 1:
            raise ValueError(f"total_tokens is one number, but has the shape {tuple(total_tokens.shape)}")
        count = total_tokens.detach().reshape(()).to(active.device, dtype)
    elif 0 <= total_tokens < math.inf:
        count = active.new_ones((), dtype=dtype) * total_tokens
    else:
        raise ValueError(f"total_tokens is a number of tokens, not {total_tokens}")
    each = active.to(dtype) if weights is None else torch.where(active, weights.detach().to(dtype), 0)
    # A batch with no active token has a loss of 0. For any other, a `total_tokens` of 0 gives no finite loss.
    return torch.where(each == 0, 0, each / count)


def _checked_bools(mask: Tensor) -> Tensor:
    active = (mask != 0).contiguous()
    if (is_other := active & (mask != 1)).any():
        response, token = place_of_first(is_other)
        raise ValueError(
            f"response {response}, token {token}: mask value {mask[is_other][0].item():g} is neither 0 nor 1; "
            "a loss takes each token's weight as weights="
        )
    return active


define("to_bool", "(Tensor mask) -> Tensor", _checked_bools, lambda mask: mask.new_empty(mask.shape, dtype=torch.bool))
