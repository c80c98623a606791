"""`ferrule.quantize`, with ONNX Runtime as the judge of the files that it writes."""

import numpy as np
import onnx
import onnxruntime
import pytest

import ferrule
from support import difference, mlp, node, normal, onnx_model, tensor


def error_in_onnx_runtime(quantized, model, data):
    """Without its optimizations, which would saturate on some processors."""
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    sessions = (onnxruntime.InferenceSession(each, settings) for each in (quantized, model.SerializeToString()))
    actual, expected = (
        [
            np.concatenate([x.ravel() for x in each])
            for each in zip(*(session.run(None, feeds) for feeds in data), strict=True)
        ]
        for session in sessions
    )
    return max(np.linalg.norm(a - e) / np.linalg.norm(e) for a, e in zip(actual, expected, strict=True))


def rows(count=8, first=0):
    return [{"x": normal(5 + seed % 3, 8, seed=seed)} for seed in range(first, first + count)]


def convolutions(opset):
    nodes = [
        node("Conv", ["x", "w1", "b1"], "stem", pads=[1, 1, 1, 1], strides=[2, 2]),
        node("Relu", ["stem"], "active"),
        node("Conv", ["active", "w2"], "grouped", group=2, dilations=[2, 1]),
        node("Conv", ["grouped", "w3"], "depthwise", group=6, auto_pad="SAME_UPPER"),
        node("GlobalMaxPool", ["depthwise"], "pooled"),
        node("Flatten", ["pooled"], "flat"),
        node("Gemm", ["flat", "w4", "b4"], "y", transB=1, alpha=0.5),
    ]
    shapes = {"w1": (16, 3, 3, 3), "b1": (16,), "w2": (6, 8, 2, 3), "w3": (6, 1, 3, 3), "w4": (5, 6), "b4": (5,)}
    weights = {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    return onnx_model(nodes, [tensor("x", ["n", 3, "h", "w"])], [tensor("y", ["n", 5])], weights, opset)


def test_the_file_is_standard_and_its_error_is_as_reported(mlp_file, tmp_path):
    output = tmp_path / "int8.onnx"
    result = ferrule.quantize(mlp_file, iter(rows()), output=output)
    onnx.checker.check_model(output, full_check=True)
    assert (result.quantized, result.kept_in_float) == (("/product/MatMul", "/logits/MatMul"), ())
    assert output.read_bytes() == result.model
    assert 0 < result.error <= 0.05
    assert error_in_onnx_runtime(output, mlp(), rows()) == pytest.approx(result.error, rel=0.05)


@pytest.mark.parametrize("opset", [11, 21])
def test_convolutions_hold_on_unseen_data(opset):
    data = [{"x": normal(2, 3, 15 + seed % 2, 12, seed=seed)} for seed in range(24)]
    result = ferrule.quantize(convolutions(opset), data[:16])
    assert result.quantized == ("/stem/Conv", "/grouped/Conv", "/y/Gemm")
    assert error_in_onnx_runtime(result.model, convolutions(opset), data[16:]) < 0.03


def test_a_loud_channel_does_not_silence_the_others_and_tables_shrink():
    loudness = np.where(np.arange(64) == 3, 300, 1).astype(np.float32)
    nodes = [
        node("Gather", ["table", "ids"], "x"),
        node("Mul", ["x", "loudness"], "z"),
        node("MatMul", ["z", "w"], "y"),
    ]
    weights = {"table": normal(500, 64), "loudness": loudness, "w": normal(64, 16, seed=1) / loudness[:, None]}
    model = onnx_model(nodes, [tensor("ids", ["n", "t"], np.int64)], [tensor("y", ["n", "t", 16])], weights)
    data = [{"ids": ids} for ids in np.random.default_rng(0).integers(500, size=(8, 2, 30))]
    result = ferrule.quantize(model, data)
    assert not result.kept_in_float
    assert error_in_onnx_runtime(result.model, model, data) < 0.03
    assert len(result.model) < model.ByteSize() / 3


def test_only_the_sensitive_node_stays_in_float():
    """The first product is the small difference of two large numbers."""
    nodes = [node("MatMul", [a, w], b) for a, w, b in (("x", "w0", "a"), ("a", "w1", "b"), ("b", "w2", "y"))]
    weights = {
        "w0": np.vstack([np.eye(8), -np.eye(8)]).astype(np.float32),
        "w1": normal(8, 8),
        "w2": normal(8, 8, seed=1),
    }
    model = onnx_model(nodes, [tensor("x", ["n", 16])], [tensor("y", ["n", 8])], weights)
    data = [{"x": 100 * np.tile(normal(20, 8, seed=seed), 2) + normal(20, 16, seed=seed + 9)} for seed in range(4)]
    result = ferrule.quantize(model, data)
    assert result.kept_in_float == ("/a/MatMul",)
    assert error_in_onnx_runtime(result.model, model, data) <= 0.05
    exact = ferrule.quantize(model, data, max_error=0)
    assert (exact.error, exact.quantized) == (0, ())


def test_a_reduced_range_and_a_generator_that_reuses_its_array():
    def data():
        x = np.empty((5, 8), np.float32)
        for seed in range(4):
            x[:] = normal(5, 8, seed=seed)
            yield {"x": x}

    result = ferrule.quantize(mlp(), data(), reduce_range=True, max_error=1)
    assert result == ferrule.quantize(
        mlp(), [{"x": each["x"].copy()} for each in data()], reduce_range=True, max_error=1
    )
    arrays = map(onnx.numpy_helper.to_array, onnx.load_from_string(result.model).graph.initializer)
    assert max(np.abs(each).max() for each in arrays if each.dtype == np.int8) == 63


def test_mistakes_are_named_and_nothing_is_lost(mlp_file, tmp_path):
    before = mlp_file.read_bytes()
    for source, data, settings, text in [
        (mlp_file, [], {}, "data is empty"),
        (mlp_file, rows()[0], {}, "list of feeds"),
        (mlp_file, [normal(2, 8)], {}, "item 0"),
        (mlp_file, [*rows(2), {"z": normal(2, 8)}], {}, "item 2"),
        (mlp_file, [{"x": np.full((1, 8), np.nan, np.float32)}], {}, "NaN"),
        (mlp_file, rows(), {"max_error": -1}, "max_error"),
        (mlp_file, rows(), {"output": mlp_file}, "overwrite"),
        (mlp_file, rows(), {"output": tmp_path / "absent" / "m.onnx"}, "folder that exists"),
        (tmp_path / "absent.onnx", rows(), {}, "cannot read"),
        (before[:50], rows(), {}, "cannot read"),
        (tmp_path / "model.pt2", rows(), {}, "takes an ONNX model"),
        ("func.func @main() {}", rows(), {}, "takes an ONNX model"),
        (difference(), rows(), {}, "no product"),
        (ferrule.quantize(mlp_file, rows()).model, rows(), {}, "quantized already"),
    ]:
        with pytest.raises(ferrule.Error, match=text):
            ferrule.quantize(source, data, **settings)
    assert mlp_file.read_bytes() == before
