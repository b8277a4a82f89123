"""The stages of the loop, in order."""

from __future__ import annotations

import io
import os
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._pool import judge
from .episode import Episode
from .folder import Folder
from .inputs import adopt, digest, task_names
from .journal import Journal
from .models import Models
from .options import Options, other_setting
from .plain import Id, Row
from .player import Player
from .protocols import Environment, Model, Observation
from .result import LoopResult, Spent, write
from .selector import frontier
from .work import Work

Progress = Callable[[int, int], object]


class BridgeLoop:
    """One pass of the method over a batch of tasks: rollouts, frontier, trials, verdicts and training pool.

    Args:
        make_environment: Returns a new environment. Closing those is left to the caller.
        student: Plays the rollouts and the continuations.
        teacher: Plays the bridges. Both models score every response. None only evaluates the student: it plays the
            rollouts, and nothing is scored.
        tasks: The tasks to collect rollouts for, each passed to `Environment.reset`.
        rollouts: Instead of `tasks`: the lines of a rollouts file, each with its `action`.
        options: The budget, the horizons and the other settings.
    """

    def __init__(
        self,
        make_environment: Callable[[], Environment[Observation]],
        student: Model[Observation],
        teacher: Model[Observation] | None,
        *,
        tasks: Iterable[Id] | None = None,
        rollouts: Iterable[Mapping[str, Any]] | None = None,
        options: Options | None = None,
    ) -> None:
        if (tasks is None) == (rollouts is None):
            raise TypeError("give either tasks or rollouts")
        if teacher is None and tasks is None:
            raise TypeError("existing rollouts need a teacher, to play their bridges")
        self._options = options = options or Options()
        self._models = Models(student, teacher, options)
        self._player = Player(make_environment, self._models, options)
        self._tasks = [] if tasks is None else task_names(tasks, options)
        self._given = [] if rollouts is None else adopt(rollouts, options)
        self._settings: Row = {
            "tasks": None if tasks is None else self._tasks,
            "rollouts": None if rollouts is None else digest(self._given),
            "teacher": teacher is not None,
            **options.settings(),
        }
        self._journal = Journal()
        self._folders: set[Path] = set()
        self._finished: LoopResult | None = None

    def run(
        self, folder: str | os.PathLike[str] | None = None, *, resume: bool = False, progress: Progress | None = None
    ) -> LoopResult:
        """Play whatever is not yet played, and return the result.

        An exception from the environment or a model passes through unchanged, and another `run` carries on without
        generating any turn twice.

        Args:
            folder: Where each round is saved before the next begins, and then the result.
            resume: Carry on with the run that another process left in `folder`, or return its result if it finished.
                Without it, another run's files there are an error.
            progress: Called after each round with the turns played and the most there can be in all, which only falls.

        Raises:
            ValueError: A log-prob is invalid, the log-probs are suspect, or the run to resume has other settings.
            OSError: The folder holds another run, is in use, or cannot be written to.
        """
        self._journal.file = None
        if folder is None:
            if resume:
                raise TypeError("resume needs the folder to resume from")
            return self._play(progress)
        target = Folder(folder)
        result: LoopResult | None = None
        if not self._holds_result(target, resume):
            with target.lock() as file:
                # Ask again: another process may have used the folder since.
                if not self._holds_result(target, resume):
                    result = self._play_into(target, file, progress)
        self._finished = result or self._load(target)
        target.remove_journal()
        return self._finished

    def result(self) -> LoopResult:
        """Return the work so far: every rollout turn that is played and scored, and every trial that has finished.

        The pool is empty until `run` has returned.
        """
        return self._finished or self._result(self._work(), finished=False)

    def _work(self) -> Work:
        return Work(self._journal, self._tasks, self._given, self._models.scorers, self._options)

    def _play(self, progress: Progress | None) -> LoopResult:
        if self._finished is None:
            work = self._work()
            if work.frontier is None:
                self._play_episodes(work, work.rollouts, progress)
                states = frontier(work.rollout_rows(), self._options) if self._models.scorers else []
                work.record([{"event": "frontier", "states": states}])
            self._play_episodes(work, work.trials, progress)
            self._finished = self._result(work, finished=True)
        return self._finished

    def _play_episodes(self, work: Work, episodes: Sequence[Episode], progress: Progress | None) -> None:
        progress = progress or (lambda played, most: None)
        progress(work.played, work.most)
        for _ in self._player.rounds(work, episodes):
            progress(work.played, work.most)

    def _result(self, work: Work, *, finished: bool) -> LoopResult:
        rollouts, options = work.rollout_rows(), self._options
        settled = [trial for trial in work.trials if trial.settled]
        trials = [trial.row() for trial in settled]
        verdicts, pool = judge(
            rollouts if self._models.scorers else [],
            trials,
            on_invalid=options.on_invalid,
            # An unfinished result has no pool to protect, and is how the user sees what the checks refused.
            allow_suspect=options.allow_suspect if finished else True,
            continuation_horizon=options.continuation_horizon,
            bridge_horizon=options.bridge_horizon,
            margin=options.margin,
        )
        spent = Spent.of(
            sum(rollout.spent for rollout in work.rollouts),
            [trial.spent for trial in settled],
            verdicts,
            sum(trial.spent for trial in work.trials if not trial.settled),
        )
        pool = pool if finished else []
        return LoopResult(rollouts, work.frontier or [], trials, verdicts, pool, spent, finished, self._settings)

    def _play_into(self, folder: Folder, journal: io.FileIO, progress: Progress | None) -> LoopResult:
        self._folders.add(folder.path.resolve())
        if not folder.has_journal():
            folder.write({}, {"finished": False, **self._settings})
        if later := self._journal.attach(journal):
            self._player.forget()
            self._finished = None
            self._journal.events.extend(later)
        try:
            result = self._play(progress)
        except BaseException:
            # The journal has everything. These files are for a look at what went wrong, so failing to write them must
            # not hide the exception. Rollouts that were cut short would mislead, so those are never written.
            with suppress(OSError, ValueError):
                work = self._work()
                if work.rollouts_settled and folder.has_journal():
                    write(self._result(work, finished=False), folder)
            raise
        write(result, folder)
        return result

    def _holds_result(self, folder: Folder, resume: bool) -> bool:
        """Return whether `folder` holds this run's result, as opposed to its journal or nothing. Refuse other runs."""
        used = folder.used()
        if used is None:
            return False
        if not resume and folder.path.resolve() not in self._folders:
            raise FileExistsError(
                f"{used} is from another run; give each run a folder of its own, or carry that one on with resume=True"
            )
        saved = folder.description()
        if saved is None:
            return True
        if name := other_setting(saved, self._settings):
            was, now = reprlib.repr(saved.get(name)), reprlib.repr(self._settings[name])
            raise ValueError(f"the run in {folder.path} has other settings: {name} was {was}, and is now {now}")
        if not saved["finished"] and not folder.has_journal():
            raise FileExistsError(f"{folder.path} holds an unfinished result, but no journal to resume from")
        return bool(saved["finished"])

    def _load(self, folder: Folder) -> LoopResult:
        result = LoopResult.load(folder.path)
        if not result.settings and not self._could_have_made(result):
            raise ValueError(
                f"{folder.path} has no run.json, and its lists are not those of a finished run with these tasks and "
                "options; LoopResult.load opens it as it is"
            )
        return result if result.settings else replace(result, settings=self._settings)

    def _could_have_made(self, result: LoopResult) -> bool:
        """The first release saved no settings, and saved after an exception too. So go by the lists."""
        options = self._options
        if self._settings["tasks"] is None:
            same_rollouts = digest(result.rollouts) == self._settings["rollouts"]
        else:
            played = {(row["task"], row["trajectory"]) for row in result.rollouts}
            same_rollouts = played == {(task, n) for task in self._tasks for n in range(options.trajectories)}
            same_rollouts = same_rollouts and all(row["turn"] < options.max_turns for row in result.rollouts)
        return (
            same_rollouts
            and bool(result.pool) == bool(result.rollouts)
            and result.frontier == frontier(result.rollouts, options)
            and len(result.trials) == len(result.frontier)
            and all(
                row["gain"] is None or row["accepted"] == (row["gain"] >= options.margin) for row in result.verdicts
            )
        )
