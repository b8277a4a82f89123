"""Results from hidden states, several ids a token, and `distillation_loss`. On a GPU too, where there is one."""

import math
from dataclasses import replace

import pytest

import frontier_opd as fo

torch = pytest.importorskip("torch")

from formulas import (  # noqa: E402
    DIFFERENTIABLE,
    VOCAB,
    assert_same,
    dense,
    divergence,
    draw,
    leaves,
    logits_of,
    logp_of,
    per_token,
    tokens_of,
)
from torch.utils.checkpoint import checkpoint  # noqa: E402

import frontier_opd.torch as fot  # noqa: E402
from frontier_opd.torch import Hidden, chunks  # noqa: E402

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU and a CUDA build of torch")
THREE_ROWS = 3 * 3 * 4 * VOCAB


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


def models(device="cpu", dtype=torch.float32, kinds="hh"):
    """Two models of different widths. Each is a `Hidden` ("h") or dense logits ("d")."""
    pair = draw(8, 0, device, dtype, scale=0.7, softcap=5.0), draw(12, 1, device, dtype, scale=0.5)
    return [side if kind == "h" else dense(side) for side, kind in zip(pair, kinds, strict=True)]


def plain_loss(student, teacher, mask, beta, temperatures=(1, 1)):
    each = divergence(logp_of(student, temperatures[0]), logp_of(teacher, temperatures[1]).detach(), beta)
    return each[mask].mean()


