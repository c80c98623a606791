"""The same code runs on `onnxruntime.InferenceSession` and on Ferrule's, and sees the same."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import ferrule
from support import difference, has_gpu, mlp, node, normal, onnx_model, tensor

META = ("producer_name", "graph_name", "graph_description", "domain", "description", "version", "custom_metadata_map")


def described(session):
    lists = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    metadata = [getattr(session.get_modelmeta(), name) for name in META]
    return [[(arg.name, arg.type, arg.shape) for arg in args] for args in lists], metadata, session.get_providers()


def both(source, *arguments):
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    kinds = ferrule.InferenceSession, onnxruntime.InferenceSession
    ours, theirs = (kind(source, *arguments, providers=["CPUExecutionProvider"]) for kind in kinds)
    assert described(ours) == described(theirs)
    return ours, theirs


def assert_same_results(sessions, names, feeds):
    ours, theirs = (session.run(names, feeds) for session in sessions)
    assert type(ours) is list
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)


def test_results_are_lists_in_the_order_asked_for(mlp_file):
    sessions, x = both(mlp_file), normal(3, 8)
    for names in None, [], ["hidden"], ["hidden", "probabilities", "hidden"]:
        assert_same_results(sessions, names, {"x": x})
    for value in x.tolist(), onnxruntime.OrtValue.ortvalue_from_numpy(x), np.asfortranarray(x):
        assert_same_results(sessions, None, {"x": value})


def test_a_text_model_with_metadata_and_loosely_declared_outputs():
    nodes = [
        node("Gather", ["table", "ids"], "tokens"),
        node("ArgMax", ["tokens"], "best", axis=2, keepdims=0),
        node("Cast", ["tokens"], "half", to=onnx.TensorProto.FLOAT16),
        node("Not", ["flag"], "other"),
    ]
    inputs = [tensor("ids", ["batch", "length"], np.int64), tensor("flag", [None], bool)]
    outputs = [tensor("tokens", ["batch", "length", "width"]), tensor("best", None, np.int64)]
    outputs += [tensor("half", [None, None, None], np.float16), tensor("other", [None], bool)]
    model = onnx_model(nodes, inputs, outputs, {"table": normal(10, 4)})
    model.producer_name, model.domain, model.doc_string, model.graph.doc_string = "me", "org.example", "Täxt", "graph"
    model.model_version = 300
    helper.set_model_props(model, {"labels": "a,b", "empty": ""})
    assert_same_results(both(model), None, {"ids": [[1, 2, 3]], "flag": np.array([True])})


def test_a_vision_model_with_an_initializer_that_may_be_fed():
    nodes = [node("Conv", ["pixels", "w", "b"], "c"), node("GlobalMaxPool", ["c"], "y")]
    inputs = [tensor("pixels", ["n", 3, "h", "w"]), tensor("b", [4])]
    sessions = both(onnx_model(nodes, inputs, [tensor("y", ["n", 4, 1, 1])], {"w": normal(4, 3, 3, 3), "b": normal(4)}))
    for extra in {}, {"b": normal(4, seed=1)}, {"b": normal(4, seed=2)}, {}:
        assert_same_results(sessions, None, {"pixels": normal(2, 3, 6, 5)} | extra)


def test_the_session_options_of_onnx_runtime():
    model = difference()
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[1].denotation = "DATA_FEATURE"
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    settings.add_free_dimension_override_by_name("rows", 2)
    settings.add_free_dimension_override_by_name("of another model", 7)
    settings.add_free_dimension_override_by_denotation("DATA_FEATURE", 3)
    ours, _ = sessions = both(model, settings)
    assert_same_results(sessions, None, {"a": normal(2, 3), "b": normal(2, 3, seed=1)})
    assert ours.model._origin.options.threads == 1
    with pytest.raises(ferrule.InputError):
        ours.run(None, {"a": normal(4, 3), "b": normal(4, 3)})


def test_its_own_session_options_and_compile_options(mlp_file):
    settings = ferrule.SessionOptions()
    settings.add_free_dimension_override_by_name("batch", 2)
    session = ferrule.InferenceSession(str(mlp_file), settings, precision="bf16")
    assert session.get_inputs()[0].shape == [2, 8]
    assert session.model.metadata["options"]["precision"] == "bf16"


@pytest.mark.skipif(has_gpu(), reason="the GPU would be used")
def test_providers_that_cannot_be_used_give_way_with_a_warning(mlp_file):
    providers = ["CoreMLExecutionProvider", ("CUDAExecutionProvider", {"device_id": 1}), "CPUExecutionProvider"]
    with pytest.warns(UserWarning, match="CoreML|cuda:1") as caught:
        session = ferrule.InferenceSession(mlp_file, providers=providers)
    assert len(caught) == 2
    assert session.get_providers() == ["CPUExecutionProvider"]
    with pytest.raises(ferrule.DeviceError):
        ferrule.InferenceSession(mlp_file, providers=["CPUExecutionProvider"], device="cuda")


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_the_gpu_provider(mlp_file, device):
    provider = f"{device.upper()}ExecutionProvider"
    session = ferrule.InferenceSession(mlp_file, providers=[provider])
    assert session.get_providers()[0] == provider
    assert_same_results((session, both(mlp_file)[1]), None, {"x": normal(3, 8)})


def test_mistakes_are_named(mlp_file):
    session = ferrule.InferenceSession(mlp_file)
    for names, feeds, text in [
        (["absent"], {"x": normal(1, 8)}, "no output 'absent'"),
        (None, {}, "'x'"),
        (None, {"x": [[1], [2, 3]]}, "makes no tensor"),
        (None, {"x": np.zeros((1, 8))}, "f64"),
    ]:
        with pytest.raises(ferrule.InputError, match=text):
            session.run(names, feeds)
    settings = onnxruntime.SessionOptions()
    settings.enable_profiling = True
    with pytest.raises(ferrule.OptionError, match="enable_profiling"):
        ferrule.InferenceSession(mlp_file, settings)
    with pytest.raises(ferrule.OptionError, match="not list"):
        ferrule.InferenceSession(mlp_file, ["CPUExecutionProvider"])
    for source in mlp().SerializeToString()[:50], b"", "absent.onnx":
        with pytest.raises(ferrule.ModelError):
            ferrule.InferenceSession(source)


def test_a_fed_initializer_never_runs_another_models_weights(tmp_path):
    def save(scale):
        nodes = [node("Mul", ["x", "w"], "m"), node("Add", ["m", "b"], "y")]
        weights = {"w": np.full(2, scale, np.float32), "b": normal(2)}
        onnx.save(
            onnx_model(nodes, [tensor("x", [2]), tensor("b", [2])], [tensor("y", [2])], weights), tmp_path / "new"
        )
        return (tmp_path / "new").replace(tmp_path / "model.onnx")

    session = ferrule.InferenceSession(save(1))
    save(2)
    with pytest.raises(ferrule.ModelError, match="its file has changed"):
        session.run(None, {"x": normal(2), "b": normal(2)})


@pytest.mark.parametrize("device", ["vulkan"], indirect=True)
def test_vulkan_is_not_reported_as_the_cpu(mlp_file, device):
    assert ferrule.InferenceSession(mlp_file, device=device).get_providers()[0] == ferrule.ort.PROVIDER_NAME
