"""Scans, scatters, pads, pools, norms, narrow products and recurrent layers, at sizes around their schedules' edges."""

import re

import numpy as np
import pytest

import ferrule
from ferrule import ops
from support import CUDA, assert_close, kernel_kinds, node, normal, onnx_model, reference, tensor

# These schedules depend only on the width of the vectors.
pytestmark = pytest.mark.parametrize("compiled", ["x86-64-v3", "x86-64-v4", "cuda", "vulkan"], indirect=True)


def model_of(nodes, inputs, weights=None, outputs=("y",), dtype=np.float32):
    """`inputs` maps names to shapes. Those that start with i are indices."""
    declared = [tensor(name, shape, np.int64 if name.startswith("i") else dtype) for name, shape in inputs.items()]
    return onnx_model(nodes, declared, [tensor(name, None, dtype) for name in outputs], weights)


def check(compiled, source, *all_feeds, tolerance=1e-5, **options):
    model = compiled(source, **options)
    for feeds in all_feeds:
        assert_close(model.run(feeds), reference(source, feeds), tolerance)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_running_sums_of_any_size_with_an_epilogue(compiled, axis, dtype):
    graph = ferrule.Graph()
    x = graph.input("x", ["rows", "columns"], dtype)
    graph.output("y", ops.cumsum(x + x, axis) - x)
    assert kernel_kinds(graph) == ["row"]
    model = compiled(graph)
    for shape in [(1, 1), (0, 5), (5, 0), (3, 17), (37, 300), (2, 5000), (131, 16)]:
        x = (normal(*shape) * 8).round().astype(dtype)
        assert np.array_equal(model(x)["y"], np.cumsum(2 * x, axis) - x)


@pytest.mark.parametrize("shape", [(1, 70001), (3, 1 << 15), (1, "n"), (2100, 24), (9, 3), (5, 520)])
def test_running_sums_and_products_of_long_and_short_rows(compiled, shape):
    graph = ferrule.Graph()
    x = graph.input("x", list(shape))
    graph.output("sums", ops.cumsum(x, 1))
    graph.output("signs", ops.cumprod(ops.sign(x - 0.5), 1))
    x = np.random.default_rng(0).random((shape[0], 4099 if shape[1] == "n" else shape[1]), np.float32)
    expected = {"sums": x.cumsum(1, np.float64).astype(np.float32), "signs": np.sign(x - 0.5).cumprod(1)}
    assert_close(compiled(graph).run({"x": x}), expected, 1e-6)


def test_sums_and_maxima_down_wide_columns(compiled):
    axes = {"axes": np.array([1])}
    source = model_of(
        [node(op, ["x", "axes"], op) for op in ("ReduceSum", "ReduceMax")],
        {"x": [2, "m", "n"]},
        axes,
        ["ReduceSum", "ReduceMax"],
    )
    check(
        compiled,
        source,
        *({"x": normal(2, *shape)} for shape in [(1, 1), (7, 130), (35, 2100), (600, 17)]),
        tolerance=1e-4,
    )


def test_long_columns_of_one_broadcast_number(compiled):
    graph = ferrule.Graph()
    graph.output("y", ops.sum(ops.broadcast_to(graph.input("x", []), [8192, 16]), 0))
    assert_close(compiled(graph)(np.array(0.5, np.float32)), {"y": np.full(16, 4096, np.float32)}, 0)


@pytest.mark.parametrize("width", [1, 5, 40, 200])
@pytest.mark.parametrize("reduction", ["add", "max"])
def test_scattered_rows(compiled, width, reduction, request):
    # A CPU combines whole rows in order. A GPU adds them in another, which is the same in every run.
    is_on_cpu = request.node.callspec.params["compiled"].startswith("x86")
    is_exact = width >= 8 and (is_on_cpu or reduction == "max")
    inputs = {"x": [300, width], "i": ["n", 1], "u": ["n", width]}
    source = model_of([node("ScatterND", ["x", "i", "u"], "y", reduction=reduction)], inputs)
    model = compiled(source)
    for count in (0, 3, 9000 if width == 40 else 70):
        rows = np.random.default_rng(count).integers(-300, 300, count)
        rows[::2] = 7
        feeds = {"x": normal(300, width), "i": rows[:, None], "u": normal(count, width)}
        expected = feeds["x"].copy()
        (np.add if reduction == "add" else np.maximum).at(expected, rows, feeds["u"])
        assert_close(model.run(feeds), {"y": expected}, 0 if is_exact else 1e-4)
        if width >= 8:
            assert_close(model.run(feeds), model.run(feeds), 0)
    feeds["i"][-1] = 300
    with pytest.raises(ferrule.InputError, match="300 is out of range"):
        model.run(feeds)


