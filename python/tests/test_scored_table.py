"""The scored table: `Rollouts` selects and accepts, and `Judged` pools, as the command does."""

import dataclasses
import json
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
from support import DATA, read_lines

import frontier_opd as fo

ROLLOUTS, TRIALS = read_lines(DATA / "rollouts.jsonl"), read_lines(DATA / "trials.jsonl")
TABLE = fo.read_rollouts(ROLLOUTS)


def printed(*arguments):
    done = subprocess.run([sys.executable, "-m", "frontier_opd", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_four_lines_give_what_the_commands_write():
    files = DATA / "rollouts.jsonl", DATA / "trials.jsonl"
    rollouts = pickle.loads(pickle.dumps(fo.read_rollouts(files[0], keep_records=True)))
    assert [chosen._asdict() for chosen in rollouts.select(budget=2)] == printed("select", files[0], "--budget", "2")
    judged = pickle.loads(pickle.dumps(rollouts.accept(files[1], margin=0.01)))
    assert judged.rows() == printed("accept", *files, "--margin", "0.01")
    expected = printed("pool", *files, "--margin", "0.01")
    assert judged.pool() == expected == TABLE.accept(TRIALS, margin=0.01).pool(ROLLOUTS, TRIALS)
    assert judged.pool_index() == [(None, row) for row in range(275)] + [(row["trial"], 0) for row in expected[275:]]


def test_the_pool_of_dicts_cuts_padding_and_renames_as_the_command_does(tmp_path):
    def response(turn):
        sides = {"out": [{"lp": [-1.0, -0.5, 0.0]}], "teacher_logp": [[-2.0, -0.25 * (turn + 1), 0.0]], "lengths": 2}
        return sides | {"token_ids": [5, 6, 0], "own": [1, 2, 3], "source": "web", "original_source": 1, "status": None}

    rollouts = [response(turn) | {"task": 2**63, "trajectory": 0.0, "turn": str(turn)} for turn in range(2)]
    flags = dict.fromkeys(("replay_succeeded", "nonterminal_handoff", "continuation_complete"), True)
    trials = [{"task": 2**63, "trajectory": 0, "turn": 1, **flags, "bridge": [response(1)], "continuation": []}]
    fo.save_records(tmp_path / "r", rollouts), fo.save_records(tmp_path / "t", trials)
    before = json.dumps([rollouts, trials])
    table = fo.read_rollouts(rollouts, needs="ids", fields={"student_logp": "out.0.lp"})
    pool = table.accept(trials, continuation_horizon=0).pool(rollouts, trials)
    flags = ["--field", "student_logp=out.0.lp", "--continuation-horizon", "0"]
    expected = printed("pool", tmp_path / "r", tmp_path / "t", *flags)
    assert [list(row.items()) for row in pool] == [list(row.items()) for row in expected] and len(pool) == 3
    assert pool[0]["own"] is rollouts[0]["own"] and json.dumps([rollouts, trials]) == before


def test_the_pool_says_what_it_needs():
    judged = TABLE.accept(TRIALS)
    with pytest.raises(TypeError, match="keep_records=True"):
        judged.pool()
    with pytest.raises(ValueError, match="274 responses and 32 trials were given, but 275 and 32"):
        judged.pool(ROLLOUTS[1:], TRIALS)
    with pytest.raises(ValueError, match="the guard has not seen them"):
        fo.read_rollouts(ROLLOUTS, needs="scores").accept(TRIALS)


def test_own_scores_rank_only_eligible_visits():
    own = np.random.default_rng(0).normal(size=len(TABLE))
    assert TABLE.select(scores=own) == fo.select_frontier(own, **TABLE.visits) != TABLE.select()
    each_alone = fo.select_frontier(own, **TABLE.visits | {"state": range(275)}, budget=275, bridge_horizon=2)
    assert np.flatnonzero(TABLE.eligible(bridge_horizon=2)).tolist() == sorted(visit.row for visit in each_alone)
    invalid = fo.read_rollouts([ROLLOUTS[0] | {"mask": [0] * len(ROLLOUTS[0]["mask"])}])
    assert invalid.select(scores=[1.0]) == []
    with pytest.raises(ValueError, match="2 scores for 275 responses"):
        TABLE.select(scores=[1, 2])


def test_own_gains_come_after_the_gates_and_before_the_margin():
    played = [trial for trial, gain in zip(TRIALS, TABLE.accept(TRIALS).gain, strict=True) if not math.isnan(gain)]
    trials = [played[0] | {"nonterminal_handoff": False}, *played[1:4]]
    judged = TABLE.accept(trials, margin=0.5).with_gains([9, 0.5, 0.25, None])
    assert judged.verdict == ["terminal_handoff", "accepted", "below_margin", "unscored_response"]
    np.testing.assert_array_equal(judged.gain, [math.nan, 0.5, 0.25, math.nan])
    assert [(row["trial"], row["gain"]) for row in judged.pool(ROLLOUTS, trials)[275:]] == [(1, 0.5)]
    for trial, rows in zip(trials, judged.old_windows(), strict=True):
        found = [(ROLLOUTS[row]["task"], ROLLOUTS[row]["trajectory"], ROLLOUTS[row]["turn"]) for row in rows]
        assert found == [(trial["task"], trial["trajectory"], trial["turn"] + step) for step in range(4)]
    with pytest.raises(ValueError, match="1 gains for 4 trials"):
        judged.with_gains([1.0])
    with pytest.raises(ValueError, match="trial 1: a gain must be finite"):
        judged.with_gains([0, math.inf, 0, 0])


def test_active_tokens_follow_the_readers_rules():
    sides = {
        "student_logp": [-1.0, -2.0, -3.0, 0.0],
        "teacher_logp": [-4.0, -5.0, -6.0, 0.0],
        "token_ids": [7, 8, 9, 0],
    }
    rows = [sides | {"mask": [1, 0, 1, 0]}, sides | {"teacher_logp": [-9999.0] * 4}, sides | {"lengths": 2}]
    tokens = fo.read_rollouts(rows, needs="scores", on_invalid="skip", keep_tokens=True).tokens
    assert (tokens.offsets.tolist(), tokens.positions.tolist()) == ([0, 2, 2, 4], [0, 2, 0, 1])
    assert (tokens.token_ids.tolist(), tokens.student_logp.tolist()) == ([7, 9, 7, 8], [-1, -3, -1, -2])
    assert tokens.teacher_logp.tolist() == [-4, -6, -4, -5]
    assert (tokens.response_offsets.tolist(), tokens.response_ids.tolist()) == (
        [0, 4, 8, 10],
        [7, 8, 9, 0] * 2 + [7, 8],
    )
    for ids, words in [(None, "no token_ids"), ([1, 2], "2 token_ids for 4"), ([1, 2, 3.5, 4], "not an integer")]:
        with pytest.raises(ValueError, match=f"row 0: .*{words}"):
            fo.read_rollouts([sides | {"token_ids": ids}], needs="scores", keep_tokens=True)


def test_a_read_trial_gives_plain_data_and_keeps_its_evidence_when_pickled():
    for trial in fo.read_trials(TRIALS[:2]):
        assert fo.Trial(**json.loads(json.dumps(dataclasses.asdict(trial)))).bridge == trial.bridge

    def copied(responses):
        return [response | {"teacher_logp": response["student_logp"]} for response in responses]

    copies = [trial | {part: copied(trial[part]) for part in ("bridge", "continuation")} for trial in TRIALS]
    trials = pickle.loads(pickle.dumps(fo.read_trials(copies)))
    with pytest.raises(ValueError, match="identical in trials"):
        fo.accept_trials(TABLE.scores.agreement, trials, **TABLE.ids)
