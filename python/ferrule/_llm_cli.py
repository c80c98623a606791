"""Starts the `ferrule-llm` program."""

import sys

from ferrule.llm._cli import main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())
