"""Micro-batches in which the turns of an episode share a row."""

import random
from collections import Counter

import pytest
from tiny_models import make_model, torch

from frontier_opd.torch import batches, collate, opd_loss, token_logprobs


def turn(rng, prompt, response, mask=None):
    logp = {side: [-3 * rng.random() for _ in response] for side in ("student_logp", "teacher_logp")}
    return {"student_prompt_ids": prompt, "token_ids": response, "mask": mask or [1] * len(response), **logp}


def tangled_pool(seed):
    """With two token ids, turns often repeat, overlap and branch. Some have no active token."""
    rng, pool = random.Random(seed), []
    for _ in range(6):
        history = [1]
        for _ in range(rng.randrange(1, 7)):
            response = rng.choices([1, 2], k=rng.randrange(1, 4))
            pool.append(turn(rng, history, response, rng.choices([0, 1], [1, 4], k=len(response))))
            history = history + response + rng.choices([1, 2], k=rng.randrange(2))
            if rng.random() < 0.1:
                history = history[len(history) // 2 :]
    return rng.sample(pool, len(pool))


def trained_tokens(batch, pool_rows):
    """Each active position, as its turn, all that the model reads before it, its target and its log-probs."""
    return Counter(
        (
            int(pool_rows[row, at]),
            tuple(batch["input_ids"][row, : at + 1].tolist()),
            *(batch[name][row, at].item() for name in ("attention_mask", "target_ids", "old_logp", "teacher_logp")),
        )
        for row, at in batch["mask"].nonzero().tolist()
    )


@pytest.mark.parametrize("seed", range(25))
def test_each_active_token_is_trained_once_after_its_own_history(seed):
    pool, max_tokens = tangled_pool(seed), (1, 16, 1000)[seed % 3]
    whole = collate(pool)
    expected = trained_tokens(whole, torch.arange(len(pool))[:, None].expand_as(whole["mask"]))
    found = Counter()
    for batch in batches(pool, max_tokens=max_tokens):
        found += trained_tokens(batch, batch["pool_row"])
        assert batch.keys() == whole.keys() | {"total_tokens", "pool_row"}
        assert batch["total_tokens"] == whole["mask"].sum()
        assert torch.equal(batch["pool_row"] >= 0, batch["mask"])
        assert batch["mask"].numel() <= max_tokens or len(batch["mask"]) == 1
        assert batch["attention_mask"].sum() >= 0.9 * batch["mask"].numel()
    assert found == expected


def test_accumulating_gives_the_gradient_of_one_whole_batch():
    model, pool = make_model(), tangled_pool(0)

    def gradient(micro_batches):
        model.zero_grad()
        for batch in micro_batches:
            logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
            logp = token_logprobs(logits, batch["target_ids"], batch["mask"])
            saved = batch["old_logp"], batch["teacher_logp"], batch["mask"]
            opd_loss(logp, *saved, total_tokens=batch.get("total_tokens")).backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    torch.testing.assert_close(gradient(batches(pool, max_tokens=24)), gradient([collate(pool)]), rtol=1e-4, atol=1e-6)


def test_four_long_rollouts_and_their_bridges_hold_at_most_twice_their_distinct_tokens():
    rng, pool = random.Random(0), []
    opening = rng.choices(range(1000), k=60)
    for bridged_turn in (5, 12, 20, 26):
        history = opening
        for number in range(30):
            response = rng.choices(range(1000), k=rng.randrange(4, 12))
            pool.append(turn(rng, history, response))
            if number == bridged_turn:
                pool.append(turn(rng, history, rng.choices(range(1000), k=8)))
            history = history + response + rng.choices(range(1000), k=rng.randrange(10, 70))
    tree = {}
    for row in pool:
        node = None
        for token in row["student_prompt_ids"] + row["token_ids"]:
            node = tree.setdefault((node, token), len(tree))
    made = list(batches(pool))
    assert sum(len(batch["mask"]) for batch in made) == 8
    assert sum(batch["mask"].numel() for batch in made) <= 2 * len(tree)


def test_a_pool_with_nothing_to_train_on_yields_nothing():
    assert list(batches([])) == list(batches([turn(random.Random(0), [1], [2], [0])])) == []


def test_faults_are_raised_by_the_call_and_not_by_the_first_batch():
    with pytest.raises(ValueError, match="row 0 has an empty prompt"):
        batches([turn(random.Random(0), [], [2])])
    with pytest.raises(ValueError, match="max_tokens must be an integer of 1 or more, not 0"):
        batches([], max_tokens=0)


@pytest.mark.parametrize("mask", [[0, 1], ["0", "1"], [[0], [1]], [[0, 1]]])
def test_every_form_of_mask_that_the_readers_take_trains_the_token_that_they_score(mask):
    row = turn(random.Random(0), [9], [3, 4], mask)
    for batch in (collate([row]), *batches([row])):
        assert batch["target_ids"][batch["mask"]].tolist() == [4]
        assert batch["old_logp"][batch["mask"]].tolist() == pytest.approx(row["student_logp"][1:])
