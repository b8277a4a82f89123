"""The loop's rules: each path of a trial, the budget, batching, and existing rollouts."""

import math
import random

import numpy as np
import pytest
import torch
from loop_world import GAPS, TEACHER_TOKEN, Line, Student, Teacher, actions, after_bridge, make_loop, verdicts

import frontier_opd as fo
from frontier_opd.loop import BridgeLoop, Options, Response, Spent, Step


def test_helpful_bridges_are_accepted_with_the_right_gain():
    result = make_loop().run()
    assert [(row["state"], row["score"]) for row in result.frontier] == [
        ("at 2", 0.75),
        ("at 1", 0.625),
        ("at 3", 0.5),
        ("at 0", 0.25),
    ]
    assert verdicts(result) == ["accepted"] * 4
    # The old windows' gaps add up to these, and each new window has only the bridge's 0.25.
    assert [row["gain"] for row in result.verdicts] == [(old - 0.25) / 4 for old in (1.375, 2, 0.625, 2.125)]
    assert result.spent == Spent(rollouts=8, accepted=16, rejected=0, unfinished=0)


def test_pool_has_every_student_turn_then_accepted_bridges_only():
    result = make_loop(trajectories=2, margin=0.4375).run()
    assert verdicts(result) == ["below_margin", "accepted", "below_margin", "accepted"]
    gaps = [GAPS.get(row["turn"], 0) for row in result.rollouts]
    added = [{"source": "student", "disagreement": gap, "agreement": -gap, "status": "ok"} for gap in gaps]
    assert result.pool[:16] == [row | more for row, more in zip(result.rollouts, added, strict=True)]
    names = ("source", "state", "action", "agreement", "trial", "gain")
    assert [tuple(row[name] for name in names) for row in result.pool[16:]] == [
        ("bridge", "at 1", "leap", -0.25, 1, 1.75 / 4),
        ("bridge", "at 0", "leap", -0.25, 3, 1.875 / 4),
    ]
    assert result.summary().splitlines() == [
        "Tasks: 1, with 4 frontier states",
        "Trials: 2 below_margin, 2 accepted",
        "Pool: 16 student and 2 bridge responses",
        "Turns generated: 16 on rollouts, 8 on accepted trials, 8 on rejected ones",
    ]


def test_replay_follows_the_representative_and_the_models_see_its_history():
    """Both trajectories reach position 2, and the second, which dawdled first, disagrees more there."""

    class Dawdler(Student):
        def respond(self, contexts):
            responses = super().respond(contexts)
            if len(self.responded) == 1:
                responses[1] = Response("stay", [0], fields={"text": "hm"})
            if len(self.responded) == 3:
                responses[0] = Response("walk", [1])
            return responses

    log, student, teacher = [], Dawdler(), Teacher()
    result = make_loop(student, teacher, lambda: Line(log), trajectories=2, budget=1).run()
    assert [(trial["trajectory"], trial["turn"]) for trial in result.trials] == [(1, 3)]
    assert log[2:] == [["stay", "walk", "walk", "leap", "walk", "walk", "walk"]]
    ((bridged,),) = teacher.responded
    assert (bridged.task, bridged.observation) == ("a", 2)
    assert [turn.observation for turn in bridged.history] == [0, 0, 1]
    assert bridged.history[0].response == Response("stay", [0], fields={"text": "hm"})
    last = student.responded[-1][0]
    assert [turn.response.action for turn in last.history] == ["stay", "walk", "walk", "leap", "walk", "walk"]


def drifting(change):
    """Environments whose steps, after the first episode, go through `change`."""
    log = []

    class Drifting(Line):
        def step(self, action):
            step = super().step(action)
            return change(self, step) if len(log) > 1 else step

    return lambda: Drifting(log)


def slip_at(turn):
    def change(line, step):
        line.position += {turn: 50, turn + 1: -50}.get(len(line.actions), 0)
        return step

    return change


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (slip_at(2), "the replay reached 'at 52', not 'at 2'"),
        (slip_at(1), "turn 1 started in 'at 1', but its replay in 'at 51'"),
        (lambda line, step: Step(0, legal=True, done=True), "the replay of turn 0 ended the episode"),
    ],
)
def test_replay_that_diverges_is_rejected_and_costs_no_turn(change, reason):
    teacher = Teacher()
    result = make_loop(teacher=teacher, environment=drifting(change), budget=1).run()
    assert (verdicts(result), result.trials[0]["reason"]) == (["replay_failed"], reason)
    assert (teacher.turns, result.spent.rejected, len(result.pool)) == (0, 0, 8)


