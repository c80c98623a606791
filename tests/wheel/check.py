"""Uses an installed wheel as a new user does. `make test-wheel` gives it only its extras and ONNX Runtime."""

import contextlib
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime

import ferrule
import ferrule.backend

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 21]>
    gram (float[rows, 3] x) => (float[rows, rows] y) {
        transposed = Transpose(x)
        y = MatMul(x, transposed)
    }
""")
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def output_of(program, *arguments, typed=""):
    command = [Path(sys.executable).with_name(program), *arguments]
    return subprocess.run(command, input=typed, stdout=subprocess.PIPE, text=True, check=True).stdout


def check_the_environment():
    assert Path(ferrule.__file__).is_relative_to(sys.prefix), ferrule.__file__
    assert importlib.util.find_spec("torch") is None


def check_compiling():
    np.testing.assert_array_equal(ferrule.compile(MODEL).run({"x": X})["y"], X @ X.T)
    np.testing.assert_array_equal(ferrule.backend.run_model(MODEL, [X])[0], X @ X.T)
    assert ferrule.compile(MODEL, device="cuda", target="sm_90", effort=0).report.kernels
    assert "compile" in output_of("ferrule", "--help")


def check_the_language_model():
    short = "--max-tokens", "16", "--context", "128"
    assert "Paris" in output_of("ferrule-llm", "generate", CHAT_MODEL, "The capital of France is", *short)
    assert "Paris" in output_of("ferrule-llm", "chat", CHAT_MODEL, *short, typed="What is the capital of France?\n")


def check_the_readme():
    texts = ["A cat sleeps on the sofa.", "A kitten naps on the couch.", "Interest rates rose."]
    # Where a mirror of the hub has only a model's weights, reading those would need PyTorch.
    vectors = ferrule.Embedder("sentence-transformers/all-MiniLM-L6-v2", onnx="Xenova/all-MiniLM-L6-v2").encode(texts)
    assert vectors[0] @ vectors[1] > 0.5 > vectors[0] @ vectors[2]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        onnx.save(MODEL, "model.onnx")
        np.testing.assert_array_equal(ferrule.InferenceSession("model.onnx").run(None, {"x": X})[0], X @ X.T)
        output_of("ferrule", "compile", "model.onnx", "-o", "model.so")
        np.testing.assert_array_equal(ferrule.load("model.so")(X)["y"], X @ X.T)
        assert "MatMul" in output_of("ferrule", "bench", "model.onnx", "--profile")
    assert "cpu" in output_of("ferrule", "devices")


def check_the_plugin():
    onnxruntime.register_execution_provider_library("ferrule", ferrule.ort.library_path())
    settings = onnxruntime.SessionOptions()
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == ferrule.ort.PROVIDER_NAME]
    settings.add_provider_for_devices(devices, {})
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = onnxruntime.InferenceSession(MODEL.SerializeToString(), settings, enable_fallback=False)
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], X @ X.T)


if __name__ == "__main__":
    for check in check_the_environment, check_compiling, check_the_language_model, check_the_readme, check_the_plugin:
        check()
        print(check.__name__, "passed")
