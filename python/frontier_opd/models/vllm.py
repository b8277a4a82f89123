"""A student or teacher behind a vLLM server. Only token ids go in and out, so the server tokenizes nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from transformers import AutoTokenizer

from ..adapters import vllm_logprobs
from .base import Request, Sample, Settings, TokenModel
from .client import Client
from .passes import Pass

_PROBE = "The key is in the box"
# Whatever a request leaves out, the server takes from the model's own generation settings.
_NO_OTHER_SAMPLING = {"top_k": 0, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


class VllmModel(TokenModel):
    """The loop's `Model` for a vLLM server. Making one scores a few tokens, to refuse a server that cannot.

    Args:
        url: Such as `http://localhost:8000`, with or without `/v1`.
        model: The name that the server knows the model by.
        tokenizer: By default, the one under that name.
        api_key: Sent to `url`, and never saved or printed.
        concurrency: The most requests at a time.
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
        timeout: float = 600,
        retries: int = 4,
        **settings: Any,
    ) -> None:
        checked = Settings(**settings)
        self._client, self._name = Client(url, api_key, concurrency, timeout, retries), model
        super().__init__(AutoTokenizer.from_pretrained(model) if tokenizer is None else tokenizer, checked)
        self._probe()

    def _generate(self, requests: Sequence[Request]) -> list[Sample]:
        return self._client.map(self._generate_one, requests)

    def _read(self, passes: Sequence[Pass]) -> list[list[float]]:
        return self._client.map(self._read_one, passes)

    def _generate_one(self, request: Request) -> Sample:
        settings = self.settings
        body = {
            **_NO_OTHER_SAMPLING,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "max_tokens": settings.max_new_tokens,
            "stop_token_ids": self._codec.end_ids,
        }
        if request.choices is not None:
            # The server may spell a choice with any tokens, at worst one for each byte.
            body["max_tokens"] = max(len(choice.encode()) for choice in request.choices) + 1
            body["structured_outputs"] = {"choice": request.choices}
        # The log-probs of sampled tokens come after a constraint and, on some servers, after the sampling settings.
        unchanged = request.choices is None and settings.temperature == 1 and settings.top_p == 1
        choice = self._complete(request.prompt, {**body, "logprobs": 0 if unchanged else None})
        if choice.get("finish_reason") not in ("stop", "length") or not choice.get("token_ids"):
            reason = choice.get("finish_reason")
            raise ValueError(f"{self._client.url} gave no whole response as token ids; its finish_reason is {reason!r}")
        return Sample(choice["token_ids"], choice["logprobs"]["token_logprobs"] if unchanged else None)

    def _read_one(self, one: Pass) -> list[float]:
        first = one.positions[0]
        logp = vllm_logprobs(self._score_prompt(one.ids), one.ids[first:], one.ids[:first])
        return [logp[position - first] for position in one.positions]

    def _score_prompt(self, ids: list[int]) -> dict[str, Any]:
        return self._complete(ids, {"max_tokens": 1, "prompt_logprobs": 0})

    def _complete(self, ids: list[int], body: dict[str, Any]) -> dict[str, Any]:
        choice = self._client.complete({"model": self._name, "prompt": ids, "return_token_ids": True, **body})
        if choice.get("prompt_token_ids") not in (None, ids):
            raise ValueError(f"{self._client.url} read other token ids than the {len(ids)} that it was sent")
        return choice

    def _probe(self) -> None:
        ids = list(self._codec.encode(_PROBE))
        choice = self._score_prompt(ids)
        if choice.get("prompt_logprobs") is None or choice.get("prompt_token_ids") is None:
            raise ValueError(
                f"{self._client.url} cannot score given tokens: its reply lacks prompt_logprobs or prompt_token_ids. "
                "vLLM returns both; most other OpenAI-compatible servers do not"
            )
        vllm_logprobs(choice, ids[1:], ids[:1])
        entries = zip(choice["prompt_logprobs"][1:], ids[1:], strict=True)
        theirs = [entry[str(token)].get("decoded_token") for entry, token in entries]
        ours = self._codec.token_texts(ids)[1:]
        # A server that was started without a tokenizer has no texts. Spaces are written in several ways.
        if None not in theirs and _letters(theirs) != _letters(ours):
            raise ValueError(f"{self._client.url} has another tokenizer: it reads {ours} as {theirs}")


def _letters(texts: Sequence[str]) -> list[str]:
    return [letter for letter in "".join(texts) if letter.isascii() and letter.isalpha()]
