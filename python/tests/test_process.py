"""What the package does to its process: imports, the GIL, forks and memory."""

import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import os, sys
import numpy as np
import frontier_opd as fo
student, teacher = np.full((2, 4096, 1025), -1, np.float32)
teacher *= 3
mask = np.ones(student.shape, bool)
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def run(code):
    script = PRELUDE + textwrap.dedent(code)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@linux_only
def test_host_work_loads_neither_torch_nor_the_cuda_driver():
    code = """
    fo.response_scores(student, teacher, mask), fo.diagnostic(), fo.token_logprobs(student[:2], [0, 1])
    print({"torch", "cupy", "ray"} & set(sys.modules), "libcuda" in open("/proc/self/maps").read())
    """
    assert run(code) == "set() False"


def test_a_forked_child_scores_after_its_parent_has_started_threads():
    code = """
    import signal
    fo.response_scores(student, teacher, mask)
    if os.fork() == 0:
        signal.alarm(60)
        os._exit(int(fo.response_scores(student, teacher, mask).disagreement.mean()))
    print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run(code) == "2"


@pytest.mark.parametrize(
    ("call", "arguments"), [("response_scores", "student, teacher"), ("token_logprobs", "student, np.zeros(4096, int)")]
)
def test_the_gil_is_released(call, arguments):
    code = f"""
    import threading, time
    # Threads now switch only where one gives up the GIL of its own accord, as the counter does at every tick.
    sys.setswitchinterval(1000)
    arguments, ticks = ({arguments}), 0
    def count():
        global ticks
        while True:
            ticks += 1
            time.sleep(0)
    def ticks_during_call():
        before = ticks
        fo.{call}(*arguments, device="reference")
        return ticks - before
    fo.{call}(*arguments)
    threading.Thread(target=count, daemon=True).start()
    print(any(ticks_during_call() > 20 for _ in range(50)))
    """
    assert run(code) == "True"


@linux_only
def test_row_strided_inputs_are_not_copied():
    code = """
    def peak():
        return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
    fo.response_scores(student[:512], teacher[:512], mask[:512]), fo.token_logprobs(student[:2], [0, 1])
    before = peak()
    fo.response_scores(student[:, 1:], teacher[:, :-1], mask[:, 1:])
    fo.token_logprobs(student.reshape(64, 64, -1)[:, :-1, :1000], np.zeros((64, 63), int))
    print((peak() - before) / student.nbytes)
    """
    assert float(run(code)) < 0.05


@linux_only
def test_ctrl_c_at_any_moment_of_a_call_is_a_keyboard_interrupt():
    code = """
    import random, signal
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    small, seen, delays = student[:2, :4], set(), random.Random(0)
    fo.response_scores(small, small)
    for _ in range(1000):
        try:
            signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-4, 5e-4))
            while True:
                fo.response_scores(small, small)
        except BaseException as error:
            seen.add(type(error).__name__)
    print(seen)
    """
    assert run(code) == "{'KeyboardInterrupt'}"


@linux_only
def test_reads_of_silent_pipes_do_not_hold_the_scoring_threads():
    code = """
    import json, signal, tempfile, threading
    os.environ["RAYON_NUM_THREADS"] = "2"
    line = json.dumps({"student_logp": [-1.5] * 200, "teacher_logp": [-2.5] * 200}) + "\\n"
    def write_and_fall_silent(path):
        held.append(open(path, "w"))
        held[-1].write(line * 1000)
        held[-1].flush()
        os.kill(os.getpid(), signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    held = []
    with tempfile.TemporaryDirectory() as folder:
        for name in "abc":
            os.mkfifo(path := os.path.join(folder, name))
            try:
                threading.Thread(target=write_and_fall_silent, args=[path]).start()
                fo.read_rollouts(path, needs="scores")
            except KeyboardInterrupt:
                pass
    signal.alarm(60)
    print(len(held), fo.response_scores(student, teacher).disagreement.mean(), flush=True)
    os._exit(0)
    """
    assert run(code) == "3 2.0"
