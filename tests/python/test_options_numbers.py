"""Precision policies, scaled formats, random numbers, and what may be assumed or proved about values."""

import re

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

import ferrule
from ferrule import ops
from networks import BERT_FEEDS, bert_layer, graph_of
from support import CUDA, assert_close, has_gpu, kernel_kinds, mlp, node, normal, onnx_model, reference, tensor

FEEDS = {"x": normal(5, 8)}


def class_types(**options):
    """The stored types of a product, a reduction, an elementwise op and a concatenation."""

    def each_class(x):
        product = x @ x.graph.constant(normal(8, 8))
        elementwise = ops.exp(product - ops.sum(product, 0))
        joined = ops.concat([elementwise, x], 0)
        return joined[::2] + joined[1::2]

    layout = ferrule.reflect(graph_of(each_class, x=[8, 8]), "lir", fusion_opts={"skip_fusion": True}, **options)
    types = {each.name.rsplit("_", 1)[0]: each.dtype.name for each in layout.temporaries}
    return {name: types[name] for name in ("matmul", "sum", "exp", "concat")}


@pytest.mark.parametrize("target", [{}, CUDA], ids=["cpu", "cuda"])
def test_policy(target):
    f32, f16, bf16 = "float32", "float16", "bfloat16"
    presets = {
        "always_f32": (f32, f32, f32),
        "always_f16": (f16, f16, f16),
        "auto_mixed": (f16, f32, f16),
        "auto_mixed_bf16": (bf16, f32, bf16),
        "auto_mixed_conservative": (f16, f32, f32),
    }
    for preset, expected in presets.items():
        types = class_types(policy=preset, **target)
        assert (types["matmul"], types["sum"], types["exp"]) == expected, preset
        assert types["concat"] == expected[2]
    assert class_types(precision="f16", **target) == class_types(policy="auto_mixed", **target)
    assert class_types(precision="f16", policy={"movement": "f32"}, **target)["concat"] == f32
    assert class_types(policy={"ops": {"exp": "bf16"}}, **target) == {
        "matmul": f32,
        "sum": f32,
        "exp": bf16,
        "concat": f32,
    }


def test_a_node_can_keep_f32_in_a_half_model(device):
    model = mlp()
    exact = reference(model, FEEDS)
    pinned = ferrule.compile(model, device=device, precision="f16", policy={"nodes": {"/product/MatMul": "f32"}}).run(
        FEEDS
    )
    np.testing.assert_allclose(pinned["hidden"], exact["hidden"], rtol=1e-5, atol=1e-5)
    assert 1e-6 < np.abs(pinned["probabilities"] - exact["probabilities"]).max() < 1e-2
    with pytest.raises(ferrule.OptionError, match=r"Did you mean '/product/MatMul'"):
        ferrule.compile(model, policy={"nodes": {"/product/Matmul": "f32"}})


@pytest.mark.parametrize(
    "policy",
    ["always_f16", "auto_mixed_conservative", {"preset": "auto_mixed_bf16", "ops": {"attention": "f32"}}],
    ids=str,
)
def test_policies_keep_a_transformer_close(policy, device):
    verdict = ferrule.verify(bert_layer(), BERT_FEEDS, device=device, policy=policy)
    assert verdict
    assert verdict.error > 1e-5


def test_tf32():
    for target in ("sm_80", "sm_90"):
        assert "TensorCores" in ferrule._inspect(mlp(), "code", device="cuda", target=target, precision="tf32")
    assert "TensorCores" not in ferrule._inspect(mlp(), "code", **CUDA)
    with pytest.raises(ferrule.OptionError, match=r"tf32.*cuda"):
        ferrule.compile(mlp(), precision="tf32")


@pytest.mark.skipif(not has_gpu(), reason="no CUDA device")
def test_tf32_rounds_only_the_operands():
    a, b = normal(200, 300), normal(300, 100, seed=1)
    product = ferrule.compile(graph_of(lambda a, b: a @ b, a=a.shape, b=b.shape), device="cuda", precision="tf32")(
        a, b
    )["y"]
    assert 1e-5 < np.linalg.norm(product - a @ b) / np.linalg.norm(a @ b) < 2e-3


