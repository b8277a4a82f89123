"""Forward and backward passes over rows of logits that are in memory, all built on the native row kernels.

A pass works in **planes**: tensors whose first axis picks a quantity, and whose other axes are the tokens'. The
forward pass returns its **results**, and the **notes** that the backward pass needs. The backward pass takes
**weights**, the derivative of the loss by each result. Notes always start with the student's planes from the native
kernel, so `notes[LOG_SUM]` is -inf just where a token is masked.

A fault gives NaN in the results. Nothing here uses autograd.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from .. import _native
from .._arrays import Call, OnInvalid
from .._divergences import ALONE_PLANES, ENTROPY, KL, LOG_SUM, LOGPROB, PAIR_PLANES, REFERENCE, TEACHER, lend
from .vocabulary import Vocabulary

ABSENT = torch.iinfo(torch.int64).min
"""Among a token's several ids, marks a place that holds none. Its log-prob is -inf."""


class Rows(NamedTuple):
    """The arguments of a pass. A backward pass is given no mask."""

    student: Tensor
    teacher: Tensor | None
    ids: Tensor | None
    mask: Tensor | None
    student_temperature: float
    teacher_temperature: float


class Pass(Protocol):
    """A forward pass and its backward pass."""

    def forward(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """Return the results and the notes, in float32."""

    def backward(self, rows: Rows, notes: Tensor, weights: Tensor, gradient: Tensor) -> None:
        """Fill `gradient`, which is contiguous and has the shape and type of the student's logits."""


class Native:
    """The native kernels' planes, for a whole vocabulary. The notes are the results. It alone never waits for a GPU."""

    def __init__(self, on_invalid: OnInvalid = "skip") -> None:
        self.on_invalid = on_invalid

    def forward(self, rows: Rows) -> tuple[Tensor, Tensor]:
        call = Call(rows.student)
        planes = call.adopt(_native.forward(lend(call, *rows), call.route(self.on_invalid, "auto")))
        return planes, planes.clone()

    def backward(self, rows: Rows, notes: Tensor, weights: Tensor, gradient: Tensor) -> None:
        call = Call(rows.student)
        _native.backward(
            lend(call, *rows),
            call.lend("results", notes.contiguous()),
            call.lend("weights", weights.float().contiguous()),
            call.lend("gradient", gradient),
            call.route("skip", "auto"),
        )


class Sliced:
    """The same planes, from each rank's slice of the vocabulary.

    The kernels treat a slice as a distribution of its own. Call the log of its part of the whole probability its
    **share**. The chain rule then gives, with sums over the slices:

        entropy = sum(exp(share) * (the slice's entropy - share))
        KL      = sum(exp(share) * (the slice's KL + share - the other side's share))
    """

    EXTRA_NOTES = 4
    """After the slice's own planes: both sides' shares, and the slopes of the entropy and the reverse KL by a share."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    def forward(self, rows: Rows) -> tuple[Tensor, Tensor]:
        vocabulary, rank = self.vocabulary, self.vocabulary.rank
        sides = [(0, rows.student, rows.student_temperature)]
        if rows.teacher is not None:
            sides.append((TEACHER, rows.teacher, rows.teacher_temperature))
        planes, own_planes = Native().forward(self._with_local_ids(rows))
        for side, logits, _ in sides:
            _allow_empty_rows(logits, planes[side : side + TEACHER])
            if rows.ids is not None:
                planes[side + LOGPROB].masked_fill_(~vocabulary.owns(rows.ids), -math.inf)
        slices = vocabulary.gather(planes).double().transpose(0, 1)  # [planes, ranks, ...]

        results, extra = torch.zeros_like(planes), planes.new_zeros((self.EXTRA_NOTES, *planes.shape[1:]))
        shares = {}
        for side, _, temperature in sides:
            references, log_sums = slices[side + REFERENCE], slices[side + LOG_SUM]
            reference, log_sum = _normaliser(references, log_sums, temperature)
            shares[side] = (references - reference) / temperature + log_sums - log_sum
            results[side + REFERENCE], results[side + LOG_SUM] = reference, log_sum
            extra[side // TEACHER] = shares[side][rank]
            if rows.ids is not None:
                logprob = (slices[side + LOGPROB] + shares[side]).amax(0).clamp(max=0)
                results[side + LOGPROB] = logprob.masked_fill(vocabulary.lacks(rows.ids), math.nan)
        for own, other in [] if rows.teacher is None else [(0, TEACHER), (TEACHER, 0)]:
            masses = shares[own].exp()
            entropies = slices[own + ENTROPY] - shares[own]
            kls = (slices[own + KL] + shares[own] - shares[other]).masked_fill(shares[other] == -math.inf, math.inf)
            entropy, kl = times(masses, entropies).sum(0), times(masses, kls).sum(0)
            results[own + ENTROPY], results[own + KL] = entropy.clamp(min=0), kl.clamp(min=0)
            if own == 0:
                extra[2] = times(masses[rank], entropies[rank] - entropy)
                extra[3] = times(masses[rank], kls[rank] - kl)
        return results.where(is_active(own_planes), own_planes), torch.cat([own_planes, extra])

    def backward(self, rows: Rows, notes: Tensor, weights: Tensor, gradient: Tensor) -> None:
        student_share, teacher_share, entropy_slope, kl_slope = notes[-self.EXTRA_NOTES :].double()
        student_mass, teacher_mass = student_share.exp(), teacher_share.exp()
        # A slice's log-sum moves its share, and so everything that the chain rule adds to the slice's own results.
        own_weights = torch.zeros_like(weights)
        if rows.ids is not None:
            owned = self.vocabulary.owns(rows.ids).double()
            own_weights[LOGPROB] = weights[LOGPROB] * owned
            own_weights[LOG_SUM] += times(weights[LOGPROB], owned - student_mass)
        if rows.teacher is not None:
            own_weights[ENTROPY] = times(weights[ENTROPY], student_mass)
            own_weights[KL] = times(weights[KL], student_mass)
            own_weights[TEACHER + KL] = times(weights[TEACHER + KL], teacher_mass)
            own_weights[LOG_SUM] += times(weights[ENTROPY], entropy_slope) + times(weights[KL], kl_slope)
            own_weights[LOG_SUM] += times(weights[TEACHER + KL], student_mass - teacher_mass)
        Native().backward(self._with_local_ids(rows), notes[: -self.EXTRA_NOTES], own_weights, gradient)

    def _with_local_ids(self, rows: Rows) -> Rows:
        """Another rank's id becomes any valid one, whose log-prob is not used."""
        if rows.ids is None:
            return rows
        return rows._replace(ids=(rows.ids - self.vocabulary.start).clamp(0, self.vocabulary.width - 1))


class Chosen:
    """The student's log-probs of k ids a token, as k planes, and then that of all that the kernel read.

    The kernel reads the whole row, unless the chosen ids are **set apart**. Then they must be distinct, and the last
    plane is the log-prob of all other ids. For a confident model, `1 - sum(p)` would give only rounding error there.
    Setting ids apart writes to the logits for a while, so they must be a copy.
    """

    EXTRA_NOTES = ALONE_PLANES + 1
    """Before the results: the native planes, and the log-prob of all that this rank's kernel read."""

    def __init__(self, vocabulary: Vocabulary, set_apart: bool) -> None:
        self.vocabulary, self.set_apart = vocabulary, set_apart

    def forward(self, rows: Rows) -> tuple[Tensor, Tensor]:
        vocabulary, ids, temperature = self.vocabulary, rows.ids, rows.student_temperature
        assert ids is not None
        owned, places = self._places(ids, rows.mask)
        chosen = torch.zeros(ids.shape, dtype=torch.float32, device=ids.device)
        chosen[owned] = rows.student[places].float()
        vocabulary.add_up(chosen)
        chosen = chosen.masked_fill(vocabulary.lacks(ids), math.nan).masked_fill(ids == ABSENT, -math.inf)
        chosen = chosen.double().movedim(-1, 0)

        with self._kernel_rows(rows, places) as kernel_rows:
            planes, own_planes = Native().forward(kernel_rows)
            _allow_empty_rows(rows.student, planes)
        references, log_sums = vocabulary.gather(planes[REFERENCE : LOG_SUM + 1]).double().unbind(1)
        if self.set_apart:
            # Each chosen logit is one more slice, of a single entry.
            parts = torch.cat([references, chosen]), torch.cat([log_sums, torch.zeros_like(chosen)])
            reference, log_sum = _normaliser(*parts, temperature)
        else:
            reference, log_sum = _normaliser(references, log_sums, temperature)
        logprobs = (chosen - reference) / temperature - log_sum
        shares = (references - reference) / temperature + log_sums - log_sum
        results = torch.cat([logprobs, shares.logsumexp(0, keepdim=True)]).clamp(max=0)
        results = results.where(is_active(own_planes), 0).float().contiguous()
        return results, torch.cat([own_planes, shares[vocabulary.rank, None].float(), results])

    def backward(self, rows: Rows, notes: Tensor, weights: Tensor, gradient: Tensor) -> None:
        assert rows.ids is not None
        planes, share = notes[:ALONE_PLANES], notes[ALONE_PLANES].double()
        results, weights = notes[self.EXTRA_NOTES :].double(), weights.double()
        total = weights.sum(0)
        own_weights = torch.zeros_like(planes)
        own_weights[LOG_SUM] = times(weights[-1], (share - results[-1]).exp()) - times(total, share.exp())
        owned, places = self._places(rows.ids, is_active(planes))
        with self._kernel_rows(rows, places) as kernel_rows:
            Native().backward(kernel_rows, planes, own_weights, gradient)
        # The chosen entries are written anew: adding to a 16-bit gradient would round them twice.
        by_id = _sum_over_repeats(rows.ids, weights[:-1].movedim(0, -1))
        derivatives = (by_id - times(total, results[:-1].exp()).movedim(0, -1)) / rows.student_temperature
        gradient[places] = derivatives[owned].to(gradient.dtype)

    def _places(self, ids: Tensor, mask: Tensor | None) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Which of the ids are active and on this rank, and the index of their logits."""
        owned = self.vocabulary.owns(ids) if mask is None else self.vocabulary.owns(ids) & mask[..., None]
        *tokens, _ = owned.nonzero(as_tuple=True)
        return owned, (*tokens, ids[owned] - self.vocabulary.start)

    @contextmanager
    def _kernel_rows(self, rows: Rows, places: tuple[Tensor, ...]) -> Iterator[Rows]:
        """The rows as the kernel is to see them. It needs one id a token, whose log-prob is not used."""
        logits = rows.student
        kept = logits[places]
        if self.set_apart:
            logits[places] = -math.inf
        yield rows._replace(ids=logits.new_zeros(logits.shape[:-1], dtype=torch.int32))
        if self.set_apart:
            logits[places] = kept


class Mixture:
    """A pair's planes, with the generalised Jensen-Shannon divergence in place of the reverse KL.

    With `m = beta * teacher + (1 - beta) * student`, that is `beta * KL(teacher || m) + (1 - beta) * KL(student || m)`.
    Its derivative by m is 0, so its gradient is that of the second term with m as a fixed teacher. No other plane has
    a gradient. The rows are float32, and `[tokens, vocab]`.
    """

    NORMALISERS = (REFERENCE, LOG_SUM, TEACHER + REFERENCE, TEACHER + LOG_SUM)
    """The notes end with these planes of the results, from which m can be made again."""

    def __init__(self, pair: Pass, beta: float) -> None:
        self.pair, self.beta = pair, beta
        self.room: Tensor | None = None
        self.mixed_rows: Rows | None = None

    def forward(self, rows: Rows) -> tuple[Tensor, Tensor]:
        assert rows.teacher is not None
        results, _ = self.pair.forward(rows)
        normalisers = results[list(self.NORMALISERS)]
        against_mixture = self._against_mixture(rows, normalisers)
        of_student, notes = self.pair.forward(against_mixture)
        of_teacher, _ = self.pair.forward(
            against_mixture._replace(student=rows.teacher, student_temperature=rows.teacher_temperature)
        )
        results[KL] = self.beta * of_teacher[KL] + (1 - self.beta) * of_student[KL]
        return results, torch.cat([notes, normalisers])

    def backward(self, rows: Rows, notes: Tensor, weights: Tensor, gradient: Tensor) -> None:
        notes, normalisers = notes[: -len(self.NORMALISERS)], notes[-len(self.NORMALISERS) :]
        own_weights = torch.zeros_like(weights)
        own_weights[KL] = (1 - self.beta) * weights[KL]
        self.pair.backward(self._against_mixture(rows, normalisers), notes, own_weights, gradient)

    def _against_mixture(self, rows: Rows, normalisers: Tensor) -> Rows:
        """The rows with the log-probs of m as the teacher's logits."""
        assert rows.teacher is not None
        if self.room is None:  # The first chunk is the largest.
            self.room = allocate((2, *rows.student.shape), torch.float32, rows.student.device)
        parts = self.room[:, : len(rows.student)]
        if rows is not self.mixed_rows:
            sides = [
                (rows.student, rows.student_temperature, 1 - self.beta),
                (rows.teacher, rows.teacher_temperature, self.beta),
            ]
            for side, (logits, temperature, proportion) in enumerate(sides):
                part, (reference, log_sum) = parts[side], normalisers[2 * side : 2 * side + 2, :, None]
                torch.sub(logits, reference, out=part)
                torch.add(math.log(proportion) - log_sum, part, alpha=1 / temperature, out=part)
            torch.logaddexp(parts[0], parts[1], out=parts[0])
            self.mixed_rows = rows
        return rows._replace(teacher=parts[0], teacher_temperature=1.0)


def plane_counts(has_teacher: bool, ids_per_token: int | None, is_sliced: bool, is_mixture: bool) -> tuple[int, int]:
    """How many planes the results and the notes have. `ids_per_token` is k for `Chosen`, and otherwise None."""
    if ids_per_token is not None:
        return ids_per_token + 1, Chosen.EXTRA_NOTES + ids_per_token + 1
    results = PAIR_PLANES if has_teacher else ALONE_PLANES
    return results, results + is_sliced * Sliced.EXTRA_NOTES + is_mixture * len(Mixture.NORMALISERS)


def is_active(notes: Tensor) -> Tensor:
    """Which tokens the forward pass found active."""
    return notes[LOG_SUM] != -math.inf


def times(weight: Tensor, value: Tensor) -> Tensor:
    """The product, but 0 wherever the weight is 0, even if the value is infinite or NaN."""
    return torch.where(weight == 0, 0, weight * value)


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Memory for logits or their gradient, not initialised."""
    if device.type != "cpu" or 0 in shape:
        return torch.empty(shape, dtype=dtype, device=device)
    # numpy asks for huge pages. With torch's small ones, the page faults take longer than both passes.
    return torch.from_numpy(np.empty(shape, f"i{dtype.itemsize}")).view(dtype)


def _normaliser(references: Tensor, log_sums: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """The reference and the log-sum of a row, from those of its slices, which lie along the first axis."""
    reference = references.amax(0)
    return reference, ((references - reference) / temperature + log_sums).logsumexp(0)


def _allow_empty_rows(logits: Tensor, planes: Tensor) -> None:
    """Mends one side's planes where its row is all -inf: a fault in a whole row, but in a part it is just no mass."""
    failed = planes[LOG_SUM].isnan()
    if failed.any():
        is_empty = failed & (logits.amax(-1) == -math.inf)
        planes.masked_fill_(is_empty, 0)
        planes[REFERENCE].masked_fill_(is_empty, -math.inf)


def _sum_over_repeats(ids: Tensor, values: Tensor) -> Tensor:
    """For each id, the sum of the values at all places of its last axis that hold the same id."""
    ids = ids.contiguous()
    slots = torch.searchsorted(ids.sort().values, ids)
    return torch.zeros_like(values).scatter_add_(-1, slots, values).gather(-1, slots)
