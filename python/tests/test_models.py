"""`TransformersModel`, and through it what the ready models share, against plain forward passes."""

import random
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import tiny_models as tiny
from tiny_models import (
    Counting,
    assert_close,
    expected,
    input_shapes,
    make_model,
    make_tokenizer,
    openings,
    play,
    ready,
    torch,
)

from frontier_opd.loop import BridgeLoop, Context, ContextFull, Options, Response, Turn
from frontier_opd.models import TransformersModel, chat
from frontier_opd.models.network import where_kernels_run
from frontier_opd.models.passes import plan_passes

KINDS = ["llama", "gpt2", "gemma2", "rwkv"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0}, {"temperature": 0.5, "top_p": 0.6}])
def test_padded_batches_give_the_log_probs_at_temperature_one(kind, sampling):
    model, contexts = ready(kind, **sampling), openings(5)
    responses = model.respond(contexts)
    right = expected(model, contexts, responses)
    assert_close([response.logp for response in responses], right)
    assert_close(model.score(contexts, responses), right)


def test_dropout_and_the_models_own_settings_are_set_aside_and_put_back():
    model, contexts = ready("gpt2"), openings(3)
    own = model.model.generation_config
    own.update(repetition_penalty=5.0, suppress_tokens=list(range(100)), do_sample=True, top_k=1, num_beams=2)
    model.model.train().lm_head.eval()
    responses = model.respond(contexts)
    scores = model.score(contexts, responses)
    assert model.model.training and not model.model.lm_head.training and model.model.generation_config is own
    model.model.eval()
    assert_close(scores, expected(model, contexts, responses))
    assert_close([response.logp for response in responses], scores)


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_tokens_are_sampled_as_often_as_the_temperature_says(temperature):
    model = ready(prompt=lambda context: [5, 6], max_new_tokens=1, temperature=temperature)
    counts = Counter(response.token_ids[0] for response in model.respond(openings(1) * 3000))
    with torch.no_grad():
        shares = (model.model(torch.tensor([[5, 6]])).logits[0, -1] / temperature).softmax(0)
    assert max(abs(counts[token] / 3000 - share) for token, share in enumerate(shares.tolist())) < 0.025


def test_padding_of_a_past_response_stays_out_of_the_prompt():
    model = ready()
    ids = [*model.tokenizer.encode("go north"), *model.tokenizer.encode("<end>")]
    plain, padded = Response("go north", ids), Response("go north", [*ids, 0, 0], [1] * len(ids) + [0, 0])
    first, second = model.prompt_ids([Context(0, (Turn("hall", said),), "box") for said in (plain, padded)])
    assert first == second


def test_a_response_stops_at_its_end_token_and_keeps_it():
    model = ready(end_ids=range(100), max_new_tokens=3, action=str.upper)
    responses = model.respond(openings(12) * 3)
    assert {len(response.token_ids) for response in responses} == {1, 2, 3}
    for response in responses:
        *body, last = response.token_ids
        assert min(body, default=100) >= 100 and (last < 100 or len(body) == 2)
        assert response.action == model.tokenizer.decode(body if last < 100 else [*body, last]).upper()
        assert response.truncated == (last >= 100)


def test_choices_constrain_the_sampling_and_not_the_log_probs():
    offered = [["go", "go north", "open the door"], ["café"], ["the key is in the box, in the hall"]]
    model, contexts = ready(choices=lambda context: offered[context.task], temperature=20), openings(3) * 20
    responses = model.respond(contexts)
    for task, choices in enumerate(offered):
        assert {response.action for response in responses[task::3]} == set(choices)
    assert all("".join(response.fields["token_texts"]) == response.action + "<end>" for response in responses)
    assert_close([response.logp for response in responses[:6]], expected(model, contexts[:6], responses[:6]))


@pytest.mark.parametrize("template", [tiny.PLAIN, tiny.TRIMS, tiny.SPACED], ids=["plain", "trims", "spaced"])
def test_thirty_turns_are_scored_in_one_pass(template):
    # The template would write <end> for an EOS token that ended a response, and so change the history.
    student, teacher = (ready(template=template, weights=number, end_ids=[tiny.END]) for number in (0, 1))
    contexts, responses = play(student, 30)
    respelled = [student.tokenizer.encode(r.fields["text"]) != r.token_ids for r in responses]
    assert sum(respelled) > 5, "the test needs responses whose text does not give back their ids"
    shapes = input_shapes(teacher)
    scores = teacher.score(contexts, responses)
    length = len(teacher.prompt_ids(contexts)[-1]) + len(responses[-1].token_ids) - 1
    assert shapes == [(1, length)] and teacher.tokens_read == length
    assert_close(scores, expected(teacher, contexts, responses))
    assert_close(scores, [teacher.score([c], [r])[0] for c, r in zip(contexts, responses, strict=True)])


