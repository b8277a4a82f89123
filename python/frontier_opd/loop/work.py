"""A run's episodes and frontier, as they follow from its journal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import product

from .episode import Episode, Rollout, Trial
from .inputs import response_of
from .journal import Journal
from .options import Options
from .plain import Id, Row
from .protocols import Role


class Work:
    """An exception may leave this half updated, so each `run` makes a new one from the journal."""

    def __init__(
        self, journal: Journal, tasks: Sequence[Id], given: list[Row], scorers: Sequence[Role], options: Options
    ) -> None:
        """Apply the journal to the rollouts of `tasks`, or to the trials that follow the `given` rollouts."""
        self.journal, self._given, self._options = journal, given, options
        self.rollouts = [
            Rollout(number, {"task": task, "trajectory": trajectory, "turn": 0, "state": ""}, scorers, options)
            for number, (task, trajectory) in enumerate(product(tasks, range(options.trajectories)))
        ]
        self.frontier: list[Row] | None = None
        self.trials: list[Trial] = []
        self._episodes: list[Episode] = list(self.rollouts)
        self._rows: list[Row] | None = None
        longest_trial = options.bridge_horizon + options.continuation_horizon
        self._kept_for_trials = len(tasks) * options.budget * longest_trial if scorers else 0
        self.played = 0
        """The actions taken, replays aside."""
        self.most = len(self.rollouts) * options.max_turns + self._kept_for_trials
        """The most that `played` can reach."""
        for event in journal.events:
            self._apply(event)

    def record(self, events: Sequence[Row]) -> None:
        """Add `events` to the journal, and apply them."""
        self.journal.add(events)
        for event in events:
            self._apply(event)

    @property
    def rollouts_settled(self) -> bool:
        """Whether all rollouts are over and scored."""
        return all(rollout.settled for rollout in self.rollouts)

    def rollout_rows(self) -> list[Row]:
        """Return the lines of the rollouts file so far."""
        if self._rows is not None:
            return self._rows
        rows = self._given + [row for rollout in self.rollouts for row in rollout.rows()]
        if self.rollouts_settled:
            self._rows = rows
        return rows

    def _apply(self, event: Row) -> None:
        if event["event"] == "frontier":
            self._plan_trials(event["states"])
            return
        episode = self._episodes[event["episode"]]
        was_finished = episode.finished
        episode.apply(event)
        self.played += event["event"] == "step"
        if episode.finished and not was_finished:
            self.most -= episode.limit - episode.played

    def _plan_trials(self, frontier: list[Row]) -> None:
        rows = self.rollout_rows()
        collected = [played.response for rollout in self.rollouts for played in rollout.turns]
        trajectories: dict[tuple[Id, Id], list[int]] = defaultdict(list)
        for index in sorted(range(len(rows)), key=lambda index: rows[index]["turn"]):
            trajectories[rows[index]["task"], rows[index]["trajectory"]].append(index)
        for start in frontier:
            indices = trajectories[start["task"], start["trajectory"]]
            at = indices.index(start["row"])
            history = [(rows[i], collected[i] if collected else response_of(rows[i])) for i in indices[:at]]
            window = [rows[i] for i in indices[at:]]
            self.trials.append(Trial(len(self.rollouts) + len(self.trials), start, history, window, self._options))
        self.frontier = frontier
        self._episodes += self.trials
        self.most += sum(trial.limit for trial in self.trials if not trial.finished) - self._kept_for_trials
