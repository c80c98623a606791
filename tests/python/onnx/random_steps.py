"""The ways to extend a random model. Each takes the graph and one of its values, and gives a new value."""

import numpy as np
from onnx import TensorProto, helper

from random_graph import Flavor, RejectedError
from random_views import operand, view, with_dim

DTYPES = (np.float32,) * 8 + (np.float64, np.int32, np.int64, np.int8, np.uint8, np.bool_)
STEPS = []


def step(weight):
    def listed(function):
        STEPS.extend([function] * weight)
        return function

    return listed


def exact(x):
    """Ops that jump would turn a rounding error into a large one."""
    if not x.is_exact:
        raise RejectedError
    return x


def partner(g, x, dtype=None):
    """A value that broadcasts with `x`. Some of its axes are 1 in only some runs."""
    if dtype is None and g.chance(0.4):
        return g.choice(g.values)
    dims = [
        g.choice((dim, dim, dim, g.fixed(1), tuple(g.choice((1, size)) for size in dim)))
        if set(dim) != {1}
        else g.choice((dim, g.dim()))
        for dim in x.dims[g.randint(0, x.rank) if g.chance(0.4) else 0 :]
    ]
    return g.fresh(dims, dtype or x.dtype)


def some_axes(g, x):
    return [axis - x.rank * g.randint(0, 1) for axis in g.sample(range(x.rank), g.randint(min(x.rank, 1), x.rank))]


def size_of(g, x, axis):
    return g.add("Gather", g.add("Shape", x), [axis])


@step(5)
def unary(g, x):
    if g.chance(0.4):
        return g.add(g.choice(("Abs", "Neg", "Relu", "Identity", "Not")), x)
    if g.chance(0.2):
        return g.add(g.choice(("Floor", "Ceil", "Round", "Sign")), exact(x))
    smooth = ("Tanh", "Sigmoid", "Erf", "Exp", "Sin", "Softplus", "Gelu", "HardSwish", "Elu", "LeakyRelu", "Atan")
    return g.add(g.choice(smooth), x, rounds=True)


@step(8)
def binary(g, x):
    op = g.choice(("Add", "Add", "Sub", "Mul", "Mul", "Min", "Max", "Div", "Mod", "And", "BitwiseXor"))
    operands = g.sample([x, partner(g, x)], 2)
    if op in ("Div", "Mod") and not all(array.all() for array in exact(operands[1]).arrays):
        operands[1] = g.constant(g.choice((2, 3, 5)), x.dtype)
    return g.add(op, *operands)


@step(2)
def select(g, x):
    other = partner(g, x)
    condition = g.add(g.choice(("Less", "Equal", "GreaterOrEqual")), exact(x), exact(other))
    return g.add("Where", g.choice((condition, partner(g, x, np.bool_))), x, other)


@step(2)
def cast(g, x):
    to = np.dtype(g.choice(DTYPES))
    if x.dtype.kind == "f" and to.itemsize == 1 and to.kind != "b":
        raise RejectedError  # The result of a float that is out of range is undefined.
    return g.add("Cast", exact(x), to=helper.np_dtype_to_tensor_dtype(to))


step(8)(view)


@step(5)
def transpose(g, x):
    return g.add("Transpose", x, perm=g.sample(range(x.rank), x.rank)) if x.rank else g.add("Transpose", x)


@step(5)
def reshape(g, x):
    axis = g.axis(x) % x.rank
    if g.chance(0.3):
        return g.add("Flatten", x, axis=axis)
    if g.chance(0.5):
        return g.add("Reshape", x, [0] * axis + g.sample([-1, g.choice((2, 3, 4))], 2))
    sizes = [size_of(g, x, axis) for axis in g.sample(range(x.rank), x.rank)]
    if len(sizes) > 1 and g.chance(0.5):
        sizes[:2] = [g.add("Mul", *sizes[:2])]
    return g.add("Reshape", x, g.add("Concat", *sizes, axis=0), allowzero=1)


@step(2)
def unit_axes(g, x):
    units = [axis for axis, dim in enumerate(x.dims) if set(dim) == {1}]
    return g.add("Squeeze", x, [g.choice(units)]) if units else g.add("Unsqueeze", x, [g.randint(-1, x.rank)])


