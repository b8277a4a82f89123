"""The whole method around your environment and models: rollouts, frontier, replay, bridge, verdicts and pool.

`protocols` has what you supply, and `runner` the order of the stages. `player` and `models` call your code, and
record each answer as an event in the `journal`. All progress follows from those events: `work` applies them by the
rules in `episode`. So a run carries on in one way, after an exception or in a new process: it applies them again.
"""

from .gym import GymEnvironment, GymObservation
from .options import Options
from .protocols import Context, ContextFull, Environment, Logits, Model, Response, Scored, Step, Turn
from .result import LoopResult, Spent
from .runner import BridgeLoop
from .selector import RandomSelector

__all__ = [
    "BridgeLoop",
    "Context",
    "ContextFull",
    "Environment",
    "GymEnvironment",
    "GymObservation",
    "Logits",
    "LoopResult",
    "Model",
    "Options",
    "RandomSelector",
    "Response",
    "Scored",
    "Spent",
    "Step",
    "Turn",
]