def test_episode_that_ends_in_the_bridge_is_rejected_at_once():
    result = make_loop(teacher=Teacher(lambda context: "quit"), budget=1, bridge_horizon=2).run()
    assert verdicts(result) == ["terminal_handoff"]
    assert result.trials[0]["reason"] == "the teacher's action 'quit' ended the episode"
    assert (result.trials[0]["continuation"], result.spent.rejected) == ([], 1)


@pytest.mark.parametrize(
    ("script", "played", "verdict", "reason"),
    [
        ({102: "fly"}, 1, "incomplete_continuation", "the student's action 'fly' was illegal"),
        ({104: "fly"}, 3, "incomplete_continuation", "the student's action 'fly' was illegal"),
        ({103: "quit"}, 2, "incomplete_continuation", "the episode ended after 2 of the continuation's 3 turns"),
        ({104: "quit"}, 3, "accepted", None),
    ],
)
def test_continuation_needs_all_its_turns_to_be_legal(script, played, verdict, reason):
    student = after_bridge(script)
    result = make_loop(student, budget=1).run()
    assert (verdicts(result), result.trials[0].get("reason")) == ([verdict], reason)
    assert len(result.trials[0]["continuation"]) == student.turns - 8 == played
    assert result.spent.accepted + result.spent.rejected == 1 + played


def test_illegal_bridge_action_is_recorded_and_is_no_gate():
    result = make_loop(teacher=Teacher(lambda context: "fly"), budget=1).run()
    assert result.trials[0]["bridge"][0]["valid_actions"] is False
    assert (verdicts(result), result.verdicts[0]["gain"]) == (["below_margin"], -0.25 / 4)


def test_windows_follow_the_bridge_that_was_played():
    def policy(context):
        return Response("leap", [TEACHER_TOKEN], hand_back=context.observation == 102)

    result = make_loop(teacher=Teacher(policy), budget=2, bridge_horizon=3, continuation_horizon=2).run()
    assert [(len(trial["bridge"]), len(trial["continuation"])) for trial in result.trials] == [(2, 2), (3, 2)]
    assert [row["gain"] for row in result.verdicts] == pytest.approx([(1.375 - 0.5) / 4, (2 - 0.75) / 5], abs=1e-15)
    assert [row["source"] for row in result.pool].count("bridge") == 5


def test_without_a_continuation_the_bridge_alone_is_compared():
    result = make_loop(budget=1, continuation_horizon=0).run()
    assert (verdicts(result), result.verdicts[0]["gain"], result.spent.accepted) == (["accepted"], 0.5, 1)


def test_bridge_with_no_active_token_is_unscored():
    result = make_loop(teacher=Teacher(lambda context: Response("leap", [1], [0])), budget=1).run()
    assert verdicts(result) == ["unscored_response"]


def test_collected_rows_record_what_the_environment_said():
    script = ["walk", "fly", "launch", "walk", "quit"]
    result = make_loop(Student(lambda context: script[len(context.history)]), budget=0).run()
    names = ("turn", "state", "valid_actions", "replayable_prefix", "remaining_turns")
    assert [tuple(row[name] for name in names) for row in result.rollouts] == [
        (0, "at 0", True, True, 5),
        (1, "at 1", False, True, 4),
        (2, "at 1", True, True, 3),
        (3, "at 2", True, False, 2),
        (4, "at 3", True, False, 1),
    ]
    assert result.trials == []


def test_min_score_and_short_rollouts_leave_nothing_to_try():
    assert [row["state"] for row in make_loop(min_score=0.625).run().frontier] == ["at 2", "at 1"]
    assert make_loop(max_turns=3).run().trials == []
    assert make_loop(tasks=[]).run().pool == []


