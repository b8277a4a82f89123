"""A teacher that gives only its likeliest tokens.

Both models become distributions over a few **outcomes**: the k tokens, and perhaps one for all others. One pass over
the student's row gives its log-probs of those. The rest is arithmetic on `[tokens, k]`, in float64, under autograd.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._divergences import Divergences
from .._errors import InvalidResponseError
from . import ops
from .hidden import Hidden
from .masks import place_of_first
from .passes import ABSENT
from .registry import define

Tail: TypeAlias = Literal["bucket", "renormalise", "drop"]

LEAST_BUCKET = 1e-7
"""A confident teacher's k probabilities add up to 1 in float32. An empty bucket would make the reverse KL infinite."""
_ROUNDING = 0.02
"""By this much, rounding may move the sum of the k probabilities. Log-probs computed in bfloat16 come close."""
_STAND_IN = -8192.0
"""Servers write -9999 for minus infinity."""


@dataclass(eq=False)
class TopK:
    """Stands for a teacher's logits, given its log-probs of k distinct ids a token.

    A token may have fewer: fill its row with negative ids, or with log-probs of -inf. A server's -9999 counts as -inf.
    Index it as you would the tokens of logits, as in `teacher[:, :-1]`.
    """

    ids: Tensor
    """`[tokens, k]` or `[responses, tokens, k]`, in any order."""
    logp: Tensor
    """In the same shape: log-probs under the teacher's whole distribution, not logits."""
    tail: Tail = "bucket"
    """What becomes of all other tokens. `"bucket"` makes them one more outcome, of which the teacher's probability is
    at least 1e-7. `"renormalise"` scales both models' probabilities of the k to a sum of 1. `"drop"` stops each sum at
    the k, and raises a negative KL to 0."""

    def __post_init__(self) -> None:
        if self.tail not in ("bucket", "renormalise", "drop"):
            raise ValueError(f"tail is 'bucket', 'renormalise' or 'drop', not {self.tail!r}")
        if self.ids.is_floating_point() or self.ids.dtype == torch.bool or not self.logp.is_floating_point():
            raise TypeError(f"a TopK has integer ids and float log-probs, not {self.ids.dtype} and {self.logp.dtype}")
        if self.ids.shape != self.logp.shape or self.ids.dim() == 0 or self.ids.shape[-1] == 0:
            shapes = f"{list(self.ids.shape)} and {list(self.logp.shape)}"
            raise ValueError(f"a TopK's ids and log-probs must both be [..., k], but are {shapes}")

    @property
    def shape(self) -> tuple[int, ...]:
        """The tokens' shape, and then k."""
        return tuple(self.ids.shape)

    @property
    def device(self) -> torch.device:
        """The device of the log-probs."""
        return self.logp.device

    def to(self, device: torch.device | str) -> TopK:
        """The same on another device."""
        return TopK(self.ids.to(device), self.logp.to(device), self.tail)

    def __getitem__(self, index: Any) -> TopK:
        return TopK(self.ids[index], self.logp[index], self.tail)


class _Outcomes(NamedTuple):
    """Both models' log-probs of the outcomes, along the last axis."""

    student: Tensor
    teacher: Tensor
    is_sound: Tensor
    """False for a token that is masked or has a skipped fault. Its log-probs here are harmless, and mean nothing."""
    fill: Tensor
    """The result of such a token: 0 or NaN."""
    student_logp: Tensor | None
    teacher_logp: Tensor | None

    def finish(self, values: Tensor) -> Tensor:
        return torch.where(self.is_sound, values, self.fill).float()


def divergences(
    student: Tensor | Hidden, teacher: TopK, ids: Tensor | None, active: Tensor, options: ops.Options
) -> Divergences:
    """`token_divergences` for a top-k teacher."""
    found = _outcomes(student, teacher, ids, active, options)
    return Divergences(
        reverse_kl=found.finish(_kl(found.student, found.teacher)),
        forward_kl=found.finish(_kl(found.teacher, found.student)),
        student_entropy=found.finish(_entropy(found.student)),
        teacher_entropy=found.finish(_entropy(found.teacher)),
        student_logp=None if found.student_logp is None else found.finish(found.student_logp),
        teacher_logp=None if found.teacher_logp is None else found.finish(found.teacher_logp),
        _log_sums=torch.where(active, 0.0, -math.inf),
    )


def divergence(student: Tensor | Hidden, teacher: TopK, active: Tensor, beta: float, options: ops.Options) -> Tensor:
    """Each token's part of `distillation_loss` for a top-k teacher."""
    if teacher.tail == "drop" and beta != 0:
        raise ValueError(
            "tail='drop' is for the forward KL, beta=0: with another beta, the student could bring the loss to 0 by "
            "moving its probability off the teacher's k tokens. Use tail='bucket'"
        )
    found = _outcomes(student, teacher, None, active, options)
    if beta == 0:
        return found.finish(_kl(found.teacher, found.student))
    if beta == 1:
        return found.finish(_kl(found.student, found.teacher))
    # The loss has no derivative by the mixture, so that is held fixed.
    proportion = found.teacher.new_ones(()) * beta
    mixture = torch.logaddexp(found.teacher + proportion.log(), found.student.detach() + (-proportion).log1p())
    return found.finish(proportion * _kl(found.teacher, mixture) + (1 - proportion) * _kl(found.student, mixture))


