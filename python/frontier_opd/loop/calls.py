"""Calls the user's code from the episodes' coroutines, without ever blocking their event loop.

    an async function               is awaited on the event loop
    a model's plain method          runs on the caller's thread, one call at a time
    an environment's plain method   runs there too, or on worker threads if there are `workers` or a `step_timeout`

Under `BridgeLoop.run`, the event loop is on a background thread, and the caller's thread does nothing but serve these
calls. So plain code sees the caller's thread and no running event loop, and Ctrl-C interrupts it, never the loop's
own bookkeeping. Under `run_async` the event loop is the caller's, and one helper thread stands in for the caller's.

The threads are not a ThreadPoolExecutor's. That cannot abandon a hung call, and it takes locks in Python code, which
Ctrl-C can leave held. SimpleQueue is safe from that.
"""

from __future__ import annotations

import asyncio
import inspect
import os
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

# After an error, calls that are under way get this long to return, so that their answers are saved.
_GRACE_SECONDS = 5.0
# After Ctrl-C, the event loop gets this long to stop. It needs more only if an async method blocks it.
_STOP_SECONDS = 2.0
# On Windows, Ctrl-C does not interrupt a wait, so the caller's thread never waits for longer than this at a time.
_POLL_SECONDS = 0.2


class CallFailed(Exception):
    """Carries what the user's code raised, to tell it from the loop's own errors, such as a full disk."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(error)
        self.error = error


class RunFailed(Exception):
    """Carries the exception of a failed call out to the caller, once it is known to end the run."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(error)
        self.error = error


class StepTimeout(TimeoutError):
    """A call took longer than `Options.step_timeout`."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"the call did not return within the step_timeout of {seconds:g} s")


@contextmanager
def blaming_the_call() -> Iterator[None]:
    """Treat an exception in the block, which checks a call's answer, as a failure of that call."""
    try:
        yield
    except CallFailed:
        raise
    except Exception as error:
        raise CallFailed(error) from None


@dataclass(eq=False)
class _Job:
    """One call of a plain function."""

    function: Callable[[], Any]
    answer: asyncio.Future[Any]
    on_worker: bool
    started_at: float | None = None
    abandoned: bool = False


