"""Transposes, windows and sorts, at sizes on both sides of each vector's, run's and task's edge."""

import numpy as np
import pytest

import ferrule
from ferrule import ops
from support import assert_close, node, normal, onnx_model, reference, tensor

SIDES = [(1, 1), (0, 9), (3, 70), (16, 16), (17, 15), (64, 65), (130, 7), (97, 200)]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64, np.uint8, np.int64])
def test_transposes(compiled, dtype):
    graph = ferrule.Graph()
    x, z = (graph.input(name, [2, "rows", "columns"], dtype) for name in "xz")
    upright = graph.input("upright", [2, "columns", "rows"], dtype)
    x, z = (ops.transpose(each, [0, 2, 1]) for each in (x, z))
    graph.output("mixed", x * z + upright)
    graph.output("padded", ops.pad(ops.pad(x, 1, 2, 3, 5), 2, 1, 4, 5))
    model = compiled(graph)
    for rows, columns in SIDES:
        x, z, upright = np.random.default_rng(rows).integers(0, 15, (3, 2, columns, rows)).astype(dtype)
        feeds = {"x": x.mT.copy(), "z": z.mT.copy(), "upright": upright}
        expected = {"mixed": x * z + upright, "padded": np.pad(x, [(0, 0), (2, 3), (1, 4)], constant_values=5)}
        assert_close(model.run(feeds), expected, 0)


def test_a_transpose_between_axes_that_are_apart(compiled):
    graph = ferrule.Graph()
    graph.output("y", ops.transpose(graph.input("x", [19, 3, 5, 40]), [3, 1, 2, 0]) > 0)
    x = normal(19, 3, 5, 40)
    assert np.array_equal(compiled(graph)(x)["y"], x.transpose(3, 1, 2, 0) > 0)


@pytest.mark.parametrize("channels_are_last", [False, True])
@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (5, 2)])
def test_windows_on_images_of_any_size(compiled, channels_are_last, taps, stride):
    window = {"kernel_shape": [taps] * 2, "strides": [stride] * 2, "pads": [taps // 2] * 4}
    order = ([0, 3, 1, 2], [0, 2, 3, 1]) if channels_are_last else ([0, 1, 2, 3],) * 2
    nodes = [node("Transpose", ["x"], "image", perm=order[0])]
    nodes += [node("Conv", ["image", "w"], "Conv", group=24, **window), node("MaxPool", ["image"], "MaxPool", **window)]
    nodes += [node("Transpose", [op], op.lower(), perm=order[1]) for op in ("Conv", "MaxPool")]
    shape = [[2, 24, "height", "width"][axis] for axis in order[1]]
    outputs = [tensor(name, [None] * 4) for name in ("conv", "maxpool")]
    source = onnx_model(nodes, [tensor("x", shape)], outputs, {"w": normal(24, 1, taps, taps)})
    model = compiled(source)
    for height, width in [(1, 1), (2, 6), (6, 7), (7, 8), (13, 12), (14, 15), (8, 37)]:
        feeds = {"x": normal(2, 24, height, width).transpose(order[1]).copy()}
        assert_close(model.run(feeds), reference(source, feeds))


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_with_ties_and_a_count_from_data(device, dtype, largest):
    nodes = [node("ReduceSum", ["parts"], "k"), node("TopK", ["x", "k"], "values", axis=0, largest=largest)]
    nodes[1].output.append("places")
    inputs = [tensor("x", ["n", 3], dtype), tensor("parts", ["m"], np.int64)]
    source = onnx_model(nodes, inputs, [tensor("values", [None, 3], dtype), tensor("places", [None, 3], np.int64)])
    model = ferrule.compile(source, device=device)
    for length, count in [(1, 1), (9, 0), (9, 1), (9, 9), (300, 17)]:
        feeds = {"x": (normal(length, 3) * 4).round().astype(dtype), "parts": np.ones(count, np.int64)}
        assert_close(model.run(feeds), reference(source, feeds), 0)


@pytest.mark.parametrize("descending", [False, True])
def test_the_start_of_a_sort_is_that_of_the_whole(descending):
    graph = ferrule.Graph()
    graph.output("y", ops.narrow(ops.argsort(graph.input("x", ["n", 9]), -1, descending), 1, 0, 4))
    x = np.random.default_rng(0).choice(np.float32([np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, 1, -1]), (200, 9))
    keys = np.nan_to_num(x.astype(np.float64), nan=1e9, posinf=1e8, neginf=-1e8)
    expected = np.argsort(-keys if descending else keys, kind="stable")[:, :4]
    for options in ({}, {"optimize": "cleanup"}):
        assert np.array_equal(ferrule.compile(graph, **options)(x)["y"], expected)
    shortened = ferrule.compile(graph).report.kernels
    assert [kernel.kind for kernel in shortened].count("sort") == 1
    assert "kept=[4]" in ferrule._inspect(graph, "mir")
