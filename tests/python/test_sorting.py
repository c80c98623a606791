"""Sorts, selections and suppressions, at the sizes where their kernels change their ways."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import helper

import ferrule
from ferrule import ops
from support import CUDA, assert_close, kernel_kinds, normal, onnx_model, reference, tensor

NAMES = {"bool": "bool", "float16": "f16", "float32": "f32", "float64": "f64"}


def with_ties(shape, dtype=np.float32, seed=0):
    """Each value comes several times, and so do those at the ends of the type."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    count = max(shape) // 3 + 1
    if dtype.kind == "b":
        return random.random(shape) < 0.5
    if dtype.kind == "f":
        tiny = np.finfo(dtype).smallest_subnormal
        rare = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, tiny, -tiny, 1, 1 + np.finfo(dtype).eps]
        return random.choice(np.concatenate([random.standard_normal(count), rare]).astype(dtype), shape)
    ends = np.iinfo(dtype)
    anywhere = random.integers(ends.min, ends.max, count, dtype)
    near = random.integers(0, 100, count, dtype)
    return random.choice(np.concatenate([anywhere, near, ~near, np.array([ends.min, ends.max], dtype)]), shape)


def stable_order(x, descending, axis=-1):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, axis, kind="stable")


def top_k(shape, count, dtype=np.float32, axis=-1, largest=True):
    graph, dtype = ferrule.Graph(), np.dtype(dtype)
    x = graph.input("x", shape, NAMES.get(dtype.name, f"{dtype.kind}{dtype.itemsize * 8}"))
    if count == "given":
        count = graph.input("like", ["count"]).shape[0]
    values, indices = ops.top_k(x, x.shape[axis] if count == "all" else count, axis, largest)
    graph.output("values", values)
    graph.output("indices", indices)
    return graph


def assert_top(outputs, x, count, axis=-1, largest=True):
    order = stable_order(x, largest, axis).take(range(count), axis)
    assert_array_equal(outputs["indices"], order, strict=True)
    assert_array_equal(outputs["values"], np.take_along_axis(x, order, axis), strict=True)


@pytest.mark.parametrize(
    ("rows", "length", "count"),
    [(3, 1, 1), (130, 5, 2), (9, 192, 192), (5, 257, 8), (2, 4096, 4096), (3, 4097, 1), (2, 13_001, 13_001)],
)
def test_top_k_of_fixed_sizes(rows, length, count, device):
    x = with_ties((rows, length))
    assert_top(ferrule.compile(top_k(x.shape, count), device=device)(x), x, count)


@pytest.mark.parametrize("count", [50, 2048])
def test_top_k_of_one_long_row_in_any_order(count, device):
    """In a rising row, every element passes the filter."""
    model = ferrule.compile(top_k([1, 140_001], count), device=device)
    for x in (with_ties((1, 140_001)), np.arange(140_001, dtype=np.float32)[None], np.zeros((1, 140_001), np.float32)):
        assert_top(model(x), x, count)


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "int32", "uint32", "int64", "uint64", "float16", "float64"]
)
@pytest.mark.parametrize(("count", "largest"), [(300, False), (37, True)])
def test_top_k_of_every_type(dtype, count, largest, device):
    x = with_ties((300, 3), dtype)
    model = ferrule.compile(top_k(x.shape, count, dtype, 0, largest), device=device)
    assert_top(model(x), x, count, 0, largest)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_sorts_of_any_length(dtype, device):
    model = ferrule.compile(top_k(["rows", "length"], "all", dtype), device=device)
    for shape in [(2, 0), (0, 5), (1, 1), (70, 17), (2, 4096), (2, 4097), (1, 20_000)]:
        x = with_ties(shape, dtype)
        assert_top(model(x), x, shape[1])


def test_top_k_of_any_count(device):
    model = ferrule.compile(top_k(["rows", "length"], "given"), device=device)
    for rows, length, count in [(2, 9, 0), (40, 9, 3), (3, 9000, 100), (1, 9000, 2049), (1, 33_000, 32_769)]:
        x = with_ties((rows, length))
        assert_top(model(x, np.zeros(count, np.float32)), x, count)
    with pytest.raises(ferrule.InputError, match="cannot take count elements"):
        model(normal(2, 3), np.zeros(4, np.float32))


def test_sorts_on_every_processor(compiled):
    for count in (20, 9000):
        x = with_ties((2, 9000))
        assert_top(compiled(top_k(x.shape, count))(x), x, count)


def test_a_sort_of_constants_is_done_once(device):
    graph, table = ferrule.Graph(), with_ties((5000,))
    graph.output("y", graph.input("x", [1], "i64") + ops.argsort(graph.constant(table)))
    assert kernel_kinds(graph) == ["loop"]
    assert_array_equal(ferrule.compile(graph, device=device)(np.zeros(1, np.int64))["y"], stable_order(table, False))


def one_node(op, inputs, outputs, **attributes):
    """Every size is symbolic."""
    declared = [
        tensor(name, [f"{name}{axis}" for axis in range(rank)], dtype) for name, (rank, dtype) in inputs.items()
    ]
    nodes = [helper.make_node(op, list(inputs), outputs, **attributes)]
    return onnx_model(nodes, declared, [helper.make_empty_tensor_value_info(name) for name in outputs])


