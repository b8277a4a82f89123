"""Times Parquet to frontier: `frontier-opd select` beside pyarrow's read and the plain formula in NumPy.

    cargo build --release && python benches/parquet.py

Writes seeded rollouts with pyarrow's defaults to a temporary folder, checks that both programs give the same scores,
and prints the medians of five alternating runs. The peer's time leaves out starting Python. Needs numpy and pyarrow.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

TRAJECTORIES, TURNS = 4, 30
Frontier = list[tuple[str, str, float]]


def write_rollouts(path: Path, tokens: int, mean_length: int) -> int:
    """Writes whole tasks with about this many tokens in all, in responses of skewed lengths. Returns the rows."""
    rng = np.random.default_rng(0)
    rows = np.arange(max(1, tokens // mean_length // (TRAJECTORIES * TURNS)) * TRAJECTORIES * TURNS)
    offsets = np.r_[0, np.cumsum(2 + (rng.lognormal(-0.5, 1.0, len(rows)) * (mean_length - 2)).astype(np.int32))]
    student = -np.exp(2 * rng.standard_normal(offsets[-1], np.float32) - 1.5).clip(max=30)
    teacher = student * np.exp(0.5 * rng.standard_normal(offsets[-1], np.float32) + 0.1)
    mask = rng.random(offsets[-1], np.float32) > 0.05
    mask[offsets[:-1]] = True
    lists = {"mask": mask, "student_logp": student, "teacher_logp": teacher}
    columns = {
        "task": [f"task-{task}" for task in rows // (TRAJECTORIES * TURNS)],
        "trajectory": rows // TURNS % TRAJECTORIES,
        "turn": rows % TURNS,
        "state": [f"state-{state}" for state in rng.integers(40, size=len(rows))],
        "valid_actions": rows >= 0,
        "replayable_prefix": rows >= 0,
        "remaining_turns": TURNS - rows % TURNS,
    }
    pq.write_table(pa.table(columns | {name: pa.ListArray.from_arrays(offsets, lists[name]) for name in lists}), path)
    return len(rows)


def select_in_python(path: Path) -> Frontier:
    """What a user would write, with no checks. pyarrow reads on all cores, and groups the visits."""
    table = pq.read_table(path)
    scores = []
    for batch in table.to_batches():
        student, teacher, mask = (
            batch[name].flatten().to_numpy(zero_copy_only=False) for name in ("student_logp", "teacher_logp", "mask")
        )
        starts = batch["mask"].offsets.to_numpy()[:-1] - batch["mask"].offsets[0].as_py()
        scores.append(
            np.add.reduceat((student - teacher) * mask, starts) / np.add.reduceat(mask, starts, dtype=np.int32)
        )
    eligible = table["valid_actions"].to_numpy() & table["replayable_prefix"].to_numpy()
    visits = table.select(["task", "state", "trajectory"]).append_column("score", [np.concatenate(scores)])
    visits = visits.filter(eligible & (table["remaining_turns"].to_numpy() >= 4))
    by_trajectory = visits.group_by(["task", "state", "trajectory"]).aggregate([("score", "mean")])
    by_state = by_trajectory.group_by(["task", "state"]).aggregate([("score_mean", "mean")])
    ranked = defaultdict(list)
    for task, state, score in zip(
        *by_state.sort_by([("score_mean_mean", "descending")]).to_pydict().values(), strict=True
    ):
        ranked[task].append((task, state, score))
    return [state for states in ranked.values() for state in states[:4]]


def select_with_cli(binary: Path, path: Path) -> bytes:
    """The command's output."""
    return subprocess.run([binary, "select", path], capture_output=True, check=True).stdout


def main() -> None:
    """Runs the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--binary", type=Path, default=Path(__file__).parents[1] / "target/release/frontier-opd")
    parser.add_argument("--tokens", type=int, default=25_000_000)
    args = parser.parse_args()
    pa.set_cpu_count(os.cpu_count())
    print(f"{args.tokens:,} tokens, {os.cpu_count()} cores, pyarrow {pa.__version__}")
    for mean_length in (512, 32):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rollouts.parquet")
            rows = write_rollouts(path, args.tokens, mean_length)
            peer_seconds, our_seconds = [], []
            for _ in range(5):
                start = time.perf_counter()
                expected = select_in_python(path)
                middle = time.perf_counter()
                output = select_with_cli(args.binary, path)
                peer_seconds.append(middle - start)
                our_seconds.append(time.perf_counter() - middle)
        # Float32 sums can swap two states whose scores nearly tie, so the scores are compared, rank by rank.
        found = sorted((row["task"], row["score"]) for row in map(json.loads, output.splitlines()))
        for ours, (task, score) in zip(found, sorted((task, score) for task, _, score in expected), strict=True):
            if ours[0] != task or not abs(ours[1] - score) < 1e-4:
                sys.exit(f"the results differ: {ours} and {(task, score)}")
        peer, ours = median(peer_seconds), median(our_seconds)
        print(
            f"{rows:>8,} responses of {mean_length:>3}: pyarrow {peer:.3f} s, select {ours:.3f} s, {peer / ours:.2f}x"
        )


if __name__ == "__main__":
    main()
