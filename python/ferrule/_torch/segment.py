"""A run of nodes between two that PyTorch has to run, compiled as one model. Most graphs are one segment."""

from __future__ import annotations

import dataclasses
import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from ferrule import _compiler, ops
from ferrule._model import Model
from ferrule._native import Dim, Graph
from ferrule._options import CompileOptions
from ferrule._torch.freezing import SNAPSHOTS
from ferrule._torch.importer import Importer, draws
from ferrule._torch.layout import Layout, to_torch
from ferrule._torch.rule import Complex, Context
from ferrule._torch.sizes import Sizes
from ferrule._torch.strides import dense_order, is_dense, span_of

Values = dict[Any, Any]
"""Of one call: a tensor or a list for each node, and a number for each symbol."""


@dataclasses.dataclass(frozen=True)
class Settings:
    options: CompileOptions
    freezes: bool
    falls_back: bool
    name: str = "torch"


def warn_of_fallback(what: str) -> None:
    warnings.warn(
        f"Ferrule leaves to PyTorch {what}. To refuse instead, give options={{'fallback': False}}", stacklevel=2
    )


@dataclasses.dataclass
class Interface:
    """What crosses the edges of a segment."""

    tensors: list[Node]
    numbers: list[Any]
    """Symbols, and expressions whose symbols no input gives."""
    results: dict[Node, Layout] = dataclasses.field(default_factory=dict)
    new_symbols: list[Any] = dataclasses.field(default_factory=list)
    """Those that depend on the segment's data, and that later steps need."""


def build(
    module: Any,
    nodes: Sequence[Node],
    interface: Interface,
    settings: Settings,
    *,
    orders: Mapping[Node, list[int]] | None = None,
    strided: Mapping[Node, Sequence[int]] | None = None,
    frozen: Mapping[Node, Any] | None = None,
    negative: Sequence[Any] = (),
) -> Graph:
    graph, frozen = Graph(settings.name), frozen or {}
    integers = [each for each in interface.numbers if each.is_integer]
    if integers:
        graph.size_input("sizes", [str(each) for each in integers])
    # An integer reaches a model as a size, so a sign has to be compiled in.
    sizes = Sizes(graph, {each: -Dim(str(each)) if each in negative else Dim(str(each)) for each in integers})
    sizes.items = {each: graph.input(str(each), [], "f64") for each in interface.numbers if not each.is_integer}
    seed = ops.bitcast(graph.input("(seed)", [2], "i32"), "u32") if draws(module, nodes) else None
    importer = Importer(module, Context(graph, seed, settings.falls_back), sizes)
    for node in interface.tensors:
        if node in frozen:
            importer.add_weight(node, graph.constant(frozen[node]))
        elif strided and node in strided:
            importer.add_strided_input(node, strided[node])
        else:
            importer.add_input(node, node.name, (orders or {}).get(node, ()))
    importer.add_ops(nodes)
    for node, layout in interface.results.items():
        value = importer.values[node]
        if isinstance(value, Complex):
            graph.output(node.name, ops.transpose(value.packed(), [*layout.order, len(layout.order)]))
        else:
            graph.output(node.name, ops.transpose(value, layout.order))
    for symbol in interface.new_symbols:
        graph.output(str(symbol), sizes.scalar(symbol))
    importer.add_assertions()
    return graph


