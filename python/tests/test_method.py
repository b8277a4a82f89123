"""Selection, acceptance, the pool, state keys and the diagnostic."""

import math
import pickle

import numpy as np
import pytest
from support import DATA, read_lines

import frontier_opd as fo

ROLLOUTS, TRIALS = read_lines(DATA / "rollouts.jsonl"), read_lines(DATA / "trials.jsonl")
IDS = ("task", "trajectory", "turn")
FLAGS = ("replay_succeeded", "nonterminal_handoff", "continuation_complete")
SOUND = dict.fromkeys(FLAGS, True)
VISITS = {
    "task": "boil",
    "trajectory": [0, 0, 0, 1],
    "turn": [0, 1, 2, 0],
    "state": "hallway",
    "valid_actions": True,
    "replayable_prefix": True,
    "remaining_turns": 10,
}


def columns(rows, *fields):
    return {field: [row[field] for row in rows] for field in fields}


def score(rows):
    return fo.response_scores(*columns(rows, "student_logp", "teacher_logp", "mask").values())


@pytest.mark.parametrize("kind", [list, tuple, np.array, lambda values: np.array(values, object)])
def test_frontier_of_real_rollouts(kind):
    visits = {field: kind(values) for field, values in columns(ROLLOUTS, *VISITS).items()}
    frontier = fo.select_frontier(score(ROLLOUTS).disagreement, **visits)
    for found, expected in zip(frontier, read_lines(DATA / "expected-select.jsonl"), strict=True):
        assert {field: getattr(found, field) for field in expected} == pytest.approx(expected, abs=1e-9)
        assert ROLLOUTS[found.row]["state"] == found.state
    assert pickle.loads(pickle.dumps(frontier)) == frontier


def test_a_trajectory_has_one_vote():
    assert fo.select_frontier([10, 10, 10, 0], **VISITS) == [("boil", 1, "hallway", 5.0, 4, 2, 0, 0, 0)]
    assert fo.select_frontier([10, None, math.nan, 0], **VISITS)[0].visits == 2


@pytest.mark.parametrize(
    ("options", "states"),
    [
        ({}, [3, 2, 1, 0]),
        ({"budget": 1}, [3]),
        ({"budget": 0}, []),
        ({"min_score": 2}, [3, 2]),
        ({"valid_actions": np.array([1, 1, 1, 0])}, [2, 1, 0]),
        ({"replayable_prefix": np.array([0.0, 1, 1, 1])}, [3, 2, 1]),
        ({"remaining_turns": [4, 3, None, 5.0]}, [3, 0]),
        ({"remaining_turns": None, "continuation_horizon": 1}, [1, 0]),
        ({"remaining_turns": None, "continuation_horizon": 1, "bridge_horizon": 2}, [0]),
    ],
)
def test_selection_options(options, states):
    frontier = fo.select_frontier(np.arange(4.0), **{**VISITS, "state": range(4), **options})
    assert [candidate.state for candidate in frontier] == states


def test_ids_keep_their_type_and_order():
    def winner(trajectory):
        return fo.select_frontier([1, 1], **{**VISITS, "turn": 0, "trajectory": trajectory})[0].trajectory

    assert (winner([10, 9]), winner(["10", "9"]), winner(["1", 1])) == (9, "10", 1)
    assert winner(np.array([2**64 - 1, 2**63 + 1], np.uint64)) == 2**63 + 1


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"turn": [0, 1, 1, 0]}, ValueError, "rows 1 and 2 are both"),
        ({"turn": [0, 1, 2]}, ValueError, "turn has 3 values for 4 rows"),
        ({"state": ["a"]}, ValueError, "state has 1 values for 4 rows"),
        ({"turn": np.zeros((4, 1), int)}, ValueError, "turn must have one value a row"),
        ({"turn": [0, 1, 2.5, 0]}, TypeError, "row 2: turn must be an integer, not 2.5"),
        ({"task": ["a", None, "a", "a"]}, TypeError, "row 1: task must be text or an exact integer"),
        ({"state": 2**64}, TypeError, "up to 64 bits"),
        ({"state": 2.0**53}, TypeError, "state must be"),
        ({"task": True}, TypeError, "task must be"),
        ({"valid_actions": "no"}, TypeError, "valid_actions must be true, false, 1 or 0, not 'no'"),
        ({"valid_actions": None}, TypeError, "valid_actions must be"),
        ({"replayable_prefix": np.arange(4)}, TypeError, "row 2: replayable_prefix"),
        ({"remaining_turns": -1}, TypeError, "0 or more"),
        ({"budget": -1}, ValueError, "budget must be"),
        ({"min_score": math.nan}, ValueError, "min_score"),
    ],
)
def test_bad_visits(changes, error, words):
    with pytest.raises(error, match=words):
        fo.select_frontier([1, 2, 3, 4], **{**VISITS, **changes})