class Calls:
    """The tasks and threads of one run.

    Args:
        event_loop: Where the episodes' coroutines run.
        workers: The threads for environments' plain methods. With 0, the caller's thread takes them.
        timeout: The most seconds for a call that can be abandoned: an async one, or one on a worker.
        is_fatal: Whether an exception of the user's code will end the run. No call begins after one that will.
    """

    def __init__(
        self,
        event_loop: asyncio.AbstractEventLoop,
        workers: int,
        timeout: float | None,
        is_fatal: Callable[[BaseException], bool],
    ) -> None:
        self.event_loop, self.is_fatal = event_loop, is_fatal
        self.episodes_away = 0
        """The episodes that wait for a worker or an async call, which may take any time."""
        self.on_going_away: Callable[[], None] = lambda: None
        """Is called whenever `episodes_away` has risen, since a batch may then have nobody left to wait for."""
        self._workers, self._timeout = workers, timeout
        self._workers_started = 0
        self._caller_jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._worker_jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._unanswered: set[_Job] = set()
        self._answered: deque[tuple[_Job, Any]] = deque()
        """The jobs that a thread has finished, with their answers, until the event loop takes them."""
        self._delivery_is_due = False
        """The event loop has been woken to take them."""
        self._tasks: set[asyncio.Task[Any]] = set()
        self._async_calls: set[asyncio.Task[Any]] = set()
        self._outcome: asyncio.Future[BaseException | None] = event_loop.create_future()
        self._stopping = False

    async def call(
        self,
        function: Callable[[], Any],
        *,
        is_async: bool = False,
        on_worker: bool = False,
        episodes: int = 0,
    ) -> Any:
        """Return what `function` returns, after awaiting it if it is awaitable.

        Args:
            function: Calls the user's code.
            is_async: Call it on the event loop's thread, as suits a function that only makes a coroutine.
            on_worker: It goes to a worker, if there are any.
            episodes: The number of episodes that wait for the answer.

        Raises:
            CallFailed: It raised an exception, or timed out.
        """
        await self.unless_stopping()
        if is_async:
            with blaming_the_call():
                answer = function()
        elif on_worker and self._workers:
            with self._away(episodes):
                answer = await self._on_thread(function, on_worker=True)
        else:
            answer = await self._on_thread(function, on_worker=False)
        if inspect.isawaitable(answer):
            with self._away(episodes):
                answer = await self._on_event_loop(answer)
        if isinstance(answer, CallFailed):
            raise answer
        return answer

    async def unless_stopping(self) -> None:
        """Return at once, or, if the run is stopping, wait to be cancelled."""
        if self._stopping:
            await self.event_loop.create_future()

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `coroutine` beside the others. If it raises an exception, that ends the run."""
        task = self.event_loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._task_ended)
        return task

    async def run_async(self, main: Callable[[Calls], Coroutine[Any, Any, None]]) -> None:
        """Run `main(self)` in the caller's event loop."""
        _start_thread(self._serve_caller_jobs_on_helper)
        try:
            error = await self._supervise(main)
        finally:
            self._caller_jobs.put(None)
        if error is not None:
            raise error

    def run(self, main: Callable[[Calls], Coroutine[Any, Any, None]]) -> None:
        """Run `main(self)` in the background event loop, and serve the caller's jobs on this thread meanwhile."""
        supervisors: list[asyncio.Task[BaseException | None]] = []
        ended: SimpleQueue[None] = SimpleQueue()

        def start() -> None:
            supervisors.append(self.event_loop.create_task(self._supervise(main)))
            supervisors[0].add_done_callback(end)

        def end(_: object) -> None:
            self._caller_jobs.put(None)
            ended.put(None)

        def cancel() -> None:
            if not supervisors or not supervisors[0].cancel():
                ended.put(None)

        try:
            self.event_loop.call_soon_threadsafe(start)
            self._serve(self._caller_jobs, catching=Exception)
        except BaseException:
            self._stopping = True
            self.event_loop.call_soon_threadsafe(cancel)
            try:
                ended.get(timeout=_STOP_SECONDS)
            except Empty:
                _background.clear()  # It is blocked, so later runs get a new one.
            raise
        if (error := supervisors[0].result()) is not None:
            raise error

    async def _supervise(self, main: Callable[[Calls], Coroutine[Any, Any, None]]) -> BaseException | None:
        """Wait until `main` returns or any task fails, then stop the others. Return the error, if there was one."""
        try:
            self.spawn(main(self)).add_done_callback(lambda _: self._end(None))
            error = await asyncio.shield(self._outcome)
            if error is not None:
                await self._let_calls_return()
            return error.error if isinstance(error, (CallFailed, RunFailed)) else error
        finally:
            self._stopping = True
            for _ in range(self._workers_started):
                self._worker_jobs.put(None)
            # Give the coroutines one turn to record the answers that have come.
            self._deliver()
            try:
                await asyncio.sleep(0)
            finally:
                for task in (*self._tasks, *self._async_calls):
                    task.cancel()

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception() is not None:
            self._end(task.exception())

    def _end(self, error: BaseException | None) -> None:
        self._stopping = True
        if not self._outcome.done():
            self._outcome.set_result(error)

    async def _let_calls_return(self) -> None:
        """Wait for the calls under way: a short while for most, and to its end for one on the caller's thread."""
        deadline = time.monotonic() + _GRACE_SECONDS
        while True:
            begun = [job for job in self._unanswered if job.started_at is not None]
            is_caller_busy = any(not job.on_worker for job in begun)
            is_in_grace = bool(begun or self._async_calls) and time.monotonic() < deadline
            if not is_caller_busy and not is_in_grace:
                return
            await asyncio.sleep(0.002)

    @contextmanager
    def _away(self, episodes: int) -> Iterator[None]:
        self.episodes_away += episodes
        try:
            self.on_going_away()
            yield
        finally:
            self.episodes_away -= episodes

    async def _on_event_loop(self, awaitable: Awaitable[Any]) -> Any:
        """The call gets a task of its own, so that one which ignores its cancellation can be left behind."""

        async def outcome() -> Any:
            try:
                return await awaitable
            except asyncio.CancelledError as error:
                # Nobody reads this if the cancellation was the loop's. A client's own must not pass for the caller's.
                failure = RuntimeError("the call was cancelled from within")
                failure.__cause__ = error
                return CallFailed(failure)
            except BaseException as error:  # In a task, KeyboardInterrupt and SystemExit would stop the event loop.
                return CallFailed(error)

        task = self.event_loop.create_task(outcome())
        self._async_calls.add(task)
        await asyncio.wait([task], timeout=self._timeout)
        self._async_calls.discard(task)
        if self._timeout is not None and task.cancel():
            return CallFailed(StepTimeout(self._timeout))
        return task.result()

    async def _on_thread(self, function: Callable[[], Any], *, on_worker: bool) -> Any:
        job = _Job(function, self.event_loop.create_future(), on_worker)
        self._unanswered.add(job)
        if not on_worker:
            self._caller_jobs.put(job)
            return await job.answer
        if self._workers_started < self._workers:
            self._workers_started += 1
            _start_thread(self._serve_worker_jobs)
        self._worker_jobs.put(job)
        if self._timeout is None:
            return await job.answer
        # The time that a job spends in the queue does not count.
        seconds_left = self._timeout
        while seconds_left > 0:
            await asyncio.wait([job.answer], timeout=seconds_left)
            self._deliver()
            if job.answer.done():
                return job.answer.result()
            if job.started_at is not None:
                seconds_left = job.started_at + self._timeout - time.monotonic()
        # A thread cannot be stopped. It is left to its call, and a new one takes its place.
        job.abandoned = True
        self._unanswered.remove(job)
        _start_thread(self._serve_worker_jobs)
        return CallFailed(StepTimeout(self._timeout))

    def _serve_caller_jobs_on_helper(self) -> None:
        self._serve(self._caller_jobs, catching=BaseException)

    def _serve_worker_jobs(self) -> None:
        self._serve(self._worker_jobs, catching=BaseException)

    def _serve(self, jobs: SimpleQueue[_Job | None], catching: type[BaseException]) -> None:
        """Run jobs on this thread until a None comes."""
        while True:
            try:
                job = jobs.get(timeout=_POLL_SECONDS)
            except Empty:
                continue
            if job is None:
                return
            job.started_at = time.monotonic()
            if self._stopping:
                job.started_at = None
                continue
            try:
                answer = job.function()
            except catching as error:
                answer = CallFailed(error)
            if job.abandoned:
                return
            self._answered.append((job, answer))
            if isinstance(answer, CallFailed) and self.is_fatal(answer.error):
                self._stopping = True
            # One wake-up delivers all the answers that have come by then.
            if not self._delivery_is_due:
                self._delivery_is_due = True
                with suppress(RuntimeError):  # The run was cancelled, and its event loop has been closed.
                    self.event_loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._delivery_is_due = False
        while self._answered:
            job, answer = self._answered.popleft()
            self._unanswered.discard(job)
            if not job.answer.done():
                job.answer.set_result(answer)


def _start_thread(serve: Callable[[], None]) -> None:
    """A daemon thread does not keep the process alive if its call hangs."""
    threading.Thread(target=copy_context().run, args=(serve,), name="frontier-opd", daemon=True).start()


# Empty until the first run.
_background: list[asyncio.AbstractEventLoop] = []


def background_event_loop() -> asyncio.AbstractEventLoop:
    """Return the event loop that all of this process's runs share, since a client's sockets belong to one."""
    if not _background:
        event_loop = asyncio.new_event_loop()
        _start_thread(event_loop.run_forever)
        _background.append(event_loop)
    with suppress(RuntimeError):
        if asyncio.get_running_loop() is _background[0]:
            raise TypeError("inside an async method of an environment or a model, await run_async in place of run")
    return _background[0]


if os.name == "posix":  # A forked child has none of its parent's threads.
    os.register_at_fork(after_in_child=_background.clear)
