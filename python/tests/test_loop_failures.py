"""Environments and models that raise, hang or run out of context."""

import asyncio
import math
import os
import signal
import sys
import threading
import traceback

import pytest
from loop_world import Line, Student, Teacher, make_loop, verdicts

from frontier_opd.loop import ContextFull, LoopResult, Response, Spent

ONE_AT_A_TIME = {"batch_size": 1, "on_error": "skip"}


def troubled(trouble, at=3, task="bad"):
    """Returns environments that call `trouble` at one position of one task."""

    class Troubled(Line):
        def reset(self, task):
            self.task = task
            return super().reset(task)

        def step(self, action):
            if (self.task, self.position) == (task, at):
                trouble()
            return super().step(action)

    return Troubled


def crash():
    raise OSError("the sandbox died")


@pytest.fixture
def hang():
    """A call that returns only after the test."""
    over = threading.Event()
    yield over.wait
    over.set()


def turns_of(result, task):
    return [row["turn"] for row in result.pool if (row["task"], row["source"]) == (task, "student")]


def without_task(rows, task):
    return [row | {"trial": None} for row in rows if row["task"] != task]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exceptions have notes from Python 3.11 on")
@pytest.mark.parametrize("culprit", ["the environment", "the student's respond"])
def test_exception_passes_through_with_a_note(culprit):
    student = Student(lambda context: crash() if context.observation == 3 and "student" in culprit else "walk")
    with pytest.raises(OSError, match="the sandbox died") as raised:
        make_loop(student, environment=troubled(crash), tasks=["bad"]).run()
    shown = "".join(traceback.format_exception(raised.value))
    assert f"in {culprit}, at task 'bad', trajectory 0, turn 3." in shown
    assert ("in crash" in shown, 'on_error="skip"' in shown, "CallFailed" in shown) == (True, True, False)


@pytest.mark.parametrize("scores_trajectories", [False, True])
@pytest.mark.parametrize("workers", [1, 3])
def test_skipped_episode_keeps_its_whole_turns_and_is_no_finished_one(tmp_path, workers, scores_trajectories, caplog):
    student, teacher = Student(), Teacher()
    student.scores_trajectories = teacher.scores_trajectories = scores_trajectories
    result = make_loop(student, teacher, troubled(crash), ["a", "bad"], on_error="skip", workers=workers).run(tmp_path)
    assert without_task(result.pool, "bad") == without_task(make_loop().run().pool, "bad")
    kept = [(row["turn"], row["remaining_turns"], row["valid_actions"], row["done"]) for row in result.rollouts[8:]]
    assert kept == [(0, 3, True, False), (1, 2, True, False), (2, 1, True, False)]
    reason = "the environment failed: OSError: the sandbox died"
    assert result.failures == [
        {"task": "bad", "trajectory": 0, "turn": 3, "trial_start": None, "cause": "error", "reason": reason}
    ]
    names = ("episodes/failed", "episodes/timed_out", "rollouts/episodes", "rollouts/length", "rollouts/legal")
    assert [result.metrics()[name] for name in names] == [1, 0, 1, 8, 1]
    assert result.summary().endswith("Episodes that failed: 1") and reason in caplog.text
    assert LoopResult.load(tmp_path) == result


def test_trial_that_fails_has_no_verdict():
    result = make_loop(environment=troubled(crash, at=101, task="a"), on_error="skip").run()
    assert ([trial["turn"] for trial in result.trials], len(result.frontier)) == ([2, 3], 4)
    assert [(row["trial_start"], row["turn"]) for row in result.failures] == [(1, 2), (0, 2)]
    assert (verdicts(result), result.spent) == (["accepted"] * 2, Spent(8, 8, 0, 2 + 3))


@pytest.mark.parametrize("method", ["respond", "score", "prompt_ids"])
@pytest.mark.parametrize("is_async", [False, True])
def test_model_that_fails_on_one_context_costs_only_that_episode(method, is_async):
    student = Student()
    student.prompt_ids = lambda contexts: [[1]] * len(contexts)
    sound = getattr(student, method)

    def failing(contexts, *responses):
        return crash() if any((c.task, c.observation) == (5, 3) for c in contexts) else sound(contexts, *responses)

    async def failing_later(*arguments):
        return failing(*arguments)

    setattr(student, method, failing_later if is_async else failing)
    result = make_loop(student, tasks=range(7), budget=0, on_error="skip").run()
    assert [len(turns_of(result, task)) for task in range(7)] == [8, 8, 8, 8, 8, 3, 8]
    assert (result.metrics()["episodes/failed"], student.turns) == (1, 51 + (method == "score"))


