"""The adapters, on data laid out as each project lays it out.

A token's log-prob is a function of its id, and ids are not evenly spaced, so any shift changes every score.
"""

import json
import textwrap
from enum import Enum
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import frontier_opd as fo
from frontier_opd import adapters

PROMPTS = [[3, 50, 7], [11, 2], [40, 5, 19, 8]]
RESPONSES = [[31, 4, 58, 17, 9], [23, 61], [6, 44, 13]]
MASKS = [[1, 1, 0, 0, 1], [1, 1], [1, 0, 1]]


def student(ids):
    return [-(token % 7) / 4 for token in ids]


def teacher(ids):
    return [-token / 16 for token in ids]


def assert_aligned(batch, masks=MASKS):
    scores = fo.response_scores(*batch)
    gaps = [(np.subtract(student(r), teacher(r)))[np.array(m, bool)] for r, m in zip(RESPONSES, masks, strict=True)]
    assert scores.disagreement.tolist() == [gap.mean() for gap in gaps]
    assert scores.agreement.tolist() == [-abs(gap).mean() for gap in gaps]


def experience(response, mask, **changes):
    fields = {
        "logprobs": torch.tensor(student(response)),
        "teacher_logprobs": torch.tensor(teacher(response)),
        "action_mask": torch.tensor(mask, dtype=torch.bool),
    }
    return SimpleNamespace(**fields | changes)


def test_trinity_rows_line_up():
    assert_aligned(adapters.from_trinity(map(experience, RESPONSES, MASKS)))


def test_trinity_truncated_prompt_is_empty_without_a_teacher():
    batch = adapters.from_trinity([experience([5], [0], teacher_logprobs=None), experience([16], [1])])
    assert fo.response_scores(*batch).tokens.tolist() == [0, 1]


def test_trinity_turn_without_a_teacher_is_an_error():
    with pytest.raises(ValueError, match="experience 1 has no teacher_logprobs"):
        adapters.from_trinity([experience([5], [1]), experience([5], [1], teacher_logprobs=None)])


def test_trinity_teacher_cut_one_token_early_is_an_error():
    shifted = experience([5, 9], [1, 1], teacher_logprobs=torch.tensor(teacher([2, 5, 9])))
    with pytest.raises(ValueError, match="response 0"):
        fo.response_scores(*adapters.from_trinity([shifted]))


def test_trinity_tasks_of_two_batches_stay_apart():
    experiences = [SimpleNamespace(eid=SimpleNamespace(batch=batch, task=0, run=2, step=3)) for batch in (7, 8)]
    ids = adapters.trinity_ids(experiences)
    assert ids == {"task": ["7/0", "8/0"], "trajectory": [2, 2], "turn": [3, 3]}
    flags = {"valid_actions": True, "replayable_prefix": True, "remaining_turns": [4, 4]}
    assert len(fo.select_frontier([1.0, 2.0], state=["hall", "hall"], **ids, **flags)) == 2


def test_trinity_experiences_may_be_dicts_of_lists():
    eid = {"batch": "", "task": 0, "run": 1, "step": 0}
    experiences = [{"eid": eid, "logprobs": [-1.0], "teacher_logprobs": [-2.0], "action_mask": [1]}]
    assert fo.response_scores(*adapters.from_trinity(experiences)).disagreement.tolist() == [1.0]
    assert adapters.trinity_ids(experiences) == {"task": ["/0"], "trajectory": [1], "turn": [0]}


def test_whole_trajectories_give_their_turns():
    experiences = [*map(experience, RESPONSES, MASKS), experience([5], [0], teacher_logprobs=None)]
    batch = adapters.from_trinity(experiences)
    assert batch.spans() == [(0, 0, 2), (0, 4, 5), (1, 0, 2), (2, 0, 1), (2, 2, 3), (3, 0, 0)]
    turns = batch.turns(task="t", trajectory=torch.arange(4), turn=[0, 7, 0, 0])
    assert (turns["task"], turns["trajectory"], turns["turn"]) == (["t"] * 6, [0, 0, 1, 2, 2, 3], [0, 1, 7, 0, 1, 0])
    expected = [teacher(ids) for ids in ([31, 4], [9], [23, 61], [6], [13], [])]
    assert [row.tolist() for row in turns["teacher_logp"]] == expected
    assert adapters.from_verl(verl_padded()).spans() == batch.spans()[:-1]


