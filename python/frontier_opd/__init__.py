"""Scores student and teacher log-probs for on-policy distillation, with the same bits on CPU and GPU.

Data flows one way:

    logits --token_logprobs--> log-probs --response_scores--> scores --select_frontier--> states to bridge from
    scores of what was played there --accept_bridge--> decisions --training_pool--> what to train on
"""

from ._accept import (
    Decision,
    Decisions,
    PoolEntry,
    Trial,
    Verdict,
    accept_bridge,
    accept_bridges,
    accept_trials,
    training_pool,
)
from ._diagnostic import Diagnostic, diagnostic
from ._divergences import Divergences, token_divergences
from ._errors import DeviceError, InvalidResponseError
from ._files import Checked, Finding, Rollouts, check, read_rollouts, read_trials
from ._frontier import Candidate, select_frontier, state_key
from ._logits import logit_scores, token_logprobs
from ._native import VERSION as _VERSION
from ._report import report
from ._save import save_records, save_rollouts
from ._scores import Scores, Status, response_scores, token_gaps

__version__ = _VERSION

__all__ = [
    "Candidate",
    "Checked",
    "Decision",
    "Decisions",
    "DeviceError",
    "Diagnostic",
    "Divergences",
    "Finding",
    "InvalidResponseError",
    "PoolEntry",
    "Rollouts",
    "Scores",
    "Status",
    "Trial",
    "Verdict",
    "accept_bridge",
    "accept_bridges",
    "accept_trials",
    "check",
    "diagnostic",
    "logit_scores",
    "read_rollouts",
    "read_trials",
    "report",
    "response_scores",
    "save_records",
    "save_rollouts",
    "select_frontier",
    "state_key",
    "token_divergences",
    "token_gaps",
    "token_logprobs",
    "training_pool",
]
