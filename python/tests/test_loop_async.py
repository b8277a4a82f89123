"""Async methods, the two ways to run, and episodes that advance alone."""

import asyncio
import random
import threading
import time
from types import SimpleNamespace

import pytest
from loop_maze import Maze, Run
from loop_world import Line, Student, Teacher, make_loop, prompting_student

from frontier_opd.loop import LoopResult, Response


def made_async(owner, *names, hidden=False):
    """A `hidden` method is a plain function that returns a coroutine."""

    def wrap(method):
        async def wrapped(*arguments):
            await asyncio.sleep(random.random() / 2000)
            return method(*arguments)

        return (lambda *arguments: wrapped(*arguments)) if hidden else wrapped

    for name in names:
        setattr(owner, name, wrap(getattr(owner, name)))
    return owner


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize("name", ["make", "reset", "step", "state_key", "respond", "score", "prompt_ids", "all"])
def test_any_method_may_be_async(name, hidden):
    def changed(owner, *names):
        return made_async(owner, *(each for each in names if name in (each, "all")), hidden=hidden)

    maker = changed(SimpleNamespace(make=lambda: changed(Line(), "reset", "step", "state_key")), "make")
    student = changed(prompting_student(), "respond", "score", "prompt_ids")
    loop = make_loop(student, changed(Teacher(), "respond", "score"), maker.make, trajectories=3, batch_size=2)
    assert loop.run() == make_loop(prompting_student(), trajectories=3).run()


@pytest.mark.parametrize("seed", range(4))
def test_timing_changes_no_result(seed):
    class Uneven(Maze):
        async def step(self, action):
            await asyncio.sleep(random.choice([0, 0, 0.001, 0.01]))
            return super().step(action)

    settings = {"trajectories": 2, "budget": 3, "scores_trajectories": seed % 2 == 0}
    assert Run(Uneven, batch_size=2 + seed, **settings).loop.run() == Run(**settings).loop.run()


def test_turn_keys_differ_between_turns_and_not_between_runs():
    def keys(**options):
        student, teacher = Student(), Teacher()
        make_loop(student, teacher, tasks=[1, "a"], trajectories=2, **options).run()
        return sorted(context.turn_key for batch in student.responded + teacher.responded for context in batch)

    assert keys() == keys(batch_size=3, workers=2)
    assert len(set(keys())) == len(keys()) == 4 * 8 + 8 * 4


def test_run_async_uses_the_callers_event_loop_and_leaves_it_free(tmp_path):
    seen = set()

    class Watching(Line):
        async def step(self, action):
            seen.add(asyncio.get_running_loop())
            return super().step(action)

    async def main():
        event_loop = asyncio.get_running_loop()

        def policy(context):
            # This would wait for ever if the model held up the event loop.
            return asyncio.run_coroutine_threadsafe(asyncio.sleep(0, "walk"), event_loop).result(timeout=60)

        return await make_loop(Student(policy), environment=Watching).run_async(tmp_path), event_loop

    result, event_loop = asyncio.run(main())
    assert (result, LoopResult.load(tmp_path), seen) == (make_loop().run(), result, {event_loop})


def test_run_works_inside_a_running_event_loop_as_in_a_notebook():
    async def cell():
        return make_loop(environment=lambda: made_async(Line(), "step")).run()

    assert asyncio.run(cell()) == make_loop().run()


def test_plain_method_may_run_an_event_loop_of_its_own():
    class Wrapping(Line):
        def step(self, action):
            return asyncio.run(asyncio.sleep(0, super().step(action)))

    assert make_loop(environment=Wrapping).run() == make_loop().run()


def test_runs_share_one_event_loop_for_a_models_connections():
    seen = set()

    class Connected(Student):
        async def respond(self, contexts):
            seen.add(asyncio.get_running_loop())
            return super().respond(contexts)

    for _ in range(2):
        make_loop(Connected()).run()
    assert len(seen) == 1


@pytest.mark.parametrize("kind", ["threads", "async environment", "async model"])
def test_no_episode_waits_for_another(kind):
    """The first task stands still until all the others, which also queue for places, have played to their ends."""
    others_done, ended = threading.Event(), []

    class Blocking(Line):
        def reset(self, task):
            self.task = task
            return super().reset(task)

        def step(self, action):
            if self.task == 0 and kind == "threads":
                assert others_done.wait(60)
            if len(self.actions) == 7:
                ended.append(self.task)
                others_done.set() if len(ended) == 5 else None
            return super().step(action)

    class Awaiting(Blocking):
        async def step(self, action):
            assert self.task != 0 or await asyncio.to_thread(others_done.wait, 60)
            return super().step(action)

    class Slow(Teacher):
        scores_trajectories = True

        async def score(self, contexts, responses):
            assert contexts[0].task != 0 or await asyncio.to_thread(others_done.wait, 60)
            return super().score(contexts, responses)

    if kind == "async model":
        # Task 0 is scored while the others play, since it ends at once.
        student = Student(lambda context: "quit" if context.task == 0 else "walk")
        loop = make_loop(student, Slow(), Blocking, range(6), budget=0, batch_size=3)
    else:
        environment, workers = (Blocking, 3) if kind == "threads" else (Awaiting, 1)
        loop = make_loop(environment=environment, tasks=range(6), budget=0, batch_size=3, workers=workers)
    assert loop.run().finished and sorted(ended[:5]) == [1, 2, 3, 4, 5]


