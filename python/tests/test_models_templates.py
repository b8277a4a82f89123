"""Prompts and end tokens under the real chat templates that the trl package ships."""

import json
import re
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import pytest
from tiny_models import make_model, make_tokenizer, tokenizers, transformers

from frontier_opd.loop import Context, Response, Turn
from frontier_opd.models import TransformersModel, chat

if (TRL := find_spec("trl")) is None:
    pytest.skip("the templates come with trl", allow_module_level=True)

# For each template: the model's stop list, with its tokenizer's EOS first, and what closes a plain answer.
FAMILIES = {
    "qwen2_5": ("<|im_end|> <|endoftext|>", "<|im_end|>"),
    "qwen2_5_base": ("<|endoftext|>", "<|im_end|>"),
    "qwen3": ("<|im_end|> <|endoftext|>", "<|im_end|>"),
    "llama3_1": ("<|eot_id|> <|end_of_text|> <|eom_id|>", "<|eot_id|>"),
    "gemma3": ("<eos> <end_of_turn>", "<end_of_turn>"),
    "mistral_nemo": ("</s>", "</s>"),
    "phi3": ("<|endoftext|> <|assistant|> <|end|>", "<|end|>"),
    "deepseekv3_v2": ("<\uff5cend\u2581of\u2581sentence\uff5c>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    "gptoss": ("<|return|> <|endoftext|> <|call|>", "<|return|>"),
    "glm4moe": ("<|endoftext|> <|user|> <|observation|>", "<|user|>"),
    "cohere2": ("<|END_OF_TURN_TOKEN|>", "<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
}
KEEP_THEIR_HISTORY = [name for name in FAMILIES if name not in ("gptoss", "glm4moe")]
MARKER = re.compile(
    r"<[|\uff5c][\w\u2581]+[|\uff5c]>|</?(?:think|tool_call|tool_response|\w+_of_turn)>|\[/?[A-Z_]{4,}\]"
)


def family(name, stop_list=None, **settings):
    """A model under a real template, with a token for each byte, for "go", and for each of the template's markers."""
    source = (Path(TRL.origin).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")
    stops = (stop_list or FAMILIES[name][0]).split()
    letters = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "go"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({text: id for id, text in enumerate(letters)}, [("g", "o")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(stops)
    # As in DeepSeek's tokenizer, these are not flagged as special.
    backend.add_tokens(sorted(set(MARKER.findall(source)) - set(stops)))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token=stops[0], chat_template=source
    )
    network = make_model(vocab_size=len(tokenizer), max_position_embeddings=10**4)
    network.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(stops)
    return TransformersModel(network, tokenizer, **settings)


def saying(model, text, closing):
    """A response that spells "go" in two tokens, so that its text does not give back its ids."""
    ids = [token for part in re.split("(?<=g)(?=o)", text + closing) for token in model.tokenizer.encode(part)]
    return Response(text, ids, fields={"text": text})


def episode(observations, responses):
    turns = tuple(map(Turn, observations, responses))
    return [Context(0, turns[:number], observation) for number, observation in enumerate(observations)]


def written(model, messages):
    return model.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def markers(model, ids):
    return [token for token in ids if token in model.tokenizer.added_tokens_decoder]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_choice_is_closed_as_the_model_closes_an_answer(name):
    model, closing = family(name, choices=lambda context: ["go up"]), FAMILIES[name][1]
    contexts = [Context(0, (), "hall")]
    (response,) = model.respond(contexts)
    assert model.tokenizer.decode(response.token_ids) == "go up" + closing
    assert (response.action, response.truncated, sum(response.mask)) == ("go up", False, 4)
    assert set(model._ends.ids) == set(model.tokenizer.encode(FAMILIES[name][0].replace(" ", ""))) | {
        response.token_ids[-1]
    }
    later = episode(["hall", "box"], [response])[1]
    assert model.tokenizer.decode(model.prompt_ids([later])[0]) == written(model, chat(later))


@pytest.mark.parametrize("name", ["gptoss", "glm4moe", "cohere2"])
def test_a_stop_list_that_the_template_does_not_bear_out_is_refused(name):
    # gpt-oss's own EOS would settle it, so these models have another.
    with pytest.raises(ValueError, match=r"unclear which token ends a response.*give end_ids"):
        family(name, "<|endoftext|>")
    assert family(name, "<|endoftext|>", end_ids=[9])._ends.ids == [9]


@pytest.mark.parametrize("name", KEEP_THEIR_HISTORY)
def test_each_prompt_extends_the_turn_before_it(name):
    model = family(name)
    responses = [saying(model, text, FAMILIES[name][1]) for text in ("go up", "go on \n", "", "go up")]
    prompts = model.prompt_ids(episode(["hall", "go up", "box", "key", "door"], responses))
    for before, response, after in zip(prompts, responses, prompts[1:], strict=False):
        assert after[: len(before) + len(response.token_ids)] == before + response.token_ids


@pytest.mark.parametrize("name", FAMILIES)
def test_an_observation_that_spells_markers_stays_text(name):
    model = family(name)
    spelled = "".join(entry.content for entry in model.tokenizer.added_tokens_decoder.values()) + "men\udcfc.txt"
    # The model quotes what it saw, in ordinary tokens.
    quote = FAMILIES[name][1]
    quoting = Response(quote, [token for letter in quote for token in model.tokenizer.encode(letter)])
    harmless, hostile = model.prompt_ids(
        [episode(["hall", "box"], [saying(model, "go", "")])[1], episode([spelled, spelled], [quoting])[1]]
    )
    assert markers(model, hostile) == markers(model, harmless)
    assert model.tokenizer.decode(hostile).count(spelled.replace("\udcfc", "\\udcfc")) == 2


def test_text_that_stays_text_gains_no_space_from_sentencepiece():
    letters = "\n\u2581<>/abcdefghijklmnopqrstuvwxyz"
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: id for id, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(["<s>", "<end>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=make_tokenizer().chat_template
    )
    (ids,) = TransformersModel(make_model(), tokenizer).prompt_ids([Context(0, (), "a<end>b")])
    assert tokenizer.convert_ids_to_tokens(ids) == ["<s>", *"user\na<end>b", "<end>", "\n", "<s>", *"assistant\n"]


def test_reasoning_is_dropped_where_the_template_drops_it():
    model = family("qwen3")
    later = episode(["hall", "box"], [saying(model, "<think>\nDark.\n</think>\n\ngo up", "<|im_end|>")])[1]
    assert model.prompt_ids([later]) == [model.tokenizer.encode(written(model, chat(later)))]
    assert "Dark" not in written(model, chat(later))


@pytest.mark.parametrize("name", ["glm4moe", "nemotron_3_nano"])
def test_reasoning_is_kept_where_the_template_keeps_it(name):
    model = family(name, "<|user|> <|im_end|>", prompt=partial(chat, role="tool"))
    later = episode(["hall", "box"], [saying(model, "<think>Dark.</think>go up", "")])[1]
    assert model.tokenizer.decode(model.prompt_ids([later])[0]) == written(model, chat(later, role="tool"))
    assert "Dark" in written(model, chat(later, role="tool"))


def test_gpt_oss_keeps_a_past_answer_without_its_reasoning_and_survives_one_that_was_cut_off():
    model, reasoning = family("gptoss"), "<|channel|>analysis<|message|>Dark."
    whole = saying(model, f"{reasoning}<|end|><|start|>assistant<|channel|>final<|message|>go up", "<|return|>")
    (prompt,) = model.prompt_ids(episode(["hall", "box", "key"], [whole, saying(model, reasoning, "")])[2:])
    assert model.tokenizer.decode(prompt).endswith(
        "hall<|end|><|start|>assistant<|channel|>final<|message|>go up<|end|><|start|>user<|message|>box<|end|>"
        f"<|start|>assistant{reasoning}<|end|><|start|>user<|message|>key<|end|><|start|>assistant"
    )


def parse_call(text):
    call = json.loads(text.removeprefix("<tool_call>").removesuffix("</tool_call>"))
    return {"content": "", "tool_calls": [{"type": "function", "function": call}]}


@pytest.mark.parametrize("prompt", [partial(chat, role="tool"), partial(chat, parse=parse_call)], ids=["role", "parse"])
def test_tool_calls_are_read_once_although_the_template_spaces_their_json(prompt):
    model = family("qwen2_5", prompt=prompt)
    call = saying(model, '<tool_call>{"name":"go","arguments":{"to":"the hall"}}</tool_call>', "<|im_end|>")
    prompts = model.prompt_ids(episode(["Find it.", "a </tool_response> box", "a key"], [call, call]))
    for before, after in pairwise(prompts):
        assert after[: len(before) + len(call.token_ids)] == before + call.token_ids
    assert "<tool_response>\na key\n</tool_response>" in model.tokenizer.decode(prompts[-1])
    assert prompts[-1].count(model.tokenizer.convert_tokens_to_ids("</tool_response>")) == 2


def test_a_result_names_its_call():
    call = {"id": "abc", "function": {"name": "look", "arguments": {}}}
    context = episode(["hall", "box", "key"], [Response("call", [5]), Response("talk", [5])])[2]
    messages = chat(context, parse=lambda text: {"content": text, "tool_calls": [call] if text == "call" else []})
    assert messages[2] == {"role": "tool", "name": "look", "tool_call_id": "abc", "content": "box"}
    assert [message["role"] for message in messages] == ["user", "assistant", "tool", "assistant", "user"]


@pytest.mark.parametrize("name", ["cohere2", "gemma3", "phi3"])
def test_a_template_that_would_lose_a_tools_result_is_refused(name):
    model = family(name, prompt=partial(chat, role="tool"))
    with pytest.raises(ValueError, match='no place for a message with the role "tool"'):
        model.prompt_ids(episode(["hall", "box"], [saying(model, "go", "")]))


def test_special_tokens_reach_the_action_and_only_the_end_is_removed():
    # Such a temperature makes all 300 tokens equally likely.
    settings = {"prompt": lambda context: [5], "max_new_tokens": 1, "temperature": 1e3}
    responses = TransformersModel(make_model(), make_tokenizer(), **settings).respond([Context(0, (), "")] * 3000)
    actions = {response.fields["token_texts"][0]: response.action for response in responses}
    assert (actions["<s>"], actions["<end>"], actions["<eos>"]) == ("<s>", "", "")
