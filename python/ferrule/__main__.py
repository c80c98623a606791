"""Starts the native `ferrule` program that the package carries."""

import os
import sys
from pathlib import Path

from ferrule._nvrtc import wheel_libraries


def main() -> None:
    program = Path(__file__).parent / "bin" / "ferrule"
    environment = dict(os.environ)
    if libraries := wheel_libraries():
        folders = (*(str(library.parent) for library in libraries), environment.get("LD_LIBRARY_PATH"))
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    os.execve(program, ["ferrule", *sys.argv[1:]], environment)


if __name__ == "__main__":
    main()
