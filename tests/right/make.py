"""Makes the rightly recorded log-probs in `made/`: `python tests/right/make.py FOLDER`, four minutes on one core.

The pairs are chosen to look wrong: formulaic text, weak students, tiny vocabularies, and a teacher that knows more.
"""

import gzip
import json
import pydoc_data.topics
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

Rows = list[list[float]]
draw = random.Random(0)
PROSE = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
THINGS = ["apple", "mug", "key", "lamp", "book", "knife", "towel", "pan", "candle", "pillow", "egg", "vase"]
PLACES = ["shelf", "drawer", "desk", "fridge", "sofa", "cabinet"]
FORMULAS: dict[str, Callable[[], str]] = {
    "tool-calls": lambda: json.dumps(
        {"name": "move", "arguments": {"item": draw.choice(THINGS), "slot": draw.randrange(99)}}
    ),
    "react": lambda: "Thought: I need the {0}. It may be in the {1}.\nAction: go to {1} {2}".format(
        draw.choice(THINGS), draw.choice(PLACES), draw.randrange(9)
    ),
    "tables": lambda: "\n".join(f"{row}, {draw.choice(THINGS)}, {draw.randrange(10)}" for row in range(6)),
    "sums": lambda: " ".join(f"{a} + {b} = {a + b}." for a, b in (draw.sample(range(50), 2) for _ in range(3))),
    "loops": lambda: f"open {draw.choice(PLACES)}, take {draw.choice(THINGS)}. " * draw.randint(3, 8),
}


def save(name: str, student: Rows, teacher: Rows) -> None:
    """Writes one file, with four trajectories a task."""
    with gzip.open(Path(sys.argv[1], f"{name}.jsonl.gz"), "wt") as file:
        for row, sides in enumerate(zip(student, teacher, strict=True)):
            values = [[float(f"{value:.4g}") for value in side] for side in sides]
            ids = {"task": row // 4, "trajectory": row % 4, "turn": 0}
            print(json.dumps(ids | {"student_logp": values[0], "teacher_logp": values[1]}), file=file)


def picked(logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """The log-prob of each of `ids`."""
    return logits.log_softmax(-1).gather(-1, ids[..., None])[..., 0].float()


@torch.no_grad()
def score(
    model: torch.nn.Module, prompt: list[int], response: list[int], dtype: torch.dtype = torch.float32
) -> list[float]:
    """The log-probs of a response, with the log-softmax taken in `dtype`."""
    logits = model(torch.tensor([prompt + response[:-1]]), logits_to_keep=len(response)).logits
    return picked(logits[0].to(dtype), torch.tensor(response)).tolist()


def pretrained(family: str, names: tuple[str, str]) -> None:
    """Given text, scored by two models of one family."""
    encode = AutoTokenizer.from_pretrained(names[0]).encode
    student, teacher = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in names)
    for name, formula in FORMULAS.items():
        turns = [(encode(formula() + "\n"), encode(formula())) for _ in range(12)]
        save(f"{family}-{name}", *([score(model, *turn) for turn in turns] for model in (student, teacher)))
    # The teacher's prompt holds the response, as when it is shown a worked answer.
    texts = [encode(PROSE[at : at + 200]) for at in range(9000, 90000, 7000)]
    start = encode("Text:\n")
    alone = [score(student, start, text) for text in texts]
    for name, dtype in (("f32", torch.float32), ("bf16", torch.bfloat16)):
        informed = [score(student, (start + text) * 2 + start, text, dtype) for text in texts]
        save(f"{family}-teacher-sees-the-answer-{name}", alone, informed)


class Recurrent(torch.nn.Module):
    """A small language model."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(vocabulary, width)
        self.cell = torch.nn.LSTM(width, width, batch_first=True)
        self.head = torch.nn.Linear(width, vocabulary)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """The logits that follow each token."""
        return self.head(self.cell(self.embed(ids))[0])

    @torch.no_grad()
    def write(self, first: torch.Tensor, tokens: int, temperature: float) -> torch.Tensor:
        """Samples `tokens` after each of `first`."""
        ids, state = [first], None
        for _ in range(tokens):
            hidden, state = self.cell(self.embed(ids[-1]), state)
            ids.append(torch.multinomial((self.head(hidden[:, 0]) / temperature).softmax(-1), 1))
        return torch.cat(ids, 1)

    def learn(self, text: torch.Tensor, stops: list[int]) -> Iterator[int]:
        """Trains, and pauses after each number of steps in `stops`."""
        optimiser = torch.optim.Adam(self.parameters(), 8e-3)
        for step in range(stops[-1] + 1):
            if step in stops:
                yield step
            ids = text[torch.randint(len(text) - 49, (16, 1)) + torch.arange(49)]
            optimiser.zero_grad()
            (-picked(self(ids[:, :-1]), ids[:, 1:]).mean()).backward()
            optimiser.step()


def training(name: str, text: str) -> None:
    """A student of single characters writes at each stage of its training, and a trained teacher scores."""
    letters = {letter: number for number, letter in enumerate(sorted(set(text)))}
    ids = torch.tensor([letters[letter] for letter in text])
    student, teacher = Recurrent(len(letters), 32), Recurrent(len(letters), 96)
    list(teacher.learn(ids, [900]))
    for step in student.learn(ids, [0, 3, 10, 20, 40, 80, 200, 800]):
        shapes = [("", 48, 40, 1.0), ("-cold", 24, 40, 0.3)] + [("-long", 1, 6000, 1.0)] * (step in (20, 800))
        for label, rows, tokens, temperature in shapes:
            written = student.write(ids[torch.randint(len(ids), (rows, 1))], tokens, temperature)
            sides = (picked(model(written[:, :-1]), written[:, 1:]).tolist() for model in (student, teacher))
            save(f"{name}-step-{step:03}{label}", *sides)


@torch.no_grad()
def distant() -> None:
    """Models that share only a tokenizer: t5-small, which follows no instructions, and flan-t5-small."""
    tokenizer = AutoTokenizer.from_pretrained("google/flan-t5-small")
    models = [AutoModelForSeq2SeqLM.from_pretrained(name) for name in ("google-t5/t5-small", "google/flan-t5-small")]
    asked = [f"Tell a long story about a {thing} and a {place}." for thing in THINGS[:8] for place in PLACES[:4]]
    prompts = tokenizer(asked, return_tensors="pt", padding=True)
    for name, (student, teacher) in (("t5-flan", models), ("flan-t5", models[::-1])):
        ids = student.generate(**prompts, do_sample=True, top_k=0, max_new_tokens=48)
        lengths = (ids[:, 1:] != 0).sum(1)
        sides = [
            picked(model(**prompts, decoder_input_ids=ids[:, :-1]).logits, ids[:, 1:]) for model in (student, teacher)
        ]
        save(name, *([row[:length].tolist() for row, length in zip(side, lengths, strict=True)] for side in sides))


def main() -> None:
    """Writes every file."""
    torch.manual_seed(0)
    training("prose", PROSE.lower())
    training("sums", " ".join(FORMULAS["sums"]() for _ in range(5000)))
    training("calls", "".join(FORMULAS["tool-calls"]() for _ in range(3000)))
    training("bits", "".join(draw.choice(["0011", "01", "111"]) * draw.randint(1, 5) for _ in range(9000)))
    pretrained("gpt2", ("distilbert/distilgpt2", "openai-community/gpt2"))
    distant()
    pretrained("smollm2", ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"))


if __name__ == "__main__":
    main()
