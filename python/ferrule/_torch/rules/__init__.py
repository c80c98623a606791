"""The rules for ATen's ops, by family. Importing a family adds its rules to the tables of `ferrule._torch.rule`."""

from ferrule._torch.rule import RULES
from ferrule._torch.rules import (
    bessel,
    complex_numbers,
    detection,
    distances,
    elementwise,
    factorizations,
    layers,
    losses,
    movement,
    norms,
    reductions,
    resampling,
    segments,
    selection,
    special,
    spectra,
    windows,
)
from ferrule._torch.rules.random_numbers import RANDOM_RULES
from ferrule._torch.rules.regions import REGION_RULES

__all__ = [
    "RANDOM_RULES",
    "REGION_RULES",
    "RULES",
    "bessel",
    "complex_numbers",
    "detection",
    "distances",
    "elementwise",
    "factorizations",
    "layers",
    "losses",
    "movement",
    "norms",
    "reductions",
    "resampling",
    "segments",
    "selection",
    "special",
    "spectra",
    "windows",
]
