"""Takes lines of the rollouts and trials files through scoring, selection and acceptance."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from .. import (
    PoolEntry,
    Rollouts,
    Scores,
    Trial,
    accept_trials,
    check,
    response_scores,
    save_records,
    state_key,
    training_pool,
)
from .options import Options
from .plain import Row, as_id, as_json
from .selector import frontier

IDS = ("task", "trajectory", "turn")
_VISIT = (*IDS, "state", "valid_actions", "replayable_prefix")
# What stops the commands, and rows that could not be checked for it.
_SUSPECT = ("shifted_teacher", "zero_side", "token_ids_differ", "mixed_ids", "unreadable_record", "unreadable_file")
_GATES = ("replay_succeeded", "nonterminal_handoff", "continuation_complete")


def adopt(rollouts: Iterable[Mapping[str, Any]]) -> list[Row]:
    """Copy existing rollouts as a file would hold them, and check that each has what a replay needs."""
    if isinstance(rollouts, (str, os.PathLike, Rollouts)):
        raise TypeError("rollouts must be dicts: for a file, read_rollouts(path, keep_records=True).records")
    rows = []
    for number, given in enumerate(rollouts):
        try:
            rows.append(_adopt(given))
        except (TypeError, ValueError) as error:
            raise ValueError(f"rollouts row {number}: {error}") from None
    return rows


def refuse_suspect(rollouts: Sequence[Row], trials: Sequence[Row], options: Options) -> None:
    """Raise if the commands would refuse these log-probs although they score."""
    if options.allow_suspect:
        return
    with TemporaryDirectory() as folder:
        files = Path(folder, "rollouts.jsonl"), Path(folder, "trials.jsonl")
        save_records(files[0], rollouts)
        save_records(files[1], trials)
        checked = check(*files, on_invalid=options.on_invalid, continuation_horizon=options.continuation_horizon)
    for finding in checked.findings:
        if finding.kind in _SUSPECT:
            place = finding.places[0].replace(folder + os.sep, "")
            advice = f"{finding.advice} Options(allow_suspect=True) goes on regardless."
            raise ValueError(f"{finding.title}: {place}. {advice}")


def select(rollouts: Sequence[Row], options: Options) -> list[Row]:
    """Return the frontier."""
    columns = _columns(rollouts, _VISIT) | {"remaining_turns": [row.get("remaining_turns") for row in rollouts]}
    return frontier(rollouts, _scores(rollouts, options).disagreement, columns, options)


def scores(rollouts: Sequence[Row]) -> Scores:
    """Return each response's scores, NaN where it has none."""
    return _scores(rollouts, Options(on_invalid="skip"))


def judge(rollouts: Sequence[Row], trials: Sequence[Row], options: Options) -> tuple[list[Row], list[Row]]:
    """Return the verdicts and the training pool, as the `accept` and `pool` commands write them."""
    played = [response for trial in trials for response in (*trial["bridge"], *trial["continuation"])]
    agreement = iter(_scores(played, options).agreement.tolist())
    windows = [
        Trial(
            **{name: trial[name] for name in (*IDS, *_GATES)},
            bridge=list(islice(agreement, len(trial["bridge"]))),
            continuation=list(islice(agreement, len(trial["continuation"]))),
        )
        for trial in trials
    ]
    decisions = accept_trials(
        _scores(rollouts, options).agreement,
        windows,
        **_columns(rollouts, IDS),
        continuation_horizon=options.continuation_horizon,
        margin=options.margin,
        bridge_horizon=options.bridge_horizon,
    )
    starts = [{name: trial[name] for name in IDS} for trial in trials]
    verdicts = [
        {**start, "accepted": accepted, "verdict": verdict.value, "gain": None if math.isnan(gain) else gain}
        for start, accepted, verdict, gain in zip(
            starts, decisions.accepted.tolist(), decisions.verdict, decisions.gain.tolist(), strict=True
        )
    ]
    entries = training_pool(rollouts, [trial["bridge"] for trial in trials], decisions)
    return verdicts, [_pool_row(entry, starts) for entry in entries]


def _pool_row(entry: PoolEntry[Row], starts: Sequence[Row]) -> Row:
    row = dict(entry.response)
    if entry.trial is not None:
        start = starts[entry.trial]
        row = {**start, "turn": start["turn"] + entry.index, **row}
    if row.get("source", entry.source) != entry.source:
        name = "original_source"
        while name in row:
            name = f"original_{name}"
        row[name] = row["source"]
    return {**row, "source": entry.source}


def _adopt(given: Mapping[str, Any]) -> Row:
    row = as_json(given)
    for name in (*IDS, "state"):  # pandas writes 3 as 3.0.
        if isinstance(value := row.get(name), float) and value.is_integer() and abs(value) < 2**53:
            row[name] = int(value)
    if row.get("state") is None and "observation" in row and "actions" in row:
        row["state"] = state_key(row["observation"], row["actions"])
    if missing := [name for name in (*_VISIT, "action", "student_logp", "teacher_logp") if row.get(name) is None]:
        raise ValueError(f"it has no {', '.join(missing)}")
    if not isinstance(row["action"], str):
        raise ValueError(f"an action is text, not {row['action']!r}")
    if row.get("mask") is None and (other := next(_masks(row), None)):
        raise ValueError(f"it has {other} but no mask; copy that to mask, or give a mask of ones")
    if row.get("token_ids") is not None and len(row["token_ids"]) != len(row["student_logp"]):
        raise ValueError(f"it has {len(row['token_ids'])} token_ids for {len(row['student_logp'])} log-probs")
    for name in ("task", "trajectory", "state"):
        as_id(row[name], f"a {name}")
    return row


def _masks(fields: Row) -> Iterator[str]:
    """The names, nested ones too, that the file readers take for a mask."""
    for name, value in fields.items():
        if value is not None and name.lower().endswith(("mask", "masks")):
            yield name
        elif isinstance(value, dict):
            yield from (f"{name}.{inner}" for inner in _masks(value))


def _columns(rows: Sequence[Row], names: Sequence[str]) -> dict[str, Any]:
    return {name: [row[name] for row in rows] for name in names}


def _scores(rows: Sequence[Row], options: Options) -> Scores:
    masks = [[1] * len(row["student_logp"]) if row.get("mask") is None else row["mask"] for row in rows]
    student, teacher = _columns(rows, ("student_logp", "teacher_logp")).values()
    return response_scores(student, teacher, masks, on_invalid=options.on_invalid)
