"""What the loop returns and saves, and the numbers that describe it."""

from __future__ import annotations

import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import Status, Verdict, read_rollouts
from .folder import LISTS, Folder
from .options import other_setting
from .rows import Id, Row

# The metrics that `summary` shows unless they are 0.
_MISHAPS = {
    "episodes/failed": "Episodes that failed",
    "episodes/timed_out": "Calls that timed out",
    "episodes/context_full": "Episodes that filled a model's context",
    "responses/truncated": "Responses that were cut off",
    "responses/skipped": "Responses skipped for an invalid log-prob",
    "rollouts/varied_starts": "Tasks that started in more than one state",
}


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
    """Trials that have no verdict, because an exception or a failed call cut them short."""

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
    failures: list[Row] = field(default_factory=list, repr=False)
    """The episodes that were cut short: the `task`, `trajectory`, first missing `turn`, `trial_start`, and `reason`.

    The `cause` is "error", "timeout", "context_full", or "replay" for a rollout that a resumed run could not replay.
    """
    tokens_read: dict[str, int] = field(default_factory=dict, repr=False, compare=False)
    """For the student and the teacher, how far the run raised its `tokens_read`."""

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
        failures, tokens_read = settings.pop("failures", []), settings.pop("tokens_read", {})
        return cls(rollouts, frontier, trials, verdicts, pool, spent, True, settings, failures, tokens_read)

    def metrics(self) -> dict[str, float]:
        """Return a flat dict of numbers for TensorBoard or wandb.

        A key is absent when there is nothing to average, such as `scores/gain` with no trials.

        - `rollouts/episodes` counts those that did not fail. Over them, `length` is the mean of the turns, `reward` of
          the summed reward, `success` of the last one given, and `done` of whether the environment ended the episode.
          `legal` is the share of legal actions, and `varied_starts` counts the tasks that began in several states.
        - `episodes/failed` counts the rollouts and trials that were given up on, and `timed_out` those of them in
          which a call hung. `episodes/context_full` counts the others that ended because a model had no more room.
        - `responses/truncated` counts those that were cut off at a model's limit, and `responses/skipped` the
          student's turns that are not trained on because a log-prob is invalid.
        - `scores/disagreement` and `agreement` are means over the student's turns, `frontier` over the chosen states,
          and `gain` over the trials that have one.
        - `verdicts/accepted` and so on count the verdicts.
        - `pool/student` and `pool/bridge` count the responses of each source, and `bridge_share` is the bridges' share.
        - `spent/` has the fields of `Spent` and their `total`, and `tokens_read/` has the `student` and the `teacher`.
        """
        found = _of_rollouts(self) | _of_mishaps(self)
        found |= {f"spent/{name}": turns for name, turns in vars(self.spent).items()}
        found["spent/total"] = sum(vars(self.spent).values())
        found |= {f"tokens_read/{role}": tokens for role, tokens in self.tokens_read.items()}
        if self.settings.get("teacher", True):
            found |= _of_method(self)
        return {name: value for name, value in found.items() if value is not None}

    def summary(self) -> str:
        """Return a few lines on the verdicts, the pool, the cost, and anything that went wrong."""
        verdicts = Counter(row["verdict"] for row in self.verdicts).most_common()
        tasks, sources = len({row["task"] for row in self.rollouts}), Counter(row["source"] for row in self.pool)
        unfinished = f", {self.spent.unfinished} on unfinished ones" if self.spent.unfinished else ""
        metrics = self.metrics()
        mishaps = "".join(f"\n{words}: {metrics[name]}" for name, words in _MISHAPS.items() if metrics.get(name))
        return (
            f"Tasks: {tasks}, with {len(self.frontier)} frontier states\n"
            f"Trials: {', '.join(f'{count} {verdict}' for verdict, count in verdicts) or 'none'}\n"
            f"Pool: {sources['student']} student and {sources['bridge']} bridge responses\n"
            f"Turns generated: {self.spent.rollouts} on rollouts, {self.spent.accepted} on accepted trials, "
            f"{self.spent.rejected} on rejected ones{unfinished}{mishaps}"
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
    counts = {"spent": vars(result.spent), "failures": result.failures, "tokens_read": result.tokens_read}
    folder.write(lists, {"finished": result.finished, **result.settings, **counts})


def tasks_with_varied_starts(rollouts: Sequence[Row]) -> list[Id]:
    """Return the tasks whose rollouts did not all begin in one state."""
    starts = dict.fromkeys((row["task"], row["state"]) for row in rollouts if row["turn"] == 0 and row["state"] != "")
    return [task for task, states in Counter(task for task, _ in starts).items() if states > 1]


def _of_rollouts(result: LoopResult) -> dict[str, float | None]:
    """A rollout that failed is no finished episode, so it is in none of the means over episodes."""
    failures = (row for row in result.failures if row["trial_start"] is None and row["cause"] != "context_full")
    failed = {(row["task"], row["trajectory"]) for row in failures}
    episodes: dict[tuple[Id, Id], list[Row]] = defaultdict(list)
    for row in sorted(result.rollouts, key=lambda row: row["turn"]):
        if (row["task"], row["trajectory"]) not in failed:
            episodes[row["task"], row["trajectory"]].append(row)

    def over_episodes(name: str, of_episode: Callable[[list[float]], float]) -> float | None:
        """An episode that gave no value counts as 0, unless none gave any."""
        given = [_numbers(row.get(name) for row in turns) for turns in episodes.values()]
        return _mean(of_episode(values) if values else 0 for values in given) if any(given) else None

    return {
        "rollouts/episodes": len(episodes),
        "rollouts/length": _mean(map(len, episodes.values())),
        "rollouts/success": over_episodes("success", lambda values: values[-1]),
        "rollouts/reward": over_episodes("reward", math.fsum),
        "rollouts/done": over_episodes("done", lambda values: values[-1]),
        "rollouts/legal": _mean(row["valid_actions"] for row in result.rollouts),
        "rollouts/varied_starts": len(tasks_with_varied_starts(result.rollouts)),
    }


def _of_mishaps(result: LoopResult) -> dict[str, float | None]:
    causes = Counter(row["cause"] for row in result.failures)
    in_trials = [row for trial in result.trials for row in (*trial["bridge"], *trial["continuation"])]
    return {
        "episodes/failed": len(result.failures) - causes["context_full"],
        "episodes/timed_out": causes["timeout"],
        "episodes/context_full": causes["context_full"],
        "responses/truncated": sum(row.get("truncated") is True for row in (*result.rollouts, *in_trials)),
    }


def _of_method(result: LoopResult) -> dict[str, float | None]:
    scored = result.pool[: len(result.rollouts)]
    # The pool has the scores, unless the run has not finished or was saved without them.
    if result.rollouts and not (scored and "status" in scored[0]):
        scores = read_rollouts(result.rollouts, needs="scores", on_invalid="skip").scores
        statuses = [Status(status).name.lower() for status in scores.status.tolist()]
        columns = zip(scores.disagreement.tolist(), scores.agreement.tolist(), statuses, strict=True)
        scored = [dict(zip(("disagreement", "agreement", "status"), values, strict=True)) for values in columns]
    verdicts = Counter(row["verdict"] for row in result.verdicts)
    sources = Counter(row["source"] for row in result.pool)
    return {
        "responses/skipped": sum(row["status"] not in ("ok", "empty") for row in scored),
        "scores/disagreement": _mean(row["disagreement"] for row in scored),
        "scores/agreement": _mean(row["agreement"] for row in scored),
        "scores/frontier": _mean(row["score"] for row in result.frontier),
        "scores/gain": _mean(row["gain"] for row in result.verdicts),
        **{f"verdicts/{verdict.value}": verdicts[verdict.value] for verdict in Verdict},
        "pool/student": sources["student"],
        "pool/bridge": sources["bridge"],
        "pool/bridge_share": _mean(row["source"] == "bridge" for row in result.pool),
    }


def _numbers(values: Iterable[Any]) -> list[float]:
    """A user's own field may have one of the loop's names and hold anything, and NaN stands for no score."""
    return [value for value in values if isinstance(value, (int, float)) and math.isfinite(value)]


def _mean(values: Iterable[Any]) -> float | None:
    numbers = _numbers(values)
    return math.fsum(numbers) / len(numbers) if numbers else None
