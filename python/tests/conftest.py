"""Ctrl-C as on a terminal, no skipping in CI, and a local Ray for the tests that need one."""

import os
import signal
import tempfile

import pytest

# A shell starts its background jobs with Ctrl-C ignored, and their children inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# CI has every dependency but a GPU, so there any other skip means that something was not installed.
REASONS_TO_SKIP_IN_CI = ("needs a real GPU", "cannot hold this case")


def fail_a_skip_in_ci(report):
    if report.skipped and os.environ.get("CI"):
        _, _, reason = report.longrepr
        if not any(allowed in reason for allowed in REASONS_TO_SKIP_IN_CI):
            report.outcome, report.longrepr = "failed", f"CI may not skip this. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_a_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_a_skip_in_ci((yield))


@pytest.fixture(scope="session")
def ray():
    """Ray on loopback, contacting nothing but itself."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(prefix="ray") as folder:
        # Read on import. Despite its name, 0 keeps Ray on 127.0.0.1 on Linux too, where it would
        # otherwise find its address by connecting a socket to 8.8.8.8.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # Ray's workers otherwise give way to every other process, and take minutes on a busy machine.
        patch.setenv("RAY_worker_niceness", "0")
        ray = pytest.importorskip("ray", reason="needs the ray extra")
        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before this fixture"
        # With the dashboard and usage statistics off, this process would still start and ask three
        # clouds' metadata addresses where it is.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        ray.init(
            address="local",
            num_cpus=2,
            num_gpus=0,
            # Finding a TPU also leads to a metadata address.
            resources={"TPU": 0},
            include_dashboard=False,
            object_store_memory=200 << 20,
            log_to_driver=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
        try:
            context = ray.data.DataContext.get_current()
            context.enable_progress_bars = False
            context.default_hash_shuffle_parallelism = 3
            yield ray
        finally:
            ray.shutdown()
