"""What the compiler writes stays in proportion to the graph. Sizes of text and counts of kernels stand in for time."""

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ferrule
from ferrule import ops
from networks import graph_of
from support import TARGETS, node, normal, onnx_model, reference, tensor


def cropping_layers(count):
    """Each layer is `conv(x) + x[..., 1:-1]`, on a symbolic length."""
    weights = {"w": normal(4, 4, 3) / 4}
    weights |= {name: np.int64([value]) for name, value in {"first": 1, "last": -1, "axis": 2}.items()}
    nodes = []
    for i in range(count):
        nodes += [
            node("Conv", [f"x{i}", "w"], f"c{i}"),
            node("Slice", [f"x{i}", "first", "last", "axis"], f"s{i}"),
            node("Add", [f"c{i}", f"s{i}"], f"x{i + 1}"),
        ]
    return onnx_model(nodes, [tensor("x0", [1, 4, "n"])], [tensor(f"x{count}", None)], weights)


def test_cropped_residuals_keep_a_plain_length(device):
    assert str(ferrule.reflect(cropping_layers(4), "hir").outputs[0].shape[2]) == "n - 8"
    model, feeds = cropping_layers(16), {"x0": normal(1, 4, 50)}
    actual, expected = ferrule.compile(model, device=device).run(feeds)["x16"], reference(model, feeds)["x16"]
    assert_allclose(actual, expected, atol=1e-5 * abs(expected).max())


def tangled(x, layers):
    """Each length uses the one before it several times, in a way that does not simplify. NumPy can run it too."""
    join = np.concatenate if isinstance(x, np.ndarray) else ops.concat
    for _ in range(layers):
        x = join([x[1::2] * 0.5, x[:-3:3], x[-5:] + 1], 0)
    return x


def test_a_chain_of_sizes_grows_in_proportion(device, tmp_path):
    def text_of(layers):
        return ferrule._inspect(graph_of(lambda x: tangled(x, layers), x=["n"]), "hir")

    assert len(text_of(6)) < 8 * len(text_of(3))
    x = normal(300)
    model = ferrule.compile(graph_of(lambda x: tangled(x, 24), x=["n"]), device=device)
    model.save(tmp_path / "model.so")
    for each in (model, ferrule.load(tmp_path / "model.so"), ferrule.compile(text_of(24).encode(), device=device)):
        for length in (300, 7, 0):
            assert_array_equal(each(x[:length])["y"], tangled(x[:length], 24))


def test_a_chain_of_sizes_is_exported_in_proportion(tmp_path):
    graph = ferrule.Graph()
    graph.output("y", tangled(graph.input("x", ["n"]) * graph.param("w", np.float32([1])), 8))
    ferrule.Trainer(graph, "mse").export(tmp_path / "model.onnx")
    y = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": normal(100)})[0]
    assert_array_equal(y, tangled(normal(100), 8))


def shuffled(x, rounds, between):
    module = np if isinstance(x, np.ndarray) else ops
    for number in range(rounds):
        x = between(module.reshape(module.transpose(x, [1, 0]), [[6, 35], [10, 21], [14, 15]][number % 3]))
    return x


@pytest.mark.parametrize("between", [lambda x: x, lambda x: x + 1], ids=["views", "views and sums"])
def test_a_chain_of_indices_grows_in_proportion(device, between):
    def graph(rounds):
        return graph_of(lambda x: shuffled(x, rounds, between), x=[30, 7])

    assert len(ferrule._inspect(graph(14), "lir")) < 30_000
    assert len(ferrule._inspect(graph(40), "code", **TARGETS["cuda"])) < 300_000
    x = np.arange(210, dtype=np.float32).reshape(30, 7)
    assert_array_equal(ferrule.compile(graph(40), device=device)(x)["y"], shuffled(x, 40, between))


