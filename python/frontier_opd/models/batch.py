"""Sequences that a model reads side by side, each from where its cached keys and values end."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from transformers import DynamicCache

from .cache import Past
from .network import Network, Outputs

# A batch's padding may be this share of its real tokens, and a few tokens more.
_PADDING_SHARE = 0.25
_PADDING_TOKENS = 16


class Batch:
    """Sequences whose ends are aligned, with padding on the left.

        columns    from the cache | read by the model
        row 0      . . a a a a a a|a a A A          . is padding, and capitals are the tokens that no cache held
        row 1      b b b b b b b b|B B B B

    All rows are read from the same column on, so row 0 reads two tokens again. Padding in their place would cost as
    much, and would put a gap into a sliding window.
    """

    def __init__(self, network: Network, sequences: Sequence[list[int]], pasts: Sequence[Past]) -> None:
        self._network = network
        width = max(len(ids) - past.length for ids, past in zip(sequences, pasts, strict=True))
        self._unread = pad([ids[-width:] for ids in sequences], "left")["input_ids"]
        self._columns = max(map(len, sequences))
        self._padding = [self._columns - len(ids) for ids in sequences]
        # Without a config, the cache also keeps the tokens that have left a sliding window, for a trial to start from.
        self._cache = DynamicCache()
        if self._columns > width:
            self._fill_cache(pasts, self._columns - width)

    def read(self, rows: Sequence[int], columns: Sequence[int]) -> Outputs:
        """Read the new tokens, and return the outputs at each row and column. Columns count back from -1."""
        positions = torch.arange(self._columns) - torch.tensor(self._padding)[:, None]
        inputs = {
            "input_ids": self._unread,
            "attention_mask": (positions >= 0).long(),
            "position_ids": positions[:, -self._unread.shape[1] :].clamp(min=0),
        }
        outputs = self._network.forward(inputs, rows, columns, self._cache)
        if self._cache.get_seq_length() != self._columns:
            raise RuntimeError("the model does not use the key-value cache that it is given: set cache_bytes=0")
        return outputs

    def read_to_end(self) -> Outputs:
        """Read the new tokens, and return the outputs after each row's last."""
        return self.read(range(len(self._padding)), [-1] * len(self._padding))

    def extend(self, steps: Sequence[tuple[int, int]]) -> None:
        """Make a new row of each pair of a row and its next token. A row may be in several pairs, or in none."""
        rows = [row for row, _ in steps]
        if rows != list(range(len(self._padding))):
            self._cache.batch_select_indices(torch.tensor(rows))
            self._padding = [self._padding[row] for row in rows]
        self._unread = torch.tensor([token for _, token in steps])[:, None]
        self._columns += 1

    def past(self, row: int) -> Past:
        """Return views of the keys and values of all that a row has read."""
        start = self._padding[row]
        tensors = [tensor[row, :, start:] for layer in self._cache.layers for tensor in (layer.keys, layer.values)]
        return Past(self._columns - start, tensors)

    def _fill_cache(self, pasts: Sequence[Past], columns: int) -> None:
        examples = max(pasts, key=lambda past: past.length).tensors

        def stack(index: int) -> torch.Tensor:
            heads, _, size = examples[index].shape
            stacked = examples[index].new_zeros((len(pasts), heads, columns, size))
            for row, (past, start) in enumerate(zip(pasts, self._padding, strict=True)):
                if start < columns:
                    stacked[row, :, start:] = past.tensors[index][:, : columns - start]
            return stacked

        for layer in range(len(examples) // 2):
            self._cache.update(stack(2 * layer), stack(2 * layer + 1), layer)


def pad(sequences: Sequence[list[int]], side: str) -> dict[str, torch.Tensor]:
    """Return the `input_ids` and `attention_mask` of sequences that are padded on the "left" or the "right"."""
    width = max(map(len, sequences))
    lengths = torch.tensor([len(ids) for ids in sequences])[:, None]
    if side == "left":
        rows, mask = [[0] * (width - len(ids)) + ids for ids in sequences], torch.arange(width) >= width - lengths
    else:
        rows, mask = [ids + [0] * (width - len(ids)) for ids in sequences], torch.arange(width) < lengths
    return {"input_ids": torch.tensor(rows), "attention_mask": mask.long()}


def within_budget(indices: Sequence[int], lengths: Sequence[int], batch_tokens: int) -> Iterator[list[int]]:
    """Split `indices` into batches that hold at most `batch_tokens` once padded. A longer sequence goes alone."""
    order = sorted(indices, key=lengths.__getitem__, reverse=True)
    start = 0
    while start < len(order):
        rows = max(1, batch_tokens // lengths[order[start]])
        yield order[start : start + rows]
        start += rows


def of_like_length(lengths: Sequence[int]) -> list[list[int]]:
    """Split the indices of `lengths` into groups that need little padding. Each group starts with its longest."""
    groups: list[list[int]] = []
    real_tokens = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        real_tokens += lengths[index]
        padded_tokens = (len(groups[-1]) + 1) * lengths[groups[-1][0]] if groups else 0
        if groups and padded_tokens - real_tokens <= _PADDING_SHARE * real_tokens + _PADDING_TOKENS:
            groups[-1].append(index)
        else:
            groups.append([index])
            real_tokens = lengths[index]
    return groups
