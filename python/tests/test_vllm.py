"""`VllmModel` against a mock on loopback."""

import json
import threading
import traceback

import pytest
from tiny_models import END, Counting, assert_close, make_tokenizer, openings, play, reference, template
from vllm_mock import RECORDED, Server, recorded

from frontier_opd.loop import BridgeLoop, Context, ContextFull, Options, Response, Turn
from frontier_opd.models import TransformersModel, VllmModel

KEY = "made-up-key"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("frontier_opd.models.client._BACKOFF_SECONDS", 0)
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def connect(server, **settings):
    return VllmModel(**{"url": server.url, "model": "m", "tokenizer": server.tokenizer, **settings})


def edit_replies(server, edit):
    def answer(body):
        status, reply = server.complete(body)
        edit(reply["choices"][0])
        return status, reply

    server.answer = answer


def test_requests_have_the_fields_that_the_real_server_took_and_a_seed(server):
    model, contexts = connect(server, url=server.url + "/v1/"), openings(1)
    model.score(contexts, model.respond(contexts))
    connect(server, choices=lambda context: ["go"]).respond(contexts)
    probe = RECORDED["score"]["request"].keys() | {"logprobs", "temperature"}
    generate, choose = (RECORDED[name]["request"].keys() | {"seed"} for name in ("generate", "choose"))
    assert [sent.keys() for sent in server.requests] == [
        probe,
        generate,
        RECORDED["score"]["request"].keys(),
        probe,
        choose,
    ]


def test_a_trajectory_is_scored_in_one_request(server):
    model = connect(server)
    contexts, responses = play(model, 30)
    prompts = model.prompt_ids(contexts)
    assert [response.action for response in responses] == [f"go {len(prompt)}" for prompt in prompts]
    server.requests.clear()
    scores = model.score(contexts, responses)
    assert [request["prompt"] for request in server.requests] == [prompts[-1] + responses[-1].token_ids]
    assert_close(scores, [reference(server.model, p, r.token_ids) for p, r in zip(prompts, responses, strict=True)])
    assert_close([response.logp for response in responses], scores)


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.5}, {"choices": lambda context: ["go", "café"]}])
def test_the_loop_saves_log_probs_at_temperature_one_and_no_key(server, settings, tmp_path):
    student = connect(server, api_key=f" {KEY}\n", **settings)
    same_model = TransformersModel(server.model, server.tokenizer, max_new_tokens=3)
    options = Options(trajectories=2, max_turns=5, budget=1, allow_suspect=True)
    pool = BridgeLoop(Counting, student, same_model, tasks=[0], options=options).run(tmp_path).pool
    assert [row["source"] for row in pool].count("student") == 10
    assert_close([row["student_logp"] for row in pool], [row["teacher_logp"] for row in pool])
    assert set(server.keys) == {f"Bearer {KEY}"}
    assert not any(KEY in path.read_text() for path in tmp_path.iterdir())


def test_requests_are_concurrent_up_to_the_limit_and_answers_keep_their_order(server):
    model, contexts = connect(server, concurrency=4, retries=0), openings(12)
    together, room = threading.Barrier(4, timeout=30), threading.Semaphore(4)

    def answer(body):
        assert room.acquire(blocking=False)
        together.wait()
        room.release()
        return server.complete(body)

    server.answer = answer
    assert [r.action for r in model.respond(contexts)] == [f"go {len(p)}" for p in model.prompt_ids(contexts)]


def test_a_key_that_the_server_repeats_in_json_is_taken_out(server):
    key = 'made"up\\key'
    server.answer = lambda body: (401, {"error": f"{key} is wrong"})
    with pytest.raises(ConnectionError, match=r'"\*\*\* is wrong"'):
        connect(server, api_key=key)


def test_passing_faults_are_retried(server):
    faults = [(503, "busy"), None, (429, "slow down")]
    server.answer = lambda body: faults.pop() if faults else server.complete(body)
    connect(server, retries=3)
    assert len(server.requests) == 4


