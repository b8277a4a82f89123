"""An exception in the user's code surfaces, finished work is kept, and another run carries on."""

import itertools
import json

import pytest
from loop_world import Line, Student, Teacher, after_bridge, make_loop, verdicts

SETTINGS = {"trajectories": 2, "max_turns": 6, "batch_size": 2, "bridge_horizon": 2, "continuation_horizon": 2}


class Fuse:
    """Raises from the `at`-th call of any method that it guards, after that method has had its effect."""

    def __init__(self, at, error=None):
        self.at, self.calls, self.error = at, 0, error or RuntimeError("blown")

    def guard(self, owner, *names):
        for name in names:
            setattr(owner, name, self._guarded(getattr(owner, name)))
        return owner

    def _guarded(self, method):
        def guarded(*arguments):
            answer = method(*arguments)
            self.calls += 1
            if self.calls == self.at:
                raise self.error
            return answer

        return guarded


def test_failure_at_any_call_loses_nothing_and_generates_no_turn_twice():
    expected = make_loop(after_bridge({202: "fly"}), **SETTINGS).run()
    generated = expected.spent.rollouts + expected.spent.accepted + expected.spent.rejected
    assert set(verdicts(expected)) == {"accepted", "incomplete_continuation"}
    for at in itertools.count(1):
        fuse = Fuse(at)
        student, teacher = fuse.guard(after_bridge({202: "fly"}), "score"), fuse.guard(Teacher(), "score")

        def environment(fuse=fuse):
            return fuse.guard(Line(), "reset", "step", "state_key")

        loop = make_loop(student, teacher, environment, **SETTINGS)
        try:
            loop.run()
        except RuntimeError as error:
            assert error is fuse.error
        else:
            break
        so_far = loop.result()
        assert all(trial in expected.trials for trial in so_far.trials)
        assert sum(vars(so_far.spent).values()) == student.turns + teacher.turns
        assert loop.run() == expected
        assert student.turns + teacher.turns == generated
    assert at > 80


@pytest.mark.parametrize("error", [ConnectionError("server down"), KeyboardInterrupt()])
def test_finished_trials_are_saved_when_a_model_fails(tmp_path, error):
    log, teacher = [], Fuse(2, error).guard(Teacher(), "respond")
    loop = make_loop(teacher=teacher, environment=lambda: Line(log), batch_size=2)
    with pytest.raises(type(error)):
        loop.run(tmp_path)

    def lines(name):
        return [json.loads(line) for line in (tmp_path / f"{name}.jsonl").read_text().splitlines()]

    assert [len(lines(name)) for name in ("rollouts", "frontier", "trials", "verdicts")] == [8, 4, 2, 2]
    assert (loop.result().finished, loop.result().pool, (tmp_path / "pool.jsonl").exists()) == (False, [], False)
    assert loop.run(tmp_path) == make_loop().run()
    assert len(lines("trials")) == 4
    assert len(log) == 1 + 4, "the environments were sound, so none is replayed again"


def test_turns_of_unfinished_trials_are_reported():
    loop = make_loop(Fuse(10).guard(Student(), "score"))
    with pytest.raises(RuntimeError):
        loop.run()
    assert loop.result().summary().endswith("0 on rejected ones, 8 on unfinished ones")


def failing_at_step(at, log):
    fuse = Fuse(at)
    return lambda: fuse.guard(Line(log), "step")


def test_irreversible_action_of_a_rollout_is_not_replayed_after_a_failure():
    log = []
    loop = make_loop(Student(lambda context: "launch"), environment=failing_at_step(2, log))
    with pytest.raises(RuntimeError):
        loop.run()
    result = loop.run()
    assert (len(result.rollouts), result.spent.rollouts, log) == (1, 2, [["launch", "launch"], []])


def test_irreversible_action_of_a_trial_is_not_replayed_after_a_failure():
    log = []
    loop = make_loop(teacher=Teacher(lambda context: "launch"), environment=failing_at_step(8 + 4, log), budget=1)
    with pytest.raises(RuntimeError):
        loop.run()
    result = loop.run()
    assert (verdicts(result), result.spent.rejected, log[2:]) == (["replay_failed"], 2, [["walk", "walk"]])


def test_another_runs_files_are_never_replaced(tmp_path):
    make_loop().run(tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    student = Student()
    with pytest.raises(FileExistsError, match=r"rollouts\.jsonl is from another run"):
        make_loop(student, budget=1).run(tmp_path)
    assert (student.turns, {path.name: path.read_bytes() for path in tmp_path.iterdir()}) == (0, before)


def test_folder_that_cannot_be_made_fails_before_any_turn(tmp_path):
    (tmp_path / "file").touch()
    student = Student()
    with pytest.raises(NotADirectoryError):
        make_loop(student).run(tmp_path / "file" / "run")
    assert student.turns == 0


def test_failure_before_any_turn_leaves_the_folder_free(tmp_path):
    with pytest.raises(RuntimeError):
        make_loop(Fuse(1).guard(Student(), "respond")).run(tmp_path)
    assert len(make_loop().run(tmp_path).trials) == 4
