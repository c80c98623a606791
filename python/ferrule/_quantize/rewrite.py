"""Writing the model with some of its layers between QuantizeLinear and DequantizeLinear nodes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ferrule._quantize.codes import ActivationCoding, WeightCoding
from ferrule._quantize.layers import Activation, Layer


@dataclass(frozen=True)
class Coding:
    weights: WeightCoding
    activation: ActivationCoding | None


def _graphs_in(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _names_read_by(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for graph in _graphs_in(node):
        yield from (output.name for output in graph.output)
        yield from itertools.chain.from_iterable(map(_names_read_by, graph.node))


def _names_in(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (value.name for value in itertools.chain(graph.input, graph.initializer))
    for node in graph.node:
        yield from (node.name, *node.output)
        yield from itertools.chain.from_iterable(map(_names_in, _graphs_in(node)))


def with_graph(
    model: onnx.ModelProto,
    nodes: Iterable[onnx.NodeProto],
    constants: Iterable[onnx.TensorProto] = (),
    inputs: Iterable[onnx.ValueInfoProto] = (),
    outputs: Iterable[onnx.ValueInfoProto] = (),
) -> onnx.ModelProto:
    """A copy with these nodes instead, and with more constants, inputs and outputs. What nothing reads is left out."""
    old, outputs = model.graph, [*model.graph.output, *outputs]
    needed, kept = {output.name for output in outputs}, []
    for node in reversed(list(nodes)):
        if needed.intersection(node.output):
            kept.append(node)
            needed.update(_names_read_by(node))
    unread = {tensor.name for tensor in old.initializer} - needed
    result = onnx.ModelProto(**{field.name: value for field, value in model.ListFields() if field.name != "graph"})
    graph = result.graph
    graph.name, graph.doc_string = old.name, old.doc_string
    graph.node.extend(reversed(kept))
    graph.input.extend([*(value for value in old.input if value.name not in unread), *inputs])
    graph.output.extend(outputs)
    graph.initializer.extend(tensor for tensor in (*old.initializer, *constants) if tensor.name in needed)
    graph.sparse_initializer.extend(old.sparse_initializer)
    graph.value_info.extend(value for value in old.value_info if value.name in needed)
    graph.metadata_props.extend(old.metadata_props)
    return result


class _Writer:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.decoded: dict[Activation, str] = {}
        self._taken = set(_names_in(graph))

    def fresh(self, name: str) -> str:
        choices = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        name = next(choice for choice in choices if choice not in self._taken)
        self._taken.add(name)
        return name

    def constant(self, name: str, array: Any) -> str:
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(array), self.fresh(name)))
        return str(self.constants[-1].name)

    def add(self, op: str, inputs: list[str], name: str, **attributes: Any) -> str:
        name = self.fresh(name)
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def through_codes(self, activation: Activation, coding: ActivationCoding) -> str:
        if activation not in self.decoded:
            x = name = activation.name
            if (coding.factors != 1).any():
                inverse = (1 / coding.factors).reshape(-1, *[1] * (-activation.axis - 1))
                x = self.add("Mul", [x, self.constant(f"{name}_smoothing", inverse)], f"{name}_smoothed")
            grid = [
                self.constant(f"{name}_scale", coding.scale),
                self.constant(f"{name}_zero_point", coding.zero_point),
            ]
            codes = self.add("QuantizeLinear", [x, *grid], f"{name}_quantized")
            self.decoded[activation] = self.add("DequantizeLinear", [codes, *grid], f"{name}_dequantized")
        return self.decoded[activation]

    def quantized(self, layer: Layer, coding: Coding, output: str) -> None:
        node, name = layer.node, layer.node.input[1 if layer.activation else 0]
        codes = self.constant(f"{name}_quantized", coding.weights.codes)
        scales = self.constant(f"{name}_scale", coding.weights.scales)
        if not layer.activation or not coding.activation:
            # Decoding after the look-up spares the rest of the table.
            rows, factors = (self.add("Gather", [table, node.input[1]], f"{table}_rows") for table in (codes, scales))
            rows = self.add("Cast", [rows], f"{rows}_as_float", to=onnx.TensorProto.FLOAT)
            self.nodes.append(helper.make_node("Mul", [rows, factors], [output], node.name))
            return
        zeros = self.constant(f"{name}_zero_point", np.zeros(coding.weights.scales.shape, np.int8))
        weights = self.add("DequantizeLinear", [codes, scales, zeros], f"{name}_dequantized", axis=layer.output_axis)
        self.copy(node, [self.through_codes(layer.activation, coding.activation), weights, *node.input[2:]], output)

    def copy(self, node: onnx.NodeProto, inputs: Iterable[str], output: str) -> None:
        self.nodes.append(helper.make_node(node.op_type, list(inputs), [output], node.name))
        self.nodes[-1].attribute.extend(node.attribute)

    def branch(self, layer: Layer, coding: Coding | None) -> onnx.GraphProto:
        """The layer alone, in float if it has no coding."""
        outer, self.nodes, self.decoded = self.nodes, [], {}
        output = self.fresh(layer.node.output[0])
        if coding:
            self.quantized(layer, coding, output)
        else:
            self.copy(layer.node, layer.node.input, output)
        inner, self.nodes = self.nodes, outer
        return helper.make_graph(
            inner, output, [], [helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None)]
        )


def quantized_model(model: onnx.ModelProto, codings: Mapping[Layer, Coding]) -> onnx.ModelProto:
    writer, layers = _Writer(model.graph), {layer.node.output[0]: layer for layer in codings}
    for node in model.graph.node:
        if layer := layers.get(node.output[0]):
            writer.quantized(layer, codings[layer], node.output[0])
        else:
            writer.nodes.append(node)
    return with_graph(model, writer.nodes, writer.constants)


def switched_model(model: onnx.ModelProto, codings: Mapping[Layer, Coding]) -> tuple[onnx.ModelProto, dict[Layer, str]]:
    """Each layer is quantized only if an input of its own is true. So one compile can try them all, one at a time."""
    writer, layers = _Writer(model.graph), {layer.node.output[0]: layer for layer in codings}
    switches = {layer: writer.fresh("is_quantized") for layer in codings}
    for node in model.graph.node:
        if layer := layers.get(node.output[0]):
            branches = {"then_branch": writer.branch(layer, codings[layer]), "else_branch": writer.branch(layer, None)}
            node = helper.make_node("If", [switches[layer]], node.output, node.name, **branches)
        writer.nodes.append(node)
    inputs = [helper.make_tensor_value_info(name, onnx.TensorProto.BOOL, []) for name in switches.values()]
    return with_graph(model, writer.nodes, writer.constants, inputs), switches