@pytest.mark.parametrize("name", VISITS)
def test_a_label_means_what_it_does_in_a_file(name):
    def outcome(select):
        try:
            return select()
        except (TypeError, ValueError):
            return "refused"

    row = {field: values[0] if isinstance(values, list) else values for field, values in VISITS.items()}
    sides = {"student_logp": [-1.0], "teacher_logp": [-3.0]}
    values = ["7", "False", "TRUE", "", 7, -7, 7.0, 7.5, 1, 0.0, True, None, math.nan, 2**63, 2**64, 2.0**53]
    for value in [*values, np.int64(7), np.float32(7), np.bool_(True)]:
        given = row | {name: value}
        in_a_file = outcome(lambda given=given: fo.read_rollouts([given | sides]).select())
        assert outcome(lambda given=given: fo.select_frontier([2.0], **given)) == in_a_file, value


def test_real_trials_by_every_route():
    agreement = score(ROLLOUTS).agreement
    played = [{side: score(trial[side]).agreement for side in ("bridge", "continuation")} for trial in TRIALS]
    trials = [fo.Trial(**{k: t[k] for k in IDS + FLAGS}, **p) for t, p in zip(TRIALS, played, strict=True)]
    decisions = fo.accept_trials(agreement, trials, **columns(ROLLOUTS, *IDS))
    expected = read_lines(DATA / "expected-accept.jsonl")
    assert decisions.verdict == [row["verdict"] for row in expected]
    assert decisions.accepted.tolist() == [row["accepted"] for row in expected]
    np.testing.assert_allclose(decisions.gain, np.array([row["gain"] for row in expected], float), rtol=0, atol=1e-9)

    by_id = {tuple(row[k] for k in IDS): value for row, value in zip(ROLLOUTS, agreement, strict=True)}
    old = [[by_id[t.task, t.trajectory, t.turn + step] for step in range(4)] for t in trials]
    new = [np.concatenate([t.bridge, t.continuation]) for t in trials]
    batched = pickle.loads(pickle.dumps(fo.accept_bridges(old, new, bridge_length=1, **columns(TRIALS, *FLAGS))))
    assert (batched.verdict, batched.gain.tobytes()) == (decisions.verdict, decisions.gain.tobytes())

    pool = fo.training_pool(ROLLOUTS, [trial["bridge"] for trial in TRIALS], decisions)
    kept = [trial["bridge"][0] for trial, row in zip(TRIALS, expected, strict=True) if row["accepted"]]
    assert [entry.response for entry in pool] == ROLLOUTS + kept
    assert [entry.source for entry in pool] == ["student"] * len(ROLLOUTS) + ["bridge"] * len(kept)


