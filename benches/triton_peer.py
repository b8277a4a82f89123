"""The Triton peers of peers.py and divergence.py. Each function returns a few launch shapes, and the fastest is used.

Like ours, they read the mask first, never load padding, and read each value once. They sum in f32 and check nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def sums_kernel(
    student, teacher, third, out, rows, columns, PACKED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if PACKED:
        first = tl.load(third + row, row < rows, 0)
        length = tl.load(third + row + 1, row < rows, 0) - first
        longest = tl.max(length).to(tl.int32)
    else:
        first = row.to(tl.int64) * columns
        longest = columns
    signed = tl.zeros((ROWS, BLOCK), tl.float32)
    absolute = tl.zeros((ROWS, BLOCK), tl.float32)
    count = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(tl.program_id(1) * BLOCK, longest, PARTS * BLOCK):
        column = start + tl.arange(0, BLOCK)
        at = first[:, None] + column[None, :]
        if PACKED:
            active = column[None, :] < length[:, None]
            wanted = active
        else:
            active = tl.load(third + at, (row < rows)[:, None] & (column < columns)[None, :], 0) != 0
            # One predicate for eight values keeps the loads vectorised.
            eights = tl.max(tl.reshape(active.to(tl.int32), (ROWS, BLOCK // 8, 8)), 2)
            wanted = tl.reshape(tl.broadcast_to(eights[:, :, None], (ROWS, BLOCK // 8, 8)), (ROWS, BLOCK)) != 0
            wanted = tl.max_constancy(wanted, [1, 8])
        gap = tl.load(student + at, wanted, 0).to(tl.float32) - tl.load(teacher + at, wanted, 0).to(tl.float32)
        gap = tl.where(active, gap, 0)
        signed += gap
        absolute += tl.abs(gap)
        count += active.to(tl.float32)
    place = out + tl.program_id(1) * 3 * rows + row
    tokens = tl.sum(count, 1)
    if PARTS == 1:
        tl.store(place, tl.sum(signed, 1) / tokens, row < rows)
        tl.store(place + rows, -tl.sum(absolute, 1) / tokens, row < rows)
    else:
        tl.store(place, tl.sum(signed, 1), row < rows)
        tl.store(place + rows, tl.sum(absolute, 1), row < rows)
        tl.store(place + 2 * rows, tokens, row < rows)


@triton.jit
def join_kernel(out, rows, PARTS: tl.constexpr):
    own = out + tl.program_id(0)
    place = own + tl.arange(0, PARTS) * 3 * rows
    tokens = tl.sum(tl.load(place + 2 * rows))
    signed, absolute = tl.sum(tl.load(place)), tl.sum(tl.load(place + rows))
    tl.store(own, signed / tokens)
    tl.store(own + rows, -absolute / tokens)


@triton.jit
def gaps_kernel(student, teacher, mask, out, size, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gap = tl.load(student + at, at < size).to(tl.float32) - tl.load(teacher + at, at < size).to(tl.float32)
    tl.store(out + at, tl.where(tl.load(mask + at, at < size) != 0, gap, 0), at < size)


@triton.jit
def logprob_kernel(logits, ids, mask, out, vocab, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    own = logits + row.to(tl.int64) * vocab
    logprob = 0.0
    if tl.load(mask + row) != 0:
        highest = -3.0e38
        total = 0.0
        for start in range(0, vocab, BLOCK):
            column = start + tl.arange(0, BLOCK)
            values = tl.load(own + column, column < vocab, float("-inf")).to(tl.float32)
            higher = tl.maximum(highest, tl.max(values))
            total = total * tl.exp(highest - higher) + tl.sum(tl.exp(values - higher))
            highest = higher
        logprob = tl.load(own + tl.load(ids + row)).to(tl.float32) - highest - tl.log(total)
    tl.store(out + row, logprob)


@triton.jit
def divergence_kernel(student, teacher, ids, out, rows, vocab, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    student += row.to(tl.int64) * vocab
    teacher += row.to(tl.int64) * vocab
    # For each side: its maximum, and its sums of exponentials, of those times its logits, and times the other's.
    s_top, s_sum, s_own, s_other = -3.0e38, 0.0, 0.0, 0.0
    t_top, t_sum, t_own, t_other = -3.0e38, 0.0, 0.0, 0.0
    for start in range(0, vocab, BLOCK):
        column = start + tl.arange(0, BLOCK)
        s = tl.load(student + column, column < vocab, -3.0e4).to(tl.float32)
        t = tl.load(teacher + column, column < vocab, -3.0e4).to(tl.float32)
        s_higher, t_higher = tl.maximum(s_top, tl.max(s)), tl.maximum(t_top, tl.max(t))
        s_factor, t_factor = tl.exp(s_top - s_higher), tl.exp(t_top - t_higher)
        p, q = tl.exp(s - s_higher), tl.exp(t - t_higher)
        s_sum, t_sum = s_sum * s_factor + tl.sum(p), t_sum * t_factor + tl.sum(q)
        s_own, t_own = s_own * s_factor + tl.sum(p * s), t_own * t_factor + tl.sum(q * t)
        s_other, t_other = s_other * s_factor + tl.sum(p * t), t_other * t_factor + tl.sum(q * s)
        s_top, t_top = s_higher, t_higher
    s_log, t_log, chosen = s_top + tl.log(s_sum), t_top + tl.log(t_sum), tl.load(ids + row)
    tl.store(out + row, (s_own - s_other) / s_sum - s_log + t_log)
    tl.store(out + rows + row, (t_own - t_other) / t_sum - t_log + s_log)
    tl.store(out + 2 * rows + row, s_log - s_own / s_sum)
    tl.store(out + 3 * rows + row, t_log - t_own / t_sum)
    tl.store(out + 4 * rows + row, tl.load(student + chosen).to(tl.float32) - s_log)
    tl.store(out + 5 * rows + row, tl.load(teacher + chosen).to(tl.float32) - t_log)


def scorers(student: Tensor, teacher: Tensor, third: Tensor, gaps: bool) -> list[Callable[[], Any]]:
    """`third` is a mask or, for packed values, offsets. A padded row's length must be a multiple of eight."""
    packed = student.dim() == 1
    rows = len(third) - packed
    columns = student.numel() // rows

    def token_gaps(block: int) -> Tensor:
        out = torch.empty_like(student, dtype=torch.float32)
        gaps_kernel[(triton.cdiv(out.numel(), block),)](student, teacher, third, out, out.numel(), block)
        return out

    def scores(tile: int, warps: int) -> tuple[Tensor, Tensor]:
        block = min(tile, max(triton.next_power_of_2(columns), 8))
        parts = 16 if rows < 1024 and columns >= 16 * block else 1
        out = torch.empty(parts * 3, rows, device=student.device)
        grid = (triton.cdiv(rows, tile // block), parts)
        sums_kernel[grid](
            student, teacher, third, out, rows, columns, packed, tile // block, block, parts, num_warps=warps
        )
        if parts > 1:
            join_kernel[(rows,)](out, rows, parts, num_warps=1)
        return out[0], out[1]

    if gaps:
        return [partial(token_gaps, block) for block in (1024, 2048)]
    return [partial(scores, tile, warps) for tile, warps in [(512, 2), (2048, 4), (2048, 8)]]


def logprobs(logits: Tensor, ids: Tensor, mask: Tensor) -> list[Callable[[], Any]]:
    def run(block: int, warps: int) -> Tensor:
        out = torch.empty(len(logits), device=logits.device)
        logprob_kernel[(len(logits),)](logits, ids, mask, out, logits.shape[1], block, num_warps=warps)
        return out

    return [partial(run, block, warps) for block, warps in [(2048, 4), (4096, 4), (8192, 8), (16384, 16)]]


def divergences(student: Tensor, teacher: Tensor, ids: Tensor) -> list[Callable[[], Any]]:
    def run(block: int, warps: int) -> tuple[Tensor, ...]:
        out = torch.empty(6, len(student), device=student.device)
        divergence_kernel[(len(student),)](student, teacher, ids, out, *student.shape, block, num_warps=warps)
        return out.unbind()

    return [partial(run, block, warps) for block, warps in [(512, 1), (2048, 4), (4096, 4), (8192, 8)]]
