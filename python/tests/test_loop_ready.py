"""The loop with the ready models: their draws under any timing, and ranking by their logits."""

import asyncio
import random

import pytest
from tiny_models import Counting, ready, torch

from frontier_opd.loop import BridgeLoop, Options


def run(environment=Counting, **options):
    models = ready(seed=3), ready(weights=1, seed=4)
    options = Options(trajectories=2, max_turns=5, budget=2, margin=-100, allow_suspect=True, **options)
    return BridgeLoop(environment, *models, tasks=[0, 1], options=options).run(), models


def test_timing_changes_no_token():
    class Uneven(Counting):
        async def step(self, action):
            await asyncio.sleep(random.choice([0, 0.05]))
            return super().step(action)

    (together, _), (apart, _) = run(), run(Uneven, batch_size=3)
    assert [row["token_ids"] for row in apart.pool] == [row["token_ids"] for row in together.pool]
    assert together.pool[0]["token_ids"] != together.pool[5]["token_ids"]


def test_ranking_by_the_reverse_kl_is_exact_and_reads_no_more_tokens():
    (plain, _), (result, models) = run(min_score=1e9), run(min_score=1e9, rank_by="reverse_kl")
    assert result.tokens_read == plain.tokens_read and min(result.tokens_read.values()) > 0
    for row in result.rollouts:
        ids, length = torch.tensor([row["student_prompt_ids"] + row["token_ids"]]), len(row["token_ids"])
        with torch.no_grad():
            logits = [model.model.eval()(ids).logits[0, -length - 1 : -1, : len(model.tokenizer)] for model in models]
        student, teacher = (each.double().log_softmax(-1) for each in logits)
        assert row["reverse_kl"] == pytest.approx((student.exp() * (student - teacher)).sum(-1).mean().item(), abs=1e-3)
