"""Times frontier_opd's Python call beside torch, torch.compile, numpy and, on a GPU, Triton.

    python benches/peers.py [--device cuda] [--runs N] [CASE...]

Cases are named as for `frontier-opd bench`. Every result is checked before it is timed. The peers compute the plain
formula in f32 and check nothing; frontier_opd makes all its checks. Prints a JSON line a case, and a table on stderr.
On a GPU, `seconds` is the time between events, and `host_seconds` the host's time in a call that does not wait.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

import frontier_opd as fo

Contenders = dict[str, Callable[[], Any]]
OURS = "frontier-opd"
SHAPES = ["120x512", "1920x512", "65536x512", "4096x8192", "64x131072", "1048576x32"]
CASES = [
    *(f"{shape} {variant}" for shape in SHAPES for variant in ["f32", "f32 ragged", "bf16"]),
    *(f"65536x512 f32 {variant}" for variant in ["i64", "holed", "ragged packed", "gaps"]),
    "4096x8192 f32 quarter",
    "65536x512 mixed",
    "65536x512 f32 skewed",
    "1048576x32 f32 skewed",
]
LOGITS = {"cpu": ["256x151936 logits bf16"], "cuda": ["8192x151936 logits bf16", "8192x151936 logits bf16 half"]}


def padded_scores(student: Tensor, teacher: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    gaps, tokens = masked_gaps(student, teacher, mask), mask.sum(1)
    return gaps.sum(1) / tokens, -gaps.abs().sum(1) / tokens


def masked_gaps(student: Tensor, teacher: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask.bool(), student.float() - teacher.float(), 0)


def packed_scores(student: Tensor, teacher: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    gaps = student.float() - teacher.float()
    signed, absolute = (torch.segment_reduce(x, "mean", offsets=offsets, unsafe=True) for x in (gaps, gaps.abs()))
    return signed, -absolute


def logprobs(logits: Tensor, ids: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, logits.log_softmax(-1).gather(-1, ids[:, None])[:, 0], 0)


def logprobs_to_compile(logits: Tensor, ids: Tensor, mask: Tensor) -> Tensor:
    """In f32, and with no tensor of log-probs for the compiler to write out."""
    return torch.where(mask, logits.gather(-1, ids[:, None])[:, 0].float() - logits.float().logsumexp(-1), 0)


def with_numpy(words: list[str], student: Any, teacher: Any, third: Any) -> Any:
    if "packed" in words:
        gaps, tokens = student - teacher, np.diff(third)
        return np.add.reduceat(gaps, third[:-1]) / tokens, -np.add.reduceat(np.abs(gaps), third[:-1]) / tokens
    gaps = np.where(third, student - teacher, 0)
    if "gaps" in words:
        return gaps
    tokens = np.count_nonzero(third, axis=1)
    return gaps.sum(1) / tokens, -np.abs(gaps).sum(1) / tokens


def draw_mask(words: list[str], rows: int, columns: int) -> Tensor:
    column = torch.arange(columns)
    if "holed" in words:
        return (column + torch.randint(65, (rows, 1))) % 65 < 48
    lengths = torch.full((rows, 1), columns // 4 if "quarter" in words else columns)
    return column < (torch.randint(max(columns // 8, 1), columns + 1, (rows, 1)) if "ragged" in words else lengths)


def skewed_offsets(responses: int, mean: int) -> Tensor:
    """Log-normal lengths with a sigma of 1, and four responses that each hold a hundredth of the tokens."""
    lengths = (mean * torch.exp(torch.randn(responses) - 0.5)).round().long()
    lengths[torch.randint(responses, (4,))] = responses * mean // 100
    return torch.nn.functional.pad(lengths.clamp(min=1).cumsum(0), (1, 0))


def log_probs(shape: tuple[int, ...], dtypes: tuple[torch.dtype, torch.dtype]) -> tuple[Tensor, Tensor]:
    student = -12 * torch.rand(shape) ** 8
    teacher = student * (0.5 + torch.rand(shape)) - 4 * torch.rand(shape) ** 12
    return student.to(dtypes[0]), teacher.to(dtypes[1])


def scoring(words: list[str], rows: int, columns: int, dtype: torch.dtype, gpu: bool) -> Contenders:
    dtypes = dtype, torch.bfloat16 if "mixed" in words else dtype
    if "skewed" in words:
        words, offsets = [*words, "packed"], skewed_offsets(rows, columns)
        arrays = *log_probs((int(offsets[-1]),), dtypes), offsets
    else:
        (student, teacher), mask = log_probs((rows, columns), dtypes), draw_mask(words, rows, columns)
        if "packed" in words:
            arrays = student[mask], teacher[mask], torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0))
        else:
            arrays = student, teacher, mask.long() if "i64" in words else mask
    formula = packed_scores if "packed" in words else masked_gaps if "gaps" in words else padded_scores
    compiled, ours = torch.compile(formula, dynamic=False), fo.token_gaps if "gaps" in words else fo.response_scores
    # On a GPU the peers do not wait for their results, so ours reports faults as statuses and does not wait either.
    options = {"offsets" if "packed" in words else "mask": arrays[2], "on_invalid": "skip" if gpu else "raise"}
    contenders: Contenders = {
        OURS: lambda: ours(arrays[0], arrays[1], **options),
        "torch": lambda: formula(*arrays),
        "torch.compile": lambda: compiled(*arrays),
    }
    if gpu:
        import triton_peer

        contenders["triton"] = fastest(triton_peer.scorers(*arrays, gaps="gaps" in words))
    elif torch.bfloat16 not in dtypes:
        views = [array.numpy() for array in arrays]
        contenders["numpy"] = lambda: with_numpy(words, *views)
    return contenders


def from_logits(words: list[str], rows: int, vocab: int, dtype: torch.dtype, gpu: bool) -> Contenders:
    logits, ids = torch.empty(rows, vocab, dtype=dtype).normal_(0, 2.5), torch.randint(vocab, (rows,))
    logits.scatter_(1, torch.randint(vocab, (rows, 4)), 17.0)
    mask = torch.arange(rows) % (2 if "half" in words else 1) == 0
    compiled = torch.compile(logprobs_to_compile, dynamic=False)
    contenders: Contenders = {
        OURS: lambda: fo.token_logprobs(logits, ids, mask, on_invalid="skip" if gpu else "raise"),
        "torch": lambda: logprobs(logits, ids, mask),
        "torch.compile": lambda: compiled(logits, ids, mask),
    }
    if gpu:
        import triton_peer

        contenders["triton"] = fastest(triton_peer.logprobs(logits, ids, mask))
    return contenders


def fastest(variants: list[Callable[[], Any]]) -> Callable[[], Any]:
    return min(variants, key=lambda variant: statistics.median(event_times(variant)))


def event_times(call: Callable[[], Any]) -> list[float]:
    """The GPU's time for a call, from a cold L2. It idles first, so that the host is ahead and no launch gap counts."""
    flush, times = torch.empty(64 << 20, device="cuda"), []
    for _ in range(8):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush.max()
        torch.cuda._sleep(1_000_000)
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return times[1:]


