"""Rollouts and trials in memory: the same rules and the same guard as for files."""

import datetime
from collections.abc import Sequence

import numpy as np
import pytest
from doors import DOORS
from support import DATA, Foreign, assert_scores, exact_scores, read_lines, sample

import frontier_opd as fo

torch = pytest.importorskip("torch")

ROLLOUTS, TRIALS = read_lines(DATA / "rollouts.jsonl"), read_lines(DATA / "trials.jsonl")
SHIFTED = [row | {"teacher_logp": row["teacher_logp"][1:] + row["teacher_logp"][:1]} for row in ROLLOUTS]
STUDENT, TEACHER, MASK = sample()
EVERY_DOOR = pytest.mark.parametrize("door", DOORS.values(), ids=DOORS)


@EVERY_DOOR
def test_every_door_gives_the_files_bits_and_findings(door, tmp_path):
    given, expected = door(ROLLOUTS, tmp_path / "x"), fo.read_rollouts(DATA / "rollouts.jsonl")
    read = fo.read_rollouts(given)
    assert_scores(read.scores, [*expected.scores, expected.scores.tokens.tolist()])
    assert read.visits == expected.visits
    kept = fo.read_rollouts(given, keep_records=True).records
    assert [{name: row[name] for name in ROLLOUTS[0]} for row in kept] == ROLLOUTS
    checks = fo.check(given, TRIALS), fo.check(DATA / "rollouts.jsonl", DATA / "trials.jsonl")
    found, wanted = ([(finding.kind, finding.count) for finding in checked.findings] for checked in checks)
    assert found == wanted and checks[0].passed and checks[0].trials == len(TRIALS)


@EVERY_DOOR
def test_every_door_has_the_guard(door, tmp_path):
    given = door(SHIFTED, tmp_path / "x")
    with pytest.raises(ValueError, match=r"(?s)shifted.*allow_suspect="):
        fo.read_rollouts(given)
    assert len(fo.read_rollouts(given, allow_suspect=True)) == len(SHIFTED) and not fo.check(given)


@EVERY_DOOR
def test_padding_is_never_scored_beside_a_length_of_another_name(door, tmp_path):
    rows = [{"student_logp": [-1, -1, 0, 0], "teacher_logp": [-3, -3, 0, 0], "response_length": 2}]
    given = door(rows, tmp_path / "x")
    if isinstance(given, dict) and "offsets" in given:
        given = {name: np.reshape(values, (1, -1)) for name, values in given.items() if name != "offsets"}
    with pytest.raises(ValueError, match="response_length"):
        fo.read_rollouts(given, needs="scores")
    assert fo.read_rollouts(given, needs="scores", fields={"lengths": "response_length"}).scores.disagreement == [2]


def jagged(array):
    return torch.nested.nested_tensor(list(torch.tensor(array)), layout=torch.jagged)


@pytest.mark.parametrize(
    "form",
    [
        np.asarray,
        np.asfortranarray,
        np.ndarray.tolist,
        list,
        jagged,
        Foreign,
        lambda array: torch.tensor(array).bfloat16().requires_grad_(),
        lambda array: list(torch.tensor(array).bfloat16().requires_grad_()),
    ],
)
@pytest.mark.parametrize("keep_records", [False, True])
def test_columns_of_every_kind(form, keep_records):
    given = {"student_logp": form(STUDENT), "teacher_logp": form(TEACHER), "action_mask": form(MASK)}
    given |= {"task": "t", "trajectory": np.array(list("abcdefg")), "eid": {"step": torch.arange(7), "run": 0}}
    fields = {"mask": "action_mask", "turn": "eid.step"}
    read = fo.read_rollouts(given, needs="ids", fields=fields, allow_suspect=True, keep_records=keep_records)
    assert_scores(read.scores, exact_scores(STUDENT, TEACHER, MASK))
    assert read.ids == {"task": ["t"] * 7, "trajectory": list("abcdefg"), "turn": list(range(7))}
    assert not keep_records or [row["teacher_logp"] for row in read.records] == TEACHER.tolist()


def test_packed_values_in_lists():
    packed = {"student_logp": [-1, -1, None], "teacher_logp": [-2, -4, -9], "mask": [1, 1, 0], "task": ["a", "b"]}
    for layout in ({"offsets": [0, 1, 3]}, {"lengths": [1, 2]}):
        read = fo.read_rollouts(packed | layout, needs="scores")
        assert (read.task, read.scores.disagreement.tolist()) == (["a", "b"], [1.0, 3.0])


def test_fields_that_json_cannot_hold_matter_only_if_they_are_needed():
    row = {"student_logp": [-1.0], "teacher_logp": [-2.0], "trajectory": 0, "turn": 0, "day": datetime.date(2020, 1, 1)}
    row["pixels"] = np.broadcast_to(0.0, (2**20, 2**20))
    assert fo.read_rollouts([row], needs="scores").scores.disagreement.tolist() == [1.0]
    with pytest.raises(ValueError, match="rollouts, row 0: day must be text or"):
        fo.read_rollouts([row], needs="ids", fields={"task": "day"})
    with pytest.raises(TypeError, match="rollouts, row 0: a date cannot be written as JSON"):
        fo.read_rollouts([row], needs="scores", keep_records=True)


