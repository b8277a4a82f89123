"""A selector's own scores, an acceptor, ranking by the exact KL or entropy, and what the commands then show."""

import math
import subprocess
import sys

import numpy as np
import pytest
from loop_world import Student, Teacher, after_bridge, make_loop, verdicts
from test_loop_files import command

import frontier_opd as fo
from frontier_opd.loop import LoopResult, Response, Scored


def by_start(old, new):
    """Turns 2, 1, 3 and 0 get -0.5, 0.5, -1.5 and 1.5."""
    return 1.5 - old[0]["turn"]


def latest_first(visits, budget):
    return [visit | {"score": 10 + visit["turn"]} for visit in visits[::-1][:budget]]


def said(folder, *arguments):
    argv = [sys.executable, "-m", "frontier_opd", *arguments]
    done = subprocess.run(argv, cwd=folder, capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def test_acceptor_gets_both_windows_after_the_gates_and_before_the_margin():
    windows = []

    def acceptor(old, new):
        windows.append([[(row["source"], row["turn"], row["action"]) for row in rows] for rows in (old, new)])
        assert all({"student_logp", "teacher_logp", "mask"} <= row.keys() for row in old + new)
        return np.float32(by_start(old, new))

    result = make_loop(after_bridge({105: "fly"}), acceptor=acceptor, margin=0.5).run()
    assert [(row["turn"], row["verdict"], row["gain"]) for row in result.verdicts] == [
        (2, "below_margin", -0.5),
        (1, "accepted", 0.5),
        (3, "incomplete_continuation", None),
        (0, "accepted", 1.5),
    ]
    assert [(row["turn"], row["gain"]) for row in result.pool[8:]] == [(1, 0.5), (0, 1.5)]
    assert len(windows) == 3 and windows[0] == [
        [("student", turn, "walk") for turn in (2, 3, 4, 5)],
        [("bridge", 2, "leap"), *(("continuation", turn, "walk") for turn in (3, 4, 5))],
    ]


@pytest.mark.parametrize("gain", [False, np.True_, None, math.nan, math.inf, "1"])
def test_acceptor_must_give_a_finite_number(gain):
    with pytest.raises(ValueError, match="the trial from turn 2: the acceptor's gain must be a finite number"):
        make_loop(acceptor=lambda old, new: gain).run()


def test_commands_and_report_show_the_runs_own_decisions(tmp_path):
    result = make_loop(selector=latest_first, acceptor=by_start, budget=5).run(tmp_path)
    assert [(row["turn"], row["score"]) for row in result.frontier] == [(turn, 10 + turn) for turn in (4, 3, 2, 1, 0)]
    assert verdicts(result) == ["below_margin"] * 3 + ["accepted"] * 2
    assert (command(tmp_path, "accept", "."), command(tmp_path, "pool", ".")) == (result.verdicts, result.pool)
    explained = command(tmp_path, "explain", ".")
    assert [(row["score"], row["trials"][0]["gain"]) for row in explained] == [
        (10 + t, 1.5 - t) for t in (4, 3, 2, 1, 0)
    ]
    text = said(tmp_path, "explain", ".")
    assert "own acceptor" in text and "own selector" in text and "gain in agreement" not in text
    assert "own acceptor" in said(tmp_path, "pool", ".")
    for page in (fo.report(result), fo.report(tmp_path)):
        assert '"verdicts":{"below_margin":3,"accepted":2}' in page and '"score":[14.0,13.0,12.0,11.0,10.0]' in page
    # Another margin applies to the run's own gains.
    assert [row["accepted"] for row in command(tmp_path, "accept", ".", "--margin=-1")] == [False] * 2 + [True] * 3
    # Named as files, the same rows are judged by the method's rule, and the command says so.
    assert "own acceptor" in said(tmp_path, "pool", "rollouts.jsonl", "trials.jsonl")


def test_own_gains_are_never_put_on_other_trials_or_windows(tmp_path):
    make_loop(acceptor=by_start).run(tmp_path)
    with pytest.raises(ValueError, match="own acceptor"):
        fo.report(tmp_path, continuation_horizon=4)
    lines = (tmp_path / "verdicts.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "verdicts.jsonl").write_text("".join(lines[::-1]))
    with pytest.raises(ValueError, match=r"verdicts\.jsonl"):
        fo.report(tmp_path)


def test_selector_may_choose_two_visits_to_one_state(tmp_path):
    def each_episodes_third_turn(visits, budget):
        return [visit | {"score": visit["trajectory"]} for visit in visits if visit["turn"] == 2]

    result = make_loop(selector=each_episodes_third_turn, trajectories=2).run(tmp_path)
    assert [(row["trajectory"], row["turn"]) for row in result.trials] == [(0, 2), (1, 2)]
    explained = command(tmp_path, "explain", ".")
    assert [(row["score"], [trial["trial"] for trial in row["trials"]]) for row in explained] == [(0, [0]), (1, [1])]
    assert fo.report(tmp_path).startswith("<!doctype html>")


def logits_at(position, scale, width):
    """Two tokens' logits. The second is masked, and would swamp the first."""
    padding = [-1e4] * (width - 3)
    return np.float32([[0, scale * ((position * 3) % 7), 1, *padding], [50 * scale, 0, 0, *padding]])


def giving_logits(model, scale, width=3, in_response=False):
    """Adds logits to a scripted model, and counts the contexts of which `score` is asked for them."""
    respond, score, model.asked = model.respond, model.score, 0

    def lazily(context):
        return lambda: logits_at(context.observation, scale, width)

    def respond_with_logits(contexts):
        responses = [Response(said.action, [said.token_ids[0]] * 2, [1, 0]) for said in respond(contexts)]
        return [
            Response(said.action, said.token_ids, said.mask, score([context], [said])[0], logits=lazily(context))
            if in_response and context.wants_logits
            else said
            for context, said in zip(contexts, responses, strict=True)
        ]

    def score_with_logits(contexts, responses):
        model.asked += sum(context.wants_logits for context in contexts)
        pairs = zip(contexts, score(contexts, responses), strict=True)
        return [Scored(logp, lazily(context)) if context.wants_logits else logp for context, logp in pairs]

    model.respond, model.score = respond_with_logits, score_with_logits
    return model


def exact(rank_by, position):
    student, teacher = (logits_at(position, scale, 3)[0].astype(float) for scale in (1, -1))
    student, teacher = (logits - np.log(np.exp(logits).sum()) for logits in (student, teacher))
    return float(np.exp(student) @ (student - teacher if rank_by == "reverse_kl" else -student))


@pytest.mark.parametrize("in_response", [False, True])
@pytest.mark.parametrize("rank_by", ["reverse_kl", "entropy"])
def test_ranking_by_logits_asks_no_model_twice(tmp_path, rank_by, in_response):
    student, teacher = giving_logits(Student(), 1, in_response=in_response), giving_logits(Teacher(), -1, width=5)
    teacher.scores_trajectories = True
    result = make_loop(student, teacher, rank_by=rank_by, budget=3).run(tmp_path)
    expected = [exact(rank_by, position) for position in range(8)]
    assert [row[rank_by] for row in result.rollouts] == pytest.approx(expected, abs=1e-4)
    assert [row["turn"] for row in result.frontier] == sorted(range(5), key=expected.__getitem__, reverse=True)[:3]
    assert (student.asked, teacher.asked) == (0 if in_response else 8, 8)
    assert [row["score"] for row in result.frontier] == [
        result.rollouts[row["row"]][rank_by] for row in result.frontier
    ]
    explained = command(tmp_path, "explain", ".")
    assert [(row["turn"], row["score"]) for row in explained] == [
        (row["turn"], row["score"]) for row in result.frontier
    ]
    assert {"reverse_kl": "exact reverse KL", "entropy": "entropy"}[rank_by] in said(tmp_path, "explain", ".")
    again = make_loop(student, teacher, rollouts=LoopResult.load(tmp_path).rollouts, rank_by=rank_by, budget=3).run()
    assert again.frontier == result.frontier


def test_logits_that_a_kill_has_lost_are_asked_for_again(tmp_path):
    def loop():
        teacher = giving_logits(Teacher(), -1)
        teacher.scores_trajectories = True
        return make_loop(giving_logits(Student(), 1, in_response=True), teacher, rank_by="reverse_kl")

    with pytest.raises(ZeroDivisionError):
        loop().run(tmp_path, progress=lambda played, most: 1 / (played - 5))
    assert loop().run(tmp_path, resume=True) == loop().run()


def test_ranking_by_logits_that_are_not_there_is_refused():
    with pytest.raises(TypeError, match='rank_by="entropy" needs the student\'s logits'):
        make_loop(rank_by="entropy").run()
    with pytest.raises(ValueError, match="row 0: rank_by needs a number in its field reverse_kl"):
        make_loop(rollouts=make_loop().run().rollouts, rank_by="reverse_kl")
