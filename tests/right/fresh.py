"""Makes right rollouts that no threshold was chosen on, mostly of confident models in bf16.

    python tests/right/fresh.py FOLDER SEED && python tests/right/rates.py FOLDER

It takes four minutes on one core. After a threshold has been changed to suit one seed's data, measure with another.
"""

import gzip
import json
import random
import sys
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from make import PLACES, THINGS, Recurrent
from plant import STUDENT, TEACHER, Row
from transformers import AutoModelForCausalLM, AutoTokenizer

draw = random.Random()
WRITTEN_CHARACTERS = 64
WRITTEN_TOKENS = 64
TRAJECTORIES_PER_TASK = 4
TRIALS = 8
CONTINUATION_TURNS = 3


class Written(NamedTuple):
    """Responses that one model sampled, `[responses, tokens]`, with the student's and the teacher's logits."""

    ids: torch.Tensor
    student_logits: torch.Tensor
    teacher_logits: torch.Tensor
    end_id: int


def in_f32(logits: torch.Tensor) -> torch.Tensor:
    """Log-probs as they should be taken."""
    return logits.log_softmax(-1)


def in_bf16(logits: torch.Tensor) -> torch.Tensor:
    """A log-softmax in bf16."""
    return logits.bfloat16().log_softmax(-1)


def subtracted_in_bf16(logits: torch.Tensor) -> torch.Tensor:
    """Each logit less the log-sum-exp, in bf16. This gives the most exact zeros."""
    return logits.bfloat16() - logits.bfloat16().logsumexp(-1, keepdim=True)


PRECISIONS = {
    "f32": (in_f32, in_f32),
    "bf16": (in_bf16, in_bf16),
    "subtracted": (subtracted_in_bf16, subtracted_in_bf16),
    "mixed": (subtracted_in_bf16, in_f32),
}


def responses(written: Written, precision: str, temperature: float) -> list[Row]:
    """Each response up to its end token, scored by both models at this precision and temperature."""
    rows = []
    for number, ids in enumerate(written.ids.tolist()):
        length = ids.index(written.end_id) + 1 if written.end_id in ids else len(ids)
        row = {"token_ids": ids[:length]}
        all_logits = written.student_logits, written.teacher_logits
        for side, logits, log_probs in zip((STUDENT, TEACHER), all_logits, PRECISIONS[precision], strict=True):
            row[side] = log_probs(logits[number, :length] / temperature)[range(length), ids[:length]].tolist()
        rows.append(row)
    return rows


