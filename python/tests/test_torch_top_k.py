"""A top-k teacher, against the plain formulas in float64. On a GPU too, where there is one."""

import math

import pytest

import frontier_opd as fo

torch = pytest.importorskip("torch")

from formulas import VOCAB, assert_same, dense, divergence, draw, kl, leaves, logp_of, outcomes, tokens_of  # noqa: E402

import frontier_opd.torch as fot  # noqa: E402
from frontier_opd.torch import TopK  # noqa: E402

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU and a CUDA build of torch")
TAILS_AND_BETAS = [*((tail, beta) for tail in ("bucket", "renormalise") for beta in (0, 0.3, 1)), ("drop", 0)]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


def top(side, k, tail="bucket"):
    logp, ids = logp_of(side).detach().topk(k)
    return TopK(ids, logp.float(), tail)


@pytest.mark.parametrize(("tail", "beta"), TAILS_AND_BETAS)
@pytest.mark.parametrize("is_dense", [False, True])
def test_the_loss_follows_the_tails_rule(device, is_dense, tail, beta):
    student, teacher = draw(8, 0, device, scale=0.7, softcap=5.0), top(draw(4, 1, device), 6, tail)
    student, mask = dense(student) if is_dense else student, tokens_of(device)[1]
    expected = divergence(*outcomes(logp_of(student, 0.7), teacher), beta).clamp(min=0)[mask].mean()
    options = {"beta": beta, "student_temperature": 0.7, "chunk_bytes": 2000}
    assert_same(fot.distillation_loss(student, teacher, mask, **options), expected, leaves(student))

    # Absent entries of each kind, and junk in the masked rows.
    more_ids = teacher.ids.new_tensor([-1, 0, 0]).expand(3, 5, 3)
    more_logp = teacher.logp.new_tensor([0, -math.inf, -9999]).expand(3, 5, 3)
    logp = torch.cat([more_logp, teacher.logp], -1).where(mask[..., None], math.nan)
    padded = TopK(torch.cat([more_ids, teacher.ids], -1), logp, tail)
    assert_same(fot.distillation_loss(student, padded, mask, **options), expected, leaves(student))


@pytest.mark.parametrize(("tail", "beta"), TAILS_AND_BETAS)
def test_with_the_whole_vocabulary_every_tail_is_exact(device, tail, beta):
    student, teacher = draw(8, 0, device), draw(4, 1, device)
    found = fot.distillation_loss(student, top(teacher, VOCAB, tail), beta=beta)
    assert_same(found, fot.distillation_loss(student, teacher, beta=beta), leaves(student))


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_confident_models_have_a_finite_and_exact_bucket(device, beta):
    """The student leaves 1e-12 to its bucket, which `1 - sum(p)` cannot show. The second teacher leaves nothing."""
    student = torch.zeros(2, VOCAB, device=device)
    student[:, :2] = torch.tensor([32.0, 30.0])
    teacher = TopK(torch.tensor([[0, 1]] * 2), torch.tensor([[0.5, 0.3], [1, 1e-9]]).log()).to(device)
    expected = divergence(*outcomes(logp_of(student.requires_grad_()), teacher), beta).mean()
    assert_same(fot.distillation_loss(student, teacher, beta=beta), expected, [student])


def test_a_dropped_tail_gives_no_negative_loss():
    student = torch.tensor([[5.0, 0, 0]], requires_grad=True)
    loss = fot.distillation_loss(student, TopK(torch.tensor([[0]]), torch.tensor([[-1.0]]), "drop"), beta=0)
    assert loss == 0 and not torch.autograd.grad(loss, student)[0].any()


def test_renormalising_takes_a_teachers_temperature():
    student, teacher = draw(8, 0), draw(4, 1)
    found = fot.distillation_loss(student, top(teacher, VOCAB, "renormalise"), teacher_temperature=2.0)
    assert_same(found, fot.distillation_loss(student, teacher, teacher_temperature=2.0), leaves(student))


@pytest.mark.parametrize("tail", ["bucket", "renormalise", "drop"])
def test_each_tokens_results(device, tail):
    student, teacher, (ids, mask, weights) = draw(8, 0, device), top(draw(4, 1, device), 6, tail), tokens_of(device)
    ids[0, :2] = teacher.ids[0, :2, 3]
    found = fot.token_divergences(student, teacher, ids, mask)
    own, other = outcomes(logp_of(student), teacher)
    expected = {
        "reverse_kl": kl(own, other).clamp(min=0),
        "forward_kl": kl(other, own).clamp(min=0),
        "student_entropy": -(own.exp() * own).sum(-1),
        "student_logp": logp_of(student).gather(-1, ids[..., None])[..., 0],
    }
    for name, values in expected.items():
        assert_same((getattr(found, name) * weights).sum(), (values * mask * weights).sum(), leaves(student))
    is_listed = (teacher.ids == ids[..., None]).any(-1)
    assert torch.equal(found.teacher_logp.isnan(), mask & ~is_listed) and not is_listed[mask].all()
    assert torch.equal(found.teacher_logp[0, :2], teacher.logp[0, :2, 3])
    assert found.mean_kl().isnan().tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("ids", "logp", "cause"),
    [
        ([1, 2], [-1, math.nan], "teacher top-k log-probs hold NaN"),
        ([1, 2], [3.0, 1.0], "teacher top-k probabilities add up to more than 1"),
        ([2, 2], [-1, -2], "teacher top-k has an id twice"),
        ([-1, -1], [-1, -2], "teacher top-k has no entry"),
        ([1, VOCAB], [-1, -2], "token id 67 is outside the vocabulary of 67"),
    ],
)
def test_a_faulty_row_raises_or_is_skipped(ids, logp, cause):
    student, teacher = draw(8, 0), top(draw(4, 1), 2)
    teacher.ids[2, 1], teacher.logp[2, 1] = torch.tensor(ids), torch.tensor(logp)
    with pytest.raises(fo.InvalidResponseError, match=f"response 2, token 1: {cause}"):
        fot.distillation_loss(student, teacher)
    skipped = fot.token_divergences(student, teacher, on_invalid="skip").reverse_kl
    assert skipped.isnan().nonzero().tolist() == [[2, 1]]
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(skipped.nansum(), leaves(student)))


def test_what_a_top_k_teacher_cannot_give_is_refused():
    student, teacher = draw(8, 0), draw(4, 1)
    with pytest.raises(ValueError, match="tail='drop' is for the forward KL"):
        fot.distillation_loss(student, top(teacher, 4, "drop"))
    with pytest.raises(ValueError, match="cannot take a teacher_temperature"):
        fot.distillation_loss(student, top(teacher, 4), teacher_temperature=2.0)
    with pytest.raises(TypeError, match="the student must be a tensor of logits or a Hidden"):
        fot.distillation_loss(top(teacher, 4), student)
    with pytest.raises(ValueError, match="tail is 'bucket', 'renormalise' or 'drop'"):
        top(teacher, 4, "clip")


def test_a_small_kl_keeps_its_gradient_when_rounding_lifts_the_teachers_sum_above_1(device):
    student = torch.tensor([[0.72, 0.28, 1e-7]], device=device).log().requires_grad_()
    exact = torch.tensor([[0.7, 0.3, 1e-7]], device=device).log()
    rounded = TopK(torch.tensor([[0, 1]], device=device), exact[:, :2] + 0.005)
    for beta in (0, 0.5, 1):
        losses = [fot.distillation_loss(student, teacher, beta=beta) for teacher in (rounded, exact)]
        found, expected = [(loss, *torch.autograd.grad(loss, student)) for loss in losses]
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)
