"""Tokenizers, chat templates and random models made on the spot, and a slow, plain way to score with them."""

import pytest

from frontier_opd import models
from frontier_opd.loop import Context, Step, Turn

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

CORPUS = ["You are in the hall. The key is in the box.", "go north", "open the door", "system user assistant café"]
END = 2


def template(content="m.content", header="'<s>' + m.role + '\n'", start="'<s>assistant\n'"):
    turns = "{% for m in messages %}{{ " + header + " }}{{ " + content + " }}{{ '<end>\n' }}{% endfor %}"
    return turns + "{% if add_generation_prompt %}{{ " + start + " }}{% endif %}"


PLAIN = template()
TRIMS = template("m.content | trim")
SPACED = template("m.content | trim", header="'<s>' + m.role + ' '", start="'<s>assistant'")
# Like templates that drop reasoning from past responses, or old observations.
CUTS_RESPONSES = template("m.content[1:] if m.role == 'assistant' else m.content")
FORGETS = template("m.content if loop.last or m.role == 'assistant' else 'forgotten'")


def make_tokenizer(chat_template=PLAIN, corpus=CORPUS):
    """Byte-level BPE, in which most texts have several spellings. Its EOS is not the template's end of turn."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300, special_tokens=["<eos>", "<s>", "<end>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(corpus, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", chat_template=chat_template
    )


def make_model(kind="llama", seed=0, **changes):
    small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.3}
    rotary = {"intermediate_size": 16, "num_key_value_heads": 1, "max_position_embeddings": 4096}
    own = {
        "llama": rotary,
        "gpt2": {"n_positions": 512},
        "gemma2": {**rotary, "head_dim": 8, "final_logit_softcapping": 1.5, "sliding_window": 8},
        "rwkv": {"num_hidden_layers": 2, "rescale_every": 0},  # It ignores the attention mask.
        "recurrent_gemma": {**rotary, "num_hidden_layers": 3, "head_dim": 8, "lru_width": 16},
        "llama4_text": {**rotary, "head_dim": 8, "intermediate_size_mlp": 16, "num_local_experts": 2},
        "lfm2": {**rotary, "num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    }
    ids = {"vocab_size": 300, "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": None}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **small | own[kind] | ids | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def ready(kind="llama", template=PLAIN, weights=0, **settings):
    return models.TransformersModel(
        make_model(kind, weights), make_tokenizer(template), **{"max_new_tokens": 4, **settings}
    )


def expected(model, contexts, responses):
    prompts = model.prompt_ids(contexts)
    return [reference(model.model, p, r.token_ids) for p, r in zip(prompts, responses, strict=True)]


def input_shapes(model):
    shapes = []
    model.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    return shapes


def reference(model, prompt, response):
    """One sequence, no padding, all logits."""
    ids = torch.tensor([[*prompt, *response]])
    with torch.no_grad():
        logp = model(input_ids=ids).logits[0, -ids.shape[1] : -1].double().log_softmax(-1)
    return logp.gather(1, ids[0, 1:, None])[len(prompt) - 1 :, 0].tolist()


class Counting:
    """An environment that takes any action."""

    def reset(self, task):
        self.said = ""
        return f"You are in the hall {task}."

    def step(self, action):
        self.said += action
        return Step(f"{len(self.said)} keys", legal=True)

    def state_key(self):
        return f"said {self.said}"


def openings(count):
    """First turns, whose prompts differ in length."""
    return [Context(task, (), "You are in the hall." + " go north" * task) for task in range(count)]


def play(model, turns):
    """The contexts and responses of one trajectory."""
    contexts, responses = [], []
    for turn in range(turns):
        history = tuple(Turn(c.observation, r) for c, r in zip(contexts, responses, strict=True))
        contexts.append(Context("task", history, f"You are in the hall {turn}."))
        responses += model.respond(contexts[-1:])
    return contexts, responses


def assert_close(rows, expected, tolerance=1e-4):
    assert len(rows) == len(expected)
    for row, values in zip(rows, expected, strict=True):
        assert list(row) == pytest.approx(list(values), abs=tolerance)
