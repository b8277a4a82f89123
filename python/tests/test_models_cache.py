"""`TransformersModel` reads each token about once, and its cache never changes a value."""

import random

import pytest
from tiny_models import END, assert_close, expected, input_shapes, make_model, make_tokenizer, play, ready, torch

from frontier_opd.loop import BridgeLoop, Context, Options, Response, Step
from frontier_opd.models import TransformersModel
from frontier_opd.models.cache import MIN_TOKENS, Past, PrefixCache, shared_length

TWO_LAYERS = {"num_hidden_layers": 2}  # In a single layer, keys and values do not depend on the tokens before them.


def given_ids(network, **settings):
    return TransformersModel(network, make_tokenizer(), prompt=lambda context: context.observation, **settings)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
@pytest.mark.parametrize("cache_bytes", [30_000, 10**8])
def test_prompts_that_grow_and_branch_at_random_get_the_values_of_plain_passes(kind, cache_bytes):
    model = given_ids(make_model(kind, **TWO_LAYERS), max_new_tokens=5, end_ids=range(60), cache_bytes=cache_bytes)
    rng, known = random.Random(0), [[]]
    for _ in range(10):
        starts = [ids[: rng.choice([None, rng.randint(0, len(ids))])] for ids in rng.choices(known, k=5)]
        prompts = [start + rng.choices(range(300), k=rng.choice([1, 2, 9, 45])) for start in starts]
        prompts += prompts[:2]
        contexts = [Context(0, (), prompt) for prompt in prompts]
        responses = model.respond(contexts)
        assert_close([response.logp for response in responses], expected(model, contexts, responses))
        assert_close(model.score(contexts, responses[::-1]), expected(model, contexts, responses[::-1]))
        assert model._cache.size_bytes <= cache_bytes
        known = known[-6:] + [prompt + response.token_ids for prompt, response in zip(prompts, responses, strict=True)]
    assert model._cache.size_bytes > 0


class Uneven:
    """Starts with long instructions. Most observations are short, and a few are long."""

    def reset(self, task):
        self.said = ""
        return "The key is in the box. " * 30

    def step(self, action):
        self.said += action
        return Step("go north " * random.Random(self.said).choice([1, 1, 2, 3, 40]), legal=True)

    def state_key(self):
        return f"said {self.said}"


@pytest.mark.parametrize(
    ("temperature", "most"), [(1, 1.4), (0, 2)], ids=["rollouts that differ", "rollouts that are the same"]
)
def test_rollouts_and_their_trials_read_little_more_than_their_distinct_tokens(temperature, most):
    student, teacher = (ready(weights=number, end_ids=[END], temperature=temperature) for number in (0, 1))
    shapes = {model: input_shapes(model) for model in (student, teacher)}
    options = Options(trajectories=4, max_turns=24, budget=4, margin=-100, allow_suspect=True)
    pool = BridgeLoop(Uneven, student, teacher, tasks=[0], options=options).run().pool
    assert len(pool) == 4 * 24 + 4
    sequences = sorted([*row["student_prompt_ids"], *row["token_ids"]] for row in pool)
    distinct = sum(
        len(ids) - shared_length(before, ids) for before, ids in zip([[], *sequences], sequences, strict=False)
    )
    for model in (student, teacher):
        assert model.tokens_read == sum(shape.numel() for shape in shapes[model])
        assert distinct * 0.95 < model.tokens_read < distinct * most


def step_of_fused_adam(network):
    network(torch.tensor([[5, 6, 7]]), labels=torch.tensor([[5, 6, 7]])).loss.backward()
    torch.optim.Adam(network.parameters(), lr=0.1, fused=True).step()


def edit_of_one_value(network):
    with torch.no_grad():
        network.get_input_embeddings().weight[5, 1] += 1


@pytest.mark.parametrize(
    "change",
    [
        step_of_fused_adam,
        edit_of_one_value,
        lambda network: network.model.layers[0].self_attn.k_proj.weight.data.mul_(2),
        lambda network: network.load_state_dict(make_model(seed=1, **TWO_LAYERS).state_dict(), assign=True),
    ],
    ids=["fused optimizer", "one value", "through data", "new tensors"],
)
def test_the_cache_does_not_outlive_the_weights(change):
    model = given_ids(make_model(**TWO_LAYERS))
    contexts, responses = [Context(0, (), list(range(5, 60)))], [Response("", [7, 8])]
    model.score(contexts, responses)
    model.score(contexts, responses)
    assert model.tokens_read == 56 + 2
    change(model.model)
    assert_close(model.score(contexts, responses), expected(model, contexts, responses))


def test_the_cache_does_not_outlive_an_adapter():
    peft = pytest.importorskip("peft")
    model = given_ids(peft.get_peft_model(make_model(**TWO_LAYERS), peft.LoraConfig(init_lora_weights=False)))
    contexts, responses = [Context(0, (), list(range(5, 60)))], [Response("", [7, 8])]
    model.score(contexts, responses)
    with model.model.disable_adapter():
        assert_close(model.score(contexts, responses), expected(model, contexts, responses))


def test_the_end_of_a_run_frees_the_cache():
    model = ready()
    play(model, 3)
    assert model._cache.size_bytes > 0
    model.end_run()
    assert model._cache.size_bytes == 0


LLAMA_4 = {"num_hidden_layers": 2, "no_rope_layer_interval": 2, "attention_chunk_size": 8, "floor_scale": 40}


@pytest.mark.parametrize(("kind", "config"), [("recurrent_gemma", {}), ("llama4_text", LLAMA_4)])
def test_a_model_that_would_count_padding_is_given_none_that_matters(kind, config):
    model = given_ids(make_model(kind, **config), max_new_tokens=3)
    contexts = [Context(0, (), list(range(5, 5 + length))) for length in (4, 19, 37, 36, 60)]
    responses = model.respond(contexts)
    assert_close([response.logp for response in responses], expected(model, contexts, responses))
    assert_close(model.score(contexts, responses), expected(model, contexts, responses))


@pytest.mark.parametrize("kind", ["rwkv", "lfm2"])
def test_a_model_whose_cache_cannot_be_reused_is_still_right(kind):
    model = ready(kind)
    shapes = input_shapes(model)
    contexts, _ = play(model, 3)
    responses = model.respond(contexts)
    scores = model.score(contexts, responses)
    assert model.tokens_read == sum(shape.numel() for shape in shapes)
    assert_close([response.logp for response in responses], expected(model, contexts, responses))
    assert_close(scores, expected(model, contexts, responses))


def test_a_full_cache_drops_what_has_gone_unused_for_longest_and_nothing_that_is_in_use():
    cache, past = (
        PrefixCache(budget_bytes=2 * MIN_TOKENS),
        Past(MIN_TOKENS, [torch.zeros(MIN_TOKENS, dtype=torch.int8)]),
    )
    first, second, third = ([token] * MIN_TOKENS for token in range(3))
    cache.start_call("weights")
    assert [cache.keep(ids, past) for ids in (first, second, third)] == [True, True, False]
    cache.start_call("weights")
    cache.find(first)
    cache.start_call("weights")
    assert cache.keep(third, past)
    assert [cache.find(ids).length for ids in (first, second, third)] == [MIN_TOKENS, 0, MIN_TOKENS]