@pytest.mark.parametrize("kind", ["one worker", "two workers", "async", "async, ignoring its cancellation", "model"])
def test_hung_call_is_a_failure(kind, hang):
    class Awaiting(troubled(lambda: None)):
        async def step(self, action):
            if (self.task, self.position) == ("bad", 3):
                await stall()
            return super().step(action)

    async def stall():
        try:
            await asyncio.sleep(5)
        except asyncio.CancelledError:
            if "ignoring" not in kind:
                raise
            await asyncio.sleep(5)

    class Hanging(Student):
        async def respond(self, contexts):
            if kind == "model" and any((context.task, context.observation) == ("bad", 3) for context in contexts):
                await stall()
            return super().respond(contexts)

    environment = troubled(hang) if "worker" in kind else Line if kind == "model" else Awaiting
    options = {"on_error": "skip", "step_timeout": 0.5, "workers": 1 + ("two" in kind), "budget": 0}
    result = make_loop(Hanging(), environment=environment, tasks=["a", "bad", "c"], **options).run()
    assert [len(turns_of(result, task)) for task in ("a", "bad", "c")] == [8, 3, 8]
    assert result.summary().endswith("Episodes that failed: 1\nCalls that timed out: 1")


def test_hung_call_raises_by_default_and_a_resumed_run_can_skip_it(tmp_path, hang):
    settings = {"environment": troubled(hang), "tasks": ["a", "bad"], "step_timeout": 0.5}
    with pytest.raises(TimeoutError, match=r"step_timeout of 0\.5 s"):
        make_loop(**settings).run(tmp_path)
    result = make_loop(**settings, on_error="skip").run(tmp_path, resume=True)
    assert (turns_of(result, "bad"), verdicts(result)) == ([0, 1, 2], ["accepted"] * 4)


def test_run_in_which_every_episode_fails_is_an_error_and_can_be_resumed(tmp_path):
    settings = {"tasks": ["bad"], "trajectories": 2, "on_error": "skip"}
    with pytest.raises(RuntimeError, match=r"all 2 episodes failed.*turn 3, the environment failed") as raised:
        make_loop(environment=troubled(crash), **settings).run(tmp_path)
    student = Student()
    assert isinstance(raised.value.__cause__, OSError)
    assert make_loop(student, **settings).run(tmp_path, resume=True) == make_loop(**settings).run()
    assert student.turns == 2 * 4 + 12


def test_failed_environment_is_closed_and_never_used_again():
    made = []

    class Fragile(troubled(crash)):
        closed = broken = False

        def reset(self, task):
            assert not self.broken and not self.closed
            self.broken = task == "bad"
            return super().reset(task)

        def close(self):
            self.closed = True

    loop = make_loop(environment=lambda: made.append(Fragile()) or made[-1], tasks=["bad", "a"], **ONE_AT_A_TIME)
    assert (len(loop.run().failures), [each.closed for each in made]) == (1, [True, False])


def test_next_run_after_an_error_gives_back_the_sessions_of_async_environments():
    sessions, troubles = [], [crash]

    class Remote(troubled(lambda: troubles and troubles.pop()())):
        async def reset(self, task):
            await asyncio.sleep(0.05)
            sessions.extend([] if any(self is other for other in sessions) else [self])
            assert len(sessions) <= 2, "the server is full"
            return super().reset(task)

        async def close(self):
            sessions[:] = [other for other in sessions if other is not self]
            raise ConnectionError("the server has hung up already")

    loop = make_loop(environment=Remote, tasks=["bad", "a"], batch_size=2)
    with pytest.raises(OSError, match="the sandbox died"):
        loop.run()
    assert loop.run() == make_loop(tasks=["bad", "a"]).run()


def test_only_environment_goes_on_after_an_error_but_not_while_it_hangs(hang):
    only = troubled(crash)()
    only.close = lambda: pytest.fail("it is still needed")
    assert len(turns_of(make_loop(environment=lambda: only, tasks=["bad", "a"], **ONE_AT_A_TIME).run(), "a")) == 8
    only = troubled(hang)()
    with pytest.raises(ValueError, match="in use"):
        make_loop(environment=lambda: only, tasks=["bad", "a"], step_timeout=0.5, **ONE_AT_A_TIME).run()


@pytest.mark.parametrize("error", [StopIteration(), SystemExit(3), KeyboardInterrupt()])
@pytest.mark.parametrize("workers", [1, 2])
def test_exceptions_that_asyncio_treats_specially_pass_through(error, workers):
    def trouble():
        raise error

    with pytest.raises(type(error)) as raised:
        make_loop(environment=troubled(trouble), tasks=["bad"], workers=workers).run()
    assert raised.value is error


