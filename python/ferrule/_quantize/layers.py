"""The nodes that can be quantized: products and convolutions with constant weights, and embedding tables."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# A grouped convolution that sums fewer terms, as a depthwise one does, gains nothing from integer dot products.
_LEAST_GROUP_DEPTH = 32


@dataclass(frozen=True)
class Activation:
    """A tensor that products sum over. Those that read the same one share its codes."""

    name: str
    axis: int
    """Of its channels, from the end."""


@dataclass(frozen=True, eq=False)
class Layer:
    node: onnx.NodeProto
    weights: Floats
    """As the node reads them."""
    output_axis: int
    """The axis of the weights that gets a scale for each position."""
    activation: Activation | None
    """None for a table."""
    groups: int = 1

    @property
    def channels(self) -> int:
        return int(np.moveaxis(self.weights, self.output_axis, 0).shape[1]) * self.groups

    def matrices(self) -> Floats:
        """[groups, outputs, channels, window]"""
        weights = np.moveaxis(self.weights, self.output_axis, 0)
        return weights.reshape(self.groups, len(weights) // self.groups, weights.shape[1], -1)

    def from_matrices(self, matrices: NDArray[Any]) -> NDArray[Any]:
        shape = np.moveaxis(self.weights, self.output_axis, 0).shape
        return np.moveaxis(matrices.reshape(shape), 0, self.output_axis)

    def windows(self, x: Floats) -> Floats:
        """A view of what each output position reads: [*positions, channels, *window]."""
        assert self.activation
        if self.node.op_type != "Conv":
            return np.atleast_2d(np.moveaxis(x, self.activation.axis, -1))
        settings, window = _attributes(self.node), self.weights.shape[2:]
        rank = len(window)
        dilations, strides = (settings.get(name, [1] * rank) for name in ("dilations", "strides"))
        spans = [(size - 1) * dilation + 1 for size, dilation in zip(window, dilations, strict=True)]
        pads = settings.get("pads", [0] * 2 * rank)
        if settings.get("auto_pad", b"").startswith(b"SAME"):
            pads = [span // 2 for span in spans] * 2  # Near enough for statistics.
        if any(pads):
            x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
        view = sliding_window_view(x, tuple(spans), tuple(range(2, 2 + rank)))
        steps = tuple(slice(None, None, step) for step in (1, 1, *strides, *dilations))
        return np.moveaxis(view[steps], 1, 1 + rank)


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


class _Constants:
    """Exporters put shared weights behind Identity, and those of a linear layer behind Transpose."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        self._producers = {node.output[0]: node for node in graph.node if is_standard(node) and node.output}

    def find(self, name: str) -> NDArray[Any] | None:
        if name in self._tensors:
            return onnx.numpy_helper.to_array(self._tensors[name])
        node = self._producers.get(name)
        if node and node.op_type == "Constant" and node.attribute[0].name == "value":
            return onnx.numpy_helper.to_array(node.attribute[0].t)
        if not node or node.op_type not in ("Identity", "Transpose") or (value := self.find(node.input[0])) is None:
            return None
        return value if node.op_type == "Identity" else value.transpose(_attributes(node).get("perm"))


def is_standard(node: onnx.NodeProto) -> bool:
    return node.domain in ("", "ai.onnx")


def _layer_of(node: onnx.NodeProto, constants: _Constants) -> Layer | None:
    weights, settings = constants.find(node.input[0 if node.op_type == "Gather" else 1]), _attributes(node)
    if weights is None or weights.dtype != np.float32 or not weights.size or not np.isfinite(weights).all():
        return None
    if node.op_type == "Conv":
        groups = settings.get("group", 1)
        if groups > 1 and math.prod(weights.shape[1:]) < _LEAST_GROUP_DEPTH:
            return None
        return Layer(node, weights, 0, Activation(node.input[0], 1 - weights.ndim), groups)
    if weights.ndim != 2:
        return None
    if node.op_type == "Gather":
        is_look_up = settings.get("axis", 0) == 0 and weights.shape[1] >= _LEAST_GROUP_DEPTH
        return Layer(node, weights, 0, None) if is_look_up and constants.find(node.input[1]) is None else None
    activation = Activation(node.input[0], -2 if settings.get("transA") else -1)
    return Layer(node, weights, 0 if settings.get("transB") else 1, activation)


def find_layers(graph: onnx.GraphProto) -> Iterator[Layer]:
    constants = _Constants(graph)
    for node in graph.node:
        is_candidate = is_standard(node) and node.op_type in ("MatMul", "Gemm", "Conv", "Gather")
        if is_candidate and (layer := _layer_of(node, constants)):
            yield layer
