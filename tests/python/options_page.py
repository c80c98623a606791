"""Writes the table in docs/options.md from the library's own. `make docs` runs this."""

import json
import re
from pathlib import Path

from support import cli


def options_table():
    lines = ["| Option | Type | Default | Meaning |", "|---|---|---|---|"]
    for row in json.loads(cli("options", "--json").stdout):
        names = ", ".join(f"`{name}`" for name in [row["name"], *row["aliases"]])
        default = f"`{row['default']}`" if row["default"] else ""
        lines.append(f"| {names} | {row['type'].replace('|', ', ')} | {default} | {row['help']} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    page = Path(__file__).parents[2] / "docs/options.md"
    page.write_text(re.sub(r"\| Option \|.*\n(\|.*\n)*", lambda _: options_table(), page.read_text(), count=1))
