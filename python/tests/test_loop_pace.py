"""Worker threads, whole trajectories in one call, and trials that need no scoring."""

import random
import threading
import time

import pytest
from loop_maze import Maze, Run
from loop_world import Line, Student, Teacher, make_loop, verdicts
from test_loop_files import command

from frontier_opd.loop import Response, Step


def test_workers_change_no_result():
    class Slow(Maze):
        def step(self, action):
            time.sleep(random.random() / 500)
            return super().step(action)

    settings = {"trajectories": 3, "budget": 3, "batch_size": 5}
    one, many = Run(**settings), Run(Slow, workers=4, **settings)
    assert one.loop.run() == many.loop.run()


def test_resets_and_steps_run_at_once_and_models_stay_on_the_callers_thread():
    together, threads = threading.Barrier(4, timeout=60), set()

    class Meeting(Line):
        def state_key(self):
            together.wait()
            return super().state_key()

    student = Student(lambda context: threads.add(threading.current_thread()) or "walk")
    assert len(make_loop(student, environment=Meeting, trajectories=4, budget=0, workers=4).run().rollouts) == 32
    assert threads == {threading.current_thread()}


def test_one_worker_is_the_callers_thread():
    threads = set()
    watched = type("Watched", (Line,), {"state_key": lambda self: threads.add(threading.current_thread()) or 1})
    make_loop(environment=watched).run()
    assert threads == {threading.current_thread()}


def test_steps_that_were_running_beside_a_failed_one_are_kept():
    error, together = RuntimeError("crashed"), threading.Barrier(3, timeout=60)

    class Crashing(Line):
        def step(self, action):
            if together.wait() == 0:
                raise error
            return super().step(action)

    loop = make_loop(environment=Crashing, trajectories=3, workers=3)
    with pytest.raises(RuntimeError) as raised:
        loop.run()
    assert (raised.value, len(loop.result().rollouts)) == (error, 2)


def test_model_that_scores_trajectories_gets_each_whole_and_in_order():
    whole, by_turn = Run(budget=0), Run(budget=0, scores_trajectories=False)
    result = whole.loop.run()
    assert result == by_turn.loop.run()
    for task in ("text", "json", "object"):
        calls = [[len(context.history) for context in call if context.task == task] for call in whole.teacher.scored]
        assert [turns for turns in calls if turns] == [[row["turn"] for row in result.rollouts if row["task"] == task]]
    assert max(map(len, by_turn.teacher.scored)) == 2


def test_observation_that_changes_before_it_is_scored_is_refused():
    class InPlace(Maze):
        def reset(self, task):
            self.rooms = [super().reset(task)]
            return {"rooms": self.rooms}

        def step(self, action):
            self.rooms.append(super().step(action).observation)
            return Step({"rooms": self.rooms}, legal=True)

    with pytest.raises(ValueError, match="turn 0: the environment's step changed the observation"):
        Run(InPlace).loop.run()
    assert Run(InPlace, scores_trajectories=False).loop.run().finished


def noisy(model, seed):
    rng, score = random.Random(seed), model.score
    model.score = lambda *batch: [[value - rng.random() * 1e-7 for value in row] for row in score(*batch)]
    return model


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("scores_trajectories", [False, True])
def test_trial_that_repeats_its_window_gains_exactly_nothing_and_is_not_scored(given, scores_trajectories, tmp_path):
    student = noisy(Student(), 1)
    teacher = noisy(Teacher(lambda context: Response("walk", [context.observation] * 2, logp=[-1.5, -1.5])), 2)
    student.scores_trajectories = teacher.scores_trajectories = scores_trajectories
    rollouts = make_loop(student, teacher, budget=0).run().rollouts if given else None
    result = make_loop(student, teacher, rollouts=rollouts).run(tmp_path)
    assert [(row["verdict"], row["gain"]) for row in result.verdicts] == [("accepted", 0.0)] * 4
    assert sum(map(len, student.scored)) == sum(map(len, teacher.scored)) == 8
    assert command(tmp_path, "accept", "rollouts.jsonl", "trials.jsonl") == result.verdicts


@pytest.mark.parametrize("padding", [{"mask": [1, 1, 0]}, {"mask": None, "lengths": 2}])
def test_padding_of_existing_rollouts_does_not_hide_a_repeat(padding):
    student, teacher = Student(), Teacher(lambda context: Response("walk", [context.observation] * 2))
    rows = [
        row | {name: [*row[name], 0] for name in ("token_ids", "student_logp", "teacher_logp")} | {"lengths": None}
        for row in make_loop(budget=0).run().rollouts
    ]
    result = make_loop(student, teacher, rollouts=[row | padding for row in rows]).run()
    assert ([row["gain"] for row in result.verdicts], student.scored, teacher.scored) == ([0.0] * 4, [], [])
    replayed = teacher.responded[0][0].history[0].response
    assert len(replayed.token_ids) == padding.get("lengths", 3)


@pytest.mark.parametrize(
    ("bridge", "scored"),
    [
        (Response("walk", [2, 2]), 0),
        (Response("walk", [2, 2], [1, 0]), 4),
        (Response("walk", [2]), 4),
        (Response("launch", [2, 2]), 4),
    ],
)
def test_after_any_difference_the_rest_of_a_trial_is_scored(bridge, scored):
    """Each of these bridges leads to the original's next state, but the models then see another history."""
    student = Student()
    make_loop(student, Teacher(lambda context: bridge), budget=1).run()
    assert sum(map(len, student.scored)) == 8 + scored


def test_same_tokens_in_another_state_are_no_repeat():
    log = []

    class Slipping(Line):
        def state_key(self):
            return f"{super().state_key()}{', wet' if len(log) > 1 and self.position > 3 else ''}"

    student, teacher = Student(), Teacher(lambda context: Response("walk", [2, 2]))
    assert verdicts(make_loop(student, teacher, lambda: Slipping(log), budget=1).run()) == ["accepted"]
    assert [response.token_ids for batch in student.scored[8:] for response in batch] == [[4, 4], [5, 5]]