@pytest.mark.parametrize(("nodes", "edges"), [(50, 700), ("nodes", "edges")])
def test_a_graph_network(compiled, nodes, edges):
    graph = ferrule.Graph()
    x, weights = graph.input("x", [nodes, 2, 12]), graph.input("weights", [edges])
    sources, targets = (graph.input(name, [edges], "i64") for name in ("sources", "targets"))
    for _ in range(2):
        messages = ferrule.ops.gather(x, sources) * weights[:, None, None]
        x = x + ferrule.ops.scatter_at(ferrule.ops.broadcast_to(graph.scalar(0), x.shape), [targets], messages, "add")
    graph.output("y", x)
    model = compiled(graph)
    for size, count in [(50, 700), (3000, 5000), (4, 0)][: 1 if nodes == 50 else 3]:
        sources, targets = np.random.default_rng(0).integers(-size, size // 2, (2, count))
        x, weights = normal(size, 2, 12), normal(count, seed=1)
        actual = model(x, weights, sources, targets)
        for _ in range(2):
            x = x.copy()
            np.add.at(x, targets, x[sources] * weights[:, None, None])
        assert_close(actual, {"y": x}, 1e-4)


@pytest.mark.parametrize(("rows", "count"), [(9, 1), (700, 1024), (700, 4100), (9000, 1030)])
def test_scattered_rows_of_a_fixed_count(compiled, rows, count):
    inputs = {"x": [rows, 8], "i": [count, 1], "u": [count, 8]}
    model = compiled(model_of([node("ScatterND", ["x", "i", "u"], "y", reduction="add")], inputs))
    places = np.random.default_rng(count).integers(-rows, rows, count)
    places[::3] = -1
    expected = normal(rows, 8)
    np.add.at(expected, places, normal(count, 8, seed=1))
    assert_close(model(normal(rows, 8), places[:, None], normal(count, 8, seed=1)), {"y": expected}, 1e-4)


def test_a_few_rows_are_added_to_a_large_state(compiled):
    graph = ferrule.Graph()
    table = graph.state("table", [40, 30, 16])
    places = [graph.input(name, [3, 5], "i64") for name in "ij"]
    updated = ferrule.ops.scatter_at(table, places, graph.input("u", [3, 5, 16]), "add")
    graph.update(table, updated)
    graph.output("y", updated * 1)
    model, expected = compiled(graph), np.zeros((40, 30, 16), np.float32)
    for seed in range(2):
        i, j = np.random.default_rng(seed).integers(-2, 2, (2, 3, 5))
        np.add.at(expected, (i, j), normal(3, 5, 16))
        assert_close(model(i, j, normal(3, 5, 16)), {"y": expected}, 1e-5)


def test_rows_that_are_gathered_for_a_scatter_are_checked(compiled):
    nodes = [node("Gather", ["x", "ids"], "u"), node("ScatterND", ["x", "i", "u"], "y", reduction="add")]
    model = compiled(model_of(nodes, {"x": [300, 40], "i": ["n", 1], "ids": ["n"]}))
    with pytest.raises(ferrule.InputError, match="300 is out of range"):
        model.run({"x": normal(300, 40), "i": np.int64([[1], [2]]), "ids": np.int64([0, 300])})


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_scattered_elements(compiled, axis):
    inputs = {"x": [4, 6, 37], "i": [4, 6, 37], "u": [4, 6, 37]}
    source = model_of([node("ScatterElements", ["x", "i", "u"], "y", axis=axis, reduction="add")], inputs)
    anywhere = np.random.default_rng(0).integers(0, 4, (4, 6, 37))
    places = [anywhere, anywhere[..., :1].repeat(37, 2)]
    check(compiled, source, *({"x": normal(4, 6, 37), "i": i, "u": normal(4, 6, 37, seed=1)} for i in places))


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
@pytest.mark.parametrize("declared", [[5, 70], ["rows", "columns"]])
def test_pads_from_inside(compiled, mode, declared):
    source = model_of([node("Pad", ["x", "pads"], "y", mode=mode)], {"x": declared}, {"pads": np.array([1, 19, 2, 3])})
    model = compiled(source)
    for shape in [(5, 70), (3, 20), (4, 133)][: 1 if declared[0] == 5 else 3]:
        assert np.array_equal(model(normal(*shape))["y"], np.pad(normal(*shape), [(1, 2), (19, 3)], mode))


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int64])
def test_strided_reversed_and_repeated_lanes(compiled, dtype):
    graph = ferrule.Graph()
    x = graph.input("x", [4, "n"], dtype)
    graph.output("flipped", ops.flip(x, 1))
    graph.output("tiled", ops.tile(x, [1, 3]))
    graph.output("second", x[:, 1::2])
    graph.output("third", ops.pad(x, 1, 2, 2, 9)[:, ::3])
    graph.output("mixed", ops.reshape(ops.transpose(ops.reshape(x, [2, 2, -1]), [0, 2, 1]), [2, -1]))
    model = compiled(graph)
    for length in (1, 16, 33, 101):
        x = np.random.default_rng(0).integers(0, 200, (4, length)).astype(dtype)
        expected = {"flipped": x[:, ::-1], "tiled": np.tile(x, (1, 3)), "second": x[:, 1::2]}
        expected["third"] = np.pad(x, [(0, 0), (2, 2)], constant_values=9)[:, ::3]
        assert_close(model.run({"x": x}), expected | {"mixed": x.reshape(2, 2, -1).mT.reshape(2, -1)}, 0)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_large_pools_go_along_one_axis_at_a_time(compiled, op):
    source = model_of([node(op, ["x"], "y", kernel_shape=[5, 9], pads=[2, 4, 1, 3])], {"x": [1, 3, "h", "w"]})
    check(compiled, source, {"x": normal(1, 3, 2, 2)}, {"x": normal(1, 3, 19, 35)})


