"""A vocabulary that one rank holds whole, or that the ranks of a group hold in slices."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Vocabulary:
    """This rank's slice of the vocabulary. Slices follow each other in the order of the ranks, and may be unequal."""

    def __init__(self, group_name: str | None, widths: tuple[int, int], tokens: int, device: torch.device) -> None:
        """`widths` are the student's and the teacher's, on this rank. Every rank must have as many `tokens`."""
        self.group: Any = None
        self.rank = 0
        of_ranks = [[*widths, tokens]]
        if group_name is not None:
            self.group = vars(dist.distributed_c10d)["_resolve_process_group"](group_name)
            self.rank = dist.get_rank(self.group)
            of_ranks = self.gather(torch.tensor(of_ranks[0], device=device)).tolist()
            _check_ranks(of_ranks)
        slices = [width for width, _, _ in of_ranks]
        self.start = sum(slices[: self.rank])
        self.width = widths[0]
        self.widest = max(slices)
        self.size = sum(slices)

    def owns(self, ids: Tensor) -> Tensor:
        """Where an id is in this rank's slice."""
        return (ids >= self.start) & (ids < self.start + self.width)

    def lacks(self, ids: Tensor) -> Tensor:
        """Where an id is in no rank's slice."""
        return (ids < 0) | (ids >= self.size)

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's `tensor`, along a new first axis."""
        if self.group is None:
            return tensor[None]
        gathered = tensor.new_empty((dist.get_world_size(self.group), *tensor.shape))
        dist.all_gather(list(gathered.unbind()), tensor.contiguous(), self.group)
        return gathered

    def add_up(self, tensor: Tensor) -> None:
        """Replaces a contiguous `tensor` by its sum over the ranks."""
        if self.group is not None:
            dist.all_reduce(tensor, group=self.group)


def _check_ranks(of_ranks: list[list[int]]) -> None:
    """All ranks see the same numbers, so all raise together and none is left waiting."""
    for rank, (student_width, teacher_width, tokens) in enumerate(of_ranks):
        if student_width != teacher_width:
            raise ValueError(
                f"rank {rank} has {student_width} of the student's logits a token and {teacher_width} of the "
                "teacher's: both models must be sliced alike"
            )
        if tokens != of_ranks[0][2]:
            raise ValueError(
                f"rank {rank} has {tokens} active tokens, but rank 0 has {of_ranks[0][2]}: the ranks of a group "
                "share their tokens, and differ only in their slice of the vocabulary"
            )