class Segment:
    """Modules of one class share a graph. So where weights are frozen, it has a model for each set of them."""

    def __init__(
        self, module: Any, nodes: list[Node], interface: Interface, settings: Settings, device: Any, weights: list[Node]
    ) -> None:
        self._module, self._nodes, self._interface, self._settings = module, nodes, interface, settings
        self._device = device
        self._weights = [node for node in weights if node in interface.tensors]
        self._with_gaps = [node for node in interface.tensors if _has_gaps(node.meta["val"])]
        self._integers = [each for each in interface.numbers if each.is_integer]
        self._draws = draws(module, nodes)
        self._runners: dict[tuple[Any, ...], _Runner] = {}
        self._generation = SNAPSHOTS.generation
        self._lock = threading.Lock()

    def __call__(self, values: Values) -> None:
        with self._lock:
            runner = self._runner_for(values)
        feeds = runner.feeds(values)
        if self._integers:
            feeds["sizes"] = np.array([abs(values[each]) for each in self._integers], np.int64)
        if self._draws:
            feeds["(seed)"] = torch.empty(2, dtype=torch.int32, device=self._device).random_(-(2**31), None)
        arrays = iter(runner.model.run(feeds).values())
        for (node, layout), array in zip(self._interface.results.items(), arrays, strict=False):
            values[node] = layout.tensor_of(array)
        for symbol, array in zip(self._interface.new_symbols, arrays, strict=False):
            values[symbol] = to_torch(array, torch.int64 if symbol.is_integer else torch.float64).item()

    def _runner_for(self, values: Values) -> _Runner:
        if self._weights and self._generation != SNAPSHOTS.generation:
            self._generation = SNAPSHOTS.generation
            self._runners.clear()
        weights = list(map(values.__getitem__, self._weights))
        negative = tuple(each for each in self._integers if values[each] < 0)
        strides = [values[node].stride() for node in self._with_gaps]
        # `module.to` and `weight.data = other` keep the tensor, and give it other memory. Dynamo guards its layout.
        key = (*map(torch.Tensor.data_ptr, weights), negative, *strides)
        if (runner := self._runners.get(key)) is not None:
            return runner
        if any(map(SNAPSHOTS.is_variable, weights)):
            self._weights = [node for node in self._weights if not SNAPSHOTS.is_variable(values[node])]
            self._runners.clear()
            return self._runner_for(values)
        runner = self._runners[key] = self._compile(values, negative)
        for weight in weights:  # Its address may be reused once it is freed.
            weakref.finalize(weight.untyped_storage(), _forget, weakref.ref(self), key)
        return runner

    def _compile(self, values: Values, negative: Sequence[Any]) -> _Runner:
        frozen = {node: SNAPSHOTS.copy_of(values[node]) for node in self._weights}
        # A transposed or channels-last tensor is given in the order of its memory, and so needs no copy.
        strided = {node: values[node].stride() for node in self._with_gaps if node not in frozen}
        given = [node for node in self._interface.tensors if node not in frozen and node not in strided]
        orders = {node: dense_order(values[node]) for node in given}
        graph = build(
            self._module,
            self._nodes,
            self._interface,
            self._settings,
            orders=orders,
            strided=strided,
            frozen=frozen,
            negative=negative,
        )
        floats = [each for each in self._interface.numbers if not each.is_integer]
        model = _compiler.compile(graph, self._settings.options.replace(device=str(self._device)))
        return _Runner(
            model, orders, {node: span_of(values[node].shape, each) for node, each in strided.items()}, floats
        )


def _has_gaps(example: Any) -> bool:
    """Whether it is a slice or a broadcast of fixed sizes, which a model can read where it lies."""
    if example.layout != torch.strided or example.is_complex() or is_dense(example):
        return False
    return all(isinstance(each, int) for each in (*example.shape, *example.stride()))


def _forget(segment: weakref.ref[Segment], key: tuple[Any, ...]) -> None:
    if (alive := segment()) is not None:
        alive._runners.pop(key, None)


class _Runner:
    """Feeds a model. With hundreds of weights, this is most of a call's overhead."""

    def __init__(
        self, model: Model, orders: Mapping[Node, list[int]], spans: Mapping[Node, int], floats: Sequence[Any]
    ) -> None:
        self.model = model
        is_plain = {
            node: order == sorted(order) and not node.meta["val"].is_complex() for node, order in orders.items()
        }
        self._plain = [(node.name, node) for node in orders if is_plain[node]]
        self._others = [(node, order) for node, order in orders.items() if not is_plain[node]]
        self._spans, self._floats = spans, floats

    def feeds(self, values: Values) -> dict[str, Any]:
        feeds = {name: values[node] for name, node in self._plain}
        for node, order in self._others:
            tensor = values[node].permute(order)
            feeds[node.name] = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        for node, span in self._spans.items():
            feeds[node.name] = values[node].as_strided([span], [1])
        for symbol in self._floats:
            feeds[str(symbol)] = np.array(values[symbol], np.float64)
        return feeds
