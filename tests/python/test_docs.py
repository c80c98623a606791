"""The documentation's commands and examples run, and print what it says."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

import walkthrough_page
from ops_stub import STUB, ops_stub
from support import cli

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert found
    return found


@pytest.mark.parametrize("block", blocks("guide.md", "console"), ids=lambda block: block.splitlines()[0])
def test_guide(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(ROOT / "examples/troubled_models.py", run_name="__main__")
    command, *shown = block.splitlines()
    result = cli(*shlex.split(command)[2:], status=int("\nerror:" in block))
    for line in shown:
        assert line in result.stdout + result.stderr


@pytest.mark.parametrize("page", ["builder.md", "classical-models.md", "reflection.md", "training.md", "pytorch.md"])
def test_examples_and_their_assertions(page, tmp_path, monkeypatch):
    if page == "pytorch.md":
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page, "python")), {})


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        text = (page.parent / name if name else page).read_text()
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
            for title in re.findall("^#+ (.*)", text, re.MULTILINE)
        ]


def test_the_stub_of_the_ops_follows_their_table():
    assert STUB.read_text() == ops_stub(), "run `make docs`"


def test_the_op_that_is_shown_to_contributors_is_real():
    definition, row, *_ = blocks("contributing.md", "cpp")
    assert definition in (ROOT / "src/ops/activations.hpp").read_text()
    assert row in (ROOT / "include/ferrule/ops.def").read_text()


def test_the_walkthrough_shows_real_output():
    assert walkthrough_page.PAGE.read_text() == walkthrough_page.text(), "run `make docs`"
