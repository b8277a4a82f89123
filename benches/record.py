"""Measures the published CPU figures, each the median of five runs.

    python benches/record.py LEVEL CPU

Writes benches/records/LEVEL.json, and then, from every level's record, the figures of docs/performance.md and its
chart. Needs release builds of the `frontier-opd` command and of the Python package, and a quiet machine.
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
# For each instruction set: its name on the page, and the environment that holds the peers to it.
LEVELS = {
    "avx2": (
        "AVX2",
        {
            "ATEN_CPU_CAPABILITY": "avx2",
            "TORCHINDUCTOR_CPP_MARCH": "x86-64-v3",
            "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
        },
    ),
    "avx512": ("AVX-512", {}),
}
PEERS = ["torch.compile", "torch", "numpy"]
BESIDE_PEERS = ["120x512 ragged", "65536x512 ragged", "65536x512 bf16", "256x151936 logits bf16"]
BESIDE_A_READ = [
    "65536x512",
    "65536x512 ragged",
    "65536x512 bf16",
    "4096x8192 quarter",
    "1048576x32",
    "65536x512 ragged packed",
    "1048576x63 ragged packed",
    "2097152x31 ragged packed",
    "256x151936 logits bf16",
]


def output_of(*command: str, environment: dict[str, str] | None = None) -> str:
    variables = os.environ | (environment or {})
    return subprocess.check_output(command, text=True, cwd=ROOT, env=variables).strip()


def rows_of(*command: str, environment: dict[str, str] | None = None) -> list[Row]:
    return [json.loads(line) for line in output_of(*command, environment=environment).splitlines()]


def share(row: Row) -> float:
    return float(row["baseline_seconds"] / row["seconds"])


def record_path(level: str) -> Path:
    return ROOT / f"benches/records/{level}.json"


def measure(level: str, cpu: str) -> Row:
    runs = [rows_of("frontier-opd", "bench", "--simd", level, *BESIDE_A_READ) for _ in range(RUNS)]
    held = {"FRONTIER_OPD_SIMD": level} | LEVELS[level][1]
    return {
        "device": f"cpu ({level})",
        "date": str(date.today()),
        "commit": output_of("git", "describe", "--always", "--dirty"),
        "cpu": cpu,
        "cores": len(os.sched_getaffinity(0)),
        "versions": ", ".join(f"{name} {version(name)}" for name in ["numpy", "torch"]),
        "runs": RUNS,
        "bench": [
            sorted(case, key=share)[RUNS // 2] | {"shares": sorted(round(share(run), 3) for run in case)}
            for case in zip(*runs, strict=True)
        ],
        "peers": rows_of(sys.executable, "benches/peers.py", "--runs", str(RUNS), *BESIDE_PEERS, environment=held),
    }


def milliseconds(each_level: Iterable[float]) -> str:
    return "/".join(f"{seconds * 1e3:.3f}" if seconds < 1e-3 else f"{seconds * 1e3:.1f}" for seconds in each_level)


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    heading, *lines = (f"| {' | '.join(row)} |" for row in [header, *rows])
    return "\n".join([heading, "|" + "---|" * len(header), *lines])


def peers_row(rows: tuple[Row, ...]) -> list[str]:
    """One case's line of the table, from its row in each level's record. A cell has a figure for each level."""
    levels = [row["seconds"] for row in rows]
    cells = [f"`{rows[0]['case']}`", milliseconds(seconds[OURS] for seconds in levels)]
    for peer in PEERS:
        cells.append("/".join(f"{seconds[peer] / seconds[OURS]:.1f}" for seconds in levels if peer in seconds))
    return cells


def read_row(rows: tuple[Row, ...]) -> list[str]:
    """The same beside the read, where each level's share has a cell of its own."""
    shares = [f"{share(row):.0%} ({100 * row['shares'][0]:.0f}-{100 * row['shares'][-1]:.0f})" for row in rows]
    return [f"`{rows[0]['case']}`", milliseconds(row["seconds"] for row in rows), *shares]


def machine_row(level: str, record: Row) -> list[str]:
    link = f"[{LEVELS[level][0]}](../benches/records/{level}.json)"
    return [link, f"{record['cores']} cores of an {record['cpu']}", record["commit"], record["versions"]]


def publish() -> None:
    """Rewrites the paragraph after each `<!-- key -->` line of the page."""
    records = {level: json.loads(record_path(level).read_text()) for level in LEVELS}
    titles = [LEVELS[level][0] for level in records]
    paragraphs = {
        "machine": table(["record", "machine", "commit", "peers"], map(machine_row, records, records.values())),
        "peers": table(
            ["case", "ms", *PEERS],
            map(peers_row, zip(*(record["peers"] for record in records.values()), strict=True)),
        ),
        "read": table(
            ["case", "ms", *titles],
            map(read_row, zip(*(record["bench"] for record in records.values()), strict=True)),
        ),
    }
    page = ROOT / "docs/performance.md"
    marked = re.compile(r"(<!-- (\w+) -->\n\n)(?:.+\n)+")
    page.write_text(marked.sub(lambda found: f"{found[1]}{paragraphs[found[2]]}\n", page.read_text()))
    chart.main()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("level", choices=LEVELS, help="the instruction set")
    parser.add_argument("cpu", help="the processor's name, such as 'AMD EPYC (Zen 3)'")
    args = parser.parse_args()
    record_path(args.level).write_text(json.dumps(measure(args.level, args.cpu), indent=1) + "\n")
    publish()


if __name__ == "__main__":
    main()
