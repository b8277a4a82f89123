"""Draws docs/performance.svg from the records in benches/records: one panel a record. Needs matplotlib."""

import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

ROOT = Path(__file__).resolve().parent.parent
OURS = "frontier-opd"
PEERS = {"triton": "#009e73", "torch.compile": "#0072b2", "numpy": "#56b4e9", "torch": "#e69f00"}


def draw(axes: Axes, record: dict[str, Any]) -> None:
    cases = record["peers"]
    for peer, colour in PEERS.items():
        timed = [(row, case["seconds"]) for row, case in enumerate(cases) if peer in case["seconds"]]
        if timed:
            ratios = [seconds[peer] / seconds[OURS] for _, seconds in timed]
            axes.scatter(ratios, [row for row, _ in timed], color=colour, label=peer, zorder=3)
    axes.axvline(1, color="black", label=OURS)
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 5, 10, 20, 50], ["1x", "2x", "5x", "10x", "20x", "50x"])
    axes.set_yticks(range(len(cases)), [case["case"] for case in cases])
    axes.set_ylim(len(cases) - 0.4, -0.6)
    axes.set_xlabel(f"The peer's time as a multiple of {OURS}'s")
    on_cpu = record["device"].startswith("cpu")
    axes.set_title(f"{record['cores']} cores of an {record['cpu']}: {record['device']}" if on_cpu else record["device"])
    axes.tick_params(labelbottom=True)
    axes.grid(color="0.9")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def main() -> None:
    records = [json.loads(path.read_text()) for path in sorted((ROOT / "benches/records").glob("*.json"))]
    records = [record for record in records if record["peers"]]
    plt.rcParams.update({"svg.hashsalt": OURS, "svg.fonttype": "none"})
    inches = [1.1 + 0.3 * len(record["peers"]) for record in records]
    figure, panels = plt.subplots(
        len(records), figsize=(9, sum(inches)), height_ratios=inches, sharex=True, squeeze=False, layout="constrained"
    )
    for axes, record in zip(panels[:, 0], records, strict=True):
        draw(axes, record)
    figure.savefig(ROOT / "docs/performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
