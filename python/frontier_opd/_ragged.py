"""Responses of differing lengths, as lists of rows or as torch nested tensors, packed for scoring."""

from __future__ import annotations

import sys
from collections.abc import Callable
from itertools import accumulate, chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._arrays import DLPACK, NUMPY, AnyArray, from_list, is_list, library_of, to_numpy


class Packed(NamedTuple):
    """Student, teacher and mask, each end to end, and the way back to the input's layout."""

    arrays: list[AnyArray]
    offsets: AnyArray
    unpack: Callable[[Any], Any]


def is_ragged(array: AnyArray) -> bool:
    """Whether `array` holds its rows apart: a list of rows, a column of lists or a nested tensor."""
    if array is None:
        return False
    if isinstance(array, (list, tuple)):
        first = array[0] if array else ()
        return isinstance(first, (list, tuple)) or getattr(first, "ndim", library_of(first) is DLPACK) > 0
    if library_of(array) is NUMPY:
        if type(array) is not np.ndarray and is_list(array):
            return is_ragged(list(islice(array, 1)))
        return bool(np.asarray(array).dtype.hasobject)
    return getattr(array, "is_nested", False) is True


def pack(student: AnyArray, teacher: AnyArray, mask: AnyArray, wait: bool) -> Packed | None:
    """Packs the inputs if the student or the teacher is ragged. `wait` allows a wait for the GPU."""
    if packed := _pack_jagged([student, teacher] if mask is None else [student, teacher, mask], wait):
        return packed
    # If only the mask is a list of rows, it can be used with the padded log-probs. Packing would copy those.
    if not (is_ragged(student) or is_ragged(teacher)):
        return None
    sides, lengths = matching_rows(student, teacher, mask)
    offsets = list(accumulate(lengths, initial=0))

    def unpack(values: Any) -> Any:
        if not is_ragged(student) or (len(set(lengths)) == 1 and isinstance(sides["student_logp"][0], (list, tuple))):
            return values.reshape((len(lengths), max(lengths, default=0)))
        rows = [values[start:end] for start, end in pairwise(offsets)]
        if getattr(student, "is_nested", False):
            return sys.modules["torch"].nested.nested_tensor(rows, layout=student.layout)
        return rows

    return Packed([_concatenate(name, rows) for name, rows in sides.items()], offsets, unpack)


def matching_rows(student: AnyArray, teacher: AnyArray, mask: AnyArray) -> tuple[dict[str, list[Any]], list[int]]:
    """Each input's rows under its field's name, and their lengths, which must be the same for all."""
    inputs = {"student_logp": student, "teacher_logp": teacher} | ({} if mask is None else {"mask": mask})
    sides = {name: rows_of(name, array) for name, array in inputs.items()}
    lengths = {name: _lengths(name, rows) for name, rows in sides.items()}
    for name, found in lengths.items():
        check_lengths(name, found, lengths["student_logp"])
    return sides, lengths["student_logp"]


def offsets_of(lengths: AnyArray) -> NDArray[np.int64]:
    """The offsets of packed responses that have these lengths."""
    counts = _on_host("lengths", lengths)
    if counts.ndim != 1 or counts.dtype.kind not in "iu":
        raise TypeError("lengths must hold one integer a response")
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, dtype=np.int64, out=offsets[1:])
    return offsets


def packed_spans(spans: AnyArray, offsets: AnyArray) -> list[tuple[int, int, int]]:
    """Spans of ragged rows, as spans of the one row that those are packed into."""
    triples, starts = _on_host("spans", spans), _on_host("offsets", offsets).tolist()
    if triples.size and (triples.shape[-1:] != (3,) or triples.ndim > 2 or triples.dtype.kind not in "iu"):
        raise TypeError("spans must hold three integers a response: row, start and end")
    moved = []
    for response, (row, start, end) in enumerate(triples.reshape(-1, 3).tolist()):
        length = starts[row + 1] - starts[row] if 0 <= row < len(starts) - 1 else None
        if length is None or not 0 <= start <= end <= length:
            room = f"{len(starts) - 1} rows" if length is None else f"a row of {length} tokens"
            raise ValueError(f"response {response}: span {row, start, end} does not fit {room}")
        moved.append((0, starts[row] + start, starts[row] + end))
    return moved


