"""What a trainer needs from the loop: rows, metrics, evaluation, and the controls of an experiment."""

from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from loop_world import TEACHER_TOKEN, Line, Student, Teacher, make_loop

from frontier_opd.loop import BridgeLoop, LoopResult, Options, RandomSelector, Response, Step


def prompting(model, prompt):
    model.prompt_ids = lambda contexts: [prompt(context) for context in contexts]
    return model


@pytest.mark.parametrize(
    "prompt",
    [
        lambda turn: list(range(3 * turn + 1)),
        lambda turn: [1, 2, turn, 4],
        lambda turn: [turn] * (9 - turn),
        lambda turn: [5] * (turn % 3),
    ],
    ids=["extends", "rewrites", "differs", "shrinks"],
)
def test_every_pool_row_has_the_students_prompt(prompt):
    student = prompting(Student(), lambda context: np.array(prompt(len(context.history)), int))
    teacher = Teacher(lambda context: Response("leap", [TEACHER_TOKEN], fields={"student_prompt_ids": [666]}))
    pool = make_loop(student, prompting(teacher, lambda context: [666]), bridge_horizon=2).run().pool
    assert Counter(row["source"] for row in pool) == {"student": 8, "bridge": 8}
    assert [row["student_prompt_ids"] for row in pool] == [prompt(row["turn"]) for row in pool]


def test_teachers_prompt_is_never_saved_as_the_students():
    pool = make_loop(teacher=prompting(Teacher(), lambda context: [666])).run().pool
    assert not any("student_prompt_ids" in row for row in pool)


class Scoring(Line):
    """Task "a" is won at position 3. The others go on until they are cut off."""

    def reset(self, task):
        self.goal = 3 if task == "a" else None
        return super().reset(task)

    def step(self, action):
        step, won = super().step(action), self.position == self.goal
        info = {"at": np.int8(self.position)}
        return Step(step.observation, step.legal, np.bool_(won), reward=np.float32(0.5), success=won, info=info)


def test_rows_record_what_the_agent_saw_and_what_came_of_it():
    result = make_loop(environment=Scoring, tasks=["a", "b"], budget=1).run()
    names = ("observation", "reward", "success", "done", "info")
    assert [[row[name] for name in names] for row in (*result.rollouts[1:3], result.trials[0]["bridge"][0])] == [
        ["1", 0.5, False, False, {"at": 2}],
        ["2", 0.5, True, True, {"at": 3}],
        ["2", 0.5, False, False, {"at": 102}],
    ]
    assert not {"reward", "success", "info"} & make_loop().run().rollouts[0].keys()


def test_own_fields_with_the_new_names_win():
    own = {"observation": "mine", "reward": "high", "success": [], "done": 7, "info": 1, "student_prompt_ids": [4]}
    student = prompting(Student(lambda context: Response("walk", [1], fields=own)), lambda context: [1])
    result = make_loop(student, environment=Scoring).run()
    assert {name: result.pool[0][name] for name in own} == own
    assert "rollouts/reward" not in result.metrics()


def test_no_info_or_own_field_is_taken_for_a_mask_or_a_length():
    info = {"action_mask": [1, 0, 1], "lengths": 1, "response_length": 1, "student_logp": [0], "half": "\ud83d"}

    class Informative(Line):
        def step(self, action):
            return Step(super().step(action).observation, True, info=info)

    student = Student(lambda c: Response("walk", [c.observation] * 2, fields={"num_tokens": 1, "loss_mask": [0, 1]}))
    result = make_loop(student, environment=Informative).run()
    assert (result.verdicts, result.pool[-1]["info"]) == (make_loop().run().verdicts, info)


@pytest.mark.parametrize(("own", "moved"), [(2, None), (1, 1), ([40, 2], [40, 2])])
def test_own_lengths_is_kept_and_cuts_nothing(own, moved):
    result = make_loop(Student(lambda c: Response("walk", [c.observation] * 2, fields={"lengths": own}))).run()
    assert result.verdicts == make_loop().run().verdicts
    assert (result.pool[0]["lengths"], result.pool[0].get("original_lengths")) == (2, moved)


def test_students_prompt_ids_that_is_no_method_is_left_alone():
    student = Student()
    student.prompt_ids = [1, 2]
    assert make_loop(student).run() == make_loop().run()


@dataclass
class Room:
    name: str


@pytest.mark.parametrize(
    ("observation", "text"),
    [
        ("a café\n", "a café\n"),
        ("half \ud83d", "half \\ud83d"),
        ({"in": ["é", None]}, '{"in": ["é", null]}'),
        ({"in": (1, 2)}, "{'in': (1, 2)}"),
        (Room("hall"), "Room(name='hall')"),
        (object(), None),
    ],
)
def test_observation_is_saved_as_text(tmp_path, observation, text):
    class Showing(Line):
        def reset(self, task):
            super().reset(task)
            return observation

    make_loop(Student(lambda context: Response("walk", [1])), environment=Showing).run(tmp_path)
    assert LoopResult.load(tmp_path).pool[0].get("observation") == text


