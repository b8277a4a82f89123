"""The check on real log-probs: right ones pass, and planted faults are found and named. See tests/right."""

import random
import re
import sys
import warnings
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import frontier_opd as fo
from frontier_opd.loop import Options

ROOT = Path(__file__).parents[2]
RIGHT = ROOT / "tests/right"
sys.path.insert(0, str(RIGHT))

from plant import (  # noqa: E402
    FAULTS,
    FIELDS,
    STUDENT,
    TEACHER,
    each,
    in_a_third,
    late,
    load,
    rounded,
    strong_pair,
    stuck,
    zeroed,
)

SCIENCEWORLD = load(ROOT / "examples/data/rollouts.jsonl")
TEXT = load(RIGHT / "free-text/smollm2-sampled.jsonl.gz")
LONG = [
    {"task": 0, "trajectory": 0, "turn": 0}
    | {side: [v for row in TEXT for v in row[side]] for side in (STUDENT, TEACHER)}
]
ROLLOUTS = [path for path in sorted(RIGHT.rglob("*.jsonl.gz")) if "trials" not in path.name]


def check(*batches):
    tables = [pa.Table.from_pylist([{name: row.get(name) for name in FIELDS} for row in rows]) for rows in batches]
    return fo.check(tables)


def faults(checked):
    return [f"{finding.kind} {finding.places[0]}" for finding in checked.findings if finding.fault]


def test_no_right_file_is_stopped():
    assert len(ROLLOUTS) > 100
    for path in ROLLOUTS:
        trials = [path.with_name(path.name.replace("rollouts", "trials"))] if "rollouts" in path.name else []
        assert not faults(fo.check(path, trials)), path


@pytest.mark.parametrize(
    "name", ["game/a001-rollouts", "free-text/gpt2-greedy-bf16", "free-text/untrained-student", "made/flan-t5"]
)
@pytest.mark.parametrize("drift", [0, 0.3])
def test_a_stuck_agent_is_not_stopped(name, drift):
    rows = load(RIGHT / f"{name}.jsonl.gz")
    for row in random.Random(0).sample(rows, 3):
        assert not faults(check(rows + stuck(row, drift)))


@pytest.mark.parametrize("family", ["gpt2", "smollm2"])
def test_a_teacher_that_knows_the_answer_may_be_exactly_sure(family):
    rows = load(RIGHT / f"made/{family}-teacher-sees-the-answer-f32.jsonl.gz")
    assert not faults(check(each(TEACHER, rounded)(rows)))


def test_a_repeated_response_that_looks_shifted_is_no_fresh_evidence():
    for row in FAULTS["teacher one token late"].plant(SCIENCEWORLD[:20]):
        assert not faults(check(stuck(row, 0)))


@pytest.mark.parametrize("teacher", [0.0, -0.004, -0.3])
def test_a_very_confident_response_is_not_stopped(teacher):
    sure = SCIENCEWORLD[0] | {"trajectory": 9, "mask": None, STUDENT: [0.0] * 40, TEACHER: [teacher] * 40}
    for rows in [sure], [*SCIENCEWORLD, sure], SCIENCEWORLD + stuck(sure, 0):
        assert not faults(check(rows))


@pytest.mark.parametrize("name", ["calls-s500-f4-T1-N64-bf16-bf16", "looping-gpt2"])
def test_each_piece_of_advice_ends_the_refusal_of_a_sure_ending(name, tmp_path):
    rows = load(RIGHT / f"confident/{name}.jsonl.gz")
    bare = [{field: value for field, value in row.items() if field != "token_ids"} for row in rows]
    with pytest.raises(ValueError, match="a mask, lengths or token_ids will show that"):
        fo.read_rollouts(bare)
    masked = [row | {"mask": [1] * len(row[STUDENT])} for row in bare]
    measured = [row | {"lengths": len(row[STUDENT])} for row in bare]
    after_a_prompt = [row | {"token_ids": [7] * 20 + row["token_ids"]} for row in rows]
    for advised, is_doubted in (masked, True), (measured, True), (rows, False), (after_a_prompt, False):
        pq.write_table(pa.Table.from_pylist(advised), tmp_path / "rows.parquet")
        for given in advised, pa.Table.from_pylist(advised), tmp_path / "rows.parquet":
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", fo.DataWarning)
                assert len(fo.read_rollouts(given)) == len(rows)
            assert ("possible_padding" in [finding.kind for finding in fo.check(given).findings]) == is_doubted