def _on_host(name: str, integers: AnyArray) -> NDArray[Any]:
    return from_list(name, integers, None) if isinstance(integers, (list, tuple)) else to_numpy(name, integers)


def _pack_jagged(inputs: list[Any], wait: bool) -> Packed | None:
    """The values and offsets of jagged tensors of numbers whose rows lie end to end, with no copy.

    Returns None for any other inputs. It also returns None if the tensors' row lengths differ, so that `pack` takes its
    slow path, whose error names the row.

    This reads a jagged tensor's private fields, since each of its methods goes through torch's dispatch in Python, and
    takes longer than a whole call of ours.
    """
    for tensor in inputs:
        if not hasattr(tensor, "_ragged_idx") or tensor._lengths is not None or tensor._values.ndim != 1:
            return None
    torch, values, own_offsets = sys.modules["torch"], [tensor._values for tensor in inputs], inputs[0]._offsets
    offsets = own_offsets
    for other in inputs[1:]:
        if other._values.shape != values[0].shape:
            return None
        if (theirs := other._offsets) is own_offsets:
            continue
        if (theirs.shape, theirs.device) != (offsets.shape, offsets.device):
            return None
        if offsets.is_cuda and not wait:
            # Comparing the offsets on the host would wait for the GPU. So each offset that differs is set to -1, and
            # the kernel reports the responses on both sides of it as bad_layout.
            offsets = torch.where(offsets == theirs, offsets, -1)
        elif not torch.equal(offsets, theirs):
            return None
    return Packed(values, offsets, lambda gaps: torch.nested.nested_tensor_from_jagged(gaps, own_offsets))


def rows_of(name: str, array: AnyArray) -> list[Any]:
    """The rows, as lists or as arrays of a library that can concatenate them."""
    if not is_list(array):
        if library_of(array) in (NUMPY, DLPACK):
            array = to_numpy(name, array)
        if array.ndim == 0:
            raise TypeError(f"{name} must hold one row a response")
        library_of(array).check_readable(name, array)
        return list(array.unbind() if hasattr(array, "unbind") else array)
    return [to_numpy(name, row) if library_of(row) is DLPACK else row for row in array]


def _lengths(name: str, rows: list[Any]) -> list[int]:
    lengths = []
    for response, row in enumerate(rows):
        if isinstance(row, (list, tuple)):
            shape = (len(row), len(row[0])) if row and is_ragged(row) else (len(row),)
        else:
            shape = tuple(getattr(row, "shape", ()))
        if len(shape) != 1:
            found = f"has shape {list(shape)}" if shape else f"is {row!r}"
            raise ValueError(f"response {response}: {name} must be one row of numbers, but {found}")
        lengths.append(shape[0])
    return lengths


def check_lengths(name: str, found: list[int], expected: list[int]) -> None:
    """Refuses rows that are not as many and as long as the student's."""
    if len(found) != len(expected):
        raise ValueError(f"{name} has {len(found)} responses, but student_logp has {len(expected)}")
    for response, (length, student) in enumerate(zip(found, expected, strict=True)):
        if length != student:
            raise ValueError(f"response {response}: {name} has {length} tokens, but student_logp has {student}")


def _concatenate(name: str, rows: list[Any]) -> AnyArray:
    if all(isinstance(row, (list, tuple)) for row in rows):
        return list(chain.from_iterable(rows))
    libraries = {library_of(row) for row in rows}
    if len(libraries) > 1 and any(library_of(row).on_gpu(row) for row in rows):
        raise ValueError(f"{name} mixes arrays on a GPU with rows of another kind")
    if len(libraries) == 1 and (library := libraries.pop()) is not NUMPY:
        return library.concatenate(name, rows)
    arrays = [row if isinstance(row, (list, tuple)) else to_numpy(name, row) for row in rows]
    plain = [isinstance(row, np.ndarray) and not row.dtype.hasobject for row in arrays]
    return np.concatenate(
        [row if ok else from_list(name, row, np.float64) for row, ok in zip(arrays, plain, strict=True)]
    )
