"""The command line reaches the loop's own frontier, verdicts and pool from the files that the loop saves."""

import json
import math
import random
import subprocess
import sys

import pytest
from loop_world import Line, Student, Teacher, make_loop, verdicts

import frontier_opd as fo
from frontier_opd.loop import Response


def read(text):
    # NaN is read as text, so that equal files compare equal.
    return [json.loads(line, parse_constant=str) for line in text.splitlines()]


def command(folder, *arguments):
    argv = [sys.executable, "-m", "frontier_opd", *arguments, "--format=jsonl"]
    done = subprocess.run(argv, cwd=folder, capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stderr
    return read(done.stdout)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A run with noisy log-probs, masks with junk under them, bridges of both lengths, and every verdict."""
    rng = random.Random(5)

    def policy(*choices):
        def respond(context):
            tokens = rng.randint(1, 6)
            mask = [rng.random() < 0.85 for _ in range(tokens)]
            fields = {"text": 'café "\u2028" <b>'}
            return Response(rng.choice(choices), range(tokens), mask, hand_back=rng.random() < 0.5, fields=fields)

        return respond

    def score(contexts, responses):
        return [[-rng.expovariate(1) if active else math.nan for active in response.mask] for response in responses]

    class Slippery(Line):
        def step(self, action):
            self.position += rng.random() < 0.02
            return super().step(action)

    student, teacher = Student(policy(*["walk"] * 16, "stay", "fly")), Teacher(policy("leap", "walk", "stay", "quit"))
    student.score = teacher.score = score
    tasks = [*range(40), *(f"tâche {number}" for number in range(40))]
    collected = make_loop(student, teacher, Slippery, tasks, trajectories=3, budget=0).run().rollouts
    rollouts = [row | {"source": "archive", "original_source": 1} for row in collected if rng.random() < 0.95]
    folder = tmp_path_factory.mktemp("run")
    settings = {"budget": 3, "bridge_horizon": 2, "continuation_horizon": 2, "margin": 0.05, "min_score": -0.25}
    result = make_loop(student, teacher, Slippery, rollouts=rollouts, **settings).run(folder)
    assert set(verdicts(result)) == {verdict.value for verdict in fo.Verdict}
    return folder


HORIZONS = ["--bridge-horizon=2", "--continuation-horizon=2"]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("frontier", ["select", "rollouts.jsonl", *HORIZONS, "--budget=3", "--min-score=-0.25"]),
        ("verdicts", ["accept", "rollouts.jsonl", "trials.jsonl", *HORIZONS, "--margin=0.05"]),
        ("pool", ["pool", "rollouts.jsonl", "trials.jsonl", *HORIZONS, "--margin=0.05"]),
    ],
)
def test_command_line_agrees(saved, name, arguments):
    assert command(saved, *arguments) == read((saved / f"{name}.jsonl").read_text(encoding="utf-8"))


def test_files_hold_the_result_and_nothing_else(tmp_path):
    result = make_loop().run(tmp_path / "new" / "folder")
    files = {path.stem: read(path.read_text()) for path in (tmp_path / "new" / "folder").iterdir()}
    assert files.pop("run") == [
        {"format": 2, "finished": True, "tasks": ["a"], "rollouts": None, "teacher": True}
        | {"trajectories": 1, "max_turns": 8, "budget": 4, "bridge_horizon": 1, "continuation_horizon": 3}
        | {"min_score": None, "margin": 0, "selector": None, "on_invalid": "raise", "allow_suspect": False}
        | {"rank_by": "disagreement", "acceptor": None, "failures": [], "tokens_read": {}}
        | {"spent": {"rollouts": 8, "accepted": 16, "rejected": 0, "unfinished": 0}}
    ]
    assert files == {name: getattr(result, name) for name in ("rollouts", "frontier", "trials", "verdicts", "pool")}


def test_saved_rollouts_can_start_another_loop(tmp_path):
    first = make_loop(trajectories=2).run(tmp_path)
    again = make_loop(rollouts=fo.read_rollouts(tmp_path / "rollouts.jsonl", keep_records=True).records).run()
    assert (again.trials, again.verdicts, again.pool) == (first.trials, first.verdicts, first.pool)


def models_with_a_slip(slip, where):
    """Both models find the same tokens hard, but in the positions `where`, the teacher's row goes through `slip`."""
    rng = random.Random(1)

    def policy(action):
        return lambda context: Response(action, [rng.randrange(1, 100) for _ in range(64)])

    def score(contexts, responses):
        return [[-token / 10 - rng.random() / 4 for token in response.token_ids] for response in responses]

    student, teacher = Student(policy("walk")), Teacher(policy("leap"))
    student.score = score
    teacher.score = lambda contexts, responses: [
        slip(row) if context.observation in where else row
        for context, row in zip(contexts, score(contexts, responses), strict=True)
    ]
    return student, teacher


@pytest.mark.parametrize(("where", "file", "bridges"), [(range(100), "rollouts", 0), (range(100, 200), "trials", 4)])
@pytest.mark.parametrize(
    ("slip", "title"),
    [(lambda row: [-1.0, *row[:-1]], "shifted by a token"), (lambda row: [0.0] * len(row), "all zeros")],
)
def test_suspect_log_probs_give_no_pool(tmp_path, slip, title, where, file, bridges):
    student, teacher = models_with_a_slip(slip, where)
    loop = make_loop(student, teacher)
    for _ in range(2):
        with pytest.raises(ValueError, match=rf"(?s)^{file}, row 0.*{title}"):
            loop.run(tmp_path)
    assert (teacher.turns, loop.result().pool, (tmp_path / "pool.jsonl").exists()) == (bridges, [], False)
    assert len(read((tmp_path / "rollouts.jsonl").read_text())) == 8
    student, teacher = models_with_a_slip(slip, where)
    assert len(make_loop(student, teacher, allow_suspect=True).run(tmp_path, resume=True).pool) >= 8
    assert teacher.turns == 4 - bridges
    assert len(make_loop(*models_with_a_slip(slip, ())).run().pool) >= 8
