"""Counts the frontier states that change when responses are ranked by their exact KL, not by their sampled gaps.

    python examples/scienceworld.py
    python benches/frontier_by_kl.py scienceworld-run/rollouts.jsonl

Both models read every saved response again, after the student's prompt. Both rankings come from those logits.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, DynamicCache

import frontier_opd as fo


class Reader:
    """A model that keeps what it has read, and reads again only from where the next tokens differ."""

    def __init__(self, name: str, dtype: str) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype)).eval()
        self.cache, self.read = DynamicCache(), []

    def logits(self, prompt: list[int], response: list[int]) -> torch.Tensor:
        """The rows that predict `response`."""
        tokens, shared = prompt + response[:-1], 0
        while shared < min(len(prompt) - 1, len(self.read)) and tokens[shared] == self.read[shared]:
            shared += 1
        if shared < len(self.read):
            self.cache.crop(shared - len(self.read))
        self.read = tokens
        rest = torch.tensor([tokens[shared:]])
        return self.model(rest, past_key_values=self.cache, logits_to_keep=len(response)).logits[0]


def rescore(rows: list[dict[str, Any]], readers: list[Reader]) -> tuple[np.ndarray, np.ndarray]:
    """Each row's disagreement and its mean exact KL."""
    sampled, exact = np.empty((2, len(rows)))
    # In this order, each prompt shares the most with the one before.
    for index in sorted(range(len(rows)), key=lambda index: rows[index]["student_prompt_ids"]):
        prompt, ids, mask = (rows[index].get(name) for name in ("student_prompt_ids", "token_ids", "mask"))
        found = fo.token_divergences(*(reader.logits(prompt, ids) for reader in readers), ids, mask)
        sampled[index] = fo.response_scores(found.student_logp, found.teacher_logp, mask).disagreement.item()
        exact[index] = found.mean_kl().item()
    return sampled, exact


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rollouts", type=Path)
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=["float32", "bfloat16"])
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    rows = [json.loads(line) for line in args.rollouts.read_text().splitlines()]
    visits = fo.read_rollouts(args.rollouts).visits
    sampled, exact = rescore(rows, [Reader(name, args.dtype) for name in (args.student, args.teacher)])
    tokens = np.mean([len(row["token_ids"]) for row in rows])
    print(f"{len(rows)} responses of {tokens:.1f} tokens on average")
    print(f"mean disagreement {sampled.mean():.3f}, mean KL {exact.mean():.3f}", end=", ")
    print(f"correlation {np.corrcoef(sampled, exact)[0, 1]:.2f}")
    print(f"{len(fo.select_frontier(sampled, **visits, budget=len(rows)))} eligible states")
    print("budget  chosen  other states  other representatives")
    for budget in (1, 2, 4):
        before, after = (
            {(chosen.task, chosen.state): chosen.row for chosen in fo.select_frontier(scores, **visits, budget=budget)}
            for scores in (sampled, exact)
        )
        moved = sum(before[state] != after[state] for state in before.keys() & after.keys())
        print(f"{budget:6}  {len(before):6}  {len(after.keys() - before.keys()):12}  {moved:21}")


if __name__ == "__main__":
    main()