@pytest.mark.parametrize("template", [tiny.CUTS_RESPONSES, tiny.FORGETS], ids=["cuts responses", "forgets"])
def test_a_template_that_rewrites_history_is_obeyed(template):
    model = ready(template=template, choices=lambda context: ["go north", "open the door"])
    contexts, responses = play(model, 6)
    prompts = [model.tokenizer.apply_chat_template(chat(c), add_generation_prompt=True)["input_ids"] for c in contexts]
    assert model.prompt_ids(contexts) == prompts
    assert_close(model.score(contexts, responses), expected(model, contexts, responses))


def test_a_prompt_reads_as_the_template_wrote_it():
    def examples_and_last_turns(context):
        example = [{"role": "user", "content": "hall"}, {"role": "assistant", "content": "go"}]
        return example + chat(context)[-5:]

    for prompt in (chat, examples_and_last_turns, lambda context: chat(context, system="the \U0010fffd key")):
        model = ready(prompt=prompt)
        contexts, _ = play(model, 5)
        for context, ids in zip(contexts, model.prompt_ids(contexts), strict=True):
            text = model.tokenizer.apply_chat_template(prompt(context), add_generation_prompt=True, tokenize=False)
            assert model.tokenizer.decode(ids) == text


def test_a_template_that_takes_only_some_conversations_still_works():
    needs_system = "{% if messages[0].role != 'system' %}{{ raise_exception('no system') }}{% endif %}" + tiny.PLAIN
    model = ready(template=needs_system, end_ids=[tiny.END], prompt=lambda context: chat(context, system="go"))
    assert model.tokenizer.decode(model.prompt_ids(openings(1))[0]).startswith("<s>system\ngo<end>")


def test_a_token_that_also_closes_the_reasoning_does_not_end_a_response():
    in_parts = tiny.template("('<s>final ' if m.role == 'assistant' else '') + m.content")
    assert ready(template=in_parts)._ends.ids == [0] and ready()._ends.ids == [tiny.END, 0]


def test_template_variables_reach_the_template():
    model = TransformersModel(make_model(), make_tokenizer(tiny.template(start="mood")), template={"mood": "calm"})
    assert model.tokenizer.decode(model.prompt_ids(openings(1))[0]).endswith("calm")


def test_requests_in_any_order_get_their_own_values_from_the_fewest_passes():
    rng = random.Random(0)
    for _ in range(300):
        prompts, responses = ([rng.choices((0, 1), k=rng.randint(n, 3)) for _ in range(8)] for n in (1, 0))
        passes, read = plan_passes(prompts, responses), [[] for _ in prompts]
        for one in passes:
            for request, part in one.parts.items():
                read[request] = [one.ids[: position + 1] for position in one.positions[part]]
        pairs, seen = list(zip(prompts, responses, strict=True)), [tuple(one.ids) for one in passes]
        assert read == [[p + r[: n + 1] for n in range(len(r))] for p, r in pairs]
        whole = {tuple(p + r) for p, r in pairs if r}
        assert sorted(seen) == sorted(a for a in whole if not any(a != b and b[: len(a)] == a for b in whole))


@pytest.mark.parametrize("kind", KINDS)
def test_logits_are_made_only_for_the_responses(kind):
    model, contexts, rows = ready(kind), openings(4), []
    model.model.get_output_embeddings().register_forward_hook(lambda _, __, out: rows.append(out.shape[:-1].numel()))
    responses = model.respond(contexts)
    assert max(rows) <= len(contexts)
    rows.clear()
    model.score(contexts, responses)
    assert sum(rows) == sum(len(response.token_ids) for response in responses)


