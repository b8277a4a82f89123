"""Times distillation_loss from hidden states, with both gradients, beside torch, torch.compile and TRL.

    python benches/hidden.py [--device cuda] [--beta B] [--peers ...] [--parts ...] [TOKENSxVOCABxWIDTH]

It also counts the matrix products, and measures the peak memory at 8,192 tokens and at ten times as many. The inputs
are f32 on a CPU and bf16 on a GPU. Every result is checked before it is timed. Prints a JSON line a part, with
whether its target is met, and a table on stderr. On a CPU, the peak memory needs Linux.
"""

import argparse
import importlib.util
import json
import math
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from divergence import peak_bytes
from peers import OURS, Contenders, race, ratios
from torch import Tensor

from frontier_opd.torch import Hidden, distillation_loss, token_divergences

Models = tuple[Hidden, Hidden]
MOST_PRODUCTS = {"loss": 4, "frozen head": 3, "per token": 6, "half masked": 2}
LEAST_SPEED_UP = 1.2
MEMORY_TOKENS = 8192
MOST_CPU_BYTES = 10**9
# A chunk's size does not depend on the width, so the long run uses a narrow model, which is quicker.
NARROW_WIDTH = 16


def draw(tokens: int, vocab: int, width: int, gpu: bool) -> Models:
    """A student whose logits have a deviation of 3, and a teacher that is near it."""
    with torch.device("cuda" if gpu else "cpu"):
        states, weight = torch.randn(tokens, width), torch.randn(vocab, width) * (3 / math.sqrt(width))
        tensors = [states, weight, states + 0.3 * torch.randn_like(states), weight.clone()]
    tensors = [tensor.to(torch.bfloat16 if gpu else torch.float32) for tensor in tensors]
    return Hidden(tensors[0].requires_grad_(), tensors[1].requires_grad_()), Hidden(*tensors[2:])


def formula(states: Tensor, weight: Tensor, teacher_states: Tensor, teacher_weight: Tensor, beta: float) -> Tensor:
    own = (states @ weight.T).float().log_softmax(-1)
    other = (teacher_states @ teacher_weight.T).float().log_softmax(-1)
    if beta in (0, 1):
        first, second = (own, other) if beta else (other, own)
        return (first.exp() * (first - second)).sum(-1).mean()
    mixture = torch.logaddexp(other + math.log(beta), own + math.log(1 - beta))
    return (beta * other.exp() * (other - mixture) + (1 - beta) * own.exp() * (own - mixture)).sum(-1).mean()


def with_gradients(loss: Tensor, student: Hidden) -> tuple[Tensor, ...]:
    trained = [tensor for tensor in (student.states, student.weight) if tensor.requires_grad]
    return loss.detach(), *torch.autograd.grad(loss, trained)


def extra_bytes(call: Callable[[], Any], student: Hidden) -> int:
    """The peak memory of a call, beyond its inputs and their gradients."""
    return peak_bytes(call, student.states.is_cuda) - student.states.nbytes - student.weight.nbytes


def second_call(call: Callable[[], Any]) -> list[float]:
    """Times the second of two calls in a row.

    A virtual machine may hand memory back to its host while another contender runs, and the first call pays for that.
    """
    for _ in range(2):
        start = time.perf_counter()
        call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    return [time.perf_counter() - start]


def speed(models: Models, beta: float, peers: list[str], runs: int) -> dict[str, Any]:
    student, teacher = models
    tensors = student.states, student.weight, teacher.states, teacher.weight
    compiled = torch.compile(formula, dynamic=False)
    losses = {
        OURS: lambda: distillation_loss(student, teacher, beta=beta),
        "torch.compile": lambda: compiled(*tensors, beta),
    }
    if "torch" in peers:
        losses["torch"] = lambda: formula(*tensors, beta)
    if "trl" in peers:
        from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

        losses["trl"] = lambda: ChunkedDivergenceFunction.apply(*tensors[:2], None, *tensors[2:], None, beta)[0].mean()
    contenders: Contenders = {name: lambda loss=loss: with_gradients(loss(), student) for name, loss in losses.items()}

    expected = contenders[OURS]()
    # On a GPU, torch's formula rounds its logits to bf16.
    tolerance = 0.1 if student.states.is_cuda else 1e-3
    for name, call in contenders.items():
        for found, wanted in zip(call(), expected, strict=True):
            error = (found.float() - wanted.float()).norm() / wanted.float().norm()
            assert error < tolerance, f"{name} disagrees, by {error:.1e} of the result"
    seconds = race(contenders, second_call, runs)
    print(f"loss and gradients: {seconds[OURS]:.3f} s{ratios(seconds)}", file=sys.stderr)
    return {"seconds": seconds, "meets_target": seconds["torch.compile"] >= LEAST_SPEED_UP * seconds[OURS]}