@step(5)
def strided_slice(g, x):
    axes = some_axes(g, x)[:2]
    steps = [g.choice((1, 1, 1, 2, 3, -1, -2)) for _ in axes]
    starts = [g.choice((0, 0, 1, 2, -3) if step > 0 else (-1, -2, 4, 2**63 - 1)) for step in steps]
    ends = [g.choice((2**63 - 1, -1, 3, 8) if step > 0 else (-(2**63), 0, -5)) for step in steps]
    if len(axes) == 1 and g.chance(0.4):
        ends = g.add("Div", size_of(g, x, g.axis(x)), [2]) if g.chance(0.5) else g.fresh([g.fixed(1)], np.int64)
    return g.add("Slice", x, starts, ends, axes, steps)


@step(2)
def expand(g, x):
    if g.chance(0.5):
        return g.add("Tile", x, [g.choice((1, 1, 2, 3)) for _ in x.dims])
    return g.add("Expand", x, g.add("Shape", partner(g, x)))


@step(3)
def pad(g, x):
    pads = [g.choice((0, 0, 0, 1, 2, 5)) for _ in range(2 * x.rank)]
    mode = g.choice(("constant", "constant", "constant", "reflect", "edge", "wrap"))
    return g.add("Pad", x, pads, g.fresh([], x.dtype) if g.chance(0.5) else None, mode=mode)


@step(3)
def concat(g, x):
    axis = g.axis(x)
    others = [x if g.chance(0.3) else g.fresh(with_dim(x, axis, g.dim()), x.dtype) for _ in range(g.randint(1, 2))]
    return g.add("Concat", *g.sample([x, *others], len(others) + 1), axis=axis)


@step(1)
def split(g, x):
    pieces = g.add_all("Split", [x], 2, axis=g.axis(x), num_outputs=2)
    g.values.extend(pieces)
    return g.choice(pieces)


@step(3)
def gather(g, x):
    axis = g.axis(x)
    if g.chance(0.3):
        return g.add("Gather", x, g.choice((0, -1, 1, [0, -1], [[1], [0]])), axis=axis)
    op, dims = g.choice((("Gather", [g.dim()]), ("GatherElements", with_dim(x, axis, g.dim()))))
    return g.add(op, x, g.fresh(dims, g.choice((np.int32, np.int64)), x.dims[axis]), axis=axis)


@step(1)
def scatter(g, x):
    axis = g.axis(x)
    dims = with_dim(x, axis, g.dim())
    indices, updates = g.fresh(dims, np.int64, x.dims[axis]), g.fresh(dims, x.dtype)
    return g.add("ScatterElements", x, indices, updates, axis=axis, reduction=g.choice(("add", "max", "min")))


@step(2)
def by_tuples(g, x):
    depth = g.axis(x) % x.rank + 1
    count = g.dim()
    columns = [g.fresh([count, g.fixed(1)], np.int64, dim) for dim in x.dims[:depth]]
    indices = g.add("Concat", *columns, axis=1)
    if g.chance(0.5):
        return g.add("GatherND", x, indices)
    return g.add("ScatterND", x, indices, g.fresh([count, *x.dims[depth:]], x.dtype), reduction="add")


@step(1)
def positions(g, x):
    if g.chance(0.5):
        return g.add("Trilu", x, g.randint(-2, 2), upper=g.randint(0, 1))
    counted = g.add("Range", 0, g.add("Gather", g.add("Shape", x), -1), 1)
    return g.add("Add", x, g.add("CastLike", counted, x))


@step(5)
def reduce(g, x):
    op = g.choice(("Sum", "Sum", "Max", "Min", "Mean", "L1", "L2", "SumSquare", "LogSumExp"))
    rounds = op in ("Mean", "L2", "LogSumExp")
    if rounds and x.dtype.kind != "f":
        raise RejectedError
    reduced = g.add("Reduce" + op, x, some_axes(g, x), keepdims=g.randint(0, 1), rounds=rounds)
    return g.add("Sub", x, reduced) if reduced.rank == x.rank and g.chance(0.5) else reduced


@step(2)
def along_axis(g, x):
    if g.chance(0.5):
        return g.add("CumSum", x, g.axis(x), exclusive=g.randint(0, 1), reverse=g.randint(0, 1))
    return g.add(g.choice(("ArgMax", "ArgMin")), exact(x), axis=g.axis(x), select_last_index=g.randint(0, 1))


