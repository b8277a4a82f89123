"""Reading, checking and saving the command's files, and the command itself."""

import json
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest
from support import DATA, assert_scores, exact_scores, read_lines, sample

import frontier_opd as fo

ROLLOUTS, TRIALS = DATA / "rollouts.jsonl", DATA / "trials.jsonl"
RECORDS = read_lines(ROLLOUTS)
COMMAND = [sys.executable, "-m", "frontier_opd"]


def printed(*arguments):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_every_stage_has_the_commands_bits():
    rollouts = pickle.loads(pickle.dumps(fo.read_rollouts(ROLLOUTS, keep_records=True)))
    assert rollouts.records == RECORDS
    lines = printed("score", ROLLOUTS)
    assert_scores(rollouts.scores, [[line[name] for line in lines] for name in ("disagreement", "agreement", "tokens")])

    frontier = fo.select_frontier(rollouts.scores.disagreement, **rollouts.visits)
    assert [candidate._asdict() for candidate in frontier] == printed("select", ROLLOUTS)

    trials = fo.read_trials(str(TRIALS), keep_records=True)
    decisions = fo.accept_trials(rollouts.scores.agreement, trials, **rollouts.ids)
    lines = printed("accept", ROLLOUTS, TRIALS)
    assert decisions.verdict == [line["verdict"] for line in lines]
    np.testing.assert_array_equal(decisions.gain, np.array([line["gain"] for line in lines], float))

    pool = fo.training_pool(rollouts.records, [trial.bridge_records for trial in trials], decisions)
    expected = [(line["source"], line["teacher_logp"]) for line in printed("pool", ROLLOUTS, TRIALS)]
    assert [(entry.source, entry.response["teacher_logp"]) for entry in pool] == expected
    assert [fo.diagnostic(7)] == printed("diagnostic", "--seed", "7")


@pytest.mark.parametrize(
    ("name", "magic"),
    [("x.jsonl", b"{"), ("x.jsonl.gz", b"\x1f\x8b"), ("x.jsonl.zst", b"\x28\xb5\x2f\xfd"), ("x.parquet", b"PAR1")],
)
def test_a_saved_batch_reads_back_with_the_same_bits(tmp_path, name, magic):
    student, teacher, mask = sample()
    student, ids = np.where(mask, student / np.float32(3), np.nan), np.arange(14).reshape(7, 2)
    fo.save_rollouts(tmp_path / name, student, teacher, mask, task="é\n", trajectory=2**63, turn=np.arange(7), own=ids)
    assert (tmp_path / name).read_bytes().startswith(magic)
    rollouts = fo.read_rollouts([tmp_path / name], needs="ids", allow_suspect=True, keep_records=True)
    assert_scores(rollouts.scores, exact_scores(student, teacher, mask))
    assert rollouts.ids == {"task": ["é\n"] * 7, "trajectory": [2**63] * 7, "turn": list(range(7))}
    assert [record["own"] for record in rollouts.records] == ids.tolist()


def test_tensors_can_be_saved(tmp_path):
    torch = pytest.importorskip("torch")
    rows = [-torch.rand(length, dtype=torch.bfloat16, requires_grad=True) for length in (3, 0, 5)]
    halves = torch.nested.nested_tensor([row / 2 for row in rows], layout=torch.jagged)
    fo.save_rollouts(tmp_path / "rows.jsonl", rows, halves, valid_actions=torch.tensor([True, False, True]))
    scores = fo.read_rollouts(tmp_path / "rows.jsonl", needs="scores").scores
    assert_scores(scores, exact_scores([row.tolist() for row in rows], [(row / 2).tolist() for row in rows]))


def test_arrays_with_a_meta_file_and_own_names(tmp_path):
    student, teacher, mask = sample()
    np.savez(tmp_path / "batch.npz", student_logp=student, teacher_logp=teacher, action_mask=mask)
    fo.save_records(tmp_path / "meta.jsonl", ({"trajectory": 0, "eid": {"step": n}, "state": "s"} for n in range(7)))
    options = {"meta": tmp_path / "meta.jsonl", "single_task": True, "assume_eligible": True, "allow_suspect": True}
    with pytest.raises(ValueError, match=r'use it, pass fields={"mask": "action_mask"}.* fields={"mask": ""}'):
        fo.read_rollouts(tmp_path / "batch.npz", **options)
    rollouts = fo.read_rollouts(tmp_path / "batch.npz", fields={"mask": "action_mask", "turn": "eid.step"}, **options)
    assert_scores(rollouts.scores, exact_scores(student, teacher, mask))
    assert (rollouts.task, rollouts.turn, rollouts.valid_actions) == ([0] * 7, list(range(7)), [True] * 7)


def test_bad_files_are_named_with_advice_in_pythons_terms(tmp_path):
    fo.save_records(path := tmp_path / "bad.jsonl", [{"student_logp": [-1], "teacher_logp": [x]} for x in (-2, None)])
    with pytest.raises(ValueError, match=r'line 1: no field "task".*single_task=True.*needs="scores"'):
        fo.read_rollouts(path)
    with pytest.raises(ValueError, match=r'bad\.jsonl, line 2: .*on_invalid="skip"'):
        fo.read_rollouts(path, needs="scores")
    assert fo.read_rollouts(path, needs="scores", on_invalid="skip").scores.status.tolist() == [0, 2]
    for read in (fo.read_rollouts, fo.read_trials, fo.check):
        with pytest.raises(FileNotFoundError, match=r"absent\.jsonl"):
            read(tmp_path / "absent.jsonl")
        with pytest.raises(ValueError, match="no file was given"):
            read(tmp_path.glob("*.absent"))


