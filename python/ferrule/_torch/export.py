"""From a `torch.export.ExportedProgram` to a graph."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from ferrule import ops
from ferrule._errors import ModelError
from ferrule._native import Graph, Value
from ferrule._torch.conditions import conditions_on_sizes, require
from ferrule._torch.decompositions import corrected_composites, export_decompositions
from ferrule._torch.importer import Importer, check_ops
from ferrule._torch.rule import to_numpy
from ferrule._torch.strides import check_as_strided


def graph_of(program: Any) -> Graph:
    """Weights are copied in as constants, and those that it changes become states."""
    conditions = list(conditions_on_sizes(program))
    with corrected_composites():
        program = program.run_decompositions(export_decompositions())
    check_ops(program.graph)
    signature, importer = program.graph_signature, Importer(program.graph_module)
    graph, tensors, states = importer.graph, program.state_dict | program.constants, {}
    if signature.user_inputs_to_mutate:
        raise ModelError(f"the program writes to its inputs: {', '.join(signature.user_inputs_to_mutate.values())}")
    inputs = list(zip(signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True))
    # A model's inputs may come with any strides, so only the weights have a layout.
    check_as_strided(program.graph, [node for spec, node in inputs if spec.target is not None])
    written = {spec.target for spec in signature.output_specs if spec.target is not None}
    for spec, node in inputs:
        if spec.target in written:
            first = graph.constant(to_numpy(tensors[spec.target]))
            states[spec.target] = graph.state(spec.target, first.shape, first.dtype)
            has_run = graph.state(f"{spec.target} has run", [], "bool")
            graph.update(has_run, graph.scalar(1, "bool"))
            importer.values[node] = ops.where(has_run, states[spec.target], first)
        elif spec.target is not None:
            importer.add_constant(node, to_numpy(tensors[spec.target]))
        elif isinstance(node.meta["val"], torch.Tensor):
            importer.add_input(node, node.name)
    importer.add_ops()
    results = []
    for spec, node in zip(signature.output_specs, program.graph.output_node().args[0], strict=True):
        if spec.target in states:
            graph.update(states[spec.target], importer.value(node))
        else:
            results.append(node)
    for name, node in zip(_output_names(program, len(results)), results, strict=True):
        if node is not None:
            value = importer.value(node) if isinstance(node, Node) else graph.constant(node)
            graph.output(name, value if isinstance(value, Value) else graph.size(value))
    importer.add_assertions()
    for number, condition in enumerate(conditions):
        require(importer, condition, f"condition_{number}")
    return graph


def _output_names(program: Any, count: int) -> list[str]:
    """Such as "logits" for a field or a key, "output" for a lone tensor, and "output_1" for one in a tuple."""
    tree = torch.utils._pytree
    paths = [
        path
        for path, _ in tree.tree_flatten_with_path(tree.tree_unflatten(range(count), program.call_spec.out_spec))[0]
    ]
    keys = [[getattr(key, "key", getattr(key, "name", getattr(key, "idx", ""))) for key in path] for path in paths]
    return ["_".join(map(str, each if each and isinstance(each[0], str) else ["output", *each])) for each in keys]