@pytest.mark.parametrize(
    ("answer", "message", "attempts"),
    [
        ((503, "the engine is dead"), "answered 503: the engine is dead", 3),
        (None, "did not answer", 3),
        (recorded("too long"), "answered 400: .*maximum context length", 1),
        (recorded("unknown model"), "answered 404: .*does not exist", 1),
        (recorded("wrong key"), "answered 401: .*Unauthorized", 1),
        ((401, f"{KEY} is not a key"), r"answered 401: \*\*\* is not a key", 1),
        ((307, "moved"), "answered 307: moved", 1),
        ((200, f"<html>{KEY}"), "no completion: <html>", 1),
        ((200, {"choices": []}), "no completion", 1),
    ],
)
def test_an_error_has_the_servers_words_without_the_key(server, answer, message, attempts):
    server.answer = lambda body: answer
    with pytest.raises((ConnectionError, ValueError), match=message) as caught:
        connect(server, api_key=KEY, retries=2)
    assert len(server.requests) == attempts
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_a_silent_server_times_out(server):
    over = threading.Event()
    server.answer = lambda body: over.wait(30) and None
    with pytest.raises(ConnectionError, match="timed out"):
        connect(server, timeout=0.05, retries=1)
    over.set()


@pytest.mark.parametrize("missing", ["prompt_logprobs", "prompt_token_ids"])
def test_a_server_that_cannot_score_is_refused_at_once(server, missing):
    edit_replies(server, lambda choice: choice.pop(missing))
    with pytest.raises(ValueError, match="cannot score given tokens"):
        connect(server)
    assert len(server.requests) == 1


def test_a_server_with_another_tokenizer_is_refused_at_once(server):
    with pytest.raises(ValueError, match="has another tokenizer"):
        connect(server, tokenizer=make_tokenizer(corpus=["the box is in the key", "The boxes keep"]))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda choice: choice["prompt_token_ids"].insert(0, 1), "read other token ids"),
        (lambda choice: choice.update(finish_reason="abort"), "finish_reason is 'abort'"),
        (lambda choice: choice.update(token_ids=None), "no whole response as token ids"),
    ],
)
def test_a_reply_that_is_not_what_was_asked_for_is_refused(server, edit, message):
    model = connect(server)
    edit_replies(server, edit)
    with pytest.raises(ValueError, match=message):
        model.respond(openings(1))


def test_bad_settings_are_refused_before_any_request(server):
    with_password = server.url.replace("//", f"//user:{KEY}@")
    bad = [("url", with_password), ("url", f"{server.url}?key={KEY}"), ("url", server.url.removeprefix("http://"))]
    for name, value in [*bad, ("api_key", f"{KEY}\nmore"), ("concurrency", 0), ("retries", -1), ("timeout", 0)]:
        with pytest.raises(ValueError, match=f"^{name} ") as caught:
            connect(server, **{name: value})
        assert KEY not in str(caught.value)
    assert server.requests == []


def test_a_turn_has_its_seed_whatever_shares_the_call(server):
    contexts = [Context(0, (), f"hall {number}", turn_key=str(number)) for number in range(3)]

    def seeds(model, *calls):
        model.start_run()
        server.requests.clear()
        for call in calls:
            model.respond(call)
        return {tuple(request["prompt"]): request["seed"] for request in server.requests}

    model = connect(server, seed=1)
    first = seeds(model, contexts)
    assert first == seeds(connect(server, seed=1), contexts[2:], contexts[:2])
    assert len({*first.values(), *seeds(model, contexts).values()}) == 6


