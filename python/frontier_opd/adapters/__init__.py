"""Lines up the log-probs that trainers and model servers hold, token for token.

Nothing here imports a trainer: each adapter reads the attributes or keys that the project's own objects have.
Only the `_top_k` adapters import torch.
"""

from ._logprobs import LogProbs
from ._servers import sglang_logprobs, sglang_top_k, vllm_logprobs, vllm_top_k
from ._slime import from_slime
from ._trinity import from_trinity, trinity_ids
from ._verl import from_verl, verl_top_k

__all__ = [
    "LogProbs",
    "from_slime",
    "from_trinity",
    "from_verl",
    "sglang_logprobs",
    "sglang_top_k",
    "trinity_ids",
    "verl_top_k",
    "vllm_logprobs",
    "vllm_top_k",
]
