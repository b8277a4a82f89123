"""Measures the published CPU figures, each the median of five runs.

    python benches/record.py NAME

Writes benches/records/NAME-avx2.json and NAME-avx512.json, and from them the figures of docs/performance.md and its
chart. Needs release builds of the `frontier-opd` command and of the Python package, and a quiet machine with AVX-512.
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


def measure(level: str) -> Row:
    runs = [rows_of("frontier-opd", "bench", "--simd", level, *BESIDE_A_READ) for _ in range(RUNS)]
    held = {"FRONTIER_OPD_SIMD": level} | LEVELS[level][1]
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "device": f"cpu ({level})",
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


def publish(name: str, records: dict[str, Row]) -> None:
    """Rewrites the paragraph after each `<!-- key -->` line of the page."""
    titles = [LEVELS[level][0] for level in records]
    links = [f"[{LEVELS[level][0]}](../benches/records/{name}-{level}.json)" for level in records]
    machine = next(iter(records.values()))
    paragraphs = {
        "machine": f"The records for {' and '.join(links)} are from {machine['cores']} cores of an {machine['cpu']}, "
        f"with {machine['versions']}.",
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
    parser.add_argument("name", help="the machine's name, such as epyc-zen5-2-cores")
    name = parser.parse_args().name
    records = {level: measure(level) for level in LEVELS}
    for level, record in records.items():
        (ROOT / f"benches/records/{name}-{level}.json").write_text(json.dumps(record, indent=1) + "\n")
    publish(name, records)


if __name__ == "__main__":
    main()
