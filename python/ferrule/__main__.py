"""Starts the native `ferrule` program that the package carries, once a hub name or a folder has become a file."""

import os
import sys
from pathlib import Path

from ferrule import _native
from ferrule._errors import Error
from ferrule._hub import model_path
from ferrule._nvrtc import wheel_libraries

_MODEL_COMMANDS = ("run", "bench", "compile", "verify", "inspect", "opt")
# The flags that take no value, beside those that are compile options.
_SWITCHES = ("--", "--json", "--profile", "-v")


def _position_of_model(words: list[str]) -> int | None:
    """A flag's value, as in `-o out/arrays`, may look like a hub name too."""
    if not words or words[0] not in _MODEL_COMMANDS or any(word.startswith(("-h", "--help")) for word in words):
        return None
    switches = {*_SWITCHES, *(f"--{name.replace('_', '-')}" for name, is_switch in _native.option_flags() if is_switch)}
    rest = enumerate(words[1:], 1)
    for position, word in rest:
        if not word.startswith("-"):
            return position
        holds_its_value = "=" in word if word.startswith("--") else len(word) > len("-o")
        if word not in switches and not holds_its_value:
            next(rest, None)
    return None


def main() -> None:
    words = sys.argv[1:]
    if position := _position_of_model(words):
        try:
            words[position] = model_path(words[position])
        except Error as error:
            sys.exit(f"error: {error}")
    program = Path(__file__).parent / "bin" / "ferrule"
    environment = dict(os.environ)
    if libraries := wheel_libraries():
        folders = (*(str(library.parent) for library in libraries), environment.get("LD_LIBRARY_PATH"))
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    os.execve(program, ["ferrule", *words], environment)


if __name__ == "__main__":
    main()
