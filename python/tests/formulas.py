"""The plain formulas in float64, and small random models to try them on."""

import math

import torch

from frontier_opd.torch import Hidden

VOCAB = 67
DIFFERENTIABLE = ["reverse_kl", "forward_kl", "student_entropy", "student_logp"]


def draw(width, seed, device="cpu", dtype=torch.float32, tokens=5, **head):
    """A model's last states for 3 responses, with a bias if the head has a scale or a cap."""
    generator = torch.Generator().manual_seed(seed)
    shapes = [(3, tokens, width), (VOCAB, width), (VOCAB,)][: 3 if head else 2]
    tensors = [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]
    return Hidden(*tensors, **head)


def tokens_of(device="cpu", tokens=5):
    """Ids, a mask that leaves one response empty, and a weight for each token."""
    ids = torch.randint(VOCAB, (3, tokens), generator=torch.Generator().manual_seed(9))
    mask = torch.arange(tokens) < torch.tensor([[tokens], [0], [3]])
    return ids.to(device), mask.to(device), torch.linspace(-1, 2, 3 * tokens).view(3, tokens).to(device)


def leaves(side):
    tensors = [side.states, side.weight, side.bias] if isinstance(side, Hidden) else [side]
    return [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]


def logits_of(side):
    if not isinstance(side, Hidden):
        return side.double()
    logits = side.states.double() @ side.weight.double().T
    logits = (logits if side.bias is None else logits + side.bias.double()) * side.scale
    return logits if side.softcap is None else side.softcap * torch.tanh(logits / side.softcap)


def dense(side):
    return logits_of(side).detach().float().requires_grad_()


def logp_of(side, temperature=1.0):
    return (logits_of(side) / temperature).log_softmax(-1)


def kl(own, other):
    has_mass = own != -math.inf
    return (own.exp() * (own.where(has_mass, 0) - other.where(has_mass, 0))).sum(-1)


def divergence(own, other, beta):
    if beta in (0, 1):
        return kl(own, other) if beta else kl(other, own)
    mixture = (beta * other.exp() + (1 - beta) * own.exp()).clamp(min=1e-300).log()
    return beta * kl(other, mixture) + (1 - beta) * kl(own, mixture)


def per_token(own, other, ids):
    """The results of `token_divergences`, from both models' log-probs."""
    results = {"reverse_kl": kl(own, other), "forward_kl": kl(other, own)}
    for name, logp in (("student", own), ("teacher", other)):
        results[f"{name}_entropy"] = -kl(logp, torch.zeros_like(logp))
        results[f"{name}_logp"] = logp.gather(-1, ids[..., None])[..., 0]
    return results


def outcomes(own, teacher):
    """Both models' log-probs of the outcomes of a `TopK` that has no absent entry."""
    chosen, theirs = own.gather(-1, teacher.ids), teacher.logp.double()
    if teacher.tail == "renormalise":
        return chosen.log_softmax(-1), theirs.log_softmax(-1)
    if teacher.tail == "drop":
        return chosen, theirs
    bucket = own.scatter(-1, teacher.ids, -math.inf).logsumexp(-1, keepdim=True)
    their_bucket = (1 - theirs.exp().sum(-1, keepdim=True)).clamp(min=1e-7).log()
    return torch.cat([chosen, bucket], -1), torch.cat([theirs, their_bucket], -1)


def assert_same(found, expected, tensors, retain_graph=True):
    """Two losses and their gradients by `tensors`, within 1e-4 and the gradients' own rounding."""
    torch.testing.assert_close(found.double(), expected.double(), atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(loss, tensors, retain_graph=retain_graph) for loss in (found, expected))
    for own, other in zip(*gradients, strict=True):
        tolerance = max(1e-4, torch.finfo(own.dtype).eps)
        torch.testing.assert_close(own, other, atol=tolerance * float(other.abs().max()), rtol=tolerance)
