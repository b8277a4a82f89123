"""Registers functions as ops in `torch.ops.frontier_opd`, which torch.compile calls without looking inside."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

# Before torch 2.8 there is no such tag.
_WAITING_TAGS = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []


def define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], *, waits: bool = True) -> None:
    """`fake` gives outputs of the right shapes. An op that `waits` for a GPU is kept out of CUDA graphs."""
    qualified = f"frontier_opd::{name}"
    torch.library.define(qualified, schema, tags=[torch.Tag.pt2_compliant_tag, *(_WAITING_TAGS if waits else [])])
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, fake)
