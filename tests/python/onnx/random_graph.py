"""A model that grows one node at a time, and knows each value's result for a few sets of sizes.

A node is kept only if ONNX Runtime and `onnx.reference` both accept it and agree on its results.
"""

import enum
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
# Where exp overflows or vanishes, where half precision and squares end, f32's own ends, and subnormal numbers.
EXTREMES = (88.5, -104, 1e4, -7e4, 2e19, -1e30, 1e38, 1e-20, -1e-40, -0.0)
# These only move elements.
MOVES = {"Concat", "DepthToSpace", "Expand", "Flatten", "Identity", "Pad", "Reshape", "Slice", "Split", "Squeeze"}
MOVES |= {"Shape", "SpaceToDepth", "Tile", "Transpose", "Unsqueeze"}
# ONNX leaves open what these make of a NaN.
ORDERS = {"ArgMax", "ArgMin", "Cast", "MaxPool", "QuantizeLinear", "ReduceMax", "ReduceMin", "ScatterElements", "TopK"}


class Flavor(enum.Enum):
    PLAIN = enum.auto()
    NON_FINITE = enum.auto()  # Inputs and weights hold a few NaNs and infinities.
    EXTREME = enum.auto()  # They hold one of `EXTREMES`.
    HALF = enum.auto()  # It is compiled in f16 or bf16.
    GRADIENT = enum.auto()


class RejectedError(Exception):
    """The proposed node is invalid, or its result is in doubt."""


@dataclass(frozen=True)
class Value:
    name: str
    arrays: tuple  # One for each run.
    is_exact: bool  # No rounding has touched it, so it can be compared, sorted or cut to an integer.
    scale: float = 1  # The largest finite magnitude in it and in all that it was computed from.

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


def magnitude(*arrays):
    """The largest finite one, and at least 1."""
    return max(np.abs(array.astype(float)).max(initial=1, where=np.isfinite(array)) for array in arrays)


def agree(actual, expected, tolerance=1e-4, scale=None):
    """NaNs and infinities must be in the same places."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    with np.errstate(all="ignore"):
        return np.allclose(actual, expected, tolerance, tolerance * (scale or magnitude(expected)), equal_nan=True)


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
            evaluator = ReferenceEvaluator(model)
            second_opinions = [evaluator.run(None, each) for each in feeds]
    except Exception as error:
        raise RejectedError from error
    for arrays, others in zip(results, second_opinions, strict=True):
        for array, other in zip(arrays, others, strict=True):
            if not agree(np.asarray(other), array, 1e-5):
                raise RejectedError
    return list(zip(*results, strict=True))


class RandomGraph(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.numbers = np.random.default_rng(seed)
        self.runs = self.choice((1, 3, 3))
        self.flavor = self.choices(list(Flavor), (8, 4, 2, 2, 4))[0]
        self.allows_empty = self.chance(0.2)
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
        array = np.asarray(array, dtype)
        scale = magnitude(array) if array.dtype.kind == "f" else 1
        self.constants.append(Value(f"c{len(self.constants)}", (array,) * self.runs, True, scale))
        return self.constants[-1]

    def fed(self, arrays):
        arrays = tuple(arrays)
        self.inputs.append(Value(f"x{len(self.inputs)}", arrays, True, magnitude(*arrays)))
        return self.inputs[-1]

    def spiked(self, array):
        """With the special values of this model's flavor. Two extremes could cancel, and leave only rounding errors."""
        if array.dtype.kind != "f" or array.size == 0 or (self.values and self.chance(0.7)):
            return array
        if self.flavor is Flavor.NON_FINITE:
            for _ in range(self.randint(1, 2)):
                place = self.choice((0, -1, self.randrange(array.size), self.randrange(array.size)))
                array.flat[place] = self.choice((np.nan, np.inf, np.inf, -np.inf))
        if self.flavor is Flavor.EXTREME:
            array.flat[self.randrange(array.size)] = self.choice(EXTREMES)
        return array

    def fresh(self, dims, dtype=np.float32, limits=None):
        """An input or a constant. `limits` gives each run a bound on the magnitude of integers."""
        arrays = []
        for run, limit in enumerate(limits or self.fixed(8)):
            shape = [dim[run] for dim in dims]
            if np.prod(shape) > MOST_ELEMENTS:
                raise RejectedError
            integers = self.numbers.integers(-limit, max(limit, 1), shape)
            numbers = {"f": integers / 4, "b": integers < 0}.get(np.dtype(dtype).kind, integers)
            arrays.append(self.spiked(np.array(numbers, dtype)))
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
        moves = node.op_type in MOVES
        if not moves and any(magnitude(*x.arrays) > LARGEST_VALUE and not x.is_exact for x in read):
            raise RejectedError  # Its small elements hold the rounding errors of its large ones.
        if node.op_type in ORDERS and not all(np.isfinite(array).all() for x in read for array in x.arrays):
            raise RejectedError
        values = [
            self.result(name, arrays, read, moves, rounds)
            for name, arrays in zip(node.output, agreed_results(node, read, self.runs), strict=True)
        ]
        self.nodes.append(node)
        self.read.update(x.name for x in read)
        return values

    def result(self, name, arrays, operands, moves, rounds):
        is_float = arrays[0].dtype.kind == "f"
        largest = magnitude(*arrays)
        if largest > LARGEST_VALUE and not (is_float and self.flavor is Flavor.EXTREME):
            raise RejectedError
        if self.flavor is not Flavor.NON_FINITE and not all(np.isfinite(array).all() for array in arrays):
            raise RejectedError
        # bf16 holds eight bits.
        exact_up_to = 16 if self.flavor is Flavor.HALF else LARGEST_VALUE
        is_coarse = largest <= exact_up_to and all(
            np.all(array[np.isfinite(array)] * 16.0 % 1 == 0) for array in arrays
        )
        is_exact = not rounds and (moves or is_coarse) and all(x.is_exact for x in operands)
        return Value(name, arrays, is_exact or not is_float, max([largest, *(x.scale for x in operands)]))

    def add(self, op, *operands, **attributes):
        return self.add_all(op, operands, 1, **attributes)[0]

    def finish(self, outputs):
        """The model, and each run's feeds."""
        inputs = [value for value in self.inputs if value.name in self.read]
        model = model_of(self.nodes, inputs, self.constants, [value.name for value in outputs])
        return model, [{value.name: value.arrays[run] for value in inputs} for run in range(self.runs)]