@pytest.mark.parametrize("on_the_left", [False, True])
def test_token_ids_show_padding_even_where_the_models_are_often_zero(on_the_left):
    def padded(values, filler):
        padding = [filler] * (60 - len(values))
        return padding + values if on_the_left else values + padding

    rows = load(RIGHT / "confident/calls-s1200-f3-T0_6-N64-bf16-bf16.jsonl.gz")
    fillers = {STUDENT: 0.0, TEACHER: 0.0, "token_ids": 0}
    rows = [row | {field: padded(row[field], filler) for field, filler in fillers.items()} for row in rows]
    assert faults(check(rows))[0].startswith("unmasked_padding")


@pytest.mark.parametrize("precision", [list, rounded], ids=["f32", "bf16"])
def test_faults_are_found_in_strong_models(precision):
    rows = each(STUDENT, precision)(each(TEACHER, precision)(strong_pair(32, 860, seed=0)))
    assert not faults(check(rows))
    second_half = zeroed(TEACHER, lambda at, length: at >= length // 2)
    (found,) = faults(check(second_half(rows)))
    assert re.match("filled_zeros .*the teacher is exactly 0.*at the end", found)
    assert faults(check(second_half(rows[:4]) + rows[4:]))[0].startswith("filled_zeros")
    next_ones = [row | {TEACHER: rows[number - 1][TEACHER]} for number, row in enumerate(rows)]
    assert faults(check(next_ones))[0].startswith("unrelated_sides")
    assert faults(check([rows[0] | {TEACHER: [0.0] * 860}, *rows[1:]]))[0].startswith("zero_side")


@pytest.mark.parametrize("name", ["three-token-responses", "free-text/untrained-student"])
def test_the_check_says_when_it_cannot_tell(name):
    checked = fo.check(RIGHT / f"{name}.jsonl.gz")
    assert checked.passed and "unknown_alignment" in [finding.kind for finding in checked.findings]


@pytest.mark.parametrize("rows", [SCIENCEWORLD, TEXT], ids=["scienceworld", "text"])
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_and_is_found_in_a_part(name, rows):
    plant, kind, words = FAULTS[name]
    (found,) = faults(check(plant(rows)))
    assert re.match(f"{kind} .*{words}", found)
    assert faults(check(in_a_third(plant, rows)))
    third = len(rows) // 3
    assert "rollouts[1]" in faults(check(rows[third:], plant(rows[:third])))[0]


def test_one_shifted_task_is_blamed_alone():
    for task in {row["task"] for row in SCIENCEWORLD}:
        own = [row for row in SCIENCEWORLD if row["task"] == task]
        rows = [row for row in SCIENCEWORLD if row["task"] != task] + each(TEACHER, lambda v: late(v, 1))(own)
        assert [(f.kind, f.count) for f in check(rows).findings if f.fault] == [("shifted_teacher", len(own))]


@pytest.mark.parametrize(("by", "start"), [(1, 3000), (-2, 300), (20, 1700)])
def test_a_drift_is_found_anywhere_in_a_long_row(by, start):
    (found,) = faults(check(each(TEACHER, lambda values: late(values, by, start))(LONG)))
    assert ("late" if by > 0 else "early") in found and ("one token" if by == 1 else f"{abs(by)} tokens") in found
    assert abs(int(re.search(r"active token (\d+)", found)[1]) - start) <= 64


def test_one_kind_is_allowed_alone():
    rows = FAULTS["teacher one token late"].plant(SCIENCEWORLD)
    for allowed in True, "shifted_teacher", ["shifted_teacher"], {"zero_side", "shifted_teacher"}:
        assert len(fo.read_rollouts(rows, allow_suspect=allowed)) == 275
        checked = fo.check(rows, allow_suspect=allowed)
        assert checked and checked.findings[0].allowed and "Allowed: shifted_teacher (275 responses)." in str(checked)
    for allowed in False, [], ["zero_side"]:
        with pytest.raises(ValueError, match=re.escape('allow_suspect=["shifted_teacher"]')):
            fo.read_rollouts(rows, allow_suspect=allowed)
    assert Options(allow_suspect={"zero_side", "mixed_ids"}).settings()["allow_suspect"] == ["zero_side", "mixed_ids"]
    for make in lambda **options: fo.read_rollouts(rows, **options), Options:
        with pytest.raises(ValueError, match=r"not a kind that can be allowed.*shifted_teacher"):
            make(allow_suspect=["shifted"])


def test_trials_read_alone_are_guarded():
    trials = load(ROOT / "examples/data/trials.jsonl")
    with pytest.raises(ValueError, match="given twice"):
        fo.read_trials(trials * 2)
    trials[0]["bridge"][0][STUDENT] = trials[0]["bridge"][0][TEACHER]
    with pytest.raises(ValueError, match="sides are equal"):
        fo.read_trials(trials)
