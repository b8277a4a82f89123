"""The stages of a run, in order, and the coroutine that plays one episode."""

from __future__ import annotations

import asyncio
import dataclasses
import hashlib
import inspect
import io
import json
import logging
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from .calls import CallFailed, Calls, RunFailed, StepTimeout, background_event_loop
from .decisions import ScoredRollouts, adopt, task_names
from .environments import Environments, MakeEnvironment
from .episode import Episode, Episodes
from .folder import Folder
from .journal import Cause, Journal, Selected
from .models import Models, checked_models
from .options import Options, other_setting
from .protocols import ContextFull, Model, Observation, Role, has_method
from .result import LoopResult, Spent, tasks_with_varied_starts, write
from .rows import Id, Row

Progress = Callable[[int, int], object]
FolderName = str | os.PathLike[str]

# The journal reaches the system with every answer, and is flushed to the disk this often.
_SYNC_SECONDS = 1.0
# After Ctrl-C, anything may hang, so each call that tidies up gets only this long.
_TIDY_SECONDS = 1.0


class _Player:
    """Plays one run's episodes, up to `batch_size` at a time, each in a coroutine of its own."""

    def __init__(
        self,
        episodes: Episodes,
        environments: Environments,
        models: Mapping[Role, Model[Any]],
        calls: Calls,
        options: Options,
        progress: Progress | None,
    ) -> None:
        self._episodes, self._environments, self._calls = episodes, environments, calls
        self._options, self._progress = options, progress
        self._models = Models(models, episodes, calls, options, self._on_failure, self._report_progress)
        self._reported: tuple[int, int] | None = None
        self.first_error: BaseException | None = None
        """The first exception after which `on_error="skip"` went on."""

    async def play(self, episode: Episode) -> None:
        """Play and score one rollout or trial to its end."""
        environments, models, record = self._environments, self._models, self._episodes.record
        session = environments.session(episode, self._calls)
        try:
            if session.environment is None:
                stop = await environments.start(session)  # A reset, and for a trial a replay or a restore.
                record([stop] if stop else [])
                session.is_in_step_with_journal = True
            while not episode.finished:
                if episode.pending is None:
                    await environments.take_snapshot(session)
                    await models.respond(session)
                # A turn is scored before its step if the model allows, so that nothing the step does can cost it.
                await models.score(session)
                if episode.pending is not None:
                    record([await session.step(episode.pending)])
                    session.is_in_step_with_journal = True
                    await models.score(session)
        except CallFailed as failed:
            if self._calls.is_fatal(failed.error):
                environments.forget()  # Nothing says whether it took the other environments down with it.
            self._on_failure(
                [(episode, episode.turns_to_keep(session.contexts_known))], "the environment", failed.error
            )
            environments.retire(session, failed.error)
        await models.score(session)
        environments.release(session)

    async def play_all(self, episodes: Sequence[Episode]) -> None:
        """Play those of `episodes` that are not settled. As each one ends, the next takes its place."""
        unsettled = [episode for episode in episodes if not episode.settled]
        # Those that still hold an environment from an earlier run go first.
        waiting = deque(sorted(unsettled, key=lambda episode: not self._environments.is_playing(episode)))

        async def play_one_after_another() -> None:
            while waiting:
                await self.play(waiting.popleft())
            self._models.expect(-1)

        await self._report_progress()
        if places := min(self._options.batch_size, len(waiting)):
            self._models.expect(places)
            players = [self._calls.spawn(play_one_after_another()) for _ in range(places)]
            await asyncio.wait(players)
        await self._calls.unless_stopping()
        await self._report_progress()

    def _on_failure(self, turns: Sequence[tuple[Episode, int]], culprit: str, error: BaseException) -> None:
        """Give up on the episodes of a call that failed, or end the run with a note of where that was."""
        if self._options.on_error == "skip" and isinstance(error, Exception):
            self.first_error = self.first_error or error
            cause: Cause = "timeout" if isinstance(error, StepTimeout) else "error"
            for episode, index in turns:
                self._episodes.give_up(episode, index, cause, f"{culprit} failed: {type(error).__name__}: {error}")
            return
        places = "; ".join(episode.place(index) for episode, index in turns[:3])
        others = f"; and {len(turns) - 3} more episodes" if len(turns) > 3 else ""
        _add_note(
            error,
            f"The loop met this in {culprit}, at {places}{others}. Nothing that was played is lost: call run again, "
            'or run(folder, resume=True) in a new process. Options(on_error="skip") gives up on such an episode.',
        )
        raise RunFailed(error)

    async def _report_progress(self) -> None:
        counts = self._episodes.actions_taken, self._episodes.most_actions
        if self._progress is not None and counts != self._reported:
            self._reported = counts
            await self._calls.call(partial(self._progress, *counts))


