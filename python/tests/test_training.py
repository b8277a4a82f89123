"""From pool rows to a batch, and the loss."""

import math

import pytest

torch = pytest.importorskip("torch")

from frontier_opd.torch import collate, opd_loss  # noqa: E402


def row(prompt, tokens, **others):
    values = {"student_logp": [-0.1 * token for token in tokens], "teacher_logp": [-0.5] * len(tokens)}
    return {"source": "student", "student_prompt_ids": prompt, "token_ids": tokens, **values, **others}


def loss_and_gradient(logp, *others):
    logp = logp.clone().requires_grad_()
    loss = opd_loss(logp, *others)
    return loss.item(), torch.autograd.grad(loss, logp)[0]


def test_the_loss_and_its_gradient_are_trinitys():
    """The values are those of trinity-rft 0.6.0's OnPolicyDistillAdvantage and PPOPolicyLossFn, with their defaults."""
    old = torch.full((2, 8), -30.0, dtype=torch.float64)
    moved = torch.tensor([-25, -1, -0.125, 0, 0.125, 0.5, 2, 25])
    loss, gradient = loss_and_gradient(old + moved, old, old + torch.tensor([[2.0], [-0.5]]), torch.ones(2, 8))
    assert loss == pytest.approx(-0.489679142, abs=1e-8)
    assert gradient[0].tolist() == pytest.approx([0, -0.04598493, -0.110312113, -0.125, -0.141643557, 0, 0, 0])
    assert gradient[1].tolist() == pytest.approx([0, 0, 0.027578028, 0.03125, 0.035410889, 0.05152254, 0, 0])


@pytest.mark.parametrize("junk", [math.nan, math.inf, -math.inf, 3e38])
def test_junk_in_the_padding_reaches_neither_loss_nor_gradient(junk):
    values = -torch.rand(3, 4, 9, generator=torch.Generator().manual_seed(0))
    mask = values[0] < -0.4
    loss, gradient = loss_and_gradient(*values, mask)
    spoilt_loss, spoilt_gradient = loss_and_gradient(*values.masked_fill(~mask, junk), mask.long())
    assert spoilt_loss == loss and torch.equal(spoilt_gradient, gradient)
    assert gradient[mask].any() and not gradient[~mask].any()
    loss, gradient = loss_and_gradient(*torch.full_like(values, junk), torch.zeros_like(mask))
    assert loss == 0 and not gradient.any()


@pytest.mark.parametrize("count", [int, torch.as_tensor])
def test_micro_batches_add_up_to_the_batch(count):
    logp, old, teacher, weights = -torch.rand(4, 3, 9, generator=torch.Generator().manual_seed(0))
    mask = torch.arange(9) < torch.tensor([[1], [9], [0]])
    arrays = logp.requires_grad_(), old, teacher, mask
    whole = opd_loss(*arrays, weights=weights)
    parts = sum(
        opd_loss(*(array[row] for array in arrays), total_tokens=count(10), weights=weights[row]) for row in range(3)
    )
    torch.testing.assert_close(*[(loss, *torch.autograd.grad(loss, logp)) for loss in (parts, whole)])


def test_a_mask_may_come_from_inference_mode():
    with torch.inference_mode():
        mask = torch.tensor([True, False])
    assert loss_and_gradient(*-torch.tensor([[1.0, 1], [1, 1], [2, 2]]), mask)[1].tolist() == [1, 0]


def test_weights_scale_each_tokens_loss_and_a_mask_of_weights_is_refused():
    old, teacher = torch.tensor([-1.0, -1.0, -1.0]), torch.tensor([-2.0, -5.0, -9.0])
    loss = opd_loss(old, old, teacher, torch.tensor([1, 1, 0]), weights=torch.tensor([1, 0.25, math.nan]))
    assert loss == (1 + 0.25 * 4) / 2
    with pytest.raises(ValueError, match=r"token 1: mask value 0.25 is neither 0 nor 1; .* weights="):
        opd_loss(old, old, teacher, torch.tensor([1, 0.25, 0]))


def test_only_the_present_student_gets_a_gradient_and_shapes_are_not_broadcast():
    logp, old, teacher = (torch.full((2, 2), value, requires_grad=True) for value in (-1.0, -1.0, -2.0))
    opd_loss(logp.bfloat16(), old, teacher, torch.ones(2, 2)).backward()
    assert logp.grad.tolist() == [[0.25, 0.25]] * 2 and old.grad is None and teacher.grad is None
    with pytest.raises(ValueError, match=r"mask has the shape \(2, 1\)"):
        opd_loss(logp, old, teacher, torch.ones(2, 1))


def test_a_batch_lines_up_with_the_logits():
    masked = row([7], [1, 2, 3], mask=[1, 0, 1], student_logp=[-0.25, None, -0.75], source="bridge")
    batch = collate([row([5, 6, 7], [10, 20]), masked], pad_token_id=9)
    assert {name: values.tolist() for name, values in batch.items()} == {
        "input_ids": [[5, 6, 7, 10, 20], [7, 1, 2, 3, 9]],
        "attention_mask": [[1, 1, 1, 1, 1], [1, 1, 1, 1, 0]],
        "target_ids": [[6, 7, 10, 20, 9], [1, 2, 3, 9, 9]],
        "mask": [[False, False, True, True, False], [True, False, True, False, False]],
        "old_logp": [[0, 0, -1, -2, 0], [-0.25, 0, -0.75, 0, 0]],
        "teacher_logp": [[0, 0, -0.5, -0.5, 0], [-0.5, 0, -0.5, 0, 0]],
    }


@pytest.mark.parametrize("invalid", [math.nan, None, 3.0, -9999.0])
def test_a_row_that_was_skipped_as_invalid_is_all_masked(invalid):
    batch = collate([row([5], [1, 2], teacher_logp=[-1.0, invalid]), row([5], [1, 2])])
    assert batch["mask"].sum(1).tolist() == [0, 2] and not batch["teacher_logp"][0].any()


def test_masks_and_lengths_are_read_as_the_commands_read_them():
    assert collate([row([5], [1, 2], lengths=1)])["mask"].tolist() == [[True, False]]
    rows = [row([5], [1, 2], extra={"loss_mask": [0, 1]})]
    with pytest.raises(ValueError, match=r"extra\.loss_mask"):
        collate(rows)
    assert collate(rows, fields={"mask": "extra.loss_mask"})["mask"].tolist() == [[False, True, False]]


def test_a_bridge_is_never_batched_under_the_teachers_prompt():
    assert collate([row(None, [1], prompt_ids=[8])])["input_ids"].tolist() == [[8, 1]]
    assert collate([row([5], [1], prompt_ids=[8], source="bridge")])["input_ids"].tolist() == [[5, 1]]
    with pytest.raises(ValueError, match=r"row 1 .* may be the teacher's prompt"):
        collate([row([5], [1]), row(None, [1], prompt_ids=[8], source="bridge")])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no rows"),
        ([row(None, [1])], "row 0 has no student_prompt_ids"),
        ([row([], [1])], "empty prompt"),
        ([row([5], [1], token_ids=None)], "row 0: it has no token_ids"),
        ([row([5], [1], token_ids=[1, 2])], "2 token_ids for 1 log-prob"),
        ([row([5], [1], mask=[2])], "neither 0 nor 1"),
    ],
)
def test_rows_that_cannot_be_batched_are_named(rows, message):
    with pytest.raises(ValueError, match=message):
        collate(rows)
