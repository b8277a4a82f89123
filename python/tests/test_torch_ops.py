"""The registered torch ops, against autograd of the plain formulas in float64. On a GPU too, where there is one."""

import subprocess
import sys

import pytest

import frontier_opd as fo

torch = pytest.importorskip("torch")
fot = pytest.importorskip("frontier_opd.torch")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU and a CUDA build of torch")
DIFFERENTIABLE = ["reverse_kl", "forward_kl", "student_entropy", "student_logp"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


def inputs(device, dtype=torch.float32, tokens=5):
    generator = torch.Generator().manual_seed(0)
    student, teacher = (torch.randn(2, 3, tokens, 263, generator=generator) * 3).to(device, dtype)
    ids = torch.randint(250, (3, tokens), generator=generator).to(device)
    mask = (torch.arange(tokens) < torch.tensor([[tokens], [0], [3]])).to(device)
    return student.clone().requires_grad_(), teacher.clone(), ids, mask


def plain(student, teacher, ids, mask, student_temperature=1.0, teacher_temperature=1.0):
    own = (student.double() / student_temperature).log_softmax(-1)
    other = (teacher.double() / teacher_temperature).log_softmax(-1)
    results = [
        (own.exp() * (own - other)).sum(-1),
        (other.exp() * (other - own)).sum(-1),
        -(own.exp() * own).sum(-1),
        own.gather(-1, ids[..., None])[..., 0],
    ]
    return {name: result * mask for name, result in zip(DIFFERENTIABLE, results, strict=True)}


def loss(student, teacher, ids, mask, on_invalid="raise"):
    """Uses every op, and every result that has a gradient."""
    found = fot.token_divergences(student, teacher, ids, mask, 0.7, on_invalid=on_invalid)
    logp = fot.token_logprobs(student, ids, mask, on_invalid=on_invalid)
    scores = fot.response_scores(logp, found.teacher_logp, mask, on_invalid=on_invalid)
    total = found.reverse_kl + 0.5 * found.forward_kl - 0.1 * found.student_entropy + found.student_logp * logp
    return total.sum() + scores.disagreement.nansum() / scores.tokens.sum()


def with_gradient(function, student, *others):
    value = function(student, *others)
    return value.detach(), torch.autograd.grad(value, student)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("names", [*([name] for name in DIFFERENTIABLE), DIFFERENTIABLE], ids="+".join)
def test_gradients_are_autograds(device, dtype, names):
    student, teacher, ids, mask = inputs(device, dtype)
    weights = torch.linspace(-1, 2, 15, device=device).view(3, 5)
    arguments = (student[:, :, :250], teacher[:, :, :250].float(), ids, mask, 0.7, 1.3)
    found, expected = vars(fot.token_divergences(*arguments)), plain(*arguments)
    gradients = [
        torch.autograd.grad(sum((results[name] * weights).sum() for name in names), student, retain_graph=True)[0]
        for results in (found, expected)
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=max(1e-4, torch.finfo(dtype).eps))


def test_values_are_the_plain_functions_bits(device):
    student, teacher, ids, mask = inputs(device, torch.bfloat16)
    found, expected = (module.token_divergences(student, teacher, ids, mask) for module in (fot, fo))
    torch.testing.assert_close(vars(found), vars(expected), atol=0, rtol=0)
    torch.testing.assert_close(found.mean_kl(), expected.mean_kl(), atol=0, rtol=0, equal_nan=True)
    assert torch.equal(fot.token_logprobs(student, ids, mask, 0.7), fo.token_logprobs(student, ids, mask, 0.7))
    assert fot.token_divergences(student, teacher).student_logp is None


def test_log_probs_alone_have_a_gradient(device):
    student, teacher, ids, mask = inputs(device)
    # Far from 0, where a normaliser kept as one float would have lost its digits.
    student = (student.detach() + 30_000).requires_grad_()
    found = with_gradient(lambda s: fot.token_logprobs(s, ids, mask, 0.7).sum(), student)[1]
    expected = with_gradient(lambda s: plain(s, teacher, ids, mask, 0.7)["student_logp"].sum(), student)[1]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


def test_the_teacher_and_masked_rows_get_no_gradient(device):
    student, teacher, ids, mask = inputs(device)
    student = student.detach().where(mask[..., None], torch.nan).requires_grad_()
    found = fot.token_divergences(student, teacher.requires_grad_(), ids.where(mask, -100), mask)
    assert not found.teacher_entropy.requires_grad and not found.teacher_logp.requires_grad
    mask_before = mask.clone()
    mask.fill_(True)  # Changes to the mask and to the results do not reach the backward pass.
    found.reverse_kl.mul_(2).sum().backward()
    assert teacher.grad is None and (student.grad[~mask_before] == 0).all() and student.grad[0].abs().sum() > 0


def test_one_backward_pass_saves_a_few_numbers_and_allocates_only_the_gradient():
    student, teacher, ids, mask = inputs("cpu")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        found = fot.token_divergences(student, teacher, ids, mask)
    own = [tensor for tensor in saved if tensor.data_ptr() not in (student.data_ptr(), teacher.data_ptr())]
    # The ids, ten floats a token, and both temperatures with beta.
    assert sum(tensor.numel() for tensor in own) == 11 * ids.numel() + 3

    ran = []

    class Record(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            first = result[0] if isinstance(result, tuple) else result
            if first.numel() >= student.numel() and not op.is_view:
                ran.append(op.name())
            return result

    total = sum(getattr(found, name).sum() for name in DIFFERENTIABLE)
    with Record():
        torch.autograd.grad(total, student)
    assert ran == ["frontier_opd::backward"]


def test_faults_raise_or_are_skipped(device):
    student, teacher, ids, mask = inputs(device)
    teacher[2, 1, 7] = torch.nan
    with pytest.raises(fo.InvalidResponseError, match="response 2, token 1: teacher logit 7 is NaN"):
        fot.token_divergences(student, teacher, ids, mask)
    fot.token_divergences(student, teacher, ids, mask, on_invalid="skip").reverse_kl.nansum().backward()
    assert student.grad.isfinite().all() and (student.grad[2, 1] == 0).all()
    with pytest.raises(ValueError, match="on_invalid is 'raise' or 'skip'"):
        fot.token_logprobs(student, ids, on_invalid="ignore")


def test_the_teacher_may_run_in_inference_mode_and_reuse_its_buffers(device):
    student, teacher, ids, mask = inputs(device)
    student, teacher = student[..., 3:], teacher[..., 3:]
    with torch.inference_mode():
        others = torch.nn.functional.pad(teacher, (3, 0))[..., 3:], ids.clone(), mask.clone()
    expected = with_gradient(loss, student, teacher, ids, mask)
    value = loss(student, *others)
    with torch.inference_mode():
        for buffer in others:
            buffer.zero_()
    torch.testing.assert_close((value.detach(), *torch.autograd.grad(value, student)), expected)


def test_the_gradient_at_a_low_temperature_is_not_rounding_error(device):
    student, teacher, ids, mask = inputs(device)
    with torch.no_grad():
        student[..., 0] = student.amax(-1) - 0.01  # A runner-up, 10 nats behind.
    arguments = (teacher, ids, mask, 0.001, 0.001)
    found = with_gradient(lambda s: fot.token_divergences(s, *arguments).reverse_kl.sum(), student)[1]
    expected = with_gradient(lambda s: plain(s, *arguments)["reverse_kl"].sum(), student)[1]
    assert (found - expected).norm() < 1e-4 * expected.norm()


def test_a_forward_mode_derivative_is_an_error():
    student, teacher, ids, _ = inputs("cpu")
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(student.detach(), teacher)
        for op, second in [(fot.token_logprobs, ids), (fot.token_divergences, teacher)]:
            with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
                op(dual, second)


def test_a_second_derivative_is_an_error():
    student, teacher, _, _ = inputs("cpu")
    (first,) = torch.autograd.grad(fot.token_divergences(student, teacher).reverse_kl.sum(), student, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        first.square().sum().backward()


class Calls(torch.utils._python_dispatch.TorchDispatchMode):
    """Records the calls of this package's ops."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "frontier_opd":
            self.made.append((op, args))
        return op(*args, **kwargs or {})


def test_opcheck(device):
    student, teacher, ids, mask = inputs(device)
    logp = -torch.rand(2, 3, 5, device=device)
    packed, index = logp.flatten(1), torch.tensor([0, 4, 15], device=device)
    hidden = fot.Hidden(student.detach()[..., :4].bfloat16().requires_grad_(), teacher[0, :4].T / 9)
    with Calls() as calls:
        fot.token_logprobs(student, ids, mask, 0.7, on_invalid="skip")
        fot.token_divergences(student, teacher.bfloat16(), ids, mask, 0.7)
        fot.distillation_loss(hidden, teacher, mask.long(), beta=0.5)
        fot.distillation_loss(hidden, fot.TopK(ids[..., None], logp[0, ..., None]), mask)
        fot.response_scores(*logp)
        fot.response_scores(*packed)
        fot.response_scores(*packed, offsets=index, on_invalid="skip")
        fot.response_scores(*logp, spans=torch.tensor([[2, 0, 3]], device=device))
    for op, arguments in calls.made:
        torch.library.opcheck(
            op, arguments, test_utils=("test_schema", "test_autograd_registration", "test_faketensor")
        )


def test_only_an_op_that_never_waits_may_enter_a_cuda_graph(device):
    student, teacher, ids, mask = inputs(device)
    packed, lengths = -torch.rand(2, 15, device=device), torch.tensor([4, 0, 11], dtype=torch.int32, device=device)
    with Calls() as skipping:
        with_gradient(loss, student, teacher, ids, mask, "skip")
        found = fot.response_scores(*packed, lengths=lengths, on_invalid="skip")
    assert {op._overloadname for op, _ in skipping.made} == {"no_wait"}
    # The op was given offsets in place of the lengths, which it would have read on the host.
    assert skipping.made[-1][1][3] is None and skipping.made[-1][1][4].tolist() == [0, 4, 4, 15]
    torch.testing.assert_close(tuple(found), tuple(fo.response_scores(*packed, lengths=lengths)), equal_nan=True)
    with Calls() as waiting:
        with_gradient(loss, student, teacher, ids, mask)
        fot.token_logprobs(student, ids[..., None], on_invalid="skip")
    if hasattr(torch.Tag, "cudagraph_unsafe"):
        assert not any(torch.Tag.cudagraph_unsafe in op.tags for op, _ in skipping.made)
        assert all(torch.Tag.cudagraph_unsafe in op.tags for op, _ in waiting.made)


@pytest.mark.parametrize("on_invalid", ["raise", "skip"])
def test_a_temperature_schedule_compiles_twice(device, on_invalid):
    def tempered(student, ids, temperature):
        return fot.token_logprobs(student, ids, None, temperature, on_invalid=on_invalid).sum()

    torch.compiler.reset()
    compiled = torch.compile(tempered, backend="aot_eager", fullgraph=True)
    student, _, ids, _ = inputs(device)
    for step in range(10):
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            found = with_gradient(compiled, student, ids, 1 / (step + 1))
        torch.testing.assert_close(found, with_gradient(tempered, student, ids, 1 / (step + 1)))


@pytest.mark.parametrize(("backend", "lengths"), [("aot_eager", [5, 7, 9]), ("inductor", [5])])
def test_a_loss_compiles_whole(device, backend, lengths):
    torch.compiler.reset()
    compiled = torch.compile(loss, backend=backend, fullgraph=True)
    for tokens in lengths:
        arguments = inputs(device, tokens=tokens)
        torch.testing.assert_close(with_gradient(compiled, *arguments), with_gradient(loss, *arguments))


@needs_gpu
def test_both_passes_replay_from_a_cuda_graph():
    student, *others = inputs("cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        with_gradient(loss, student, *others, "skip")
    with torch.cuda.graph(graph, stream=stream):
        captured = with_gradient(loss, student, *others, "skip")
    student.detach().mul_(0.5)
    graph.replay()
    torch.testing.assert_close(captured, with_gradient(loss, student, *others))


def test_the_package_does_not_import_torch():
    subprocess.run([sys.executable, "-c", "import sys, frontier_opd; assert 'torch' not in sys.modules"], check=True)
