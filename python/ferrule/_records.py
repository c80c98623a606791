"""What Ferrule tells about a model. The native module fills these in by position, or gives them as JSON."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

# Where ONNX's name of a type is not NumPy's without its underscores.
_ONNX_NAMES = {
    "float32": "float",
    "float64": "double",
    "object": "string",
    "float4_e2m1fn": "float4e2m1",
    "float8_e8m0fnu": "float8e8m0",
}


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: np.dtype[Any]
    """Of the elements, or of a map's values. It is `object` for strings."""
    shape: tuple[int | str, ...]
    """A size that is known only at run time is a symbol, or arithmetic on symbols. Sequences and maps have none."""
    container: str = field(default="tensor({})", repr=False)
    """The ONNX type, with `{}` in the place of the elements'."""

    @property
    def onnx_type(self) -> str:
        """As ONNX Runtime spells it: "tensor(float)", "tensor(string)" or "seq(map(int64,tensor(float)))"."""
        return self.container.format(_ONNX_NAMES.get(self.dtype.name, self.dtype.name.replace("_", "")))


@dataclass(frozen=True)
class Manifest:
    """What a model takes and gives."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    states: tuple[TensorInfo, ...]
    params: tuple[TensorInfo, ...] = ()
    encoding: str = field(default="", repr=False)
    """JSON that says how compiled code carries strings, sequences, optionals and maps. Empty if it has none."""


@dataclass(frozen=True)
class KernelInfo:
    """One kernel launch of a run."""

    kind: str
    nodes: tuple[str, ...]
    """The source nodes that it computes."""


@dataclass(frozen=True)
class DispatchInfo:
    """How the nodes of one op kind run."""

    kind: str
    status: Literal["native", "decomposed", "missing"]
    count: int
    first_node: str


@dataclass(frozen=True)
class MissedFusion:
    node: str
    reason: str
    hint: str


@dataclass(frozen=True)
class FusionReport:
    """Before is with a kernel for each primitive. In the bytes, a symbol that `dim_binding` leaves open counts as 1."""

    nodes_before: int
    nodes_after: int
    kernels_before: int
    kernels_after: int
    bytes_before: int
    bytes_after: int
    missed: tuple[MissedFusion, ...]


@dataclass(frozen=True)
class Finding:
    """A node that goes wrong whatever the inputs are."""

    node: str
    kind: Literal["nan", "infinity", "overflow"]
    message: str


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
    donated_inputs: tuple[str, ...]
    """Those that an output is written over."""
    dispatch: tuple[DispatchInfo, ...]
    fusion: FusionReport | None
    """With `fusion_report`."""
    findings: tuple[Finding, ...]
    """With `lint_numerics`."""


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
    """The time at those rates over the time taken, from 0 to 1."""
    shape: tuple[int, ...]
    """The sizes of the axes along which it makes results."""
    depth: tuple[int, ...]
    """The sizes of the axes that it sums or searches along for each."""
    code: int
    """Launches with the same number run the same code. It is -1 for a step of the host."""
    is_cached: bool
    """Whether it outran main memory. A product's share is then that of its arithmetic, and any other kernel's is 1."""


@dataclass(frozen=True)
class DeviceInfo:
    """`device` and `target` are values for those options. `obstacle` says why it cannot be used, if it cannot."""

    device: str
    name: str
    target: str
    free_bytes: int
    obstacle: str


@dataclass(frozen=True)
class CacheStats:
    """Kernels found in or added to the cache by this process, and the entries now on disk."""

    hits: int
    misses: int
    entries: int


@dataclass(frozen=True)
class BlockInfo:
    label: str
    kind: str
    node: str


@dataclass(frozen=True)
class HirReflection:
    """The graph of named ops."""

    name: str
    node_count: int
    fusion_policy: str
    """Whether blocks lower "fused" or to "primitives"."""
    inputs: tuple[TensorInfo, ...]
    params: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    states: tuple[TensorInfo, ...]
    blocks: tuple[BlockInfo, ...]


@dataclass(frozen=True)
class MirReflection:
    """The graph of primitives, after the passes."""

    name: str
    node_count: int
    op_counts: dict[str, int]
    dispatch: tuple[DispatchInfo, ...]


@dataclass(frozen=True)
class Binding:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    bytes: int
    offset: int | None
    """In the arena. Inputs, params, outputs and states are buffers of their own, and have none."""
    is_view: bool
    """Whether it shares the memory of a donated input."""


@dataclass(frozen=True)
class LaunchInfo:
    kernel: KernelInfo
    stored_because: str
    region: tuple[int, ...]
    """The 150 words of an elementwise region. Empty for other kernels."""


@dataclass(frozen=True)
class LirReflection:
    """Where everything lies, for one set of sizes."""

    assumed_sizes: dict[str, int]
    """The symbols that `dim_binding` leaves open. They count as 1."""
    arena_bytes: int
    arena_alignment: int
    inputs: tuple[Binding, ...]
    params: tuple[Binding, ...]
    outputs: tuple[Binding, ...]
    states: tuple[Binding, ...]
    temporaries: tuple[Binding, ...]
    params_by_block: dict[str, tuple[str, ...]]
    """Those that no block reads are under the empty label."""
    launches: tuple[LaunchInfo, ...]
    fusion: FusionReport


@dataclass(frozen=True)
class ManifestDifference:
    template_arena_bytes: int
    specialized_arena_bytes: int
    params_only_in_template: tuple[str, ...]
    params_only_in_specialized: tuple[str, ...]


@dataclass(frozen=True)
class BlockChoice:
    node: str
    label: str
    choice: str


@dataclass(frozen=True)
class Component:
    name: str
    layout: LirReflection
    cache_key: str
    """A hash of the graph, its frozen weights, the options that shape code, the target and Ferrule's version."""