def test_a_long_chain_of_functions_makes_short_kernels(device):
    def chain(x, sin):
        for _ in range(2000):
            x = x + sin(x)
        return x

    graph = graph_of(lambda x: chain(x, ops.sin), x=["n"])
    assert ferrule._inspect(graph, "lir").count(" = sin ") <= 48
    assert_allclose(ferrule.compile(graph, device=device)(normal(37))["y"], chain(normal(37), np.sin), rtol=1e-6)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_pieces_of_a_long_concatenation_share_their_kernels(device, axis):
    graph, arrays, pieces = ferrule.Graph(), [], []
    for number in range(1000):
        shape = ["n", "n"]
        shape[axis] = 1 + number % 3
        pieces.append(graph.input(f"x{number}", shape))
        arrays.append(normal(*(5 if size == "n" else size for size in shape), seed=number))
    graph.output("y", ops.concat(pieces, axis))
    model = ferrule.compile(graph, device=device)
    assert model.report.distinct_kernels <= 3
    assert_array_equal(model(*arrays)["y"], np.concatenate(arrays, axis))


def test_so_do_many_slices_and_pieces_of_their_own_lengths(device):
    graph = ferrule.Graph()
    x = graph.input("x", [100, 8])
    for row in range(100):
        graph.output(f"y{row}", ops.relu(x[row]))
    graph.output("joined", ops.concat([graph.input(f"piece{i}", [f"n{i}", 4]) for i in range(100)], 0))
    model = ferrule.compile(graph, device=device)
    assert model.report.distinct_kernels <= 3
    pieces = [normal(i % 4, 4, seed=i) for i in range(100)]
    *rows, joined = model(normal(100, 8), *pieces).values()
    assert_array_equal(rows, np.maximum(normal(100, 8), 0))
    assert_array_equal(joined, np.concatenate(pieces))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_sum_of_many_sizes_reaches_a_kernel_as_one(device, axis, tmp_path):
    def turned(shape):
        return shape[::-1] if axis else shape

    graph = ferrule.Graph()
    joined = ops.concat([graph.input(f"x{i}", turned([f"n{i}", 4])) for i in range(300)], axis)
    graph.output("y", ops.sum(joined * joined, axis))
    graph.output("joined", joined)
    assert max(map(len, ferrule._inspect(graph, "lir").partition("\nbuffer ")[0].splitlines())) < 500
    pieces = [normal(*turned([i % 3, 4]), seed=i) for i in range(300)]
    model = ferrule.compile(graph, device=device)
    model.save(tmp_path / "model.so")
    for each in (model, ferrule.load(tmp_path / "model.so")):
        assert_array_equal(each(*pieces)["joined"], np.concatenate(pieces, axis))
    gradient = ferrule.grad(graph, ["x1", "x299"], cotangents=True)
    results = ferrule.compile(gradient, device=device)(*pieces, np.ones(4, np.float32), np.concatenate(pieces, axis))
    assert_allclose(results["grad_x299"], 3 * pieces[299], rtol=1e-6)


def test_a_broadcast_of_many_sizes_grows_in_proportion(device):
    def summed(count):
        inputs = [tensor(f"x{i}", [None, 4]) for i in range(count)]
        return onnx_model([node("Sum", [each.name for each in inputs], "y")], inputs, [tensor("y", None)])

    kernels = ferrule._inspect(summed(40), "lir").partition("\nbuffer ")[0]
    assert max(call.partition(")")[0].count(",") for call in kernels.split("broadcast(")[1:]) < 9
    model = ferrule.compile(summed(20), device=device)
    for period in (1, 3, 19):
        arrays = [normal(3 if i % period == period - 1 else 1, 4, seed=i) for i in range(20)]
        assert_allclose(model(*arrays)["y"], sum(arrays), atol=1e-5)
    with pytest.raises(ferrule.InputError, match="cannot broadcast"):
        model(normal(2, 4), *arrays[1:])


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pads_from_data_make_a_short_kernel(device, mode):
    inputs = [tensor("x", [2, 3, 5, 4]), tensor("pads", [8], np.int64)]
    model = onnx_model([node("Pad", ["x", "pads"], "y", mode=mode)], inputs, [tensor("y", None)])
    assert len(ferrule._inspect(model, "lir")) < 20_000
    feeds = {"x": normal(2, 3, 5, 4), "pads": np.int64([0, 1, 2, 0, 1, 0, 1, 2])}
    assert_array_equal(ferrule.compile(model, device=device).run(feeds)["y"], reference(model, feeds)["y"])
