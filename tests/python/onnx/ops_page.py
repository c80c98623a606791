"""Writes docs/ops.md from the converters' tables and the list of refused node cases."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
PAGE = ROOT / "docs" / "ops.md"

TEMPLATE = """\
<!-- Written by `python tests/python/onnx/ops_page.py`. -->

# ONNX ops

Ferrule converts these {count} ops, on every device. [Running ONNX models](onnx.md) gives the limits, and shows how to
define another op.

{domains}
## Node cases that are refused

Each pattern matches names in `onnx.backend.test`.

| Cases | The error says |
|---|---|
{refusals}
"""


def converters():
    """Each op, as "Name" or "domain::Name", with the file that converts it."""
    return {
        name: file
        for file in sorted((ROOT / "src/import/onnx/ops").glob("*.cpp"))
        for name in re.findall(
            r'(?:return \{|\},)\s*\{"([\w.:]+)",', file.read_text().partition("\nOpRows ")[2].partition("};")[0]
        )
    }


def domain_section(domain, ops):
    rows = [f"## {f'`{domain}`' if domain else 'The default domain'}\n", "| Source file | Ops |", "|---|---|"]
    for file in sorted(set(ops.values())):
        names = ", ".join(sorted(name for name in ops if ops[name] == file))
        rows.append(f"| [{file.stem}](../{file.relative_to(ROOT)}) | {names} |")
    return "\n".join(rows) + "\n"


def listed_refusals():
    """Each line of the file has a pattern of case names, and what the error must say."""
    lines = Path(__file__).with_name("refusals.txt").read_text().splitlines()
    return [line.split(maxsplit=1) for line in lines if line and not line.startswith("#")]


def page():
    domains = {}
    for name, file in converters().items():
        domain, _, op = name.rpartition("::")
        domains.setdefault(domain, {})[op] = file
    rows = (f"`{names}`".replace("|", "\\|") + f" | {reason}" for names, reason in listed_refusals())
    return TEMPLATE.format(
        count=len(converters()),
        domains="\n".join(domain_section(*entry) for entry in sorted(domains.items())),
        refusals="\n".join(f"| {row} |" for row in rows),
    )


if __name__ == "__main__":
    PAGE.write_text(page())
