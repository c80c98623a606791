"""Kernels with several stores, a prologue, indexed operands and scalar arguments."""

import numpy as np
import pytest

import ferrule
from ferrule import ops
from support import CUDA, TARGETS, kernel_kinds, normal


def rms_normed(x):
    return x / np.sqrt((x.astype(np.float64) ** 2).mean(-1, keepdims=True) + 1e-5)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def residual_and_norm(width):
    graph = ferrule.Graph()
    total = graph.input("x", ["rows", width]) + graph.input("residual", ["rows", width])
    graph.output("total", total)
    graph.output("normed", ops.rms_norm(total) * graph.constant(normal(width, seed=2)))
    return graph


@pytest.mark.parametrize("target", TARGETS)
def test_a_residual_and_its_norm_are_one_launch(target):
    assert kernel_kinds(residual_and_norm(768), **TARGETS[target]) == ["row"]
    assert kernel_kinds(residual_and_norm(768), **TARGETS[target], optimize="cleanup") == ["loop", "row"]


@pytest.mark.parametrize("width", [17, 768, 40_000, "width"])
@pytest.mark.parametrize("donated", [["auto"], ["x", "residual"]])
def test_a_residual_and_its_norm(width, donated, device):
    graph = ferrule.Graph()
    total = graph.input("x", ["rows", width]) + graph.input("residual", ["rows", width])
    graph.output("total", total)
    graph.output("normed", ops.rms_norm(total))
    x, residual = (normal(5, 1001 if width == "width" else width, seed=seed) for seed in (0, 1))
    outputs = ferrule.compile(graph, device=device, donated_args=donated)(x.copy(), residual.copy())
    np.testing.assert_array_equal(outputs["total"], x + residual)
    np.testing.assert_allclose(outputs["normed"], rms_normed(x + residual), atol=1e-5)


@pytest.mark.parametrize("width", [20, 1000])
def test_a_maximum_and_its_index_are_one_launch(width, device):
    graph = ferrule.Graph()
    x = graph.input("x", ["rows", width])
    graph.output("largest", ops.max(x, -1))
    graph.output("index", ops.argmax(x, -1))
    model = ferrule.compile(graph, device=device)
    assert len(model.report.kernels) == 1
    outputs = model(data := normal(37, width))
    np.testing.assert_array_equal(outputs["largest"], data.max(-1))
    np.testing.assert_array_equal(outputs["index"], data.argmax(-1))


def test_merged_updates_of_states_read_the_old_values(device):
    graph = ferrule.Graph()
    x, first, second = graph.input("x", [100]), graph.state("first", [100]), graph.state("second", [100])
    graph.output("y", first * second)
    graph.update(first, first + x)
    graph.update(second, second + (first + x) * 2)
    model = ferrule.compile(graph, device=device)
    assert (len(model.report.kernels), model.report.copied_states) == (1, ())
    assert [model(np.ones(100, np.float32))["y"][99] for _ in range(4)] == [0, 2, 12, 36]


PROLOGUES = {
    "rms_norm": (lambda x, y: ops.rms_norm(x) * y, lambda x, y: rms_normed(x) * y),
    "layer_norm": (lambda x, y: ops.layer_norm(x) + y, lambda x, y: rms_normed(x - x.mean(-1, keepdims=True)) + y),
    "softmax": (lambda x, y: ops.softmax(x + y), lambda x, y: softmax(x + y)),
    "gate": (lambda x, y: ops.tanh(x) * y, lambda x, y: np.tanh(x) * y),
}


@pytest.mark.parametrize("name", PROLOGUES)
@pytest.mark.parametrize(("rows", "depth"), [(1, 40), (3, 4104)])
def test_a_product_of_few_rows_computes_them_itself_on_a_gpu(name, rows, depth, device):
    built, expected = PROLOGUES[name]
    x, y, weights = normal(rows, depth), normal(depth, seed=1), normal(depth, 50, seed=2) / depth**0.5
    graph = ferrule.Graph()
    graph.output("z", built(graph.input("x", x.shape), graph.constant(y)) @ graph.constant(weights))
    assert kernel_kinds(graph, **CUDA) == ["contract"]
    ferrule._inspect(graph, "code", **CUDA)
    np.testing.assert_allclose(ferrule.compile(graph, device=device)(x)["z"], expected(x, y) @ weights, atol=2e-5)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("precision", "tolerance"), [("f32", 1e-5), ("bf16", 5e-2)])