@pytest.mark.parametrize(
    "edit",
    [
        lambda choice: [entry.update(logprob=12.5) for entry in choice["prompt_logprobs"][2].values()],
        lambda choice: [entry.update(logprob=-80.0, rank=1) for entry in choice["prompt_logprobs"][2].values()],
        lambda choice: choice.update(logprobs={"token_logprobs": [17.0]}),
    ],
    ids=["positive", "far below zero", "of sampled tokens only"],
)
def test_a_server_that_returns_logits_is_refused_at_once(server, edit):
    edit_replies(server, edit)
    with pytest.raises(ValueError, match="returns logits, not log-probs"):
        connect(server)


@pytest.mark.parametrize("name", ["m", "adapter"])
def test_no_request_goes_past_the_servers_context(server, name):
    server.cards = [{"id": "m", "max_model_len": 20}, {"id": "adapter", "max_model_len": None, "parent": "m"}]
    model = connect(server, model=name, prompt=lambda context: [5] * context.observation)
    contexts = [Context(0, (), length) for length in (17, 18)]
    responses = model.respond(contexts)
    assert [(len(response.token_ids), response.truncated) for response in responses] == [(2, True), (1, True)]
    assert_close(model.score(contexts, responses), [response.logp for response in responses])
    with pytest.raises(ContextFull) as caught:
        model.score(contexts, [Response("", [5, 5])] * 2)
    assert caught.value.indices == [1]


def test_the_tokens_being_scored_at_once_are_bounded(server):
    model = connect(server, batch_tokens=25, prompt=lambda context: [context.task + 5] * context.observation)
    contexts = [Context(task, (), length) for task, length in enumerate([9, 9, 9, 9, 40, 9, 9])]
    in_flight, seen = [], []

    def answer(body):
        in_flight.append(len(body["prompt"]))
        seen.append(list(in_flight))
        threading.Event().wait(0.05)
        reply = server.complete(body)
        in_flight.remove(len(body["prompt"]))
        return reply

    server.answer = answer
    model.score(contexts, [Response("", [5])] * len(contexts))
    assert len(seen) == len(contexts) and all(sum(lengths) <= 25 or lengths == [41] for lengths in seen)


def test_the_stop_list_beside_the_tokenizer_is_used(server, tmp_path):
    make_tokenizer(template().replace("<end>", "")).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="give end_ids"):
        connect(server, model=str(tmp_path), tokenizer=None, choices=lambda context: ["go"])
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 1]}))
    connect(server, model=str(tmp_path), tokenizer=None, choices=lambda context: ["go"]).respond(openings(1))
    assert server.requests[-1]["stop_token_ids"] == [1, 0]


def test_a_token_that_only_the_server_stops_at_is_not_written_twice(server):
    model = connect(server, tokenizer=make_tokenizer(template().replace("<end>\n", "")))
    edit_replies(server, lambda choice: choice["token_ids"].__setitem__(-1, 1))
    (response,) = model.respond(openings(1))
    (prompt,) = model.prompt_ids([Context(0, (Turn("hall", response),), "box")])
    assert model.tokenizer.decode(prompt) == f"<s>user\nhall<s>assistant\n{response.action}<s>user\nbox<s>assistant\n"
    assert response.action.startswith("go") and "<s>" not in response.action and not response.truncated


def test_a_response_is_cut_after_its_stop_string(server):
    model = connect(server, stop=["o "])
    edit_replies(server, lambda choice: choice.update(stop_reason="o "))
    (response,) = model.respond(openings(1))
    assert server.requests[-1]["stop"] == ["o "]
    assert (response.action, response.fields["text"], len(response.logp), response.truncated) == ("g", "go ", 3, False)


def test_a_response_with_an_id_that_the_tokenizer_lacks_is_drawn_again(server):
    model, drawn = connect(server), [[5, END], [999, END]]
    edit_replies(server, lambda choice: choice.update(token_ids=drawn.pop() if drawn else [999]))
    assert model.respond(openings(1))[0].token_ids == [5, END]
    assert server.requests[-1]["seed"] != server.requests[-2]["seed"]
    with pytest.raises(ValueError, match="ids that the tokenizer lacks, such as 999"):
        model.respond(openings(1))
