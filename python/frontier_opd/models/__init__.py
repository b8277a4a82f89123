"""Ready students and teachers for the loop: `TransformersModel` and `VllmModel`, each behind its extra.

Both are a `base.TokenModel`, which turns the loop's contexts into token ids and back. It relies on `messages` for the
conversation, `template` for the prompt, `ends` for where a response stops, `text` for the tokenizer, and `passes` to
find the turns that one forward pass can score.

`transformers` runs a model in this process, with `network`, `batch`, `cache` and `sampler`. `vllm` asks a server,
through `client`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .messages import chat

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