NAMED = {
    "f8e4m3": ml_dtypes.float8_e4m3fn,
    "f8e5m2": ml_dtypes.float8_e5m2,
    "f8e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "f8e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "f6e2m3": ml_dtypes.float6_e2m3fn,
    "f6e3m2": ml_dtypes.float6_e3m2fn,
    "f4e2m1": ml_dtypes.float4_e2m1fn,
}
CUSTOM = ["f2e1m0", "f4e3m0", "f5e2m2", "f8e1m6", "f8e7m0"]


def magnitudes(name):
    """Each code's value, in the order of the codes."""
    if name == "int8":
        return np.arange(128.0)
    if name in NAMED:
        values = np.arange(2 ** (int(name[1]) - 1), dtype=np.uint8).view(NAMED[name]).astype(np.float64)
        return values[np.isfinite(values)]
    exponent_bits, mantissa_bits = int(name[3]), int(name[5])
    field, fraction = np.divmod(np.arange(2 ** (exponent_bits + mantissa_bits)) / 2**mantissa_bits, 1)
    return (fraction + (field > 0)) * 2.0 ** (np.maximum(field, 1) - 2 ** (exponent_bits - 1) + 1)


def rounded(x, name):
    values = magnitudes(name)
    x = np.clip(x, -values[-1], values[-1]).astype(np.float32)
    if name in NAMED:
        return x.astype(NAMED[name]).astype(np.float32)
    above = np.searchsorted(values, np.abs(x)).clip(1)
    up, down = values[above] - np.abs(x), np.abs(x) - values[above - 1]
    return (np.sign(x) * values[above - ((down < up) | ((down == up) & (above % 2 == 1)))]).astype(np.float32)


@pytest.mark.parametrize("layout", ["per_tensor", "mx"])
@pytest.mark.parametrize("name", [*NAMED, "int8", *CUSTOM])
def test_every_code_and_every_tie(name, layout, device):
    values = magnitudes(name).astype(np.float32)
    ties = (values[1:] + values[:-1]) / 2
    points = np.concatenate([values, ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, np.float32(np.inf))])
    points = np.concatenate([points, -points])
    # The largest value in each row makes every scale 1.
    x = np.stack([points, np.full_like(points, values[-1])], axis=1)
    graph = graph_of(lambda x: x @ x.graph.constant(np.array([[448], [0]], np.float32)), x=x.shape)
    model = ferrule.compile(
        graph, device=device, scaled_quant={"lhs_format": name, "rhs_format": "f8e4m3", "layout": layout}
    )
    np.testing.assert_array_equal(model(x)["y"][:, 0], rounded(points, name) * 448)


def fake_quantized(x, name, layout):
    """Along the last axis."""
    largest = np.float32(magnitudes(name)[-1])

    def scale_of(block, axis, top=largest):
        most = np.abs(block).max(axis, keepdims=True)
        return np.where(most == 0, np.float32(1), most / top)

    if layout in ("per_tensor", "per_row"):
        scale = scale_of(x, None if layout == "per_tensor" else -1)
        return rounded(x / scale, name) * scale
    size, whole, pieces = 32 if layout == "mx" else 16, scale_of(x, None, largest * 448), []
    for block in np.split(x, range(size, x.shape[-1], size), -1):
        scale = scale_of(block, -1)
        scale = 2 ** np.ceil(np.log2(scale)) if layout == "mx" else rounded(scale / whole, "f8e4m3") * whole
        pieces.append(rounded(block / scale, name) * scale)
    return np.concatenate(pieces, -1)


