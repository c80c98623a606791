"""What Ferrule tells about a model. The native module fills these in, by position."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]
    """A size that is known only at run time is a symbol, or arithmetic on symbols."""


@dataclass(frozen=True)
class Manifest:
    """What a model takes and gives."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    states: tuple[TensorInfo, ...]


@dataclass(frozen=True)
class KernelInfo:
    """One kernel launch of a run."""

    kind: str
    nodes: tuple[str, ...]
    """The source nodes that it computes."""


@dataclass(frozen=True)
class Report:
    """What the compiler did."""

    target: str
    kernels: tuple[KernelInfo, ...]
    """In launch order."""
    distinct_kernels: int
    weight_bytes: int
    copied_states: tuple[str, ...]
    """States that could not be updated in place."""
    compile_seconds: float
    specialized_on: tuple[str, ...]
    """Inputs and symbols whose values decide the model's structure. If there are any, each new set of values is
    compiled when a run first brings it, and the other fields are empty."""


@dataclass(frozen=True)
class Verification:
    """How compiled code compares with the reference interpreter. It is true if they agree."""

    verdict: Literal["agrees", "differs", "nan", "overflow"]
    node: str
    """The first node at fault. Empty if they agree."""
    error: float
    """The relative L2 difference at that node, or else the largest among the outputs."""
    tolerance: float
    message: str

    def __bool__(self) -> bool:
        return self.verdict == "agrees"


@dataclass(frozen=True)
class KernelProfile:
    kernel: KernelInfo
    seconds: float
    flops: float
    """Floating-point operations in matrix products."""
    bytes: float
    """What it reads and writes, each element counted once."""
    peak_flops_per_second: float
    """The device's best rate, as measured, for products of this kernel's types."""
    peak_bytes_per_second: float
    share_of_limit: float
    """The time at those rates over the time taken. It passes 1 where the data stays in a cache."""


@dataclass(frozen=True)
class CacheStats:
    """Kernels found in or added to the cache by this process, and the entries now on disk."""

    hits: int
    misses: int
    entries: int
