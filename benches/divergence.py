"""Times token_divergences, alone and with its backward pass, beside torch, torch.compile and, on a GPU, Triton.

    python benches/divergence.py [--device cuda] [ROWSxVOCAB]

The logits are bf16, and the peers compute the plain formulas in f32. Every result is checked before it is timed.
Prints a JSON line a case, and a table on stderr. On a CPU, the peak memory needs Linux.
"""

import argparse
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peers import OURS, Contenders, event_times, fastest, race, ratios, wall_times
from torch import Tensor

import frontier_opd.torch as fot

Results = tuple[Tensor, ...]
# Eager torch holds about ten f32 copies of the logits, which no GPU has room for at the default shape.
EAGER_ROWS = 1024


def formulas(student: Tensor, teacher: Tensor, ids: Tensor) -> Results:
    own, other = student.float().log_softmax(-1), teacher.float().log_softmax(-1)
    p, q = own.exp(), other.exp()
    logps = [side.gather(-1, ids[:, None])[:, 0] for side in (own, other)]
    return (p * (own - other)).sum(-1), (q * (other - own)).sum(-1), -(p * own).sum(-1), -(q * other).sum(-1), *logps


def in_pieces(student: Tensor, teacher: Tensor, ids: Tensor) -> Results:
    if len(ids) <= EAGER_ROWS:
        return formulas(student, teacher, ids)
    pieces = map(formulas, *(array.split(EAGER_ROWS) for array in (student, teacher, ids)))
    return tuple(map(torch.cat, zip(*pieces, strict=True)))


def ours(student: Tensor, teacher: Tensor, ids: Tensor) -> Results:
    # On a GPU the peers do not wait for their results, so ours does not either.
    d = fot.token_divergences(student, teacher, ids, on_invalid="skip" if student.is_cuda else "raise")
    return d.reverse_kl, d.forward_kl, d.student_entropy, d.teacher_entropy, d.student_logp, d.teacher_logp


def loss(results: Results) -> Tensor:
    reverse_kl, forward_kl, entropy, _, logp, _ = results
    return (reverse_kl + 0.5 * forward_kl - 0.1 * entropy - logp).sum()


def draw(rows: int, vocab: int) -> Results:
    """Peaked rows, as a model's are, and a teacher that is near the student."""
    student = torch.empty(rows, vocab, dtype=torch.bfloat16).normal_(0, 2.5)
    student.scatter_(1, torch.randint(vocab, (rows, 4)), 17.0)
    return student, torch.randn_like(student).add_(student), torch.randint(vocab, (rows,))


def forward(student: Tensor, teacher: Tensor, ids: Tensor) -> Contenders:
    functions = {OURS: ours, "torch": in_pieces, "torch.compile": torch.compile(formulas, dynamic=False)}
    contenders = {name: lambda f=function: f(student, teacher, ids) for name, function in functions.items()}
    if student.is_cuda:
        import triton_peer

        contenders["triton"] = fastest(triton_peer.divergences(student, teacher, ids))
    return contenders


def both_passes(student: Tensor, teacher: Tensor, ids: Tensor) -> Contenders:
    leaf = student.detach().requires_grad_()
    losses = {
        OURS: lambda *arrays: loss(ours(*arrays)),
        "torch.compile": torch.compile(lambda *arrays: loss(formulas(*arrays)), dynamic=False),
    }
    if len(ids) <= EAGER_ROWS:
        losses["torch"] = lambda *arrays: loss(formulas(*arrays))
    return {name: lambda f=f: torch.autograd.grad(f(leaf, teacher, ids), leaf) for name, f in losses.items()}


def peak_bytes(call: Callable[[], Any], gpu: bool) -> int:
    """The most memory that a call adds to what is in use."""
    if gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    def resident(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    call()
    return resident("VmHWM") - before


def measure(case: str, contenders: Contenders, rounding: float, gpu: bool, runs: int) -> dict[str, Any]:
    expected = contenders[OURS]()
    for name, call in contenders.items():
        for found, wanted in zip(call(), expected, strict=True):
            for pieces in zip(found.split(EAGER_ROWS), wanted.split(EAGER_ROWS), strict=True):
                torch.testing.assert_close(*pieces, atol=1e-3, rtol=rounding, msg=f"{name} disagrees")
    seconds = race(contenders, event_times if gpu else wall_times, runs)
    print(f"{case:<40}{seconds[OURS] * 1e3:>8.2f} ms{ratios(seconds)}", file=sys.stderr)
    return {"case": case, "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--runs", type=int, default=5, metavar="N", help="report the median of this many runs")
    parser.add_argument("shape", nargs="?", metavar="ROWSxVOCAB")
    args = parser.parse_args()
    gpu = args.device == "cuda"
    shape = args.shape or ("8192x151936" if gpu else "128x151936")
    torch.manual_seed(42)
    with torch.device(args.device):
        arrays = draw(*map(int, shape.split("x")))
    print(json.dumps(measure(f"{shape} divergences bf16", forward(*arrays), 1e-3, gpu, args.runs)), flush=True)

    contenders = both_passes(*arrays)
    result = measure(f"{shape} divergences bf16 backward", contenders, 1e-2, gpu, args.runs)
    peaks = {name: round(peak_bytes(call, gpu) / arrays[0].nbytes, 3) for name, call in contenders.items()}
    print(json.dumps(result | {"peak_memory": peaks}))
    print("peak memory, in gradients:", *(f" {name} {peak}" for name, peak in peaks.items()), file=sys.stderr)


if __name__ == "__main__":
    main()
