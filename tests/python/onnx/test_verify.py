"""`verify` names the first node at fault."""

import json

import numpy as np
import onnx

import ferrule
from small_models import floats, parse, single
from support import cli, mlp, normal

LOGARITHM = "g (float[3] x) => (y) { a = Neg(x) b = Log(a) y = Tanh(b) }"


def test_agreement(device):
    result = ferrule.verify(mlp(), {"x": normal(5, 8)}, device=device)
    assert result
    assert (result.verdict, result.node) == ("agrees", "")
    assert 0 < result.error < 1e-6


def test_models_with_host_ops_state_or_deciding_inputs(device):
    for model, feeds in (
        single("TopK", normal(9), [3], outputs=2),
        single("RandomNormalLike", normal(9)),
        single("ReduceSum", normal(2, 3), [1]),
    ):
        assert ferrule.verify(model, feeds, device=device)


def test_first_nan(device):
    result = ferrule.verify(parse(LOGARITHM), {"x": floats([-1, 2, -3])}, device=device)
    assert not result
    assert (result.verdict, result.node) == ("nan", "Log:b")


def test_first_difference(device):
    """The reference sums in f64, so it keeps the small terms that f32 loses between the large ones."""
    model = parse("g (float[n] x) => (y) { a = Neg(x) b = ReduceSum(a) y = Abs(b) }")
    terms = np.random.default_rng(0).permutation([1e9, 1, -1e9] * 256)
    result = ferrule.verify(model, {"x": floats(terms)}, device=device)
    assert (result.verdict, result.node) == ("differs", "ReduceSum:b")
    assert result.error > result.tolerance


def test_first_overflow_in_half_precision(device):
    model = parse("g (float16[2] x) => (y) { a = Neg(x) b = Mul(a, x) y = Sub(b, x) }")
    result = ferrule.verify(model, {"x": np.array([1, 300], np.float16)}, device=device)
    assert (result.verdict, result.node) == ("overflow", "Mul:b")


def test_infinite_mask_is_no_overflow(device):
    model = parse("g (float16[2] x, float16[2] mask) => (y) { y = Add(x, mask) }")
    assert ferrule.verify(
        model, {"x": np.ones(2, np.float16), "mask": np.array([0, -np.inf], np.float16)}, device=device
    )


def test_overflow_of_an_f32_model_at_a_lower_precision(device):
    model = parse("g (float[9, 16] x, float[16, 16] w) => (y) { a = MatMul(x, w) b = MatMul(a, w) y = Tanh(b) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(1e5 * normal(16, 16), "w"))
    assert ferrule.verify(model, {"x": normal(9, 16)}, device=device)
    result = ferrule.verify(model, {"x": normal(9, 16)}, device=device, precision="f16")
    assert (result.verdict, result.node) == ("overflow", "MatMul:a")


def test_command(tmp_path, mlp_file):
    assert "agrees" in cli("verify", mlp_file, "--dim", "batch=3").stdout
    onnx.save(parse(LOGARITHM), tmp_path / "log.onnx")
    np.save(tmp_path / "x.npy", floats([1, 2, 3]))
    result = cli("verify", tmp_path / "log.onnx", "-i", f"x={tmp_path / 'x.npy'}", "--json", status=1)
    assert "Log:b is the first node that gives NaN" in result.stderr
    assert json.loads(result.stdout)["node"] == "Log:b"