def verl_rows(k):
    """Unpadded rows: teacher position i scores token i + 1, the last is a dummy, and the sampled column moves."""
    rows = []
    for prompt, response, mask in zip(PROMPTS, RESPONSES, MASKS, strict=True):
        following = (prompt + response)[1:]
        ids = [
            [token if column == at % k else 70 + column for column in range(k)] for at, token in enumerate(following)
        ]
        rows.append(
            {
                "responses": torch.tensor(response),
                "response_mask": torch.tensor(mask),
                "old_log_probs": torch.tensor(student(response)),
                "attention_mask": torch.ones(len(prompt + response), dtype=torch.int64),
                "teacher_ids": torch.tensor([*ids, [0] * k], dtype=torch.int32),
                "teacher_logprobs": torch.tensor([*map(teacher, ids), [0.0] * k]),
            }
        )
    return {key: [row[key] for row in rows] for key in rows[0]}


def verl_padded(k=1):
    """Prompts are padded on the left to 5 tokens, and responses on the right to 6."""

    def pad(row, prompt, response):
        left = 5 - len(prompt) if len(row) > len(response) else 0
        return torch.nn.functional.pad(row, (0, 0) * (row.ndim - 1) + (left, 6 - len(response)))

    return {key: torch.stack(list(map(pad, rows, PROMPTS, RESPONSES))) for key, rows in verl_rows(k).items()}


def jagged(rows):
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


def verl_jagged(k=1):
    return {key: jagged(rows) for key, rows in verl_rows(k).items()}


def verl_jagged_teacher(k=1):
    return verl_padded(k) | {key: value for key, value in verl_jagged(k).items() if key.startswith("teacher")}


VERL_LAYOUTS = pytest.mark.parametrize("layout", [verl_padded, verl_jagged, verl_jagged_teacher])


@VERL_LAYOUTS
@pytest.mark.parametrize("k", [1, 3])
def test_verl_rows_line_up(layout, k):
    assert_aligned(adapters.from_verl(layout(k)))
    assert_aligned(adapters.from_verl(SimpleNamespace(batch=layout(k))))


def test_verl_stacks_the_tensors_whose_rows_happen_to_be_equally_long():
    rows = {key: [value[0], value[0]] for key, value in verl_rows(1).items()}
    rows["teacher_ids"][1], rows["teacher_logprobs"][1] = rows["teacher_ids"][1][1:], rows["teacher_logprobs"][1][1:]
    del rows["attention_mask"]
    batch = {key: (jagged if key.startswith("teacher") else torch.stack)(value) for key, value in rows.items()}
    assert adapters.from_verl(batch).teacher.tolist() == [teacher(RESPONSES[0])] * 2


def test_verl_padded_teacher_is_not_copied():
    batch = verl_padded()
    assert adapters.from_verl(batch).teacher.data_ptr() == batch["teacher_logprobs"][0, 4].data_ptr()


@pytest.mark.parametrize("shift", [-1, 1])
def test_verl_shifted_teacher_is_an_error(shift):
    batch = verl_padded()
    batch |= {key: batch[key].roll(shift, dims=1) for key in ("teacher_ids", "teacher_logprobs")}
    with pytest.raises(ValueError, match="response 0, token 0: the teacher has no log-prob for the sampled id 31"):
        adapters.from_verl(batch)


@VERL_LAYOUTS
def test_verl_token_outside_the_top_k_is_an_error_only_where_active(layout):
    batch = layout(3)
    batch["responses"].unbind()[2][1] = 99
    assert_aligned(adapters.from_verl(batch))
    batch["responses"].unbind()[2][2] = 99
    with pytest.raises(ValueError, match=r"response 2, token 2: .* id 99; a top-k teacher"):
        adapters.from_verl(batch)


def test_verl_student_key_is_chosen():
    batch = verl_padded()
    batch["rollout_log_probs"] = batch.pop("old_log_probs")
    with pytest.raises(ValueError, match="the batch has no old_log_probs"):
        adapters.from_verl(batch)
    assert_aligned(adapters.from_verl(batch, student="rollout_log_probs"))


def test_verl_short_jagged_row_is_not_hidden_by_padding():
    rows = verl_rows(1)["old_log_probs"]
    batch = verl_jagged() | {"old_log_probs": jagged([rows[0], rows[1][:1], rows[2]])}
    with pytest.raises(ValueError, match="response 1: old_log_probs has 1 values for 2 tokens"):
        adapters.from_verl(batch)


