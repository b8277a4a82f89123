"""Records as lines of JSON, for the native readers and writer."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from ._arrays import is_array, is_list, to_numpy
from ._columns import LABELS, field_of, refuse_rounded

_LARGEST_UNREAD_ARRAY = 1 << 16


def lines(records: Iterable[Any], place: str, labels: Collection[str] = LABELS, *, whole: bool = True) -> Iterator[str]:
    """A line for each record. Values may be arrays and tensors, and every float reads back as the same number.

    Args:
        records: Dicts.
        place: Goes before a record's number in messages.
        labels: The fields that hold ids, which a narrow float must not have rounded.
        whole: False if the lines are only to be scored. A value that JSON cannot hold then becomes its type's name.
    """
    convert, has_arrays = _plain if whole else _plain_or_named, False

    def default(value: Any) -> Any:
        nonlocal has_arrays
        has_arrays = True
        return convert(value)

    encode = json.JSONEncoder(default=default, skipkeys=not whole).encode
    for number, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise TypeError(f"{place} {number} must be a dict, not {type(record).__name__}")
        try:
            has_arrays = False
            line = encode(record)
            # Only an array or a tensor can have a float type narrow enough to have rounded an id.
            for name in labels if has_arrays else ():
                if hasattr(value := field_of(record, name), "dtype"):
                    refuse_rounded(name, value)
            yield line + "\n"
        except TypeError as error:
            raise TypeError(f"{place} {number}: {error}") from None
        except ValueError as error:
            raise ValueError(f"{place} {number}: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if is_array(value):
        return to_numpy("a value", value).tolist()
    if is_list(value):
        return list(value)
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


def _plain_or_named(value: Any) -> Any:
    """Trainers' records also hold images, handles and tensors such as pixel values, none of which is scored."""
    shape = getattr(value, "shape", ())
    is_bulk = sum(length > 1 for length in shape) > 1 and math.prod(shape) > _LARGEST_UNREAD_ARRAY
    if not is_bulk and (isinstance(value, Mapping) or is_array(value) or is_list(value)):
        return _plain(value)
    return {"type": type(value).__name__}