def test_quick_async_environments_keep_the_batches_whole():
    class Quick(Line):
        async def step(self, action):
            await asyncio.sleep(0)
            return super().step(action)

    student = Student()
    make_loop(student, environment=Quick, trajectories=16, budget=0).run()
    assert list(map(len, student.responded)) == [16] * 8


def test_model_is_told_of_each_runs_start_and_end_and_its_reading_is_counted(tmp_path):
    class Counting(Student):
        tokens_read, fails = 1000, True

        def start_run(self):
            log.append(("start", threading.current_thread()))

        def end_run(self):
            log.append(("end", threading.current_thread()))

        def respond(self, contexts):
            if self.turns == 3 and self.fails:
                raise ConnectionError
            self.tokens_read += 10 * len(contexts)
            return super().respond(contexts)

    log, second = [], Counting()
    with pytest.raises(ConnectionError):
        make_loop(Counting(), budget=0).run(tmp_path)
    second.fails = False
    metrics = make_loop(second, budget=0).run(tmp_path, resume=True).metrics()
    assert log == [("start", threading.current_thread()), ("end", threading.current_thread())] * 2
    assert (metrics["tokens_read/student"], "tokens_read/teacher" in metrics) == (80, False)
    assert LoopResult.load(tmp_path).metrics() == metrics


def test_truncated_response_is_marked_and_counted():
    result = make_loop(Student(lambda c: Response("walk", [c.observation], truncated=c.observation in (1, 103)))).run()
    assert [row["truncated"] for row in result.rollouts] == [False, True, *[False] * 6]
    assert result.metrics()["responses/truncated"] == 1 + 3
    assert result.summary().endswith("Responses that were cut off: 4")


class Saving(Line):
    def snapshot(self):
        return self.position

    def restore(self, position):
        self.position = position


@pytest.mark.parametrize("is_async", [False, True])
def test_trial_starts_from_a_snapshot_with_the_history_of_a_replay(is_async):
    log, teacher, replayed = [], Teacher(), Teacher()

    def environment():
        return made_async(Saving(log), *(("snapshot", "restore") if is_async else ()))

    assert make_loop(teacher=teacher, environment=environment).run() == make_loop(teacher=replayed).run()
    assert log[1:] == [["leap", "walk", "walk", "walk"]] * 4
    contexts = [{c.turn_key: c for batch in model.responded for c in batch} for model in (teacher, replayed)]
    assert contexts[0] == contexts[1]


def test_restored_state_is_checked():
    class Forgetful(Saving):
        def restore(self, position):
            self.position = 1

    (trial,) = make_loop(environment=Forgetful, budget=1).run().trials
    assert (trial["replay_succeeded"], trial["reason"]) == (False, "the restored snapshot reached 'at 1', not 'at 2'")


def test_trial_of_a_resumed_run_has_no_snapshot_and_replays(tmp_path):
    with pytest.raises(ZeroDivisionError):
        make_loop(teacher=Teacher(lambda context: 1 / 0), environment=Saving).run(tmp_path)
    assert make_loop(environment=Saving).run(tmp_path, resume=True) == make_loop().run()


@pytest.mark.parametrize("way", ["with", "close", "async with"])
@pytest.mark.parametrize("is_async", [False, True])
def test_environments_are_closed_once_even_if_one_cannot_be(way, is_async, caplog):
    made, closed = [], []

    class Closing(Line):
        def close(self):
            closed.append(id(self))
            if self is made[0]:
                raise OSError("already gone")

    def environment():
        made.append(made_async(Closing(), *(["close"] if is_async else [])))
        return made[-1]

    loop = make_loop(environment=environment, trajectories=3, budget=1)

    async def in_event_loop():
        async with loop:
            await loop.run_async()

    if way == "async with":
        asyncio.run(in_event_loop())
    elif way == "with":
        with loop:
            loop.run()
    else:
        loop.run()
        assert closed == []
    loop.close()
    assert (sorted(closed), len(made)) == (sorted(map(id, made)), 3)
    assert "already gone" in caplog.text


def test_finished_runs_leave_no_threads_behind():
    make_loop().run()
    before = threading.active_count()
    make_loop(trajectories=4, workers=4).run()
    asyncio.run(make_loop().run_async())
    deadline = time.monotonic() + 60
    while threading.active_count() > before:
        assert time.monotonic() < deadline
        time.sleep(0.01)