@pytest.mark.parametrize("seed", range(20))
def test_no_task_exceeds_its_budget(seed):
    rng = random.Random(seed)
    budget, bridge, horizon = rng.randint(1, 4), rng.randint(1, 3), rng.randint(0, 3)
    student = Student(lambda context: rng.choice(["walk"] * 12 + ["stay", "stay", "fly", "quit"]))
    teacher = Teacher(lambda context: rng.choice(["leap", "walk", "walk", "fly", "quit"]))
    settings = {"budget": budget, "bridge_horizon": bridge, "continuation_horizon": horizon}
    loop = make_loop(student, teacher, tasks=["a", "b", "c"], trajectories=3, batch_size=rng.randint(1, 9), **settings)
    result = loop.run()
    asked = [context.task for batch in student.responded + teacher.responded for context in batch]
    for task in "abc":
        collected = sum(row["task"] == task for row in result.rollouts)
        assert asked.count(task) - collected <= budget * (bridge + horizon)
    assert result.spent.rollouts + result.spent.accepted + result.spent.rejected == len(asked)


def test_trials_advance_together():
    student, teacher = Student(), Teacher()
    make_loop(student, teacher, tasks=["a", 7], trajectories=3).run()
    assert list(map(len, teacher.responded)) == [8]
    assert list(map(len, student.responded)) == [6] * 8 + [8] * 3
    assert list(map(len, student.scored)) == list(map(len, teacher.scored)) == [6] * 8 + [8] * 4


@pytest.mark.parametrize("batch_size", [1, 3])
def test_batch_size_bounds_environments_and_calls_but_changes_no_result(batch_size):
    made, student = [], after_bridge({102: "fly"})

    def environment():
        made.append(Line())
        return made[-1]

    small = make_loop(student, environment=environment, tasks=["a", "b"], trajectories=2, batch_size=batch_size).run()
    assert len(made) == max(map(len, student.responded + student.scored)) == batch_size
    assert small == make_loop(after_bridge({102: "fly"}), tasks=["a", "b"], trajectories=2).run()


def test_model_that_brings_its_own_log_probs_is_not_asked_again():
    teacher = Teacher(lambda context: Response("leap", torch.tensor([TEACHER_TOKEN]), logp=np.float32([-1.125])))
    result = make_loop(teacher=teacher, budget=1).run()
    assert len(teacher.scored) == 8 + 3
    assert [result.trials[0]["bridge"][0][side] for side in ("student_logp", "teacher_logp")] == [[-1.25], [-1.125]]


def test_progress_rises_to_a_bound_that_only_falls():
    seen = []
    make_loop(after_bridge({102: "fly"}), budget=6).run(progress=lambda *both: seen.append(both))
    played, most = zip(*seen, strict=True)
    # Five states are eligible, and two of their trials stop early, after 2 and 3 turns.
    assert (seen[0], seen[-1]) == ((0, 8 + 6 * 4), (25, 25))
    assert list(played) == sorted(played) and list(most) == sorted(most, reverse=True)


def test_existing_rollouts_give_the_same_trials_in_any_order():
    collected = make_loop(trajectories=2).run()
    given = [row | {"student_logp": np.array(row["student_logp"]), "note": "é"} for row in collected.rollouts[::-1]]
    student = Student()
    result = make_loop(student, rollouts=iter(given)).run()
    assert (result.trials, result.verdicts) == (collected.trials, collected.verdicts)
    assert (student.turns, result.spent.rollouts, result.pool[0]["note"]) == (12, 0, "é")


def test_existing_rollouts_need_only_the_files_fields_and_the_action():
    optional = ("token_ids", "mask", "remaining_turns")
    collected = make_loop().run()
    bare = [{name: row[name] for name in row if name not in optional} for row in collected.rollouts]
    from_one = [row | {"turn": row["turn"] + 1} for row in bare]
    result = make_loop(rollouts=from_one).run()
    assert [row["gain"] for row in result.verdicts] == [row["gain"] for row in collected.verdicts]


def test_existing_rollouts_may_name_states_by_observation_and_actions():
    class Described(Line):
        def state_key(self):
            return fo.state_key(f"at {self.position}", ["walk", "leap"])

    rows = make_loop(budget=0).run().rollouts
    described = [row | {"observation": row["state"], "actions": ["leap", "walk"], "state": None} for row in rows]
    assert verdicts(make_loop(environment=Described, rollouts=described).run()) == ["accepted"] * 4