def test_batches_stay_within_the_token_budget():
    model, contexts = ready(batch_tokens=90), [*openings(8)[::-1], *openings(3), Context(0, (), "hall " * 99)]
    shapes = input_shapes(model)
    responses = model.respond(contexts)
    scores = model.score(contexts, responses)
    assert all(rows * width <= 90 or rows == 1 for rows, width in shapes) and max(shapes)[0] > 1
    assert_close(scores, expected(model, contexts, responses))
    assert model.respond([]) == model.score([], []) == [] and model.score(contexts[:1], [Response("", [])]) == [[]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_models(dtype):
    model, contexts = ready(), openings(3)
    model.model.to(dtype)
    responses = model.respond(contexts)
    assert_close(model.score(contexts, responses), expected(model, contexts, responses), 0.1)


def test_a_model_loads_from_a_folder(tmp_path):
    saved = ready(temperature=0)
    saved.model.save_pretrained(tmp_path)
    saved.tokenizer.save_pretrained(tmp_path)
    loaded = TransformersModel(tmp_path, temperature=0, max_new_tokens=4)
    assert loaded.respond(openings(1))[0].token_ids == saved.respond(openings(1))[0].token_ids


def test_a_teacher_with_another_tokenizer_is_refused():
    contexts = openings(1)
    responses = ready(choices=lambda context: ["open the door"]).respond(contexts)
    teacher = TransformersModel(make_model(), make_tokenizer(corpus=["quick brown foxes jump over lazy dogs by twos"]))
    with pytest.raises(ValueError, match=r"task 0, turn 0: the response 'open the door<end>'.*share a tokenizer"):
        teacher.score(contexts, responses)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompt": lambda context: "go north"}, "task 0, turn 0: a prompt is a list of messages or of token ids"),
        ({"prompt": lambda context: [[1, 2]]}, "a prompt is a list of messages or of token ids"),
        ({"prompt": lambda context: []}, "the prompt is empty"),
        ({"prompt": lambda context: [1, 300]}, "token id 300 is outside the model's vocabulary of 300"),
        ({"context_tokens": 513, "kind": "gpt2"}, "positions hold only up to 512 tokens"),
        ({"stop": "Observation:"}, "stop must be a list of texts"),
        ({"cache_bytes": -1}, "cache_bytes must be"),
        ({"seed": 0.5}, "seed must be"),
        ({"choices": lambda context: []}, "choices must give a list of one or more texts"),
        ({"choices": lambda context: "go"}, "choices must give a list of one or more texts"),
        ({"template": None}, "no chat template"),
        ({"temperature": -1}, "temperature must be"),
        ({"top_p": 0}, "top_p must be"),
        ({"max_new_tokens": 0}, "max_new_tokens must be"),
        ({"batch_tokens": 0}, "batch_tokens must be"),
        ({"end_ids": []}, "no token ends a response"),
        ({"top_k": 5}, "top_k"),
    ],
)
def test_bad_input_names_its_cause(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ready(**settings).respond(openings(1))


def test_a_missing_package_names_the_extra():
    code = "import sys; sys.modules['torch'] = None; from frontier_opd.models import TransformersModel"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "TransformersModel needs torch: install frontier-opd[transformers]" in done.stderr


def test_the_loop_saves_each_models_log_probs_under_its_own_prompt():
    student, teacher = ready(), ready(weights=1, prompt=lambda context: chat(context, system="open the door"))
    options = Options(trajectories=2, max_turns=6, budget=2, margin=-100, allow_suspect=True)
    result = BridgeLoop(Counting, student, teacher, tasks=[0], options=options).run()
    assert Counter(row["source"] for row in result.pool) == {"student": 12, "bridge": 2}
    rows, world, history = result.rollouts[:6], Counting(), ()
    observation = world.reset(0)
    for row in rows:
        context = Context(0, history, observation)
        response = Response(row["action"], row["token_ids"], fields={"text": row["text"]})
        assert_close([row["student_logp"]], expected(student, [context], [response]))
        assert_close([row["teacher_logp"]], expected(teacher, [context], [response]))
        history, observation = (*history, Turn(observation, response)), world.step(row["action"]).observation


def keyed(contexts):
    return [replace(context, turn_key=f"turn {number}") for number, context in enumerate(contexts)]


def said(responses):
    return [response.token_ids for response in responses]


@pytest.mark.parametrize("kind", ["llama", "rwkv"])
@pytest.mark.parametrize("seed", [None, 7])
def test_a_turn_draws_the_same_tokens_in_any_batch_and_others_in_the_next_run(kind, seed):
    first, second = (ready(kind, seed=seed, top_p=0.9) for _ in range(2))
    contexts = keyed(openings(3) * 2)
    for number, model in enumerate((first, second)):
        torch.manual_seed(0 if seed is None else number)
        model.start_run()
    together = said(first.respond(contexts))
    assert together == [said(second.respond([context]))[0] for context in contexts[::-1]][::-1]
    assert together[:3] != together[3:]
    first.start_run()
    assert said(first.respond(contexts)) != together


def test_a_turn_that_is_asked_for_again_draws_afresh_unless_its_call_failed():
    """A subclass may draw several responses for a turn, or draw until one is legal."""
    failures = [ValueError("no action")]

    def action(text):
        if failures:
            raise failures.pop()
        return text

    model, unbroken, contexts = ready(seed=0, action=action), ready(seed=0), keyed(openings(1))
    model.start_run()
    unbroken.start_run()
    with pytest.raises(ValueError, match="no action"):
        model.respond(contexts)
    drawn = said(model.respond(contexts * 2)) + said(model.respond(contexts))
    assert len(set(map(tuple, drawn))) == 3
    assert drawn == said(unbroken.respond(contexts * 3))


def test_calls_outside_a_run_draw_afresh():
    model, contexts = ready(seed=0), keyed(openings(2))
    assert said(model.respond(contexts)) != said(model.respond(contexts))


def test_the_end_of_a_choice_is_masked_unless_the_model_chose_it():
    model = ready(choices=lambda context: ["go", "go north"], temperature=50)
    masks = {response.action: response.mask for response in model.respond(openings(1) * 30)}
    assert masks == {"go": [1, 1], "go north": [1] * len(model.tokenizer.encode("go north")) + [0]}


@pytest.mark.parametrize("kind", ["llama", "rwkv"])
def test_a_stop_string_ends_a_response_and_stays_out_of_the_action(kind):
    (free,) = ready(kind, max_new_tokens=30, temperature=0, end_ids=[1]).respond(openings(1))
    stop = make_tokenizer().decode(free.token_ids[:6])[-3:]
    (response,) = ready(kind, max_new_tokens=30, temperature=0, end_ids=[1], stop=[stop], action=str).respond(
        openings(1)
    )
    assert response.token_ids == free.token_ids[: len(response.token_ids)] and len(response.token_ids) <= 6
    assert response.fields["text"].startswith(response.action + stop) and stop not in response.action
    assert free.truncated and not response.truncated


def test_an_id_in_the_padding_of_the_output_layer_is_never_drawn():
    model = TransformersModel(make_model(vocab_size=600), make_tokenizer(), max_new_tokens=4)
    contexts = openings(4) * 5
    responses = model.respond(contexts)
    assert max(map(max, said(responses))) < len(model.tokenizer) <= 300
    assert_close([response.logp for response in responses], expected(model, contexts, responses))


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("gpt2", {"n_positions": 40}),
        ("llama", {"max_position_embeddings": 40}),
        ("llama", {"max_position_embeddings": 40, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
        (
            "llama",
            {
                "max_position_embeddings": 160,
                "rope_parameters": {
                    "rope_type": "longrope",
                    "factor": 4.0,
                    "original_max_position_embeddings": 40,
                    "short_factor": [1.0] * 4,
                    "long_factor": [4.0] * 4,
                },
            },
        ),
    ],
    ids=["table", "rotary", "dynamic", "longrope"],
)
@pytest.mark.parametrize("cache_bytes", [0, 10**6])
def test_turns_past_the_context_are_named_and_the_others_are_right(kind, config, cache_bytes):
    settings = {"prompt": lambda context: [5] * context.observation, "max_new_tokens": 4, "end_ids": [1]}
    model = TransformersModel(make_model(kind, **config), make_tokenizer(), cache_bytes=cache_bytes, **settings)
    contexts = [Context(0, (), length) for length in (3, 40, 38, 99)]
    with pytest.raises(ContextFull, match="need 41 tokens, but the model's context holds 40") as caught:
        model.respond(contexts)
    assert caught.value.indices == [1, 3]
    responses = model.respond(contexts[::2])
    assert [(len(response.token_ids), response.truncated) for response in responses] == [(4, True), (2, True)]
    assert_close([response.logp for response in responses], expected(model, contexts[::2], responses))
    assert_close(model.score(contexts[::2], responses), expected(model, contexts[::2], responses))
    with pytest.raises(ContextFull) as caught:
        model.score(contexts[::2], responses[::-1])
    assert caught.value.indices == [1]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LoraConfig", {"target_modules": ["k_proj", "embed_tokens", "lm_head"], "init_lora_weights": False}),
        ("PromptTuningConfig", {"num_virtual_tokens": 4}),
        ("PrefixTuningConfig", {"num_virtual_tokens": 4}),
    ],
)
@pytest.mark.parametrize("cache_bytes", [0, 10**6])
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_peft_wrappers_give_their_own_log_probs(name, options, cache_bytes):
    peft = pytest.importorskip("peft")
    wrapped = peft.get_peft_model(make_model(), getattr(peft, name)(task_type="CAUSAL_LM", **options)).eval()
    wrapped.generation_config = tiny.transformers.GenerationConfig(repetition_penalty=3.0, suppress_tokens=[5, 6, 7])
    model, contexts = (
        TransformersModel(wrapped, make_tokenizer(), max_new_tokens=4, cache_bytes=cache_bytes),
        openings(9),
    )
    responses = model.respond(contexts)
    assert_close([response.logp for response in responses], expected(model, contexts, responses))
    assert_close(model.score(contexts, responses), expected(model, contexts, responses))


