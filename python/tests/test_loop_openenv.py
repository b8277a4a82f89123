"""The adapter for OpenEnv, against that package's own server on loopback."""

import socket
import threading
import time
from contextlib import contextmanager

import pytest
from loop_world import make_loop, verdicts

from frontier_opd.loop import OpenEnvEnvironment, Response

server = pytest.importorskip("openenv.core.env_server")
uvicorn = pytest.importorskip("uvicorn")

RAISES, STALLS = 1, 2


class Move(server.Action):
    by: int


class Place(server.Observation):
    position: int


@contextmanager
def serving(sessions):
    """Yields the address, and the list of the server's open environments."""
    over, open_lines = threading.Event(), []

    class Line(server.Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = server.State()

        def reset(self, seed=None):
            self.task, self.position = seed, 0
            open_lines.extend([] if self in open_lines else [self])
            return Place(position=0)

        def step(self, action):
            if (self.task, self.position) == (RAISES, 2):
                raise RuntimeError("the sandbox died")
            if (self.task, self.position) == (STALLS, 3):
                over.wait()
            self.position += action.by
            return Place(position=self.position, reward=0.5, done=self.position == 7)

        def close(self):
            if self in open_lines:
                open_lines.remove(self)

    app = server.create_fastapi_app(Line, Move, Place, max_concurrent_envs=sessions)
    running = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=running.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: running.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", open_lines
        finally:
            over.set()
            running.should_exit = True
            thread.join(60)


def wait_until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Mover:
    def __init__(self, action, logp):
        self.action, self.logp = action, logp

    def respond(self, contexts):
        return [Response(self.action, [context.observation["position"]]) for context in contexts]

    def score(self, contexts, responses):
        return [[self.logp if response.token_ids[0] < 100 else -1.0] for response in responses]


def loop_on(address, tasks, action="1", **options):
    def environment():
        return OpenEnvEnvironment(address, action=lambda text: {"by": int(text)})

    return make_loop(Mover(action, -0.5), Mover("100", -2.0), environment, tasks, budget=2, **options)


def test_task_that_raises_and_one_that_stalls_cost_only_themselves():
    with serving(sessions=4) as (address, open_lines):
        with loop_on(address, range(5), batch_size=3, on_error="skip", step_timeout=3) as loop:
            result = loop.run()
        wait_until(lambda: [line.task for line in open_lines] == [STALLS])
    assert [(row["task"], row["turn"], row["cause"]) for row in result.failures] == [(1, 2, "error"), (2, 3, "timeout")]
    assert "the sandbox died" in result.failures[0]["reason"]
    assert [sum(row["task"] == task for row in result.rollouts) for task in range(5)] == [7, 2, 3, 7, 7]
    assert (verdicts(result), result.metrics()["rollouts/reward"]) == (["accepted"] * 6, 3.5)


def test_server_with_one_session_goes_on_after_an_error_and_says_when_it_is_full():
    with serving(sessions=1) as (address, _):
        with loop_on(address, [RAISES, 0], batch_size=1, on_error="skip") as loop:
            assert len(loop.run().failures) == 1
        with loop_on(address, [0], action="left", batch_size=1) as loop:
            assert loop.run().metrics()["rollouts/legal"] == 0
        with loop_on(address, [0, 3]) as loop, pytest.raises(ConnectionError, match="lower batch_size"):
            loop.run()
