"""`torch.compile(module, backend="ferrule")`. Its `options` are Ferrule's compile options."""

from __future__ import annotations

import collections
import ctypes
import operator
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import Node

from ferrule import _compiler, ops
from ferrule._errors import OptionError
from ferrule._model import Model
from ferrule._native import Value
from ferrule._options import CompileOptions, resolve
from ferrule._torch_import import Importer, check_ops, decompositions, dense_order, is_view, plain_attention

# A weight that changes this often becomes an input, which costs a little in every call instead of a compile.
_MAX_CHANGES = 2
_SAMPLED_BYTES = 16
_VERSION = operator.attrgetter("_version")


class _Frozen:
    """A model with some tensors compiled in, and what tells whether they have changed since."""

    def __init__(self, model: Model, weights: Mapping[int, Any]) -> None:
        self.model = model
        self._positions = list(weights)
        # A write through `.data` or NumPy leaves the version alone, so both ends of each tensor are compared too.
        self._ends = [_ends_of(tensor) for tensor in weights.values()]
        self._all_ends = [end for ends in self._ends for end in ends]
        self._is_versioned = not any(tensor.is_inference() for tensor in weights.values())
        self._stamps = self._stamps_of(list(weights.values()))
        self._samples = [b"".join(ends) for ends in self._ends]
        self._all_samples = b"".join(self._samples)

    def _stamps_of(self, tensors: Sequence[Any]) -> tuple[list[int], list[int]]:
        versions = (
            map(_VERSION, tensors)
            if self._is_versioned
            else (0 if each.is_inference() else each._version for each in tensors)
        )
        return list(map(torch.Tensor.data_ptr, tensors)), list(versions)

    def changed(self, weights: Sequence[Any]) -> list[int]:
        stamps = self._stamps_of(weights)
        # The ends are read only where the memory is still the tensor's.
        if stamps == self._stamps and b"".join(self._all_ends) == self._all_samples:
            return []
        each_now, each_then = zip(*stamps, strict=True), zip(*self._stamps, strict=True)
        rows = zip(self._positions, each_now, each_then, self._ends, self._samples, strict=True)
        return [position for position, now, then, ends, sample in rows if now != then or b"".join(ends) != sample]


def _ends_of(tensor: Any) -> list[Any]:
    if not tensor.is_cpu or tensor.numel() == 0:
        return []
    extent = (
        1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    ) * tensor.itemsize
    count = min(extent, _SAMPLED_BYTES)
    return [(ctypes.c_char * count).from_address(tensor.data_ptr() + start) for start in (0, extent - count)]