@pytest.mark.parametrize(
    ("changes", "verdict", "gain"),
    [
        ({}, "accepted", 0.25),
        ({"margin": 0.25}, "accepted", 0.25),
        ({"margin": 0.26}, "below_margin", 0.25),
        ({"old_agreement": [-1, -1, -1, -1, -50]}, "accepted", 0.25),
        ({"bridge_length": 2, "continuation_horizon": 2}, "accepted", 0.25),
        ({"replay_succeeded": False, "new_agreement": []}, "replay_failed", None),
        ({"nonterminal_handoff": False}, "terminal_handoff", None),
        ({"continuation_complete": 0}, "incomplete_continuation", None),
        ({"bridge_length": 2}, "incomplete_continuation", None),
        ({"old_agreement": [-1] * 3}, "short_original_window", None),
        ({"old_agreement": [-1, None, -1, -1]}, "unscored_response", None),
    ],
)
def test_verdicts(changes, verdict, gain):
    trial = {"old_agreement": [-1] * 4, "new_agreement": [0, -1, -1, -1], "bridge_length": 1, **SOUND}
    decision = pickle.loads(pickle.dumps(fo.accept_bridge(**{**trial, **changes})))
    assert (decision.verdict, str(decision.verdict), *decision) == (verdict, verdict, verdict == "accepted", gain)
    assert bool(decision) is decision.accepted


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"bridge_length": [1, 5]}, ValueError, "trial 1: bridge_length is 5"),
        ({"bridge_length": [1, 2], "bridge_horizon": 1}, ValueError, "trial 1: the bridge has 2 responses"),
        ({"continuation_horizon": 2}, ValueError, "trial 0: the continuation has 3"),
        ({"new_agreement": [[-1] * 4, [1] * 4]}, ValueError, "trial 1: .* positive"),
        ({"new_agreement": [[-1] * 4]}, ValueError, "old_agreement has 2 trials"),
        ({"replay_succeeded": [True, None]}, TypeError, "trial 1: replay_succeeded must be"),
        ({"margin": math.inf}, ValueError, "margin"),
    ],
)
def test_bad_trials(changes, error, words):
    trials = {"old_agreement": -np.ones((2, 4)), "new_agreement": -np.ones((2, 4)), "bridge_length": 1, **SOUND}
    with pytest.raises(error, match=words):
        fo.accept_bridges(**{**trials, **changes})


def test_pool_keeps_repeats_and_leaves_out_rejected_bridges():
    decisions = [fo.Decision(fo.Verdict.BELOW_MARGIN, -1.0), fo.Decision(fo.Verdict.ACCEPTED, 0.0)]
    pool = fo.training_pool(["a", "a"], [["x"], ["y", "z"]], decisions)
    found = [(entry.response, entry.trial, entry.index) for entry in pickle.loads(pickle.dumps(pool))]
    assert found == [("a", None, 0), ("a", None, 1), ("y", 1, 0), ("z", 1, 1)]
    with pytest.raises(ValueError, match="1 bridges, but 2 decisions"):
        fo.training_pool([], [["x"]], decisions)


@pytest.mark.parametrize(
    ("responses", "bridge", "words"),
    [
        (["a"], "open door", "the bridge of trial 0 must be a list of responses, not one str"),
        (["a"], {"action": "open door"}, "the bridge of trial 0 must be a list of responses, not one dict"),
        ("look", ["x"], "responses must be a list of responses"),
        (type("Frame", (list,), {"columns": ["action"]})(["action"]), ["x"], "not a table"),
        (["a"], None, "keep_records=True"),
    ],
)
def test_pool_never_takes_a_response_apart(responses, bridge, words):
    with pytest.raises(TypeError, match=words):
        fo.training_pool(responses, [bridge], [fo.Decision(fo.Verdict.ACCEPTED, 0.0)])


def test_decisions_are_not_mistaken_for_flags():
    rejected = fo.accept_bridges([[-1] * 4], [[-2] * 4], bridge_length=1, **dict.fromkeys(FLAGS, True))
    with pytest.raises(TypeError, match=r"accepted\.any"):
        bool(rejected)
    with pytest.raises(TypeError, match="a list of Decision"):
        fo.training_pool([], [["x"], ["y"]], fo.Decision(fo.Verdict.ACCEPTED, 1.0))


def test_state_key():
    assert fo.state_key("a  hall\n", {"go", "look"}) == fo.state_key("a hall", ["look", "go", "go"])
    assert fo.state_key("door 1", []) != fo.state_key("door 2", [])
    with pytest.raises(TypeError, match="not one string"):
        fo.state_key("a hall", "go")


def test_diagnostic():
    report = fo.diagnostic(seed=42, device="cpu")
    assert report["diagnostic_only"] and len(report["checks"]) == 8 and all(report["checks"].values())
    assert report["metrics"] == fo.diagnostic(42, "reference")["metrics"] != fo.diagnostic(43)["metrics"]
    with pytest.raises(fo.DeviceError, match="cuda:99 is not available"):
        fo.diagnostic(device="cuda:99")
    for seed, error in ((-1, ValueError), (1.5, TypeError)):
        with pytest.raises(error, match="seed must be"):
            fo.diagnostic(seed)