def test_missing_turn_fails_later_replays_and_shortens_earlier_windows():
    """The missing turn changed no state, so only its number shows that the models would see another history."""
    student = Student(lambda context: "stay" if len(context.history) == 1 else "walk")
    rows = make_loop(student, budget=0).run().rollouts
    result = make_loop(rollouts=rows[:1] + rows[2:]).run()
    assert verdicts(result) == ["replay_failed"] * 3 + ["short_original_window"]
    assert result.trials[0]["reason"] == "a turn of the history is missing from the rollouts"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action": None}, "row 1: it has no action"),
        ({"action": 3}, "row 1: an action is text"),
        ({"valid_actions": None}, "row 1: valid_actions must be"),
        ({"mask": None, "loss_mask": [1, 0]}, "row 1: there is no mask, but there is loss_mask"),
        ({"mask": None, "loss_mask": [1, 0]}, "(?s)pass fields=.*In place of any other, change the rows"),
        ({"mask": None, "lossMasks": [1, 0]}, "row 1: there is no mask, but there is lossMasks"),
        ({"mask": None, "info": {"loss_mask": [1, 0]}}, "row 1: there is no mask, but there is info.loss_mask"),
        ({"lengths": 3}, "row 1: lengths is 3"),
        ({"token_ids": [1, 2, 3]}, "row 1: it has 3 token_ids for 2 log-probs"),
        ({"token_ids": [1], "mask": None}, "row 1: it has 1 token_ids for 2 log-probs"),
        ({"extra": object()}, "row 1: object is not JSON"),
        ({"task": 1.5}, "row 1: task must be text or an exact integer"),
        ({"turn": 0}, "turn 0"),
        ({"teacher_logp": [-1, -9999]}, "row 1: token 1"),
    ],
)
def test_bad_rollouts_are_refused_before_any_turn(change, message):
    rows = make_loop(budget=0).run().rollouts
    rows[1] |= change
    with pytest.raises(ValueError, match=message):
        make_loop(rollouts=rows)


def test_invalid_log_prob_names_its_turn_or_is_skipped():
    with pytest.raises(
        ValueError, match=r"task 'a', trajectory 0, turn 2 \(in the trial from turn 2\): token 0.*student"
    ):
        make_loop(Student(bridge_gap=math.nan)).run()
    assert verdicts(make_loop(Student(bridge_gap=math.nan), on_invalid="skip").run()) == ["unscored_response"] * 4


@pytest.mark.parametrize(
    ("method", "answer", "error", "message"),
    [
        ("respond", [], ValueError, "the student gave 0 responses for 1 contexts"),
        ("respond", ["walk"], TypeError, "turn 0: the student gave a str, not a Response"),
        ("score", [], ValueError, "the student scored 0 of 1 responses"),
        ("score", [[-1.0] * 3], ValueError, "turn 0: the student gave 3 log-probs for 2 tokens"),
    ],
)
def test_model_that_breaks_its_protocol_is_an_error(method, answer, error, message):
    student = Student()
    setattr(student, method, lambda *arguments: answer)
    with pytest.raises(error, match=message):
        make_loop(student).run()


def test_one_environment_cannot_play_two_episodes_at_once():
    line = Line()
    with pytest.raises(ValueError, match="in use"):
        make_loop(environment=lambda: line, trajectories=2).run()
    assert actions(make_loop(environment=lambda: line, batch_size=1).run().pool[8:]) == ["leap"] * 4


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Response("walk", [1], mask=[1, 1]), "mask has 2 values for 1 tokens"),
        (lambda: Response("walk", [1], mask=[0.5]), "only 0 and 1"),
        (lambda: Response("walk", [1], fields={"turn": 3}), "writes these fields itself: turn"),
        (lambda: Response("walk", [1], fields={"image": b""}), "bytes is not JSON"),
        (lambda: Response(3, [1]), "an action is text"),
        (lambda: Options(bridge_horizon=0), "bridge_horizon must be an integer of 1 or more"),
        (lambda: Options(margin=math.inf), "margin must be finite"),
        (lambda: Options(min_score=math.nan), "min_score"),
        (lambda: Options(on_invalid="ignore"), "on_invalid"),
        (lambda: make_loop(tasks=["a", "a"]), "task 'a' is given twice"),
        (lambda: make_loop(tasks=[1, "1"]), "allow_suspect"),
        (lambda: make_loop(tasks="boil"), "not one string"),
        (lambda: make_loop(tasks=[("boil", 0)]), "a task is text or an integer"),
        (lambda: BridgeLoop(Line, Student(), Teacher()), "either tasks or rollouts"),
    ],
)
def test_bad_arguments_are_refused(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