def test_clients_own_cancellation_is_a_failure():
    class Cancelled(troubled(lambda: None)):
        async def step(self, action):
            if self.task == "bad":
                raise asyncio.CancelledError
            return super().step(action)

    assert len(make_loop(environment=Cancelled, tasks=["a", "bad"], on_error="skip").run().failures) == 1


@pytest.mark.parametrize("kind", ["caller's thread", "worker", "async", "async but blocking"])
def test_one_ctrl_c_ends_a_run_whatever_hangs(tmp_path, kind, hang):
    def press_and_hang():
        os.kill(os.getpid(), signal.SIGINT)
        hang(3600)

    class Awaiting(troubled(press_and_hang if "blocking" in kind else lambda: None)):
        async def step(self, action):
            if kind == "async" and (self.task, self.position) == ("bad", 3):
                os.kill(os.getpid(), signal.SIGINT)
                await asyncio.sleep(3600)
            return super().step(action)

    class Closing(Awaiting if "async" in kind else troubled(press_and_hang)):
        def close(self):
            hang()

    loop = make_loop(environment=Closing, tasks=["a", "bad"], workers=1 + (kind == "worker"))
    with pytest.raises(KeyboardInterrupt), loop:
        loop.run(tmp_path)
    assert make_loop(tasks=["a", "bad"]).run(tmp_path, resume=True) == make_loop(tasks=["a", "bad"]).run()


def test_cancelled_run_async_carries_on(tmp_path):
    async def main():
        stalled = asyncio.Event()

        class Stalling(Line):
            async def step(self, action):
                if self.position == 3 and not stalled.is_set():
                    stalled.set()
                    await asyncio.sleep(3600)
                return super().step(action)

        loop = make_loop(student, environment=Stalling)
        running = asyncio.create_task(loop.run_async(tmp_path))
        await stalled.wait()
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        return await loop.run_async(tmp_path)

    student = Student()
    assert (asyncio.run(main()), student.turns) == (make_loop().run(), 8 + 12)


@pytest.mark.parametrize("scores_trajectories", [False, True])
@pytest.mark.parametrize(("role", "method"), [(0, "respond"), (0, "prompt_ids"), (0, "score"), (1, "score")])
def test_full_context_ends_its_episode_alone(role, method, scores_trajectories):
    models = Student(), Teacher()
    models[0].prompt_ids = lambda contexts: [[1]] * len(contexts)
    models[0].scores_trajectories = models[1].scores_trajectories = scores_trajectories
    sound = getattr(models[role], method)

    def limited(contexts, *responses):
        if full := [at for at, context in enumerate(contexts) if context.task == 1 and len(context.history) >= 5]:
            raise ContextFull(full, "600 tokens, for 512 positions")
        return sound(contexts, *responses)

    setattr(models[role], method, limited)
    result = make_loop(*models, tasks=range(3), budget=0).run()
    assert [len(turns_of(result, task)) for task in range(3)] == [8, 5, 8]
    assert result.failures[0]["reason"].endswith(": 600 tokens, for 512 positions")
    names = ("episodes/context_full", "episodes/failed", "rollouts/episodes")
    assert [result.metrics()[name] for name in names] == [1, 0, 3]


@pytest.mark.parametrize(("indices", "words"), [([0], "no episode has a whole turn"), ([], "names"), ([1], "names")])
def test_context_full_that_leaves_nothing_or_names_nothing_is_an_error(indices, words):
    def policy(context):
        raise ContextFull(indices)

    with pytest.raises(ValueError, match=words):
        make_loop(Student(policy)).run()


def test_skipped_responses_are_counted_and_a_run_of_nothing_else_is_an_error():
    teacher = Teacher()
    teacher.logp = lambda token: -math.inf if token % 2 else -1.0
    result = make_loop(teacher=teacher, budget=0, on_invalid="skip").run()
    assert result.metrics()["responses/skipped"] == 4 and result.summary().endswith("an invalid log-prob: 4")
    teacher.logp = lambda token: -math.inf
    with pytest.raises(ValueError, match=r"no token to train on.* 8 were skipped"):
        make_loop(teacher=teacher, on_invalid="skip").run()
    with pytest.raises(ValueError, match=r"no token to train on.* 8 have no active token"):
        make_loop(Student(lambda context: Response("walk", [1], [0]))).run()


def test_task_that_starts_in_several_states_is_noticed(caplog):
    starts = iter(range(100))

    class Wandering(Line):
        def reset(self, task):
            super().reset(task)
            self.position = next(starts) if task == "b" else 0
            return self.position

    result = make_loop(environment=Wandering, tasks=["a", "b"], trajectories=2, budget=0).run()
    assert "task 'b' began in different states" in caplog.text
    assert result.summary().endswith("Tasks that started in more than one state: 1")
