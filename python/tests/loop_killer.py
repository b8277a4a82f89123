"""`python loop_killer.py FOLDER N` kills N runs with real signals at seeded moments, and resumes each in a new process.

It prints a line of JSON for each. The processes are forks of this one, which saves starting Python for each.
"""

import json
import os
import random
import signal
import sys
from pathlib import Path

from loop_maze import Run, at_instruction

SIGNALS = [signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT]


def in_new_process(folder, moment=0, number=0, workers=1):
    """Returns the exit status, the turns generated, and the instructions run."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        run = Run(workers=workers)

        def kill():
            if number != signal.SIGINT:
                os.write(writer, json.dumps([run.turns, moment]).encode())
            os.kill(os.getpid(), number)

        try:
            with at_instruction(moment, kill, in_new_threads=True) as count:
                run.loop.run(folder, resume=True)
        except KeyboardInterrupt:
            os.write(writer, json.dumps([run.turns, moment]).encode())
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
        os.write(writer, json.dumps([run.turns, count[0]]).encode())
        os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        turns, instructions = json.load(pipe)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), turns, instructions


def files(folder):
    return {path.name: path.read_text() if path.is_file() else None for path in folder.glob("*")}


if __name__ == "__main__":
    root = Path(sys.argv[1])
    _, _, instructions = in_new_process(root / "unbroken")
    for seed in range(int(sys.argv[2])):
        rng, folder, number = random.Random(seed), root / str(seed), SIGNALS[seed % 4]
        # The final save is short, so a third of the kills aim at it.
        # The count of instructions varies a little with the threads' timing, so the very last ones are left out.
        moment = rng.randint(instructions - 8000 if seed % 3 == 0 else 1, instructions - 1000)
        status, before, _ = in_new_process(folder, moment, number, workers=1 + seed % 5 // 4)
        left = files(folder)
        resumed, after, _ = in_new_process(folder)
        found = {"killed": status == -number, "resumed": resumed == 0, "before": before, "after": after, "left": left}
        print(json.dumps(found | {"files": files(folder)}), flush=True)