def test_non_zero_and_compress(device):
    non_zero = ferrule.compile(one_node("NonZero", {"x": (2, np.float32)}, ["y"]), device=device)
    compress = ferrule.compile(one_node("Compress", {"x": (2, np.float32), "keep": (1, bool)}, ["y"]), device=device)
    for shape, share in [((0, 3), 1), ((1, 1), 1), ((5, 7), 0), ((32, 32), 1), ((41, 25), 0.5), ((99, 101), 0.01)]:
        x = np.where(np.random.default_rng(0).random(shape) < share, with_ties(shape), np.float32(0))
        assert_array_equal(non_zero(x)["y"], np.array(x.nonzero()), strict=True)
        assert_array_equal(compress(x, x.ravel() != 0)["y"], x[x != 0], strict=True)


@pytest.mark.parametrize("is_sorted", [0, 1])
def test_unique(is_sorted, device):
    source = one_node("Unique", {"x": (1, np.int64)}, ["y", "firsts", "inverse", "counts"], sorted=is_sorted)
    model = ferrule.compile(source, device=device)
    for length in (1, 33, 5000):
        x = with_ties((length,), np.int64)
        assert_close(model(x), reference(source, {"x": x}), 0)


def suppression():
    inputs = {"boxes": (3, np.float32), "scores": (3, np.float32), "limit": (0, np.int64)}
    return one_node("NonMaxSuppression", inputs | {"overlap": (0, np.float32), "least": (0, np.float32)}, ["y"])


def test_non_max_suppression(device):
    source, random = suppression(), np.random.default_rng(0)
    model = ferrule.compile(source, device=device)
    # The last keeps more boxes than a GPU holds in shared memory.
    for batch, classes, count, limit, overlap, least in [
        (1, 1, 1, 5, 0.5, -9),
        (2, 3, 100, 7, 0.3, 0),
        (2, 2, 333, 400, 0, -1),
        (1, 2, 70, 0, 0.5, 0),
        (1, 2, 70, 9, 0.5, 9),
        (1, 1, 2400, 9999, 0.7, -9),
    ]:
        corners = random.uniform(0, 300, (batch, count, 2))
        feeds = {
            "boxes": np.concatenate([corners, corners + random.uniform(-90, 90, corners.shape)], 2, dtype=np.float32),
            "scores": normal(batch, classes, count).round(1),
            "limit": np.array(limit),
            "overlap": np.array(overlap, np.float32),
            "least": np.array(least, np.float32),
        }
        assert_close(model.run(feeds), reference(source, feeds), 0)


@pytest.mark.parametrize(
    "source",
    [
        lambda: top_k(["rows", "length"], "given", np.float64),
        lambda: one_node("Unique", {"x": (1, np.float32)}, ["y"]),
        suppression,
    ],
)
def test_only_sizes_go_to_the_host(source):
    steps = [line.split() for line in ferrule._inspect(source(), "lir", **CUDA).splitlines()]
    assert {step[1] for step in steps if step[0] == "call"} <= {"read_sizes"}
    assert "sort_runs" in ferrule._inspect(source(), "code", **CUDA)


@pytest.mark.parametrize("level", ["hir", "mir"])
def test_the_interpreter_agrees_before_and_after_lowering(level, tmp_path):
    boxes = {"boxes": normal(1, 50, 4), "scores": normal(1, 2, 50), "limit": np.array(9)}
    thresholds = {"overlap": np.array(0.1, np.float32), "least": np.array(0, np.float32)}
    for source, feeds in [(top_k([2, 5000], "all"), {"x": normal(2, 5000)}), (suppression(), boxes | thresholds)]:
        (path := tmp_path / "graph.ferrule").write_text(ferrule._inspect(source, level))
        assert ferrule.verify(path, feeds)


def test_vmap_and_gradient_of_top_k(device):
    x = with_ties((3, 2, 40))
    assert_top(ferrule.compile(ferrule.vmap(top_k([2, 40], 5), "x"), device=device)(x), x, 5)
    pulled = ferrule.compile(ferrule.grad(top_k([2, 40], 5), of=["values"], cotangents=True), device=device)
    x, cotangent, expected = normal(2, 40), normal(2, 5, seed=1), np.zeros((2, 40), np.float32)
    np.put_along_axis(expected, stable_order(x, True)[:, :5], cotangent, 1)
    assert_array_equal(pulled(x, cotangent)["grad_x"], expected)


def test_half_precision_leaves_boxes_alone(device):
    source = one_node(
        "NonMaxSuppression",
        {"boxes": (3, np.float32), "scores": (3, np.float32), "limit": (0, np.int64)},
        ["y"],
        center_point_box=1,
    )
    feeds = {
        "boxes": np.abs(normal(1, 60, 4)) + np.float32([4000, 4000, 0, 0]),
        "scores": 1 + normal(1, 1, 60) / 1e4,
        "limit": np.array(60),
    }
    assert_close(ferrule.compile(source, device=device, precision="f16").run(feeds), reference(source, feeds), 0)