def wall_times(call: Callable[[], Any]) -> list[float]:
    """The host's time for a call and its result. The pause lets the last contender's threads stop spinning."""
    time.sleep(0.03)
    gpu, times = torch.cuda.is_initialized(), []
    while len(times) < 4 or sum(times) < 0.05:
        start = time.perf_counter()
        call()
        if gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return times[1:]


def host_times(call: Callable[[], Any]) -> list[float]:
    """The host's time in a call, which only queues work on the GPU."""
    times = []
    for _ in range(20):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return times[1:]


def race(contenders: Contenders, timer: Callable[[Callable[[], Any]], list[float]], runs: int) -> dict[str, float]:
    """Each contender's median over the runs. In a run they take turns, and each gets the median of its calls."""
    each = [{name: statistics.median(timer(call)) for name, call in contenders.items()} for _ in range(runs)]
    return {name: statistics.median(run[name] for run in each) for name in contenders}


def check(contenders: Contenders, logits: bool) -> None:
    def parts(result: Any) -> list[Tensor]:
        each = [result] if hasattr(result, "shape") else result
        return [torch.as_tensor(part).double() for part in each]

    ours = parts(contenders[OURS]())
    for name, call in contenders.items():
        # Eager log_softmax rounds its answer to the logits' type.
        tolerance = 1e-2 if logits and name == "torch" else 1e-4
        torch.testing.assert_close(parts(call()), ours, atol=tolerance, rtol=tolerance, msg=f"{name} disagrees")


def measure(case: str, gpu: bool, runs: int) -> dict[str, Any]:
    shape, *words = case.split()
    rows, columns = map(int, shape.split("x"))
    dtype = torch.bfloat16 if "bf16" in words else torch.float16 if "f16" in words else torch.float32
    torch.manual_seed(42)
    with torch.device("cuda" if gpu else "cpu"):
        contenders = (from_logits if "logits" in words else scoring)(words, rows, columns, dtype, gpu)
    check(contenders, "logits" in words)
    result = {"case": case, "seconds": race(contenders, event_times if gpu else wall_times, runs)}
    if gpu:
        result["host_seconds"] = race(contenders, host_times, runs)
    if gpu and rows * columns < 1 << 22:
        result["wall_seconds"] = race(contenders, wall_times, runs)
    return result


def ratios(seconds: dict[str, float]) -> str:
    """Each peer's time as a multiple of ours, as text."""
    return "".join(f"  {name} {own / seconds[OURS]:.2f}x" for name, own in seconds.items() if name != OURS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--runs", type=int, default=3, metavar="N", help="report the median of this many runs")
    parser.add_argument("cases", nargs="*", metavar="CASE")
    args = parser.parse_args()
    # Past its limit of shapes, torch.compile would quietly run eagerly.
    torch._dynamo.config.cache_size_limit = 1000
    torch._dynamo.config.accumulated_cache_size_limit = 1000
    for case in args.cases or LOGITS[args.device] + CASES:
        result = measure(case, args.device == "cuda", args.runs)
        print(json.dumps(result), flush=True)
        seconds = result["seconds"]
        host = f" ({result['host_seconds'][OURS] * 1e6:.1f} us on the host)" if "host_seconds" in result else ""
        print(f"{case:<30}{seconds[OURS] * 1e6:>10.1f} us{host}{ratios(seconds)}", file=sys.stderr)


if __name__ == "__main__":
    main()
