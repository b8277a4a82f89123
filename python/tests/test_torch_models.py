"""`Hidden.of` on tiny transformers models, and tensors that wrap others."""

import pytest

import frontier_opd as fo

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import torch.distributed as dist  # noqa: E402
from formulas import assert_same, logits_of, logp_of  # noqa: E402

from frontier_opd.torch import Hidden, token_logprobs  # noqa: E402

IDS = torch.randint(50, (2, 6), generator=torch.Generator().manual_seed(0))
HEADS = {
    "llama": {"tie_word_embeddings": True},
    "phi": {},  # Its head has a bias.
    "gemma2": {"head_dim": 8, "final_logit_softcapping": 1.5},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},
}


def make(kind="llama"):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    ids = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=1, initializer_range=0.3, **sizes | ids | HEADS[kind]
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def assert_stands_for_its_logits(model):
    found = token_logprobs(Hidden.of(model, input_ids=IDS)[:, :-1], IDS[:, 1:])
    expected = logp_of(model(input_ids=IDS).logits)[:, :-1].gather(-1, IDS[:, 1:, None])
    trained = [
        tensor for name, tensor in model.named_parameters() if tensor.requires_grad and "k_proj.bias" not in name
    ]
    assert_same(found.sum(), expected.sum(), trained)


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.device_mesh.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("kind", HEADS)
def test_a_models_scale_cap_and_bias_are_found(kind):
    assert_stands_for_its_logits(make(kind))


def test_lora_is_right_in_the_layers_and_refused_on_the_head():
    peft = pytest.importorskip("peft")

    def with_lora(target):
        return peft.get_peft_model(make("phi"), peft.LoraConfig(target_modules=[target], init_lora_weights=False))

    assert_stands_for_its_logits(with_lora("q_proj"))
    with pytest.raises(ValueError, match="not a plain linear layer, as with LoRA"):
        Hidden.of(with_lora("lm_head"), IDS)


def test_a_compiled_model_gives_both_its_logits_and_a_hidden():
    torch.compiler.reset()
    model = torch.compile(make("cohere"), backend="eager")
    for step in range(2):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            logits, hidden = model(IDS, use_cache=False).logits, Hidden.of(model, IDS, use_cache=False)
        torch.testing.assert_close(logits_of(hidden).float(), logits)


def test_under_autocast_it_multiplies_what_the_head_would():
    model = make()
    with torch.autocast("cpu", torch.bfloat16):
        hidden, logits = Hidden.of(model, IDS), model(IDS).logits
    assert hidden.states.dtype == hidden.weight.dtype == torch.bfloat16
    torch.testing.assert_close(logits_of(hidden).bfloat16(), logits)


def test_anything_else_that_a_model_does_to_its_logits_is_refused():
    model = make()
    with pytest.raises(ValueError, match="leave out labels"):
        Hidden.of(model, IDS, labels=IDS)
    model.lm_head.register_forward_hook(lambda head, states, logits: logits.index_fill(-1, torch.tensor([7]), -1e4))
    with pytest.raises(ValueError, match="does more to its head's output"):
        Hidden.of(model, IDS)
    assert model(IDS).logits.shape == (2, 6, 50)
    with pytest.raises(ValueError, match="has no language-model head"):
        Hidden.of(model.model, IDS)


@pytest.mark.parametrize("option", ["find_unused_parameters", "static_graph"])
def test_data_parallel_reduces_every_gradient(one_rank, option):
    model, reference = make("phi"), make("phi")
    wrapped = torch.nn.parallel.DistributedDataParallel(model, **{option: True})

    def doubled(state, bucket):
        future = torch.futures.Future()
        future.set_result(2 * bucket.buffer())
        return future

    wrapped.register_comm_hook(None, doubled)
    for _step in range(3):
        for module in (wrapped, reference):
            module.zero_grad()
            token_logprobs(Hidden.of(module, IDS), IDS).sum().backward()
        for own, other in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(own.grad, 2 * other.grad)


def test_sharded_weights_are_refused(one_rank):
    model = make()
    model.lm_head.weight.ds_id = 0  # As ZeRO-3 marks its parameters.
    with pytest.raises(ValueError, match="sharded"):
        Hidden.of(model, IDS)
    model = make()
    pytest.importorskip("torch.distributed.fsdp").fully_shard(model, mesh=one_rank)
    for _ in range(2):
        with pytest.raises(ValueError, match="sharded"):
            Hidden.of(model, IDS)
        model.unshard()


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
def test_a_slice_of_a_tensor_that_wraps_another_is_refused(one_rank):
    from torch.distributed.tensor import Shard, distribute_tensor

    logits = torch.randn(2, 7, 50)
    sharded = distribute_tensor(logits, one_rank, [Shard(2)])
    for wrapper in (sharded, torch._subclasses.FakeTensorMode().from_tensor(logits)):
        for part in (wrapper[:, 1:], wrapper[:, :-1]):
            with pytest.raises(ValueError, match=r"logits .* no memory of its own"):
                fo.token_logprobs(part, IDS)
    with pytest.raises(TypeError, match="weight is a DTensor"):
        Hidden(logits, sharded[0])