def _outcomes(
    student: Tensor | Hidden, teacher: TopK, ids: Tensor | None, active: Tensor, options: ops.Options
) -> _Outcomes:
    """Reduces both models to the outcomes of the teacher's tail. `own` is the student's, and `theirs` the teacher's."""
    if teacher.tail != "renormalise" and options.teacher_temperature != 1:
        raise ValueError(
            f"a TopK with tail={teacher.tail!r} cannot take a teacher_temperature, which would need the teacher's "
            "whole distribution: have the server apply it, or use tail='renormalise'"
        )
    if not 1e-6 <= options.teacher_temperature <= 1e6:
        raise ValueError(f"temperature must be between 1e-6 and 1e6, not {options.teacher_temperature}")
    k, skip_invalid = teacher.shape[-1], ops.skips_invalid(options.on_invalid)
    theirs = torch.ops.frontier_opd.checked_top_k(teacher.ids, teacher.logp.detach(), active, skip_invalid)
    is_present = theirs > -math.inf
    asked = torch.where(is_present, teacher.ids.long(), ABSENT)
    if ids is not None:
        # The token's own id is asked about too, unless it is among the k already.
        is_own = asked == ids.long()[..., None]
        asked = torch.cat([asked, torch.where(is_own.any(-1), ABSENT, ids.long())[..., None]], -1)
    planes = ops.planes(student, None, asked, active, options, set_apart=teacher.tail == "bucket")
    # The student's log-probs of the k ids, then of the token's own id if that was asked, then of all the rest.
    own = planes.movedim(0, -1).double()

    is_sound = active & ~(own.isnan().any(-1) | theirs.isnan().any(-1))
    own, theirs = torch.where(is_sound[..., None], own, -1.0), torch.where(is_sound[..., None], theirs, -1.0)
    own, others = own[..., :k], own[..., k:]
    student_logp = teacher_logp = None
    if ids is not None:
        student_logp = torch.where(is_own.any(-1), torch.where(is_own, own, 0).sum(-1), others[..., 0])
        teacher_logp = torch.where(is_own.any(-1), torch.where(is_own, theirs, 0).sum(-1), math.nan)

    if teacher.tail == "renormalise":
        theirs = theirs / options.teacher_temperature
        own, theirs = own - _log_total(own), theirs - _log_total(theirs)
    elif teacher.tail == "bucket":
        own_bucket = _log_total(others)
        their_mass = (1 - theirs.exp().sum(-1, keepdim=True)).clamp(min=LEAST_BUCKET)
        # Where the k are all the tokens that the student has, the teacher's bucket holds only rounding.
        their_mass = torch.where((own_bucket == -math.inf) & (their_mass < _ROUNDING), 0, their_mass)
        own, theirs = torch.cat([own, own_bucket], -1), torch.cat([theirs, their_mass.log()], -1)
        # Rounded probabilities can add up to more than 1. A small KL would then fall below 0, and lose its gradient.
        theirs = theirs - _log_total(theirs)
    return _Outcomes(own, theirs, is_sound, torch.where(active, math.nan, 0.0), student_logp, teacher_logp)


def _log_total(logp: Tensor) -> Tensor:
    """`logsumexp` of the last axis, which is kept. Where all is -inf, its gradient is 0 and not NaN."""
    is_empty = (logp == -math.inf).all(-1, keepdim=True)
    return torch.where(is_empty, -math.inf, torch.where(is_empty, 0, logp).logsumexp(-1, keepdim=True))


def _kl(own: Tensor, other: Tensor) -> Tensor:
    # Infinities are taken out before any arithmetic, or the gradient would be NaN.
    has_mass, is_ruled_out = own.exp() != 0, other == -math.inf
    counts = has_mass & ~is_ruled_out
    finite = (own.exp() * (torch.where(counts, own, 0) - torch.where(counts, other, 0))).sum(-1)
    return finite.clamp(min=0) + torch.where((has_mass & is_ruled_out).any(-1), math.inf, 0.0)


def _entropy(logp: Tensor) -> Tensor:
    return -(logp.exp() * torch.where(logp == -math.inf, 0, logp)).sum(-1)


def _checked(ids: Tensor, logp: Tensor, active: Tensor, skip_invalid: bool) -> Tensor:
    """The log-probs in float64: -inf for an absent entry, and NaN for a token with a skipped fault."""
    ids, logp = ids.long(), logp.double()
    is_absent = (ids < 0) | (logp <= _STAND_IN) | ~active[..., None]
    logp = logp.masked_fill(is_absent, -math.inf)
    in_order = ids.masked_fill(is_absent, -1).sort().values
    faults = {
        "log-probs hold NaN": logp.isnan().any(-1),
        "probabilities add up to more than 1: pass log-probs, not logits": logp.exp().sum(-1) > 1 + _ROUNDING,
        "has an id twice": ((in_order.diff() == 0) & (in_order[..., 1:] >= 0)).any(-1),
        "has no entry; mask the position if it is padding": active & is_absent.all(-1),
    }
    is_faulty = torch.stack(list(faults.values())).any(0)
    if not skip_invalid and is_faulty.any():
        response, token = place_of_first(is_faulty)
        cause = next(cause for cause, found in faults.items() if found[is_faulty][0])
        message = f"response {response}, token {token}: teacher top-k {cause}"
        raise InvalidResponseError(message, response, token, "teacher")
    return logp.masked_fill(is_faulty[..., None], math.nan).contiguous()


define(
    "checked_top_k",
    "(Tensor ids, Tensor logp, Tensor active, bool skip_invalid) -> Tensor",
    _checked,
    lambda ids, *_: ids.new_empty(ids.shape, dtype=torch.float64),
)
