"""A vocabulary that is split between two gloo ranks. The test runs this file as each rank."""

import datetime
import math
import os
import subprocess
import sys
from dataclasses import replace

import pytest

import frontier_opd as fo

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from formulas import (  # noqa: E402
    DIFFERENTIABLE,
    VOCAB,
    dense,
    divergence,
    draw,
    leaves,
    logp_of,
    outcomes,
    per_token,
    tokens_of,
)

import frontier_opd.torch as fot  # noqa: E402

SLICES = [slice(0, 40), slice(40, VOCAB)]


def test_two_ranks(tmp_path):
    """The ranks meet through a file, and talk on loopback."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, __file__, (tmp_path / "rendezvous").as_uri()]
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def assert_as_whole(found, expected, student):
    """Each rank has the whole loss, the whole gradient of the states, and its own slice of every other gradient."""
    torch.testing.assert_close(found.double(), expected, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(loss, leaves(student), retain_graph=True) for loss in (found, expected))
    for tensor, own, whole in zip(leaves(student), *gradients, strict=True):
        if tensor is not getattr(student, "states", None):
            dist.all_reduce(own)
        torch.testing.assert_close(own, whole, atol=1e-4 * float(whole.abs().max()), rtol=1e-4)


def check_every_function(student, teacher, mine, options):
    ids, mask, weights = tokens_of()
    own, other = logp_of(student, 0.7), logp_of(teacher).detach()
    found = vars(fot.token_divergences(student[mine], teacher[mine], ids, mask, 0.7, **options))
    expected = per_token(own, other, ids)
    for name, values in expected.items():
        torch.testing.assert_close(found[name].double(), values.where(mask, 0), atol=1e-4, rtol=1e-4)
    for name in DIFFERENTIABLE:
        assert_as_whole((found[name] * weights).sum(), (expected[name] * weights)[mask].sum(), student)

    top_k = fot.TopK(*reversed(other.topk(5)))
    for asked in (ids, top_k.ids):
        logp = fot.token_logprobs(student[mine], asked, mask, 0.7, **options)
        assert_as_whole(logp.exp()[mask].sum(), own.gather(-1, asked.view(3, 5, -1)).exp()[mask].sum(), student)
    for beta in (0, 0.3, 1):
        for side, pair in [(teacher[mine], (own, other)), (top_k, outcomes(own, top_k))]:
            loss = fot.distillation_loss(student[mine], side, mask, beta=beta, student_temperature=0.7, **options)
            assert_as_whole(loss, divergence(*pair, beta)[mask].mean(), student)


def check_a_slice_without_mass(student, teacher, mine, group):
    """The second rank's slice is all -inf: for both models, and then for the teacher alone."""
    is_second = torch.arange(VOCAB) >= SLICES[1].start
    narrow_student, teacher = (side.detach().masked_fill(is_second, -math.inf) for side in (student, teacher))
    for own, beta in [(narrow_student.requires_grad_(), 1), (narrow_student, 0.5), (student, 0), (student, 0.5)]:
        loss = fot.distillation_loss(own[mine], teacher[mine], beta=beta, group=group)
        assert_as_whole(loss, divergence(logp_of(own), logp_of(teacher), beta).mean(), own)
    assert fot.distillation_loss(student[mine], teacher[mine], group=group) == math.inf


def check_that_ranks_raise_together(student, teacher, mine, group):
    bias = teacher.bias.detach().clone()
    bias[-1] = math.nan
    with pytest.raises(fo.InvalidResponseError, match="response 0, token 0: teacher logits hold NaN"):
        fot.distillation_loss(student[mine], replace(teacher, bias=bias)[mine], group=group)
    with pytest.raises(fo.InvalidResponseError, match="token id 67 is outside the vocabulary of 67"):
        fot.token_logprobs(student[mine], torch.full((3, 5), VOCAB), group=group)
    with pytest.raises(ValueError, match="rank 1 has 3 active tokens, but rank 0 has 0"):
        fot.distillation_loss(student[mine], teacher[mine], torch.arange(15).view(3, 5) < 3 * group.rank(), group=group)
    with pytest.raises(ValueError, match="both models must be sliced alike"):
        fot.distillation_loss(student[mine], teacher[..., :40], group=group)


def run_as_rank(rendezvous, rank):
    dist.init_process_group("gloo", rendezvous, datetime.timedelta(minutes=2), world_size=2, rank=rank)
    group, mine = dist.group.WORLD, (..., SLICES[rank])
    student, teacher = draw(8, 0, scale=0.7, softcap=5.0), draw(12, 1, scale=0.5)
    check_every_function(student, teacher, mine, {"group": group, "chunk_bytes": 1500})
    check_every_function(dense(student), dense(teacher), mine, {"group": group})
    check_a_slice_without_mass(dense(student), dense(teacher), mine, group)
    check_that_ranks_raise_together(student, teacher, mine, group)

    # Compiling is slow, and one rank shows that it works.
    compiled = torch.compile(fot.distillation_loss, backend="eager", fullgraph=True) if rank else fot.distillation_loss
    expected = divergence(logp_of(student), logp_of(teacher).detach(), 1).mean()
    assert_as_whole(compiled(student[mine], teacher[mine], group=group), expected, student)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    run_as_rank(sys.argv[1], int(sys.argv[2]))
