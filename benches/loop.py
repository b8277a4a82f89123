"""Times the bridge loop around models that take no time: its own cost a turn, and a run with uneven steps.

python benches/loop.py
"""

import random
import statistics
import time
from tempfile import TemporaryDirectory

from frontier_opd.loop import BridgeLoop, Options, Response, Step

TOKENS = 64
RUNS = 5
EPISODES, TURNS = 32, 30
QUICK_STEP_SECONDS, SLOW_STEP_SECONDS, SLOW_SHARE = 0.01, 1.0, 0.05


class Corridor:
    def __init__(self, step_seconds=None):
        """`step_seconds` has a list for each task, with the time of each of its steps."""
        self.step_seconds = step_seconds

    def reset(self, task):
        self.room = 0
        self.waits = iter(self.step_seconds[task]) if self.step_seconds else None
        return "You are in a corridor. " * 20

    def step(self, action):
        if self.waits:
            time.sleep(next(self.waits))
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


def timed_run(make_environment, tasks, **options):
    """Returns the seconds that a run with a folder takes, and the turns that it generates."""
    loop = BridgeLoop(make_environment, Model("walk"), Model("run"), tasks=range(tasks), options=Options(**options))
    with TemporaryDirectory() as folder:
        start = time.perf_counter()
        result = loop.run(folder)
        return time.perf_counter() - start, result.metrics()["spent/total"]


def own_seconds_a_turn(batch_size):
    seconds, turns = timed_run(Corridor, tasks=8, batch_size=batch_size)
    return seconds / turns


def times_the_slowest_episode(seed):
    rng = random.Random(seed)
    step_seconds = [
        [SLOW_STEP_SECONDS if rng.random() < SLOW_SHARE else QUICK_STEP_SECONDS for _ in range(TURNS)]
        for _ in range(EPISODES)
    ]
    options = {"trajectories": 1, "max_turns": TURNS, "budget": 0, "workers": EPISODES}
    seconds, _ = timed_run(lambda: Corridor(step_seconds), tasks=EPISODES, **options)
    return seconds / max(map(sum, step_seconds))


if __name__ == "__main__":
    for batch_size in (32, 1):
        own = statistics.median(own_seconds_a_turn(batch_size) for _ in range(RUNS))
        print(f"The loop's own time, in batches of {batch_size} with {TOKENS} tokens each: {own * 1e3:.2f} ms a turn")
    ratio = statistics.median(map(times_the_slowest_episode, range(RUNS)))
    print(f"With {SLOW_SHARE:.0%} of steps at {SLOW_STEP_SECONDS} s, a run takes {ratio:.2f} times its slowest episode")