@pytest.mark.parametrize("kind", KINDS)
def test_logits_come_on_request_without_reading_the_tokens_again(kind):
    model = ready(kind)
    contexts = [replace(context, wants_logits=True) for context in openings(3)]
    responses = model.respond(contexts)
    scores, read = model.score(contexts, responses), model.tokens_read
    for prompt, response, scored in zip(model.prompt_ids(contexts), responses, scores, strict=True):
        logits = model.model(torch.tensor([prompt + response.token_ids])).logits[0, len(prompt) - 1 : -1]
        for given in (response.logits(), scored.logits()):
            assert not given.requires_grad
            torch.testing.assert_close(given, logits[:, : len(model.tokenizer)], atol=1e-4, rtol=0)
    # Gemma 2 caps its logits, which takes a pass over one token each time.
    assert model.tokens_read - read == (6 if kind == "gemma2" else 1)


@pytest.mark.parametrize(
    ("hip", "capability", "stays"), [(None, (8, 0), True), (None, (7, 5), False), ("6", (9, 4), False)]
)
def test_logits_leave_a_gpu_that_the_kernels_do_not_run_on(monkeypatch, hip, capability, stays):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    logits = SimpleNamespace(is_cuda=True, device="cuda", cpu=lambda: "on the host")
    assert where_kernels_run(logits) == (logits if stays else "on the host")


