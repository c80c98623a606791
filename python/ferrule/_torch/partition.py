"""Runs one graph of ATen ops: segments of it as compiled models, and between them what Ferrule lacks in PyTorch.

Views and sizes belong to no step. Each segment builds those that it needs, and PyTorch makes those that it or the
caller needs, since a result must share memory with what it is a view of.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from ferrule._errors import InputError
from ferrule._torch.freezing import SNAPSHOTS
from ferrule._torch.importer import UnsupportedError, is_size
from ferrule._torch.layout import Layout
from ferrule._torch.names import node_names, op_name
from ferrule._torch.rule import rule_name
from ferrule._torch.segment import Interface, Segment, Settings, Values, build, warn_of_fallback
from ferrule._torch.sizes import SYMBOLIC, is_of_integers, symbols_in
from ferrule._torch.strides import base_of, check_as_strided, is_view, overlap

# Where a call finds a number: in a node's value, or with an axis in that value's shape.
_Source = tuple[Any, Node, int | None]


@dataclasses.dataclass(frozen=True)
class Roles:
    """Of a graph's arguments and results, by their positions."""

    written: Sequence[int] = ()
    trained: Sequence[int] = ()
    weights: Sequence[int] = ()
    first_saved: int | None = None
    """The results from here on are only for the backward graph, which takes them in any layout."""
    is_backward: bool = False


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _sources(nodes: Iterable[Node], known: list[Any]) -> list[_Source]:
    """The numbers that these nodes give beyond the `known` ones, which gain them. Lone symbols come first."""
    found: list[_Source] = []
    for node in nodes:
        example = node.meta.get("val")
        places = enumerate(example.shape) if isinstance(example, torch.Tensor) else [(None, example)]
        for axis, number in places:
            if isinstance(number, torch.SymBool):  # It compares a new symbol with 1.
                found += [(symbol, node, axis) for symbol in symbols_in(number)]
            elif isinstance(number, SYMBOLIC):
                found.append((number.node.expr, node, axis))
    new = []
    for source in sorted(found, key=lambda source: not source[0].is_Symbol):
        expression = source[0]
        follows = expression.free_symbols <= set(known) and (is_of_integers(expression) or not expression.is_integer)
        if not follows and expression not in known:
            known.append(expression)
            new.append(source)
    return new


def _read_numbers(sources: Sequence[_Source], values: Values) -> None:
    for expression, node, axis in sources:
        values[expression] = values[node] if axis is None else values[node].shape[axis]


