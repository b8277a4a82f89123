"""Trains SmolLM2-135M with LoRA on TextWorld games, with SmolLM2-360M as its teacher. The models take about 1 GB.

    pip install '.[transformers]' peft textworld
    python examples/train_textworld.py

The cycle and its checkpoints are those of train.py. It runs on a GPU if there is one.
"""

from __future__ import annotations

import random
from pathlib import Path
from typing import Any

import textworld
import textworld.gym
import torch
from peft import LoraConfig, get_peft_model
from train import parse_arguments, train
from transformers import AutoModelForCausalLM

from frontier_opd.loop import BridgeLoop, Context, GymEnvironment, GymObservation, Options
from frontier_opd.models import TransformersModel

STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
GAMES = 4
OPTIONS = Options(trajectories=2, max_turns=6, budget=2)
LEARNING_RATE = 2e-4


def make_game(folder: Path, number: int) -> str:
    """Compile a small random quest into `folder`, unless it is there already, and return its file."""
    path = folder / f"game-{number}.z8"
    if not path.exists():
        options = textworld.GameOptions()
        options.seeds, options.path = number, str(path)
        options.nb_rooms, options.nb_objects, options.quest_length = 3, 5, 3
        textworld.make(options)
    return str(path)


def open_game(path: str) -> Any:
    """Start TextWorld on a game, and ask it for what the prompt and the state's key need."""
    wanted = textworld.EnvInfos(objective=True, description=True, inventory=True, admissible_commands=True, won=True)
    return textworld.gym.make(textworld.gym.register_game(path, wanted))


def prompt(context: Context[GymObservation]) -> list[dict[str, str]]:
    """Show the quest and the first room, and then every command so far with the game's answer to it."""
    seen = [turn.observation for turn in context.history] + [context.observation]
    messages = [{"role": "user", "content": "{objective}\n{description}".format(**seen[0].info)}]
    for turn, answer in zip(context.history, seen[1:], strict=True):
        messages.append({"role": "assistant", "content": turn.response.action})
        messages.append({"role": "user", "content": " ".join(answer.observation.split())})
    return messages


def commands(context: Context[GymObservation]) -> list[str]:
    """Return what the game accepts now. Models this small seldom write a legal command unless they are held to one."""
    return list(context.observation.info["admissible_commands"])


def main() -> None:
    """Load the models, and train the student's adapter."""
    arguments = parse_arguments("Train SmolLM2 with LoRA on TextWorld.", steps=20, output="textworld-run")
    torch.manual_seed(arguments.seed)
    games = [make_game(arguments.output / "games", number) for number in range(GAMES)]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    base = AutoModelForCausalLM.from_pretrained(STUDENT, dtype=torch.float32).to(device)
    model = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    optimizer = torch.optim.AdamW([weights for weights in model.parameters() if weights.requires_grad], LEARNING_RATE)
    student = TransformersModel(model, prompt=prompt, choices=commands)
    teacher = TransformersModel(TEACHER, prompt=prompt, choices=commands)

    def make_loop(rng: random.Random) -> BridgeLoop:
        return BridgeLoop(
            lambda: GymEnvironment(open_game), student, teacher, tasks=[rng.choice(games)], options=OPTIONS
        )

    train(model, optimizer, make_loop, steps=arguments.steps, folder=arguments.output, seed=arguments.seed)
    model.save_pretrained(str(arguments.output / "adapter"))


if __name__ == "__main__":
    main()
