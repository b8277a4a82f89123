"""Times one whole training step of SmolLM2-135M with LoRA and the 360M teacher: play, score, try bridges, and update.

    pip install '.[transformers]' peft
    python benches/step.py --beside OTHER/python

OTHER is a checkout of another commit, with its Python module built. Each run is a process of its own on one thread, the
two packages take turns, and the times are medians of CPU seconds. The models, about 1 GB, are downloaded and run in
float32. A commit that lacks `batches` trains as its manual said to, with `collate` and whole logits.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time

import peft
import torch
from transformers import AutoModelForCausalLM

import frontier_opd.torch as fot
from frontier_opd.loop import BridgeLoop, Options, Step
from frontier_opd.models import TransformersModel, chat

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
TOKENS_PER_MICRO_BATCH = 1024
ROOMS = ("hall", "cellar", "kitchen", "study", "garden", "attic")
THINGS = ("key", "lamp", "book", "rope", "coin", "map")


class House:
    """Each action leads to another room, and no episode ends early, so that every run does the same work."""

    def reset(self, task):
        self.path = f"{task}"
        return self.look()

    def step(self, action):
        self.path += f", {action}"
        return Step(self.look(), legal=True)

    def look(self):
        rng = random.Random(self.path)
        return f"You see a {rng.choice(THINGS)} in the {rng.choice(ROOMS)}."

    def state_key(self):
        return self.path


def accumulate(model, pool):
    """Compute the gradient of the pool's loss."""
    if hasattr(fot, "batches"):
        for batch in fot.batches(pool, max_tokens=TOKENS_PER_MICRO_BATCH):
            inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
            logp = fot.token_logprobs(fot.Hidden.of(model, **inputs), batch["target_ids"], batch["mask"])
            tokens = batch["total_tokens"]
            fot.opd_loss(logp, batch["old_logp"], batch["teacher_logp"], batch["mask"], total_tokens=tokens).backward()
        return

    def length(row):
        return len(row["student_prompt_ids"]) + len(row["token_ids"])

    # Rows of like length go together, so that padding is not held against `collate`.
    rows, tokens = sorted(pool, key=length, reverse=True), sum(len(row["token_ids"]) for row in pool)
    while rows:
        count = max(1, TOKENS_PER_MICRO_BATCH // length(rows[0]))
        batch, rows = fot.collate(rows[:count]), rows[count:]
        logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False).logits
        logp = fot.token_logprobs(logits, batch["target_ids"], batch["mask"])
        loss = fot.opd_loss(logp, batch["old_logp"], batch["teacher_logp"], batch["mask"])
        (loss * batch["mask"].sum() / tokens).backward()


def check(model, pool):
    """Compare the saved log-probs of the longest turn and of a bridge with those of a plain forward pass."""
    for row in (max(pool, key=lambda row: len(row["student_prompt_ids"])), pool[-1]):
        count, ids = len(row["token_ids"]), torch.tensor([*row["student_prompt_ids"], *row["token_ids"]])
        with torch.no_grad():
            logits = model(input_ids=ids[None, :-1], logits_to_keep=count).logits[0]
        plain = logits.log_softmax(dim=1)[range(count), ids[-count:]]
        torch.testing.assert_close(torch.tensor(row["student_logp"]), plain, atol=1e-3, rtol=0)


def one_step(arguments):
    """Run a step with whichever package is on the path, and return its figures."""
    torch.set_num_threads(1)
    torch.manual_seed(arguments.one_step)
    networks = [AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (STUDENT, TEACHER)]
    # Tokens are counted at the embeddings, in the same way for every commit.
    read = [0, 0]
    for side, network in enumerate(networks):

        def count(_, inputs, side=side):
            read[side] += inputs[0].numel()

        network.get_input_embeddings().register_forward_pre_hook(count)
    model = peft.get_peft_model(networks[0], peft.LoraConfig(task_type="CAUSAL_LM"))
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=1e-4)
    settings = {
        "prompt": lambda context: chat(context, system="Explore the house. Answer with one command."),
        "choices": lambda context: ["go north", "go south", "go up", "take it", "look around"],
    }
    student, teacher = (TransformersModel(network, **settings) for network in (model, networks[1]))
    # Each episode is a task of its own, with one trial. Rollouts of one task would also share their first turns.
    options = Options(trajectories=1, budget=1, max_turns=arguments.turns)

    start = time.process_time()
    pool = BridgeLoop(House, student, teacher, tasks=range(arguments.episodes), options=options).run().pool
    figures = {"loop, s": time.process_time() - start, "student's tokens": read[0], "teacher's tokens": read[1]}
    check(model, pool)

    read[0], start = 0, time.process_time()
    accumulate(model, pool)
    optimizer.step()
    figures |= {"update, s": time.process_time() - start, "update's tokens": read[0]}
    return {**figures, "whole step, s": figures["loop, s"] + figures["update, s"]}


def main():
    parser = argparse.ArgumentParser(description="Time one whole training step.")
    parser.add_argument("--beside", help="the folder that holds another commit's frontier_opd package")
    parser.add_argument("--episodes", type=int, default=4)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--one-step", type=int, metavar="SEED", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one_step is not None:
        print(json.dumps(one_step(arguments)))
        return

    paths = {"this": {}} | ({"other": {"PYTHONPATH": arguments.beside}} if arguments.beside else {})
    runs = {name: [] for name in paths}
    for seed in range(arguments.runs):
        for name, path in paths.items():
            command = [sys.executable, *sys.argv, "--one-step", str(seed)]
            environment = {**os.environ, "OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", **path}
            output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
            runs[name].append(json.loads(output.splitlines()[-1]))
            print(name, runs[name][-1], file=sys.stderr, flush=True)

    print(f"{'':18}", *(f"{name:>9}" for name in runs), "    ratio" if arguments.beside else "")
    for figure in runs["this"][0]:
        medians = [statistics.median(run[figure] for run in each) for each in runs.values()]
        ratios = [other / medians[0] for other in medians[1:]]
        print(f"{figure:18}", *(f"{value:9.1f}" for value in (*medians, *ratios)))


if __name__ == "__main__":
    main()
