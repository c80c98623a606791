"""Padding that the compiler adds lies where it should, and never meets an infinity of the user's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ferrule
from ferrule import ops
from small_models import Weight, assert_matches_onnx_runtime, floats, run, single
from support import assert_close, kernel_kinds, node, normal, onnx_model, reference, tensor

END = 2**63 - 1


def spiked(array, *places, value=np.inf):
    for place in places:
        array[place] = value
    return array


@pytest.mark.parametrize("shape", [[1, 3, 32, 32], [1, 3, "h", "w"]], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("axes", [[3], [2], [2, 3]], ids=str)
@pytest.mark.parametrize(("pads_first", "op"), [(False, "Conv"), (True, "Conv"), (False, "ConvTranspose")])
def test_a_flip_before_a_padded_convolution(device, shape, axes, pads_first, op):
    count = len(axes)
    weights = {"starts": [-1] * count, "ends": [-END] * count, "axes": axes, "steps": [-1] * count}
    weights = {name: np.int64(each) for name, each in (weights | {"pads": [0, 0, 1, 2, 0, 0, 0, 1]}).items()}
    weights["w"] = normal(16, 3, 3, 3, seed=1) if op == "Conv" else normal(3, 16, 3, 3, seed=1)
    nodes = [
        node("Pad", ["x", "pads"], "padded") if pads_first else node("Identity", ["x"], "padded"),
        node("Slice", ["padded", "starts", "ends", "axes", "steps"], "flipped"),
        node(op, ["flipped", "w"], "y", pads=[1] * 4),
    ]
    model = onnx_model(nodes, [tensor("x", shape)], [tensor("y", None)], weights)
    assert_matches_onnx_runtime(model, {"x": normal(1, 3, 32, 32)}, tolerance=1e-4, device=device)


def test_an_infinity_in_a_transposed_convolution(device):
    y = run("ConvTranspose", floats([[[1, np.inf, 1]]]), Weight(floats([[[1, 1, 1]]])), strides=[2], device=device)
    assert_array_equal(y, [[[1, 1, np.inf, np.inf, np.inf, 1, 1]]])


@pytest.mark.parametrize("spike", ["image", "weights", "image beside fed weights"])
@pytest.mark.parametrize(
    ("kernel", "attributes"),
    [
        ([3, 3], {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 1]}),
        ([4, 4], {"strides": [2, 2], "group": 2}),
        ([2, 5], {"strides": [3, 2], "pads": [0, 2, 1, 0]}),
        ([3, 2], {"strides": [2, 1], "dilations": [2, 3]}),
        ([3, 3], {"dilations": [2, 1], "group": 4}),
        ([3, 3], {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    ],
    ids=str,
)
def test_transposed_convolutions_with_infinities(device, spike, kernel, attributes):
    x, weights = normal(2, 4, 5, 6), normal(4, 3, *kernel, seed=1)
    spiked(weights if spike == "weights" else x, (0, 0, 0, 0), (1, 2, -1, -1))
    model, feeds = single("ConvTranspose", x, weights if "fed" in spike else Weight(weights), **attributes)
    assert_matches_onnx_runtime(model, feeds, device=device)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(("side", "outputs"), [(28, 64), (7, 70)])
def test_one_pixel_reaches_only_the_nine_whose_window_holds_it(device, value, side, outputs):
    x, weights = normal(1, 64, side, side), normal(outputs, 64, 3, 3, seed=1) / 24
    model, feeds = single("Conv", spiked(x, (0, 5, 3, 4), value=value), Weight(weights), pads=[1] * 4)
    assert "winograd" in kernel_kinds(model)
    y = assert_matches_onnx_runtime(model, feeds, tolerance=1e-4, device=device).run(feeds)["y0"]
    assert np.count_nonzero(~np.isfinite(y[0]).all(0)) == 9


def test_large_pixels_overflow_only_if_their_sums_do(device):
    model, feeds = single("Conv", normal(1, 32, 16, 16) * np.float32(3e37), Weight(normal(32, 32, 3, 3, seed=1) / 1000))
    y = ferrule.compile(model, device=device).run(feeds)["y0"]
    assert_allclose(y / 1e36, reference(model, feeds)["y0"] / 1e36, atol=1e-4)


def test_an_infinite_weight_in_a_wide_convolution(device):
    weights = spiked(normal(32, 32, 3, 3, seed=1), (3, 0, 1, 1))
    model, feeds = single("Conv", normal(1, 32, 16, 16), Weight(weights))
    assert_matches_onnx_runtime(model, feeds, tolerance=1e-4, device=device)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_sample_outside_the_image_reads_no_pixel(device, mode):
    x = spiked(normal(1, 1, 8, 8), (0, 0, 0, 0))
    grid = floats([[[[5, 5], [1.05, 0.9], [0.9, 1.05]]]])
    model, feeds = single("GridSample", x, grid, mode=mode)
    assert_matches_onnx_runtime(model, feeds, device=device)


@pytest.mark.parametrize("antialias", [0, 1])
def test_resizing_keeps_an_infinity_in_its_image(device, antialias):
    resize = node("Resize", ["x", "", "", "sizes"], "y", mode="linear", antialias=antialias)
    inputs = [tensor("x", ["n", "c", 12, 12]), tensor("sizes", [4], np.int64)]
    model = ferrule.compile(onnx_model([resize], inputs, [tensor("y", None)]), device=device)
    y = model(spiked(np.ones((2, 2, 12, 12), np.float32), (1, 1, 6, 6)), np.int64([2, 2, 8, 8]))["y"]
    assert_allclose(y.reshape(4, -1)[:3], 1, rtol=1e-6)
    assert np.isinf(y).any()
    assert not np.isnan(y).any()


@pytest.mark.parametrize("opt_level", [1, 2])
@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.float32, np.float16])
def test_padding_that_hides_half_of_a_vector(compiled, dtype, opt_level):
    """LLVM mishandles a mask that is false for a whole register."""
    graph, expected = ferrule.Graph(), {}
    feeds = {f"x{width}": np.arange(1, 4 * width + 1, dtype=dtype).reshape(4, width) for width in (3, 4, 8, 16, 24)}
    for name, array in feeds.items():
        x, width = graph.input(name, array.shape, array.dtype), array.shape[1]
        for before, after in [(0, 1), (0, width), (width, 0), (1, 5)]:
            padded = ops.pad(ops.pad(x, 1, before, after), 0, 1, 1)
            wanted = np.pad(array, [(1, 1), (before, after)])
            for suffix, function in {"": lambda x: x, " summed": lambda x: x[1:] + x[:-1]}.items():
                graph.output(f"{name} {before} {after}{suffix}", function(padded))
                expected[f"{name} {before} {after}{suffix}"] = function(wanted)
    assert_close(compiled(graph, opt_level=opt_level).run(feeds), expected)


def test_a_padded_pool_in_f64(device):
    graph = ferrule.Graph()
    graph.output("y", ops.average_pool(graph.input("x", [1, 1, 4, 4], "f64"), [2, 2], strides=[1, 1], padding=[1, 1]))
    x = np.arange(1.0, 17).reshape(4, 4)
    expected = np.lib.stride_tricks.sliding_window_view(np.pad(x, 1), (2, 2)).mean((2, 3))
    assert_array_equal(ferrule.compile(graph, device=device)(x[None, None])["y"][0, 0], expected)
