"""Every case of tests/cases, through every door."""

import json
import re

import pytest
from doors import DOORS, CannotHoldError, table
from support import ROOT, read_lines

import frontier_opd as fo

FOLDERS = sorted(path.parent for path in (ROOT / "tests" / "cases").glob("*/expected.json"))
NEEDS = {"score": "scores", "accept": "ids", "select": "states"}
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

    def decide(self, rollouts, trials):
        """The rows of `select` or `accept`, from the table."""
        if self.command == "select":
            return [chosen._asdict() for chosen in rollouts.select(**self.rules)]
        return rollouts.accept(trials, **self.rules).rows()

    def decide_by_columns(self, rollouts, trials):
        """The same, from the functions that take columns."""
        scores = rollouts.scores
        if self.command == "select":
            return [one._asdict() for one in fo.select_frontier(scores.disagreement, **rollouts.visits, **self.rules)]
        trials = fo.read_trials(trials, **self.reading)
        decisions = fo.accept_trials(scores.agreement, trials, **rollouts.ids, **self.rules)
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

    def read():
        return fo.read_rollouts(given, needs=NEEDS[case.command], **case.reading)

    def score():
        scores = read().scores
        statuses = [fo.Status(status).name.lower() for status in scores.status]
        rows = zip(scores.disagreement.tolist(), scores.agreement.tolist(), scores.tokens, statuses, strict=True)
        return [dict(zip(("disagreement", "agreement", "tokens", "status"), row, strict=True)) for row in rows]

    if case.command == "score":
        case.assert_outcome(score)
    else:
        case.assert_outcome(lambda: case.decide(read(), trials))
        case.assert_outcome(lambda: case.decide_by_columns(read(), trials))


@CASES
def test_case_on_ray(folder, ray):
    on_ray, case = pytest.importorskip("frontier_opd.ray"), Case(folder)
    whole = table(case.rollouts)
    blocks = ray.data.from_arrow([whole[:1], whole[1:]])

    def run():
        scored = on_ray.response_scores(blocks, **case.reading)
        if case.command == "select":
            return on_ray.select_frontier(scored, fields=case.reading.get("fields"), **case.rules).take_all()
        if case.command == "score":
            return scored.take_all()
        return case.decide(on_ray.gather(scored, needs="ids", **case.reading), table(case.trials))

    case.assert_outcome(run, ray.exceptions.RayTaskError)


@CASES
def test_case_in_the_report(folder):
    """The report needs ids and states, so rows that have none are given some."""
    case = Case(folder)
    rows = [
        {"task": 0, "trajectory": 0, "turn": number, "state": number, "remaining_turns": 9} | row
        for number, row in enumerate(case.rollouts)
    ]
    if "error" in case.expected:
        case.assert_outcome(lambda: fo.report(rows, case.trials, assume_eligible=True, **case.reading, **case.rules))
        return
    page = fo.report(rows, case.trials, assume_eligible=True, **case.reading, **case.rules)
    for wanted in case.expected["output"]:
        assert all(json.dumps(wanted[name]) in page for name in ("state", "verdict") if name in wanted)
    assert page.startswith("<!doctype html>")
