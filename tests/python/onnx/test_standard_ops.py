"""What ONNX's own node cases leave out: older opsets, rarer attributes, and sizes that need whole tiles."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.numpy_helper import from_array

import ferrule
from small_models import Weight, assert_matches_onnx_runtime, floats, parse, run, single
from support import normal, tensor

X = normal(2, 3, 5, 4)
SCALES = floats([1, 1, 2, 1.5])
REGIONS = floats([[0, 0, 0, 3, 4], [1, 1, 1, 2, 3]])

CASES = [
    (7, "BatchNormalization", [X, *np.abs(normal(4, 3, 5, 4))], {"spatial": 0}),
    (7, "Clip", [X], {"min": -0.5, "max": 0.25}),
    (7, "Dropout", [X], {"ratio": 0.3}),
    (7, "Gemm", [normal(3, 2), normal(3, 4), normal(4)], {"transA": 1, "beta": 0.5}),
    (7, "GlobalLpPool", [X], {"p": 3}),
    (7, "Hardmax", [X], {"axis": 2}),
    (7, "LogSoftmax", [X], {}),
    (7, "MaxRoiPool", [X, REGIONS], {"pooled_shape": [2, 2]}),
    (7, "Pad", [X], {"pads": [0, 0, 1, -1, 0, 1, 0, 2], "value": 1.5}),
    (7, "ReduceMean", [X], {"axes": [1, 3], "keepdims": 0}),
    (7, "Slice", [X], {"starts": [1, -3], "ends": [1000, -1], "axes": [1, 2]}),
    (7, "Split", [X], {"axis": 2, "split": [1, 4], "outputs": 2}),
    (7, "TopK", [X], {"k": 2, "axis": 2, "outputs": 2}),
    (7, "Unsqueeze", [X], {"axes": [0, 3]}),
    (7, "Upsample", [X], {"scales": [1.0, 1.0, 2.0, 1.5], "mode": "linear"}),
    (9, "Scatter", [normal(3, 2), [[2, 0]], normal(1, 2, seed=1)], {}),
    (9, "Upsample", [X, SCALES], {}),
    (10, "Resize", [X, floats([1, 1, 0.6, 0.75])], {}),
    (10, "Resize", [X, SCALES], {"mode": "linear"}),
    (10, "RoiAlign", [X, REGIONS[:, 1:], [1, 0]], {"output_height": 2, "output_width": 3}),
    (11, "ReduceSum", [X], {"axes": [-1]}),
    (11, "Resize", [X, floats([]), SCALES], {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}),
    (11, "Squeeze", [X[:1]], {}),
    (16, "GridSample", [X, normal(2, 3, 3, 2)], {"mode": "bicubic", "padding_mode": "reflection"}),
    (18, "GroupNormalization", [normal(2, 6, 5), normal(2), normal(2, seed=1)], {"num_groups": 2}),
    (21, "ConvTranspose", [normal(2, 4, 5), normal(4, 3, 4)], {"group": 2, "strides": [3], "dilations": [2]}),
    (21, "Einsum", [normal(2, 3, 3), normal(3, 4), normal(4, 2)], {"equation": "bii,ij,jb->jb"}),
    (21, "Pad", [X, [0, 0, 2, -1, 0, 0, -1, 2]], {"mode": "reflect"}),
    (21, "Pow", [[3, -2, 7], [30, 5, 0]], {}),
]


@pytest.mark.parametrize(
    ("opset", "op", "operands", "settings"), CASES, ids=[f"{op}-{opset}" for opset, op, *_ in CASES]
)
def test_against_onnx_runtime(device, opset, op, operands, settings):
    assert_matches_onnx_runtime(*single(op, *operands, opset=opset, **settings), device=device)


@pytest.mark.parametrize("direction", ["reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [("RNN", 1, {"clip": 0.7}), ("GRU", 3, {}), ("GRU", 3, {"linear_before_reset": 1}), ("LSTM", 4, {"clip": 0.7})],
)
def test_recurrent_layer_with_any_number_of_steps(device, op, gates, attributes, direction):
    ways, width = 2 if direction == "bidirectional" else 1, 5
    weights = [
        Weight(normal(ways, *shape) / 2) for shape in ((gates * width, 4), (gates * width, width), (2 * gates * width,))
    ]
    states = [normal(ways, 3, width, seed=seed) for seed in range(2 if op == "LSTM" else 1)]
    operands = normal(6, 3, 4), *weights, np.array([6, 1, 4], np.int32), *states
    model, feeds = single(op, *operands, hidden_size=width, direction=direction, outputs=1 + len(states), **attributes)
    model.graph.input[0].CopyFrom(tensor("x0", ["steps", 3, 4]))
    assert_matches_onnx_runtime(model, feeds, feeds | {"x0": normal(9, 3, 4)}, device=device)


def test_padded_convolution_of_one_position(device):
    assert_matches_onnx_runtime(*single("Conv", normal(3, 8, 1), normal(4, 4, 3), pads=[1, 1], group=2), device=device)


def test_attention_with_constant_queries_and_keys(device):
    model = parse("g (float[5, 4] v) => (y) { scores = MatMul(q, k) weights = Softmax(scores) y = MatMul(weights, v) }")
    model.graph.initializer.extend([from_array(normal(3, 8), "q"), from_array(normal(8, 5), "k")])
    assert_matches_onnx_runtime(model, {"v": normal(5, 4)}, device=device)


def test_fourier_transform_of_any_length(device):
    model, _ = single("DFT", normal(2, 1, 2))
    model.graph.input[0].CopyFrom(tensor("x0", [2, "length", 2]))
    compiled = ferrule.compile(model, device=device)
    # The last length is a prime, at which a quadratic algorithm would need 10^10 steps.
    for length in (1, 2, 12, 97, 400, 1024, 100_003):
        x = normal(2, length, 2)
        expected = np.fft.fft(x.astype(np.float64).view(np.complex128), axis=1).view(np.float64)
        assert_allclose(compiled(x)["y0"], expected, rtol=0, atol=1e-6 * np.sqrt(length))


@pytest.mark.parametrize("target", ["x86-64-v3", "host"])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_integer_products_do_not_saturate(target, dtype):
    """Pairs of extreme products overflow the 16-bit sums of instructions before VNNI."""
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    x = random.choice([255, 255, 254, 0], (19, 1027)).astype(np.uint8)
    weights = random.choice([limits.max, limits.max, limits.min], (1027, 53)).astype(dtype)
    model, feeds = single("MatMulInteger", x, Weight(weights), np.uint8(3), Weight(weights[0]))
    expected = (x.astype(np.int64) - 3) @ (weights.astype(np.int64) - weights[0])
    assert_array_equal(ferrule.compile(model, target=target).run(feeds)["y0"], expected)


def test_quantized_convolution(device):
    random = np.random.default_rng(0)
    x, weights = (random.integers(0, 256, shape).astype(np.uint8) for shape in ((2, 6, 9, 8), (4, 3, 3, 3)))
    settings = {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 1]}
    operands = x, Weight(weights), np.uint8(100), np.uint8(130)
    assert_matches_onnx_runtime(*single("ConvInteger", *operands, **settings), tolerance=0, device=device)
    scales, bias = floats([1, 2, 4, 0.5]) / 64, np.array([900, -70, 0, 5], np.int32)
    operands = x, floats(0.25), np.uint8(100), Weight(weights), scales, np.uint8(130), floats(2), np.uint8(128), bias
    assert_matches_onnx_runtime(*single("QLinearConv", *operands, **settings), tolerance=0, device=device)


def test_sizes_that_depend_on_data_may_be_zero(device):
    assert run("NonZero", np.zeros((2, 3), np.float32), device=device).shape == (2, 0)
    assert run("Compress", normal(2, 3), [False, False], axis=0, device=device).shape == (0, 3)
    assert run("Unique", normal(0), device=device).shape == (0,)
    assert run("NonMaxSuppression", normal(1, 0, 4), normal(1, 1, 0), [5], device=device).shape == (0, 3)