@pytest.mark.parametrize("layout", ["per_tensor", "per_row", "mx", "nvfp4"])
@pytest.mark.parametrize("name", ["f8e4m3", "f4e2m1", "int8", "f5e2m2"])
def test_scaled_quant(name, layout, device):
    x, w = normal(2, 3, 70) * np.linspace(0.1, 9, 70, dtype=np.float32), normal(70, 12, seed=1)
    x[0, 1] = 0
    graph = graph_of(lambda x: x @ x.graph.constant(w), x=["batch", 3, 70])
    model = ferrule.compile(graph, device=device, scaled_quant={"format": name, "layout": layout})
    expected = fake_quantized(x, name, layout) @ fake_quantized(w.T, name, layout).T
    # FP8 tensor cores keep fewer bits in their sums than f32 has.
    tolerance = 1e-3 if (device, name) == ("cuda", "f8e4m3") else 1e-5
    assert (
        np.linalg.norm(model(x)["y"] - expected)
        < tolerance * np.linalg.norm(expected)
        < np.linalg.norm(x @ w - expected)
    )
    x[1, 1, 1] = np.nan
    assert np.isnan(model(x)["y"][1, 1]).all()


@pytest.mark.parametrize("layout", ["per_tensor", "per_row", "mx", "nvfp4"])
@pytest.mark.parametrize("name", ["f8e4m3", "f8e5m2", "int8", "f8e7m0"])
def test_codes_and_scales_survive_half_precision(name, layout, device):
    """The norm makes the compiler store the product of the codes before its scales are applied."""
    x, w = normal(4, 64) * 1e-2, normal(64, 32, seed=1)
    graph = graph_of(lambda x: ops.rms_norm(x @ x.graph.constant(w), 0), x=x.shape)
    model = ferrule.compile(graph, device=device, precision="f16", scaled_quant={"format": name, "layout": layout})
    product = fake_quantized(x, name, layout) @ fake_quantized(w.T, name, layout).T
    assert_close(model(x), {"y": product / np.sqrt((product**2).mean(-1, keepdims=True))}, 1e-2)


@pytest.mark.parametrize(("name", "instruction"), [("f8e4m3", "f32.e4m3.e4m3"), ("int8", "s32.u8.s8")])
@pytest.mark.parametrize("layout", ["per_tensor", "per_row"])
def test_byte_formats_reach_the_matrix_instructions(name, instruction, layout):
    assert instruction in ferrule._inspect(mlp(), "code", **CUDA, scaled_quant={"format": name, "layout": layout})


def draws(op, **attributes):
    return onnx_model([node(op, [], "y", shape=[5, 41], **attributes)], [], [tensor("y", [5, 41])])


def test_rng(device):
    def two_runs(**rng):
        model = ferrule.compile(draws("RandomUniform", low=1.0, high=2.0), device=device, rng=rng)
        first, second = model()["y"], model()["y"]
        model.reset()
        np.testing.assert_array_equal(model()["y"], first)
        return np.stack([first, second])

    default = two_runs()
    assert (default[0] != default[1]).all()
    np.testing.assert_array_equal(two_runs(backend="philox", seed=42), default)
    assert (two_runs(seed=2**31) != two_runs(seed=2**31 + 1)).mean() > 0.99
    assert not two_runs(backend="zero").any()


DROPOUT = onnx_model(
    [node("Dropout", ["x", "ratio", "training"], "y", seed=5)],
    [],
    [tensor("y", [99])],
    {"x": normal(99), "ratio": np.array(0.3, np.float32), "training": np.array(True)},
)


@pytest.mark.parametrize(
    "model",
    [draws("RandomUniform", seed=7.0, low=-3.0), draws("RandomNormal", seed=0.0, mean=1.0, scale=2.0), DROPOUT],
    ids=["uniform", "normal", "dropout"],
)
def test_the_ort_backend_gives_onnx_runtimes_stream(model, device):
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    compiled = ferrule.compile(model, device=device, rng="ort")
    for _ in range(3):
        assert_close(compiled(), {"y": session.run(None, {})[0]}, 1e-6)


