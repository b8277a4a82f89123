"""Runs the Python blocks of the README and the docs.

A page's blocks share one namespace and run in order, in a temporary folder with a copy of `examples`.
A comment on the line before a block changes that: `<!-- run on 2 ranks -->`, or `<!-- not run: reason -->`.
"""

import os
import re
import shutil
import subprocess
import sys

import pytest
from support import ROOT

BLOCK = re.compile(r"^(?:<!-- (?P<note>[^\n]*) -->\n)?```(?:python|py)\n(?P<code>.*?)^```", re.M | re.S)
RANK = """
import datetime, sys, torch.distributed as dist
timeout = datetime.timedelta(minutes=2)
dist.init_process_group("gloo", sys.argv[1], timeout, world_size=2, rank=int(sys.argv[2]))
exec(sys.argv[3], {})
dist.barrier()
dist.destroy_process_group()
"""


def blocks(page):
    text = page.read_text()
    # The blank lines make a traceback's line numbers the page's.
    return [
        (found["note"], "\n" * text.count("\n", 0, found.start("code")) + found["code"])
        for found in BLOCK.finditer(text)
    ]


def run_on_two_ranks(code, folder):
    """The ranks meet through a file, and talk on loopback."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-c", RANK, (folder / "rendezvous").as_uri()]
    ranks = [subprocess.Popen([*command, str(rank), code], env=environment) for rank in range(2)]
    try:
        assert [rank.wait(180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


PAGES = [page for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))] if blocks(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch, request):
    namespace, ranked = {"__name__": "__docs__"}, []
    runs = "".join(code for note, code in blocks(page) if not (note or "").startswith("not run: "))
    if re.search(r"^(import|from) torch\b", runs, re.M):
        pytest.importorskip("torch")
    if re.search(r"^(import|from) (frontier_opd\.)?ray\b", runs, re.M):
        request.getfixturevalue("ray")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        patch.syspath_prepend(tmp_path)
        for note, code in blocks(page):
            compiled = compile(code, str(page), "exec", dont_inherit=True)
            if note is None:
                exec(compiled, namespace)
            elif note == "run on 2 ranks":
                ranked.append(code)
            else:
                assert note.startswith("not run: "), f"unknown note: {note}"
    for code in ranked:
        run_on_two_ranks(code, tmp_path)


def test_the_blocks_are_found():
    assert {"python.md", "logits.md", "distributed.md"} <= {page.name for page in PAGES}
    assert [note for note, _ in blocks(ROOT / "docs" / "distributed.md")] == [None, "run on 2 ranks"]
