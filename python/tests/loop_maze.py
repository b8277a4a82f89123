"""A world for the loop's tests in which every response and log-prob depends on the whole context.

So a resumed run gives the result of an unbroken one only if it rebuilds each context exactly.
"""

import sys
import threading
import zlib
from contextlib import contextmanager
from dataclasses import dataclass

from frontier_opd.loop import BridgeLoop, Options, Response, Step


@dataclass(frozen=True)
class View:
    room: int


class Maze:
    """Shows its room as text, as JSON or as an object, by the task. Episodes end after different numbers of turns."""

    def reset(self, task):
        self.show = {"text": str, "json": lambda room: {"room": [room]}, "object": View}[task]
        self.room = len(task)
        return self.show(self.room)

    def step(self, action):
        self.room += int(action)
        done = self.room > 15
        return Step(self.show(self.room), legal=True, done=done, reward=int(action) / 4, success=done, info={"n": 1})

    def state_key(self):
        return self.room


class Hasher:
    """Counts the turns that it generates, and keeps the contexts of each call to score."""

    def __init__(self, name, scores_trajectories):
        self.name, self.scores_trajectories, self.turns, self.scored = name, scores_trajectories, 0, []

    def prompt_ids(self, contexts):
        past = [[f"{turn.observation!r} {turn.response!r}" for turn in context.history] for context in contexts]
        texts = [[self.name, *turns, repr(c.observation)] for c, turns in zip(contexts, past, strict=True)]
        return [[zlib.crc32(text.encode()) for text in prompt] for prompt in texts]

    def respond(self, contexts):
        draws = [zlib.crc32(repr(prompt).encode()) for prompt in self.prompt_ids(contexts)]
        self.turns += len(contexts)
        return [Response(str(1 + draw % 3), [draw % 3, draw % 5], fields={"by": self.name}) for draw in draws]

    def score(self, contexts, responses):
        self.scored.append(contexts)
        pairs = zip(self.prompt_ids(contexts), responses, strict=True)
        return [[-zlib.crc32(repr((p, token)).encode()) / 2**32 for token in r.token_ids] for p, r in pairs]


class Run:
    def __init__(self, environment=Maze, tasks=("text", "json", "object"), scores_trajectories=True, **options):
        self.student, self.teacher = Hasher("student", scores_trajectories), Hasher("teacher", scores_trajectories)
        small = {"trajectories": 1, "max_turns": 6, "budget": 1, "continuation_horizon": 2, "batch_size": 2}
        self.loop = BridgeLoop(environment, self.student, self.teacher, tasks=tasks, options=Options(**small | options))

    @property
    def turns(self):
        return self.student.turns + self.teacher.turns


@contextmanager
def at_instruction(number, act, *, in_new_threads=False):
    """Calls `act` before this thread's `number`-th bytecode instruction in the loop's package. Yields their count."""
    count = [0]

    def trace(frame, event, argument):
        if event == "call":
            frame.f_trace_opcodes = True
            return trace if frame.f_globals.get("__package__") == "frontier_opd.loop" else None
        if event == "opcode":
            count[0] += 1
            if count[0] == number:
                act()
        return trace

    sys._getframe().f_trace_opcodes = True  # Python 3.12 traces none unless one frame has asked first.
    threading.settrace(trace if in_new_threads else None)
    sys.settrace(trace)
    try:
        yield count
    finally:
        sys.settrace(None)
        threading.settrace(None)
