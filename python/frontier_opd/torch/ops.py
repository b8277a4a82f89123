"""A `Job` as registered ops, which compile whole and have gradients.

An op takes only tensors and plain values, so a job travels as the flat `Arguments`. The ops `forward` and `backward`
each have two overloads. The default may wait for a GPU. `no_wait` does not, and can be captured in a CUDA graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .._arrays import OnInvalid
from .hidden import Hidden
from .job import Job, loss_plane
from .registry import HAS_WAITING_TAG, define

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Options(NamedTuple):
    """The public functions' arguments that are not tensors."""

    student_temperature: float
    teacher_temperature: float
    on_invalid: OnInvalid
    group: ProcessGroup | None
    chunk_bytes: int | None


class Arguments(NamedTuple):
    """The first arguments of every op here. A side is its logits alone, or its states with a weight."""

    student: Tensor
    student_weight: Tensor | None
    student_bias: Tensor | None
    teacher: Tensor | None
    teacher_weight: Tensor | None
    teacher_bias: Tensor | None
    ids: Tensor | None
    scheduled: Any
    """Both temperatures and beta. torch.compile makes a new graph for each value of a float that an op is given, so
    these are a tensor on the host. A CUDA graph would never read that again, so for `no_wait` they are a list."""
    heads: list[float]
    """Each side's scale and cap, with 0 for no cap."""
    is_mixture: bool
    set_apart: bool
    group_name: str | None
    chunk_bytes: int | None
    skip_invalid: bool


_ARGUMENTS = (
    "Tensor student, Tensor? student_weight, Tensor? student_bias, Tensor? teacher, Tensor? teacher_weight,"
    " Tensor? teacher_bias, Tensor? ids, {scheduled} scheduled, float[] heads, bool is_mixture, bool set_apart,"
    " str? group_name, int? chunk_bytes, bool skip_invalid"
)
_COUNT = len(Arguments._fields)
_STUDENT_TENSORS = 3


def planes(
    student: Tensor | Hidden,
    teacher: Tensor | Hidden | None,
    ids: Tensor | None,
    mask: Tensor | None,
    options: Options,
    *,
    beta: float = 1.0,
    set_apart: bool = False,
) -> Tensor:
    """The results of the pass that these arguments call for, differentiable in the student."""
    is_plain = isinstance(student, Tensor) and not isinstance(teacher, Hidden) and options.group is None
    has_one_id = ids is None or ids.dim() < len(student.shape)
    is_native = is_plain and has_one_id and not 0 < beta < 1
    scheduled = [options.student_temperature, options.teacher_temperature, beta]
    waits = not (is_native and skips_invalid(options.on_invalid) and _are_constants(scheduled))
    op = torch.ops.frontier_opd.forward.default if waits else torch.ops.frontier_opd.forward.no_wait
    results: Tensor = op(*_flatten(student, teacher, ids, options, beta, set_apart, waits), mask)[0]
    return results


def loss(
    student: Hidden, teacher: Tensor | Hidden, mask: Tensor, token_weights: Tensor, beta: float, options: Options
) -> Tensor:
    """The weighted sum of the divergence. Its gradients are taken at once, while each chunk's logits are at hand."""
    arguments = _flatten(student, teacher, None, options, beta, set_apart=False, waits=True)
    wanted = [
        torch.is_grad_enabled() and tensor is not None and tensor.requires_grad
        for tensor in (student.states, student.weight, student.bias)
    ]
    total: Tensor = torch.ops.frontier_opd.loss(*arguments, mask, token_weights, wanted)[0]
    return total


def skips_invalid(on_invalid: OnInvalid) -> bool:
    """Checks the argument `on_invalid`."""
    if on_invalid not in ("raise", "skip"):
        raise ValueError(f"on_invalid is 'raise' or 'skip', not {on_invalid!r}")
    return on_invalid == "skip"


