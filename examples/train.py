"""Trains a tiny student on a text game with Frontier-OPD, and draws its learning curve. Nothing is downloaded.

    pip install '.[transformers]' matplotlib tqdm
    python examples/train.py

The game and the models are in castle.py. This file is the whole cycle: play, batch the pool, update, evaluate.
"""

from __future__ import annotations

import argparse
import json
import random
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import torch
from castle import Castle, make_student, make_teacher
from matplotlib.figure import Figure
from tqdm import tqdm

from frontier_opd.loop import BridgeLoop, LoopResult, Options
from frontier_opd.models import TransformersModel
from frontier_opd.torch import collate, opd_loss

TURNS = 20_000
TASKS_PER_STEP = 4
ROWS_PER_UPDATE = 128
LEARNING_RATE = 3e-3
EVALUATIONS = 10
HELD_OUT = range(64)
"""The levels of the evaluation, which training never draws."""


def update(model: Any, optimizer: torch.optim.Optimizer, pool: list[dict[str, Any]], rng: random.Random) -> None:
    """Train on each row of the pool once."""
    rows = rng.sample(pool, len(pool))
    updates = -(-len(rows) // ROWS_PER_UPDATE)
    for number in range(updates):
        batch = collate(rows[number::updates])
        logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False).logits
        logp = logits.log_softmax(dim=-1).gather(-1, batch["target_ids"][..., None])[..., 0]
        loss = opd_loss(logp, batch["old_logp"], batch["teacher_logp"], batch["mask"])
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def evaluate(player: TransformersModel) -> dict[str, float]:
    """Play each held-out level once, and return the share that were won and the share of their rooms passed."""
    options = Options(trajectories=1, batch_size=len(HELD_OUT))
    metrics = BridgeLoop(Castle, player, None, tasks=HELD_OUT, options=options).run().metrics()
    return {"success": metrics["rollouts/success"], "reward": metrics["rollouts/reward"]}


def train(
    student: TransformersModel,
    teacher: TransformersModel,
    options: Options,
    turns: int,
    seed: int,
    on_step: Callable[[int, LoopResult], object],
) -> Iterator[dict[str, float]]:
    """Train until `turns` turns are generated, those of trials included, and yield evenly spaced evaluations.

    The student that is evaluated at a number of turns has learned from that many at most.
    """
    torch.manual_seed(seed)
    rng = random.Random(seed)
    optimizer = torch.optim.Adam(student.model.parameters(), lr=LEARNING_RATE)
    due = [turns * number // EVALUATIONS for number in range(EVALUATIONS + 1)]
    spent = 0
    for step in count():
        tasks = rng.sample(range(HELD_OUT.stop, 10**9), TASKS_PER_STEP)
        result = BridgeLoop(Castle, student, teacher, tasks=tasks, options=options).run()
        on_step(step, result)
        spent += int(result.metrics()["spent/total"])
        if passed := [mark for mark in due if mark < spent]:
            evaluation, due = evaluate(student), due[len(passed) :]
            yield from ({"turns": mark, **evaluation} for mark in passed)
        if not due:
            return
        update(student.model, optimizer, result.pool, rng)


def draw(curve: list[dict[str, float]], path: Path) -> None:
    """Write the learning curve as a picture."""
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, label in (("success", "levels won"), ("reward", "rooms passed")):
        axes.plot([point["turns"] for point in curve], [point[name] for point in curve], marker="o", label=label)
    axes.set(xlabel="turns generated", ylabel="share, on held-out levels", ylim=(-0.02, 1.02))
    axes.legend()
    figure.savefig(path)


def parse_arguments(parser: argparse.ArgumentParser, output: str) -> argparse.Namespace:
    """Add the budget and the output folder to `parser`, read the command line, and make that folder."""
    parser.add_argument("--turns", type=int, default=TURNS, help="the turns to generate (default: %(default)s)")
    parser.add_argument("--output", type=Path, default=output, help="a new or empty folder (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.turns < EVALUATIONS:
        parser.error(f"--turns must be {EVALUATIONS} or more")
    if arguments.output.exists() and (not arguments.output.is_dir() or any(arguments.output.iterdir())):
        parser.error(f"{arguments.output} is in use; give another --output")
    arguments.output.mkdir(parents=True, exist_ok=True)
    return arguments


def main() -> None:
    """Make the models, train, and write the curve."""
    parser = argparse.ArgumentParser(description="Train a tiny student on a text game.")
    parser.add_argument("--seed", type=int, default=0, help="of the models, levels and sampling (default: %(default)s)")
    arguments = parse_arguments(parser, "train-run")
    output: Path = arguments.output
    torch.set_num_threads(1)  # The models are too small to gain from more.
    print("Cloning a teacher and a student from the expert", flush=True)
    teacher, student = make_teacher(arguments.seed), make_student(arguments.seed)
    print(f"The teacher wins {evaluate(teacher)['success']:.0%} of the held-out levels", flush=True)
    curve = []
    with tqdm(total=arguments.turns, unit="turn") as bar, (output / "metrics.jsonl").open("w") as log:

        def on_step(step: int, result: LoopResult) -> None:
            result.save(output / f"step-{step:03}")
            metrics = result.metrics()
            print(json.dumps({"step": step, **metrics}), file=log, flush=True)
            bar.update(min(metrics["spent/total"], bar.total - bar.n))

        for point in train(student, teacher, Options(), arguments.turns, arguments.seed, on_step):
            curve.append(point)
            bar.write(
                f"{point['turns']:>7} turns: wins {point['success']:4.0%}, passes {point['reward']:4.0%} of rooms"
            )
    (output / "curve.json").write_text(json.dumps(curve, indent=1))
    draw(curve, output / "curve.png")
    print(f"In {output}: curve.png, curve.json, and each step's metrics.jsonl and folder")
    print(f"To look into the run: frontier-opd report {output}/step-*/ --text -o run.html")


if __name__ == "__main__":
    main()