@step(3)
def normalize(g, x):
    axis = g.axis(x)
    if g.chance(0.6):
        return g.add(g.choice(("Softmax", "LogSoftmax")), x, axis=axis, rounds=True)
    return g.add("LayerNormalization", x, g.fresh(x.dims[axis:], x.dtype), axis=axis, epsilon=0.5, rounds=True)


@step(6)
def product(g, x):
    g.axis(x)
    batch = [g.choice((dim, g.fixed(1))) for dim in x.dims[:-2]] if g.chance(0.4) else []
    if x.rank > 1 and g.chance(0.3):
        return g.add("MatMul", operand(g, [*batch, g.dim(), x.dims[-2]], x.dtype), x)
    if x.rank > 1 and g.chance(0.2) and all(array.size for array in x.arrays):  # An empty one kills ONNX Runtime.
        return g.add("Einsum", x, x, equation=g.choice(("...ik,...jk->...ij", "...ki,...kj->...ji", "...k,...k")))
    return g.add("MatMul", x, operand(g, [*batch, x.dims[-1], g.dim()], x.dtype))


@step(2)
def integer_product(g, x):
    g.axis(x)
    dtypes = g.choices((np.uint8, np.int8), k=2)
    codes = g.add("QuantizeLinear", exact(x), g.constant(0.5, np.float32), g.constant(g.randint(0, 5), dtypes[0]))
    weights = g.add("Abs", g.fresh([x.dims[-1], g.dim()], np.int8)) if g.chance(0.3) else None
    weights = weights or g.constant(g.numbers.integers(0, 5, (x.dims[-1][0], g.dim()[0])), dtypes[1])
    sums = g.add("MatMulInteger", codes, weights, g.constant(g.randint(0, 5), dtypes[0]), g.constant(2, weights.dtype))
    return g.add("Cast", sums, to=TensorProto.FLOAT)


@step(2)
def attention(g, x):
    g.axis(x)
    keys = g.dim()
    scores = g.add("MatMul", x, operand(g, [*x.dims[:-2], x.dims[-1], keys], x.dtype))
    if g.chance(0.5):
        scores = g.add(g.choice(("Add", "Mul")), scores, partner(g, scores))
    weights = g.add("Softmax", scores, rounds=True)
    return g.add("MatMul", weights, operand(g, [*x.dims[:-2], keys, g.choice((g.dim(), x.dims[-1]))], x.dtype))


def window(g, x):
    if not 3 <= x.rank <= 5 or not all(array.size for array in x.arrays):
        raise RejectedError
    kernel = [g.choice((1, 2, 3, 3)) for _ in range(x.rank - 2)]
    return {
        "kernel_shape": kernel,
        "strides": [g.choice((1, 1, 2, 3)) for _ in kernel],
        "dilations": [g.choice((1, 1, 1, 2)) for _ in kernel],
        "pads": [g.randrange(size) for size in kernel * 2],
    }


def fits(x, attributes):
    """The references let a window overhang an image that is smaller than it, where the specification does not."""
    for i, size in enumerate(attributes["kernel_shape"]):
        if min(x.dims[2 + i]) + sum(attributes["pads"][i :: x.rank - 2]) <= (size - 1) * attributes["dilations"][i]:
            raise RejectedError
    return attributes


def some_groups(g, channels):
    return g.choice([1, *(count for count in (1, 2, 3, channels) if channels % count == 0)])


