"""Bad models and inputs give errors that name the cause."""

import numpy as np
import onnx
import pytest

import ferrule
from support import assert_close, difference, embedding, has_gpu, mlp, node, normal, onnx_model, reference, tensor

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 90405214\n"


def message(kind, function, *arguments, **keywords):
    with pytest.raises(kind) as raised:
        function(*arguments, **keywords)
    assert isinstance(raised.value, ferrule.Error)
    return str(raised.value)


def assert_mentions(text, *words):
    assert all(word in text for word in words), f"expected {words} in: {text}"


def test_missing_file(tmp_path):
    text = message(ferrule.ModelError, ferrule.compile, tmp_path / "absent.onnx")
    assert_mentions(text, "absent.onnx", "No such file")


def test_folder_for_a_file(tmp_path):
    assert_mentions(message(ferrule.ModelError, ferrule.compile, tmp_path), str(tmp_path), "directory")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (LFS_POINTER.encode(), "Git LFS pointer"),
        (b"<!DOCTYPE html><html>Not found</html>", "not an ONNX"),
        (np.random.default_rng(0).bytes(1000), "not an ONNX"),
        (mlp().SerializeToString()[:700], "truncated"),
    ],
    ids=["empty", "lfs", "html", "noise", "truncated"],
)
def test_file_that_is_no_model(tmp_path, content, cause):
    path = tmp_path / "model.onnx"
    path.write_bytes(content)
    assert_mentions(message(ferrule.ModelError, ferrule.compile, path), "model.onnx", cause)


def test_every_truncation_is_refused():
    content = mlp().SerializeToString()
    for length in range(len(content)):
        with pytest.raises(ferrule.ModelError):
            ferrule.compile(content[:length])


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"short")])
def test_missing_or_short_external_data(tmp_path, damage):
    onnx.save(mlp(), tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    damage(tmp_path / "weights.bin")
    assert_mentions(message(ferrule.ModelError, ferrule.compile, tmp_path / "model.onnx"), "weights.bin")


@pytest.mark.parametrize("source", [None, 3, ["model.onnx"]])
def test_source_of_the_wrong_type(source):
    assert_mentions(message(ferrule.ModelError, ferrule.compile, source), type(source).__name__)


def test_every_unsupported_op_is_listed():
    nodes = [node("Fancy", ["x"], "a", domain="com.example"), node("Plain", ["a"], "y", domain="com.example")]
    text = message(ferrule.ModelError, ferrule.compile, onnx_model(nodes, [tensor("x", [2])], [tensor("y", [2])]))
    assert_mentions(text, "/a/Fancy", "com.example::Fancy", "/y/Plain")


def test_shapes_that_do_not_fit_name_the_node():
    inputs, outputs = [tensor("x", ["batch", 384])], [tensor("y", ["batch", 2])]
    model = onnx_model([node("MatMul", ["x", "w"], "y")], inputs, outputs, {"w": normal(512, 2)})
    assert_mentions(message(ferrule.ModelError, ferrule.compile, model), "/y/MatMul", "384", "512")


@pytest.mark.parametrize(
    ("feeds", "words"),
    [
        ({"z": normal(2, 8)}, ["'z'", "x"]),
        ({}, ["'x'"]),
        ({"x": normal(2, 8), "extra": normal(1)}, ["'extra'"]),
        ({"x": np.zeros((2, 8))}, ["'x'", "f64", "f32"]),
        ({"x": np.zeros((2, 8), np.complex64)}, ["'x'", "complex64"]),
        ({"x": normal(8)}, ["'x'", "[8]", "[batch, 8]"]),
        ({"x": normal(2, 9)}, ["'x'", "9", "8"]),
        ({"x": [[0.0] * 8]}, ["'x'", "list"]),
        ({"x": None}, ["'x'", "NoneType"]),
        ([normal(2, 8)], ["mapping", "list"]),
    ],
    ids=["misnamed", "missing", "extra", "type", "foreign type", "rank", "size", "list", "none", "no mapping"],
)
def test_wrong_inputs(feeds, words, device):
    assert_mentions(message(ferrule.InputError, ferrule.compile(mlp(), device=device).run, feeds), *words)


def test_sizes_that_disagree(device):
    model = ferrule.compile(difference(), device=device)
    assert_mentions(message(ferrule.InputError, model, normal(2, 3), normal(5, 3)), "rows", "2", "5")


def test_wrong_calls():
    model, x = ferrule.compile(mlp()), normal(2, 8)
    assert_mentions(message(ferrule.InputError, model, x, x), "2 inputs", "takes 1")
    assert_mentions(message(ferrule.InputError, model, x, x=x), "'x'", "position")
    assert_mentions(message(ferrule.InputError, model.run, {"x": x}, outputs=["logit"]), "'logit'", "probabilities")


@pytest.mark.parametrize("index", [10, -11, 2**40, -(2**63)])
def test_index_out_of_range(index, device):
    model = ferrule.compile(embedding(), device=device)
    assert_mentions(message(ferrule.InputError, model, np.array([0, index, 3])), "/vectors/Gather", "range")
    feeds = {"ids": np.array([9, -10, 0])}
    assert_close(model.run(feeds), reference(embedding(), feeds))


@pytest.mark.parametrize(
    "wrong",
    [{"accumulate": None}, {"clip_norm": "1"}, {"output": 0}, {"metrics": ["accuracy"]}, {"job": True}],
    ids=str,
)
def test_wrong_arguments_of_a_trainer(wrong):
    assert_mentions(message(ferrule.OptionError, ferrule.Trainer, mlp(), **wrong), *wrong)


def test_wrong_calls_of_a_trainer(tmp_path):
    trainer = ferrule.Trainer(mlp(), optimizer=ferrule.optim.SGD(lambda step: None))
    batch = {"x": normal(2, 8), "labels": np.array([0, 1])}
    for wrong in ({"epochs": None}, {"min_delta": "0"}, {"monitor": "accuracy"}):
        assert_mentions(message(ferrule.OptionError, trainer.fit, [batch], **wrong), *wrong)
    assert_mentions(message(ferrule.InputError, trainer.fit, [batch], 3), "validation", "int")
    assert_mentions(message(ferrule.InputError, trainer.evaluate, batch), "batches", "dict")
    assert_mentions(message(ferrule.OptionError, trainer.fit, [batch]), "schedule for lr", "None")
    assert_mentions(message(ferrule.OptionError, trainer.export, tmp_path / "a.onnx", constants_dir=tmp_path), "ONNX")
    with pytest.raises(TypeError, match="a name or several"):
        ferrule.Trainer(mlp(), frozen=[1])


def test_an_artifact_keeps_the_options_that_it_was_compiled_with(tmp_path):
    ferrule.compile(mlp(), precision="f16").save(path := tmp_path / "model.so")
    ferrule.load(path, precision="F16", threads=1)
    assert_mentions(message(ferrule.OptionError, ferrule.load, path, precision="f32"), "'precision'", "f16")
    assert_mentions(message(ferrule.OptionError, ferrule.load, path, dim_binding={"batch": 2}), "'dim_binding'")


@pytest.mark.skipif(has_gpu(), reason="there is a CUDA device")
def test_cuda_without_a_gpu():
    assert_mentions(message(ferrule.DeviceError, ferrule.compile, mlp(), device="cuda"), "CUDA")


def test_cuda_device_that_does_not_exist():
    assert_mentions(message(ferrule.DeviceError, ferrule.compile, mlp(), device="cuda:99").lower(), "cuda")