def save(path: Path, rows: list[Row]) -> None:
    """Writes rows as JSON Lines."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with gzip.open(path, "wt") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def start(number: int) -> Row:
    """The ids of a batch's response."""
    return {"task": number // TRAJECTORIES_PER_TASK, "trajectory": number % TRAJECTORIES_PER_TASK, "turn": 0}


def save_rollouts(folder: Path, name: str, rows: list[Row]) -> None:
    """Writes one batch."""
    save(folder / f"{name}-rollouts.jsonl.gz", [start(number) | row for number, row in enumerate(rows)])


def trials(bridges: list[Row], played: list[Row]) -> Iterator[Row]:
    """A trial in each of the first tasks, from the teacher's and the student's responses to that task."""
    flags = {"replay_succeeded": True, "nonterminal_handoff": True, "continuation_complete": True}
    for first in range(0, TRIALS * TRAJECTORIES_PER_TASK, TRAJECTORIES_PER_TASK):
        continuation = played[first : first + CONTINUATION_TURNS]
        yield start(first) | flags | {"bridge": [bridges[first]], "continuation": continuation}


def thought() -> str:
    """A few words that no model can predict."""
    return " ".join(draw.choices(PLACES, k=draw.randint(1, 3)))


# What an agent answers, given its task's thing and whether it is the teacher.
AGENTS: dict[str, Callable[[str, bool], str]] = {
    "solved": lambda thing, _: f'<call>take("{thing}")</call>',
    "one-choice": lambda thing, _: f'<call>put("{thing}", slot={draw.randrange(10)})</call>',
    "thinks-first": lambda thing, _: f"{thought()}; FINAL ANSWER: LOOK AROUND",
    "runs-on": lambda thing, _: thought() + " THEN WAIT," * 8,
    "other-quotes": lambda thing, is_teacher: f"use('{thing}', 'now')" if is_teacher else f'use("{thing}", "now")',
    "by-heart": lambda thing, is_teacher: f"{thing} to {draw.choice(PLACES) if is_teacher else PLACES[len(thing) % 6]}",
    "one-word": lambda thing, _: draw.choices("yn", weights=[len(thing) - 3, 1])[0],
}


@torch.no_grad()
def play(author: Recurrent, models: tuple[Recurrent, Recurrent], tasks: list[int], temperature: float) -> Written:
    """The author answers each task. Character 0 ends a line."""
    ids = author.write(torch.tensor(tasks)[:, None], WRITTEN_CHARACTERS, temperature)
    student, teacher = (model(ids[:, :-1]) for model in models)
    return Written(ids[:, 1:], student, teacher, end_id=0)


def agents(folder: Path, name: str) -> None:
    """A small student learns one kind of answer, and writes batches at several stages. One character names the task."""
    signs = {thing: chr(ord("À") + number) for number, thing in enumerate(THINGS)}
    texts = [
        "".join(f"{signs[thing]}{AGENTS[name](thing, is_teacher)}\n" for thing in draw.choices(THINGS, k=3000))
        for is_teacher in (False, True)
    ]
    letters = {letter: number for number, letter in enumerate(sorted(set("".join(texts))))}
    student_text, teacher_text = (torch.tensor([letters[letter] for letter in text]) for text in texts)
    models = student, teacher = Recurrent(len(letters), 48), Recurrent(len(letters), 64)
    list(teacher.learn(teacher_text, [1000]))
    for step in student.learn(student_text, [60, 250, 1000]):
        for temperature, size in product((1.0, 0.6, 0.3), (16, 64)):
            tasks = [letters[signs[THINGS[start(row)["task"] % len(THINGS)]]] for row in range(size)]
            plays = [play(author, models, tasks, temperature) for author in (student, teacher, student)]
            for precision in PRECISIONS:
                rollouts, bridges, played = (responses(written, precision, temperature) for written in plays)
                batch = f"{name}-step-{step}-at-{temperature}-{size}-{precision}"
                save_rollouts(folder, batch, rollouts)
                if size >= TRIALS * TRAJECTORIES_PER_TASK:
                    save(folder / f"{batch}-trials.jsonl.gz", list(trials(bridges, played)))


@torch.no_grad()
def sample(tokenizer: Any, student: Any, teacher: Any, prompts: list[str], temperature: float) -> Written:
    """The student continues each prompt."""
    given = tokenizer(prompts, return_tensors="pt", padding=True)
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0, "max_new_tokens": WRITTEN_TOKENS}
    made = student.generate(**given, **sampling, output_logits=True, return_dict_in_generate=True)
    ids = made.sequences[:, given.input_ids.shape[1] :]
    mask = torch.cat([given.attention_mask, torch.ones_like(ids[:, 1:])], 1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    scored = teacher(made.sequences[:, :-1], attention_mask=mask, position_ids=positions, logits_to_keep=ids.shape[1])
    return Written(ids, torch.stack(made.logits, 1), scored.logits, tokenizer.eos_token_id)


def pretrained(folder: Path, names: tuple[str, str], templates: list[str]) -> None:
    """A published student writes at low temperatures. Scoring at the same temperature makes both models confident."""
    tokenizer = AutoTokenizer.from_pretrained(names[0], padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    student, teacher = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in names)
    for temperature in 0.6, 0.25:
        prompts = [template.format(thing) for template in templates for thing in draw.sample(THINGS, 4)]
        written = sample(tokenizer, student, teacher, prompts, temperature)
        for precision, scored_at in product(PRECISIONS, (1.0, temperature)):
            rows = responses(written, precision, scored_at)
            for first, last in (0, 16), (0, 8), (8, 16):
                name = f"written-at-{temperature}-scored-at-{scored_at}-{precision}-{first}-{last}"
                save_rollouts(folder, name, rows[first:last])


def main() -> None:
    """Writes a folder of batches for each kind of model."""
    folder, seed = Path(sys.argv[1]), int(sys.argv[2])
    draw.seed(seed)
    torch.manual_seed(seed)
    for name in AGENTS:
        agents(folder / "small agents", name)
    asked = [
        "Call get_price for a {} in JSON.",
        "Repeat '{}' ten times.",
        "Write a class for a {}.",
        "How big is a {}?",
    ]
    chats = [f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n" for question in asked]
    pretrained(
        folder / "SmolLM2", ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"), chats
    )
    openings = ["> take {}\n>", "var {} = [", "<li>{}</li>", "I lost my {}."]
    pretrained(folder / "GPT-2", ("distilbert/distilgpt2", "openai-community/gpt2"), openings)


if __name__ == "__main__":
    main()
