"""What the loop returns and saves."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from .folder import LISTS, Folder
from .metrics import metrics
from .options import other_setting
from .plain import Row


@dataclass(frozen=True)
class Spent:
    """Generated turns, by what became of them. A replay generates none."""

    rollouts: int
    """Collecting rollouts. 0 where they were given."""
    accepted: int
    """The bridges and continuations of accepted trials."""
    rejected: int
    """The bridges and continuations of rejected trials."""
    unfinished: int
    """Trials that an exception interrupted."""

    @classmethod
    def of(cls, rollouts: int, trials: Sequence[int], verdicts: Sequence[Row], unfinished: int = 0) -> Spent:
        """Split the turns of the finished `trials` by their verdicts."""
        accepted = sum(turns for turns, verdict in zip(trials, verdicts, strict=True) if verdict["accepted"])
        return cls(rollouts, accepted, sum(trials) - accepted, unfinished)


@dataclass(frozen=True)
class LoopResult:
    """The loop's work. Each list holds the lines of a file that the `frontier-opd` command reads or writes."""

    rollouts: list[Row] = field(repr=False)
    """The student's turns."""
    frontier: list[Row] = field(repr=False)
    """The chosen states, as `select` writes them."""
    trials: list[Row] = field(repr=False)
    """The finished trials, in the frontier's order. One that stopped at a gate has a `reason`."""
    verdicts: list[Row] = field(repr=False)
    """One for each trial, as `accept` writes them."""
    pool: list[Row] = field(repr=False)
    """What may be trained on, as `pool` writes it. Empty unless the run has finished."""
    spent: Spent
    """The turns generated."""
    finished: bool = True
    """Whether everything has been played, and the log-probs have passed the checks."""
    settings: Row = field(default_factory=dict, repr=False, compare=False)
    """The run's tasks and options, as in `run.json`. Empty for a folder that has no such file."""

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> LoopResult:
        """Read the result of a finished run from its folder."""
        saved = Folder(folder)
        settings = saved.description() or {}
        if not settings.pop("finished", True):
            raise ValueError(f"the run in {saved.path} has not finished; run(folder, resume=True) carries it on")
        rollouts, frontier, trials, verdicts, pool = map(saved.read, LISTS)
        if "spent" in settings:
            spent = Spent(**settings.pop("spent"))
        else:
            spent = Spent.of(len(rollouts), [len(row["bridge"]) + len(row["continuation"]) for row in trials], verdicts)
        return cls(rollouts, frontier, trials, verdicts, pool, spent, True, settings)

    def metrics(self) -> dict[str, float]:
        """Return a flat dict of numbers for TensorBoard or wandb. A mean of nothing is left out."""
        return metrics(self)

    def summary(self) -> str:
        """Return a few lines on the verdicts, the pool and the cost."""
        verdicts = Counter(row["verdict"] for row in self.verdicts).most_common()
        tasks, sources = len({row["task"] for row in self.rollouts}), Counter(row["source"] for row in self.pool)
        unfinished = f", {self.spent.unfinished} on unfinished ones" if self.spent.unfinished else ""
        return (
            f"Tasks: {tasks}, with {len(self.frontier)} frontier states\n"
            f"Trials: {', '.join(f'{count} {verdict}' for verdict, count in verdicts) or 'none'}\n"
            f"Pool: {sources['student']} student and {sources['bridge']} bridge responses\n"
            f"Turns generated: {self.spent.rollouts} on rollouts, {self.spent.accepted} on accepted trials, "
            f"{self.spent.rejected} on rejected ones{unfinished}"
        )

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write each list to `folder`, as `rollouts.jsonl` and so on. No file is replaced until all are written."""
        target = Folder(folder)
        with target.lock():
            if target.has_journal() and other_setting(target.description() or {}, self.settings):
                raise FileExistsError(f"{target.journal} is from another run, which could not resume after this save")
            write(self, target)
        if self.finished or not target.has_journal():
            target.remove_journal()


def write(result: LoopResult, folder: Folder) -> None:
    """Save `result` in a locked folder. An unfinished one has no pool file."""
    lists = {name: getattr(result, name) for name in LISTS if result.finished or name != "pool"}
    folder.write(lists, {"finished": result.finished, **result.settings, "spent": vars(result.spent)})
