"""The whole method around your environment and models: rollouts, frontier, replay, bridge, verdicts and pool.

`protocols` and `options` have what you supply. `bridge_loop` has the order of the stages, and the coroutine that plays
one episode. That asks `environments` and `models`, which reach your code through `calls`, and each answer becomes an
event in the `journal`. All progress follows from those events, by the rules in `episode`. So a run carries on in one
way, after an exception or in a new process: it applies them again.
"""

from .adapters import GymEnvironment, GymObservation, OpenEnvEnvironment
from .bridge_loop import BridgeLoop
from .decisions import RandomSelector
from .options import Options
from .protocols import Context, ContextFull, Environment, Logits, Model, Response, Scored, Step, Turn
from .result import LoopResult, Spent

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
    "OpenEnvEnvironment",
    "Options",
    "RandomSelector",
    "Response",
    "Scored",
    "Spent",
    "Step",
    "Turn",
]