def _flatten(
    student: Tensor | Hidden,
    teacher: Tensor | Hidden | None,
    ids: Tensor | None,
    options: Options,
    beta: float,
    set_apart: bool,
    waits: bool,
) -> list[Any]:
    """The values of `Arguments`, in order."""
    student_tensors, student_head = _flatten_side(student)
    teacher_tensors, teacher_head = _flatten_side(teacher)
    for tensor in student_tensors:
        # torch would take the derivative to be 0.
        if tensor is not None and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
            raise NotImplementedError("frontier_opd's ops have no forward-mode derivative")
    if options.chunk_bytes is not None and options.chunk_bytes <= 0:
        raise ValueError(f"chunk_bytes must be positive, not {options.chunk_bytes}")
    scheduled = [options.student_temperature, options.teacher_temperature, beta]
    return [
        *student_tensors,
        *(None if tensor is None else tensor.detach() for tensor in teacher_tensors),
        ids,
        _as_tensor(scheduled) if waits else scheduled,
        student_head + teacher_head,
        True if 0 < beta < 1 else False,  # noqa: SIM210 - under torch.compile, only a branch gives a plain bool.
        set_apart,
        None if options.group is None else options.group.group_name,
        options.chunk_bytes,
        skips_invalid(options.on_invalid),
    ]


def _flatten_side(side: Tensor | Hidden | None) -> tuple[list[Tensor | None], list[float]]:
    if isinstance(side, Hidden):
        return [side.states, side.weight, side.bias], [side.scale, side.softcap or 0.0]
    return [side, None, None], [1.0, 0.0]


def _are_constants(numbers: list[float]) -> bool:
    """Whether these are fixed for the graph that is being compiled, if any."""
    if not torch.compiler.is_compiling():
        return True
    if not HAS_WAITING_TAG:
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # Slow to import, unless compiling.

    return all(has_static_value(number) for number in numbers)


def _as_tensor(numbers: list[float]) -> Tensor:
    # A product with a tensor is what torch.compile can do with a float without fixing its value.
    one = torch.ones((), dtype=torch.float64, device="cpu")
    return torch.stack([one * number for number in numbers])


def _job(flat: Sequence[Any], is_fake: bool = False) -> Job:
    """The job that the first of an op's arguments describe. A fake tensor has no values to read."""
    given = Arguments(*flat[:_COUNT])
    student_temperature, teacher_temperature, beta = (1.0, 1.0, 0.5) if is_fake else map(float, given.scheduled)

    def side(values: Any, weight: Tensor | None, bias: Tensor | None, scale: float, softcap: float) -> Any:
        return values if weight is None else Hidden(values, weight, bias, scale, softcap or None)

    return Job(
        side(given.student, given.student_weight, given.student_bias, *given.heads[:2]),
        side(given.teacher, given.teacher_weight, given.teacher_bias, *given.heads[2:]),
        given.ids,
        (student_temperature, teacher_temperature),
        beta if given.is_mixture else None,
        given.set_apart,
        given.group_name,
        given.chunk_bytes,
        given.skip_invalid,
    )


