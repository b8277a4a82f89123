"""Reading and checking rollouts and trials, from files or from memory, with the command's own readers."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from . import _native
from ._accept import Origin, Trial
from ._arrays import OnInvalid
from ._columns import count
from ._inputs import Allowed, Data, Path, Paths, Reading, inputs
from ._table import Rollouts, Tokens, parsed_records


@dataclass(frozen=True, slots=True)
class Finding:
    """One kind of thing that is wrong with the data, or worth knowing."""

    kind: str
    """Such as "shifted_teacher"."""
    fault: bool
    """True if the data should not be trained on, and false for a note."""
    allowed: bool
    """True for what would be a fault if it had not been allowed."""
    title: str
    count: int
    unit: str
    """What `count` counts, such as "response"."""
    places: list[str]
    """The first few, each with its place and particulars."""
    advice: str


@dataclass(frozen=True, slots=True)
class Checked:
    """What `check` found. It is true if the data passed, and prints as the command's report."""

    passed: bool
    responses: int
    tokens: int
    trials: int
    findings: list[Finding]
    """Faults, and then notes."""
    text: str = field(repr=False)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return self.text


def read_rollouts(
    data: Data,
    *,
    needs: Literal["scores", "ids", "states"] = "states",
    fields: Mapping[str, str] | None = None,
    meta: Paths = (),
    single_task: bool = False,
    assume_eligible: bool = False,
    on_invalid: OnInvalid = "raise",
    allow_suspect: Allowed = False,
    keep_records: bool = False,
    keep_tokens: bool = False,
) -> Rollouts:
    """Reads and scores rollouts, from memory or in any format that the command reads.

    Args:
        data: A file; a list of dicts; a dict of columns, or of arrays as in an npz file; a table with an Arrow stream,
            such as a DataFrame or a `datasets.Dataset`; or a list of files and tables, which are read as one batch.
        needs: What every response must have: log-probs alone ("scores"), also task, trajectory and turn
            ("ids"), or also a state and both flags ("states"). States and flags are read only for the last.
        fields: Your own names, such as `{"mask": "action_mask", "turn": "eid.step"}`. "" says there is none.
        meta: For each safetensors or npz file, JSON Lines with the other fields of its responses.
        single_task: Gives the task 0 to records that have none.
        assume_eligible: Takes `valid_actions` and `replayable_prefix` as true where they are not given.
        on_invalid: "skip" gives an invalid response its status instead of raising.
        allow_suspect: Goes on in spite of the faults that the guard stops on: all of them if True, or those named, as
            in `["shifted_teacher"]`. They are not looked for when only scores are needed.
        keep_records: Fills `Rollouts.records`, from which `Judged.pool` makes its rows.
        keep_tokens: Fills `Rollouts.tokens`. Every response must then have one of `token_ids` for each log-prob.
            Without either, memory does not grow with the tokens.

    Raises:
        ValueError: The data is bad. The message names the file and the line, or the row.
        OSError: A file cannot be read.
    """
    reading = Reading(
        needs=needs,
        fields=dict(fields or {}),
        meta=_listed(meta),
        single_task=single_task,
        assume_eligible=assume_eligible,
        on_invalid=on_invalid,
        allow_suspect=allow_suspect,
        keep_records=keep_records,
        keep_tokens=keep_tokens,
    )
    table, records, tokens = _native.Table.read(inputs(data, "rollouts", reading), reading)
    return Rollouts(Origin(table, reading), parsed_records(records, reading), Tokens(**tokens) if keep_tokens else None)


def read_trials(
    data: Data,
    *,
    fields: Mapping[str, str] | None = None,
    single_task: bool = False,
    on_invalid: OnInvalid = "raise",
    allow_suspect: Allowed = False,
    keep_records: bool = False,
) -> list[Trial]:
    """Reads trials and scores their responses, for `accept_trials`. `Rollouts.accept` does both in one call.

    `keep_records` fills `Trial.bridge_records`. The other arguments and the errors are those of `read_rollouts`.
    """
    reading = Reading(
        needs="ids",
        fields=dict(fields or {}),
        single_task=single_task,
        on_invalid=on_invalid,
        allow_suspect=allow_suspect,
        keep_records=keep_records,
    )
    origin = Origin(_native.Table.read_trials(inputs(data, "trials", reading), reading), reading)
    trials = []
    for index, found in enumerate(origin.table.trials()):
        trials.append(Trial(bridge_records=parsed_records(found.pop("bridge_records"), reading), **found))
        object.__setattr__(trials[-1], "_origin", (origin, index))  # A Trial is frozen.
    return trials


def check(
    rollouts: Data,
    trials: Data = (),
    *,
    fields: Mapping[str, str] | None = None,
    meta: Paths = (),
    single_task: bool = False,
    assume_eligible: bool = False,
    on_invalid: OnInvalid = "raise",
    allow_suspect: Allowed = False,
    continuation_horizon: int = 3,
    bridge_horizon: int | None = None,
) -> Checked:
    """`frontier-opd check`: reads the data once, and lists each kind of finding with its first places.

    Bad data is a finding, not an exception. `on_invalid="skip"` makes invalid values a note. The horizons
    decide which visits are eligible and which trials fit; the other arguments are those of `read_rollouts`.
    """
    reading = Reading(
        fields=dict(fields or {}),
        meta=_listed(meta),
        single_task=single_task,
        assume_eligible=assume_eligible,
        on_invalid=on_invalid,
        allow_suspect=allow_suspect,
    )
    longest = None if bridge_horizon is None else count("bridge_horizon", bridge_horizon)
    horizon = count("continuation_horizon", continuation_horizon)
    given = inputs(rollouts, "rollouts", reading), inputs(trials, "trials", reading)
    report, text = _native.check(*given, reading, horizon, longest)
    found = json.loads(report)
    found["findings"] = [Finding(**finding) for finding in found["findings"]]
    return Checked(**found, text=text)


def _listed(paths: Paths) -> list[Path]:
    return [paths] if isinstance(paths, (str, os.PathLike)) else list(paths)
