"""Short runs of examples/train.py and examples/compare.py, and the figures that the docs take from the latter."""

import importlib
import json
import sys
from types import SimpleNamespace

import pytest
from support import ROOT

from frontier_opd.loop import LoopResult

torch = pytest.importorskip("torch")


@pytest.fixture
def examples(monkeypatch):
    for package in ("transformers", "matplotlib", "tqdm"):
        pytest.importorskip(package)
    monkeypatch.syspath_prepend(ROOT / "examples")
    modules = SimpleNamespace(**{name: importlib.import_module(name) for name in ("castle", "train", "compare")})
    monkeypatch.setattr(modules.train, "EVALUATIONS", 2)
    threads = torch.get_num_threads()
    yield modules
    torch.set_num_threads(threads)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_student_learns_to_get_further(examples, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train.py", "--turns=8000", f"--output={tmp_path}"])
    examples.train.main()
    first, _, last = json.loads((tmp_path / "curve.json").read_text())
    assert (first["turns"], first["success"], last["turns"]) == (0, 0, 8000)
    assert last["reward"] > first["reward"] + 0.1
    assert sum(step["pool/bridge"] for step in lines(tmp_path / "metrics.jsonl")) > 0
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert LoopResult.load(tmp_path / "step-000").pool
    with pytest.raises(SystemExit):
        examples.train.main()
    assert "is in use" in capsys.readouterr().err


def test_the_methods_learn_from_no_more_than_the_budget(examples, tmp_path, monkeypatch):
    updates, update = [], examples.train.update
    monkeypatch.setattr(examples.train, "update", lambda *arguments: updates.append(update(*arguments)))
    monkeypatch.setattr(examples.castle, "CLONING_UPDATES", 50)
    monkeypatch.setattr(examples.train, "HELD_OUT", range(4))
    monkeypatch.setattr(sys, "argv", ["compare.py", "--turns=500", "--seeds=2", f"--output={tmp_path}"])
    examples.compare.main()
    runs = json.loads((tmp_path / "runs.json").read_text())
    # A step's rollouts take 480 turns, so only the method without trials can afford one.
    assert len(updates) == 2
    for plain, *others in zip(*runs.values(), strict=True):
        assert plain["totals"]["spent/total"] == plain["totals"]["spent/rollouts"]
        assert all(run["totals"]["spent/total"] > run["totals"]["spent/rollouts"] == 480 for run in others)
    assert (tmp_path / "chart.png").exists()


def test_the_table_in_the_docs_is_that_of_the_recorded_runs(examples):
    runs = json.loads((ROOT / "docs" / "evidence.json").read_text())
    assert examples.compare.table(runs) in (ROOT / "docs" / "evidence.md").read_text()
