"""From a `torch.export.ExportedProgram` to a graph."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Set
from typing import Any

import torch
from torch.fx import Node

from ferrule import ops
from ferrule._errors import ModelError
from ferrule._native import Graph, Value
from ferrule._torch_decompositions import corrected_composites, export_decompositions
from ferrule._torch_import import Importer, check_ops
from ferrule._torch_rules import to_numpy
from ferrule._torch_strides import check_as_strided, overlap


def graph_of(program: Any) -> Graph:
    """Weights are copied in as constants, and those that it changes become states."""
    conditions = list(_conditions_on_sizes(program))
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
    _check_unshared(written, {spec.target: tensors[spec.target] for spec, node in inputs if spec.target and node.users})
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
    for condition in conditions:
        _require(importer, condition)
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
    return graph


def _check_unshared(written: Set[str], tensors: Mapping[str, Any]) -> None:
    """A state has memory of its own, so a write to it would not show in another weight."""
    for name in written & tensors.keys():
        for other, tensor in tensors.items():
            if other != name and overlap(tensors[name], tensor):
                raise ModelError(f"the program writes to {name}, which shares memory with {other}")


def _output_names(program: Any, count: int) -> list[str]:
    """Such as "logits" for a field or a key, "output" for a lone tensor, and "output_1" for one in a tuple."""
    tree = torch.utils._pytree
    paths = [
        path
        for path, _ in tree.tree_flatten_with_path(tree.tree_unflatten(range(count), program.call_spec.out_spec))[0]
    ]
    keys = [[getattr(key, "key", getattr(key, "name", getattr(key, "idx", ""))) for key in path] for path in paths]
    return ["_".join(map(str, each if each and isinstance(each[0], str) else ["output", *each])) for each in keys]


def _conditions_on_sizes(program: Any) -> Iterator[Any]:
    """What the trace assumed of the inputs' sizes. For others, the module may have taken another path."""
    examples = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    sizes = [size for each in examples for size in getattr(each, "shape", ()) if isinstance(size, torch.SymInt)]
    if not sizes:
        return
    symbols, trace = {size.node.expr for size in sizes}, sizes[0].node.shape_env
    conditions = [guard.expr for guard in trace.guards]
    conditions += [check.expr for checks in trace.deferred_runtime_asserts.values() for check in checks]
    for size, bounds in program.range_constraints.items():
        conditions += [size >= bounds.lower] + ([size <= bounds.upper] if bounds.upper.is_Integer else [])
    for condition in dict.fromkeys(map(trace.replace, conditions)):
        if condition.free_symbols and condition.free_symbols <= symbols:
            yield condition


def _margin(importer: Importer, condition: Any) -> Any:
    """A size that is negative where the condition is false."""
    kind = type(condition).__name__
    if kind in ("And", "Or"):
        parts = (_margin(importer, part) for part in condition.args)
        return functools.reduce(ops.min_size if kind == "And" else ops.max_size, parts)
    if not condition.is_Relational:
        raise ModelError(f"the condition {condition} compares no sizes")
    excess = importer.size(condition.lhs) - importer.size(condition.rhs)
    distance = ops.max_size(excess, -excess)
    margins = {"==": -distance, "!=": distance - 1, ">=": excess, ">": excess - 1, "<=": -excess, "<": -excess - 1}
    return margins[condition.rel_op]


def _require(importer: Importer, condition: Any) -> None:
    try:
        margin = _margin(importer, condition)
    except ModelError:
        return  # Such as one on floats, which sizes cannot express.
    # PyTorch assumes of every dynamic size that it is at least 2, and lets 0 and 1 pass all the same.
    is_real_minimum = getattr(condition, "rel_op", "") == ">=" and condition.rhs.is_Integer and condition.rhs > 2
    for symbol in () if is_real_minimum and condition.lhs.is_Symbol else condition.free_symbols:
        margin = ops.max_size(margin, 1 - importer.size(symbol))
    graph = importer.graph
    # Taking a negative number of elements fails the run, even though nothing reads them.
    graph.block(
        f"the program was exported for {condition}",
        "assertion",
        lambda: ops.narrow(graph.arange(ops.max_size(margin, 0)), 0, 0, margin),
    )
