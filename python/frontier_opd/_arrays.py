"""Array libraries: how each lends its memory to the native module, and how results return to it.

No library is imported here. If an array is a torch tensor, torch is already in `sys.modules`.
"""

from __future__ import annotations

import sys
from array import array as stdlib_array
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._native import Array, numbers


class SupportsDLPack(Protocol):
    """An array of numpy, torch, CuPy, JAX or any other library that speaks DLPack."""

    def __dlpack_device__(self) -> tuple[int, int]: ...


class SupportsArray(Protocol):
    """Anything that numpy can convert, such as a column of pandas, polars or pyarrow."""

    def __array__(self) -> NDArray[Any]: ...


ArrayLike: TypeAlias = SupportsDLPack | SupportsArray | Sequence["float | ArrayLike | None"]
"""An array of any library, or lists of numbers or of such arrays."""
AnyArray: TypeAlias = Any
"""An `ArrayLike` inside this package, where `library_of` tells at run time which attributes it has."""
OnInvalid: TypeAlias = Literal["raise", "skip"]
Empty: TypeAlias = Callable[[tuple[int, ...], str], tuple[Any, int]]
Route: TypeAlias = tuple[str, str, int, Empty | None, bool]
"""on_invalid, device, the CUDA stream, the allocator of GPU results, and whether the host must wait."""

_DLPACK_CUDA = (2, 13)
_DLPACK_DEFAULT_STREAM = 1


class Library:
    """What a call needs from an array's library. This base class is numpy's, and that of lists."""

    def lend(self, name: str, array: AnyArray, stream: int) -> Array:
        """Describes `array` to the native module, ready for work on `stream` if it is on a GPU."""
        if type(array) is not np.ndarray or not array.dtype.isnative:
            array = self.to_numpy(name, array)
        return Array.from_numpy(name, array, False)

    def to_numpy(self, name: str, array: AnyArray) -> NDArray[Any]:
        """The values on the host. bfloat16 may be widened."""
        self.check_readable(name, array)
        values = np.asarray(array)
        return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("="))

    def check_readable(self, name: str, array: AnyArray) -> None:
        """Refuses an array whose memory does not hold the values that it stands for."""
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{name} is a numpy masked array: pass its data, and its mask inverted as the mask")

    def on_gpu(self, array: AnyArray) -> bool:
        """Whether `array` is on a CUDA device."""
        return False

    def queue(self, array: AnyArray) -> tuple[int, Empty | None]:
        """The current stream of `array`'s GPU, and an allocator that is ordered on it, where they can be had."""
        return 0, None

    def adopt(self, result: NDArray[Any], like: AnyArray) -> Any:
        """`result` as this library's array, on the device of `like`."""
        return result

    def concatenate(self, name: str, rows: Sequence[AnyArray]) -> AnyArray:
        """One-dimensional arrays, end to end."""
        return np.concatenate([self.to_numpy(name, row) for row in rows])


