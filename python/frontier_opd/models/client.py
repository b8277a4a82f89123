"""Requests to a server's `/v1/completions`: several at a time, with time-outs and retries."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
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
        self.url = url.rstrip("/").removesuffix("/v1") + "/v1/completions"
        self._key = (api_key or "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ValueError("api_key has a character that a header cannot hold")
        self._concurrency = concurrency
        retry = urllib3.Retry(
            retries,
            allowed_methods=["POST"],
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
        try:
            reply = self._pool.request("POST", self.url, json=body, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            cause = self._quote(str(getattr(error, "reason", error)))
            raise ConnectionError(f"{self.url} did not answer: {cause}") from None
        text = reply.data.decode(errors="replace")
        if reply.status != 200:
            raise ConnectionError(f"{self.url} answered {reply.status}: {self._quote(text)}")
        try:
            return dict(reply.json()["choices"][0])
        except (ValueError, LookupError, TypeError):
            raise ValueError(f"{self.url} answered with no completion: {self._quote(text)}") from None

    def _quote(self, text: str) -> str:
        """Return the server's words, which may repeat the key as it is or in JSON, without it."""
        if self._key:
            text = text.replace(json.dumps(self._key)[1:-1], "***").replace(self._key, "***")
        return text[:_MOST_QUOTED]
