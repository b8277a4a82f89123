"""Ready students and teachers for the loop: `TransformersModel` and `VllmModel`, each behind its extra.

`text` goes between messages, text and token ids, `passes` finds the requests that one forward pass can score, and
`base` makes a `Model` of those two and a backend, which is `transformers` or `vllm`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .text import chat

if TYPE_CHECKING:
    from .transformers import TransformersModel
    from .vllm import VllmModel

__all__ = ["TransformersModel", "VllmModel", "chat"]

_EXTRAS = {"TransformersModel": "transformers", "VllmModel": "vllm"}


def __getattr__(name: str) -> Any:
    """Import a backend when it is asked for, so that neither needs the other's packages."""
    if name not in _EXTRAS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module(f".{_EXTRAS[name]}", __name__), name)
    except ModuleNotFoundError as error:
        raise ImportError(f"{name} needs {error.name}: install frontier-opd[{_EXTRAS[name]}]") from error
