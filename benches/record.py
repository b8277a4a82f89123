"""Measures the published CPU figures, each the median of five runs.

    python benches/record.py NAME

Writes benches/records/NAME.json, and from it the figures of docs/performance.md and its chart. Needs release builds of
the `frontier-opd` command and of the Python package, and a quiet machine for about ten minutes.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

import chart

ROOT, OURS, RUNS = chart.ROOT, chart.OURS, 5
Row = dict[str, Any]
BESIDE_PEERS = [
    "120x512 f32 ragged",
    "1920x512 f32 ragged",
    "65536x512 f32 ragged",
    "65536x512 bf16",
    "65536x512 mixed",
    "1048576x32 f32",
    "1048576x32 f32 skewed",
    "256x151936 logits bf16",
]
BESIDE_A_READ = [
    "2097152x31 f32 ragged packed",
    "1048576x63 f32 ragged packed",
    "65536x512 f32 ragged packed",
    "1048576x16 f32 skewed",
    "65536x512 f32 skewed",
    "1048576x32 f32",
    "1048576x32 f32 ragged lengths",
    *(f"65536x512 {words}" for words in ["f32", "bf16", "mixed", "f32 i64", "f32 ragged", "f32 holed", "f32 gaps"]),
    "4096x8192 f32 quarter",
    "256x151936 logits bf16",
]


def output_of(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, cwd=ROOT).stdout.strip()


def rows_of(*command: str) -> list[Row]:
    return [json.loads(line) for line in output_of(*command).splitlines()]


def share(row: Row) -> float:
    return float(row["baseline_seconds"] / row["seconds"])


def measure() -> Row:
    runs = [rows_of("frontier-opd", "bench", *BESIDE_A_READ) for _ in range(RUNS)]
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "device": rows_of("frontier-opd", "diagnostic")[0]["device"],
        "date": str(date.today()),
        "commit": output_of("git", "describe", "--always", "--dirty"),
        "cpu": cpu[1] if cpu else os.uname().machine,
        "cores": len(os.sched_getaffinity(0)),
        "versions": ", ".join(f"{name} {version(name)}" for name in ["numpy", "torch"]),
        "runs": RUNS,
        "bench": [
            sorted(case, key=share)[RUNS // 2] | {"shares": sorted(round(share(run), 3) for run in case)}
            for case in zip(*runs, strict=True)
        ],
        "peers": rows_of(sys.executable, "benches/peers.py", "--runs", str(RUNS), *BESIDE_PEERS),
    }


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def peers_row(row: Row) -> list[str]:
    seconds = row["seconds"]
    peers = ["torch.compile", "torch", "numpy"]
    ratios = [f"{seconds[peer] / seconds[OURS]:.1f}" if peer in seconds else "" for peer in peers]
    return [f"`{row['case']}`", duration(seconds[OURS]), *ratios]


def read_row(row: Row) -> list[str]:
    spread, rate = f"{row['shares'][0]:.0%} to {row['shares'][-1]:.0%}", row["bytes"] / row["baseline_seconds"] / 1e9
    return [f"`{row['case']}`", duration(row["seconds"]), f"{share(row):.0%}", spread, f"{rate:.0f} GB/s"]


def publish(name: str, record: Row) -> None:
    """Rewrites the paragraph after each `<!-- key -->` line of the page."""
    paragraphs = {
        "machine": f"The figures are from [this record](../benches/records/{name}.json): {record['cores']} cores of an "
        f"{record['cpu']}, `{record['device']}`, {record['versions']}.",
        "peers": table(
            ["case", "Python call", "times as fast as torch.compile", "as torch", "as numpy"],
            map(peers_row, record["peers"]),
        ),
        "read": table(
            ["case", "time", "share of the read", "over the runs", "the read"], map(read_row, record["bench"])
        ),
    }
    page = ROOT / "docs/performance.md"
    marked = re.compile(r"(<!-- (\w+) -->\n\n)(?:.+\n)+")
    page.write_text(marked.sub(lambda found: f"{found[1]}{paragraphs[found[2]]}\n", page.read_text()))
    chart.main()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", help="the record's name, such as epyc-zen5-2-cores")
    name, record = parser.parse_args().name, measure()
    (ROOT / f"benches/records/{name}.json").write_text(json.dumps(record, indent=1) + "\n")
    publish(name, record)


if __name__ == "__main__":
    main()