class _Torch(Library):
    """Reads tensors through their pointers, which costs a fraction of DLPack and ignores autograd."""

    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.names = {
            dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if type(dtype) is torch.dtype
        }
        self.dtypes = {name: dtype for dtype, name in self.names.items()}

    def lend(self, name: str, array: AnyArray, stream: int) -> Array:
        if not (array.is_cpu or array.is_cuda):
            raise ValueError(f"{name} is on {array.device}, not the CPU or CUDA")
        if array.layout is not self.torch.strided or array.is_nested:
            raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
        self.check_lendable(name, array)
        strides = array.stride()
        if array.is_neg() or (strides and strides[-1] != 1):
            array = array.detach().resolve_neg().contiguous()
            strides = array.stride()
        ordinal = array.get_device() if array.is_cuda else None
        return Array(name, array, array.data_ptr(), self.names[array.dtype], array.shape, strides, ordinal)

    def to_numpy(self, name: str, array: AnyArray) -> NDArray[Any]:
        self.check_readable(name, array)
        values: NDArray[Any] = (array.float() if array.dtype is self.torch.bfloat16 else array).numpy(force=True)
        return values

    def check_readable(self, name: str, array: AnyArray) -> None:
        # FSDP frees a tensor by shrinking its storage. Views keep their shape, and reading one is a segfault.
        if array.is_nested or array.layout is not self.torch.strided or not (elements := array.numel()):
            return
        if not array.is_contiguous():
            elements = 1 + sum((size - 1) * step for size, step in zip(array.shape, array.stride(), strict=True))
        if (array.storage_offset() + elements) * array.element_size() > array.untyped_storage().nbytes():
            raise ValueError(f"{name} has no memory of its own: its storage was freed or shrunk, as FSDP does")

    def check_lendable(self, name: str, array: AnyArray) -> None:
        """Runs `check_readable`, and also refuses a tensor that only wraps another, such as a DTensor.

        A wrapper's storage starts at address 0. So its `data_ptr()` is just its offset in bytes, which is above 0 for a
        slice.
        """
        self.check_readable(name, array)
        if array.data_ptr() == array.storage_offset() * array.element_size() and array.numel():
            raise ValueError(
                f"{name} is a {type(array).__name__} with no memory of its own: pass the tensor that it wraps, "
                "such as a DTensor's full_tensor()"
            )

    def on_gpu(self, array: AnyArray) -> bool:
        return bool(array.is_cuda)

    def queue(self, array: AnyArray) -> tuple[int, Empty | None]:
        device, allocate, dtypes = array.device, self.torch.empty, self.dtypes

        def empty(shape: tuple[int, ...], dtype: str) -> tuple[Any, int]:
            # The shape is passed by keyword, because torch takes 1.5 times as long to parse it by position.
            result = allocate(size=shape, dtype=dtypes[dtype], device=device)
            return result, result.data_ptr()

        # Triton and torch.compile use this private call too. The public torch.cuda.current_stream takes as long as our
        # kernel does.
        return self.torch._C._cuda_getCurrentRawStream(device.index), empty

    def adopt(self, result: NDArray[Any], like: AnyArray) -> Any:
        tensor = self.torch.from_numpy(result)
        return tensor if like.is_cpu else tensor.to(like.device)

    def concatenate(self, name: str, rows: Sequence[AnyArray]) -> AnyArray:
        if len(devices := {row.device for row in rows}) > 1:
            raise ValueError(f"{name} is on {' and '.join(sorted(map(str, devices)))}: inputs must be on one device")
        for row in rows:
            self.check_readable(name, row)
        with self.torch.no_grad():
            return self.torch.cat(list(rows))


class _CuPy(Library):
    def __init__(self, cupy: Any) -> None:
        self.cupy = cupy

    def lend(self, name: str, array: AnyArray, stream: int) -> Array:
        size = array.dtype.itemsize
        if any(stride < 0 or stride % size for stride in array.strides) or array.strides[-1:] != (size,):
            with array.device:
                array = array.copy(order="C")
        strides = [stride // size for stride in array.strides]
        return Array(name, array, array.data.ptr, array.dtype.name, array.shape, strides, array.device.id)

    def to_numpy(self, name: str, array: AnyArray) -> NDArray[Any]:
        return np.asarray(array.get())

    def on_gpu(self, array: AnyArray) -> bool:
        return True

    def queue(self, array: AnyArray) -> tuple[int, Empty | None]:
        def empty(shape: tuple[int, ...], dtype: str) -> tuple[Any, int]:
            with array.device:
                result = self.cupy.empty(shape, dtype)
            return result, result.data.ptr

        with array.device:
            return self.cupy.cuda.get_current_stream().ptr, empty

    def adopt(self, result: NDArray[Any], like: AnyArray) -> Any:
        with like.device:
            return self.cupy.asarray(result)

    def concatenate(self, name: str, rows: Sequence[AnyArray]) -> AnyArray:
        with rows[0].device:
            return self.cupy.concatenate(list(rows))


class _DLPack(Library):
    """Any other producer. DLPack cannot ask for its stream or its allocator, so calls on a GPU wait."""

    def lend(self, name: str, array: AnyArray, stream: int) -> Array:
        options = {"stream": stream or _DLPACK_DEFAULT_STREAM} if self.on_gpu(array) else {}
        try:
            capsule = array.__dlpack__(max_version=(1, 0), **options)
        except TypeError:  # The standard's way to meet a producer from before DLPack 1.0.
            capsule = array.__dlpack__(**options)
        return Array.from_dlpack(name, capsule)

    def to_numpy(self, name: str, array: AnyArray) -> NDArray[Any]:
        lent = self.lend(name, array, 0)
        data, dtype = lent.read()
        if dtype == "bfloat16":
            return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(lent.shape)
        return np.frombuffer(data, dtype).reshape(lent.shape)

    def on_gpu(self, array: AnyArray) -> bool:
        return array.__dlpack_device__()[0] in _DLPACK_CUDA

    def adopt(self, result: NDArray[Any], like: AnyArray) -> Any:
        if not hasattr(like, "__array_namespace__"):
            return result
        adopted = like.__array_namespace__().asarray(result, device=like.device)
        # JAX rounds float64 to float32 unless told otherwise. If it did, return the exact numpy array instead.
        return adopted if str(adopted.dtype).endswith(result.dtype.name) else result


NUMPY = Library()
DLPACK = _DLPack()
_LIBRARIES: dict[type, Library] = {np.ndarray: NUMPY, list: NUMPY, tuple: NUMPY}


def library_of(array: AnyArray) -> Library:
    """The library that `array` belongs to."""
    library = _LIBRARIES.get(type(array))
    if library is not None:
        return library
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and isinstance(array, torch.Tensor):
        library = _LIBRARIES.get(torch.Tensor) or _LIBRARIES.setdefault(torch.Tensor, _Torch(torch))
    elif cupy is not None and isinstance(array, cupy.ndarray):
        library = _CuPy(cupy)
    else:
        # Arrow's DLPack export refuses lists, strings, bools and nulls; its export to numpy does not.
        is_arrow = hasattr(array, "__arrow_c_array__")
        foreign = hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray) and not is_arrow
        library = DLPACK if foreign else NUMPY
    return _LIBRARIES.setdefault(type(array), library)


