"""Compares five ways to train castle.py's student, at an equal budget of generated turns.

    pip install '.[transformers]' matplotlib scipy
    python examples/compare.py

The measure is the mean of the learning curve. Frontier-OPD is compared with each other method, paired by seed, and the
four intervals hold together with 95% confidence. docs/evidence.md has the result. If the script is stopped, the same
command carries on with the runs that are missing.
"""

from __future__ import annotations

import argparse
import copy
import json
import math
import multiprocessing
import random
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import castle
import futurebridge
import torch
from matplotlib.figure import Figure
from scipy import stats
from train import learn

from frontier_opd.loop import BridgeLoop, Options, RandomSelector
from frontier_opd.models import TransformersModel

Run = dict[str, Any]
OURS = "Frontier-OPD"
FIRST_SEED = 1000
EVALUATIONS = 10
CONFIDENCE = 0.95


def methods(seed: int) -> dict[str, Options]:
    """Return all that differs between the methods."""
    return {
        "plain distillation": Options(budget=0),
        "random frontier": Options(selector=RandomSelector(seed)),
        OURS: Options(),
        "no margin": Options(margin=-sys.float_info.max),
        "FutureBridge-OPD's rules": futurebridge.OPTIONS,
    }


def measure(student: TransformersModel, teacher: TransformersModel, options: Options, turns: int, seed: int) -> Run:
    """Train until `turns` turns are generated, those of trials included. Return the curve, and the run's totals.

    The student that is evaluated at a number of turns has learned from that many at most.
    """
    torch.manual_seed(seed)
    rng = random.Random(seed)
    optimizer = torch.optim.Adam(student.model.parameters(), lr=castle.LEARNING_RATE)
    due = [turns * number // EVALUATIONS for number in range(EVALUATIONS + 1)]
    curve: list[dict[str, float]] = []
    totals: Counter[str] = Counter()
    while True:
        result = BridgeLoop(castle.Castle, student, teacher, tasks=castle.draw_levels(rng), options=options).run()
        for name, value in result.metrics().items():
            if name.startswith(("spent/", "verdicts/")) or name in ("pool/student", "pool/bridge"):
                totals[name] += int(value)
        if passed := [mark for mark in due[len(curve) :] if mark < totals["spent/total"]]:
            success = castle.share_won(student)
            curve += [{"turns": mark, "success": success} for mark in passed]
        if len(curve) == len(due):
            return {"seed": seed, "curve": curve, "totals": totals}
        learn(student.model, optimizer, result.pool, rng)


def run_seed(seed: int, turns: int, folder: Path) -> dict[str, Run]:
    """Train each method from the same two models. A run that `folder` already holds is read from there."""
    torch.set_num_threads(1)  # The models are too small to gain from more.
    path = folder / f"turns-{turns}-seed-{seed}.json"
    runs: dict[str, Run] = json.loads(path.read_text()) if path.exists() else {}
    missing = {method: options for method, options in methods(seed).items() if method not in runs}
    if missing:
        teacher, student = castle.make_teacher(seed), castle.make_student(seed)
        untrained = copy.deepcopy(student.model.state_dict())
    for method, options in missing.items():
        student.model.load_state_dict(untrained)
        runs[method] = measure(student, teacher, options, turns, seed)
        # The file takes its name only when it is whole, so a kill never leaves half of one.
        path.with_suffix(".partial").write_text(json.dumps(runs))
        path.with_suffix(".partial").replace(path)
        print(f"seed {seed}: {method}", flush=True)
    return runs


def curve_mean(run: Run) -> float:
    """Return the mean share of levels won. The first point is left out, because no method has trained by then."""
    return float(mean(point["success"] for point in run["curve"][1:]))


def interval(differences: list[float], comparisons: int) -> tuple[float, float]:
    """Return Student's t interval of the mean, widened by Bonferroni's rule for this many comparisons."""
    tail = (1 - CONFIDENCE) / comparisons / 2
    reach = stats.t.isf(tail, len(differences) - 1) * stdev(differences) / math.sqrt(len(differences))
    return mean(differences) - reach, mean(differences) + reach


def table(runs: dict[str, list[Run]]) -> str:
    """Return each method's mean and standard deviation over the seeds, and how far Frontier-OPD is ahead of it."""
    lines = [f"| method | mean of the curve | {OURS}'s lead | its interval |", "|---|---|---|---|"]
    for method, seeds in runs.items():
        means = [curve_mean(run) for run in seeds]
        cells = [method, f"{mean(means):.3f} ± {stdev(means):.3f}", "", ""]
        if method != OURS:
            leads = [curve_mean(ours) - theirs for ours, theirs in zip(runs[OURS], means, strict=True)]
            low, high = interval(leads, comparisons=len(runs) - 1)
            cells[2:] = f"{mean(leads):+.3f}", f"{low:+.3f} to {high:+.3f}"
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def draw(runs: dict[str, list[Run]], path: Path) -> None:
    """Draw each method's learning curve, as the mean over the seeds."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    colors = ("#555555", "#e69f00", "#0072b2", "#009e73", "#cc79a7")
    for (method, seeds), color, marker in zip(runs.items(), colors, "os^Dv", strict=True):
        at_each_mark = list(zip(*(run["curve"] for run in seeds), strict=True))
        turns = [points[0]["turns"] for points in at_each_mark]
        success = [mean(point["success"] for point in points) for points in at_each_mark]
        axes.plot(turns, success, color=color, marker=marker, label=method)
    axes.set(xlabel="turns generated, trials included", ylabel="share of held-out levels won", ylim=(-0.02, 1.02))
    axes.legend()
    figure.savefig(path)


def main() -> None:
    """Train each method on each seed, and write the runs and the chart."""
    parser = argparse.ArgumentParser(
        description="Compare five ways to train a tiny student on a text game.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--seeds", type=int, default=20, help=f"how many, from {FIRST_SEED}")
    parser.add_argument("--turns", type=int, default=20_000, help="the turns that each run may generate")
    parser.add_argument("--processes", type=int, default=2, help="how many seeds to run at once")
    parser.add_argument("--output", type=Path, default="compare-run", help="the folder for the runs and the chart")
    arguments = parser.parse_args()
    if arguments.seeds < 2 or arguments.turns < EVALUATIONS or arguments.processes < 1:
        parser.error(f"give at least 2 seeds, {EVALUATIONS} turns and 1 process")
    output: Path = arguments.output
    output.mkdir(parents=True, exist_ok=True)

    seeds = range(FIRST_SEED, FIRST_SEED + arguments.seeds)
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn")) as processes:
        by_seed = list(processes.map(partial(run_seed, turns=arguments.turns, folder=output), seeds))
    runs = {method: [of_seed[method] for of_seed in by_seed] for method in methods(FIRST_SEED)}
    (output / "runs.json").write_text(json.dumps(runs))
    draw(runs, output / "chart.png")
    print(f"{table(runs)}\nIn {output}: chart.png, runs.json")


if __name__ == "__main__":
    main()
