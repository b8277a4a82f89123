"""Requests to a vLLM server: several at a time, with time-outs and retries."""

from __future__ import annotations

import json
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import urllib3

from .base import require_count

Job = TypeVar("Job")
Answer = TypeVar("Answer")

_PASSING_FAULTS = (408, 429, 500, 502, 503, 504)
_BACKOFF_SECONDS = 1.0
_MOST_QUOTED = 500


class Client:
    """One server. The key goes in a header, and into no message."""

    def __init__(self, url: str, api_key: str | None, concurrency: int, timeout: float, retries: int) -> None:
        require_count("concurrency", concurrency)
        require_count("retries", retries, least=0)
        if not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be a finite number of seconds above 0, not {timeout}")
        if not url.startswith(("http://", "https://")) or set(url) & set("@?#"):
            raise ValueError("url must be like http://localhost:8000, with no password or query; a key goes in api_key")
        self._api = url.rstrip("/").removesuffix("/v1") + "/v1"
        self.url = f"{self._api}/completions"
        self._key = (api_key or "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ValueError("api_key has a character that a header cannot hold")
        self._concurrency = concurrency
        retry = urllib3.Retry(
            retries,
            allowed_methods=["GET", "POST"],
            status_forcelist=_PASSING_FAULTS,
            backoff_factor=_BACKOFF_SECONDS,
            raise_on_status=False,
            respect_retry_after_header=False,
        )
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._pool = urllib3.PoolManager(headers=headers, maxsize=concurrency, retries=retry, timeout=timeout)

    def map(self, ask: Callable[[Job], Answer], jobs: Sequence[Job]) -> list[Answer]:
        """Run the jobs concurrently, and return the answers in their order. After an error, no more are started."""
        threads = ThreadPoolExecutor(self._concurrency)
        try:
            return list(threads.map(ask, jobs))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def complete(self, body: dict[str, Any]) -> dict[str, Any]:
        """Return the one choice of the server's reply."""
        reply = self._request("POST", self.url, body)
        text = reply.data.decode(errors="replace")
        if reply.status != 200:
            raise ConnectionError(f"{self.url} answered {reply.status}: {self._quote(text)}")
        try:
            return dict(reply.json()["choices"][0])
        except (ValueError, LookupError, TypeError):
            raise ValueError(f"{self.url} answered with no completion: {self._quote(text)}") from None

    def max_model_len(self, name: str) -> int | None:
        """Return the length of a model's context, or None if the server does not say, as a proxy may not."""
        reply = self._request("GET", f"{self._api}/models", None)
        try:
            cards = {card["id"]: card for card in reply.json()["data"]}
            # A LoRA adapter has the length of the model that it adapts.
            return int(cards[name].get("max_model_len") or cards[cards[name]["parent"]]["max_model_len"])
        except (ValueError, LookupError, TypeError):
            return None

    def _request(self, method: str, url: str, body: dict[str, Any] | None) -> urllib3.BaseHTTPResponse:
        try:
            return self._pool.request(method, url, json=body, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            cause = self._quote(str(getattr(error, "reason", error)))
            raise ConnectionError(f"{url} did not answer: {cause}") from None

    def _quote(self, text: str) -> str:
        """Return the server's words, which may repeat the key as it is or in JSON, without it."""
        if self._key:
            text = text.replace(json.dumps(self._key)[1:-1], "***").replace(self._key, "***")
        return text[:_MOST_QUOTED]


class TokenGate:
    """Bounds the tokens of the requests that are in flight. A request that is longer than the bound goes alone."""

    def __init__(self, most_tokens: int) -> None:
        self._most_tokens, self._in_flight = most_tokens, 0
        self._changed = threading.Condition()

    @contextmanager
    def admit(self, tokens: int) -> Iterator[None]:
        """Wait until there is room for this many tokens, and hold it."""
        with self._changed:
            self._changed.wait_for(lambda: self._in_flight == 0 or self._in_flight + tokens <= self._most_tokens)
            self._in_flight += tokens
        try:
            yield
        finally:
            with self._changed:
                self._in_flight -= tokens
                self._changed.notify_all()
