"""Small cases that once gave a wrong result, or ignored what they were asked."""

import numpy as np
import onnx
import pytest

import ferrule
from ferrule import ops
from support import cli, mlp, node, onnx_model, tensor


def result_of(build, x, shape=None):
    graph = ferrule.Graph()
    graph.output("y", build(graph.input("x", shape or list(x.shape), x.dtype)))
    return ferrule.compile(graph)(x)["y"]


def test_results_of_a_loop_share_no_memory(device):
    graph = ferrule.Graph()
    state = graph.state("total", [2])
    (total,), _ = ops.scan(lambda carried, rows: ([carried[0] + rows[0]], []), [state], [graph.input("x", ["n", 2])])
    graph.update(state, total)
    graph.output("a", total)
    graph.output("b", total)
    model, x = ferrule.compile(graph, device=device), np.ones((3, 2), np.float32)
    outputs = model(x)
    outputs["a"][:] = 100
    assert outputs["b"].tolist() == [3, 3]
    outputs["b"][:] = 100
    assert model(x)["a"].tolist() == [6, 6]


def test_bound_params_are_copied_when_the_compile_comes_later():
    weights = np.ones(4, np.float32)
    nodes = [node("Mul", ["x", "w"], "product"), node("ReduceSum", ["product", "axes"], "y")]
    inputs = [tensor("x", [4]), tensor("axes", [1], np.int64)]
    source = onnx_model(nodes, inputs, [tensor("y", [1])], {"w": weights})
    model = ferrule.compile(source, param_bindings={"w": weights})
    assert model.report.specialized_on
    weights[:] = 9
    assert model(np.ones(4, np.float32), np.array([0]))["y"].tolist() == [4]


def test_an_artifact_cannot_be_its_own_constants_file(tmp_path):
    with pytest.raises(ferrule.OptionError, match="names the artifact itself"):
        ferrule.compile(mlp(), constants_file="model.bc").save(tmp_path / "out" / "model.bc")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("key", ["offset", "length"])
def test_external_data_at_a_number_too_large_to_read_is_refused(tmp_path, key):
    weights = np.ones(2, np.float32)
    source = onnx_model([node("Add", ["x", "w"], "y")], [tensor("x", [2])], [tensor("y", [2])], {"w": weights})
    stored = source.graph.initializer[0]
    stored.ClearField("raw_data")
    stored.data_location = onnx.TensorProto.EXTERNAL
    stored.external_data.add(key="location", value="w.bin")
    stored.external_data.add(key=key, value="9" * 20)
    weights.tofile(tmp_path / "w.bin")
    (tmp_path / "model.onnx").write_bytes(source.SerializeToString())
    with pytest.raises(ferrule.ModelError, match="no byte count"):
        ferrule.compile(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("op", "opset", "setting"), [("Clip", 10, np.array(3, np.float32)), ("ReduceMax", 17, np.array([1]))]
)
def test_an_input_of_a_later_opset_is_refused(op, opset, setting):
    inputs, outputs = [tensor("x", [2, 2])], [tensor("y", None)]
    source = onnx_model([node(op, ["x", "setting"], "y")], inputs, outputs, {"setting": setting}, opset)
    with pytest.raises(ferrule.ModelError, match="input 1 is not supported"):
        ferrule.compile(source)


@pytest.mark.parametrize("shape", [[3], ["n"]])
@pytest.mark.parametrize("start", [-(2**63), -5, -4, -3, -2, 2**63 - 1])
def test_a_backward_slice_is_pythons(shape, start):
    x = np.arange(3, dtype=np.float32)
    np.testing.assert_array_equal(result_of(lambda value: value[start::-1], x, shape), x[start::-1], strict=True)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: ops.pad(x, 0, 1, 0, 300), "cannot be given exactly as u8"),
        (lambda x: ops.argmax(x[:0], 0), "an empty axis"),
        (lambda x: x[True], "a subscript holds integers"),
        (lambda x: ops.attention(*[ops.cast(x[None], "f32")] * 3, soft_cap=np.inf), "must be finite"),
    ],
)
def test_the_builder_refuses_what_has_no_right_result(build, message):
    with pytest.raises(ferrule.ModelError, match=message):
        result_of(build, np.ones(2, np.uint8))


def test_a_mean_of_narrow_integers_does_not_wrap():
    x = np.full((1, 1, 16, 16), 200, np.uint8)
    for mean in ops.mean, lambda x: ops.average_pool(x, [16, 16]), lambda x: ops.adaptive_average_pool(x, [1, 1]):
        assert result_of(mean, x).item() == 200


def test_errors_print_shapes_without_quotes():
    with pytest.raises(ferrule.ModelError, match=r"to \[n, 3\]"):
        ops.broadcast_to(ferrule.Graph().input("x", [2]), ["n", 3])


def test_verify_checks_the_next_state(device):
    graph = ferrule.Graph()
    state = graph.state("last", [2])
    graph.update(state, ops.log(graph.input("x", [2])) + 1)
    graph.output("y", state)
    assert ferrule.verify(graph, {"x": np.ones(2, np.float32)}, device=device).verdict == "agrees"
    result = ferrule.verify(graph, {"x": -np.ones(2, np.float32)}, device=device)
    assert result.verdict == "nan"
    assert result.node.startswith("log")


def test_flags_that_would_do_nothing_are_refused(mlp_file, tmp_path):
    artifact = tmp_path / "model.bc"
    cli("compile", mlp_file, "-o", artifact)
    assert "--level" in cli("inspect", artifact, "--level", "code", status=2).stderr
    assert "compiled with" in cli("run", artifact, "--precision", "f16", status=2).stderr
    cli("run", artifact, "--precision", "f32", "--threads", "1", "--effort", "2")
    assert "--dim" in cli("inspect", artifact, "--dim", "batch=2", status=2).stderr
    assert "--level" in cli("inspect", mlp_file, "--html", tmp_path / "page.html", "--level", "mir", status=2).stderr
    assert "--constants-dir" in cli("run", mlp_file, "--constants-dir", tmp_path, status=2).stderr


def test_an_artifact_does_not_replace_its_model(mlp_file):
    before = mlp_file.read_bytes()
    assert ".so or .bc" in cli("compile", mlp_file, "-o", mlp_file, status=1).stderr
    assert mlp_file.read_bytes() == before
