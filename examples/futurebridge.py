"""FutureBridge-OPD's two rules, as an example of the loop's hooks: `BridgeLoop(..., options=OPTIONS)`.

The rules are from "Look Ahead Before You Distill: Future Trajectory Validation of Teacher Guidance for Agentic
On-Policy Distillation" (https://github.com/ChenChiShui/FutureBridge-OPD). This is only that method's selection and
acceptance. Which turns are eligible, how a trial is played and gated, and the loss are this project's, and episodes do
not start from a reference prefix.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from frontier_opd.loop import Options

Row = dict[str, Any]
CONTINUATION_TURNS = 3


def worst_turn_of_each_episode(visits: list[Row], budget: int) -> list[Row]:
    """Choose each episode's turn of highest mean gap."""
    worst: dict[object, Row] = {}
    for visit in sorted(visits, key=lambda visit: visit["disagreement"], reverse=True):
        worst.setdefault(visit["trajectory"], visit)
    return list(worst.values())[:budget]


def rise_in_teachers_share(old: Sequence[Mapping[str, Any]], new: Sequence[Mapping[str, Any]]) -> float:
    """Return how much more often the teacher is above the student after the bridge than after the original turn."""
    return teachers_share(new[-CONTINUATION_TURNS:]) - teachers_share(old[-CONTINUATION_TURNS:])


def teachers_share(turns: Sequence[Mapping[str, Any]]) -> float:
    """Return the share of all these turns' active tokens that the teacher finds likelier than the student does."""
    above = [
        teacher > student
        for turn in turns
        for student, teacher, active in zip(turn["student_logp"], turn["teacher_logp"], turn["mask"], strict=True)
        if active
    ]
    return float(sum(above) / len(above))


OPTIONS = Options(
    selector=worst_turn_of_each_episode,
    acceptor=rise_in_teachers_share,
    continuation_horizon=CONTINUATION_TURNS,
    # The share must strictly rise, so the margin is the least number above 0.
    margin=math.ulp(0.0),
)
