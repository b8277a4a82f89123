"""Benchmarks the work tree beside any commit, and prints the ratios of their times.

    python benches/beside.py COMMIT [--simd LEVEL] [--runs N] [CASE...]

Cases are named as for `frontier-opd bench`, whose standard cases are the default. The two builds take turns at each
case, and each checks its result before it is timed. The exit status is 1 if the work tree is over 5% slower at a case.
A busy neighbour can slow a run by half, so a case that looks slower is judged on five times as many new runs.
Both are built in target/beside, around one small program, so `--simd` also holds a commit that has no such option.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "target/beside"
SLOWEST_RATIO = 1.05
RETIMING_FACTOR = 5
# The exit status of beside/timer.rs for a case that its library does not know.
UNKNOWN_CASE = 3

MANIFEST = """\
[package]
name = "{name}"
edition = "2024"

[[bin]]
name = "{name}"
path = {timer}

[dependencies]
frontier-opd = {{ path = {library}, default-features = false }}

[profile.release]
codegen-units = 4

[workspace]
"""


@dataclass(frozen=True)
class Timing:
    seconds: float
    share_of_read: float


def git(*arguments: str) -> bytes:
    return subprocess.run(["git", *arguments], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout


def export(commit: str) -> tuple[str, Path]:
    """A commit's short hash, and a folder that holds its files."""
    short_hash = git("rev-parse", "--short", "--verify", f"{commit}^{{commit}}").decode().strip()
    library = FOLDER / short_hash / "library"
    library.mkdir(parents=True, exist_ok=True)
    # The files get the commit's date each time, so cargo builds them only once.
    subprocess.run(["tar", "-x", "-C", library], input=git("archive", short_hash), check=True)
    return short_hash, library


def build(label: str, library: Path) -> Path:
    """Builds the timer against the library in this folder, with the versions of its own lock file."""
    name, crate = f"timer-{label}", FOLDER / label / "timer"
    crate.mkdir(parents=True, exist_ok=True)
    timer = ROOT / "benches/beside/timer.rs"
    manifest = MANIFEST.format(name=name, timer=json.dumps(str(timer)), library=json.dumps(str(library)))
    (crate / "Cargo.toml").write_text(manifest)
    shutil.copy(library / "Cargo.lock", crate)
    subprocess.run(["cargo", "build", "--release", "--quiet", "--target-dir", FOLDER], cwd=crate, check=True)
    return FOLDER / "release" / name


def time_case(timer: Path, case: str, simd: str) -> Timing | None:
    """One run of a case, or None if this build does not know the case."""
    ran = subprocess.run([timer, simd, case], stdout=subprocess.PIPE, text=True, check=False)
    if ran.returncode == UNKNOWN_CASE:
        return None
    ran.check_returncode()
    seconds, read_seconds = map(float, ran.stdout.split())
    return Timing(seconds, read_seconds / seconds)


def summary(timings: list[Timing]) -> str:
    microseconds = statistics.median(timing.seconds for timing in timings) * 1e6
    return f"{microseconds:>12.1f} us{statistics.median(timing.share_of_read for timing in timings):>6.0%}"


def take_turns(timers: list[Path], case: str, simd: str, runs: int) -> tuple[list[Timing], list[Timing]]:
    """The work tree's runs of a case, and the commit's, which are none if it does not know the case."""
    ours: list[Timing] = []
    theirs: list[Timing] = []
    for run in range(runs):
        # New processes can land on two cores by turns. In a fixed order, one build would always get the busier core.
        timings = {timer: time_case(timer, case, simd) for timer in (timers if run % 2 == 0 else reversed(timers))}
        own, other = (timings[timer] for timer in timers)
        if own is None:
            sys.exit(f"{case!r} is not a case: see `frontier-opd bench --help`")
        ours.append(own)
        if other is not None:
            theirs.append(other)
    return ours, theirs


def median_ratio(ours: list[Timing], theirs: list[Timing]) -> float:
    """Each run is compared with all of the other build's, since the one just beside it may have had another core."""
    return statistics.median(own.seconds / other.seconds for own in ours for other in theirs)


def compare(timers: list[Path], case: str, simd: str, runs: int) -> tuple[str, float | None]:
    """A case's line of the table, and the median ratio of the work tree's time to the commit's."""
    ours, theirs = take_turns(timers, case, simd, runs)
    if not theirs:
        return f"{case:<34}{summary(ours)}{'no such case':>21}", None
    if median_ratio(ours, theirs) > SLOWEST_RATIO:
        ours, theirs = take_turns(timers, case, simd, RETIMING_FACTOR * runs)
    ratio = median_ratio(ours, theirs)
    return f"{case:<34}{summary(ours)}{summary(theirs)}{ratio:>8.2f}{len(ours):>6}", ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit", metavar="COMMIT")
    parser.add_argument("cases", nargs="*", metavar="CASE")
    parser.add_argument("--simd", default="widest", metavar="LEVEL", help="avx512, avx2, sse2 or neon")
    parser.add_argument("--runs", type=int, default=5, metavar="N", help="report the median of this many runs")
    args = parser.parse_intermixed_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    short_hash, library = export(args.commit)
    timers = [build("tree", ROOT), build(short_hash, library)]
    cases = args.cases or subprocess.check_output([timers[0]], text=True).splitlines()

    print(f"{'case':<34}{'work tree':>15}{'read':>6}{short_hash:>15}{'read':>6}{'ratio':>8}{'runs':>6}", flush=True)
    slower = []
    for case in cases:
        line, ratio = compare(timers, case, args.simd, args.runs)
        print(line, flush=True)
        if ratio is not None and ratio > SLOWEST_RATIO:
            slower.append(case)
    if slower:
        sys.exit(f"The work tree is over {SLOWEST_RATIO - 1:.0%} slower than {short_hash} at: {', '.join(slower)}")


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"{Path(error.cmd[0]).name} failed with status {error.returncode}")
