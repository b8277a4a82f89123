"""Runs the bridge loop on ScienceWorld with two local language models, and writes its files and the report.

    pip install '.[transformers]' scienceworld tqdm    # ScienceWorld needs a Java runtime
    python examples/scienceworld.py

It shows the wiring. The default models are far too small to solve the tasks, and nothing is trained.
"""

from __future__ import annotations

import sys
from pathlib import Path

# Python searches a script's own folder first, where it would take this file for the ScienceWorld package.
if Path(sys.path[0]).resolve() == Path(__file__).resolve().parent:
    del sys.path[0]

import argparse
import re
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import torch
from scienceworld import ScienceWorldEnv  # type: ignore[attr-defined]  # mypy makes the same mistake
from tqdm import tqdm
from transformers import AutoModelForCausalLM

import frontier_opd as fo
from frontier_opd.loop import BridgeLoop, Context, Options, Step
from frontier_opd.models import TransformersModel

RECENT_ACTIONS = 3


@dataclass(frozen=True)
class View:
    """What a model is shown in one turn."""

    goal: str
    room: str
    inventory: str
    feedback: str
    actions: Sequence[str]

    def __str__(self) -> str:
        """Return the text that is saved as the turn's observation."""
        return "\n".join(part.strip() for part in (self.goal, self.feedback, self.room, self.inventory) if part)


class World:
    """The loop's `Environment`: one simulator, which is one Java process. A task is `NAME:VARIATION`."""

    def __init__(self) -> None:
        """Start the simulator."""
        self._simulator = ScienceWorldEnv()
        self._info: dict[str, Any] = {}

    def reset(self, task: str) -> View:
        """Load the task with open doors, so that a few turns can go somewhere."""
        name, _, variation = task.partition(":")
        self._simulator.load(name, int(variation or 0), "openDoors")
        if not 0 <= int(variation or 0) < (variations := self._simulator.get_max_variations(name)):
            raise ValueError(f"{name} has the variations 0 to {variations - 1}")
        _, self._info = self._simulator.reset()
        return self._view("")

    def step(self, action: str) -> Step[View]:
        """Take an action. It is illegal if the simulator does not know it or finds it ambiguous."""
        feedback, reward, done, self._info = self._simulator.step(action)
        ambiguous = feedback.startswith("Ambiguous request")
        if ambiguous:
            # The simulator now waits for the number of a choice, and a blank line withdraws the request.
            _, _, done, self._info = self._simulator.step("")
        legal = not ambiguous and not feedback.startswith("No known action")
        view = self._view(feedback.partition("\n")[0])
        return Step(view, legal, done, reward=reward, success=self._info["score"] >= 100)

    def state_key(self) -> str:
        """Name the room and what is in it and in the inventory.

        The admissible actions are left out, and the words of each line are sorted: from one reset to the next,
        ScienceWorld can call an object by another name, and list a container's contents in another order.
        """
        parts = (self._info["look"], self._info["inv"])
        lines = [sorted(" ".join(sorted(re.findall(r"\w+", line))) for line in part.splitlines()) for part in parts]
        room = self._info["look"].partition(".")[0].rpartition("called the ")[2]
        return f"{room} {fo.state_key(repr(lines), [])}"

    def close(self) -> None:
        """End the Java process."""
        self._simulator.close()

    def _view(self, feedback: str) -> View:
        info = self._info
        goal = info["taskDesc"].removeprefix("Task Description:")
        return View(goal, info["look"], info["inv"], feedback, sorted(set(info["valid"]) - {"reset task"}))


def prompt(context: Context[View]) -> list[dict[str, str]]:
    """Show the view and the last few actions. The whole history would be slow on a CPU."""
    view = context.observation
    recent = "; ".join(turn.response.action for turn in context.history[-RECENT_ACTIONS:])
    lines = (
        view.goal,
        view.room,
        view.inventory,
        f"Your last actions: {recent}. {view.feedback}" if recent else "",
        'Answer with one action, such as "go to kitchen", "open fridge" or "pick up orange".',
    )
    return [{"role": "user", "content": "\n".join(" ".join(line.split()) for line in lines if line)}]


def load(name: str, device: str) -> TransformersModel:
    """Return a model that may only answer with an admissible action."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    return TransformersModel(model, prompt=prompt, choices=lambda context: context.observation.actions)


def parse_arguments() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    """Read the command line."""
    parser = argparse.ArgumentParser(
        description="Run the bridge loop on ScienceWorld, and write its files and the report.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model's name or folder")
    add("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="one with the same tokenizer")
    add("--tasks", nargs="+", default=["boil:0", "find-plant:0"], metavar="NAME:VARIATION", help="ScienceWorld tasks")
    add("--trajectories", type=int, default=4, help="rollouts for each task")
    add("--max-turns", type=int, default=6, help="the most turns of a rollout")
    add("--budget", type=int, default=4, help="the most trials for each task")
    add("--batch-size", type=int, default=4, help="episodes in play, each with a Java process")
    add("--device", default="cpu", help="the torch device of the models")
    add("--seed", type=int, default=0, help="the seed of the sampling")
    add("--output", type=Path, default=Path("scienceworld-run"), help="a run in this folder is resumed")
    return parser, parser.parse_args()


def main() -> None:
    """Run the loop and the report."""
    parser, arguments = parse_arguments()
    output: Path = arguments.output
    if shutil.which("java") is None:
        parser.error("ScienceWorld needs a Java runtime, and there is no java on the PATH")
    try:
        names = ("trajectories", "max_turns", "budget", "batch_size")
        options = Options(**{name: getattr(arguments, name) for name in names})
    except ValueError as error:
        parser.error(str(error))
    student, teacher = (load(name, arguments.device) for name in (arguments.student, arguments.teacher))
    torch.manual_seed(arguments.seed)

    with ExitStack() as stack:
        bar = stack.enter_context(tqdm(unit="turn"))

        def show(played: int, most: int) -> None:
            bar.total = most
            bar.update(played - bar.n)

        def make_world() -> World:
            return stack.enter_context(closing(World()))

        loop = BridgeLoop(make_world, student, teacher, tasks=arguments.tasks, options=options)
        result = loop.run(output, resume=True, progress=show)

    print(f"{'task':<14}{'trajectory':>10}{'turn':>6}  {'bridge':<30}{'gain':>7}  verdict")
    for trial, decision in zip(result.trials, result.verdicts, strict=True):
        bridge = "; ".join(response["action"] for response in trial["bridge"])
        gain = "" if decision["gain"] is None else f"{decision['gain']:+.3f}"
        start = f"{trial['task']:<14}{trial['trajectory']:>10}{trial['turn']:>6}"
        print(f"{start}  {bridge:<30}{gain:>7}  {decision['verdict']}")
    print(f"\n{result.summary()}")
    fo.report(result, output=output / "report.html")
    print(f"In {output}: {', '.join(sorted(path.name for path in output.iterdir()))}")


if __name__ == "__main__":
    main()
