"""Ferrule as an `onnx.backend`. Keywords are compile options."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

import ferrule

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class BackendRep(base.BackendRep):
    """A compiled model."""

    def __init__(self, model: ferrule.Model) -> None:
        self.model = model
        self._outputs = base.namedtupledict("Outputs", [info.name for info in model.manifest.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a mapping, a sequence in the model's order, or one array. The result is indexed by position or name."""
        if kwargs:
            raise ferrule.OptionError(f"options belong to prepare, not run: {', '.join(kwargs)}")
        if isinstance(inputs, Mapping):
            results = self.model.run(inputs)
        else:
            results = self.model(*inputs) if isinstance(inputs, Sequence) else self.model(inputs)
        return self._outputs(*(results[info.name] for info in self.model.manifest.outputs))


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        return BackendRep(ferrule.compile(model, device=device.lower(), **kwargs))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`inputs` leaves out the optional ones that the node omits. The outputs' types are inferred."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise ferrule.InputError(f"{len(inputs)} inputs were given, but the node takes {len(names)}")
            inputs = dict(zip(names, inputs, strict=True))
        feeds = {name: np.asarray(array) for name, array in inputs.items()}
        graph = helper.make_graph(
            [node],
            node.op_type,
            inputs=[
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
                for name, array in feeds.items()
            ],
            outputs=[helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        return cls.run_model(helper.make_model(graph, opset_imports=[opset]), feeds, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether models can run here on "CPU", "CUDA" or "CUDA:N"."""
        return _can_compile_for(device.lower())


@functools.cache
def _can_compile_for(device: str) -> bool:
    graph = ferrule.Graph()
    graph.output("y", -graph.input("x", [1]))
    try:
        ferrule.compile(graph, ferrule.CompileOptions(device=device, cache_dir=""))
    except (ferrule.DeviceError, ferrule.OptionError):
        return False
    return True


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
