"""Prompts are held and saved as what they add, and given whole."""

import copy
import gc
import json
import pickle
import random
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import pytest
from loop_world import Student, make_loop, prompting_student, verdicts
from test_loop_files import command, read

import frontier_opd as fo
from frontier_opd.loop import LoopResult, Response


def rewriting_student(seed):
    """Each prompt keeps a random part of the one before."""

    def prompt(context):
        tokens = []
        for turn in range(len(context.history) + 1):
            rng = random.Random(f"{seed} {context.task} {turn} {turn and context.history[turn - 1].response.action}")
            kept = rng.choice([len(tokens), len(tokens), rng.randint(0, len(tokens))])
            tokens = tokens[:kept] + [rng.randrange(3) for _ in range(rng.randint(0, 5))]
        return tokens

    student = Student()
    student.prompt_ids = lambda contexts: list(map(prompt, contexts))
    return student


@pytest.mark.parametrize("seed", range(3))
def test_prompts_are_whole_in_memory_after_a_load_and_in_the_commands_pool(tmp_path, seed):
    student = rewriting_student(seed)
    result = make_loop(student, tasks=["a", 7], trajectories=2, bridge_horizon=3, max_turns=10).run(tmp_path)
    contexts = sorted((c for batch in student.responded[:10] for c in batch), key=lambda c: json.loads(c.turn_key)[1:])
    expected = [prompt for task in ("a", 7) for prompt in student.prompt_ids([c for c in contexts if c.task == task])]
    assert [row["student_prompt_ids"] for row in result.rollouts] == expected
    assert LoopResult.load(tmp_path) == result and len(result.pool) > 40
    assert command(tmp_path, "pool", ".") == result.pool
    assert "student_prompt_ids" not in "".join(path.read_text() for path in tmp_path.iterdir())
    records = fo.read_rollouts(tmp_path / "rollouts.jsonl", keep_records=True).records
    assert records == result.rollouts
    assert make_loop(rewriting_student(seed), rollouts=records, bridge_horizon=3).run().pool == result.pool


def test_row_gives_a_real_list_however_it_is_asked(tmp_path):
    pool = make_loop(prompting_student()).run().pool
    row, name, expected = pool[1], "student_prompt_ids", [0, 1, 2, 3, 4, 99]
    fo.save_records(tmp_path / "pool.jsonl", pool)
    copies = [row, dict(row), {**row}, row | {}, {} | row, row.copy(), copy.deepcopy(row), dict(row.items())]
    copies += [pickle.loads(pickle.dumps(row)), json.loads(json.dumps(row)), json.loads(json.dumps(row, indent=1))]
    copies += [dict(zip(row, row.values(), strict=True)), read((tmp_path / "pool.jsonl").read_text())[1]]
    for each in copies:
        assert (type(each[name]), each[name], each.get(name), each) == (list, expected, expected, row)
    assert repr(row) == repr(dict(row))
    assert (fo.read_rollouts(pool[:8], keep_records=True).records[1][name], row.pop(name)) == (expected, expected)


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_pool_goes_into_a_table(library):
    module, pool = pytest.importorskip(library), make_loop(prompting_student()).run().pool
    if library == "pyarrow":
        column = module.Table.from_pylist(pool)["student_prompt_ids"].to_pylist()
    else:
        column = module.DataFrame(pool)["student_prompt_ids"].to_list()
    assert column == [row["student_prompt_ids"] for row in pool]


def test_folder_and_memory_grow_with_the_turns_and_not_their_square(tmp_path):
    student = Student(lambda context: Response("walk", [1]))
    student.prompt_ids = lambda contexts: [list(range(1000, 1100 + 100 * len(c.history))) for c in contexts]

    def peak_bytes(do):
        gc.collect()
        tracemalloc.start()
        try:
            do()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    def sizes(turns):
        folder = tmp_path / str(turns)
        run = peak_bytes(lambda: make_loop(student, max_turns=turns).run(folder))
        load = peak_bytes(lambda: LoopResult.load(folder))
        return run, load, sum(path.stat().st_size for path in folder.iterdir())

    assert [long < 5 * short for short, long in zip(sizes(20), sizes(80), strict=True)] == [True] * 3


def test_row_whose_previous_turn_was_filtered_out_is_refused(tmp_path):
    make_loop(prompting_student(), budget=1).run(tmp_path)
    lines = (tmp_path / "rollouts.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "rollouts.jsonl").write_text("".join(lines[:6] + lines[7:]))
    words = "needs the prompt of the previous turn"
    with pytest.raises(ValueError, match=rf"rollouts\.jsonl, line 7 .*{words}"):
        LoopResult.load(tmp_path)
    done = subprocess.run([sys.executable, "-m", "frontier_opd", "pool", tmp_path], capture_output=True, text=True)
    assert (done.returncode != 0, done.stdout, words in done.stderr, "line 7" in done.stderr) == (True, "", True, True)


def test_trial_is_saved_with_no_help_from_the_trial_before_it(tmp_path):
    """The commands read only the accepted bridges, so they could not follow a delta on another trial's last turn."""
    student = prompting_student()
    in_order = {"selector": lambda visits, budget: [visits[0], visits[2]], "continuation_horizon": 1}
    result = make_loop(student, **in_order).run()
    # These trials have whole lists, like those of an older folder. The second starts where the first ends.
    replace(result, trials=copy.deepcopy(result.trials)).save(tmp_path)
    assert [trial["turn"] for trial in result.trials] == [0, 2] and verdicts(result)[1] == "accepted"
    assert command(tmp_path, "pool", ".") == result.pool
    assert LoopResult.load(tmp_path) == result
