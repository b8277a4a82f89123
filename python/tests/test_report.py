"""`fo.report`, and the commands on a folder that the loop really saved."""

import json
import subprocess
import sys

import pytest
from loop_world import Line, make_loop
from support import DATA

import frontier_opd as fo
from frontier_opd.loop import RandomSelector, Step


def command(*words):
    ran = subprocess.run([sys.executable, "-m", "frontier_opd", *map(str, words)], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def steps(page):
    return json.loads(page.split('type="application/json">')[1].split("</script>")[0])["steps"]


class Race(Line):
    """Only task "a" is won."""

    def reset(self, task):
        self.task = task
        return super().reset(task)

    def step(self, action):
        step = super().step(action)
        return Step(step.observation, step.legal, success=self.task == "a" and self.position > 3)


def test_the_page_is_the_commands(tmp_path):
    files = DATA / "rollouts.jsonl", DATA / "trials.jsonl"
    page = fo.report(*files, output=tmp_path / "page.html", budget=2, margin=0.1, text=True)
    assert page == (tmp_path / "page.html").read_text()
    assert page == command("report", *files, "--budget", 2, "--margin", 0.1, "--text")
    rows = [list(map(json.loads, file.read_text().splitlines())) for file in files]
    in_memory = fo.report(*rows, budget=2, margin=0.1, text=True)
    assert steps(in_memory)[0]["batch"]["drawn"] == steps(page)[0]["batch"]["drawn"]


def test_results_and_their_folders_show_the_loops_own_decisions(tmp_path):
    rules = {"budget": 2, "margin": 0.3, "continuation_horizon": 2}
    loops = [make_loop(environment=Race, tasks=[*"abcd"], selector=one, **rules) for one in (None, RandomSelector(3))]
    results = [loop.run(tmp_path / f"step-{number}") for number, loop in enumerate(loops)]
    assert results[0].frontier != results[1].frontier
    for page in fo.report(results), fo.report(tmp_path.glob("step-*")):
        for step, result in zip(steps(page), results, strict=True):
            metrics = result.metrics()
            assert step["success"] == metrics["rollouts/success"] == 0.25
            assert step["frontier"] == round(metrics["scores/frontier"], 3)
            assert step["verdicts"] == {name: metrics[f"verdicts/{name}"] for name in step["verdicts"]}
    for number, result in enumerate(results):
        folder = tmp_path / f"step-{number}"
        explained = list(map(json.loads, command("explain", folder, "--format", "json").splitlines()))
        assert [row["observation"] for row in explained] == [str(row["turn"]) for row in result.frontier]
        assert [row["trials"][0]["gain"] for row in explained] == [row["gain"] for row in result.verdicts]
        assert list(map(json.loads, command("pool", folder).splitlines())) == result.pool


def test_a_result_keeps_its_place_among_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = make_loop().run("step-010")
    assert [step["name"] for step in steps(fo.report(["step-010", result]))] == ["step-010", "result-1"]


def test_mistakes_are_named_and_nothing_is_overwritten(tmp_path):
    result = make_loop().run(tmp_path)
    with pytest.raises(TypeError, match="their own trials"):
        fo.report(result, DATA / "trials.jsonl")
    with pytest.raises(ValueError, match="input"):
        fo.report(tmp_path, output=tmp_path / "rollouts.jsonl")
    assert len(fo.read_rollouts(tmp_path / "rollouts.jsonl")) == len(result.rollouts)
