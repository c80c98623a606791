"""A model that grows one node at a time, and knows each value's result for a few sets of sizes.

A node is kept only if ONNX Runtime and `onnx.reference` both accept it and agree on its results.
"""

import random
import warnings
from dataclasses import dataclass

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

OPSET = 21
SIZES = (1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 33, 67)
MOST_ELEMENTS = 20_000
LARGEST_VALUE = 256


class RejectedError(Exception):
    """The proposed node is invalid, or its result is in doubt."""


@dataclass(frozen=True)
class Value:
    name: str
    arrays: tuple  # One for each run.
    is_exact: bool  # No rounding has touched it, so it can be compared, sorted or cut to an integer.

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def dims(self):
        """For each axis, its size in each run."""
        return list(zip(*(array.shape for array in self.arrays), strict=True))


def agree(actual, expected, tolerance=1e-4):
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    return np.allclose(actual, expected, rtol=tolerance, atol=tolerance * np.abs(expected).max(initial=1))


def declaration(value):
    shape = [dim[0] if len(set(dim)) == 1 else "n" + "_".join(map(str, dim)) for dim in value.dims]
    return helper.make_tensor_value_info(value.name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def model_of(nodes, inputs, constants, outputs):
    initializers = [numpy_helper.from_array(value.arrays[0], value.name) for value in constants]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph(nodes, "random", [declaration(value) for value in inputs], results, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)


def agreed_results(node, operands, runs):
    """For each output, its array in each run."""
    model = model_of([node], operands, [], node.output)
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4
    settings.intra_op_num_threads = 1
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    feeds = [{value.name: value.arrays[run] for value in operands} for run in range(runs)]
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), settings, providers=["CPUExecutionProvider"])
        results = [session.run(None, each) for each in feeds]
        if any(array.size > MOST_ELEMENTS for arrays in results for array in arrays):
            raise RejectedError
        with warnings.catch_warnings(action="ignore"):
            second_opinions = [ReferenceEvaluator(model).run(None, each) for each in feeds]
    except Exception as error:
        raise RejectedError from error
    for arrays, others in zip(results, second_opinions, strict=True):
        for array, other in zip(arrays, others, strict=True):
            if not np.all(np.abs(array.astype(float)) <= LARGEST_VALUE) or not agree(np.asarray(other), array, 1e-5):
                raise RejectedError
    return list(zip(*results, strict=True))


class RandomGraph(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.numbers = np.random.default_rng(seed)
        self.runs = self.choice((1, 3, 3))
        self.allows_empty = self.chance(0.25)
        self.nodes, self.inputs, self.constants, self.values = [], [], [], []
        self.read = set()

    def chance(self, probability):
        return self.random() < probability

    def fixed(self, size):
        return (size,) * self.runs

    def dim(self):
        sizes = SIZES + (0, 0) * self.allows_empty
        if self.chance(0.4):
            return tuple(self.choices(sizes, k=self.runs))
        return self.fixed(self.choice(sizes))

    def axis(self, x):
        if x.rank == 0:
            raise RejectedError
        return self.randrange(-x.rank, x.rank)

    def constant(self, array, dtype=np.int64):
        self.constants.append(Value(f"c{len(self.constants)}", (np.asarray(array, dtype),) * self.runs, True))
        return self.constants[-1]

    def fed(self, arrays):
        self.inputs.append(Value(f"x{len(self.inputs)}", tuple(arrays), True))
        return self.inputs[-1]

    def fresh(self, dims, dtype=np.float32, limits=None):
        """An input or a constant. `limits` gives each run a bound on the magnitude of integers."""
        arrays = []
        for run, limit in enumerate(limits or self.fixed(8)):
            shape = [dim[run] for dim in dims]
            if np.prod(shape) > MOST_ELEMENTS:
                raise RejectedError
            integers = self.numbers.integers(-limit, max(limit, 1), shape)
            arrays.append(np.asarray({"f": integers / 4, "b": integers < 0}.get(np.dtype(dtype).kind, integers), dtype))
        if not limits and all(len(set(dim)) == 1 for dim in dims) and self.chance(0.5):
            return self.constant(arrays[0], dtype)
        return self.fed(arrays)

    def add_all(self, op, operands, outputs, *, rounds=False, **attributes):
        """An operand is a value, a list of integers, or None. `rounds` says that the op does even on exact operands."""
        operands = [x if x is None or isinstance(x, Value) else self.constant(x) for x in operands]
        names = [f"v{len(self.nodes)}_{i}" for i in range(outputs)]
        node = helper.make_node(
            op, [x.name if x else "" for x in operands], names, f"{op}{len(self.nodes)}", **attributes
        )
        return self.add_node(node, operands, rounds)

    def add_node(self, node, operands, rounds):
        read = list({x.name: x for x in operands if x}.values())
        values = []
        for name, arrays in zip(node.output, agreed_results(node, read, self.runs), strict=True):
            is_coarse = all(np.all(array * 16.0 % 1 == 0) for array in arrays)
            is_exact = not rounds and is_coarse and all(x.is_exact for x in read)
            values.append(Value(name, arrays, is_exact or arrays[0].dtype.kind != "f"))
        self.nodes.append(node)
        self.read.update(x.name for x in read)
        return values

    def add(self, op, *operands, **attributes):
        return self.add_all(op, operands, 1, **attributes)[0]

    def finish(self, outputs):
        """The model, and each run's feeds and expected results."""
        inputs = [value for value in self.inputs if value.name in self.read]
        model = model_of(self.nodes, inputs, self.constants, [value.name for value in outputs])
        return model, [
            tuple({value.name: value.arrays[run] for value in values} for values in (inputs, outputs))
            for run in range(self.runs)
        ]
