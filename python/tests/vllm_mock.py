"""A vLLM server on loopback. Its replies are real ones, recorded from vLLM 0.32, with a tiny model's tokens put in."""

import copy
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tiny_models import make_model, make_tokenizer, reference

RECORDED = json.loads((Path(__file__).parent / "vllm_replies.json").read_text())
"""Exchanges with SmolLM2-135M-Instruct, each a `status`, a `reply` and, unless it was long, the `request`."""


def recorded(name):
    return RECORDED[name]["status"], copy.deepcopy(RECORDED[name]["reply"])


class Server(ThreadingHTTPServer):
    """Set `answer` to change what a request gets: a status and a body, or None to hang up."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.model, self.tokenizer = make_model(), make_tokenizer()
        self.requests, self.keys, self.answer = [], [], self.complete
        self.cards = [{"id": "m", "max_model_len": 2048}]
        self._lock = threading.Lock()

    def complete(self, body):
        if len(body["prompt"]) + body["max_tokens"] > self.cards[0]["max_model_len"]:
            return recorded("too long")
        with self._lock:
            return self._score(body) if "prompt_logprobs" in body else self._generate(body)

    def _score(self, body):
        status, reply = recorded("score")
        choice, ids = reply["choices"][0], body["prompt"]
        first, entries = choice["prompt_logprobs"][:2]
        (entry,) = entries.values()
        choice["prompt_token_ids"] = ids
        choice["prompt_logprobs"] = [first] + [
            {token: {**entry, "logprob": value, "decoded_token": self.tokenizer.decode([token])}}
            for token, value in zip(ids[1:], reference(self.model, ids[:1], ids[1:]), strict=True)
        ]
        return status, reply

    def _generate(self, body):
        status, reply = recorded("generate")
        choice, prompt = reply["choices"][0], body["prompt"]
        text = body["structured_outputs"]["choice"][-1] if "structured_outputs" in body else f"go {len(prompt)}"
        # A letter at a time, which is not how the text tokenizes.
        ids = [token for letter in text for token in self.tokenizer.encode(letter)] + body["stop_token_ids"][:1]
        reason, ids = "length" if len(ids) > body["max_tokens"] else "stop", ids[: body["max_tokens"]]
        choice.update(prompt_token_ids=prompt, token_ids=ids, text=text, finish_reason=reason)
        # As on a server that is set to return processed log-probs.
        logp = [value / body["temperature"] for value in reference(self.model, prompt, ids)]
        choice["logprobs"]["token_logprobs"] = [0.0] * len(ids) if "structured_outputs" in body else logp
        if body["logprobs"] is None:
            choice["logprobs"] = None
        return status, reply


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply((200, {"data": self.server.cards}) if self.path == "/v1/models" else (404, {"detail": "Not Found"}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        self.server.keys.append(self.headers["Authorization"])
        self.reply(self.server.answer(body) if self.path == "/v1/completions" else (404, {"detail": "Not Found"}))

    def reply(self, answer):
        if answer is not None:
            data = answer[1].encode() if isinstance(answer[1], str) else json.dumps(answer[1]).encode()
            self.send_response(answer[0])
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass
