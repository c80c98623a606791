"""The graph builder: each operation against NumPy, state, and mistakes."""

import math

import numpy as np
import pytest

import ferrule
from ferrule import Dim, ops
from support import assert_close, node, normal, onnx_model, reference, tensor

erf = np.vectorize(math.erf, otypes=[np.float32])


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def attend(q, k, v, keep=True, scale=None):
    scores = q @ k.swapaxes(-1, -2) * (scale or q.shape[-1] ** -0.5)
    return softmax(np.where(keep, scores, -np.inf)) @ v


def same(function):
    return function, function


# Each case is a function for the builder and one for NumPy, of x and y, both [rows, 3, 8].
CASES = {
    "arithmetic": same(lambda x, y: (x + y) * (2 - x) / (1 + abs(y)) - -x),
    "numpy scalar": same(lambda x, y: np.float32(2) * x + y * np.float32(3)),
    "power": same(lambda x, y: x**2 + 2**y),
    "ordering": same(lambda x, y: ((x < y) & (x >= 0)) | ~((y > 0.5) ^ (y <= x))),
    "equality": same(lambda x, y: (x == x) & (x != y)),
    "subscripts": same(lambda x, y: x[1:, -1, None, ::-2] + y[:-1, :1, ..., 2:6]),
    "ellipsis": same(lambda x, y: x[..., 3] + y[0, :, 1]),
    "extremes": (lambda x, y: ops.minimum(ops.maximum(x, y), 1), lambda x, y: np.minimum(np.maximum(x, y), 1)),
    "where": (lambda x, y: ops.where(x < y, x, 0), lambda x, y: np.where(x < y, x, 0)),
    "where of numbers": (lambda x, y: ops.where(x < y, 1, 0), lambda x, y: (x < y).astype(np.float32)),
    "cast": (lambda x, y: ops.cast(x * 9, "i32") + 1, lambda x, y: (x * 9).astype(np.int32) + 1),
    "floor": (lambda x, y: ops.floor(x), lambda x, y: np.floor(x)),
    "sqrt, log": (lambda x, y: ops.sqrt(abs(x)) + ops.log(abs(y)), lambda x, y: np.sqrt(abs(x)) + np.log(abs(y))),
    "exp, tanh": (lambda x, y: ops.exp(x) + ops.tanh(y), lambda x, y: np.exp(x) + np.tanh(y)),
    "sin, cos": (lambda x, y: ops.sin(x) + ops.cos(y), lambda x, y: np.sin(x) + np.cos(y)),
    "erf, relu": (lambda x, y: ops.erf(x) + ops.relu(y), lambda x, y: erf(x) + np.maximum(y, 0)),
    "sigmoid": (lambda x, y: ops.sigmoid(x), lambda x, y: 1 / (1 + np.exp(-x))),
    "silu": (lambda x, y: ops.silu(x), lambda x, y: x / (1 + np.exp(-x))),
    "gelu": (lambda x, y: ops.gelu(x), lambda x, y: x / 2 * (1 + erf(x / math.sqrt(2)))),
    "tanh gelu": (
        lambda x, y: ops.gelu(x, tanh_approximation=True),
        lambda x, y: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    ),
    "reshape": (lambda x, y: ops.reshape(x, [x.shape[0] * 2, -1]), lambda x, y: x.reshape(len(x) * 2, -1)),
    "transpose": (lambda x, y: ops.transpose(x, [2, 0, 1]), lambda x, y: x.transpose(2, 0, 1)),
    "broadcast": (lambda x, y: ops.broadcast_to(x[0], y.shape), lambda x, y: np.broadcast_to(x[0], y.shape)),
    "squeeze": (lambda x, y: ops.unsqueeze(ops.squeeze(x[:, :1], 1), -1), lambda x, y: x[:, 0, :, None]),
    "concat": (lambda x, y: ops.concat([x, y, x], 0), lambda x, y: np.concatenate([x, y, x], 0)),
    "gather": (
        lambda x, y: ops.gather(x, ops.argmax(y, -1), axis=2),
        lambda x, y: np.take(x, y.argmax(-1), axis=2),
    ),
    "sum": (lambda x, y: ops.sum(x), lambda x, y: np.asarray(x.sum())),
    "mean": (lambda x, y: ops.mean(x, [0, -1], keepdims=True), lambda x, y: x.mean((0, -1), keepdims=True)),
    "min, max": (lambda x, y: ops.min(x, 1) + ops.max(y, 1), lambda x, y: x.min(1) + y.max(1)),
    "softmax": (lambda x, y: ops.softmax(x, 1), lambda x, y: softmax(x, 1)),
    "layer_norm": (
        lambda x, y: ops.layer_norm(x, epsilon=0.1),
        lambda x, y: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.1),
    ),
    "rms_norm": (
        lambda x, y: ops.rms_norm(x, epsilon=0.1),
        lambda x, y: x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1),
    ),
    "matmul": (lambda x, y: x @ ops.transpose(y, [0, 2, 1]), lambda x, y: x @ y.swapaxes(1, 2)),
    "attention": (lambda x, y: ops.attention(x, y, y, scale=0.5), lambda x, y: attend(x, y, y, scale=0.5)),
    "causal attention": (
        lambda x, y: ops.attention(x[:, 1:], y, x, causal=True),
        lambda x, y: attend(x[:, 1:], y, x, keep=np.tri(2, 3, 1, dtype=bool)),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_operation(case, device):
    build, compute = CASES[case]
    graph = ferrule.Graph()
    graph.output("z", build(graph.input("x", ["rows", 3, 8]), graph.input("y", ["rows", 3, 8])))
    model = ferrule.compile(graph, device=device)
    for rows in (1, 5):
        feeds = {"x": normal(rows, 3, 8, seed=1), "y": normal(rows, 3, 8, seed=2)}
        expected = {"z": compute(**feeds)}
        assert_close(ferrule._interpret(graph, feeds), expected)
        assert_close(model.run(feeds), expected)


def test_conv(device):
    weights, feeds = normal(6, 2, 3, 3, seed=1), {"x": normal(2, 4, 9, 11)}
    graph = ferrule.Graph()
    x = graph.input("x", ["batch", 4, 9, 11])
    graph.output("y", ops.conv(x, graph.constant(weights), strides=[2, 1], padding=[1, 2], dilations=[1, 2], groups=2))
    conv = node("Conv", ["x", "w"], "y", strides=[2, 1], pads=[1, 2, 1, 2], dilations=[1, 2], group=2)
    twin = onnx_model([conv], [tensor("x", [2, 4, 9, 11])], [tensor("y", None)], {"w": weights})
    assert_close(ferrule.compile(graph, device=device).run(feeds), reference(twin, feeds))


def test_sizes_are_symbolic():
    graph = ferrule.Graph()
    x, n = graph.input("x", ["n", 4], np.int64), Dim("n")
    assert (x.shape, x.dtype) == ((n, 4), np.int64)
    assert ops.concat([x, x], 0).shape == (2 * n, 4)
    assert ops.reshape(x, [-1]).shape == (n * 4,)
    assert (n * 6 // 3 - n, n - n) == (n, 0)
    graph.output("y", graph.arange(n + 1) * graph.size(n) + graph.scalar(1, "i64"))
    assert ferrule.compile(graph)(np.zeros((3, 4), np.int64))["y"].tolist() == [1, 4, 7, 10]


def test_constants_are_copied():
    graph, array = ferrule.Graph(), np.ones(300, np.float32)
    graph.output("y", graph.constant(array) + graph.constant([2], "f32"))
    array[:] = 0
    assert_close(ferrule.compile(graph)(), {"y": np.full(300, 3, np.float32)})


def test_sessions_have_their_own_state(device):
    graph = ferrule.Graph()
    total = graph.state("total", [2])
    graph.update(total, total + graph.input("x", [2]))
    graph.output("before", total)
    model, ones = ferrule.compile(graph, device=device), np.ones(2, np.float32)
    assert [info.name for info in model.manifest.states] == ["total"]

    assert [model(ones)["before"][0] for _ in range(3)] == [0, 1, 2]
    session = model.session()
    assert [session(ones)["before"][0] for _ in range(2)] == [0, 1]
    session.reset()
    assert (session(ones)["before"][0], model(ones)["before"][0]) == (0, 3)


def test_states_swap(device):
    graph = ferrule.Graph()
    a, b = graph.state("a", [], "i64"), graph.state("b", [], "i64")
    graph.update(a, b)
    graph.update(b, ops.maximum(a + b, 1))
    graph.output("fibonacci", b)
    model = ferrule.compile(graph, device=device)
    assert [model()["fibonacci"] for _ in range(7)] == [0, 1, 1, 2, 3, 5, 8]


MISTAKES = {
    "types": (lambda graph, x: x + ops.cast(x, "i32"), "i32"),
    "broadcast": (lambda graph, x: x + x[:, :3], r"\b3\b"),
    "matmul": (lambda graph, x: x @ graph.constant(normal(5, 2)), r"matmul.*4 is not 5"),
    "axis": (lambda graph, x: ops.sum(x, 2), r"sum.*axis"),
    "reshape": (lambda graph, x: ops.reshape(x, [3, -1]), "reshape"),
    "two rests": (lambda graph, x: ops.reshape(x, [-1, -1]), "only one"),
    "index": (lambda graph, x: x[2], "index 2 is out of range"),
    "too many indices": (lambda graph, x: x[0, 0, 0], "too many indices"),
    "tensor index": (lambda graph, x: x[x], "gather"),
    "step": (lambda graph, x: x[::0], "step"),
    "fraction": (lambda graph, x: ops.cast(x, "i32") * 0.5, r"0\.5.*i32"),
    "truth": (lambda graph, x: bool(x < 0), "where"),
    "other graph": (lambda graph, x: x + ferrule.Graph().input("x", [2, 4]), "another graph"),
    "same name": (lambda graph, x: graph.input("x", [1]), "'x'"),
    "negative size": (lambda graph, x: graph.input("y", [-2]), "negative"),
    "unknown type": (lambda graph, x: graph.input("y", [1], "f33"), "f33"),
    "symbolic state": (lambda graph, x: graph.state("s", ["n"]), "fixed shape"),
    "update of an input": (lambda graph, x: graph.update(x, x), "state"),
    "update of another shape": (lambda graph, x: graph.update(graph.state("s", [3]), x), "'s'"),
    "conv strides": (lambda graph, x: ops.conv(x[None], x[None], strides=[0]), "strides"),
    "empty concat": (lambda graph, x: ops.concat([], 0), "at least one"),
    "no outputs": (lambda graph, x: ferrule.compile(graph), "output"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistake(mistake):
    make, cause = MISTAKES[mistake]
    graph = ferrule.Graph()
    x = graph.input("x", [2, 4])
    with pytest.raises(ferrule.ModelError, match=cause):
        make(graph, x)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int64, np.uint8])
@pytest.mark.parametrize("shape", [(3, 72, 136), (2, 65, 131), ("batch", "rows", "columns")])
def test_large_transposes(device, dtype, shape):
    graph = ferrule.Graph()
    a, b = (ops.transpose(graph.input(name, shape, dtype), [0, 2, 1]) for name in "ab")
    graph.output("y", a + b)
    x, y = (
        np.abs(normal(*(shape if shape[0] != "batch" else (2, 70, 3)), seed=seed) * 20).astype(dtype) for seed in (0, 1)
    )
    np.testing.assert_array_equal(ferrule.compile(graph, device=device)(x, y)["y"], (x + y).transpose(0, 2, 1))


def test_a_large_output_stays_valid_while_its_memory_is_recycled():
    graph = ferrule.Graph()
    graph.output("y", graph.input("x", ["n"]) + 1)
    model = ferrule.compile(graph)
    kept = {value: model(np.full(1 << 16, value, np.float32))["y"][5:] for value in range(4)}
    del kept[3]
    for _ in range(4):
        model(np.zeros(1 << 16, np.float32))
    assert all((array == value + 1).all() for value, array in kept.items())
