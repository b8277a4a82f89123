"""Times JSON Lines to frontier: `frontier-opd select` beside Python's json module plus torch.

    cargo build --release && python benches/jsonl.py

Writes about 1.1 GB of seeded rollouts to a temporary folder, checks that both programs choose the same states,
and prints the medians of five alternating runs. Needs numpy and torch, and Linux for the memory figure.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean, median

import numpy as np
import torch

TOKENS, TRAJECTORIES, TURNS = 512, 4, 30
Frontier = list[tuple[str, str, float]]


def write_rollouts(path: Path, size: int) -> None:
    """Writes whole tasks until the file has `size` bytes: f32 log-probs as json.dumps prints them, 17 digits each."""
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        task = 0
        while file.tell() < size:
            for row in range(TRAJECTORIES * TURNS):
                # Most tokens are nearly certain, and a few are very unlikely.
                student = -np.exp(rng.normal(-1.5, 2.0, TOKENS)).clip(max=30).astype(np.float32)
                teacher = student * np.exp(rng.normal(0.1, 0.5, TOKENS)).astype(np.float32)
                response = {
                    "task": f"task-{task}",
                    "trajectory": row // TURNS,
                    "turn": row % TURNS,
                    "state": f"state-{rng.integers(40)}",
                    "valid_actions": True,
                    "replayable_prefix": True,
                    "remaining_turns": TURNS - row % TURNS,
                    "mask": (rng.random(TOKENS) > 0.05).astype(int).tolist(),
                    "student_logp": student.tolist(),
                    "teacher_logp": teacher.tolist(),
                }
                file.write(json.dumps(response) + "\n")
            task += 1


def select_in_python(path: Path) -> Frontier:
    """What a user would write, with no checks: a line at a time, in batches of 1,024 for torch."""
    visits: dict[str, dict[str, dict[int, list[float]]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    with path.open("rb") as file:
        while rows := [json.loads(line) for _, line in zip(range(1024), file, strict=False)]:
            student, teacher, mask = (
                torch.tensor([row[name] for row in rows], dtype=torch.float32)
                for name in ("student_logp", "teacher_logp", "mask")
            )
            scores = ((student - teacher) * mask).sum(1) / mask.sum(1)
            for row, score in zip(rows, scores.tolist(), strict=True):
                if row["valid_actions"] and row["replayable_prefix"] and row["remaining_turns"] >= 4:
                    visits[row["task"]][row["state"]][row["trajectory"]].append(score)
    frontier = []
    for task, states in visits.items():
        means = [(task, state, fmean(map(fmean, by_trajectory.values()))) for state, by_trajectory in states.items()]
        frontier += sorted(means, key=lambda entry: -entry[2])[:4]
    return frontier


def select_with_cli(binary: Path, path: Path, threads: int | None = None) -> tuple[float, Frontier]:
    """Seconds for the whole process, and its result."""
    environment = os.environ | ({"RAYON_NUM_THREADS": str(threads)} if threads else {})
    start = time.perf_counter()
    done = subprocess.run([binary, "select", path], capture_output=True, check=True, env=environment)
    seconds = time.perf_counter() - start
    return seconds, [(row["task"], row["state"], row["score"]) for row in map(json.loads, done.stdout.splitlines())]


def peak_megabytes(binary: Path, path: Path) -> float:
    """Asks a small process to start the command, since a child's peak counts the memory of its parent."""
    launcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], capture_output=True, check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return int(subprocess.check_output([sys.executable, "-S", "-c", launcher, binary, "select", path])) * 1024 / 1e6


def main() -> None:
    """Runs the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--binary", type=Path, default=Path(__file__).parents[1] / "target/release/frontier-opd")
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="keep the files here, and use them again")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        small, large = (
            (args.folder or Path(temporary)) / f"{name}-{args.megabytes}.jsonl" for name in ("tenth", "whole")
        )
        for path, size in ((small, args.megabytes * 10**5), (large, args.megabytes * 10**6)):
            if not path.exists():
                write_rollouts(path, size)
        times: dict[str, list[float]] = defaultdict(list)
        for _ in range(args.rounds):
            start = time.perf_counter()
            expected = select_in_python(large)
            times["json + torch"].append(time.perf_counter() - start)
            for name, path, threads in [
                ("select", large, None),
                ("one thread", large, 1),
                ("a tenth", small, None),
            ]:
                seconds, found = select_with_cli(args.binary, path, threads)
                times[name].append(seconds)
                for ours, theirs in zip(found, expected, strict=path == large):
                    if ours[:2] != theirs[:2] or not abs(ours[2] - theirs[2]) < 1e-5:
                        sys.exit(f"the results differ: {ours} and {theirs}")
        typical = {name: median(seconds) for name, seconds in times.items()}
        size, tenth = large.stat().st_size, small.stat().st_size
        versions = f"Python {platform.python_version()}, torch {torch.__version__}"
        print(f"{size / 1e6:.0f} MB, {os.cpu_count()} cores, {versions}")
        for name in ("json + torch", "select", "one thread"):
            ratio = typical["json + torch"] / typical[name]
            print(f"{name:<14}{typical[name]:7.2f} s {size / typical[name] / 1e6:7.0f} MB/s {ratio:6.1f}x")
        print(f"peak memory of select: {peak_megabytes(args.binary, large):.0f} MB")
        print(f"{size / tenth:.2f} times the input takes {typical['select'] / typical['a tenth']:.2f} times the time")


if __name__ == "__main__":
    main()