class _CompiledGraph:
    """One graph of ATen ops. Weights are known only when it is called, so that is when it compiles."""

    def __init__(self, module: Any, options: CompileOptions) -> None:
        check_ops(module.graph)
        self._boxed_call = True  # Tells PyTorch to pass the arguments as one list.
        self._module = module
        self._inputs: list[Node] = module.graph.find_nodes(op="placeholder")
        self._results = module.graph.output_node().args[0]
        examples = [each for node in module.graph.nodes if isinstance(each := node.meta.get("val"), torch.Tensor)]
        gpus = [str(example.device) for example in examples if example.is_cuda]
        self._options = options.replace(device=gpus[0] if gpus else "cpu")
        metadata = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
        is_backward = any(node.name.startswith("tangents") for node in self._inputs)
        static = getattr(metadata, "static_input_indices", []) if not is_backward else []
        self._weights = [position for position in static if _has_fixed_shape(self._inputs[position])]
        self._changes: collections.Counter[int] = collections.Counter()
        self._computed: dict[Node, list[int] | None] = {}
        self._passed_on: dict[Node, int] = {}
        torch.fx.node.map_arg(self._results, self._plan)
        self._sizes = [
            position for position, node in enumerate(self._inputs) if isinstance(node.meta.get("val"), torch.SymInt)
        ]
        self._fed = self._positions_fed()
        self._models: dict[tuple[Any, ...], _Frozen] = {}
        self._lock = threading.Lock()

    def _plan(self, node: Node) -> None:
        """Views at the end are left to PyTorch, since a result must share memory with what it is a view of."""
        if is_view(node):
            torch.fx.node.map_arg((node.args, node.kwargs), self._plan)
        elif node.op == "placeholder":
            self._passed_on[node] = self._inputs.index(node)
        else:
            example = node.meta["val"]
            self._computed[node] = dense_order(example) if isinstance(example, torch.Tensor) else None

    def _positions_fed(self) -> list[int]:
        tensors = (
            position for position, node in enumerate(self._inputs) if isinstance(node.meta.get("val"), torch.Tensor)
        )
        return [position for position in tensors if position not in self._weights]

    def _compile(self, arguments: Sequence[Any]) -> _Frozen:
        sizes = {str(self._inputs[position].meta["val"]): arguments[position] for position in self._sizes}
        importer = Importer(self._module, {name: size for name, size in sizes.items() if size < 0})
        for position in self._sizes:
            # A size reaches a model as the shape of an empty input.
            importer.graph.input(
                str(position), [0, importer.size(self._inputs[position].meta["val"]) if arguments[position] >= 0 else 0]
            )
        for position in self._fed:
            importer.add_input(self._inputs[position], str(position))
        for position in self._weights:
            importer.add_constant(self._inputs[position], arguments[position])
        importer.add_ops()
        for node, order in self._computed.items():
            value = importer.value(node)
            importer.graph.output(
                node.name, ops.transpose(value, order or []) if isinstance(value, Value) else importer.graph.size(value)
            )
        importer.add_assertions()
        return _Frozen(
            _compiler.compile(importer.graph, self._options),
            {position: arguments[position] for position in self._weights},
        )

    def _model_for(self, arguments: Sequence[Any]) -> Model:
        """Modules of one class share a graph, so there is a model for each set of weights, for as long as they live."""
        weights = [arguments[position] for position in self._weights]
        key = (*map(id, weights), *(min(arguments[position], 0) for position in self._sizes))
        known = self._models.get(key)
        changed = known.changed(weights) if known else []
        if known and not changed:
            return known.model
        self._changes.update(changed)
        if restless := [position for position in changed if self._changes[position] >= _MAX_CHANGES]:
            self._weights = [position for position in self._weights if position not in restless]
            self._fed = self._positions_fed()
            self._models.clear()
            return self._model_for(arguments)
        self._models[key] = self._compile(arguments)
        for position in self._weights if known is None else ():
            weakref.finalize(arguments[position], _forget, weakref.ref(self), key)
        return self._models[key].model

    def __call__(self, arguments: list[Any]) -> list[Any]:
        values = {node: arguments[position] for node, position in self._passed_on.items()}
        if self._computed:
            with self._lock:
                model = self._model_for(arguments)
                feeds = {str(position): arguments[position].detach() for position in self._fed}
            feeds |= {str(position): np.empty((0, max(arguments[position], 0)), np.float32) for position in self._sizes}
            for (node, order), array in zip(self._computed.items(), model.run(feeds).values(), strict=False):
                values[node] = (
                    int(_to_torch(array, torch.int64)) if order is None else _laid_out(array, node.meta["val"], order)
                )

        def value_of(node: Node) -> Any:
            if node not in values:
                values[node] = node.target(
                    *torch.fx.node.map_arg(node.args, value_of), **torch.fx.node.map_arg(node.kwargs, value_of)
                )
            return values[node]

        return list(torch.fx.node.map_arg(self._results, value_of))


def _forget(graph: weakref.ref[_CompiledGraph], key: tuple[Any, ...]) -> None:
    if (alive := graph()) is not None:
        alive._models.pop(key, None)


def _has_fixed_shape(node: Node) -> bool:
    example = node.meta.get("val")
    return isinstance(example, torch.Tensor) and all(isinstance(size, int) for size in example.shape)


def _to_torch(array: Any, dtype: Any) -> Any:
    if not isinstance(array, np.ndarray):
        return torch.from_dlpack(array)
    return (
        torch.from_numpy(array)
        if array.dtype.isbuiltin == 1
        else torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
    )


def _laid_out(array: Any, example: Any, order: list[int]) -> Any:
    """With the strides and on the device that PyTorch traced, which later views rely on."""
    tensor = _to_torch(array, example.dtype).to(example.device)
    return tensor if order == sorted(order) else tensor.permute(np.argsort(order).tolist()).detach()


def backend(module: Any, examples: Sequence[Any], options: Mapping[str, object] | None = None) -> Any:
    resolved = resolve(None, options or {})
    if "device" in (options or {}):
        devices = {str(each.device) for each in examples if isinstance(each, torch.Tensor)}
        if resolved.device not in devices | {device.partition(":")[0] for device in devices}:
            raise OptionError(f"option 'device' is {resolved.device}, but torch.compile runs where the tensors are")
    compiler = aot_autograd(
        fw_compiler=lambda graph, _: _CompiledGraph(graph, resolved), decompositions=decompositions()
    )
    with plain_attention():
        return compiler(module, examples)
