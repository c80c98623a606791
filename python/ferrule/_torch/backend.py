"""`torch.compile(module, backend="ferrule")`. Its `options` are Ferrule's compile options, `freeze` and `fallback`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from ferrule._errors import ModelError, OptionError
from ferrule._options import resolve
from ferrule._torch.decompositions import corrected_composites, decompositions
from ferrule._torch.freezing import SNAPSHOTS
from ferrule._torch.partition import PartitionedGraph, Roles
from ferrule._torch.recomputation import mark_recomputed
from ferrule._torch.segment import Settings, warn_of_fallback

# Whether each of PyTorch's modes searches for tilings. A GPU's launches are always replayed as CUDA graphs.
_MODES = {
    "default": False,
    "reduce-overhead": False,
    "lite": False,
    "max-autotune": True,
    "max-autotune-no-cudagraphs": True,
}


def _settings(options: Mapping[str, object], mode: str, examples: Sequence[Any]) -> Settings:
    fields = dict(options)
    flags = {"freeze": fields.pop("freeze", False), "fallback": fields.pop("fallback", True)}
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise OptionError(f"option '{name}' must be True or False, not {flag!r}")
    if mode not in _MODES:
        raise OptionError(f"the mode must be one of {', '.join(_MODES)}, not {mode!r}")
    devices = {str(each.device) for each in examples if isinstance(each, torch.Tensor)}
    if _MODES[mode] and any(device.startswith("cuda") for device in devices):
        fields.setdefault("exhaustive_tiling_search", True)
    resolved = resolve(None, fields)
    if "device" in fields and resolved.device not in devices | {device.partition(":")[0] for device in devices}:
        raise OptionError(f"option 'device' is {resolved.device}, but torch.compile runs where the tensors are")
    return Settings(resolved, freezes=bool(flags["freeze"]), falls_back=bool(flags["fallback"]))


def backend(
    module: Any,
    examples: Sequence[Any],
    options: Mapping[str, object] | None = None,
    mode: str = "default",
    name: str = "torch",
) -> Any:
    settings = dataclasses.replace(_settings(options or {}, mode, examples), name=name)
    if settings.freezes:
        # Dynamo calls `reset` on these when it forgets its graphs.
        torch._dynamo.eval_frame.cached_backends[id(SNAPSHOTS)] = SNAPSHOTS
        SNAPSHOTS.mark_variable(_other_than_weights(module, examples))

    def compile_forward(graph: Any, _: Any, *, trains: bool) -> PartitionedGraph:
        traced = torch._guards.TracingContext.get().fw_metadata
        written = _positions_where(graph, traced, "mutates_data")
        if not trains:
            return PartitionedGraph(graph, settings, Roles(written, weights=traced.static_input_indices))
        # The backward graph reads the weights as they are, so the forward one must too.
        trained = _positions_where(graph, traced, "requires_grad")
        return PartitionedGraph(graph, settings, Roles(written, trained, first_saved=graph.meta["first_saved"]))

    compiler = aot_autograd(
        inference_compiler=functools.partial(compile_forward, trains=False),
        fw_compiler=functools.partial(compile_forward, trains=True),
        bw_compiler=lambda graph, _: PartitionedGraph(graph, settings, Roles(is_backward=True)),
        partition_fn=_split_forward_from_backward,
        decompositions=decompositions(),
    )
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(corrected_composites(may_fix_sizes=True))
            # Given its result's strides, the gradient of an overlapping view such as `unfold` would overwrite itself.
            stack.enter_context(torch._functorch.config.patch(guess_tangent_strides_as_outputs=False))
            return compiler(module, examples)
    except ModelError as error:
        if not settings.falls_back:
            raise
        # The trace itself cannot be trusted, so PyTorch runs the ops as the user wrote them.
        warn_of_fallback(f"a whole graph, since {error}")
        return module.forward


def _split_forward_from_backward(joint: Any, inputs: Any, *, num_fwd_outputs: int, **settings: Any) -> tuple[Any, Any]:
    """Saves as few bytes as it can, and has the backward pass compute again what fuses there."""
    mark_recomputed(joint.graph)
    forward, backward = min_cut_rematerialization_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **settings)
    forward.meta["first_saved"] = num_fwd_outputs
    return forward, backward


def _other_than_weights(module: Any, examples: Sequence[Any]) -> list[Any]:
    """PyTorch's static inputs also cover plain attributes, and whatever the user keeps at a fixed address."""
    return [
        example
        for node, example in zip(module.graph.find_nodes(op="placeholder"), examples, strict=False)
        if type(example) is torch.Tensor and example.layout == torch.strided and "_buffers" not in node.name
    ]


def _positions_where(graph: Any, traced: Any, flag: str) -> list[int]:
    """The graph's tensors for the arguments that have that flag. A tensor subclass becomes several inputs."""
    counts = [getattr(each, "arg_count", 1) for each in traced.subclass_inp_meta] or [1] * len(traced.input_info)
    flags = [getattr(info, flag) for info, count in zip(traced.input_info, counts, strict=True) for _ in range(count)]
    return [
        position
        for position, (node, is_set) in enumerate(zip(graph.graph.find_nodes(op="placeholder"), flags, strict=False))
        if is_set and isinstance(node.meta.get("val"), torch.Tensor)
    ]
