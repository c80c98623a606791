"""The rules for ATen's ops, by family. Importing a family adds its rules to `RULES`."""

from ferrule._torch.rule import RULES
from ferrule._torch.rules import elementwise, layers, movement, reductions, windows

__all__ = ["RULES", "elementwise", "layers", "movement", "reductions", "windows"]