@step(6)
def convolve(g, x):
    attributes = window(g, x)
    kernel = [g.fixed(size) for size in attributes["kernel_shape"]]
    channels = x.dims[1][0]
    groups = some_groups(g, channels)
    outputs = g.fixed(groups * g.choice((1, 1, 2, 5, 16)))
    weights = operand(g, [outputs, g.fixed(channels // groups), *kernel])
    return g.add("Conv", x, weights, g.fresh([outputs]), group=groups, **fits(x, attributes))


@step(3)
def convolve_transposed(g, x):
    attributes = window(g, x)
    if x.arrays[0].size > 1000:
        raise RejectedError  # `onnx.reference` would take seconds.
    kernel = [g.fixed(size) for size in attributes["kernel_shape"]]
    extra = [g.randrange(stride) for stride in attributes["strides"]]
    weights = operand(g, [x.dims[1], g.fixed(g.randint(1, 3)), *kernel])
    return g.add("ConvTranspose", x, weights, output_padding=extra, **attributes)


@step(2)
def wide_convolution(g, x):
    """Enough channels for whole tiles, and for Winograd's algorithm."""
    if x.rank != 4:
        raise RejectedError
    for size in (3,) if x.dims[1][0] >= 32 else (1, 3):
        shape = (g.choice((32, 48, 64, 70)), x.dims[1][0], size, size)
        weights = g.numbers.standard_normal(shape, np.float32) / np.float32(size * max(shape[1], 1) ** 0.5)
        x = g.add("Conv", x, g.constant(g.spiked(weights), np.float32), pads=[size // 2] * 4, rounds=True)
    return x


@step(3)
def pool(g, x):
    attributes = fits(x, window(g, x)) | {"ceil_mode": g.randint(0, 1)}
    if g.chance(0.5):
        return g.add("MaxPool", x, **attributes)
    return g.add("AveragePool", x, count_include_pad=g.randint(0, 1), rounds=True, **attributes)


@step(2)
def resize(g, x):
    window(g, x)
    if x.dtype != np.float32 or x.arrays[0].size > 500:
        raise RejectedError
    scales = g.constant([1, 1, *g.choices((0.5, 1, 1.5, 2, 3), k=x.rank - 2)], np.float32)
    mode = g.choice(("nearest", "linear", "cubic"))
    transformation = g.choice(("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"))
    return g.add("Resize", x, None, scales, mode=mode, coordinate_transformation_mode=transformation, rounds=True)


@step(2)
def on_host(g, x):
    axis = g.axis(x)
    if g.chance(0.4):
        return g.choice(g.add_all("TopK", [exact(x), [g.randint(1, 3)]], 2, axis=axis, largest=g.randint(0, 1)))
    if g.chance(0.3):
        return g.add("NonZero", exact(x))
    return g.add("Compress", x, g.fresh([x.dims[axis]], np.bool_), axis=axis)


def body(nodes, inputs, outputs):
    return helper.make_graph(nodes, "body", inputs, [helper.make_empty_tensor_value_info(name) for name in outputs])


@step(2)
def control_flow(g, x):
    if g.flavor is Flavor.GRADIENT:
        raise RejectedError  # A loop whose values grow has no gradient.
    name, axis = f"v{len(g.nodes)}", g.axis(x)
    kept, grown = f"{name}_kept", f"{name}_grown"
    if g.chance(0.5):
        flag = g.fresh([], np.bool_)
        sides = {
            "then_branch": body([helper.make_node("Neg", [x.name], [kept])], [], [kept]),
            "else_branch": body([helper.make_node("Concat", [x.name] * 2, [grown], axis=axis)], [], [grown]),
        }
        return g.add_node(helper.make_node("If", [flag.name], [name], **sides), [flag, x], False)[0]
    types = (TensorProto.INT64, TensorProto.BOOL, helper.np_dtype_to_tensor_dtype(x.dtype))
    inputs = [
        helper.make_tensor_value_info(f"{name}_{i}", kind, None if i == 2 else []) for i, kind in enumerate(types)
    ]
    op, attributes = g.choice((("Add", {}), ("Concat", {"axis": axis})))
    nodes = [
        helper.make_node("Identity", [inputs[1].name], [kept]),
        helper.make_node(op, [inputs[2].name, x.name], [grown], **attributes),
    ]
    trips = g.constant(2) if g.chance(0.5) else g.fed(np.array(g.randint(0, 3)) for _ in range(g.runs))
    always = g.constant(True, np.bool_)
    node = helper.make_node("Loop", [trips.name, always.name, x.name], [name], body=body(nodes, inputs, [kept, grown]))
    return g.add_node(node, [trips, always, x], False)[0]


# The ops that have schedules of their own, each with the ranks that it likes.
RANKS = {
    convolve: (3, 4, 4, 4, 5),
    convolve_transposed: (3, 4, 4),
    wide_convolution: (4,),
    pool: (3, 4, 4),
    resize: (4,),
    product: (2, 3, 4),
    integer_product: (2, 3),
    attention: (3, 4),
    reduce: (2, 3, 4),
    normalize: (2, 3, 4),
    along_axis: (2, 3),
    gather: (2, 3),
    scatter: (2, 3),
}
HEAVY_STEPS = [function for function in STEPS if function in RANKS]
