"""Models as ONNX Runtime's quantizer writes them."""

import onnx
import pytest
from onnxruntime import quantization

from small_models import assert_matches_onnx_runtime, parse
from support import normal

NETWORK = """
g (float[batch, 3, 9, 9] x) => (float[batch, 5] y) {
    [first] a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
    [leaky] b = LeakyRelu<alpha = 0.2>(a)
    [second] c = Conv<pads = [1, 1, 1, 1]>(b, w2)
    [gate] d = Sigmoid(c)
    [gated] e = Mul(c, d)
    [residual] f = Add(e, b)
    [joined] g = Concat<axis = 1>(f, b)
    [pooled] h = GlobalAveragePool(g)
    [flat] i = Flatten(h)
    [head] y = Gemm<transB = 1>(i, w3, b3)
}"""
WEIGHTS = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (8, 8, 3, 3), "w3": (5, 16), "b3": (5,)}


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = ({"x": normal(2, 3, 9, 9, seed=seed)} for seed in range(4))

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(("style", "expected_op"), [("QDQ", "DequantizeLinear"), ("QOperator", "QGemm")])
def test_static_quantization(device, tmp_path, style, expected_op, per_channel):
    model = parse(NETWORK)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(normal(*s) / 5, name) for name, s in WEIGHTS.items())
    # With unsigned weights, ONNX Runtime's own products cannot saturate on a processor without VNNI.
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        model,
        tmp_path / "quantized.onnx",
        Samples(),
        quantization.QuantFormat[style],
        per_channel=per_channel,
        activation_type=unsigned,
        weight_type=unsigned,
    )
    quantized = onnx.load(tmp_path / "quantized.onnx")
    assert expected_op in {node.op_type for node in quantized.graph.node}
    assert_matches_onnx_runtime(quantized, {"x": normal(3, 3, 9, 9, seed=9)}, tolerance=2e-2, device=device)
