"""scripts/gpu-check-run keeps its evidence when things go wrong. The programs that it calls are fakes."""

import json
import os
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the packed check runs on Linux")

SCRIPT = Path(__file__).parents[2] / "scripts/gpu-check-run"
COMMAND = """
[ -z "${CUDA_FORCE_PTX_JIT:-}" ] || eval "${ON_JIT:-}"
if [ $1 = diagnostic ]; then echo '{"device":"fake"}'; else echo '{"case":"first"}'; eval "${ON_BENCH:-}"; fi
"""
# With FAULT set, `b` fails and spoils the context for `c`, and `d` never ends.
BACKENDS = """
case "$*" in
  --list*) eval "${ON_LIST:-}"; printf '%s: test\\n' a b c d ;;
  *--exact\\ b) echo "the fault of b"; exit 101 ;;
  --include-ignored\\ --skip*)
    [ -n "${FAULT:-}" ] || exit 0
    echo "the first line"; seq 500; printf 'test %s\\n' 'a ... ok' 'b ... FAILED' 'c ... FAILED'; exit $FAULT ;;
esac
"""


@pytest.fixture
def start(tmp_path):
    fakes = {
        "frontier-opd": COMMAND,
        "backends": BACKENDS,
        "compute-sanitizer": "",
        "nvcc": 'ln -s /bin/true "${@: -1}"',
    }
    for name, text in {
        **fakes,
        "python3": "exit 1",
        "nvidia-smi": 'eval "${ON_SMI:-exit 1}"',
        "run": SCRIPT.read_text(),
    }.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{text}")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "packed.json").write_text('"commit": "none",\n')
    path = f"{tmp_path}:{os.environ['PATH']}"
    return lambda stdout=None, **settings: subprocess.Popen(
        ["./run"], cwd=tmp_path, stdout=stdout, env={"PATH": path, **settings}
    )


def evidence(folder):
    record = json.loads((folder / "record.json").read_text())
    with tarfile.open(folder / record["logs"]) as archive:
        logs = {Path(file.name).name: archive.extractfile(file).read().decode() for file in archive if file.isfile()}
    return record, {name: step["result"] for name, step in record["steps"].items()}, logs


def test_a_driver_older_than_the_ptx_skips_only_the_jit(start, tmp_path):
    assert start(ON_JIT="echo CUDA_ERROR_UNSUPPORTED_PTX_VERSION >&2; exit 1").wait() == 0
    record, steps, _ = evidence(tmp_path)
    assert (record["parity"], record["failed_tests"]) == ("passed", [])
    assert (steps["ptx_jit"], steps["parity"], steps["cub"]) == ("skipped", "passed", "passed")


@pytest.mark.parametrize(("status", "result"), [("101", "failed"), ("124", "timed out")])
def test_failed_tests_are_listed_and_run_alone(start, tmp_path, status, result):
    assert start(FAULT=status).wait() == 1
    record, steps, logs = evidence(tmp_path)
    assert (record["parity"], steps["parity"], steps["bench"]) == ("failed", result, "passed")
    found = [(test["test"], test["together"], test["alone"]) for test in record["failed_tests"]]
    assert found == [("b", "failed", "failed"), ("c", "failed", "passed"), ("d", "unfinished", "passed")]
    assert logs["parity.out"].startswith("the first line")
    assert logs[record["failed_tests"][0]["log"] + ".out"] == "the fault of b\n"


def test_a_run_that_is_stopped_leaves_what_it_had(start, tmp_path):
    run = start(ON_BENCH="touch started; sleep 60")
    while not (tmp_path / "started").exists():
        assert run.poll() is None
        time.sleep(0.02)
    run.terminate()
    assert run.wait() == 1
    record, steps, logs = evidence(tmp_path)
    assert (record["parity"], steps["bench"], record["bench"]) == ("passed", "stopped", [{"case": "first"}])
    assert "diagnostic.out" in logs


@pytest.mark.parametrize("hangs", ["ON_SMI", "ON_LIST"])
def test_a_run_ends_by_itself_whatever_hangs(start, tmp_path, hangs):
    run = start(subprocess.PIPE, RUN_SECONDS="4", FAULT="101", **{hangs: "sleep 600"})
    run.communicate(timeout=60)  # This also waits for any process that is left holding the output.
    _, steps, logs = evidence(tmp_path)
    assert run.returncode == 1 and "timed out" in steps.values() and "diagnostic.out" in logs