def test_verl_teacher_without_the_prompt_is_an_error():
    batch = verl_padded()
    batch |= {key: batch[key][:, -6:] for key in ("teacher_ids", "teacher_logprobs")}
    with pytest.raises(ValueError, match=r"must be \[batch, prompt \+ response, k\]"):
        adapters.from_verl(batch)


@pytest.mark.parametrize("k", [1, 3])
def test_verl_batch_padded_on_the_right_is_blamed_on_its_padding(k):
    batch = {key: rows.to_padded_tensor(0) for key, rows in verl_jagged(k).items()}
    with pytest.raises(ValueError, match=r"response 1, token 0: .*padding on the right") as raised:
        adapters.from_verl(batch)
    assert "top-k" not in str(raised.value)


def test_verl_passes_on_sglangs_zero_for_the_last_id():
    def batch(tokens, ids, values):
        rows = {"responses": tokens, "response_mask": [1] * len(tokens), "old_log_probs": [-0.5] * len(tokens)}
        rows |= {"teacher_ids": [[id] for id in [*ids, 0]], "teacher_logprobs": [[value] for value in [*values, 0.0]]}
        return {key: torch.tensor([row]) for key, row in rows.items()}

    assert adapters.from_verl(batch([31, 50256], [31, 0], [-1.0, -2.0])).teacher.tolist() == [[-1.0, -2.0]]
    assert adapters.from_verl(batch([31, 50256], [31, 0], [-1.0, 0.0])).teacher.tolist() == [[-1.0, 0.0]]
    for wrong in (([31, 4], [31, 0], [-1.0, -2.0]), ([31, 31], [31, 0], [-1.0, -2.0]), ([50256], [0], [0.0])):
        with pytest.raises(ValueError, match="no log-prob for the sampled id"):
            adapters.from_verl(batch(*wrong))


@VERL_LAYOUTS
def test_verl_teacher_with_another_prompt_is_an_error(layout):
    def with_prompts(prompts):
        padded = torch.tensor([[0] * (5 - len(prompt)) + prompt for prompt in prompts])
        return layout() | {"prompts": jagged(list(map(torch.tensor, prompts))) if layout is verl_jagged else padded}

    assert_aligned(adapters.from_verl(with_prompts(PROMPTS)))
    with pytest.raises(ValueError, match="response 2: teacher_ids has another prompt"):
        adapters.from_verl(with_prompts([*PROMPTS[:2], [40, 5, 19, 9]]))


def sglang_reply(ids):
    values = [None, *teacher(ids[1:])]
    return {"meta_info": {"input_token_logprobs": [[v, token, None] for v, token in zip(values, ids, strict=True)]}}


def sample(prompt, response, mask, **changes):
    fields = {
        "tokens": prompt + response,
        "response_length": len(response),
        "loss_mask": mask,
        "remove_sample": False,
        "reward": 0.0,
        "rollout_log_probs": student(response),
        "teacher_log_probs": torch.tensor(teacher(response)),
    }
    return fields | changes


def test_slime_rows_line_up():
    samples = list(map(sample, PROMPTS, RESPONSES, MASKS))
    assert_aligned(adapters.from_slime(samples))
    assert_aligned(adapters.from_slime(SimpleNamespace(**fields) for fields in samples))
    unmasked = [fields | {"loss_mask": None} for fields in samples]
    assert_aligned(adapters.from_slime(unmasked), [[1] * len(response) for response in RESPONSES])


def test_slime_teacher_comes_from_the_reply_until_it_is_filled_in():
    samples = map(sample, PROMPTS, RESPONSES, MASKS)
    waiting = [fields | {"teacher_log_probs": None, "reward": sglang_reply(fields["tokens"])} for fields in samples]
    assert_aligned(adapters.from_slime(waiting))


def test_slime_reply_about_other_tokens_is_an_error():
    with pytest.raises(ValueError, match="sample 0: token 0: the response has id 5, but SGLang scored id 9"):
        adapters.from_slime([sample([1], [5, 9], None, reward=sglang_reply([1, 5, 9, 2]))])


def test_slime_removed_and_tokenless_samples_are_empty():
    removed = sample([1], [5, 9], [1, 1], remove_sample=True, teacher_log_probs=None)
    # slime cuts the teacher with `[-response_length:]`, which at 0 keeps the whole prompt.
    tokenless = sample([1, 2, 3], [], None, teacher_log_probs=torch.tensor(teacher([2, 3])))
    batch = adapters.from_slime([removed, tokenless, sample([1], [5], None)])
    assert fo.response_scores(*batch).tokens.tolist() == [0, 0, 1]


