"""Products in narrow types, whose code differs from processor to processor, and reductions that are split."""

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import ferrule
from ferrule import ops
from support import CUDA, kernel_kinds, node, normal, onnx_model, tensor

MATRICES = [(1, 64, 16), (7, 5, 7), (37, 130, 75), (300, 96, 48), (70, 1030, 700), (205, 6156, 100)]


def codes(dtype, *shape, seed=0):
    """A quarter are the extremes, which saturate an instruction that adds two products in 16 bits."""
    limits, random = np.iinfo(dtype), np.random.default_rng(seed)
    spread = random.integers(limits.min, limits.max + 1, shape)
    return np.where(random.random(shape) < 0.25, random.choice([limits.min, limits.max], shape), spread).astype(dtype)


def rounded(array):
    return array.astype(ml_dtypes.bfloat16).astype(np.float32)


def assert_near(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def assert_like_reference(model, compiled_model, feeds, tolerance=0):
    assert_near(compiled_model.run(feeds)["y"], ReferenceEvaluator(model).run(None, feeds)[0], tolerance)


@pytest.mark.parametrize(("rows", "depth", "columns"), MATRICES)
def test_bf16_matmul(compiled, rows, depth, columns):
    x, weights = rounded(normal(rows, depth)), rounded(normal(depth, columns, seed=1))
    graph = ferrule.Graph()
    graph.output("y", graph.input("x", ["rows", depth]) @ graph.constant(weights))
    assert_near(compiled(graph, precision="bf16")(x)["y"], x @ weights, 1e-5)


def test_bf16_matmul_of_two_inputs_of_any_depth(compiled):
    graph = ferrule.Graph()
    graph.output("y", graph.input("a", [3, "rows", "depth"]) @ graph.input("b", [3, "depth", "columns"]))
    model = compiled(graph, precision="bf16")
    for rows, depth, columns in MATRICES[:4]:
        a, b = rounded(normal(3, rows, depth)), rounded(normal(3, depth, columns, seed=1))
        assert_near(model(a, b)["y"], a @ b, 1e-5)


@pytest.mark.parametrize(("channels", "side", "stride"), [(3, 7, 2), (24, 3, 1), (64, 1, 2), (520, 3, 2)])
def test_bf16_convolution(compiled, channels, side, stride):
    conv = node("Conv", ["x", "w"], "y", pads=[side // 2] * 4, strides=[stride] * 2)
    weights = {"w": rounded(normal(40, channels, side, side, seed=1))}
    model = onnx_model([conv], [tensor("x", ["batch", channels, 13, 9])], [tensor("y", None)], weights)
    assert_like_reference(model, compiled(model, precision="bf16"), {"x": rounded(normal(2, channels, 13, 9))}, 1e-5)


@pytest.mark.parametrize("width", [24, 64])
def test_bf16_attention(compiled, width):
    graph = ferrule.Graph()
    shapes = {"q": "queries", "k": "keys", "v": "keys"}
    graph.output("y", ops.attention(*(graph.input(name, [3, length, width]) for name, length in shapes.items())))
    model = compiled(graph, precision="bf16")
    for queries, keys in [(1, 1), (5, 33), (70, 131)]:
        q, k, v = (rounded(normal(3, length, width, seed=seed)) for seed, length in enumerate((queries, keys, keys)))
        weights = np.exp(q @ k.transpose(0, 2, 1) / np.sqrt(width))
        assert_near(model(q, k, v)["y"], weights / weights.sum(-1, keepdims=True) @ v, 1e-2)


@pytest.mark.parametrize(
    ("left", "right", "sizes"),
    [
        (np.uint8, np.int8, MATRICES[4]),
        (np.uint8, np.int8, MATRICES[5]),
        (np.uint8, np.uint8, MATRICES[2]),
        (np.int8, np.int8, MATRICES[1]),
        (np.int8, np.uint8, MATRICES[3]),
    ],
)
def test_integer_matmul_is_exact(compiled, left, right, sizes):
    rows, depth, columns = sizes
    inputs = [tensor("x", ["rows", depth], left), tensor("x_zero", [], left)]
    weights = {"w": codes(right, depth, columns, seed=1), "w_zero": codes(right, columns, seed=2)}
    product = node("MatMulInteger", ["x", "w", "x_zero", "w_zero"], "y")
    model = onnx_model([product], inputs, [tensor("y", None, np.int32)], weights)
    assert "contract" in kernel_kinds(model)
    assert_like_reference(model, compiled(model), {"x": codes(left, rows, depth), "x_zero": np.array(37, left)})


@pytest.mark.parametrize(
    ("dtype", "low", "high", "zero", "is_small"),
    [
        (np.int8, -64, 64, 0, True),
        (np.int8, -128, 0, 3, True),
        (np.uint8, 0, 127, 61, True),
        (np.uint8, 127, 255, 191, True),
        (np.int8, -64, 65, 0, False),
    ],
)
def test_weights_of_seven_bits_multiply_as_bytes_and_never_saturate(compiled, dtype, low, high, zero, is_small):
    w = np.random.default_rng(0).integers(low, high, (70, 37), endpoint=True).astype(dtype)
    w[:, 0], w[:, 1] = low, high
    product = node("MatMulInteger", ["x", "w", "", "w_zero"], "y")
    weights = {"w": w, "w_zero": np.array(zero, dtype)}
    model = onnx_model([product], [tensor("x", ["rows", 70], np.uint8)], [tensor("y", None, np.int32)], weights)
    assert ("i8 const" in ferrule._inspect(model, "lir", target="x86-64-v3")) == is_small
    x = codes(np.uint8, 9, 70)
    x[0] = 255
    np.testing.assert_array_equal(compiled(model)(x)["y"], x.astype(np.int32) @ (w.astype(np.int32) - zero))


@pytest.mark.parametrize(("dtype", "zero", "channels"), [(np.uint8, 0, 32), (np.int8, -128, 18), (np.uint8, 114, 3)])
def test_a_convolution_of_decoded_operands_multiplies_their_codes(compiled, dtype, zero, channels):
    nodes = [
        node("DequantizeLinear", ["x", "x_scale", "x_zero"], "real_x"),
        node("DequantizeLinear", ["w", "w_scale"], "real_w", axis=0),
        node("Conv", ["real_x", "real_w"], "y", pads=[1, 1, 1, 1]),
    ]
    weights = {
        "x_scale": np.array(0.02, np.float32),
        "x_zero": np.array(zero, dtype),
        "w": codes(np.int8, 40, channels, 3, 3, seed=1),
        "w_scale": np.abs(normal(40)),
    }
    model = onnx_model(nodes, [tensor("x", ["batch", channels, 11, 9], dtype)], [tensor("y", None)], weights)
    assert "i32 = product" in ferrule._inspect(model, "lir")
    assert_like_reference(model, compiled(model), {"x": codes(dtype, 2, channels, 11, 9)}, 1e-5)


def test_scales_that_change_along_the_depth_stay_in_the_product():
    nodes = [
        node("DequantizeLinear", ["x", "x_scale"], "real_x", axis=1),
        node("DequantizeLinear", ["w", "w_scale"], "real_w"),
        node("MatMul", ["real_x", "real_w"], "y"),
    ]
    weights = {"x_scale": np.abs(normal(24)), "w": codes(np.int8, 24, 8), "w_scale": np.array(0.5, np.float32)}
    model = onnx_model(nodes, [tensor("x", [5, 24], np.uint8)], [tensor("y", None)], weights)
    assert_like_reference(model, ferrule.compile(model), {"x": codes(np.uint8, 5, 24)}, 1e-5)


@pytest.mark.parametrize(("rows", "depth", "columns"), MATRICES[1:])
def test_f8_matmul(device, rows, depth, columns):
    f8 = ml_dtypes.float8_e4m3fn
    x, weights = normal(rows, depth).astype(f8), normal(depth, columns, seed=1).astype(f8)
    graph = ferrule.Graph()
    graph.output("y", ops.cast(graph.input("x", ["rows", depth], f8), "f32") @ ops.cast(graph.constant(weights), "f32"))
    assert "(f8e4m3" in ferrule._inspect(graph, "lir", **CUDA).split("contract")[1]
    # Hopper sums short runs of these products with 14 bits.
    expected = x.astype(np.float32) @ weights.astype(np.float32)
    assert_near(ferrule.compile(graph, device=device)(x)["y"], expected, 1e-5 if device == "cpu" else 2e-3)


@pytest.mark.parametrize("declared", [[300_007], ["n"], ["rows", 768], ["rows", "columns"], [3, 200_000]])
def test_a_long_reduction_is_split(device, declared):
    graph = ferrule.Graph()
    x = graph.input("x", declared)
    axis = -1 if declared[0] == 3 else None
    graph.output("sum", ops.sum(x, axis))
    graph.output("max", ops.max(x, axis))
    model = ferrule.compile(graph, device=device)
    assert len(model.report.kernels) == 4
    for symbol_size in (1, 517):
        values = normal(*(symbol_size if isinstance(size, str) else size for size in declared)) - 9
        assert_near(model(values)["sum"], values.sum(axis, np.float64), 1e-6)
        assert_near(model(values)["max"], values.max(axis), 0)


def test_results_do_not_depend_on_the_number_of_threads():
    graph = ferrule.Graph()
    hidden = graph.input("x", [4, "rows", 256]) @ graph.constant(normal(256, 96, seed=1))
    attended = ops.layer_norm(ops.attention(hidden, hidden, hidden))
    graph.output("y", attended - ops.mean(attended))
    first, *others = (ferrule.compile(graph, threads=threads)(normal(4, 203, 256))["y"] for threads in (1, 2, 3, 16))
    for other in others:
        np.testing.assert_array_equal(other, first)


def test_both_operands_may_be_padded(device):
    nodes = [node("Pad", [name, f"{name}_pads"], f"padded_{name}") for name in "ab"]
    nodes.append(node("MatMul", ["padded_a", "padded_b"], "y"))
    pads = {"a_pads": np.array([1, 0, 2, 0]), "b_pads": np.array([0, 3, 0, 1])}
    model = onnx_model(nodes, [tensor("a", [5, 8]), tensor("c", [6, 8])], [tensor("y", None)], pads)
    model.graph.node.insert(0, node("Transpose", ["c"], "b"))
    feeds = {"a": normal(5, 8), "c": normal(6, 8, seed=1)}
    assert_like_reference(model, ferrule.compile(model, device=device), feeds, 1e-5)


def test_a_product_that_is_an_output_keeps_its_own_value(device):
    graph = ferrule.Graph()
    x = graph.input("x", ["rows", 8])
    first, second = (x @ graph.constant(np.full((8, 4), value, np.float32)) for value in (1, 2))
    graph.output("plain", first)
    graph.output("shifted", (first + graph.constant(np.full(4, 100, np.float32)))[:, :2])
    graph.output("sibling", second[:, :2])
    outputs = ferrule.compile(graph, device=device)(np.ones((3, 8), np.float32))
    assert [np.unique(array).tolist() for array in outputs.values()] == [[8], [108], [16]]


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize("queries", [3, "queries"])
def test_a_query_that_sees_nothing_gives_zeros_and_nan_stays_nan(device, precision, queries):
    graph = ferrule.Graph()
    keys = graph.input("keys", [2, 16])
    graph.output("y", ops.attention(graph.input("q", [queries, 16]), keys, keys, causal=True))
    q = normal(3, 16)
    q[2, 5] = np.nan
    y = ferrule.compile(graph, device=device, precision=precision)(q=q, keys=rounded(normal(2, 16, seed=1)))["y"]
    np.testing.assert_allclose(y, [np.zeros(16), rounded(normal(2, 16, seed=1))[0], np.full(16, np.nan)], rtol=1e-6)


def test_hopper_rounds_to_float8_in_one_instruction_and_its_text_runs_anywhere(device):
    graph = ferrule.Graph()
    graph.output("y", ops.bitcast(ops.cast(graph.input("x", ["n"]), "f8e4m3"), "u8"))
    hopper = {"device": "cuda", "target": "sm_90"}
    assert "float8_code(" in ferrule._inspect(graph, "code", **hopper)
    x = np.concatenate([normal(999) * 200, normal(999) / 100, [464, 465, -465, -0.0, np.inf]]).astype(np.float32)
    expected = x.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    for source in graph, ferrule._inspect(graph, "mir", **hopper).encode():
        np.testing.assert_array_equal(ferrule.compile(source, device=device)(x)["y"], expected)
