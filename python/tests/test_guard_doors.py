"""Every fault that the guard stops on, and every warning, through every door. See tests/right for the planted ones."""

import re
import subprocess
import sys
import warnings
from typing import NamedTuple

import pytest
from doors import DOORS, CannotHoldError, json_lines, table
from support import DATA, ROOT, read_lines

import frontier_opd as fo
from frontier_opd.loop import BridgeLoop

sys.path.insert(0, str(ROOT / "tests/right"))

from plant import FAULTS, STUDENT, TEACHER, each

ROLLOUTS, TRIALS = read_lines(DATA / "rollouts.jsonl"), read_lines(DATA / "trials.jsonl")


class Faulty(NamedTuple):
    kind: str
    """A pattern for the kind of finding."""
    rollouts: list
    trials: list


def copied_sides(trial):
    return trial | {part: [row | {TEACHER: row[STUDENT]} for row in trial[part]] for part in ("bridge", "continuation")}


ONE_OF_EACH_KIND = {
    "a teacher of zeros": Faulty("zero_side", each(TEACHER, lambda values: [0.0] * len(values))(ROLLOUTS), TRIALS),
    "other token ids": Faulty(
        "token_ids_differ", [row | {"teacher_token_ids": row["token_ids"][::-1]} for row in ROLLOUTS], TRIALS
    ),
    "a trajectory as text": Faulty(
        "mixed_ids", ROLLOUTS, [row | {"trajectory": str(row["trajectory"])} for row in TRIALS]
    ),
    "copied sides in trials": Faulty("identical_trial_sides", ROLLOUTS, list(map(copied_sides, TRIALS))),
    "trials twice": Faulty("repeated_trial", ROLLOUTS, TRIALS * 2),
}
PLANTED = {name: Faulty(fault.kind, fault.plant(ROLLOUTS), TRIALS) for name, fault in FAULTS.items()}
for name, faulty in PLANTED.items():
    if faulty.kind.isidentifier() and faulty.kind not in [other.kind for other in ONE_OF_EACH_KIND.values()]:
        ONE_OF_EACH_KIND[name] = faulty
ALL = PLANTED | ONE_OF_EACH_KIND


def refused(faulty):
    return pytest.raises(ValueError, match=rf'allow_suspect=\["{faulty.kind}"\]')


def by_columns(rollouts, trials, **options):
    read = fo.read_rollouts(rollouts, **options)
    return fo.accept_trials(read.scores.agreement, fo.read_trials(trials), **read.ids)


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "frontier_opd", *arguments], capture_output=True, text=True)


def loop_over(rollouts):
    """The loop looks at existing rollouts before it calls an environment or a model."""

    class Unused:
        def respond(self, contexts):
            raise AssertionError("the loop went on")

        score = respond

    return BridgeLoop(Unused, Unused(), Unused(), rollouts=rollouts)


def test_every_kind_that_the_guard_stops_on_is_here():
    with pytest.raises(ValueError, match="Those are ") as raised:
        fo.read_rollouts(ROLLOUTS, allow_suspect="no such kind")
    guarded = str(raised.value).partition("Those are ")[2].split(", ")
    assert sorted(guarded) == sorted(faulty.kind for faulty in ONE_OF_EACH_KIND.values())


@pytest.mark.parametrize("faulty", ALL.values(), ids=ALL)
def test_the_command_python_the_report_and_the_loop(faulty, tmp_path):
    files = json_lines(faulty.rollouts, tmp_path / "rollouts"), json_lines(faulty.trials, tmp_path / "trials")
    done = command("pool", *files)
    assert (done.returncode, done.stdout) == (1, "") and re.search(f"--allow {faulty.kind}", done.stderr)
    with refused(faulty):
        fo.read_rollouts(files[0]).accept(files[1])
    with refused(faulty):
        by_columns(*files)
    if faulty.kind == "mixed_ids":  # The report stops on no fault, but it has no window to draw for these trials.
        with pytest.raises(ValueError, match="is not in the rollouts"):
            fo.report(*files)
    else:
        assert re.search(f'"kind":"{faulty.kind}"', fo.report(*files))
    if faulty.trials is TRIALS:
        with refused(faulty):
            loop_over(faulty.rollouts)


