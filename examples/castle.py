"""A text game with long episodes and a step to get stuck at, and tiny models that play it.

A level is a row of rooms, and each says where its door is: `hall : door north , sign says hot >`. The answer is
`go north`. In a few rooms a guard says the word, and lets nobody pass until they `say cold`, its opposite.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from frontier_opd.loop import BridgeLoop, Options, Step
from frontier_opd.models import TransformersModel

ROOMS, GUARDS = 20, 3
PLACES = ("hall", "cellar", "tower", "kitchen", "chapel", "stable")
DOORS = ("north", "south", "east", "west")
PAIRS = (("hot", "cold"), ("day", "night"), ("big", "small"), ("wet", "dry"), ("old", "new"), ("fast", "slow"))
OPPOSITE = {word: other for pair in PAIRS for word, other in (pair, pair[::-1])}
LEGAL = {f"go {door}" for door in DOORS} | {f"say {word}" for word in OPPOSITE}
CLONING_UPDATES = 250
LEARNING_RATE = 3e-3
LEVELS_PER_STEP = 4
HELD_OUT = range(64)
"""The levels of the evaluation, which training never draws."""
END = "<end>"
WORDS = (END, ":", ",", ">", "door", "sign", "guard", "says", "go", "say", *PLACES, *DOORS, *OPPOSITE)


@dataclass(frozen=True)
class Room:
    """One room of a level."""

    place: str
    door: str
    word: str
    guarded: bool

    @classmethod
    def draw(cls, rng: random.Random, guarded: bool) -> Room:
        """Make a random room."""
        return cls(rng.choice(PLACES), rng.choice(DOORS), rng.choice(list(OPPOSITE)), guarded)

    def view(self) -> str:
        """Return what the player sees."""
        return f"{self.place} : door {self.door} , {'guard' if self.guarded else 'sign'} says {self.word} >"

    def answer(self) -> str:
        """Return the expert's action, the only one that gets any further."""
        return f"say {OPPOSITE[self.word]}" if self.guarded else f"go {self.door}"

    def novice_answer(self) -> str:
        """Return the action of someone who only repeats what a guard says."""
        return f"say {self.word}" if self.guarded else self.answer()


class Castle:
    """The loop's `Environment`. A task is the seed of a level."""

    def reset(self, task: int) -> str:
        """Build the level."""
        rng = random.Random(task)
        guarded = rng.sample(range(ROOMS), GUARDS)
        self._ahead = [Room.draw(rng, number in guarded) for number in range(ROOMS)]
        return self._ahead[0].view()

    def step(self, action: str) -> Step[str]:
        """Send the guard away, go to the next room, or stay. Each room left behind earns an equal share of 1."""
        room, reward = self._ahead[0], 0.0
        if action == room.answer() and room.guarded:
            self._ahead[0] = replace(room, guarded=False)
        elif action == room.answer():
            self._ahead, reward = self._ahead[1:], 1 / ROOMS
        out = not self._ahead
        return Step("outside" if out else self._ahead[0].view(), action in LEGAL, out, reward=reward, success=out)

    def state_key(self) -> str:
        """Name the room, and whether it is guarded."""
        return f"room {ROOMS - len(self._ahead)}" + (" with a guard" if self._ahead[0].guarded else "")


def draw_levels(rng: random.Random) -> list[int]:
    """Return the tasks of one training step."""
    return rng.sample(range(HELD_OUT.stop, 10**9), LEVELS_PER_STEP)


def share_won(player: TransformersModel) -> float:
    """Play each held-out level once, and return the share that were won."""
    options = Options(trajectories=1, batch_size=len(HELD_OUT))
    return BridgeLoop(Castle, player, None, tasks=HELD_OUT, options=options).run().metrics()["rollouts/success"]


def make_teacher(seed: int) -> TransformersModel:
    """Clone the expert."""
    return _clone(Room.answer, seed, width=64)


def make_student(seed: int) -> TransformersModel:
    """Clone the novice. This student walks well, and then is stuck at the first guard."""
    return _clone(Room.novice_answer, seed, width=32)


def _clone(player: Callable[[Room], str], seed: int, width: int) -> TransformersModel:
    torch.manual_seed(seed)
    rng, tokenizer = random.Random(seed), _make_tokenizer()
    shape = {"n_embd": width, "n_layer": 1, "n_head": 4, "n_positions": 16, "activation_function": "relu"}
    no_dropout = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
    tokens = {"vocab_size": len(WORDS), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    model = GPT2LMHeadModel(GPT2Config(**shape, **no_dropout, **tokens, initializer_range=0.1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, CLONING_UPDATES)
    for _ in range(CLONING_UPDATES):
        rooms = [Room.draw(rng, guarded=rng.random() < 0.5) for _ in range(32)]
        ids = torch.tensor([tokenizer.encode(f"{room.view()} {player(room)} {END}") for room in rooms])
        # An answer is two words and the end. Smoothing leaves every other word a little probability.
        logits = model(ids[:, :-1], use_cache=False).logits[:, -3:]
        loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), ids[:, -3:], label_smoothing=0.01)
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        schedule.step()
    encode = functools.cache(tokenizer.encode)  # There are only a few hundred different views.
    return TransformersModel(model, tokenizer, prompt=lambda context: encode(context.observation), max_new_tokens=3)


def _make_tokenizer() -> Any:
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token=END)
