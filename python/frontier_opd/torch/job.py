"""One call's work, as the registered ops run it: which pass it needs, and whether in one piece or in chunks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._divergences import KL, LOG_SUM, LOGPROB, TEACHER
from .._errors import InvalidResponseError
from . import chunks
from .hidden import Hidden
from .masks import place_of_first, to_bool
from .passes import ABSENT, Chosen, Mixture, Native, Pass, Rows, Sliced, allocate, is_active, plane_counts
from .vocabulary import Vocabulary


@dataclass
class Job:
    """A call's arguments, whose shapes have been checked."""

    student: Tensor | Hidden
    teacher: Tensor | Hidden | None
    ids: Tensor | None
    temperatures: tuple[float, float]
    beta: float | None
    """Given just when the Jensen-Shannon divergence is wanted."""
    set_apart: bool
    """Whether the log-prob of all ids but the chosen ones is wanted too. `passes.Chosen` explains it."""
    group_name: str | None
    chunk_bytes: int | None
    skip_invalid: bool

    def __post_init__(self) -> None:
        self.shape = tuple(self.student.shape[:-1])
        has_several_ids = self.ids is not None and self.ids.dim() > len(self.shape)
        self.ids_per_token = self.ids.shape[-1] if self.ids is not None and has_several_ids else None
        is_sliced, is_mixture = self.group_name is not None, self.beta is not None
        self.plane_counts = plane_counts(self.teacher is not None, self.ids_per_token, is_sliced, is_mixture)
        has_hidden = isinstance(self.student, Hidden) or isinstance(self.teacher, Hidden)
        self.is_chunked = has_hidden or is_mixture or self.set_apart
        self.is_native = not (self.is_chunked or is_sliced or has_several_ids)

    def forward(self, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the results and the notes of the job's pass."""
        if self.is_native:
            return Native("skip" if self.skip_invalid else "raise").forward(self._whole_rows(mask))
        active = self._active(mask)
        vocabulary, row_pass = self._prepare(active)
        if self.is_chunked:
            results, notes = (self._masked_planes(count) for count in self.plane_counts)
            if self.ids_per_token is not None:
                results.zero_()
            for tokens, rows in self._chunks(active, vocabulary, chunks.source_of(self.student)):
                in_planes = _in_planes(tokens)
                results[in_planes], notes[in_planes] = row_pass.forward(rows)
        else:
            results, notes = row_pass.forward(self._whole_rows(active))
        self._raise_fault(results, vocabulary)
        return results, notes

    def backward(self, notes: Tensor, weights: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        """Return the `wanted` gradients of the student's logits or states, its weight and its bias."""
        if not self.is_chunked:
            rows = self._whole_rows(None)
            gradient = allocate(rows.student.shape, rows.student.dtype, rows.student.device)
            row_pass = Native() if self.is_native else self._prepare(is_active(notes))[1]
            row_pass.backward(rows, notes, weights, gradient)
            return [gradient, None, None]
        vocabulary, row_pass = self._prepare(is_active(notes))
        student, room = chunks.source_of(self.student, wanted), chunks.Room(self.student)
        is_used = is_active(notes) & (weights != 0).any(0)
        for tokens, rows in self._chunks(is_used, vocabulary, student):
            in_planes = _in_planes(tokens)
            row_pass.backward(rows, notes[in_planes], weights[in_planes], room.take(tokens))
            student.take_back(tokens, room.take(tokens))
        return self._completed(student.gradients, vocabulary)

    def loss(self, mask: Tensor, token_weights: Tensor, plane: int, wanted: Sequence[bool]) -> list[Tensor | None]:
        """Return the weighted sum of one plane, then its gradients. Both come from one set of logits."""
        vocabulary, row_pass = self._prepare(mask)
        student, room = chunks.source_of(self.student, wanted), chunks.Room(self.student)
        total = torch.zeros((), dtype=torch.float64, device=mask.device)
        for tokens, rows in self._chunks(mask, vocabulary, student):
            results, notes = row_pass.forward(rows)
            self._raise_fault(results, vocabulary, tokens)
            weights = torch.zeros_like(results)
            weights[plane] = token_weights[tokens]
            total += (weights[plane].double() * results[plane]).sum()
            if any(wanted):
                row_pass.backward(rows, notes, weights, room.take(tokens))
                student.take_back(tokens, room.take(tokens))
        return [total.float(), *self._completed(student.gradients, vocabulary)]

    def _active(self, mask: Tensor | None) -> Tensor:
        return torch.ones(self.shape, dtype=torch.bool, device=self.student.device) if mask is None else to_bool(mask)

    def _prepare(self, active: Tensor) -> tuple[Vocabulary, Pass]:
        """Chooses the pass. In a group, the ranks first tell each other the sizes of their slices."""
        if self.ids is not None:
            self.ids = self.ids.long()
        widths = self.student.shape[-1], (self.student if self.teacher is None else self.teacher).shape[-1]
        vocabulary = Vocabulary(self.group_name, widths, int(active.sum()), active.device)
        if self.ids_per_token is not None:
            return vocabulary, Chosen(vocabulary, self.set_apart)
        pair = Native() if self.group_name is None else Sliced(vocabulary)
        return vocabulary, pair if self.beta is None else Mixture(pair, self.beta)

    def _whole_rows(self, mask: Tensor | None) -> Rows:
        assert not isinstance(self.student, Hidden) and not isinstance(self.teacher, Hidden)
        return Rows(self.student, self.teacher, self.ids, mask, *self.temperatures)

    def _chunks(
        self, selected: Tensor, vocabulary: Vocabulary, student: chunks.CopiedLogits | chunks.ProjectedLogits
    ) -> Iterator[tuple[chunks.Tokens, Rows]]:
        teacher = None if self.teacher is None else chunks.source_of(self.teacher)
        # A token takes a float32 row for each side and for the gradient, and two more for a mixture.
        rows_per_token = 2 + (teacher is not None) + 2 * (self.beta is not None)
        # All ranks must cut their chunks alike, so they go by the widest slice.
        for tokens in chunks.split(selected, rows_per_token * 4 * vocabulary.widest, self.chunk_bytes):
            teacher_logits = None if teacher is None else teacher.logits(tokens)
            ids = None if self.ids is None else self.ids[tokens]
            yield tokens, Rows(student.logits(tokens), teacher_logits, ids, None, *self.temperatures)

    def _masked_planes(self, count: int) -> Tensor:
        """Planes as the kernels leave them for masked tokens."""
        planes = torch.zeros((count, *self.shape), dtype=torch.float32, device=self.student.device)
        planes[LOG_SUM : LOG_SUM + 1] = -math.inf
        return planes

    def _completed(self, gradients: list[Tensor | None], vocabulary: Vocabulary) -> list[Tensor | None]:
        """The states feed every rank's slice of the head, so their gradient is a sum over the ranks."""
        if isinstance(self.student, Hidden) and gradients[0] is not None:
            vocabulary.add_up(gradients[0])
        return gradients

    def _raise_fault(self, results: Tensor, vocabulary: Vocabulary, tokens: chunks.Tokens | None = None) -> None:
        """Raises for the first token with a NaN result, on every rank. `tokens` is given for a chunk's results."""
        if self.skip_invalid or not (failed := results.isnan().any(0)).any():
            return
        side = None
        if self.teacher is not None:
            of_first = results[:, failed][:, 0]
            side = "student" if of_first[[LOGPROB, LOG_SUM]].isnan().any() else "teacher"
        if tokens is not None:
            failed = torch.zeros(self.shape, dtype=torch.bool, device=failed.device).index_put(tokens, failed)
        cause = "logits hold NaN or +inf, or are all -inf"
        if self.ids is not None:
            ids = self.ids[failed][0]
            if len(outside := ids[vocabulary.lacks(ids) & (ids != ABSENT)]):
                cause = (
                    f"token id {int(outside[0])} is outside the vocabulary of {vocabulary.size}; "
                    "mask the position if it is padding"
                )
        response, token = place_of_first(failed)
        whose = "" if side is None else f"{side} "
        raise InvalidResponseError(f"response {response}, token {token}: {whose}{cause}", response, token, side)


def _in_planes(tokens: chunks.Tokens) -> tuple[slice | Tensor, ...]:
    """The index of the tokens' entries in every plane."""
    return slice(None), *tokens


def loss_plane(beta: float) -> int:
    """The plane of the results that holds the divergence for this beta."""
    return TEACHER + KL if beta == 0 else KL
