"""Environments, models and rollouts that do not fit the loop's protocols."""

from types import SimpleNamespace

import numpy as np
import pytest
from loop_world import Line, Student, Teacher, make_loop

from frontier_opd.loop import Response, Step


def changed(model, **methods):
    return SimpleNamespace(**{"respond": model.respond, "score": model.score} | methods)


@pytest.mark.parametrize(
    ("wiring", "words"),
    [
        ({"environment": Line()}, "make_environment must be a class or function"),
        ({"teacher": changed(Teacher(), respond=None)}, "the teacher has no respond method"),
        ({"student": changed(Student(), score=None)}, "the student has no score method"),
        ({"rollouts": "rollouts.jsonl"}, "rollouts must be dicts"),
    ],
)
def test_refused_before_any_turn(wiring, words):
    with pytest.raises(TypeError, match=words):
        make_loop(**wiring)


def stepping(answer):
    return type("Stepping", (Line,), {"step": lambda self, action: answer()})


@pytest.mark.parametrize(
    ("wiring", "words"),
    [
        ({"environment": stepping(lambda: (1, 0.0, False, {}))}, "step gave a tuple, not a Step"),
        ({"environment": stepping(lambda: Step(1, None))}, "legal must be True or False, not None"),
        ({"environment": stepping(lambda: Step(1, 0.5, False))}, "legal must be True or False, not 0.5"),
        ({"student": changed(Student(), respond=lambda _: Response("walk", [1]))}, "student's respond gave a Response"),
        ({"teacher": changed(Teacher(), score=lambda *_: None)}, "teacher's score gave a NoneType"),
        ({"teacher": changed(Teacher(), score=lambda *_: [-1.0])}, "turn 0: the teacher's log-probs must be a flat"),
        ({"teacher": changed(Teacher(), score=lambda *_: -np.ones((1, 2, 1)))}, "log-probs must be a flat"),
    ],
)
def test_an_answer_of_the_wrong_kind_is_named(wiring, words):
    with pytest.raises(TypeError, match=words):
        make_loop(**wiring).run()


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"reward": "1"}, "a reward is a number"),
        ({"success": 0.5}, "success must be True or False"),
        ({"info": ["a"]}, "info is a dict"),
        ({"info": {"image": b""}}, "bytes is not JSON"),
    ],
)
def test_step_refuses_what_could_not_be_saved(given, words):
    with pytest.raises(TypeError, match=words):
        Step("", True, **given)


@pytest.mark.parametrize("token_ids", [[1.5], ["walk"], np.ones((1, 3), int)])
def test_token_ids_are_one_row_of_integers(token_ids):
    with pytest.raises(TypeError, match="token_ids must be a flat list"):
        Response("walk", token_ids)


def test_fields_may_hold_arrays():
    assert Response("walk", [1], fields={"prompt_ids": np.arange(2)}).fields == {"prompt_ids": [0, 1]}


def test_existing_rollouts_may_have_integers_as_floats():
    first = make_loop().run()
    rows = [row | {"trajectory": 0.0, "turn": float(row["turn"])} for row in first.rollouts]
    assert repr(make_loop(rollouts=rows).run().verdicts) == repr(first.verdicts)
