"""A run that is killed, interrupted or out of disk carries on to the result of an unbroken one."""

import errno
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from loop_maze import Maze, Run, at_instruction
from loop_world import Line, Student, Teacher, make_loop, prompting_student, verdicts

from frontier_opd.loop import LoopResult, RandomSelector, Response, Spent, Step

HERE = Path(__file__).parent


def files(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def stop(loop, folder, after):
    """Runs until `after` turns have been played."""

    def progress(played, most):
        if played >= after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        loop.run(folder, progress=progress)


@pytest.fixture(scope="module")
def unbroken():
    run = Run()
    result = run.loop.run()
    assert {"accepted", "below_margin"} <= set(verdicts(result))
    return result, run.turns


def test_real_signals_at_seeded_moments(tmp_path, unbroken):
    command = [sys.executable, HERE / "loop_killer.py", tmp_path, "24"]
    kills = list(map(json.loads, subprocess.run(command, capture_output=True, check=True).stdout.splitlines()))
    result, turns = unbroken
    whole = files(tmp_path / "unbroken")
    assert (LoopResult.load(tmp_path / "unbroken"), len(kills)) == (result, 24)
    for kill in kills:
        assert (kill["killed"], kill["resumed"], kill["files"]) == (True, True, whole)
        assert kill["left"].get("pool.jsonl") in (None, whole["pool.jsonl"])
        # Only the one batch that a model had just returned can be missing from the journal.
        assert 0 <= kill["before"] + kill["after"] - turns <= 2
    assert any(".saving" in kill["left"] for kill in kills), "no kill fell in the final save"
    assert len({kill["before"] for kill in kills}) >= 6


@pytest.mark.parametrize("scores_trajectories", [True, False])
def test_every_beginning_of_a_journal_resumes(tmp_path, unbroken, scores_trajectories):
    result, turns = unbroken
    stop(Run(scores_trajectories=scores_trajectories).loop, tmp_path / "whole", turns)
    lines = (tmp_path / "whole" / "journal.jsonl").read_text().splitlines(keepends=True)
    for count, next_line in enumerate(lines):
        folder = tmp_path / str(count)
        folder.mkdir()
        shutil.copy(tmp_path / "whole" / "run.json", folder)
        (folder / "journal.jsonl").write_text("".join(lines[:count]) + next_line[: -1 if count % 2 else 20])
        run = Run(scores_trajectories=scores_trajectories)
        assert run.loop.run(folder, resume=True) == result
        events = [json.loads(line)["event"] for line in lines[:count]]
        assert run.turns == turns - events.count("response")
        assert sum(map(len, run.student.scored + run.teacher.scored)) == 2 * turns - events.count("logp")


@pytest.mark.parametrize("workers", [1, 2])
def test_ctrl_c_at_any_instruction(tmp_path, unbroken, workers):
    def press():
        raise KeyboardInterrupt

    result, turns = unbroken
    loop = Run(workers=workers).loop
    with at_instruction(0, press) as count:
        loop.run(tmp_path / "count")
    for moment in random.Random(workers).sample(range(1, count[0]), 40):
        run, folder = Run(workers=workers), tmp_path / str(moment)
        with suppress(KeyboardInterrupt), at_instruction(moment, press) as reached:
            run.loop.run(folder)
            # The count varies a little with the threads' timing.
            assert reached[0] < moment, "the interrupt was swallowed"
        assert run.loop.run(folder) == LoopResult.load(folder) == result
        assert 0 <= run.turns - turns <= 2


@contextmanager
def files_no_larger_than(size):
    """The system then cuts a write short and fails the next, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("size", [0, 1000, 5000, 11000])
def test_full_disk_loses_nothing_in_this_process_and_one_batch_in_another(tmp_path, unbroken, size):
    result, turns = unbroken
    first, second = Run(), Run()
    with pytest.raises(OSError, match="too large"), files_no_larger_than(size):
        first.loop.run(tmp_path / "run")
    assert not (tmp_path / "run" / "pool.jsonl").exists()
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert second.loop.run(tmp_path / "copy", resume=True) == result
    assert first.turns + second.turns - turns <= 2
    assert (first.loop.run(tmp_path / "run"), first.turns) == (result, turns)
    assert files(tmp_path / "run") == files(tmp_path / "copy")


def test_full_disk_in_the_final_save(tmp_path, unbroken):
    result, turns = unbroken
    stop(Run().loop, tmp_path, turns)
    again = Run()
    with pytest.raises(OSError, match="too large"), files_no_larger_than(2000):
        again.loop.run(tmp_path, resume=True)
    assert not {"pool.jsonl", ".saving"} & set(os.listdir(tmp_path))
    assert (again.loop.run(tmp_path), again.turns) == (result, 0)


def test_finished_folder_gives_its_result_and_stays_as_it_is(tmp_path, unbroken):
    first = Run().loop.run(tmp_path, resume=True)
    before, again = files(tmp_path), Run(environment=lambda: pytest.fail("an environment was made"))
    assert again.loop.run(tmp_path, resume=True) == again.loop.result() == first == unbroken[0]
    assert (again.loop.result().settings, again.loop.result().metrics()) == (first.settings, first.metrics())
    assert (again.turns, files(tmp_path)) == (0, before)


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"tasks": ["text"]}, "tasks lacks 2 of that run's, the first being 'json'"),
        ({"tasks": ["text", "object", "json"]}, r"another order: tasks\[1\] was 'json', and is now 'object'"),
        ({"tasks": ["text", "json", "object", 7]}, "tasks has 1 that the run did not, the first being 7"),
        ({"acceptor": max}, "acceptor was None, and is now 'max'"),
        ({"budget": 2}, "budget was 1, and is now 2"),
        ({"margin": 0.5}, "margin was 0.0, and is now 0.5"),
        ({"selector": RandomSelector(3)}, r"selector was None, and is now 'RandomSelector\(seed=3\)'"),
    ],
)
def test_other_tasks_or_options_are_refused(tmp_path, finished, change, words):
    Run().loop.run(tmp_path) if finished else stop(Run().loop, tmp_path, 3)
    before = files(tmp_path)
    with pytest.raises(ValueError, match=words):
        Run(**change).loop.run(tmp_path, resume=True)
    with pytest.raises(FileExistsError, match="from another run"):
        Run().loop.run(tmp_path)
    assert files(tmp_path) == before


def test_options_that_change_no_result_may_change(tmp_path, unbroken):
    stop(Run().loop, tmp_path, 3)
    assert Run(batch_size=1, workers=2, on_error="skip", step_timeout=60).loop.run(tmp_path, resume=True) == unbroken[0]


def test_existing_rollouts_resume_only_with_the_same_rows(tmp_path):
    rows = make_loop().run().rollouts
    stop(make_loop(rollouts=rows), tmp_path, 4)
    with pytest.raises(ValueError, match="other settings: rollouts"):
        make_loop(rollouts=rows[:-1]).run(tmp_path, resume=True)
    teacher = Teacher()
    assert make_loop(teacher=teacher, rollouts=rows).run(tmp_path, resume=True) == make_loop(rollouts=rows).run()
    assert teacher.turns == 0


def test_unfinished_folder_has_no_pool_and_no_rollouts_that_were_cut_short(tmp_path):
    loop = Run().loop
    stop(loop, tmp_path / "run", 3)
    assert sorted(files(tmp_path / "run")) == ["journal.jsonl", "run.json"]
    with pytest.raises(ValueError, match="has not finished"):
        LoopResult.load(tmp_path / "run")
    loop.result().save(tmp_path / "copy")
    assert "pool.jsonl" not in files(tmp_path / "copy")
    with pytest.raises(FileExistsError, match="no journal"):
        Run().loop.run(tmp_path / "copy", resume=True)


def test_saving_a_result_never_costs_a_run_its_journal(tmp_path, unbroken):
    first, second = Run(), Run()
    stop(first.loop, tmp_path, 3)
    first.loop.result().save(tmp_path)
    with pytest.raises(FileExistsError, match="from another run"):
        make_loop().run().save(tmp_path)
    assert (second.loop.run(tmp_path, resume=True), first.turns + second.turns) == unbroken


def test_loop_takes_up_what_another_process_added_but_not_another_history(tmp_path, unbroken):
    first, second = Run(), Run()
    stop(first.loop, tmp_path / "run", 3)
    with pytest.raises(KeyboardInterrupt):
        second.loop.run(tmp_path / "run", resume=True, progress=lambda played, _: played < 9 or signal.raise_signal(2))
    assert (first.loop.run(tmp_path / "run"), first.turns + second.turns) == unbroken

    stop(make_loop(), tmp_path / "other", 3)
    idler = make_loop(Student(lambda context: "stay"))
    stop(idler, None, 1)
    with pytest.raises(FileExistsError, match="turns of its own"):
        idler.run(tmp_path / "other", resume=True)


SECOND_PROCESS = """
import sys
from loop_maze import Run
try:
    Run().loop.run(sys.argv[1], resume=True)
except BlockingIOError as error:
    print(error)
"""


def test_second_run_in_a_folder_is_refused(tmp_path, unbroken):
    said = []

    def intrude(played, most):
        if played == 0:
            with pytest.raises(BlockingIOError, match="in use"):
                Run(tasks=["text"]).loop.run(tmp_path)
        if played == 2:
            said.append(subprocess.check_output([sys.executable, "-c", SECOND_PROCESS, tmp_path], cwd=HERE, text=True))

    assert Run().loop.run(tmp_path, progress=intrude) == LoopResult.load(tmp_path) == unbroken[0]
    assert said == [f"{tmp_path} is in use by a run that is still going\n"]


ORPHAN = """
import os, signal, sys
from loop_maze import Run
def fork_and_die(played, most):
    if played and os.fork() == 0:
        print("forked", flush=True)
        sys.stdin.read()
        os._exit(0)
    if played:
        signal.raise_signal(signal.SIGKILL)
Run().loop.run(sys.argv[1], progress=fork_and_die)
"""


def test_child_that_outlives_a_killed_run_does_not_hold_its_folder(tmp_path, unbroken):
    command = [sys.executable, "-c", ORPHAN, tmp_path]
    with subprocess.Popen(command, cwd=HERE, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as killed:
        assert (killed.stdout.readline(), killed.wait()) == (b"forked\n", -signal.SIGKILL)
        assert Run().loop.run(tmp_path, resume=True) == unbroken[0]


def test_file_system_without_locks_only_warns(tmp_path, unbroken, monkeypatch, caplog):
    def flock(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    assert Run().loop.run(tmp_path) == unbroken[0]
    assert "has no locks" in caplog.text


def test_loop_imports_without_what_windows_lacks():
    code = "import sys; sys.modules['fcntl'] = None; import frontier_opd.loop"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_run_json_of_the_users_is_never_replaced_or_taken_for_the_loops(tmp_path):
    folder = shutil.copytree(RELEASED / "8bb5d03/finished", tmp_path / "released")
    for path in (tmp_path, folder):
        (path / "run.json").write_text('{"learning_rate": 0.1}')
    student = Student()
    for write in (make_loop(student).run, make_loop().run().save):
        with pytest.raises(FileExistsError, match=r"run\.json is not the loop's"):
            write(tmp_path)
    assert (student.turns, (tmp_path / "run.json").read_text()) == (0, '{"learning_rate": 0.1}')
    assert LoopResult.load(folder) == LoopResult.load(RELEASED / "8bb5d03/finished")


def test_damaged_journal_names_its_line(tmp_path):
    stop(Run().loop, tmp_path, 3)
    lines = (tmp_path / "journal.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "journal.jsonl").write_text("".join([*lines[:2], "\0" * 9, *lines[2:]]))
    with pytest.raises(ValueError, match=r"journal\.jsonl, line 3 is damaged"):
        Run().loop.run(tmp_path, resume=True)


def test_replay_that_goes_another_way_keeps_every_turn_whose_context_is_known(tmp_path, caplog):
    class Changed(Maze):
        def step(self, action):
            self.room += 100
            return Step(self.show(self.room), legal=True)

    expected = Run(budget=0).loop.run().rollouts
    stop(Run(budget=0, batch_size=3).loop, tmp_path, 9)
    result = Run(Changed, budget=0).loop.run(tmp_path, resume=True)
    # Text and JSON are in the journal. Of the objects, only the first can be seen again.
    kept = [row for row in expected if row["turn"] < (1 if row["task"] == "object" else 3)]
    assert [row["teacher_logp"] for row in result.rollouts] == [row["teacher_logp"] for row in kept]
    assert (result.spent.rollouts, len(caplog.records)) == (9, 3)


def test_turns_after_an_irreversible_action_are_scored_at_once(tmp_path):
    class Irreversible(Maze):
        def step(self, action):
            return Step(super().step(action).observation, legal=True, replayable=False)

    stop(Run(Irreversible, ["object"]).loop, tmp_path, 3)
    assert len(Run(Irreversible, ["object"]).loop.run(tmp_path, resume=True).rollouts) == 3


def test_journal_grows_with_the_turns_although_each_prompt_holds_all_earlier_ones(tmp_path):
    student = Student()
    student.prompt_ids = lambda contexts: [[*range(100 * len(context.history)), 7] for context in contexts]
    sizes = []
    for turns in (20, 80):
        stop(make_loop(student, max_turns=100), tmp_path / str(turns), turns)
        sizes.append((tmp_path / str(turns) / "journal.jsonl").stat().st_size)
    assert sizes[1] < 5 * sizes[0]


@pytest.mark.parametrize("bad", [float("-inf"), None, 3.0])
def test_response_whose_own_log_probs_are_invalid_is_scored_instead(bad):
    student = Student(lambda c: Response("walk", [c.observation] * 2, logp=[-1, bad]) if c.observation == 2 else "walk")
    assert make_loop(student).run() == make_loop().run()


def test_invalid_score_is_asked_for_again_or_can_be_skipped_on_resume(tmp_path):
    student = Student(bridge_gap=float("nan"))
    loop = make_loop(student)
    with pytest.raises(ValueError, match="the student gave nan"):
        loop.run(tmp_path / "run")
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    skipped = make_loop(student, on_invalid="skip").run(tmp_path / "copy", resume=True)
    assert verdicts(skipped) == ["unscored_response"] * 4
    student.bridge_gap = 0.25
    assert loop.run(tmp_path / "run") == make_loop().run()


@pytest.mark.parametrize("name", [2**64, -(2**63) - 1, "\udc80"])
def test_name_that_cannot_be_saved_is_refused_before_any_turn(name):
    student = Student()
    with pytest.raises(ValueError, match=r"a task must .* to be saved"):
        make_loop(student, tasks=[name])
    with pytest.raises(ValueError, match=r"a state key must .* to be saved"):
        make_loop(student, environment=type("Named", (Line,), {"state_key": lambda self: name})).run()
    assert student.turns == 0


def test_extreme_names_are_saved(tmp_path):
    tasks = [2**64 - 1, -(2**63), "", "\0\n\U0001f600"]
    make_loop(tasks=tasks, budget=1).run(tmp_path)
    assert [row["task"] for row in make_loop(tasks=tasks, budget=1).run(tmp_path, resume=True).verdicts] == tasks


# Those releases wrote these with make_loop(budget=2, margin=0.375); 887cfbc had prompting_student(), and a teacher that
# scores trajectories. Ctrl-C stopped one after its first trial, and SIGKILL another in the middle of both trials.
RELEASED = HERE / "released_loop"


@pytest.mark.parametrize("name", ["8bb5d03/finished", "8bb5d03/interrupted", "887cfbc/finished"])
def test_released_folder_opens_whole(name):
    result = LoopResult.load(RELEASED / name)
    for file, text in files(RELEASED / name).items():
        assert file == "run.json" or getattr(result, Path(file).stem) == list(map(json.loads, text.splitlines()))
    assert result.spent == Spent(8, *((0, 4) if "interrupted" in name else (4, 4)), 0)
    assert result.metrics()["scores/disagreement"] == 2.25 / 8
    again = make_loop(rollouts=result.rollouts, budget=2, margin=0.375).run()
    assert again.verdicts[: len(result.verdicts)] == result.verdicts


@pytest.mark.parametrize(("name", "turns_left"), [("killed", 4), ("finished", 0)])
def test_folder_of_887cfbc_resumes(tmp_path, name, turns_left):
    folder = shutil.copytree(RELEASED / "887cfbc" / name, tmp_path / "run")
    student, teacher = prompting_student(), Teacher()
    loop = make_loop(student, teacher, budget=2, margin=0.375)
    if turns_left:  # The journal then has lines of both releases.
        with pytest.raises(KeyboardInterrupt):
            loop.run(folder, resume=True, progress=lambda played, _: played < 14 or signal.raise_signal(2))
    result, released = loop.run(folder, resume=True), LoopResult.load(RELEASED / "887cfbc/finished")
    assert (student.turns, teacher.turns, result.verdicts) == (turns_left, 0, released.verdicts)
    assert [row | {"truncated": False} for row in LoopResult.load(folder).pool] == [
        row | {"truncated": False} for row in released.pool
    ]


def test_folder_without_settings_is_not_taken_for_this_run(tmp_path):
    folder = shutil.copytree(RELEASED / "8bb5d03/finished", tmp_path / "run")
    with pytest.raises(FileExistsError, match=r"has no run\.json.*LoopResult\.load"):
        make_loop(budget=2, margin=0.375).run(folder, resume=True)
    assert files(folder) == files(RELEASED / "8bb5d03/finished")
