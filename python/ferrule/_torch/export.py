"""From a `torch.export.ExportedProgram` to a graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from ferrule import ops
from ferrule._errors import ModelError
from ferrule._native import Dim, Graph, Value
from ferrule._torch.conditions import conditions_on_sizes, require
from ferrule._torch.decompositions import corrected_composites, export_decompositions
from ferrule._torch.importer import Importer, draws
from ferrule._torch.names import output_names, symbol_names
from ferrule._torch.rule import Context, rule_name, to_numpy
from ferrule._torch.sizes import Sizes, keeping_ones_symbolic
from ferrule._torch.strides import check_as_strided, hint


def graph_of(program: Any, *, trains: bool = False, in_evaluation: Callable[[], Any] | None = None) -> Graph:
    """Weights are copied in as constants, and those that it changes become states.

    For a trainer, the weights that require gradients and the statistics of batch norms in training mode are params.
    It switches dropout and batch norms itself. If the program draws other random numbers, as stochastic depth does,
    `in_evaluation` is asked for the program whose results count outside its steps.
    """
    conditions = list(conditions_on_sizes(program))
    program = _decomposed(program)
    signature, graph = program.graph_signature, Graph("torch")
    inputs = _placeholders(program, InputKind.USER_INPUT)
    names = symbol_names({node.name: node.meta.get("val") for node in inputs})
    drawing = [node for node in program.graph.nodes if not trains or rule_name(node.target) != "native_dropout"]
    context = Context(graph, _advancing_seed(graph) if draws(program.graph_module, drawing) else None, trains=trains)
    importer = Importer(program.graph_module, context, Sizes(graph, {each: Dim(name) for each, name in names.items()}))
    for node in inputs:
        _add_input(importer, node)
    weights = _Weights(graph, trains=trains)
    results = _add_program(importer, program, weights)
    if in_evaluation and context.seed is not None:
        other = _decomposed(in_evaluation())
        evaluator = Importer(other.graph_module, context, Sizes(graph, {}))
        for node, same in zip(_placeholders(other, InputKind.USER_INPUT), inputs, strict=True):
            evaluator.bind(node, importer.values.get(same))
        results = _switched(graph, results, _add_program(evaluator, other, weights))

    for spec, node in zip(signature.output_specs, program.graph.output_node().args[0], strict=True):
        if spec.target in weights.states:
            graph.update(weights.states[spec.target], importer.result(node))
    for name, result in results.items():
        graph.output(name, result)
    for condition in conditions:
        require(importer, condition, names)
    importer.add_assertions()
    return graph


def _placeholders(program: Any, kind: InputKind) -> list[Node]:
    pairs = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
    return [node for spec, node in pairs if spec.kind == kind]


def _decomposed(program: Any) -> Any:
    examples = (node.meta.get("val") for node in _placeholders(program, InputKind.USER_INPUT))
    sizes = (size for each in examples for size in getattr(each, "shape", ()) if not isinstance(size, int))
    with corrected_composites(), keeping_ones_symbolic(map(hint, sizes)):
        program = program.run_decompositions(export_decompositions())
    if written := program.graph_signature.user_inputs_to_mutate:
        raise ModelError(f"the program writes to its inputs: {', '.join(written.values())}")
    return program


def _add_program(importer: Importer, program: Any, weights: _Weights) -> dict[str, Value]:
    """Gives its results. The importer has its inputs already."""
    signature = program.graph_signature
    pairs = zip(signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
    nodes = {spec.target: node for spec, node in pairs if spec.target is not None}
    # A model's inputs may come with any strides, so only the weights have a layout.
    check_as_strided(program.graph, list(nodes.values()))
    for name, node in nodes.items():
        importer.add_weight(node, weights.value_of(program, name, node))
    for node in _placeholders(program, InputKind.TOKEN):
        importer.values[node] = importer.graph.constant(np.empty(0, np.float32))
    importer.add_ops()
    outputs = zip(signature.output_specs, program.graph.output_node().args[0], strict=True)
    results = [node for spec, node in outputs if spec.kind == OutputKind.USER_OUTPUT]
    named = zip(output_names(program.call_spec.out_spec), results, strict=True)
    return {name: importer.result(node) for name, node in named if node is not None}


def _switched(graph: Graph, in_steps: dict[str, Value], otherwise: dict[str, Value]) -> dict[str, Value]:
    if len(in_steps) != len(otherwise):
        raise ModelError("the module gives other outputs in training mode than in evaluation mode")
    is_step = ops.dropout(graph.scalar(1), 1) == 0  # A constant in each of the trainer's programs.
    return {name: ops.where(is_step, y, z) for (name, y), z in zip(in_steps.items(), otherwise.values(), strict=True)}


def _add_input(importer: Importer, node: Node) -> None:
    example = node.meta.get("val")
    if isinstance(example, torch.SymInt):
        importer.sizes.learn_item(example, importer.graph.input(node.name, [], "i64"))
    elif isinstance(example, torch.Tensor):
        importer.add_input(node, node.name)
        for axis, size in enumerate(example.shape):
            # The root of a derived size was rounded down, and the size must follow from it again.
            if not isinstance(size, int) and not size.node.expr.is_Atom:
                importer.sizes.check_derived(size, f"{node.name}:{axis}")


class _Weights:
    """Tied weights become one, with the first of their names."""

    def __init__(self, graph: Graph, *, trains: bool) -> None:
        self._graph, self._trains = graph, trains
        self._values: dict[Any, tuple[Any, Value]] = {}
        self.states: dict[str, Value] = {}

    def value_of(self, program: Any, name: str, node: Node) -> Value:
        tensor = program.state_dict[name] if name in program.state_dict else program.constants[name]
        if not isinstance(tensor, torch.Tensor):
            raise ModelError(f"{name} is a {type(tensor).__name__}, and only tensors can be weights")
        if (memory := memory_of(tensor)) not in self._values:
            # Holding the tensor keeps its address from being used again.
            self._values[memory] = tensor, self._declare(program.graph_signature, name, node, tensor)
        return self._values[memory][1]

    def _declare(self, signature: Any, name: str, node: Node, tensor: Any) -> Value:
        graph = self._graph
        norms = (user for user in node.users if rule_name(user.target) == "_native_batch_norm_legit_functional")
        is_statistic = any(node in norm.args[3:5] for norm in norms)
        if self._trains and (is_statistic or (tensor.requires_grad and name in signature.parameters)):
            return graph.param(name, to_numpy(tensor))
        initial = graph.constant(to_numpy(tensor))
        # A batch norm's count would be a trainer's only state, and nothing reads it.
        is_idle = self._trains and name.endswith("num_batches_tracked")
        if is_idle or all(spec.target != name for spec in signature.output_specs):
            return initial
        self.states[name] = graph.state(name, initial.shape, initial.dtype)
        has_run = graph.state(f"{name} has run", [], "bool")
        graph.update(has_run, graph.scalar(1, "bool"))
        return ops.where(has_run, self.states[name], initial)


def memory_of(tensor: Any) -> Any:
    """Equal for tied weights."""
    if tensor.layout != torch.strided or not tensor.numel() or tensor.is_meta:
        return id(tensor)
    return (
        tensor.device,
        tensor.data_ptr(),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.is_neg(),
        tensor.is_conj(),
    )


def _advancing_seed(graph: Graph) -> Value:
    """PyTorch's generator gives the first, and each run counts on from it."""
    runs = graph.state("random runs", [2], "u32")
    graph.update(runs, runs + graph.constant([1, 0], "u32"))
    return runs + graph.constant(torch.randint(2**32, [2], device="cpu").numpy(), "u32")
