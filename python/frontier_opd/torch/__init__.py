"""For training with torch. `import frontier_opd` does not import this, or torch."""

from .batching import batches, collate
from .ops import response_scores, token_divergences, token_logprobs
from .training import opd_loss

__all__ = ["batches", "collate", "opd_loss", "response_scores", "token_divergences", "token_logprobs"]
