"""Times the bridge loop around models that take no time: its own cost a turn, and what workers gain.

python benches/loop.py
"""

import statistics
import time
from tempfile import TemporaryDirectory

from frontier_opd.loop import BridgeLoop, Options, Response, Step

TOKENS = 64


class Corridor:
    def __init__(self, seconds):
        self.seconds = seconds

    def reset(self, task):
        self.room = 0
        return "You are in a corridor. " * 20

    def step(self, action):
        if self.seconds:
            time.sleep(self.seconds)
        self.room += len(action)
        return Step(f"You are in room {self.room}. " * 20, legal=True, reward=0.0)

    def state_key(self):
        return self.room


class Model:
    scores_trajectories = True

    def __init__(self, action):
        self.action, self.logp = action, [-(token + len(action)) / 77 for token in range(TOKENS)]

    def respond(self, contexts):
        return [Response(self.action, range(TOKENS), logp=self.logp) for _ in contexts]

    def score(self, contexts, responses):
        return [self.logp] * len(contexts)


def seconds_a_turn(step_seconds, **options):
    models = Model("walk"), Model("run")
    loop = BridgeLoop(lambda: Corridor(step_seconds), *models, tasks=range(8), options=Options(**options))
    with TemporaryDirectory() as folder:
        start = time.perf_counter()
        result = loop.run(folder)
        return (time.perf_counter() - start) / result.metrics()["spent/total"]


if __name__ == "__main__":
    own = statistics.median(seconds_a_turn(0) for _ in range(5))
    print(f"The loop's own time, with a folder and responses of {TOKENS} tokens: {own * 1e3:.2f} ms a turn")
    short = {"max_turns": 4, "budget": 1}
    for step in (0.01, 0.02, 0.05):
        ratio = statistics.median(
            seconds_a_turn(step, **short) / seconds_a_turn(step, workers=8, **short) for _ in range(5)
        )
        print(f"With steps that sleep for {step * 1e3:.0f} ms, 8 workers are {ratio:.1f} times as fast as 1")