def test_slime_sample_without_a_teacher_is_an_error():
    with pytest.raises(ValueError, match="sample 0 has no teacher_log_probs"):
        adapters.from_slime([sample([1], [5], None, teacher_log_probs=None)])


def test_slime_dumps_line_up(tmp_path, monkeypatch):
    samples = list(map(sample, PROMPTS, RESPONSES, MASKS))
    names = {"response_lengths": "response_length", "loss_masks": "loss_mask", "log_probs": "rollout_log_probs"}
    names |= {"tokens": "tokens", "teacher_log_probs": "teacher_log_probs"}
    trained = [{name: torch.as_tensor(fields[old]) for name, old in names.items()} for fields in samples]
    columns = {name: [fields[name] for fields in trained] for name in names} | {"partition": [0]}
    for dump in ({"samples": samples}, {"samples": trained}, {"rollout_data": columns}, columns):
        assert_aligned(adapters.from_slime(dump))
    # The reader never loads a pickle, and its message has the lines that convert one.
    monkeypatch.chdir(tmp_path)
    replied = [fields | {"teacher_log_probs": None, "reward": sglang_reply(fields["tokens"])} for fields in samples]
    for dump in ({"samples": replied}, {"samples": trained}, {"rollout_data": columns}):
        torch.save({"rollout_id": 0, **dump}, "dump.pt")
        with pytest.raises(ValueError, match="this is a pickle") as raised:
            fo.read_rollouts("dump.pt")
        exec(textwrap.dedent(str(raised.value).split("\n", 1)[1]), {})
        rows = fo.read_rollouts("converted.jsonl", needs="scores", keep_records=True).records
        assert_aligned([[row[name] for row in rows] for name in ("student_logp", "teacher_logp", "mask")])
        (tmp_path / "converted.jsonl").unlink()
    both = [fields | {"rollout_log_probs": fields["log_probs"] - 1} for fields in trained]
    assert_aligned(adapters.from_slime(both, student="log_probs"))


def test_slime_reply_is_found_under_a_reward_key():
    def read(reward, **options):
        return adapters.from_slime([sample([1], [5], None, teacher_log_probs=None, reward=reward)], **options).teacher

    reply = sglang_reply([1, 5])
    assert read({"accuracy": 1.0, "teacher": reply}) == [teacher([5])]
    assert read({"judge": sglang_reply([2, 6]), "teacher": reply}, reward_key="teacher") == [teacher([5])]
    with pytest.raises(ValueError, match="sample 0: its reward holds several replies"):
        read({"judge": reply, "teacher": reply})
    with pytest.raises(ValueError, match="sample 0: SGLang answered with an error: too long"):
        read({"teacher": {"error": {"message": "too long"}}})


def test_slime_teacher_that_contradicts_its_reply_is_an_error():
    right = sample([3, 7], [31, 4], None, reward=sglang_reply([3, 7, 31, 4]))
    assert adapters.from_slime([right]).teacher[0].tolist() == teacher([31, 4])
    with pytest.raises(ValueError, match=r"sample 0: token 0: teacher_log_probs has -0\.4375, but .* has -1\.9375"):
        adapters.from_slime([right | {"teacher_log_probs": teacher([7, 31])}])
    other = right | {"tokens": [50, 51, 52, 31, 4]}
    with pytest.raises(ValueError, match="sample 0: token 1: the prompt has id 51, but SGLang scored id 3"):
        adapters.from_slime([other])
    assert adapters.from_slime([other], same_prompt=False).teacher[0].tolist() == teacher([31, 4])


@pytest.mark.parametrize("status", ["aborted", Enum("Status", {"ABORTED": "aborted"}).ABORTED, "failed"])
def test_slime_unfinished_sample_is_empty(status):
    unfinished = sample([1], [5, 9], None, status=status, teacher_log_probs=None, reward=None)
    assert fo.response_scores(*adapters.from_slime([unfinished, sample([1], [5], None)])).tokens.tolist() == [0, 1]


def vllm_choice(ids):
    """Each position lists a likelier token first, and JSON makes the keys text."""
    positions = [{77: {"logprob": -0.01}, token: {"logprob": teacher([token])[0]}} for token in ids[1:]]
    return json.loads(json.dumps({"prompt_logprobs": [None, *positions], "prompt_token_ids": None}))


