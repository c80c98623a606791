"""Runs the commands of docs/walkthrough.md, and writes their output into it."""

import contextlib
import re
import shlex
import tempfile
from pathlib import Path

from support import cli

PAGE = Path(__file__).parents[2] / "docs" / "walkthrough.md"


def text():
    def with_output(block):
        return f"```console\n$ ferrule {block[1]}\n{cli(*shlex.split(block[1])).stdout.strip()}\n```"

    page = PAGE.read_text()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
        return re.sub(r"```console\n\$ ferrule ([^\n]*)\n.*?```", with_output, page, flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(text())
