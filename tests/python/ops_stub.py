"""Writes python/ferrule/ops.pyi from the signatures that `ops.def` gives the functions. `make docs` runs this."""

import re
from pathlib import Path

from ferrule import _native

STUB = Path(__file__).parents[2] / "python/ferrule/ops.pyi"
LINE_LENGTH = 120
HEAD = """\
# Written by `make docs`, from include/ferrule/ops.def.
from collections.abc import Callable, Sequence

from numpy.typing import DTypeLike

from ferrule._native import Dim, Graph, Value, _Operand, _Size

"""
# nanobind knows nothing of what converts implicitly, nor of what a callback must give.
ACCEPTED = {
    "Operand": "_Operand",
    "Dim": "_Size",
    "object": "DTypeLike",
    "Callable": "Callable[[list[Value]], Sequence[Value]]",
}
CALLBACKS = {
    ("scan", "body"): "Callable[[list[Value], list[Value]], tuple[Sequence[Value], Sequence[Value]]]",
    ("while_loop", "condition"): "Callable[[list[Value]], Value]",
}


def declaration(function):
    ((signature, _, defaults),) = function.__nb_signature__
    signature = re.sub(r"ferrule\.(_native\.)?|collections\.abc\.", "", signature)
    name, listed, result = re.fullmatch(r"def (\w+)\((.*)\) -> (.*)", signature).groups()
    parameters = []
    for parameter in listed.split(", "):
        parameter = re.sub(r"\b\w+\b(?!:)", lambda word: ACCEPTED.get(word[0], word[0]), parameter)
        if (key := (name, parameter.partition(":")[0])) in CALLBACKS:
            parameter = f"{key[1]}: {CALLBACKS[key]}"
        # A default is written as its position among the defaults.
        parameters.append(re.sub(r"\\(\d+)", lambda at: repr(defaults[int(at[1])]).replace("'", '"'), parameter))
    line = f"def {name}({', '.join(parameters)}) -> {result}: ...\n"
    if len(line) <= LINE_LENGTH:
        return line
    return "".join([f"def {name}(\n", *(f"    {each},\n" for each in parameters), f") -> {result}: ...\n"])


def ops_stub():
    return HEAD + "".join(declaration(each) for name, each in vars(_native.ops).items() if not name.startswith("_"))


if __name__ == "__main__":
    STUB.write_text(ops_stub())