def test_metrics():
    result = make_loop(environment=Scoring, tasks=["a", "b"], budget=2, margin=0.375).run()
    verdicts = ("replay_failed", "terminal_handoff", "incomplete_continuation", "short_original_window")
    assert result.metrics() == {
        "rollouts/episodes": 2,
        "rollouts/length": (3 + 8) / 2,
        "rollouts/success": 0.5,
        "rollouts/reward": (1.5 + 4) / 2,
        "rollouts/done": 0.5,
        "rollouts/legal": 1,
        "rollouts/varied_starts": 0,
        **{f"episodes/{name}": 0 for name in ("failed", "timed_out", "context_full")},
        "responses/truncated": 0,
        "responses/skipped": 0,
        "scores/disagreement": (1.625 + 2.25) / 11,
        "scores/agreement": -(1.625 + 2.25) / 11,
        "scores/frontier": (0.75 + 0.625) / 2,
        "scores/gain": (1.125 + 1.75) / 8,
        **{f"verdicts/{verdict}": 0 for verdict in (*verdicts, "unscored_response")},
        "verdicts/below_margin": 1,
        "verdicts/accepted": 1,
        "pool/student": 11,
        "pool/bridge": 1,
        "pool/bridge_share": 1 / 12,
        "spent/rollouts": 11,
        "spent/accepted": 4,
        "spent/rejected": 4,
        "spent/unfinished": 0,
        "spent/total": 19,
    }
    assert {type(value) for value in result.metrics().values()} == {int, float}
    assert set(make_loop(tasks=[]).run().metrics().values()) == {0}


def test_evaluation_needs_no_teacher_and_scores_nothing(tmp_path):
    student, seen = SimpleNamespace(respond=Student().respond), []
    loop = BridgeLoop(Scoring, student, None, tasks=["a", "b"], options=Options(trajectories=2, max_turns=5))
    result = loop.run(tmp_path, progress=lambda *both: seen.append(both))
    metrics = result.metrics()
    assert (metrics["rollouts/success"], metrics["rollouts/reward"], metrics["spent/total"]) == (0.5, 2, 16)
    assert {name.split("/")[0] for name in metrics} == {"rollouts", "episodes", "responses", "spent"}
    assert (result.trials, result.pool, seen[0], seen[-1]) == ([], [], (0, 20), (16, 16))
    assert LoopResult.load(tmp_path).metrics() == metrics


def test_budget_of_nothing_is_plain_distillation():
    teacher = Teacher()
    result = make_loop(teacher=teacher, budget=0, selector=lambda *_: pytest.fail("nothing is to be selected")).run()
    assert (teacher.turns, [row["source"] for row in result.pool]) == (0, ["student"] * 8)


def test_selector_gets_a_tasks_eligible_visits_and_chooses_the_frontier():
    offered = []

    def latest(visits, budget):
        offered.append([(visit["turn"], visit["action"], visit["disagreement"], visit["score"]) for visit in visits])
        return visits[::-1][:budget]

    script = ["walk", "fly", "stay", "walk", "walk", "walk", "walk", "walk"]
    student = Student(lambda c: Response(script[len(c.history)], [len(c.history)]))
    result = make_loop(student, tasks=["a", "b"], selector=latest, budget=1, min_score=0.2).run()
    # Turn 1 is illegal, turn 4's state is under min_score, and the later ones have too few turns left.
    assert offered == [[(0, "walk", 0.25, 0.25), (2, "stay", 0.75, 0.625), (3, "walk", 0.5, 0.625)]] * 2
    assert result.frontier[1] == (
        {"task": "b", "rank": 1, "state": "at 1", "score": 0.625, "visits": 2, "trajectories": 1}
        | {"row": 11, "trajectory": 0, "turn": 3}
    )
    assert [(trial["task"], trial["turn"]) for trial in result.trials] == [("a", 3), ("b", 3)]


@pytest.mark.parametrize(
    ("selector", "words"),
    [
        (lambda visits, budget: visits, "chose 5 visits, but the budget is 4"),
        (lambda visits, budget: [0], "some of the dicts that it was given"),
        (lambda visits, budget: visits[:1] * 2, "one visit twice"),
        (lambda visits, budget: [visits[0] | {"score": float("nan")}], "must be a finite number, not nan"),
    ],
)
def test_selector_that_breaks_the_rules_is_an_error(selector, words):
    with pytest.raises(ValueError, match=f"task 'a': the selector.*{words}"):
        make_loop(selector=selector).run()


def test_random_selector_is_seeded_and_blind_to_the_scores():
    def frontier(seed, tasks):
        loop = make_loop(tasks=tasks, trajectories=2, budget=2, selector=RandomSelector(seed))
        return [(row["task"], row["state"], row["trajectory"]) for row in loop.run().frontier]

    many = frontier(0, range(100))
    assert frontier(0, range(95, 100)) == many[-10:] != frontier(1, range(95, 100))
    assert len({(task, state) for task, state, _ in many}) == 200
    visits = Counter((state, trajectory) for _, state, trajectory in many)
    assert len(visits) == 10 and all(10 <= count <= 30 for count in visits.values())