ROW = {"student_logp": [-1.0, -1.0], "teacher_logp": [-2.0, -2.0]}
PADDED = {name: np.array([values] * 2) for name, values in ROW.items()}
ROUNDED = np.full(2, 2**24, np.float32)


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ([], ValueError, "rollouts: there are no responses"),
        (5, TypeError, "must be a file's path, dicts, a dict of columns or a table, not int"),
        ([ROW, "x"], TypeError, "rollouts, row 1 must be a dict, not str"),
        ([ROW, ROW | {"teacher_logp": [-1.0]}], ValueError, "rollouts, row 1: unequal lengths"),
        ([ROW, ROW | {"mask": [1]}], ValueError, "rollouts, row 1: unequal lengths"),
        ([ROW | {"mask": [1, 2]}], ValueError, "row 0: token 1: mask value 2"),
        ([ROW | {"loss_mask": torch.ones(2)}], ValueError, 'fields={"mask": "loss_mask"}'),
        ([ROW | {"teacher_logp": np.ma.array([-1.0, -1.0], mask=[0, 1])}], TypeError, "masked array"),
        ([ROW | {"state": ROUNDED[0]}], ValueError, "row 0: state is float32"),
        (PADDED | {"state": ROUNDED}, ValueError, "state is float32"),
        (PADDED | {"task": ["a"]}, ValueError, "task has 1 values for 2 responses"),
        (ROW, ValueError, "has one dimension, but there are no offsets or lengths"),
        ({"old_log_probs": [[-1.0]], "teacher_logp": [[-1.0]]}, ValueError, '"student_logp": "old_log_probs"'),
    ],
)
def test_bad_data_is_named(given, error, words):
    with pytest.raises(error, match=words):
        fo.read_rollouts(given, needs="scores")


def test_an_invalid_value_has_its_place_as_data():
    with pytest.raises(fo.InvalidResponseError, match=r'rollouts, row 1: .*on_invalid="skip"$') as raised:
        fo.read_rollouts([ROW, ROW | {"teacher_logp": [-1.0, None]}], needs="scores")
    assert (raised.value.response, raised.value.token, raised.value.side) == (1, 1, "teacher")


def test_a_users_text_that_looks_like_an_option_stays_as_it_is():
    with pytest.raises(ValueError, match=r"not .*see --skip-invalid"):
        fo.read_rollouts([ROW | {"task": 0, "trajectory": 0, "turn": "see --skip-invalid"}], needs="ids")


def test_no_trials_are_fine():
    assert fo.read_trials([]) == [] and fo.check(ROLLOUTS, []).trials == 0


def test_a_prompt_is_only_asked_for_its_length():
    class Prompt(Sequence):
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            raise AssertionError("the prompt was read")

    rollouts = [row | {"any_name": Prompt()} for row in ROLLOUTS]
    trials = [trial | {"bridge": [row | {"any_name": Prompt()} for row in trial["bridge"]]} for trial in TRIALS]
    pool = fo.read_rollouts(rollouts).accept(trials).pool(rollouts, trials)
    assert len(pool) > len(rollouts) and all(isinstance(row["any_name"], Prompt) for row in pool)
    with pytest.raises(ValueError, match="there is no mask, but there is attention_mask"):
        fo.read_rollouts([ROW | {"attention_mask": [1] * 500}], needs="scores")


@pytest.mark.parametrize("entry", [True, "junk", [-1.0, -1.0]])
def test_an_entry_that_is_no_number_is_refused_as_in_a_file(entry):
    with pytest.raises(ValueError, match=r"row 0: .*teacher_logp"):
        fo.read_rollouts([ROW | {"teacher_logp": [-1.0, entry]}], needs="scores")


def test_nested_ids_and_lengths_that_a_narrow_float_may_have_rounded_are_refused():
    torch = pytest.importorskip("torch")
    sides, tasks = {"student_logp": -np.ones((1, 300)), "teacher_logp": -np.ones((1, 300))}, np.float32([2**24 + 1])
    row = {name: side[0] for name, side in sides.items()}
    for given in (sides | {"eid": {"task": tasks}}, [row | {"eid": {"task": tasks[0]}}]):
        with pytest.raises(ValueError, match=r"eid\.task is float32"):
            fo.read_rollouts(given, needs="scores", fields={"task": "eid.task"})
    lengths = torch.tensor([257], dtype=torch.bfloat16)
    for given in (sides | {"lengths": lengths}, [row | {"lengths": lengths[0]}]):
        with pytest.raises(ValueError, match="lengths is bfloat16"):
            fo.read_rollouts(given, needs="scores")


def test_the_id_of_a_lone_token_is_not_taken_for_a_length():
    row = {"student_logp": [-1.0], "teacher_logp": [-3.0], "response_tokens": [0]}
    assert fo.read_rollouts([row], needs="scores").scores.disagreement.tolist() == [2.0]