def to_numpy(name: str, array: AnyArray) -> NDArray[Any]:
    """The values of any array, on the host."""
    return library_of(array).to_numpy(name, array)


def is_array(values: object) -> bool:
    """Whether `values` is an array of any library, or one of its scalars."""
    return hasattr(values, "__array__") or hasattr(values, "__dlpack__")


def is_list(values: object) -> bool:
    """Whether `values` is a sequence of Python objects, such as a list, a tuple or a column of `datasets`."""
    return isinstance(values, Sequence) and not isinstance(values, (str, bytes, bytearray, memoryview, stdlib_array))


def from_list(name: str, values: AnyArray, dtype: type[np.generic] | None) -> NDArray[Any]:
    """Nested lists as an array. None becomes NaN in floats; with no `dtype`, the values must be integers."""
    leaves = _with_numpy_leaves(name, values)
    try:
        array = np.asarray(leaves, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} is not a regular array of numbers: {error}") from None
    return array.astype(np.int64) if dtype is None and array.size == 0 else array


def _with_numpy_leaves(name: str, values: Any) -> Any:
    """numpy cannot read a tensor that is bfloat16, on a GPU or in autograd, so each array in the lists is converted."""
    if not isinstance(values, (list, tuple)):
        return to_numpy(name, values) if is_array(values) else values
    plain = numbers(values if isinstance(values, list) else list(values))
    return [_with_numpy_leaves(name, value) for value in values] if plain is None else plain


class Call:
    """One call's library, device and stream: those of its first array."""

    __slots__ = ("empty", "library", "like", "stream", "wait")

    def __init__(self, like: AnyArray) -> None:
        self.like = like
        self.library = library = library_of(like)
        self.stream, self.empty = library.queue(like) if library.on_gpu(like) else (0, None)
        self.wait = False

    def lend(self, name: str, array: AnyArray, list_dtype: type[np.generic] | None = None) -> Array:
        """Describes one of the call's inputs. A list becomes `list_dtype`, and goes wherever the others are."""
        if isinstance(array, (list, tuple, range)):
            return Array.from_numpy(name, from_list(name, array, list_dtype), True)
        library = library_of(array)
        if library is NUMPY and type(array) is not np.ndarray and is_list(array):
            return self.lend(name, list(array), list_dtype)
        if library is not self.library and library.on_gpu(array):
            # This array belongs to another GPU library, whose stream and allocator know nothing of this call's work. So
            # it is lent through DLPack, and the call waits for the GPU before it returns.
            self.wait = True
            if isinstance(library, _Torch):
                library.check_lendable(name, array)
                array = array.detach().resolve_neg()
            library = DLPACK
        return library.lend(name, array, self.stream)

    def route(self, on_invalid: str, device: object) -> Route:
        """How the native module is to run the call, once every input is lent."""
        return on_invalid, str(device), self.stream, self.empty, self.wait

    def adopt(self, result: Any) -> Any:
        """A result of the native module as the first array's kind, on its device."""
        return result if self.empty else self.library.adopt(result, self.like)
