"""Registers functions as ops in `torch.ops.frontier_opd`, which torch.compile calls without looking inside."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

HAS_WAITING_TAG = hasattr(torch.Tag, "cudagraph_unsafe")
"""False before torch 2.8, whose compiler cannot leave a single op out of a CUDA graph."""


def define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], *, waits: bool = True) -> None:
    """`fake` gives outputs of the right shapes. An op that `waits` for a GPU is kept out of CUDA graphs."""
    qualified = f"frontier_opd::{name}"
    waiting_tags = [torch.Tag.cudagraph_unsafe] if waits and HAS_WAITING_TAG else []
    torch.library.define(qualified, schema, tags=[torch.Tag.pt2_compliant_tag, *waiting_tags])
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, fake)
