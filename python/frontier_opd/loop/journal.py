"""The record of all that a run has paid for: a list of events, and its copy on disk.

Each event is a dict, and a line of JSON in the file. Its "event" is one of these:

    response    a model's response, with the state, observation and student's prompt before it
    logp        a model's log-probs of one response
    step        the environment's answer to the last response
    stop        a replay failed, so the episode ends here
    frontier    the rollouts are over, and these states were chosen

Events are only ever appended, and any number of the first ones make a sound run. So an interruption needs no
tidying up: the next run applies the events that are there.
"""

from __future__ import annotations

import dataclasses
import io
import json
import os
from collections.abc import Sequence

from .plain import Row
from .protocols import Response

_RESPONSE_FIELDS = [field.name for field in dataclasses.fields(Response)]
_ENCODER = json.JSONEncoder(
    separators=(",", ":"), default=lambda response: {name: getattr(response, name) for name in _RESPONSE_FIELDS}
)


class Journal:
    """The events of one run. Those in memory may be ahead of the file's, as when the disk was full."""

    def __init__(self) -> None:
        self.events: list[Row] = []
        self.file: io.FileIO | None = None

    def attach(self, file: io.FileIO) -> list[Row]:
        """Write the events to `file`, now and from here on. Return any later ones that another process left there."""
        file.seek(0)
        saved = file.readall()
        saved = saved[: saved.rfind(b"\n") + 1]  # A kill or a full disk can cut the last line short.
        known = _encode(self.events)
        if not (saved.startswith(known) or known.startswith(saved)):
            raise FileExistsError(f"{file.name} is from another run, and this loop has played turns of its own")
        unknown = enumerate(saved[len(known) :].splitlines(), len(self.events) + 1)
        events = [_decode(line, f"{file.name}, line {number}") for number, line in unknown]
        file.truncate(len(saved))
        _write(file, known[len(saved) :])
        self.file = file
        return events

    def add(self, events: Sequence[Row]) -> None:
        """Append `events`. From here on they outlive the process."""
        self.events.extend(events)
        if self.file is not None:
            _write(self.file, _encode(events))

    def sync(self) -> None:
        """Wait for the disk, so that the events outlive the machine too."""
        if self.file is not None:
            os.fsync(self.file.fileno())


def _encode(events: Sequence[Row]) -> bytes:
    return "".join(f"{_ENCODER.encode(event)}\n" for event in events).encode()


def _decode(line: bytes, place: str) -> Row:
    try:
        event: Row = json.loads(line)
        if event["event"] == "response":
            event["response"] = Response(**event["response"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{place} is damaged ({error}). Delete it and all later lines to resume from there") from None
    return event


def _write(file: io.FileIO, data: bytes) -> None:
    try:
        while data:
            data = data[file.write(data) :]
    except OSError as error:
        error.filename = file.name
        raise
