"""Prints how often the check stops right data, and how often it finds planted faults.

    cargo build --release && python tests/right/rates.py right planted

`right` and `planted` use the data beside this file, and the exit status is 1 if any of it is wrongly stopped.
A folder that fresh.py has made gives the false alarms on data that the thresholds were not chosen on.
"""

import argparse
import json
import random
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from plant import FAULTS, FIELDS, STUDENT, TEACHER, Row, each, in_a_third, load, rounded, strong_pair, stuck

HERE = Path(__file__).parent
SCIENCEWORLD = HERE.parents[1] / "examples/data/rollouts.jsonl"
# The rollouts that faults are planted in.
HOSTS = {
    "ScienceWorld": [SCIENCEWORLD],
    "sampled text": sorted(HERE.glob("free-text/smollm2-sampled*")),
    "greedy text": sorted(HERE.glob("free-text/*greedy*")),
    "T5": sorted(HERE.glob("made/*t5*")),
    "characters": sorted(HERE.glob("made/*-step-[28]00.*")),
    "formulas": [
        path for name in ("tool-calls", "react", "tables", "sums", "loops") for path in HERE.glob(f"made/*2-{name}.*")
    ],
}


def faults(binary: Path, *files: Path | str, rows: list[Row] | None = None) -> list[str]:
    """The faults that `check` finds in these files, where "-" stands for `rows`."""
    text = "".join(json.dumps({field: row.get(field) for field in FIELDS}) + "\n" for row in rows or [])
    done = subprocess.run([binary, "check", *files], input=text, capture_output=True, text=True, check=False)
    found = json.loads(done.stdout)["findings"]
    return [f"{finding['kind']}: {finding['places'][0]}" for finding in found if finding["fault"]]


def with_trials(path: Path) -> list[Path]:
    """A file of rollouts, and the file of its trials if there is one."""
    trials = path.with_name(path.name.replace("rollouts", "trials"))
    return [path, trials] if trials != path and trials.exists() else [path]


def variants(rows: list[Row], draw: random.Random) -> Iterator[tuple[str, list[Row]]]:
    """Right batches made from one file."""
    for name, ids in (("a task alone", FIELDS[:1]), ("a trajectory alone", FIELDS[:2])):
        ordered = sorted(rows, key=lambda row: [str(row[field]) for field in ids])
        for _, part in groupby(ordered, key=lambda row: [row[field] for field in ids]):
            yield name, list(part)
    yield "rounded to sixteenths, with many exact zeros", each(STUDENT, rounded)(each(TEACHER, rounded)(rows))
    short = [row for row in rows if len(row[STUDENT]) <= 400]
    for row in draw.sample(short, min(len(short), 3)):
        yield "with a response repeated 100 times", rows + stuck(row, 0)
        yield "the same, with values that drift by 30%", rows + stuck(row, 0.3)
    sure = {"trajectory": "sure", "mask": None, "token_ids": None, STUDENT: [0.0] * 40, TEACHER: [-0.004] * 40}
    yield "with one very confident response", [*rows, rows[0] | sure]


def false_alarms(binary: Path) -> int:
    """Prints a table for the bundled data, and returns the number of false alarms."""
    paths = [SCIENCEWORLD, *(path for path in sorted(HERE.rglob("*.jsonl.gz")) if "trials" not in path.name)]
    tried: Counter[str] = Counter()
    stopped: Counter[str] = Counter()

    def count(name: str, path: Path, found: list[str]) -> None:
        tried[name] += 1
        stopped[name] += bool(found)
        for fault in found:
            print(f"{path.name}, {name}: {fault}", file=sys.stderr)

    for path in paths:
        count("a file, with its trials", path, faults(binary, *with_trials(path)))
        for name, rows in variants(load(path), random.Random(0)):
            count(name, path, faults(binary, "-", rows=rows))
    print("| right data | batches | stopped |\n|---|---|---|")
    for name in tried:
        print(f"| {name} | {tried[name]:,} | {stopped[name]} |")
    return stopped.total()


def fresh_false_alarms(binary: Path, folder: Path) -> None:
    """Prints a table for each kind of model in the folder: as recorded, and then the rollouts without their ids."""
    print("| fresh right data | batches | stopped | stopped with no token ids, mask or lengths |\n|---|---|---|---|")
    for models in sorted(folder.iterdir()):
        paths = sorted(models.glob("*-rollouts.jsonl.gz"))
        recorded = [faults(binary, *with_trials(path)) for path in paths]
        bare = [faults(binary, "-", rows=[row | {"token_ids": None} for row in load(path)]) for path in paths]
        for path, found in zip(paths, recorded, strict=True):
            for fault in found:
                print(f"{path.name}: {fault}", file=sys.stderr)
        print(f"| {models.name} | {len(paths)} | {sum(map(bool, recorded))} | {sum(map(bool, bare))} |")


def hits(binary: Path) -> None:
    """Prints in how many files each fault is found: throughout, and then in a third of the tasks."""
    hosts = {name: [load(path) for path in paths] for name, paths in HOSTS.items()}
    strong = strong_pair(responses=32, tokens=860, seed=0)
    hosts["strong models"] = [strong, each(STUDENT, rounded)(each(TEACHER, rounded)(strong))]
    found: Counter[str] = Counter()
    print("| fault | " + " | ".join(f"{name} ({len(files)})" for name, files in hosts.items()) + " |")
    print("|---" * (1 + len(hosts)) + "|")
    for name, (plant, _, _) in FAULTS.items():
        cells = []
        for host, files in hosts.items():
            whole = sum(bool(faults(binary, "-", rows=plant(rows))) for rows in files)
            third = sum(bool(faults(binary, "-", rows=in_a_third(plant, rows))) for rows in files)
            cells.append(f"{whole}, {third}")
            found[host] += whole + third
        print(f"| {name} | {' | '.join(cells)} |")
    totals = [f"{found[host]} of {2 * len(FAULTS) * len(files)}" for host, files in hosts.items()]
    print(f"| all | {' | '.join(totals)} |")


def main() -> None:
    """Prints each table that is asked for."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--binary", type=Path, default=HERE.parents[1] / "target/release/frontier-opd")
    parser.add_argument("tables", nargs="+", help="right, planted, or a folder that fresh.py has made")
    args = parser.parse_args()
    alarms = 0
    for table in args.tables:
        if table == "right":
            alarms = false_alarms(args.binary)
        elif table == "planted":
            hits(args.binary)
        else:
            fresh_false_alarms(args.binary, Path(table))
        print()
    sys.exit(alarms > 0)


if __name__ == "__main__":
    main()
