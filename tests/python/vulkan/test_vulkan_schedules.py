"""Every schedule, at sizes that leave tiles part full, and at each subgroup size that lavapipe has.

The tuner runs all of a kernel's schedules, and fails if two disagree. NumPy in f64 judges the one that it keeps.
"""

import os
import subprocess
import sys

import numpy as np
import pytest

import ferrule
from block_weights import random_weights
from ferrule import ops
from networks import bert_layer
from support import has_vulkan, kernel_kinds, node, normal, onnx_model, reference, tensor

pytestmark = pytest.mark.skipif(not has_vulkan(), reason="no Vulkan device")
TOLERANCES = {"f16": 2e-3, "f32": 1e-5, "f64": 1e-13}


def compile_all(source, **options):
    return ferrule.compile(source, device="vulkan", autotune_level=4, exhaustive_tiling_search=True, **options)


def draw(dtype, *shape, seed=0):
    return normal(*shape, seed=seed).astype(dtype.replace("f", "float"))


def exact(array):
    return array.astype(np.float64)


def assert_near(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_weights_with_an_epilogue(dtype):
    weights, bias = draw(dtype, 200, 138, seed=1) / 8, draw(dtype, 138, seed=2)
    graph = ferrule.Graph()
    graph.output("y", ops.relu(graph.input("x", ["rows", 200], dtype) @ graph.constant(weights) + graph.constant(bias)))
    x = draw(dtype, 131, 200)
    assert_near(compile_all(graph)(x)["y"], np.maximum(exact(x) @ exact(weights) + bias, 0), TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_the_gradient_of_weights(dtype):
    graph = ferrule.Graph()
    x, g = graph.input("x", ["rows", 72], dtype), graph.input("g", ["rows", 40], dtype)
    graph.output("y", ops.transpose(x, [1, 0]) @ g)
    assert kernel_kinds(graph, device="vulkan") == ["contract"]
    x, g = draw(dtype, 1333, 72), draw(dtype, 1333, 40, seed=1)
    assert_near(compile_all(graph)(x, g)["y"], exact(x).T @ exact(g), TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_a_deep_sum_is_split_among_workgroups(dtype, capfd, tmp_path):
    weights = draw(dtype, 1100, 40, seed=1)
    graph = ferrule.Graph()
    graph.output("y", graph.input("x", [24, 1100], dtype) @ graph.constant(weights) + 1)
    model, x = compile_all(graph, verbose=True, cache_dir=tmp_path), draw(dtype, 24, 1100)
    for _ in range(2):
        assert_near(model(x)["y"], exact(x) @ exact(weights) + 1, TOLERANCES[dtype])
    assert "32x32/4" in capfd.readouterr().err


def test_a_right_operand_whose_depth_lies_in_short_runs():
    conv = node("Conv", ["x", "w"], "y", dilations=[2], pads=[2, 2], strides=[3])
    source = onnx_model([conv], [tensor("x", [2, 1, 9])], [tensor("y", None)], {"w": normal(2, 1, 3)})
    gradient = ferrule.grad(source, ["w"], cotangents=True)
    assert "div(#3, 4)" in ferrule._inspect(gradient, "lir", device="vulkan")
    feeds = {"x": normal(2, 1, 9), "cotangent_y": normal(2, 2, 3, seed=1)}
    assert_near(compile_all(gradient).run(feeds)["grad_w"], ferrule._interpret(gradient, feeds)["grad_w"], 1e-5)


def test_convolution():
    conv = node("Conv", ["x", "w"], "y", pads=[2, 1, 2, 1], strides=[2, 1], dilations=[1, 2])
    source = onnx_model([conv], [tensor("x", [2, 24, 13, 11])], [tensor("y", None)], {"w": normal(40, 24, 5, 3)})
    feeds = {"x": normal(2, 24, 13, 11, seed=1)}
    assert_near(compile_all(source, precision="f16").run(feeds)["y"], reference(source, feeds)["y"], 2e-3)


def test_bytes():
    random = np.random.default_rng(0)
    x, weights = random.integers(256, size=(70, 400), dtype=np.uint8), random.integers(-128, 128, (400, 50), np.int8)
    ports = [tensor("x", ["rows", 400], np.uint8)], [tensor("y", None, np.int32)]
    model = compile_all(onnx_model([node("MatMulInteger", ["x", "w"], "y")], *ports, {"w": weights}))
    assert_near(model(x)["y"], exact(x) @ exact(weights), 0)


@pytest.mark.parametrize(("name", "depth"), [("Q4_K", 1280), ("Q6_K", 512), ("IQ4_NL", 96)])
def test_quantized_weights_for_any_number_of_rows(name, depth):
    blocks, weights = random_weights(name, 44, depth)
    graph = ferrule.Graph()
    turned = ops.transpose(graph.weights(blocks, weights.shape, name), [1, 0])
    for number, rows in enumerate(["rows", 1]):
        graph.output(f"y{number}", graph.input(f"x{number}", [rows, depth]) @ turned)
    xs = normal(37, depth), normal(1, depth, seed=1)
    for x, y in zip(xs, compile_all(graph, precision="f16")(*xs).values(), strict=True):
        assert_near(y, exact(x) @ exact(weights).T, 2e-3)


def attended(q, k, v, causal=False, window=0):
    k, v = np.repeat(exact(k), 2, 1), np.repeat(exact(v), 2, 1)
    behind = np.arange(q.shape[2])[:, None] + k.shape[2] - q.shape[2] - np.arange(k.shape[2])
    is_hidden = (behind < 0) & causal | (behind >= window) & (window > 0)
    weights = np.where(is_hidden, 0, np.exp(exact(q) @ k.swapaxes(2, 3) / q.shape[-1] ** 0.5))
    return weights / weights.sum(-1, keepdims=True) @ v


@pytest.mark.parametrize(
    ("width", "dtype", "settings"),
    [(40, "f16", {}), (136, "f16", {"causal": True, "window": 70}), (36, "f32", {"causal": True})],
)
def test_attention(width, dtype, settings):
    graph = ferrule.Graph()
    k, v = (graph.input(name, [1, 1, "keys", width], dtype) for name in "kv")
    graph.output("y", ops.attention(graph.input("q", [1, 2, "queries", width], dtype), k, v, **settings))
    assert kernel_kinds(graph, device="vulkan") == ["attention"]
    k, v, q = draw(dtype, 1, 1, 203, width), draw(dtype, 1, 1, 203, width, seed=1), draw(dtype, 1, 2, 75, width, seed=2)
    assert_near(compile_all(graph)(k, v, q)["y"], attended(q, k, v, **settings), 2 * TOLERANCES[dtype])


def test_many_keys_of_one_query_are_split_among_workgroups():
    graph = ferrule.Graph()
    k, v = (graph.input(name, [1, 1, "keys", 64], "f16") for name in "kv")
    graph.output("y", ops.attention(graph.input("q", [1, 2, 1, 64], "f16"), k, v))
    model, q = compile_all(graph), draw("f16", 1, 2, 1, 64, seed=2)
    for keys in (1501, 3):
        k, v = draw("f16", 1, 1, keys, 64), draw("f16", 1, 1, keys, 64, seed=1)
        assert_near(model(k, v, q)["y"], attended(q, k, v), 4e-3)


@pytest.mark.parametrize("shape", [(3, 5000), (70, 24), (300, 40), (2, 257)])
def test_what_threads_do_together(shape):
    graph = ferrule.Graph()
    x = graph.input("x", shape)
    for name, value in {
        "softmax": ops.softmax(x, 1),
        "column_sums": ops.sum(x, 0),
        "running_sums": ops.cumsum(x, 1),
        "transposed": ops.transpose(x, [1, 0]),
    }.items():
        graph.output(name, value)
    x = normal(*shape)
    weights = np.exp(exact(x))
    expected = [weights / weights.sum(1, keepdims=True), exact(x).sum(0), exact(x).cumsum(1), x.T]
    for actual, wanted in zip(compile_all(graph)(x).values(), expected, strict=True):
        assert_near(actual, wanted, 1e-5)


@pytest.mark.parametrize("shape", [(3, 5000), (70, 24)])
def test_selection_of_i64_words(shape):
    graph, x = ferrule.Graph(), normal(*shape)
    graph.output("y", ops.top_k(graph.input("x", shape), 3)[0])
    np.testing.assert_array_equal(compile_all(graph)(x)["y"], -np.sort(-x)[:, :3])


def test_products_with_the_lowest_bit_of_an_i64():
    graph = ferrule.Graph()
    x, factors = graph.input("x", ["n"], "i64"), graph.input("factors", ["n"], "i64")
    graph.output("masked", (x & 1) * factors)
    graph.output("narrowed", ops.cast(x & 1, "i32") * 60)
    graph.output("remainder", ops.fmod(abs(x), 2) * factors)
    graph.output("tiled", ops.tile(graph.input("pair", [2, 3]), [x.shape[0], 1]))
    x, pair = np.arange(-20, 20), normal(2, 3)
    expected = [(x & 1) * (x + 7), (x & 1) * 60, abs(x) % 2 * (x + 7), np.tile(pair, [40, 1])]
    for actual, wanted in zip(compile_all(graph)(x, x + 7, pair).values(), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize("dtype", ["int64", "int32", "int8"], ids=["i64", "i32", "i8"])
def test_negative_integers_over_constants(dtype):
    x = np.array([*range(-20, 20), np.iinfo(dtype).min + 1, np.iinfo(dtype).max], dtype)
    graph, expected = ferrule.Graph(), []
    given = graph.input("x", ["n"], x.dtype)
    for divisor in (2, 3, -3, 8, 100):
        for name, value in [("floor", ops.remainder), ("truncated", ops.fmod), ("quotient", lambda a, b: a / b)]:
            graph.output(f"{name}{divisor}", value(given, divisor))
        expected += [x % divisor, np.fmod(x, divisor), (x - np.fmod(x, divisor)) // divisor]
    for actual, wanted in zip(compile_all(graph)(x).values(), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_a_whole_layer():
    model = compile_all(bert_layer())
    feeds = {
        info.name: normal(*(3 if isinstance(dim, str) else dim for dim in info.shape)).astype(info.dtype)
        for info in model.manifest.inputs
    }
    for name, expected in ferrule._interpret(bert_layer(), feeds).items():
        assert_near(model.run(feeds)[name], expected, 1e-5)


@pytest.mark.parametrize("size", [4, 16])
def test_other_subgroup_sizes(size):
    """Lavapipe's usual size is 8, and only there does it have cooperative matrices. So this also tries f16 without."""
    environment = os.environ | {"LP_NATIVE_VECTOR_WIDTH": str(32 * size)}
    code = "import ferrule; print(next(each.target for each in ferrule.devices() if each.device == 'vulkan:0'))"
    target = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    if target.split("-")[0].strip() != f"subgroup{size}":
        pytest.skip("the device is not lavapipe")
    # At 16, lavapipe's compiler overflows its stack on some shaders with 64-bit values.
    chosen = "not other_subgroup" + (" and not f64 and not i64" if size == 16 else "")
    command = [sys.executable, "-m", "pytest", __file__, "-q", "-p", "no:cacheprovider", "-k", chosen]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
