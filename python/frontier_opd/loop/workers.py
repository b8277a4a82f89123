"""Runs jobs on several threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

Job = TypeVar("Job")
Answer = TypeVar("Answer")


def run_all(
    jobs: Sequence[Job], do: Callable[[Job], Answer], then: Callable[[Job, Answer], None], workers: int
) -> None:
    """Call `do` for each job on up to `workers` threads, and `then` on this thread as each answer comes.

    After an exception from `do` no job is begun, those that are running are seen through, and it is raised.

    This is not a ThreadPoolExecutor, because its futures take locks in Python code: Ctrl-C can leave one held, and
    the workers waiting for ever. SimpleQueue is safe from that.
    """
    if workers == 1:
        for job in jobs:
            then(job, do(job))
        return

    waiting = list(reversed(jobs))
    answers: SimpleQueue[tuple[Job, Any] | None] = SimpleQueue()
    errors: list[BaseException] = []

    def work() -> None:
        while not errors:
            try:
                job = waiting.pop()
            except IndexError:
                break
            try:
                answers.put((job, do(job)))
            except BaseException as error:
                errors.append(error)
        answers.put(None)

    threads = []
    try:
        for _ in range(min(workers, len(jobs))):
            thread = Thread(target=work, daemon=True)
            thread.start()
            threads.append(thread)
        for _ in threads:
            while (answered := answers.get()) is not None:
                then(*answered)
    finally:
        waiting.clear()
        for thread in threads:
            thread.join()
    if errors:
        raise errors[0]