class PartitionedGraph:
    def __init__(self, module: Any, settings: Settings, roles: Roles) -> None:
        self._boxed_call = True  # Tells PyTorch to pass the arguments as one list.
        self._module, self._settings, self._roles = module, settings, roles
        self._inputs: list[Node] = module.graph.find_nodes(op="placeholder")
        self._results = module.graph.output_node().args[0]
        check_as_strided(module.graph, self._inputs)
        devices = [node.meta["val"].device for node in module.graph.nodes if _is_tensor(node)]
        self._device = next((device for device in devices if device.type == "cuda"), torch.device("cpu"))
        self._tensors = [position for position, node in enumerate(self._inputs) if _is_tensor(node)]
        self._offsets = self._offsets_relied_on()
        # These only order the ops that have effects. A call gives None for them.
        self._tokens = [
            node
            for node in self._inputs
            if any(rule_name(user.target) == "with_effects" and user.args[0] is node for user in node.users)
        ]
        self._lacking = self._find_lacking()
        self._layouts = {
            self._inputs[each]: Layout(self._inputs[each].meta["val"])
            for each in self._tensors
            if roles.is_backward and self._inputs[each].meta["val"].layout == torch.strided
        }
        known: list[Any] = []
        self._sources = _sources(self._inputs, known)
        self._steps = list(self._plan(known))

    def _find_lacking(self) -> set[Node]:
        """By building the whole graph once."""
        nodes = list(self._module.graph.nodes)
        calls = [node for node in nodes if node.op == "call_function" and not is_size(node)]
        elsewhere = {
            node: f"it is on {each.meta['val'].device}, and the graph runs on {self._device}"
            for node in calls
            for each in (node, *node.all_input_nodes)
            if _is_tensor(each) and each.meta["val"].device not in (self._device, torch.device("cpu"))
        }
        try:
            if elsewhere:
                raise UnsupportedError(elsewhere, node_names(nodes))
            numbers = [expression for expression, *_ in _sources(self._inputs, [])]
            interface = Interface([self._inputs[each] for each in self._tensors], numbers)
            with unset_fake_temporarily():  # Rules ask eager mode how it converts numbers.
                build(self._module, nodes, interface, self._settings)
        except UnsupportedError as error:
            if not self._settings.falls_back or elsewhere:
                raise
            lacking = error.nodes
            warn_of_fallback("the ops that it lacks: " + ", ".join(dict.fromkeys(map(op_name, lacking))))
            return {*lacking, *(user for node in lacking for user in node.users if user.target is operator.getitem)}
        return set()

    def _is_unplaced(self, node: Node) -> bool:
        return node not in self._lacking and (node.op == "get_attr" or is_size(node) or is_view(node))

    def _reads(self, nodes: Iterable[Node]) -> dict[Node, None]:
        """Their operands, and the operands of the views among those."""
        found: dict[Node, None] = {}
        pending = [operand for node in nodes for operand in node.all_input_nodes]
        while pending:
            if (node := pending.pop()) not in found:
                found[node] = None
                pending += node.all_input_nodes if self._is_unplaced(node) and not is_size(node) else ()
        return found

    def _runs(self) -> list[list[Node]]:
        """The nodes in their order, cut wherever PyTorch takes over or hands back."""
        placed = []
        for node in self._module.graph.nodes:
            if node.op == "call_function" and not self._is_unplaced(node) and node.target is not operator.getitem:
                placed += [node, *(user for user in node.users if user.target is operator.getitem)]
        return [list(run) for _, run in itertools.groupby(placed, self._lacking.__contains__)]

    def _plan(self, known: list[Any]) -> Iterator[Callable[[Values], None]]:
        runs, output = self._runs(), self._module.graph.output_node()
        reads = [self._reads(run) for run in (*runs, [output])]
        last_reader = {node: number for number, read in enumerate(reads) for node in read}
        last_use = {
            symbol: number
            for number, nodes in enumerate(zip([*runs, []], reads, strict=True))
            for node in itertools.chain(*nodes)
            for symbol in symbols_in(node.meta.get("val"))
        }
        saved_orders = self._orders_of_saved()
        for number, (run, read) in enumerate(zip(runs, reads, strict=False)):
            if run[0] in self._lacking:
                yield functools.partial(self._run_in_pytorch, run, _sources(run, known))
            else:
                inside = {*run, *filter(self._is_unplaced, read)}
                tensors = [
                    node
                    for node in self._module.graph.nodes
                    if node in read and node not in inside and _is_tensor(node)
                ]
                interface = Interface(tensors, list(known))
                for node in run:
                    if _is_tensor(node) and last_reader.get(node, number) > number:
                        interface.results[node] = Layout(node.meta["val"], saved_orders.get(node))
                made = {symbol for node in run for symbol in symbols_in(node.meta.get("val"))}
                given = {symbol for expression in known for symbol in expression.free_symbols}
                interface.new_symbols = sorted((each for each in made - given if last_use[each] > number), key=str)
                known += interface.new_symbols
                nodes = [node for node in self._module.graph.nodes if node in inside]
                yield Segment(self._module, nodes, interface, self._settings, self._device, self._frozen_weights())
            if number + 1 < len(runs):
                yield functools.partial(
                    _release, [node for node in (*run, *read) if last_reader.get(node, number) == number]
                )

    def _frozen_weights(self) -> list[Node]:
        weights = [self._inputs[position] for position in self._roles.weights] if self._settings.freezes else []
        return [node for node in weights if _is_tensor(node) and not symbols_in(node.meta["val"])]

    def _orders_of_saved(self) -> dict[Node, list[int]]:
        """Convolutions work with channels last, so the images that pass between the two graphs stay that way."""
        if self._roles.first_saved is None:
            return {}
        images: set[Node] = set()
        for node in self._module.graph.nodes:
            example = node.meta.get("val")
            first = example[0] if isinstance(example, list | tuple) and example else example
            sources = [each for each in node.all_input_nodes if each in images]
            is_image = isinstance(first, torch.Tensor) and first.dim() > 2 and not is_view(node)
            if is_image and node not in self._lacking and (sources or rule_name(node.target) == "convolution"):
                images.add(node)
        saved, seen = self._results[self._roles.first_saved :], set(self._results[: self._roles.first_saved])
        by_pytorch = self._reads(
            [*self._lacking, *(node for node in self._results if isinstance(node, Node) and is_view(node))]
        )
        return {
            node: [0, *range(2, node.meta["val"].dim()), 1]
            for node in saved
            if node in images and node not in seen and node not in by_pytorch
        }

    def _offsets_relied_on(self) -> dict[int, int]:
        """An offset that `as_strided` is given counts from the start of the storage. Dynamo guards no input's own."""
        views = self._module.graph.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default)
        bases = {base_of(view) for view in views if len(view.args) > 3 and view.args[3] is not None}
        offsets = {
            position: node.meta["val"].storage_offset() for position, node in enumerate(self._inputs) if node in bases
        }
        return {position: offset for position, offset in offsets.items() if isinstance(offset, int)}

    def _check_memory(self, arguments: Sequence[Any]) -> None:
        """What the trace assumed of the arguments' memory, and Dynamo does not guard."""
        for position, offset in self._offsets.items():
            if (given := arguments[position].storage_offset()) != offset:
                raise InputError(f"as_strided was traced for an input at storage offset {offset}, but it is at {given}")
        if not self._roles.written:
            return
        by_storage: dict[Any, list[int]] = {}
        for position in (each for each in self._tensors if arguments[each] is not None):
            by_storage.setdefault(arguments[position].untyped_storage(), []).append(position)
        for position in self._roles.written:
            others = (each for each in by_storage[arguments[position].untyped_storage()] if each != position)
            if any(overlap(arguments[position], arguments[other]) for other in others):
                raise InputError("a tensor that the graph writes to shares memory with another input. Pass a clone")

    def __call__(self, arguments: list[Any]) -> list[Any]:
        self._check_memory(arguments)
        if self._settings.freezes:
            SNAPSHOTS.mark_variable(arguments[each] for each in (*self._roles.written, *self._roles.trained))
        values: Values = dict(zip(self._inputs, arguments, strict=True))
        values |= {node: torch.empty(0) for node in self._tokens}
        arguments.clear()  # So that a step's operands are freed after it.
        _read_numbers(self._sources, values)
        for step in self._steps:
            step(values)
        results = [self._value_of(values, node) if isinstance(node, Node) else node for node in self._results]
        if self._settings.freezes and not self._roles.is_backward:
            # A result may be assigned to a buffer, as in `self.total = self.total + x`.
            pairs = zip(self._results, results, strict=True)
            SNAPSHOTS.mark_variable(
                result
                for node, result in pairs
                if isinstance(result, torch.Tensor) and base_of(node).op != "placeholder"
            )
        return results

    def _run_in_pytorch(self, nodes: Sequence[Node], sources: Sequence[_Source], values: Values) -> None:
        for node in nodes:
            self._value_of(values, node)
            _read_numbers([source for source in sources if source[1] is node], values)

    def _value_of(self, values: Values, node: Node) -> Any:
        if node in self._layouts:
            return self._layouts[node].restored(values[node])
        if node in values:
            return values[node]
        if node.op == "get_attr":
            return operator.attrgetter(node.target)(self._module)
        if is_size(node):
            return _evaluated(node.meta["val"], values)
        arguments, keywords = torch.fx.node.map_arg((node.args, node.kwargs), functools.partial(self._value_of, values))
        values[node] = node.target(*arguments, **keywords)
        return values[node]


def _evaluated(number: Any, values: Values) -> Any:
    if not isinstance(number, SYMBOLIC):
        return number
    expression = number.node.expr
    if expression in values:
        return number.node.pytype(values[expression])
    if not all(symbol in values for symbol in expression.free_symbols):
        expression = expression.xreplace({key: value for key, value in values.items() if not isinstance(key, Node)})
    return number.node.pytype(sympy_interp(PythonReferenceAnalysis, values, expression))


def _release(nodes: Sequence[Node], values: Values) -> None:
    for node in nodes:
        values.pop(node, None)