@pytest.mark.parametrize("kinds", ["hh", "hd", "dh"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_tokens_results_and_their_gradients(device, dtype, kinds):
    (student, teacher), (ids, mask, weights) = models(device, dtype, kinds), tokens_of(device)
    found = vars(fot.token_divergences(student, teacher, ids, mask, 0.7, 1.3, chunk_bytes=THREE_ROWS))
    expected = per_token(logp_of(student, 0.7), logp_of(teacher, 1.3).detach(), ids)
    for name, values in expected.items():
        torch.testing.assert_close(found[name].double(), values * mask, atol=1e-4, rtol=1e-4)
    for name in DIFFERENTIABLE:
        assert_same((found[name] * weights).sum(), (expected[name] * mask * weights).sum(), leaves(student))
    logp = fot.token_logprobs(student, ids, mask, 0.7, chunk_bytes=THREE_ROWS)
    assert_same((logp * weights).sum(), (expected["student_logp"] * mask * weights).sum(), leaves(student))


@pytest.mark.parametrize("kinds", ["hh", "hd", "dh", "dd"])
@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_the_loss_is_the_weighted_sum_over_the_tokens(device, beta, kinds):
    (student, teacher), (_, mask, weights) = models(device, kinds=kinds), tokens_of(device)
    options = {"beta": beta, "student_temperature": 0.7, "teacher_temperature": 1.3, "chunk_bytes": THREE_ROWS}
    found = fot.distillation_loss(student, teacher, mask.long(), **options)
    assert_same(found, plain_loss(student, teacher, mask, beta, (0.7, 1.3)), leaves(student))

    found = fot.distillation_loss(
        student, teacher, mask, weights=weights.where(mask, math.nan), total_tokens=20, **options
    )
    each = divergence(logp_of(student, 0.7), logp_of(teacher, 1.3).detach(), beta)
    assert_same(found, (each * weights)[mask].sum() / 20, leaves(student))
    found.backward()
    assert all(tensor.grad is None for tensor in leaves(teacher))

    nothing = fot.distillation_loss(student, teacher, torch.zeros_like(mask), **options)
    assert nothing == 0 and not any(gradient.any() for gradient in torch.autograd.grad(nothing, leaves(student)))


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_models_that_nearly_agree_keep_their_small_divergence_under_autocast(device, beta):
    student, (_, mask, _) = draw(32, 0, device, torch.bfloat16), tokens_of(device)
    student = replace(student, weight=(student.weight.detach() / 2).requires_grad_())
    weight = student.weight.detach().clone()
    weight[:, 0] *= 1.03
    teacher = replace(student, weight=weight)
    expected = plain_loss(student, teacher, mask, beta)
    with torch.autocast(device, torch.bfloat16):
        found = fot.distillation_loss(student, teacher, mask, beta=beta)
    assert expected < 2e-4 and found.item() == pytest.approx(expected.item(), abs=2e-6)
    assert_same(found, expected, leaves(student))


def emulate_half_products(monkeypatch):
    """Takes the path of a GPU, whose products have 16-bit operands and a float32 result."""
    addmm = torch.addmm

    def widening_addmm(output, left, right, *, out_dtype, **options):
        assert left.dtype == right.dtype != out_dtype == output.dtype
        return addmm(output, left.float(), right.float(), **options)

    monkeypatch.setattr(chunks, "_multiplies_halves_into_float32", lambda device: True)
    monkeypatch.setattr(torch, "addmm", widening_addmm)


@pytest.mark.parametrize("kinds", ["hh", "dd", "half products"])
def test_a_loss_scale_saves_a_float16_gradient_from_vanishing(device, kinds, monkeypatch):
    student, teacher = models(device, torch.float16)
    if kinds == "dd":
        student, teacher = dense(student).detach().half().requires_grad_(), dense(teacher)
    elif kinds == "half products" and device == "cpu":
        emulate_half_products(monkeypatch)
    mask = tokens_of(device)[1]
    found = fot.distillation_loss(student, teacher, mask, total_tokens=2**30)
    assert_same(found * 2**27, plain_loss(student, teacher, mask, 1), leaves(student))


def test_a_weight_is_widened_in_blocks(monkeypatch):
    monkeypatch.setattr(chunks, "_WIDENED_BLOCK_VALUES", 100)
    (student, teacher), mask = models(dtype=torch.bfloat16), tokens_of()[1]
    assert_same(fot.distillation_loss(student, teacher, mask), plain_loss(student, teacher, mask, 1), leaves(student))


def test_the_products_are_counted_and_masked_tokens_cost_nothing(monkeypatch):
    student, teacher, (ids, mask, _) = draw(8, 0), draw(8, 1), tokens_of()
    student = replace(student, states=student.states.detach().where(mask[..., None], math.nan).requires_grad_())
    top_k = fot.TopK(*reversed(logp_of(teacher).detach().topk(4)))
    addmm, multiplications = torch.addmm, []

    def counting_addmm(output, left, right, **options):
        multiplications.append(left.numel() * right.shape[1])
        return addmm(output, left, right, **options)

    def products(loss_of, student):
        multiplications.clear()
        gradients = torch.autograd.grad(loss_of(student), leaves(student))
        assert all(gradient.isfinite().all() for gradient in gradients)
        return sum(multiplications) / (int(mask.sum()) * 8 * VOCAB)

    monkeypatch.setattr(torch, "addmm", counting_addmm)
    frozen = replace(student, weight=student.weight.detach())
    for loss_of, count in [
        (lambda student: fot.distillation_loss(student, teacher, mask), 4),
        (lambda student: fot.distillation_loss(student, teacher, mask, beta=0.5), 4),
        (lambda student: fot.distillation_loss(student, top_k, mask), 4),
        (lambda student: fot.token_logprobs(student, ids, mask).sum(), 4),
        (lambda student: fot.token_divergences(student, teacher, ids, mask).reverse_kl.sum(), 6),
    ]:
        assert (products(loss_of, student), products(loss_of, frozen)) == (count, count - 1)


@pytest.mark.parametrize("kind", ["h", "d"])
@pytest.mark.parametrize("mask_each_id", [False, True])
def test_several_ids_a_token(device, kind, mask_each_id):
    student, mask = models(device, kinds=kind * 2)[0], tokens_of(device)[1]
    generator = torch.Generator().manual_seed(0)
    # Of 30 ids, some repeat in every row.
    ids, weights = torch.randint(VOCAB, (3, 5, 30), generator=generator), torch.randn(3, 5, 30, generator=generator)
    ids, weights = ids.to(device), weights.to(device)
    is_asked = mask[..., None] & (weights < 1) if mask_each_id else mask[..., None]
    found = fot.token_logprobs(student, ids.where(is_asked, -100).int(), is_asked if mask_each_id else mask, 0.7)
    expected = logp_of(student, 0.7).gather(-1, ids) * is_asked
    torch.testing.assert_close(found.double(), expected, atol=1e-5, rtol=1e-5)
    assert_same((found * weights).sum(), (expected * weights).sum(), leaves(student))


def test_the_gradient_of_a_nearly_certain_id_is_rounded_once(device):
    logits = torch.tensor([[9.0, 0, 0, 0]], device=device).bfloat16().requires_grad_()
    ids = torch.tensor([[0, 0]], device=device)
    assert_same(fot.token_logprobs(logits, ids).sum(), logp_of(logits).gather(-1, ids).sum(), [logits])


def test_faults_name_their_place_in_the_batch(device):
    (student, teacher), (ids, mask, _) = models(device), tokens_of(device)
    spoilt = teacher.states.detach().clone()
    spoilt[2, 1, 0] = math.nan
    spoilt = replace(teacher, states=spoilt.requires_grad_())
    for function in (fot.token_divergences, fot.distillation_loss):
        with pytest.raises(fo.InvalidResponseError, match="response 2, token 1: teacher logits hold NaN"):
            function(student, spoilt, mask=mask, chunk_bytes=THREE_ROWS)
    for beta in (0, 0.5):
        with pytest.raises(fo.InvalidResponseError, match="response 2, token 1: student logits hold NaN"):
            fot.distillation_loss(spoilt, student, mask, beta=beta)
    assert fot.distillation_loss(student, spoilt, mask, on_invalid="skip").isnan()
    skipped = fot.token_logprobs(spoilt, ids, mask, on_invalid="skip")
    assert skipped.isnan().nonzero().tolist() == [[2, 1]]
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(skipped.nansum(), leaves(spoilt)))
    ids[2, 2] = VOCAB
    for asked in (ids, torch.stack([ids * 0, ids], -1)):
        with pytest.raises(fo.InvalidResponseError, match="response 2, token 2: token id 67 is outside"):
            fot.token_logprobs(student, asked, mask)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda s, t, mask: Hidden(s.states, t.weight),
            r"states of shape \[3, 5, 8\] and a weight of shape \[67, 12\]",
        ),
        (lambda s, t, mask: Hidden(s.states, s.weight, s.bias[1:]), "bias has the shape"),
        (lambda s, t, mask: Hidden(s.states.double(), s.weight), "states must be float32"),
        (lambda s, t, mask: Hidden(s.states, s.weight, softcap=0), "softcap must be"),
        (lambda s, t, mask: fot.distillation_loss(s, t[:, 1:]), "both must have the same tokens"),
        (lambda s, t, mask: fot.distillation_loss(s, t[..., :60]), r"pass student_logits\[\.\.\., :60\]"),
        (lambda s, t, mask: fot.distillation_loss(s, t, mask[:, :1]), r"mask has the shape \(3, 1\)"),
        (lambda s, t, mask: fot.distillation_loss(s, t, mask / 2), "mask value 0.5 is neither 0 nor 1"),
        (lambda s, t, mask: fot.token_divergences(s, t, mask=mask * 2), "mask value 2 is neither 0 nor 1"),
        (lambda s, t, mask: fot.distillation_loss(s, t, weights=torch.ones(5)), "weights has the shape"),
        (lambda s, t, mask: replace(s, scale=torch.ones((), requires_grad=True)), "scale must be a plain number"),
        (lambda s, t, mask: fot.distillation_loss(s, t, beta=1.5), "beta must be between 0 and 1"),
        (lambda s, t, mask: fot.distillation_loss(s, t, total_tokens=-1), "total_tokens is a number of tokens"),
        (lambda s, t, mask: fot.distillation_loss(s, t, student_temperature=0), "temperature must be between"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(*models(), tokens_of()[1])


def test_a_hidden_is_indexed_as_its_logits_are():
    hidden, mask = models()[0], tokens_of()[1]
    at = slice(None)
    for index in [1, mask, (at, slice(-1)), (..., slice(9)), (at, slice(-1), slice(9)), (0, ...)]:
        torch.testing.assert_close(logits_of(hidden[index]), logits_of(hidden)[index])


def test_a_total_of_no_tokens_is_right_only_where_none_is_active():
    (student, teacher), mask = models(), tokens_of()[1]
    assert fot.distillation_loss(student, teacher, torch.zeros_like(mask), total_tokens=0) == 0
    assert not fot.distillation_loss(student, teacher, mask, total_tokens=0).isfinite()


def test_the_loss_has_one_derivative_which_can_be_taken_twice():
    student, teacher = models()
    loss = fot.distillation_loss(student, teacher)
    (first,) = torch.autograd.grad(2 * loss, student.states, retain_graph=True)
    (again,) = torch.autograd.grad(2 * loss, student.states, create_graph=True)
    assert torch.equal(first, again)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        again.square().sum().backward()


def every_kind_of_call(states, weight, bias, teacher, top_k, ids, mask, temperature=0.7, beta=0.3):
    student = Hidden(states, weight, bias, 0.7, 5.0)
    each = fot.token_divergences(student[..., :VOCAB], teacher, ids, mask, temperature).forward_kl
    each = each + fot.token_logprobs(student, top_k.ids, mask, temperature).sum(-1)
    losses = [
        fot.distillation_loss(
            student[:, :-1], side[:, :-1], mask[:, :-1].int(), beta=beta, student_temperature=temperature
        )
        for side in (teacher, top_k)
    ]
    return each.mean() + sum(losses)


def arguments_of_every_call(device, tokens=5):
    student, teacher = draw(8, 0, device, tokens=tokens, scale=1.0), draw(12, 1, device, tokens=tokens)
    top_k = fot.TopK(*reversed(logp_of(teacher).detach().float().topk(4)))
    return leaves(student), (teacher, top_k, *tokens_of(device, tokens)[:2])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_under_activation_checkpointing(device, use_reentrant):
    tensors, others = arguments_of_every_call(device)
    checkpoint(every_kind_of_call, *tensors, *others, use_reentrant=use_reentrant).backward()
    expected = torch.autograd.grad(every_kind_of_call(*tensors, *others), tensors)
    torch.testing.assert_close(tuple(tensor.grad for tensor in tensors), expected)


def test_it_compiles_whole_and_a_schedule_does_not_recompile(device):
    torch.compiler.reset()
    compiled = torch.compile(every_kind_of_call, backend="aot_eager", fullgraph=True)
    for step in range(10):
        tensors, others = arguments_of_every_call(device, tokens=5 + step)
        arguments = (*tensors, *others, 1 / (step + 1), 0.05 * (step + 1))
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            found = compiled(*arguments)
        assert_same(found, every_kind_of_call(*arguments), tensors, retain_graph=False)