@pytest.mark.parametrize("door", [name for name in DOORS if name != "JSON Lines"])
@pytest.mark.parametrize("faulty", ALL.values(), ids=ALL)
def test_every_form_of_data(faulty, door, tmp_path):
    # A column of nothing but nulls has no form as an array, and says nothing.
    rollouts = [{name: value for name, value in row.items() if value is not None} for row in faulty.rollouts]
    try:
        rollouts = DOORS[door](rollouts, tmp_path / "rollouts")
    except CannotHoldError:
        pytest.skip(f"{door} cannot hold these rollouts")
    try:
        trials = DOORS[door](faulty.trials, tmp_path / "trials")
    except CannotHoldError:
        trials = faulty.trials
    with refused(faulty):
        fo.read_rollouts(rollouts).accept(trials)


@pytest.mark.parametrize("faulty", ALL.values(), ids=ALL)
def test_ray(faulty, ray):
    on_ray, whole = pytest.importorskip("frontier_opd.ray"), table(faulty.rollouts)
    scored = on_ray.response_scores(ray.data.from_arrow([whole[:100], whole[100:]]))
    with refused(faulty):
        on_ray.gather(scored).accept(faulty.trials)


def test_a_kind_that_either_read_allows_passes_beside_the_other():
    _, rollouts, trials = ALL["copied sides in trials"]
    assert by_columns(rollouts, trials, allow_suspect=["identical_trial_sides"]).accepted.any()
    assert fo.read_rollouts(rollouts).accept(trials, allow_suspect="identical_trial_sides").accepted.any()
    with refused(ALL["copied sides in trials"]):
        by_columns(rollouts, trials, allow_suspect=["zero_side"])


def all_zeros(folder):
    rows = [row | dict.fromkeys((STUDENT, TEACHER), [0.0] * len(row[STUDENT])) for row in ROLLOUTS]
    return json_lines(rows, folder / "zeros.jsonl")


def unended_stream(folder):
    pa, whole = pytest.importorskip("pyarrow"), table(ROLLOUTS)
    with pa.ipc.new_stream(path := folder / "unended.arrows", whole.schema) as stream:
        stream.write_table(whole)
    path.write_bytes(path.read_bytes()[:-8])
    return path


ZEROS = "0 on every token"


@pytest.mark.parametrize(("make", "words"), [(all_zeros, ZEROS), (unended_stream, "end marker")])
def test_a_warning_reaches_the_user_of_the_command_and_of_python(make, words, tmp_path):
    path = make(tmp_path)
    for arguments in ["select"], ["select", "--allow-suspect"], ["report", "-o", tmp_path / "page.html"]:
        done = command(*arguments, path)
        assert done.returncode == 0 and len(re.findall(f"(?s)warning: .*?{words}", done.stderr)) == 1, done.stderr
    for call in fo.report, lambda path: fo.read_rollouts(path).accept(TRIALS):
        with pytest.warns(fo.DataWarning, match=words) as caught:
            call(path)
        assert [warning.filename for warning in caught] == [__file__]


def test_a_warning_reaches_the_user_of_the_loop(tmp_path):
    rows = read_lines(all_zeros(tmp_path))
    with pytest.warns(fo.DataWarning, match=ZEROS):
        loop_over(rows)


def test_a_warning_reaches_the_user_of_ray(tmp_path, ray):
    rows = read_lines(all_zeros(tmp_path))
    on_ray = pytest.importorskip("frontier_opd.ray")
    with pytest.warns(fo.DataWarning, match=ZEROS):
        on_ray.gather(on_ray.response_scores(ray.data.from_arrow(table(rows))))


def test_right_data_gives_no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", fo.DataWarning)
        assert fo.read_rollouts(ROLLOUTS).accept(TRIALS).accepted.any()