def vllm_output(ids):
    positions = [{token: SimpleNamespace(logprob=teacher([token])[0])} for token in ids[1:]]
    return SimpleNamespace(prompt_logprobs=[None, *positions], prompt_token_ids=ids)


SERVERS = pytest.mark.parametrize(
    ("read", "serve"),
    [
        (adapters.vllm_logprobs, vllm_choice),
        (adapters.vllm_logprobs, vllm_output),
        (adapters.sglang_logprobs, sglang_reply),
    ],
)


@SERVERS
def test_server_values_line_up(read, serve):
    for prompt, response in zip(PROMPTS, RESPONSES, strict=True):
        assert read(serve(prompt + response), response) == teacher(response)
        assert read(serve(prompt[-1:] + response), torch.tensor(response)) == teacher(response)
        assert read(serve(prompt), []) == []


@SERVERS
@pytest.mark.parametrize("scored", [[3, 7, 31, 4, 58, 2], [3, 7, 31, 4], [3, 7, 30, 4, 58]])
def test_server_that_scored_other_tokens_is_an_error(read, serve, scored):
    with pytest.raises(ValueError, match=r"token 0: .* id 31"):
        read(serve(scored), [31, 4, 58])


@SERVERS
def test_first_position_is_never_taken_for_a_log_prob(read, serve):
    with pytest.raises(ValueError, match="returned 2 positions, but a response of 2 tokens needs 3"):
        read(serve([31, 4]), [31, 4])


@SERVERS
def test_server_that_read_another_prompt_is_an_error(read, serve):
    reply = serve([3, 7, 8, 31, 31])
    assert read(reply, [31, 31], torch.tensor([3, 7, 8])) == teacher([31, 31])
    with pytest.raises(ValueError, match="token 1: the prompt has id 6"):
        read(reply, [31, 31], [3, 6, 8])
    # Cut short by one token, where the response repeats the prompt's last.
    with pytest.raises(ValueError, match=r"scored 5 tokens, but the prompt and the response have 6|the prompt has id"):
        read(reply, [31, 31], [3, 7, 8, 31])


def test_sglang_need_not_return_the_whole_prompt():
    reply = sglang_reply([8, 31])
    reply["meta_info"]["prompt_tokens"] = 4
    assert adapters.sglang_logprobs(reply, [31], [3, 7, 8]) == teacher([31])
    with pytest.raises(ValueError, match="scored 4 tokens, but the prompt and the response have 3"):
        adapters.sglang_logprobs(reply, [31], [7, 8])


@pytest.mark.parametrize("read", [adapters.vllm_logprobs, adapters.sglang_logprobs])
@pytest.mark.parametrize(
    "reply", [{"error": {"message": "too long"}}, {"object": "error", "message": "too long"}, {"error": "too long"}]
)
def test_an_error_reply_keeps_the_servers_message(read, reply):
    with pytest.raises(ValueError, match="answered with an error: too long"):
        read(reply, [31])


def test_a_reply_that_says_it_was_cut_short_is_an_error():
    choice, reply = vllm_choice([3, 31, 31]), sglang_reply([3, 31, 31])
    assert adapters.vllm_logprobs({"choices": [choice], "usage": {"prompt_tokens": 3}}, [31]) == teacher([31])
    with pytest.raises(ValueError, match="scored 3 of its 4 prompt tokens"):
        adapters.vllm_logprobs({"choices": [choice], "usage": {"prompt_tokens": 4}}, [31])
    for aborted in (
        choice | {"finish_reason": "abort"},
        choice | {"outputs": [SimpleNamespace(finish_reason="abort")]},
    ):
        with pytest.raises(ValueError, match="finish_reason is 'abort'"):
            adapters.vllm_logprobs(aborted, [31])
    reply["meta_info"]["finish_reason"] = {"type": "abort", "message": "out of memory"}
    with pytest.raises(ValueError, match="aborted the request: out of memory"):
        adapters.sglang_logprobs(reply, [31])


def test_vllm_rank_shows_the_scored_token_where_no_ids_were_returned():
    choice = {"prompt_logprobs": [None, {"31": {"logprob": -9.0, "rank": 40}, "77": {"logprob": -0.1, "rank": 1}}]}
    assert adapters.vllm_logprobs(choice, [31]) == [-9.0]
    with pytest.raises(ValueError, match="the response has id 77, but vLLM scored id 31"):
        adapters.vllm_logprobs(choice, [77])


