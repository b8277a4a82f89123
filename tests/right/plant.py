"""Recording faults to plant in right rollouts. Most are modelled on public bug reports about trainers and servers."""

import gzip
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

Row = dict[str, Any]
Values = list[float]
Plant = Callable[[list[Row]], list[Row]]
STUDENT, TEACHER = "student_logp", "teacher_logp"
FIELDS = ("task", "trajectory", "turn", "mask", "token_ids", STUDENT, TEACHER)
"""Those that the tests of the sides read."""


class Fault(NamedTuple):
    """How to plant a fault, and patterns for the kind of finding that it is and for its message."""

    plant: Plant
    kind: str
    words: str


def load(path: Path) -> list[Row]:
    """The rows of a JSON Lines file."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        return [json.loads(line) for line in file]


def strong_pair(responses: int, tokens: int, seed: int) -> list[Row]:
    """Made-up rollouts of two strong models: two thirds of the tokens are certain, and one in 25 is below -1."""
    draw = random.Random(seed)

    def log_prob() -> float:
        certain, likely, hard = -(10 ** draw.uniform(-8, -4.5)), -(10 ** draw.uniform(-4, 0)), -draw.uniform(1, 3)
        return draw.choices([certain, likely, hard], weights=[65, 31, 4])[0]

    rows = []
    for row in range(responses):
        student = [log_prob() for _ in range(tokens)]
        teacher = [value * 10 ** draw.gauss(0.15, 0.5 if value > -0.1 else 0.2) for value in student]
        rows.append({"task": row // 4, "trajectory": row % 4, "turn": 0, STUDENT: student, TEACHER: teacher})
    return rows


def each(side: str, change: Callable[[Values], Values]) -> Plant:
    """Changes one side of every row."""
    return lambda rows: [row | {side: change(row[side])} for row in rows]


def late(values: Values, by: int, start: int = 0) -> Values:
    """Moves the values from `start` on `by` places later. Those that fall off one end come back at the other."""
    head, tail = values[:start], values[start:]
    cut = -by % max(len(tail), 1)
    return head + tail[cut:] + tail[:cut]


def rounded(values: Values) -> Values:
    """The values as coarse as a log-softmax in bf16 leaves them. This is no fault."""
    return [round(value * 16) / 16 for value in values]


def drawn(side: str, change: Callable[[Values, random.Random], Values]) -> Plant:
    """As `each`, with seeded random numbers."""

    def plant(rows: list[Row]) -> list[Row]:
        draw = random.Random(0)
        return each(side, lambda values: change(values, draw))(rows)

    return plant


def zeroed(side: str, where: Callable[[int, int], bool]) -> Plant:
    """Puts 0 at each index for which `where(index, length)` holds."""
    return each(side, lambda values: [0.0 if where(at, len(values)) else value for at, value in enumerate(values)])


def other_request(rows: list[Row]) -> list[Row]:
    """Gives each row the teacher's values from far away in the batch."""
    values = [value for row in rows for value in row[TEACHER]]
    take = iter(late(values, len(values) // 2 + 37))
    return [row | {TEACHER: [next(take) for _ in row[TEACHER]]} for row in rows]


def out_of_order(values: Values) -> Values:
    """Moves the second quarter to the end."""
    quarter = len(values) // 4
    return late(values, -quarter, quarter)


def padded(rows: list[Row]) -> list[Row]:
    """Fills both sides out with zeros, and drops the mask."""
    width = max(384, *(len(row[STUDENT]) + 50 for row in rows))
    return [
        row
        | {"mask": None, "token_ids": None}
        | {side: (row[side] + [0.0] * width)[:width] for side in (STUDENT, TEACHER)}
        for row in rows
    ]


SHIFTED, UNRELATED, FILLED = "shifted_teacher", "unrelated_sides", "filled_zeros"
MISALIGNED = f"({SHIFTED}|{UNRELATED})"
FAULTS = {
    "teacher one token early": Fault(each(TEACHER, lambda v: late(v, -1)), SHIFTED, "one token early"),
    "teacher one token late": Fault(each(TEACHER, lambda v: late(v, 1)), SHIFTED, "one token late"),
    "teacher three tokens late": Fault(each(TEACHER, lambda v: late(v, 3)), SHIFTED, "3 tokens late"),
    "teacher six tokens early": Fault(each(TEACHER, lambda v: late(v, -6)), SHIFTED, "6 tokens early"),
    "a lag that varies by row": Fault(drawn(STUDENT, lambda v, draw: late(v, -draw.randint(2, 6))), SHIFTED, "varies"),
    "a drift from the middle": Fault(each(TEACHER, lambda v: late(v, -1, len(v) // 2)), SHIFTED, "early from"),
    "a drift from anywhere": Fault(
        drawn(TEACHER, lambda v, draw: late(v, 1, draw.randrange(len(v)))), MISALIGNED, " from "
    ),
    "chunks out of order": Fault(each(TEACHER, out_of_order), MISALIGNED, " from "),
    "another request's teacher": Fault(other_request, UNRELATED, "no shift mends"),
    "another vocabulary": Fault(
        drawn(TEACHER, lambda v, draw: [min(-1.0, draw.gauss(-14, 3)) for _ in v]), UNRELATED, "another vocabulary"
    ),
    "a constant teacher": Fault(each(TEACHER, lambda v: [-100.0] * len(v)), UNRELATED, "constant"),
    "zeros after the first token": Fault(zeroed(STUDENT, lambda at, _: at > 0), FILLED, "student is exactly 0"),
    "zeros in the second half": Fault(zeroed(STUDENT, lambda at, length: at >= length // 2), FILLED, "at the end"),
    "zeros in the first two thirds": Fault(zeroed(TEACHER, lambda at, length: at < length * 2 // 3), FILLED, "start"),
    "every third value zero": Fault(zeroed(STUDENT, lambda at, _: at % 3 == 2), FILLED, "student is exactly 0"),
    "zero padding and no mask": Fault(padded, "unmasked_padding", "look like padding"),
}


def in_a_third(plant: Plant, rows: list[Row]) -> list[Row]:
    """Plants a fault in every third task."""
    tasks = list(dict.fromkeys(row["task"] for row in rows))[1::3]
    planted = iter(plant([row for row in rows if row["task"] in tasks]))
    return [next(planted) if row["task"] in tasks else row for row in rows]


def stuck(row: Row, drift: float) -> list[Row]:
    """An agent that repeats a response a hundred times. Each value varies by a share of about `drift`."""
    draw = random.Random(0)
    return [
        row
        | {"trajectory": 99, "turn": turn}
        | {side: [value * draw.lognormvariate(0, drift) for value in row[side]] for side in (STUDENT, TEACHER) if drift}
        for turn in range(100)
    ]
