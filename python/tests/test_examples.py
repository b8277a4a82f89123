"""Short runs of the training examples, and the figures that the docs take from examples/compare.py."""

import copy
import importlib
import json
import random
import sys
from types import SimpleNamespace

import pytest
import torch
from support import ROOT

from frontier_opd.loop import BridgeLoop, LoopResult, Options
from frontier_opd.torch import collate, distillation_loss


@pytest.fixture(scope="module")
def examples():
    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        names = ("castle", "train", "compare", "futurebridge", "trl_trainer")
        yield SimpleNamespace(**{name: importlib.import_module(name) for name in names})
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def cloned(examples):
    torch.set_num_threads(1)
    return examples.castle.make_teacher(0), examples.castle.make_student(0)


@pytest.fixture
def models(examples, cloned, monkeypatch):
    """The teacher and the untrained student, which the examples get too, without cloning them again."""
    teacher, student = cloned
    untrained = copy.deepcopy(student.model.state_dict())

    def make_student(seed):
        student.model.load_state_dict(untrained)
        return student

    monkeypatch.setattr(examples.castle, "make_teacher", lambda seed: teacher)
    monkeypatch.setattr(examples.castle, "make_student", make_student)
    monkeypatch.setattr(examples.castle, "HELD_OUT", range(4))
    yield teacher, student
    make_student(0)


def run_main(example, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["example.py", *arguments])
        example.main()


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def weights(player):
    return torch.cat([parameter.detach().flatten() for parameter in player.model.parameters()])


def test_the_student_learns_to_get_further(examples, models, tmp_path):
    run_main(examples.train, "--steps=16", f"--output={tmp_path}")
    steps = lines(tmp_path / "metrics.jsonl")
    rewards = [step["rollouts/reward"] for step in steps]
    assert sum(rewards[-4:]) / 4 > sum(rewards[:4]) / 4 + 0.1
    assert sum(step["pool/bridge"] for step in steps) > 0
    assert LoopResult.load(tmp_path / "step-000").pool


def test_a_killed_training_resumes_to_the_same_weights(examples, models, tmp_path, monkeypatch):
    run_main(examples.train, "--steps=3", f"--output={tmp_path / 'whole'}")
    expected, learn, calls = weights(models[1]), examples.train.learn, []

    def dies_in_the_second_step(*arguments):
        calls.append(learn(*arguments))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return calls[-1]

    monkeypatch.setattr(examples.train, "learn", dies_in_the_second_step)
    arguments = "--steps=3", f"--output={tmp_path / 'killed'}"
    with pytest.raises(KeyboardInterrupt):
        run_main(examples.train, *arguments)
    run_main(examples.train, *arguments)
    assert len(calls) == 4 and torch.equal(weights(models[1]), expected)
    assert [step["step"] for step in lines(tmp_path / "killed" / "metrics.jsonl")] == [0, 1, 2]
    with pytest.raises(SystemExit, match="another seed"):
        run_main(examples.train, *arguments, "--seed=1")


