"""Runs a transformers model up to its head, and finds out what the model does to the head's output.

Configurations cannot be trusted for that: `logits_scaling` divides the logits in Granite, multiplies them in
HyperCLOVA X, and applies to the states in MiniCPM3. So the head is replaced, for one call, by a function that keeps
the states and returns one row of known values. The logits that the model then returns show its scale and its cap.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

# No cap bends the first of these values, and any cap flattens the second.
_TINY, _HUGE = 2.0**-20, 2.0**60
_SHARDING_CLASSES = {"FSDPModule", "FullyShardedDataParallel"}


def run_to_head(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor | None, float, float | None]:
    """Return the states that the head is given, its weight and bias, and the model's scale and cap."""
    if kwargs.get("labels") is not None:
        raise ValueError("Hidden.of makes no logits, so the model cannot compute a loss: leave out labels")
    head = _plain_head(model)
    known = torch.linspace(-60, 60, head.out_features, dtype=torch.float64, device=head.weight.device)
    known[0], known[1] = _TINY, _HUGE
    device = known.device
    operands: list[tuple[Tensor, Tensor]] = []

    def keep_states(states: Tensor) -> Tensor:
        states = states.to(device)
        weight: Tensor = head.weight
        if torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
            states, weight = states.to(dtype), weight.to(dtype)
        operands.append((states, weight))
        # A sum of nothing is 0. It shows DistributedDataParallel that the output depends on the states and the head.
        zeros = [tensor[:0].sum() for tensor in (states, weight, head.bias) if tensor is not None]
        return sum(zeros, known[None, None])

    own_forward = vars(head).get("forward")
    vars(head)["forward"] = keep_states
    try:
        output = model(*args, **kwargs)
    finally:
        del vars(head)["forward"]
        if own_forward is not None:
            vars(head)["forward"] = own_forward
    if len(operands) != 1:
        raise _refusal(f"the model called its head {len(operands)} times")
    logits = output.logits if hasattr(output, "logits") else output[0]
    scale, softcap = _scale_and_cap(known, logits)

    states, weight = operands[0]
    if getattr(model, "static_graph", False):
        # Such a DistributedDataParallel reduces its first gradients only if the backward pass goes through its output.
        states = states + logits[:0].sum()
    return states, weight, head.bias, scale, softcap


def _plain_head(model: nn.Module) -> nn.Linear:
    """The model's head, if its output is just `states @ weight.T + bias` and its whole weight is at hand."""
    # The first module that knows of a head is the transformers model, inside any wrappers.
    owner: Any = next((module for module in model.modules() if hasattr(module, "get_output_embeddings")), None)
    head = None if owner is None else owner.get_output_embeddings()
    if head is None:
        raise _refusal(f"{type(model).__name__} has no language-model head")
    # accelerate replaces `forward` only to move tensors between devices.
    is_patched = "forward" in vars(head) and not hasattr(head, "_hf_hook")
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward or is_patched:
        kind = f"{type(head).__module__}.{type(head).__name__}"
        raise _refusal(f"its head ({kind}) is not a plain linear layer, as with LoRA or quantisation on the head")
    # FSDP leaves some weights whole between steps, but then reduces their gradients only through the model's output.
    sharders = [one for one in model.modules() if _SHARDING_CLASSES & {kind.__name__ for kind in type(one).__mro__}]
    weight = head.weight
    if (
        any(head in sharder.modules() for sharder in sharders)
        or type(weight) not in (Tensor, nn.Parameter)
        or hasattr(weight, "ds_id")
        or weight.shape != (head.out_features, head.in_features)
        or weight.is_meta
    ):
        raise _refusal("its head's weight is sharded, quantised or offloaded, as by FSDP, ZeRO-3 or tensor parallelism")
    return head


def _scale_and_cap(known: Tensor, logits: Tensor) -> tuple[float, float | None]:
    """The scale and the cap that turn `known`, as the head's output, into the model's `logits`."""
    if logits.shape != (1, 1, len(known)):
        raise _refusal("the model changes the shape of its head's output")
    found = logits.detach()[0, 0].to(known)
    of_tiny, of_huge = found[:2].tolist()
    scale = of_tiny / _TINY
    softcap = of_huge if of_huge < scale * _HUGE / 2 else None
    expected = known * scale if softcap is None else softcap * torch.tanh(known * scale / softcap)
    if not torch.allclose(found, expected, rtol=1e-6, atol=1e-6):
        raise _refusal("the model does more to its head's output than to scale and cap it")
    return scale, softcap


def _refusal(cause: str) -> ValueError:
    return ValueError(f"Hidden.of cannot describe this model's logits: {cause}. Pass the logits themselves")
