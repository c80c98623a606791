"""The execution provider, through the real ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import ferrule
from support import assert_close, embedding, mlp, node, normal, onnx_model, reference, tensor

pytestmark = pytest.mark.usefixtures("plugin")

FEEDS = {"x": normal(5, 8)}


def session(model, falls_back=False, config=None, **options):
    settings = onnxruntime.SessionOptions()
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == ferrule.ort.PROVIDER_NAME]
    settings.add_provider_for_devices(devices, options)
    for key, value in ((config or {}) | {"session.disable_cpu_ep_fallback": "0" if falls_back else "1"}).items():
        settings.add_session_config_entry(key, value)
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, settings, enable_fallback=False)


def run(opened, feeds):
    return dict(zip((output.name for output in opened.get_outputs()), opened.run(None, feeds), strict=True))


def small_convolution():
    nodes = [
        node("Conv", ["x", "w"], "mixed", pads=[1, 1, 1, 1]),
        node("Relu", ["mixed"], "kept"),
        node("GlobalAveragePool", ["kept"], "y"),
    ]
    inputs, outputs = [tensor("x", ["batch", 3, 8, 8])], [tensor("y", ["batch", 5, 1, 1])]
    return onnx_model(nodes, inputs, outputs, {"w": normal(5, 3, 3, 3) / 5})


def with_foreign_op():
    nodes = [
        node("Tanh", ["x"], "before"),
        node("SampleOp", ["before"], "copy", domain="com.microsoft"),
        node("Mul", ["copy", "before"], "kept"),
        node("MatMul", ["kept", "w"], "y"),
    ]
    return onnx_model(nodes, [tensor("x", ["batch", 8])], [tensor("y", ["batch", 3])], {"w": normal(8, 3)})


@pytest.mark.parametrize("model", [mlp(), small_convolution()], ids=["mlp", "conv"])
def test_a_whole_model_is_claimed(model, device):
    opened = session(model, device=device)
    for size in (1, 3):
        shapes = {
            info.name: [size if isinstance(dim, str) else dim for dim in info.shape] for info in opened.get_inputs()
        }
        feeds = {
            info.name: normal(*shapes[info.name]).astype(info.type[7:-1].replace("float", "float32"))
            for info in opened.get_inputs()
        }
        assert_close(run(opened, feeds), reference(model, feeds), 1e-4)


def test_control_flow_is_claimed_with_its_bodies():
    def branch(op):
        return helper.make_graph([node(op, ["x", "w"], op)], op, [], [tensor(op, ["batch", 8])])

    choice = node("If", ["flag"], "y", then_branch=branch("Add"), else_branch=branch("Mul"))
    model = onnx_model(
        [choice], [tensor("x", ["batch", 8]), tensor("flag", [], bool)], [tensor("y", ["batch", 8])], {"w": normal(8)}
    )
    for flag in (True, False):
        feeds = FEEDS | {"flag": np.array(flag)}
        assert_close(run(session(model), feeds), reference(model, feeds))


def test_a_foreign_op_splits_the_model(tmp_path):
    model, saved = with_foreign_op(), tmp_path / "split.onnx"
    with pytest.raises(Exception, match="fallback"):
        session(model)
    opened = session(model, True, {"ep.context_enable": "1", "ep.context_file_path": str(saved)})
    assert [each.op_type for each in onnx.load(saved).graph.node] == ["EPContext", "SampleOp", "EPContext"]
    for each in (opened, session(saved, True)):
        assert_close(run(each, FEEDS), reference(model, FEEDS))


@pytest.mark.parametrize("embeds", ["0", "1"])
@pytest.mark.parametrize("artifact_format", ["auto", "LLVM_IR"])
def test_a_context_model_loads_without_its_source(tmp_path, embeds, artifact_format):
    (folder := tmp_path / "made").mkdir()
    config = {
        "ep.context_enable": "1",
        "ep.context_file_path": str(folder / "context.onnx"),
        "ep.context_embed_mode": embeds,
    }
    session(mlp(), config=config, artifact_format=artifact_format)
    path = folder.rename(tmp_path / "moved") / "context.onnx"
    (context,) = onnx.load(path).graph.node
    assert helper.get_node_attr_value(context, "notes") == (b"NATIVE" if artifact_format == "auto" else b"LLVM_IR")
    assert len(list(path.parent.iterdir())) == (1 if embeds == "1" else 3)
    before = ferrule.cache_stats()
    assert_close(run(session(path), FEEDS), reference(mlp(), FEEDS))
    assert (ferrule.cache_stats() == before) == (artifact_format == "auto")


def test_a_context_may_not_name_a_file_outside_its_folder(tmp_path):
    attributes = {"source": ferrule.ort.PROVIDER_NAME, "embed_mode": 0, "ep_cache_context": "../model.so"}
    context = node("EPContext", ["x"], "y", domain="com.microsoft", **attributes)
    onnx.save(onnx_model([context], [tensor("x", [1])], [tensor("y", [1])]), tmp_path / "context.onnx")
    with pytest.raises(Exception, match="not inside"):
        session(tmp_path / "context.onnx")


def test_options_and_errors_are_ferrules():
    exact, rounded = (run(session(mlp(), precision=precision), FEEDS)["hidden"] for precision in ("f32", "bf16"))
    assert 1e-4 < np.abs(exact - rounded).max() < 1e-1
    with pytest.raises(Exception, match="Did you mean 'precision'"):
        session(mlp(), precison="f16")
    with pytest.raises(Exception, match="index 10 is out of range"):
        run(session(embedding()), {"ids": np.array([10])})


def quantized_attention():
    nodes = [
        node("Identity", ["x"], "same"),  # ONNX Runtime saves a graph's nodes as they were, unless it has changed one.
        node("MatMulNBits", ["same", "codes", "scales"], "packed", domain="com.microsoft", K=32, N=64, block_size=32),
        helper.make_node(
            "GroupQueryAttention", ["packed", "", "", "", "", "last", "total"], ["y", "keys", "values"],
            domain="com.microsoft", num_heads=2, kv_num_heads=1,
        ),
    ]  # fmt: skip
    codes = np.random.default_rng(0).integers(0, 256, (64, 1, 16), np.uint8)
    weights = {"codes": codes, "scales": normal(64) / 30, "last": np.int32([2]), "total": np.array(3, np.int32)}
    return onnx_model(nodes, [tensor("x", [1, 3, 32])], [tensor("y", [1, 3, 32])], weights), {"x": normal(1, 3, 32)}


def test_nodes_with_default_attributes_are_claimed(device):
    model, feeds = quantized_attention()
    assert_close(run(session(model, device=device), feeds), reference(model, feeds), 1e-4)


def test_a_file_that_onnx_runtime_saved_compiles(tmp_path):
    model, feeds = quantized_attention()
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    settings.optimized_model_filepath = str(tmp_path / "saved.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), settings)
    assert_close(ferrule.compile(tmp_path / "saved.onnx").run(feeds), reference(model, feeds), 1e-4)


def with_stale_shapes():
    """As after someone has made the batch dynamic in the inputs and outputs alone."""
    model = with_foreign_op()
    model.graph.value_info.extend(tensor(name, [1, 8]) for name in ("before", "binary"))
    return model, [{"x": normal(rows, 8)} for rows in (1, 5, 3, 1)]


def with_stale_rank():
    nodes = [
        node("Binarizer", ["x"], "binary", domain="ai.onnx.ml"),
        node("ExpandDims", ["binary", "axis"], "expanded", domain="com.microsoft"),
        node("Tanh", ["expanded"], "y"),
    ]
    inputs = [tensor("x", ["batch", 8]), tensor("axis", [], np.int32)]
    model = onnx_model(nodes, inputs, [tensor("y", None)])
    model.graph.value_info.append(tensor("expanded", ["batch", 8]))
    return model, [FEEDS | {"axis": np.array(axis, np.int32)} for axis in (0, 2)]


def with_one_name_for_two_sizes():
    nodes = [node("MatMul", ["a", "w"], "product"), node("Concat", ["product", "b"], "y", axis=0)]
    model = onnx_model(nodes, [tensor("a", ["n", 8]), tensor("b", ["n", 3])], [tensor("y", None)], {"w": normal(8, 3)})
    return model, [{"a": normal(a, 8), "b": normal(b, 3)} for a, b in ((2, 2), (2, 5), (4, 1))]


def with_one_name_that_broadcasts():
    inputs = [tensor("a", ["n", "n"]), tensor("b", ["n", "n"])]
    model = onnx_model([node("Sub", ["a", "b"], "y")], inputs, [tensor("y", ["n", "n"])])
    return model, [{"a": normal(*a), "b": normal(*b, seed=1)} for a, b in (((3, 2), (1, 2)), ((3, 1), (1, 4)))]


@pytest.mark.parametrize("embeds", ["0", "1"])
@pytest.mark.parametrize(
    "make", [with_stale_shapes, with_stale_rank, with_one_name_for_two_sizes, with_one_name_that_broadcasts]
)
def test_shapes_that_onnx_runtime_does_not_check_may_be_wrong(make, embeds, device, tmp_path):
    (model, runs), saved = make(), tmp_path / "context.onnx"
    config = {"ep.context_enable": "1", "ep.context_file_path": str(saved), "ep.context_embed_mode": embeds}
    sessions = session(model, True, config, device=device), session(saved, True, device=device)
    assert onnx.load(saved).graph.node[-1].op_type == "EPContext"
    for opened in sessions:
        for feeds in runs:
            assert_close(run(opened, feeds), reference(model, feeds), 1e-4)


def test_sizes_that_an_op_cannot_take_are_still_an_error():
    opened = session(with_one_name_that_broadcasts()[0])
    with pytest.raises(Exception, match="cannot broadcast"):
        run(opened, {"a": normal(3, 3), "b": normal(2, 2)})


def test_the_shortest_use_is_through_providers():
    source = mlp().SerializeToString()
    opened = onnxruntime.InferenceSession(source, providers=[ferrule.ort.register()])
    assert opened.get_providers()[0] == ferrule.ort.PROVIDER_NAME
    assert_close(run(opened, FEEDS), reference(mlp(), FEEDS))
    providers = [(ferrule.ort.register(), {"precision": "f7"})]
    with pytest.raises(Exception, match="'precision'"):
        onnxruntime.InferenceSession(source, providers=providers, enable_fallback=False)


def test_text_is_left_to_onnx_runtime():
    nodes = [
        node("StringNormalizer", ["words"], "lower", case_change_action="LOWER", locale="C"),
        node("LabelEncoder", ["lower"], "codes", domain="ai.onnx.ml", classes_strings=["no", "yes"]),
        node("Gather", ["table", "codes"], "y"),
    ]
    model = onnx_model(nodes, [tensor("words", ["n"], object)], [tensor("y", ["n", 3])], {"table": normal(2, 3)})
    with pytest.raises(ferrule.ModelError, match=r"text is not processed.*plugin"):
        ferrule.compile(model)
    feeds = {"words": np.array(["Yes", "NO"], object)}
    assert_close(run(session(model, falls_back=True), feeds), reference(model, feeds))
