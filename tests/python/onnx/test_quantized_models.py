"""Models as ONNX Runtime's quantizer and optimizer write them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import ferrule
from small_models import Weight, assert_matches_onnx_runtime, parse, single
from support import assert_close, normal, reference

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


def with_weights(text, shapes, opset=21):
    model = parse(text, opset)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(normal(*shape) / 5, name) for name, shape in shapes.items() if name in text
    )
    return model


def ops_in(model):
    return {node.op_type for node in model.graph.node}


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = ({"x": normal(2, 3, 9, 9, seed=seed)} for seed in range(4))

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(("style", "expected_op"), [("QDQ", "DequantizeLinear"), ("QOperator", "QGemm")])
def test_static_quantization(device, tmp_path, style, expected_op, per_channel):
    model = with_weights(NETWORK, WEIGHTS)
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
    assert expected_op in ops_in(quantized)
    assert_matches_onnx_runtime(quantized, {"x": normal(3, 3, 9, 9, seed=9)}, tolerance=2e-2, device=device)


POOLS = """
g (float[batch, 3, 9, 9] x) => (float[batch, 5] y) {
    [first] a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
    [relu] b = Relu(a)
    [largest] c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
    [second] d = Conv<pads = [1, 1, 1, 1]>(c, w2)
    [hard] e = HardSigmoid<alpha = 0.3>(d)
    [mean] f = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 0, 0], strides = [4, 1], ceil_mode = 0>(e)
    [flat] g = Flatten(f)
    [head] h = Gemm<transB = 1>(g, w4, b3)
    [leaky] i = LeakyRelu<alpha = 0.2>(h)
    mask = Constant<value = bool[5] {1, 0, 1, 1, 0}>()
    [other] k = Sigmoid(i)
    [choice] j = Where(mask, i, k)
    [chances] y = Softmax(j)
}"""


def optimized(model, level, folder):
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
    settings.optimized_model_filepath = str(folder / "optimized.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), settings)
    return onnx.load(folder / "optimized.onnx")


def test_the_optimizer_fuses_activations(tmp_path, device):
    model = with_weights(POOLS, WEIGHTS | {"w4": (5, 24)})
    fused = optimized(model, "EXTENDED", tmp_path)
    assert ops_in(fused) >= {"FusedConv", "FusedGemm"}
    assert_matches_onnx_runtime(fused, {"x": normal(3, 3, 9, 9)}, device=device)


def test_a_layout_for_one_processor_is_refused():
    model, _ = single("com.microsoft.nchwc::ReorderInput", normal(1, 16, 2, 2))
    with pytest.raises(ferrule.ModelError, match="ORT_ENABLE_EXTENDED"):
        ferrule.compile(model)


def test_quantized_pools_and_softmax(tmp_path, device):
    model = with_weights(POOLS, WEIGHTS | {"w4": (5, 24)})
    unsigned = dict.fromkeys(["activation_type", "weight_type"], quantization.QuantType.QUInt8)
    style = quantization.QuantFormat.QOperator
    quantization.quantize_static(
        model,
        tmp_path / "quantized.onnx",
        Samples(),
        style,
        **unsigned,
        extra_options={"ForceQuantizeNoInputCheck": True},
    )
    quantized = onnx.load(tmp_path / "quantized.onnx")
    assert ops_in(quantized) >= {"QLinearAveragePool", "QLinearSoftmax", "QLinearWhere"}
    for each in (quantized, optimized(quantized, "ALL", tmp_path)):
        assert_matches_onnx_runtime(each, {"x": normal(3, 3, 9, 9, seed=9)}, tolerance=1e-2, device=device)


RECURRENT = """
g (float[steps, batch, 6] x) => (float[steps, 2, batch, 4] y) {
    y = LSTM<hidden_size = 4, direction = "bidirectional">(x, w, r, b)
}"""
ENCODER = """
g (int32[batch, n] ids, int32[batch, n] mask) => (float[batch, n, 8] y) {
    kinds = Sub(mask, mask)
    x, lengths = com.microsoft.EmbedLayerNormalization(ids, kinds, words, places, segments, gain, shift, mask)
    y = com.microsoft.Attention<num_heads = 2>(x, projection, offsets, lengths)
}"""
LAYER_WEIGHTS = {"w": (2, 16, 6), "r": (2, 16, 4), "b": (2, 32)}
ENCODER_WEIGHTS = {"words": (9, 8), "places": (5, 8), "segments": (2, 8), "gain": (8,), "shift": (8,)}
ENCODER_WEIGHTS |= {"projection": (8, 24), "offsets": (24,)}
TOKENS = {"ids": np.int32([[1, 8, 3], [4, 0, 0]]), "mask": np.int32([[1, 1, 1], [1, 1, 0]])}


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("text", "weights", "feeds", "expected_ops"),
    [
        (RECURRENT, LAYER_WEIGHTS, {"x": normal(5, 2, 6)}, {"DynamicQuantizeLSTM"}),
        (ENCODER, ENCODER_WEIGHTS, TOKENS, {"QAttention", "QEmbedLayerNormalization"}),
    ],
    ids=["lstm", "encoder"],
)
def test_dynamic_quantization(tmp_path, text, weights, feeds, expected_ops, per_channel, device):
    # With 7 bits, ONNX Runtime's own products cannot saturate on a processor without VNNI.
    settings = {"per_channel": per_channel, "reduce_range": True, "extra_options": {"DefaultTensorType": 1}}
    quantization.quantize_dynamic(with_weights(text, weights), tmp_path / "quantized.onnx", **settings)
    quantized = onnx.load(tmp_path / "quantized.onnx")
    assert ops_in(quantized) >= expected_ops
    # In an LSTM, a hidden state that rounds to the next code moves the later ones by 2e-4.
    assert_matches_onnx_runtime(quantized, feeds, tolerance=1e-3 if text is RECURRENT else 1e-4, device=device)


@pytest.mark.parametrize("is_symmetric", [False, True])
def test_an_embedding_in_four_bits(is_symmetric, device):
    text = "g (int64[batch, n] ids) => (float[batch, n, 48] y) { y = Gather(table, ids) }"
    settings = {"block_size": 32, "is_symmetric": is_symmetric, "op_types_to_quantize": ("Gather",)}
    quantizer = MatMulNBitsQuantizer(with_weights(text, {"table": (7, 48)}), **settings)
    quantizer.process()
    assert ops_in(quantizer.model.model) == {"GatherBlockQuantized"}
    assert_matches_onnx_runtime(quantizer.model.model, {"ids": np.int64([[6, 0], [-2, 3]])}, device=device)


@pytest.mark.parametrize(("bits", "has_zero_points"), [(2, False), (4, True), (8, True)])
def test_an_embedding_packed_in_bytes(bits, has_zero_points, device):
    codes = np.random.default_rng(0).integers(0, 256, (5, 96 * bits // 8), np.uint8)
    zero_points = Weight(codes[:, : (3 * bits + 7) // 8]) if has_zero_points else None
    operands = Weight(codes), np.int32([4, 1, 7, -1]), Weight(normal(5, 3)), zero_points
    model, feeds = single("com.microsoft::GatherBlockQuantized", *operands, bits=bits, block_size=32)
    assert_matches_onnx_runtime(model, feeds, device=device)


# ONNX Runtime runs these only on a GPU, so they are compared with the ops that its optimizer makes them from.
NORMALIZED = """
    planes = Transpose<perm = [0, 3, 1, 2]>(x)
    normal = GroupNormalization<num_groups = 2>(planes, v, v)
    back = Transpose<perm = [0, 2, 3, 1]>(normal)
    gate = Sigmoid(back)
    y = Mul(back, gate)"""
CONVOLVED = """
    planes = Transpose<perm = [0, 3, 1, 2]>(a)
    kernels = Transpose<perm = [0, 3, 1, 2]>(k)
    mixed = Conv<pads = [1, 0, 0, 1]>(planes, kernels, v)
    y = Transpose<perm = [0, 2, 3, 1]>(mixed)"""


@pytest.mark.parametrize(
    ("fused", "plain"),
    [
        ("GroupNorm<groups = 2, activation = 1>(a, v, v)", "x = Identity(a)" + NORMALIZED),
        ("SkipGroupNorm<groups = 2, activation = 1>(a, v, v, a, v)", "x = Sum(a, a, v)" + NORMALIZED),
        ("NhwcConv<pads = [1, 0, 0, 1]>(a, k, v)", CONVOLVED),
        ("BiasAdd(rows, v, rows)", "y = Sum(rows, v, rows)"),
        (
            "BiasSplitGelu(rows, v)",
            "s = Add(rows, v) l, r = Split<axis = 2, num_outputs = 2>(s) g = Gelu(r) y = Mul(l, g)",
        ),
        ("GemmFastGelu(rows, m, v)", 'p = MatMul(rows, m) s = Add(p, v) y = Gelu<approximate = "tanh">(s)'),
    ],
    ids=lambda text: text[:12].strip(),
)
def test_a_fusion_for_gpus(fused, plain, device):
    shapes = {"a": (2, 3, 3, 4), "rows": (2, 3, 4), "v": (4,), "k": (4, 2, 2, 4), "m": (4, 4)}
    inputs = ", ".join(f"float{list(shape)} {name}" for name, shape in shapes.items())
    feeds = {name: normal(*shape, seed=len(shape)) for name, shape in shapes.items()}
    ours, theirs = (
        parse(f"g ({inputs}) => (float[] y) {{ {body} }}") for body in (f"y = com.microsoft.{fused}", plain)
    )
    assert_close(ferrule.compile(ours, device=device).run(feeds), reference(theirs, feeds))
