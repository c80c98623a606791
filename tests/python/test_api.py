"""Compiling and running from Python."""

import ast
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import MappingProxyType

import ml_dtypes
import numpy as np
import onnx
import pytest

import ferrule
from ferrule import ops
from support import assert_close, difference, mlp, node, normal, onnx_model, reference, tensor


class Foreign:
    """An array of another framework: it offers DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


def unaligned(array):
    storage = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    storage[...] = array
    return storage


def read_only(array):
    array.flags.writeable = False
    return array


STRIDED = {
    "dense": lambda: normal(3, 4),
    "transposed": lambda: normal(4, 3).T,
    "stepped": lambda: normal(6, 12)[::2, 1::3],
    "reversed": lambda: normal(3, 4)[::-1, ::-1],
}
NUMPY_ONLY = {
    "broadcast": lambda: np.broadcast_to(normal(4), (3, 4)),
    "big-endian": lambda: normal(3, 4).astype(">f4"),
    "unaligned": lambda: unaligned(normal(3, 4)),
    "read-only": lambda: read_only(normal(3, 4)),
}


def test_one_compile_serves_every_batch(device):
    model = ferrule.compile(mlp(), device=device)
    misses = ferrule.cache_stats().misses
    for batch in (5, 1, 0, 67, 5):
        feeds = {"x": normal(batch, 8)}
        assert_close(model.run(feeds), reference(mlp(), feeds))
    assert ferrule.cache_stats().misses == misses


@pytest.mark.parametrize(
    "source",
    [Path, str, Path.read_bytes, lambda path: memoryview(path.read_bytes()), onnx.load],
    ids=["path", "str", "bytes", "memoryview", "proto"],
)
def test_sources(source, mlp_file):
    feeds = {"x": normal(3, 8)}
    model = ferrule.compile(source(mlp_file))
    gc.collect()
    assert_close(model.run(feeds), reference(mlp(), feeds))


def test_external_data(tmp_path):
    onnx.save(mlp(), tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    feeds = {"x": normal(3, 8)}
    assert_close(ferrule.compile(tmp_path / "model.onnx").run(feeds), reference(mlp(), feeds))


@pytest.mark.parametrize("level", ["hir", "mir"])
def test_graph_text_compiles_again(level):
    feeds = {"x": normal(3, 8)}
    assert_close(ferrule.compile(ferrule._inspect(mlp(), level).encode()).run(feeds), reference(mlp(), feeds))


def test_interpreter():
    feeds = {"x": normal(3, 8)}
    assert_close(ferrule._interpret(mlp(), feeds), reference(mlp(), feeds))


def test_ways_to_give_inputs():
    model = ferrule.compile(difference())
    a, b = normal(2, 3, seed=1), normal(2, 3, seed=2)
    for outputs in (model(a, b), model(a, b=b), model(b=b, a=a), model.run(MappingProxyType({"b": b, "a": a}))):
        assert_close(outputs, {"y": a - b})


def test_chosen_outputs():
    model = ferrule.compile(mlp())
    feeds = {"x": normal(2, 8)}
    assert_close(model.run(feeds, outputs=["hidden"]), {"hidden": reference(mlp(), feeds)["hidden"]})
    assert list(model.run(feeds, outputs=["hidden", "probabilities"])) == ["hidden", "probabilities"]


@pytest.mark.parametrize("layout", STRIDED | NUMPY_ONLY)
def test_numpy_layouts(layout, device):
    a, b = (STRIDED | NUMPY_ONLY)[layout](), normal(3, 4, seed=1)
    assert_close(ferrule.compile(difference(), device=device)(a, b), {"y": a - b})


@pytest.mark.parametrize("layout", STRIDED)
def test_dlpack_layouts(layout):
    a, b = STRIDED[layout](), normal(3, 4, seed=1)
    assert_close(ferrule.compile(difference())(Foreign(a), b), {"y": a - b})


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.longlong, np.float16, np.float64, ml_dtypes.bfloat16])
def test_outputs_keep_their_types(dtype, device):
    a, b = np.arange(6).reshape(3, 2).astype(dtype).T, np.ones((2, 3), dtype)
    y = ferrule.compile(difference(dtype), device=device)(a, b)["y"]
    assert y.dtype == dtype
    assert y.astype(np.float32).tolist() == [[-1, 1, 3], [0, 2, 4]]


@pytest.mark.parametrize("dtype", [np.bool_, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4])
def test_small_types_come_in(dtype, device):
    graph = ferrule.Graph()
    graph.output("y", ops.cast(graph.input("x", [4], dtype), "f32"))
    x = np.array([0, 1, -2, 6]).astype(dtype)
    assert_close(ferrule.compile(graph, device=device)(x), {"y": x.astype(np.float32)})


def test_scalars_come_in():
    model = ferrule.compile(onnx_model([node("Mul", ["x", "x"], "y")], [tensor("x", [])], [tensor("y", [])]))
    for x in (np.float32(2), np.array(2, np.float32)):
        assert_close(model(x), {"y": np.array(4, np.float32)})


def test_outputs_outlive_later_runs_and_the_model(device):
    model = ferrule.compile(mlp(), device=device)
    feeds = {"x": normal(3, 8)}
    first = model.run(feeds)
    model(normal(3, 8, seed=1))
    del model
    gc.collect()
    assert_close(first, reference(mlp(), feeds))


def test_outputs_share_no_memory_with_inputs_or_weights():
    nodes = [node("Identity", ["x"], "y"), node("Identity", ["w"], "z")]
    weights = {"w": np.ones(3, np.float32)}
    model = ferrule.compile(onnx_model(nodes, [tensor("x", [3])], [tensor("y", [3]), tensor("z", [3])], weights))
    x = np.ones(3, np.float32)
    for output in model(x).values():
        output[:] = 7
    assert_close(model(x), {"y": np.ones(3, np.float32), "z": np.ones(3, np.float32)})


def test_runs_keep_no_reference_to_inputs():
    model = ferrule.compile(mlp())
    x = normal(2, 8)
    references = sys.getrefcount(x)
    model(x)
    model(Foreign(x))
    assert sys.getrefcount(x) == references


def test_threads_share_a_model(device):
    model = ferrule.compile(mlp(), device=device)
    inputs = [normal(1 + seed % 7, 8, seed=seed) for seed in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model, inputs))
    for x, outputs in zip(inputs, results, strict=True):
        assert_close(outputs, model(x), tolerance=0)


def test_runs_release_the_gil():
    model = ferrule.compile(mlp())
    x = normal(4096, 8)
    go, ran = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: go.wait() and ran.set())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # From here on, the other thread runs only if this one lets go.
    try:
        other.start()
        go.set()
        for _ in range(10000):
            if model(x) and ran.is_set():
                break
        assert ran.is_set()
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_manifest():
    f32 = np.dtype(np.float32)
    assert ferrule.compile(mlp()).manifest == ferrule.Manifest(
        inputs=(ferrule.TensorInfo("x", f32, ("batch", 8)),),
        outputs=(
            ferrule.TensorInfo("probabilities", f32, ("batch", 4)),
            ferrule.TensorInfo("hidden", f32, ("batch", 16)),
        ),
        states=(),
    )


def test_report_and_profile_use_the_models_names(device):
    model = ferrule.compile(mlp(), device=device)
    report, profile = model.report, model.profile({"x": normal(32, 8)})
    assert {"/product/MatMul", "/hidden/Relu"} <= set(report.kernels[0].nodes)
    assert 1 <= report.distinct_kernels <= len(report.kernels) <= 3
    assert report.weight_bytes >= 4 * (8 * 16 + 16 * 4)
    assert tuple(row.kernel for row in profile) == report.kernels
    assert sum(row.flops for row in profile) == 2 * 32 * (8 * 16 + 16 * 4)
    assert all(row.bytes > 0 for row in profile)


def test_stubs_cover_the_native_functions():
    stub = ast.parse(Path(ops.__file__).with_suffix(".pyi").read_text())
    declared = {item.name for item in stub.body if isinstance(item, ast.FunctionDef)}
    assert declared == {name for name in dir(ops) if not name.startswith("_")}