class BridgeLoop:
    """One pass of the method over a batch of tasks: rollouts, frontier, trials, verdicts and training pool.

    Args:
        make_environment: Returns a new environment. `close`, or the end of a `with` block, closes them all.
        student: Plays the rollouts and the continuations.
        teacher: Plays the bridges. Both models score every response. None only evaluates the student: it plays the
            rollouts, and nothing is scored.
        tasks: The tasks to collect rollouts for, each passed to `Environment.reset`.
        rollouts: Instead of `tasks`: the lines of a rollouts file, each with its `action`, and with the states that
            `state_key()` gives. They are not scored again, so use the models that scored them. In a replayed history,
            a response has the row's `token_ids`, if any, cut at its `lengths`, and its unknown fields as `fields`.
        options: The budget, the horizons and the other settings.
    """

    def __init__(
        self,
        make_environment: MakeEnvironment,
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
        self._models = checked_models(student, teacher)
        self._scorers: Sequence[Role] = () if teacher is None else ("student", "teacher")
        self._environments = Environments(make_environment, options)
        self._tasks = [] if tasks is None else task_names(tasks, options)
        self._given = None if rollouts is None else adopt(rollouts, options)
        self._settings: Row = {
            "tasks": None if tasks is None else self._tasks,
            "rollouts": None if rollouts is None else _digest(self._given.rows if self._given else []),
            "teacher": teacher is not None,
            **options.settings(),
        }
        self._journal = Journal()
        self._folders: set[Path] = set()
        self._finished: LoopResult | None = None

    def run(
        self, folder: FolderName | None = None, *, resume: bool = False, progress: Progress | None = None
    ) -> LoopResult:
        """Play whatever is not yet played, and return the result.

        An exception from the environment or a model passes through with a note, and another `run` carries on without
        generating any turn twice. Async methods run in one background event loop, the same for every run.

        Args:
            folder: Where each answer is saved as it comes, and then the result.
            resume: Carry on with the run that another process left in `folder`, or return its result if it finished.
                Without it, another run's files there are an error.
            progress: Called between batches with the turns played and the most there can be in all, which only falls.

        Raises:
            ValueError: A log-prob is invalid, the log-probs are suspect, there is no token to train on, or the run to
                resume has other settings.
            RuntimeError: Under `on_error="skip"`, every episode failed.
            OSError: The folder holds another run, is in use, or cannot be written to.
        """
        with self._saving_to(folder, resume) as episodes:
            if episodes is not None:
                try:
                    self._calls(background_event_loop()).run(partial(self._play, episodes, progress))
                finally:
                    episodes.is_over = True
                    if self._having("end_run"):
                        self._tidying_calls(background_event_loop(), workers=0).run(self._end_run)
        return self.result()

    async def run_async(
        self, folder: FolderName | None = None, *, resume: bool = False, progress: Progress | None = None
    ) -> LoopResult:
        """Do what `run` does, in the caller's event loop.

        What `run` would call on the caller's thread is called on one helper thread, so the event loop stays free.
        """
        with self._saving_to(folder, resume) as episodes:
            if episodes is not None:
                event_loop = asyncio.get_running_loop()
                try:
                    await self._calls(event_loop).run_async(
                        partial(self._play, episodes, progress, in_callers_loop=True)
                    )
                finally:
                    episodes.is_over = True
                    if self._having("end_run"):
                        await self._tidying_calls(event_loop, workers=0).run_async(self._end_run)
        return self.result()

    def result(self) -> LoopResult:
        """Return the work so far: every rollout turn that is whole, and every trial that has finished.

        The pool is empty until `run` has returned.
        """
        return self._finished or self._unfinished_result(self._episodes())

    def close(self) -> None:
        """Close every environment that this loop has made, if it has a `close` method. A later run makes new ones."""
        self._tidying_calls(background_event_loop(), self._options.worker_threads).run(self._environments.close)

    async def close_async(self) -> None:
        """Do what `close` does, in the caller's event loop. That is the way after `run_async`."""
        calls = self._tidying_calls(asyncio.get_running_loop(), self._options.worker_threads)
        await calls.run_async(self._environments.close)

    def __enter__(self) -> BridgeLoop:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> BridgeLoop:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close_async()

    async def _play(
        self, episodes: Episodes, progress: Progress | None, calls: Calls, *, in_callers_loop: bool = False
    ) -> None:
        """The method's stages. What takes time, or calls the user's rules, is done off the event loop."""
        for model in self._having("start_run"):
            # It always gets the caller's thread, whose settings, such as autocast, a model may want to note.
            await calls.call(model.start_run, is_async=in_callers_loop)
        self._environments.begin_run(calls)
        calls.spawn(self._keep_journal_on_disk())
        player = _Player(episodes, self._environments, self._models, calls, self._options, progress)

        await player.play_all(episodes.rollouts)
        if episodes.frontier is None:
            _require_a_survivor(episodes.rollouts, player.first_error)
        scored = await calls.call(partial(self._score_rollouts, episodes))
        if episodes.frontier is None:
            episodes.settle_failures()
            episodes.record([Selected(await calls.call(scored.frontier) if scored else [])])

        self._environments.keep_snapshots_for(episodes.trials)
        await player.play_all(episodes.trials)
        if not episodes.rollouts:
            _require_a_survivor(episodes.trials, player.first_error)
        episodes.settle_failures()
        self._environments.keep_snapshots_for([])

        self._finished = await calls.call(partial(self._result, episodes, scored, finished=True))

    def _score_rollouts(self, episodes: Episodes) -> ScoredRollouts | None:
        """Return the scored rollouts, or None if there is nothing to score."""
        rows = episodes.rollout_rows()
        if episodes.rollouts and not rows:
            first = episodes.failures()[0]
            raise ValueError(f"no episode has a whole turn. The first, of task {first['task']!r}: {first['reason']}")
        if episodes.rollouts and (varied := tasks_with_varied_starts(rows)):
            logging.getLogger(__package__).warning(
                "the rollouts of task %r began in different states, as did those of %d other tasks. Unless reset "
                "starts a task the same way each time, they are different games, and their trials fail to replay",
                varied[0],
                len(varied) - 1,
            )
        if not rows or not self._scorers:
            return None
        scored = self._given or ScoredRollouts(rows, self._options)
        scored.require_tokens()
        return scored

    def _result(self, episodes: Episodes, scored: ScoredRollouts | None, *, finished: bool) -> LoopResult:
        judged = [trial for trial in episodes.trials if trial.settled and trial.failure is None]
        trials = [trial.row() for trial in judged]
        verdicts, pool = scored.judge(trials) if scored else ([], [])
        turns_judged = [trial.responses_generated for trial in judged]
        spent = Spent.of(
            sum(rollout.responses_generated for rollout in episodes.rollouts),
            turns_judged,
            verdicts,
            sum(trial.responses_generated for trial in episodes.trials) - sum(turns_judged),
        )
        lists = (episodes.rollout_rows(), episodes.frontier or [], trials, verdicts, pool if finished else [])
        return LoopResult(*lists, spent, finished, self._settings, episodes.failures(), dict(episodes.tokens_read))

    def _unfinished_result(self, episodes: Episodes) -> LoopResult:
        """Return the work so far. The guard is off: there is no pool yet, and the user must see what it refused."""
        has_trials = any(trial.settled for trial in episodes.trials)
        options = dataclasses.replace(self._options, allow_suspect=True, on_invalid="skip")
        scored = ScoredRollouts(episodes.rollout_rows(), options) if has_trials else None
        return self._result(episodes, scored, finished=False)

    def _episodes(self) -> Episodes:
        given = self._given.rows if self._given else []
        return Episodes(self._journal, self._tasks, given, self._scorers, self._options)

    def _calls(self, event_loop: asyncio.AbstractEventLoop) -> Calls:
        options = self._options

        def is_fatal(error: BaseException) -> bool:
            goes_on = options.on_error == "skip" or isinstance(error, ContextFull)
            return not (goes_on and isinstance(error, Exception))

        return Calls(event_loop, options.worker_threads, options.step_timeout, is_fatal)

    def _tidying_calls(self, event_loop: asyncio.AbstractEventLoop, workers: int) -> Calls:
        """Return calls for closing environments and ending the models' run. After Ctrl-C, those are brief."""
        timeout = self._options.step_timeout
        if isinstance(sys.exc_info()[1], (KeyboardInterrupt, asyncio.CancelledError)):
            workers, timeout = self._options.batch_size, _TIDY_SECONDS
        return Calls(event_loop, workers, timeout, is_fatal=lambda error: not isinstance(error, Exception))

    def _having(self, method: str) -> list[Any]:
        """Return the models that have this method. One model may play both roles."""
        return list({id(model): model for model in self._models.values() if has_method(model, method)}.values())

    async def _end_run(self, calls: Calls) -> None:
        for model in self._having("end_run"):
            try:
                await calls.call(model.end_run, is_async=inspect.iscoroutinefunction(model.end_run), on_worker=True)
            except CallFailed as failed:
                if calls.is_fatal(failed.error):
                    raise
                # It must not hide the run's result, or its exception.
                logging.getLogger(__package__).warning("a model's end_run failed: %r", failed.error)

    async def _keep_journal_on_disk(self) -> None:
        synced_events = 0
        while self._journal.file is not None:
            await asyncio.sleep(_SYNC_SECONDS)
            if synced_events < len(self._journal.events):
                synced_events = len(self._journal.events)
                await asyncio.to_thread(self._journal.sync)

    @contextmanager
    def _saving_to(self, name: FolderName | None, resume: bool) -> Iterator[Episodes | None]:
        """Hold the folder, if there is one, while the block plays the episodes. Those are None if all is played."""
        if name is None and resume:
            raise TypeError("resume needs the folder to resume from")
        self._journal.file = None
        if name is None:
            yield None if self._finished else self._episodes()
            return
        folder = Folder(name)
        if not self._holds_result(folder, resume):
            with folder.lock() as file:
                # Ask again: another process may have used the folder since.
                if not self._holds_result(folder, resume):
                    self._attach(folder, file)
                    try:
                        yield None if self._finished else self._episodes()
                    except BaseException:
                        self._save_unfinished(folder)
                        raise
                    write(self.result(), folder)
                    file.close()
                    folder.remove_journal()
                    return
        self._finished = LoopResult.load(folder.path)
        folder.remove_journal()
        yield None

    def _attach(self, folder: Folder, file: io.FileIO) -> None:
        self._folders.add(folder.path.resolve())
        if not folder.has_journal():
            folder.write({}, {"finished": False, **self._settings})
        if later := self._journal.attach(file):
            self._environments.forget()
            self._finished = None
            self._journal.events.extend(later)

    def _save_unfinished(self, folder: Folder) -> None:
        """Write the lists of a run that has stopped, unless its rollouts were cut short and would mislead.

        The journal has everything, so a failure here must not hide the exception that stopped the run.
        """
        with suppress(Exception):
            self._journal.sync()
            episodes = self._episodes()
            if episodes.rollouts_settled and folder.has_journal():
                write(self._unfinished_result(episodes), folder)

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
            raise FileExistsError(
                f"{folder.path} has no run.json to say which run it holds; LoopResult.load opens it as it is"
            )
        if difference := other_setting(saved, self._settings):
            raise ValueError(f"the run in {folder.path} has other settings: {difference}")
        if not saved["finished"] and not folder.has_journal():
            raise FileExistsError(f"{folder.path} holds an unfinished result, but no journal to resume from")
        return bool(saved["finished"])


def _require_a_survivor(episodes: Sequence[Episode], first_error: BaseException | None) -> None:
    """Refuse a run in which every episode failed. Their failures are not yet final, so another run tries them again."""
    failures = [episode.failure for episode in episodes if episode.failure is not None]
    if first_error is not None and sum(failure.cause in ("error", "timeout") for failure in failures) == len(episodes):
        raise RuntimeError(
            f"all {len(episodes)} episodes failed, and the next run will try them again. "
            f"At {episodes[0].place(failures[0].keep)}, {failures[0].reason}"
        ) from first_error


def _add_note(error: BaseException, note: str) -> None:
    """Python prints an exception's notes under its message from 3.11 on."""
    if sys.version_info >= (3, 11):
        error.add_note(note)
    else:
        logging.getLogger(__package__).error("%s", note)


def _digest(rollouts: Sequence[Row]) -> str:
    """Return a hash by which a resumed run knows its existing rollouts."""
    hashed = hashlib.sha256()
    for row in rollouts:
        hashed.update(json.dumps(row, sort_keys=True).encode())
    return hashed.hexdigest()
