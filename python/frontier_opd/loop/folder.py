"""A run's folder: its files, who may write to it, and the order of writing that a kill cannot spoil."""

from __future__ import annotations

import errno
import io
import json
import logging
import os
import shutil
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import lock_descriptor

from .. import save_records
from .._prompts import PromptChains
from .rows import Row

LISTS = ("rollouts", "frontier", "trials", "verdicts", "pool")
FORMAT = 2
"""The `format` in run.json. In format 1, and in folders without that file, each row holds its whole prompt."""

_locked: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


class Folder:
    """Holds a file for each of `LISTS`, `run.json` with the settings, and a journal until the run has finished."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.lists = {name: self.path / f"{name}.jsonl" for name in LISTS}
        self.journal = self.path / "journal.jsonl"
        self._description = self.path / "run.json"

    def has_journal(self) -> bool:
        """Whether a journal here has events."""
        return self.journal.exists() and self.journal.stat().st_size > 0

    def used(self) -> Path | None:
        """Return a file that holds a run's work, if there is one."""
        saved = next((path for path in self.lists.values() if path.exists()), None)
        return saved or (self.journal if self.has_journal() else None)

    def description(self) -> Row | None:
        """Return what `run.json` says, or None if the loop wrote none, as in the folders of the first release."""
        if not self._description.exists():
            return None
        try:
            description = json.loads(self._description.read_bytes())
        except ValueError as error:
            raise ValueError(f"{self._description} is damaged: {error}") from None
        if not isinstance(description, dict) or not {"format", "finished"} <= description.keys():
            return None
        if description.pop("format") not in range(1, FORMAT + 1):
            raise ValueError(f"{self._description} is not from this release of the loop or an earlier one")
        return description

    def read(self, name: str) -> list[Row]:
        """Return one of the lists."""
        rows, chains = [], PromptChains()
        with self.lists[name].open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    rows += [_convert_prompts(name, json.loads(line), chains.read)] if line.strip() else []
                except (KeyError, TypeError, ValueError) as error:
                    raise ValueError(f"{file.name}, line {number} is damaged: {error}") from None
        return rows

    def lock(self) -> io.FileIO:
        """Open the journal, and keep others out of the folder until it is closed or this process ends."""
        if self._description.exists() and self.description() is None:
            raise FileExistsError(f"{self._description} is not the loop's, which needs that name; rename it")
        self.path.mkdir(parents=True, exist_ok=True)
        file = io.FileIO(os.fspath(self.journal), "a+")
        _locked.add(file)
        try:
            if not lock_descriptor(file.fileno(), blocking=False):
                raise BlockingIOError(f"{self.path} is in use by a run that is still going")
        except OSError as error:
            # Some cluster file systems are mounted without locks, and a run there is better than none.
            if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                logging.getLogger(__package__).warning("%s has no locks to keep a second process out", self.path)
                return file
            file.close()
            raise
        return file

    def write(self, lists: Mapping[str, Sequence[Row]], description: Row) -> None:
        """Replace all lists with those given, under the lock. No file is replaced until all are written."""
        staging = self.path / ".saving"
        shutil.rmtree(staging, ignore_errors=True)  # Left by a kill.
        staging.mkdir()
        try:
            for name, rows in lists.items():
                save_records(staging / self.lists[name].name, _with_prompt_deltas(name, rows))
            save_records(staging / self._description.name, [{"format": FORMAT, **description}])
            # The pool goes first and comes last, so it is never beside an unfinished run's lists.
            self.lists["pool"].unlink(missing_ok=True)
            for name, path in self.lists.items():
                if name in lists:
                    (staging / path.name).replace(path)
                else:
                    path.unlink(missing_ok=True)
            (staging / self._description.name).replace(self._description)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        self._sync()

    def remove_journal(self) -> None:
        """Remove a journal that is no longer needed. Close it first: Windows cannot remove an open file."""
        with suppress(OSError):  # The folder may be read-only, and a journal that stays does no harm.
            self.journal.unlink(missing_ok=True)

    def _sync(self) -> None:
        """Wait until the new names are on disk, where the file system can."""
        if os.name != "posix":
            return
        directory = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(directory)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        finally:
            os.close(directory)


def _with_prompt_deltas(list_name: str, rows: Sequence[Row]) -> Iterator[Row]:
    """Yield the rows of one of `LISTS` as its file holds them."""
    chains = PromptChains()
    for row in rows:
        # The commands read a bridge without the other trials, so each trial starts with a whole prompt.
        if list_name == "trials":
            chains = PromptChains()
        yield _convert_prompts(list_name, row, chains.write)


def _convert_prompts(list_name: str, row: Row, convert: Callable[[Row, tuple[Any, Any, int]], Row]) -> Row:
    """Pass each response in a row of one of `LISTS` through `convert`, with its task, trajectory and turn."""
    task, trajectory, turn = row["task"], row["trajectory"], row["turn"]
    if list_name != "trials":
        return convert(row, (task, trajectory, turn))
    responses = [*row["bridge"], *row["continuation"]]
    converted = [convert(response, (task, trajectory, turn + index)) for index, response in enumerate(responses)]
    return row | {"bridge": converted[: len(row["bridge"])], "continuation": converted[len(row["bridge"]) :]}


def _let_go_in_child() -> None:
    """A forked child shares the lock. If it outlived a killed run, as a simulator may, nobody could resume."""
    for file in _locked:
        file.close()


if os.name == "posix":
    os.register_at_fork(after_in_child=_let_go_in_child)
