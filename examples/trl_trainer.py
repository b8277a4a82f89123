"""Frontier-OPD inside TRL: the loop plays each step's data with the student that TRL is training.

    pip install '.[transformers]' trl==1.21.0
    python examples/trl_trainer.py

TRL keeps its optimiser, schedule, logging and checkpoints, and its loss: the exact divergence from the teacher, who
reads the student's prompts. The class overrides a private method of TRL's, which is why the version is pinned.
"""

from __future__ import annotations

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import castle
import torch
from datasets import Dataset
from train import parse_arguments
from transformers.trainer_utils import get_last_checkpoint
from trl import DistillationConfig, DistillationTrainer

from frontier_opd.loop import BridgeLoop, LoopResult
from frontier_opd.torch import batches


class FrontierTrainer(DistillationTrainer):  # type: ignore[misc]
    """Trains each step of the optimiser on one whole pool.

    The pool's size changes from step to step, so `max_tokens` cuts it into micro-batches. TRL's batch size and
    accumulation have no effect on what is trained.

    Args:
        play: Given the step's number, runs a loop whose student is the model in training.
        max_tokens: The most positions in a micro-batch.
        args: TRL's settings. They must give `max_steps`, since there is no dataset to count.
        others: The other arguments of `DistillationTrainer`, but for `train_dataset`.
    """

    def __init__(
        self, *, play: Callable[[int], LoopResult], max_tokens: int = 4096, args: DistillationConfig, **others: Any
    ) -> None:
        if args.max_steps < 1:
            raise ValueError("give max_steps in the DistillationConfig")
        if args.world_size > 1 or args.n_gpu > 1:
            raise ValueError("this trainer runs in one process, on one device")
        # TRL takes a step for each full batch of prompts. These stand-ins make exactly one, and are never read.
        prompts = [""] * args.per_device_train_batch_size * args.gradient_accumulation_steps
        super().__init__(args=args, train_dataset=Dataset.from_dict({"prompt": prompts}), **others)
        self._play, self._max_tokens = play, max_tokens

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any) -> torch.Tensor:
        """Play, and accumulate the gradient of the whole pool, in the last call before the optimiser's step."""
        loss = torch.zeros((), device=self.args.device)
        if self.accelerator.sync_gradients:
            result = self._play(self.state.global_step)
            for name, value in result.metrics().items():
                self._metrics["train"][name].append(value)
            for batch in batches(result.pool, max_tokens=self._max_tokens):
                loss += super().training_step(model, batch, None)
        return loss

    def _prepare_inputs(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Put a micro-batch in TRL's terms, where TRL would generate one of its own."""
        batch = {name: values.to(self.args.device) for name, values in batch.items()}
        # All but the first token is the "completion", and TRL's mask for tool output keeps the loss on the responses.
        return {
            "prompt_ids": batch["input_ids"][:, :1],
            "prompt_mask": batch["attention_mask"][:, :1],
            "completion_ids": batch["input_ids"][:, 1:],
            "completion_mask": batch["attention_mask"][:, 1:],
            "tool_mask": batch["mask"][:, :-1].long(),
            "num_items_in_batch": batch["total_tokens"],
        }


def main() -> None:
    """Train castle.py's student with TRL, from the last checkpoint if there is one."""
    arguments = parse_arguments("Train a tiny student on a text game with TRL.", steps=100, output="trl-run")
    torch.set_num_threads(1)  # The models are too small to gain from more.
    teacher, student = castle.make_teacher(arguments.seed), castle.make_student(arguments.seed)

    def play(step: int) -> LoopResult:
        # All that is random follows from the step's number, so a resumed training plays the same turns.
        rng = random.Random(f"{arguments.seed} {step}")
        torch.manual_seed(rng.getrandbits(32))
        return BridgeLoop(castle.Castle, student, teacher, tasks=castle.draw_levels(rng)).run()

    output: Path = arguments.output
    config = DistillationConfig(
        str(output),
        max_steps=arguments.steps,
        beta=1.0,  # The reverse KL.
        learning_rate=castle.LEARNING_RATE,
        lr_scheduler_type="constant",
        save_steps=10,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
    )
    models = {"model": student.model, "teacher_model": teacher.model, "processing_class": student.tokenizer}
    trainer = FrontierTrainer(play=play, args=config, **models)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(output) if output.is_dir() else None)
    print(f"The student wins {castle.share_won(student):.0%} of the held-out levels")


if __name__ == "__main__":
    main()
