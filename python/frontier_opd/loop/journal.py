"""The record of all that a run has paid for: a list of events, and its copy on disk, a line of JSON each.

Events are only ever appended, and any number of the first ones make a sound run. So an interruption needs no
tidying up: the next run applies the events that are there. An episode is named by its number, with the rollouts first.
"""

from __future__ import annotations

import dataclasses
import io
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from .protocols import Response, Role
from .rows import Form, Id, Row

Cause = Literal["error", "timeout", "context_full", "replay"]
"""Why an episode was cut short: a call raised, a call hung, a context did not fit, or a replay went another way."""


@dataclass
class Responded:
    """A model gave an episode's next response."""

    episode: int
    state: Id
    """The state in which the turn started."""
    observation: str | None
    form: Form
    prompt: tuple[int, list[int]] | None
    """The student's prompt: the number of tokens that it shares with the previous turn's, and the rest."""
    response: Response
    scored: bool
    """The response brought valid log-probs of its own model's."""


@dataclass
class GaveLogProbs:
    """A model scored the response at `index` of an episode's turns."""

    episode: int
    index: int
    role: Role
    values: list[float]


@dataclass
class Measured:
    """The mean reverse KL or entropy of a response was computed, for `Options.rank_by`."""

    episode: int
    index: int
    value: float | None


@dataclass
class Stepped:
    """The environment answered an episode's last response. The fields are those of `Step`."""

    episode: int
    state: Id
    """The state that the action led to."""
    legal: bool
    done: bool
    replayable: bool
    reward: float | None = None
    success: bool | None = None
    info: Row | None = None


@dataclass
class Stopped:
    """An episode was cut short, and keeps only its first `keep` turns."""

    episode: int
    keep: int
    reason: str
    cause: Cause = "replay"


@dataclass
class Selected:
    """The rollouts are over, and these rows are the frontier."""

    states: list[Row]


@dataclass
class ReadTokens:
    """A model's `tokens_read` rose by this much."""

    role: Role
    tokens: int


EpisodeEvent = Responded | GaveLogProbs | Measured | Stepped | Stopped
Event = EpisodeEvent | Selected | ReadTokens

# By the "event" of a line.
_TYPES: dict[str, type[Event]] = {
    "response": Responded,
    "logp": GaveLogProbs,
    "measure": Measured,
    "step": Stepped,
    "stop": Stopped,
    "frontier": Selected,
    "read": ReadTokens,
}
_NAMES = {kind: name for name, kind in _TYPES.items()}
_RESPONSE_FIELDS = [field.name for field in dataclasses.fields(Response) if field.name != "logits"]
_ENCODER = json.JSONEncoder(
    separators=(",", ":"), default=lambda response: {name: getattr(response, name) for name in _RESPONSE_FIELDS}
)


class Journal:
    """The events of one run. Those in memory may be ahead of the file's, as when the disk was full."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.file: io.FileIO | None = None

    def attach(self, file: io.FileIO) -> list[Event]:
        """Write the events to `file`, now and from here on. Return any later ones that another process left there."""
        file.seek(0)
        text = file.readall()
        text = text[: text.rfind(b"\n") + 1]  # A kill or a full disk can cut the last line short.
        saved = [_decode(line, f"{file.name}, line {number}") for number, line in enumerate(text.splitlines(), 1)]
        common = min(len(saved), len(self.events))
        # They are compared as text, because a NaN is not equal to itself.
        if _encode(saved[:common]) != _encode(self.events[:common]):
            raise FileExistsError(f"{file.name} is from another run, and this loop has played turns of its own")
        file.truncate(len(text))
        _write(file, _encode(self.events[common:]))
        self.file = file
        return saved[common:]

    def add(self, events: Sequence[Event]) -> None:
        """Append `events`. From here on they outlive the process."""
        self.events.extend(events)
        # A write that fails may leave half a line, and nothing must follow that.
        file, self.file = self.file, None
        if file is not None:
            _write(file, _encode(events))
        self.file = file

    def sync(self) -> None:
        """Wait for the disk, so that the events outlive the machine too."""
        if (file := self.file) is not None:
            os.fsync(file.fileno())


def _encode(events: Sequence[Event]) -> bytes:
    lines = (_ENCODER.encode({"event": _NAMES[type(event)], **vars(event)}) for event in events)
    return "".join(f"{line}\n" for line in lines).encode()


def _decode(line: bytes, place: str) -> Event:
    try:
        fields: dict[str, Any] = json.loads(line)
        if "response" in fields:
            fields["response"] = Response(**fields["response"])
        return _TYPES[fields.pop("event")](**fields)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{place} is damaged ({error}). Delete it and all later lines to resume from there") from None


def _write(file: io.FileIO, data: bytes) -> None:
    try:
        while data:
            data = data[file.write(data) :]
    except OSError as error:
        error.filename = file.name
        raise
