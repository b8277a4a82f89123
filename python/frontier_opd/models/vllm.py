"""A student or teacher behind a vLLM server. Only token ids go in and out, so the server tokenizes nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from transformers import AutoTokenizer, GenerationConfig

from ..adapters import vllm_logprobs
from .base import Reading, Request, Sample, Settings, TokenModel, derive_seed, require_count
from .client import Client, TokenGate
from .passes import Pass

_PROBE = "The key is in the box"
# Whatever a request leaves out, the server takes from the model's own generation settings.
_NO_OTHER_SAMPLING = {"top_k": 0, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_MOST_DRAWS = 4
_ROUNDING_NATS = 0.01


class VllmModel(TokenModel):
    """The loop's `Model` for a vLLM server. Making one scores a few tokens, to refuse a server that cannot.

    Args:
        url: Such as `http://localhost:8000`, with or without `/v1`.
        model: The name that the server knows the model by.
        tokenizer: By default, the one under that name.
        api_key: Sent to `url`, and never saved or printed.
        concurrency: The most requests at a time.
        batch_tokens: The most tokens being scored at a time. The server makes logits for every one of them, in memory
            that it has not set aside. A longer sequence goes alone.
        timeout: The seconds to wait for each reply.
        retries: How often a request is repeated after a time-out, a lost connection or a busy server.
        settings: `prompt`, `action` and the other fields of `Settings`.
    """

    def __init__(
        self,
        url: str,
        model: str,
        tokenizer: Any = None,
        *,
        api_key: str | None = None,
        concurrency: int = 32,
        batch_tokens: int = 16384,
        timeout: float = 600,
        retries: int = 4,
        **settings: Any,
    ) -> None:
        require_count("batch_tokens", batch_tokens)
        checked = Settings(**settings)
        self._client, self._name = Client(url, api_key, concurrency, timeout, retries), model
        self._scoring = TokenGate(batch_tokens)
        if tokenizer is None:
            tokenizer = AutoTokenizer.from_pretrained(model)
        super().__init__(tokenizer, checked, _own_end_ids(tokenizer) if checked.end_ids is None else None)
        self._probe()
        if (length := self._client.max_model_len(model)) is not None:
            # The server scores a sequence only while generating a token after it, which needs a place too.
            self.context_tokens = min(length - 1, checked.context_tokens or length)

    def _generate(self, requests: Sequence[Request]) -> list[Sample]:
        samples = self._client.map(self._generate_one, requests)
        self.tokens_read += sum(len(request.prompt) for request in requests)
        self.tokens_read += sum(len(sample.ids) - 1 for sample in samples)
        return samples

    def _read(self, passes: Sequence[Pass]) -> list[Reading]:
        self.tokens_read += sum(len(one.ids) for one in passes)
        return self._client.map(self._read_one, passes)

    def _longest_choice(self, choices: dict[str, tuple[int, ...]]) -> int:
        """The server may spell a choice with any tokens, at worst one for each byte."""
        return max(len(choice.encode(errors="backslashreplace")) for choice in choices) + 1

    def _generate_one(self, request: Request) -> Sample:
        """The server may draw an id from the padding of the output layer. Such a response is drawn again."""
        for attempt in range(_MOST_DRAWS):
            sample = self._draw(request, derive_seed(request.seed, attempt))
            if max(sample.ids) < self._codec.id_count:
                return sample
        raise ValueError(f"{self._client.url} keeps giving ids that the tokenizer lacks, such as {max(sample.ids)}")

    def _draw(self, request: Request, seed: int) -> Sample:
        settings = self.settings
        # The log-probs of sampled tokens come after a constraint and, on some servers, after the sampling settings.
        unchanged = request.choices is None and settings.temperature == 1 and settings.top_p == 1
        body: dict[str, Any] = {
            **_NO_OTHER_SAMPLING,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "seed": seed,
            "max_tokens": request.max_tokens,
            "stop_token_ids": list(self._ends.ids),
            "logprobs": 0 if unchanged else None,
        }
        if request.choices is not None:
            body["structured_outputs"] = {"choice": list(request.choices)}
        elif settings.stop:
            body.update(stop=list(settings.stop), skip_special_tokens=False)
        choice = self._complete(request.prompt, body)

        ids, reason = choice.get("token_ids"), choice.get("finish_reason")
        if reason not in ("stop", "length") or not ids:
            raise ValueError(f"{self._client.url} gave no whole response as token ids; its finish_reason is {reason!r}")
        if isinstance(choice.get("stop_reason"), str):
            # The server looks for stop strings in the text, by when it may have made further tokens.
            ids = next((ids[:end] for end in range(1, len(ids)) if self._ends.reached(ids[:end])), ids)
        elif reason == "stop" and ids[-1] in self._codec.added and ids[-1] not in self._ends.ids:
            # The server also stops at the tokens of the model's generation settings, which we may not have had.
            self._ends.ids.append(ids[-1])
        return Sample(ids, choice["logprobs"]["token_logprobs"][: len(ids)] if unchanged else None)

    def _read_one(self, one: Pass) -> Reading:
        with self._scoring.admit(len(one.ids)):
            choice = self._complete(one.ids, {"max_tokens": 1, "prompt_logprobs": 0})
        first = one.positions[0]
        logp = vllm_logprobs(choice, one.ids[first:], one.ids[:first])
        return Reading([logp[position - first] for position in one.positions])

    def _complete(self, ids: list[int], body: dict[str, Any]) -> dict[str, Any]:
        choice = self._client.complete({"model": self._name, "prompt": ids, "return_token_ids": True, **body})
        if choice.get("prompt_token_ids") not in (None, ids):
            raise ValueError(f"{self._client.url} read other token ids than the {len(ids)} that it was sent")
        return choice

    def _probe(self) -> None:
        ids = list(self._codec.encode(_PROBE))
        choice = self._complete(ids, {"max_tokens": 1, "prompt_logprobs": 1, "logprobs": 0, "temperature": 0})
        if choice.get("prompt_logprobs") is None or choice.get("prompt_token_ids") is None:
            raise ValueError(
                f"{self._client.url} cannot score given tokens: its reply lacks prompt_logprobs or prompt_token_ids. "
                "vLLM returns both; most other OpenAI-compatible servers do not"
            )
        vllm_logprobs(choice, ids[1:], ids[:1])
        self._refuse_logits(choice)
        entries = zip(choice["prompt_logprobs"][1:], ids[1:], strict=True)
        theirs = [entry[str(token)].get("decoded_token") for entry, token in entries]
        ours = self._codec.token_texts(ids)[1:]
        # A server that was started without a tokenizer has no texts. Spaces are written in several ways.
        if None not in theirs and _letters(theirs) != _letters(ours):
            raise ValueError(f"{self._client.url} has another tokenizer: it reads {ours} as {theirs}")

    def _refuse_logits(self, choice: dict[str, Any]) -> None:
        """A log-prob is at most 0, and that of the likeliest token is at least what a uniform draw would give it."""
        entries = [entry for position in choice["prompt_logprobs"][1:] for entry in position.values()]
        greedy = (choice.get("logprobs") or {}).get("token_logprobs") or []
        likeliest = [*greedy, *(entry["logprob"] for entry in entries if entry.get("rank") == 1)]
        highest = max([*greedy, *(entry["logprob"] for entry in entries)])
        uniform = -math.log(2 * self._codec.id_count)  # The output layer may be padded.
        if highest > _ROUNDING_NATS or min(likeliest, default=0) < uniform:
            raise ValueError(
                f"{self._client.url} returns logits, not log-probs: start it with --logprobs-mode raw_logprobs"
            )


def _own_end_ids(tokenizer: Any) -> int | list[int] | None:
    """Return the stop list in the generation settings that lie beside the tokenizer, if there are any."""
    if not tokenizer.name_or_path:
        return None
    try:
        end_ids: int | list[int] | None = GenerationConfig.from_pretrained(tokenizer.name_or_path).eos_token_id
    except OSError:
        return None
    return end_ids


def _letters(texts: Sequence[str]) -> list[str]:
    return [letter for letter in "".join(texts) if letter.isascii() and letter.isalpha()]