@pytest.mark.parametrize("length", [400, 77, "n"])
@pytest.mark.parametrize(("taps", "stride", "dilation"), [(31, 1, 1), (3, 1, 20), (11, 2, 1)])
def test_the_border_and_the_interior_of_a_padded_row(compiled, length, taps, stride, dilation):
    window = {"group": 3, "pads": [taps // 2 * dilation, 2], "strides": [stride], "dilations": [dilation]}
    source = model_of([node("Conv", ["x", "w"], "y", **window)], {"x": [2, 3, length]}, {"w": normal(3, 1, taps) / 4})
    lengths = [*range(19, 70, 5), 255, 256, 257] if length == "n" else [length]
    check(compiled, source, *({"x": normal(2, 3, each)} for each in lengths))


@pytest.mark.parametrize("after_product", [False, True])
@pytest.mark.parametrize(
    ("inputs", "outputs", "taps", "stride"), [(1, 1, 7, 1), (1, 2, 3, 2), (4, 4, 3, 1), (3, 2, 3, 2)]
)
def test_convolutions_with_narrow_groups(compiled, after_product, inputs, outputs, taps, stride):
    groups = 12
    weights = {
        "a": normal(groups * inputs, groups * inputs, 1, 1) / 4,
        "w": normal(groups * outputs, inputs, taps, taps) / 4,
    }
    weights["b"] = normal(20, groups * outputs, 1, 1) / 4
    window = {"group": groups, "pads": [taps // 2] * 4, "strides": [stride] * 2}
    nodes = [node("Conv", ["x", "a"], "p"), node("Conv", ["p", "w"], "q", **window), node("Conv", ["q", "b"], "y")]
    source = model_of(
        nodes if after_product else [node("Conv", ["x", "w"], "y", **window)],
        {"x": ["n", groups * inputs, "h", "w_"]},
        weights,
    )
    check(
        compiled,
        source,
        *({"x": normal(n, groups * inputs, h, w)} for n, h, w in [(1, 1, 1), (2, 9, 21), (1, 17, 8)]),
        tolerance=1e-4,
    )


@pytest.mark.parametrize("outputs", [3, 50])
def test_convolutions_that_leave_the_model_channels_first(compiled, outputs):
    nodes = [node("Conv", ["x", "a"], "p"), node("Conv", ["p", "w"], "q", pads=[1] * 4), node("Relu", ["q"], "y")]
    source = model_of(
        nodes, {"x": ["n", 5, "h", "w_"]}, {"a": normal(24, 5, 1, 1), "w": normal(outputs, 24, 3, 3) / 16}
    )
    check(
        compiled,
        source,
        *({"x": normal(n, 5, h, w)} for n, h, w in [(1, 1, 1), (3, 5, 7), (2, 19, 13)]),
        tolerance=1e-4,
    )


@pytest.mark.parametrize("groups", [1, 4, 24])
@pytest.mark.parametrize("sides", [[16, 24], ["h", "w_"]])
@pytest.mark.parametrize("layout", ["after a convolution", "channels first", "channels last"])
def test_group_norms_keep_their_accuracy(compiled, groups, sides, layout):
    weights = {"w": np.eye(24, dtype=np.float32)[..., None, None], "gain": normal(24), "bias": normal(24, seed=1)}
    order = [0, 2, 3, 1] if layout == "channels last" else [0, 1, 2, 3]
    first = node("Transpose", ["x"], "p", perm=np.argsort(order).tolist())
    if layout == "after a convolution":
        first = node("Conv", ["x", "w"], "p")
    nodes = [first, node("GroupNormalization", ["p", "gain", "bias"], "y", num_groups=groups)]
    model = compiled(model_of(nodes, {"x": [[2, 24, *sides][axis] for axis in order]}, weights))
    for height, width in [(16, 24), (1, 2), (13, 11), (65, 1), (101, 97)][: 1 if sides[0] == 16 else 5]:
        x = normal(2, 24, height, width) + 100
        rows = x.astype(np.float64).reshape(2, groups, -1)
        unit = ((rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)).reshape(x.shape)
        expected = unit * weights["gain"][:, None, None] + weights["bias"][:, None, None]
        np.testing.assert_allclose(model(x.transpose(order))["y"], expected, atol=1e-3 if width == 2 else 1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("rows", ["m", 1, 3])
def test_products_of_two_inputs(compiled, dtype, transposed, rows):
    inputs = {"a": [rows, "k"], "b": ["n", "k"] if transposed else ["k", "n"], "c": ["n"]}
    model = compiled(model_of([node("Gemm", ["a", "b", "c"], "y", transB=transposed)], inputs, dtype=dtype))
    for m, k, n in [(1, 1, 1), (5, 0, 3), (9, 300, 50), (290, 17, 33), (13, 130, 401)]:
        a, b, c = (normal(*shape).astype(dtype) for shape in [(m if rows == "m" else rows, k), (k, n), (n,)])
        actual = model(a, b.T.copy() if transposed else b, c)["y"]
        np.testing.assert_allclose(actual, a.astype(np.float64) @ b + c, atol=1e-4 if dtype == np.float32 else 1e-12)


@pytest.mark.parametrize("fill", [0, 0.5])
def test_a_padded_input_as_the_right_operand(compiled, fill):
    graph = ferrule.Graph()
    a, b = graph.input("a", [9, 7]), graph.input("b", [4, 20])
    graph.output("y", a @ ops.pad(b, 0, 1, 2, fill))
    a, b = normal(9, 7), normal(4, 20)
    np.testing.assert_allclose(
        compiled(graph)(a, b)["y"], a @ np.pad(b, [(1, 2), (0, 0)], constant_values=fill), atol=1e-5
    )


def test_a_small_and_deep_product_is_split(compiled):
    source = model_of([node("MatMul", ["a", "b"], "y")], {"a": [2, 9, 8192], "b": [2, 8192, 20]})
    assert kernel_kinds(source) == ["contract", "row"]
    check(compiled, source, {"a": normal(2, 9, 8192), "b": normal(2, 8192, 20) / 64}, tolerance=1e-4)


def test_growing_concatenations_share_their_kernels(compiled):
    nodes, weights, pieces = [node("Conv", ["x", "w"], "p0")], {"w": normal(16, 3, 1, 1)}, ["p0"]
    for i in range(1, 13):
        weights[f"w{i}"] = normal(16, 16 * i, 1, 1) / 16
        nodes += [node("Concat", pieces, f"c{i}", axis=1), node("Conv", [f"c{i}", f"w{i}"], f"p{i}")]
        pieces = [*pieces, f"p{i}"]
    source = model_of(nodes, {"x": ["n", 3, 5, 6]}, weights, ["p12"])
    assert len(re.findall(r"^kernel \d+: loop", ferrule._inspect(source, "lir"), re.MULTILINE)) < 8
    check(compiled, source, {"x": normal(2, 3, 5, 6)}, tolerance=1e-4)


@pytest.mark.parametrize("columns", [1, 3])
def test_products_with_few_columns(compiled, columns):
    source = model_of([node("MatMul", ["x", "w"], "y")], {"x": ["m", 70]}, {"w": normal(70, columns)})
    check(compiled, source, {"x": normal(1, 70)}, {"x": normal(45, 70)}, tolerance=1e-4)


@pytest.mark.parametrize("is_constant", [False, True])
def test_a_small_classifier_is_one_reduction_on_a_gpu(compiled, is_constant):
    weights, feeds = {"b": normal(10, seed=2)}, {"x": normal(45, 200)}
    (weights if is_constant else feeds)["w"] = normal(200, 10, seed=1)
    source = model_of([node("Gemm", ["x", "w", "b"], "y")], {name: x.shape for name, x in feeds.items()}, weights)
    assert kernel_kinds(source, **CUDA) == ["row"]
    check(compiled, source, feeds, tolerance=1e-4)


@pytest.mark.parametrize("precision", ["f32", "f16"])
@pytest.mark.parametrize(("op", "gates", "width"), [("LSTM", 4, 20), ("GRU", 3, 70), ("RNN", 1, 3)])
def test_recurrent_layers_are_not_unrolled(compiled, precision, op, gates, width):
    shapes = {"w": (gates * width, 6), "r": (gates * width, width), "b": (2 * gates * width,)}
    weights = {name: normal(1, *shape) / 8 for name, shape in shapes.items()}
    layer = node(
        op, ["x", "w", "r", "b"], "y", hidden_size=width, **({"linear_before_reset": 1} if op == "GRU" else {})
    )
    layer.output.append("last")
    source = model_of([layer], {"x": [12, "batch", 6]}, weights, ["y", "last"])
    assert kernel_kinds(source, **CUDA, precision=precision).count("recurrence") == 1
    feeds = [{"x": normal(12, batch, 6)} for batch in (1, 19)]
    check(compiled, source, *feeds, tolerance=1e-5 if precision == "f32" else 1e-2, precision=precision)


def test_winograd_layers_that_share_code_write_their_own_features(compiled):
    names = [f"f{i}" for i in range(10)]
    weights = {f"w{name}": normal(32, 32, 3, 3, seed=i) / 16 for i, name in enumerate(names)}
    nodes = [node("Conv", [x, f"w{y}"], y, pads=[1] * 4) for x, y in zip(["x", *names], names, strict=False)]
    nodes += [node("Concat", names, "all", axis=1), node("Conv", ["all", "last"], "y")]
    source = model_of(nodes, {"x": [1, 32, 14, 14]}, weights | {"last": normal(8, 320, 1, 1) / 16})
    check(compiled, source, {"x": normal(1, 32, 14, 14)}, tolerance=1e-4)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("keeps_early_features", [False, True])
def test_dense_layers_add_their_features_to_one_buffer(compiled, is_nested, keeps_early_features):
    nodes, weights = [node("Conv", ["x", "w0"], "f0")], {"w0": normal(8, 3, 1, 1)}
    pieces, joined = ["f0"], "f0"
    for i in range(1, 7):
        weights[f"w{i}"] = normal(4, 4 + 4 * i, 3, 3, seed=i) / 8
        nodes += [node("Relu", [joined], f"r{i}"), node("Conv", [f"r{i}", f"w{i}"], f"f{i}", pads=[1] * 4)]
        pieces.append(f"f{i}")
        nodes.append(node("Concat", [joined, f"f{i}"] if is_nested else pieces, joined := f"all{i}", axis=1))
    nodes.append(node("Tanh", [joined], "y"))
    outputs = [tensor(name, None) for name in ["y", *["all2"] * keeps_early_features]]
    model = onnx_model(nodes, [tensor("x", ["batch", 3, 7, "width"])], outputs, weights)
    # Two launches for each layer, a padded copy in every other, and five for the ends.
    assert keeps_early_features or len(kernel_kinds(model, **CUDA)) <= 2 * 6 + 5 + 3
    feeds = {"x": normal(2, 3, 7, 9)}
    assert_close(compiled(model).run(feeds), reference(model, feeds), 1e-4)