ODD = np.array([np.nan, np.inf, 2], np.float32)


def test_no_nan(device):
    graph = graph_of(lambda x: (x - x) + 0 * x + ops.cast(x != x, "f32"), x=[3])
    assert np.isnan(ferrule.compile(graph, device=device)(ODD)["y"]).tolist() == [True, True, False]
    assert ferrule.compile(graph, device=device, no_nan=True)(ODD)["y"].tolist() == [0, 0, 0]


def test_all_finite(device):
    graph = graph_of(lambda x: abs(x) == np.inf, x=[3])
    assert ferrule.compile(graph, device=device, no_nan=True)(ODD)["y"].tolist() == [False, True, False]
    assert not ferrule.compile(graph, device=device, all_finite=True)(ODD)["y"].any()


def test_masks_are_exempt_from_assumptions(device):
    graph = graph_of(lambda x, mask: ops.attention(x, x, x, mask=mask), x=[4, 8], mask=[4, 4])
    feeds = {"x": normal(4, 8), "mask": np.triu(np.full((4, 4), -np.inf, np.float32))}
    result = ferrule.compile(graph, device=device, all_finite=True).run(feeds)
    assert not result["y"][0].any()
    assert_close(result, ferrule._interpret(graph, feeds))
    assert kernel_kinds(graph, all_finite=True) == kernel_kinds(graph)


@pytest.mark.parametrize(
    ("function", "culprit", "kind"),
    [
        (lambda x: ops.log(-ops.exp(x) - 1) + 1, "log", "nan"),
        (lambda x: ops.sqrt(ops.tanh(x) - 2), "sqrt", "nan"),
        (lambda x: x / x.graph.constant(np.arange(4, dtype=np.float32)), "div", "infinity"),
        (lambda x: ops.exp(ops.relu(x) + 100) * 2, "exp", "overflow"),
        (lambda x: ops.cast(ops.sum(x * x + 2e4), "f16"), "cast", "overflow"),
        (lambda x: x @ x.graph.constant(np.diag([1, 2, 3, 1e5]), "f32"), "matmul", "overflow"),
    ],
)
def test_lint_numerics(function, culprit, kind, capfd):
    graph = graph_of(function, x=[4])
    assert ferrule.compile(graph, precision="f16").report.findings == ()
    (finding,) = ferrule.compile(graph, precision="f16", lint_numerics=True).report.findings
    assert (re.sub(r"_\d+", "", finding.node), finding.kind) == (culprit, kind)
    assert finding.node in capfd.readouterr().err


def test_masks_and_possible_faults_are_no_findings():
    def suspicious(x):
        masked = ops.where(x > 0, x, -np.inf) + ops.cast(ops.cast(x.graph.scalar(-3e38), "f16"), "f32")
        return ops.log(x) / x + ops.softmax(masked + ops.log(x.graph.constant([1, 0, 1, 1], "f32")))

    for graph in (bert_layer(), graph_of(suspicious, x=[4])):
        assert ferrule.compile(graph, precision="f16", lint_numerics=True).report.findings == ()


def test_int8_is_scaled_by_rows_unless_told_otherwise(device):
    """Transformers have tokens whose activations are far larger than the others'."""
    x, weights = normal(8, 64) * np.float32([[100], *[[1]] * 7]), normal(64, 32, seed=1)
    graph = graph_of(lambda x: x @ x.graph.constant(weights), x=["rows", 64])

    def error(scaled_quant):
        y = ferrule.compile(graph, device=device, scaled_quant=scaled_quant)(x)["y"]
        return np.linalg.norm((y - x @ weights)[1:]) / np.linalg.norm((x @ weights)[1:])

    assert error("int8") == error({"lhs_format": "int8", "rhs_format": "int8"}) < 0.02
    assert error({"format": "int8", "layout": "per_tensor"}) > 0.2
    assert ferrule.CompileOptions(scaled_quant="f8e4m3").scaled_quant["layout"] == "per_tensor"
