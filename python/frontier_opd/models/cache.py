"""The keys and values of sequences that a model has read, kept so that it need not read their tokens again."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import torch

MIN_TOKENS = 32
"""Reading fewer tokens than this again costs less than keeping them."""


class Past(NamedTuple):
    """The keys and values of a sequence's first `length` tokens."""

    length: int = 0
    tensors: Sequence[torch.Tensor] = ()
    """Each layer's keys and then its values, as `[heads, tokens, size]`. They may go on past `length`."""


@dataclass(eq=False)
class _Entry:
    ids: list[int]
    tensors: list[torch.Tensor]
    size_bytes: int
    last_call: int


_IDS = attrgetter("ids")


class PrefixCache:
    """Finds, for any sequence, the longest start of it that the model has read.

    Only ids are compared, so a turn finds the turn before it, and a trial finds the rollout that it branches from.
    When the budget is full, the entries that have gone unused for longest make room. Those that the current call
    uses are spared: otherwise episodes that take turns would each push out the next one's entry, and none would gain.
    """

    def __init__(self, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        self._entries: list[_Entry] = []
        """In the order of their ids, in which a sequence's best match is one of its two neighbours."""
        self.size_bytes = 0
        self._call = 0
        self._fingerprint: object = None

    def clear(self) -> None:
        """Forget everything."""
        self._entries, self.size_bytes = [], 0

    def start_call(self, fingerprint: object) -> None:
        """Begin a call of the model, and forget everything if its weights have another fingerprint than before."""
        if fingerprint != self._fingerprint:
            self.clear()
        self._fingerprint = fingerprint
        self._call += 1

    def find(self, ids: list[int]) -> Past:
        """Return the longest start of `ids` that is held."""
        length, entry = self._best_match(ids)
        if entry is None:
            return Past()
        entry.last_call = self._call
        return Past(length, entry.tensors)

    def keep(self, ids: list[int], past: Past) -> bool:
        """Hold a copy of the keys and values of `ids`, if the budget allows. Return whether they are held."""
        if len(ids) < MIN_TOKENS:
            return False
        length, match = self._best_match(ids)
        if length == len(ids):
            return True
        # An entry that `ids` starts with holds nothing that the new one lacks.
        leaving = [match] if match is not None and length == len(match.ids) else []
        size_bytes = sum(tensor.nbytes for tensor in past.tensors)
        excess = self.size_bytes + size_bytes - self._budget_bytes - sum(entry.size_bytes for entry in leaving)
        if excess > 0:
            idle = (entry for entry in self._entries if entry.last_call < self._call and entry not in leaving)
            for entry in sorted(idle, key=attrgetter("last_call")):
                leaving.append(entry)
                excess -= entry.size_bytes
                if excess <= 0:
                    break
            else:
                return False
        for entry in leaving:
            self._entries.remove(entry)
            self.size_bytes -= entry.size_bytes
        # A view would keep its whole batch in memory.
        copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in past.tensors]
        insort(self._entries, _Entry(ids, copies, size_bytes, self._call), key=_IDS)
        self.size_bytes += size_bytes
        return True

    def _best_match(self, ids: list[int]) -> tuple[int, _Entry | None]:
        if len(ids) < MIN_TOKENS:
            return 0, None
        place = bisect_left(self._entries, ids, key=_IDS)
        matches = [(shared_length(entry.ids, ids), entry) for entry in self._entries[max(place - 1, 0) : place + 1]]
        # Every chat starts with the same few tokens, which is no reason to call an entry used.
        return max((each for each in matches if each[0] >= MIN_TOKENS), key=lambda each: each[0], default=(0, None))


def shared_length(first: list[int], second: list[int]) -> int:
    """Return the number of tokens that both sequences start with."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])
