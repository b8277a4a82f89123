"""Compares plain distillation, a random frontier and Frontier-OPD on train.py's game, at an equal budget of turns.

    python examples/compare.py

docs/evidence.md has the result.
"""

from __future__ import annotations

import argparse
import copy
import json
from collections import Counter
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import torch
from castle import make_student, make_teacher
from matplotlib.figure import Figure
from tqdm import tqdm
from train import parse_arguments, train

from frontier_opd.loop import LoopResult, Options, RandomSelector
from frontier_opd.models import TransformersModel

Run = dict[str, Any]
PLAIN = "plain distillation"


def arms(seed: int) -> dict[str, Options]:
    """Return all that differs between the methods."""
    return {
        PLAIN: Options(budget=0),
        "random frontier": Options(selector=RandomSelector(seed)),
        "Frontier-OPD": Options(),
    }


def measure(student: TransformersModel, teacher: TransformersModel, options: Options, turns: int, seed: int) -> Run:
    """Train the student, and return its curve with the run's totals of turns, verdicts and pool rows."""
    totals: Counter[str] = Counter()

    def add_up(step: int, result: LoopResult) -> None:
        for name, value in result.metrics().items():
            if name.startswith(("spent/", "verdicts/")) or name in ("pool/student", "pool/bridge"):
                totals[name] += int(value)

    return {"curve": list(train(student, teacher, options, turns, seed, add_up)), "totals": totals}


def table(runs: dict[str, list[Run]]) -> str:
    """Return each method's share of levels won, as the mean and the standard deviation over the seeds."""

    def spread(values: list[float]) -> str:
        return f"{mean(values):.2f} ± {stdev(values):.2f}"

    def against_plain(values: dict[str, list[float]], arm: str) -> str:
        return "" if arm == PLAIN else spread([a - b for a, b in zip(values[arm], values[PLAIN], strict=True)])

    final = {arm: [run["curve"][-1]["success"] for run in runs[arm]] for arm in runs}
    overall = {arm: [mean(point["success"] for point in run["curve"][1:]) for run in runs[arm]] for arm in runs}
    lines = ["| method | at the end | minus plain | mean of the curve | minus plain |", "|---|---|---|---|---|"]
    for arm in runs:
        cells = [arm, spread(final[arm]), against_plain(final, arm), spread(overall[arm]), against_plain(overall, arm)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def draw(runs: dict[str, list[Run]], path: Path) -> None:
    """Draw each seed as a thin line, and each method's mean as a thick one."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (arm, seeds), color in zip(runs.items(), ("#555555", "#e69f00", "#0072b2"), strict=True):
        turns = [point["turns"] for point in seeds[0]["curve"]]
        curves = [[point["success"] for point in run["curve"]] for run in seeds]
        for curve in curves:
            axes.plot(turns, curve, color=color, linewidth=0.7, alpha=0.4)
        axes.plot(turns, list(map(mean, zip(*curves, strict=True))), color=color, linewidth=2.5, marker="o", label=arm)
    axes.set(xlabel="turns generated, trials included", ylabel="share of held-out levels won", ylim=(-0.02, 1.02))
    axes.legend()
    figure.savefig(path)


def main() -> None:
    """Train each method from the same models for each seed, and write the runs and the chart."""
    parser = argparse.ArgumentParser(description="Compare three ways to train a tiny student on a text game.")
    parser.add_argument("--seeds", type=int, default=5, help="how many, from 0 (default: %(default)s)")
    arguments = parse_arguments(parser, "compare-run")
    if arguments.seeds < 2:
        parser.error("a spread needs --seeds of 2 or more")
    torch.set_num_threads(1)  # The models are too small to gain from more.
    runs: dict[str, list[Run]] = {arm: [] for arm in arms(0)}
    with tqdm(total=arguments.seeds * len(runs), unit="run") as bar:
        for seed in range(arguments.seeds):
            teacher, student = make_teacher(seed), make_student(seed)
            start = copy.deepcopy(student.model.state_dict())
            for arm, options in arms(seed).items():
                student.model.load_state_dict(start)
                runs[arm].append({"seed": seed, **measure(student, teacher, options, arguments.turns, seed)})
                (arguments.output / "runs.json").write_text(json.dumps(runs))
                bar.update()
    draw(runs, arguments.output / "chart.png")
    print(f"{table(runs)}\nIn {arguments.output}: chart.png, runs.json")


if __name__ == "__main__":
    main()
