"""The package's own exceptions and warning. Other bad input raises ValueError or TypeError."""

import sys
import warnings


class InvalidResponseError(ValueError):
    """An active value cannot be a log-prob, or an active row of logits gives none.

    `response` and `token` count from 0, masked tokens included. `side` is "student" or "teacher",
    or None from `token_logprobs`, which sees one model only.
    """

    def __init__(self, message: str, response: int, token: int, side: str | None) -> None:
        super().__init__(message, response, token, side)
        self.response = response
        self.token = token
        self.side = side

    def __str__(self) -> str:
        return str(self.args[0])


class DeviceError(RuntimeError):
    """A GPU is absent, out of memory or has failed."""


class DataWarning(UserWarning):
    """The data can be used, but looks wrong: a batch that is 0 throughout, say."""


def warn(message: str) -> None:
    """Gives a `DataWarning` that points at the first caller outside this package. The native module calls it."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DataWarning, stacklevel=level)