def _or_empty(tensors: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    """An op cannot return None."""
    return tuple(like.new_empty(0, dtype=torch.float32) if tensor is None else tensor for tensor in tensors)


def _fake_gradients(flat: Sequence[Any], wanted: Sequence[bool]) -> tuple[Tensor, ...]:
    """A gradient of logits has their type, and those of a `Hidden` are float32."""
    dtype = flat[0].dtype if Arguments(*flat[:_COUNT]).student_weight is None else torch.float32
    each = zip(flat[:_STUDENT_TENSORS], wanted, strict=True)
    return _or_empty([tensor.new_empty(tensor.shape, dtype=dtype) if want else None for tensor, want in each], flat[0])


def _no_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError("frontier_opd's ops have no second derivative")


# The op `forward` takes the mask, and returns the results and the notes.


def _run_forward(*flat: Any) -> tuple[Tensor, Tensor]:
    return _job(flat).forward(flat[_COUNT])


def _fake_forward(*flat: Any) -> tuple[Tensor, ...]:
    job = _job(flat, is_fake=True)
    return tuple(flat[0].new_empty((count, *job.shape), dtype=torch.float32) for count in job.plane_counts)


def _save_forward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    # The notes say which tokens were masked, so the caller may change the mask and the results in place.
    tensors = [_savable(value) if isinstance(value, Tensor) else None for value in inputs[:_COUNT]]
    ctx.save_for_backward(*tensors, output[1])
    ctx.others = [None if isinstance(value, Tensor) else value for value in inputs[:_COUNT]]


def _savable(tensor: Tensor) -> Tensor:
    """torch cannot tell when a tensor from inference mode is overwritten, so the backward pass gets a copy."""
    return tensor.clone() if tensor.is_inference() else tensor


def _differentiate_forward(overload: str, ctx: Any, weights: Tensor | None, _: Tensor | None) -> tuple[Any, ...]:
    if weights is None:
        return (None,) * (_COUNT + 1)
    *tensors, notes = ctx.saved_tensors
    flat = [other if tensor is None else tensor for tensor, other in zip(tensors, ctx.others, strict=True)]
    wanted = list(ctx.needs_input_grad[:_STUDENT_TENSORS])
    gradients = getattr(torch.ops.frontier_opd.backward, overload)(*flat, notes, weights, wanted)
    of_student = [gradient if want else None for gradient, want in zip(gradients, wanted, strict=True)]
    return *of_student, *[None] * (_COUNT + 1 - _STUDENT_TENSORS)


# The op `backward` takes the notes, the weights and which gradients are wanted, and returns those.


def _run_backward(*flat: Any) -> tuple[Tensor, ...]:
    return _or_empty(_job(flat).backward(*flat[_COUNT:]), flat[0])


# The op `loss` takes the mask, the tokens' weights and which gradients are wanted. It returns the loss and those.


def _run_loss(*flat: Any) -> tuple[Tensor, ...]:
    mask, token_weights, wanted = flat[_COUNT:]
    beta = float(Arguments(*flat[:_COUNT]).scheduled[-1])
    return _or_empty(_job(flat).loss(mask, token_weights, loss_plane(beta), wanted), flat[0])


def _fake_loss(*flat: Any) -> tuple[Tensor, ...]:
    return flat[0].new_empty((), dtype=torch.float32), *_fake_gradients(flat, flat[-1])


def _save_loss(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:])
    ctx.wanted = inputs[-1]


def _differentiate_loss(ctx: Any, by_loss: Tensor | None, *by_gradients: Tensor | None) -> tuple[Any, ...]:
    if by_loss is None or any(weight is not None for weight in by_gradients):
        _no_second_derivative()
    # The gradients are float32 until autograd casts them, so a loss scale reaches them before they are rounded.
    each = zip(ctx.saved_tensors, ctx.wanted, strict=True)
    return *(gradient * by_loss if want else None for gradient, want in each), *[None] * _COUNT


def _register() -> None:
    gradients = "Tensor, Tensor, Tensor"
    for overload, suffix, scheduled in [("default", "", "Tensor"), ("no_wait", ".no_wait", "float[]")]:
        arguments, waits = _ARGUMENTS.format(scheduled=scheduled), overload == "default"
        schema = f"({arguments}, Tensor? mask) -> (Tensor, Tensor)"
        define(f"forward{suffix}", schema, _run_forward, _fake_forward, waits=waits)
        differentiate = partial(_differentiate_forward, overload)
        torch.library.register_autograd(f"frontier_opd::forward{suffix}", differentiate, setup_context=_save_forward)

        schema = f"({arguments}, Tensor notes, Tensor weights, bool[] wanted) -> ({gradients})"
        define(f"backward{suffix}", schema, _run_backward, lambda *flat: _fake_gradients(flat, flat[-1]), waits=waits)
        torch.library.register_autograd(f"frontier_opd::backward{suffix}", _no_second_derivative)

    arguments = _ARGUMENTS.format(scheduled="Tensor")
    schema = f"({arguments}, Tensor mask, Tensor token_weights, bool[] wanted) -> (Tensor, {gradients})"
    define("loss", schema, _run_loss, _fake_loss)
    torch.library.register_autograd("frontier_opd::loss", _differentiate_loss, setup_context=_save_loss)


_register()