def products(models: Models, beta: float) -> dict[str, Any]:
    """Counts multiplications, in products of all the tokens with one head."""
    student, teacher = (model[:64] for model in models)
    frozen = replace(student, weight=student.weight.detach())
    every_other = torch.arange(student.shape[0], device=student.device) % 2 == 0
    calls = {
        "loss": lambda: with_gradients(distillation_loss(student, teacher, beta=beta), student),
        "frozen head": lambda: with_gradients(distillation_loss(frozen, teacher, beta=beta), frozen),
        "per token": lambda: with_gradients(token_divergences(student, teacher).reverse_kl.sum(), student),
        "half masked": lambda: with_gradients(distillation_loss(student, teacher, every_other, beta=beta), student),
    }
    counts = {}
    for name, call in calls.items():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            call()
        first_operand = {"aten::mm": 0, "aten::addmm": 1}
        operands = [
            one.input_shapes[first_operand[one.name] :] for one in profile.events() if one.name in first_operand
        ]
        multiplications = sum(math.prod(left) * right[1] for left, right, *_ in operands)
        counts[name] = multiplications / (student.shape[0] * student.weight.numel())
    print("matrix products:", *(f" {name} {count:g}" for name, count in counts.items()), file=sys.stderr)
    return {"products": counts, "meets_target": all(0 < counts[name] <= MOST_PRODUCTS[name] for name in counts)}


def memory(vocab: int, width: int, beta: float, gpu: bool) -> dict[str, Any]:
    def measure(tokens: int, width: int) -> int:
        student, teacher = draw(tokens, vocab, width, gpu)
        return extra_bytes(lambda: with_gradients(distillation_loss(student, teacher, beta=beta), student), student)

    shapes = [(MEMORY_TOKENS, width), (MEMORY_TOKENS, NARROW_WIDTH), (10 * MEMORY_TOKENS, NARROW_WIDTH)]
    extra = {f"{tokens}x{vocab}x{width}": measure(tokens, width) for tokens, width in shapes}
    print("extra memory:", *(f" {shape} {size / 1e9:.2f} GB" for shape, size in extra.items()), file=sys.stderr)
    # The target is a CPU's. A GPU takes larger chunks.
    return {"extra_bytes": extra, "meets_target": None if gpu else max(extra.values()) < MOST_CPU_BYTES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--beta", type=float, default=1.0, help="1 is the reverse KL, and 0 the forward KL")
    parser.add_argument("--runs", type=int, default=5, metavar="N", help="report the median of this many runs")
    parser.add_argument("--peers", help="beside torch.compile: some of torch,trl. By default TRL runs only on a GPU")
    parser.add_argument("--parts", default="products,speed,memory", help="some of products,speed,memory")
    parser.add_argument("shape", nargs="?", metavar="TOKENSxVOCABxWIDTH")
    args = parser.parse_args()
    gpu = args.device == "cuda"
    shape = args.shape or ("4096x151936x2048" if gpu else "1024x151936x128")
    tokens, vocab, width = map(int, shape.split("x"))
    with_trl = gpu and importlib.util.find_spec("trl") is not None
    peers = ["torch", "trl"][: 1 + with_trl] if args.peers is None else args.peers.split(",")
    parts = {
        "products": lambda: products(draw(tokens, vocab, width, gpu), args.beta),
        "speed": lambda: speed(draw(tokens, vocab, width, gpu), args.beta, peers, args.runs),
        "memory": lambda: memory(vocab, width, args.beta, gpu),
    }
    for part in args.parts.split(","):
        torch.manual_seed(42)
        print(json.dumps({"case": f"{shape} beta {args.beta:g} {part}", **parts[part]()}), flush=True)


if __name__ == "__main__":
    main()