@pytest.mark.parametrize(("batch_size", "accumulation", "max_tokens"), [(8, 1, 4096), (3, 4, 100)])
def test_trl_trains_each_token_once_with_the_gradient_of_distillation_loss(
    examples, models, tmp_path, batch_size, accumulation, max_tokens
):
    teacher, student = models
    result = BridgeLoop(examples.castle.Castle, student, teacher, tasks=[70], options=Options(max_turns=11)).run()
    batch = collate(result.pool)
    logits = [player.model(batch["input_ids"]).logits for player in (student, teacher)]
    loss = distillation_loss(logits[0], logits[1].detach(), batch["mask"])
    gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(student.model.parameters()))])
    before = weights(student)

    config = examples.trl_trainer.DistillationConfig(
        str(tmp_path),
        **{"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation, "max_steps": 1},
        **{"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "beta": 1.0, "save_strategy": "no"},
        **{"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"},
    )
    players = {"model": student.model, "teacher_model": teacher.model, "processing_class": student.tokenizer}
    trainer = examples.trl_trainer.FrontierTrainer(
        play=lambda step: result, max_tokens=max_tokens, args=config, **players
    )
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=1e-4)
    torch.testing.assert_close(before - weights(student), gradient, rtol=1e-3, atol=1e-5)


def test_trl_resumes_from_a_checkpoint_to_the_same_weights(examples, models, tmp_path, monkeypatch):
    monkeypatch.setattr(examples.castle, "LEVELS_PER_STEP", 1)
    untrained = weights(models[1])
    run_main(examples.trl_trainer, "--steps=3", f"--output={tmp_path / 'whole'}")
    expected = weights(models[1])
    run_main(examples.trl_trainer, "--steps=2", f"--output={tmp_path / 'parts'}")
    draws, draw = [], examples.castle.draw_levels
    monkeypatch.setattr(examples.castle, "draw_levels", lambda rng: draws.append(None) or draw(rng))
    run_main(examples.trl_trainer, "--steps=3", f"--output={tmp_path / 'parts'}")
    assert len(draws) == 1 and not torch.equal(expected, untrained)
    torch.testing.assert_close(weights(models[1]), expected)


def test_futurebridge_takes_each_episodes_worst_turn_and_pools_the_continuations_tokens(examples):
    rules = examples.futurebridge
    gaps = {(0, 0): 1.0, (0, 1): 2.0, (1, 0): 3.0, (1, 1): -1.0}
    visits = [{"trajectory": episode, "turn": turn, "disagreement": gap} for (episode, turn), gap in gaps.items()]
    assert rules.worst_turn_of_each_episode(visits, 4) == [visits[2], visits[1]]

    def turn(*teacher_logp, mask=None):
        tokens = len(teacher_logp)
        return {"student_logp": [-1.0] * tokens, "teacher_logp": teacher_logp, "mask": mask or [1] * tokens}

    old = [turn(-0.5), turn(-1.0), turn(-2.0), turn(-0.5, -2.0)]
    new = [turn(-2.0), turn(-0.5, -0.5, -0.5), turn(-2.0), turn(-0.5, -2.0, mask=[0, 1])]
    assert rules.rise_in_teachers_share(old, new) == pytest.approx(3 / 5 - 1 / 4)
    assert rules.rise_in_teachers_share(old, old) < rules.OPTIONS.margin


def test_the_methods_learn_from_no_more_than_the_budget_and_a_stopped_comparison_goes_on(
    examples, models, tmp_path, monkeypatch
):
    updates = []
    monkeypatch.setattr(examples.compare, "learn", lambda *arguments: updates.append(None))
    runs = examples.compare.run_seed(0, 500, tmp_path)
    # A step's rollouts take 480 turns, so only the method without trials can afford to learn from one.
    assert len(updates) == 1
    plain, *others = (run["totals"] for run in runs.values())
    assert plain["spent/total"] == plain["spent/rollouts"]
    assert all(totals["spent/total"] > totals["spent/rollouts"] == 480 for totals in others)
    assert runs["no margin"]["totals"]["verdicts/below_margin"] == 0

    (path,) = tmp_path.iterdir()
    path.write_text(json.dumps(dict(list(runs.items())[:-1])))
    assert examples.compare.run_seed(0, 500, tmp_path) == runs and len(updates) == 1


def test_an_interval_allows_for_the_number_of_comparisons(examples):
    differences = random.Random(0).sample([-1.0, 3.0] * 10, 20)
    standard_error = (80 / 19 / 20) ** 0.5
    # With 19 degrees of freedom, tables give t as 2.093 for a tail of 2.5%, and 2.861 for one of 0.5%.
    for comparisons, t in ((1, 2.093), (5, 2.861)):
        expected = 1 - t * standard_error, 1 + t * standard_error
        assert examples.compare.interval(differences, comparisons) == pytest.approx(expected, abs=1e-3)


def test_the_table_in_the_docs_is_that_of_the_recorded_runs(examples, tmp_path):
    runs = json.loads((ROOT / "docs" / "evidence.json").read_text())
    assert list(runs) == list(examples.compare.methods(0))
    assert all([run["seed"] for run in seeds] == list(range(1000, 1020)) for seeds in runs.values())
    assert examples.compare.table(runs) in (ROOT / "docs" / "evidence.md").read_text()
    examples.compare.draw(runs, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