def test_vllm_top_k_entry_does_not_pass_for_the_scored_token():
    with pytest.raises(ValueError, match="the response has id 77, but vLLM scored id 31"):
        adapters.vllm_logprobs(vllm_choice([3, 31]) | {"prompt_token_ids": [3, 31]}, [77])


def test_vllm_aborted_request_is_an_error():
    with pytest.raises(ValueError, match="scored 2 of its 3 prompt tokens"):
        adapters.vllm_logprobs(vllm_choice([3, 31]) | {"prompt_token_ids": [3, 31, 31]}, [31])


def test_vllm_minus_infinity_is_refused_by_the_scorer():
    logp = adapters.vllm_logprobs({"prompt_logprobs": [None, {"5": {"logprob": -9999.0}}]}, [5])
    with pytest.raises(ValueError, match="-9999"):
        fo.response_scores([[-1.0]], [logp])


def test_sglang_reports_the_last_id_of_the_vocabulary_as_zero():
    reply = {"meta_info": {"input_token_logprobs": [[None, 3, None], [-1.0, 31, None], [-2.0, 0, None]]}}
    assert adapters.sglang_logprobs(reply, [31, 50256]) == [-1.0, -2.0]
    with pytest.raises(ValueError, match="token 1: the response has id 4, but SGLang scored id 0"):
        adapters.sglang_logprobs(reply, [31, 4])


@VERL_LAYOUTS
def test_verl_top_k_lines_up_and_may_lack_a_sampled_token(layout):
    batch = layout(3)
    batch["responses"].unbind()[2][2] = 99
    top_k, mask = adapters.verl_top_k(batch, tail="drop")
    sampled = [token for row in zip(RESPONSES, MASKS, strict=True) for token, on in zip(*row, strict=True) if on]
    assert top_k.tail == "drop" and top_k.ids[mask != 0].amin(-1).tolist() == sampled
    assert top_k.logp[mask != 0].amax(-1).tolist() == teacher(sampled)


def test_verl_top_k_of_a_shifted_teacher_is_an_error():
    tokens = torch.randperm(1000, generator=torch.Generator().manual_seed(0))[:90].view(2, 45)
    ids = torch.stack([tokens, tokens + 1000], -1)  # Position i is about token i, not i + 1.
    batch = {"responses": tokens[:, 5:], "response_mask": torch.ones(2, 40), "teacher_logprobs": -torch.ones(2, 45, 2)}
    with pytest.raises(ValueError, match="lies elsewhere in the teacher's row"):
        adapters.verl_top_k(batch | {"teacher_ids": ids})
    # A teacher that merely dislikes every token passes.
    assert adapters.verl_top_k(batch | {"teacher_ids": ids + 2000})[0].shape == (2, 40, 2)


def test_servers_give_their_top_k():
    def entry(logprob, rank):
        return {"logprob": logprob, "rank": rank}

    positions = [
        None,
        {"8": entry(-0.1, 1), "9": entry(-3, 2)},
        {"31": entry(-7, 3), "6": entry(-1, 2), "5": entry(-0.5, 1)},
        {"4": entry(-0.25, 1)},
    ]
    vllm = {"choices": [{"prompt_token_ids": [7, 8, 31, 4], "prompt_logprobs": positions}]}
    sglang = sglang_reply([7, 8, 31, 4])
    tops = [
        None,
        [[-0.1, 8, None], [-3, 9, None]],
        [[-0.5, 5, None], [-1, 6, None]],
        [[-0.25, 4, None], [None, 2, None]],
    ]
    sglang["meta_info"]["input_top_logprobs"] = tops
    for read, reply in [(adapters.vllm_top_k, vllm), (adapters.sglang_top_k, sglang)]:
        top_k = read(reply, [31, 4], [7, 8], k=2)
        assert top_k.ids.tolist() == [[5, 6], [4, -1]] and top_k.logp.tolist() == [[-0.5, -1], [-0.25, -np.inf]]
        assert read(reply, [], k=2).shape == (0, 2)
        with pytest.raises(ValueError, match="does not have the top 5 tokens"):
            read(reply, [31, 4], k=5)
        with pytest.raises(ValueError, match="has id 30"):
            read(reply, [30, 4], k=2)
    with pytest.raises(ValueError, match="top_logprobs_num"):
        adapters.sglang_top_k(sglang_reply([7, 31, 4]), [31, 4], k=2)