def test_a_model_that_has_diverged_is_refused():
    model = ready()
    model.model.lm_head.weight.data[7] = torch.nan
    with pytest.raises(ValueError, match="logits hold NaN"):
        model.respond(openings(1))


def run(student, teacher, environment=Counting, **options):
    options = Options(**{"trajectories": 2, "max_turns": 5, "budget": 1, "allow_suspect": True, **options})
    return BridgeLoop(environment, student, teacher, tasks=[0, 1], options=options).run()


def test_a_seeded_run_does_not_depend_on_its_batch_size():
    pools = [run(ready(seed=3), ready(weights=1, seed=4), batch_size=size).pool for size in (1, 4)]
    assert [row["token_ids"] for row in pools[0]] == [row["token_ids"] for row in pools[1]]


def test_only_the_episodes_that_outgrow_the_teacher_end_early():
    class LongForOneTask(Counting):
        def reset(self, task):
            self.observation = "hall " * (1 + 50 * task)
            return super().reset(task)

        def step(self, action):
            return replace(super().step(action), observation=self.observation)

    result = run(ready(), ready(weights=1, context_tokens=220), LongForOneTask)
    turns = Counter(row["task"] for row in result.rollouts)
    assert turns[0] == 10 and 0 < turns[1] < 10 and result.metrics()["episodes/context_full"] == 2
    assert all(len(row["student_prompt_ids"]) + len(row["token_ids"]) <= 220 for row in result.pool)


def test_ranking_by_the_exact_kl_reads_no_token_again():
    results = [
        run(ready(seed=3), ready(weights=1), budget=0, batch_size=1, rank_by=rank_by)
        for rank_by in ("disagreement", "reverse_kl")
    ]
    for side in ("tokens_read/student", "tokens_read/teacher"):
        # One token shows that the model does nothing to its logits after the output layer.
        assert results[1].metrics()[side] == results[0].metrics()[side] + 1
    row = results[1].rollouts[-1]
    ids, known = torch.tensor([[*row["student_prompt_ids"], *row["token_ids"]]]), len(make_tokenizer())
    student, teacher = (
        make_model(seed=seed)(ids).logits[0, -len(row["token_ids"]) - 1 : -1, :known].log_softmax(1) for seed in (0, 1)
    )
    assert row["reverse_kl"] == pytest.approx((student.exp() * (student - teacher)).sum(1).mean().item(), abs=1e-3)


def test_a_model_without_positions_may_be_given_a_longer_context():
    assert TransformersModel(make_model("rwkv"), make_tokenizer(), context_tokens=5000).context_tokens == 5000
