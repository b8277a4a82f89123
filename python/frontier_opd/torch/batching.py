"""From the training pool to a causal model's batches."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .. import read_rollouts

MAX_PADDING_SHARE = 0.1
"""A micro-batch takes no further row once that would make more than this share of its positions padding."""


@dataclass(frozen=True)
class _Turn:
    """One row of the pool."""

    pool_row: int
    prompt: Sequence[int]
    response: NDArray[np.int64]
    positions: NDArray[np.int64]
    """The positions whose logits predict the active tokens. The prompt's last one predicts the response's first."""
    old_logp: NDArray[np.float64]
    teacher_logp: NDArray[np.float64]

    def token_bytes(self) -> bytes:
        """Return the ids of the prompt and then the response, as bytes, which Python sorts and compares quickly."""
        return np.asarray(self.prompt, np.int64).tobytes() + self.response.tobytes()


class _Line:
    """One row of a batch: the tokens of its longest turn, and all the turns that are trained on parts of them."""

    def __init__(self, token_bytes: bytes, longest: _Turn) -> None:
        self.token_bytes = token_bytes
        self.token_ids = np.frombuffer(token_bytes, np.int64)
        self.turns = [longest]
        # A position holds the log-probs of one turn only, so a repeated turn needs another line.
        self._taken = set(longest.positions.tolist())

    def take(self, turn: _Turn) -> bool:
        """Add a turn that this line starts with, if its positions are free, and return whether they were."""
        positions = turn.positions.tolist()
        if not self._taken.isdisjoint(positions):
            return False
        self._taken.update(positions)
        self.turns.append(turn)
        return True


def batches(
    pool: Iterable[Mapping[str, Any]],
    *,
    max_tokens: int = 8192,
    pad_token_id: int = 0,
    fields: Mapping[str, str] | None = None,
) -> Iterator[dict[str, torch.Tensor]]:
    """Yield micro-batches that together train each active token of the pool exactly once.

    A turn whose prompt and response are the start of a later turn's prompt shares that turn's row, so the model reads
    an episode once and not once a turn. Rows of like length go together, the longest first. Turns with no active token
    are left out, and a pool without any yields nothing.

    Each micro-batch has the keys of `collate`, and two more:

    - `total_tokens` counts the active tokens of the whole pool. Pass it to the loss, and the gradients of the
      micro-batches add up to the gradient of one whole batch.
    - `pool_row` is, for each position, the index in `pool` of the turn that is trained there, and -1 where `mask` is
      false. So `turn_weights[batch["pool_row"]]` gives each token the weight of its turn.

    Args:
        pool: The rows of the pool, as the loop or `frontier-opd pool` gives them.
        max_tokens: The most positions in a micro-batch, padding included. A row that is longer goes alone.
        pad_token_id: The token that fills the padding. It has no effect on the loss.
        fields: As for `read_rollouts`, for a pool that was made with your own field names.

    Raises:
        ValueError: A row lacks its tokens, its log-probs or the student's prompt, or their lengths differ.
    """
    if not isinstance(max_tokens, int) or max_tokens < 1:
        raise ValueError(f"max_tokens must be an integer of 1 or more, not {max_tokens!r}")
    turns = [turn for turn in _read_turns(list(pool), fields) if len(turn.positions)]
    total_tokens = sum(len(turn.positions) for turn in turns)
    return (
        _tensors(lines, pad_token_id) | {"total_tokens": torch.tensor(total_tokens)}
        for lines in _group_by_length(_share_lines(turns), max_tokens)
    )


def collate(
    rows: Iterable[Mapping[str, Any]], pad_token_id: int = 0, *, fields: Mapping[str, str] | None = None
) -> dict[str, torch.Tensor]:
    """Return rows of the pool as a causal model's batch: the student's prompt, then the response, padded on the right.

    Each row of the pool gets a row of the batch, as a DataLoader expects. For long episodes, `batches` is much cheaper.

    Every tensor is `[rows, positions]`. `input_ids` and `attention_mask` go to the model. The others line up with the
    logits that it returns, so nothing is left to shift: `target_ids` is the token that each position predicts, `mask`
    is true where that is an active token of a response, and `old_logp` and `teacher_logp` are the saved log-probs
    there, and 0 elsewhere. A row with invalid log-probs, which the pool holds only if it was skipped, is all masked.
    `fields` is as for `read_rollouts`, for a pool that was made with your own names.

    Raises:
        ValueError: A row lacks its tokens, its log-probs or the student's prompt, or their lengths differ.
    """
    turns = _read_turns(list(rows), fields)
    if not turns:
        raise ValueError("there are no rows to collate")
    batch = _tensors([_Line(turn.token_bytes(), turn) for turn in turns], pad_token_id)
    del batch["pool_row"]
    return batch


def _share_lines(turns: Sequence[_Turn]) -> list[_Line]:
    """Put each turn on a line that starts with its tokens and has room for it, or else on a new line."""
    by_length: dict[int, list[_Turn]] = defaultdict(list)
    for turn in turns:
        by_length[len(turn.prompt) + len(turn.response)].append(turn)

    # The lines stay sorted by their tokens, so all those with the same start lie side by side.
    lines: list[_Line] = []
    # A turn can only be the start of a longer one, so the longest are placed first.
    for length in sorted(by_length, reverse=True):
        repeats: dict[bytes, list[_Turn]] = defaultdict(list)
        for turn in by_length[length]:
            repeats[turn.token_bytes()].append(turn)
        for token_bytes, same_turns in repeats.items():
            first = bisect.bisect_left(lines, token_bytes, key=lambda line: line.token_bytes)
            # The repeats of a turn share this iterator, so none looks again at a line that another has filled.
            extensions = _starting_with(token_bytes, lines, first)
            unplaced = [turn for turn in same_turns if not any(line.take(turn) for line in extensions)]
            lines[first:first] = [_Line(token_bytes, turn) for turn in unplaced]
    return lines


def _starting_with(token_bytes: bytes, lines: Sequence[_Line], first: int) -> Iterator[_Line]:
    """Yield the lines from `first` on, for as long as they start with the given tokens."""
    for index in range(first, len(lines)):
        if not lines[index].token_bytes.startswith(token_bytes):
            return
        yield lines[index]


def _group_by_length(lines: Sequence[_Line], max_tokens: int) -> Iterator[list[_Line]]:
    """Cut the lines, from the longest down, into groups that fit `max_tokens` and need little padding."""
    group: list[_Line] = []
    filled_positions = 0
    for line in sorted(lines, key=lambda line: len(line.token_ids), reverse=True):
        if group:
            positions = (len(group) + 1) * len(group[0].token_ids)
            padding = positions - filled_positions - len(line.token_ids)
            if positions > max_tokens or padding > MAX_PADDING_SHARE * positions:
                yield group
                group, filled_positions = [], 0
        group.append(line)
        filled_positions += len(line.token_ids)
    if group:
        yield group


def _tensors(lines: Sequence[_Line], pad_token_id: int) -> dict[str, torch.Tensor]:
    shape = len(lines), max(len(line.token_ids) for line in lines)
    batch = {
        "input_ids": np.full(shape, pad_token_id, np.int64),
        "attention_mask": np.zeros(shape, np.int64),
        "target_ids": np.full(shape, pad_token_id, np.int64),
        "mask": np.zeros(shape, np.bool_),
        "old_logp": np.zeros(shape, np.float32),
        "teacher_logp": np.zeros(shape, np.float32),
        "pool_row": np.full(shape, -1, np.int64),
    }
    for row, line in enumerate(lines):
        end = len(line.token_ids)
        batch["input_ids"][row, :end] = line.token_ids
        batch["attention_mask"][row, :end] = 1
        batch["target_ids"][row, : end - 1] = line.token_ids[1:]
        for turn in line.turns:
            batch["mask"][row, turn.positions] = True
            batch["old_logp"][row, turn.positions] = turn.old_logp
            batch["teacher_logp"][row, turn.positions] = turn.teacher_logp
            batch["pool_row"][row, turn.positions] = turn.pool_row
    return {name: torch.from_numpy(values) for name, values in batch.items()}


def _read_turns(rows: Sequence[Mapping[str, Any]], fields: Mapping[str, str] | None) -> list[_Turn]:
    if not rows:
        return []
    prompts = [_student_prompt(row, number) for number, row in enumerate(rows)]
    # The readers know what a valid row is and which of its tokens are active.
    tokens = read_rollouts(rows, needs="scores", fields=fields, on_invalid="skip", keep_tokens=True).tokens
    assert tokens is not None
    turns = []
    for number, prompt in enumerate(prompts):
        response = tokens.response_ids[tokens.response_offsets[number] : tokens.response_offsets[number + 1]]
        active = slice(tokens.offsets[number], tokens.offsets[number + 1])
        positions = len(prompt) - 1 + tokens.positions[active]
        turns.append(
            _Turn(number, prompt, response, positions, tokens.student_logp[active], tokens.teacher_logp[active])
        )
    return turns


def _student_prompt(row: Mapping[str, Any], number: int) -> Any:
    prompt = row.get("student_prompt_ids")
    # A response's own prompt is that of the model that wrote it.
    if prompt is None and (prompt := row.get("prompt_ids")) is not None and row.get("source") != "student":
        raise ValueError(
            f"row {number} is not a student's response, so its prompt_ids may be the teacher's prompt: "
            "save the student's prompt for that turn as student_prompt_ids"
        )
    if prompt is None:
        raise ValueError(f"row {number} has no student_prompt_ids: the loop saves them if the student has prompt_ids()")
    if len(prompt) == 0:
        raise ValueError(f"row {number} has an empty prompt, so nothing predicts its first token")
    return prompt
