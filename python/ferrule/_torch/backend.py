"""`torch.compile(module, backend="ferrule")`. Its `options` are Ferrule's compile options, and `freeze`."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import Node

from ferrule import _compiler, ops
from ferrule._errors import InputError, OptionError
from ferrule._model import Model
from ferrule._options import CompileOptions, resolve
from ferrule._torch.decompositions import corrected_composites, decompositions
from ferrule._torch.freezing import SNAPSHOTS
from ferrule._torch.importer import Importer, check_ops
from ferrule._torch.strides import base_of, check_as_strided, dense_order, inverse, is_dense, is_view, overlap


class _CompiledGraph:
    """One graph of ATen ops, whose tensors are all inputs of the model. Inputs go by their positions."""

    def __init__(self, module: Any, options: CompileOptions, written: Sequence[int] = ()) -> None:
        self._boxed_call = True  # Tells PyTorch to pass the arguments as one list.
        self._module = module
        self._inputs: list[Node] = module.graph.find_nodes(op="placeholder")
        check_ops(module.graph)
        check_as_strided(module.graph, self._inputs)
        self._results = module.graph.output_node().args[0]
        examples = [each for node in module.graph.nodes if isinstance(each := node.meta.get("val"), torch.Tensor)]
        gpus = [str(example.device) for example in examples if example.is_cuda]
        self._options = options.replace(device=gpus[0] if gpus else "cpu")
        self._written = written
        self._sizes = self._positions_of(torch.SymInt)
        self._tensors = self._positions_of(torch.Tensor)
        self._computed: dict[Node, _Layout | None] = {}
        self._passed_on: dict[Node, int] = {}
        torch.fx.node.map_arg(self._results, self._plan)
        self._offsets = self._offsets_relied_on()
        self._models: dict[tuple[int, ...], _Runner] = {}
        self._lock = threading.Lock()

    def _positions_of(self, kind: type) -> list[int]:
        return [position for position, node in enumerate(self._inputs) if isinstance(node.meta.get("val"), kind)]

    def _plan(self, node: Node) -> None:
        """Views at the end are left to PyTorch, since a result must share memory with what it is a view of."""
        if is_view(node):
            torch.fx.node.map_arg((node.args, node.kwargs), self._plan)
        elif node.op == "placeholder":
            self._passed_on[node] = self._inputs.index(node)
        else:
            example = node.meta["val"]
            self._computed[node] = _Layout(example) if isinstance(example, torch.Tensor) else None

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
        if not self._written:
            return
        by_storage: dict[Any, list[int]] = {}
        for position in self._tensors:
            by_storage.setdefault(arguments[position].untyped_storage(), []).append(position)
        for position in self._written:
            others = (each for each in by_storage[arguments[position].untyped_storage()] if each != position)
            if any(overlap(arguments[position], arguments[other]) for other in others):
                raise InputError("a tensor that the graph writes to shares memory with another input. Pass a clone")

    def _negative_sizes(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        """An integer reaches a model as a size, so a negative one has to be compiled in."""
        return tuple(min(arguments[position], 0) for position in self._sizes)

    def _compile(self, arguments: Sequence[Any], frozen: Sequence[int] = ()) -> _Runner:
        sizes = {str(self._inputs[position].meta["val"]): arguments[position] for position in self._sizes}
        importer = Importer(self._module, {name: size for name, size in sizes.items() if size < 0})
        for position in self._sizes:
            size = importer.size(self._inputs[position].meta["val"]) if arguments[position] >= 0 else 0
            importer.graph.input(str(position), [0, size])
        for position in frozen:
            importer.add_constant(self._inputs[position], SNAPSHOTS.copy_of(arguments[position]))
        # A transposed or channels-last tensor is given in the order of its memory, and so needs no copy.
        orders = {each: dense_order(self._inputs[each].meta["val"]) for each in self._tensors if each not in frozen}
        for position, order in orders.items():
            importer.add_input(self._inputs[position], str(position), order)
        importer.add_ops()
        for node, layout in self._computed.items():
            value = importer.value(node)
            importer.graph.output(
                node.name, ops.transpose(value, layout.order) if layout else importer.graph.size(value)
            )
        importer.add_assertions()
        return _Runner(_compiler.compile(importer.graph, self._options), orders, self._sizes)

    def _runner_for(self, arguments: Sequence[Any]) -> _Runner:
        key = self._negative_sizes(arguments)
        if key not in self._models:
            self._models[key] = self._compile(arguments)
        return self._models[key]

    def __call__(self, arguments: list[Any]) -> list[Any]:
        self._check_memory(arguments)
        values = {node: arguments[position] for node, position in self._passed_on.items()}
        if self._computed:
            with self._lock:
                runner = self._runner_for(arguments)
            for (node, layout), array in zip(self._computed.items(), runner(arguments), strict=False):
                values[node] = layout.tensor_of(array) if layout else int(_to_torch(array, torch.int64))

        def value_of(node: Node) -> Any:
            if node not in values:
                values[node] = node.target(
                    *torch.fx.node.map_arg(node.args, value_of), **torch.fx.node.map_arg(node.kwargs, value_of)
                )
            return values[node]

        return list(torch.fx.node.map_arg(self._results, value_of))


class _FreezingGraph(_CompiledGraph):
    """Compiles weights in. Modules of one class share a graph, so it has a model for each set of weights."""

    def __init__(
        self, module: Any, options: CompileOptions, written: list[int], *, trained: list[int], weights: Sequence[int]
    ) -> None:
        super().__init__(module, options, written)
        self._weights = [position for position in weights if _has_fixed_shape(self._inputs[position])]
        self._generation = SNAPSHOTS.generation
        self._variable = written + trained
        self._new_results = [position for position, node in enumerate(self._results) if self._computed.get(node)]

    def _runner_for(self, arguments: Sequence[Any]) -> _Runner:
        if self._generation != SNAPSHOTS.generation:
            self._generation = SNAPSHOTS.generation
            self._models.clear()
        weights = [arguments[position] for position in self._weights]
        # `module.to` and `weight.data = other` keep the tensor, and give it other memory.
        key = (*map(id, weights), *map(torch.Tensor.data_ptr, weights), *self._negative_sizes(arguments))
        if (runner := self._models.get(key)) is not None:
            return runner
        if any(map(SNAPSHOTS.is_variable, weights)):
            self._weights = [position for position in self._weights if not SNAPSHOTS.is_variable(arguments[position])]
            self._models.clear()
            return self._runner_for(arguments)
        runner = self._models[key] = self._compile(arguments, self._weights)
        for weight in weights:  # Its address may be reused once it is freed.
            weakref.finalize(weight.untyped_storage(), _forget, weakref.ref(self), key)
        return runner

    def __call__(self, arguments: list[Any]) -> list[Any]:
        SNAPSHOTS.mark_variable(arguments[position] for position in self._variable)
        results = super().__call__(arguments)
        # A result may be assigned to a buffer, as in `self.total = self.total + x`.
        SNAPSHOTS.mark_variable(results[position] for position in self._new_results)
        return results


def _forget(graph: weakref.ref[_CompiledGraph], key: tuple[int, ...]) -> None:
    if (alive := graph()) is not None:
        alive._models.pop(key, None)


def _has_fixed_shape(node: Node) -> bool:
    example = node.meta.get("val")
    return isinstance(example, torch.Tensor) and all(isinstance(size, int) for size in example.shape)


class _Runner:
    """Feeds a model from a graph's arguments. With hundreds of weights, this is most of a call's overhead."""

    def __init__(self, model: Model, orders: Mapping[int, list[int]], sizes: Sequence[int]) -> None:
        self._model = model
        self._plain = [(str(position), position) for position, order in orders.items() if order == sorted(order)]
        self._permuted = [
            (str(position), position, order) for position, order in orders.items() if order != sorted(order)
        ]
        self._sizes = [(str(position), position) for position in sizes]

    def __call__(self, arguments: Sequence[Any]) -> Any:
        feeds = {name: arguments[position] for name, position in self._plain}
        for name, position, order in self._permuted:
            feeds[name] = arguments[position].permute(order)
        for name, position in self._sizes:
            feeds[name] = np.empty((0, max(arguments[position], 0)), np.float32)
        return self._model.run(feeds).values()


class _Layout:
    """The strides and the device that PyTorch traced for a result, which later views rely on."""

    def __init__(self, example: Any) -> None:
        self.order = dense_order(example)
        """In which the model gives the axes."""
        self._inverse = inverse(self.order) if self.order != sorted(self.order) else None
        self._dtype, self._device = example.dtype, example.device
        is_fixed = all(isinstance(each, int) for each in (*example.shape, *example.stride()))
        self._strides = example.stride() if is_fixed and 0 not in example.stride() else None
        self._is_dense = is_dense(example)

    def tensor_of(self, array: Any) -> Any:
        tensor = _to_torch(array, self._dtype).to(self._device)
        if self._inverse:
            tensor = tensor.permute(self._inverse).detach()
        if self._strides is None or tensor.stride() == self._strides:
            return tensor
        if self._is_dense:  # Only the strides of axes of size 1 differ. They can make a tensor channels-last.
            return tensor.as_strided(tensor.shape, self._strides).detach()
        return tensor.new_empty_strided(tensor.shape, self._strides).copy_(tensor)


def _to_torch(array: Any, dtype: Any) -> Any:
    if not isinstance(array, np.ndarray):
        return torch.from_dlpack(array)
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)


def backend(module: Any, examples: Sequence[Any], options: Mapping[str, object] | None = None) -> Any:
    fields = dict(options or {})
    freezes = fields.pop("freeze", False)
    if not isinstance(freezes, bool):
        raise OptionError(f"option 'freeze' must be True or False, not {freezes!r}")
    resolved = resolve(None, fields)
    if "device" in fields:
        devices = {str(each.device) for each in examples if isinstance(each, torch.Tensor)}
        if resolved.device not in devices | {device.partition(":")[0] for device in devices}:
            raise OptionError(f"option 'device' is {resolved.device}, but torch.compile runs where the tensors are")
    if freezes:
        # Dynamo calls `reset` on these when it forgets its graphs.
        torch._dynamo.eval_frame.cached_backends[id(SNAPSHOTS)] = SNAPSHOTS
        SNAPSHOTS.mark_variable(_other_than_weights(module, examples))

    def compile_forward(graph: Any, _: Any, *, trains: bool) -> _CompiledGraph:
        traced = torch._guards.TracingContext.get().fw_metadata
        written = _positions_where(graph, traced, "mutates_data")
        if not freezes:
            return _CompiledGraph(graph, resolved, written)
        if trains:  # The backward graph reads the weights as they are, so the forward one must too.
            trained = _positions_where(graph, traced, "requires_grad")
            return _FreezingGraph(graph, resolved, written, trained=trained, weights=[])
        return _FreezingGraph(graph, resolved, written, trained=[], weights=traced.static_input_indices)

    compiler = aot_autograd(
        inference_compiler=lambda *graph_and_inputs: compile_forward(*graph_and_inputs, trains=False),
        fw_compiler=lambda *graph_and_inputs: compile_forward(*graph_and_inputs, trains=True),
        bw_compiler=lambda graph, _: _CompiledGraph(graph, resolved),
        decompositions=decompositions(),
    )
    # Given its result's strides, the gradient of an overlapping view such as `unfold` would overwrite itself.
    with corrected_composites(), torch._functorch.config.patch(guess_tangent_strides_as_outputs=False):
        return compiler(module, examples)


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
