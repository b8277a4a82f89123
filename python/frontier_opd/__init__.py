"""Scores student and teacher log-probs for on-policy distillation, with the same bits on CPU and GPU.

From data to a training pool:

    rollouts = read_rollouts("rollouts.jsonl", keep_records=True)
    frontier = rollouts.select()
    judged = rollouts.accept("trials.jsonl")
    pool = judged.pool()

Each step also stands alone, for arrays: `token_logprobs`, `response_scores`, `select_frontier`, `accept_bridge` and
`training_pool`.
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
from ._arrays import ArrayLike
from ._columns import Column, Id
from ._diagnostic import Diagnostic, diagnostic
from ._divergences import Divergences, token_divergences
from ._errors import DataWarning, DeviceError, InvalidResponseError
from ._files import Checked, Finding, check, read_rollouts, read_trials
from ._frontier import Candidate, select_frontier, state_key
from ._inputs import Data
from ._logits import logit_scores, token_logprobs
from ._native import VERSION as _VERSION
from ._report import report
from ._save import save_records, save_rollouts
from ._scores import Scores, Status, response_scores, token_gaps
from ._table import Judged, Rollouts, Tokens

__version__ = _VERSION

__all__ = [
    "ArrayLike",
    "Candidate",
    "Checked",
    "Column",
    "Data",
    "DataWarning",
    "Decision",
    "Decisions",
    "DeviceError",
    "Diagnostic",
    "Divergences",
    "Finding",
    "Id",
    "InvalidResponseError",
    "Judged",
    "PoolEntry",
    "Rollouts",
    "Scores",
    "Status",
    "Tokens",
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
