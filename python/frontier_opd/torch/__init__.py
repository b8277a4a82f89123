"""For training with torch 2.6 or later. `import frontier_opd` does not import this, or torch."""

from .batching import batches, collate
from .functions import token_divergences, token_logprobs
from .hidden import Hidden
from .scores import response_scores
from .top_k import TopK
from .training import distillation_loss, opd_loss

__all__ = [
    "Hidden",
    "TopK",
    "batches",
    "collate",
    "distillation_loss",
    "opd_loss",
    "response_scores",
    "token_divergences",
    "token_logprobs",
]
