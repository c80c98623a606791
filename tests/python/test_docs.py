"""The documentation's commands and examples run, and print what it says."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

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


@pytest.mark.parametrize("page", ["builder.md", "reflection.md"])
def test_examples_and_their_assertions(page):
    exec("\n".join(blocks(page, "python")), {})
