"""Trains a tiny student on a text game with Frontier-OPD. Nothing is downloaded.

    pip install '.[transformers]'
    python examples/train.py

The game and the models are in castle.py. This file is the whole cycle: play, update, save a checkpoint. If the
training is killed, the same command carries it on.
"""

from __future__ import annotations

import argparse
import json
import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import mean
from typing import Any

import castle
import torch

from frontier_opd.loop import BridgeLoop
from frontier_opd.torch import Hidden, batches, opd_loss, token_logprobs

ROWS_PER_UPDATE = 128
TOKENS_PER_MICRO_BATCH = 4096
MAX_GRADIENT_NORM = 1.0

Pool = Sequence[Mapping[str, Any]]


def update(model: Any, optimizer: torch.optim.Optimizer, rows: Pool) -> float:
    """Take one step of the optimiser on these rows of the pool, and return their loss."""
    optimizer.zero_grad()
    total_loss = 0.0
    for batch in batches(rows, max_tokens=TOKENS_PER_MICRO_BATCH):
        batch = {name: values.to(model.device) for name, values in batch.items()}
        # The model stops before its output layer, so logits are made only for the tokens that are trained.
        hidden = Hidden.of(model, input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False)
        logp = token_logprobs(hidden, batch["target_ids"], batch["mask"])
        # Each micro-batch is divided by the tokens of them all, so their gradients add up to that of one batch.
        loss = opd_loss(
            logp, batch["old_logp"], batch["teacher_logp"], batch["mask"], total_tokens=batch["total_tokens"]
        )
        loss.backward()  # type: ignore[no-untyped-call]
        total_loss += loss.item()
    torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
    optimizer.step()
    return total_loss


def learn(model: Any, optimizer: torch.optim.Optimizer, pool: Pool, rng: random.Random) -> float:
    """Train on each row of the pool once, in updates of about equal size, and return their mean loss."""
    rows = rng.sample(pool, len(pool))
    updates = max(1, -(-len(rows) // ROWS_PER_UPDATE))
    return mean(update(model, optimizer, rows[number::updates]) for number in range(updates))


def train(
    model: Any,
    optimizer: torch.optim.Optimizer,
    make_loop: Callable[[random.Random], BridgeLoop],
    *,
    steps: int,
    folder: Path,
    seed: int,
) -> None:
    """Play and learn until `steps` steps are done, starting from the checkpoint in `folder` if there is one.

    `make_loop` draws a step's tasks, and returns a loop whose student is `model`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    checkpoint = folder / "checkpoint.pt"
    trained = {name: weights for name, weights in model.named_parameters() if weights.requires_grad}
    log: list[dict[str, float]] = []
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu")
        if saved["seed"] != seed or saved["weights"].keys() != trained.keys():
            raise SystemExit(f"{folder} holds a run with another seed or model; give another --output")
        model.load_state_dict(saved["weights"], strict=False)
        optimizer.load_state_dict(saved["optimizer"])
        log = saved["log"]

    for step in range(len(log), steps):
        # All that is random follows from the step's number, so a checkpoint needs no generator's state.
        rng = random.Random(f"{seed} {step}")
        torch.manual_seed(rng.getrandbits(32))
        # The checkpoint has the weights that began this step, so the turns that were played before a kill still count.
        with make_loop(rng) as loop:
            result = loop.run(folder / f"step-{step:03}", resume=True)
        loss = learn(model, optimizer, result.pool, rng)
        log.append({"step": step, "loss": loss, **result.metrics()})
        print(f"step {step}: loss {loss:.3f}, reward {log[-1].get('rollouts/reward', 0):.2f}", flush=True)

        (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in log))
        # The checkpoint takes its name only when it is whole, so a kill never leaves half of one.
        partial = checkpoint.with_suffix(".partial")
        torch.save({"seed": seed, "weights": trained, "optimizer": optimizer.state_dict(), "log": log}, partial)
        partial.replace(checkpoint)
    print(f"To look into the run: frontier-opd report {folder} --text -o run.html")


def parse_arguments(description: str, steps: int, output: str) -> argparse.Namespace:
    """Read the command line, with these defaults."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--steps", type=int, default=steps, help="how many times to play and learn")
    parser.add_argument("--seed", type=int, default=0, help="of the models, the tasks and the sampling")
    parser.add_argument("--output", type=Path, default=output, help="the folder for the steps and the checkpoint")
    return parser.parse_args()


def main() -> None:
    """Make the models, train the student, and say how well it plays."""
    arguments = parse_arguments("Train a tiny student on a text game.", steps=40, output="train-run")
    torch.set_num_threads(1)  # The models are too small to gain from more.
    teacher, student = castle.make_teacher(arguments.seed), castle.make_student(arguments.seed)
    optimizer = torch.optim.Adam(student.model.parameters(), lr=castle.LEARNING_RATE)

    def make_loop(rng: random.Random) -> BridgeLoop:
        return BridgeLoop(castle.Castle, student, teacher, tasks=castle.draw_levels(rng))

    train(student.model, optimizer, make_loop, steps=arguments.steps, folder=arguments.output, seed=arguments.seed)
    for name, player in (("teacher", teacher), ("student", student)):
        print(f"The {name} wins {castle.share_won(player):.0%} of the held-out levels")


if __name__ == "__main__":
    main()