def test_a_product_reads_the_weights_of_chosen_experts_where_they_are(is_transposed, precision, tolerance, compiled):
    experts = normal(6, 21, 70, seed=1) / 5
    graph = ferrule.Graph()
    x, chosen = graph.input("x", ["groups", "rows", 21]), graph.input("chosen", ["groups"], "i64")
    if is_transposed:
        weights = ops.transpose(ops.gather(graph.constant(experts.swapaxes(1, 2).copy()), chosen), [0, 2, 1])
    else:
        weights = ops.gather(graph.constant(experts), chosen)
    graph.output("y", x @ weights)
    for target in TARGETS.values():
        layout = ferrule.reflect(graph, "lir", **target)
        assert all(buffer.bytes < experts[0].nbytes / 2 for buffer in layout.temporaries)
    model = compiled(graph, precision=precision)
    for rows in (1, 40):
        data, ids = normal(5, rows, 21), np.array([4, 0, 4, -1, 2])
        np.testing.assert_allclose(model(data, ids)["y"], data @ experts[ids], atol=tolerance)
    with pytest.raises(ferrule.InputError, match="index 6 is out of range"):
        model(data, np.array([0, 0, 6, 0, 0]))


@pytest.mark.parametrize("queries", [1, 12])
def test_attention_reads_the_pages_of_a_cache_where_they_are(queries, compiled):
    pages, page, heads, width = 9, 16, 2, 32
    graph = ferrule.Graph()
    q, table = graph.input("q", ["batch", heads, queries, width]), graph.input("table", ["batch", "used"], "i64")
    pools = [graph.input(name, [pages, page, heads, width], "f16") for name in "kv"]
    k, v = (
        ops.transpose(ops.reshape(ops.gather(pool, table), [q.shape[0], -1, heads, width]), [0, 2, 1, 3])
        for pool in pools
    )
    graph.output("y", ops.attention(ops.cast(q, "f16"), k, v))
    assert kernel_kinds(graph, **CUDA) == ["loop", "attention"]
    model = compiled(graph)
    keys, values = (normal(pages, page, heads, width, seed=seed).astype(np.float16) for seed in (1, 2))
    for ids in (np.array([[3], [8]]), np.array([[7, 0, 2, 5, 1], [4, 4, 6, 8, 3]])):
        data = normal(2, heads, queries, width)
        own_keys, own_values = (pool[ids].reshape(2, -1, heads, width).swapaxes(1, 2) for pool in (keys, values))
        expected = softmax(data @ own_keys.swapaxes(2, 3) / width**0.5) @ own_values
        np.testing.assert_allclose(model(data, ids, keys, values)["y"], expected, atol=5e-3)


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_a_cpu_reads_the_slots_of_a_cache_where_they_are(precision, compiled):
    graph = ferrule.Graph()
    q, slots = graph.input("q", ["batch", 2, 1, 32]), graph.input("slots", ["batch", "keys"], "i64")
    k, v = (ops.transpose(ops.gather(graph.input(name, [50, 2, 32], precision), slots), [0, 2, 1, 3]) for name in "kv")
    graph.output("y", ops.cast(ops.attention(ops.cast(q, precision), k, v), "f32"))
    assert "loop" not in kernel_kinds(graph, target="sapphirerapids")[1:]
    model = compiled(graph)
    keys, values = (normal(50, 2, 32, seed=seed).astype(model.manifest.inputs[2].dtype) for seed in (1, 2))
    data, ids = normal(3, 2, 1, 32), np.random.default_rng(0).integers(50, size=(3, 77))
    own_keys, own_values = (pool[ids].astype(np.float32).swapaxes(1, 2) for pool in (keys, values))
    expected = softmax(data @ own_keys.swapaxes(2, 3) / 32**0.5) @ own_values
    np.testing.assert_allclose(model(data, ids, keys, values)["y"], expected, atol=1e-5 if precision == "f32" else 2e-2)


def window_of(start, length):
    graph = ferrule.Graph()
    x = graph.input("x", ["n"])
    graph.size_input("window", [start, length])
    graph.output("y", ops.narrow(x, 0, start, length) * (2 if length == 1 else 1))
    return graph


def test_sizes_reach_kernels_from_a_size_input(device, tmp_path):
    graph = window_of("start", "length")
    graph.add_special_case(window_of("start", 1))
    ferrule.compile(graph, device=device).save(tmp_path / "model.so")
    model, x = ferrule.load(tmp_path / "model.so"), normal(10)
    for start, length in [(2, 5), (3, 5), (4, 0), (2, 5)]:
        np.testing.assert_array_equal(model(x, np.array([start, length]))["y"], x[start : start + length])
    assert model(x, np.array([7, 1]))["y"] == 2 * x[7]
    for window, words in [([-1, 2], "-1 is none"), ([1], r"must be i64\[2\]"), ([8, 5], "narrow")]:
        with pytest.raises(ferrule.InputError, match=words):
            model(x, np.array(window))