def test_check_passes_clean_data_as_the_command_does():
    checked = pickle.loads(pickle.dumps(fo.check(ROLLOUTS, TRIALS)))
    (report,) = printed("check", ROLLOUTS, TRIALS, "--format", "jsonl")
    assert checked and (checked.responses, checked.trials, checked.tokens) == (275, 32, report["tokens"])
    assert [(f.kind, f.count) for f in checked.findings] == [(f["kind"], f["count"]) for f in report["findings"]]
    assert "bad_trial" in [finding.kind for finding in fo.check(ROLLOUTS, TRIALS, continuation_horizon=2).findings]


def test_a_shifted_teacher_fails_the_check_and_stops_reading(tmp_path):
    shifted = [{**row, "teacher_logp": row["teacher_logp"][1:] + row["teacher_logp"][:1]} for row in RECORDS]
    fo.save_records(path := tmp_path / "shifted.jsonl", shifted)
    checked = fo.check(path)
    assert not checked and [finding.kind for finding in checked.findings if finding.fault] == ["shifted_teacher"]
    assert str(checked).endswith("Do not train on this data.")
    with pytest.raises(ValueError, match=r"(?s)shifted.*allow_suspect=True"):
        fo.read_rollouts(path)
    assert len(fo.read_rollouts(path, allow_suspect=True)) == 275


@pytest.mark.parametrize(
    ("save", "error", "words"),
    [
        (lambda path: fo.save_records(path, [{"a": 1}, {"a": object()}]), TypeError, "record 1: a object"),
        (lambda path: fo.save_records(path, {"a": 1}), TypeError, "record 0 must be a dict"),
        (lambda path: fo.save_records(path.with_suffix(".npz"), []), ValueError, "npz is not written"),
        (lambda path: fo.save_records(path.parent, []), IsADirectoryError, "directory"),
        (lambda path: fo.save_records(path.parent / "no" / "x.jsonl", []), FileNotFoundError, r"x\.jsonl"),
        (lambda path: fo.save_rollouts(path, [[-1]], [[-1, -2]]), ValueError, "response 0: teacher_logp has 2"),
        (lambda path: fo.save_rollouts(path, [[-1]], [[-1]], turn=[0, 1]), ValueError, "turn has 2 values"),
        (lambda path: fo.save_rollouts(path, [[-1]], [[-1]], lengths=[0]), TypeError, "takes no lengths"),
    ],
)
def test_a_failed_save_leaves_the_folder_as_it_was(tmp_path, save, error, words):
    (path := tmp_path / "out.jsonl").write_text("earlier")
    with pytest.raises(error, match=words):
        save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "earlier"


def test_saving_keeps_a_link_and_its_files_permissions(tmp_path):
    (target := tmp_path / "private.jsonl").touch(0o600)
    (link := tmp_path / "link.jsonl").symlink_to(target)
    fo.save_records(link, [{"a": np.int64(1)}])
    assert link.is_symlink() and read_lines(target) == [{"a": 1}] and target.stat().st_mode & 0o777 == 0o600


def test_the_commands_exit_statuses():
    assert subprocess.run([*COMMAND, "score", "--nonsense"], capture_output=True).returncode == 2
    assert subprocess.run([*COMMAND, "score", "-"], input=b"{}", capture_output=True).returncode == 1


def test_ctrl_c_ends_the_command_and_leaves_no_output(tmp_path):
    with subprocess.Popen(
        [*COMMAND, "score", "-", "-o", tmp_path / "out.jsonl"],
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        # More than a pipe holds, so the command is reading by the time this returns.
        command.stdin.write(ROLLOUTS.read_bytes())
        command.stdin.flush()
        command.send_signal(signal.SIGINT)
        assert command.wait(60) == 130 and b"interrupted" in command.stderr.read()
    assert list(tmp_path.iterdir()) == []


def test_ctrl_c_ends_a_read_that_waits_on_a_silent_pipe():
    code = """if True:
        import signal, frontier_opd as fo
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            fo.read_rollouts("-")
        except KeyboardInterrupt:
            raise SystemExit(7)
    """
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as reader:
        # More than a pipe holds, so the read has begun by the time this returns.
        reader.stdin.write(ROLLOUTS.read_bytes())
        reader.stdin.flush()
        reader.send_signal(signal.SIGINT)
        assert reader.wait(60) == 7


def test_arguments_that_are_not_paths_or_names():
    with open(DATA / "rollouts.jsonl") as file:
        for given in (file, b"rollouts.jsonl", [ROLLOUTS, {"student_logp": [-1.0]}]):
            with pytest.raises(TypeError, match="must be a file's path"):
                fo.check(given)
    with pytest.raises(TypeError, match=r"fields\['mask'\] must be a name"):
        fo.read_rollouts(DATA / "rollouts.jsonl", fields={"mask": None})
