"""Small ONNX models, their reference results, and ways to reach the command line."""

import ctypes
import functools
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import ferrule

PROGRAM = Path(ferrule.__file__).parent / "bin" / "ferrule"
CUDA = {"device": "cuda", "target": "sm_90"}
# Code for either is generated without a GPU.
TARGETS = {"cpu": {}, "cuda": CUDA | {"precision": "f16"}}


@functools.cache
def has_gpu():
    """Asks the driver, not Ferrule, so that a broken back end fails its tests instead of skipping them."""
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


@functools.cache
def has_vulkan():
    """Likewise, it asks the loader, whose instances need a driver."""
    try:
        loader = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return False
    create_info, instance = (ctypes.c_uint64 * 8)(1), ctypes.c_void_p()
    if loader.vkCreateInstance(create_info, None, ctypes.byref(instance)) != 0:
        return False
    count = ctypes.c_uint32()
    loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), None)
    return count.value > 0


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def tensor(name, shape, dtype=np.float32):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def node(op, inputs, output, **attributes):
    return helper.make_node(op, inputs, [output], **({"name": f"/{output}/{op}"} | attributes))


def onnx_model(nodes, inputs, outputs, weights=None, opset=21):
    initializers = [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    domains = {each.domain: 1 for each in nodes} | {"": opset}
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid(*item) for item in domains.items()], ir_version=10
    )


def mlp():
    """x[batch, 8] gives probabilities[batch, 4] and hidden[batch, 16]."""
    nodes = [
        node("MatMul", ["x", "w1"], "product"),
        node("Add", ["product", "bias"], "shifted"),
        node("Relu", ["shifted"], "hidden"),
        node("MatMul", ["hidden", "w2"], "logits"),
        node("Softmax", ["logits"], "probabilities"),
    ]
    outputs = [tensor("probabilities", ["batch", 4]), tensor("hidden", ["batch", 16])]
    weights = {"w1": normal(8, 16, seed=1), "bias": normal(16, seed=2), "w2": normal(16, 4, seed=3) / 4}
    return onnx_model(nodes, [tensor("x", ["batch", 8])], outputs, weights)


def difference(dtype=np.float32):
    """y = a - b, all [rows, columns]."""
    a, b, y = (tensor(name, ["rows", "columns"], dtype) for name in "aby")
    return onnx_model([node("Sub", ["a", "b"], "y")], [a, b], [y])


def embedding():
    """vectors = table[ids], with ten rows in the table."""
    inputs, outputs = [tensor("ids", ["length"], np.int64)], [tensor("vectors", ["length", 4])]
    return onnx_model([node("Gather", ["table", "ids"], "vectors")], inputs, outputs, {"table": normal(10, 4)})


def reference(model, feeds):
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return dict(zip((output.name for output in model.graph.output), session.run(None, feeds), strict=True))


def assert_same_value(actual, expected, tolerance, name):
    """Of any ONNX type."""
    if isinstance(expected, np.ndarray) and expected.dtype == object:
        np.testing.assert_array_equal(actual, expected, err_msg=name, strict=True)
    elif isinstance(expected, list | dict):
        assert (type(actual), len(actual)) == (type(expected), len(expected)), name
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same_value(actual[key], expected[key], tolerance, name)
    elif expected is None:
        assert actual is None, name
    else:
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, err_msg=name, strict=True)


def assert_close(actual, expected, tolerance=1e-5):
    """Two dictionaries of outputs have the same names in the same order, and the same types, shapes and values."""
    assert list(actual) == list(expected)
    for name, value in expected.items():
        assert_same_value(actual[name], value, tolerance, name)


def kernel_kinds(source, **options):
    """The kind of each launch, in order."""
    return [launch.kernel.kind for launch in ferrule.reflect(source, "lir", **options).launches]


def kernels_asked_for():
    """By this process. The cache's entries would not do: another worker may add to those."""
    stats = ferrule.cache_stats()
    return stats.hits + stats.misses


def cli(*arguments, status=0):
    result = subprocess.run([PROGRAM, *map(str, arguments)], capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stderr
    return result


def fresh_python(code, *arguments):
    """What `code` prints in a process that has compiled nothing yet."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout
