"""Every case of tests/cases, through every door."""

import json
import re

import pytest
from doors import DOORS, CannotHoldError, table
from support import ROOT, read_lines

import frontier_opd as fo

FOLDERS = sorted(path.parent for path in (ROOT / "tests" / "cases").glob("*/expected.json"))
CASES = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


class Case:
    def __init__(self, folder):
        self.expected = json.loads((folder / "expected.json").read_text())
        self.rollouts = read_lines(folder / "rollouts.jsonl")
        self.trials = read_lines(folder / "trials.jsonl") if (folder / "trials.jsonl").exists() else []
        self.command, *flags = self.expected["args"]
        self.reading, self.rules = {}, {}
        while flags:
            match flags.pop(0):
                case "--skip-invalid":
                    self.reading["on_invalid"] = "skip"
                case "--field":
                    self.reading.setdefault("fields", {}).update([flags.pop(0).split("=")])
                case flag:
                    self.rules[flag[2:].replace("-", "_")] = json.loads(flags.pop(0))

    def assert_outcome(self, run, error=ValueError):
        if "error" in self.expected:
            with pytest.raises(error) as raised:
                run()
            # Ray wraps the message in a traceback, whose file names and line numbers could hold any word.
            message = re.search(r"(?:Value|InvalidResponse)Error: (.*)", raised.exconly())[1]
            assert all(word in message for word in self.expected["error"]), message
            return
        rows = [{name: None if value != value else value for name, value in row.items()} for row in run()]
        found = [
            {name: row[name] for name in wanted} for row, wanted in zip(rows, self.expected["output"], strict=True)
        ]
        assert found == [pytest.approx(wanted, abs=1e-9) for wanted in self.expected["output"]]

    def verdicts(self, agreement, ids, trials):
        decisions = fo.accept_trials(agreement, fo.read_trials(trials, **self.reading), **ids, **self.rules)
        outcomes = zip(decisions.accepted.tolist(), decisions.verdict, decisions.gain.tolist(), strict=True)
        return [{"accepted": accepted, "verdict": verdict.value, "gain": gain} for accepted, verdict, gain in outcomes]


@CASES
@pytest.mark.parametrize("door", DOORS)
def test_case(folder, door, tmp_path):
    case = Case(folder)
    try:
        given = DOORS[door](case.rollouts, tmp_path / "rollouts")
    except CannotHoldError:
        pytest.skip(f"{door} cannot hold this case")
    try:
        trials = case.trials and DOORS[door](case.trials, tmp_path / "trials")
    except CannotHoldError:
        trials = case.trials

    def run():
        needs = {"score": "scores", "accept": "ids", "select": "states"}[case.command]
        rollouts = fo.read_rollouts(given, needs=needs, **case.reading)
        scores = rollouts.scores
        if case.command == "select":
            return [one._asdict() for one in fo.select_frontier(scores.disagreement, **rollouts.visits, **case.rules)]
        if case.command == "accept":
            return case.verdicts(scores.agreement, rollouts.ids, trials)
        statuses = [fo.Status(status).name.lower() for status in scores.status]
        rows = zip(scores.disagreement.tolist(), scores.agreement.tolist(), scores.tokens, statuses, strict=True)
        return [dict(zip(("disagreement", "agreement", "tokens", "status"), row, strict=True)) for row in rows]

    case.assert_outcome(run)


@CASES
def test_case_on_ray(folder, ray):
    on_ray, case = pytest.importorskip("frontier_opd.ray"), Case(folder)
    whole = table(case.rollouts)
    blocks = ray.data.from_arrow([whole[:1], whole[1:]])

    def run():
        scored = on_ray.response_scores(blocks, **case.reading)
        if case.command == "select":
            return on_ray.select_frontier(scored, fields=case.reading.get("fields"), **case.rules).take_all()
        rows = scored.take_all()
        if case.command == "score":
            return rows
        ids = {name: [row[name] for row in rows] for name in ("task", "trajectory", "turn")}
        return case.verdicts([row["agreement"] for row in rows], ids, table(case.trials))

    case.assert_outcome(run, ray.exceptions.RayTaskError)
